import dataclasses

import numpy as np
import pytest
import torch

from support.attention import (
    assert_close,
    attention_shape,
    nested_step,
    random_pool,
    step_info,
    step_of,
    with_windows,
    written_out_attention,
)
from warmfleet.workers.gpu import probe_steps
from warmfleet.workers.gpu.attention import PagedAttention
from warmfleet.workers.gpu.compared_step import row_error
from warmfleet.workers.gpu.inputs import InputBuilder, counts_of
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.gpu.rotary import LayerPool

BLOCK_ITEMS = 2 * 16 * 8 * 128  # of one layer of an 8B model


def check(
    gpu, dtype, plan, sizes, block_size=16, graph_size=None, kv_dtype=None, sinks=None, **rules
):
    """Returns the numbers of narrow tasks, wide tasks and merges."""
    (heads, kv_heads, size), shape = sizes, attention_shape(*sizes, **rules)
    attention, num_tokens = PagedAttention(shape, dtype, gpu), len(plan.token_ids)
    column = int(shape.window > 0)
    builder = InputBuilder(
        attention.tiling, block_size, graph_size or num_tokens, 10**6, shape, 1 + column
    )
    words = builder.build(with_windows(plan, block_size, shape.window), graph_size or num_tokens)
    pool = random_pool(plan, block_size, kv_heads, size)
    keys, values = torch.cat([pool[:, :column] * torch.nan, pool], 1).to(
        gpu.where, kv_dtype or dtype
    )
    queries = torch.randn(num_tokens, heads, size, generator=torch.Generator().manual_seed(1))
    queries, sinks = queries.to(gpu.where, dtype), sinks and torch.tensor(sinks, device=gpu.where)
    out = queries.new_full((builder.max_output_rows, heads, size), torch.nan)
    log_sums = out.new_full(out.shape[:2], torch.nan, dtype=torch.float32)
    launched = attention.counts_for_graph(graph_size, 2) if graph_size else counts_of(words)
    attention(
        Launcher(),
        *gpu.upload(words),
        launched,
        queries,
        LayerPool(keys, values, column),
        out,
        log_sums,
        sinks,
    )
    expected = written_out_attention(queries, keys[column:], values[column:], plan, shape, sinks)
    assert_close(out[:num_tokens], expected)
    return counts_of(words)


@pytest.mark.parametrize(
    "rules",
    [
        {"window": 1},
        {"window": 100, "sinks": [-1e3, 0.0, 4.0, 1e3], "scale": 0.1},
        {"soft_cap": 1.5, "kv_dtype": torch.float8_e4m3fn},
    ],
    ids=lambda rules: ", ".join(rules),
)
def test_windows_sinks_caps_and_an_fp8_pool(gpu, rules):
    plan = nested_step(np.random.default_rng(3), 16, [1, 1, 3, 20, 1], (64, 64), most_own=60)
    narrow, wide, merges = check(gpu, torch.float32, plan, (4, 1, 16), **rules)
    assert narrow and wide and (merges > 0) == (rules.get("window") != 1)


def test_heads_of_512(gpu):
    check(gpu, torch.float16, step_of(16, [1, 6], [40, 9], [[2, 0, 3], [1]]), (4, 1, 512))


@pytest.mark.parametrize("shape", [(8, 2, 32), (7, 1, 24), (2, 2, 16), (20, 1, 16)], ids=str)
def test_any_mix_of_nested_prefixes_chunks_and_decoding(gpu, torch_dtype, shape):
    plan = nested_step(np.random.default_rng(shape), 16, [1, 1, 3, 1, 37, 1, 2, 1])
    assert min(check(gpu, torch_dtype, plan, shape)) > 0


@pytest.mark.parametrize("block_size", [1, 5, 256])
def test_any_block_size(gpu, block_size):
    plan = nested_step(np.random.default_rng(0), block_size, [1, 9, 1, 1])
    check(gpu, torch.float32, plan, (4, 1, 16), block_size)


@pytest.mark.parametrize("query_len", [1, 30])
def test_a_long_context_is_split(gpu, query_len):
    plan = nested_step(np.random.default_rng(0), 16, [query_len], (), most_own=1500)
    assert plan.context_lens[0] > 1000
    narrow, wide, merges = check(gpu, torch.float16, plan, (4, 1, 16))
    assert narrow + wide >= 4 and merges == query_len


def test_a_split_may_lie_past_a_chunks_early_tokens(gpu):
    plan = step_of(16, [128], [257], [range(17)])
    assert check(gpu, torch.float16, plan, (1, 1, 16))[2] == 128


def test_a_graphs_fixed_launches_take_more_tasks_than_they_have_programs(gpu):
    plan = nested_step(np.random.default_rng(1), 16, [1] * 12 + [40, 40], most_own=30)
    narrow, wide, merges = check(gpu, torch.float32, plan, (8, 2, 16), graph_size=96)
    assert narrow > 4 and wide > 2 and merges > 2


@pytest.mark.slow
def test_an_8b_models_heads_over_8192_keys_at_offsets_past_2_31(gpu):
    """A decoding token, tokens that share a prefix, and a chunk, in the last blocks of a pool."""
    shape, dtype = attention_shape(32, 8, 128), torch.bfloat16
    info = step_info(16)
    info.num_blocks = 2**31 // BLOCK_ITEMS + 600
    step = probe_steps.sharing_a_prefix(53, 8192)
    plan = probe_steps.plan_of(info, step, has_own_blocks=True)
    first = int(plan.block_tables.min())
    assert first * BLOCK_ITEMS > 2**31 and len(set(plan.block_tables[0])) == 512
    # Pages that nothing touches take no memory on a CPU.
    pool = torch.empty((info.num_blocks, 2, 16, 8, 128), dtype=dtype, device=gpu.where)
    generator = torch.Generator(gpu.where).manual_seed(0)
    pool[first:].normal_(generator=generator)
    keys, values = pool.transpose(0, 1)
    queries = pool.new_empty((53, 32, 128)).normal_(0, 2, generator=generator)

    attention = PagedAttention(shape, dtype, gpu)
    builder = InputBuilder(attention.tiling, 16, 53, 10**6, shape)
    words = builder.build(plan, 53)
    out = queries.new_full((builder.max_output_rows, 32, 128), torch.nan)
    log_sums = out.new_full(out.shape[:2], torch.nan, dtype=torch.float32)
    operands = queries, LayerPool(keys, values), out, log_sums
    attention(Launcher(), *gpu.upload(words), counts_of(words), *operands)
    low = dataclasses.replace(plan, block_tables=plan.block_tables - first)
    expected = written_out_attention(queries, keys[first:], values[first:], low)
    assert row_error(out[:53].flatten(0, 1).cpu(), expected.flatten(0, 1)) < 0.01

import types

import numpy as np
import pytest
import torch

from support.attention import assert_close, nested_step, random_pool, step_of, written_out_attention
from warmfleet.workers.gpu.attention import PagedAttention
from warmfleet.workers.gpu.inputs import InputBuilder
from warmfleet.workers.gpu.launch import Launcher


def check(gpu, dtype, plan, shape, block_size=16, graph_size=None):
    """Returns the numbers of narrow tasks, wide tasks and merges."""
    heads, kv_heads, size = shape
    config = types.SimpleNamespace(num_heads=heads, num_kv_heads=kv_heads, head_size=size)
    config.attentions = {0: types.SimpleNamespace(scale=size**-0.5)}
    attention, num_tokens = PagedAttention(config, dtype, gpu), len(plan.token_ids)
    builder = InputBuilder(attention.tiling, block_size, graph_size or num_tokens, 10**6)
    words = builder.build(plan, graph_size or num_tokens)
    counts = attention.counts_of(words)
    keys, values = random_pool(plan, block_size, kv_heads, size).to(gpu.where, dtype)
    queries = torch.randn(num_tokens, heads, size, generator=torch.Generator().manual_seed(1))
    queries = queries.to(gpu.where, dtype)
    out = keys.new_full((builder.max_output_rows, heads, size), torch.nan)
    log_sums = out.new_full(out.shape[:2], torch.nan, dtype=torch.float32)
    launched = attention.counts_for_graph(graph_size, 2) if graph_size else counts
    attention(Launcher(), *gpu.upload(words), launched, queries, keys, values, out, log_sums)
    assert_close(out[:num_tokens], written_out_attention(queries, keys, values, plan))
    return counts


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

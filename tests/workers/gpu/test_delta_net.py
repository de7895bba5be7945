"""The convolution and the delta rule against the plain reference, over states in a pool."""

import dataclasses

import numpy as np
import pytest
import torch

from support.attention import assert_close, step_of
from warmfleet.models.config import DeltaNetShape
from warmfleet.workers.gpu import rowwise
from warmfleet.workers.gpu.delta_net import TILES, DeltaRule
from warmfleet.workers.gpu.inputs import counts_of
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.runner.plan import StatePlan
from warmfleet.workers.torch.delta_net import Recurrence
from warmfleet.workers.torch.ops import DeltaNetLayer

FIRST_ROW, ROWS_PER_BLOCK = 2, 3


def check(gpu, dtype, shape, lengths, graph_size=None, repeats_a_token=False):
    """Every second sequence starts from a snapshot, and the first is new."""

    def random(*size):
        return torch.randn(*size, generator=generator).to(gpu.where)

    generator, count, heads = torch.Generator().manual_seed(0), len(lengths), shape.num_value_heads
    num_columns = -(-(FIRST_ROW + shape.num_state_rows) // ROWS_PER_BLOCK)
    blocks = np.random.default_rng(0).permutation(2 * count * num_columns).astype(np.int32)
    sources, targets = blocks.reshape(2, count, num_columns)
    targets[::2] = sources[::2]
    plan = step_of(64, lengths, [n + index for index, n in enumerate(lengths)], [[0]] * count)
    plan = dataclasses.replace(plan, states=StatePlan(sources, targets))
    pool = random(len(blocks), ROWS_PER_BLOCK + 1, shape.row_size)
    pool[sources[0]] = torch.nan
    decay, conv = random(heads).exp() / 20, random(shape.num_channels, shape.conv_size)
    layer = DeltaNetLayer(FIRST_ROW, shape, conv, decay, random(heads), random(shape.value_size))
    size, real = graph_size or sum(lengths), slice(sum(lengths))
    qkvz = random(size, shape.num_channels + heads * shape.value_size).to(dtype)
    ba = random(size, 2 * heads).to(dtype)
    if repeats_a_token:
        qkvz[:, : -2 * heads * shape.value_size], ba[:, :heads] = 1, 9

    rows, expected_rows = (each[:, :-1] for each in (pool, pool.clone()))
    expected = Recurrence(plan, expected_rows, gpu).run(layer, qkvz[real].float(), ba[real], 0.1)
    net, launch = DeltaRule(shape, num_columns, gpu, size, count), Launcher()
    built = net.build(plan)
    assert len(built) <= net.max_words
    counts, (words,) = (1, 1, 2) if graph_size else counts_of(built), gpu.upload(built)
    qkv = net.convolve(launch, words, counts[TILES], layer, qkvz, rows)
    out = net.recur(launch, words, counts, layer, qkv, ba, rows)
    found = rowwise.normalize(launch, out, layer.norm, 0.1, gates=qkvz[:, shape.num_channels :])
    assert_close(found[real], expected)
    used = heads * shape.row_size + (shape.conv_size - 1) * shape.num_channels
    for ids in (targets, sources):
        states = (
            each[ids].flatten(1)[:, FIRST_ROW * shape.row_size :][:, :used]
            for each in (rows, expected_rows)
        )
        assert_close(next(states).to(dtype), next(states))


def test_any_mix_of_single_tokens_and_runs(gpu, torch_dtype):
    check(gpu, torch_dtype, DeltaNetShape(1, 2, 12, 20, 4), [2, 1, 1, 19])


@pytest.mark.parametrize(
    "shape", [DeltaNetShape(2, 2, 8, 8, 7), DeltaNetShape(1, 1, 16, 40, 2)], ids=str
)
def test_a_graphs_fixed_launches_take_more_runs_than_they_have_programs(gpu, shape):
    check(gpu, torch.float32, shape, [1, 9, 3, 1], graph_size=16)


def test_equal_keys_do_not_upset_a_chunks_solution(gpu):
    check(gpu, torch.float32, DeltaNetShape(1, 1, 16, 16, 4), [32], repeats_a_token=True)

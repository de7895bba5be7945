"""Random steps whose prefixes nest, and their attention written out in float64."""

import dataclasses
import types

import numpy as np
import torch

from warmfleet.core.spec import FULL_ONLY
from warmfleet.models.config import AttentionShape, Rope
from warmfleet.workers.runner.plan import WindowPlan
from warmfleet.workers.runner.probes import probe_step


def step_info(block_size):
    spec = types.SimpleNamespace(block_size=block_size, groups=FULL_ONLY)
    return types.SimpleNamespace(spec=spec, vocab_size=259, num_blocks=1)


def attention_shape(heads, kv_heads, size, pairs=None, **changes):
    rope = Rope((1.0,) * (pairs or size // 2))
    return AttentionShape(heads, kv_heads, size, rope, **{"scale": size**-0.5} | changes)


def with_windows(plan, block_size, window, num_columns=2):
    """Lane `n` has the blocks of the plan's own tables, plus `n`. They start near the window."""
    starts = plan.positions[plan.query_starts[:-1]]
    firsts = (np.maximum(starts - window + 1, 0) // block_size // 8 * 8).astype(np.int32)
    tables = np.stack(
        [np.roll(table, -n) for table, n in zip(plan.block_tables, firsts, strict=True)]
    )
    columns = np.arange(num_columns, dtype=np.int32)[:, None]
    windows = WindowPlan(firsts, tables + columns[..., None], plan.kv_slots + columns * block_size)
    return dataclasses.replace(plan, windows=windows)


def step_of(block_size, query_lens, context_lens, tables):
    padded = np.zeros((len(tables), max(map(len, tables))), np.int32)
    for row, table in zip(padded, tables, strict=True):
        row[: len(table)] = table
    return probe_step(step_info(block_size), query_lens, context_lens, padded)


def nested_step(rng, block_size, query_lens, shared_lens=(64, 64, 128), most_own=150):
    """Each sequence follows a path of some depth down a binary tree of prefixes."""
    nodes, tables, context_lens = {}, [], []
    fresh = iter(range(10**9))
    for query_len in query_lens:
        table, path = [], ()
        for length in shared_lens[: rng.integers(len(shared_lens) + 1)]:
            path += (rng.random() < 0.25,)
            table += nodes.setdefault(path, [next(fresh) for _ in range(-(-length // block_size))])
        own = int(rng.integers(most_own)) + query_len
        context_lens.append(len(table) * block_size + own)
        tables.append(table + [next(fresh) for _ in range(-(-own // block_size))])
    scattered = rng.permutation(next(fresh)).astype(np.int32)
    return step_of(block_size, query_lens, context_lens, [scattered[table] for table in tables])


def random_pool(plan, block_size, kv_heads, size):
    """Keys and values that are NaN wherever the step has no business."""
    pool = torch.full((2, plan.block_tables.max() + 1, block_size, kv_heads, size), torch.nan)
    generator = torch.Generator().manual_seed(0)
    for table, length in zip(plan.block_tables, plan.context_lens, strict=True):
        at = np.arange(length)
        pool[:, table[at // block_size], at % block_size] = torch.randn(
            2, length, kv_heads, size, generator=generator
        )
    return pool


def written_out_attention(queries, keys, values, plan, shape=None, sinks=None):
    queries, keys, values = (each.cpu().double() for each in (queries, keys, values))
    outs, group = [], queries.shape[1] // keys.shape[2]
    scale, window, cap = (shape.scale, shape.window, shape.soft_cap) if shape else (None, 0, 0)
    for index, length in enumerate(plan.context_lens.tolist()):
        q = queries[plan.query_starts[index] : plan.query_starts[index + 1]]
        first = max(0, length - len(q) - window + 1) if window else 0
        k, v = (
            pool[plan.block_tables[index].tolist()]
            .flatten(0, 1)[first:length]
            .repeat_interleave(group, 1)
            for pool in (keys, values)
        )
        scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
        scores = cap * (scores / cap).tanh() if cap else scores
        ages = torch.arange(length - len(q), length)[:, None] - torch.arange(first, length)
        scores.masked_fill_((ages < 0) | (ages >= (window or length)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.cpu()[:, None, None].expand(-1, len(q), 1)], 2)
        outs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(v)], v))
    return torch.cat(outs)


def assert_close(found, expected):
    """Within the rounding of `found`'s type, for values of about 1."""
    limit = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[found.dtype]
    torch.testing.assert_close(
        found.cpu().double(), expected.cpu().double(), atol=limit, rtol=limit
    )

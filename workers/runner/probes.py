"""Made-up steps, for measuring and checking a runner before it serves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import BlockIds, Ints, Tokens
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.plan import (
    NO_ADAPTER,
    LogitRules,
    SamplingPlan,
    ScoringPlan,
    StatePlan,
    StepPlan,
    TokenMasks,
    WindowPlan,
)

PROBED_POSITIONS = 4096  # that start-up checks may use, whatever the model's limit
_NUM_TOP = 20


def probe_tokens(positions: NDArray[Any], owners: NDArray[Any] | int, vocab_size: int) -> Tokens:
    return np.array((positions * 7919 + owners * 104729 + 1000) % vocab_size, np.int32)


def probe_step(
    info: RunnerInfo,
    query_lens: Sequence[int],
    context_lens: Sequence[int],
    tables: BlockIds,
    num_blocks: int = 0,
) -> StepPlan:
    """Greedy, with log-probabilities. A token depends only on its sequence and position.

    It keeps to the pool's first `num_blocks`, if that is given.
    """
    size, count = info.spec.block_size, len(query_lens)
    starts = np.cumsum([0, *query_lens], dtype=np.int32)
    ends = np.array(context_lens, np.int32)
    owners = np.repeat(np.arange(count), query_lens)
    positions = (np.arange(starts[-1]) + (ends - starts[1:])[owners]).astype(np.int32)

    def each(value: float, dtype: type) -> np.ndarray:
        return np.full(count, value, dtype)

    sampling = SamplingPlan(
        rows=starts[1:] - 1,
        temperatures=each(0, np.float32),
        top_ks=each(0, np.int32),
        top_ps=each(1, np.float32),
        min_ps=each(0, np.float32),
        seeds=each(0, np.uint64),
        choices=each(0, np.int32),
        positions=ends,
        logprob_rows=np.arange(count, dtype=np.int32),
        num_top_logprobs=_NUM_TOP,
    )
    plan = StepPlan(
        token_ids=probe_tokens(positions, owners, info.vocab_size),
        positions=positions,
        kv_slots=tables[owners, positions // size].astype(np.int64) * size + positions % size,
        query_starts=starts,
        context_lens=ends,
        block_tables=tables,
        block_copies=np.zeros((0, 2), np.int32),
        sampling=sampling,
    )
    return _with_lanes(plan, info, num_blocks or info.num_blocks)


def _with_lanes(plan: StepPlan, info: RunnerInfo, num_blocks: int) -> StepPlan:
    """Windows and states take the pool's last blocks. In too small a pool, blocks collide."""
    groups, size, count = info.spec.groups, info.spec.block_size, len(plan.context_lens)
    lanes, last = np.arange(groups.tail_width, dtype=np.int32), num_blocks - 1
    if groups.is_recurrent:
        states = last - (np.arange(count, dtype=np.int32)[:, None] * len(lanes) + lanes)
        states %= num_blocks
        return replace(plan, states=StatePlan(states, states))
    if not groups.window:
        return plan
    tables = (last - (plan.block_tables * len(lanes) + lanes[:, None, None])) % num_blocks
    owners = np.repeat(np.arange(count), np.diff(plan.query_starts))
    slots = (
        tables[:, owners, plan.positions // size].astype(np.int64) * size + plan.positions % size
    )
    windows = WindowPlan(np.zeros(count, np.int32), tables, np.ascontiguousarray(slots))
    return replace(plan, windows=windows)


def at_top_of_pool(plan: StepPlan, info: RunnerInfo, num_used: int) -> StepPlan:
    """Moves a plan from the pool's first `num_used` blocks to its last."""
    offset = np.int32(info.num_blocks - num_used)
    assert offset >= 0
    slot_offset = int(offset) * info.spec.block_size
    windows, states = plan.windows, plan.states
    if windows:
        tables, slots = windows.block_tables + offset, windows.kv_slots + slot_offset
        windows = WindowPlan(windows.first_blocks, tables, slots)
    if states:
        states = StatePlan(states.sources + offset, states.targets + offset)
    return replace(
        plan,
        kv_slots=plan.kv_slots + slot_offset,
        block_tables=plan.block_tables + offset,
        windows=windows,
        states=states,
    )


def with_adapters(plan: StepPlan, num_slots: int) -> StepPlan:
    """From the last sequence back, they take turns: the first slot, the second, and none."""
    turns = np.array([0, min(1, num_slots - 1), NO_ADAPTER], np.int32)
    return replace(plan, adapters=np.resize(turns, len(plan.context_lens))[::-1].copy())


def largest_step(info: RunnerInfo, max_num_seqs: int) -> tuple[StepPlan, LogitRules]:
    """The full token budget, the longest context and every sampling feature, all in block 0."""
    longest = info.spec.max_model_len
    num_tokens = min(info.max_num_batched_tokens, max_num_seqs * longest)
    count = min(max_num_seqs, num_tokens)
    query_lens = [num_tokens // count + (index < num_tokens % count) for index in range(count)]
    tables = np.zeros((count, -(-longest // info.spec.block_size)), np.int32)
    plan = probe_step(info, query_lens, [longest, *query_lens[1:]], tables)
    if info.adapters:
        plan = with_adapters(plan, info.adapters.num_slots)
    rows: Ints = np.arange(count, dtype=np.int32)
    sampling = replace(
        plan.sampling,
        temperatures=np.ones(count, np.float32),
        top_ps=np.full(count, 0.9, np.float32),
    )
    masks = TokenMasks(rows, np.full((count, -(-info.vocab_size // 32)), -1, np.int32))
    scoring = ScoringPlan(np.arange(num_tokens, dtype=np.int32), plan.token_ids, _NUM_TOP)
    return replace(plan, sampling=sampling, scoring=scoring), LogitRules(masks=masks)

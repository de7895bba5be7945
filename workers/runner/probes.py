"""Made-up steps, for measuring and checking a runner before it serves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import BlockIds, Ints, Longs, Tokens
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.plan import (
    NO_ADAPTER,
    HeadPlan,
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
    """Makes up varied tokens, each from its position and the index of its sequence alone."""
    return np.array((positions * 7919 + owners * 104729 + 1000) % vocab_size, np.int32)


def probe_step(
    info: RunnerInfo,
    query_lens: Sequence[int],
    context_lens: Sequence[int],
    tables: BlockIds,
    num_blocks: int = 0,
) -> StepPlan:
    """Makes a step of these sequences that samples greedily, with log-probabilities.

    `tables` are those of full attention. Other cache groups keep to the pool's first `num_blocks`,
    if that is given.
    """
    count = len(query_lens)
    starts = np.cumsum([0, *query_lens], dtype=np.int32)
    ends = np.array(context_lens, np.int32)
    owners = np.repeat(np.arange(count), query_lens)  # [tokens]: the sequence of each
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
        kv_slots=_kv_slots(tables, owners, positions, info.spec.block_size),
        query_starts=starts,
        context_lens=ends,
        block_tables=tables,
        block_copies=np.zeros((0, 2), np.int32),
        sampling=sampling,
    )
    return _with_tail_group(plan, info, num_blocks or info.num_blocks)


def _kv_slots(tables: BlockIds, owners: NDArray[Any], positions: Ints, block_size: int) -> Longs:
    """Looks up each token's slot, in tables of [sequences, width] or in several such."""
    blocks = tables[..., owners, positions // block_size].astype(np.int64)
    return np.ascontiguousarray(blocks * block_size + positions % block_size)


def _with_tail_group(plan: StepPlan, info: RunnerInfo, num_blocks: int) -> StepPlan:
    """Gives windows or states the pool's last blocks. In too small a pool, blocks collide."""
    groups = info.spec.groups
    count = len(plan.context_lens)
    columns = np.arange(groups.tail_width, dtype=np.int32)
    last_block = num_blocks - 1
    if groups.is_recurrent:
        from_end = np.arange(count, dtype=np.int32)[:, None] * len(columns) + columns
        states = (last_block - from_end) % num_blocks  # [sequences, columns]
        return replace(plan, states=StatePlan(states, states))
    if not groups.window:
        return plan
    from_end = plan.block_tables * len(columns) + columns[:, None, None]
    tables = (last_block - from_end) % num_blocks  # [columns, sequences, width]
    owners = np.repeat(np.arange(count), np.diff(plan.query_starts))
    slots = _kv_slots(tables, owners, plan.positions, info.spec.block_size)
    return replace(plan, windows=WindowPlan(np.zeros(count, np.int32), tables, slots))


def at_top_of_pool(plan: StepPlan, info: RunnerInfo, num_used: int) -> StepPlan:
    """Moves a plan from the pool's first `num_used` blocks to its last."""
    offset = np.int32(info.num_blocks - num_used)
    assert offset >= 0
    slot_offset = int(offset) * info.spec.block_size
    windows = plan.windows
    if windows:
        windows = replace(
            windows,
            block_tables=windows.block_tables + offset,
            kv_slots=windows.kv_slots + slot_offset,
        )
    states = plan.states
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
    """Gives the sequences, from the last one back, the LoRA slots 0, 1 and none in turn."""
    turns = np.array([0, min(1, num_slots - 1), NO_ADAPTER], np.int32)
    return replace(plan, adapters=np.resize(turns, len(plan.context_lens))[::-1].copy())


def with_head_plan(plan: StepPlan, is_draft: bool = False) -> StepPlan:
    """Has the prediction head take part in a step, or run alone."""
    rows = np.arange(len(plan.context_lens), dtype=np.int32)
    return replace(plan, head=HeadPlan(rows, np.zeros((0, 2), np.int32), is_draft))


def draft_pass(info: RunnerInfo, num_seqs: int) -> StepPlan:
    """Makes a pass of the prediction head for so many sequences, all in block 0."""
    plan = probe_step(info, [1] * num_seqs, [2] * num_seqs, np.zeros((num_seqs, 2), np.int32))
    sampling = replace(plan.sampling, num_top_logprobs=0)
    return with_head_plan(replace(plan, sampling=sampling), is_draft=True)


def largest_step(info: RunnerInfo, max_num_seqs: int) -> tuple[StepPlan, LogitRules]:
    """Makes the step that takes the most working memory.

    It has the full token budget, the longest context and every sampling feature, all in block 0.
    """
    longest = info.spec.max_model_len
    num_tokens = min(info.max_num_batched_tokens, max_num_seqs * longest)
    count = min(max_num_seqs, num_tokens)
    length, num_longer = divmod(num_tokens, count)
    query_lens = [length + 1] * num_longer + [length] * (count - num_longer)
    tables = np.zeros((count, -(-longest // info.spec.block_size)), np.int32)
    plan = probe_step(info, query_lens, [longest, *query_lens[1:]], tables)
    if info.adapters:
        plan = with_adapters(plan, info.adapters.num_slots)
    if info.has_head:
        plan = with_head_plan(plan)
    rows: Ints = np.arange(count, dtype=np.int32)
    sampling = replace(
        plan.sampling,
        temperatures=np.ones(count, np.float32),
        top_ps=np.full(count, 0.9, np.float32),
    )
    masks = TokenMasks(rows, np.full((count, -(-info.vocab_size // 32)), -1, np.int32))
    scoring = ScoringPlan(np.arange(num_tokens, dtype=np.int32), plan.token_ids, _NUM_TOP)
    return replace(plan, sampling=sampling, scoring=scoring), LogitRules(masks=masks)

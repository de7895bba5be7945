"""Builds one step's plan from the slot arrays, and remembers what its rows mean."""

from dataclasses import dataclass

import numpy as np

from warmfleet.core.arrays import BlockIds, Ints, Longs
from warmfleet.messages.generation import Logprobs
from warmfleet.workers.runner.plan import (
    NO_RULES,
    LogitRules,
    SamplingPlan,
    ScoringPlan,
    StepPlan,
    TokenMasks,
)
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.edits import Edits
from warmfleet.workers.scheduler.requests import Sequence
from warmfleet.workers.scheduler.slots import Slots

_NO_COPIES: BlockIds = np.empty((0, 2), np.int32)


@dataclass(frozen=True, slots=True)
class Step:
    plan: StepPlan
    slots: Ints  # of the plan's sequences
    num_prompt_tokens: int
    promised: BlockIds  # published blocks that this step writes
    copies: dict[int, BlockIds]  # taken over from `Slots.copies`
    held: Ints  # every slot whose blocks or token it writes
    sampled_slots: Ints
    sampled_keys: Longs
    watched_rows: Ints
    scored: list[tuple[Logprobs, slice]]  # where each run of the scoring rows belongs
    # As `kernels.advance` returns them.
    before: Ints
    caught_up: Ints
    filling: Ints
    num_prefill_tokens: int


def begin_step(
    slots: Slots, candidates: Ints, promised: BlockIds, scoring: list[Sequence], block_size: int
) -> Step:
    """Builds the step, and moves its sequences on so that the next one can be planned."""
    rows = slots.rows
    scheduled, num_prompt_tokens = kernels.select_scheduled(rows, candidates)
    inputs, carried = kernels.build_inputs(rows, slots.tokens, slots.tables, scheduled, block_size)
    sampled, token_rows, watched, logprob_rows, num_top = kernels.list_sampled(rows, scheduled)
    keys, settings = kernels.build_sampling(rows, sampled)
    sampling = SamplingPlan(
        token_rows, *settings, logprob_rows if len(logprob_rows) else None, num_top
    )
    scoring_plan, scored = _plan_scoring(slots, scoring)
    copies, slots.copies, slots.sampled = slots.copies, {}, sampled
    pairs = np.hstack(list(copies.values())).T.copy() if copies else _NO_COPIES
    plan = StepPlan(*inputs, pairs, sampling, scoring_plan, carried)
    if slots.lanes:
        plan = slots.lanes.add_to(plan, scheduled)
    held = np.concatenate([scheduled, sampled, np.fromiter(copies, np.int32)])
    slots.hold(held)
    progress = kernels.advance(rows, scheduled, sampled, block_size)
    return Step(
        plan,
        scheduled,
        num_prompt_tokens,
        promised,
        copies,
        held,
        sampled,
        keys,
        watched,
        scored,
        *progress,
    )


def build_rules(slots: Slots, step: Step) -> LogitRules:
    rows = step.watched_rows
    if not len(rows):
        return NO_RULES
    found = zip(
        rows.tolist(), map(slots.occupants.get, step.sampled_slots[rows].tolist()), strict=True
    )
    watched = {row: sequence for row, sequence in found if sequence is not None}
    edits = {row: each.edits for row, each in watched.items() if each.edits is not None}
    masks = {row: each.constraint.mask for row, each in watched.items() if each.constraint}
    return LogitRules(Edits.join(edits) if edits else None, _join_masks(masks) if masks else None)


def store_scores(step: Step, scores: Logprobs) -> None:
    start = 0
    for into, positions in step.scored:
        rows = slice(start, start + positions.stop - positions.start)
        part = slice_logprobs(scores, rows, into.top.shape[1])
        into.chosen[positions], into.top_ids[positions] = part.chosen, part.top_ids
        into.top[positions] = part.top
        start = rows.stop


def slice_logprobs(logprobs: Logprobs, rows: slice, num_top: int) -> Logprobs:
    return Logprobs(
        logprobs.chosen[rows].copy(),
        logprobs.top_ids[rows, :num_top].copy(),
        logprobs.top[rows, :num_top].copy(),
    )


def _join_masks(by_row: dict[int, Ints]) -> TokenMasks:
    return TokenMasks(np.array(list(by_row), np.int32), np.stack(list(by_row.values())))


def _plan_scoring(
    slots: Slots, sequences: list[Sequence]
) -> tuple[ScoringPlan | None, list[tuple[Logprobs, slice]]]:
    rows, targets, scored = [], [], []
    for sequence in sequences:
        scores, row = sequence.request.scores, slots.rows[sequence.slot]
        assert scores is not None
        start = int(row["num_computed"])
        end = min(start + int(row["num_scheduled"]), len(scores.chosen))
        if start < end:
            rows.append(np.arange(end - start, dtype=np.int32) + row["query_start"])
            targets.append(sequence.tokens[start + 1 : end + 1])
            scored.append((scores, slice(start, end)))
    if not scored:
        return None, []
    num_top = max(scores.top.shape[1] for scores, _ in scored)
    return ScoringPlan(np.concatenate(rows), np.concatenate(targets), num_top), scored

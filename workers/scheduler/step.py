"""Builds one step's plan from the slot arrays, and remembers what its rows mean."""

import contextlib
from dataclasses import dataclass

import numpy as np

from warmfleet.core.arrays import BlockIds, Ints, Longs, Tokens
from warmfleet.core.errors import InvalidRequestError
from warmfleet.wire.generation import Logprobs
from warmfleet.workers.runner.plan import (
    NO_RULES,
    LogitRules,
    SamplingPlan,
    ScoringPlan,
    StepPlan,
    TokenMasks,
)
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.edits import Entries, join_entries
from warmfleet.workers.scheduler.kernels import NO_DRAFT
from warmfleet.workers.scheduler.requests import Sequence, TokenConstraint, allows
from warmfleet.workers.scheduler.slots import Slots

_NO_COPIES: BlockIds = np.empty((0, 2), np.int32)
# Everyone waits for masks, so one sequence's drafts get this long, and the rest go unchecked.
_DRAFT_MASKS_S = 0.005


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
    drafts: Tokens  # what each sampled row must give, for the next to count as its sequence's too
    num_drafts: int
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
    sampled, token_rows, drafts, watched, logprob_rows, num_top, num_drafts = kernels.list_sampled(
        rows, slots.tokens, scheduled
    )
    keys, settings = kernels.build_sampling(rows, sampled)
    sampling = SamplingPlan(
        token_rows, *settings, logprob_rows if len(logprob_rows) else None, num_top
    )
    scoring_plan, scored = _plan_scoring(slots, scoring)
    copies, slots.copies, slots.sampled = slots.copies, {}, sampled
    pairs = np.hstack(list(copies.values())).T.copy() if copies else _NO_COPIES
    adapters = slots.adapters.of_step(scheduled)
    plan = StepPlan(*inputs, pairs, sampling, scoring_plan, carried, adapters=adapters)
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
        drafts,
        num_drafts,
        watched,
        scored,
        *progress,
    )


def build_rules(slots: Slots, step: Step) -> LogitRules:
    rows = step.watched_rows
    if not len(rows):
        return NO_RULES
    edits: dict[int, Entries] = {}
    masks: dict[int, Ints] = {}
    drafts, end = step.drafts.tolist(), 0
    for row, slot in zip(rows.tolist(), step.sampled_slots[rows].tolist(), strict=True):
        if row < end or (sequence := slots.occupants.get(slot)) is None:
            continue
        end = drafts.index(NO_DRAFT, row) + 1
        draft = drafts[row : end - 1]
        if sequence.constraint:
            found = _masks_along(sequence.constraint, draft)
            masks.update(enumerate(found, row))
            draft, step.drafts[row + len(found) - 1] = draft[: len(found) - 1], NO_DRAFT
        if sequence.edits is not None:
            edits.update(enumerate(sequence.edits.along(draft), row))
    return LogitRules(join_entries(edits) if edits else None, _join_masks(masks) if masks else None)


def _masks_along(constraint: TokenConstraint, draft: list[int]) -> list[Ints]:
    """Its mask now, and after each drafted token for as long as the text can go on."""
    masks, cost_s = [constraint.mask], 0.0
    if draft:
        ahead = constraint.copy()
        with contextlib.suppress(InvalidRequestError):
            for token_id in draft:
                if cost_s > _DRAFT_MASKS_S or not allows(ahead.mask, token_id):
                    break
                if ahead.advance(token_id):
                    break
                masks.append(ahead.mask)
                cost_s += ahead.cost_s
    return masks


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

"""Builds one step's plan from the batch table, and remembers what its samples mean."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import BlockIds, Ints, Longs, Tokens
from warmfleet.core.errors import InvalidRequestError
from warmfleet.wire.generation import Logprobs, Priority
from warmfleet.workers.runner.plan import (
    NO_RULES,
    LogitRules,
    PoolingPlan,
    SamplingPlan,
    ScoringPlan,
    StepPlan,
    TokenMasks,
)
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.batch_table import BatchTable
from warmfleet.workers.scheduler.edits import Entries, join_entries
from warmfleet.workers.scheduler.kernels import NO_DRAFT
from warmfleet.workers.scheduler.requests import Sequence, TokenConstraint, allows

_NO_COPIES: BlockIds = np.empty((0, 2), np.int32)
# Everyone waits for masks, so one sequence's drafts get this long, and the rest go unchecked.
_DRAFT_MASKS_S = 0.005


class ScoredRun(NamedTuple):
    """Where one sequence's share of a step's scores belongs."""

    into: Logprobs  # of its whole prompt
    positions: slice
    row: int


class Samples(NamedTuple):
    """The tokens that a step samples. A sequence with drafts or forks has several in a run."""

    plan: SamplingPlan
    rows: Ints  # [samples]: of the batch table
    keys: Longs  # [samples]: of the requests
    drafts: Tokens  # [samples]: what each must give for the next one to count, or NO_DRAFT
    num_drafts: int
    with_rules: Ints  # the samples that have logit edits or a constraint


class Step(NamedTuple):
    """A step in flight: the runner's plan, and all that it takes to commit or undo it."""

    plan: StepPlan
    rows: Ints  # of the plan's sequences
    samples: Samples
    num_prompt_tokens: int
    num_prefill_tokens: int  # those, and tokens that are computed again after a preemption
    pending: BlockIds  # registered blocks that this step writes
    fork_copies: dict[int, BlockIds]  # taken over from `BatchTable.fork_copies`
    held_rows: Ints  # every row whose blocks or token it writes
    prefilled_rows: Ints  # whose prefill it ends
    filling_rows: Ints  # that fill a block with generated tokens
    scored: list[ScoredRun]
    before: Ints  # for `kernels.rewind`
    is_idle: bool  # It only prepares a next turn.


def begin_step(
    table: BatchTable, candidates: Ints, pending: BlockIds, scoring: list[Sequence], block_size: int
) -> Step:
    """Builds the step, and moves its sequences on so that the next one can be planned."""
    rows, num_prompt_tokens = kernels.select_scheduled(table.records, candidates)
    token_ids, positions, kv_slots, query_starts, context_lens, block_tables, carried = (
        kernels.build_inputs(table.records, table.tokens, table.block_tables, rows, block_size)
    )
    samples = _plan_samples(table, rows)
    table.newest_sampled_rows = samples.rows
    scoring_plan, scored = _plan_scoring(table, scoring)
    head = table.plan_head(rows)
    fork_copies = table.fork_copies
    table.fork_copies = {}
    plan = StepPlan(
        token_ids=token_ids,
        positions=positions,
        kv_slots=kv_slots,
        query_starts=query_starts,
        context_lens=context_lens,
        block_tables=block_tables,
        block_copies=np.hstack(list(fork_copies.values())).T.copy() if fork_copies else _NO_COPIES,
        sampling=samples.plan,
        scoring=scoring_plan,
        carried=carried,
        adapters=table.lora_slots.of_step(rows),
        head=head,
    )
    plan = table.add_groups_to_plan(plan, rows)

    held_rows = np.concatenate([rows, samples.rows])
    if fork_copies:
        held_rows = np.append(held_rows, np.fromiter(fork_copies, np.int32))
    table.hold(held_rows)
    before, prefilled_rows, filling_rows, num_prefill_tokens = kernels.advance(
        table.records, rows, samples.rows, block_size
    )
    if len(prefilled_rows):
        plan = _with_pooling(plan, table, rows, prefilled_rows)
    return Step(
        plan=plan,
        rows=rows,
        samples=samples,
        num_prompt_tokens=num_prompt_tokens,
        num_prefill_tokens=num_prefill_tokens,
        pending=pending,
        fork_copies=fork_copies,
        held_rows=held_rows,
        prefilled_rows=prefilled_rows,
        filling_rows=filling_rows,
        scored=scored,
        before=before,
        is_idle=table.sequences[int(rows[0])].priority is Priority.IDLE,
    )


def build_rules(table: BatchTable, step: Step) -> LogitRules:
    """Returns the logit edits and masks of a step's samples, those that check drafts included."""
    samples = step.samples
    if not len(samples.with_rules):
        return NO_RULES
    edits: dict[int, Entries] = {}
    masks: dict[int, Ints] = {}
    drafts = samples.drafts.tolist()
    rows = samples.rows[samples.with_rules].tolist()
    end = 0
    for first, row in zip(samples.with_rules.tolist(), rows, strict=True):
        sequence = table.sequences.get(row)
        if first < end or sequence is None:
            continue  # The sequence's first sample has dealt with this one, or it has left.
        end = drafts.index(NO_DRAFT, first) + 1
        draft = drafts[first : end - 1]
        if sequence.constraint:
            found = _masks_along(sequence.constraint, draft)
            masks.update(enumerate(found, first))
            # A sample without a mask must not count, so the draft ends where the masks do.
            draft = draft[: len(found) - 1]
            samples.drafts[first + len(draft)] = NO_DRAFT
        if sequence.edits is not None:
            edits.update(enumerate(sequence.edits.along(draft), first))
    return LogitRules(
        edits=join_entries(edits) if edits else None,
        masks=_join_masks(masks) if masks else None,
    )


def store_scores(step: Step, scores: Logprobs) -> None:
    """Copies a step's log-probabilities of prompt tokens to the requests that asked for them."""
    start = 0
    for into, positions, _ in step.scored:
        end = start + positions.stop - positions.start
        num_top = into.top.shape[1]
        into.chosen[positions] = scores.chosen[start:end]
        into.top_ids[positions] = scores.top_ids[start:end, :num_top]
        into.top[positions] = scores.top[start:end, :num_top]
        start = end


def _plan_samples(table: BatchTable, rows: Ints) -> Samples:
    sampled_rows, logits_at, drafts, with_rules, with_logprobs, num_top, num_drafts = (
        kernels.list_samples(table.records, table.tokens, rows)
    )
    keys, choices, positions = kernels.identify_samples(table.records, sampled_rows)
    plan = SamplingPlan(
        rows=logits_at,
        choices=choices,
        positions=positions,
        logprob_rows=with_logprobs if len(with_logprobs) else None,
        num_top_logprobs=num_top,
        **table.sampling_columns(sampled_rows),
    )
    return Samples(
        plan=plan,
        rows=sampled_rows,
        keys=keys,
        drafts=drafts,
        num_drafts=num_drafts,
        with_rules=with_rules,
    )


def _with_pooling(plan: StepPlan, table: BatchTable, rows: Ints, prefilled_rows: Ints) -> StepPlan:
    """Asks for the embeddings and scores of the prompts that end in this step, if any wants one."""
    sequences = table.sequences
    asked = {row: sequences[row].request.submission.pooling for row in prefilled_rows.tolist()}
    if not any(asked.values()):
        return plan
    wanted = {index: each for index, row in enumerate(rows.tolist()) if (each := asked.get(row))}
    pooling = PoolingPlan(np.array(list(wanted), np.int32), tuple(wanted.values()))
    return replace(plan, pooling=pooling)


def _masks_along(constraint: TokenConstraint, draft: list[int]) -> list[Ints]:
    """Returns the mask now, and after each drafted token for as long as the text can go on."""
    masks = [constraint.mask]
    if not draft:
        return masks
    ahead = constraint.copy()
    cost_s = 0.0
    with contextlib.suppress(InvalidRequestError):
        for token_id in draft:
            if cost_s > _DRAFT_MASKS_S or not allows(ahead.mask, token_id):
                break
            is_complete = ahead.advance(token_id)
            if is_complete:
                break
            masks.append(ahead.mask)
            cost_s += ahead.cost_s
    return masks


def _join_masks(by_sample: dict[int, Ints]) -> TokenMasks:
    return TokenMasks(np.array(list(by_sample), np.int32), np.stack(list(by_sample.values())))


def _plan_scoring(
    table: BatchTable, sequences: list[Sequence]
) -> tuple[ScoringPlan | None, list[ScoredRun]]:
    """Lists the step's prompt tokens whose successors are to be scored."""
    token_indices = []
    targets = []
    scored = []
    for sequence in sequences:
        scores = sequence.request.scores
        assert scores is not None
        record = table.records[sequence.row]
        start = int(record["num_computed"])
        end = min(start + int(record["num_scheduled"]), len(scores.chosen))
        if start < end:
            token_indices.append(np.arange(end - start, dtype=np.int32) + record["query_start"])
            targets.append(sequence.tokens[start + 1 : end + 1])
            scored.append(ScoredRun(scores, slice(start, end), sequence.row))
    if not scored:
        return None, []
    num_top = max(run.into.top.shape[1] for run in scored)
    return ScoringPlan(np.concatenate(token_indices), np.concatenate(targets), num_top), scored

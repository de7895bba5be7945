"""Takes in a step's result: checks its drafts, appends its tokens, and starts and ends requests."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from warmfleet.cache.pool import BlockPool
from warmfleet.core.arrays import Floats, Ints, Tokens
from warmfleet.core.errors import InvalidRequestError
from warmfleet.wire.generation import EndReason, Failure, Logprobs
from warmfleet.workers.runner.plan import StepResult
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.admission import Admission
from warmfleet.workers.scheduler.batch_table import BatchTable
from warmfleet.workers.scheduler.ledger import Ledger, NewTokens
from warmfleet.workers.scheduler.requests import Limits, LiveRequest, Sequence
from warmfleet.workers.scheduler.scores import ScoreCache
from warmfleet.workers.scheduler.step import Step, store_scores
from warmfleet.workers.scheduler.transfers import TransferPlanner

_NOT_FINITE = "The model's result is not finite; try a wider --dtype."


class _Verified(NamedTuple):
    """What is left of a step once its wrong drafts are taken back."""

    samples: Ints  # that count
    filling_rows: Ints  # that have filled a block with generated tokens
    context_lens: Ints  # of the step's rows


class _Endings(NamedTuple):
    """The sequences and requests that a step's tokens have ended."""

    reasons: dict[Sequence, EndReason]
    failures: list[Failure]


class StepCommitter:
    """Brings the batch table, the cache and the ledger up to date with a step that has run."""

    def __init__(
        self,
        limits: Limits,
        pool: BlockPool,
        table: BatchTable,
        admission: Admission,
        ledger: Ledger,
        transfers: TransferPlanner,
        scores: ScoreCache,
    ) -> None:
        self._limits = limits
        self._pool = pool
        self._table = table
        self._admission = admission
        self._ledger = ledger
        self._transfers = transfers
        self._scores = scores
        self.num_drafted = 0
        self.num_accepted = 0
        self.mask_costs_s: defaultdict[LiveRequest, float] = defaultdict(float)  # until taken

    def commit(self, step: Step, result: StepResult, prefill_tokens_per_s: float) -> None:
        """Takes in the oldest step. `result` has a token of the vocabulary for each sample."""
        verified = self._verify_drafts(step, result.token_ids)
        self._commit_blocks(step, verified)
        if result.scores is not None:
            store_scores(step, result.scores)
            self._cache_scores(step)
        if step.plan.pooling is not None:
            self._store_pooled(step.rows[step.plan.pooling.sequences], result.pooled)

        # A request's start is reported before its first token. Cancelled ones have left the table.
        sequences = self._table.sequences
        prefilled = [sequences[row] for row in step.prefilled_rows.tolist() if row in sequences]
        for sequence in prefilled:
            if not sequence.request.has_started:
                if sequence.max_len > len(sequence.tokens) + 1:  # Or else it is about to leave.
                    self._transfers.note_served(sequence)
                self._ledger.start(sequence.request, prefill_tokens_per_s)

        endings = self._append_tokens(step, result, verified.samples)
        for sequence in prefilled:
            self._finish_prefill(sequence, endings.reasons)
        for sequence, reason in endings.reasons.items():
            self._ledger.end(sequence, reason)
        for failure in endings.failures:
            if failure.key in self._ledger.requests:  # Two of its choices may have failed.
                self._ledger.fail(failure)

    def _cache_scores(self, step: Step) -> None:
        for run in step.scored:
            if self._table.records["is_cacheable"][run.row]:  # It is not, once it has left.
                hashes = self._table.sequences[run.row].hashes
                self._scores.store(hashes, run.into, run.positions)

    def _store_pooled(self, rows: Ints, vectors: tuple[Floats, ...]) -> None:
        """Gives each request its embedding or its score. An overflow fails only its own."""
        sequences = self._table.sequences
        for row, pooled in zip(rows.tolist(), vectors, strict=True):
            if row not in sequences:
                continue
            request = sequences[row].request
            if np.isfinite(pooled).all():
                request.pooled = pooled
            else:
                self._ledger.fail(Failure(request.submission.key, _NOT_FINITE))

    def _verify_drafts(self, step: Step, token_ids: Tokens) -> _Verified:
        table = self._table
        samples = step.samples
        if not samples.num_drafts:
            everything = np.arange(len(samples.rows), dtype=np.int32)
            return _Verified(everything, step.filling_rows, step.plan.context_lens)
        kept, set_back = kernels.reject(
            table.records, samples.rows, samples.drafts, token_ids, self._limits.block_size
        )
        num_rejected = len(samples.rows) - len(kept)
        self.num_drafted += samples.num_drafts
        self.num_accepted += samples.num_drafts - num_rejected
        table.set_back(set_back)
        filling_rows = step.filling_rows
        if len(filling_rows) and len(set_back):
            filling_rows = np.setdiff1d(filling_rows, set_back)
        return _Verified(kept, filling_rows, table.num_computed[step.rows])

    def _commit_blocks(self, step: Step, verified: _Verified) -> None:
        """Marks what the step wrote as written, and lets go of all that it held."""
        if len(step.pending):
            self._pool.mark_written(step.pending)
        if len(verified.filling_rows):
            self._table.register_generated_blocks(verified.filling_rows)
        for copies in step.fork_copies.values():
            self._pool.free(copies[0])
        self._table.commit_groups(step.rows, verified.context_lens)
        self._table.release(step.held_rows)

    def _finish_prefill(self, sequence: Sequence, reasons: dict[Sequence, EndReason]) -> None:
        """Splits a sequence's forks off. Those that end at once go first, and so take no block."""
        if len(sequence.tokens) == sequence.max_len:  # Nothing was left to sample.
            reasons.update(dict.fromkeys((sequence, *sequence.forks), EndReason.LENGTH))
        if sequence.forks:
            for fork in [fork for fork in sequence.forks if fork in reasons]:
                self._ledger.end(fork, reasons.pop(fork))
            self._admission.split(sequence)

    def _append_tokens(self, step: Step, result: StepResult, kept: Ints) -> _Endings:
        table = self._table
        samples = step.samples
        positions = samples.plan.positions
        token_ids = result.token_ids
        live, notable = kernels.append_tokens(
            table.records,
            table.tokens,
            samples.rows,
            kept,
            positions,
            token_ids,
            self._ledger.stop_counts,
        )
        new_tokens = NewTokens(
            keys=samples.keys[live],
            choices=samples.plan.choices[live],
            token_ids=token_ids[live],
            logprobs=self._split_logprobs(step, result.logprobs, live),
        )
        self._ledger.add_tokens(new_tokens)

        endings = _Endings({}, [])
        if not len(notable):
            return endings
        columns = (column[notable].tolist() for column in (samples.rows, token_ids, positions))
        for row, token_id, position in zip(*columns, strict=True):
            sequence = table.sequences[row]
            request = sequence.request
            try:
                is_complete = self._advance_rules(sequence, token_id)
            except InvalidRequestError as error:
                endings.failures.append(Failure(request.submission.key, error.problem, error.field))
                continue
            if is_complete or token_id in request.stop_token_ids:
                endings.reasons[sequence] = EndReason.STOP
            elif position + 1 == sequence.max_len:
                endings.reasons[sequence] = EndReason.LENGTH
        return endings

    def _advance_rules(self, sequence: Sequence, token_id: int) -> bool:
        """Gives a token to a sequence's edits and constraint. Returns whether its text is done."""
        if sequence.edits is not None:
            sequence.edits.append(token_id)
        if sequence.constraint is None:
            return False
        is_complete = sequence.constraint.advance(token_id)
        self.mask_costs_s[sequence.request] += sequence.constraint.cost_s
        return is_complete

    def _split_logprobs(
        self, step: Step, logprobs: Logprobs | None, live: Ints
    ) -> dict[int, Logprobs]:
        """Cuts out each sample's log-probabilities, keyed by its index among the `live` samples."""
        wanting = step.samples.plan.logprob_rows
        if wanting is None or logprobs is None:
            return {}
        counts = self._table.records["num_logprobs"][step.samples.rows[wanting]].tolist()
        indices = {sample: index for index, sample in enumerate(live.tolist())}
        return {
            indices[sample]: Logprobs(
                chosen=logprobs.chosen[i : i + 1].copy(),
                top_ids=logprobs.top_ids[i : i + 1, : counts[i]].copy(),
                top=logprobs.top[i : i + 1, : counts[i]].copy(),
            )
            for i, sample in enumerate(wanting.tolist())
            if sample in indices
        }

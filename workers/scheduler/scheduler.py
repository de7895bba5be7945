"""Plans a step, then takes in its result or undoes it."""

import functools
from collections import defaultdict, deque

import numpy as np

from warmfleet.cache.hashing import HASH_BYTES, hash_blocks
from warmfleet.cache.host_tier import HostTier
from warmfleet.cache.pool import BlockPool
from warmfleet.core.arrays import BlockIds, Ints
from warmfleet.core.errors import InvalidRequestError
from warmfleet.wire.generation import EndReason, Failure, Logprobs, RequestKey, Sampling, Submission
from warmfleet.wire.placement import CacheHint
from warmfleet.workers.runner.plan import LogitRules, StepResult
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.admission import Admission
from warmfleet.workers.scheduler.drafter import Drafter, SuffixDrafter
from warmfleet.workers.scheduler.lanes import NO_BLOCKS
from warmfleet.workers.scheduler.ledger import Ledger
from warmfleet.workers.scheduler.requests import (
    Limits,
    LiveRequest,
    Sequence,
    State,
    check_submission,
)
from warmfleet.workers.scheduler.speculation import Speculation
from warmfleet.workers.scheduler.step import (
    Step,
    begin_step,
    build_rules,
    slice_logprobs,
    store_scores,
)

MAX_LONE_FAILURES = 2
# A request whose masks take longer than this in one step then gives way to others for as long.
COSTLY_MASKS_S = 0.02


class Scheduler:
    """Each step that `plan` gives is later taken in by `commit`, in order, or by `undo`.

    A step may be planned while the one before it is in flight. It then counts on that step's
    blocks and tokens, and so falls with it. What cannot count on them waits: `plan` gives nothing
    while a step is in flight if it would have to preempt, or to find the cause of a failure, or
    if that step has drafts.
    """

    def __init__(
        self,
        limits: Limits,
        pool: BlockPool,
        host: HostTier | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        self.limits = limits
        self._pool = pool
        self.admission = Admission(limits, pool, host)
        self.ledger = Ledger(limits, self.admission)
        self.in_flight: deque[Step] = deque()
        self._slots = self.admission.slots
        self.speculation = drafter and Speculation(
            limits, self._slots, drafter, self.ledger.stop_counts
        )
        self.num_drafted = self.num_accepted = 0
        # Sequences of a failed step run alone until they are past where it would have left them.
        self._suspects: dict[Sequence, int] = {}
        self._mask_costs_s: defaultdict[LiveRequest, float] = defaultdict(float)  # of the last step

    def plan(self, now_s: float) -> Step | None:
        """None if nothing can run until a submission comes, a copy ends or a step is taken in."""
        admission, limits, slots = self.admission, self.limits, self._slots
        assert len(self.in_flight) <= 1
        is_idle = not self.in_flight
        if self._mask_costs_s or admission.resting:
            self._update_rests(now_s)
        if not is_idle and (self._suspects or self.in_flight[0].num_drafts):
            return None
        if not admission.share_adapter_slots(now_s, is_idle):
            return None
        if not admission.make_way_for_online(is_idle):
            return None
        num_preemptions = admission.num_preemptions
        while True:
            suspect = self._next_suspect(now_s)
            if (grown := admission.grow(suspect, is_idle)) is None:
                return None
            if suspect is None or suspect.state is State.RUNNING:
                break
        candidates, new_blocks = grown
        budget = kernels.schedule(
            slots.rows,
            slots.tables,
            candidates,
            new_blocks,
            limits.block_size,
            limits.max_num_batched_tokens,
            limits.max_chunk_tokens,
        )
        num_put_off, promised = self._publish(candidates)
        budget += num_put_off
        # The blocks that a preemption has just freed are for those who stayed to grow into.
        is_crowded = admission.num_preemptions > num_preemptions and len(candidates)
        if suspect is None and not is_crowded and admission.waiting:
            promised = np.concatenate([promised, *self._admit(budget, now_s)])
            candidates = admission.ready_slots()
        if not len(candidates):
            return None
        if self.speculation and suspect is None:
            self.speculation.add_drafts(candidates, budget)
        seated = (slots.occupants[slot] for slot in candidates) if self.ledger.num_scoring else ()
        scoring = [sequence for sequence in seated if sequence.request.scores is not None]
        self.in_flight.append(begin_step(slots, candidates, promised, scoring, limits.block_size))
        return self.in_flight[-1]

    def rules(self) -> LogitRules:
        """For the step in flight, once every step before it has been committed."""
        (step,) = self.in_flight
        return build_rules(self._slots, step)

    def commit(self, result: StepResult, prefill_tokens_per_s: float) -> None:
        """Takes in the oldest step. `result` has a token of the vocabulary for each sampled row."""
        step, slots, ledger = self.in_flight.popleft(), self._slots, self.ledger
        self.admission.prefill_tokens_per_s = prefill_tokens_per_s
        self._pool.mark_written(step.promised)
        kept, filling, ends_at = self._check_drafts(step, result)
        if len(filling):
            slots.publish_answers(filling)
        for copy in step.copies.values():
            self._pool.free(copy[0])
        if slots.lanes:
            slots.lanes.commit(step.slots, ends_at)
        slots.let_go(step.held)
        if result.scores is not None:
            store_scores(step, result.scores)
        prefilled = list(filter(None, map(slots.occupants.get, step.caught_up.tolist())))
        for sequence in prefilled:
            if not sequence.request.has_started:
                self.admission.transfers.note_served(sequence)
                ledger.start(sequence.request, prefill_tokens_per_s)
        ends, failures = self._append_tokens(step, result, kept)
        for sequence in prefilled:
            if len(sequence.tokens) == sequence.max_len:
                ends |= dict.fromkeys((sequence, *sequence.forks), EndReason.LENGTH)
            if sequence.forks:
                for fork in [fork for fork in sequence.forks if fork in ends]:
                    ledger.end(fork, ends.pop(fork))
                self.admission.split(sequence)
        for sequence, reason in ends.items():
            ledger.end(sequence, reason)
        for failure in failures:
            if failure.key in ledger.requests:
                ledger.fail(failure)

    def undo(self, message: str) -> None:
        """The oldest step failed, and nothing runs any more. Withdraws every step in flight.

        Whatever keeps failing by itself ends.
        """
        slots, failed = self._slots, self.in_flight[0]
        promised = np.concatenate([step.promised for step in self.in_flight])
        self._pool.withdraw(promised)
        undone = np.concatenate([step.slots for step in self.in_flight])
        torn = slots.lanes.undo(undone) if slots.lanes else set()
        while self.in_flight:
            step = self.in_flight.pop()
            kernels.rewind(slots.rows, step.slots, step.sampled_slots, step.before)
            slots.copies |= step.copies
            slots.let_go(step.held)
        seated = [each for each in slots.occupants.values() if each.state is not State.FORK]
        misled = {each for each in seated if np.isin(slots.sealed(each.slot), promised).any()}
        ends = zip(failed.slots.tolist(), failed.plan.context_lens.tolist(), strict=True)
        running, suspects = self.admission.running, []
        for slot, end in ends:
            if (suspect := running.get(slot)) is not None and suspect not in misled:
                self._suspects[suspect] = max(end, self._suspects.get(suspect, 0))
                suspects.append(suspect)
        for sequence in reversed(seated):
            sequence.is_torn = sequence.slot in torn
            if sequence in misled or sequence.is_torn:
                self._start_over(sequence)
        for culprit in suspects if len(failed.slots) == 1 else ():
            culprit.num_failures += 1
            if culprit.num_failures >= MAX_LONE_FAILURES:
                self.ledger.fail(Failure(culprit.request.submission.key, message))

    def forget_cache(self) -> None:
        """Call it after the pools were reset. What runs now goes on, but leaves nothing behind."""
        self._slots.publishes[:] = False
        if self.speculation:
            self.speculation.forget()
        if self._slots.lanes:
            self._slots.lanes.forget_cache()
        for request in self.ledger.requests.values():
            request.hint, request.source, request.num_blocks_on_disk = CacheHint(), None, 0
        self.admission.transfers.forget_cache()
        for sequence in list(self._slots.occupants.values()):
            if sequence.state is State.FETCHING:
                self._start_over(sequence)

    @property
    def num_queued_tokens(self) -> int:
        left = kernels.count_prefill_left(self._slots.rows, self.admission.running_slots())
        left += sum(step.num_prefill_tokens for step in self.in_flight)
        left += sum(len(s.tokens) for each in self._slots.adapters.aside.values() for s in each)
        return left + self.admission.waiting.num_tokens

    def _start_over(self, sequence: Sequence) -> None:
        """For a sequence that was admitted on blocks that will not come."""
        if sequence.reuse is not None:
            sequence.request.reuse = None
        self.admission.send_back(sequence)

    def _update_rests(self, now_s: float) -> None:
        resting = {each: end_s for each, end_s in self.admission.resting.items() if end_s > now_s}
        while self._mask_costs_s:
            request, cost_s = self._mask_costs_s.popitem()
            if cost_s > COSTLY_MASKS_S:
                resting[request] = now_s + cost_s
        self.admission.resting = resting

    def _next_suspect(self, now_s: float) -> Sequence | None:
        for sequence, end in list(self._suspects.items()):
            if sequence.is_torn and sequence.state is State.WAITING:
                self.admission.admit(sequence, now_s)
            if sequence.state is State.RUNNING:
                sequence.is_torn = False
                if self._slots.num_computed[sequence.slot] < end:
                    return sequence
                sequence.num_failures = 0
            if not sequence.is_torn or sequence.state is State.ENDED:
                del self._suspects[sequence]
        return None

    def _publish(self, scheduled: Ints) -> tuple[int, BlockIds]:
        """Returns how many of the scheduled tokens have to wait, and the blocks promised."""
        slots, limits = self._slots, self.limits
        num_put_off, lanes = slots.lanes.prepare(scheduled) if slots.lanes else (0, NO_BLOCKS)
        if not limits.groups.has_full:
            return num_put_off, lanes
        block_ids, hashes = kernels.list_filled(
            slots.rows,
            slots.tables,
            slots.chains,
            scheduled,
            limits.block_size,
            limits.max_num_batched_tokens,
        )
        self._pool.register(block_ids, hashes)
        return num_put_off, np.append(block_ids, lanes) if len(lanes) else block_ids

    def _admit(self, budget: int, now_s: float) -> list[BlockIds]:
        """Admits only while tokens are left. So all that runs is published, and can be shared,
        unless `max_chunk_tokens` has cut a prompt short.
        """
        admission, slots, promised = self.admission, self._slots, [NO_BLOCKS]
        while (
            budget
            and admission.waiting
            and admission.admit(sequence := admission.waiting.peek(), now_s)
        ):
            if sequence.state is State.RUNNING:
                num_left = len(sequence.tokens) - int(slots.num_computed[sequence.slot])
                count = min(budget, num_left, self.limits.max_chunk_tokens)
                slots.num_scheduled[sequence.slot] = count
                num_put_off, blocks = self._publish(np.array([sequence.slot], np.int32))
                budget -= count - num_put_off
                promised.append(blocks)
        return promised

    def _check_drafts(self, step: Step, result: StepResult) -> tuple[Ints, Ints, Ints]:
        """The sampled rows that count, and then `step.filling` and `context_lens` as they are."""
        slots, sampled = self._slots, step.sampled_slots
        if not step.num_drafts:
            return np.arange(len(sampled), dtype=np.int32), step.filling, step.plan.context_lens
        kept, set_back = kernels.reject(
            slots.rows, sampled, step.drafts, result.token_ids, self.limits.block_size
        )
        self.num_drafted += step.num_drafts
        self.num_accepted += step.num_drafts - (len(sampled) - len(kept))
        if slots.lanes:
            slots.lanes.set_back(set_back)
        filling = step.filling
        if len(filling) and len(set_back):
            filling = np.setdiff1d(filling, set_back)
        return kept, filling, slots.num_computed[step.slots]

    def _append_tokens(
        self, step: Step, result: StepResult, kept: Ints
    ) -> tuple[dict[Sequence, EndReason], list[Failure]]:
        slots, ends, failures = self._slots, {}, []
        sampling, sampled, token_ids = step.plan.sampling, step.sampled_slots, result.token_ids
        live, notable = kernels.append_tokens(
            slots.rows,
            slots.tokens,
            sampled,
            kept,
            sampling.positions,
            token_ids,
            self.ledger.stop_counts,
        )
        outbox = self.ledger.outbox
        outbox.tokens = step.sampled_keys[live], sampling.choices[live], token_ids[live]
        outbox.logprobs = self._split_logprobs(step, result.logprobs, live)
        columns = (column[notable].tolist() for column in (sampled, token_ids, sampling.positions))
        for slot, token_id, position in zip(*columns, strict=True):
            sequence = slots.occupants[slot]
            if sequence.edits is not None:
                sequence.edits.append(token_id)
            try:
                is_complete = sequence.constraint and sequence.constraint.advance(token_id)
            except InvalidRequestError as error:
                failures.append(
                    Failure(sequence.request.submission.key, error.problem, error.field)
                )
                continue
            if sequence.constraint:
                self._mask_costs_s[sequence.request] += sequence.constraint.cost_s
            if is_complete or token_id in sequence.request.stop_token_ids:
                ends[sequence] = EndReason.STOP
            elif position + 1 == sequence.max_len:
                ends[sequence] = EndReason.LENGTH
        return ends, failures

    def _split_logprobs(
        self, step: Step, logprobs: Logprobs | None, live: Ints
    ) -> dict[int, Logprobs]:
        """By place among the `live` rows."""
        rows = step.plan.sampling.logprob_rows
        if rows is None or logprobs is None:
            return {}
        counts = self._slots.rows["num_logprobs"][step.sampled_slots[rows]].tolist()
        places = {row: place for place, row in enumerate(live.tolist())}
        return {
            places[row]: slice_logprobs(logprobs, slice(i, i + 1), counts[i])
            for i, row in enumerate(rows.tolist())
            if row in places
        }


@functools.cache
def warm_up() -> None:
    """Takes one toy request through a toy scheduler."""
    limits = Limits(8, 4, 2, 32, 2, 8)
    scheduler = Scheduler(limits, BlockPool(limits.num_blocks), drafter=SuffixDrafter(2, 0, 256))
    prompt, root = np.zeros(9, np.int32), bytes(range(HASH_BYTES))
    hashes = hash_blocks(root, prompt, limits.block_size)
    sampling = Sampling(max_tokens=9)
    submission = Submission(RequestKey(0), "", prompt, root, hashes, sampling, is_private=True)
    check_submission(submission, limits)
    scheduler.ledger.accept(submission)
    scheduler.ledger.add(submission, {}, 0.0)
    scheduler.plan(0.0)
    scheduler.undo("")
    while (step := scheduler.plan(0.0)) is not None:
        scheduler.commit(StepResult(np.zeros(len(step.sampled_slots), np.int32)), 0.0)
    assert scheduler.num_accepted and not scheduler.num_queued_tokens

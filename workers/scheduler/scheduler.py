"""The scheduler: the engine's one way into this package.

Behind it, the `Ledger` follows requests, `Admission` moves their sequences between the waiting
queue and the `BatchTable`, the `PrefillPlanner` gives each step's budget to prompts, the
`TransferPlanner` orders copies from and to the tiers, and the `ImagePlanner` has images encoded.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from warmfleet.cache.hashing import HASH_BYTES, hash_blocks
from warmfleet.cache.host_tier import HostTier
from warmfleet.cache.pool import BlockPool
from warmfleet.core.arrays import BlockIds, Floats, Hashes, Ints
from warmfleet.core.ownership import NO_KEY_OWNER, ForgetOrder, ForgottenCounts, Owner
from warmfleet.core.rate import Rate
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import (
    NO_IMAGE_ROWS,
    Failure,
    ImageFile,
    ImageName,
    Priority,
    RequestKey,
    Sampling,
    StepOutput,
    Submission,
)
from warmfleet.wire.placement import CacheHint, PullSource
from warmfleet.workers.runner.plan import LogitRules, StepResult
from warmfleet.workers.scheduler import invariants, kernels
from warmfleet.workers.scheduler.admission import Admission
from warmfleet.workers.scheduler.batch_table import BatchTable
from warmfleet.workers.scheduler.commit import StepCommitter
from warmfleet.workers.scheduler.drafter import Drafter, SuffixDrafter
from warmfleet.workers.scheduler.group_blocks import join_blocks
from warmfleet.workers.scheduler.head_drafter import RunHead
from warmfleet.workers.scheduler.idle import IdleWork
from warmfleet.workers.scheduler.image_rows import with_images
from warmfleet.workers.scheduler.images import Encoding, ImagePlanner
from warmfleet.workers.scheduler.kept import KeptPrefixes
from warmfleet.workers.scheduler.ledger import Ledger, PromptNews
from warmfleet.workers.scheduler.prefill import PrefillPlanner
from warmfleet.workers.scheduler.recovery import StepRecovery
from warmfleet.workers.scheduler.requests import (
    Limits,
    Sequence,
    State,
    TokenConstraint,
    check_submission,
)
from warmfleet.workers.scheduler.scores import ScoreCache
from warmfleet.workers.scheduler.speculation import Speculation
from warmfleet.workers.scheduler.step import Step, begin_step, build_rules
from warmfleet.workers.scheduler.tiers import Order
from warmfleet.workers.scheduler.transfers import Prefix, TransferPlanner

# A request whose masks take longer than this in one step then gives way to others for as long.
COSTLY_MASKS_S = 0.02


class SchedulerStats(NamedTuple):
    """The scheduler's share of `WorkerStats`, whose fields of the same names say what they mean."""

    num_waiting: int
    num_running: int
    queued_tokens: int
    prompt_tokens: CacheReport
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    preemptions: int
    prepared_tokens: int
    dropped_preparations: int
    pull_tokens_per_s: float
    pulls: int
    failed_pulls: int
    pulled_blocks: int
    adopted_blocks: int
    disk_tokens_per_s: float
    disk_read_blocks: int
    failed_disk_reads: int
    adapters: tuple[str, ...]
    idle_adapter_slots: int
    encoded_images: int


class Scheduler:
    """Decides what each step computes and which blocks are copied. It does no I/O.

    Each step that `plan` gives is later taken in by `commit`, in order, or dropped by `undo`. A
    step may be planned while the one before it is in flight. It then counts on that step's blocks
    and tokens, and so is undone with it. What cannot count on them waits: `plan` gives nothing
    while a step is in flight if it would have to preempt, or to find the cause of a failure, or if
    that step has drafts.
    """

    def __init__(
        self,
        limits: Limits,
        pool: BlockPool,
        host: HostTier | None,
        drafter: Drafter | None,
        prefill_rate: Rate,
        head: RunHead | None = None,
    ) -> None:
        """The caller measures `prefill_rate`, which is weighed against copying and waiting."""
        self._limits = limits
        self._pool = pool
        self._host_pool = host.pool if host else None
        self._prefill_rate = prefill_rate
        self._in_flight: deque[Step] = deque()
        self._table = table = BatchTable(limits, pool)
        self._kept = KeptPrefixes(pool)
        self._transfers = transfers = TransferPlanner(limits, pool, host, table, prefill_rate)
        self._scores = scores = ScoreCache(pool, limits.block_size)
        self._admission = admission = Admission(limits, pool, table, transfers, self._kept, scores)
        self._ledger = ledger = Ledger(limits, table, admission)
        self._images = ImagePlanner(limits, table, admission, ledger) if limits.vision else None
        self._prefills = PrefillPlanner(limits, table, admission, self._images)
        self._committer = StepCommitter(limits, pool, table, admission, ledger, transfers, scores)
        self._idle = IdleWork(table, admission, ledger)
        self._recovery = StepRecovery(pool, table, admission, ledger)
        self._num_prepared_tokens = 0
        self._speculation: Speculation | None = None
        if drafter is not None:
            self._speculation = Speculation(limits, table, drafter, ledger.stop_counts, head)

    # Requests

    def accept(self, submission: Submission) -> None:
        """Notes a submission's arrival. `add`, `refuse` or `abandon` must follow, now or later."""
        self._ledger.accept(submission)

    def add(
        self, submission: Submission, constraints: Mapping[int, TokenConstraint], arrived_s: float
    ) -> None:
        """Queues an accepted submission that has passed `check_submission`."""
        requests = self._ledger.requests
        self._ledger.add(submission, constraints, arrived_s)
        if submission.priority is Priority.IDLE:
            self._idle.add(requests[submission.key])
        else:
            is_first = len(requests) - len(self._idle.requests()) == 1
            self._prefills.note_arrival(submission, arrived_s, is_first)

    def refuse(self, failure: Failure) -> None:
        """Fails a submission that was accepted, and will not be added."""
        self._ledger.fail(failure)
        self._ledger.settle(failure.key)

    def abandon(self, key: RequestKey) -> None:
        """Drops a submission that was accepted, and was cancelled before it could be added."""
        self._ledger.settle(key)

    def fail(self, failure: Failure) -> None:
        """Reports a failure, and cancels its request if that has been added."""
        self._ledger.fail(failure)

    def cancel(self, key: RequestKey, choice: int | None = None) -> None:
        """Drops one choice of a request that has been added, or all of them."""
        self._ledger.cancel(key, choice)

    def knows(self, key: RequestKey) -> bool:
        """Returns whether a submission with this key was accepted, and has not ended."""
        return key in self._ledger.requests or key in self._ledger.unsettled

    def added_keys(self) -> list[RequestKey]:
        """Returns the keys of the requests that are queued or running."""
        return list(self._ledger.requests)

    def live_submissions(self) -> list[Submission]:
        """Returns every submission that was accepted and has not ended, some of them twice."""
        added = [request.submission for request in self._ledger.requests.values()]
        return [*added, *self._ledger.unsettled.values()]

    def unwritten_prompts(self) -> Mapping[RequestKey, Submission]:
        """Returns a live view of the submissions whose prompts have yet to be computed."""
        return self._ledger.unsettled

    def take_output(self) -> StepOutput:
        """Returns the starts, tokens, ends and failures since the last call."""
        return self._ledger.take_output()

    def take_prompt_news(self) -> PromptNews:
        """Returns the submissions that were accepted or settled since the last call."""
        return self._ledger.take_prompt_news()

    # Images

    def add_image_file(self, answer: ImageFile) -> None:
        """Takes in a gateway's answer to an `ImageWanted`."""
        if self._images is not None:
            self._images.add_file(answer)

    def take_encodings(self, now_s: float) -> list[Encoding]:
        """Returns the images to encode. Call it after each `plan`, which may admit prompts."""
        assert self._images is not None
        self._images.tend(now_s)
        return self._images.take_encodings()

    def end_encoding(self, encoding: Encoding, outcome: Floats | BaseException) -> None:
        """Takes in what the tower has made of an image that is still wanted."""
        assert self._images is not None
        self._images.end_encoding(encoding, outcome)

    def end_image_pull(self, encoding: Encoding, values: Floats) -> None:
        """Takes in what a peer has sent of an image that is still wanted."""
        assert self._images is not None
        self._images.end_pull(encoding, values)

    def last_image_rows(self, name: ImageName, num_rows: int) -> Floats:
        """Returns the last rows of a tower's output, or no values. Any thread may call it."""
        return self._images.last_rows(name, num_rows) if self._images else NO_IMAGE_ROWS

    # Steps

    @property
    def oldest_step(self) -> Step | None:
        """The step in flight that has to be committed next."""
        return self._in_flight[0] if self._in_flight else None

    def plan(self, now_s: float) -> Step | None:
        """Plans the next step, and moves its sequences on as if it had run.

        Returns None if nothing can run until a submission comes, a copy ends or a step is taken in.
        """
        assert len(self._in_flight) <= 1
        self._transfers.begin_lookup(now_s)
        self._update_throttled(now_s)
        if self._images is not None:
            self._images.tend(now_s)
        if not self._clear_the_way(now_s):
            return None
        step = self._plan_step(now_s, may_admit=True)
        # An image that has to be in one step may lack blocks that nothing else is about to free.
        while step is None and not self._in_flight and self._prefills.has_unfit_image:
            if not self._admission.free_blocks():
                break
            step = self._plan_step(now_s, may_admit=False)
        return step

    def rules(self) -> LogitRules:
        """Returns the logit rules of the step in flight. Every earlier step must be committed."""
        (step,) = self._in_flight
        return build_rules(self._table, step)

    def commit(self, result: StepResult) -> None:
        """Takes in the oldest step. `result` has a token of the vocabulary for each sample."""
        prefill_tokens_per_s = self._prefill_rate.tokens_per_s
        self._admission.prefill_tokens_per_s = prefill_tokens_per_s
        step = self._in_flight.popleft()
        if step.is_idle:
            self._num_prepared_tokens += step.num_prompt_tokens
        self._committer.commit(step, result, prefill_tokens_per_s)

    def undo(self, message: str) -> None:
        """Drops every step in flight, after the oldest has failed and the runner has stopped.

        A request that keeps failing by itself ends, with `message`.
        """
        steps = list(self._in_flight)
        self._in_flight.clear()
        self._recovery.undo(steps, message)

    def note_run_time(self, step: Step, seconds: float) -> None:
        """Records the time that the device took for a step, to learn how long the next may be."""
        self._prefills.note_time(step, seconds)

    def note_step_time(self, step: Step, seconds: float) -> None:
        """Records the time from a step's start to the next one's, to learn what drafts cost."""
        if self._speculation is not None:
            self._speculation.note_time(step, seconds)

    def adapter_in(self, lora_slot: int) -> str:
        """Returns the digest of the adapter that a planned step expects in a LoRA slot."""
        return self._table.lora_slots.digests[lora_slot]

    # The cache

    def take_orders(self) -> list[Order]:
        """Returns the copies and lookups to begin. Call it once after each `plan`."""
        return self._transfers.take_orders()

    def take_served(self) -> list[Prefix]:
        """Returns the prefixes that sequences have left in the cache since the last call."""
        served = list(self._transfers.served)
        self._transfers.served.clear()
        return served

    def adopt(
        self,
        address: str,
        prefix: Hashes,
        on_adopted: Callable[[int], None],
        owner: Owner = NO_KEY_OWNER,
    ) -> None:
        """Orders a leaving peer's prefix into the cache. The callback gets the count of blocks."""
        self._transfers.adopt(PullSource(address, len(prefix)), prefix, on_adopted, owner)

    def begin_offload(self, horizon: int, label: int) -> bool:
        """Orders a copy to the host of what `horizon` allocations would evict, if there is any."""
        return self._transfers.begin_labelled_offload(horizon, label)

    def keep_pins(self, wanted: set[str]) -> set[str]:
        """Drops every pin that is not wanted, and returns the wanted ones that are held here."""
        return self._kept.keep_pins(wanted)

    def expire_kept(self, now_s: float) -> None:
        """Lets go of the retained prefixes whose time is up."""
        self._kept.expire(now_s)

    @property
    def next_deadline_s(self) -> float:
        """When time alone gives the scheduler something to do, or infinity."""
        deadline_s = min(self._transfers.disk.deadline_s, self._kept.next_sweep_s)
        if self._images is None:
            return deadline_s
        # A throttled request may have given way to a prompt that only waits for the tower.
        return min(deadline_s, self._images.deadline_s, *self._admission.throttled.values())

    @property
    def has_spare_time(self) -> bool:
        """Whether all sequences decode: none waits, is blocked, fetches or computes its prompt."""
        running = self._admission.running
        if len(running) < self._ledger.num_sequences:
            return False
        return not kernels.count_prefill_left(self._table.records, self._admission.running_rows())

    def set_disk_usable(self, is_usable: bool) -> None:
        """Starts or stops looking for prompts on the disk."""
        self._transfers.disk.is_usable = is_usable

    def note_unsaved(self, num_blocks: int) -> None:
        """Records how many blocks are at most still waiting to be copied for the disk."""
        self._transfers.disk.note_unsaved(num_blocks)

    def begin_copy_out(self) -> None:
        """Notes that blocks are pinned for a short copy, so that it waits rather than preempts."""
        self._transfers.num_copying_out += 1

    def end_copy_out(self) -> None:
        """Notes that the copy of `begin_copy_out` has ended."""
        self._transfers.num_copying_out -= 1

    def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Deletes all that is cached for the order's owners. Their requests must have ended."""
        self._transfers.forget(order)
        self._scores.sweep()  # Those of evicted blocks go too, but are not counted.
        counts = {"kept_blocks": self._kept.forget(order)}
        counts["device_blocks"] = self._pool.forget(order)
        counts["host_blocks"] = self._host_pool.forget(order) if self._host_pool else 0
        counts["drafter_tokens"] = self._speculation.forget(order) if self._speculation else 0
        counts["cached_scores"] = self._scores.sweep()
        if self._images is not None:
            counts["image_embeddings"] = self._images.forget(order)
        return counts

    def forget_cache(self) -> None:
        """Empties the device's and the host's cache. What runs goes on, but leaves nothing."""
        self._kept.clear()
        self._pool.reset()
        self._scores.sweep()
        if self._host_pool is not None:
            self._host_pool.reset()
        if self._speculation is not None:
            self._speculation.forget(ForgetOrder())
        if self._images is not None:
            self._images.forget(ForgetOrder())
        self._table.forget_cache()
        for request in self._ledger.requests.values():
            request.hint = CacheHint()
            request.source = None
            request.num_blocks_on_disk = 0
        self._transfers.forget_cache()
        for sequence in list(self._table.sequences.values()):
            if sequence.state is State.FETCHING:
                self._admission.start_over(sequence)

    def close(self) -> None:
        """Answers whoever waits for an adoption."""
        self._transfers.forget_cache()

    # Reports

    def stats(self) -> SchedulerStats:
        """Returns the present load, and the totals so far."""
        peer = self._transfers.peer
        disk = self._transfers.disk
        lora_slots = self._table.lora_slots
        # Idle work is no load, since it gives way to anything.
        idle = [request.sequences[0] for request in self._idle.requests()]
        num_running = len(self._admission.running)
        num_running -= sum(sequence.state is State.RUNNING for sequence in idle)
        return SchedulerStats(
            num_waiting=self._ledger.num_sequences - len(idle) - num_running,
            num_running=num_running,
            queued_tokens=self._count_queued_tokens(idle),
            prompt_tokens=self._ledger.prompt_tokens,
            generated_tokens=self._ledger.num_generated_tokens,
            drafted_tokens=self._committer.num_drafted,
            accepted_tokens=self._committer.num_accepted,
            preemptions=self._admission.num_preemptions,
            prepared_tokens=self._num_prepared_tokens,
            dropped_preparations=self._idle.num_dropped,
            pull_tokens_per_s=peer.rate.tokens_per_s,
            pulls=peer.num_pulls,
            failed_pulls=peer.num_failed_pulls,
            pulled_blocks=peer.num_pulled_blocks,
            adopted_blocks=peer.num_adopted_blocks,
            disk_tokens_per_s=disk.rate.tokens_per_s,
            disk_read_blocks=disk.num_read_blocks,
            failed_disk_reads=disk.num_failed_reads,
            adapters=tuple(filter(None, lora_slots.digests)),
            idle_adapter_slots=lora_slots.num_idle,
            encoded_images=self._images.num_encoded if self._images else 0,
        )

    def check_invariants(self, under_way: Iterable[Order], lent: BlockIds, host_lent: Ints) -> None:
        """Raises `AssertionError` unless every block, row and sequence is accounted for.

        The arguments are what holds blocks outside the scheduler: begun orders, and leases.
        """
        steps = list(self._in_flight)
        orders = [*under_way, *self._transfers.orders]
        invariants.check_sequences(self._table, self._admission, self._ledger, steps)
        invariants.check_rows(self._table, self._pool, steps, self._limits.block_size)
        held = [invariants.blocks_of_rows(self._table, steps), self._kept.blocks(), lent]
        invariants.check_holders(self._pool, held + [order.held_blocks() for order in orders])
        if self._host_pool is not None:
            host_held = [order.held_host_blocks() for order in orders]
            invariants.check_holders(self._host_pool, [host_lent, *host_held])

    def _count_queued_tokens(self, idle: list[Sequence]) -> int:
        """Estimates the prefill tokens that have yet to be computed, but for `idle` sequences."""
        rows = self._admission.running_rows()
        for sequence in idle:
            if sequence.state is State.RUNNING:
                rows = rows[rows != sequence.row]
        count = kernels.count_prefill_left(self._table.records, rows)
        count += sum(step.num_prefill_tokens for step in self._in_flight if not step.is_idle)
        count += self._table.lora_slots.count_blocked_tokens()
        return count + self._admission.waiting.num_tokens

    def _update_throttled(self, now_s: float) -> None:
        """Throttles the requests whose last masks were costly, and frees those that have waited."""
        costs_s = self._committer.mask_costs_s
        if not costs_s and not self._admission.throttled:
            return
        ends_s = self._admission.throttled
        throttled = {request: end_s for request, end_s in ends_s.items() if end_s > now_s}
        for request, cost_s in costs_s.items():
            if cost_s > COSTLY_MASKS_S:
                throttled[request] = now_s + cost_s
        costs_s.clear()
        self._admission.throttled = throttled

    def _clear_the_way(self, now_s: float) -> bool:
        """Preempts for waiting sequences. Returns False if the step in flight has to end first."""
        admission = self._admission
        may_preempt = not self._in_flight
        if self._recovery.has_suspects:
            if not may_preempt:
                return False
        else:
            self._idle.tend(now_s)
        if not may_preempt and self._in_flight[0].samples.num_drafts:
            return False
        return (
            admission.share_lora_slots(now_s, may_preempt)
            and admission.make_way_for_online(may_preempt)
            and admission.make_way_for_tenants(now_s, may_preempt)
        )

    def _plan_step(self, now_s: float, may_admit: bool) -> Step | None:
        """Gives a step to the running sequences, and what is left of it to waiting ones."""
        admission = self._admission
        num_preemptions = admission.num_preemptions
        while True:
            suspect = self._recovery.next_suspect(now_s)
            rows = admission.grow(suspect, may_preempt=not self._in_flight)
            if rows is None:
                return None
            if suspect is None or suspect.state is State.RUNNING:  # else it preempted itself
                break
        if self._images is not None:
            self._images.suspect = suspect

        budget = self._limits.max_num_batched_tokens
        prefilling, *counts = kernels.schedule_decodes(self._table.records, rows, budget)
        decodes = kernels.Decodes(*counts)
        pending = []
        if decodes.num_tokens:
            pending.append(self._table.register_scheduled_blocks(rows).pending)
        # The blocks that a preemption has just freed are for those who stayed to grow into.
        is_crowded = admission.num_preemptions > num_preemptions and len(rows) > 0
        may_admit = may_admit and suspect is None and not is_crowded
        chunks = self._prefills.fill(prefilling, decodes, may_admit, now_s)
        if chunks:
            pending += chunks
            rows = admission.ready_rows()
        elif not decodes.num_tokens:
            return None
        elif self._speculation is not None and suspect is None:
            self._speculation.add_drafts(rows, budget - decodes.num_tokens)

        scoring = self._select_scoring(rows)
        step = begin_step(self._table, rows, join_blocks(pending), scoring, self._limits.block_size)
        step = self._with_images(step)
        self._in_flight.append(step)
        return step

    def _with_images(self, step: Step) -> Step:
        if not self._ledger.num_with_images:
            return step
        assert self._images is not None and self._limits.vision is not None
        submissions = [self._table.sequences[row].request.submission for row in step.rows.tolist()]
        plan = with_images(step.plan, submissions, self._limits.vision, self._images.output_of)
        return step._replace(plan=plan)

    def _select_scoring(self, rows: Ints) -> list[Sequence]:
        """Returns the sequences in these rows that want their prompts' log-probabilities."""
        if not self._ledger.num_scoring:
            return []
        sequences = (self._table.sequences[row] for row in rows)
        return [sequence for sequence in sequences if sequence.request.scores is not None]


@functools.cache
def warm_up() -> None:
    """Takes a toy request through a toy scheduler, so that no real one waits for a compilation."""
    limits = Limits(
        block_size=8,
        num_blocks=4,
        vocab_size=2,
        max_model_len=32,
        max_num_seqs=2,
        max_num_batched_tokens=8,
    )
    drafter = SuffixDrafter(limits.max_num_seqs, secret=0, memory_tokens=256)
    scheduler = Scheduler(limits, BlockPool(limits.num_blocks), None, drafter, Rate())
    prompt = np.zeros(9, np.int32)
    root = bytes(range(HASH_BYTES))
    submission = Submission(
        key=RequestKey(0),
        request_id="",
        prompt=prompt,
        root=root,
        hashes=hash_blocks(root, prompt, limits.block_size),
        sampling=Sampling(max_tokens=9),
        is_private=True,
    )
    check_submission(submission, limits)
    scheduler.accept(submission)
    scheduler.add(submission, {}, 0.0)
    scheduler.plan(0.0)
    scheduler.undo("")
    while (step := scheduler.plan(0.0)) is not None:
        scheduler.note_run_time(step, 0.0)
        scheduler.commit(StepResult(np.zeros(len(step.samples.rows), np.int32)))
    stats = scheduler.stats()
    assert stats.accepted_tokens and not stats.queued_tokens

"""One worker's scheduler, cache and model, stepped by one thread."""

import contextlib
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from warmfleet.cache.events import CacheEvents, digest_of
from warmfleet.cache.host_tier import HostTier
from warmfleet.cache.pool import BlockPool
from warmfleet.core.arrays import Hashes
from warmfleet.core.errors import ConfigError, GenerationError, InvalidRequestError
from warmfleet.core.options import EngineOptions
from warmfleet.core.rate import Rate
from warmfleet.models.lora import Adapter
from warmfleet.wire.generation import Failure, RequestKey, StepOutput, Submission
from warmfleet.wire.placement import PullSource
from warmfleet.wire.reports import EVICTION_AGE_BOUNDS_S, EngineNews, WorkerStats
from warmfleet.workers.engine.grammar import GrammarQueue, Grammars
from warmfleet.workers.engine.invariants import check_invariants
from warmfleet.workers.engine.lora_loading import HeldAdapters
from warmfleet.workers.kv.disk import Disk
from warmfleet.workers.kv.leases import Lease, Leases
from warmfleet.workers.kv.saver import BATCH_BYTES, Saver, ServedPrefixes
from warmfleet.workers.kv.transfers import BlockMover, Transfers
from warmfleet.workers.runner.base import Launch, Runner, RunnerBrokenError
from warmfleet.workers.runner.plan import NO_RULES, StepPlan, StepResult
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.drafter import Drafter, SuffixDrafter
from warmfleet.workers.scheduler.requests import Limits, check_submission
from warmfleet.workers.scheduler.scheduler import Scheduler, warm_up
from warmfleet.workers.scheduler.step import Step

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

# A step with this many prompt tokens takes much longer than one that decodes, and times a prefill.
_LONG_PREFILL_TOKENS = 32
_OTHER_WEIGHTS = "The weights that the request began on have been replaced."


class _StepFailedError(Exception):
    """Its cause is what the runner raised."""


class Engine:
    """Not thread-safe: `EngineLoop` gives it a thread of its own.

    With a runner that finishes late, each step is launched before the one before it is collected,
    so that the device always has work queued while Python plans, commits and delivers.
    """

    def __init__(
        self,
        runner: Runner,
        options: EngineOptions,
        mover: BlockMover,
        num_host_slots: int = 0,
        *,
        grammars: Grammars | None = None,
        disk: Disk | None = None,
        drafter: Drafter | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        warm_up()
        self.info = info = runner.info
        self.options = options
        self.wake: Callable[[], None] = lambda: None  # called by any thread: a step has work
        self.is_busy = False  # whether the last call of `step` launched or collected one
        self._runner = runner
        self._num_updates = 0
        self._clock = clock
        self._limits = Limits(
            info.spec.block_size,
            info.num_blocks,
            info.vocab_size,
            info.spec.max_model_len,
            options.max_num_seqs,
            info.max_num_batched_tokens,
            options.enable_prefix_caching,
            info.spec.groups,
            rounds=info.spec.kv_dtype != "float32",
            num_adapter_slots=info.adapters.num_slots if info.adapters else 0,
            long_prefill_token_threshold=options.long_prefill_token_threshold,
            max_draft_tokens=options.max_draft_tokens,
            scheduling_policy=options.scheduling_policy,
        )
        if not self._limits.capacity:
            least = info.spec.groups.blocks_to_run(1, info.spec.block_size)
            raise ConfigError(f"Option num_blocks: one sequence of this model takes {least}.")
        self.pool = BlockPool(info.num_blocks, options.eviction, age_bounds_s=EVICTION_AGE_BOUNDS_S)
        host = HostTier(self.pool, num_host_slots, options.eviction) if num_host_slots else None
        self._host_pool = host.pool if host else None
        self._pools = [self.pool, host.pool] if host else [self.pool]
        if drafter is None and options.speculation == "auto":
            drafter = SuffixDrafter(options.max_num_seqs, secrets.randbits(64))
        self._scheduler = Scheduler(self._limits, self.pool, host, drafter)
        self._admission, self._ledger = self._scheduler.admission, self._scheduler.ledger
        self._adapters = HeldAdapters(runner, self._admission.slots.adapters, clock)
        self._transfers = Transfers(self._admission, mover, disk, clock, lambda: self.wake())
        self._leases = Leases(self.pool, self._host_pool, self._ledger.unsettled)
        self._planner, self._served = self._admission.transfers, ServedPrefixes()
        self._pools_lock = threading.Lock()  # held but while the model runs; see `lend_meanwhile`
        self._pools_lock.acquire()
        self._saver: Saver | None = None
        if disk is not None:
            self._planner.has_disk = True
            batch = min(BATCH_BYTES // info.block_bytes, info.num_blocks // 2)
            self._saver = Saver(disk, self._planner, self._leases, batch, lambda: self.wake())
        self._grammar_queue = GrammarQueue(grammars, lambda: self.wake())
        self._launched: Launch | None = None  # sampled, and not yet collected
        self._began_s = 0.0  # when the device came to the oldest step in flight
        self._last: tuple[Step, float] | None = None  # collected, and when it began; until a pause
        self._prefill_rate, self._decode_rate = self._planner.prefill_rate, Rate()
        self._num_computed_prompt_tokens = self._num_generated_tokens = 0

    def submit(self, submission: Submission) -> None:
        """A submission that cannot run gets a `Failure` in the next output."""
        key = submission.key
        is_repeated = key in self._ledger.requests or key in self._ledger.unsettled
        if is_repeated:
            self.cancel(key)
        self._ledger.accept(submission)
        if is_repeated:
            self._refuse(Failure(key, "Two submissions have the same key."))
            return
        if submission.num_updates != self._num_updates:
            self._refuse(Failure(key, _OTHER_WEIGHTS))
            return
        try:
            check_submission(submission, self._limits)
            self._adapters.check(submission)
            if submission.sampling.grammar is None and not submission.sampling.has_token_rules:
                self._ledger.add(submission, {}, self._clock())
            else:
                self._grammar_queue.begin(submission, self._clock())
        except InvalidRequestError as error:
            self._refuse(Failure(key, error.problem, error.field))

    def cancel(self, key: RequestKey, choice: int | None = None) -> None:
        if self._grammar_queue.cancel(key, choice):
            self._ledger.settle(key)
        self._ledger.cancel(key, choice)
        self._transfers.abort_unwanted()

    def step(self, before_long_run: Callable[[], None] | None = None) -> StepOutput:
        """Launches a step and collects one, as far as it can. `before_long_run` may only
        `take_news`.
        """
        now_s = self._catch_up()
        step = self._scheduler.plan(now_s)
        self.is_busy = bool(self._scheduler.in_flight)
        if not self._admission.transfers.num_offloading:
            self._admission.transfers.begin_offload()
        self._transfers.begin_ordered()
        if before_long_run and step and step.num_prompt_tokens >= _LONG_PREFILL_TOKENS:
            before_long_run()
        if self.is_busy:
            try:
                self._run(step)
            except _StepFailedError as failure:
                self._undo(failure.__cause__)
            self._leases.tend(self._clock())
        if not self.is_busy:
            self._last = None
        return self.take_output()

    def take_output(self) -> StepOutput:
        """The refusals since the last step, for a caller who would not keep them for the next."""
        return self._ledger.take_output()

    @property
    def idle_timeout_s(self) -> float | None:
        """How soon an engine that is not busy needs its next step, if nothing wakes it before."""
        deadline_s = min(
            self._leases.next_deadline_s,
            self._planner.deadline_s,
            self._admission.kept.next_sweep_s,
        )
        return None if deadline_s == math.inf else max(0.0, deadline_s - self._clock())

    def lend(
        self, hashes: Hashes, wait_s: float = 0.0, answer: Future[Lease] | None = None
    ) -> Future[Lease]:
        """Pins the leading blocks of `hashes`, which may start anywhere in a prefix."""
        answer = answer or Future()
        self._leases.lend(hashes, wait_s, self._clock(), answer)
        return answer

    def lend_meanwhile(self, hashes: Hashes, answer: Future[Lease]) -> bool:
        """For any thread: lends at once if the engine's thread is waiting for the model.

        A prefill worker's steps are long and follow each other, and a stream waits for its blocks.
        """
        if not self._pools_lock.acquire(blocking=False):
            return False
        try:
            self.lend(hashes, 0.0, answer)
        finally:
            self._pools_lock.release()
        return True

    def is_lent(self, lease_id: int) -> bool:
        """For any thread: whether the lease has held so far."""
        return lease_id in self._leases.active

    def give_back(self, lease_id: int) -> bool:
        """Whether the lease was still valid. One with no blocks never is."""
        return self._leases.give_back(lease_id)

    def keep_pins(self, wanted: set[str]) -> set[str]:
        """Lets all other pins go, and returns those of them that it holds."""
        return self._admission.kept.keep_pins(wanted)

    def add_adapter(self, adapter: Adapter) -> None:
        self._adapters.add(adapter)

    def keep_adapters(self, digests: set[str]) -> set[str]:
        """Drops the others, but for those that requests use. Returns all that requests use."""
        started = (request.submission for request in self._ledger.requests.values())
        return self._adapters.keep(digests, [*started, *self._ledger.unsettled.values()])

    def list_legacy(self) -> list[Hashes]:
        """The prefixes that it would leave to its peers, most valuable first."""
        self._take_served()
        return self._served.rank(self._limits, self._pools)

    def adopt(self, address: str, prefix: Hashes, done: Future[int]) -> None:
        """Pulls a leaving peer's prefix into the cache. `done` gets the count of new blocks."""
        self._planner.adopt(PullSource(address, len(prefix)), prefix, done.set_result)

    def flush(self, done: Future[None]) -> None:
        """Resolves it once all that is due on the disk has been written."""
        if self._saver is None:
            done.set_result(None)
        else:
            self._saver.flush(done)

    def reset_cache(self, done: Future[None] | None = None) -> None:
        """Empties every tier, and discards the copies, leases and blocks that are in flight.

        The disk is empty only once `done` resolves, and is not read until then.
        """
        done = done or Future()
        self._forget_cache()
        if self._saver is None:
            done.set_result(None)
        else:
            self._saver.clear(done)

    def expect_weights(self, num_updates: int) -> None:
        """Drops all that came of the weights so far, and runs only what is meant for these.

        Gateways have drained before, but for one that was cut off from the fleet.
        """
        self._num_updates = num_updates
        for key in [*self._grammar_queue.pending, *self._ledger.requests]:
            self._ledger.outbox.failures.append(Failure(key, _OTHER_WEIGHTS))
            self.cancel(key)
        self._forget_cache()

    def take_news(self, snapshot: bool = False, digest: bool = False) -> EngineNews:
        """It is a snapshot unasked, too, if more events piled up than the pools keep."""
        drained = [events for pool in self._pools if (events := pool.drain_events()) is not None]
        snapshot = snapshot or len(drained) < len(self._pools)
        blocks = [pool.snapshot() for pool in self._pools] if snapshot or digest else []
        parts = blocks if snapshot else drained
        accepted, settled = tuple(self._ledger.accepted), tuple(self._ledger.settled)
        self._ledger.accepted.clear()
        self._ledger.settled.clear()
        return EngineNews(
            self.stats(),
            parts[0] if len(parts) == 1 else CacheEvents.join(*parts),
            snapshot,
            digest_of(CacheEvents.join(*blocks)) if digest else None,
            accepted,
            settled,
        )

    def stats(self) -> WorkerStats:
        pool, host, transfers = self.pool, self._host_pool, self._transfers
        saver = self._saver
        pending = [each.submission for each in self._grammar_queue.pending.values()]
        num_sequences = self._ledger.num_sequences + sum(len(each.choices) for each in pending)
        return WorkerStats(
            num_waiting=num_sequences - len(self._admission.running),
            num_running=len(self._admission.running),
            queued_tokens=self._scheduler.num_queued_tokens + sum(len(s.prompt) for s in pending),
            running_blocks=pool.num_running,
            cached_blocks=pool.num_cached,
            free_blocks=pool.num_free,
            host_cached_blocks=host.num_blocks - host.num_free if host else 0,
            host_free_blocks=host.num_free if host else 0,
            prefill_tokens_per_s=self._prefill_rate.tokens_per_s,
            decode_tokens_per_s=self._decode_rate.tokens_per_s,
            pull_tokens_per_s=self._planner.pull_rate.tokens_per_s,
            computed_prompt_tokens=self._num_computed_prompt_tokens,
            prompt_tokens=self._ledger.prompt_tokens,
            generated_tokens=self._num_generated_tokens,
            drafted_tokens=self._scheduler.num_drafted,
            accepted_tokens=self._scheduler.num_accepted,
            blocks_by_worth=pool.blocks_by_worth,
            evictions=pool.evictions,
            host_evictions=host.evictions if host else 0,
            eviction_ages=pool.eviction_ages,
            eviction_age_sum_s=pool.eviction_age_sum_s,
            preemptions=self._admission.num_preemptions,
            pulls=transfers.num_pulls,
            failed_pulls=transfers.num_failed_pulls,
            pulled_blocks=transfers.num_pulled_blocks,
            adopted_blocks=transfers.num_adopted_blocks,
            disk_used_bytes=saver.used_bytes if saver else 0,
            disk_tokens_per_s=self._planner.disk_rate.tokens_per_s,
            disk_read_blocks=transfers.num_read_blocks,
            disk_written_blocks=saver.num_written_blocks if saver else 0,
            failed_disk_reads=transfers.num_failed_reads,
            failed_disk_writes=saver.num_failed_writes if saver else 0,
            adapters=tuple(filter(None, self._admission.slots.adapters.digests)),
            idle_adapter_slots=self._admission.slots.adapters.num_idle,
            adapter_loads=self._adapters.num_loads,
            adapter_load_s=self._adapters.load_s,
        )

    def check_invariants(self) -> None:
        """Raises `AssertionError` unless every block, slot and sequence is accounted for."""
        leases = [lease for lease, _ in self._leases.active.values()]
        copies = [*self._transfers.under_way.values(), *self._admission.transfers.orders]
        check_invariants(self._scheduler, self.pool, self._host_pool, copies, leases)

    def close(self) -> None:
        """Cancels everything, and answers the peers that wait."""
        for key in [*self._grammar_queue.pending, *self._ledger.requests]:
            self.cancel(key)
        self._leases.revoke_all()
        self._grammar_queue.close()
        self._planner.forget_cache()
        if self._saver is not None:
            self._saver.close()
        if self._launched is not None:
            with contextlib.suppress(Exception):
                self._launched.result()

    def _forget_cache(self) -> None:
        self._served.clear()
        self._leases.revoke_all()
        self._admission.kept.clear()
        for pool in self._pools:
            pool.reset()
        self._scheduler.forget_cache()
        self._transfers.abort_unwanted()

    def _refuse(self, failure: Failure) -> None:
        self._ledger.outbox.failures.append(failure)
        self._ledger.settle(failure.key)

    def _catch_up(self) -> float:
        """Takes in what time and other threads have done since the last step."""
        now_s = self._clock()
        for pool in self._pools:
            pool.set_time(now_s)
        self._transfers.take_in_ended()
        self._leases.tend(now_s)
        self._admission.kept.expire(now_s)
        for pending in self._grammar_queue.take_finished():
            if (failure := pending.failure()) is not None:
                self._refuse(failure)
            else:
                self._ledger.add(
                    pending.submission, pending.constraints.result(), pending.arrived_s
                )
        self._take_served()
        if self._saver is not None:
            self._saver.tend(now_s)
            self._planner.begin_lookup(now_s)
        return now_s

    def _take_served(self) -> None:
        while self._planner.served:
            self._served.add(prefix := self._planner.served.popleft())
            if self._saver is not None:
                self._saver.queue.add(prefix)

    def _run(self, step: Step | None) -> None:
        earlier, self._launched = self._launched, None
        if earlier is None:
            self._began_s = self._clock()
        try:
            if step and step.plan.adapters is not None:
                _attempt(self._adapters.fill_slots, step.plan.adapters)
            launch = self._await_model(self._runner.launch, step.plan) if step else None
        except _StepFailedError:
            self._collect(earlier)  # It does not depend on its successor.
            raise
        self._collect(earlier, successor=launch)
        if launch is not None:
            _attempt(launch.sample, self._scheduler.rules())
            if self.info.finishes_late:
                self._launched = launch
            else:
                self._collect(launch)

    def _collect(self, launch: Launch | None, successor: Launch | None = None) -> None:
        if launch is None:
            return
        step = self._scheduler.in_flight[0]
        try:
            result = self._await_model(launch.result)
            _attempt(self._check, step.plan, result)
        except _StepFailedError:
            if successor is not None:  # It must be over before its blocks are handed out again.
                with contextlib.suppress(_StepFailedError):
                    _attempt(successor.sample, NO_RULES)
                    _attempt(successor.result)
            raise
        began_s, self._began_s = self._began_s, self._clock()
        seconds, num_tokens = self._began_s - began_s, len(step.plan.token_ids)
        if self._last is not None and (speculation := self._scheduler.speculation):
            speculation.note_time(self._last[0], began_s - self._last[1])
        self._last = step, began_s
        if step.num_prompt_tokens >= _LONG_PREFILL_TOKENS:
            self._prefill_rate.add(num_tokens, seconds)
        elif not step.num_prompt_tokens and num_tokens == len(step.slots):
            self._decode_rate.add(num_tokens, seconds)
        self._scheduler.commit(result, self._prefill_rate.tokens_per_s)
        self._num_computed_prompt_tokens += step.num_prompt_tokens
        self._num_generated_tokens += len(self._ledger.outbox.tokens[0])

    def _await_model(self, work: Callable[..., _T], *arguments: object) -> _T:
        self._pools_lock.release()
        try:
            return _attempt(work, *arguments)
        finally:
            self._pools_lock.acquire()

    def _undo(self, error: BaseException | None) -> None:
        facts = {"num_sequences": len(self._scheduler.in_flight[0].slots)}
        _log.error("A model step failed", exc_info=error, extra=facts)
        self._scheduler.undo(f"The model step failed: {type(error).__name__}: {error}")
        self._transfers.abort_unwanted()

    def _check(self, plan: StepPlan, result: StepResult) -> None:
        """A sampled token is the next step's input, where no kernel checks its bounds."""
        if len(result.token_ids) != len(plan.sampling.rows):
            raise GenerationError("The runner did not sample one token for each row.")
        if not kernels.all_below(result.token_ids, self._limits.vocab_size):
            raise GenerationError("The runner sampled a token outside the vocabulary.")


def _attempt(work: Callable[..., _T], *arguments: object) -> _T:
    try:
        return work(*arguments)
    except RunnerBrokenError:
        raise  # No request is at fault, and none can run here again.
    except Exception as error:
        raise _StepFailedError from error

"""The engine: one worker's scheduler, cache and model, stepped by one thread."""

import math
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from warmfleet.cache.events import DEVICE, HOST, CacheEvents, digest_of
from warmfleet.cache.host_tier import HostTier
from warmfleet.cache.pool import BlockPool
from warmfleet.core.arrays import Floats, Hashes
from warmfleet.core.errors import ConfigError, InvalidRequestError
from warmfleet.core.options import FAREWELL_S, EngineOptions
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts, Owner
from warmfleet.core.rate import Rate
from warmfleet.models.lora import Adapter
from warmfleet.wire.generation import (
    Failure,
    ImageFile,
    ImageName,
    RequestKey,
    StepOutput,
    Submission,
)
from warmfleet.wire.reports import EVICTION_AGE_BOUNDS_S, EngineNews, WorkerStats
from warmfleet.workers.engine.grammar import GrammarQueue, Grammars
from warmfleet.workers.engine.images import TowerQueue
from warmfleet.workers.engine.lora_loading import HeldAdapters
from warmfleet.workers.engine.stepping import LONG_PREFILL_TOKENS, Stepper, head_passes
from warmfleet.workers.kv.disk import Disk
from warmfleet.workers.kv.disk_format import Deletion
from warmfleet.workers.kv.disk_runs import DeletedFiles
from warmfleet.workers.kv.leases import Lease, Leases
from warmfleet.workers.kv.prefetcher import Prefetcher
from warmfleet.workers.kv.saver import BATCH_BYTES, Saver, ServedPrefixes
from warmfleet.workers.kv.transfers import BlockMover, Transfers
from warmfleet.workers.runner.base import Runner, RunnerInfo
from warmfleet.workers.runner.tower import KEPT_OUTPUT_BYTES, Tower
from warmfleet.workers.scheduler.drafter import Drafter, SuffixDrafter
from warmfleet.workers.scheduler.requests import Limits, check_submission
from warmfleet.workers.scheduler.scheduler import Scheduler, warm_up
from warmfleet.workers.scheduler.transfers import Prefix

_OTHER_WEIGHTS = "The weights that the request began on have been replaced."
_FORGOTTEN = "was ended, because all that is held of its tenant or salt is being deleted"
_MAX_RECENT_ORDERS = 1024


class Engine:
    """Carries out what the scheduler decides: it runs the model, copies blocks and lends them.

    It is not thread-safe, but for the methods that say so. `EngineLoop` gives it a thread.
    """

    def __init__(
        self,
        runner: Runner,
        options: EngineOptions,
        mover: BlockMover,
        num_host_blocks: int = 0,
        *,
        grammars: Grammars | None = None,
        disk: Disk | None = None,
        tower: Tower | None = None,
        drafter: Drafter | None = None,
        clock: Callable[[], float] = time.monotonic,
        prefetches: bool = True,
    ) -> None:
        warm_up()
        info = runner.info
        self.info = info
        self.options = options
        self.wake: Callable[[], None] = lambda: None  # called by any thread: a step has work
        self.is_busy = False  # whether the last call of `step` launched or collected one
        self._clock = clock
        self._num_updates = 0
        self._limits = _limits_of(info, options, tower)

        self.pool = BlockPool(info.num_blocks, options.eviction, age_bounds_s=EVICTION_AGE_BOUNDS_S)
        host = HostTier(self.pool, num_host_blocks, options.eviction) if num_host_blocks else None
        self._host_pool = host.pool if host else None
        self._pools = [self.pool, host.pool] if host else [self.pool]

        if drafter is None and options.speculation == "auto":
            drafter = SuffixDrafter(options.max_num_seqs, secrets.randbits(64))
        self._prefill_rate = Rate()
        head = head_passes(runner, clock)
        scheduler = Scheduler(self._limits, self.pool, host, drafter, self._prefill_rate, head)
        self._scheduler = scheduler
        self._adapters = HeldAdapters(runner, scheduler.adapter_in, clock)
        self._stepper = Stepper(
            runner, scheduler, self._adapters, self._prefill_rate, clock, has_disk=disk is not None
        )
        self._grammar_queue = GrammarQueue(grammars, self._wake)
        self._tower_queue = None if tower is None else TowerQueue(tower, mover, self._wake)

        self._transfers = Transfers(mover, disk, clock, self._wake)
        self._leases = Leases(self.pool, self._host_pool, scheduler.unwritten_prompts())
        self._served = ServedPrefixes()
        self._recent_orders: deque[tuple[ForgetOrder, float]] = deque(maxlen=_MAX_RECENT_ORDERS)
        self._disk = disk
        self._saver: Saver | None = None
        if disk is not None:
            scheduler.set_disk_usable(True)
            max_batch_blocks = min(BATCH_BYTES // info.block_bytes, info.num_blocks // 2)
            self._saver = Saver(disk, scheduler, self._leases, max_batch_blocks, self._wake)
        self._prefetcher: Prefetcher | None = None
        # LRU learns nothing by which to tell that a conversation is due.
        if prefetches and options.eviction == "adaptive" and (host is not None or disk is not None):
            self._prefetcher = Prefetcher(
                self._limits,
                info.block_bytes,
                self.pool,
                self._host_pool,
                has_disk=disk is not None,
                begin_offload=scheduler.begin_offload,
            )

    # Requests and steps

    def submit(self, submission: Submission) -> None:
        """Queues a submission. One that cannot run gets a `Failure` in the next output."""
        key = submission.key
        is_repeated = self._scheduler.knows(key)
        if is_repeated:
            self.cancel(key)
        self._scheduler.accept(submission)
        if is_repeated:
            self._scheduler.refuse(Failure(key, "Two submissions have the same key."))
            return
        if submission.num_updates != self._num_updates:
            self._scheduler.refuse(Failure(key, _OTHER_WEIGHTS))
            return
        # A pin comes from the supervisor, which does not know its tenant's share.
        if submission.keep is None or not submission.keep.pin:
            self.pool.owners.note_request(submission.owner.tenant, submission.share, self._clock())
        try:
            check_submission(submission, self._limits)
            self._adapters.check(submission)
            if submission.sampling.grammar is None and not submission.sampling.has_token_rules:
                self._scheduler.add(submission, {}, self._clock())
            else:
                self._grammar_queue.begin(submission, self._clock())
        except InvalidRequestError as error:
            self._scheduler.refuse(Failure(key, error.problem, error.field))

    def cancel(self, key: RequestKey, choice: int | None = None) -> None:
        """Drops one choice of a request, or all of them. An unknown key is ignored."""
        if self._grammar_queue.cancel(key, choice):
            self._scheduler.abandon(key)
        self._scheduler.cancel(key, choice)
        self._transfers.abort_unwanted()

    def add_image_file(self, answer: ImageFile) -> None:
        """Takes in the file that an output's `wanted_images` asked for."""
        self._scheduler.add_image_file(answer)

    def step(self, before_long_run: Callable[[], None] | None = None) -> StepOutput:
        """Launches a step and collects one, as far as it can, and returns what came of that.

        `before_long_run` is called before a long prefill. Of the engine, it may only `take_news`.
        """
        now_s = self._clock()
        self._catch_up(now_s)
        step = self._scheduler.plan(now_s)
        self.is_busy = self._scheduler.oldest_step is not None
        self._prefetch(now_s)
        self._transfers.begin(self._scheduler.take_orders())
        if self._tower_queue is not None:
            for encoding in self._scheduler.take_encodings(now_s):
                self._tower_queue.begin(encoding)
        if before_long_run and step and step.num_prompt_tokens >= LONG_PREFILL_TOKENS:
            before_long_run()
        if self.is_busy:
            self._stepper.run(step)
            self._transfers.abort_unwanted()  # An undone step may have left a fetch without owner.
            self._leases.tend(self._clock())
        else:
            self._stepper.pause()
        output = self.take_output()
        if output.failures:  # One that failed after the plan may have left room for others.
            self._wake()
        return output

    def take_output(self) -> StepOutput:
        """Returns the refusals since the last step, for a caller who will not wait for the next."""
        return self._scheduler.take_output()

    @property
    def idle_timeout_s(self) -> float | None:
        """How soon an engine that is not busy needs its next step, if nothing wakes it before."""
        deadline_s = min(self._leases.next_deadline_s, self._scheduler.next_deadline_s)
        if self._prefetcher is not None and self._has_spare_time():
            deadline_s = min(deadline_s, self._prefetcher.next_deadline_s)
        return None if deadline_s == math.inf else max(0.0, deadline_s - self._clock())

    # Lending blocks to peers

    def lend(
        self, hashes: Hashes, wait_s: float = 0.0, answer: Future[Lease] | None = None
    ) -> Future[Lease]:
        """Pins the leading blocks of `hashes`, which may start anywhere in a prefix."""
        answer = answer or Future()
        self._leases.lend(hashes, wait_s, self._clock(), answer)
        return answer

    def lend_meanwhile(self, hashes: Hashes, answer: Future[Lease]) -> bool:
        """Lends at once if the engine's thread is waiting for the model. Returns whether it did.

        Any thread may call it. A prefill worker's steps are long and follow each other, and
        meanwhile a stream waits for its blocks.
        """
        with self._stepper.try_pools() as has_pools:
            if has_pools:
                self.lend(hashes, 0.0, answer)
            return has_pools

    def is_lent(self, lease_id: int) -> bool:
        """Returns whether a lease has held so far. Any thread may call it."""
        return self._leases.is_active(lease_id)

    def give_back(self, lease_id: int) -> bool:
        """Ends a lease, and returns whether it was still valid. One with no blocks never is."""
        return self._leases.give_back(lease_id)

    def last_image_rows(self, name: ImageName, num_rows: int) -> Floats:
        """Returns the last rows of a tower's output, or no values. Any thread may call it."""
        return self._scheduler.last_image_rows(name, num_rows)

    # What the fleet wants this worker to hold

    def keep_pins(self, wanted: set[str]) -> set[str]:
        """Drops every pin that is not wanted, and returns the wanted ones that it holds."""
        return self._scheduler.keep_pins(wanted)

    def add_adapter(self, adapter: Adapter) -> None:
        """Keeps an adapter in host memory, so that requests can name it."""
        self._adapters.add(adapter)

    def keep_adapters(self, digests: set[str]) -> set[str]:
        """Drops other adapters unless requests use them. Returns all that requests use."""
        return self._adapters.keep(digests, self._scheduler.live_submissions())

    def list_handover_prefixes(self) -> list[Prefix]:
        """Returns the prefixes that it would hand over to its peers, most valuable first."""
        self._take_served()
        return self._served.rank(self._limits, self._pools)

    def adopt(self, address: str, prefix: Hashes, owner: Owner, done: Future[int]) -> None:
        """Pulls a leaving peer's prefix into the cache. `done` gets the count of new blocks."""
        # The peer may have begun its handover before it heard of an order to forget.
        now_s = self._clock()
        if any(order.covers(owner) and now_s < until_s for order, until_s in self._recent_orders):
            done.set_result(0)
        else:
            self._scheduler.adopt(address, prefix, done.set_result, owner)

    def flush(self, done: Future[None]) -> None:
        """Resolves `done` once all that is due on the disk has been written."""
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

    def forget(
        self, order: ForgetOrder, done: Future[ForgottenCounts], before_unix_s: float = math.inf
    ) -> None:
        """Ends the requests of an order's owners, and deletes what every tier holds of them.

        Memory has forgotten when this returns, and steps or copies under way leave nothing there.
        `done` gets a count for each place, once the disk has forgotten too. Files stay whose
        requests arrived from `before_unix_s` on.
        """
        counts = self._forget_in_memory(order)
        deleted = Future[DeletedFiles]()

        def finish(_: object) -> None:
            error = deleted.exception()
            if error is not None:
                done.set_exception(error)
                return
            counts["disk_files"] = deleted.result().num_owned
            counts["disk_files_without_owner"] = deleted.result().num_ownerless
            done.set_result(counts)

        deleted.add_done_callback(finish)
        self.delete_files([Deletion(order, before_unix_s)], deleted)

    def delete_files(self, deletions: Sequence[Deletion], done: Future[DeletedFiles]) -> None:
        """Deletes some owners' files from the disk, if there is one, and then resolves `done`."""
        if self._saver is None:
            done.set_result(DeletedFiles(0, 0, 0))
        else:
            self._saver.delete(deletions, done)

    def announce_disk(self) -> None:
        """Has what the disk holds already listed in the background, for the news that follow."""
        if self._disk is not None:
            self._disk.announce().add_done_callback(lambda _: self._wake())

    def expect_weights(self, num_updates: int) -> None:
        """Drops all that came of the weights so far, and runs only what is meant for the new ones.

        Gateways have drained before. Only one that was cut off from the fleet has requests left.
        """
        self._num_updates = num_updates
        for key in self._live_keys():
            self._scheduler.fail(Failure(key, _OTHER_WEIGHTS))
            self.cancel(key)
        self._forget_cache()

    # Reports

    def take_news(self, snapshot: bool = False, digest: bool = False) -> EngineNews:
        """Returns what the controller has to hear: the load, and how the cache has changed.

        With `snapshot` it lists the whole cache instead of the changes. It also does that unasked,
        if more events have piled up than the pools keep.
        """
        drained = [pool.drain_events() for pool in self._pools]
        changes = [events for events in drained if events is not None]
        is_snapshot = snapshot or len(changes) < len(drained)
        contents = [pool.snapshot() for pool in self._pools] if is_snapshot or digest else []
        parts = contents if is_snapshot else changes
        if self._disk is not None and not is_snapshot:
            disk_events = self._disk.take_events()
            if len(disk_events):
                parts.append(disk_events)
                self._wake()  # There may be more than one report takes.
        prompts = self._scheduler.take_prompt_news()
        return EngineNews(
            stats=self.stats(),
            events=parts[0] if len(parts) == 1 else CacheEvents.join(*parts),
            is_snapshot=is_snapshot,
            digest=digest_of(CacheEvents.join(*contents)) if digest else None,
            accepted=prompts.accepted,
            settled=prompts.settled,
        )

    def stats(self) -> WorkerStats:
        """Returns the present load, and the totals since the engine started."""
        pool = self.pool
        host = self._host_pool
        saver = self._saver
        scheduled = self._scheduler.stats()
        compiling = self._grammar_queue.submissions()
        return WorkerStats(
            num_waiting=scheduled.num_waiting + sum(len(each.choices) for each in compiling),
            num_running=scheduled.num_running,
            queued_tokens=scheduled.queued_tokens + sum(len(each.prompt) for each in compiling),
            running_blocks=pool.num_running,
            cached_blocks=pool.num_cached,
            free_blocks=pool.num_free,
            host_cached_blocks=host.num_blocks - host.num_free if host else 0,
            host_free_blocks=host.num_free if host else 0,
            prefill_tokens_per_s=self._prefill_rate.tokens_per_s,
            decode_tokens_per_s=self._stepper.decode_rate.tokens_per_s,
            pull_tokens_per_s=scheduled.pull_tokens_per_s,
            computed_prompt_tokens=self._stepper.num_computed_prompt_tokens,
            prompt_tokens=scheduled.prompt_tokens,
            generated_tokens=scheduled.generated_tokens,
            drafted_tokens=scheduled.drafted_tokens,
            accepted_tokens=scheduled.accepted_tokens,
            blocks_by_worth=pool.blocks_by_worth,
            evictions=pool.evictions,
            host_evictions=host.evictions if host else 0,
            eviction_ages=pool.eviction_ages,
            eviction_age_sum_s=pool.eviction_age_sum_s,
            preemptions=scheduled.preemptions,
            pulls=scheduled.pulls,
            failed_pulls=scheduled.failed_pulls,
            pulled_blocks=scheduled.pulled_blocks,
            adopted_blocks=scheduled.adopted_blocks,
            disk_used_bytes=saver.used_bytes if saver else 0,
            disk_tokens_per_s=scheduled.disk_tokens_per_s,
            disk_read_blocks=scheduled.disk_read_blocks,
            disk_written_blocks=saver.num_written_blocks if saver else 0,
            failed_disk_reads=scheduled.failed_disk_reads,
            failed_disk_writes=saver.num_failed_writes if saver else 0,
            disk_id=self._disk.id if self._disk else 0,
            prefetched_blocks=self._prefetcher.num_prefetched_blocks if self._prefetcher else 0,
            prefetch_hit_blocks=pool.num_prefetch_hits,
            prepared_tokens=scheduled.prepared_tokens,
            dropped_preparations=scheduled.dropped_preparations,
            blocks_by_tenant=pool.blocks_by_tenant,
            host_blocks_by_tenant=host.blocks_by_tenant if host else {},
            adapters=scheduled.adapters,
            idle_adapter_slots=scheduled.idle_adapter_slots,
            adapter_loads=self._adapters.num_loads,
            adapter_load_s=self._adapters.load_s,
            encoded_images=scheduled.encoded_images,
        )

    def check_invariants(self) -> None:
        """Raises `AssertionError` unless every block, row and sequence is accounted for."""
        self._scheduler.check_invariants(
            self._transfers.under_way(), self._leases.lent(DEVICE), self._leases.lent(HOST)
        )

    def close(self) -> None:
        """Cancels everything, and answers the peers that wait."""
        for key in self._live_keys():
            self.cancel(key)
        self._leases.revoke_all()
        self._grammar_queue.close()
        if self._tower_queue is not None:
            self._tower_queue.close()
        self._scheduler.close()
        if self._saver is not None:
            self._saver.close()
        self._stepper.close()

    def _wake(self) -> None:
        """Calls whatever `wake` is by now. The loop replaces it after the parts are built."""
        self.wake()

    def _live_keys(self) -> list[RequestKey]:
        compiling = [submission.key for submission in self._grammar_queue.submissions()]
        return [*compiling, *self._scheduler.added_keys()]

    def _forget_in_memory(self, order: ForgetOrder) -> ForgottenCounts:
        submissions = self._scheduler.live_submissions()
        keys = dict.fromkeys(each.key for each in submissions if order.covers(each.owner))
        for key in keys:
            # It names a field, so that no gateway tries the request again on another worker.
            self._scheduler.fail(Failure(key, _FORGOTTEN, invalid_field="request"))
            self.cancel(key)
        counts = {"requests": len(keys), "leases": self._leases.revoke(order)}
        counts |= self._scheduler.forget(order)
        self._transfers.abort_unwanted()
        self._grammar_queue.drop_compiled()  # They name no owner, and are soon compiled again.
        self._served.forget(order)
        if self._saver is not None:
            self._saver.forget(order)
        if self._prefetcher is not None:
            self._prefetcher.forget(order)
        self._recent_orders.append((order, self._clock() + FAREWELL_S))
        return counts

    def _has_spare_time(self) -> bool:
        """Returns whether a copy that nobody has asked for would hold up no request."""
        # On a CPU a copy takes a core from the model. A GPU decodes beside it.
        if self.is_busy and not self.info.finishes_late:
            return False
        # A copy under way may be saving the very blocks that a prefetch would evict.
        is_saving = self._saver is not None and not self._saver.is_idle
        return self._scheduler.has_spare_time and self._transfers.is_idle and not is_saving

    def _prefetch(self, now_s: float) -> None:
        """Begins the next copy of a conversation that is due, if there is time for one."""
        prefetcher = self._prefetcher
        if prefetcher is None:
            return
        if self.is_busy:
            prefetcher.note_step(now_s)
        if now_s >= prefetcher.next_deadline_s and self._has_spare_time():
            prefetch = prefetcher.plan(now_s)
            if prefetch is not None:
                self._transfers.begin([prefetch])

    def _forget_cache(self) -> None:
        self._served.forget(ForgetOrder())
        if self._prefetcher is not None:
            self._prefetcher.forget(ForgetOrder())
        self._leases.revoke_all()
        self._scheduler.forget_cache()
        self._transfers.abort_unwanted()

    def _catch_up(self, now_s: float) -> None:
        """Takes in what time and other threads have done since the last step."""
        for pool in self._pools:
            pool.set_time(now_s)
        self.pool.owners.review(now_s)
        self._transfers.take_in_ended()
        self._leases.tend(now_s)
        self._scheduler.expire_kept(now_s)
        for compiled in self._grammar_queue.take_finished():
            failure = compiled.failure()
            if failure is None:
                constraints = compiled.constraints.result()
                self._scheduler.add(compiled.submission, constraints, compiled.arrived_s)
            else:
                self._scheduler.refuse(failure)
        if self._tower_queue is not None:
            for encoding, outcome in self._tower_queue.take_ended():
                self._scheduler.end_encoding(encoding, outcome)
            for encoding, values in self._tower_queue.take_pulled():
                self._scheduler.end_image_pull(encoding, values)
        self._take_served()
        if self._saver is not None:
            self._saver.tend(now_s)

    def _take_served(self) -> None:
        for prefix in self._scheduler.take_served():
            self._served.add(prefix)
            if self._saver is not None:
                self._saver.add(prefix)
            if self._prefetcher is not None:
                self._prefetcher.add(prefix)


def _limits_of(info: RunnerInfo, options: EngineOptions, tower: Tower | None) -> Limits:
    """Returns the scheduler's limits, or raises `ConfigError` if no sequence fits in the pool."""
    spec = info.spec
    limits = Limits(
        block_size=spec.block_size,
        num_blocks=info.num_blocks,
        vocab_size=info.vocab_size,
        max_model_len=spec.max_model_len,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=info.max_num_batched_tokens,
        enable_prefix_caching=options.enable_prefix_caching,
        groups=spec.groups,
        rounds=not spec.is_exact and spec.kv_dtype != "float32",
        num_lora_slots=info.adapters.num_slots if info.adapters else 0,
        long_prefill_token_threshold=options.long_prefill_token_threshold,
        max_draft_tokens=options.max_draft_tokens,
        scheduling_policy=options.scheduling_policy,
        vision=tower.vision if tower else None,
        max_image_rows=KEPT_OUTPUT_BYTES // tower.row_bytes if tower else 0,
    )
    if not limits.capacity:
        least = spec.groups.blocks_to_run(1, spec.block_size)
        raise ConfigError(f"Option num_blocks: one sequence of this model takes {least}.")
    return limits

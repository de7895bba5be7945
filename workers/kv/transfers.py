"""Makes the copies that the scheduler orders, beside the steps, and tells it when they end."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

from warmfleet.cache.host_tier import Offload
from warmfleet.core.arrays import BlockIds, Hashes, Ints
from warmfleet.wire.placement import PullSource
from warmfleet.workers.kv.disk import Disk
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.scheduler.admission import Admission
from warmfleet.workers.scheduler.transfers import DiskSource, Fetch, Lookup


@dataclass(frozen=True, slots=True)
class Pull:
    """A fetch under way. Its target blocks may be written until `done` resolves."""

    done: Future[int]  # how many leading blocks arrived whole; 0 on failure, never an exception
    abort: Callable[[], None]  # makes `done` resolve soon; callable from any thread


class BlockMover(Protocol):
    """Copies on every rank of a worker. Each call returns at once."""

    def offload(self, block_ids: BlockIds, host_slots: Ints) -> Future[None]: ...

    def restore(self, host_slots: Ints, block_ids: BlockIds) -> Future[None]: ...

    def pull(self, source: PullSource, hashes: Hashes, block_ids: BlockIds) -> Pull:
        """Fetches blocks of a prefix from a peer."""


Order = Fetch | Offload | Lookup
_log = logging.getLogger(__name__)


class LocalMover:
    """The mover of a worker that has one rank and no peers."""

    def __init__(self, store: BlockStore) -> None:
        self._store = store
        self._threads = ThreadPoolExecutor(2, "warmfleet-copy")

    def offload(self, block_ids: BlockIds, host_slots: Ints) -> Future[None]:
        return self._threads.submit(self._store.offload, block_ids, host_slots)

    def restore(self, host_slots: Ints, block_ids: BlockIds) -> Future[None]:
        return self._threads.submit(self._store.restore, host_slots, block_ids)

    def pull(self, source: PullSource, hashes: Hashes, block_ids: BlockIds) -> Pull:
        done: Future[int] = Future()
        done.set_result(0)
        return Pull(done, lambda: None)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


class Transfers:
    def __init__(
        self,
        admission: Admission,
        mover: BlockMover,
        disk: Disk | None,
        clock: Callable[[], float],
        wake: Callable[[], None],
    ) -> None:
        self._admission = admission
        self._mover = mover
        self._disk = disk
        self._clock = clock
        self._wake = wake
        self._ended: deque[tuple[Order, Future[Any], float]] = deque()  # by any thread
        self._aborts: dict[Fetch, Callable[[], None]] = {}
        self.under_way: dict[int, Order] = {}  # by `id`
        self.num_pulls = self.num_failed_pulls = self.num_pulled_blocks = 0
        self.num_read_blocks = self.num_failed_reads = self.num_adopted_blocks = 0

    def begin_ordered(self) -> None:
        orders = self._admission.transfers.orders
        for order in orders:
            self.under_way[id(order)] = order
            self._watch(order)
        orders.clear()
        self.abort_unwanted()

    def abort_unwanted(self) -> None:
        for fetch in [fetch for fetch in self._aborts if not fetch.is_wanted]:
            self._aborts.pop(fetch)()

    def take_in_ended(self) -> None:
        while self._ended:
            order, future, seconds = self._ended.popleft()
            del self.under_way[id(order)]
            copied = not future.cancelled() and future.exception() is None
            if not copied and not future.cancelled():
                _log.warning("A copy of KV blocks failed", exc_info=future.exception())
            if isinstance(order, Offload):
                self._admission.transfers.end_offload(order, copied)
            elif isinstance(order, Lookup):
                self._admission.transfers.end_lookup(order, future.result() if copied else [])
            elif isinstance(order.source, DiskSource):
                self._end_read(order, future.result() if copied else 0, seconds)
            elif isinstance(order.source, PullSource):
                self._end_pull(order, order.source, future.result() if copied else 0, seconds)
            else:
                self._admission.end_fetch(order, len(order.block_ids) if copied else 0)

    def _watch(self, order: Order) -> None:
        began_s = self._clock()

        def note_end(future: Future[Any]) -> None:
            self._ended.append((order, future, self._clock() - began_s))
            self._wake()

        try:
            future = self._begin(order)
        except Exception as error:
            future = Future()
            future.set_exception(error)
        future.add_done_callback(note_end)

    def _begin(self, order: Order) -> Future[Any]:
        if isinstance(order, Offload):
            return self._mover.offload(order.block_ids, order.slots)
        if isinstance(order, Lookup):
            assert self._disk is not None
            return self._disk.look_up(order.questions)
        if isinstance(order.source, DiskSource):
            assert self._disk is not None
            return self._disk.load(order.source, order.hashes, order.block_ids)
        if not isinstance(order.source, PullSource):
            return self._mover.restore(order.source, order.block_ids)
        self.num_pulls += 1
        pull = self._mover.pull(order.source, order.hashes, order.block_ids)
        self._aborts[order] = pull.abort
        return pull.done

    def _end_read(self, fetch: Fetch, num_blocks: int, seconds: float) -> None:
        self.num_read_blocks += num_blocks
        self.num_failed_reads += num_blocks < len(fetch.hashes)
        if num_blocks:
            num_tokens = fetch.num_tokens * num_blocks // len(fetch.hashes)
            self._admission.transfers.disk_rate.add(num_tokens, seconds)
        self._admission.end_fetch(fetch, num_blocks)

    def _end_pull(self, fetch: Fetch, source: PullSource, num_blocks: int, seconds: float) -> None:
        self._aborts.pop(fetch, None)
        if fetch.is_wanted:
            self.num_failed_pulls += not num_blocks
            self.num_pulled_blocks += num_blocks
            self.num_adopted_blocks += num_blocks * (fetch.sequence is None)
        # Time spent waiting for the peer to compute says nothing about the link.
        if num_blocks and not source.wait_s and fetch.on_adopted is None:
            num_tokens = fetch.num_tokens * num_blocks // len(fetch.hashes)
            self._admission.transfers.pull_rate.add(num_tokens, seconds)
        self._admission.end_fetch(fetch, num_blocks)

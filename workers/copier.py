"""Has the scheduler's copies made by a mover, and tells the scheduler when they end."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from warmfleet.cache.host_tier import Offload
from warmfleet.messages.placement import PullSource
from warmfleet.workers.mover import BlockMover
from warmfleet.workers.rate import Rate
from warmfleet.workers.scheduler.roster import Roster
from warmfleet.workers.scheduler.staging import Fetch

_log = logging.getLogger(__name__)


class Copier:
    def __init__(
        self,
        roster: Roster,
        mover: BlockMover,
        block_size: int,
        clock: Callable[[], float],
        wake: Callable[[], None],
    ) -> None:
        self._roster = roster
        self._mover = mover
        self._block_size = block_size
        self._clock = clock
        self._wake = wake
        self._ended: deque[tuple[Fetch | Offload, Future[Any], float]] = deque()  # by any thread
        self._aborts: dict[Fetch, Callable[[], None]] = {}
        self.under_way: dict[int, Fetch | Offload] = {}  # by `id`
        self.pull_rate = Rate()
        self.num_pulls = self.num_failed_pulls = self.num_pulled_blocks = 0

    def begin_ordered(self) -> None:
        orders = self._roster.staging.orders
        for order in orders:
            self.under_way[id(order)] = order
            self._watch(order)
        orders.clear()
        self.abort_unwanted()

    def abort_unwanted(self) -> None:
        for fetch in [fetch for fetch in self._aborts if fetch.sequence is None]:
            self._aborts.pop(fetch)()

    def take_in_ended(self) -> None:
        while self._ended:
            order, future, seconds = self._ended.popleft()
            del self.under_way[id(order)]
            copied = not future.cancelled() and future.exception() is None
            if not copied and not future.cancelled():
                _log.warning("A copy of KV blocks failed", exc_info=future.exception())
            if isinstance(order, Offload):
                self._roster.staging.end_offload(order, copied)
            elif isinstance(order.source, PullSource):
                self._end_pull(order, order.source, future.result() if copied else 0, seconds)
            else:
                self._roster.end_fetch(order, len(order.block_ids) if copied else 0)

    def _watch(self, order: Fetch | Offload) -> None:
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

    def _begin(self, order: Fetch | Offload) -> Future[Any]:
        if isinstance(order, Offload):
            return self._mover.offload(order.block_ids, order.slots)
        if not isinstance(order.source, PullSource):
            return self._mover.restore(order.source, order.block_ids)
        self.num_pulls += 1
        pull = self._mover.pull(order.source, order.hashes, order.block_ids)
        self._aborts[order] = pull.abort
        return pull.done

    def _end_pull(self, fetch: Fetch, source: PullSource, num_blocks: int, seconds: float) -> None:
        self._aborts.pop(fetch, None)
        if fetch.sequence is not None:
            self.num_failed_pulls += not num_blocks
            self.num_pulled_blocks += num_blocks
        # Time spent waiting for the peer to compute says nothing about the link.
        if num_blocks and not source.wait_s:
            self.pull_rate.add(num_blocks * self._block_size, seconds)
        self._roster.end_fetch(fetch, num_blocks)

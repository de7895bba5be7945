"""Makes the copies that the scheduler orders, beside the steps, and tells it when they end."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from warmfleet.core.arrays import BlockIds, Floats, Hashes, Ints
from warmfleet.wire.generation import NO_IMAGE_ROWS, ImageName
from warmfleet.wire.placement import PullSource
from warmfleet.workers.kv.disk import Disk
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.scheduler.tiers import CopyOutcome, DiskSource, Fetch, Order

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Pull:
    """A copy from a peer that is under way. Its blocks may be written until `done` resolves."""

    done: Future[int]  # how many leading blocks arrived whole; 0 on failure, never an exception
    abort: Callable[[], None]  # makes `done` resolve soon; callable from any thread


class BlockMover(Protocol):
    """Copies blocks on every rank of a worker. Each call returns at once."""

    def offload(self, block_ids: BlockIds, host_blocks: Ints) -> Future[None]:
        """Copies blocks from the device to host memory."""

    def restore(self, host_blocks: Ints, block_ids: BlockIds) -> Future[None]:
        """Copies blocks from host memory to the device."""

    def pull(self, source: PullSource, hashes: Hashes, block_ids: BlockIds) -> Pull:
        """Fetches blocks of a prefix from a peer."""

    def pull_image_rows(self, address: str, name: ImageName, num_rows: int) -> Future[Floats]:
        """Fetches the last rows of a tower's output from a peer, flat. It may get none, or fail."""


class _Ended(NamedTuple):
    """An order whose work is over."""

    order: Order
    future: Future[Any]
    seconds: float


class LocalMover:
    """Copies blocks for a worker that has one rank and no peers."""

    def __init__(self, store: BlockStore) -> None:
        self._store = store
        self._threads = ThreadPoolExecutor(2, "warmfleet-copy")

    def offload(self, block_ids: BlockIds, host_blocks: Ints) -> Future[None]:
        return self._threads.submit(self._store.offload, block_ids, host_blocks)

    def restore(self, host_blocks: Ints, block_ids: BlockIds) -> Future[None]:
        return self._threads.submit(self._store.restore, host_blocks, block_ids)

    def pull(self, source: PullSource, hashes: Hashes, block_ids: BlockIds) -> Pull:
        done: Future[int] = Future()
        done.set_result(0)
        return Pull(done, lambda: None)

    def pull_image_rows(self, address: str, name: ImageName, num_rows: int) -> Future[Floats]:
        done: Future[Floats] = Future()
        done.set_result(NO_IMAGE_ROWS)
        return done

    def close(self) -> None:
        """Waits for the copies that have begun, and cancels the others."""
        self._threads.shutdown(cancel_futures=True)


class Transfers:
    """Runs the scheduler's orders on a mover and a disk. It is the `Copier` that they are given.

    A copy ends on any thread. Its order hears of that on the engine's, in `take_in_ended`.
    """

    def __init__(
        self,
        mover: BlockMover,
        disk: Disk | None,
        clock: Callable[[], float],
        wake: Callable[[], None],
    ) -> None:
        self._mover = mover
        self._disk = disk
        self._clock = clock
        self._wake = wake
        self._under_way: set[Order] = set()
        self._ended: deque[_Ended] = deque()  # appended to by any thread
        self._pulls: dict[Order, tuple[Fetch, Pull]] = {}  # that can still be aborted

    def begin(self, orders: list[Order]) -> None:
        """Starts these orders, and aborts the pulls that nobody wants any more."""
        for order in orders:
            self._under_way.add(order)
            self._start(order)
        self.abort_unwanted()

    @property
    def is_idle(self) -> bool:
        """Whether no order is under way."""
        return not self._under_way

    def under_way(self) -> list[Order]:
        """Returns the orders that have begun, and have not been told of their end."""
        return list(self._under_way)

    def abort_unwanted(self) -> None:
        """Aborts the pulls whose sequences have left, so that their blocks are freed soon."""
        for fetch, pull in list(self._pulls.values()):
            if not fetch.is_wanted:
                del self._pulls[fetch]
                pull.abort()

    def take_in_ended(self) -> None:
        """Tells each order that has ended how it went."""
        while self._ended:
            ended = self._ended.popleft()
            self._under_way.remove(ended.order)
            self._pulls.pop(ended.order, None)
            ended.order.end(_outcome_of(ended.future, ended.seconds))

    def offload(self, block_ids: BlockIds, host_blocks: Ints) -> Future[None]:
        return self._mover.offload(block_ids, host_blocks)

    def restore(self, host_blocks: Ints, block_ids: BlockIds) -> Future[None]:
        return self._mover.restore(host_blocks, block_ids)

    def pull(self, peer: PullSource, fetch: Fetch) -> Future[int]:
        pull = self._mover.pull(peer, fetch.hashes, fetch.block_ids)
        self._pulls[fetch] = (fetch, pull)
        return pull.done

    def load(self, source: DiskSource, hashes: Hashes, block_ids: BlockIds) -> Future[int]:
        assert self._disk is not None
        return self._disk.load(source, hashes, block_ids)

    def look_up(self, questions: list[tuple[Hashes, int]]) -> Future[list[int]]:
        assert self._disk is not None
        return self._disk.look_up(questions)

    def _start(self, order: Order) -> None:
        began_s = self._clock()

        def note_end(future: Future[Any]) -> None:
            self._ended.append(_Ended(order, future, self._clock() - began_s))
            self._wake()

        try:
            future = order.begin(self)
        except Exception as error:  # A copy that cannot begin fails like any other.
            future = Future()
            future.set_exception(error)
        future.add_done_callback(note_end)


def _outcome_of(future: Future[Any], seconds: float) -> CopyOutcome:
    if future.cancelled():
        return CopyOutcome(succeeded=False, value=None, seconds=seconds)
    if future.exception() is not None:
        _log.warning("A copy of KV blocks failed", exc_info=future.exception())
        return CopyOutcome(succeeded=False, value=None, seconds=seconds)
    return CopyOutcome(succeeded=True, value=future.result(), seconds=seconds)

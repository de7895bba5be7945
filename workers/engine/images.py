"""Gives the scheduler's images to the tower, beside the steps, or asks a peer for their rows."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from warmfleet.core.arrays import Floats
from warmfleet.core.errors import InvalidRequestError
from warmfleet.wire.generation import NO_IMAGE_ROWS
from warmfleet.workers.kv.transfers import BlockMover
from warmfleet.workers.runner.tower import Tower
from warmfleet.workers.scheduler.images import Encoding

_log = logging.getLogger(__name__)


class TowerQueue:
    """Encodes images one after the other, and wakes the engine as each one ends."""

    def __init__(self, tower: Tower, mover: BlockMover, wake: Callable[[], None]) -> None:
        self._tower = tower
        self._mover = mover
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "warmfleet-images")
        self._queue: deque[tuple[Encoding, Future[Floats]]] = deque()
        self._pulled: deque[tuple[Encoding, Future[Floats]]] = deque()  # Any thread appends.

    def begin(self, encoding: Encoding) -> None:
        """Queues an image whose file has come, or asks its peer."""
        if encoding.peer:
            self._pull(encoding)
            return
        # An abandoned image must not keep its file in the queue, which nothing else would bound.
        for earlier, work in self._queue:
            if not earlier.is_wanted and work.cancel():
                earlier.file = b""
        work = self._thread.submit(self._encode, encoding)
        self._queue.append((encoding, work))
        work.add_done_callback(lambda _: self._wake())

    def take_ended(self) -> Iterator[tuple[Encoding, Floats | BaseException]]:
        """Yields each image that has ended and is still wanted, with its output or its error."""
        while self._queue and self._queue[0][1].done():
            encoding, work = self._queue.popleft()
            if not encoding.is_wanted:
                continue
            error = work.exception()
            if error is not None and not isinstance(error, InvalidRequestError):
                _log.error("An image could not be encoded", exc_info=error)
            yield encoding, work.result() if error is None else error

    def take_pulled(self) -> Iterator[tuple[Encoding, Floats]]:
        """Yields each image that a peer has answered for and that is still wanted."""
        while self._pulled:
            encoding, pull = self._pulled.popleft()
            if encoding.is_wanted:
                has_failed = pull.cancelled() or pull.exception() is not None
                yield encoding, NO_IMAGE_ROWS if has_failed else pull.result()

    def close(self) -> None:
        """Stops the image that is being encoded, and drops the others."""
        for encoding, _ in self._queue:
            encoding.is_wanted = False
        self._thread.shutdown(cancel_futures=True)

    def _pull(self, encoding: Encoding) -> None:
        def end(pull: Future[Floats]) -> None:
            self._pulled.append((encoding, pull))
            self._wake()

        pull = self._mover.pull_image_rows(encoding.peer, encoding.name, encoding.num_peer_rows)
        pull.add_done_callback(end)

    def _encode(self, encoding: Encoding) -> Floats:
        return self._tower.encode(encoding.file, lambda: encoding.is_wanted)

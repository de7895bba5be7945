"""Gives the scheduler's images to the tower, on a thread beside the steps."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from warmfleet.core.arrays import Floats
from warmfleet.core.errors import InvalidRequestError
from warmfleet.workers.runner.tower import Tower
from warmfleet.workers.scheduler.images import Encoding

_log = logging.getLogger(__name__)


class TowerQueue:
    """Encodes images one after the other, and wakes the engine as each one ends."""

    def __init__(self, tower: Tower, wake: Callable[[], None]) -> None:
        self._tower = tower
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "warmfleet-images")
        self._queue: deque[tuple[Encoding, Future[Floats]]] = deque()

    def begin(self, encoding: Encoding) -> None:
        """Queues an image whose file has come."""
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

    def close(self) -> None:
        """Stops the image that is being encoded, and drops the others."""
        for encoding, _ in self._queue:
            encoding.is_wanted = False
        self._thread.shutdown(cancel_futures=True)

    def _encode(self, encoding: Encoding) -> Floats:
        return self._tower.encode(encoding.file, lambda: encoding.is_wanted)

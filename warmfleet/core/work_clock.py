"""Measures how long a thread has worked on one task, so that another can tell if it is stuck."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple


class _Lap(NamedTuple):
    """Holds a clock's whole state, so that another thread never reads half of a change."""

    earlier_s: float  # of work, before the last pause
    since_s: float | None  # None while the clock stands


class WorkClock:
    """Is a stopwatch that one thread drives and any thread may read."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._lap = _Lap(0.0, None)

    @property
    def age_s(self) -> float:
        """How long the present task has taken, less its pauses. It is 0 between tasks."""
        earlier_s, since_s = self._lap
        return earlier_s if since_s is None else earlier_s + self._now() - since_s

    def start(self) -> None:
        """Begins a task, at an age of 0."""
        self._lap = _Lap(0.0, self._now())

    def stop(self) -> None:
        """Ends the task."""
        self._lap = _Lap(0.0, None)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves out the time for which the thread waits for someone else."""
        was_running = self._lap.since_s is not None
        age_s = self.age_s
        self._lap = _Lap(age_s, None)
        try:
            yield
        finally:
            if was_running:
                self._lap = _Lap(age_s, self._now())

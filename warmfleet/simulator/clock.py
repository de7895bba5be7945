"""A simulated clock that runs callbacks in the order of their times."""

import heapq
from collections.abc import Callable
from itertools import count


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def after(self, delay_s: float, callback: Callable[[], None]) -> None:
        self.at(self.now_s + delay_s, callback)

    def at(self, time_s: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._due, (time_s, next(self._order), callback))

    def run_until(self, time_s: float) -> None:
        while self._due and self._due[0][0] <= time_s:
            self.now_s, _, callback = heapq.heappop(self._due)
            callback()
        self.now_s = time_s

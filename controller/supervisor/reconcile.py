"""The one loop that brings a fleet to its desired state."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from warmfleet.core.tasks import Tasks, wait_for_event


@dataclass(slots=True)
class _Duty:
    """Holds a step that has to wait for other processes, and when it runs next."""

    step: Callable[[], Awaitable[None]]
    interval_s: float
    due_s: float = -math.inf  # infinite while the step runs


class ReconcileLoop:
    """Runs the steps that compare a fleet with its desired state, and mend the differences.

    The loop itself never waits for a worker. `each_pass` only decides, and returns at once. A step
    that has to wait is a *duty*: the loop starts it in the background, and again `interval_s` after
    it has ended. So a worker that takes a minute to answer about its pins delays the next check of
    the pins, and nothing else. A duty that fails is logged, and runs again like any other.
    """

    def __init__(self, each_pass: Callable[[], None]) -> None:
        self._each_pass = each_pass
        self._duties: list[_Duty] = []
        self._woken = asyncio.Event()

    def add_duty(self, step: Callable[[], Awaitable[None]], interval_s: float) -> None:
        """Has `step` run in the next pass, and from then on with pauses of `interval_s`."""
        self._duties.append(_Duty(step, interval_s))
        self.wake()

    def wake(self) -> None:
        """Has the next pass begin at once."""
        self._woken.set()

    async def run(self) -> None:
        """Makes passes until it is cancelled, and then cancels the duties that are running."""
        running = Tasks()
        try:
            while True:
                self._woken.clear()
                self._each_pass()
                now_s = time.monotonic()
                for duty in self._duties:
                    if duty.due_s <= now_s:
                        duty.due_s = math.inf
                        running.start(self._carry_out(duty))
                next_s = min((duty.due_s for duty in self._duties), default=math.inf)
                await wait_for_event(self._woken, None if next_s == math.inf else next_s - now_s)
        finally:
            await running.close()

    async def _carry_out(self, duty: _Duty) -> None:
        try:
            await duty.step()
        finally:
            duty.due_s = time.monotonic() + duty.interval_s
            self.wake()

"""Keeps one part of the fleet alive: notices that it has died or hangs, and starts it again."""

import abc
import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayActorError, RayError, RayTaskError

from warmfleet.core.errors import WarmfleetError
from warmfleet.core.tasks import Silence, first_of, heartbeat_s, wait_for_event
from warmfleet.wire.actor import call

LOADING_SILENCE_S = 120.0  # Imports and compilation can hold an actor's event loop for long.
STEADY_AFTER_S = 10.0  # A run that was ready for so long resets the back-off.
MAX_BACKOFF_S = 30.0

_log = logging.getLogger(__name__)


class UnhealthyError(WarmfleetError):
    """Says why an actor must be replaced."""


def backoff_s(num_short_runs: int) -> float:
    """Returns the pause before a restart: none at first, then 0.5 s, doubling with each failure."""
    if num_short_runs <= 1:
        return 0.0
    num_doublings = min(num_short_runs - 1, 16)  # A float would overflow in the end.
    return min(MAX_BACKOFF_S, 0.25 * 2.0**num_doublings)


def cause_of(error: BaseException) -> str:
    """Returns one line that tells a person why an actor failed."""
    if isinstance(error, WarmfleetError):
        return str(error)
    if isinstance(error, RayTaskError):
        return repr(error.cause)
    if isinstance(error, RayActorError) and not error.actor_init_failed:
        return "its process died"
    lines = str(error).strip().splitlines()
    return lines[-1].strip() if lines else repr(error)


async def watch(check: Any, timeout_s: float) -> None:
    """Calls an actor's `check` until it fails, names a problem or stays silent, and then raises.

    Ray by itself notices only dead actors, and lost nodes late.
    """
    silence = Silence()

    async def ask() -> None:
        while True:
            problem = await call(check, heartbeat_s(timeout_s))
            if isinstance(problem, str):
                raise UnhealthyError(problem)
            silence.broken()

    await first_of(ask(), silence.lasted(timeout_s))
    raise UnhealthyError(f"it was silent for {timeout_s:g} s")


class Monitor(abc.ABC):
    """Runs one part of the fleet again and again. A *run* lasts from a start to a failure."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.restarts = 0
        self.last_failure = ""
        self.ready_since: float | None = None
        self.backing_off = False
        self._hurry = asyncio.Event()

    @abc.abstractmethod
    async def live(self) -> None:
        """Makes one run: starts the actors, sets `ready_since`, and raises when they fail."""

    @abc.abstractmethod
    def kill_actors(self) -> None:
        """Kills whatever `live` started."""

    @property
    def is_up(self) -> bool:
        """Whether the present run has finished starting."""
        return self.ready_since is not None

    def title(self) -> str:
        """Returns what messages call this part."""
        return self.name

    def hurry(self) -> None:
        """Starts the next run without a back-off, because what ended the last ones has changed."""
        self._hurry.set()

    async def run(self, on_failure: Callable[[str], None]) -> None:
        """Keeps the part alive until it is cancelled. Each failure is told in one sentence."""
        num_short_runs = 0
        while True:
            try:
                await self.live()
            except Exception as error:
                self._report(error, on_failure)
                ready_s = time.monotonic() - self.ready_since if self.ready_since else 0.0
                num_short_runs = 1 if ready_s > STEADY_AFTER_S else num_short_runs + 1
            finally:
                self.ready_since = None
                self.kill_actors()
            self.restarts += 1
            self.backing_off = True
            await asyncio.sleep(0)  # A run that fails at once must not hold the event loop.
            if await wait_for_event(self._hurry, backoff_s(num_short_runs)):
                self._hurry.clear()
                num_short_runs = 0
            self.backing_off = False

    def _report(self, error: Exception, on_failure: Callable[[str], None]) -> None:
        self.last_failure = cause_of(error)
        on_failure(f"{self.title()} failed: {self.last_failure.rstrip('.')}.")
        # The command that starts a fleet prints a failed first start itself.
        level = logging.WARNING if self.is_up or self.restarts else logging.DEBUG
        is_expected = isinstance(error, WarmfleetError | RayError)
        facts = {"part": self.title(), "cause": self.last_failure}
        _log.log(level, "Restarting.", extra=facts, exc_info=not is_expected)

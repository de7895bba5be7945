"""Keeps one part of the fleet alive."""

import abc
import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, cast

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from warmfleet.controller.scaling import Reading
from warmfleet.controller.service import ControllerActor
from warmfleet.controller.store.service import StoreActor
from warmfleet.controller.supervisor.plan import Shared
from warmfleet.core.errors import WarmfleetError
from warmfleet.core.tasks import Silence, first_of, heartbeat_s, wait_for_event
from warmfleet.wire.actor import ON_HEAD, call, start_actor
from warmfleet.wire.status import ControllerStatus

LOADING_SILENCE_S = 120.0  # Imports and compilation can hold an actor's event loop for long.
STEADY_AFTER_S = 10.0
MAX_BACKOFF_S = 30.0

_log = logging.getLogger(__name__)


class UnhealthyError(WarmfleetError):
    """An actor must be replaced."""


def backoff_s(short_lives: int) -> float:
    """Nothing for a first failure; then it doubles while each life ends soon after it began."""
    return 0.0 if short_lives <= 1 else min(MAX_BACKOFF_S, 0.25 * 2.0 ** min(short_lives - 1, 16))


def cause_of(error: BaseException) -> str:
    """One line for people."""
    if isinstance(error, WarmfleetError):
        return str(error)
    if isinstance(error, RayTaskError):
        return repr(error.cause)
    if isinstance(error, RayActorError) and not error.actor_init_failed:
        return "its process died"
    lines = str(error).strip().splitlines()
    return lines[-1].strip() if lines else repr(error)


async def watch(check: Any, timeout_s: float) -> None:
    """Never returns. Ray notices only dead actors, and lost nodes late, so we call `check`."""
    silence = Silence()

    async def ask() -> None:
        while True:
            if isinstance(problem := await call(check, heartbeat_s(timeout_s)), str):
                raise UnhealthyError(problem)
            silence.broken()

    await first_of(ask(), silence.lasted(timeout_s))
    raise UnhealthyError(f"it was silent for {timeout_s:g} s")


class Monitor(abc.ABC):
    """Runs one life after another, until it is cancelled."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.restarts = 0
        self.last_failure = ""
        self.ready_since: float | None = None
        self.backing_off = False
        self._hurry = asyncio.Event()

    @abc.abstractmethod
    async def live(self) -> None:
        """Starts the actors, sets `ready_since`, and raises when they fail."""

    @abc.abstractmethod
    def bury(self) -> None:
        """Kills whatever `live` started."""

    def title(self) -> str:
        return self.name

    def hurry(self) -> None:
        """Starts the next life without a back-off, because what ended the last ones has changed."""
        self._hurry.set()

    async def run(self, on_failure: Callable[[str], None]) -> None:
        short_lives = 0
        while True:
            try:
                await self.live()
            except Exception as error:
                expected = isinstance(error, WarmfleetError | RayError)
                self.last_failure = cause_of(error)
                on_failure(f"{self.title()} failed: {self.last_failure.rstrip('.')}.")
                facts = {"part": self.title(), "cause": self.last_failure}
                level = logging.WARNING if self.ready_since or self.restarts else logging.DEBUG
                _log.log(level, "Restarting.", extra=facts, exc_info=not expected)
                lived_s = time.monotonic() - self.ready_since if self.ready_since else 0.0
                short_lives = 1 if lived_s > STEADY_AFTER_S else short_lives + 1
            finally:
                self.ready_since = None
                self.bury()
            self.restarts += 1
            self.backing_off = True
            await asyncio.sleep(0)  # A life that fails at once must not hold the event loop.
            if await wait_for_event(self._hurry, backoff_s(short_lives)):
                self._hurry.clear()
                short_lives = 0
            self.backing_off = False


# Keeps the controller alive.

READING_S = 5.0


class ControllerMonitor(Monitor):
    def __init__(self, shared: Shared) -> None:
        super().__init__("The controller")
        self._shared = shared
        self._actor: Any = None
        self._pid: int | None = None

    def status(self) -> ControllerStatus:
        if self.ready_since:
            return ControllerStatus("ready", self._pid, self.restarts)
        return ControllerStatus("restarting" if self.restarts else "starting", None, self.restarts)

    async def read_load(self) -> Reading | None:
        """None while the controller is down, or does not answer."""
        if self.ready_since:
            with contextlib.suppress(RayError, TimeoutError):
                return cast(Reading, await asyncio.wait_for(call(self._actor.read_load), READING_S))
        return None

    async def live(self) -> None:
        options, credentials = self._shared.plan.options, self._shared.credentials
        context = {"part": "controller"}
        self._actor = actor = start_actor(ControllerActor, options, credentials, context, **ON_HEAD)
        await first_of(self._start(), watch(actor.heartbeat, LOADING_SILENCE_S))
        self.ready_since = time.monotonic()
        await watch(actor.heartbeat, options.hang_timeout)

    def bury(self) -> None:
        self._shared.move_controller(None)
        if self._actor is not None:
            ray.kill(self._actor)
        self._actor = None

    async def _start(self) -> None:
        self._pid = (await call(self._actor.locate)).pid
        if self._shared.spec is None:
            await call(self._actor.prepare)
        await self._shared.resolved.wait()
        assert self._shared.spec is not None
        spec = self._shared.spec
        self._shared.move_controller(await call(self._actor.serve, spec.block_size, spec.groups))


# Keeps the store alive, from the first time that a gateway asks for it.


class StoreMonitor(Monitor):
    def __init__(self, shared: Shared, archive_id: str | None) -> None:
        super().__init__("The store")
        self.address: str | None = None
        self._shared = shared
        self._archive_id = archive_id
        self._actor: Any = None

    async def live(self) -> None:
        options, credentials = self._shared.plan.options, self._shared.credentials
        context = {"part": "store"}
        self._actor = actor = start_actor(StoreActor, options, credentials, context, **ON_HEAD)
        serving = call(actor.serve, self._archive_id)
        self.address = await first_of(serving, watch(actor.heartbeat, LOADING_SILENCE_S))
        self.ready_since = time.monotonic()
        await watch(actor.heartbeat, options.hang_timeout)

    def bury(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
        self._actor = self.address = None

"""Keeps the controller alive."""

import asyncio
import contextlib
import time
from typing import Any, cast

import ray
from ray.exceptions import RayError

from warmfleet.controller.actor import ControllerActor
from warmfleet.controller.scaling import Reading
from warmfleet.controller.supervisor.monitor import LOADING_SILENCE_S, Monitor, watch
from warmfleet.controller.supervisor.plan import Shared
from warmfleet.core.tasks import first_of
from warmfleet.messages.status import ControllerStatus
from warmfleet.rpc.actor import ON_HEAD, call, start_actor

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

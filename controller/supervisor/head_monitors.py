"""Keeps alive the two actors that run on Ray's head beside the supervisor."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any, cast

from ray.exceptions import RayError

from warmfleet.controller.scaling import Reading
from warmfleet.controller.store.link import STORE_TIMEOUT_S
from warmfleet.controller.supervisor.monitor import LOADING_SILENCE_S, Monitor, watch
from warmfleet.controller.supervisor.shared import Shared
from warmfleet.core.errors import UnavailableError
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts
from warmfleet.core.tasks import first_of, wait_until
from warmfleet.wire.actor import call
from warmfleet.wire.status import ControllerStatus

READING_TIMEOUT_S = 5.0


class ControllerMonitor(Monitor):
    """Keeps the controller alive, and announces each new address of it."""

    def __init__(self, shared: Shared) -> None:
        super().__init__("The controller")
        self._shared = shared
        self._actor: Any = None
        self._pid: int | None = None

    def status(self) -> ControllerStatus:
        """Returns the controller's state, without the figures of its index."""
        if self.is_up:
            return ControllerStatus("ready", self._pid, self.restarts)
        return ControllerStatus("restarting" if self.restarts else "starting", None, self.restarts)

    async def read_load(self) -> Reading | None:
        """Returns the fleet's load, or None if the controller is down or does not answer."""
        if self.is_up:
            with contextlib.suppress(RayError, TimeoutError):
                reading = await asyncio.wait_for(call(self._actor.read_load), READING_TIMEOUT_S)
                return cast(Reading, reading)
        return None

    async def rank_leavers(self) -> Sequence[int]:
        """Lists the workers, the least missed first. Without a controller the list is empty."""
        address = self._shared.controller_address
        if address is None:
            return ()
        return await self._shared.runtime.rank_leavers(address)

    async def live(self) -> None:
        self._actor = self._shared.runtime.start_controller()
        await first_of(self._start(), watch(self._actor.heartbeat, LOADING_SILENCE_S))
        self.ready_since = time.monotonic()
        await watch(self._actor.heartbeat, self._shared.plan.options.hang_timeout)

    def kill_actors(self) -> None:
        self._shared.move_controller(None)
        if self._actor is not None:
            self._shared.runtime.kill(self._actor)
        self._actor = None

    async def _start(self) -> None:
        location = await call(self._actor.locate)
        self._pid = location.pid
        # The index needs the block size and the cache groups, which only a loaded worker knows.
        if self._shared.spec is None:
            await call(self._actor.prepare)
        await self._shared.has_loaded.wait()
        spec = self._shared.spec
        assert spec is not None
        address = await call(self._actor.serve, spec.block_size, spec.groups)
        self._shared.move_controller(address)


class StoreMonitor(Monitor):
    """Keeps the store alive. Each run restores the stored responses from the archive."""

    def __init__(self, shared: Shared, archive_id: str | None) -> None:
        super().__init__("The store")
        self.address: str | None = None
        self._shared = shared
        self._archive_id = archive_id
        self._actor: Any = None

    async def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Has the store delete what it holds of the order's owners, in the archive too."""
        if await wait_until(lambda: self.address, STORE_TIMEOUT_S):
            with contextlib.suppress(RayError):
                return cast(ForgottenCounts, await call(self._actor.forget, order))
        raise UnavailableError("The fleet's store does not answer, so it has forgotten nothing.")

    async def live(self) -> None:
        self._actor = self._shared.runtime.start_store()
        serving = call(self._actor.serve, self._archive_id)
        self.address = await first_of(serving, watch(self._actor.heartbeat, LOADING_SILENCE_S))
        self.ready_since = time.monotonic()
        await watch(self._actor.heartbeat, self._shared.plan.options.hang_timeout)

    def kill_actors(self) -> None:
        if self._actor is not None:
            self._shared.runtime.kill(self._actor)
        self._actor = None
        self.address = None

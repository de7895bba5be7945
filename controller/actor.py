"""The controller's Ray actor. Ray starts, checks and stops it; all its traffic is gRPC."""

import asyncio
from typing import TYPE_CHECKING

from warmfleet.controller.scaling import Reading, read_load
from warmfleet.core.groups import FULL_ONLY, CacheGroups
from warmfleet.core.heap import settle_heap
from warmfleet.rpc.actor import FleetActor

if TYPE_CHECKING:
    from warmfleet.controller.state import ControllerState


class ControllerActor(FleetActor):
    """The supervisor imports this class, so the compiled index is imported only when it starts."""

    async def prepare(self) -> None:
        """Loads the compiled code while the workers load the model."""
        await asyncio.to_thread(self._new_state, 1, FULL_ONLY)

    async def serve(self, block_size: int, groups: CacheGroups) -> str:
        from warmfleet.controller.service import ControllerService

        self._state = state = await asyncio.to_thread(self._new_state, block_size, groups)
        self._service = ControllerService(state, self.credentials, self.host)
        settle_heap()
        await self._service.start()
        return self._service.address

    async def read_load(self) -> Reading:
        return read_load(self._state)

    def _new_state(self, block_size: int, groups: CacheGroups) -> "ControllerState":
        from warmfleet.controller.state import ControllerState

        options = self.options
        return ControllerState(
            options.routing, block_size, options.hang_timeout, groups, options.prefill_workers
        )

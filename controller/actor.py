"""The controller's Ray actor. Ray starts, checks and stops it; all its traffic is gRPC."""

import asyncio
from typing import TYPE_CHECKING

from warmfleet.controller.scaling import Reading, read_load
from warmfleet.core.heap import settle_heap
from warmfleet.core.spec import FULL_ONLY, CacheGroups
from warmfleet.wire.actor import FleetActor

if TYPE_CHECKING:
    from warmfleet.controller.state import ControllerState


class ControllerActor(FleetActor):
    """Runs the controller in a process of its own.

    The supervisor imports this class, so the compiled index is imported only when it starts.
    """

    async def prepare(self) -> None:
        """Loads the compiled code while the workers load the model."""
        await asyncio.to_thread(self._new_state, 1, FULL_ONLY)

    async def serve(self, block_size: int, groups: CacheGroups) -> str:
        """Starts the gRPC server with an empty index, and returns its address."""
        self._state = await asyncio.to_thread(self._new_state, block_size, groups)
        from warmfleet.controller.service import ControllerService

        self._service = ControllerService(self._state, self.credentials, self.host)
        settle_heap()
        await self._service.start()
        return self._service.address

    async def read_load(self) -> Reading:
        """Returns what the autoscaler decides by."""
        return read_load(self._state)

    def _new_state(self, block_size: int, groups: CacheGroups) -> "ControllerState":
        from warmfleet.controller.state import ControllerState

        return ControllerState(
            routing=self.options.routing,
            block_size=block_size,
            hang_timeout_s=self.options.hang_timeout,
            groups=groups,
            num_prefill_workers=self.options.prefill_workers,
            scheduling_policy=self.options.scheduling_policy,
        )

"""Keeps the store alive, from the first time that a gateway asks for it."""

import time
from typing import Any

import ray

from warmfleet.controller.supervisor.monitor import LOADING_SILENCE_S, Monitor, watch
from warmfleet.controller.supervisor.plan import Shared
from warmfleet.core.tasks import first_of
from warmfleet.rpc.actor import ON_HEAD, call, start_actor
from warmfleet.store.service import StoreActor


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

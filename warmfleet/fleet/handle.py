"""A running fleet, as one gateway or one caller holds it."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, cast

from ray.exceptions import ActorUnavailableError, RayError

from warmfleet.controller.store.link import StoreLink
from warmfleet.controller.supervisor.plan import Addresses, FleetView
from warmfleet.core.errors import UnavailableError
from warmfleet.core.gate import Gate
from warmfleet.core.options import FleetOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import Tasks, wait_until
from warmfleet.fleet.router import Router
from warmfleet.proto import internal_pb2 as pb
from warmfleet.wire.actor import call
from warmfleet.wire.channels import Credentials
from warmfleet.wire.codec import decode
from warmfleet.wire.generation import Submission
from warmfleet.wire.lora import AdapterInfo
from warmfleet.wire.reports import WorkerStats
from warmfleet.wire.status import FleetStatus, IndexStats, Pin, WorkerStatus

# A fleet's adapters, as one gateway or one caller sees them. The supervisor keeps them.

_HEARING_S = 5.0


class FleetShelf:
    """An `AdapterShelf`."""

    def __init__(self, supervisor: Any, max_rank: int, call: Callable[..., Awaitable[Any]]) -> None:
        self.max_rank = max_rank
        self.listed: Mapping[str, AdapterInfo] = {}
        self._supervisor, self._call = supervisor, call

    def hear(self, adapters: tuple[AdapterInfo, ...]) -> None:
        self.listed = {each.name: each for each in adapters}

    async def add(self, info: AdapterInfo, packed: bytes, replaces: bool) -> None:
        await self._call(self._supervisor.add_adapter, info, packed, replaces, timeout_s=None)
        await wait_until(lambda: self.listed.get(info.name) == info, _HEARING_S)

    async def remove(self, name: str) -> None:
        await self._call(self._supervisor.remove_adapter, name, timeout_s=None)
        await wait_until(lambda: name not in self.listed, _HEARING_S)


# A running fleet, as one gateway or one caller holds it.

RETRY_S = 0.25
SUPERVISOR_TIMEOUT_S = 5.0


class Fleet:
    def __init__(
        self, supervisor: Any, options: FleetOptions, credentials: Credentials, view: FleetView
    ) -> None:
        assert view.spec is not None
        self.options = options
        self.view = view
        self.router = Router(view.spec, options, credentials)
        self.router.follow(view.controller_address)
        self.enable_prefix_caching, self.submit = options.enable_prefix_caching, self.router.submit
        self._shelf = FleetShelf(supervisor, options.max_lora_rank, self._call)
        self._shelf.hear(view.adapters)
        self.adapters = self._shelf if options.enable_lora else self.router.adapters
        self.router.adapters = self.adapters
        self.gate = Gate()  # for a gateway's requests
        self.gate.set_open(not view.hold)
        self.store = StoreLink(credentials, lambda: self._call(supervisor.locate_store))
        self.ending = asyncio.Event()  # the fleet is being stopped, or is lost
        self.lost = False
        self._supervisor = supervisor
        self._gateway: Addresses | None = None
        self._tasks = Tasks()
        self._tasks.start(self._attend())

    @property
    def spec(self) -> FleetSpec:
        return self.router.spec

    @property
    def gateway(self) -> Addresses | None:
        """Ours, while we serve. The supervisor lists it, and a `stop` waits for it to drain."""
        return self._gateway

    @gateway.setter
    def gateway(self, addresses: Addresses) -> None:
        self._gateway = addresses
        self._supervisor.attend.remote(addresses)  # Our open call may be held for seconds yet.

    async def status(self) -> FleetStatus:
        with contextlib.suppress(UnavailableError):
            self.view = await self._call(self._supervisor.view)
        causes = await self.store.adviser.causes()
        status = dataclasses.replace(self.view.status, miss_causes=causes)
        self.router.follow(self.view.controller_address)
        try:
            index = await self.router.read_index()
        except UnavailableError:
            return _without_index(status)
        stats = decode(IndexStats, index.index)
        reporting = {worker.member.epoch: worker for worker in index.workers}
        return dataclasses.replace(
            status,
            controller=dataclasses.replace(status.controller, index=stats),
            workers=tuple(_with_load(w, reporting.get(w.epoch)) for w in status.workers),
        )

    async def scale(self, num_workers: int) -> None:
        await self._call(self._supervisor.scale, num_workers)

    async def reset_cache(self) -> None:
        await self.router.reset_cache()
        self.store.adviser.forget()

    async def update_weights(self, model: str, revision: str | None) -> str:
        """Returns the new version once this gateway's requests run on it, or on a later one."""
        update = self._supervisor.update_weights
        spec: FleetSpec = await self._call(update, model, revision, timeout_s=None)
        await wait_until(lambda: self.spec.num_updates >= spec.num_updates or self.ending.is_set())
        return spec.weights_version

    async def pin(
        self, tenant: str, submissions: Sequence[Submission], adapter_names: Sequence[str] = ()
    ) -> Pin:
        arguments = tenant, submissions, adapter_names
        return cast(Pin, await self._call(self._supervisor.pin, *arguments, timeout_s=None))

    async def unpin(self, tenant: str, pin_id: str) -> None:
        await self._call(self._supervisor.unpin, tenant, pin_id, timeout_s=None)

    async def pins(self, tenant: str) -> Sequence[Pin]:
        return cast(Sequence[Pin], await self._call(self._supervisor.pins, tenant))

    async def close(self) -> None:
        await self._tasks.close()
        await self.router.close()
        await self.store.close()
        if self._gateway is not None and not self.lost:
            with contextlib.suppress(UnavailableError):
                await self._call(self._supervisor.leave, self._gateway)

    async def _call(
        self, method: Any, *arguments: object, timeout_s: float | None = SUPERVISOR_TIMEOUT_S
    ) -> Any:
        try:
            return await asyncio.wait_for(call(method, *arguments), timeout_s)
        except (RayError, TimeoutError):
            raise UnavailableError("The fleet's supervisor does not answer.") from None

    async def _attend(self) -> None:
        view = self.view  # `status` also sets that, and its answers may come out of order.
        while True:
            drained = 0 if self.gate.num_inside else view.hold
            try:
                self.view = view = await call(
                    self._supervisor.attend, self._gateway, view.news, drained
                )
            except ActorUnavailableError:  # Ray is not sure yet, and the workers may be serving.
                await asyncio.sleep(RETRY_S)
            except RayError:
                break
            self._shelf.hear(view.adapters)
            self.router.use_spec(view.spec or self.spec)
            self.gate.set_open(not view.hold)
            self.router.follow(view.controller_address)
            if view.stopping:
                self.ending.set()
        self.lost = not self.view.stopping
        self.ending.set()
        self.gate.set_open(True)
        await self.router.close("The fleet's supervisor is gone, and its workers with it.")


def _without_index(status: FleetStatus) -> FleetStatus:
    """A controller that does not answer is not ready, even if the supervisor has yet to notice."""
    if status.controller.state != "ready":
        return status
    controller = dataclasses.replace(status.controller, state="starting")
    return dataclasses.replace(status, controller=controller)


def _with_load(worker: WorkerStatus, indexed: pb.IndexedWorker | None) -> WorkerStatus:
    if indexed is None:
        if worker.state != "ready":
            return worker
        return dataclasses.replace(worker, state="starting", detail="not heard by the controller")
    stats = decode(WorkerStats, indexed.stats)
    return dataclasses.replace(worker, stats=stats, indexed_blocks=indexed.indexed_blocks)

"""A running fleet, as one gateway or one caller holds it."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, cast

from ray.exceptions import ActorUnavailableError, RayError

from warmfleet.controller.store.link import StoreLink
from warmfleet.controller.supervisor.plan import Addresses, FleetView, Forgotten
from warmfleet.core.errors import UnavailableError
from warmfleet.core.gate import Gate
from warmfleet.core.options import FleetOptions
from warmfleet.core.ownership import ForgetOrder, Forgetter, ForgottenCounts, add_counts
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
from warmfleet.wire.timeline import RequestQuery, Timeline

RETRY_S = 0.25
SUPERVISOR_TIMEOUT_S = 5.0
_HEARING_S = 5.0  # the longest that a change of adapters waits to show in this process


class RemoteAdapters:
    """Lists the fleet's LoRA adapters in this process, and asks the supervisor to change them."""

    def __init__(self, supervisor: Any, max_rank: int, call: Callable[..., Awaitable[Any]]) -> None:
        self.max_rank = max_rank
        self.listed: Mapping[str, AdapterInfo] = {}
        self._supervisor = supervisor
        self._call = call

    def hear(self, adapters: tuple[AdapterInfo, ...]) -> None:
        """Takes the supervisor's latest list."""
        self.listed = {each.name: each for each in adapters}

    async def add(self, info: AdapterInfo, packed: bytes, replaces: bool) -> None:
        """Loads an adapter, and waits until this process lists it for requests to name."""
        await self._call(self._supervisor.add_adapter, info, packed, replaces, timeout_s=None)
        await wait_until(lambda: self.listed.get(info.name) == info, _HEARING_S)

    async def remove(self, name: str) -> None:
        """Unloads an adapter, and waits until this process no longer lists it."""
        await self._call(self._supervisor.remove_adapter, name, timeout_s=None)
        await wait_until(lambda: name not in self.listed, _HEARING_S)


class Fleet:
    """Is the `Backend` of a fleet on Ray, with the calls that manage the fleet.

    Requests go through the `Router`, over gRPC. Changes go to the supervisor, through Ray, and a
    long poll brings its news back.
    """

    def __init__(
        self, supervisor: Any, options: FleetOptions, credentials: Credentials, view: FleetView
    ) -> None:
        assert view.spec is not None
        self.options = options
        self.view = view
        self.router = Router(view.spec, options, credentials)
        self.router.follow(view.controller_address)
        self.enable_prefix_caching = options.enable_prefix_caching
        self.submit = self.router.submit
        self._remote_adapters = RemoteAdapters(supervisor, options.max_lora_rank, self._call)
        self._remote_adapters.hear(view.adapters)
        self.adapters = self._remote_adapters if options.enable_lora else self.router.adapters
        self.router.adapters = self.adapters
        self.gate = Gate()  # holds a gateway's requests back while the weights change
        self.gate.set_open(not view.hold)
        self.store = StoreLink(credentials, lambda: self._call(supervisor.locate_store))
        # What holds tenants' data in this process. Each hears every order to forget.
        self.holders: list[Forgetter] = [self.store, self.store.timelines]
        self.ending = asyncio.Event()  # set once the fleet is being stopped, or is lost
        self.lost = False  # Its supervisor has gone without being stopped.
        self._supervisor = supervisor
        self._gateway: Addresses | None = None
        self._forgotten = Forgotten(view.last_forget, {})
        self._tasks = Tasks()
        self._tasks.start(self._attend())

    @property
    def spec(self) -> FleetSpec:
        """The spec that requests must be hashed for. It changes with the weights."""
        return self.router.spec

    @property
    def gateway(self) -> Addresses | None:
        """This process's addresses, if it serves. Once they are set, a `stop` waits for it."""
        return self._gateway

    @gateway.setter
    def gateway(self, addresses: Addresses) -> None:
        self._gateway = addresses
        self._supervisor.attend.remote(addresses)  # Our open call may be held for seconds yet.

    async def status(self) -> FleetStatus:
        """Joins what the supervisor, the controller and the store know, as far as they answer."""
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
        # The controller may still list an earlier run of a worker, so they are matched by epoch.
        by_epoch = {worker.member.epoch: worker for worker in index.workers}
        return dataclasses.replace(
            status,
            controller=dataclasses.replace(status.controller, index=stats),
            workers=tuple(_with_load(each, by_epoch.get(each.epoch)) for each in status.workers),
        )

    async def scale(self, num_workers: int) -> None:
        """Sets the number of workers. They start or drain after it has returned."""
        await self._call(self._supervisor.scale, num_workers)

    async def reset_cache(self) -> None:
        """Empties every cache, and the table of prompts that explains misses."""
        await self.router.reset_cache()
        self.store.adviser.forget()

    async def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Deletes all that the fleet and its gateways hold of the order's owners."""
        counts: ForgottenCounts = await self._call(self._supervisor.forget, order, timeout_s=None)
        return counts

    async def update_weights(self, model: str, revision: str | None) -> str:
        """Swaps in new weights. Returns their version once this process's requests use them."""
        update = self._supervisor.update_weights
        spec: FleetSpec = await self._call(update, model, revision, timeout_s=None)
        await wait_until(lambda: self.spec.num_updates >= spec.num_updates or self.ending.is_set())
        return spec.weights_version

    async def pin(
        self, tenant: str, submissions: Sequence[Submission], adapter_names: Sequence[str] = ()
    ) -> Pin:
        """Computes prompts, and keeps them cached until they are unpinned."""
        pin: Pin = await self._call(
            self._supervisor.pin, tenant, submissions, adapter_names, timeout_s=None
        )
        return pin

    async def unpin(self, tenant: str, pin_id: str) -> None:
        """Ends one of a tenant's pins."""
        await self._call(self._supervisor.unpin, tenant, pin_id, timeout_s=None)

    async def pins(self, tenant: str | None) -> Sequence[Pin]:
        """Lists a tenant's pins, or every tenant's for None."""
        return cast(Sequence[Pin], await self._call(self._supervisor.pins, tenant))

    async def requests(self, query: RequestQuery) -> Sequence[Timeline]:
        """Returns the timelines of recent requests, from all of the fleet's gateways."""
        return await self.store.timelines.find(query)

    async def close(self) -> None:
        """Lets go of the fleet, which goes on running."""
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
        """Follows the supervisor's news until it is gone, and then fails every request."""
        view = self.view  # `status` also sets that, and its answers may come out of order.
        while True:
            drained = 0 if self.gate.num_inside else view.hold
            try:
                await self._hear_forgets(view)
                view = await call(
                    self._supervisor.attend, self._gateway, view.news, drained, self._forgotten
                )
                self.view = view
            except ActorUnavailableError:  # Ray is not sure yet, and the workers may be serving.
                await asyncio.sleep(RETRY_S)
            except RayError:
                break
            self._apply(view)
        self.lost = not self.view.stopping
        self.ending.set()
        self.gate.set_open(True)
        await self.router.close("The fleet's supervisor is gone, and its workers with it.")

    async def _hear_forgets(self, view: FleetView) -> None:
        """Carries out the new orders to forget in this process."""
        if view.last_forget <= self._forgotten.number:
            return
        new = await call(self._supervisor.forgets_after, self._forgotten.number)
        counts = add_counts([holder.forget(past.order) for past in new for holder in self.holders])
        self._forgotten = Forgotten(new[-1].number, counts)

    def _apply(self, view: FleetView) -> None:
        self._remote_adapters.hear(view.adapters)
        # The spec comes before the gate opens, so that held requests are hashed for new weights.
        self.router.use_spec(view.spec or self.spec)
        self.gate.set_open(not view.hold)
        self.router.follow(view.controller_address)
        if view.stopping:
            self.ending.set()


def _without_index(status: FleetStatus) -> FleetStatus:
    """Marks a controller that does not answer as not ready, before the supervisor notices."""
    if status.controller.state != "ready":
        return status
    controller = dataclasses.replace(status.controller, state="starting")
    return dataclasses.replace(status, controller=controller)


def _with_load(worker: WorkerStatus, indexed: pb.IndexedWorker | None) -> WorkerStatus:
    """Adds what the controller has heard from a worker. One that it has not heard is not ready."""
    if indexed is None:
        if worker.state != "ready":
            return worker
        return dataclasses.replace(worker, state="starting", detail="not heard by the controller")
    stats = decode(WorkerStats, indexed.stats)
    return dataclasses.replace(worker, stats=stats, indexed_blocks=indexed.indexed_blocks)

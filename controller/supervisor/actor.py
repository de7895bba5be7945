"""The supervisor's Ray actor. It serves no traffic, so that a gateway can die and own nothing."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

import grpc

from warmfleet.controller.supervisor.controller_monitor import ControllerMonitor
from warmfleet.controller.supervisor.pins import PinKeeper
from warmfleet.controller.supervisor.plan import FleetPlan, Shared, order_leavers
from warmfleet.controller.supervisor.store_monitor import StoreMonitor
from warmfleet.controller.supervisor.updates import WeightUpdater
from warmfleet.controller.supervisor.worker_monitor import WorkerMonitor
from warmfleet.core.errors import InvalidRequestError, StartupError, UnavailableError
from warmfleet.core.options import MAX_WORKERS
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import Tasks, wait_for_event, wait_until
from warmfleet.messages.adapters import AdapterInfo
from warmfleet.messages.generation import Submission
from warmfleet.messages.pins import Pin
from warmfleet.messages.placement import WorkerSlot
from warmfleet.messages.status import FleetStatus
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import ControllerServiceStub
from warmfleet.rpc.actor import FleetActor
from warmfleet.rpc.channels import Credentials
from warmfleet.workers.engine.adapter_keeper import GRACE_S

RANKING_S = 2.0
DRAINING_S = 0.02
GATEWAY_HOLD_S = 3.0
GATEWAY_SILENCE_S = GATEWAY_HOLD_S + 3.0


@dataclass(frozen=True, slots=True)
class Addresses:
    """Where a gateway listens."""

    grpc: str
    http: str
    node: str
    process: int = 0  # tells apart those that share the ports

    def __str__(self) -> str:
        return f"gRPC {self.grpc}, HTTP {self.http}"


@dataclass(frozen=True, slots=True)
class FleetView:
    """What the supervisor knows. The workers' load and the index are the controller's to tell."""

    status: FleetStatus
    spec: FleetSpec | None
    runner_description: str
    controller_address: str | None
    gateways: tuple[Addresses, ...]
    startup_failure: str | None  # the first failure before the fleet was ever whole
    stopping: bool
    hold: int = 0  # while the weights change: gateways hold new requests, and tell when none runs
    adapters: tuple[AdapterInfo, ...] = ()

    @property
    def news(self) -> tuple[object, ...]:
        """What a gateway has to hear of at once."""
        return self.controller_address, self.stopping, self.spec, self.hold, self.adapters


class Supervisor(FleetActor):
    def __init__(self, plan: FleetPlan) -> None:
        credentials = Credentials.create(plan.options.internal_tls)
        super().__init__(plan.options, credentials, {"part": "supervisor"})
        self._shared = Shared(plan, credentials)
        self._controller = ControllerMonitor(self._shared)
        self._store: StoreMonitor | None = None
        self._workers: dict[int, tuple[WorkerMonitor, asyncio.Task[None]]] = {}
        self._wanted = plan.options.workers
        self._gateways: dict[Addresses, float] = {}  # when each was last heard
        self._startup_failure: str | None = None
        self._was_whole = False
        self._stopping = False
        self._scaling = asyncio.Lock()
        self._pins = PinKeeper(self._ready_workers)
        self._updater = WeightUpdater(self._shared, self._monitors, self._list_gateways, self._pins)
        self._tasks = Tasks()

    async def start(self) -> None:
        self._tasks.start(self._controller.run(self._note_failure))
        self._tasks.start(self._pins.run())
        if self.options.enable_lora:
            self._tasks.start(self._sweep_adapters())
        self._reconcile()

    async def describe(self) -> tuple[FleetPlan, Credentials]:
        return self._shared.plan, self.credentials

    async def attend(
        self, gateway: Addresses | None, known: tuple[object, ...] = (), drained: int = 0
    ) -> FleetView:
        """`view`, held back for a while if its `news` are `known`.

        A gateway that is serving passes its addresses, to be listed and waited for, and the `hold`
        under which its last request has ended.
        """
        if gateway is not None:
            self._gateways[gateway] = time.monotonic()
            self._updater.note_drained(gateway, drained)
        if known != (view := await self.view()).news:
            return view
        is_draining = view.hold != drained
        await wait_for_event(self._shared.changed, DRAINING_S if is_draining else GATEWAY_HOLD_S)
        return await self.view()

    async def view(self) -> FleetView:
        spec = self._shared.spec
        workers = tuple(monitor.status() for _, (monitor, _) in sorted(self._workers.items()))
        controller = self._controller.status()
        block_size = spec.block_size if spec else 0
        name, model = self.options.name, self.options.model
        status = FleetStatus(
            name,
            model,
            block_size,
            self._wanted,
            controller,
            workers,
            weights_version=spec.weights_version if spec else "",
        )
        self._was_whole |= status.is_whole
        return FleetView(
            status,
            spec,
            self._shared.runner_description,
            self._shared.controller_address,
            self._list_gateways(),
            self._startup_failure,
            self._stopping,
            self._updater.hold,
            tuple(self._shared.adapters.listed.values()) if self._shared.adapters else (),
        )

    async def locate_store(self) -> str | None:
        """None while it starts. A fleet with no gateway never pays for the process."""
        if self._store is None:
            self._store = StoreMonitor(self._shared)
            self._tasks.start(self._store.run(lambda failure: None))
        return self._store.address

    async def pin(self, tenant: str, submissions: list[Submission]) -> Pin:
        return await self._pins.pin(tenant, submissions)

    async def unpin(self, tenant: str, pin_id: str) -> None:
        await self._pins.unpin(tenant, pin_id)

    async def pins(self, tenant: str) -> tuple[Pin, ...]:
        return self._pins.pins(tenant)

    async def update_weights(self, model: str, revision: str | None) -> str:
        return await self._updater.update(model, revision)

    async def add_adapter(self, info: AdapterInfo, packed: bytes, replaces: bool) -> None:
        assert self._shared.adapters is not None
        await self._shared.adapters.add(info, packed, replaces)
        self._shared.announce()

    async def remove_adapter(self, name: str) -> None:
        assert self._shared.adapters is not None
        await self._shared.adapters.remove(name)
        self._shared.announce()

    async def leave(self, gateway: Addresses) -> None:
        self._gateways.pop(gateway, None)

    async def scale(self, num_workers: int) -> None:
        if self._stopping:
            raise UnavailableError("The fleet is stopping.")
        if not 1 <= num_workers <= MAX_WORKERS:
            raise InvalidRequestError("workers", f"must be from 1 to {MAX_WORKERS}")
        try:
            self._shared.plan.check_size(num_workers)
        except StartupError as error:
            raise InvalidRequestError("workers", str(error)) from None
        async with self._scaling:  # so that calls take effect in their order
            cheapest_first = await self._rank_leavers() if num_workers < self._wanted else ()
            self._wanted = num_workers
            self._reconcile(cheapest_first)

    async def stop(self) -> None:
        """Lets the gateways finish their streams, then kills every actor but itself."""
        self._stopping = True
        self._shared.announce()
        grace_s = self.options.drain_timeout + GATEWAY_SILENCE_S
        await wait_until(lambda: not self._list_gateways(), grace_s)
        if self.options.disk_cache_dir is not None:
            await asyncio.gather(*(monitor.flush() for monitor, _ in self._workers.values()))
        await self._tasks.close()

    async def _sweep_adapters(self) -> None:
        while True:
            await asyncio.sleep(GRACE_S)
            if self._shared.adapters is not None:
                await self._shared.adapters.sweep()

    def _monitors(self) -> list[WorkerMonitor]:
        return [monitor for monitor, _ in self._workers.values()]

    def _ready_workers(self) -> dict[int, WorkerMonitor]:
        return {
            each.slot: each for each in self._monitors() if each.ready_since and not each.draining
        }

    def _list_gateways(self) -> tuple[Addresses, ...]:
        heard_after = time.monotonic() - GATEWAY_SILENCE_S
        self._gateways = {who: at for who, at in self._gateways.items() if at > heard_after}
        return tuple(self._gateways)

    def _note_failure(self, message: str) -> None:
        if not self._was_whole and self._startup_failure is None:
            self._startup_failure = message

    def _reconcile(self, cheapest_first: Sequence[int] = ()) -> None:
        """New workers take the lowest free numbers."""
        staying = [slot for slot, (monitor, _) in self._workers.items() if not monitor.draining]
        free = (slot for slot in range(MAX_WORKERS) if slot not in self._workers)
        # A leaving worker is replaced only once it has gone, since it still holds its device.
        for slot in itertools.islice(free, max(0, self._wanted - len(self._workers))):
            monitor = WorkerMonitor(WorkerSlot(slot), self._shared)
            self._workers[slot] = monitor, self._tasks.start(monitor.run(self._note_failure))
        leavers = order_leavers(staying, self._ready_workers(), cheapest_first)
        for slot in leavers[: max(0, len(staying) - self._wanted)]:
            monitor, running = self._workers[slot]
            monitor.draining = True
            self._tasks.start(self._retire(monitor, running))

    async def _rank_leavers(self) -> Sequence[int]:
        credentials = self._shared.credentials
        if (address := self._shared.controller_address) is not None:
            with contextlib.suppress(grpc.aio.AioRpcError):
                async with credentials.connect(address) as channel:
                    reply = await ControllerServiceStub(channel).RankLeavers(
                        pb.RankLeaversRequest(), timeout=RANKING_S, metadata=credentials.metadata
                    )
                return list(reply.slots)
        return ()

    async def _retire(self, monitor: WorkerMonitor, running: asyncio.Task[None]) -> None:
        await monitor.drain()
        running.cancel()
        await asyncio.wait([running])
        del self._workers[monitor.slot]
        self._shared.nodes.pop(monitor.slot, None)
        self._reconcile()  # The slot may be wanted again by now.

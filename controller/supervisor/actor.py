"""The supervisor's Ray actor. It serves no traffic, so that a gateway can die and own nothing."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import grpc
import ray

from warmfleet.controller.scaling import Autoscaler, SizeLimits
from warmfleet.controller.store.archive import Archive, RayKeyValues
from warmfleet.controller.supervisor.desired import DesiredState, FleetRecord
from warmfleet.controller.supervisor.monitor import ControllerMonitor, StoreMonitor
from warmfleet.controller.supervisor.named_adapters import FleetAdapters
from warmfleet.controller.supervisor.pins import PinKeeper
from warmfleet.controller.supervisor.plan import FleetPlan, Shared
from warmfleet.controller.supervisor.updates import WeightUpdater
from warmfleet.controller.supervisor.worker_monitor import WorkerMonitor
from warmfleet.core.errors import (
    InvalidRequestError,
    StartupError,
    UnavailableError,
    WarmfleetError,
)
from warmfleet.core.options import MAX_WORKERS, split_module
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import Tasks, wait_for_event, wait_until
from warmfleet.models.lora import pack_adapter, read_adapter
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import ControllerServiceStub
from warmfleet.wire.actor import FleetActor
from warmfleet.wire.channels import Credentials
from warmfleet.wire.generation import Submission
from warmfleet.wire.lora import AdapterInfo
from warmfleet.wire.placement import WorkerSlot
from warmfleet.wire.status import FleetStatus, Pin
from warmfleet.workers.engine.lora_keeper import GRACE_S

RANKING_S = 2.0
LISTING_S = 2.0  # the longest that a list of pins waits for a worker
DRAINING_S = 0.02
RETRY_S = 1.0
GATEWAY_HOLD_S = 3.0
GATEWAY_SILENCE_S = GATEWAY_HOLD_S + 3.0

_log = logging.getLogger(__name__)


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


async def _open_archive(plan: FleetPlan, is_detached: bool) -> Archive | None:
    """A fleet that ends with its command, on a cluster that does not, has no archive.

    If that command were killed, nobody would be left to erase the users' text.
    """
    if not (is_detached or plan.is_embedded):
        return None
    # An actor keeps its id when Ray restarts it.
    archive_id = str(ray.get_runtime_context().get_actor_id())
    archive = Archive(RayKeyValues(), plan.options.name, archive_id)
    await archive.open()
    return archive


class Supervisor(FleetActor):
    async def __init__(self, plan: FleetPlan, is_detached: bool) -> None:  # type: ignore[misc]
        self._limits = SizeLimits.of(plan.options)
        first = FleetRecord(Credentials.create(plan.options.internal_tls), self._limits.first)
        self._archive = await _open_archive(plan, is_detached)
        # Only a detached supervisor is restarted, but the store of any fleet is.
        self._desired = DesiredState(first, self._archive if is_detached else None)
        resumed = await self._desired.resume()
        record = self._desired.record
        super().__init__(plan.options, record.credentials, {"part": "supervisor"})
        self._shared = Shared(plan, record.credentials, spec=record.spec, updated=record.updated)
        self._controller = ControllerMonitor(self._shared)
        self._store: StoreMonitor | None = None
        self._workers: dict[int, tuple[WorkerMonitor, asyncio.Task[None]]] = {}
        self._wanted = record.size
        self._gateways: dict[Addresses, float] = {}  # when each was last heard
        self._startup_failure: str | None = None
        self._was_whole = False
        self._stopping = False
        self._scaling = asyncio.Lock()
        options = plan.options
        self._scaler = Autoscaler(self._limits, options.max_num_seqs, options.scale_down_delay)
        if options.enable_lora:
            contents = resumed.adapter_contents if resumed else {}
            self._shared.adapters = FleetAdapters(self._desired, options, contents)
        self._pins = PinKeeper(
            self._ready_workers, lambda: self._shared.spec, self._listed_adapters, self._desired
        )
        self._updater = WeightUpdater(
            self._shared, self._monitors, self._list_gateways, self._pins, self._desired.write
        )
        self._tasks = Tasks()
        if resumed is not None:
            version = record.spec and record.spec.weights_version
            _log.warning("Resuming.", extra={"workers": record.size, "version": version})
            self._was_whole = True
            self._shared.model_files = resumed.model_files
            self._pins.restore(resumed.pins)
            self._tasks.start(self._add_missing_modules())
            await self.start()

    async def start(self) -> None:
        self._tasks.start(self._record_first_model())
        self._tasks.start(self._controller.run(self._note_failure))
        self._tasks.start(self._pins.run())
        if self.options.enable_lora:
            self._tasks.start(self._sweep_adapters())
        if self._limits.is_automatic:
            self._tasks.start(self._autoscale())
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
            tuple(self._listed_adapters().values()),
        )

    async def locate_store(self) -> str | None:
        """None while it starts. A fleet with no gateway never pays for the process."""
        if self._store is None:
            self._store = StoreMonitor(self._shared, self._archive.id if self._archive else None)
            self._tasks.start(self._store.run(lambda failure: None))
        return self._store.address

    async def pin(
        self, tenant: str, submissions: Sequence[Submission], adapter_names: Sequence[str]
    ) -> Pin:
        self._check_running()
        return await self._pins.pin(tenant, submissions, adapter_names)

    async def unpin(self, tenant: str, pin_id: str) -> None:
        await self._pins.unpin(tenant, pin_id)

    async def pins(self, tenant: str) -> tuple[Pin, ...]:
        if self._pins.pins(tenant):
            await self._pins.check(LISTING_S)  # A reset, say, may have emptied the workers.
        return self._pins.pins(tenant)

    async def update_weights(self, model: str, revision: str | None) -> FleetSpec:
        """Returns the fleet's new spec."""
        self._check_running()
        await self._updater.update(model, revision)
        assert self._shared.spec is not None
        return self._shared.spec

    async def add_adapter(self, info: AdapterInfo, packed: bytes, replaces: bool) -> None:
        assert self._shared.adapters is not None
        self._check_running()
        await self._shared.adapters.add(info, packed, replaces)
        self._shared.announce()

    async def remove_adapter(self, name: str) -> None:
        assert self._shared.adapters is not None
        await self._shared.adapters.remove(name)
        self._shared.announce()
        await self._pins.end_orphans()

    async def leave(self, gateway: Addresses) -> None:
        self._gateways.pop(gateway, None)

    async def scale(self, num_workers: int) -> None:
        if refusal := self._limits.refusal(num_workers):
            raise InvalidRequestError("workers", refusal)
        try:
            self._shared.plan.check_size(num_workers)
        except StartupError as error:
            raise InvalidRequestError("workers", str(error)) from None
        async with self._scaling:  # so that calls take effect in their order
            self._check_running()
            await self._resize(num_workers, "it was asked for")
            self._scaler.decide(None, num_workers, time.monotonic())  # so that it stands a while

    async def stop(self) -> None:
        """Lets the gateways finish their streams, then kills every actor but itself."""
        self._stopping = True
        self._shared.announce()
        grace_s = self.options.drain_timeout + GATEWAY_SILENCE_S
        await wait_until(lambda: not self._list_gateways(), grace_s)
        if self.options.disk_cache_dir is not None:
            await asyncio.gather(*(monitor.flush() for monitor, _ in self._workers.values()))
        async with self._scaling:  # or a resize that is under way would start workers afterwards
            await self._tasks.close()
        if self._archive is not None:
            await self._archive.erase()

    def _check_running(self) -> None:
        """Refuses a change that the fleet would not live to keep."""
        if self._stopping:
            raise UnavailableError("The fleet is stopping.")

    async def _autoscale(self) -> None:
        while not self._stopping:
            # A fleet that is starting or changing its weights holds its requests back.
            is_serving = self._was_whole and not self._updater.hold
            reading = await self._controller.read_load() if is_serving else None
            async with self._scaling:
                resize = self._scaler.decide(reading, self._wanted, time.monotonic())
                if resize and not self._stopping:
                    with contextlib.suppress(UnavailableError):  # The next reading decides anew.
                        await self._resize(*resize)
            await asyncio.sleep(self._scaler.interval_s)

    async def _resize(self, size: int, reason: str) -> None:
        cheapest_first = await self._rank_leavers() if size < self._wanted else ()
        _log.info("Scaling.", extra={"before": self._wanted, "workers": size, "reason": reason})
        await self._desired.write(size=size)
        self._wanted = size
        self._reconcile(cheapest_first)

    async def _record_first_model(self) -> None:
        """Stores the first worker's spec, and the config and tokenizer that it has read."""
        await self._shared.resolved.wait()
        if self._desired.record.spec is None:
            await self._desired.write(spec=self._shared.spec)
        while not self._shared.model_files:
            await wait_until(self._ready_workers)
            for worker in self._ready_workers().values():
                with contextlib.suppress(UnavailableError):
                    self._shared.model_files = await worker.read_model_files()
                    await self._desired.write_model_files(self._shared.model_files)
                    return
            await asyncio.sleep(RETRY_S)

    async def _add_missing_modules(self) -> None:
        """Loads those of `--lora-modules` that a start which was cut short did not get to."""
        for name, source in map(split_module, self.options.lora_modules):
            if name in self._desired.record.added_modules:
                continue
            try:
                adapter = await asyncio.to_thread(read_adapter, source, self.options.max_lora_rank)
                packed = await asyncio.to_thread(pack_adapter, adapter)
                await wait_until(self._ready_workers)
                await self.add_adapter(AdapterInfo(name, adapter.digest), packed, False)
            except WarmfleetError as error:
                facts = {"adapter": name, "cause": str(error)}
                _log.warning("An adapter could not be loaded.", extra=facts)

    def _listed_adapters(self) -> Mapping[str, AdapterInfo]:
        return self._shared.adapters.listed if self._shared.adapters else {}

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
        leavers = self._limits.order_leavers(staying, self._ready_workers(), cheapest_first)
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

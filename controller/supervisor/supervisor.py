"""The supervisor's decisions. It reaches other processes only through an `ActorRuntime`.

A change, such as `scale` or `add_adapter`, is written to the desired state before its caller is
answered. One `ReconcileLoop` then keeps the fleet at that state:

    size        each pass starts the workers that are missing, and retires those that are too many
    weights     a worker starts on the stored weights; `WeightUpdater` moves the running ones
    adapters    a worker gets them all as it starts; a duty frees those that lost their name
    pins        a duty computes again the prompts that were lost or are out of date
    forgets     `FleetForgetter` reaches the running processes; a worker gets them as it starts
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping, Sequence

from warmfleet.controller.scaling import Autoscaler, SizeLimits
from warmfleet.controller.store.archive import Archive
from warmfleet.controller.supervisor.desired import DesiredState, Resumed
from warmfleet.controller.supervisor.forgetting import FleetForgetter
from warmfleet.controller.supervisor.head_monitors import ControllerMonitor, StoreMonitor
from warmfleet.controller.supervisor.lora_registry import FleetAdapters
from warmfleet.controller.supervisor.pins import PinKeeper
from warmfleet.controller.supervisor.plan import Addresses, FleetPlan, FleetView, Forgotten
from warmfleet.controller.supervisor.reconcile import ReconcileLoop
from warmfleet.controller.supervisor.shared import ActorRuntime, Shared
from warmfleet.controller.supervisor.updates import WeightUpdater
from warmfleet.controller.supervisor.worker_set import WorkerSet
from warmfleet.core.errors import (
    InvalidRequestError,
    StartupError,
    UnavailableError,
    WarmfleetError,
)
from warmfleet.core.options import split_module
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts, PastForget
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import Tasks, wait_for_event, wait_until
from warmfleet.models.lora import pack_adapter, read_adapter
from warmfleet.wire.channels import Credentials
from warmfleet.wire.generation import Submission
from warmfleet.wire.lora import AdapterInfo
from warmfleet.wire.status import FleetStatus, Pin
from warmfleet.workers.engine.lora_keeper import GRACE_S

RECONCILE_S = 1.0  # between checks of the pins, and between tries to store the first model
LISTING_S = 2.0  # the longest that a list of pins waits for a worker
GATEWAY_POLL_S = 3.0  # the longest that a gateway's `attend` is left open
DRAINING_POLL_S = 0.02  # and the same while an update waits for that gateway's requests
GATEWAY_SILENCE_S = GATEWAY_POLL_S + 3.0  # after which a gateway counts as gone

_log = logging.getLogger(__name__)


class Supervisor:
    """Owns a fleet's actors, and answers the calls that change the fleet.

    It serves no traffic. Ray kills an actor with its owner, so the owner must be the part that is
    least likely to die. `resumed` is what an earlier supervisor of this fleet left, if any did.
    """

    def __init__(
        self,
        plan: FleetPlan,
        runtime: ActorRuntime,
        desired: DesiredState,
        resumed: Resumed | None,
        archive: Archive | None,
    ) -> None:
        options = plan.options
        self._options = options
        self._desired = desired
        self._archive = archive
        self._shared = Shared(plan, desired, runtime)
        self._tasks = Tasks()
        self._gateways: dict[Addresses, float] = {}  # when each was last heard
        self._startup_failure: str | None = None
        self._is_resumed = resumed is not None
        self._was_whole = self._is_resumed  # All its parts have been ready at some time.
        self._has_first_model = bool(desired.model_files)
        self._stopping = False

        self._limits = SizeLimits.of(options)
        self._scaler = Autoscaler(self._limits, options.max_num_seqs, options.scale_down_delay)
        self._scaling = asyncio.Lock()  # Changes of size take effect in their order.
        self._loop = ReconcileLoop(each_pass=lambda: self._workers.reconcile())
        self._workers: WorkerSet = WorkerSet(
            self._shared,
            self._limits,
            self._tasks,
            on_failure=self._note_failure,
            on_retired=self._loop.wake,  # Its id may be wanted again by now.
        )
        self._controller = ControllerMonitor(self._shared)
        self._store: StoreMonitor | None = None

        if options.enable_lora:
            contents = resumed.adapter_contents if resumed else {}
            self._shared.adapters = FleetAdapters(desired, options, contents)
        self._pins = PinKeeper(
            ready_workers=self._workers.ready,
            spec=lambda: self._shared.spec,
            adapters=self._listed_adapters,
            storage=desired,
        )
        if resumed is not None:
            self._pins.restore(resumed.pins)
        self._updater = WeightUpdater(
            self._shared, self._workers.monitors, self._list_gateways, self._pins
        )
        self._forgetter = FleetForgetter(
            self._shared,
            self._workers.monitors,
            self._list_gateways,
            self._pins,
            forget_in_store=lambda order: self._started_store().forget(order),
        )

    async def start(self) -> None:
        """Begins to bring the fleet to its desired state. `view` shows how far it has got."""
        if self._is_resumed:
            record = self._desired.record
            version = record.spec.weights_version if record.spec else None
            _log.warning("Resuming.", extra={"workers": record.size, "version": version})
            self._tasks.start(self._add_missing_modules())
        self._tasks.start(self._controller.run(self._note_failure))
        self._workers.reconcile()  # The caller's first `view` must already list the workers.
        self._loop.add_duty(self._store_first_model, RECONCILE_S)
        self._loop.add_duty(self._pins.reconcile, RECONCILE_S)
        if self._shared.adapters is not None:
            self._loop.add_duty(self._shared.adapters.sweep, GRACE_S)
        if self._limits.is_automatic:
            self._loop.add_duty(self._autoscale, self._scaler.interval_s)
        self._tasks.start(self._loop.run())

    async def stop(self) -> None:
        """Lets the gateways finish their streams, kills every actor, and erases the archive."""
        self._stopping = True
        self._shared.announce()
        grace_s = self._options.drain_timeout + GATEWAY_SILENCE_S
        await wait_until(lambda: not self._list_gateways(), grace_s)
        if self._options.disk_cache_dir is not None:
            await asyncio.gather(*(worker.flush() for worker in self._workers.monitors()))
        async with self._scaling:  # Or a resize that is under way would start workers afterwards.
            await self._tasks.close()
        await self._pins.close()
        if self._archive is not None:
            await self._archive.erase()

    # What gateways and commands ask.

    async def describe(self) -> tuple[FleetPlan, Credentials]:
        """Returns what a gateway needs to join the fleet."""
        return self._shared.plan, self._desired.record.credentials

    async def view(self) -> FleetView:
        """Returns the fleet's present state, without asking any other process."""
        spec = self._shared.spec
        status = FleetStatus(
            name=self._options.name,
            model=self._options.model,
            block_size=spec.block_size if spec else 0,
            wanted_workers=self._desired.record.size,
            controller=self._controller.status(),
            workers=tuple(worker.status() for worker in self._workers.monitors()),
            weights_version=spec.weights_version if spec else "",
            exact=spec is not None and spec.is_exact,
            why_not_exact=spec.numerics.why_not_exact if spec else "no worker has loaded yet",
        )
        if status.is_whole:
            self._was_whole = True
        return FleetView(
            status=status,
            spec=spec,
            runner_description=self._shared.runner_description,
            controller_address=self._shared.controller_address,
            gateways=self._list_gateways(),
            startup_failure=self._startup_failure,
            stopping=self._stopping,
            hold=self._updater.hold,
            adapters=tuple(self._listed_adapters().values()),
            last_forget=self._forgetter.last_number,
        )

    async def attend(
        self,
        gateway: Addresses | None,
        known: tuple[object, ...] = (),
        drained: int = 0,
        forgotten: Forgotten | None = None,
    ) -> FleetView:
        """Returns the view once its `news` differ from `known`, or after a while: a long poll.

        A gateway that is serving passes its addresses, to be listed and waited for. `drained` is
        the `hold` under which its last request has ended, and `forgotten` its last order.
        """
        if gateway is not None:
            self._gateways[gateway] = time.monotonic()
            self._updater.note_drained(gateway, drained)
            if forgotten is not None:
                self._forgetter.note_forgotten(gateway, forgotten)
        view = await self.view()
        if view.news != known:
            return view
        # A gateway can only say that it has drained in its next call, so that must come soon.
        is_draining = view.hold != drained
        timeout_s = DRAINING_POLL_S if is_draining else GATEWAY_POLL_S
        await wait_for_event(self._shared.changed, timeout_s)
        return await self.view()

    async def leave(self, gateway: Addresses) -> None:
        """Forgets a gateway that has closed, so that nothing waits for it."""
        self._gateways.pop(gateway, None)

    async def locate_store(self) -> str | None:
        """Returns the store's address, or None while it starts.

        The first call starts it, so a fleet with no gateway never pays for the process.
        """
        return self._started_store().address

    async def forgets_after(self, number: int) -> list[PastForget]:
        """Returns the orders to forget that came after the one with this number."""
        return self._forgetter.orders_after(number)

    async def pins(self, tenant: str | None) -> tuple[Pin, ...]:
        """Lists a tenant's pins, or all for None, with what the workers hold of them now."""
        if self._pins.pins(tenant):
            await self._pins.check(LISTING_S)  # A reset, say, may have emptied the workers.
        return self._pins.pins(tenant)

    # Changes of the desired state.

    async def scale(self, num_workers: int) -> None:
        """Sets the fleet's size. Workers start or drain after it has returned."""
        if self._options.spreads_experts and num_workers != self._options.workers:
            raise InvalidRequestError(
                "workers", f"must stay {self._options.workers}, since each holds some experts"
            )
        if refusal := self._limits.refusal(num_workers):
            raise InvalidRequestError("workers", refusal)
        try:
            self._shared.plan.check_size(num_workers)
        except StartupError as error:
            raise InvalidRequestError("workers", str(error)) from None
        async with self._scaling:
            self._check_running()
            await self._resize(num_workers, "it was asked for")
            # This restarts the autoscaler's delay, so that the size stands for a while.
            self._scaler.decide(None, num_workers, time.monotonic())

    async def update_weights(self, model: str, revision: str | None) -> FleetSpec:
        """Moves every worker to new weights, and returns the fleet's new spec."""
        self._check_running()
        if self._options.spreads_experts:
            # A worker would mix its old weights with the experts of one that has swapped.
            raise InvalidRequestError(
                "model", "cannot be updated while --enable-expert-parallel spreads its experts"
            )
        await self._updater.update(model, revision)
        assert self._shared.spec is not None
        return self._shared.spec

    async def add_adapter(self, info: AdapterInfo, packed: bytes, replaces: bool) -> None:
        """Gives a LoRA adapter to every worker, and then tells the gateways its name."""
        assert self._shared.adapters is not None
        self._check_running()
        await self._shared.adapters.add(info, packed, replaces)
        self._shared.announce()

    async def remove_adapter(self, name: str) -> None:
        """Unloads a LoRA adapter, and ends the pins that were only for it."""
        assert self._shared.adapters is not None
        await self._shared.adapters.remove(name)
        self._shared.announce()
        await self._pins.end_orphans()

    async def pin(
        self, tenant: str, submissions: Sequence[Submission], adapter_names: Sequence[str]
    ) -> Pin:
        """Computes prompts and keeps them cached. See `PinKeeper.pin`."""
        self._check_running()
        return await self._pins.pin(tenant, submissions, adapter_names)

    async def unpin(self, tenant: str, pin_id: str) -> None:
        """Ends a pin, so that its blocks can be evicted."""
        await self._pins.unpin(tenant, pin_id)

    async def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Deletes all that the fleet holds of the order's owners, and counts it by place."""
        self._check_running()
        return await self._forgetter.forget(order)

    def _started_store(self) -> StoreMonitor:
        if self._store is None:
            archive_id = self._archive.id if self._archive else None
            self._store = StoreMonitor(self._shared, archive_id)
            self._tasks.start(self._store.run(on_failure=lambda failure: None))
        return self._store

    def _check_running(self) -> None:
        """Refuses a change that the fleet would not live to keep."""
        if self._stopping:
            raise UnavailableError("The fleet is stopping.")

    async def _resize(self, size: int, reason: str) -> None:
        before = self._desired.record.size
        cheapest_first = await self._controller.rank_leavers() if size < before else ()
        _log.info("Scaling.", extra={"before": before, "workers": size, "reason": reason})
        await self._desired.write(size=size)
        # The loop's next pass would do this too, but without the ranking.
        self._workers.reconcile(cheapest_first)

    # Work in the background.

    async def _autoscale(self) -> None:
        """Reads the fleet's load, and changes its size if the autoscaler says so."""
        # A fleet that is starting or changing its weights holds its requests back, so its load
        # says nothing.
        is_serving = self._was_whole and not self._updater.hold
        reading = await self._controller.read_load() if is_serving else None
        async with self._scaling:
            resize = self._scaler.decide(reading, self._desired.record.size, time.monotonic())
            if resize and not self._stopping:
                with contextlib.suppress(UnavailableError):  # The next reading decides anew.
                    await self._resize(resize.size, resize.reason)

    async def _store_first_model(self) -> None:
        """Stores the first worker's spec, and the config and tokenizer that it has read.

        Their folder may be deleted once the weights have been updated.
        """
        await self._shared.has_loaded.wait()
        assert self._shared.spec is not None
        await self._desired.write_first_spec(self._shared.spec)
        if self._has_first_model:
            return
        await wait_until(self._workers.ready)
        for worker in self._workers.ready().values():
            with contextlib.suppress(UnavailableError):
                await self._desired.write_model_files(await worker.read_model_files())
                self._has_first_model = True
                return

    async def _add_missing_modules(self) -> None:
        """Loads those of `--lora-modules` that a start which was cut short did not get to."""
        for name, source in map(split_module, self._options.lora_modules):
            if name in self._desired.record.added_modules:
                continue
            try:
                adapter = await asyncio.to_thread(read_adapter, source, self._options.max_lora_rank)
                packed = await asyncio.to_thread(pack_adapter, adapter)
                await wait_until(self._workers.ready)
                await self.add_adapter(AdapterInfo(name, adapter.digest), packed, replaces=False)
            except WarmfleetError as error:
                facts = {"adapter": name, "cause": str(error)}
                _log.warning("An adapter could not be loaded.", extra=facts)

    def _listed_adapters(self) -> Mapping[str, AdapterInfo]:
        return self._shared.adapters.listed if self._shared.adapters else {}

    def _list_gateways(self) -> tuple[Addresses, ...]:
        """Returns the gateways that have been heard from lately, and forgets the others."""
        oldest_s = time.monotonic() - GATEWAY_SILENCE_S
        self._gateways = {
            gateway: heard_s for gateway, heard_s in self._gateways.items() if heard_s > oldest_s
        }
        return tuple(self._gateways)

    def _note_failure(self, message: str) -> None:
        """Keeps the first failure of a fleet that is still starting, for the command to print."""
        if not self._was_whole and self._startup_failure is None:
            self._startup_failure = message

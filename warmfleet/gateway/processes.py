"""Runs several gateway processes as Ray actors, for `serve --gateways N`.

They share the two ports, and the kernel deals connections out among them. Their owner replaces one
that dies or hangs, and they end with it. The owner also does every reload, whichever process is
asked for one.
"""

import asyncio
import contextlib
import functools
import itertools
import math
import socket
import sys
import time
from collections.abc import AsyncIterator, Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warmfleet.controller.scaling import SizeLimits
from warmfleet.controller.supervisor.monitor import LOADING_SILENCE_S, Monitor, watch
from warmfleet.controller.supervisor.plan import Addresses
from warmfleet.core.errors import ConfigError, OverloadedError, StartupError, WarmfleetError
from warmfleet.core.logs import configure_logs
from warmfleet.core.options import FleetOptions, GatewayOptions
from warmfleet.core.tasks import Tasks, first_of, wait_until
from warmfleet.fleet import cluster
from warmfleet.fleet.handle import Fleet
from warmfleet.fleet.model_keeper import attach
from warmfleet.fleet.model_list import ModelWatch
from warmfleet.gateway.access import RELOADED_OPTIONS, GatewayAccess
from warmfleet.gateway.catalog import Reload, refuse_reload
from warmfleet.gateway.metrics.counters import share_counts
from warmfleet.gateway.server import ProcessPlace, open_gateway
from warmfleet.gateway.sockets import reserve
from warmfleet.simulator.recorder import Recording
from warmfleet.wire.actor import call, start_actor
from warmfleet.wire.channels import join_address
from warmfleet.wire.status import ReloadReport
from warmfleet.workers.runner.machine import usable_cores

_CLOSING_S = 10.0  # for a drained process to close its ports and say goodbye
_MAX_OPEN_RELOADS = 8  # in one process

# For choosing the number of processes. One passes on about as many tokens as two workers on GPUs
# generate, or as 32 on CPUs. It keeps a core busy, and the workers need most of the machine's.
_GPU_WORKERS_A_PROCESS = 2
_CPU_WORKERS_A_PROCESS = 32
_CORES_A_PROCESS = 4
_MAX_CHOSEN_PROCESSES = 16


def choose_count(
    fleets: Collection[FleetOptions], options: GatewayOptions, num_cores: int | None = None
) -> int:
    """Returns how many processes keep up with `fleets` at their largest, as far as cores allow."""
    # With --seed, each process has its own seeds, and the kernel picks a request's process.
    if sys.platform != "linux" or options.seed is not None:
        return 1
    needed = 0.0
    for fleet in fleets:
        limits = SizeLimits.of(fleet)
        num_workers = limits.most if limits.is_automatic else limits.first
        is_on_cpus = fleet.device == "cpu"  # A launch has replaced `auto` if it found no GPU.
        needed += num_workers / (_CPU_WORKERS_A_PROCESS if is_on_cpus else _GPU_WORKERS_A_PROCESS)
    affordable = (num_cores or usable_cores()) // _CORES_A_PROCESS
    return max(1, min(math.ceil(needed), affordable, _MAX_CHOSEN_PROCESSES))


def check_processes(options: GatewayOptions, count: int | None) -> None:
    """Finds the mistakes that `open_gateways` would show only after the model has loaded."""
    if count not in (None, 1) and sys.platform != "linux":
        raise ConfigError("--gateways needs Linux, whose kernel spreads connections over them.")
    if options.record_trace is not None:
        Recording.begin(options.record_trace)


def open_gateways(
    served: Fleet | ModelWatch,
    options: GatewayOptions,
    count: int,
    access: GatewayAccess | None = None,
    reload: Reload = refuse_reload,
) -> contextlib.AbstractAsyncContextManager[Addresses]:
    """Serves as `open_gateway` does, from `count` processes. A single one is this process."""
    if count == 1:
        return open_gateway(served, options, access=access, reload=reload)
    return _open_processes(served, options, count, access, reload)


@contextlib.asynccontextmanager
async def _open_processes(
    served: Fleet | ModelWatch,
    options: GatewayOptions,
    count: int,
    access: GatewayAccess | None,
    reload: Reload,
) -> AsyncIterator[Addresses]:
    async with contextlib.AsyncExitStack() as stack:
        grpc_port = stack.enter_context(reserve(options.host, options.grpc_port, "gRPC"))
        http_port = stack.enter_context(reserve(options.host, options.http_port, "HTTP"))
        options = options.model_copy(update={"grpc_port": grpc_port, "http_port": http_port})
        counts = stack.enter_context(share_counts(count))
        recording = Recording.begin(options.record_trace) if options.record_trace else None
        places = [ProcessPlace(number, counts, recording) for number in range(count)]
        monitors = [_ProcessMonitor(served, options, place, reload) for place in places]
        if access is not None:
            for monitor in monitors:
                access.add_listener(monitor.reload)
        if isinstance(served, Fleet):
            served.store.prepare()

        failures: list[str] = []

        def note_first_failure(failure: str) -> None:
            if not failures:
                failures.append(failure)

        # On the way out, closing the tasks has each monitor kill its process, which is waited for.
        stack.push_async_callback(lambda: asyncio.gather(*(m.wait_killed() for m in monitors)))
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        running = [tasks.start(monitor.run(note_first_failure)) for monitor in monitors]
        await wait_until(lambda: failures or all(monitor.ready_since for monitor in monitors))
        if failures:
            raise StartupError(failures[0])
        yield Addresses(
            grpc=join_address(options.host, grpc_port),
            http=join_address(options.host, http_port),
            node=socket.gethostname(),
        )
        await asyncio.gather(*map(_ProcessMonitor.drain, monitors, running))


class _ProcessMonitor(Monitor):
    """Keeps one gateway process alive."""

    def __init__(
        self,
        served: Fleet | ModelWatch,
        options: GatewayOptions,
        place: ProcessPlace,
        reload: Reload,
    ) -> None:
        super().__init__(f"Gateway process {place.number}")
        self._served = served
        self._reload = reload
        self._options = with_absolute_paths(options)
        self._place = place
        self._actor: Any = None
        self._killing: asyncio.Task[None] | None = None

    async def live(self) -> None:
        """Starts the process, and watches it until it dies or hangs."""
        start = functools.partial(
            start_actor,
            _GatewayProcess,
            self._served.name if isinstance(self._served, ModelWatch) else self._fleets()[0].name,
            self._options.log_level,
            self._place.number,
            **on_this_node(),
        )
        actor = await cluster.ask(start)
        self._actor = actor
        # Ray's head stores a constructor's arguments, so the API keys and the trace's key go here.
        opening = call(actor.open, self._options, self._place)
        await first_of(opening, watch(actor.heartbeat, LOADING_SILENCE_S))
        self.ready_since = time.monotonic()
        # One that hangs would still be dealt its share of the connections.
        hang_timeout_s = max(fleet.hang_timeout for fleet in self._fleets())
        await first_of(watch(actor.heartbeat, hang_timeout_s), self._relay_reloads(actor))

    def kill_actors(self) -> None:
        """Starts to kill the process, if there is one."""
        if self._actor is not None:
            self._killing = asyncio.create_task(_kill(self._actor))
            self._actor = None

    async def wait_killed(self) -> None:
        """Waits until Ray has been asked to kill the last process."""
        if self._killing is not None:
            await self._killing

    async def reload(self, options: GatewayOptions) -> None:
        """Gives the process, and any replacement of it, the tenants, keys and certificate."""
        reloaded = {name: getattr(options, name) for name in RELOADED_OPTIONS}
        self._options = with_absolute_paths(self._options.model_copy(update=reloaded))
        actor = self._actor
        if actor is None:
            return
        try:
            await asyncio.wait_for(call(actor.reload, self._options), LOADING_SILENCE_S)
        except (RayError, WarmfleetError, TimeoutError):
            await _kill(actor)  # It must not go on with the old keys. The monitor then replaces it.

    async def drain(self, running: asyncio.Task[None]) -> None:
        """Lets the process finish its requests, and then cancels `running`, this monitor's task."""
        if self.ready_since:
            with contextlib.suppress(RayError, TimeoutError):
                drain_timeout_s = max(fleet.drain_timeout for fleet in self._fleets())
                async with asyncio.timeout(drain_timeout_s + _CLOSING_S):
                    await call(self._actor.drain)
        running.cancel()

    def _fleets(self) -> Sequence[FleetOptions]:
        if isinstance(self._served, Fleet):
            return [self._served.options]
        return [listed.options.fleet for listed in self._served.listed]

    async def _relay_reloads(self, actor: Any) -> NoReturn:
        """Does each reload that the process is asked for. It has no other way to call its owner."""

        async def answer(number: int) -> None:
            outcome: ReloadReport | WarmfleetError
            try:
                outcome = await self._reload()
            except WarmfleetError as error:
                outcome = error
            with contextlib.suppress(RayError):
                await call(actor.answer_reload, number, outcome)

        tasks = Tasks()
        try:
            while True:
                try:
                    tasks.start(answer(await call(actor.next_reload)))
                except ActorUnavailableError:  # The heartbeat decides whether it is gone.
                    await asyncio.sleep(1)
        finally:
            await tasks.close()


class _GatewayProcess:
    """Runs one of the gateways that share the ports, as an actor."""

    def __init__(self, fleet_name: str, log_level: str, number: int) -> None:
        configure_logs(log_level, fleet=fleet_name, part="gateway", gateway=number)
        self._fleet_name = fleet_name
        self._stack = contextlib.AsyncExitStack()
        self._numbers = itertools.count()
        self._unsent_reloads: asyncio.Queue[int] = asyncio.Queue()
        self._open_reloads: dict[int, asyncio.Future[ReloadReport | WarmfleetError]] = {}

    async def open(self, options: GatewayOptions, place: ProcessPlace) -> None:
        """Attaches to the fleet, and returns once both ports are served."""
        self._access = GatewayAccess(options)  # before any wait, since a reload may come next
        served = await self._stack.enter_async_context(attach(self._fleet_name))
        gateway = open_gateway(served, options, place, self._access, self._ask_for_reload)
        await self._stack.enter_async_context(gateway)

    async def reload(self, options: GatewayOptions) -> None:
        """Takes the keys and the certificate of `options`."""
        await self._access.reload(options)

    async def next_reload(self) -> int:
        """Waits until a client asks for a reload, and returns the number to answer it under."""
        return await self._unsent_reloads.get()

    async def answer_reload(self, number: int, outcome: ReloadReport | WarmfleetError) -> None:
        """Takes the outcome of a reload."""
        self._open_reloads.pop(number).set_result(outcome)

    async def heartbeat(self, hold_s: float) -> None:
        """Returns after `hold_s`, which shows that the event loop runs."""
        await asyncio.sleep(hold_s)

    async def drain(self) -> None:
        """Lets running requests finish, closes the ports and leaves the fleet."""
        await self._stack.aclose()

    async def _ask_for_reload(self) -> ReloadReport:
        if len(self._open_reloads) >= _MAX_OPEN_RELOADS:
            raise OverloadedError(f"{_MAX_OPEN_RELOADS} reloads are under way already.")
        number = next(self._numbers)
        self._open_reloads[number] = asyncio.Future()
        self._unsent_reloads.put_nowait(number)
        outcome = await asyncio.shield(self._open_reloads[number])
        if isinstance(outcome, WarmfleetError):
            raise outcome
        return outcome


async def _kill(actor: Any) -> None:
    with contextlib.suppress(StartupError):  # Ray's head does not answer.
        await cluster.ask(functools.partial(ray.kill, actor), cluster.LEAVE_TIMEOUT_S)


def on_this_node() -> dict[str, Any]:
    """Returns the options that keep an actor on this node."""
    here = ray.get_runtime_context().get_node_id()
    # Ray ignores a soft affinity for an actor that asks for no resources.
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(here, soft=False)}


def with_absolute_paths(options: GatewayOptions) -> GatewayOptions:
    """Makes every path absolute, since an actor has another working directory."""
    paths: dict[str, Any] = {
        name: value.absolute() for name, value in options if isinstance(value, Path)
    }
    paths["allowed_model_dirs"] = [
        folder.expanduser().absolute() for folder in options.allowed_model_dirs
    ]
    return options.model_copy(update=paths)

"""`serve --gateways N`: processes that share the two ports, and the owner that keeps them alive.

The kernel deals connections out among them. They are Ray actors, so they end with their owner.
"""

import asyncio
import contextlib
import functools
import socket
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warmfleet.controller.supervisor.actor import Addresses
from warmfleet.controller.supervisor.monitor import LOADING_SILENCE_S, Monitor, watch
from warmfleet.core.errors import ConfigError, StartupError, WarmfleetError
from warmfleet.core.logs import configure_logs
from warmfleet.core.options import FleetOptions, GatewayOptions
from warmfleet.core.tasks import Tasks, first_of, wait_until
from warmfleet.fleet import cluster
from warmfleet.fleet.handle import Fleet
from warmfleet.fleet.launch import attach_fleet
from warmfleet.gateway.access import RELOADED_OPTIONS, GatewayAccess
from warmfleet.gateway.metrics.requests import share_counts
from warmfleet.gateway.server import ProcessPlace, open_gateway
from warmfleet.gateway.sockets import reserve
from warmfleet.simulator.recorder import Recording
from warmfleet.wire.actor import call, start_actor
from warmfleet.wire.channels import join_address

_CLOSING_S = 10.0  # for a drained process to close its ports and say goodbye


def check_processes(options: GatewayOptions, count: int) -> None:
    if count > 1 and sys.platform != "linux":
        raise ConfigError("--gateways needs Linux, whose kernel spreads connections over them.")
    if options.record_trace is not None:
        Recording.begin(options.record_trace)  # A bad path shows before the model has loaded.


def open_gateways(
    fleet: Fleet, options: GatewayOptions, count: int, access: GatewayAccess | None = None
) -> contextlib.AbstractAsyncContextManager[Addresses]:
    """As `open_gateway`. A lone one runs in this process."""
    if count == 1:
        return open_gateway(fleet, options, access=access)
    return _open_processes(fleet, options, count, access)


def on_this_node() -> dict[str, Any]:
    """Options of an actor. Ray ignores a soft affinity for one that asks for no resources."""
    here = ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(here, soft=False)}


@contextlib.asynccontextmanager
async def _open_processes(
    fleet: Fleet, options: GatewayOptions, count: int, access: GatewayAccess | None
) -> AsyncIterator[Addresses]:
    async with contextlib.AsyncExitStack() as stack:
        grpc_port = stack.enter_context(reserve(options.host, options.grpc_port, "gRPC"))
        http_port = stack.enter_context(reserve(options.host, options.http_port, "HTTP"))
        options = options.model_copy(update={"grpc_port": grpc_port, "http_port": http_port})
        counts, failures = stack.enter_context(share_counts(count)), list[str]()
        recording = Recording.begin(options.record_trace) if options.record_trace else None
        places = [ProcessPlace(number, counts, recording) for number in range(count)]
        monitors = [_ProcessMonitor(fleet.options, options, place) for place in places]
        if access is not None:
            for monitor in monitors:
                access.add_listener(monitor.reload)
        fleet.store.prepare()

        def note_first(failure: str) -> None:
            failures[:] = failures or [failure]

        stack.push_async_callback(lambda: asyncio.gather(*(each.buried() for each in monitors)))
        stack.push_async_callback((tasks := Tasks()).close)
        running = [tasks.start(monitor.run(note_first)) for monitor in monitors]
        await wait_until(lambda: failures or all(each.ready_since for each in monitors))
        if failures:
            raise StartupError(failures[0])
        grpc, http = (join_address(options.host, port) for port in (grpc_port, http_port))
        yield Addresses(grpc, http, socket.gethostname())
        await asyncio.gather(*map(_ProcessMonitor.retire, monitors, running))


class _ProcessMonitor(Monitor):
    def __init__(self, fleet: FleetOptions, options: GatewayOptions, place: ProcessPlace) -> None:
        super().__init__(f"Gateway process {place.number}")
        self._fleet = fleet
        self._arguments = fleet.name, options.log_level, place.number
        self._options = with_absolute_paths(options)
        self._place = place
        self._actor: Any = None
        self._burial: asyncio.Task[None] | None = None

    async def live(self) -> None:
        start = functools.partial(start_actor, _GatewayProcess, *self._arguments, **on_this_node())
        self._actor = actor = await cluster.ask(start)
        # Ray's head stores a constructor's arguments, so the API keys and the trace's key go here.
        opening = call(actor.open, self._options, self._place)
        await first_of(opening, watch(actor.heartbeat, LOADING_SILENCE_S))
        self.ready_since = time.monotonic()
        # One that hangs would still be dealt its share of the connections.
        await watch(actor.heartbeat, self._fleet.hang_timeout)

    async def reload(self, options: GatewayOptions) -> None:
        """Gives the process, and any replacement of it, the keys and certificate of `options`."""
        reloaded = {name: getattr(options, name) for name in RELOADED_OPTIONS}
        self._options = with_absolute_paths(self._options.model_copy(update=reloaded))
        if (actor := self._actor) is None:
            return
        try:
            await asyncio.wait_for(call(actor.reload, self._options), LOADING_SILENCE_S)
        except (RayError, WarmfleetError, TimeoutError):
            await _kill(actor)  # It must not go on with the old keys. `live` then replaces it.

    def bury(self) -> None:
        if self._actor is not None:
            self._burial, self._actor = asyncio.create_task(_kill(self._actor)), None

    async def buried(self) -> None:
        if self._burial is not None:
            await self._burial

    async def retire(self, running: asyncio.Task[None]) -> None:
        if self.ready_since:
            with contextlib.suppress(RayError, TimeoutError):
                async with asyncio.timeout(self._fleet.drain_timeout + _CLOSING_S):
                    await call(self._actor.drain)
        running.cancel()


async def _kill(actor: Any) -> None:
    with contextlib.suppress(StartupError):  # Ray's head does not answer.
        await cluster.ask(functools.partial(ray.kill, actor), cluster.LEAVE_TIMEOUT_S)


def with_absolute_paths(options: GatewayOptions) -> GatewayOptions:
    """For an actor, which has another working directory."""
    paths: dict[str, Any] = {k: v.absolute() for k, v in options if isinstance(v, Path)}
    paths["allowed_model_dirs"] = [
        each.expanduser().absolute() for each in options.allowed_model_dirs
    ]
    return options.model_copy(update=paths)


class _GatewayProcess:
    def __init__(self, name: str, log_level: str, number: int) -> None:
        configure_logs(log_level, fleet=name, part="gateway", gateway=number)
        self._name = name
        self._stack = contextlib.AsyncExitStack()

    async def open(self, options: GatewayOptions, place: ProcessPlace) -> None:
        self._access = GatewayAccess(options)  # before any wait, since a reload may come next
        fleet = await self._stack.enter_async_context(attach_fleet(self._name))
        await self._stack.enter_async_context(open_gateway(fleet, options, place, self._access))

    async def reload(self, options: GatewayOptions) -> None:
        await self._access.reload(options)

    async def heartbeat(self, hold_s: float) -> None:
        await asyncio.sleep(hold_s)

    async def drain(self) -> None:
        await self._stack.aclose()

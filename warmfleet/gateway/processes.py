"""Runs gateways as Ray actors, for `serve --gateways N` and for `serve --detach`.

With `--gateways N`, N processes share the two ports, and the kernel deals connections out among
them. Their owner replaces one that dies or hangs, and they end with it. With `--detach`, that
owner (or the only gateway) is an actor too, which outlives the command and which Ray restarts.
"""

import asyncio
import contextlib
import functools
import logging
import socket
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warmfleet.controller.supervisor.monitor import LOADING_SILENCE_S, Monitor, cause_of, watch
from warmfleet.controller.supervisor.plan import Addresses
from warmfleet.core.errors import ConfigError, StartupError, WarmfleetError
from warmfleet.core.logs import configure_logs
from warmfleet.core.options import FleetOptions, GatewayOptions
from warmfleet.core.tasks import Tasks, first_of, wait_until
from warmfleet.fleet import cluster, registry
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

_log = logging.getLogger(__name__)


def check_processes(options: GatewayOptions, count: int) -> None:
    """Finds the mistakes that `open_gateways` would show only after the model has loaded."""
    if count > 1 and sys.platform != "linux":
        raise ConfigError("--gateways needs Linux, whose kernel spreads connections over them.")
    if options.record_trace is not None:
        Recording.begin(options.record_trace)


def open_gateways(
    fleet: Fleet, options: GatewayOptions, count: int, access: GatewayAccess | None = None
) -> contextlib.AbstractAsyncContextManager[Addresses]:
    """Serves as `open_gateway` does, from `count` processes. A single one is this process."""
    if count == 1:
        return open_gateway(fleet, options, access=access)
    return _open_processes(fleet, options, count, access)


@contextlib.asynccontextmanager
async def _open_processes(
    fleet: Fleet, options: GatewayOptions, count: int, access: GatewayAccess | None
) -> AsyncIterator[Addresses]:
    async with contextlib.AsyncExitStack() as stack:
        grpc_port = stack.enter_context(reserve(options.host, options.grpc_port, "gRPC"))
        http_port = stack.enter_context(reserve(options.host, options.http_port, "HTTP"))
        options = options.model_copy(update={"grpc_port": grpc_port, "http_port": http_port})
        counts = stack.enter_context(share_counts(count))
        recording = Recording.begin(options.record_trace) if options.record_trace else None
        places = [ProcessPlace(number, counts, recording) for number in range(count)]
        monitors = [_ProcessMonitor(fleet.options, options, place) for place in places]
        if access is not None:
            for monitor in monitors:
                access.add_listener(monitor.reload)
        fleet.store.prepare()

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
        self, fleet_options: FleetOptions, options: GatewayOptions, place: ProcessPlace
    ) -> None:
        super().__init__(f"Gateway process {place.number}")
        self._fleet_options = fleet_options
        self._options = _with_absolute_paths(options)
        self._place = place
        self._actor: Any = None
        self._killing: asyncio.Task[None] | None = None

    async def live(self) -> None:
        """Starts the process, and watches it until it dies or hangs."""
        start = functools.partial(
            start_actor,
            _GatewayProcess,
            self._fleet_options.name,
            self._options.log_level,
            self._place.number,
            **_on_this_node(),
        )
        actor = await cluster.ask(start)
        self._actor = actor
        # Ray's head stores a constructor's arguments, so the API keys and the trace's key go here.
        opening = call(actor.open, self._options, self._place)
        await first_of(opening, watch(actor.heartbeat, LOADING_SILENCE_S))
        self.ready_since = time.monotonic()
        # One that hangs would still be dealt its share of the connections.
        await watch(actor.heartbeat, self._fleet_options.hang_timeout)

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
        """Gives the process, and any replacement of it, the keys and certificate of `options`."""
        reloaded = {name: getattr(options, name) for name in RELOADED_OPTIONS}
        self._options = _with_absolute_paths(self._options.model_copy(update=reloaded))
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
                async with asyncio.timeout(self._fleet_options.drain_timeout + _CLOSING_S):
                    await call(self._actor.drain)
        running.cancel()


class _GatewayProcess:
    """Runs one of the gateways that share the ports, as an actor."""

    def __init__(self, fleet_name: str, log_level: str, number: int) -> None:
        configure_logs(log_level, fleet=fleet_name, part="gateway", gateway=number)
        self._fleet_name = fleet_name
        self._stack = contextlib.AsyncExitStack()

    async def open(self, options: GatewayOptions, place: ProcessPlace) -> None:
        """Attaches to the fleet, and returns once both ports are served."""
        self._access = GatewayAccess(options)  # before any wait, since a reload may come next
        fleet = await self._stack.enter_async_context(attach_fleet(self._fleet_name))
        await self._stack.enter_async_context(open_gateway(fleet, options, place, self._access))

    async def reload(self, options: GatewayOptions) -> None:
        """Takes the keys and the certificate of `options`."""
        await self._access.reload(options)

    async def heartbeat(self, hold_s: float) -> None:
        """Returns after `hold_s`, which shows that the event loop runs."""
        await asyncio.sleep(hold_s)

    async def drain(self) -> None:
        """Lets running requests finish, closes the ports and leaves the fleet."""
        await self._stack.aclose()


async def start_detached_gateway(fleet_name: str, options: GatewayOptions, count: int) -> Addresses:
    """Starts `count` gateways that stay on this node until it or the fleet ends."""
    start = functools.partial(
        start_actor,
        _GatewayActor,
        fleet_name,
        _with_absolute_paths(options),
        count,
        name=registry.GATEWAY,
        namespace=registry.namespace_of(fleet_name),
        lifetime="detached",
        max_restarts=-1,
        **_on_this_node(),
    )
    actor = await cluster.ask(start)
    try:
        addresses: Addresses = await asyncio.wait_for(call(actor.addresses), LOADING_SILENCE_S)
    except TimeoutError:
        raise cluster.no_answer("The gateway on the Ray cluster", LOADING_SILENCE_S) from None
    except RayError as error:
        raise StartupError(f"The gateway failed: {cause_of(error)}") from None
    return addresses


class _GatewayActor:
    """Does for a detached fleet what the `serve` command does for an attached one."""

    async def __init__(self, fleet_name: str, options: GatewayOptions, count: int) -> None:  # type: ignore[misc]
        configure_logs(options.log_level, fleet=fleet_name, part="gateway")
        is_restarted = ray.get_runtime_context().was_current_actor_reconstructed
        if is_restarted and options.record_trace is not None:
            # The trace's key was never stored, so new lines would share no prefix with its own.
            problem = "Stopped recording the trace %s: the gateway was restarted."
            _log.error(problem, options.record_trace)
            options = options.model_copy(update={"record_trace": None})
        self._addresses: asyncio.Future[Addresses] = asyncio.Future()
        self._running = asyncio.create_task(self._run(fleet_name, options, count))

    async def addresses(self) -> Addresses | None:
        """Returns the addresses once they are served, or raises what kept them from that."""
        return await first_of(asyncio.shield(self._addresses), asyncio.shield(self._running))

    async def _run(self, fleet_name: str, options: GatewayOptions, count: int) -> None:
        async with (
            attach_fleet(fleet_name) as fleet,
            open_gateways(fleet, options, count) as addresses,
        ):
            self._addresses.set_result(addresses)
            await fleet.ending.wait()
        ray.kill(ray.get_runtime_context().current_actor)


async def _kill(actor: Any) -> None:
    with contextlib.suppress(StartupError):  # Ray's head does not answer.
        await cluster.ask(functools.partial(ray.kill, actor), cluster.LEAVE_TIMEOUT_S)


def _on_this_node() -> dict[str, Any]:
    """Returns the options that keep an actor on this node."""
    here = ray.get_runtime_context().get_node_id()
    # Ray ignores a soft affinity for an actor that asks for no resources.
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(here, soft=False)}


def _with_absolute_paths(options: GatewayOptions) -> GatewayOptions:
    """Makes every path absolute, since an actor has another working directory."""
    paths: dict[str, Any] = {
        name: value.absolute() for name, value in options if isinstance(value, Path)
    }
    paths["allowed_model_dirs"] = [
        folder.expanduser().absolute() for folder in options.allowed_model_dirs
    ]
    return options.model_copy(update=paths)

"""Builds and runs one gateway: a catalog of models behind a gRPC port and an HTTP port."""

import asyncio
import contextlib
import ipaddress
import logging
import random
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from warmfleet.controller.supervisor.plan import Addresses
from warmfleet.core.heap import settle_heap
from warmfleet.core.options import GatewayOptions
from warmfleet.core.tasks import Tasks
from warmfleet.fleet.handle import Fleet
from warmfleet.frontend.frontend import Frontend
from warmfleet.frontend.observer import Observer
from warmfleet.gateway.access import GatewayAccess
from warmfleet.gateway.catalog import Catalog, ServedFleet
from warmfleet.gateway.grpc_server import GrpcServer, serve_grpc
from warmfleet.gateway.http_app import Probes, build_app
from warmfleet.gateway.http_exchange import RouteContext
from warmfleet.gateway.http_server import serve_http
from warmfleet.gateway.metrics.exporter import Metrics
from warmfleet.gateway.metrics.recording import TraceRecorder
from warmfleet.gateway.metrics.requests import SharedCounts
from warmfleet.gateway.sockets import listen
from warmfleet.models import checkpoint_of
from warmfleet.simulator.recorder import Recording
from warmfleet.wire.channels import join_address

_FLUSH_S = 2.0  # for the last chunks of drained streams to reach their clients
_HEALTH_INTERVAL_S = 0.1
_STORE_START_S = 10.0  # After this a gateway serves without it, and with no cache advice yet.

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ProcessPlace:
    """Tells one of several processes that share the ports which one it is, and what they share."""

    number: int
    counts: SharedCounts
    recording: Recording | None = None  # with `--record-trace`


def check_gateway(options: GatewayOptions) -> None:
    """Finds the mistakes that would otherwise show only after the model has loaded."""
    GatewayAccess(options)
    with listen(options.host, options.grpc_port, "gRPC") as trial:
        listen(options.host, options.http_port, "HTTP").close()
        is_local = ipaddress.ip_address(trial.getsockname()[0]).is_loopback
    if not (is_local or options.api_key or options.shared_api_key):
        problem = "This gateway has no --api-key, and other machines can reach it."
        _log.warning(problem, extra={"host": options.host})


@contextlib.asynccontextmanager
async def open_gateway(
    fleet: Fleet,
    options: GatewayOptions,
    place: ProcessPlace | None = None,
    access: GatewayAccess | None = None,
) -> AsyncIterator[Addresses]:
    """Serves during the block. After it, health goes down and running streams may finish.

    Whoever passes `access` can reload the keys and the certificate through it.
    """
    access = access or GatewayAccess(options)
    number = 0 if place is None else place.number
    options = _with_own_seed(options, number)
    async with contextlib.AsyncExitStack() as stack:
        metrics = _start_metrics(fleet, place)
        observers: list[Observer] = [metrics]
        if options.record_trace is not None:
            recording = None if place is None else place.recording
            recorder = TraceRecorder(options.record_trace, fleet.spec.block_size, recording)
            stack.callback(recorder.close)
            observers.append(recorder)
        frontend = await _build_frontend(fleet, options, observers)
        fleet.holders.append(frontend)
        catalog = Catalog([ServedFleet.of(frontend, fleet, options)])

        def is_ready() -> bool:
            return fleet.router.num_usable_workers > 0 and not frontend.draining

        settle_heap()
        is_shared = place is not None
        grpc_server = await serve_grpc(catalog, options, access, is_shared=is_shared)
        stack.push_async_callback(grpc_server.stop, _FLUSH_S)
        context = RouteContext(catalog, access.keyring, fleet.store)
        app = build_app(context, Probes(is_ready, metrics.render), options)
        http_server = await serve_http(app, options, access, is_shared=is_shared)
        stack.push_async_callback(http_server.stop, _FLUSH_S)
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        tasks.start(_report_health(grpc_server, is_ready))

        addresses = Addresses(
            grpc=join_address(options.host, grpc_server.port),
            http=join_address(options.host, http_server.port),
            node=socket.gethostname(),
            process=number,
        )
        fleet.gateway = addresses
        facts = {"grpc": addresses.grpc, "http": addresses.http}
        _log.info("Serving.", extra=facts | {"access": access.keyring.describe()})
        yield addresses
        _log.info("Draining.", extra={"requests": frontend.num_active})
        await frontend.drain(fleet.options.drain_timeout)


def _with_own_seed(options: GatewayOptions, number: int) -> GatewayOptions:
    """Derives a seed for process `number` from `--seed`, which the first process keeps.

    With one seed, the processes would give equal requests the very same sampled answers.
    """
    if number == 0 or options.seed is None:
        return options
    own_seed = random.Random(f"{options.seed} {number}").getrandbits(64)
    return options.model_copy(update={"seed": own_seed})


def _start_metrics(fleet: Fleet, place: ProcessPlace | None) -> Metrics:
    """Returns this process's metrics, which from here on count placements and failovers."""
    if place is None:
        metrics = Metrics(fleet.options.name, fleet.status)
    else:
        metrics = Metrics(fleet.options.name, fleet.status, place.counts.open_rows(), place.number)
    fleet.router.dispatcher.on_placed = metrics.on_placed
    fleet.router.dispatcher.on_failover = metrics.on_failover
    return metrics


async def _build_frontend(
    fleet: Fleet, options: GatewayOptions, observers: list[Observer]
) -> Frontend:
    """Loads the tokenizer and the chat template off the event loop, while the store starts."""
    store_is_up = fleet.store.prepare()
    adviser = fleet.store.adviser
    adviser.start()

    def build() -> Frontend:
        checkpoint = checkpoint_of(fleet.options)
        return Frontend(
            fleet.router, checkpoint, options, observers, adviser=adviser, gate=fleet.gate
        )

    frontend = await asyncio.to_thread(build)
    await asyncio.wait([store_is_up], timeout=_STORE_START_S)
    return frontend


async def _report_health(server: GrpcServer, is_ready: Callable[[], bool]) -> None:
    """Keeps gRPC's health service in step with `is_ready`, until it is cancelled."""
    reported = None
    while True:
        if reported != is_ready():
            reported = is_ready()
            await server.set_serving(reported)
        await asyncio.sleep(_HEALTH_INTERVAL_S)

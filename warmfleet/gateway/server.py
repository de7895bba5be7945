"""One gateway: the generation path over a fleet, behind a gRPC port and an HTTP port."""

import asyncio
import contextlib
import ipaddress
import logging
import random
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from warmfleet.controller.supervisor.actor import Addresses
from warmfleet.core.heap import settle_heap
from warmfleet.core.options import GatewayOptions
from warmfleet.core.tasks import Tasks
from warmfleet.fleet.handle import Fleet
from warmfleet.frontend.frontend import Frontend
from warmfleet.frontend.observer import Observer
from warmfleet.gateway.access import GatewayAccess
from warmfleet.gateway.grpc_server import GrpcServer, start_grpc
from warmfleet.gateway.http_app import FleetAccess
from warmfleet.gateway.http_server import start_http
from warmfleet.gateway.metrics.exporter import Metrics
from warmfleet.gateway.metrics.recording import TraceRecorder
from warmfleet.gateway.metrics.requests import SharedCounts
from warmfleet.gateway.sockets import listen
from warmfleet.models import checkpoint_of
from warmfleet.simulator.recorder import Recording
from warmfleet.wire.channels import join_address

_FLUSH_S = 2.0  # for the last chunks of drained streams to reach their clients
_HEALTH_INTERVAL_S = 0.1
_STORE_START_S = 10.0  # Then a gateway serves without it, and with no cache advice for now.

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Seat:
    """The place of one among several processes that share the ports."""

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
    seat: Seat | None = None,
    access: GatewayAccess | None = None,
) -> AsyncIterator[Addresses]:
    """Serves during the block. After it, health goes down and running streams may finish.

    Whoever passes `access` can reload the keys and the certificate through it.
    """
    access = access or GatewayAccess(options)
    if seat and seat.number and options.seed is not None:
        # With one seed, the processes would give equal requests the very same sampled answers.
        own_seed = random.Random(f"{options.seed} {seat.number}").getrandbits(64)
        options = options.model_copy(update={"seed": own_seed})
    router, adviser = fleet.router, fleet.store.adviser
    store_is_up = fleet.store.prepare()
    adviser.start()
    checkpoint = await asyncio.to_thread(checkpoint_of, fleet.options)
    rows, number = (seat.counts.open_rows(), seat.number) if seat else ([], 0)
    metrics = Metrics(fleet.options.name, fleet.status, rows, number)
    router.dispatcher.on_placed = metrics.on_placed
    router.dispatcher.on_failover = metrics.on_failover

    async with contextlib.AsyncExitStack() as stack:
        observers: list[Observer] = [metrics]
        if options.record_trace is not None:
            recording = seat.recording if seat else None
            recorder = TraceRecorder(options.record_trace, router.spec.block_size, recording)
            observers.append(stack.enter_context(contextlib.closing(recorder)))
        frontend = await asyncio.to_thread(
            Frontend, router, checkpoint, options, observers, adviser, fleet.gate
        )
        await asyncio.wait([store_is_up], timeout=_STORE_START_S)

        def is_ready() -> bool:
            return router.num_usable_workers > 0 and not frontend.draining

        settle_heap()
        is_shared = seat is not None
        grpc_server = await start_grpc(frontend, fleet, options, is_shared, access)
        stack.push_async_callback(grpc_server.stop, _FLUSH_S)
        for_routes = FleetAccess(is_ready, metrics.render, fleet.reset_cache, fleet.store)
        http_server = await start_http(frontend, options, for_routes, is_shared, access)
        stack.push_async_callback(http_server.stop, _FLUSH_S)
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        tasks.start(_report_health(grpc_server, is_ready))

        fleet.gateway = addresses = Addresses(
            join_address(options.host, grpc_server.port),
            join_address(options.host, http_server.port),
            socket.gethostname(),
            number,
        )
        where = {"grpc": addresses.grpc, "http": addresses.http}
        _log.info("Serving.", extra=where | {"access": access.keyring.describe()})
        yield addresses
        _log.info("Draining.", extra={"requests": frontend.num_active})
        await frontend.drain(fleet.options.drain_timeout)


async def _report_health(server: GrpcServer, is_ready: Callable[[], bool]) -> None:
    reported = None
    while True:
        if reported != is_ready():
            reported = is_ready()
            await server.set_serving(reported)
        await asyncio.sleep(_HEALTH_INTERVAL_S)

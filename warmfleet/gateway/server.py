"""Builds and runs one gateway: a catalog of models behind a gRPC port and an HTTP port."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from warmfleet.controller.supervisor.plan import Addresses
from warmfleet.core.errors import ConfigError
from warmfleet.core.heap import settle_heap
from warmfleet.core.options import GatewayOptions
from warmfleet.core.tasks import Tasks
from warmfleet.fleet.handle import Fleet
from warmfleet.fleet.model_list import ModelWatch
from warmfleet.frontend.observer import Observer
from warmfleet.gateway.access import GatewayAccess
from warmfleet.gateway.catalog import Reload, refuse_reload
from warmfleet.gateway.grpc_server import GrpcServer, serve_grpc
from warmfleet.gateway.http_app import Probes, build_app
from warmfleet.gateway.http_exchange import RouteContext
from warmfleet.gateway.http_server import serve_http
from warmfleet.gateway.metrics.counters import SharedCounts
from warmfleet.gateway.metrics.monitoring import Monitoring
from warmfleet.gateway.metrics.recording import TraceRecorder
from warmfleet.gateway.metrics.tracing import check_traces_endpoint
from warmfleet.gateway.served_fleets import FLUSH_S, GatewayFleets, ModelFollower
from warmfleet.gateway.sockets import listen
from warmfleet.simulator.recorder import Recording
from warmfleet.wire.channels import join_address

_HEALTH_INTERVAL_S = 0.1

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ProcessPlace:
    """Tells one of several processes that share the ports which one it is, and what they share."""

    number: int
    counts: SharedCounts
    recording: Recording | None = None  # with `--record-trace`


def check_gateway(options: GatewayOptions) -> None:
    """Finds the mistakes that would otherwise show only after the model has loaded."""
    keyring = GatewayAccess(options).keyring
    check_traces_endpoint(options.otlp_traces_endpoint)
    with listen(options.host, options.grpc_port, "gRPC") as trial:
        listen(options.host, options.http_port, "HTTP").close()
        is_local = ipaddress.ip_address(trial.getsockname()[0]).is_loopback
    if not (is_local or keyring.has_api_keys):
        problem = "This gateway has no --api-key, and other machines can reach it."
        _log.warning(problem, extra={"host": options.host})


@contextlib.asynccontextmanager
async def open_gateway(
    served: Fleet | ModelWatch,
    options: GatewayOptions,
    place: ProcessPlace | None = None,
    access: GatewayAccess | None = None,
    reload: Reload = refuse_reload,
) -> AsyncIterator[Addresses]:
    """Serves during the block. After it, health goes down and running streams may finish.

    Whoever passes `access` can change the keys and the certificate through it. `reload` answers the
    admin call of that name.
    """
    access = access or GatewayAccess(options)
    number = 0 if place is None else place.number
    async with contextlib.AsyncExitStack() as stack:
        counts = None if place is None else place.counts
        monitoring = stack.enter_context(Monitoring(options, counts, number))
        fleets = GatewayFleets(options, access.keyring, monitoring, number)
        catalog = fleets.catalog
        catalog.reload = reload
        if isinstance(served, ModelWatch):
            if options.record_trace is not None:
                raise ConfigError("A trace is of one fleet, so it cannot go with models.")
            follower = ModelFollower(served, fleets)
            stack.push_async_callback(follower.close)
            await follower.start()
            access.add_listener(follower.catch_up)
        else:
            observers: list[Observer] = []
            if options.record_trace is not None:
                recording = None if place is None else place.recording
                recorder = TraceRecorder(options.record_trace, served.spec.block_size, recording)
                stack.callback(recorder.close)
                observers.append(recorder)
            only = await stack.enter_async_context(fleets.open(served, options, *observers))
            catalog.update({only.name: only})

        def is_ready() -> bool:
            return fleets.is_ready

        settle_heap()
        is_shared = place is not None
        grpc_server = await serve_grpc(catalog, options, access, is_shared=is_shared)
        stack.push_async_callback(grpc_server.stop, FLUSH_S)
        context = RouteContext(catalog, access.keyring)
        app = build_app(context, Probes(is_ready, monitoring.render), options)
        http_server = await serve_http(app, options, access, is_shared=is_shared)
        stack.push_async_callback(http_server.stop, FLUSH_S)
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        tasks.start(_report_health(grpc_server, is_ready))
        tasks.start(fleets.quotas.run())

        addresses = Addresses(
            grpc=join_address(options.host, grpc_server.port),
            http=join_address(options.host, http_server.port),
            node=socket.gethostname(),
            process=number,
        )
        fleets.announce(addresses)
        facts = {"grpc": addresses.grpc, "http": addresses.http}
        _log.info("Serving.", extra=facts | {"access": access.keyring.describe()})
        yield addresses
        _log.info("Draining.", extra={"requests": fleets.num_active})
        await fleets.drain()


async def _report_health(server: GrpcServer, is_ready: Callable[[], bool]) -> None:
    """Keeps gRPC's health service in step with `is_ready`, until it is cancelled."""
    reported = None
    while True:
        if reported != is_ready():
            reported = is_ready()
            await server.set_serving(reported)
        await asyncio.sleep(_HEALTH_INTERVAL_S)

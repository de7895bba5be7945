"""Runs the public gRPC services on the current event loop, with health checks and reflection."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from warmfleet.api.limits import MAX_MESSAGE_BYTES
from warmfleet.core.errors import StartupError
from warmfleet.core.options import GatewayOptions
from warmfleet.gateway.access import GatewayAccess, ServedCertificate
from warmfleet.gateway.catalog import Catalog
from warmfleet.gateway.grpc_calls import Context, GrpcCall, GrpcHandlers, Service
from warmfleet.gateway.grpc_services import (
    ADMIN,
    INFERENCE,
    AdminServicer,
    CacheServicer,
    InferenceServicer,
    PinsServicer,
)
from warmfleet.gateway.sockets import listen, max_connections, resolve
from warmfleet.wire.channels import join_address

# Past its own limit of calls not yet handed to us, 1,000 by default, gRPC cancels them without a
# word. Ours is the limit that should answer a burst, because it comes with a retry hint.
_MAX_PENDING_CALLS = 100_000
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", -1),
    ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
    ("grpc.server_max_unrequested_time_in_server", 3600),  # in seconds
    ("grpc.http2.max_ping_strikes", 0),  # Clients may ping as often as they like.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_time_ms", 30_000),  # Finds a caller that vanished, and frees its work.
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_connection_idle_ms", 300_000),  # with no call; a client connects again by itself
    ("grpc.http2.bdp_probe", 0),  # It would let each call send megabytes before we ask for them.
)


class GrpcServer:
    """Controls a gRPC port that is being served."""

    def __init__(
        self, server: grpc.aio.Server, health_servicer: health.aio.HealthServicer, port: int
    ) -> None:
        self._server = server
        self._health = health_servicer
        self.port = port

    async def set_serving(self, serving: bool) -> None:
        """Sets what health checks answer, for the server as a whole and for `Inference`."""
        states = health_pb2.HealthCheckResponse
        for service in ("", INFERENCE):
            await self._health.set(service, states.SERVING if serving else states.NOT_SERVING)

    async def stop(self, grace_s: float = 0.0) -> None:
        """Stops listening, and cancels the calls that still run after `grace_s`."""
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace_s)


async def serve_grpc(
    catalog: Catalog, options: GatewayOptions, access: GatewayAccess, *, is_shared: bool = False
) -> GrpcServer:
    """Starts to serve the gRPC port. With `is_shared`, other processes listen on it too."""
    server = grpc.aio.server(
        options=[
            *_OPTIONS,
            ("grpc.max_allowed_incoming_connections", max_connections()),
            ("grpc.so_reuseport", int(is_shared)),
        ]
    )
    health_servicer = health.aio.HealthServicer()
    services = [
        InferenceServicer(catalog, access.keyring).service(),
        AdminServicer(catalog, access.keyring).service(),
        CacheServicer(catalog, access.keyring).service(),
        PinsServicer(catalog, access.keyring).service(),
        _health_service(health_servicer),
    ]
    services.append(_reflection_service([service.name for service in services]))
    handlers = GrpcHandlers(catalog)
    server.add_generic_rpc_handlers([handlers.for_service(service) for service in services])
    port = _bind(server, options, is_shared, access.certificate)
    running = GrpcServer(server, health_servicer, port)
    await health_servicer.set(ADMIN, health_pb2.HealthCheckResponse.SERVING)
    await running.set_serving(True)
    await server.start()
    return running


def _health_service(servicer: Any) -> Service:
    """Returns gRPC's health service, which needs no key but has the bounds of every other call.

    The library's types ask for a whole context, of which it uses only what it is given here.
    """

    async def check(call: GrpcCall) -> None:
        request = await call.read(health_pb2.HealthCheckRequest)
        await call.write(await servicer.Check(request, call.context))

    async def watch(call: GrpcCall) -> None:
        await servicer.Watch(await call.read(health_pb2.HealthCheckRequest), call)

    return Service(health.SERVICE_NAME, _host_of, {"Check": check, "Watch": watch})


def _reflection_service(other_services: list[str]) -> Service:
    """Returns gRPC's reflection service, on the same terms as the health service."""
    servicer: Any = reflection.aio.ReflectionServicer([*other_services, reflection.SERVICE_NAME])

    async def reflect(call: GrpcCall) -> None:
        async def requests() -> AsyncIterator[object]:
            while True:
                yield await call.read(reflection_pb2.ServerReflectionRequest)

        async for response in servicer.ServerReflectionInfo(requests(), None):
            await call.write(response)

    return Service(reflection.SERVICE_NAME, _host_of, {"ServerReflectionInfo": reflect})


def _host_of(context: Context) -> str:
    """Makes each host its own tenant, so that no stranger uses up what a balancer's probes need."""
    host, _, _ = context.peer().rpartition(":")
    return host


def _bind(
    server: grpc.aio.Server,
    options: GatewayOptions,
    is_shared: bool,
    certificate: ServedCertificate | None,
) -> int:
    """Binds the server to its port, and returns the port's number."""
    # gRPC is content with any one of a name's addresses, and hides why it failed. So try one first,
    # unless the port is shared: its owner has tried, and clients would be dealt to the trial.
    if not is_shared:
        listen(options.host, options.grpc_port, "gRPC").close()
    _, socket_address = resolve(options.host, options.grpc_port, "gRPC")
    address = join_address(socket_address[0], options.grpc_port)
    try:
        if certificate is None:
            return server.add_insecure_port(address)
        return server.add_secure_port(address, certificate.grpc_credentials())
    except RuntimeError:
        raise StartupError(f"Cannot listen for gRPC on {address}.") from None

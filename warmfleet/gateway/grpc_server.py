"""Runs the public gRPC services on the current event loop, with health checks and reflection."""

from collections.abc import AsyncIterator
from typing import Any, Protocol

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from warmfleet.api.limits import MAX_MESSAGE_BYTES
from warmfleet.core.errors import StartupError
from warmfleet.core.options import GatewayOptions
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.access import GatewayAccess, ServedCertificate
from warmfleet.gateway.admin import ADMIN, AdminServicer, FleetAdmin
from warmfleet.gateway.grpc_methods import Context, GrpcCall, GrpcCalls, Service
from warmfleet.gateway.inference import INFERENCE, InferenceServicer
from warmfleet.gateway.pins import FleetPins, PinsServicer
from warmfleet.gateway.sockets import listen, max_connections, resolve
from warmfleet.wire.channels import join_address

# Health checks and reflection, which need no key, under the bounds of every other call.


def standard_services(checker: health.aio.HealthServicer, others: list[str]) -> list[Service]:
    names = [*others, health.SERVICE_NAME, reflection.SERVICE_NAME]
    # Their stubs ask for a whole context, of which they use only what they are given here.
    checks: Any = checker
    reflector: Any = reflection.aio.ReflectionServicer(names)

    async def check(call: GrpcCall) -> None:
        request = await call.read(health_pb2.HealthCheckRequest)
        await call.write(await checks.Check(request, call.context))

    async def watch(call: GrpcCall) -> None:
        await checks.Watch(await call.read(health_pb2.HealthCheckRequest), call)

    async def reflect(call: GrpcCall) -> None:
        async def requests() -> AsyncIterator[object]:
            while True:
                yield await call.read(reflection_pb2.ServerReflectionRequest)

        async for response in reflector.ServerReflectionInfo(requests(), None):
            await call.write(response)

    return [
        Service(health.SERVICE_NAME, _host_of, {"Check": check, "Watch": watch}),
        Service(reflection.SERVICE_NAME, _host_of, {"ServerReflectionInfo": reflect}),
    ]


def _host_of(context: Context) -> str:
    """In place of a tenant, so that one stranger cannot use up what a balancer's probes need."""
    return context.peer().rpartition(":")[0]


# Runs the public gRPC services on the current event loop, with health checks and reflection.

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


class FleetServices(FleetAdmin, FleetPins, Protocol):
    pass


class GrpcServer:
    def __init__(self, server: grpc.aio.Server, checker: health.aio.HealthServicer, port: int):
        self._server = server
        self._checker = checker
        self.port = port

    async def set_serving(self, serving: bool) -> None:
        """What health checks answer, for the server as a whole and for `Inference`."""
        states = health_pb2.HealthCheckResponse
        for service in ("", INFERENCE):
            await self._checker.set(service, states.SERVING if serving else states.NOT_SERVING)

    async def stop(self, grace_s: float = 0.0) -> None:
        """Stops listening, and cancels the calls that still run after `grace_s`."""
        await self._checker.enter_graceful_shutdown()
        await self._server.stop(grace_s)


async def start_grpc(
    frontend: Frontend,
    fleet: FleetServices,
    options: GatewayOptions,
    shared: bool = False,
    access: GatewayAccess | None = None,
) -> GrpcServer:
    """Returns once the port is served. Without `access`, the keys of `options` stay for good."""
    access = access or GatewayAccess(options)
    keyring = access.keyring
    bound = ("grpc.max_allowed_incoming_connections", max_connections())
    server = grpc.aio.server(options=[*_OPTIONS, bound, ("grpc.so_reuseport", int(shared))])
    checker, calls = health.aio.HealthServicer(), GrpcCalls(frontend)
    services = [
        InferenceServicer(frontend, keyring).service(),
        AdminServicer(frontend, fleet, keyring, options).service(),
        PinsServicer(frontend, fleet, keyring).service(),
    ]
    services += standard_services(checker, [service.name for service in services])
    server.add_generic_rpc_handlers(list(map(calls.handler, services)))
    running = GrpcServer(server, checker, _bind(server, options, shared, access.certificate))
    await checker.set(ADMIN, health_pb2.HealthCheckResponse.SERVING)
    await running.set_serving(True)
    await server.start()
    return running


def _bind(
    server: grpc.aio.Server,
    options: GatewayOptions,
    shared: bool,
    certificate: ServedCertificate | None,
) -> int:
    # gRPC is content with any one of a name's addresses, and hides why it failed. So try one first,
    # unless the port is shared: its owner has, and a trial now would be dealt clients.
    if not shared:
        listen(options.host, options.grpc_port, "gRPC").close()
    _, (host, *_) = resolve(options.host, options.grpc_port, "gRPC")
    address = join_address(host, options.grpc_port)
    try:
        if certificate is None:
            return server.add_insecure_port(address)
        return server.add_secure_port(address, certificate.grpc_credentials())
    except RuntimeError:
        raise StartupError(f"Cannot listen for gRPC on {address}.") from None

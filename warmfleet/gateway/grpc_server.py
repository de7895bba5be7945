"""Runs the public gRPC services on the current event loop, with health checks and reflection."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from warmfleet.core.errors import StartupError
from warmfleet.core.options import GatewayOptions
from warmfleet.frontend.frontend import Frontend
from warmfleet.frontend.limits import MAX_MESSAGE_BYTES
from warmfleet.gateway.admin import AdminServicer, FleetAdmin
from warmfleet.gateway.auth import Keyring
from warmfleet.gateway.inference import InferenceServicer
from warmfleet.gateway.sockets import listen
from warmfleet.gateway.tls import check_tls
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.rpc.channels import join_address

_INFERENCE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_ADMIN = pb.DESCRIPTOR.services_by_name["Admin"].full_name
# Past its own limit of calls not yet handed to us, 1,000 by default, gRPC cancels them without a
# word. Ours is the limit that should answer a burst, because it comes with a retry hint.
_MAX_PENDING_CALLS = 100_000
_OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", -1),
    ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
    ("grpc.server_max_unrequested_time_in_server", 3600),  # in seconds
    ("grpc.http2.max_ping_strikes", 0),  # Clients may ping as often as they like.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_time_ms", 30_000),  # Finds a caller that vanished, and frees its work.
    ("grpc.keepalive_timeout_ms", 30_000),
)


class GrpcServer:
    def __init__(self, server: grpc.aio.Server, checker: health.aio.HealthServicer, port: int):
        self._server = server
        self._checker = checker
        self.port = port

    async def set_serving(self, serving: bool) -> None:
        """What health checks answer, for the server as a whole and for `Inference`."""
        states = health_pb2.HealthCheckResponse
        for service in ("", _INFERENCE):
            await self._checker.set(service, states.SERVING if serving else states.NOT_SERVING)

    async def stop(self, grace_s: float = 0.0) -> None:
        """Stops listening, and cancels the calls that still run after `grace_s`."""
        await self._checker.enter_graceful_shutdown()
        await self._server.stop(grace_s)


async def start_grpc(frontend: Frontend, admin: FleetAdmin, options: GatewayOptions) -> GrpcServer:
    """Returns once the port is served."""
    check_tls(options)
    keyring = Keyring(options)
    server = grpc.aio.server(options=_OPTIONS)
    services = {
        _INFERENCE: InferenceServicer(frontend, keyring).handlers(),
        _ADMIN: AdminServicer(admin, keyring).handlers(),
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(*service) for service in services.items()]
    )
    checker = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    names = [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    running = GrpcServer(server, checker, _bind(server, options))
    await checker.set(_ADMIN, health_pb2.HealthCheckResponse.SERVING)
    await running.set_serving(True)
    await server.start()
    return running


def _bind(server: grpc.aio.Server, options: GatewayOptions) -> int:
    # gRPC is content with any one of a name's addresses, and hides why it failed. So try one first.
    with listen(options.host, options.grpc_port, "gRPC") as trial:
        address = join_address(trial.getsockname()[0], options.grpc_port)
    try:
        if options.tls_cert is None or options.tls_key is None:
            return server.add_insecure_port(address)
        pair = (options.tls_key.read_bytes(), options.tls_cert.read_bytes())
        return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise StartupError(f"Cannot listen for gRPC on {address}.") from None

"""Servers and channels that only the processes of one fleet can use."""

import asyncio
import hashlib
import hmac
import secrets
import ssl
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

import grpc

TLS_NAME = "warmfleet.internal"
CONTROLLER_HEARTBEAT_S = 1.0
CONTROLLER_SILENCE_S = 3.0  # Then a gateway places requests without it.

# What a stream raises when its peer is gone: a write to a finished call is an invalid state.
STREAM_ERRORS = (grpc.aio.AioRpcError, grpc.aio.BaseError, asyncio.InvalidStateError)

_SECRET_HEADER = "warmfleet-secret"
_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", 2**31 - 1),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_SERVER_OPTIONS = (*_OPTIONS, ("grpc.so_reuseport", 0), ("grpc.http2.max_ping_strikes", 0))
_CHANNEL_OPTIONS = (
    *_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # A new channel inherits no reconnection backoff.
    ("grpc.ssl_target_name_override", TLS_NAME),
)


def join_address(host: str, port: int) -> str:
    """Returns `host:port`, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True, slots=True)
class Credentials:
    """Opens servers and channels that need a fleet's secret, and TLS if it has a certificate.

    They are made when a fleet starts, and handed to its processes through Ray.
    """

    secret: str = field(repr=False)
    certificate: bytes | None = None
    private_key: bytes | None = field(default=None, repr=False)

    @staticmethod
    def create(tls: bool = False) -> "Credentials":
        """Draws a new secret, and with `tls` a self-signed certificate."""
        secret = secrets.token_hex(32)
        if not tls:
            return Credentials(secret)
        certificate, private_key = _self_signed()
        return Credentials(secret, certificate, private_key)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """Returns the gRPC metadata that every call must carry."""
        return ((_SECRET_HEADER, self.secret),)

    @property
    def proof(self) -> bytes:
        """Returns the bytes with which a connection that is not gRPC's must begin."""
        return hashlib.sha256(self.secret.encode()).digest()

    def connect(self, address: str) -> grpc.aio.Channel:
        """Returns a channel to another process of the fleet."""
        if self.certificate is None:
            return grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        trust = grpc.ssl_channel_credentials(self.certificate)
        return grpc.aio.secure_channel(address, trust, _CHANNEL_OPTIONS)

    def listen(self, host: str) -> tuple[grpc.aio.Server, str]:
        """Returns a server on a free port of `host`, not yet started, and its address."""
        server = grpc.aio.server(interceptors=[_SecretCheck(self.secret)], options=_SERVER_OPTIONS)
        if self.certificate is None or self.private_key is None:
            port = server.add_insecure_port(join_address(host, 0))
        else:
            identity = grpc.ssl_server_credentials([(self.private_key, self.certificate)])
            port = server.add_secure_port(join_address(host, 0), identity)
        return server, join_address(host, port)

    def tls_contexts(self) -> tuple[ssl.SSLContext, ssl.SSLContext] | None:
        """Returns a client's and a server's context for connections that are not gRPC's."""
        if self.certificate is None or self.private_key is None:
            return None
        client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        client.load_verify_locations(cadata=self.certificate.decode())
        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # `ssl` reads keys only from files, so the key is encrypted before it touches the disk.
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(self.certificate + _encrypted(self.private_key, self.secret))
            server.load_cert_chain(file.name, password=self.secret)
        return client, server


class _SecretCheck(grpc.aio.ServerInterceptor):
    """Refuses every call that lacks the fleet's secret."""

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        offered = dict(handler_call_details.invocation_metadata).get(_SECRET_HEADER, "")
        if hmac.compare_digest(offered.encode(), self._secret):
            return await continuation(handler_call_details)
        # A streaming handler, whatever the method, so that no message is read first.
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: Any, context: Any) -> Any:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "This service needs its fleet's secret.")


def _encrypted(private_key: bytes, password: str) -> bytes:
    from cryptography.hazmat.primitives import serialization

    return serialization.load_pem_private_key(private_key, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password.encode()),
    )


def _self_signed() -> tuple[bytes, bytes]:
    """Returns a new certificate and its private key, both as PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, TLS_NAME)])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # Nodes' clocks differ.
        .not_valid_after(now + timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem), private

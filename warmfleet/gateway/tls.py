"""The certificate that both of a gateway's ports show, which can be replaced while they serve."""

import os
import ssl
from dataclasses import dataclass
from typing import NoReturn

import grpc

from warmfleet.core.errors import ConfigError
from warmfleet.core.options import GatewayOptions


@dataclass(frozen=True, slots=True)
class Certificate:
    """A certificate chain and its key, in the form that each of the two servers takes."""

    for_http: ssl.SSLContext
    for_grpc: grpc.ServerCertificateConfiguration


class ServedCertificate:
    """Gives each new connection the `current` certificate. Open connections keep theirs."""

    def __init__(self, first: Certificate) -> None:
        self.current = first

    def http_context(self) -> ssl.SSLContext:
        """Returns a context with no certificate of its own, which hands each handshake on."""

        # OpenSSL calls this at the start of every handshake, also if the client names no server.
        def choose(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
            connection.context = self.current.for_http

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = choose
        return context

    def grpc_credentials(self) -> grpc.ServerCredentials:
        given = self.current

        # gRPC calls this before every handshake, and takes None to mean that nothing has changed.
        def fetch() -> grpc.ServerCertificateConfiguration | None:
            nonlocal given
            if given is self.current:
                return None
            given = self.current
            return given.for_grpc

        # gRPC's type stubs leave out the None that its documentation describes.
        return grpc.dynamic_ssl_server_credentials(given.for_grpc, fetch)  # type: ignore[arg-type]


def check_tls(options: GatewayOptions) -> Certificate | None:
    """Reads both files, if they are set. Raises `ConfigError` unless they make a usable pair."""
    cert, key = options.tls_cert, options.tls_key
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise ConfigError("TLS needs both --tls-cert and --tls-key.")
    for flag, path in (("--tls-cert", cert), ("--tls-key", key)):
        if not (path.is_file() and os.access(path, os.R_OK)):
            raise ConfigError(f"{flag} {path} is not a file that can be read.")

    def refuse_password() -> NoReturn:
        raise ConfigError(f"--tls-key {key} is encrypted; give one without a passphrase.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, refuse_password)
        pair = (key.read_bytes(), cert.read_bytes())
    except OSError:  # An `SSLError` is one too.
        raise ConfigError(f"{cert} and {key} are not a PEM certificate and its key.") from None
    return Certificate(context, grpc.ssl_server_certificate_configuration([pair]))

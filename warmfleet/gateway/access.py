"""A gateway's keys and certificate, which its two ports share and a reload replaces."""

import asyncio
import hashlib
import hmac
import os
import re
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn

import grpc
from pydantic import SecretStr

from warmfleet.core.errors import AuthenticationError, ConfigError
from warmfleet.core.options import GatewayOptions
from warmfleet.core.tenants import ADMIN_TENANT, OPEN_ADMIN_TENANT, SHARED_TENANT, tenant_label

RELOADED_OPTIONS = ("api_key", "shared_api_key", "admin_key", "tls_cert", "tls_key")

ReloadListener = Callable[[GatewayOptions], Awaitable[None]]

_KEY = re.compile(r"[!-~]{1,1024}")


class Keyring:
    """Checks the key in an `authorization` header, and names the tenant that it belongs to.

    It keeps only the keys' digests. A wrong key raises `AuthenticationError`.
    """

    def __init__(self, options: GatewayOptions) -> None:
        own = [_digest_of_option("--api-key", key) for key in options.api_key]
        shared = {_digest_of_option("--shared-api-key", key) for key in options.shared_api_key}
        self._admin_digest: bytes | None = None
        if options.admin_key is not None:
            self._admin_digest = _digest_of_option("--admin-key", options.admin_key)
        if shared.intersection(own):
            raise ConfigError("One key is given both as --api-key and as --shared-api-key.")
        if self._admin_digest in shared.union(own):
            raise ConfigError("--admin-key must differ from every API key.")
        # A tenant's name follows from its key alone, so all gateways agree on it.
        self._tenants = {digest: digest.hex() for digest in own}
        self._tenants |= dict.fromkeys(shared, SHARED_TENANT)

    @property
    def has_api_keys(self) -> bool:
        """Tells whether generating needs a key."""
        return bool(self._tenants)

    @property
    def is_admin_open(self) -> bool:
        """Tells whether admin calls need no key, which is so only if no key of any kind is set."""
        return self._admin_digest is None and not self._tenants

    def take_keys_of(self, other: "Keyring") -> None:
        """Replaces the accepted keys with those that `other` accepts."""
        self._admin_digest = other._admin_digest
        self._tenants = other._tenants

    def describe(self) -> str:
        """Says what needs a key, for the log. Tenants are listed in the order of their keys."""
        labels = ", ".join(dict.fromkeys(map(tenant_label, self._tenants.values())))
        api = f"on (tenants: {labels})" if labels else "off: anyone who can connect may generate"
        if self._admin_digest is not None:
            admin = "needs the admin key"
        elif self.is_admin_open:
            admin = "is open"
        else:
            admin = "is off"
        return f"API keys are {api}. The Admin service {admin}."

    def tenant(self, authorization: str | None) -> str:
        """Returns the tenant whose API key the header holds, or "" if no key is needed."""
        if not self._tenants:
            return ""
        offered = _digest_of_header(authorization)
        # Every key is compared, so that the time taken does not tell which one matched.
        matches = [
            tenant
            for digest, tenant in self._tenants.items()
            if hmac.compare_digest(digest, offered)
        ]
        if not matches:
            raise AuthenticationError("The API key is wrong.")
        return matches[0]

    def tenant_or_admin(self, authorization: str | None) -> str:
        """Returns what `check_admin` does for a caller who passes it, and else the key's tenant."""
        try:
            return self.check_admin(authorization)
        except AuthenticationError:
            return self.tenant(authorization)

    def resolve(self, name: str) -> str:
        """Returns the tenant that the logs call `name`, or `name` itself if there is none."""
        return next((each for each in self._tenants.values() if tenant_label(each) == name), name)

    def check_admin(self, authorization: str | None) -> str:
        """Returns `ADMIN_TENANT` for the admin key, or `OPEN_ADMIN_TENANT` if none is needed."""
        if self.is_admin_open:
            return OPEN_ADMIN_TENANT
        if self._admin_digest is None:
            raise AuthenticationError("The Admin service is off: the gateway has no --admin-key.")
        if not hmac.compare_digest(self._admin_digest, _digest_of_header(authorization)):
            raise AuthenticationError("The Admin service needs the admin key, and no other.")
        return ADMIN_TENANT


def _digest_of_option(flag: str, key: SecretStr) -> bytes:
    if not _KEY.fullmatch(key.get_secret_value()):
        raise ConfigError(f"A key given as {flag} must be 1 to 1024 visible ASCII characters.")
    return _digest(key.get_secret_value())


def _digest_of_header(authorization: str | None) -> bytes:
    scheme, _, key = (authorization or "").strip().partition(" ")
    if scheme.lower() != "bearer" or not key:
        raise AuthenticationError("A key is needed: send it as `authorization: Bearer KEY`.")
    return _digest(key.strip())


def _digest(key: str) -> bytes:
    """Hashes a key. Digests have one length, so comparing them does not even tell a key's."""
    return hashlib.sha256(b"warmfleet key\0" + key.encode(errors="surrogatepass")).digest()


@dataclass(frozen=True, slots=True)
class Certificate:
    """Holds a certificate chain and its key, in the form that each of the two servers takes."""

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
        """Returns credentials that look for a new certificate before each handshake."""
        given = self.current

        # gRPC takes None to mean that nothing has changed.
        def fetch() -> grpc.ServerCertificateConfiguration | None:
            nonlocal given
            if given is self.current:
                return None
            given = self.current
            return given.for_grpc

        # gRPC's type stubs leave out the None that its documentation describes.
        return grpc.dynamic_ssl_server_credentials(given.for_grpc, fetch)  # type: ignore[arg-type]


def read_certificate(options: GatewayOptions) -> Certificate | None:
    """Reads `--tls-cert` and `--tls-key`, if set. Raises `ConfigError` unless they make a pair."""
    cert = options.tls_cert
    key = options.tls_key
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise ConfigError("TLS needs both --tls-cert and --tls-key.")
    for flag, path in (("--tls-cert", cert), ("--tls-key", key)):
        if not (path.is_file() and os.access(path, os.R_OK)):
            raise ConfigError(f"{flag} {path} is not a file that can be read.")

    # Without this, OpenSSL would ask for the passphrase on the terminal.
    def refuse_password() -> NoReturn:
        raise ConfigError(f"--tls-key {key} is encrypted; give one without a passphrase.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, refuse_password)
        pair = (key.read_bytes(), cert.read_bytes())
    except OSError:  # An `SSLError` is one too.
        raise ConfigError(f"{cert} and {key} are not a PEM certificate and its key.") from None
    return Certificate(context, grpc.ssl_server_certificate_configuration([pair]))


class GatewayAccess:
    """Holds the keys and the certificate in force. Raises `ConfigError` for unusable ones."""

    def __init__(self, options: GatewayOptions) -> None:
        self.keyring = Keyring(options)
        first = read_certificate(options)
        self.certificate = None if first is None else ServedCertificate(first)
        self._listeners: list[ReloadListener] = []

    def add_listener(self, listener: ReloadListener) -> None:
        """Has every reload wait for `listener`, which passes it on to another process."""
        self._listeners.append(listener)

    async def reload(self, options: GatewayOptions) -> None:
        """Takes the keys of `options`, and reads its certificate. After an error, nothing changed.

        A config file that is read while it is half written has too few keys. So a reload never
        opens to everybody what needed a key before.
        """
        keyring = Keyring(options)
        certificate = read_certificate(options)
        if self.keyring.has_api_keys and not keyring.has_api_keys:
            raise ConfigError("No API key would be left; serving without keys needs a restart.")
        if keyring.is_admin_open and not self.keyring.is_admin_open:
            raise ConfigError("No admin key would be left; opening Admin to all needs a restart.")
        if (certificate is None) != (self.certificate is None):
            raise ConfigError("Turning TLS on or off needs a restart.")
        self.keyring.take_keys_of(keyring)
        if self.certificate is not None and certificate is not None:
            self.certificate.current = certificate
        await asyncio.gather(*(listener(options) for listener in self._listeners))

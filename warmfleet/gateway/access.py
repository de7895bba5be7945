"""A gateway's keys and certificate, which its two ports share and a reload replaces."""

import asyncio
import hashlib
import hmac
import os
import ssl
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import NoReturn

import grpc
from pydantic import SecretStr

from warmfleet.core.config_file import SettingError
from warmfleet.core.errors import AuthenticationError, ConfigError
from warmfleet.core.options import GatewayOptions
from warmfleet.core.tenants import (
    ADMIN_TENANT,
    KEY_PATTERN,
    KEY_RULE,
    OPEN_ADMIN_TENANT,
    SHARED_TENANT,
    TenantOptions,
    tenant_label,
)

RELOADED_OPTIONS = ("tenants", "api_key", "shared_api_key", "admin_key", "tls_cert", "tls_key")

ReloadListener = Callable[[GatewayOptions], Awaitable[None]]

_MAX_DESCRIBED_TENANTS = 20


class Keyring:
    """Checks the key in an `authorization` header, and names the tenant that it belongs to.

    It looks keys up by their digests. A wrong key raises `AuthenticationError`.
    """

    def __init__(self, options: GatewayOptions) -> None:
        own = [_digest_of_option("api_key", key) for key in options.api_key]
        shared = {_digest_of_option("shared_api_key", key) for key in options.shared_api_key}
        if shared.intersection(own):
            problem = "One key is given both as --api-key and as --shared-api-key."
            raise SettingError(problem, "shared_api_key")
        # Such a tenant's name follows from its key alone, so all gateways agree on it.
        self._tenant_of = {digest: digest.hex() for digest in own}
        self._tenant_of |= dict.fromkeys(shared, SHARED_TENANT)
        self.tenants: Mapping[str, TenantOptions] = options.tenants  # those that have a name
        for name, tenant in options.tenants.items():
            for key in tenant.api_keys:
                owner = self._tenant_of.setdefault(_digest(key.get_secret_value()), name)
                if owner != name:
                    other = f"the tenant {owner!r}" if owner in self.tenants else "the top level"
                    problem = f"A key of the tenant {name!r} is also given for {other}."
                    raise SettingError(problem, "tenants", name, "api_keys")
        self._admin_digest: bytes | None = None
        if options.admin_key is not None:
            self._admin_digest = _digest_of_option("admin_key", options.admin_key)
        if self._admin_digest in self._tenant_of:
            raise SettingError("--admin-key must differ from every API key.", "admin_key")

    @property
    def has_api_keys(self) -> bool:
        """Tells whether generating needs a key."""
        return bool(self._tenant_of)

    @property
    def is_admin_open(self) -> bool:
        """Tells whether admin calls need no key, which is so only if no key of any kind is set."""
        return self._admin_digest is None and not self._tenant_of

    def take_keys_of(self, other: "Keyring") -> None:
        """Replaces the accepted keys with those that `other` accepts."""
        self._admin_digest = other._admin_digest
        self._tenant_of = other._tenant_of
        self.tenants = other.tenants

    def describe(self) -> str:
        """Says what needs a key, for the log. Tenants are listed in the order of their keys."""
        tenants = list(dict.fromkeys(map(tenant_label, self._tenant_of.values())))
        labels = ", ".join(tenants[:_MAX_DESCRIBED_TENANTS])
        if len(tenants) > _MAX_DESCRIBED_TENANTS:
            labels += f" and {len(tenants) - _MAX_DESCRIBED_TENANTS} more"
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
        if not self._tenant_of:
            return ""
        # The time that this takes depends on the digest alone, which tells nothing of any key.
        tenant = self._tenant_of.get(_digest_of_header(authorization))
        if tenant is None:
            raise AuthenticationError("The API key is wrong.")
        return tenant

    def tenant_or_admin(self, authorization: str | None) -> str:
        """Returns what `check_admin` does for a caller who passes it, and else the key's tenant."""
        try:
            return self.check_admin(authorization)
        except AuthenticationError:
            return self.tenant(authorization)

    def resolve(self, name: str) -> str:
        """Returns the tenant that the logs call `name`, or `name` itself if there is none."""
        if name in self.tenants:
            return name
        return next((each for each in self._tenant_of.values() if tenant_label(each) == name), name)

    def check_admin(self, authorization: str | None) -> str:
        """Returns `ADMIN_TENANT` for the admin key, or `OPEN_ADMIN_TENANT` if none is needed."""
        if self.is_admin_open:
            return OPEN_ADMIN_TENANT
        if self._admin_digest is None:
            raise AuthenticationError("The Admin service is off: the gateway has no --admin-key.")
        if not hmac.compare_digest(self._admin_digest, _digest_of_header(authorization)):
            raise AuthenticationError("The Admin service needs the admin key, and no other.")
        return ADMIN_TENANT


def _digest_of_option(name: str, key: SecretStr) -> bytes:
    if not KEY_PATTERN.fullmatch(key.get_secret_value()):
        raise SettingError(f"A key given as --{name.replace('_', '-')} {KEY_RULE}.", name)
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
        given = "tls_key" if cert is None else "tls_cert"
        raise SettingError("TLS needs both --tls-cert and --tls-key.", given)
    for part, path in (("cert", cert), ("key", key)):
        if not (path.is_file() and os.access(path, os.R_OK)):
            raise SettingError(
                f"--tls-{part} {path} is not a file that can be read.", f"tls_{part}"
            )

    # Without this, OpenSSL would ask for the passphrase on the terminal.
    def refuse_password() -> NoReturn:
        problem = f"--tls-key {key} is encrypted; give one without a passphrase."
        raise SettingError(problem, "tls_key")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, refuse_password)
        pair = (key.read_bytes(), cert.read_bytes())
    except OSError:  # An `SSLError` is one too.
        problem = f"{cert} and {key} are not a PEM certificate and its key."
        raise SettingError(problem, "tls_cert") from None
    return Certificate(context, grpc.ssl_server_certificate_configuration([pair]))


class GatewayAccess:
    """Holds the keys and the certificate in force. Raises `ConfigError` for unusable ones."""

    def __init__(self, options: GatewayOptions) -> None:
        self.options = options
        self.keyring = Keyring(options)
        first = read_certificate(options)
        self.certificate = None if first is None else ServedCertificate(first)
        self._listeners: list[ReloadListener] = []

    def add_listener(self, listener: ReloadListener) -> None:
        """Has every reload wait for `listener`, which may pass it on to another process."""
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
            raise SettingError("Turning TLS on or off needs a restart.", "tls_cert")
        self.options = options
        self.keyring.take_keys_of(keyring)
        if self.certificate is not None and certificate is not None:
            self.certificate.current = certificate
        await self.tell_listeners()

    async def tell_listeners(self) -> None:
        """Returns once every process has the keys in force, and serves the models that are up."""
        await asyncio.gather(*(listener(self.options) for listener in self._listeners))

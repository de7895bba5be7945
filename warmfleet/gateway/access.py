"""A gateway's keys and certificate, which its two ports share and a reload replaces."""

import asyncio
from collections.abc import Awaitable, Callable

from warmfleet.core.errors import ConfigError
from warmfleet.core.options import GatewayOptions
from warmfleet.gateway.auth import Keyring
from warmfleet.gateway.tls import ServedCertificate, check_tls

RELOADED_OPTIONS = ("api_key", "shared_api_key", "admin_key", "tls_cert", "tls_key")

Follower = Callable[[GatewayOptions], Awaitable[None]]


class GatewayAccess:
    """Raises `ConfigError` for keys or a certificate that could not work."""

    def __init__(self, options: GatewayOptions) -> None:
        self.keyring = Keyring(options)
        first = check_tls(options)
        self.certificate = None if first is None else ServedCertificate(first)
        self._followers: list[Follower] = []

    def add_follower(self, follower: Follower) -> None:
        """Has every reload wait for `follower`, which passes it on to another process."""
        self._followers.append(follower)

    async def reload(self, options: GatewayOptions) -> None:
        """Takes the keys of `options`, and reads its certificate. After an error, nothing changed.

        A config file that is read while it is half written has too few keys. So a reload never
        opens to everybody what needed a key before.
        """
        keyring, certificate = Keyring(options), check_tls(options)
        if self.keyring.has_api_keys and not keyring.has_api_keys:
            raise ConfigError("No API key would be left; serving without keys needs a restart.")
        if keyring.is_admin_open and not self.keyring.is_admin_open:
            raise ConfigError("No admin key would be left; opening Admin to all needs a restart.")
        if (certificate is None) != (self.certificate is None):
            raise ConfigError("Turning TLS on or off needs a restart.")
        self.keyring.take_keys_of(keyring)
        if self.certificate is not None and certificate is not None:
            self.certificate.current = certificate
        await asyncio.gather(*(follower(options) for follower in self._followers))

"""Checks keys, and names the tenant that each belongs to."""

import hashlib
import hmac
import re

from pydantic import SecretStr

from warmfleet.core.errors import AuthenticationError, ConfigError
from warmfleet.core.options import GatewayOptions
from warmfleet.frontend.request import SHARED_TENANT, tenant_label

ADMIN_TENANT = "admin"  # whoever shows the admin key
# Whoever makes an admin call that needs no key. A name of its own keeps such calls from sharing
# the limits of keyless generation.
OPEN_ADMIN_TENANT = "anyone"

_KEY = re.compile(r"[!-~]{1,1024}")


class Keyring:
    """Checks an `authorization` header, and raises `AuthenticationError` for a wrong one."""

    def __init__(self, options: GatewayOptions) -> None:
        own = [_digest_of("--api-key", key) for key in options.api_key]
        shared = {_digest_of("--shared-api-key", key) for key in options.shared_api_key}
        admin = options.admin_key
        self._admin = None if admin is None else _digest_of("--admin-key", admin)
        if shared.intersection(own):
            raise ConfigError("One key is given both as --api-key and as --shared-api-key.")
        if self._admin in shared.union(own):
            raise ConfigError("--admin-key must differ from every API key.")
        # A tenant's name follows from its key alone, so all gateways agree on it.
        self._tenants = [(digest, digest.hex()) for digest in own]
        self._tenants += [(digest, SHARED_TENANT) for digest in shared]

    @property
    def has_api_keys(self) -> bool:
        return bool(self._tenants)

    @property
    def is_admin_open(self) -> bool:
        """Whether admin calls need no key, which is so only where no key of any kind is set."""
        return self._admin is None and not self._tenants

    def take_keys_of(self, other: "Keyring") -> None:
        """From now on, accepts only the keys that `other` accepts."""
        self._admin = other._admin
        self._tenants = other._tenants

    def describe(self) -> str:
        """For start-up to say. A tenant is named as in the logs, in the order of the keys."""
        labels = ", ".join(dict.fromkeys(tenant_label(name) for _, name in self._tenants))
        api = f"on (tenants: {labels})" if labels else "off: anyone who can connect may generate"
        admin = "needs the admin key" if self._admin else "is off" if labels else "is open"
        return f"API keys are {api}. The Admin service {admin}."

    def tenant(self, authorization: str | None) -> str:
        if not self._tenants:
            return ""
        offered = _offered(authorization)
        matches = [name for digest, name in self._tenants if hmac.compare_digest(digest, offered)]
        if not matches:
            raise AuthenticationError("The API key is wrong.")
        return matches[0]

    def check_admin(self, authorization: str | None) -> str:
        """Returns `ADMIN_TENANT` for the admin key, or `OPEN_ADMIN_TENANT` if none is needed."""
        if self.is_admin_open:
            return OPEN_ADMIN_TENANT
        if self._admin is None:
            raise AuthenticationError("The Admin service is off: the gateway has no --admin-key.")
        if not hmac.compare_digest(self._admin, _offered(authorization)):
            raise AuthenticationError("The Admin service needs the admin key, and no other.")
        return ADMIN_TENANT


def _digest_of(flag: str, key: SecretStr) -> bytes:
    if not _KEY.fullmatch(key.get_secret_value()):
        raise ConfigError(f"A key given as {flag} must be 1 to 1024 visible ASCII characters.")
    return _digest(key.get_secret_value())


def _offered(authorization: str | None) -> bytes:
    scheme, _, key = (authorization or "").strip().partition(" ")
    if scheme.lower() != "bearer" or not key:
        raise AuthenticationError("A key is needed: send it as `authorization: Bearer KEY`.")
    return _digest(key.strip())


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them does not even tell a key's length."""
    return hashlib.sha256(b"warmfleet key\0" + key.encode(errors="surrogatepass")).digest()

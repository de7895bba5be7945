"""The flags of every command that talks to a running fleet."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import SecretStr

from warmfleet.core.options import Options, option

if TYPE_CHECKING:
    from warmfleet.client import Client

# It is no option of a group, since the variable and the config key `model` say what to serve.
ModelFlag = Annotated[
    str | None, typer.Option(metavar="NAME", help="One of the gateway's models. Unset: the first.")
]


class ConnectionOptions(Options):
    """Says where a gateway is, and how to connect to it."""

    address: str = option("127.0.0.1:50051", "HOST:GRPC_PORT of a gateway.")
    api_key: SecretStr | None = option(None, "The key to send.")
    tls: bool = option(False, "Use TLS, and trust the system's authorities.")
    tls_ca: Path | None = option(None, "A PEM file of the authority to trust; implies `--tls`.")

    @property
    def key(self) -> SecretStr | None:
        """Returns the key to send."""
        return self.api_key

    def connect(self, timeout_s: float | None = None) -> "Client":
        """Returns a client of the gateway, whose calls each have `timeout_s`."""
        from warmfleet.client import Client

        key = self.key.get_secret_value() if self.key else None
        return Client(self.address, api_key=key, tls=self.tls_ca or self.tls, timeout=timeout_s)


class AdminOptions(ConnectionOptions):
    """Adds the key that admin calls need."""

    admin_key: SecretStr | None = option(None, "The gateway's admin key. Unset: `--api-key`.")

    @property
    def key(self) -> SecretStr | None:
        """Returns the key to send: the admin key, if one is given."""
        return self.admin_key or self.api_key

"""Checks the gateway's certificate before either server uses it."""

import os
import ssl
from typing import NoReturn

from warmfleet.core.errors import ConfigError
from warmfleet.core.options import GatewayOptions


def check_tls(options: GatewayOptions) -> None:
    """Raises `ConfigError` unless both files are unset, or make a usable pair."""
    cert, key = options.tls_cert, options.tls_key
    if cert is None and key is None:
        return
    if cert is None or key is None:
        raise ConfigError("TLS needs both --tls-cert and --tls-key.")
    for flag, path in (("--tls-cert", cert), ("--tls-key", key)):
        if not (path.is_file() and os.access(path, os.R_OK)):
            raise ConfigError(f"{flag} {path} is not a file that can be read.")

    def refuse_password() -> NoReturn:
        raise ConfigError(f"--tls-key {key} is encrypted; give one without a passphrase.")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError:
        raise ConfigError(f"{cert} and {key} are not a PEM certificate and its key.") from None

"""Opens a listening socket that no other process shares."""

import os
import resource
import socket

from warmfleet.core.errors import StartupError
from warmfleet.frontend import limits


def listen(host: str, port: int, protocol: str, backlog: int | None = None) -> socket.socket:
    """`protocol` is "gRPC" or "HTTP", for the error."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0])  # IPv4 if it has both
        return socket.create_server(
            address, family=family, backlog=backlog, dualstack_ipv6=address[0] == "::"
        )
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        reason = os.strerror(code) if code > 0 else "no such host"
        raise StartupError(
            f"Cannot listen for {protocol} on {host}:{port} ({reason}); "
            f"see --host and --{protocol.lower()}-port."
        ) from None


def max_connections() -> int:
    """For each of the two ports, which leaves a third of the process's files to the rest."""
    max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(limits.MAX_CONNECTIONS, max_files // 3) if max_files > 0 else limits.MAX_CONNECTIONS

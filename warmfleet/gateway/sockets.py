"""Opens listening sockets. None shares its port with a stranger, such as a second `serve`."""

import contextlib
import os
import resource
import socket
from collections.abc import Iterator
from typing import Any

from warmfleet.api import limits
from warmfleet.core.errors import StartupError


def listen(
    host: str, port: int, protocol: str, backlog: int | None = None, is_shared: bool = False
) -> socket.socket:
    """Returns a listening socket, or raises a `StartupError` that names the flags to change.

    `protocol` is "gRPC" or "HTTP", for that error. `is_shared` is for a port under `reserve`.
    """
    family, address = resolve(host, port, protocol)
    with _explained(host, port, protocol):
        dualstack = address[0] == "::"
        return socket.create_server(
            address, family=family, backlog=backlog, reuse_port=is_shared, dualstack_ipv6=dualstack
        )


@contextlib.contextmanager
def reserve(host: str, port: int, protocol: str) -> Iterator[int]:
    """Holds a free port for shared listeners, even while there is none, and yields its number.

    Two sockets with SO_REUSEADDR can bind one port, so only listening proves it ours. The holder
    drops that option before the trial ends, and from then on any other trial fails.
    """
    family, address = resolve(host, port, protocol)
    with contextlib.ExitStack() as stack:
        with _explained(host, port, protocol):
            holder = stack.enter_context(socket.socket(family))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # past old connections
            if address[0] == "::":
                holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            holder.bind(address)
        port = holder.getsockname()[1]
        with listen(host, port, protocol):
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        yield port


def resolve(host: str, port: int, protocol: str) -> tuple[socket.AddressFamily, Any]:
    """Returns the family and the socket address of the host: its IPv4 one, if it has both."""
    with _explained(host, port, protocol):
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found, key=lambda entry: entry[0])
    return family, address


@contextlib.contextmanager
def _explained(host: str, port: int, protocol: str) -> Iterator[None]:
    """Turns a failure to resolve or to bind into a `StartupError`."""
    try:
        yield
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        reason = os.strerror(code) if code > 0 else "no such host"
        raise StartupError(
            f"Cannot listen for {protocol} on {host}:{port} ({reason}); "
            f"see --host and --{protocol.lower()}-port."
        ) from None


def max_connections() -> int:
    """Returns the limit for each of the two ports, which spares a third of the open files."""
    max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if max_files <= 0:  # There is no limit.
        return limits.MAX_CONNECTIONS
    return min(limits.MAX_CONNECTIONS, max_files // 3)

"""Runs the HTTP routes on the current event loop."""

import asyncio
import contextlib
import socket
from collections.abc import Generator

import uvicorn

from warmfleet.api import limits
from warmfleet.core.errors import StartupError
from warmfleet.core.options import GatewayOptions
from warmfleet.core.tasks import Tasks, wait_until
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.access import GatewayAccess
from warmfleet.gateway.http_app import FleetAccess, create_app
from warmfleet.gateway.http_connections import KEEP_ALIVE_S, accept_connections
from warmfleet.gateway.sockets import listen

_BACKLOG = 8192  # a burst should be refused with 429, and not by the kernel


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        """Signals belong to whoever runs the gateway."""
        yield


class HttpServer:
    def __init__(
        self, server: uvicorn.Server, serving: asyncio.Task[None], listener: socket.socket
    ) -> None:
        self._server = server
        self._serving = serving
        self._listener = listener
        self._accepting = Tasks()
        self._accepting.start(accept_connections(listener, server))
        self.port: int = listener.getsockname()[1]

    async def stop(self, grace_s: float = 0.0) -> None:
        """Stops listening, and cuts the connections that are still busy after `grace_s`."""
        await self._accepting.close()
        self._listener.close()
        self._server.should_exit = True
        await asyncio.wait([self._serving], timeout=grace_s)
        while not self._serving.done():
            for connection in list(self._server.server_state.connections):
                connection.transport.abort()  # which cancels its work, as any disconnect does
            await asyncio.wait([self._serving], timeout=0.1)
        self._serving.result()


async def start_http(
    frontend: Frontend,
    options: GatewayOptions,
    fleet: FleetAccess,
    shared: bool = False,
    access: GatewayAccess | None = None,
) -> HttpServer:
    """Returns once the port is served. Without `access`, the keys of `options` stay for good."""
    access = access or GatewayAccess(options)
    config = uvicorn.Config(
        create_app(frontend, options, fleet, access.keyring),
        ws="websockets-sansio",
        ws_max_size=limits.MAX_MESSAGE_BYTES,
        ws_ping_timeout=limits.CLIENT_TIMEOUT_S,
        ws_per_message_deflate=False,  # A few bytes could unpack to a message of the largest size.
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,
    )
    config.load()
    config.ssl = access.certificate.http_context() if access.certificate else None
    listener = listen(options.host, options.http_port, "HTTP", _BACKLOG, shared)
    # Each connection inherits this. Without it, a response's second write waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = _Uvicorn(config)
    serving = asyncio.create_task(server.serve(sockets=[]))
    await wait_until(lambda: server.started or serving.done())
    if serving.done():
        listener.close()
        raise StartupError(f"The HTTP server did not start: {serving.exception()}.")
    return HttpServer(server, serving, listener)

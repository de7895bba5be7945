"""Runs uvicorn on the current event loop, and bounds its connections.

The bounds are on their number, on what they may send, and on how long they are waited for. uvicorn
itself times only the pause between two requests, and at its own limit of connections it refuses
the newest, which lets silent ones shut everybody out.
"""

import asyncio
import contextlib
import functools
import logging
import socket
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from warmfleet.api import limits
from warmfleet.core.errors import OverloadedError, StartupError
from warmfleet.core.options import GatewayOptions
from warmfleet.core.tasks import Tasks, wait_until
from warmfleet.frontend.budget import Account
from warmfleet.gateway.access import GatewayAccess
from warmfleet.gateway.sockets import listen, max_connections

SOCKET_EXTENSION = "warmfleet.socket"  # where an ASGI scope's `extensions` have the `BoundedSocket`

_log = logging.getLogger(__name__)

_KEEP_ALIVE_S = 75  # longer than clients and balancers keep a connection, so that they close it
_BACKLOG = 8192  # A burst should be refused with 429, and not by the kernel.
_MAX_BODY_PIECES = 2**17  # A body in chunks of one byte costs a call for each.
_MAX_PIPELINED = 16
_ACCEPT_PAUSE_S = 0.1
_ABORT_INTERVAL_S = 0.1


class HttpServer:
    """Accepts the connections of an HTTP port for uvicorn, until it is stopped."""

    def __init__(
        self, server: uvicorn.Server, serving: asyncio.Task[None], listener: socket.socket
    ) -> None:
        self._server = server
        self._serving = serving
        self._listener = listener
        self._accepting = Tasks()
        self._accepting.start(self._accept_connections())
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
            await asyncio.wait([self._serving], timeout=_ABORT_INTERVAL_S)
        self._serving.result()

    async def _accept_connections(self) -> None:
        loop = asyncio.get_running_loop()
        table = _ConnectionTable(max_connections())
        self._listener.setblocking(False)
        try:
            while True:
                try:
                    client, _ = await loop.sock_accept(self._listener)
                except OSError as error:
                    _log.warning("Cannot accept a connection.", extra={"cause": str(error)})
                    await asyncio.sleep(_ACCEPT_PAUSE_S)
                    continue
                if table.make_room():
                    _Connection(self._server, table).open(client)
                else:
                    client.close()
                await asyncio.sleep(0)  # A flood of connections must not starve other tasks.
        finally:
            table.drop_handshakes()


class _Uvicorn(uvicorn.Server):
    """Leaves signals to whoever runs the gateway."""

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield


async def serve_http(
    app: ASGIApp, options: GatewayOptions, access: GatewayAccess, *, is_shared: bool = False
) -> HttpServer:
    """Starts to serve `app` on the HTTP port. With `is_shared`, other processes listen there."""
    config = uvicorn.Config(
        app,
        ws="websockets-sansio",
        ws_max_size=limits.MAX_MESSAGE_BYTES,
        ws_ping_timeout=limits.CLIENT_TIMEOUT_S,
        ws_per_message_deflate=False,  # A few bytes could unpack to a message of the largest size.
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
    )
    config.load()
    config.ssl = access.certificate.http_context() if access.certificate else None
    listener = listen(options.host, options.http_port, "HTTP", _BACKLOG, is_shared)
    # Each connection inherits this. Without it, a response's second write waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = _Uvicorn(config)
    serving = asyncio.create_task(server.serve(sockets=[]))  # `HttpServer` does the accepting.
    await wait_until(lambda: server.started or serving.done())
    if serving.done():
        listener.close()
        raise StartupError(f"The HTTP server did not start: {serving.exception()}.")
    return HttpServer(server, serving, listener)


class _ConnectionTable:
    """Counts a port's connections, and times those on which the server waits for the client."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._connections: set[_Connection] = set()
        self._timers: dict[_Connection, asyncio.TimerHandle] = {}  # the longest wait first

    def make_room(self) -> bool:
        """Returns whether a newcomer fits. If full, it first drops the longest-awaited client."""
        if len(self._connections) >= self._limit and self._timers:
            next(iter(self._timers)).drop()
        return len(self._connections) < self._limit

    def add(self, connection: "_Connection") -> None:
        """Counts a new connection."""
        self._connections.add(connection)

    def remove(self, connection: "_Connection") -> None:
        """Stops counting and timing a connection. It may have been removed already."""
        self._connections.discard(connection)
        self.set_timeout(connection, None)

    def is_timed(self, connection: "_Connection") -> bool:
        """Tells whether the server is waiting for this connection's client."""
        return connection in self._timers

    def set_timeout(self, connection: "_Connection", timeout_s: float | None) -> None:
        """Has the connection dropped after `timeout_s` from now, or never if that is None."""
        timer = self._timers.pop(connection, None)
        if timer is not None:
            timer.cancel()
        if timeout_s is not None and connection in self._connections:
            self._timers[connection] = connection.loop.call_later(timeout_s, connection.drop)

    def drop_handshakes(self) -> None:
        """Drops the connections that are still in their handshakes, which uvicorn does not know."""
        for connection in list(self._connections):
            if connection.transport is None:
                connection.drop()


class _Connection(HttpToolsProtocol):
    """Adds the bounds to uvicorn's HTTP protocol.

    The `on_*` methods are the parser's callbacks. An error in one has uvicorn answer 400 and close.
    """

    def __init__(self, server: uvicorn.Server, table: _ConnectionTable) -> None:
        super().__init__(server.config, server.server_state, {})
        self.ws_protocol_class = cast(Any, functools.partial(BoundedSocket, self, table))
        self._table = table
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._is_receiving = False  # whether a request has begun to arrive, and is not complete
        self._num_head_bytes = 0
        self._num_body_pieces = 0

    def open(self, client: socket.socket) -> None:
        """Takes over an accepted socket, and starts its handshake."""
        self._table.add(self)
        self._table.set_timeout(self, limits.CLIENT_TIMEOUT_S)
        self._client = client
        self._handshake = self.loop.create_task(self._connect())

    def drop(self) -> None:
        """Closes the connection at once."""
        self._table.remove(self)
        if self.transport is None:
            # If the handshake were cancelled, uvloop could make the connection and never lose it.
            with contextlib.suppress(OSError):
                self._client.shutdown(socket.SHUT_RDWR)
        else:
            self.transport.abort()

    async def _connect(self) -> None:
        try:
            await self.loop.connect_accepted_socket(lambda: self, self._client, ssl=self.config.ssl)
        except OSError:
            self._table.remove(self)

    def _update_timeout(self) -> None:
        """Times the client, unless it is the client who waits for the server."""
        table = self._table
        while self._unanswered and self._unanswered[0].response_complete:
            self._unanswered.popleft()
        if self.flow.write_paused:
            # The client has stopped reading. Whatever it sends meanwhile buys it no more time.
            if not table.is_timed(self):
                table.set_timeout(self, limits.CLIENT_TIMEOUT_S)
        elif self._unanswered and not self._unanswered[0].more_body:
            table.set_timeout(self, None)
        elif self._is_receiving:
            table.set_timeout(self, limits.CLIENT_TIMEOUT_S)
        else:
            table.set_timeout(self, _KEEP_ALIVE_S)

    def connection_lost(self, exc: Exception | None) -> None:
        self._table.remove(self)
        for cycle in self._unanswered:  # uvicorn tells only the last.
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # All bytes count as head until the parser reports a body or the end of a request.
        self._num_head_bytes += len(data)
        super().data_received(data)
        if self._num_head_bytes > limits.MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers have more than {limits.MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_receiving = True
        self._num_body_pieces = 0
        self._update_timeout()

    def on_headers_complete(self) -> None:
        if len(self._unanswered) > _MAX_PIPELINED:
            raise ValueError("too many pipelined requests")
        last_cycle = self.cycle
        super().on_headers_complete()
        if self.cycle is last_cycle:  # uvicorn starts no cycle for a WebSocket's handshake.
            if self._unanswered:
                raise ValueError("a WebSocket's handshake behind a request that is not answered")
            return
        self._unanswered.append(self.cycle)
        if self.pipeline:
            self.flow.resume_reading()  # or a client that leaves would not be noticed

    def on_body(self, body: bytes) -> None:
        self._num_head_bytes = 0
        self._num_body_pieces += 1
        super().on_body(body)
        if self._num_body_pieces > _MAX_BODY_PIECES or (self.pipeline and self.flow.read_paused):
            raise ValueError("a body in too many chunks, or a large one that is pipelined")

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_receiving = False
        self._num_head_bytes = 0
        self._update_timeout()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update_timeout()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_timeout()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_timeout()


class BoundedSocket(WebSocketsSansIOProtocol):
    """Keeps a connection that became a WebSocket within the bounds of the others.

    It keeps its place in their count, may be dropped for a newcomer while it is idle, and is
    dropped when it stops reading. A message counts against its tenant from its first byte.
    """

    def __init__(self, upgraded: _Connection, table: _ConnectionTable, **settings: Any) -> None:
        super().__init__(**settings)
        self._upgraded = upgraded
        self._table = table
        self._account: Account | None = None
        self._idle_timeout_s: float | None = limits.CLIENT_TIMEOUT_S
        self._num_unfinished_bytes = 0  # that came since the last whole message
        self._num_charged_bytes = 0

    @contextlib.contextmanager
    def charging(self, account: Account) -> Iterator[None]:
        """Has the part of a message that has arrived count against `account`."""
        self._account = account
        try:
            yield
        finally:
            self._account = None

    @contextlib.contextmanager
    def idle(self, timeout_s: float) -> Iterator[None]:
        """Marks the time in which the application waits for the client's next request."""
        self._idle_timeout_s = timeout_s + limits.CLIENT_TIMEOUT_S
        self._update_timeout()
        try:
            yield
        finally:
            self._idle_timeout_s = None
            self._update_timeout()

    def _update_timeout(self) -> None:
        is_reading = self.writable.is_set()
        timeout_s = self._idle_timeout_s if is_reading else limits.CLIENT_TIMEOUT_S
        self._table.set_timeout(self._upgraded, timeout_s)

    async def run_asgi(self) -> None:
        extensions = cast(dict[str, object], self.scope["extensions"])
        extensions[SOCKET_EXTENSION] = self
        await super().run_asgi()

    def data_received(self, data: bytes) -> None:
        self._num_unfinished_bytes += len(data)
        super().data_received(data)
        # The library bounds a message's payload, but not the number of its fragments or of pings.
        if self._num_unfinished_bytes > 2 * limits.MAX_MESSAGE_BYTES:
            self._upgraded.drop()
        elif self._account is not None:
            try:
                self._account.hold(self._num_unfinished_bytes - self._num_charged_bytes)
                self._num_charged_bytes = self._num_unfinished_bytes
            except OverloadedError:
                self._upgraded.drop()

    def send_receive_event_to_app(self) -> None:
        self._num_unfinished_bytes = 0
        super().send_receive_event_to_app()

    def connection_lost(self, exc: Exception | None) -> None:
        self._table.remove(self._upgraded)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_timeout()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_timeout()

"""Bounds HTTP connections: their number, what they may send, and how long they are waited for.

uvicorn times only the pause between two requests, and at its own limit of connections it refuses
the newest, which lets silent ones shut everybody out.
"""

import asyncio
import contextlib
import functools
import logging
import socket
from collections import deque
from collections.abc import Iterator
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from warmfleet.api import limits
from warmfleet.core.errors import OverloadedError
from warmfleet.frontend.budget import Account
from warmfleet.gateway.sockets import max_connections

KEEP_ALIVE_S = 75  # longer than clients and balancers keep a connection, so that they close it
SOCKET_EXTENSION = "warmfleet.watch"  # where an ASGI scope's `extensions` have the `SocketWatch`

_log = logging.getLogger(__name__)

_MAX_BODY_PIECES = 2**17  # A body in chunks of one byte costs a call for each.
_MAX_PIPELINED = 16
_ACCEPT_PAUSE_S = 0.1


async def accept_connections(listener: socket.socket, server: uvicorn.Server) -> None:
    """Until it is cancelled. When full, it drops the client that it has waited for the longest."""
    loop, limit = asyncio.get_running_loop(), max_connections()
    everyone: set[_Connection] = set()
    awaited: dict[_Connection, asyncio.TimerHandle] = {}
    listener.setblocking(False)
    try:
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError as error:
                _log.warning("Cannot accept a connection.", extra={"cause": str(error)})
                await asyncio.sleep(_ACCEPT_PAUSE_S)
                continue
            if len(everyone) >= limit and awaited:
                next(iter(awaited)).drop()
            if len(everyone) < limit:
                _Connection(server, everyone, awaited).open(client)
            else:
                client.close()
            await asyncio.sleep(0)
    finally:
        for connection in [each for each in everyone if each.transport is None]:
            connection.drop()  # uvicorn knows only those that are past their handshakes.


class _Connection(HttpToolsProtocol):
    """An error in one of the parser's calls, the `on_*`, has uvicorn answer 400 and close."""

    def __init__(
        self,
        server: uvicorn.Server,
        everyone: set["_Connection"],
        awaited: dict["_Connection", asyncio.TimerHandle],
    ) -> None:
        super().__init__(server.config, server.server_state, {})
        self.ws_protocol_class = cast(Any, functools.partial(SocketWatch, self))
        self._everyone = everyone
        self._awaited = awaited
        self._cycles: deque[RequestResponseCycle] = deque()  # that are not answered yet
        self._is_receiving = False
        self._head_bytes = self._num_pieces = 0

    def open(self, client: socket.socket) -> None:
        self._everyone.add(self)
        self.await_client(limits.CLIENT_TIMEOUT_S)
        self._client = client
        self._handshake = self.loop.create_task(self._connect())

    def drop(self) -> None:
        self.forget()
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
            self.forget()

    def forget(self) -> None:
        self._everyone.discard(self)
        self.await_client(None)

    def await_client(self, timeout_s: float | None) -> None:
        if timer := self._awaited.pop(self, None):
            timer.cancel()
        if timeout_s is not None and self in self._everyone:
            self._awaited[self] = self.loop.call_later(timeout_s, self.drop)

    def _review(self) -> None:
        """Waits for the client, unless it is the client who waits."""
        while self._cycles and self._cycles[0].response_complete:
            self._cycles.popleft()
        if self.flow.write_paused:
            if self not in self._awaited:
                self.await_client(limits.CLIENT_TIMEOUT_S)
        elif self._cycles and not self._cycles[0].more_body:
            self.await_client(None)
        else:
            self.await_client(limits.CLIENT_TIMEOUT_S if self._is_receiving else KEEP_ALIVE_S)

    def connection_lost(self, exc: Exception | None) -> None:
        self.forget()
        for cycle in self._cycles:  # uvicorn tells only the last.
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > limits.MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers have more than {limits.MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_receiving, self._num_pieces = True, 0
        self._review()

    def on_headers_complete(self) -> None:
        if len(self._cycles) > _MAX_PIPELINED:
            raise ValueError("too many pipelined requests")
        last_cycle = self.cycle
        super().on_headers_complete()
        if self.cycle is last_cycle:  # uvicorn starts no cycle for a WebSocket's handshake.
            if self._cycles:
                raise ValueError("a WebSocket's handshake behind a request that is not answered")
            return
        self._cycles.append(self.cycle)
        if self.pipeline:
            self.flow.resume_reading()  # or a client that leaves would not be noticed

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._num_pieces += 1
        super().on_body(body)
        if self._num_pieces > _MAX_BODY_PIECES or (self.pipeline and self.flow.read_paused):
            raise ValueError("a body in too many chunks, or a large one that is pipelined")

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_receiving, self._head_bytes = False, 0
        self._review()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._review()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._review()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._review()


class SocketWatch(WebSocketsSansIOProtocol):
    """Keeps a connection that became a WebSocket within the bounds of the others.

    It keeps its place in their count, may be dropped for a newcomer while it is idle, and is
    dropped when it stops reading. A message counts against its tenant from its first byte.
    """

    def __init__(self, upgraded: _Connection, **settings: Any) -> None:
        super().__init__(**settings)
        self._upgraded = upgraded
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
        self._review()
        try:
            yield
        finally:
            self._idle_timeout_s = None
            self._review()

    def _review(self) -> None:
        is_blocked = not self.writable.is_set()
        self._upgraded.await_client(limits.CLIENT_TIMEOUT_S if is_blocked else self._idle_timeout_s)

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
        self._upgraded.forget()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._review()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._review()

"""Serves the Responses API over a WebSocket.

Each message is one turn, and runs as the HTTP request that it stands for, with the handshake's
headers. So keys, limits, metrics and cancelling are those of HTTP. Turns run one after another.
The connection also remembers its latest response, so that a client can continue one that it asked
not to have stored.
"""

import asyncio
import contextlib
import json
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.requests import Request as HttpRequest
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from warmfleet.core.errors import OverloadedError, WarmfleetError
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts, Owner
from warmfleet.core.tasks import first_of
from warmfleet.dialects.errors import error_body
from warmfleet.dialects.json_body import Json, encode
from warmfleet.dialects.responses import SocketTranslation, error_event, stream_id_of
from warmfleet.frontend.budget import Account
from warmfleet.gateway.http_exchange import (
    HttpExchange,
    RouteContext,
    error_response,
    json_response,
)
from warmfleet.gateway.http_inference import fetch_continued, send_answer, translate
from warmfleet.gateway.http_server import SOCKET_EXTENSION, BoundedSocket

LIFETIME_S = 3600.0  # as the Open Responses specification has it
MAX_WAITING_TURNS = 16
MAX_REMEMBERED = 16  # responses on one connection: the latest for each `stream_id`

# Close codes, from RFC 6455 and IANA's list.
_NORMAL = 1000
_RESTARTING = 1012
_TRY_LATER = 1013


class ResponsesSocketRoute:
    """Checks a handshake and then serves the connection, as an ASGI application."""

    def __init__(self, context: RouteContext, allowed_origins: Collection[str]) -> None:
        self._context = context
        self._allowed_origins = allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        socket = WebSocket(scope, receive, send)
        intake = self._context.catalog.intake
        if not self._is_origin_allowed(socket):
            body = error_body(403, "forbidden", "This origin is not among --allowed-origins.")
            await socket.send_denial_response(json_response(body, 403))
            return
        try:
            tenant = self._context.tenant_of(HttpRequest(_http_scope(scope)))
            with intake.noting_refusals(tenant=tenant):
                account = intake.budget.open(tenant)
        except WarmfleetError as error:
            await socket.send_denial_response(error_response(error, SocketTranslation))
            return
        with account, contextlib.suppress(OSError):  # uvicorn's error for a client that has left
            await socket.accept()
            await _SocketSession(scope, send, self._context, account).serve(receive)

    def _is_origin_allowed(self, socket: WebSocket) -> bool:
        """Tells whether the page that opens the socket is the gateway's own or an allowed one.

        Browsers apply no CORS to a WebSocket, so without this any page could use a keyless gateway.
        """
        origin = socket.headers.get("origin")
        if origin is None or origin in self._allowed_origins or "*" in self._allowed_origins:
            return True
        try:
            return urlsplit(origin).netloc == socket.headers.get("host")
        except ValueError:
            return False


def _http_scope(scope: Scope) -> Scope:
    """Describes a POST with the handshake's headers, but for the length that one may state."""
    headers = [header for header in scope["headers"] if header[0] != b"content-length"]
    return {**scope, "type": "http", "method": "POST", "headers": headers}


class _SocketSession:
    """Serves one open connection. All that it holds between turns counts against `account`."""

    def __init__(self, scope: Scope, send: Send, context: RouteContext, account: Account) -> None:
        self._scope = scope
        self._send = send
        self._context = context
        self._account = account
        self._socket: BoundedSocket = scope["extensions"][SOCKET_EXTENSION]
        self._waiting: asyncio.Queue[bytes] = asyncio.Queue()
        self._recent = _RecentResponses(account)
        context.catalog.copies.add(self._recent)

    async def serve(self, receive: Receive) -> None:
        """Returns when the client leaves, which cancels its turn, or when we close."""
        try:
            with self._socket.charging(self._account):
                await first_of(self._listen(receive), self._answer_turns())
        except OverloadedError as error:
            await self._send_event(error_event(*SocketTranslation.describe(error)))
            await self._close(_TRY_LATER)
        finally:
            self._context.catalog.copies.discard(self._recent)

    async def _listen(self, receive: Receive) -> None:
        """Queues the client's messages, and returns when it leaves."""
        while True:
            message = await receive()
            if message["type"] != "websocket.receive":
                return
            if self._waiting.qsize() >= MAX_WAITING_TURNS:
                raise OverloadedError(f"This connection has {MAX_WAITING_TURNS} requests waiting.")
            data = message.get("bytes") or message.get("text", "").encode()
            self._account.hold(len(data))
            self._waiting.put_nowait(data)

    async def _answer_turns(self) -> None:
        """Answers queued messages in order, until the gateway drains or the lifetime ends."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + LIFETIME_S
        while True:
            data = await self._next_request(deadline - loop.time())
            if data is None:
                break
            self._account.hold(-len(data))  # The turn's own account takes it over.
            turn = _SocketTurn(data, self._send, self._recent)
            await turn.run(_http_scope(self._scope), self._context)
            if self._context.catalog.draining:
                # Only a new connection can reach another gateway.
                await self._close(_RESTARTING)
                return
        problem = f"A connection lasts {LIFETIME_S / 60:g} minutes; open a new one."
        body = error_body(400, "websocket_connection_limit_reached", problem)
        await self._send_event(error_event(400, body))
        await self._close(_NORMAL)

    async def _next_request(self, timeout_s: float) -> bytes | None:
        """Returns the next message, or None if none comes within `timeout_s`."""
        if timeout_s > 0:
            with contextlib.suppress(TimeoutError), self._socket.idle(timeout_s):
                async with asyncio.timeout(timeout_s):
                    return await self._waiting.get()
        return None

    async def _send_event(self, event: Json) -> None:
        await self._send({"type": "websocket.send", "text": encode(event).decode()})

    async def _close(self, code: int) -> None:
        await self._send({"type": "websocket.close", "code": code})


class _RecentResponses:
    """Keeps the record of the latest response under each `stream_id` of a connection."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._records: dict[str, list[bytes]] = {}  # by the response's id
        self._owners: dict[str, Owner] = {}  # the same
        self._latest: dict[str | None, str] = {}  # the response's id, by `stream_id`

    def get(self, key: str | None) -> list[bytes] | None:
        """Returns the record of the response `key`, if it is kept."""
        return None if key is None else self._records.get(key)

    def put(self, stream_id: str | None, key: str, record: list[bytes], owner: Owner) -> None:
        """Keeps `record` in place of the last one of its stream.

        If the tenant has no room, nothing is kept, and the client sends its history again.
        """
        self.drop(self._latest.pop(stream_id, None))
        if len(self._latest) >= MAX_REMEMBERED:
            oldest_stream = next(iter(self._latest))
            self.drop(self._latest.pop(oldest_stream))
        with contextlib.suppress(OverloadedError):
            self._account.hold(sum(map(len, record)))
            self._records[key] = record
            self._owners[key] = owner
            self._latest[stream_id] = key

    def drop(self, key: str | None) -> None:
        """Drops the record of the response `key`, if it is kept, and gives its bytes back."""
        if key is not None and key in self._records:
            record = self._records.pop(key)
            del self._owners[key]
            self._account.hold(-sum(map(len, record)))

    def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Drops the records of the order's owners."""
        covered = [key for key, owner in self._owners.items() if order.covers(owner)]
        for key in covered:
            self.drop(key)
        return {"stored_responses": len(covered)}


class _SocketTurn:
    """Plays the HTTP server for one message: it gives the body, and turns the reply into events."""

    def __init__(self, data: bytes, send: Send, recent: _RecentResponses) -> None:
        self._data: bytes | None = data
        self._send = send
        self._recent = recent
        self._stream_id: str | None = None
        self._status = 200
        self._unsent = bytearray()

    async def run(self, scope: Scope, context: RouteContext) -> None:
        """Answers the message as the HTTP request that `scope` describes."""
        request = HttpRequest(scope, self._receive_body)
        await HttpExchange(request, self._send_reply, context, SocketTranslation).run(self._answer)

    async def _answer(self, exchange: HttpExchange) -> None:
        body = await exchange.read_json()
        self._stream_id = await exchange.parse(lambda: stream_id_of(body))
        exchange.check_rates()  # Its refusal has to name the stream.
        previous = await exchange.parse(lambda: SocketTranslation.continued_key(body))
        try:
            earlier = self._recent.get(previous)
            if earlier is None:
                earlier = await fetch_continued(exchange, body)
            else:
                exchange.hold_input(sum(map(len, earlier)))
            translation = await translate(exchange, body, earlier)
            await send_answer(exchange, translation)
        except WarmfleetError:
            self._recent.drop(previous)  # The specification asks for this after a failed turn.
            raise
        assert isinstance(translation, SocketTranslation)
        # A stored response is read from the store each time, so that deleting it takes effect.
        params = translation.call.params
        if translation.key is None and params.cache_store:
            record = await exchange.build_reply(lambda _: translation.record())
            owner = Owner.of(exchange.tenant, params.cache_salt or "")
            store = exchange.model.fleet.store
            if store is None or not store.was_forgotten(owner, exchange.begun_s):
                self._recent.put(self._stream_id, translation.id, record, owner)

    async def _receive_body(self) -> Message:
        """Plays ASGI's `receive`: gives the whole body, and then never returns again."""
        data = self._data
        self._data = None
        if data is None:  # The session hears when the client leaves, and then cancels this turn.
            await asyncio.Event().wait()
        return {"type": "http.request", "body": data}

    async def _send_reply(self, message: Message) -> None:
        """Plays ASGI's `send`: passes on each line of a stream, or an error, as one event."""
        if message["type"] == "http.response.start":
            self._status = message["status"]
            return
        piece = bytes(message["body"])
        self._unsent += piece
        if self._status != 200:
            if not message["more_body"]:
                event = error_event(self._status, json.loads(self._unsent), self._stream_id)
                await self._send_line(encode(event))
        elif b"\n" in piece:
            *lines, self._unsent = self._unsent.split(b"\n")
            for line in lines:
                await self._send_line(line)

    async def _send_line(self, line: bytes | bytearray) -> None:
        with contextlib.suppress(OSError):  # The client has left, and this turn is about to end.
            await self._send({"type": "websocket.send", "text": line.decode()})

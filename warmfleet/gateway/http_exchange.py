"""What every route that takes a body shares: keys, limits, errors, and a client that leaves."""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import TypeAlias, TypeVar

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warmfleet.api.limits import MAX_JSON_VALUES, MAX_MESSAGE_BYTES, SMALL_BYTES
from warmfleet.api.request import new_request_id
from warmfleet.core.errors import (
    AuthenticationError,
    GenerationError,
    OverloadedError,
    TooLargeError,
    WarmfleetError,
)
from warmfleet.core.tasks import first_of
from warmfleet.dialects.chat_body import check_model
from warmfleet.dialects.json_body import Json, decode_object, encode
from warmfleet.dialects.translation import Translation
from warmfleet.frontend.budget import Account
from warmfleet.frontend.frontend import Frontend
from warmfleet.frontend.prepare import is_request_id
from warmfleet.gateway.access import Keyring

Handler: TypeAlias = Callable[["HttpExchange"], Awaitable[None]]

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

_PIECE_BYTES = 2**18  # A client must take so much of a reply within its timeout.
_LARGE_BYTES = 2**20
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def json_response(body: object, status: int = 200) -> Response:
    return Response(encode(body), status, media_type="application/json")


def error_response(error: WarmfleetError, dialect: type[Translation]) -> Response:
    status, body = dialect.describe(error)
    response = json_response(body, status)
    if isinstance(error, OverloadedError):
        response.headers["retry-after"] = str(max(1, math.ceil(error.retry_after_s)))
    elif isinstance(error, AuthenticationError):
        response.headers["www-authenticate"] = "Bearer"
    return response


def request_id_of(request: HttpRequest) -> str:
    """The client's own, if it can go into a header and a log as it is."""
    given = request.headers.get("x-request-id", "")
    return str(request.scope.setdefault("id", given if is_request_id(given) else new_request_id()))


class Door:
    """Says whose a request is."""

    def __init__(self, frontend: Frontend, keyring: Keyring) -> None:
        self.frontend = frontend
        self.keyring = keyring

    def tenant_of(self, request: HttpRequest, key_header: str | None = None) -> str:
        """A client that is set up for two services sends both headers, and one is not for us."""
        bearer = request.headers.get("authorization")
        with self.frontend.noting_refusals(request_id_of(request)):
            if key_header and (key := request.headers.get(key_header)):
                try:
                    return self.keyring.tenant(f"Bearer {key}")
                except AuthenticationError:
                    if bearer is None:
                        raise
            return self.keyring.tenant(bearer)


class HttpExchange:
    """One request's two directions."""

    account: Account  # once it is admitted

    def __init__(
        self, request: HttpRequest, send: Send, door: Door, dialect: type[Translation]
    ) -> None:
        self.request = request
        self.request_id = request_id_of(request)
        self.frontend = door.frontend
        self.dialect = dialect
        self.failure: Callable[[WarmfleetError], bytes] | None = None  # ends a stream that began
        self._door = door
        self._send = send
        self._body = b""
        self._input_bytes = 0
        self._has_begun = False

    @property
    def tenant(self) -> str:
        return self.account.tenant

    async def run(self, answer: Handler) -> None:
        frontend = self.frontend
        try:
            tenant = self._door.tenant_of(self.request, self.dialect.key_header)
            with ExitStack() as stack:
                with frontend.noting_refusals(self.request_id, tenant):
                    frontend.check_admission()
                    self.account = stack.enter_context(frontend.budget.open(tenant))
                    await self._read_body()
                # All that `receive` can still say is that the client left.
                await first_of(answer(self), self._client_left())
        except ClientDisconnect:
            pass
        except WarmfleetError as error:
            await self._fail(error)
        except Exception:
            _log.exception("A request failed.", extra={"request_id": self.request_id})
            await self._fail(GenerationError("An internal error; see the gateway's log."))

    def hold_input(self, num_bytes: int) -> None:
        self.account.hold(num_bytes * (1 + self.dialect.body_copies))
        self._input_bytes += num_bytes

    async def json(self) -> Json:
        def read() -> Json:
            body = decode_object(self._body, max_values=MAX_JSON_VALUES)
            check_model(body.get("model"), self.frontend.models)
            return body

        return await self.parse(read)

    async def parse(self, work: Callable[[], _T]) -> _T:
        """For work that grows with the input."""
        with self.frontend.noting_refusals(self.request_id, self.tenant):
            is_quick = self._input_bytes <= SMALL_BYTES
            return await self.frontend.lanes.run(self.tenant, "parse", is_quick, work)

    async def shape(self, work: Callable[[bool], _T]) -> _T:
        """For work that grows with the reply. It is told whether that is large."""
        size = self.account.reply_bytes + self._input_bytes * self.dialect.body_copies
        is_large = size > _LARGE_BYTES
        lanes = self.frontend.lanes
        return await lanes.run(self.tenant, "reply", size <= SMALL_BYTES, lambda: work(is_large))

    async def respond(self, data: bytes) -> None:
        await self._respond(Response(data, media_type="application/json"))

    async def stream(self, data: bytes, last: bool = False) -> None:
        if data and not self._has_begun:
            await self._begin(200, _STREAM_HEADERS)
        await self._write(data, last)

    async def _read_body(self) -> None:
        size = int(self.request.headers.get("content-length", 0))
        body = bytearray()
        if size <= MAX_MESSAGE_BYTES:
            async for piece in self.request.stream():
                self.hold_input(len(piece))
                body += piece
                if (size := len(body)) > MAX_MESSAGE_BYTES:
                    break
        if size > MAX_MESSAGE_BYTES:
            raise TooLargeError("body", f"is larger than the limit of {MAX_MESSAGE_BYTES} bytes.")
        self._body = bytes(body)

    async def _client_left(self) -> None:
        await self.request.receive()

    async def _fail(self, error: WarmfleetError) -> None:
        if not self._has_begun:
            await self._respond(error_response(error, self.dialect))
        elif failure := self.failure:
            await self.stream(await self.shape(lambda _: failure(error)), last=True)

    async def _respond(self, response: Response) -> None:
        await self._begin(response.status_code, response.raw_headers)
        await self._write(response.body, last=True)

    async def _begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._has_begun = True
        headers = headers + [(name, self.request_id.encode()) for name in self.dialect.id_headers]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, data: bytes | memoryview, last: bool) -> None:
        for start in range(0, len(data), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            more = not last or end < len(data)
            piece = {"type": "http.response.body", "body": data[start:end], "more_body": more}
            await self._send(piece)


class ExchangeRoute:
    """An ASGI application, because a framework's handler does not hear its client leave."""

    def __init__(self, door: Door, dialect: type[Translation], answer: Handler) -> None:
        self._door = door
        self._dialect = dialect
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = HttpExchange(HttpRequest(scope, receive), send, self._door, self._dialect)
        await exchange.run(self._answer)

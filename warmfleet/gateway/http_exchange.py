"""Does what every HTTP route with a body needs: keys, limits, errors, and a client that leaves."""

import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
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
from warmfleet.dialects.json_body import Json, decode_object, encode, expect
from warmfleet.dialects.translation import Translation
from warmfleet.frontend.budget import Account
from warmfleet.frontend.prepare import is_request_id
from warmfleet.gateway.access import Keyring
from warmfleet.gateway.catalog import Catalog, CatalogEntry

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
    """Returns a response with `body` as its JSON."""
    return Response(encode(body), status, media_type="application/json")


def error_response(error: WarmfleetError, dialect: type[Translation]) -> Response:
    """Returns the response that reports `error` in the shape that `dialect` has for errors."""
    status, body = dialect.describe(error)
    response = json_response(body, status)
    if isinstance(error, OverloadedError):
        response.headers["retry-after"] = str(max(1, math.ceil(error.retry_after_s)))
    elif isinstance(error, AuthenticationError):
        response.headers["www-authenticate"] = "Bearer"
    return response


def request_id_of(request: HttpRequest) -> str:
    """Returns the request's id: the client's own, if that can go into a header and a log as is.

    The id is kept in the request's scope, so every call for one request returns the same.
    """
    given = request.headers.get("x-request-id", "")
    request_id = given if is_request_id(given) else new_request_id()
    return str(request.scope.setdefault("id", request_id))


@dataclass(frozen=True, slots=True)
class RouteContext:
    """Holds what all routes of a gateway share."""

    catalog: Catalog
    keyring: Keyring

    def tenant_of(self, request: HttpRequest, key_header: str | None = None) -> str:
        """Returns the tenant whose key is in `authorization`, or in the dialect's `key_header`."""
        bearer = request.headers.get("authorization")
        key = request.headers.get(key_header) if key_header else None
        with self.catalog.intake.noting_refusals(request_id_of(request)):
            if key:
                try:
                    return self.keyring.tenant(f"Bearer {key}")
                except AuthenticationError:
                    # A client that is set up for two services sends both headers, one not for us.
                    if bearer is None:
                        raise
            return self.keyring.tenant(bearer)


class HttpExchange:
    """Reads one request and writes its reply, and charges both to the tenant's `account`.

    `run` checks the key, admits the request and receives its body, and then calls the route's
    handler. The handler takes the body from `read_json`, and ends with `respond` or `stream`.
    """

    account: Account  # set before the handler is called
    model: CatalogEntry  # the one that the body names; set by `read_json`

    def __init__(
        self, request: HttpRequest, send: Send, context: RouteContext, dialect: type[Translation]
    ) -> None:
        self.request = request
        self.request_id = request_id_of(request)
        self.begun_s = time.monotonic()
        self.catalog = context.catalog
        self.dialect = dialect
        # Writes the event that ends a stream with an error, when the status has long been sent.
        self.failure_event: Callable[[WarmfleetError], bytes] | None = None
        self._context = context
        self._intake = context.catalog.intake
        self._send = send
        self._body = b""
        self._input_bytes = 0
        self._has_begun = False

    @property
    def tenant(self) -> str:
        """Returns the tenant whose key the request has."""
        return self.account.tenant

    async def run(self, handler: Handler) -> None:
        """Serves the request with `handler`, which is cancelled if the client leaves."""
        intake = self._intake
        try:
            tenant = self._context.tenant_of(self.request, self.dialect.key_header)
            with ExitStack() as stack:
                with intake.noting_refusals(self.request_id, tenant):
                    self.catalog.check_admission(tenant)
                    self.account = stack.enter_context(intake.budget.open(tenant))
                    await self._receive_body()
                await first_of(handler(self), self._wait_for_disconnect())
        except ClientDisconnect:
            pass
        except WarmfleetError as error:
            await self._fail(error)
        except Exception:
            _log.exception("A request failed.", extra={"request_id": self.request_id})
            await self._fail(GenerationError("An internal error; see the gateway's log."))

    def noting_refusals(self) -> AbstractContextManager[None]:
        """Counts and logs this request as refused if the block raises a refusal."""
        return self._intake.noting_refusals(self.request_id, self.tenant)

    def check_rates(self) -> None:
        """Refuses a tenant that is past a rate, before its request costs any parsing."""
        with self.noting_refusals():
            self.catalog.check_rates(self.tenant)

    def hold_input(self, num_bytes: int) -> None:
        """Charges input to the account, along with the copies of it that the reply may hold."""
        self.account.hold(num_bytes * (1 + self.dialect.body_copies))
        self._input_bytes += num_bytes

    async def read_json(self) -> Json:
        """Returns the body as a JSON object, and finds the `model` that it names."""

        def read() -> Json:
            body = decode_object(self._body, max_values=MAX_JSON_VALUES)
            name = body.get("model")
            self.model = self.catalog.find(None if name is None else expect("model", name, str))
            return body

        return await self.parse(read)

    async def parse(self, work: Callable[[], _T]) -> _T:
        """Runs work that grows with the input, off the event loop unless the input is small."""
        with self.noting_refusals():
            is_quick = self._input_bytes <= SMALL_BYTES
            return await self._intake.work_queues.run(self.tenant, "parse", is_quick, work)

    async def build_reply(self, work: Callable[[bool], _T]) -> _T:
        """Runs work that grows with the reply, off the event loop unless the reply is small.

        `work` is told whether the reply is large. It should then encode a part at a time, so that
        it does not hold the interpreter's lock for long.
        """
        size = self.account.reply_bytes + self._input_bytes * self.dialect.body_copies
        is_quick = size <= SMALL_BYTES
        is_large = size > _LARGE_BYTES
        return await self._intake.work_queues.run(
            self.tenant, "reply", is_quick, lambda: work(is_large)
        )

    async def build_off_loop(self, work: Callable[[], _T]) -> _T:
        """Runs work on a part of the reply that is known to be slow, off the event loop."""
        return await self._intake.work_queues.run(self.tenant, "reply", False, work)

    async def respond(self, data: bytes) -> None:
        """Sends `data`, which is JSON, as the whole reply."""
        await self._send_response(Response(data, media_type="application/json"))

    async def stream(self, data: bytes, is_last: bool = False) -> None:
        """Sends the next events of a stream. The status goes out with the first of them."""
        if data and not self._has_begun:
            await self._send_head(200, _STREAM_HEADERS)
        await self._send_body(data, is_last)

    async def _receive_body(self) -> None:
        if int(self.request.headers.get("content-length", 0)) > MAX_MESSAGE_BYTES:
            raise _body_too_large()
        body = bytearray()
        async for piece in self.request.stream():
            self.hold_input(len(piece))
            body += piece
            if len(body) > MAX_MESSAGE_BYTES:
                raise _body_too_large()
        self._body = bytes(body)

    async def _wait_for_disconnect(self) -> None:
        # Once the body is read, all that `receive` can still say is that the client left.
        await self.request.receive()

    async def _fail(self, error: WarmfleetError) -> None:
        failure_event = self.failure_event
        if not self._has_begun:
            await self._send_response(error_response(error, self.dialect))
        elif failure_event is not None:
            event = await self.build_reply(lambda _: failure_event(error))
            await self.stream(event, is_last=True)

    async def _send_response(self, response: Response) -> None:
        await self._send_head(response.status_code, response.raw_headers)
        await self._send_body(response.body, is_last=True)

    async def _send_head(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._has_begun = True
        headers = headers + [(name, self.request_id.encode()) for name in self.dialect.id_headers]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _send_body(self, data: bytes | memoryview, is_last: bool) -> None:
        for start in range(0, len(data), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            has_more = not is_last or end < len(data)
            piece = {"type": "http.response.body", "body": data[start:end], "more_body": has_more}
            await self._send(piece)


def _body_too_large() -> TooLargeError:
    return TooLargeError("body", f"is larger than the limit of {MAX_MESSAGE_BYTES} bytes.")


class ExchangeRoute:
    """Serves a route as a bare ASGI application: a framework's does not hear its client leave."""

    def __init__(self, context: RouteContext, dialect: type[Translation], handler: Handler) -> None:
        self._context = context
        self._dialect = dialect
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = HttpExchange(HttpRequest(scope, receive), send, self._context, self._dialect)
        await exchange.run(self._handler)

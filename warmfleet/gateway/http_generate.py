"""The routes that generate: from a body to a JSON answer or a stream of events."""

import asyncio
import functools
import logging
import math
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack, aclosing

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warmfleet.core.errors import (
    AuthenticationError,
    GenerationError,
    OverloadedError,
    TooLargeError,
    WarmfleetError,
)
from warmfleet.core.tasks import Tasks, first_of
from warmfleet.frontend.budget import Account
from warmfleet.frontend.frontend import Frontend
from warmfleet.frontend.generation import Generation
from warmfleet.frontend.limits import MAX_JSON_VALUES, MAX_MESSAGE_BYTES, SMALL_BYTES
from warmfleet.frontend.prepare import is_request_id
from warmfleet.frontend.request import new_request_id
from warmfleet.frontend.results import Chunk
from warmfleet.openai_api.calls import Call, Endpoint, check_model, parse_call
from warmfleet.openai_api.codec import decode_object, encode
from warmfleet.openai_api.errors import describe
from warmfleet.openai_api.responses import Reply

_log = logging.getLogger(__name__)

_PIECE_BYTES = 2**18  # A client must take so much of a reply within its timeout.
_LARGE_BYTES = 2**20
_DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def json_response(body: object, status: int = 200) -> Response:
    return Response(encode(body), status, media_type="application/json")


def error_response(error: WarmfleetError) -> Response:
    status, body = describe(error)
    response = json_response(body, status)
    if isinstance(error, OverloadedError):
        response.headers["retry-after"] = str(max(1, math.ceil(error.retry_after_s)))
    elif isinstance(error, AuthenticationError):
        response.headers["www-authenticate"] = "Bearer"
    return response


class GenerateRoute:
    """An ASGI application, because a framework's handler does not hear its client leave."""

    def __init__(
        self, endpoint: Endpoint, frontend: Frontend, tenant_of: Callable[[HttpRequest], str]
    ) -> None:
        self._endpoint = endpoint
        self._frontend = frontend
        self._tenant_of = tenant_of

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, frontend = _Exchange(HttpRequest(scope, receive), send), self._frontend
        try:
            tenant = self._tenant_of(exchange.request)
            with ExitStack() as stack:
                with frontend.noting_refusals(exchange.request_id, tenant):
                    frontend.check_admission()
                    account = stack.enter_context(frontend.budget.open(tenant))
                    body = await exchange.read_body(account)
                # All that `receive` can still say is that the client left.
                await first_of(self._answer(body, account, exchange), exchange.client_left())
        except ClientDisconnect:
            pass
        except WarmfleetError as error:
            await exchange.fail(error)
        except Exception:
            _log.exception("A request failed.", extra={"request_id": exchange.request_id})
            await exchange.fail(GenerationError("An internal error; see the gateway's log."))

    async def _parse(self, data: bytes, request_id: str, tenant: str) -> Call:
        def parse() -> Call:
            body = decode_object(data, max_values=MAX_JSON_VALUES)
            check_model(body.get("model"), [self._frontend.info.name])
            return parse_call(self._endpoint, body, request_id, tenant)

        with self._frontend.noting_refusals(request_id, tenant):
            return await self._frontend.lanes.run(tenant, "parse", len(data) <= SMALL_BYTES, parse)

    async def _answer(self, body: bytes, account: Account, exchange: "_Exchange") -> None:
        frontend = self._frontend
        call = await self._parse(body, exchange.request_id, account.tenant)
        aside = functools.partial(frontend.lanes.run, account.tenant, "reply")
        with call.naming_fields(), ExitStack() as running:
            started = await frontend.start_all(call.requests, account)
            generations = list(map(running.enter_context, started))
            prompts = [generation.prepared.tokens for generation in generations]
            reply = Reply(
                call, frontend.info.name, prompts, frontend.preparer.tokenizer.token_bytes
            )
            if not call.stream:
                results = [await generation.result() for generation in generations]
                is_quick = account.reply_bytes <= SMALL_BYTES
                is_large = account.reply_bytes > _LARGE_BYTES
                data = await aside(is_quick, lambda: encode(reply.whole(results), is_large))
                await exchange.respond(Response(data, media_type="application/json"))
                return

            def events(number: int, chunk: Chunk, is_large: bool) -> bytes:
                return _events(reply.events(number, chunk), is_large)

            await generations[0].started()  # A worker's refusal still gets its own status code.
            async with aclosing(_interleave(generations)) as chunks:
                async for number, chunk in chunks:
                    is_quick = reply.is_quick(number, chunk)
                    work = functools.partial(events, number, chunk, not is_quick)
                    await exchange.stream(await aside(is_quick, work))
            await exchange.stream(_DONE, last=True)


def request_id_of(request: HttpRequest) -> str:
    """The client's own, if it can go into a header and a log as it is."""
    given = request.headers.get("x-request-id", "")
    return str(request.scope.setdefault("id", given if is_request_id(given) else new_request_id()))


class _Exchange:
    """One request's two directions."""

    def __init__(self, request: HttpRequest, send: Send) -> None:
        self.request = request
        self.request_id = request_id_of(request)
        self._send = send
        self._has_begun = False

    async def read_body(self, account: Account) -> bytes:
        size = int(self.request.headers.get("content-length", 0))
        body = bytearray()
        if size <= MAX_MESSAGE_BYTES:
            async for piece in self.request.stream():
                account.hold(len(piece))
                body += piece
                if (size := len(body)) > MAX_MESSAGE_BYTES:
                    break
        if size > MAX_MESSAGE_BYTES:
            raise TooLargeError("body", f"is larger than the limit of {MAX_MESSAGE_BYTES} bytes.")
        return bytes(body)

    async def client_left(self) -> None:
        await self.request.receive()

    async def respond(self, response: Response) -> None:
        await self._begin(response.status_code, response.raw_headers)
        await self._write(response.body, last=True)

    async def stream(self, data: bytes, last: bool = False) -> None:
        if not self._has_begun:
            await self._begin(200, _STREAM_HEADERS)
        await self._write(data, last)

    async def fail(self, error: WarmfleetError) -> None:
        if self._has_begun:
            await self.stream(_events([describe(error)[1]]) + _DONE, last=True)
        else:
            await self.respond(error_response(error))

    async def _begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._has_begun = True
        headers = [*headers, (b"x-request-id", self.request_id.encode())]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, data: bytes | memoryview, last: bool) -> None:
        for start in range(0, len(data), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            more = not last or end < len(data)
            piece = {"type": "http.response.body", "body": data[start:end], "more_body": more}
            await self._send(piece)


def _events(events: Sequence[object], is_large: bool = False) -> bytes:
    return b"".join(b"data: %b\n\n" % encode(event, is_large) for event in events)


async def _interleave(generations: list[Generation]) -> AsyncGenerator[tuple[int, Chunk]]:
    """Each chunk as it comes, with the number of its prompt."""
    if len(generations) == 1:
        async for chunk in generations[0]:
            yield 0, chunk
        return
    news: asyncio.Queue[tuple[int, Chunk] | Exception | None] = asyncio.Queue(maxsize=1)

    async def forward(number: int, generation: Generation) -> None:
        try:
            async for chunk in generation:
                await news.put((number, chunk))
            await news.put(None)
        except Exception as error:
            await news.put(error)

    tasks = Tasks()
    try:
        for number, generation in enumerate(generations):
            tasks.start(forward(number, generation))
        for _ in generations:
            while (item := await news.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        await tasks.close()

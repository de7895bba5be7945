"""The routes that generate: from a body to a JSON answer or a stream of events."""

import asyncio
import logging
import math
import re
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack, aclosing
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warmfleet.core.errors import (
    AuthenticationError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    WarmfleetError,
)
from warmfleet.core.tasks import Tasks, first_of
from warmfleet.frontend.frontend import Frontend
from warmfleet.frontend.generation import Generation
from warmfleet.frontend.limits import MAX_MESSAGE_BYTES
from warmfleet.frontend.request import new_request_id
from warmfleet.frontend.results import Chunk
from warmfleet.messages.generation import Priority
from warmfleet.openai_api.calls import Call, Endpoint, check_model, parse_call
from warmfleet.openai_api.codec import decode_object, encode
from warmfleet.openai_api.errors import TooLargeError, describe
from warmfleet.openai_api.responses import Reply

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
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
        exchange = _Exchange(HttpRequest(scope, receive), send)
        try:
            call = await self._read_call(exchange)
            # The body has been read, so all that `receive` can still say is that the client left.
            await first_of(self._answer(call, exchange), exchange.client_left())
        except ClientDisconnect:
            pass
        except WarmfleetError as error:
            await exchange.fail(error)
        except Exception:
            _log.exception("A request failed.", extra={"request_id": exchange.request_id})
            await exchange.fail(GenerationError("An internal error; see the gateway's log."))

    async def _read_call(self, exchange: "_Exchange") -> Call:
        tenant = self._tenant_of(exchange.request)
        self._frontend.check_admission(Priority.ONLINE)
        try:
            body = decode_object(await exchange.read_body())
            check_model(body.get("model"), [self._frontend.info.name])
            return parse_call(self._endpoint, body, exchange.request_id, tenant)
        except InvalidRequestError as error:
            too_large = isinstance(error, TooLargeError)
            self._frontend.note_refusal("too_large" if too_large else "invalid")
            raise

    async def _answer(self, call: Call, exchange: "_Exchange") -> None:
        frontend = self._frontend
        with call.naming_fields(), ExitStack() as running:
            generations = [running.enter_context(await frontend.start(r)) for r in call.requests]
            prompts = [generation.prepared.tokens for generation in generations]
            reply = Reply(
                call, frontend.info.name, prompts, frontend.preparer.tokenizer.token_bytes
            )
            if not call.stream:
                results = [await generation.result() for generation in generations]
                is_large = (call.params.logprobs, call.params.prompt_logprobs) != (None, None)
                body = await _aside(is_large, reply.whole, results)
                await exchange.respond(json_response(body))
                return
            await generations[0].started()  # A worker's refusal still gets its own status code.
            async with aclosing(_interleave(generations)) as chunks:
                async for number, chunk in chunks:
                    is_large = chunk.prompt_logprobs is not None
                    await exchange.send_events(await _aside(is_large, reply.events, number, chunk))
            await exchange.send_events([], last=True)


class _Exchange:
    """One request's two directions."""

    def __init__(self, request: HttpRequest, send: Send) -> None:
        self.request = request
        given = request.headers.get("x-request-id", "")
        self.request_id = given if _REQUEST_ID.fullmatch(given) else new_request_id()
        self._send = send
        self._streaming = False

    async def read_body(self) -> bytes:
        size = int(self.request.headers.get("content-length", 0))
        pieces = []
        if size <= MAX_MESSAGE_BYTES:
            size = 0
            async for piece in self.request.stream():
                pieces.append(piece)
                if (size := size + len(piece)) > MAX_MESSAGE_BYTES:
                    break
        if size > MAX_MESSAGE_BYTES:
            raise TooLargeError("body", f"is larger than the limit of {MAX_MESSAGE_BYTES} bytes.")
        return b"".join(pieces)

    async def client_left(self) -> None:
        await self.request.receive()

    async def respond(self, response: Response) -> None:
        response.headers["x-request-id"] = self.request_id
        await response(self.request.scope, self.request.receive, self._send)

    async def send_events(self, events: Sequence[object], last: bool = False) -> None:
        if not self._streaming:
            self._streaming = True
            headers = [*_STREAM_HEADERS, (b"x-request-id", self.request_id.encode())]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        data = b"".join(b"data: %b\n\n" % encode(event) for event in events)
        data += b"data: [DONE]\n\n" if last else b""
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def fail(self, error: WarmfleetError) -> None:
        if self._streaming:
            await self.send_events([describe(error)[1]], last=True)
        else:
            await self.respond(error_response(error))


async def _aside(is_large: bool, work: Callable[..., _T], *arguments: object) -> _T:
    """Shaping a long run of log-probabilities on the loop would hold up every other stream."""
    return await asyncio.to_thread(work, *arguments) if is_large else work(*arguments)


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

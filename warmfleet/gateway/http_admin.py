"""What every admin route of HTTP shares: the admin key, its line in the log, and strict reading.

Elsewhere a parameter that changes nothing may be ignored. Here it never is: whoever sends
`cache_salt` to a reset expects it to spare everybody else.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import Response

from warmfleet.core.errors import InvalidRequestError, TooLargeError
from warmfleet.dialects.json_body import Json, decode_object
from warmfleet.gateway.access import Keyring
from warmfleet.gateway.audit import Caller, audited
from warmfleet.gateway.http_exchange import json_response

_MAX_BODY_BYTES = 1 << 16
_MAX_NAME_CHARS = 100
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True, slots=True)
class AdminRequest:
    """A request whose key was accepted, and that has only parameters that its route knows."""

    caller: Caller
    query: list[tuple[str, str]]
    body: Json  # without its nulls
    details: dict[str, object]  # for the route to fill; they go into the log


@dataclass(frozen=True, slots=True)
class AdminRoute:
    """One admin route. `query` and `body` give each parameter that it takes a JSON schema."""

    path: str
    action: str  # its name in the log
    summary: str
    answer: Callable[[AdminRequest], Awaitable[Response]]
    query: Mapping[str, Json] = field(default_factory=dict)
    body: Mapping[str, Json] = field(default_factory=dict)

    async def serve(self, keyring: Keyring, request: Request) -> Response:
        tenant = keyring.check_admin(request.headers.get("authorization"))
        caller = Caller.of_http(request, tenant)
        with audited(self.action, caller) as details:
            query = request.query_params.multi_items()
            for name, _ in query:
                if name not in self.query:
                    raise _unknown(name, "this route's query")
            body = await _read_body(request)
            for name in body:
                if name not in self.body:
                    raise _unknown(name, "this route's body")
            given = {name: value for name, value in body.items() if value is not None}
            return await self.answer(AdminRequest(caller, query, given, details))


# vLLM's parameters of a reset. Each is taken only at the value that says what a reset does here.
_RESET_FLAGS = {
    "reset_running_requests": (False, "running requests always go on"),
    "reset_external": (True, "a reset always empties every tier, the disk too"),
}


def reset_route(reset_cache: Callable[[], Awaitable[None]]) -> AdminRoute:
    async def answer(request: AdminRequest) -> Response:
        for name, word in request.query:
            expected, cause = _RESET_FLAGS[name]
            if _BOOLEANS.get(word.lower()) is not expected:
                problem = f"can only be {str(expected).lower()}, because {cause}."
                raise InvalidRequestError(name, problem)
        await reset_cache()
        return json_response({"success": True})

    query = {name: {"const": value} for name, (value, _) in _RESET_FLAGS.items()}
    summary = "Empties the prefix cache of every tenant, in every tier."
    return AdminRoute("/reset_prefix_cache", "reset_cache", summary, answer, query)


async def _read_body(request: Request) -> Json:
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > _MAX_BODY_BYTES:
            raise TooLargeError("body", f"is larger than the limit of {_MAX_BODY_BYTES} bytes.")
    if not data.strip():
        return {}
    try:
        return decode_object(bytes(data))
    except InvalidRequestError:
        # `curl -d cache_salt=a` sends a form, whose parameter can be named too.
        for name, _ in parse_qsl(data.decode(errors="replace"))[:1]:
            if name.isidentifier():
                problem = "is in a form, but a body must be JSON; nothing was done."
                raise InvalidRequestError(name[:_MAX_NAME_CHARS], problem) from None
        raise


def _unknown(name: str, place: str) -> InvalidRequestError:
    problem = f"there is no such parameter in {place}; nothing was done."
    return InvalidRequestError(name[:_MAX_NAME_CHARS], problem)

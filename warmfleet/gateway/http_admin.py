"""The admin routes of HTTP, which check the admin key, read strictly, and call `Admin`.

Other routes may ignore a parameter that changes nothing. These never do: whoever sends
`cache_salt` to a reset expects it to spare everybody else.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from warmfleet.api import checks
from warmfleet.core.errors import InvalidRequestError, TooLargeError
from warmfleet.dialects.json_body import Json, decode_object
from warmfleet.gateway import admin_across
from warmfleet.gateway.access import Keyring
from warmfleet.gateway.admin import AdminAction, Caller, reading_call
from warmfleet.gateway.catalog import Catalog
from warmfleet.gateway.http_exchange import json_response, request_id_of
from warmfleet.wire.channels import join_address

# Makes a change whose parameters have been checked, and returns the response.
_Change: TypeAlias = Callable[[Catalog, Caller], Awaitable[Response]]
_Query: TypeAlias = list[tuple[str, str]]

_MAX_BODY_BYTES = 1 << 16
_MAX_NAME_CHARS = 100
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}

# vLLM's parameters of a reset. Each is taken only at the value that says what a reset does here.
_RESET_FLAGS = {
    "reset_running_requests": (False, "running requests always go on"),
    "reset_external": (True, "a reset always empties every tier, the disk too"),
}


@dataclass(frozen=True, slots=True)
class AdminRoute:
    """Describes and serves one admin route. `query` and `body` give each parameter's schema."""

    path: str
    action: AdminAction
    summary: str
    read: Callable[[_Query, Json, Keyring], _Change]  # checks the values of the query and the body
    query: Mapping[str, Json] = field(default_factory=dict)
    body: Mapping[str, Json] = field(default_factory=dict)
    takes_api_key: bool = False  # A tenant may call it too, for what is its own.

    async def serve(self, catalog: Catalog, keyring: Keyring, request: Request) -> Response:
        """Answers a request to this route."""
        check_key = keyring.tenant_or_admin if self.takes_api_key else keyring.check_admin
        tenant = check_key(request.headers.get("authorization"))
        address = join_address(*request.client) if request.client else ""
        caller = Caller(tenant, "http", address=address, request_id=request_id_of(request))
        with reading_call(self.action, caller):
            change = await self._read_change(request, keyring)
        return await change(catalog, caller)

    async def _read_change(self, request: Request, keyring: Keyring) -> _Change:
        query = request.query_params.multi_items()
        for name, _ in query:
            if name not in self.query:
                raise _unknown_parameter(name, "this route's query")
        body = await _read_body(request)
        for name in body:
            if name not in self.body:
                raise _unknown_parameter(name, "this route's body")
        return self.read(query, body, keyring)


def _read_reset(query: _Query, body: Json, keyring: Keyring) -> _Change:
    for name, word in query:
        expected, cause = _RESET_FLAGS[name]
        if _BOOLEANS.get(word.lower()) is not expected:
            problem = f"can only be {str(expected).lower()}, because {cause}."
            raise InvalidRequestError(name, problem)

    async def reset(catalog: Catalog, caller: Caller) -> Response:
        await admin_across.reset_cache(catalog, caller)
        return json_response({"success": True})

    return reset


def _read_load(query: _Query, body: Json, keyring: Keyring) -> _Change:
    name = checks.text("lora_name", body.get("lora_name"))
    source = checks.text("lora_path", body.get("lora_path"))
    load_inplace = checks.flag("load_inplace", _given(body, "load_inplace", False))
    model = checks.text("model", _given(body, "model", ""))
    if body.get("is_3d_lora_weight"):
        raise InvalidRequestError("is_3d_lora_weight", "is not implemented.")

    async def load(catalog: Catalog, caller: Caller) -> Response:
        await catalog.fleet_of(model).admin.load_adapter(caller, name, source, load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    return load


def _read_unload(query: _Query, body: Json, keyring: Keyring) -> _Change:
    name = checks.text("lora_name", body.get("lora_name"))

    async def unload(catalog: Catalog, caller: Caller) -> Response:
        await admin_across.unload_adapter(catalog, caller, name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return unload


def _read_forget(query: _Query, body: Json, keyring: Keyring) -> _Change:
    # A null is refused too: a client's unset variable must not turn one salt into a whole tenant.
    salt = checks.text("cache_salt", body["cache_salt"]) if "cache_salt" in body else None
    tenant = keyring.resolve(checks.text("tenant", body["tenant"])) if "tenant" in body else None

    async def forget(catalog: Catalog, caller: Caller) -> Response:
        counts = await admin_across.forget(catalog, caller, tenant, salt)
        return json_response({"forgotten": counts})

    return forget


def _given(body: Json, name: str, default: object) -> object:
    """Returns a parameter of the body, or `default` if it is absent or null."""
    value = body.get(name)
    return default if value is None else value


ADMIN_ROUTES = (
    AdminRoute(
        path="/v1/cache/forget",
        action="forget",
        summary="Deletes all that is held of the caller's tenant, or of one of its salts.",
        read=_read_forget,
        body={"cache_salt": {"type": "string"}, "tenant": {"type": "string"}},
        takes_api_key=True,
    ),
    AdminRoute(
        path="/reset_prefix_cache",
        action="reset_cache",
        summary="Empties the prefix cache of every tenant, in every tier.",
        read=_read_reset,
        query={name: {"const": value} for name, (value, _) in _RESET_FLAGS.items()},
    ),
    AdminRoute(
        path="/v1/load_lora_adapter",
        action="load_adapter",
        summary="Loads a LoRA adapter on every worker.",
        read=_read_load,
        body={
            "lora_name": {"type": "string"},
            "lora_path": {"type": "string"},
            "load_inplace": {"type": "boolean"},
            "model": {"type": "string"},
            "is_3d_lora_weight": {"const": False},  # vLLM's, at its default
        },
    ),
    AdminRoute(
        path="/v1/unload_lora_adapter",
        action="unload_adapter",
        summary="Unloads a LoRA adapter.",
        read=_read_unload,
        # vLLM's clients also send the last two. The name alone says which adapter is meant.
        body={
            "lora_name": {"type": "string"},
            "lora_int_id": {"type": "integer"},
            "lora_path": {"type": "string"},
        },
    ),
)


async def _read_body(request: Request) -> Json:
    """Returns the request's JSON object, which is empty if it has no body."""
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
        form = parse_qsl(data.decode(errors="replace"))
        first_name = form[0][0] if form else ""
        if first_name.isidentifier():
            problem = "is in a form, but a body must be JSON; nothing was done."
            raise InvalidRequestError(first_name[:_MAX_NAME_CHARS], problem) from None
        raise


def _unknown_parameter(name: str, place: str) -> InvalidRequestError:
    problem = f"there is no such parameter in {place}; nothing was done."
    return InvalidRequestError(name[:_MAX_NAME_CHARS], problem)

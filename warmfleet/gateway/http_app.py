"""The gateway's HTTP routes."""

import functools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.routing import Route

from warmfleet.controller.store.link import StoreLink
from warmfleet.core.errors import UnavailableError, WarmfleetError
from warmfleet.core.options import GatewayOptions
from warmfleet.dialects import DIALECTS, ChatTranslation, MessagesTranslation, ResponsesTranslation
from warmfleet.dialects.chat_body import check_model
from warmfleet.dialects.chat_reply import model_card
from warmfleet.dialects.errors import error_body
from warmfleet.dialects.json_body import Json
from warmfleet.dialects.translation import Translation
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.access import Keyring
from warmfleet.gateway.http_admin import reset_route
from warmfleet.gateway.http_exchange import (
    Door,
    ExchangeRoute,
    Handler,
    error_response,
    json_response,
)
from warmfleet.gateway.http_generate import generate, look_up
from warmfleet.gateway.http_middleware import middleware_for
from warmfleet.gateway.http_openapi import describe_routes
from warmfleet.gateway.http_responses import responses_routes
from warmfleet.gateway.http_tokens import count_tokens, describe_tokenizer, detokenize, tokenize
from warmfleet.gateway.lora_routes import AdapterAdmin


@dataclass(frozen=True, slots=True)
class FleetAccess:
    """What the routes need of a fleet, besides generation."""

    is_ready: Callable[[], bool]
    render_metrics: Callable[[], Awaitable[bytes]]  # in Prometheus's text format
    reset_cache: Callable[[], Awaitable[None]]
    store: StoreLink


def create_app(
    frontend: Frontend, options: GatewayOptions, fleet: FleetAccess, keyring: Keyring | None = None
) -> FastAPI:
    """Builds every route. Without a `keyring`, the keys of `options` stay for good."""
    app = FastAPI(
        openapi_url=None,  # FastAPI's documentation pages would load scripts from other hosts.
        exception_handlers=dict.fromkeys(_HANDLED, _on_error),
        middleware=middleware_for(options),
    )
    door = Door(frontend, keyring or Keyring(options))
    now = int(time.time())
    release = {"version": version("warmfleet")}

    def add(path: str, dialect: type[Translation], answer: Handler, *methods: str) -> None:
        route = ExchangeRoute(door, dialect, answer)
        app.router.routes.append(Route(path, route, methods=methods or ["POST"]))

    for path, dialect in DIALECTS.items():
        add(path, dialect, functools.partial(generate, fleet.store))
    # These come first, or `compact` would be taken for the key of a stored response.
    app.router.routes.extend(responses_routes(door, fleet.store, options.allowed_origins))
    stored = functools.partial(look_up, fleet.store)
    add("/v1/responses/{key}", ResponsesTranslation, stored, "GET", "DELETE")
    add("/v1/messages/count_tokens", MessagesTranslation, count_tokens)
    add("/tokenize", ChatTranslation, tokenize)
    add("/detokenize", ChatTranslation, detokenize)

    admin_routes = [reset_route(fleet.reset_cache), *AdapterAdmin(frontend, options).http_routes()]
    for admin_route in admin_routes:
        app.add_route(
            admin_route.path, functools.partial(admin_route.serve, door.keyring), ["POST"]
        )

    def card(name: str) -> Json:
        parent = None if name in frontend.models.own_names else frontend.info.name
        return model_card(name, frontend.info.max_model_len, now, parent)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        door.tenant_of(request)
        return json_response({"object": "list", "data": list(map(card, frontend.models))})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        door.tenant_of(request)
        check_model(name, frontend.models)
        return json_response(card(name or frontend.info.name))

    @app.get("/tokenizer_info")
    async def tokenizer_info(request: Request) -> Response:
        door.tenant_of(request)
        return json_response(describe_tokenizer(frontend))

    @functools.cache
    def document() -> Json:
        return describe_routes(app.routes, admin_routes, release["version"], options.root_path)

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(document())

    @app.get("/version")
    async def get_version() -> Response:
        return json_response(release)

    @app.api_route("/ping", methods=["GET", "HEAD", "POST"])
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if frontend.draining:
            raise UnavailableError("The gateway is draining.")
        if not fleet.is_ready():
            raise UnavailableError("No worker is ready.")
        return json_response({"status": "ready"})

    @app.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return json_response({"status": "live"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await fleet.render_metrics(), media_type=CONTENT_TYPE_LATEST)

    return app


_HANDLED = (WarmfleetError, HTTPException, Exception)


async def _on_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    route_path = path.removeprefix(request.scope.get("root_path", ""))
    dialect = DIALECTS.get("/".join(route_path.split("/")[:3]), ChatTranslation)
    if isinstance(error, WarmfleetError):
        return error_response(error, dialect)
    if not isinstance(error, HTTPException):
        return error_response(WarmfleetError("An internal error; see the gateway's log."), dialect)
    status, code = error.status_code, error.detail.lower().replace(" ", "_")
    body = error_body(status, code, f"{error.detail}: {request.method} {path[:200]}")
    response = json_response(dialect.reshape(status, body), status)
    response.headers.update(error.headers or {})
    return response

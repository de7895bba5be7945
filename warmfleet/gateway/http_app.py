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

from warmfleet.core.errors import UnavailableError, WarmfleetError
from warmfleet.core.options import GatewayOptions
from warmfleet.dialects import DIALECTS, ChatTranslation, MessagesTranslation, ResponsesTranslation
from warmfleet.dialects.translation import Translation
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.adapters import AdapterAdmin
from warmfleet.gateway.auth import Keyring
from warmfleet.gateway.http_exchange import (
    Door,
    ExchangeRoute,
    Handler,
    error_response,
    json_response,
)
from warmfleet.gateway.http_generate import generate, look_up
from warmfleet.gateway.http_tokens import count_tokens, detokenize, tokenize
from warmfleet.openai_api.calls import check_model
from warmfleet.openai_api.codec import Json
from warmfleet.openai_api.errors import error_body
from warmfleet.openai_api.responses import model_card
from warmfleet.store.link import StoreLink


@dataclass(frozen=True, slots=True)
class FleetAccess:
    """What the routes need of a fleet, besides generation."""

    is_ready: Callable[[], bool]
    render_metrics: Callable[[], Awaitable[bytes]]  # in Prometheus's text format
    reset_cache: Callable[[], Awaitable[None]]
    store: StoreLink


def create_app(frontend: Frontend, options: GatewayOptions, fleet: FleetAccess) -> FastAPI:
    # FastAPI's documentation pages would load their scripts from other hosts.
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(_HANDLED, _on_error))
    door, now = Door(frontend, Keyring(options)), int(time.time())
    adapters = AdapterAdmin(frontend, door.keyring, options)
    release = {"version": version("warmfleet")}

    def add(path: str, dialect: type[Translation], answer: Handler, *methods: str) -> None:
        route = ExchangeRoute(door, dialect, answer)
        app.router.routes.append(Route(path, route, methods=methods or ["POST"]))

    for path, dialect in DIALECTS.items():
        add(path, dialect, functools.partial(generate, fleet.store))
    stored = functools.partial(look_up, fleet.store)
    add("/v1/responses/{key}", ResponsesTranslation, stored, "GET", "DELETE")
    add("/v1/messages/count_tokens", MessagesTranslation, count_tokens)
    add("/tokenize", ChatTranslation, tokenize)
    add("/detokenize", ChatTranslation, detokenize)

    app.add_route("/v1/load_lora_adapter", adapters.load_over_http, ["POST"])
    app.add_route("/v1/unload_lora_adapter", adapters.unload_over_http, ["POST"])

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

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        door.keyring.check_admin(request.headers.get("authorization"))
        await fleet.reset_cache()
        return json_response({"success": True})

    @app.get("/version")
    async def get_version() -> Response:
        return json_response(release)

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
    dialect = DIALECTS.get("/".join(path.split("/")[:3]), ChatTranslation)
    if isinstance(error, WarmfleetError):
        return error_response(error, dialect)
    if not isinstance(error, HTTPException):
        return error_response(WarmfleetError("An internal error; see the gateway's log."), dialect)
    status, code = error.status_code, error.detail.lower().replace(" ", "_")
    body = error_body(status, code, f"{error.detail}: {request.method} {path[:200]}")
    response = json_response(dialect.reshape(status, body), status)
    response.headers.update(error.headers or {})
    return response

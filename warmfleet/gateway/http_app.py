"""Builds a gateway's HTTP application: its table of routes, and the middleware around them."""

import functools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmfleet.core.errors import AuthenticationError, UnavailableError, WarmfleetError
from warmfleet.core.options import GatewayOptions
from warmfleet.dialects import DIALECTS, ChatTranslation, MessagesTranslation, ResponsesTranslation
from warmfleet.dialects.chat_reply import model_card
from warmfleet.dialects.compaction import CompactionTranslation
from warmfleet.dialects.errors import error_body
from warmfleet.dialects.json_body import Json
from warmfleet.dialects.translation import Translation
from warmfleet.gateway import http_inference
from warmfleet.gateway.catalog import CatalogEntry
from warmfleet.gateway.console.routes import console_routes
from warmfleet.gateway.http_admin import ADMIN_ROUTES
from warmfleet.gateway.http_exchange import (
    ExchangeRoute,
    Handler,
    RouteContext,
    error_response,
    json_response,
    request_id_of,
)
from warmfleet.gateway.http_openapi import describe_routes
from warmfleet.gateway.http_websocket import ResponsesSocketRoute

_MAX_QUOTED_PATH_CHARS = 200


@dataclass(frozen=True, slots=True)
class Probes:
    """Answers what balancers and Prometheus ask of a gateway."""

    is_ready: Callable[[], bool]
    render_metrics: Callable[[bool], Awaitable[bytes]]  # is told whether to name tenants


def build_app(context: RouteContext, probes: Probes, options: GatewayOptions) -> FastAPI:
    """Returns the ASGI application with every HTTP route."""
    app = FastAPI(
        openapi_url=None,  # FastAPI's documentation pages would load scripts from other hosts.
        exception_handlers=dict.fromkeys((WarmfleetError, HTTPException, Exception), _on_error),
        middleware=_middleware_for(options),
    )
    _add_inference_routes(app, context, options)
    for route in ADMIN_ROUTES:
        serve = functools.partial(route.serve, context.catalog, context.keyring)
        app.add_route(route.path, serve, ["POST"])
    _add_catalog_routes(app, context)
    app.router.routes.extend(console_routes(context.catalog, context.keyring))
    _add_keyless_routes(app, context, probes, options)
    return app


def _add_inference_routes(app: FastAPI, context: RouteContext, options: GatewayOptions) -> None:
    def add(path: str, dialect: type[Translation], handler: Handler, *methods: str) -> None:
        endpoint = ExchangeRoute(context, dialect, handler)
        app.router.routes.append(Route(path, endpoint, methods=methods or ["POST"]))

    for path, dialect in DIALECTS.items():
        add(path, dialect, http_inference.generate)
    add(CompactionTranslation.path, CompactionTranslation, http_inference.generate)
    add("/v1/responses/input_tokens", ResponsesTranslation, http_inference.count_response_tokens)
    socket_route = ResponsesSocketRoute(context, options.allowed_origins)
    app.router.routes.append(WebSocketRoute(ResponsesTranslation.path, socket_route))
    # This comes after the others below /v1/responses, or `compact` would be taken for a key.
    stored = http_inference.get_or_delete_response
    add("/v1/responses/{key}", ResponsesTranslation, stored, "GET", "DELETE")
    add("/v1/messages/count_tokens", MessagesTranslation, http_inference.count_message_tokens)
    add("/tokenize", ChatTranslation, http_inference.tokenize)
    add("/detokenize", ChatTranslation, http_inference.detokenize)


def _add_catalog_routes(app: FastAPI, context: RouteContext) -> None:
    """Adds the routes that describe models. Each calls `tenant_of` only to check the key."""
    catalog = context.catalog
    started_at = int(time.time())

    def card(name: str) -> Json:
        model = catalog.find(name)
        return model_card(model.name, model.frontend.info.max_model_len, started_at, model.parent)

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        context.tenant_of(request)
        return json_response({"object": "list", "data": [card(name) for name in catalog]})

    @app.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> Response:
        context.tenant_of(request)
        return json_response(card(name))

    @app.get("/tokenizer_info")
    async def tokenizer_info(request: Request, model: str = "") -> Response:
        context.tenant_of(request)
        return json_response(_describe_tokenizer(catalog.find(model)))


def _describe_tokenizer(model: CatalogEntry) -> Json:
    """Returns vLLM's `/tokenizer_info`, from which lm-eval learns the tokens that end a text."""
    template = model.frontend.preparer.template
    # A client may look for a name before it asks whether the model has such a token.
    special_tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"))
    return {
        **special_tokens,
        **template.special_tokens,
        "tokenizer_class": "TokenizersBackend",  # in transformers, of every tokenizer that we run
        "model_max_length": model.frontend.info.max_model_len,
        "chat_template": template.source,
    }


def _add_keyless_routes(
    app: FastAPI, context: RouteContext, probes: Probes, options: GatewayOptions
) -> None:
    release = version("warmfleet")

    @functools.cache
    def document() -> Json:
        return describe_routes(app.routes, release, options.root_path)

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(document())

    @app.get("/version")
    async def get_version() -> Response:
        return json_response({"version": release})

    @app.api_route("/ping", methods=["GET", "HEAD", "POST"])
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if context.catalog.draining:
            raise UnavailableError("The gateway is draining.")
        if not probes.is_ready():
            raise UnavailableError("No worker is ready.")
        return json_response({"status": "ready"})

    @app.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return json_response({"status": "live"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        # Any scrape gets the figures, but only the operator learns who the tenants are.
        try:
            context.keyring.check_admin(request.headers.get("authorization"))
            shows_tenants = True
        except AuthenticationError:
            shows_tenants = False
        return Response(await probes.render_metrics(shows_tenants), media_type=CONTENT_TYPE_LATEST)


async def _on_error(request: Request, error: Exception) -> Response:
    """Reports an error that no `HttpExchange` has caught, such as a 404, in its path's dialect."""
    path = request.scope["path"]
    route_path = path.removeprefix(request.scope.get("root_path", ""))
    first_two_segments = "/".join(route_path.split("/")[:3])  # such as /v1/messages
    dialect = DIALECTS.get(first_two_segments, ChatTranslation)
    if isinstance(error, WarmfleetError):
        return error_response(error, dialect)
    if not isinstance(error, HTTPException):
        return error_response(WarmfleetError("An internal error; see the gateway's log."), dialect)
    status = error.status_code
    code = error.detail.lower().replace(" ", "_")
    message = f"{error.detail}: {request.method} {path[:_MAX_QUOTED_PATH_CHARS]}"
    response = json_response(dialect.reshape(status, error_body(status, code, message)), status)
    response.headers.update(error.headers or {})
    return response


def _middleware_for(options: GatewayOptions) -> list[Middleware]:
    """Returns what the options turn on: none by default, so that chunks pass no further call."""
    middleware = []
    if options.root_path:
        middleware.append(Middleware(_RootPath, options.root_path))
    if options.enable_request_id_headers:
        middleware.append(Middleware(_RequestIdHeader))
    if options.allowed_origins:
        cors = Middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )
        middleware.append(cors)
    return middleware


class _RootPath:
    """Has the router skip the root path where a request's path starts with it.

    uvicorn's own option puts it before every path, which suits only a proxy that strips it.
    """

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(f"{self._root_path}/"):
            scope["root_path"] = self._root_path
        await self._app(scope, receive, send)


class _RequestIdHeader:
    """Puts `X-Request-Id` on every response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request_id = request_id_of(Request(scope))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        await self._app(scope, receive, send_with_id)

"""The gateway's HTTP routes."""

import time
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.routing import Route

from warmfleet.core.errors import UnavailableError, WarmfleetError
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.auth import Keyring
from warmfleet.gateway.http_generate import (
    GenerateRoute,
    error_response,
    json_response,
    request_id_of,
)
from warmfleet.openai_api.calls import CHAT, COMPLETIONS, check_model
from warmfleet.openai_api.errors import error_body
from warmfleet.openai_api.responses import model_card


def create_app(
    frontend: Frontend,
    keyring: Keyring,
    is_ready: Callable[[], bool],
    render_metrics: Callable[[], Awaitable[bytes]],
) -> FastAPI:
    # FastAPI's documentation pages would load their scripts from other hosts.
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(_HANDLED, _on_error))
    card = model_card(frontend.info.name, frontend.info.max_model_len, int(time.time()))

    def tenant_of(request: Request) -> str:
        with frontend.noting_refusals(request_id_of(request)):
            return keyring.tenant(request.headers.get("authorization"))

    for endpoint in (COMPLETIONS, CHAT):
        route = GenerateRoute(endpoint, frontend, tenant_of)
        app.router.routes.append(Route(endpoint, route, methods=["POST"]))

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        tenant_of(request)
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        tenant_of(request)
        check_model(name, [frontend.info.name])
        return json_response(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if frontend.draining:
            raise UnavailableError("The gateway is draining.")
        if not is_ready():
            raise UnavailableError("No worker is ready.")
        return json_response({"status": "ready"})

    @app.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return json_response({"status": "live"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await render_metrics(), media_type=CONTENT_TYPE_LATEST)

    return app


_HANDLED = (WarmfleetError, HTTPException, Exception)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, WarmfleetError):
        return error_response(error)
    if not isinstance(error, HTTPException):
        return error_response(WarmfleetError("An internal error; see the gateway's log."))
    status, code = error.status_code, error.detail.lower().replace(" ", "_")
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    response = json_response(error_body(status, code, message), status)
    response.headers.update(error.headers or {})
    return response

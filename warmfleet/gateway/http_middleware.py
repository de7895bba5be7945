"""What options turn on for every HTTP route: a root path, the request's id, and CORS."""

from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmfleet.core.options import GatewayOptions
from warmfleet.gateway.http_exchange import request_id_of


def middleware_for(options: GatewayOptions) -> list[Middleware]:
    """Returns none by default, so that a stream's chunks then pass through no further call."""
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
        # This notes the id in the scope, so the route and its log lines find the same one.
        request_id = request_id_of(Request(scope))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        await self._app(scope, receive, send_with_id)

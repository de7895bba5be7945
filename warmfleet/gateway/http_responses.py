"""The routes of the Responses API beside `POST /v1/responses` itself."""

import functools
from collections.abc import Collection

from starlette.routing import BaseRoute, Route, WebSocketRoute

from warmfleet.controller.store.link import StoreLink
from warmfleet.dialects.compaction import CompactionTranslation
from warmfleet.dialects.json_body import encode
from warmfleet.dialects.responses import ResponsesTranslation
from warmfleet.gateway.http_exchange import Door, ExchangeRoute, HttpExchange
from warmfleet.gateway.http_generate import fetch_continued, generate, translate
from warmfleet.gateway.http_websocket import ResponsesSocketRoute


def responses_routes(
    door: Door, store: StoreLink, allowed_origins: Collection[str] = ()
) -> list[BaseRoute]:
    """Returns the routes for compaction, for counting tokens, and for the WebSocket."""
    path = ResponsesTranslation.path
    compact = ExchangeRoute(door, CompactionTranslation, functools.partial(generate, store))
    count = ExchangeRoute(door, ResponsesTranslation, functools.partial(_count_input, store))
    return [
        Route(CompactionTranslation.path, compact, methods=["POST"]),
        Route(f"{path}/input_tokens", count, methods=["POST"]),
        WebSocketRoute(path, ResponsesSocketRoute(door, store, allowed_origins)),
    ]


async def _count_input(store: StoreLink, exchange: HttpExchange) -> None:
    """Answers with the length of the prompt that `/v1/responses` would make of the same body."""
    body = await exchange.json()
    earlier = await fetch_continued(store, exchange, body)
    translation = await translate(exchange, body, earlier)
    with translation.naming_fields():
        tokens = await exchange.frontend.tokenize(translation.call.requests[0])
    count = {"object": "response.input_tokens", "input_tokens": len(tokens)}
    await exchange.respond(encode(count))

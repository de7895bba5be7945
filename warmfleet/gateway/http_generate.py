"""The one path of every dialect that generates: from a body to an answer or a stream of events."""

import asyncio
import functools
import logging
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing

from warmfleet.api.results import Chunk
from warmfleet.controller.store.link import StoreLink
from warmfleet.core.errors import UnavailableError
from warmfleet.core.tasks import Tasks
from warmfleet.dialects.json_body import Json, encode
from warmfleet.dialects.responses import MAX_KEY_CHARS, UnknownResponseError
from warmfleet.dialects.responses_body import stored_response
from warmfleet.dialects.translation import Origin, Translation
from warmfleet.frontend.generation import Generation
from warmfleet.gateway.http_exchange import HttpExchange

_log = logging.getLogger(__name__)


async def generate(store: StoreLink, exchange: HttpExchange) -> None:
    """Answers the request of `exchange`, in the dialect of its route."""
    body = await exchange.json()
    earlier = await fetch_continued(store, exchange, body)
    await send_answer(store, exchange, await translate(exchange, body, earlier))


async def send_answer(store: StoreLink, exchange: HttpExchange, translation: Translation) -> None:
    """Runs a body that has been read, and sends its reply whole or as a stream."""
    frontend = exchange.frontend
    with translation.naming_fields(), ExitStack() as running:
        started = await frontend.start_all(translation.call.requests, exchange.account)
        generations = list(map(running.enter_context, started))
        for generation in generations:
            translation.note_prepared(generation.prepared)
        prompts = [generation.prepared.tokens for generation in generations]
        model = translation.call.adapter or frontend.info.name
        translation.begin(model, prompts, frontend.preparer.tokenizer.token_bytes)
        if translation.call.stream:
            await _stream(exchange, translation, generations)
            await _keep(store, exchange, translation)
            await exchange.stream(await exchange.shape(translation.ending), last=True)
        else:
            results = [await generation.result() for generation in generations]
            body = await exchange.shape(lambda _: translation.whole(results))
            await _keep(store, exchange, translation)
            await exchange.respond(await exchange.shape(functools.partial(encode, body)))


async def look_up(store: StoreLink, exchange: HttpExchange) -> None:
    """Gives a stored response again, or deletes it."""
    key = exchange.request.path_params["key"][:MAX_KEY_CHARS]
    if exchange.request.method == "DELETE":
        if await store.delete(exchange.tenant, key):
            return await exchange.respond(
                encode({"id": key, "object": "response", "deleted": True})
            )
    elif record := await _fetch(store, exchange, key):
        return await exchange.respond(stored_response(record))
    raise UnknownResponseError.of("id", key)


async def fetch_continued(
    store: StoreLink, exchange: HttpExchange, body: Json
) -> list[bytes] | None:
    """Returns the stored record that `body` continues, if it names one and the store has it."""
    with exchange.frontend.noting_refusals(exchange.request_id, exchange.tenant):
        key = exchange.dialect.continued_key(body)
    return None if key is None else await _fetch(store, exchange, key)


async def translate(exchange: HttpExchange, body: Json, earlier: list[bytes] | None) -> Translation:
    """Reads `body` in the dialect of `exchange`, as a continuation of the record `earlier`."""
    origin = Origin(exchange.request_id, exchange.tenant, earlier=earlier)
    model = body.get("model")
    translation = await exchange.parse(lambda: exchange.dialect(body, origin))
    if model and model not in exchange.frontend.models.own_names:
        translation.call.use_adapter(model)
    return translation


async def _fetch(store: StoreLink, exchange: HttpExchange, key: str) -> list[bytes] | None:
    record = await store.get(exchange.tenant, key)
    with exchange.frontend.noting_refusals(exchange.request_id, exchange.tenant):
        exchange.hold_input(sum(map(len, record or ())))
    return record


async def _keep(store: StoreLink, exchange: HttpExchange, translation: Translation) -> None:
    """Before the answer ends, since the next turn may then go to any gateway."""
    if translation.key is None:
        return
    record = await exchange.shape(lambda _: translation.record())
    try:
        if await store.put(exchange.tenant, translation.key, record):
            return
        cause = "The store has no room for it."
    except UnavailableError as error:
        cause = str(error)
    facts = {"request_id": exchange.request_id, "cause": cause}
    _log.warning("A response was not stored.", extra=facts)
    translation.note_unkept()


async def _stream(
    exchange: HttpExchange, translation: Translation, generations: list[Generation]
) -> None:
    aside = functools.partial(exchange.frontend.lanes.run, exchange.tenant, "reply", False)
    await generations[0].started()  # A worker's refusal still gets its own status code.
    exchange.failure = translation.failure
    opening = functools.partial(translation.opening, generations[0].cache_report)
    await exchange.stream(await exchange.shape(opening))
    async with aclosing(_interleave(generations)) as chunks:
        async for number, chunk in chunks:
            if translation.is_quick(number, chunk):
                data = translation.events(number, chunk, False)
            else:
                data = await aside(functools.partial(translation.events, number, chunk, True))
            await exchange.stream(data)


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

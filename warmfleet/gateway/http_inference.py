"""The handlers of the HTTP routes that take a prompt: generating, and counting or listing tokens.

Every dialect takes the one path of `generate`. Its `Translation` reads the body and writes the
reply, and this module does the waiting in between.
"""

import asyncio
import dataclasses
import functools
import logging
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing

from warmfleet.api import checks
from warmfleet.api.limits import MAX_TEXT_TOKENS
from warmfleet.api.results import Chunk
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError, UnavailableError
from warmfleet.core.tasks import Tasks
from warmfleet.dialects import ChatTranslation, CompletionTranslation
from warmfleet.dialects.json_body import Json, encode
from warmfleet.dialects.responses import MAX_KEY_CHARS, UnknownResponseError
from warmfleet.dialects.responses_record import stored_response
from warmfleet.dialects.translation import Origin, StreamableTranslation, Translation
from warmfleet.frontend.budget import TEXT_BYTES, TOKEN_BYTES
from warmfleet.frontend.generation import Generation
from warmfleet.gateway.http_exchange import HttpExchange
from warmfleet.gateway.stored_responses import ask_stores

_log = logging.getLogger(__name__)

_MAX_NAME_CHARS = 100


async def generate(exchange: HttpExchange) -> None:
    """Answers the request of `exchange`, in the dialect of its route."""
    exchange.check_rates()
    body = await exchange.read_json()
    earlier = await fetch_continued(exchange, body)
    await send_answer(exchange, await translate(exchange, body, earlier))


async def fetch_continued(exchange: HttpExchange, body: Json) -> list[bytes] | None:
    """Returns the stored record that `body` continues, if it names one and the store has it."""
    with exchange.noting_refusals():
        key = exchange.dialect.continued_key(body)
    if key is None:
        return None
    return await _fetch_record(exchange, key)


async def translate(exchange: HttpExchange, body: Json, earlier: list[bytes] | None) -> Translation:
    """Reads `body` in the dialect of `exchange`, as a continuation of the record `earlier`."""
    origin = Origin(exchange.request_id, exchange.tenant, earlier=earlier)
    translation = await exchange.parse(lambda: exchange.dialect(body, origin))
    if exchange.model.is_adapter:
        translation.call.use_adapter(exchange.model.name)
    return translation


async def send_answer(exchange: HttpExchange, translation: Translation) -> None:
    """Runs a body that has been read, and sends its reply whole or as a stream."""
    frontend = exchange.model.frontend
    requests = translation.call.requests
    traceparent = exchange.request.headers.get("traceparent")
    if traceparent is not None:
        requests = [dataclasses.replace(each, traceparent=traceparent) for each in requests]
    with translation.naming_fields(), ExitStack() as running:
        generations = await frontend.start_all(requests, exchange.account)
        for generation in generations:
            running.enter_context(generation)  # Leaving the block cancels what still runs.
        for generation in generations:
            translation.note_prepared(generation.prepared)
        prompts = [generation.prepared.tokens for generation in generations]
        model_name = translation.call.adapter or frontend.info.name
        translation.begin(model_name, prompts, exchange.model.tokenizer.token_bytes)
        if translation.call.stream:
            assert isinstance(translation, StreamableTranslation)
            await _send_stream(exchange, translation, generations)
        else:
            await _send_whole(exchange, translation, generations)


async def _send_whole(
    exchange: HttpExchange, translation: Translation, generations: list[Generation]
) -> None:
    results = [await generation.result() for generation in generations]
    body = await exchange.build_reply(lambda _: translation.whole(results))
    await _store_record(exchange, translation)
    await exchange.respond(await exchange.build_reply(functools.partial(encode, body)))


async def _send_stream(
    exchange: HttpExchange, translation: StreamableTranslation, generations: list[Generation]
) -> None:
    # Nothing is sent before a worker has begun, so that its refusal still gets a status code.
    await generations[0].started()
    exchange.failure_event = translation.failure
    opening = functools.partial(translation.opening, generations[0].cache_report)
    await exchange.stream(await exchange.build_reply(opening))
    async with aclosing(_interleave(generations)) as chunks:
        async for prompt_index, chunk in chunks:
            if translation.is_quick(prompt_index, chunk):
                events = translation.events(prompt_index, chunk, False)
            else:
                write = functools.partial(translation.events, prompt_index, chunk, True)
                events = await exchange.build_off_loop(write)
            await exchange.stream(events)
    await _store_record(exchange, translation)
    await exchange.stream(await exchange.build_reply(translation.ending), is_last=True)


async def _interleave(generations: list[Generation]) -> AsyncGenerator[tuple[int, Chunk]]:
    """Yields each chunk of any generation as it comes, with the index of its prompt."""
    if len(generations) == 1:
        async for chunk in generations[0]:
            yield 0, chunk
        return
    # None marks the end of one generation. With room for one item, a slow client holds all back.
    arrivals: asyncio.Queue[tuple[int, Chunk] | Exception | None] = asyncio.Queue(maxsize=1)

    async def forward(prompt_index: int, generation: Generation) -> None:
        try:
            async for chunk in generation:
                await arrivals.put((prompt_index, chunk))
            await arrivals.put(None)
        except Exception as error:
            await arrivals.put(error)

    tasks = Tasks()
    try:
        for prompt_index, generation in enumerate(generations):
            tasks.start(forward(prompt_index, generation))
        num_running = len(generations)
        while num_running:
            item = await arrivals.get()
            if item is None:
                num_running -= 1
            elif isinstance(item, Exception):
                raise item
            else:
                yield item
    finally:
        await tasks.close()


async def _store_record(exchange: HttpExchange, translation: Translation) -> None:
    """Stores the response, if it asks for that. A failure is noted in the reply, and not raised.

    This must come before the reply ends, since the next turn may then go to any gateway.
    """
    store = exchange.model.fleet.store
    if translation.key is None or store is None:
        return
    record = await exchange.build_reply(lambda _: translation.record())
    salt = translation.call.params.cache_salt or ""
    try:
        if await store.put(exchange.tenant, translation.key, record, salt, exchange.begun_s):
            return
        cause = "The store has no room for it, or its scope has been forgotten."
    except UnavailableError as error:
        cause = str(error)
    facts = {"request_id": exchange.request_id, "cause": cause}
    _log.warning("A response was not stored.", extra=facts)
    translation.note_unkept()


async def _fetch_record(exchange: HttpExchange, key: str) -> list[bytes] | None:
    """Returns the tenant's stored record under `key`, and charges it as the request's input."""
    record = await ask_stores(exchange.catalog, lambda store: store.get(exchange.tenant, key))
    with exchange.noting_refusals():
        exchange.hold_input(sum(map(len, record or ())))
    return record


async def get_or_delete_response(exchange: HttpExchange) -> None:
    """Sends a stored response again, or deletes it."""
    key = exchange.request.path_params["key"][:MAX_KEY_CHARS]
    if exchange.request.method == "DELETE":
        if not await ask_stores(exchange.catalog, lambda store: store.delete(exchange.tenant, key)):
            raise UnknownResponseError.of("id", key)
        await exchange.respond(encode({"id": key, "object": "response", "deleted": True}))
    else:
        record = await _fetch_record(exchange, key)
        if not record:
            raise UnknownResponseError.of("id", key)
        await exchange.respond(stored_response(record))


async def count_response_tokens(exchange: HttpExchange) -> None:
    """Answers with the length of the prompt that `/v1/responses` would make of the same body."""
    body = await exchange.read_json()
    earlier = await fetch_continued(exchange, body)
    tokens = await _prompt_tokens(exchange, await translate(exchange, body, earlier))
    await exchange.respond(encode({"object": "response.input_tokens", "input_tokens": len(tokens)}))


async def count_message_tokens(exchange: HttpExchange) -> None:
    """Answers with the length of the prompt that `/v1/messages` would make of the same body."""
    body = await exchange.read_json()
    body["max_tokens"] = 1  # Messages requires it, but a count does not.
    translation = await _read_one_prompt(exchange, exchange.dialect, body)
    tokens = await _prompt_tokens(exchange, translation)
    await exchange.respond(encode({"input_tokens": len(tokens)}))


async def tokenize(exchange: HttpExchange) -> None:
    """Answers vLLM's `/tokenize`, which takes the body of a chat or of a completion."""
    body = await exchange.read_json()
    model = exchange.model
    given = body.pop("return_token_strs", None)
    with exchange.noting_refusals():
        wants_strings = checks.flag("return_token_strs", given or False)
    dialect = CompletionTranslation if body.get("messages") is None else ChatTranslation
    tokens = await _prompt_tokens(exchange, await _read_one_prompt(exchange, dialect, body))
    num_lists = 2 if wants_strings else 1
    exchange.account.hold_reply("prompt", TOKEN_BYTES * len(tokens) * num_lists)

    def build(is_large: bool) -> bytes:
        token_ids = tokens.tolist()
        reply = {
            "count": len(token_ids),
            "max_model_len": model.frontend.info.max_model_len,
            "tokens": token_ids,
            "token_strs": list(map(model.tokenizer.piece, token_ids)) if wants_strings else None,
        }
        return encode(reply, is_large)

    await exchange.respond(await exchange.build_reply(build))


async def detokenize(exchange: HttpExchange) -> None:
    """Answers vLLM's `/detokenize` with the text of the body's `tokens`."""
    body = await exchange.read_json()
    info = exchange.model.frontend.info
    tokenizer = exchange.model.tokenizer

    def read() -> tuple[list[int], int]:
        """Returns the token ids, and the size of their text in bytes."""
        unknown = body.keys() - {"model", "tokens"}
        if unknown:
            name = min(unknown)[:_MAX_NAME_CHARS]
            raise InvalidRequestError(name, "there is no such parameter.")
        limit = max(MAX_TEXT_TOKENS, info.max_model_len)
        token_ids = checks.token_ids("tokens", body.get("tokens"), info.vocab_size, limit).tolist()
        return token_ids, sum(map(len, map(tokenizer.token_bytes, token_ids)))

    token_ids, num_bytes = await exchange.parse(read)
    exchange.account.hold_reply("tokens", TEXT_BYTES * num_bytes)

    def build(is_large: bool) -> bytes:
        return encode({"prompt": tokenizer.decode(token_ids)}, is_large)

    await exchange.respond(await exchange.build_reply(build))


async def _read_one_prompt(
    exchange: HttpExchange, dialect: type[Translation], body: Json
) -> Translation:
    """Reads `body` in `dialect`, and refuses a list of prompts."""

    def read() -> Translation:
        translation = dialect(body, Origin(exchange.request_id, exchange.tenant))
        if len(translation.call.requests) > 1:
            raise InvalidRequestError("prompt", "must be one prompt.")
        return translation

    return await exchange.parse(read)


async def _prompt_tokens(exchange: HttpExchange, translation: Translation) -> Tokens:
    with translation.naming_fields():
        return await exchange.model.frontend.tokenize(translation.call.requests[0])

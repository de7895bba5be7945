"""Reads one line of a batch file: OpenAI's batch format, or a plain request body."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import xxhash

from warmfleet.api.request import Chat, Request
from warmfleet.core.errors import InvalidRequestError
from warmfleet.core.textfile import Line, as_integers
from warmfleet.dialects import (
    DIALECTS,
    ChatTranslation,
    CompletionTranslation,
    ResponsesTranslation,
)
from warmfleet.dialects.json_body import Json, decode_object, encode, expect
from warmfleet.dialects.pooling import PoolingTranslation
from warmfleet.dialects.translation import Origin, Translation
from warmfleet.wire.generation import Priority

MAX_ID_CHARS = 1024

CustomId: TypeAlias = str | int


@dataclass(frozen=True, slots=True)
class LinePlace:
    """Says which line of the input a record is about."""

    row: int  # from 1, among the lines that are not blank: the same however the file was saved
    number: int  # as an editor counts
    custom_id: CustomId | None  # None if it cannot be read, or belongs to an earlier line


def parse_line(line: Line) -> Json:
    """Returns the JSON object on a line, or raises `InvalidRequestError`."""
    if line.problem:
        raise InvalidRequestError("line", f"{line.problem}.")
    return decode_object(line.text, "line")


def take_custom_id(entry: Json, row: int) -> CustomId:
    """Removes the line's id from `entry` and returns it, or makes one up from `row`."""
    ids = {name: entry.pop(name, None) for name in ("custom_id", "id")}
    field = "id" if ids["custom_id"] is None else "custom_id"
    value = as_integers(ids[field])
    if value is None:
        return f"row-{row}"
    if type(value) is int or (isinstance(value, str) and len(value) <= MAX_ID_CHARS):
        return value
    problem = f"must be an integer, or a string of at most {MAX_ID_CHARS} characters."
    raise InvalidRequestError(field, problem)


def read_call(entry: Json, row: int, defaults: Mapping[str, object]) -> tuple[Translation, object]:
    """Returns the call in an entry whose id has been taken, and the model that it names.

    `defaults` fill in the fields that the body leaves out or sets to null.
    """
    dialect, body = _unwrap(entry)
    if body.get("stream"):
        raise InvalidRequestError("stream", "cannot be set in a batch.")
    if dialect.continued_key(body) is not None:
        raise InvalidRequestError("previous_response_id", "cannot be set in a batch.")
    body = {name: as_integers(value) for name, value in body.items()}
    if not issubclass(dialect, PoolingTranslation):  # The defaults are for sampling.
        body |= {name: value for name, value in defaults.items() if body.get(name) is None}
    origin = Origin(f"row-{row}", priority=Priority.BATCH)
    return dialect(body | {"store": False}, origin), body.get("model")


def _unwrap(entry: Json) -> tuple[type[Translation], Json]:
    """Returns a line's dialect and its body: by its `url`, or else by the fields of the body."""
    # A dataframe gives each line all the columns, with null in those that it had not.
    given = {name for name, value in entry.items() if value is not None}
    body = entry
    if given & {"body", "url"}:
        body = expect("body", entry.get("body"), dict)
        if str(entry.get("method") or "POST").upper() != "POST":
            raise InvalidRequestError("method", "must be POST.")
        if unknown := given - {"method", "url", "body", "metadata"}:
            raise InvalidRequestError(min(unknown)[:100], "does not belong beside the body.")
        if "url" in given:
            return _dialect_at(entry["url"]), body
    if body.get("messages") is not None:
        return ChatTranslation, body
    if body.get("prompt") is not None:
        return CompletionTranslation, body
    if body.get("input") is not None:
        return ResponsesTranslation, body
    raise InvalidRequestError("line", "has no prompt, messages or body.")


def _dialect_at(url: object) -> type[Translation]:
    """Returns the dialect of a route, which may be written without its `/v1`."""
    for path, dialect in DIALECTS.items():
        if url in (path, path.removeprefix("/v1")):
            return dialect
    raise InvalidRequestError("url", f"must be one of {', '.join(DIALECTS)}.")


def prefix_key(request: Request) -> bytes:
    """Returns a sort key that puts requests with a shared prefix side by side.

    Text that starts alike gives tokens that start alike, so the order needs neither a tokenizer nor
    a chat template. JSON keeps that property, since it escapes each character by itself.
    """
    salt = request.params.cache_salt or ""
    prompt: object = request.prompt
    if request.pooling is not None:
        task = request.pooling
        prompt = [task.params.prompt_name, task.params.instruction, task.query, prompt]
    try:
        return encode([salt, _in_template_order(prompt) if isinstance(prompt, Chat) else prompt])
    except RecursionError:
        raise InvalidRequestError("line", "has too deep a nesting.") from None


def _in_template_order(chat: Chat) -> list[object]:
    """Lists a chat's parts in the order in which most templates render them."""
    turns = [_turn(message) for message in chat.messages]
    system = turns[:1] if turns and turns[0][0] in ("system", "developer") else []
    return [chat.template_kwargs, system, chat.tools, turns[len(system) :]]


def _turn(message: Any) -> list[object]:
    """Returns a message's role, text and calls, the same however its content is split up."""
    if not isinstance(message, dict):  # Validation refuses it when its turn comes.
        return [None]
    content = message.get("content")
    if isinstance(content, list):
        texts = [_text_of(part) if isinstance(part, dict) else part for part in content]
        content = "\n".join(text for text in texts if isinstance(text, str))
    return [message.get("role"), content, message.get("tool_calls")]


def _text_of(part: Json) -> object:
    """Returns a part's text. An image has a digest, so that the lines about it sort together."""
    if "image_url" in part:
        return xxhash.xxh3_64_hexdigest(ascii(part["image_url"]).encode())
    return part.get("text")

"""One line of a batch file: OpenAI's batch format, or a plain request body."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from warmfleet.api.request import Chat, Request
from warmfleet.core.errors import ConfigError, InvalidRequestError, WarmfleetError
from warmfleet.core.textfile import as_integers
from warmfleet.dialects import (
    DIALECTS,
    ChatTranslation,
    CompletionTranslation,
    ResponsesTranslation,
)
from warmfleet.dialects.errors import describe
from warmfleet.dialects.json_body import Json, decode_object, encode, expect
from warmfleet.dialects.translation import Origin, Translation
from warmfleet.wire.generation import Priority

MAX_ID_CHARS = 1024

CustomId: TypeAlias = str | int


@dataclass(frozen=True, slots=True)
class LinePlace:
    """Which line a record is about."""

    row: int  # from 1, among the lines that are not blank: the same however the file was saved
    number: int  # as an editor counts
    custom_id: CustomId | None  # None if it cannot be read, or belongs to an earlier line


def take_custom_id(entry: Json, row: int) -> CustomId:
    """Removes the line's id from `entry`, or makes one up."""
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
    """The call of an entry whose id has been taken, and the model that it names."""
    dialect, body = _unwrap(entry)
    if body.get("stream"):
        raise InvalidRequestError("stream", "cannot be set in a batch.")
    if dialect.continued_key(body) is not None:
        raise InvalidRequestError("previous_response_id", "cannot be set in a batch.")
    body = {name: as_integers(value) for name, value in body.items()}
    body |= {name: value for name, value in defaults.items() if body.get(name) is None}
    origin = Origin(f"row-{row}", priority=Priority.BATCH)
    return dialect(body | {"store": False}, origin), body.get("model")


def _unwrap(entry: Json) -> tuple[type[Translation], Json]:
    """A dataframe gives each line all the columns, with null in those that it had not."""
    body, given = entry, {name for name, value in entry.items() if value is not None}
    if given & {"body", "url"}:
        body = expect("body", entry.get("body"), dict)
        if str(entry.get("method") or "POST").upper() != "POST":
            raise InvalidRequestError("method", "must be POST.")
        for name in sorted(given - {"method", "url", "body", "metadata"}):
            raise InvalidRequestError(name[:100], "does not belong beside the body.")
        if (url := entry.get("url")) is not None:
            for path, dialect in DIALECTS.items():
                if url in (path, path.removeprefix("/v1")):
                    return dialect, body
            raise InvalidRequestError("url", f"must be one of {', '.join(DIALECTS)}.")
    if body.get("messages") is not None:
        return ChatTranslation, body
    if body.get("prompt") is not None:
        return CompletionTranslation, body
    if body.get("input") is not None:
        return ResponsesTranslation, body
    raise InvalidRequestError("line", "has no prompt, messages or body.")


def prefix_key(request: Request) -> bytes:
    """Sorting by this puts requests that share a prefix side by side.

    Text that starts alike gives tokens that start alike, so the order needs neither a tokenizer nor
    a chat template. JSON keeps that property, since it escapes each character by itself.
    """
    salt, prompt = request.params.cache_salt or "", request.prompt
    try:
        return encode([salt, _in_template_order(prompt) if isinstance(prompt, Chat) else prompt])
    except RecursionError:
        raise InvalidRequestError("line", "has too deep a nesting.") from None


def _in_template_order(chat: Chat) -> list[object]:
    turns = [_turn(message) for message in chat.messages]
    system = turns[:1] if turns and turns[0][0] in ("system", "developer") else []
    return [chat.template_kwargs, system, chat.tools, turns[len(system) :]]


def _turn(message: Any) -> list[object]:
    if not isinstance(message, dict):  # Validation refuses it when its turn comes.
        return [None]
    content = message.get("content")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "\n".join(text for text in texts if isinstance(text, str))
    return [message.get("role"), content, message.get("tool_calls")]


# The output's format: one JSON record a line, in the shape of OpenAI's batch output.

_START = b'{"id":"batch_req_'
_ID = re.compile(r"batch_req_([0-9]{1,18})")


class ForeignOutputError(ConfigError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} {reason}; choose another output, or pass --overwrite.")


@dataclass(frozen=True, slots=True)
class Record:
    row: int
    data: bytes  # the whole line
    error: str | None = None


def answer_record(place: LinePlace, request_id: str, body: Json) -> Record:
    response = {"status_code": 200, "request_id": request_id, "body": body}
    return Record(place.row, _line(place, response, None))


def error_record(place: LinePlace, error: WarmfleetError) -> Record:
    facts = describe(error)[1]["error"]
    if isinstance(error, InvalidRequestError) and error.field == "line":
        message, param = f"Line {place.number} {error.problem}", None
    else:
        message, param = f"Line {place.number}: {error}", facts["param"]
    shape = {"code": facts["code"], "message": message, "param": param, "line": place.number}
    return Record(place.row, _line(place, None, shape), message)


def _line(place: LinePlace, response: Json | None, error: Json | None) -> bytes:
    head = {"id": f"batch_req_{place.row}", "custom_id": place.custom_id}
    return encode(head | {"response": response, "error": error}) + b"\n"


def read_records(lines: Iterable[bytes], name: str) -> Iterator[Record]:
    """The records that a resumed job keeps.

    They end at a line that a kill cut short, or at the failures that were not a line's own fault.
    Those are written last, so that they can be cut off and run again.
    """
    for number, data in enumerate(lines, start=1):
        if not data.endswith(b"\n") and (number > 1 or _START.startswith(data[: len(_START)])):
            return
        try:
            entry = decode_object(data)
        except InvalidRequestError:
            entry = {}
        match entry:
            case {"id": str(text), "error": None} if found := _ID.fullmatch(text):
                yield Record(int(found[1]), data)
            case {"id": str(text), "error": {"code": code, "message": str(message)}} if (
                found := _ID.fullmatch(text)
            ):
                if code == "server_error":
                    return
                yield Record(int(found[1]), data, message)
            case _:
                raise ForeignOutputError(
                    name, f"has something other than a record on line {number}"
                )

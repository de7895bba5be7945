"""Decodes and encodes bodies, and reads the lists and objects in them.

A refusal names a field by its place in the body, such as `tools[2].name`. A function that takes
`where` is given the place of an object, and one that takes `field` the place of the value itself.
"""

import json
import operator
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from warmfleet.api import checks
from warmfleet.api.checks import JsonReader
from warmfleet.api.limits import MAX_CHAT_ITEMS
from warmfleet.core.errors import InvalidRequestError

Json: TypeAlias = dict[str, Any]

_PLAIN = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=operator.call)
_ASCII = json.JSONEncoder(ensure_ascii=True, separators=(",", ":"), default=operator.call)
_UNICODE_LINE_BREAKS = "\x85\u2028\u2029"

_KIND_NAMES: dict[type, str] = {
    bool: "true or false",
    dict: "a JSON object",
    list: "a list",
    str: "a string",
}


def decode_object(data: bytes | str, field: str = "body", max_values: int | None = None) -> Json:
    """Parses JSON that must be an object, and that may hold at most `max_values` values."""
    result: Json = expect(field, JsonReader(max_values).read(field, data), dict)
    return result


def encode(value: object, is_large: bool = False) -> bytes:
    """Writes JSON that is one line, even to a reader that ends lines where `splitlines` does.

    A function stands for what it returns. That keeps a long list from being in memory all at once,
    and lets other threads run. A large value is escaped to ASCII, because one emoji would have
    Python keep four bytes for each of its characters.
    """
    encoder = _ASCII if is_large else _PLAIN
    # Python's escape for a lone surrogate, which an error message may quote, is JSON's too.
    data = encoder.encode(value).encode(errors="backslashreplace")
    if not data.isascii():
        for char in _UNICODE_LINE_BREAKS:
            data = data.replace(char.encode(), b"\\u%04x" % ord(char))
    return data


def expect(field: str, value: object, kind: type) -> Any:
    """Returns `value` if it is a bool, dict, list or str as `kind` says, and else refuses it."""
    if not isinstance(value, kind):
        raise InvalidRequestError(field, f"must be {_KIND_NAMES[kind]}.")
    return value


def objects(field: str, value: object) -> Iterator[tuple[str, Json]]:
    """Yields the place of each object of a list, such as `tools[2]`, and its non-null fields."""
    for index, item in enumerate(checks.items(field, value, MAX_CHAT_ITEMS)):
        where = f"{field}[{index}]"
        yield where, present(where, item)


def present(field: str, value: object) -> Json:
    """Returns an object without its nulls, which clients send for fields that they do not set."""
    return {key: item for key, item in expect(field, value, dict).items() if item is not None}


def string(where: str, item: Json, name: str) -> str:
    """Returns a required string field of the object at `where`."""
    return checks.text(f"{where}.{name}", item.get(name))


def optional_string(where: str, item: Json, name: str) -> str:
    """Returns a string field of the object at `where`, or an empty string if it is not set."""
    return "" if item.get(name) is None else string(where, item, name)


def one_of(field: str, value: object, allowed: tuple[str, ...]) -> str:
    """Returns `value` if it is among `allowed`, and refuses it otherwise."""
    if value not in allowed:
        raise InvalidRequestError(field, f"must be one of {', '.join(allowed)}.")
    return str(value)


def unimplemented(field: str, value: object, hint: str) -> InvalidRequestError:
    """Makes the refusal of one value of a field. `hint` says what is implemented."""
    return InvalidRequestError(field, f"{str(value)[:100]!r} is not implemented; {hint}.")


def refuse_unimplemented(where: str, item: Json, neutral: Mapping[str, tuple[object, ...]]) -> None:
    """Takes the fields that `neutral` names out of `item`, and refuses one that asks for anything.

    A field asks for nothing when it is false or empty, or has a value that `neutral` lists for it.
    """
    for name, harmless in neutral.items():
        value = item.pop(name, None)
        if value and value not in harmless:
            raise InvalidRequestError(f"{where}.{name}", "is not implemented.")

"""JSON in and out."""

import json
import operator
from typing import Any, TypeAlias

from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend.json_reader import JsonReader

Json: TypeAlias = dict[str, Any]

_PLAIN, _ASCII = (
    json.JSONEncoder(ensure_ascii=escapes, separators=(",", ":"), default=operator.call)
    for escapes in (False, True)
)


def decode_object(data: bytes | str, field: str = "body", max_values: int | None = None) -> Json:
    result: Json = expect(field, JsonReader(max_values).read(field, data), dict)
    return result


def encode(value: object, is_large: bool = False) -> bytes:
    """One line, even to a reader that ends lines where Python's `splitlines` does.

    A function stands for what it returns. That keeps a long list from being in memory all at once,
    and lets other threads run. A large value is escaped to ASCII, because one emoji would have
    Python keep four bytes for each of its characters.
    """
    # Python's escape for a lone surrogate, which an error message may quote, is JSON's too.
    data = (_ASCII if is_large else _PLAIN).encode(value).encode(errors="backslashreplace")
    if not data.isascii():
        for char in "\x85\u2028\u2029":
            data = data.replace(char.encode(), b"\\u%04x" % ord(char))
    return data


_KINDS: dict[type, str] = {
    bool: "true or false",
    dict: "a JSON object",
    list: "a list",
    str: "a string",
}


def expect(field: str, value: object, kind: type) -> Any:
    if not isinstance(value, kind):
        raise InvalidRequestError(field, f"must be {_KINDS[kind]}.")
    return value

"""JSON in and out."""

import json
from typing import Any, TypeAlias

from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend.json_reader import JsonReader

Json: TypeAlias = dict[str, Any]

_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))


def decode_object(data: bytes | str, field: str = "body", max_values: int | None = None) -> Json:
    result: Json = expect(field, JsonReader(max_values).read(field, data), dict)
    return result


def encode(value: object) -> bytes:
    """One line, even to a reader that ends lines where Python's `splitlines` does."""
    # Python's escape for a lone surrogate, which an error message may quote, is JSON's too.
    data = _ENCODER.encode(value).encode(errors="backslashreplace")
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

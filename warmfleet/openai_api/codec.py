"""JSON in and out. orjson does the work; the standard library takes what orjson refuses."""

import json
from typing import Any, TypeAlias

import orjson

from warmfleet.core.errors import InvalidRequestError

Json: TypeAlias = dict[str, Any]


def decode_object(data: bytes | str, field: str = "body") -> Json:
    """Lets NaN and lone surrogates through, so that validation can name the field they are in."""
    try:
        try:
            value = orjson.loads(data)
        except orjson.JSONDecodeError:
            value = json.loads(data)
    except json.JSONDecodeError as error:
        where = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise InvalidRequestError(field, f"is not valid JSON ({where}).") from None
    except UnicodeDecodeError:
        raise InvalidRequestError(field, "is not valid UTF-8.") from None
    except (ValueError, RecursionError):
        raise InvalidRequestError(field, "has too deep a nesting or too long a number.") from None
    result: Json = expect(field, value, dict)
    return result


def encode(value: object) -> bytes:
    """One line, even to a reader that ends lines where Python's `splitlines` does."""
    try:
        data = orjson.dumps(value)
    except orjson.JSONEncodeError:  # such as a lone surrogate that an error message quotes
        return json.dumps(value, separators=(",", ":")).encode()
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

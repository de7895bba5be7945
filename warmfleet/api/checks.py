"""Checks one value that a user gave, and names its field when it is wrong."""

import contextlib
import json
import struct
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from warmfleet.api.limits import JSON_VALUE_WEIGHT, MAX_JSON_DEPTH, MAX_JSON_VALUES
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError

MAX_INT = 2**31 - 1


def integer(field: str, value: object, low: int, high: int = MAX_INT) -> int:
    if isinstance(value, bool) or not isinstance(value, int | Integral):
        raise InvalidRequestError(field, "must be an integer.")
    if not low <= int(value) <= high:
        raise InvalidRequestError(field, f"must be from {low} to {high}.")
    return int(value)


def number(field: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, float | int | np.floating | np.integer):
        raise InvalidRequestError(field, "must be a number.")
    if not low <= value <= high:  # NaN too
        raise InvalidRequestError(field, f"must be from {low:g} to {high:g}.")
    return float(value)


def flag(field: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidRequestError(field, "must be true or false.")
    return bool(value)


def text(field: str, value: object, max_chars: int = MAX_INT, *, empty: bool = True) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(field, "must be a string.")
    if len(value) > max_chars:
        raise InvalidRequestError(field, f"has {len(value)} characters; the limit is {max_chars}.")
    if not (value or empty):
        raise InvalidRequestError(field, "must not be empty.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(field, "has a lone surrogate, which is not text.") from None
    return value


def items(field: str, value: object, max_items: int = MAX_INT) -> Sequence[Any]:
    if isinstance(value, set | frozenset):
        value = list(value)
    elif isinstance(value, np.ndarray) and value.ndim == 1:
        value = value.tolist()
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise InvalidRequestError(field, "must be a list.")
    if len(value) > max_items:
        raise InvalidRequestError(field, f"has {len(value)} entries; the limit is {max_items}.")
    return value


def mapping(field: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidRequestError(field, "must be a JSON object.")
    return value


def token_ids(field: str, value: object, vocab_size: int, max_items: int = MAX_INT) -> Tokens:
    ids = items(field, value, max_items)
    with contextlib.suppress(struct.error):  # It converts several times as fast as NumPy.
        tokens = np.frombuffer(struct.pack(f"{len(ids)}i", *ids), np.int32).copy()
        has_bools = any(type(ids[i]) is bool for i in np.flatnonzero(tokens <= 1).tolist())
        # A negative id is huge when unsigned.
        if not has_bools and tokens.view(np.uint32).max(initial=0) < vocab_size:
            return tokens
    if any(kind is bool or not issubclass(kind, Integral) for kind in set(map(type, ids))):
        raise InvalidRequestError(field, "token ids must be integers.")
    raise InvalidRequestError(field, f"token ids must be from 0 to {vocab_size - 1}.")


def json_size(field: str, value: object, limit: int, depth: int = 0) -> int:
    """One for each value and each character, counted only until the total passes `limit`."""
    if isinstance(value, str):
        return 1 + len(value)
    if value is None or isinstance(value, int | float):
        return 1
    if depth >= MAX_JSON_DEPTH:
        raise InvalidRequestError(field, f"is nested more than {MAX_JSON_DEPTH} levels deep.")
    size = 1
    if isinstance(value, list | tuple):
        for item in value:
            size += json_size(field, item, limit - size, depth + 1)
            if size > limit:
                break
    elif isinstance(value, Mapping):
        for key, item in value.items():
            size += len(str(key)) + json_size(field, item, limit - size, depth + 1)
            if size > limit:
                break
    else:
        raise InvalidRequestError(field, f"holds a {type(value).__name__}, which is not JSON.")
    return size


def dump_json(field: str, value: object) -> str:
    try:
        source = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError):
        raise InvalidRequestError(field, "holds a value that is not JSON.") from None
    return text(field, source)


# Parses JSON from a user, and refuses first what would take too long.
#
# Parsing holds the interpreter's lock, and three bytes of `[],` become 64 bytes of objects.


class JsonReader:
    """One for each request: the limit is on all that it reads. None is no limit.

    NaN and lone surrogates get through, so that validation can name the field they are in.
    """

    def __init__(self, max_values: int | None = MAX_JSON_VALUES) -> None:
        self._num_left = max_values

    def read(self, field: str, source: bytes | str) -> Any:
        try:
            if isinstance(source, bytes):
                source = source.decode(json.detect_encoding(source), "surrogatepass")
        except UnicodeDecodeError:
            raise InvalidRequestError(field, "is not valid UTF-8.") from None
        if self._num_left is not None:
            self._num_left -= _count_values(source, self._num_left)
            if self._num_left < 0:
                limit = f"{MAX_JSON_VALUES}, where all but integers count as {JSON_VALUE_WEIGHT}"
                raise InvalidRequestError(field, f"has too many JSON values; the limit is {limit}.")
        try:
            return json.loads(source)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        except (ValueError, RecursionError):
            cause = "too deep a nesting or too long a number"
        raise InvalidRequestError(field, f"is not valid JSON ({cause}).")


def _count_values(source: str, limit: int) -> int:
    """From the punctuation outside strings. It may stop short once the count passes `limit`."""
    data = source.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    extra = JSON_VALUE_WEIGHT - 1
    count = data.count(b'"') // 2 * extra
    if count > limit:
        return count
    outside = b"".join(data.split(b'"')[::2])
    return count + outside.count(b",") + sum(map(outside.count, b"[{.eE")) * extra

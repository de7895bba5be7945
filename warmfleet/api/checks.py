"""Checks values and JSON that a user gave.

Each check takes the name of the field first, returns the value in a plain type, and raises an
`InvalidRequestError` that names the field.
"""

import json
import struct
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from warmfleet.api.limits import JSON_VALUE_WEIGHT, MAX_JSON_DEPTH, MAX_JSON_VALUES
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError
from warmfleet.wire.markers import MAX_INT as MAX_INT

# For `isinstance`, which tests the first ten times as fast as the second.
MAPPINGS = (dict, Mapping)

_SHORT_JSON_CHARS = 2**14
_COMPACT = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def integer(field: str, value: object, low: int, high: int = MAX_INT) -> int:
    """Checks an integer from `low` to `high`. A bool is not one."""
    if isinstance(value, bool) or not isinstance(value, int | Integral):
        raise InvalidRequestError(field, "must be an integer.")
    if not low <= int(value) <= high:
        raise InvalidRequestError(field, f"must be from {low} to {high}.")
    return int(value)


def number(field: str, value: object, low: float, high: float) -> float:
    """Checks a number from `low` to `high`. A bool is not one."""
    if isinstance(value, bool) or not isinstance(value, float | int | np.floating | np.integer):
        raise InvalidRequestError(field, "must be a number.")
    if not low <= value <= high:  # NaN fails this too.
        raise InvalidRequestError(field, f"must be from {low:g} to {high:g}.")
    return float(value)


def flag(field: str, value: object) -> bool:
    """Checks a bool, of Python's or NumPy's."""
    if not isinstance(value, bool | np.bool_):
        raise InvalidRequestError(field, "must be true or false.")
    return bool(value)


def text(field: str, value: object, max_chars: int = MAX_INT, *, empty: bool = True) -> str:
    """Checks a string that UTF-8 can encode. `empty` says whether it may be empty."""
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
    """Checks a list. A set or an array of one dimension will do, but a string will not."""
    if type(value) is list and len(value) <= max_items:
        return value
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
    """Checks a JSON object."""
    if not isinstance(value, Mapping):
        raise InvalidRequestError(field, "must be a JSON object.")
    return value


def token_ids(field: str, value: object, vocab_size: int, max_items: int = MAX_INT) -> Tokens:
    """Checks a list of ids within the vocabulary, and returns it as an array."""
    ids = items(field, value, max_items)
    # `struct` converts a list several times as fast as NumPy does.
    try:
        tokens = np.frombuffer(bytearray(struct.pack(f"{len(ids)}i", *ids)), np.int32)
    except struct.error:
        pass
    else:
        if not len(tokens):
            return tokens
        # On a short array these two are several times as fast as `min` and `max`.
        lowest = tokens.item(tokens.argmin())
        highest = tokens.item(tokens.argmax())
        # `struct` takes True and False for 1 and 0, so only those places need a look at the type.
        places = (tokens <= 1).nonzero()[0].tolist() if lowest <= 1 else ()
        if 0 <= lowest <= highest < vocab_size and not any(type(ids[i]) is bool for i in places):
            return tokens
    if any(kind is bool or not issubclass(kind, Integral) for kind in set(map(type, ids))):
        raise InvalidRequestError(field, "token ids must be integers.")
    raise InvalidRequestError(field, f"token ids must be from 0 to {vocab_size - 1}.")


def json_size(field: str, value: object, limit: int, depth: int = 0) -> int:
    """Counts one for each JSON value and each character, and stops once that passes `limit`."""
    if isinstance(value, str):
        return 1 + len(value)
    if value is None or isinstance(value, (int, float)):
        return 1
    if depth >= MAX_JSON_DEPTH:
        raise InvalidRequestError(field, f"is nested more than {MAX_JSON_DEPTH} levels deep.")
    size = 1
    if isinstance(value, (list, tuple)):
        for item in value:
            size += json_size(field, item, limit - size, depth + 1)
            if size > limit:
                break
    elif isinstance(value, MAPPINGS):
        for key, item in value.items():
            size += len(str(key))
            if type(item) is str:  # Most are, and this saves a call.
                size += 1 + len(item)
            else:
                size += json_size(field, item, limit - size, depth + 1)
            if size > limit:
                break
    else:
        raise InvalidRequestError(field, f"holds a {type(value).__name__}, which is not JSON.")
    return size


def dump_json(field: str, value: object) -> str:
    """Checks that a value is JSON, and returns it as compact text."""
    try:
        source = _COMPACT.encode(value)
    except (TypeError, ValueError, RecursionError):
        raise InvalidRequestError(field, "holds a value that is not JSON.") from None
    return text(field, source)


class JsonReader:
    """Parses a request's JSON, but first refuses what would take too long.

    Parsing holds the interpreter's lock, and three bytes of `[],` become 64 bytes of objects. Use
    one reader for each request, since `max_values` bounds all that it reads. None is no limit.

    NaN and lone surrogates get through, so that validation can name the field they are in.
    """

    def __init__(self, max_values: int | None = MAX_JSON_VALUES) -> None:
        self._num_left = max_values
        # Counting takes longer than parsing. So a source is counted only once the limit would be
        # passed if all its punctuation stood outside of strings.
        self._uncounted: list[str] = []
        self._most_uncounted = 0

    def read(self, field: str, source: bytes | str) -> Any:
        """Returns the parsed value. Bytes may be in any encoding that `json.loads` takes."""
        try:
            if isinstance(source, bytes):
                source = source.decode(json.detect_encoding(source), "surrogatepass")
        except UnicodeDecodeError:
            raise InvalidRequestError(field, "is not valid UTF-8.") from None
        self._charge(field, source)
        try:
            return json.loads(source)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        except (ValueError, RecursionError):
            cause = "too deep a nesting or too long a number"
        raise InvalidRequestError(field, f"is not valid JSON ({cause}).")

    def _charge(self, field: str, source: str) -> None:
        if self._num_left is None:
            return
        self._uncounted.append(source)
        self._most_uncounted += _most_values(source)
        if self._most_uncounted <= self._num_left:
            return
        while self._uncounted:
            self._num_left -= _count_values(self._uncounted.pop(), self._num_left)
        self._most_uncounted = 0
        if self._num_left < 0:
            limit = f"{MAX_JSON_VALUES}, where all but integers count as {JSON_VALUE_WEIGHT}"
            raise InvalidRequestError(field, f"has too many JSON values; the limit is {limit}.")


def _most_values(source: str) -> int:
    """Returns a number that `_count_values` does not pass for valid JSON."""
    if len(source) <= _SHORT_JSON_CHARS:
        return len(source) * JSON_VALUE_WEIGHT
    # Each value but the first follows one of these. A float such as 1.5e3 counts as two.
    data = source.encode("ascii", "ignore")
    num_values = 1 + len(data) - len(data.translate(None, b",:[{"))
    return num_values * 2 * JSON_VALUE_WEIGHT


def _count_values(source: str, limit: int) -> int:
    """Estimates the weighted number of JSON values from the punctuation, without parsing.

    It may stop short once the count passes `limit`.
    """
    # Once escaped backslashes and quotes are gone, every quote starts or ends a string.
    data = source.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    extra_weight = JSON_VALUE_WEIGHT - 1
    num_strings = data.count(b'"') // 2
    if num_strings * extra_weight > limit:
        return num_strings * extra_weight
    outside_strings = b"".join(data.split(b'"')[::2])
    # Each list, object and float has one of these characters, and so have true and false.
    num_heavy = num_strings + sum(map(outside_strings.count, b"[{.eE"))
    return outside_strings.count(b",") + num_heavy * extra_weight

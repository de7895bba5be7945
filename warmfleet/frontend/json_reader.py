"""Parses JSON from a user, and refuses first what would take too long.

Parsing holds the interpreter's lock, and three bytes of `[],` become 64 bytes of objects.
"""

import json
from typing import Any

from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend.limits import JSON_VALUE_WEIGHT, MAX_JSON_VALUES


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

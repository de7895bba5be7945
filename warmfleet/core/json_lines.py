"""What batch files and traces share: JSON Lines, as people's tools write them."""

import itertools
from collections.abc import Iterator
from typing import Any

from warmfleet.core.errors import ConfigError
from warmfleet.core.textfile import Line

_MAX_EXACT = 2**53  # A float from here on may have been any of several integers.


def one_object_a_line(lines: Iterator[Line], name: str) -> Iterator[Line]:
    """Passes `lines` on, unless they are plain JSON, of which every line would be an error."""
    lines = _without_seams(lines)
    head = list(itertools.islice(lines, 2))
    first = head[0].text.strip() if head else ""
    if first == "{":
        what, query = "spreads an object over several lines", "."
    elif first.startswith("[") and (len(head) == 1 or not first.endswith("]")):
        what, query = "is a JSON array", ".[]"
    else:
        return itertools.chain(head, lines)
    raise ConfigError(
        f"{name} {what}, but must have one JSON object on each line; `jq -c '{query}'` converts it."
    )


def _without_seams(lines: Iterator[Line]) -> Iterator[Line]:
    """Drops the U+FEFF that stands before an object where `cat` has joined two files with BOMs."""
    for line in lines:
        if not line.text.startswith("\ufeff"):
            yield line
        elif (text := line.text.lstrip("\ufeff")).strip():
            yield Line(line.number, text)


def as_integers(value: Any) -> Any:
    """3 for 3.0, alone or in a list: a dataframe's column with a gap in it holds floats."""
    if isinstance(value, list):
        return [_as_integer(item) for item in value]
    return _as_integer(value)


def _as_integer(value: object) -> object:
    if isinstance(value, float) and value.is_integer() and abs(value) < _MAX_EXACT:
        return int(value)
    return value

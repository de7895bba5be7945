"""Reads text files as people save them: any Unicode encoding, any line ending, a BOM or none.

Batch files and traces are JSON Lines, and share the allowances made here for the tools that
write them.
"""

import io
import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from warmfleet.core.errors import ConfigError

MAX_LINE_CHARS = 64 * 2**20
MAX_TEXT_CHARS = 16 * 2**20

_MAX_EXACT = 2**53  # A float from here on may have been any of several integers.

Source: TypeAlias = str | os.PathLike[str] | io.BufferedIOBase

# Python keeps bytes that do not decode as lone surrogates, which no valid text has.
_UNDECODED = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Line:
    """Holds one line of a file, or the reason why it could not be read."""

    number: int  # from 1, as an editor counts
    text: str  # without its ending; empty when there is a problem
    problem: str | None = None  # completes "line 7 ...", as in "is not valid UTF-8"


def read_lines(source: Source, max_chars: int = MAX_LINE_CHARS) -> Iterator[Line]:
    """Yields the lines that are not blank, in memory bounded by `max_chars`.

    Only LF, CRLF and CR end a line. A line that is too long or does not decode comes with a
    `problem`, and reading goes on. A file object need not be seekable, and is closed. A file that
    cannot be read, or damaged UTF-16, raises `ConfigError`.
    """
    with _opened(source) as file:
        pieces = iter(lambda: file.readline(max_chars + 1), "")
        for number, piece in enumerate(pieces, start=1):
            text = piece.removesuffix("\n")
            if len(text) > max_chars:
                # Skip the rest of the line, a piece at a time.
                while piece and not piece.endswith("\n"):
                    piece = next(pieces, "")
                yield Line(number, "", f"is longer than {max_chars:,} characters")
            elif _UNDECODED.search(text):
                yield Line(number, "", _not_valid(file))
            elif text and not text.isspace():
                yield Line(number, text)


def read_text(source: Source, max_chars: int = MAX_TEXT_CHARS) -> str:
    """Returns a small file's text, with LF endings and no BOM. A problem raises `ConfigError`."""
    with _opened(source) as file:
        text = file.read(max_chars + 1)
    if undecoded := _UNDECODED.search(text):
        number = text.count("\n", 0, undecoded.start()) + 1
        raise ConfigError(f"{name_of(source)}: line {number} {_not_valid(file)}.")
    if len(text) > max_chars:
        raise ConfigError(f"{name_of(source)} is longer than {max_chars:,} characters.")
    return text


def name_of(source: Source) -> str:
    """Returns what to call `source` in a message."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return str(getattr(source, "name", "The input"))


def _not_valid(file: io.TextIOWrapper) -> str:
    """Returns the problem of a line that does not decode in the file's encoding."""
    num_bits = file.encoding.split("-")[1]  # of a name such as "utf-8-sig" or "utf-16-le"
    return f"is not valid UTF-{num_bits}"


@contextmanager
def _opened(source: Source) -> Iterator[io.TextIOWrapper]:
    """Opens `source` as text, in the encoding that `json.loads` would take it to have."""
    try:
        with open(source, "rb") if isinstance(source, str | os.PathLike) else source as file:
            data = io.BufferedReader(file)
            # Bytes that do not decode are kept, so that a batch file loses only their line.
            yield io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), "surrogateescape")
    except UnicodeDecodeError as error:
        problem = f"is not valid {error.encoding.upper()}: {error.reason}"
        raise ConfigError(f"{name_of(source)} {problem}.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {name_of(source)}: {error.strerror or error}.") from None


def one_object_a_line(lines: Iterator[Line], name: str) -> Iterator[Line]:
    """Returns the lines of a JSON Lines file, and refuses a file of plain JSON as a whole.

    Every line of such a file would be an error, so one `ConfigError` says how to convert it.
    """
    lines = _without_inner_boms(lines)
    head = list(itertools.islice(lines, 2))
    first = head[0].text.strip() if head else ""
    if first == "{":
        what = "spreads an object over several lines"
        query = "."
    elif first.startswith("[") and (len(head) == 1 or not first.endswith("]")):
        what = "is a JSON array"
        query = ".[]"
    else:
        return itertools.chain(head, lines)
    raise ConfigError(
        f"{name} {what}, but must have one JSON object on each line; `jq -c '{query}'` converts it."
    )


def _without_inner_boms(lines: Iterator[Line]) -> Iterator[Line]:
    """Drops the U+FEFF that stands before an object where `cat` has joined two files with BOMs."""
    for line in lines:
        if not line.text.startswith("\ufeff"):
            yield line
            continue
        text = line.text.lstrip("\ufeff")
        if text.strip():
            yield Line(line.number, text)


def as_integers(value: Any) -> Any:
    """Turns whole floats such as 3.0 into integers, alone or in a list.

    A dataframe writes a column of integers as floats if the column has a gap in it.
    """
    if isinstance(value, list):
        return [_as_integer(item) for item in value]
    return _as_integer(value)


def _as_integer(value: object) -> object:
    if isinstance(value, float) and value.is_integer() and abs(value) < _MAX_EXACT:
        return int(value)
    return value

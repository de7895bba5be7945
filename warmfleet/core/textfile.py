"""Reads text files as people save them: any Unicode encoding, any line ending, a BOM or none."""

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

Source: TypeAlias = str | os.PathLike[str] | io.BufferedIOBase

# Python keeps bytes that do not decode as lone surrogates, which no valid text has.
_UNDECODED = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Line:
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
                while piece and not piece.endswith("\n"):
                    piece = next(pieces, "")
                yield Line(number, "", f"is longer than {max_chars:,} characters")
            elif _UNDECODED.search(text):
                yield Line(number, "", _not_valid(file))
            elif text and not text.isspace():
                yield Line(number, text)


def read_text(source: Source, max_chars: int = MAX_TEXT_CHARS) -> str:
    """A whole small file, with LF line endings and no BOM. Any problem raises `ConfigError`."""
    with _opened(source) as file:
        text = file.read(max_chars + 1)
    if undecoded := _UNDECODED.search(text):
        number = text.count("\n", 0, undecoded.start()) + 1
        raise ConfigError(f"{name_of(source)}: line {number} {_not_valid(file)}.")
    if len(text) > max_chars:
        raise ConfigError(f"{name_of(source)} is longer than {max_chars:,} characters.")
    return text


def name_of(source: Source) -> str:
    """What to call `source` in a message."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return str(getattr(source, "name", "The input"))


def _not_valid(file: io.TextIOWrapper) -> str:
    return f"is not valid UTF-{file.encoding.split('-')[1]}"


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


# What batch files and traces share: JSON Lines, as people's tools write them.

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

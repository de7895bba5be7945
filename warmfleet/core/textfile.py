"""Reads text files as people save them: any Unicode encoding, any line ending, a BOM or none."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, TypeAlias

from warmfleet.core.errors import ConfigError

MAX_LINE_CHARS = 64 * 2**20
MAX_TEXT_CHARS = 16 * 2**20

Source: TypeAlias = str | os.PathLike[str] | IO[bytes]

_CHUNK_BYTES = 2**18
_BOM = "\ufeff"
_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
# Stands for bytes that do not decode. No valid text decodes to a lone surrogate.
_UNDECODABLE = "\udcff"
_MARK_ERRORS = "warmfleet.undecodable"
_LINE_END = re.compile("\r\n?")


def _mark(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return _UNDECODABLE, error.end


codecs.register_error(_MARK_ERRORS, _mark)


@dataclass(frozen=True, slots=True)
class Line:
    number: int  # from 1, as an editor counts
    text: str  # without its ending; empty when there is a problem
    problem: str | None = None  # completes "line 7 ...", as in "is not valid UTF-8"


def read_lines(source: Source, max_chars: int = MAX_LINE_CHARS) -> Iterator[Line]:
    """Yields the lines that are not blank, in memory bounded by `max_chars`.

    Only LF, CRLF and CR end a line. A line that is too long or does not decode comes with a
    `problem`, and reading goes on. A file object need not be seekable, and is left open. A file
    that cannot be read raises `ConfigError`.
    """
    number, pieces, size = 0, list[str](), 0
    for encoding, chunk in _decode(source, end="\n"):
        *complete, rest = chunk.split("\n")
        for text in complete:
            number += 1
            if size + len(text) > max_chars:
                yield Line(number, "", f"is longer than {max_chars:,} characters")
            elif _UNDECODABLE in (whole := "".join([*pieces, text]) if pieces else text):
                yield Line(number, "", f"is not valid {encoding}")
            # Files that were joined with `cat` have a mark at the start of each part.
            elif (whole := whole.lstrip(_BOM)) and not whole.isspace():
                yield Line(number, whole)
            pieces, size = [], 0
        size += len(rest)
        if size <= max_chars:
            pieces.append(rest)


def read_text(source: Source, max_chars: int = MAX_TEXT_CHARS) -> str:
    """A whole small file, with LF line endings and no BOM. Any problem raises `ConfigError`."""
    text = ""
    for encoding, chunk in _decode(source):
        text += chunk
        if _UNDECODABLE in chunk:
            number = text.count("\n", 0, text.index(_UNDECODABLE)) + 1
            raise ConfigError(f"{name_of(source)}: line {number} is not valid {encoding}.")
        if len(text) > max_chars:
            raise ConfigError(f"{name_of(source)} is longer than {max_chars:,} characters.")
    return text.lstrip(_BOM)


def name_of(source: Source) -> str:
    """What to call `source` in a message."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return str(getattr(source, "name", "The input"))


def _decode(source: Source, end: str = "") -> Iterator[tuple[str, str]]:
    """Yields the encoding's name with each piece of text, whose line endings are all LF."""
    with _opened(source) as file:
        data = b""
        while len(data) < 4 and (more := file.read(_CHUNK_BYTES)):
            data += more
        encoding = _detect(data)
        name = encoding.upper().removesuffix("-LE").removesuffix("-BE")
        decoder = codecs.getincrementaldecoder(encoding)(_MARK_ERRORS)
        held = ""  # a CR whose LF may be in the next piece
        while data:
            text = held + decoder.decode(data)
            held = "\r" if text.endswith("\r") else ""
            yield name, _LINE_END.sub("\n", text.removesuffix(held))
            data = file.read(_CHUNK_BYTES)
        yield name, _LINE_END.sub("\n", held + decoder.decode(b"", final=True)) + end


def _detect(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # With no mark, the zero bytes of a first character in ASCII give the encoding away.
    match [byte == 0 for byte in head[:4]]:
        case [True, True, True, False]:
            return "utf-32-be"
        case [False, True, True, True]:
            return "utf-32-le"
        case [True, False, *_]:
            return "utf-16-be"
        case [False, True, *_]:
            return "utf-16-le"
    return "utf-8"


@contextmanager
def _opened(source: Source) -> Iterator[IO[bytes]]:
    try:
        if isinstance(source, str | os.PathLike):
            with open(source, "rb") as file:
                yield file
        else:
            yield source
    except OSError as error:
        raise ConfigError(f"Cannot read {name_of(source)}: {error.strerror or error}.") from None

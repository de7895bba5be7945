"""Lets a parser be written as plain sequential code, for text that arrives in pieces.

Each step is a generator that yields while it needs more text. No step looks further ahead than one
marker, so the time is linear and the result is the same wherever the text was cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from enum import Enum, auto
from typing import TypeAlias, TypeVar

_T = TypeVar("_T")

Step: TypeAlias = Generator[None, None, _T]
Emit: TypeAlias = Callable[[str], object]

_SPACE = re.compile(r"\s*")


@functools.cache
def _search_for(markers: tuple[str, ...]) -> Callable[[str, int], re.Match[str] | None]:
    """Finds a marker, in group 1, or the start of one at the end of the text."""
    starts = {marker[:size] for marker in markers for size in range(1, len(marker))}
    whole, begun = ("|".join(map(re.escape, each)) or "(?!)" for each in (markers, starts))
    return re.compile(rf"({whole})|(?:{begun})\Z").search


class Ending(Enum):
    """Why no more text will come."""

    NATURAL = auto()  # the model ended its turn
    STOPPED = auto()  # by a stop string or a stop token of the caller's
    OUT_OF_TOKENS = auto()


class Cursor:
    def __init__(self) -> None:
        self.ending: Ending | None = None
        self.passed: list[str] | None = None  # While this is a list, it gets the text that is read.
        self._text = ""
        self._at = 0

    @property
    def has_ended(self) -> bool:
        return self.ending is not None

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def peek(self) -> Step[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self.has_ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, *literals: str) -> Step[str]:
        """The first of these that comes next, or nothing."""
        for literal in literals:
            while literal.startswith(ahead := self._text[self._at : self._at + len(literal)]):
                if ahead == literal:
                    return literal
                if self.has_ended:
                    break
                yield
        return ""

    def take(self, *literals: str) -> Step[str]:
        found = yield from self.sees(*literals)
        return self.read(len(found))

    def take_after_space(self, *literals: str) -> Step[str]:
        yield from self.run(_SPACE)
        return (yield from self.take(*literals))

    def run(self, chars: re.Pattern[str] = _SPACE, emit: Emit | None = None) -> Step[str]:
        """Reads all that `[some characters]*` matches. Returns it, unless `emit` has had it."""
        pieces: list[str] = []
        while True:
            match = chars.match(self._text, self._at)
            assert match
            if piece := self.read(match.end() - self._at):
                (emit or pieces.append)(piece)
            if self._at < len(self._text) or self.has_ended:
                return "".join(pieces)
            yield

    def until(self, markers: tuple[str, ...], emit: Emit) -> Step[str]:
        """Emits the text before the first marker, which it leaves unread and returns, if any."""
        search = _search_for(markers)
        while True:
            match = search(self._text, self._at)
            found = match and match[1]
            end = match.start() if match and (found or not self.has_ended) else len(self._text)
            if end > self._at:
                emit(self.read(end - self._at))
            if found or self.has_ended:
                return found or ""
            yield

    def through(self, markers: tuple[str, ...], emit: Emit) -> Step[str]:
        """As `until`, and reads the marker too."""
        found = yield from self.until(markers, emit)
        return self.read(len(found))

    def unread(self, text: str) -> None:
        """Puts back the text that was read last, for a parser that had to look far ahead."""
        self._text = text + self._text[self._at :]
        self._at = 0
        num_chars = len(text)
        while self.passed and num_chars > 0:
            num_chars -= len(self.passed.pop())

    def read(self, num_chars: int) -> str:
        """Of text that a step has seen."""
        piece = self._text[self._at : self._at + num_chars]
        self._at += num_chars
        if self.passed is not None:
            self.passed.append(piece)
        return piece

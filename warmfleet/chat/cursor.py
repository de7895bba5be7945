"""Lets a parser be written as plain sequential code, for text that arrives in pieces.

Each step is a generator that yields while it needs more text. No step looks further ahead than one
marker, so the time is linear and the result is the same wherever the text was cut.

    def read_tag(cursor):
        yield from cursor.through(("<b>",), print)

    steps = read_tag(cursor)
    cursor.add("Hello <")  # `next(steps)` prints "Hello ", and holds "<" back
    cursor.add("3 <b>")    # `next(steps)` prints "<3 ", reads "<b>", and ends
"""

import functools
import re
from collections.abc import Callable, Generator, Iterable
from enum import Enum, auto
from typing import TypeAlias, TypeVar

_T = TypeVar("_T")

Step: TypeAlias = Generator[None, None, _T]  # yields to wait for text, and returns a `_T`
Emit: TypeAlias = Callable[[str], object]  # receives text as soon as it is certain

_SPACE = re.compile(r"\s*")


@functools.cache
def _search_for(markers: tuple[str, ...]) -> Callable[[str, int], re.Match[str] | None]:
    """Returns a search for a marker, in group 1, or for the start of one at the text's end."""
    starts = {marker[:size] for marker in markers for size in range(1, len(marker))}
    return re.compile(rf"({_any_of(markers)})|(?:{_any_of(starts)})\Z").search


def _any_of(texts: Iterable[str]) -> str:
    """Returns a pattern for any of these texts, which never matches if there is none."""
    return "|".join(map(re.escape, texts)) or "(?!)"


class Ending(Enum):
    """Says why no more text will come."""

    NATURAL = auto()  # the model ended its turn
    STOPPED = auto()  # by a stop string or a stop token of the caller's
    OUT_OF_TOKENS = auto()


class Cursor:
    """Holds the text that has arrived and is still unread, and offers the steps that read it."""

    def __init__(self) -> None:
        self.ending: Ending | None = None  # The owner sets it when the text is complete.
        self.passed: list[str] | None = None  # While this is a list, it gets the text that is read.
        self._text = ""
        self._at = 0

    @property
    def has_ended(self) -> bool:
        """Tells whether all the text has arrived. Some of it may still be unread."""
        return self.ending is not None

    def add(self, text: str) -> None:
        """Appends text that has arrived, and drops what has been read."""
        self._text = self._text[self._at :] + text
        self._at = 0

    def peek(self) -> Step[str]:
        """Returns the next character without reading it, or "" at the end."""
        while self._at == len(self._text) and not self.has_ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, *literals: str) -> Step[str]:
        """Returns the first of `literals` that comes next, unread, or "" if none does."""
        for literal in literals:
            while True:
                ahead = self._text[self._at : self._at + len(literal)]
                if ahead == literal:
                    return literal
                if not literal.startswith(ahead) or self.ending is not None:
                    break
                yield
        return ""

    def take(self, *literals: str) -> Step[str]:
        """Reads and returns the first of `literals` that comes next, or "" if none does."""
        found = yield from self.sees(*literals)
        return self.read(len(found))

    def take_after_space(self, *literals: str) -> Step[str]:
        """Reads any whitespace, and then does as `take`."""
        yield from self.run(_SPACE)
        return (yield from self.take(*literals))

    def run(self, chars: re.Pattern[str] = _SPACE, emit: Emit | None = None) -> Step[str]:
        """Reads all that `chars` matches: a pattern like `[a-z]*`, by default whitespace.

        Returns the text, unless it has gone to `emit`.
        """
        pieces: list[str] = []
        while True:
            match = chars.match(self._text, self._at)
            assert match
            piece = self.read(match.end() - self._at)
            if piece and emit:
                emit(piece)
            elif piece:
                pieces.append(piece)
            if self._at < len(self._text) or self.has_ended:
                return "".join(pieces)
            yield

    def until(self, markers: tuple[str, ...], emit: Emit) -> Step[str]:
        """Emits the text before the first marker. Returns that marker unread, or "" at the end."""
        search = _search_for(markers)
        while True:
            match = search(self._text, self._at)
            found = ""
            end = len(self._text)
            # The start of a marker is held back, unless no more text can complete it.
            if match and (match[1] or not self.has_ended):
                found = match[1] or ""
                end = match.start()
            if end > self._at:
                emit(self.read(end - self._at))
            if found or self.has_ended:
                return found
            yield

    def through(self, markers: tuple[str, ...], emit: Emit) -> Step[str]:
        """Does as `until`, and reads the marker too."""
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
        """Reads and returns characters that a step has already seen, so it never waits."""
        piece = self._text[self._at : self._at + num_chars]
        self._at += num_chars
        if self.passed is not None:
            self.passed.append(piece)
        return piece

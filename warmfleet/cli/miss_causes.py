"""Lays out the causes of misses as lines of text."""

import textwrap
from collections.abc import Iterator, Sequence

from warmfleet.wire.advice import MissCause

_ROW = "{:>11}  {:>9}  {:11}  {}"
_INDENT = " " * 24


def cause_lines(causes: Sequence[MissCause], notes: Sequence[str]) -> Iterator[str]:
    """A row for each, with its note below. They fit 80 columns."""
    yield _ROW.format("lost tokens", "prompts", "part", "cause")
    for each, note in zip(causes, notes, strict=True):
        yield _ROW.format(f"{each.lost_tokens:,}", f"{each.requests:,}", each.part, each.cause)
        yield from textwrap.wrap(note, 80, initial_indent=_INDENT, subsequent_indent=_INDENT)

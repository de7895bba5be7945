"""Collects the rules of a grammar in llguidance's Lark.

llguidance's lexer takes the longest match and never goes back. So fixed text stays in one literal
for as long as it can, and free text says which markers it does not hold.

The functions here return *symbols*: Lark text that can stand in the body of a rule. With
`<tool_call>` as special token 7, `spell("<tool_call>{")` returns `<[7]> "{"`.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence

from warmfleet.api.limits import MAX_CALL_GRAMMAR_CHARS
from warmfleet.chat import formats

ANY_TEXT = "/(?s:.*)/"
# Any bytes at all, as the complement of a pattern that matches nothing. Where this follows a barred
# marker, llguidance sees at once that no further text can help. With `ANY_TEXT` there, it would try
# each length up to a `maxLength`, and give up.
ANY_BYTES = r"(~/[^\s\S]/)"

_REGEX_ESCAPES = {"/": r"\/", "\n": r"\n"}
_PLACEHOLDERS = {
    formats.ID: f"/[0-9A-Za-z]{{{formats.ID_CHARS}}}/",
    formats.INDEX: "/[0-9]{1,5}/",
}


def literal(text: str) -> str:
    """Returns the symbol for exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark wants it escaped.


def either(options: Sequence[str]) -> str:
    """Returns the symbols for any one of `options`. Raises `ValueError` if there is none."""
    if not options:
        raise ValueError("a schema allows no value")
    return f"({' | '.join(options)})"


def regex(pattern: str) -> str:
    """Returns the symbol for a regular expression."""
    # The first option steps over what is escaped already.
    escaped = re.sub(r"\\.|[/\n]", lambda found: _REGEX_ESCAPES.get(found[0], found[0]), pattern)
    return f"/{escaped}/"


class GrammarRules:
    """Builds a grammar's `lines`. `special` has the id of each special token, by its text."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._special = special
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()
        self._num_chars = 0

    def new_name(self, prefix: str = "r") -> str:
        """Returns an unused name, for a rule that `define` adds later."""
        return f"{prefix}{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        """Adds a rule under a name from `new_name`."""
        self._count(body)
        self.lines.append(f"{name}: {body}")

    def _count(self, text: str) -> None:
        """Counts text against the limit, since references let a small schema ask for much work."""
        self._num_chars += len(text)
        if self._num_chars > MAX_CALL_GRAMMAR_CHARS:
            raise ValueError(f"their grammar has more than {MAX_CALL_GRAMMAR_CHARS} characters")

    def add(self, body: str, prefix: str = "r", options: str = "") -> str:
        """Adds a rule, once, and returns its name. A capital `prefix` makes it a terminal."""
        key = (prefix + options, body)
        if key in self._names:
            self._count(body)
        else:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]

    def spell(self, text: str, name: str = "") -> str:
        """Returns the symbols for fixed text, in which this model's special tokens are tokens.

        `name` takes the place of `formats.NAME`, and is always plain text.
        """
        symbols = []
        for is_plain, pieces in itertools.groupby(formats.split_markers(text), self._is_plain):
            if not is_plain:
                symbols += [_PLACEHOLDERS.get(p) or f"<[{self._special[p]}]>" for p in pieces]
                continue
            plain = "".join(pieces).replace(formats.NAME, name)
            if plain:
                symbols.append(literal(plain))
        return " ".join(symbols)

    def free(
        self, markers: Sequence[str], not_first: Sequence[str] = (), pattern: str = ANY_TEXT
    ) -> str:
        """Adds a terminal for text without `markers`, that begins with none of `not_first`."""
        barred = either([literal(marker) for marker in markers])
        parts = [pattern, f"~({ANY_TEXT} {barred} {ANY_BYTES})"]
        parts += [f"~(/\\s*/ {start} {ANY_TEXT})" for start in not_first]
        return self.add(" & ".join(parts), "T")

    def through(self, text: str, marker: str, opener: str = "") -> str:
        """Returns the symbols for `opener`, a terminal `text` from `free`, and then `marker`."""
        plain = "".join(itertools.takewhile(self._is_plain, formats.split_markers(marker)))
        rest = marker.removeprefix(plain)
        # Free text would swallow the marker's plain start, so the two must be one lexeme. A special
        # token ends that lexeme by itself. Without one, it has to end at its first match.
        if not rest:
            text = self.add(f"{text} {literal(plain)}", options="[lazy]")
        elif plain:
            text = self.add(f"{text} {literal(plain)}", "T")
        return f"{self.spell(opener)} {text} {self.spell(rest)}"

    def _is_plain(self, piece: str) -> bool:
        """Tells whether a piece of a format is text, and no special token or placeholder."""
        return piece not in _PLACEHOLDERS and piece not in self._special

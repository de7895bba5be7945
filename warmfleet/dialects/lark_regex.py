"""Rewrites a Lark grammar as one regular expression, where that is possible.

A custom tool's input is written inside a string of the model's call format, often with JSON's
escapes. llguidance can hold such a string to a regular expression, but not to a grammar. Most tool
grammars have no recursion, and then substituting each rule into its uses gives the same language:

    start: line+            becomes    (?:(?:\\+(?:.*)\\n))+
    line: "+" /.*/ "\\n"
"""

import json
import re
from collections import deque

from warmfleet.api.limits import MAX_REGEX_CHARS

_MAX_GRAMMAR_CHARS = 16 * MAX_REGEX_CHARS
_MAX_DEPTH = 64

_TOKEN = re.compile(
    r"""
      (?://|\#)[^\n]* | ->[ \t]*\w+ | [ \t\r]+      # comments, aliases and spaces mean nothing
    | ( "(?:[^"\\\n]|\\.)*"i? | /(?:[^/\\\n]|\\.)+/[is]*
      | \{\d+(?:,\d*)?\} | ~[ ]*\d+(?:\.\.\d+)? | \.\. | %?\w+(?:\.\w+)? | \n | . )
    """,
    re.VERBOSE,
)
# The terminals that a grammar may import from Lark's `common`.
_COMMON = {
    "CNAME": "[_A-Za-z][_A-Za-z0-9]*",
    "CR": r"\r",
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": "[0-9]+",
    "LCASE_LETTER": "[a-z]",
    "LETTER": "[A-Za-z]",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "UCASE_LETTER": "[A-Z]",
    "WORD": "[A-Za-z]+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
}


def regex_of_lark(grammar: str) -> str | None:
    """Returns an expression for the texts that `grammar` allows.

    It returns None for a grammar that is recursive, is too large, or uses syntax such as `%ignore`.
    """
    if len(grammar) > _MAX_GRAMMAR_CHARS:
        return None
    try:
        return _Expander(_rules(grammar)).rule("start", depth=0)
    except ValueError:
        return None


def _statements(grammar: str) -> list[list[str]]:
    """Cuts a grammar into the tokens of each statement. A line that starts with `|` goes on."""
    statements: list[list[str]] = []
    starts_line = True
    for token in filter(None, _TOKEN.findall(grammar)):
        if token == "\n":
            starts_line = True
            continue
        if not statements or (starts_line and token != "|"):
            statements.append([])
        statements[-1].append(token)
        starts_line = False
    return statements


def _rules(grammar: str) -> dict[str, list[str]]:
    """Returns the tokens of each rule's body, by the rule's name."""
    rules: dict[str, list[str]] = {}
    for statement in _statements(grammar):
        match statement:
            case ["%import", path] if path.removeprefix("common.") in _COMMON:
                name = path.removeprefix("common.")
                rules[name] = [f"/{_COMMON[name]}/"]
            case [name, ":", *body] | ["?" | "!", name, ":", *body]:
                rules[name.partition(".")[0]] = body  # A priority may follow the dot.
            case _:
                raise ValueError("a statement is neither a rule nor a known import")
    return rules


class _Expander:
    """Parses rules by recursive descent. Each method returns the expression for what it read."""

    def __init__(self, rules: dict[str, list[str]]) -> None:
        self._rules = rules
        self._expanded: dict[str, str] = {}

    def rule(self, name: str, depth: int) -> str:
        """Expands the rule `name`, or finds it expanded already."""
        if name not in self._expanded:
            # A rule is taken out while it is expanded, so a recursive use finds it missing.
            if name not in self._rules:
                raise ValueError("a rule is recursive or missing")
            tokens = deque(self._rules.pop(name))
            self._expanded[name] = self._alternatives(tokens, depth)
            if tokens:
                raise ValueError("a bracket closes nothing")
        return self._expanded[name]

    def _alternatives(self, tokens: deque[str], depth: int) -> str:
        """Reads up to a closing bracket, or to the end of the rule."""
        if depth > _MAX_DEPTH:
            raise ValueError("the grammar is nested too deeply")
        pattern = ""
        while tokens and tokens[0] not in (")", "]"):
            if tokens[0] == "|":
                pattern += tokens.popleft()
            else:
                pattern += _repeated(self._atom(tokens, depth), tokens)
            if len(pattern) > MAX_REGEX_CHARS:
                raise ValueError("the expression is too long")
        return f"(?:{pattern})" if "|" in pattern else pattern

    def _atom(self, tokens: deque[str], depth: int) -> str:
        """Reads a group, a string, a range, a regular expression or the name of a rule."""
        token = tokens.popleft()
        if token in ("(", "["):
            inner = self._alternatives(tokens, depth + 1)
            if not tokens or token + tokens.popleft() not in ("()", "[]"):
                raise ValueError("a bracket is not closed")
            return inner if token == "(" else f"(?:{inner})?"
        if token.startswith('"'):
            text = _literal(token.removesuffix("i"))
            if len(tokens) > 1 and tokens[0] == "..":
                tokens.popleft()
                return f"[{text}-{_literal(tokens.popleft())}]"
            return f"(?i:{text})" if token.endswith("i") else text
        if token.startswith("/") and len(token) > 1:
            body, _, flags = token[1:].rpartition("/")
            return f"(?{flags}:{body})"
        return self.rule(token, depth + 1)


def _repeated(atom: str, tokens: deque[str]) -> str:
    """Applies the repetition that `tokens` begins with, if there is one."""
    if not tokens or tokens[0][0] not in "?*+{~":
        return atom
    count = tokens.popleft()
    if count in ("{", "~"):
        raise ValueError("a repetition has no count")
    if count.startswith("~"):  # Lark's `~ 2..5` is `{2,5}`.
        count = "{" + count[1:].strip().replace("..", ",") + "}"
    return f"(?:{atom}){count}"


def _literal(token: str) -> str:
    """Escapes a quoted string. `re.escape` would also escape spaces, which is hard to read."""
    text = json.loads(token)
    if not isinstance(text, str):
        raise ValueError("a range ends in something other than a string")
    escaped = re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
    return re.sub(r"[\x00-\x1f]", lambda found: repr(found[0])[1:-1], escaped)

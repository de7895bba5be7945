"""Reads and writes calls in Python's syntax, as LFM2 and Llama 4 make them.

    [weather(city="Oslo", days=3), clock()]

A value is a literal, in Python's spelling or in JSON's, and is emitted as JSON while it is written.
Nothing is evaluated: any other expression makes the call malformed.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from warmfleet.chat.call_arguments import NOT_JSON, escape, parse_json, write_json
from warmfleet.chat.cursor import Cursor, Emit, Step
from warmfleet.chat.formats import PYTHON_NAME, CallFormat

_QUOTES = ('"""', "'''", '"', "'")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_MAX_DEPTH = 64
_SCALAR = re.compile(r"[\w.+-]*")
_PLAIN = re.compile(r"""[^\\"']*""")
_HEX = re.compile(r"[0-9A-Fa-f]+")
_NUM_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "a": "\a", "v": "\v", "\n": ""}
_ESCAPES |= {char: char for char in "\\'\"/"}


def read_keywords(cursor: Cursor, emit: Emit) -> Step[bool]:
    """Reads from just after a call's `(` through its `)`. Returns whether the call was whole."""
    keys: set[str] = set()
    while not (yield from cursor.take_after_space(")")):
        key = yield from cursor.run(PYTHON_NAME)
        if not (key and (yield from cursor.take_after_space("="))):
            return False
        emit(f"{', ' if keys else '{'}{write_json(key)}: ")
        keys.add(key)
        if not (
            (yield from _read_value(cursor, emit, 0)) and (yield from _read_comma(cursor, ")"))
        ):
            return False
    emit("}" if keys else "{}")
    return True


def _read_comma(cursor: Cursor, closer: str) -> Step[bool]:
    """Reads the comma after an item. Returns whether there was one, or else `closer` is next."""
    return bool((yield from cursor.take_after_space(",")) or (yield from cursor.sees(closer)))


def _read_value(cursor: Cursor, emit: Emit, depth: int) -> Step[bool]:
    """Emits one literal as JSON, and returns whether it was one."""
    start = yield from cursor.take_after_space(*_QUOTES, *_CLOSERS)
    if start in _CLOSERS:
        return depth < _MAX_DEPTH and (yield from _read_items(cursor, emit, start, depth + 1))
    if start:
        return (yield from _read_string(cursor, emit, start))
    value = parse_json((yield from cursor.run(_SCALAR)))
    if value is NOT_JSON or not (yield from cursor.peek()):  # At the end, a number may be cut.
        return False
    emit(write_json(value))
    return True


def _read_items(cursor: Cursor, emit: Emit, opener: str, depth: int) -> Step[bool]:
    """Reads a list, a tuple or a dict, from just after its opener."""
    is_dict = opener == "{"
    closer = _CLOSERS[opener]
    emit("{" if is_dict else "[")
    separator = ""
    while not (yield from cursor.take_after_space(closer)):
        if separator:
            emit(separator)
        separator = ", "
        if is_dict:
            has_key = yield from _read_value(cursor, emit, depth)
            if not (has_key and (yield from cursor.take_after_space(":"))):
                return False
            emit(": ")
        is_whole = yield from _read_value(cursor, emit, depth)
        if not (is_whole and (yield from _read_comma(cursor, closer))):
            return False
    emit("}" if is_dict else "]")
    return True


def _read_string(cursor: Cursor, emit: Emit, quote: str) -> Step[bool]:
    """Reads a string, from just after its opening `quote`. It may hold raw line breaks."""
    emit('"')
    while True:
        yield from cursor.run(_PLAIN, lambda text: emit(escape(text)))
        if (yield from cursor.take(quote)):
            emit('"')
            return True
        if not (yield from cursor.peek()):
            return False
        char = cursor.read(1)
        piece = (yield from _read_escape(cursor)) if char == "\\" else escape(char)
        if piece is None:
            return False
        emit(piece)


def _read_escape(cursor: Cursor) -> Step[str | None]:
    """Reads what follows a backslash, and returns it as JSON has it, or None if it is malformed."""
    if not (yield from cursor.peek()):
        return None
    char = cursor.read(1)
    if char not in _NUM_HEX_DIGITS:
        # As in Python, an unknown escape keeps its backslash, which a regex's `\d` relies on.
        return escape(_ESCAPES.get(char, "\\" + char))
    digits = ""
    while len(digits) < _NUM_HEX_DIGITS[char] and (yield from cursor.peek()):
        digits += cursor.read(1)
    if len(digits) < _NUM_HEX_DIGITS[char] or not _HEX.fullmatch(digits):
        return None
    code = int(digits, 16)
    if code <= 0xFFFF:  # It stays an escape, since it may be half of a surrogate pair.
        return f"\\u{code:04x}"
    return chr(code) if code <= 0x10FFFF else None


def write_calls(calls: Sequence[Mapping[str, Any]], form: CallFormat) -> str:
    """Writes the `tool_calls` of a message, for a template that does not."""
    listed = ", ".join(_write_call(call["function"]) for call in calls)
    return f"{'' if form.is_bare else form.opener}[{listed}]{form.closer}"


def _write_call(function: Mapping[str, Any]) -> str:
    arguments = function["arguments"]
    if not isinstance(arguments, Mapping):  # They did not parse, and stay as they were written.
        return f"{function['name']}({arguments})"
    keywords = [f"{key}={_write_value(value)}" for key, value in arguments.items()]
    return f"{function['name']}({', '.join(keywords)})"


def _write_value(value: object) -> str:
    return str(value) if value is None or isinstance(value, bool) else write_json(value)

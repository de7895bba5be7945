"""Reads arguments that are written as JSON or in Gemma's style, and emits JSON as they come.

Nothing is repaired here but raw line breaks in strings. Malformed arguments give text that is not
JSON, which the caller finds when it parses the whole.
"""

import json
import re
from typing import Any

from warmfleet.api import checks
from warmfleet.chat.cursor import Cursor, Emit, Step

_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_BETWEEN_BRACKETS = re.compile(r'[^"{}\[\]<]*')
_SCALAR = re.compile(r"[\w.+-]*")
_BARE_WORD = re.compile(r"[^,:{}\[\]<]*")
_DEPTH_CHANGE = {"{": 1, "[": 1, "}": -1, "]": -1}
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as some templates print them

NOT_JSON = object()  # None would mean null.


def parse_json(text: str) -> Any:
    """Returns the value that `text` spells, or `NOT_JSON`."""
    try:
        value = json.loads(_PYTHON.get(text, text))
        checks.dump_json("call", value)  # No client could read NaN or a lone surrogate.
    except (ValueError, RecursionError):
        return NOT_JSON
    return value


def write_json(value: object) -> str:
    """Returns a value as JSON, with characters outside ASCII left as they are."""
    return json.dumps(value, ensure_ascii=False)


def escape(text: str) -> str:
    """Returns `text` as it stands between the quotes of a JSON string."""
    return write_json(text)[1:-1]


def read_json(cursor: Cursor, emit: Emit) -> Step[None]:
    """Emits one JSON value as it stands. A tag outside its strings cuts it short."""
    depth = 0
    while True:
        if depth:
            yield from cursor.run(_BETWEEN_BRACKETS, emit)
        char = yield from cursor.peek()
        if char == '"':
            yield from _read_string(cursor, emit)
        elif char in ("{", "[") or (depth and char in ("}", "]")):
            depth += _DEPTH_CHANGE[char]
            emit(cursor.read(1))
        else:
            yield from cursor.run(_SCALAR, emit)
            return
        if not depth:
            return


def _read_string(cursor: Cursor, emit: Emit) -> Step[None]:
    """Emits one JSON string, from its opening quote, which must come next."""
    emit(cursor.read(1))
    while True:
        yield from cursor.run(_IN_STRING, emit)
        if not (yield from cursor.peek()):
            return
        char = cursor.read(1)
        emit(char if char >= " " else escape(char))  # Models forget to escape line breaks.
        if char == '"':
            return
        if char == "\\" and (yield from cursor.peek()):
            emit(cursor.read(1))


def _read_raw_string(cursor: Cursor, emit: Emit, quote: str) -> Step[bool]:
    """Emits the text up to `quote` as a JSON string, and returns whether it was closed."""

    def emit_piece(text: str) -> None:
        # What is still held when the text ends is the start of a quote, and no part of the string.
        if not cursor.has_ended:
            emit(escape(text))

    emit('"')
    is_closed = bool((yield from cursor.through((quote,), emit_piece)))
    if is_closed:
        emit('"')
    return is_closed


def read_quoted(cursor: Cursor, emit: Emit, quote: str) -> Step[None]:
    """Emits an object with bare keys, and with raw strings between two `quote`s, as JSON."""
    depth = 0
    while True:
        mark = yield from cursor.take_after_space(quote, *"{}[],:")
        if mark == quote:
            if not (yield from _read_raw_string(cursor, emit, quote)):
                return
        elif mark:
            emit(mark + " " if mark in ",:" else mark)
            depth += _DEPTH_CHANGE.get(mark, 0)
        elif not (yield from _read_bare_word(cursor, emit)):
            return
        if depth <= 0:
            return


def _read_bare_word(cursor: Cursor, emit: Emit) -> Step[bool]:
    """Emits a key or a scalar that has no quotes as JSON, and returns whether there was one."""
    word = (yield from cursor.run(_BARE_WORD)).strip()
    if not word:
        return False
    following = yield from cursor.peek()
    if not following:  # The word may be only the start of a key or a number.
        return False
    is_bare_key = following == ":" and word[0] != '"'
    value = NOT_JSON if is_bare_key else parse_json(word)
    emit(write_json(word if value is NOT_JSON else value))
    return True

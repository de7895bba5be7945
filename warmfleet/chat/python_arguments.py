"""Reads and writes calls in Python's syntax, as LFM2 and Llama 4 make them.

    [weather(city="Oslo", days=3), clock()]

A value is a literal, in Python's spelling or in JSON's, and is emitted as JSON while it is written.
Nothing is evaluated: any other expression makes the call malformed.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from warmfleet.chat.call_arguments import NOT_JSON, parse_json, write_json
from warmfleet.chat.cursor import Cursor, Emit, Step
from warmfleet.chat.formats import PYTHON_NAME, CallFormat
from warmfleet.chat.python_strings import read_string

_QUOTES = ('"""', "'''", '"', "'")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_MAX_DEPTH = 64
_SCALAR = re.compile(r"[\w.+-]*")


def read_keywords(cursor: Cursor, emit: Emit, raw_quote: str, is_enforced: bool) -> Step[bool]:
    """Reads from just after a call's `(` through its `)`. Returns whether the call was whole."""
    keys: set[str] = set()
    while not (yield from cursor.take_after_space(")")):
        key = yield from cursor.run(PYTHON_NAME)
        if not (key and (yield from cursor.take_after_space("="))):
            return False
        emit(f"{', ' if keys else '{'}{write_json(key)}: ")
        keys.add(key)
        yield from cursor.run()
        if raw_quote and (yield from cursor.sees(*_QUOTES)) == raw_quote:
            quote = cursor.read(1)
            is_whole = yield from read_string(
                cursor, emit, quote, is_raw=True, is_enforced=is_enforced
            )
        else:
            is_whole = yield from read_literal(cursor, emit)
        if not (is_whole and (yield from _read_comma(cursor, ")"))):
            return False
    emit("}" if keys else "{}")
    return True


def _read_comma(cursor: Cursor, closer: str) -> Step[bool]:
    """Reads the comma after an item. Returns whether there was one, or else `closer` is next."""
    return bool((yield from cursor.take_after_space(",")) or (yield from cursor.sees(closer)))


def read_literal(cursor: Cursor, emit: Emit, depth: int = 0) -> Step[bool]:
    """Emits one literal as JSON, and returns whether it was one."""
    start = yield from cursor.take_after_space(*_QUOTES, *_CLOSERS)
    if start in _CLOSERS:
        return depth < _MAX_DEPTH and (yield from _read_items(cursor, emit, start, depth + 1))
    if start:
        return (yield from read_string(cursor, emit, start))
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
            has_key = yield from read_literal(cursor, emit, depth)
            if not (has_key and (yield from cursor.take_after_space(":"))):
                return False
            emit(": ")
        is_whole = yield from read_literal(cursor, emit, depth)
        if not (is_whole and (yield from _read_comma(cursor, closer))):
            return False
    emit("}" if is_dict else "]")
    return True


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

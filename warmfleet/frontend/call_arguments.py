"""Reads a call's arguments in each `Syntax`, and emits them as JSON while they are written."""

import json
import re
from typing import Any

from warmfleet.frontend import checks
from warmfleet.frontend.cursor import Cursor, Emit, Step
from warmfleet.frontend.formats import PARAMETER
from warmfleet.frontend.schemas import JSON_TYPES, types_of
from warmfleet.frontend.tools import Schema

_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_BETWEEN_BRACKETS = re.compile(r'[^"{}\[\]<]*')
_SCALAR = re.compile(r"[\w.+-]*")
_XML_KEY = re.compile(r"[^>\n]*")
_BARE_WORD = re.compile(r"[^,:{}\[\]<]*")
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as some templates print them

NOT_JSON = object()


def parse_json(text: str) -> Any:
    try:
        value = json.loads(_PYTHON.get(text, text))
        checks.dump_json("call", value)  # No client could read NaN or a lone surrogate.
    except (ValueError, RecursionError):
        return NOT_JSON
    return value


def write_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_json(cursor: Cursor, emit: Emit) -> Step[None]:
    """One value, as it stands. A tag outside its strings cuts it short."""
    depth = 0
    while True:
        if depth:
            yield from cursor.run(_BETWEEN_BRACKETS, emit)
        char = yield from cursor.peek()
        if char == '"':
            yield from _read_string(cursor, emit)
        elif char in ("{", "[") or (depth and char in ("}", "]")):
            depth += 1 if char in "{[" else -1
            emit(cursor.read(1))
        else:
            yield from cursor.run(_SCALAR, emit)
            return
        if not depth:
            return


def _read_string(cursor: Cursor, emit: Emit) -> Step[None]:
    emit(cursor.read(1))
    while True:
        yield from cursor.run(_IN_STRING, emit)
        if not (yield from cursor.peek()):
            return
        char = cursor.read(1)
        emit(
            char if char >= " " else write_json(char)[1:-1]
        )  # Models forget to escape line breaks.
        if char == '"':
            return
        if char == "\\" and (yield from cursor.peek()):
            emit(cursor.read(1))


def _read_raw_string(cursor: Cursor, emit: Emit, closers: tuple[str, ...]) -> Step[bool]:
    """Whether it was closed."""
    emit('"')
    if closer := (yield from cursor.through(closers, lambda text: emit(write_json(text)[1:-1]))):
        emit('"')
    return bool(closer)


def read_xml(cursor: Cursor, emit: Emit, tail: str, schema: Schema) -> Step[None]:
    """Only the schema can tell the number 7 from the string."""
    opener, after_key, closer = PARAMETER
    closers = ("\n" + closer, closer)
    emit("{")
    gap = ""
    while (yield from cursor.take_after_space(opener)):
        key = (yield from cursor.run(_XML_KEY)).strip()
        if not (yield from cursor.take(after_key, after_key.strip())):
            return
        emit(f"{gap}{write_json(key)}: ")
        gap, types = ", ", types_of(key, schema)
        if types == {"string"}:
            if not (yield from _read_raw_string(cursor, emit, closers)):
                return
            continue
        pieces: list[str] = []
        if not (yield from cursor.through(closers, pieces.append)):
            return
        emit(_typed("".join(pieces), types))
    if (yield from cursor.sees(tail.strip(), "</tool_call>")):
        emit("}")


def _typed(text: str, types: set[str]) -> str:
    value = parse_json(text.strip())
    kind = JSON_TYPES.get(type(value))
    fits = kind in types or (kind == "integer" and "number" in types)
    is_text = value is NOT_JSON or kind == "string" or ("string" in types and not fits)
    return write_json(text if is_text else value)


def read_quoted(cursor: Cursor, emit: Emit, quote: str) -> Step[None]:
    depth = 0
    while True:
        mark = yield from cursor.take_after_space(quote, *"{}[],:")
        if mark == quote:
            if not (yield from _read_raw_string(cursor, emit, (quote,))):
                return
        elif mark:
            emit(mark + " " if mark in ",:" else mark)
            depth += (mark in "{[") - (mark in "}]")
        elif word := (yield from cursor.run(_BARE_WORD)).strip():
            is_key = (yield from cursor.peek()) == ":"
            value = NOT_JSON if is_key and word[0] != '"' else parse_json(word)
            emit(write_json(word if value is NOT_JSON else value))
        else:
            return
        if depth <= 0:
            return

"""Reads tool calls out of a model's text.

Qwen wraps each call in `<tool_call>` tags, anywhere in its answer. Llama 3 answers with nothing
but the calls' JSON, and so does any model whose call is enforced by a schema. The two cannot be
confused, so no option has to name the format.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from warmfleet.frontend import checks
from warmfleet.frontend.deltas import Part, TextDelta, ToolArgumentsDelta, ToolNameDelta
from warmfleet.frontend.results import ToolCall
from warmfleet.frontend.tools import ToolUse

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"
_BARE_OPENINGS = (_PYTHON_TAG, '{"name"', '{"type"', '[{"name"')
_SPACE = re.compile(r"\s*")
_BETWEEN_CALLS = re.compile(r"[\s;,]*")
_DECODER = json.JSONDecoder()
_MAX_BROKEN_CALLS = 64  # Each costs a pass over the answer.


class AnswerReader:
    """Turns one answer's text into parts."""

    def __init__(self, tools: ToolUse) -> None:
        self.parts: list[Part] = []
        self.num_calls = 0
        self._parallel = tools.parallel
        self._calls = ToolCallReader(tools.schemas, tools.barred)

    def feed(self, text: str) -> None:
        if content := self._calls.feed(text):
            self.parts.append(TextDelta(content))

    def finish(self) -> None:
        content, calls = self._calls.finish()
        if content:
            self.parts.append(TextDelta(content))
        for index, call in enumerate(calls if self._parallel else calls[:1]):
            self.parts += ToolNameDelta(index, call.name), ToolArgumentsDelta(index, call.arguments)
            self.num_calls += 1


class ToolCallReader:
    """Splits one answer, fed in pieces of any size, into its content and its calls.

    Text passes through until a call may have begun. From there on it is held to the end, so a
    call is never half sent, and what turns out to be no call is content after all.
    """

    def __init__(self, tool_names: Collection[str], barred: Collection[str] = ()) -> None:
        self._tool_names = tool_names
        self._barred = barred
        self._held = ""
        self._at_start = True
        self._in_calls = False

    def feed(self, text: str) -> str:
        """Returns the text that is now known to be content."""
        self._held += text
        if self._in_calls:
            return ""
        if self._at_start:
            compact = "".join(self._held.split())
            if compact.startswith(_BARE_OPENINGS):
                self._in_calls = True
                return ""
            if any(opening.startswith(compact) for opening in _BARE_OPENINGS):
                return ""
            self._at_start = False
        tag = self._held.find(_OPEN)
        self._in_calls = tag >= 0
        if tag < 0:
            tag = self._held.rfind("<")
            if tag < 0 or not _OPEN.startswith(self._held[tag:]):
                tag = len(self._held)
        content = self._held[:tag].rstrip()
        self._held = self._held[len(content) :]
        return content

    def finish(self) -> tuple[str, list[ToolCall]]:
        """Returns the rest of the content, and the calls."""
        if self._at_start:
            calls = _read_bare(self._held)
            # With no tag to tell, only a tool's name sets a call apart from an answer in JSON.
            if calls and all(call.name in self._tool_names for call in calls):
                return "", calls
        return _read_tagged(self._held, self._barred)


def _read_bare(text: str) -> list[ToolCall]:
    """The calls that `text` consists of, or none if it holds anything else."""
    text = text.strip().removeprefix(_PYTHON_TAG)
    calls, at = [], 0
    while (at := _skip(_BETWEEN_CALLS, text, at)) < len(text):
        value, at = _read_json(text, at)
        for item in value if isinstance(value, list) else [value]:
            if (call := _as_call(item)) is None:
                return []
            calls.append(call)
    return calls


def _read_tagged(text: str, barred: Collection[str]) -> tuple[str, list[ToolCall]]:
    content, calls = [], []
    taken = at = num_broken = 0
    while num_broken < _MAX_BROKEN_CALLS and (tag := text.find(_OPEN, at)) >= 0:
        value, at = _read_json(text, _skip(_SPACE, text, tag + len(_OPEN)))
        num_broken += value is None
        end = _skip(_SPACE, text, at)
        call = _as_call(value)
        if call and call.name not in barred and (text.startswith(_CLOSE, end) or end == len(text)):
            content.append(text[taken:tag].rstrip())
            calls.append(call)
            taken = at = end + len(_CLOSE)
    content.append(text[taken:].rstrip() if calls else text)
    return "".join(content), calls


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    assert match
    return match.end()


def _read_json(text: str, at: int) -> tuple[Any, int]:
    """The value that starts at `at` and where it ends, or None and `at`."""
    try:
        value, end = _DECODER.raw_decode(text, at)
        checks.dump_json("call", value)  # No client could read NaN or a lone surrogate.
    except (ValueError, RecursionError):
        return None, at
    return value, end


def _as_call(value: Any) -> ToolCall | None:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments, _ = _read_json(arguments, 0)
    if not isinstance(arguments, dict):
        return None
    return ToolCall(value["name"], json.dumps(arguments, ensure_ascii=False))

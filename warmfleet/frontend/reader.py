"""Takes an answer's text apart while it is written: reasoning, text and tool calls.

What may be a call is held back until its name is known. If it turns out to be none, it is text,
to the character. From its name on it is a call, and its arguments are passed on as they come.
"""

import re
from typing import Any

from warmfleet.frontend import call_arguments
from warmfleet.frontend.cursor import Cursor, Step
from warmfleet.frontend.deltas import (
    ParsedText,
    Part,
    ReasoningDelta,
    TextDelta,
    ToolArgumentsDelta,
    ToolNameDelta,
    joined,
)
from warmfleet.frontend.formats import (
    BARE,
    CHANNEL,
    CHANNELS,
    END,
    ID,
    MESSAGE,
    NAME,
    START,
    TAGGED,
    AnswerShape,
    CallFormat,
    Syntax,
)

TOOL_NAME = re.compile(r"[^\s<>\[{]*")  # where it is not a JSON string

_GAP = re.compile(r"[\s;,]*")
_NEWLINES = re.compile(r"\n*")
_ID = re.compile(r"[\w-]*")
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")
_ARGUMENT_KEYS = ("arguments", "parameters")


class AnswerReader:
    """For one choice. `hidden` are markers that it is fed, and must not pass on as text."""

    def __init__(
        self, shape: AnswerShape, hidden: frozenset[str] = frozenset(), echo: str = ""
    ) -> None:
        self._shape = shape
        self._hidden = hidden
        self._cursor = Cursor()
        self._parts: list[Part] = [TextDelta(echo)] if echo else []
        self._space: list[str] = []  # after the last text; dropped before a call or a closer
        self.num_calls = 0
        self._is_dropping = False  # a call past the only one that is wanted
        self._is_thinking = False
        self._num_tokens = self.reasoning_tokens = 0
        is_channelled = shape.formats.calls is CHANNELS
        self._steps = self._read_channels() if is_channelled else self._read_answer()
        next(self._steps)

    def feed(self, text: str, num_tokens: int = 0) -> None:
        """`num_tokens` is how many the choice has, with this text's."""
        self._num_tokens = num_tokens
        if self._is_thinking:
            self.reasoning_tokens = num_tokens
        self._cursor.add(text)
        next(self._steps, None)

    def finish(self) -> None:
        self._cursor.has_ended = True
        next(self._steps, None)
        if self._space and not self.num_calls:
            self._parts.append(TextDelta("".join(self._space)))

    def take(self) -> ParsedText:
        """What is new since the last time."""
        parts, self._parts = self._parts, []
        parts = joined(parts) if len(parts) > 1 else parts
        return ParsedText(parts, self.reasoning_tokens, self.num_calls)

    def _read_answer(self) -> Step[None]:
        shape, cursor, calls = self._shape, self._cursor, self._shape.formats.calls
        if shape.stage != "after":
            yield from self._read_thinking()
        if shape.tools is None:
            yield from cursor.until((), self._text)
            return
        # A model that is free to stray often writes one of the two commonest formats.
        strays = not shape.is_enforced
        self._text((yield from cursor.run()))
        if (calls.is_bare or strays) and not (yield from cursor.sees(calls.opener)):
            cursor.passed = []
            yield from self._read_objects(only_known=True)
            self._give_back()
        known = (TAGGED, BARE, calls) if strays else (calls,)
        by_opener = {each.opener: each for each in known}
        while opener := (yield from cursor.until(tuple(by_opener), self._text)):
            cursor.passed = []
            cursor.read(len(opener))
            yield from self._read_call(by_opener[opener])
            self._give_back()

    def _read_thinking(self) -> Step[None]:
        shape, cursor, thinking = self._shape, self._cursor, self._shape.formats.thinking
        lead = yield from cursor.run()
        opener = yield from cursor.take(thinking.opener)
        if not opener and shape.stage == "before":
            self._text(lead)
        elif not shape.splits_reasoning:
            self._text(lead + opener)
            self._text((yield from cursor.through((thinking.closer,), self._text)))
        else:
            if thinking.pad:
                yield from cursor.run(_NEWLINES)
            yield from self._read_reasoning((thinking.closer,), "" if opener else lead)
            if thinking.pad:
                yield from cursor.run(_NEWLINES)

    def _read_reasoning(self, closers: tuple[str, ...], lead: str = "") -> Step[None]:
        self._is_thinking, self.reasoning_tokens = True, self._num_tokens
        self._reasoning(lead.lstrip(self._shape.formats.thinking.pad))
        yield from self._cursor.through(closers, self._reasoning)
        self._is_thinking = False
        self._space.clear()

    def _read_channels(self) -> Step[None]:
        """Each message has a header, which names its channel and maybe a tool."""
        cursor, ends = self._cursor, (END, *CHANNELS.ends)
        if self._shape.stage == "inside":
            yield from self._read_reasoning((END,))
        while (yield from cursor.peek()):
            pieces: list[str] = []
            has_header = yield from cursor.sees(CHANNEL, START, " to=", "to=")
            if has_header and not (yield from cursor.through((MESSAGE,), pieces.append)):
                return
            header = "".join(pieces)
            if (tool := _RECIPIENT.search(header)) and self._begin_call(tool[1]):
                yield from cursor.run()
                yield from call_arguments.read_json(cursor, self._arguments)
                yield from cursor.through(ends, len)
            elif f"{CHANNEL}analysis" in header:
                yield from self._read_reasoning((END,))
            else:
                yield from cursor.through(ends, self._text)

    def _read_call(self, form: CallFormat) -> Step[None]:
        cursor = self._cursor
        if form.syntax is Syntax.OBJECT:
            yield from self._read_objects(only_known=False)
        elif name := (yield from self._read_head(form)):
            assert self._shape.tools
            if form.syntax is Syntax.XML:
                schema = self._shape.tools.schemas.get(name, {})
                yield from call_arguments.read_xml(cursor, self._arguments, form.tail, schema)
                yield from cursor.take(form.tail.strip())
            elif form.syntax is Syntax.QUOTED:
                yield from call_arguments.read_quoted(cursor, self._arguments, form.quote)
            else:
                yield from call_arguments.read_json(cursor, self._arguments)
        if cursor.passed is None and form.closer:
            self._space.clear()
            yield from cursor.take_after_space(form.closer)

    def _read_head(self, form: CallFormat) -> Step[str]:
        """Begins the call and returns its name, if it is one."""
        cursor = self._cursor
        before, after = form.head.strip().split(NAME)
        if (yield from cursor.take_after_space(before)) != before:
            return ""
        name = yield from cursor.run(TOOL_NAME)
        before_id, _, after = after.rpartition(ID)
        if before_id and (yield from cursor.take(before_id)):
            yield from cursor.run(_ID)
        is_whole = (yield from cursor.take_after_space(after)) == after
        if form.syntax is not Syntax.XML:
            yield from cursor.run()
            is_whole = (yield from cursor.peek()) == "{"
        return name if is_whole and self._begin_call(name) else ""

    def _read_objects(self, only_known: bool) -> Step[None]:
        """Calls as JSON objects, in a list or one after the other."""
        cursor = self._cursor
        is_list = yield from cursor.take_after_space("[")
        yield from cursor.run()
        while (yield from self._read_object(only_known)):
            gap = yield from cursor.run(_GAP)
            if (yield from cursor.peek()) != "{":
                if not (is_list and (yield from cursor.take("]"))):
                    self._space.append(gap if gap.isspace() else "")
                return
            cursor.passed = [gap]

    def _read_object(self, only_known: bool) -> Step[bool]:
        """Whether it was a call. Without a tag, only a tool's name tells one from an answer."""
        cursor = self._cursor
        name: object = None
        early: object = {}  # arguments that cannot be passed on as they come
        has_begun = False
        if not (yield from cursor.take("{")):
            return False
        while True:
            yield from cursor.run(_GAP)
            if (yield from cursor.peek()) != '"':
                break
            key = yield from self._read_value()
            if not (yield from cursor.take_after_space(":")):
                return has_begun
            yield from cursor.run()
            is_expected = key in ("name", "type", "id") or (name and key in _ARGUMENT_KEYS)
            if only_known and not (has_begun or is_expected):
                return False
            is_arguments = key in _ARGUMENT_KEYS and not has_begun
            if is_arguments and name and (yield from cursor.peek()) == "{":
                if not (has_begun := self._begin_call(name)):
                    return False
                yield from call_arguments.read_json(cursor, self._arguments)
                continue
            value = yield from self._read_value()
            if is_arguments:
                early = call_arguments.parse_json(value) if isinstance(value, str) else value
            elif key == "name" and not has_begun:
                name = value
                if only_known and not (isinstance(name, str) and self._is_known(name)):
                    return False
        is_closed = yield from cursor.take("}")
        if not has_begun and is_closed and isinstance(early, dict) and self._begin_call(name):
            self._arguments(call_arguments.write_json(early))
            return True
        return has_begun

    def _read_value(self) -> Step[Any]:
        pieces: list[str] = []
        yield from call_arguments.read_json(self._cursor, pieces.append)
        return call_arguments.parse_json("".join(pieces))

    def _is_known(self, name: str) -> bool:
        return self._shape.tools is not None and name in self._shape.tools.schemas

    def _begin_call(self, name: object) -> bool:
        tools = self._shape.tools
        if tools is None or not (name and isinstance(name, str)) or name in tools.barred:
            return False
        self._cursor.passed = None
        self._space.clear()
        self._is_dropping = self.num_calls > 0 and not tools.parallel
        if not self._is_dropping:
            self._parts.append(ToolNameDelta(self.num_calls, name))
            self.num_calls += 1
        return True

    def _give_back(self) -> None:
        """What was read as a possible call, and is none."""
        passed, self._cursor.passed = self._cursor.passed, None
        self._text("".join(passed or ()))

    def _arguments(self, text: str) -> None:
        if not self._is_dropping:
            self._parts.append(ToolArgumentsDelta(self.num_calls - 1, text))

    def _text(self, text: str) -> None:
        self._add(TextDelta, text, None if self._shape.tools else "")

    def _reasoning(self, text: str) -> None:
        self._add(ReasoningDelta, text, self._shape.formats.thinking.pad)

    def _add(self, kind: type[TextDelta | ReasoningDelta], text: str, space: str | None) -> None:
        """Holds back the characters of `space` at the end; None is all whitespace."""
        for marker in self._hidden:
            text = text.replace(marker, "")
        if body := text.rstrip(space):
            self._parts.append(kind("".join([*self._space, body]) if self._space else body))
            self._space.clear()
        if len(body) < len(text):
            self._space.append(text[len(body) :])

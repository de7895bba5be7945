"""Takes an answer's text apart while it is written: reasoning, text and tool calls.

What may be a call is held back until its arguments begin. If it turns out to be none, it is text,
to the character. From there on its arguments are passed on as they come. If the model then breaks
the call, it is withdrawn (see `AnswerParts`), and it is text after all, with all that follows it.
"""

import re
from typing import Any

from warmfleet.api.results import ParsedText
from warmfleet.chat import call_arguments, python_arguments
from warmfleet.chat.answer_parts import AnswerParts
from warmfleet.chat.cursor import Cursor, Ending, Step
from warmfleet.chat.formats import (
    BARE,
    CHANNEL,
    CHANNELS,
    END,
    ID,
    INDEX,
    MESSAGE,
    NAME,
    NAMESPACE,
    PYTHON_NAME,
    START,
    TAGGED,
    TOOL_NAME,
    AnswerShape,
    CallFormat,
    Syntax,
)
from warmfleet.chat.schemas import allows_key
from warmfleet.chat.tagged_arguments import TaggedArguments
from warmfleet.chat.tools import Schema

_GAP = re.compile(r"[\s;,]*")
_NEWLINES = re.compile(r"\n*")
_ID = re.compile(r"[\w-]*")
_USUAL_NAME = re.compile(r"[\w./-]+")
_INDEX = re.compile(r":\d+\Z")
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")
_MESSAGE_ENDS = (END, *CHANNELS.ends)  # of gpt-oss
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id")  # of a call that is a JSON object, beside its arguments


class AnswerReader:
    """Parses one choice: `feed` it each piece of text, `finish` it, and `take` what it has found.

    `hidden` are markers that it is fed, and must not pass on as text. `echo` begins the output.

    The `_read` methods are steps over a `Cursor`. Before a possible call, they set `cursor.passed`
    to collect the text that they read, and `_settle` gives that back if no call came of it. With
    `only_known`, the signs of a call are weak, so it counts only if it names a tool of the request.
    """

    def __init__(
        self, shape: AnswerShape, hidden: frozenset[str] = frozenset(), echo: str = ""
    ) -> None:
        self.reasoning_tokens = 0
        self._shape = shape
        self._cursor = Cursor()
        self._parts = AnswerParts(shape, hidden, echo)
        self._is_thinking = False
        self._num_tokens = 0
        is_channelled = shape.formats.calls is CHANNELS
        self._steps = self._read_channels() if is_channelled else self._read_answer()
        next(self._steps)

    @property
    def num_calls(self) -> int:
        """Returns how many calls have begun and have not been withdrawn."""
        return self._parts.num_calls

    def feed(self, text: str, num_tokens: int = 0) -> None:
        """Reads more text. `num_tokens` is how many the choice has, with this text's."""
        self._num_tokens = num_tokens
        if self._is_thinking:
            self.reasoning_tokens = num_tokens
        self._cursor.add(text)
        next(self._steps, None)

    def finish(self, ending: Ending = Ending.NATURAL) -> None:
        """Reads what was held back, now that no more text will come."""
        self._cursor.ending = ending
        next(self._steps, None)
        self._parts.finish()

    def take(self) -> ParsedText:
        """Returns what is new since the last time."""
        return ParsedText(self._parts.take(), self.reasoning_tokens, self.num_calls)

    def _read_answer(self) -> Step[None]:
        """Reads a whole answer: its reasoning, and then text with calls in it."""
        if self._shape.stage != "after":
            yield from self._read_thinking()
        if self._shape.tools is None:
            yield from self._cursor.until((), self._parts.add_text)
            return
        self._parts.add_text((yield from self._cursor.run()))
        yield from self._read_bare_calls()
        yield from self._read_text_and_calls()

    def _read_bare_calls(self) -> Step[None]:
        """Reads calls that have no opener, which can stand only at the answer's start."""
        calls = self._shape.formats.calls
        if self._shape.is_enforced and not calls.is_bare:
            return
        if (yield from self._cursor.sees(calls.opener)):
            return
        self._cursor.passed = []
        if (yield from self._read_list(calls, only_known=True)):
            yield from self._skip(calls.block_end or TAGGED.closer)
        yield from self._settle()

    def _read_text_and_calls(self) -> Step[None]:
        """Reads to the end of the answer, and tries each opener as the start of a call."""
        cursor = self._cursor
        calls = self._shape.formats.calls
        # A model that is free to stray often writes one of the two commonest formats.
        may_stray = not self._shape.is_enforced
        known = (TAGGED, BARE, calls) if may_stray else (calls,)
        by_opener = {each.opener: each for each in known}
        # It may also leave out the opener, and begin with the tag that names the tool.
        starts = tuple(by_opener)
        if calls.name_tag and (may_stray or calls.may_skip_opener):
            starts += (calls.name_tag,)
        while start := (yield from cursor.until(starts, self._parts.add_text)):
            cursor.passed = []
            if start in by_opener:
                cursor.read(len(start))
                yield from self._read_calls(by_opener[start], only_known=False)
            else:
                yield from self._read_calls(calls, only_known=True)
            yield from self._settle()

    def _settle(self) -> Step[None]:
        """Gives back, as text, what was read as a possible call and did not become a whole one."""
        cursor = self._cursor
        parts = self._parts
        passed = "".join(cursor.passed or ())
        cursor.passed = None
        if not parts.is_in_call:
            parts.add_text(passed)
            return
        # Running out of tokens is no fault of the call's, and the finish reason tells the client.
        is_at_end = not (yield from cursor.peek())
        if is_at_end and cursor.ending is Ending.OUT_OF_TOKENS:
            return
        parts.withdraw_call()
        parts.add_text(passed)
        # Nobody knows where a malformed call ends, so what looks like the next may be its argument.
        yield from cursor.until((), parts.add_text)

    def _read_thinking(self) -> Step[None]:
        """Reads the reasoning that may open an answer: as reasoning, or as text if not split."""
        shape = self._shape
        cursor = self._cursor
        parts = self._parts
        thinking = shape.formats.thinking
        calls = shape.formats.calls
        lead = yield from cursor.run()
        opener = yield from cursor.take(thinking.opener)
        ends: tuple[str, ...] = (thinking.closer,)
        if calls.ends_reasoning and shape.tools and not shape.is_enforced:
            ends += (calls.opener,)
        if not opener and shape.stage == "before":
            parts.add_text(lead)
        elif not shape.splits_reasoning:
            parts.add_text(lead + opener)
            yield from cursor.until(ends, parts.add_text)
            parts.add_text((yield from cursor.take(thinking.closer)))
        else:
            if thinking.pad:
                yield from cursor.run(_NEWLINES)
            yield from self._read_reasoning(ends, "" if opener else lead)
            if thinking.pad:
                yield from cursor.run(_NEWLINES)

    def _read_reasoning(self, ends: tuple[str, ...], lead: str = "") -> Step[None]:
        """Reads up to one of `ends`. The first is the reasoning's own closer, which is read too."""
        self._is_thinking = True
        self.reasoning_tokens = self._num_tokens
        self._parts.add_reasoning(lead.lstrip(self._shape.formats.thinking.pad))
        yield from self._cursor.until(ends, self._parts.add_reasoning)
        yield from self._cursor.take(ends[0])
        self._is_thinking = False
        self._parts.drop_space()

    def _read_channels(self) -> Step[None]:
        """Reads gpt-oss's messages. Each has a header that names its channel, and maybe a tool."""
        cursor = self._cursor
        if self._shape.stage == "inside":
            yield from self._read_reasoning((END,))
        while (yield from cursor.peek()):
            pieces: list[str] = []
            has_header = yield from cursor.sees(CHANNEL, START, " to=", "to=")
            if has_header and not (yield from cursor.through((MESSAGE,), pieces.append)):
                if cursor.ending is Ending.NATURAL and "{" in "".join(pieces):
                    self._parts.add_text("".join(pieces))  # a call that lacks the marker
                return
            header = "".join(pieces)
            tool = _RECIPIENT.search(header)
            if tool and self._expect_call(tool[1], only_known=CHANNEL not in header):
                yield from self._read_channel_call(tool[1])
            elif f"{CHANNEL}analysis" in header:
                yield from self._read_reasoning((END,))
            else:
                yield from cursor.through(_MESSAGE_ENDS, self._parts.add_text)

    def _read_channel_call(self, name: str) -> Step[None]:
        """Reads the body of a gpt-oss message that is addressed to a tool."""
        cursor = self._cursor
        cursor.passed = []
        if (yield from self._read_arguments(CHANNELS, name)):
            yield from cursor.through(_MESSAGE_ENDS, lambda rest: None)  # Drop what is left of it.
            cursor.passed = None
        else:
            yield from self._settle()
            yield from cursor.through(_MESSAGE_ENDS, self._parts.add_text)

    def _read_calls(self, form: CallFormat, only_known: bool) -> Step[None]:
        """Reads the calls that follow one opener, and then the closer."""
        cursor = self._cursor
        yield from cursor.take_after_space(form.block_end)
        strays_to_json = form.opener == TAGGED.opener and (yield from cursor.peek()) == "{"
        if form.syntax in (Syntax.OBJECT, Syntax.PYTHON) or strays_to_json:
            if (yield from self._read_list(form, only_known=False)):
                yield from self._skip(form.closer or form.block_end)
            return
        while name := (yield from self._read_head(form, only_known)):
            if not (yield from self._read_arguments(form, name)):
                return
            yield from self._skip(form.tail)
            if form.is_grouped:
                yield from cursor.run()
            if not (form.is_grouped and (yield from cursor.sees(form.name_tag))):
                yield from self._skip(form.closer)
                return

    def _skip(self, marker: str) -> Step[None]:
        """Drops a marker that follows a finished call, if the model wrote it."""
        marker = marker.strip()
        if marker and (yield from self._cursor.take_after_space(marker)):
            self._cursor.passed = []

    def _read_head(self, form: CallFormat, only_known: bool) -> Step[str]:
        """Reads a call's head. Returns the tool's name, or nothing if this is no call."""
        cursor = self._cursor
        before, after = form.head.strip().split(NAME)
        before = before.removesuffix(NAMESPACE)
        if (yield from cursor.take(before)) != before:
            return ""
        yield from cursor.run()
        name = yield from cursor.run(TOOL_NAME)
        is_whole = True
        if form.has_numbered_ids:
            is_whole = bool(_INDEX.search(name))
            name = _INDEX.sub("", name.removeprefix(NAMESPACE))
            after = after.partition(INDEX)[2]
        if form.has_ids:
            before_id, _, after = after.partition(ID)
            is_whole = bool((yield from cursor.take(before_id)))
            yield from cursor.run(_ID)
        if after and not (yield from cursor.take_after_space(after.strip())):
            is_whole = False
        # Where a marker is missing, other text may have run into the name.
        is_doubtful = not (is_whole and _USUAL_NAME.fullmatch(name))
        return name if self._expect_call(name, only_known or is_doubtful) else ""

    def _read_arguments(self, form: CallFormat, name: str) -> Step[bool]:
        """Reads the arguments that follow a head, and returns whether the call is finished."""
        shape = self._shape
        cursor = self._cursor
        emit = self._parts.add_arguments
        if form.syntax is Syntax.XML:
            assert shape.tools
            arguments = TaggedArguments(
                cursor, form, shape.tools, name=name, is_enforced=shape.is_enforced
            )
            is_whole = yield from arguments.read(emit)
            return is_whole and self._finish_call()
        yield from cursor.run()
        if (yield from cursor.peek()) != "{":
            return False
        if form.syntax is Syntax.QUOTED:
            yield from call_arguments.read_quoted(cursor, emit, form.quote)
        else:
            yield from call_arguments.read_json(cursor, emit)
        # A stray brace or an unescaped quote closes the object early, and then its rest follows.
        space = yield from cursor.run()
        if (yield from cursor.sees(",", '"', "]", form.quote)) or not self._finish_call():
            return False
        cursor.passed = [space]
        return True

    def _read_list(self, form: CallFormat, only_known: bool) -> Step[bool]:
        """Reads calls that are JSON objects, or Python's. Returns whether all were whole."""
        cursor = self._cursor
        is_list = bool((yield from cursor.take_after_space("[")))
        yield from cursor.run()
        # Llama and LFM2 know both syntaxes, and may take either where no grammar decides.
        is_python = form.syntax is Syntax.PYTHON
        if not self._shape.is_enforced and (is_python or form.is_bare):
            is_python = (yield from cursor.peek()) != "{"
        if is_python:
            return is_list and (yield from self._read_python_calls(form, only_known))
        return (yield from self._read_objects(is_list, only_known))

    def _read_python_calls(self, form: CallFormat, only_known: bool) -> Step[bool]:
        """Reads `name(key=value), name()]`, and returns whether all the calls were whole."""
        cursor = self._cursor
        while True:
            name = yield from cursor.run(PYTHON_NAME)
            if not ((yield from cursor.take("(")) and self._expect_call(name, only_known)):
                return False
            is_whole = yield from python_arguments.read_keywords(
                cursor, self._parts.add_arguments, form.raw_quote, self._shape.is_enforced
            )
            # A quote that was not escaped may close the call early, and then its rest follows.
            yield from cursor.run()
            if not (is_whole and (yield from cursor.peek()) in (",", "]", "<", "")):
                return False
            if not self._finish_call():
                return False
            has_comma = yield from cursor.take(",")
            if (yield from cursor.take_after_space("]")) or not has_comma:
                cursor.passed = []
                return True

    def _read_objects(self, is_list: bool, only_known: bool) -> Step[bool]:
        """Reads calls that are JSON objects, in a list or in a row. Returns whether all were."""
        cursor = self._cursor
        while (yield from self._read_object(only_known)):
            gap = yield from cursor.run(_GAP)
            if (yield from cursor.peek()) != "{":
                has_list_ended = is_list and bool((yield from cursor.take("]")))
                # Whitespace after the last call belongs to any text that follows.
                cursor.passed = [gap] if gap.isspace() and not has_list_ended else []
                return True
        return False

    def _read_object(self, only_known: bool) -> Step[bool]:
        """Reads `{"name": …, "arguments": …}`, and returns whether that was a whole call.

        Without an opener before it, only a known tool's name tells a call from an answer in JSON.
        """
        cursor = self._cursor
        members: dict[str, Any] = {}  # all but arguments that are passed on as they come
        if not (yield from cursor.take("{")):
            return False
        yield from cursor.run(_GAP)
        while (yield from cursor.peek()) == '"':
            if not (yield from self._read_member(members, only_known)):
                return False
            yield from cursor.run(_GAP)
        is_closed = bool((yield from cursor.take("}")))
        if self._parts.is_in_call:
            return (yield from self._finish_object(members, is_closed))
        return is_closed and self._call_at_once(members, only_known)

    def _read_member(self, members: dict[str, Any], only_known: bool) -> Step[bool]:
        """Reads one key and value of an object, and returns whether it may still be a call."""
        cursor = self._cursor
        parts = self._parts
        key = yield from self._read_value()
        if not (isinstance(key, str) and (yield from cursor.take_after_space(":"))):
            return False
        yield from cursor.run()
        name = members.get("name")
        # Give up early on an answer in JSON, so that it is streamed and not held back.
        is_expected = key in _CALL_KEYS or (bool(name) and key in _ARGUMENT_KEYS)
        if only_known and not (parts.is_in_call or is_expected):
            return False
        is_arguments = key in _ARGUMENT_KEYS and not parts.is_in_call
        if is_arguments and name and (yield from cursor.peek()) == "{":
            if not self._expect_call(name, only_known):
                return False
            yield from call_arguments.read_json(cursor, parts.add_arguments)
            return True
        members[key] = yield from self._read_value()
        if key == "name" and only_known:
            return self._is_known(members[key])
        return True

    def _finish_object(self, members: dict[str, Any], is_closed: bool) -> Step[bool]:
        """Finishes a call whose arguments have been passed on, unless a brace was out of place."""
        assert self._shape.tools
        schema = self._shape.tools.schemas.get(str(members["name"]), {})
        if any(allows_key(key, schema) for key in members.keys() - _CALL_KEYS):
            return False  # The arguments were closed early, and some are left outside.
        if not (is_closed or self._shape.is_enforced):
            # A missing last brace is forgiven where the call clearly ends, and has one meaning.
            if (yield from self._cursor.peek()) not in ("", "<", "]", "{"):
                return False
            if _may_lack_inner_brace(call_arguments.parse_json(self._parts.arguments), schema):
                return False
        return self._finish_call()

    def _call_at_once(self, members: dict[str, Any], only_known: bool) -> bool:
        """Makes a call of an object whose arguments came before its name, as a string, or never."""
        given = [members[key] for key in _ARGUMENT_KEYS if key in members]
        if members.keys() - {*_CALL_KEYS, *_ARGUMENT_KEYS}:  # These may be meant as arguments.
            return False
        arguments = given[0] if given else {}
        if isinstance(arguments, str):
            arguments = call_arguments.parse_json(arguments)
        if not (isinstance(arguments, dict) and self._expect_call(members.get("name"), only_known)):
            return False
        self._parts.add_arguments(call_arguments.write_json(arguments))
        return self._finish_call()

    def _read_value(self) -> Step[Any]:
        """Reads one whole JSON value, and returns it or `NOT_JSON`."""
        pieces: list[str] = []
        yield from call_arguments.read_json(self._cursor, pieces.append)
        return call_arguments.parse_json("".join(pieces))

    def _is_known(self, name: object) -> bool:
        """Tells whether `name` is that of one of the request's tools."""
        tools = self._shape.tools
        return tools is not None and isinstance(name, str) and name in tools.schemas

    def _expect_call(self, name: object, only_known: bool) -> bool:
        """Returns whether a call to `name` is allowed, and if so makes ready for its arguments."""
        tools = self._shape.tools
        if tools is None or not (name and isinstance(name, str)) or name in tools.barred:
            return False
        if only_known and name not in tools.schemas:
            return False
        self._parts.expect_call(name)
        return True

    def _finish_call(self) -> bool:
        """Finishes the current call if its arguments are a JSON object, and returns whether so."""
        if not isinstance(call_arguments.parse_json(self._parts.arguments), dict):
            return False
        self._parts.finish_call()
        self._cursor.passed = []
        return True


def _may_lack_inner_brace(arguments: object, schema: Schema) -> bool:
    """Tells whether a call that is one closing brace short could have been meant in two ways.

    The arguments `{"a": {"b": 1, "c": 2}}` are right if the missing brace is the call's own. But
    they may also be `{"a": {"b": 1}, "c": 2}`, closed with the call's brace.
    """
    if not isinstance(arguments, dict) or not arguments:
        return False
    last_key = next(reversed(arguments))
    if last_key in _CALL_KEYS and not allows_key(last_key, schema):
        return True
    inner = arguments[last_key]
    while isinstance(inner, dict) and len(inner) == 1:
        [inner] = inner.values()
    return isinstance(inner, dict) and len(inner) > 1

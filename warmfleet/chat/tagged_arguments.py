"""Reads the arguments of an XML call, and emits them as JSON while they are written.

These formats escape nothing, so a tag inside a value can mean two things:

    <parameter=path>                    <parameter=text>
    a.txt                               A call looks like this:
    <parameter=text>                    <parameter=city>
    Hello                               Oslo
    </parameter>                        </parameter>
                                        </parameter>

On the left the model forgot a closing tag, and on the right it quotes the format. The reader tells
them apart by the tool's schema, by where a tag stands on its line, and by what follows it. Where
those do not settle it, the call is malformed: a guess could hand a tool the wrong arguments.
"""

import ast
import re
import warnings
from enum import Enum, auto
from typing import TypeAlias

from warmfleet.chat.call_arguments import NOT_JSON, escape, parse_json, read_json, write_json
from warmfleet.chat.cursor import Cursor, Emit, Ending, Step
from warmfleet.chat.formats import KEY, TOOL_NAME, CallFormat
from warmfleet.chat.python_arguments import read_literal
from warmfleet.chat.schemas import JSON_TYPES, allows_key, types_of
from warmfleet.chat.tools import ToolUse

_MAX_PYTHON_CHARS = 2**16  # A syntax tree takes a hundred times the memory of its source.
_LAST_CLOSING_TAG = re.compile(r"</([^<>\s]*)>?\s*\Z")


class _Outcome(Enum):
    """Says why no further argument follows."""

    CALL_ENDS = auto()
    MALFORMED = auto()


# What comes after a value: the next argument's key, whose tag has been read, or no more of them.
_Next: TypeAlias = str | _Outcome


class _Value:
    """Collects one value. It holds back line breaks at the end, which may belong to a tag."""

    def __init__(self, emit: Emit | None, starts_line: bool) -> None:
        self.is_at_line_start = starts_line
        self.num_open_tags = 0  # parameter tags that the value quotes, and has not yet closed
        self.quotes_tags = False  # It has quoted a tag where a real one would stand.
        self._emit = emit  # None unless the value is a string, and so can be streamed
        self._pieces: list[str] = []
        self._held = ""

    @property
    def text(self) -> str:
        """Returns the value so far, without the line breaks that are held back."""
        return "".join(self._pieces)

    def add(self, text: str) -> None:
        """Appends text to the value."""
        self.is_at_line_start = text.endswith("\n")
        text = self._held + text
        # At most two: one that pads the value, and one that follows its missing closing tag.
        body = text.removesuffix("\n").removesuffix("\n")
        self._held = text[len(body) :]
        self._pass_on(body)

    def end(self, layout: str) -> None:
        """Ends the value, without as many of its last line breaks as `layout` has."""
        self._pass_on(self._held[len(layout) :])

    def _pass_on(self, text: str) -> None:
        self._pieces.append(text)
        if text and self._emit:
            self._emit(escape(text))


class TaggedArguments:
    """Reads the arguments of one call to the tool `name`, from just after the call's head."""

    def __init__(
        self, cursor: Cursor, form: CallFormat, tools: ToolUse, name: str, is_enforced: bool
    ) -> None:
        assert form.tags
        self._cursor = cursor
        self._form = form
        self._tags = form.tags
        self._tools = tools
        self._name = name
        self._schema = tools.schemas.get(name, {})
        self._is_enforced = is_enforced
        self._call_ends = tuple(filter(None, (form.tail.strip(), form.closer.strip())))
        self._call_start = form.name_tag or form.opener
        self._markers = (self._tags.closer, self._tags.opener, self._call_start, *self._call_ends)
        self._keys: set[str] = set()
        self._has_line_breaks = False  # whether each argument of this call starts a line

    def read(self, emit: Emit) -> Step[bool]:
        """Emits the arguments, and returns whether they were whole. The tail stays unread."""
        self._has_line_breaks = "\n" in (yield from self._cursor.run())
        following = yield from self._read_next_tag()
        if following is _Outcome.CALL_ENDS:
            # GLM has no tag around a name, so `<tool_call> and </tool_call>` may be mere prose.
            if not self._form.name_tag and self._name not in self._tools.schemas:
                return False
            emit("{")
        while isinstance(following, str):
            following = yield from self._read_argument(following, emit)
        if following is _Outcome.MALFORMED:
            return False
        emit("}")
        return True

    def _read_next_tag(self) -> Step[_Next]:
        """Reads the tag of the next argument, or finds the call's end, where one of them is due."""
        if (yield from self._cursor.take(self._tags.opener)):
            return (yield from self._read_key())
        is_end = yield from self._cursor.sees(*self._call_ends)
        return _Outcome.CALL_ENDS if is_end else _Outcome.MALFORMED

    def _read_key(self) -> Step[_Next]:
        """Reads a key and the end of its tag."""
        key = (yield from self._cursor.run(KEY)).strip()
        is_closed = yield from self._cursor.take(self._tags.key_closer)
        return key if key and is_closed else _Outcome.MALFORMED

    def _read_argument(self, key: str, emit: Emit) -> Step[_Next]:
        """Reads the value of `key`, emits both as JSON, and says what is next."""
        cursor = self._cursor
        # A grammar cannot keep a model from repeating a key that the schema does not state.
        if key in self._keys and not self._is_enforced:
            return _Outcome.MALFORMED
        types = yield from self._read_types(key)
        if types is None:
            return _Outcome.MALFORMED
        before_key = ", " if self._keys else "{"
        emit(f"{before_key}{write_json(key)}: ")
        self._keys.add(key)

        # Only a value that must be a string can be passed on before it is whole.
        is_string = types == {"string"}
        if is_string:
            emit('"')
        is_padded = bool((yield from cursor.take(self._tags.pad)))
        value = _Value(emit if is_string else None, starts_line=is_padded)
        if self._is_enforced:
            following = yield from self._read_enforced_value(value, types)
        else:
            following = yield from self._read_free_value(value, is_padded)
        if following is _Outcome.MALFORMED:
            return following
        rest = '"' if is_string else _typed(value.text, types)
        if rest is None:
            return _Outcome.MALFORMED
        emit(rest)
        return following

    def _read_types(self, key: str) -> Step[set[str] | None]:
        """Reads the tag that opens a value, and returns the value's types, or None without it."""
        tags = self._tags
        if tags.value_opener:
            for_text = tags.value_opener.strip()
            for_json = tags.json_opener.strip()
            found = yield from self._cursor.take_after_space(for_text, for_json)
            if not found:
                return None
            if for_json:  # The tag itself says whether the value is a string.
                return {"string"} if found == for_text else set(JSON_TYPES.values()) - {"string"}
        return types_of(key, self._schema)

    def _read_up_to(self, markers: tuple[str, ...], value: _Value) -> Step[str]:
        """Adds the text before the next marker to `value`, and returns that marker unread."""

        def add(text: str) -> None:
            # What is still held when the text ends is the start of a tag, and no part of the value.
            if not self._cursor.has_ended:
                value.add(text)

        # Text that `_is_call_over` put back is read after the end, and all of it counts.
        is_rereading = self._cursor.has_ended
        return (yield from self._cursor.until(markers, value.add if is_rereading else add))

    def _read_enforced_value(self, value: _Value, types: set[str]) -> Step[_Next]:
        """Reads a value under a grammar, which lets no raw string hold a tag that could end it."""
        cursor = self._cursor
        tags = self._tags
        if types and "string" not in types:  # JSON can hold any tag, inside its quotes.
            read_value = read_literal if tags.prints_python else read_json
            yield from read_value(cursor, value.add)
        endings = self._form.value_endings()
        marker = yield from self._read_up_to(endings.all(), value)
        if not marker:
            return _Outcome.MALFORMED
        value.end("")
        if marker == endings.closed:
            cursor.read(len(marker))
        yield from cursor.take(tags.gap)
        return (yield from self._read_next_tag())

    def _read_free_value(self, value: _Value, is_padded: bool) -> Step[_Next]:
        """Reads a value that nothing binds. Each step gives None for a tag that is only text."""
        while marker := (yield from self._read_up_to(self._markers, value)):
            following = None
            if marker == self._tags.closer:
                following = yield from self._at_closer(value, is_padded)
            elif marker == self._tags.opener:
                following = yield from self._at_opener(value)
            elif marker == self._call_start:
                value.quotes_tags |= self._is_where_tags_stand(value)
                value.add(self._cursor.read(len(marker)))
            else:
                following = yield from self._at_call_end(value, marker)
            if following is not None:
                return following
        return _Outcome.MALFORMED

    def _is_where_tags_stand(self, value: _Value) -> bool:
        """Tells whether a tag at this point is laid out as the call's real tags are."""
        return value.is_at_line_start or not self._has_line_breaks

    def _at_closer(self, value: _Value, is_padded: bool) -> Step[_Next | None]:
        """Reads a closing tag, which ends the value if another tag or the call's end follows."""
        cursor = self._cursor
        tags = self._tags
        closer = cursor.read(len(tags.closer))
        if value.num_open_tags:
            value.num_open_tags -= 1
            value.add(closer)
            return None
        space = yield from cursor.run()
        if (yield from cursor.sees(tags.opener, *self._call_ends)):
            value.end(tags.pad)
            return (yield from self._read_next_tag())
        # Other text follows. If the tag stands just where a real one would, that text may as well
        # be the next value, without its opening tag.
        ends_line = "\n" in space or not self._has_line_breaks
        looks_real = value.is_at_line_start if is_padded else ends_line
        if looks_real or cursor.has_ended:
            return _Outcome.MALFORMED
        value.add(closer + space)
        return None

    def _at_opener(self, value: _Value) -> Step[_Next | None]:
        """Reads an opening tag inside a value: the next argument's, or one that is quoted."""
        cursor = self._cursor
        tags = self._tags
        opener = cursor.read(len(tags.opener))
        spelled = yield from cursor.run(KEY)
        key = spelled.strip()
        is_whole = yield from cursor.sees(tags.key_closer)
        if cursor.has_ended and not is_whole:
            return _Outcome.MALFORMED
        is_awaited = key not in self._keys and allows_key(key, self._schema)
        # A tag with a key that is still missing most likely begins the next argument.
        if is_whole and is_awaited and not value.quotes_tags:
            if not self._is_where_tags_stand(value):
                return _Outcome.MALFORMED
            cursor.read(len(tags.key_closer))
            return self._end_unclosed(value, key)
        if self._is_where_tags_stand(value):
            value.num_open_tags += 1
            value.quotes_tags = True
        value.add(opener + spelled)
        return None

    def _at_call_end(self, value: _Value, marker: str) -> Step[_Next | None]:
        """Handles the call's end tag inside a value: the real end, or one that is quoted."""
        if not value.quotes_tags and (yield from self._is_call_over(marker)):
            return self._end_unclosed(value, _Outcome.CALL_ENDS)
        if self._cursor.ending in (Ending.STOPPED, Ending.OUT_OF_TOKENS):
            return _Outcome.MALFORMED
        value.add(self._cursor.read(len(marker)))
        return None

    def _is_call_over(self, marker: str) -> Step[bool]:
        """Looks past a call's end tag in an open value, to see whether the value goes on.

        It does not if another call follows at once, or if the model ends with no further tag.
        """
        cursor = self._cursor
        form = self._form
        ahead = [cursor.read(len(marker))]
        for tag in (form.closer.strip(), form.opener, form.name_tag):
            ahead.append((yield from cursor.run()))
            ahead.append((yield from cursor.take(tag)))
        if self._call_start in ahead:
            name = yield from cursor.run(TOOL_NAME)
            ahead.append(name)
            is_over = name in self._tools.schemas
        else:
            later_tag = yield from cursor.until(self._markers, ahead.append)
            is_over = not later_tag and cursor.ending is Ending.NATURAL
        cursor.unread("".join(ahead))
        return is_over

    def _end_unclosed(self, value: _Value, following: _Next) -> _Next:
        """Ends a value that lacks its closing tag, unless it ends with a misspelled one."""
        text = value.text
        last_tag = _LAST_CLOSING_TAG.search(text)
        closes_nothing = last_tag is not None and f"<{last_tag[1] or '/>'}" not in text
        last_line = text.rstrip().rpartition("\n")[2]
        if closes_nothing or self._tags.closer.removeprefix("</") in last_line:
            return _Outcome.MALFORMED
        value.end(self._tags.pad + self._tags.gap)
        return following


def _typed(text: str, types: set[str]) -> str | None:
    """Returns a raw value as JSON, or None for a list or an object that is malformed.

    Only the schema can tell the number 7 from the string "7".
    """
    bare = text.strip()
    value = parse_json(bare)
    if value is NOT_JSON and bare.startswith(("[", "{")) and types and "string" not in types:
        value = _parse_python(bare)
        if value is NOT_JSON:
            return None
    kind = JSON_TYPES.get(type(value))
    # A value that parses as JSON is still text if the schema allows a string and not its type.
    fits = kind in types or (kind == "integer" and "number" in types)
    is_text = value is NOT_JSON or kind == "string" or ("string" in types and not fits)
    return write_json(text if is_text else value)


def _parse_python(text: str) -> object:
    """Parses a list or a dict in Python's spelling, which some templates teach their models."""
    if len(text) > _MAX_PYTHON_CHARS:
        return NOT_JSON
    try:
        with warnings.catch_warnings(action="ignore"):  # An unknown escape would be logged.
            return parse_json(write_json(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return NOT_JSON

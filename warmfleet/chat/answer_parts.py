"""Collects the parts of an answer as its reader finds them, until the caller takes them."""

from warmfleet.api.results import (
    Part,
    ReasoningDelta,
    TextDelta,
    ToolArgumentsDelta,
    ToolNameDelta,
    joined,
)
from warmfleet.chat.formats import AnswerShape


class AnswerParts:
    """Holds the text, reasoning and calls of one choice that have not been taken yet.

    Arguments are passed on while they are written, before anyone knows that the call will end well.
    Two rules keep a client from acting on one that does not. The brace that closes the arguments is
    held back until `finish_call`, so they never parse as JSON before. And `withdraw_call` removes a
    call altogether if none of it has been taken, which always holds for an answer that is not
    streamed.
    """

    def __init__(self, shape: AnswerShape, hidden: frozenset[str], echo: str) -> None:
        self.num_calls = 0
        self.is_in_call = False
        self._shape = shape
        self._hidden = hidden  # markers to remove from the text
        self._parts: list[Part] = [TextDelta(echo)] if echo else []
        self._space: list[str] = []  # after the last text; dropped before a call or a closer
        self._name = ""
        self._arguments: list[str] = []
        self._held_brace = ""
        self._is_dropping = False  # a call past the only one that is wanted
        self._call_start: int | None = None  # in `_parts`; None once the call's name is taken

    @property
    def arguments(self) -> str:
        """Returns the arguments of the latest call, so far."""
        return "".join(self._arguments)

    def take(self) -> list[Part]:
        """Returns the parts that are new since the last time."""
        parts = self._parts
        self._parts = []
        self._call_start = None
        return joined(parts) if len(parts) > 1 else parts

    def add_text(self, text: str) -> None:
        """Adds text of the answer itself."""
        # With tools, trailing whitespace may turn out to stand before a call.
        self._add(TextDelta, text, None if self._shape.tools else "")

    def add_reasoning(self, text: str) -> None:
        """Adds reasoning, but holds back the padding that may stand before its closer."""
        self._add(ReasoningDelta, text, self._shape.formats.thinking.pad)

    def drop_space(self) -> None:
        """Forgets the whitespace at the end of the text, which belongs to a marker."""
        self._space.clear()

    def finish(self) -> None:
        """Passes on the whitespace at the answer's end, unless it only follows calls."""
        if self._space and not self.num_calls:
            self._parts.append(TextDelta("".join(self._space)))

    def expect_call(self, name: str) -> None:
        """Names the next call. It begins only with the first piece of its arguments."""
        self._name = name
        self._arguments = []
        self._held_brace = ""

    def add_arguments(self, text: str) -> None:
        """Adds a piece of the current call's JSON, and holds back a brace that may close it."""
        if not self.is_in_call:
            self._begin_call()
        self._arguments.append(text)
        text = self._held_brace + text
        self._held_brace = "}" if text.endswith("}") else ""
        self._pass_arguments(text.removesuffix("}"))

    def finish_call(self) -> None:
        """Ends a call that was well formed."""
        self._pass_arguments(self._held_brace)
        self._space.clear()
        self.is_in_call = False

    def withdraw_call(self) -> None:
        """Ends a call that was malformed. What has been taken of it stays unfinished."""
        self.is_in_call = False
        if self._is_dropping:
            return
        self.num_calls -= 1
        if self._call_start is not None:
            del self._parts[self._call_start :]

    def _begin_call(self) -> None:
        """Announces the expected call, unless it is a second one and only one is wanted."""
        assert self._shape.tools
        self.is_in_call = True
        self._is_dropping = self.num_calls > 0 and not self._shape.tools.parallel
        if not self._is_dropping:
            self._call_start = len(self._parts)
            self._parts.append(ToolNameDelta(self.num_calls, self._name))
            self.num_calls += 1

    def _pass_arguments(self, text: str) -> None:
        if text and not self._is_dropping:
            self._parts.append(ToolArgumentsDelta(self.num_calls - 1, text))

    def _add(self, kind: type[TextDelta | ReasoningDelta], text: str, space: str | None) -> None:
        """Adds text, and holds back the `space` at its end. None means all whitespace."""
        for marker in self._hidden:
            text = text.replace(marker, "")
        body = text.rstrip(space)
        if body:
            self._parts.append(kind("".join([*self._space, body]) if self._space else body))
            self._space.clear()
        if len(body) < len(text):
            self._space.append(text[len(body) :])

"""How each family of models writes reasoning and tool calls.

`reader` parses by these tables and `answer_grammar` enforces by them. An entry spells its format as
the family's template does, so that the next turn's prompt repeats an enforced call exactly.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, Self

from warmfleet.frontend.tools import ToolUse

NAME, ID = "\0name", "\0id"  # stand for a tool's name and a call's id
ID_CHARS = 9  # letters and digits, in every format that has ids

_MARKER = re.compile(rf"(<[^<>\s=]+>|\[/?[A-Z_]+\]|{NAME}|{ID})")


def split_markers(text: str) -> list[str]:
    """Into what may be a special token, `NAME`, `ID`, and the text between those."""
    return list(filter(None, _MARKER.split(text)))


class Syntax(Enum):
    """Of a call's arguments."""

    OBJECT = auto()  # JSON, inside an object that also has the name
    JSON = auto()
    XML = auto()  # a `PARAMETER` for each
    QUOTED = auto()  # like JSON, with bare keys, and raw strings between two `quote`s


PARAMETER = ("<parameter=", ">\n", "</parameter>")  # a key, then a value on lines of its own
CHANNEL, MESSAGE, START, END = "<|channel|>", "<|message|>", "<|start|>", "<|end|>"


@dataclass(frozen=True, slots=True)
class CallFormat:
    """A call is `opener + head + arguments + tail + closer`."""

    clue: str  # in the source of a template that writes it
    syntax: Syntax
    opener: str
    head: str
    tail: str = ""
    closer: str = ""
    gap: str | None = ""  # between two calls; None if the template takes only one
    bracket: str = ""  # starts a JSON list of all the calls, which share one opener
    quote: str = ""
    ends: tuple[str, ...] = ()  # tokens that end a turn with a call
    is_bare: bool = False  # the opener is mostly left out, and the call is the whole answer
    other_heads: tuple[str, ...] = ()  # that the model writes, and its template does not

    @property
    def has_ids(self) -> bool:
        return ID in self.head + self.tail


_OBJECT = f'{{"name": "{NAME}", "arguments": '
_WITH_ID = f', "id": "{ID}"}}'

TAGGED = CallFormat(  # Qwen 2.5 and 3, Granite 4, Hermes
    "<tool_call>", Syntax.OBJECT, "<tool_call>", "\n" + _OBJECT, "}\n", "</tool_call>", "\n"
)
BARE = CallFormat(  # Llama 3
    "ipython",
    Syntax.OBJECT,
    "<|python_tag|>",
    f'{{"name": "{NAME}", "parameters": ',
    "}",
    gap=None,
    ends=("<|eom_id|>",),
    is_bare=True,
)
CHANNELS = CallFormat(  # gpt-oss
    CHANNEL,
    Syntax.JSON,
    "",
    f" to=functions.{NAME}{CHANNEL}commentary json{MESSAGE}",
    gap=None,
    ends=("<|call|>", "<|return|>"),
    other_heads=(
        f"{CHANNEL}commentary to=functions.{NAME} <|constrain|>json{MESSAGE}",
        f" to=functions.{NAME}{CHANNEL}commentary <|constrain|>json{MESSAGE}",
    ),
)

# fmt: off
_CALLS = (  # The first whose clue is found.
    CHANNELS,
    CallFormat(  # Qwen 3.5, Qwen3-Coder, Nemotron 3
        PARAMETER[0], Syntax.XML, "<tool_call>", f"\n<function={NAME}>\n", "</function>\n",
        "</tool_call>", "\n",
    ),
    CallFormat(  # Gemma 4
        "<|tool_call>", Syntax.QUOTED, "<|tool_call>", f"call:{NAME}", closer="<tool_call|>",
        quote='<|"|>', ends=("<|tool_response>",),
    ),
    CallFormat(  # FunctionGemma
        "<start_function_call>", Syntax.QUOTED, "<start_function_call>", f"call:{NAME}",
        closer="<end_function_call>", quote="<escape>", ends=("<start_function_response>",),
    ),
    # Mistral, from its newest tokenizer back
    CallFormat("[CALL_ID]", Syntax.JSON, "[TOOL_CALLS]", f"{NAME}[CALL_ID]{ID}[ARGS]"),
    CallFormat("[ARGS]", Syntax.JSON, "[TOOL_CALLS]", f"{NAME}[ARGS]"),
    CallFormat("[TOOL_CALLS] [", Syntax.OBJECT, "[TOOL_CALLS]", _OBJECT, _WITH_ID, bracket=" ["),
    CallFormat("[TOOL_CALLS]", Syntax.OBJECT, "[TOOL_CALLS]", _OBJECT, _WITH_ID, bracket="["),
    # Granite 3
    CallFormat("<|tool_call|>", Syntax.OBJECT, "<|tool_call|>", _OBJECT, "}", bracket="["),
    TAGGED,
    BARE,
)
# fmt: on


@dataclass(frozen=True, slots=True)
class ThinkingFormat:
    """Reasoning comes first in an answer, between `opener` and `closer`."""

    clue: str
    opener: str
    closer: str
    pad: str = ""  # may stand on either side of those two, and belongs to no text
    answer_opener: str = ""
    may_be_inline: bool = True  # it can be left in an answer's text, and be told apart there


_THINK = ThinkingFormat("</think>", "<think>", "</think>", "\n")
_THINKING = (
    ThinkingFormat(
        CHANNEL,
        f"{CHANNEL}analysis{MESSAGE}",
        f"{END}{START}assistant",
        answer_opener=f"{CHANNEL}final{MESSAGE}",
        may_be_inline=False,
    ),
    ThinkingFormat("<channel|>", "<|channel>thought", "<channel|>", "\n", may_be_inline=False),
    ThinkingFormat("[/THINK]", "[THINK]", "[/THINK]"),
    _THINK,
)


@dataclass(frozen=True, slots=True)
class Formats:
    calls: CallFormat = TAGGED
    thinking: ThinkingFormat = _THINK
    thinks: bool = False  # the template knows of reasoning

    @classmethod
    def of(cls, template: str) -> Self:
        calls = next((each for each in _CALLS if each.clue in template), TAGGED)
        thinking = next((each for each in _THINKING if each.clue in template), None)
        return cls(calls, thinking or _THINK, thinking is not None)

    def markers(self, with_calls: bool) -> set[str]:
        """All that may be a special token, and that a reader must see."""
        texts = [self.thinking.opener, self.thinking.closer]
        if with_calls or self.calls is CHANNELS:
            for form in (self.calls, TAGGED):
                texts += form.opener, form.head, form.closer, form.quote
                texts += form.ends + form.other_heads
        return {piece for text in texts for piece in split_markers(text)}


Stage = Literal["before", "inside", "after"]


@dataclass(frozen=True, slots=True)
class AnswerShape:
    """What one chat's answer can hold."""

    formats: Formats
    stage: Stage  # where the answer begins, as against its reasoning
    splits_reasoning: bool
    tools: ToolUse | None = None
    is_enforced: bool = False  # a grammar decides how calls are written

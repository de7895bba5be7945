"""How each family of models writes reasoning and tool calls.

`reader` parses by these tables and `answer_grammar` enforces by them. An entry spells its format as
the family's template does, so that the next turn's prompt repeats an enforced call exactly.
"""
# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars.)

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal, Self

from warmfleet.chat.tools import ToolUse

# Placeholders in a format, for a tool's name, a call's id, and a call's number in its conversation.
NAME, ID, INDEX = "\0name", "\0id", "\0index"
ID_CHARS = 9  # letters and digits, in every format that has ids
NAMESPACE = "functions."  # gpt-oss and Kimi write this before a tool's name

TOOL_NAME = re.compile(r'[^\s<>\[{"]*')  # what a name may hold, where it is not a JSON string
KEY = re.compile(r'[^<>"\n]*')  # what an argument's key may hold, in an XML call

_DSML = "｜DSML｜"  # a token of DeepSeek's that stands inside its tags, after the `<` or `</`
_MARKER = re.compile(rf"(<(?!/?{_DSML})[^<>\s=]+>|{_DSML}|\[/?[A-Z_]+\]|{NAME}|{ID}|{INDEX})")


def split_markers(text: str) -> list[str]:
    """Splits a format's text into possible special tokens, placeholders, and what lies between."""
    return list(filter(None, _MARKER.split(text)))


def first_marker(text: str) -> str:
    """Returns the first piece of a format's text that may be a special token, if there is one."""
    found = _MARKER.search(text)
    return found[0] if found else ""


def numbered_id(name: str, index: int) -> str:
    """Returns the id that Kimi gives a call. `index` counts a conversation's calls from 0."""
    return f"{NAMESPACE}{name}:{index}"


class Syntax(Enum):
    """How a call's arguments are written."""

    OBJECT = auto()  # JSON, inside an object that also has the name
    JSON = auto()
    XML = auto()  # each in its own `ParameterTags`
    QUOTED = auto()  # like JSON, with bare keys, and raw strings between two `quote`s


CHANNEL, MESSAGE, START, END = "<|channel|>", "<|message|>", "<|start|>", "<|end|>"


@dataclass(frozen=True, slots=True)
class ParameterTags:
    """The tags around one argument of an XML call. Strings are raw, and other values are JSON.

    An argument is `opener + key + key_closer + value_opener + pad + value + pad + closer + gap`.
    """

    opener: str
    key_closer: str
    closer: str
    value_opener: str = ""
    json_opener: str = ""  # replaces `value_opener` where the value is not a string
    pad: str = ""
    gap: str = "\n"


@dataclass(frozen=True, slots=True)
class ValueEndings:
    """The texts that end a raw string in an enforced XML call.

    Models sometimes skip a closing tag. If the grammar took what they write next for more of the
    string, the tool would get the following arguments as part of this one.
    """

    closed: str
    next_argument: str
    call_end: str

    def all(self) -> tuple[str, ...]:
        return self.closed, self.next_argument, self.call_end


@dataclass(frozen=True, slots=True)
class CallFormat:
    """A call is `opener + head + arguments + tail + closer`.

    In a grouped format, all the calls of a turn stand between one opener and one closer.
    """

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
    second_clue: str = ""  # must be in the template's source too
    tags: ParameterTags | None = None  # for `Syntax.XML`
    is_grouped: bool = False
    lead: str = ""  # line breaks that the template puts before reasoning or the first call
    ends_reasoning: bool = False  # the model may go from reasoning to a call without closing it

    @property
    def has_ids(self) -> bool:
        """Whether each call has an id of `ID_CHARS` letters and digits."""
        return ID in self.head + self.tail

    @property
    def has_numbered_ids(self) -> bool:
        """Whether the model expects earlier calls to have the ids that `numbered_id` makes."""
        return INDEX in self.head

    @property
    def name_tag(self) -> str:
        """The tag that comes before a tool's name, such as `<function=`, if the head has one."""
        before_name = self.head.partition(NAME)[0].strip().removesuffix(NAMESPACE)
        return before_name if before_name.startswith("<") else ""

    @property
    def may_skip_opener(self) -> bool:
        """Whether an enforced call may begin at its `name_tag`, as Qwen's models often make it."""
        return bool(self.name_tag) and not self.is_grouped

    @property
    def after_arguments(self) -> str:
        """The text that ends each call."""
        return self.tail if self.is_grouped else self.tail + self.closer

    def value_endings(self) -> ValueEndings:
        tags = self.tags
        assert tags
        return ValueEndings(
            closed=tags.pad + tags.closer,
            next_argument=tags.gap + tags.opener,
            call_end=tags.gap + self.after_arguments,
        )

    def texts(self) -> list[str]:
        """Returns all the fixed text of this format."""
        texts = [self.opener, self.head, self.tail, self.closer, self.quote]
        if tags := self.tags:
            texts += [tags.opener, tags.key_closer, tags.value_opener, tags.closer]
        return [*texts, *self.ends, *self.other_heads]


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

_QWEN_XML = CallFormat(  # Qwen 3.5, Qwen3-Coder, Nemotron 3
    clue="<parameter=",
    syntax=Syntax.XML,
    opener="<tool_call>",
    head=f"\n<function={NAME}>\n",
    tags=ParameterTags("<parameter=", ">", "</parameter>", pad="\n"),
    tail="</function>\n",
    closer="</tool_call>",
    gap="\n",
)
_SEED_OSS = replace(
    _QWEN_XML,
    clue="<seed:tool_call>",
    opener="<seed:tool_call>",
    tags=ParameterTags("<parameter=", ">", "</parameter>"),
    closer="</seed:tool_call>",
    lead="\n",
)
_GLM_4_5 = CallFormat(  # and 4.6
    clue="<arg_key>",
    syntax=Syntax.XML,
    opener="<tool_call>",
    head=f"{NAME}\n",
    tags=ParameterTags("<arg_key>", "</arg_key>", "</arg_value>", value_opener="\n<arg_value>"),
    closer="</tool_call>",
    gap="\n",
    lead="\n",
    ends=("<|observation|>",),
)
_GLM_4_7 = replace(  # and 5: the same tags, without the line breaks
    _GLM_4_5,
    clue="</arg_key><arg_value>",
    head=NAME,
    tags=ParameterTags("<arg_key>", "</arg_key>", "</arg_value>", "<arg_value>", gap=""),
    gap="",
    lead="",
)
_MINIMAX_M2 = CallFormat(
    clue="<minimax:tool_call>",
    syntax=Syntax.XML,
    opener="<minimax:tool_call>",
    head=f'\n<invoke name="{NAME}">\n',
    tags=ParameterTags('<parameter name="', '">', "</parameter>"),
    tail="</invoke>",
    closer="\n</minimax:tool_call>",
    is_grouped=True,
)
_DEEPSEEK_V3_1 = CallFormat(
    clue="<｜tool▁calls▁begin｜>",
    syntax=Syntax.JSON,
    opener="<｜tool▁calls▁begin｜>",
    head=f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    closer="<｜tool▁calls▁end｜>",
    is_grouped=True,
)
_DEEPSEEK_V3 = replace(  # and R1
    _DEEPSEEK_V3_1,
    second_clue="```json",
    head=f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    gap="\n",
)
_DEEPSEEK_V3_2 = CallFormat(
    clue=_DSML,
    second_clue="function_calls>",
    syntax=Syntax.XML,
    opener=f"<{_DSML}function_calls>",
    head=f'\n<{_DSML}invoke name="{NAME}">\n',
    tags=ParameterTags(
        opener=f'<{_DSML}parameter name="',
        key_closer='"',
        closer=f"</{_DSML}parameter>",
        value_opener=' string="true">',
        json_opener=' string="false">',
    ),
    tail=f"</{_DSML}invoke>",
    closer=f"\n</{_DSML}function_calls>",
    is_grouped=True,
    lead="\n\n",
)
_DEEPSEEK_V4 = replace(
    _DEEPSEEK_V3_2,
    second_clue="tool_calls>",
    opener=f"<{_DSML}tool_calls>",
    closer=f"\n</{_DSML}tool_calls>",
)
_KIMI_K2 = CallFormat(
    clue="<|tool_calls_section_begin|>",
    syntax=Syntax.JSON,
    opener="<|tool_calls_section_begin|>",
    head=f"<|tool_call_begin|>{NAMESPACE}{NAME}:{INDEX}<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    closer="<|tool_calls_section_end|>",
    is_grouped=True,
    ends_reasoning=True,
)

# fmt: off
_CALLS = (  # A template has the first of these whose clues it holds.
    CHANNELS,
    _SEED_OSS,
    _QWEN_XML,
    _GLM_4_7,
    _GLM_4_5,
    _MINIMAX_M2,
    _DEEPSEEK_V3_2,
    _DEEPSEEK_V4,
    _DEEPSEEK_V3,
    _DEEPSEEK_V3_1,
    _KIMI_K2,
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
    ThinkingFormat("</seed:think>", "<seed:think>", "</seed:think>", "\n"),
    _THINK,
)


@dataclass(frozen=True, slots=True)
class Formats:
    calls: CallFormat = TAGGED
    thinking: ThinkingFormat = _THINK
    thinks: bool = False  # the template knows of reasoning

    @classmethod
    def of(cls, template: str) -> Self:
        """Finds the formats that a chat template writes, from its source."""
        fitting = (each for each in _CALLS if each.clue in template)
        calls = next((each for each in fitting if each.second_clue in template), TAGGED)
        thinking = next((each for each in _THINKING if each.clue in template), None)
        return cls(calls, thinking or _THINK, thinking is not None)

    def markers(self, with_calls: bool) -> set[str]:
        """Returns all that may be a special token, and that a reader must see."""
        texts = [self.thinking.opener, self.thinking.closer]
        if with_calls or self.calls is CHANNELS:
            texts += self.calls.texts() + TAGGED.texts()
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

"""Lists how each family of models writes reasoning and tool calls.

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
NAME = "\0name"
ID = "\0id"
INDEX = "\0index"
ID_CHARS = 9  # letters and digits, in every format that has ids
NAMESPACE = "functions."  # gpt-oss and Kimi write this before a tool's name

TOOL_NAME = re.compile(r'[^\s<>\[{"]*')  # what a name may hold, where it is not a JSON string
KEY = re.compile(r'[^<>"\n]*')  # what an argument's key may hold, in an XML call
PYTHON_NAME = re.compile(r"[\w./:$@-]*")  # what a name or a key may hold, in a Python call

# gpt-oss writes an answer as several messages, each on a channel: analysis, commentary or final.
CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
START = "<|start|>"
END = "<|end|>"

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
    """Says how a call's arguments are written."""

    OBJECT = auto()  # JSON, inside an object that also has the name
    JSON = auto()
    XML = auto()  # each in its own `ParameterTags`
    QUOTED = auto()  # like JSON, with bare keys, and raw strings between two `quote`s
    PYTHON = auto()  # as the keyword arguments of a Python call


@dataclass(frozen=True, slots=True)
class ParameterTags:
    """Holds the tags around one argument of an XML call. Strings are raw; other values are JSON.

    An argument is `opener + key + key_closer + value_opener + pad + value + pad + closer + gap`.
    """

    opener: str
    key_closer: str
    closer: str
    value_opener: str = ""
    json_opener: str = ""  # replaces `value_opener` where the value is not a string
    pad: str = ""
    gap: str = "\n"
    prints_python: bool = False  # lists and dicts are Python's literals, and may still be JSON


@dataclass(frozen=True, slots=True)
class ValueEndings:
    """Holds the texts that end a raw string in an enforced XML call.

    Models sometimes skip a closing tag. If the grammar took what they write next for more of the
    string, the tool would get the following arguments as part of this one.
    """

    closed: str
    next_argument: str
    call_end: str

    def all(self) -> tuple[str, ...]:
        """Returns the three endings, as markers to search for."""
        return self.closed, self.next_argument, self.call_end


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Describes how a family writes a call: `opener + head + arguments + tail + closer`.

    For example, Qwen 3's is, with its line breaks left out:

        <tool_call> {"name": "weather", "arguments": {"city": "Oslo"} }    </tool_call>
        opener      head                             arguments        tail closer

    In a grouped format, all the calls of a turn stand between one opener and one closer.
    """

    clue: str  # in the source of a template that writes it
    syntax: Syntax
    opener: str
    head: str
    tail: str = ""
    closer: str = ""
    gap: str | None = ""  # between two calls; None if the template takes only one
    bracket: str = ""  # starts a list of all the calls, which share one opener and one closer
    quote: str = ""  # for `Syntax.QUOTED`
    ends: tuple[str, ...] = ()  # tokens that end a turn with a call
    is_bare: bool = False  # the opener is mostly left out, and the call is the whole answer
    other_heads: tuple[str, ...] = ()  # that the model writes, and its template does not
    second_clue: str = ""  # must be in the template's source too
    tags: ParameterTags | None = None  # for `Syntax.XML`
    is_grouped: bool = False
    lead: str = ""  # line breaks that the template puts before reasoning or the first call
    raw_quote: str = ""  # the template leaves it unescaped in a Python call: see `python_strings`
    block_end: str = ""  # may end what a bare call's opener began: before the call, or after it
    ends_reasoning: bool = False  # the model may go from reasoning to a call without closing it

    @property
    def has_ids(self) -> bool:
        """Tells whether each call has an id of `ID_CHARS` letters and digits."""
        return ID in self.head + self.tail

    @property
    def has_numbered_ids(self) -> bool:
        """Tells whether the model expects earlier calls to have the ids of `numbered_id`."""
        return INDEX in self.head

    @property
    def name_tag(self) -> str:
        """Returns the tag before a tool's name, such as `<function=`, if there is one."""
        before_name = self.head.partition(NAME)[0].strip().removesuffix(NAMESPACE)
        return before_name if before_name.startswith("<") else ""

    @property
    def may_skip_opener(self) -> bool:
        """Tells whether an enforced call may begin at its `name_tag`, as Qwen's often do."""
        return bool(self.name_tag) and not self.is_grouped

    @property
    def after_arguments(self) -> str:
        """Returns the text that ends each call."""
        return self.tail if self.is_grouped or self.bracket else self.tail + self.closer

    def value_endings(self) -> ValueEndings:
        """Returns the texts that may end a raw string, for a format of `Syntax.XML`."""
        tags = self.tags
        assert tags
        return ValueEndings(
            closed=tags.pad + tags.closer,
            next_argument=tags.gap + tags.opener,
            call_end=tags.gap + self.after_arguments,
        )

    def texts(self) -> list[str]:
        """Returns all the fixed text of this format."""
        texts = [self.opener, self.head, self.tail, self.closer, self.quote, self.block_end]
        if tags := self.tags:
            texts += [tags.opener, tags.key_closer, tags.value_opener, tags.closer]
        return [*texts, *self.ends, *self.other_heads]


_OBJECT = f'{{"name": "{NAME}", "arguments": '
_WITH_ID = f', "id": "{ID}"}}'

TAGGED = CallFormat(  # Qwen 2.5 and 3, Granite 4, Hermes
    clue="<tool_call>",
    syntax=Syntax.OBJECT,
    opener="<tool_call>",
    head="\n" + _OBJECT,
    tail="}\n",
    closer="</tool_call>",
    gap="\n",
)
BARE = CallFormat(  # Llama 3
    clue="ipython",
    syntax=Syntax.OBJECT,
    opener="<|python_tag|>",
    head=f'{{"name": "{NAME}", "parameters": ',
    tail="}",
    gap=None,
    ends=("<|eom_id|>",),
    is_bare=True,
)
CHANNELS = CallFormat(  # gpt-oss
    clue=CHANNEL,
    syntax=Syntax.JSON,
    opener="",
    head=f" to=functions.{NAME}{CHANNEL}commentary json{MESSAGE}",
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
    tags=ParameterTags("<parameter=", ">", "</parameter>", prints_python=True),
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
    tags=ParameterTags(
        "<arg_key>", "</arg_key>", "</arg_value>", value_opener="<arg_value>", gap=""
    ),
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
_GEMMA_4 = CallFormat(
    clue="<|tool_call>",
    syntax=Syntax.QUOTED,
    opener="<|tool_call>",
    head=f"call:{NAME}",
    closer="<tool_call|>",
    quote='<|"|>',
    ends=("<|tool_response>",),
)
_FUNCTION_GEMMA = CallFormat(
    clue="<start_function_call>",
    syntax=Syntax.QUOTED,
    opener="<start_function_call>",
    head=f"call:{NAME}",
    closer="<end_function_call>",
    quote="<escape>",
    ends=("<start_function_response>",),
)
# Mistral has changed its format with its tokenizer.
_MISTRAL_WITH_IDS = CallFormat(
    clue="[CALL_ID]", syntax=Syntax.JSON, opener="[TOOL_CALLS]", head=f"{NAME}[CALL_ID]{ID}[ARGS]"
)
_MISTRAL = replace(_MISTRAL_WITH_IDS, clue="[ARGS]", head=f"{NAME}[ARGS]")
_MISTRAL_SPACED_LIST = CallFormat(
    clue="[TOOL_CALLS] [",
    syntax=Syntax.OBJECT,
    opener="[TOOL_CALLS]",
    head=_OBJECT,
    tail=_WITH_ID,
    bracket=" [",
)
_MISTRAL_LIST = replace(_MISTRAL_SPACED_LIST, clue="[TOOL_CALLS]", bracket="[")
_GRANITE_3 = CallFormat(
    clue="<|tool_call|>",
    syntax=Syntax.OBJECT,
    opener="<|tool_call|>",
    head=_OBJECT,
    tail="}",
    bracket="[",
)
_NEMOTRON_2 = replace(_GRANITE_3, clue="<TOOLCALL>", opener="<TOOLCALL>", closer="</TOOLCALL>")
_LFM2 = CallFormat(
    clue="List of tools: ",  # Its first templates write no calls themselves.
    second_clue="<|im_start|>",
    syntax=Syntax.PYTHON,
    opener="<|tool_call_start|>",
    head=f"{NAME}(",
    tail=")",
    closer="<|tool_call_end|>",
    bracket="[",
)
# Llama 4 has templates of two kinds, and the model takes after the one that it is given.
_LLAMA_4_JSON = replace(
    BARE,
    clue="<|python_start|>",
    opener="<|python_start|>",
    block_end="<|python_end|>",  # Its template writes this before a call, and the model after it.
    ends=("<|eom|>",),
)
_LLAMA_4_PYTHON = replace(
    _LLAMA_4_JSON,
    clue="<|header_start|>",
    syntax=Syntax.PYTHON,
    head=_LFM2.head,
    tail=_LFM2.tail,
    gap="",
    bracket="[",
)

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
    _GEMMA_4,
    _FUNCTION_GEMMA,
    _MISTRAL_WITH_IDS,
    _MISTRAL,
    _MISTRAL_SPACED_LIST,
    _MISTRAL_LIST,
    _GRANITE_3,
    _NEMOTRON_2,
    _LFM2,
    TAGGED,
    _LLAMA_4_JSON,
    _LLAMA_4_PYTHON,
    BARE,
)


@dataclass(frozen=True, slots=True)
class ThinkingFormat:
    """Describes how a family writes reasoning: first, between `opener` and `closer`."""

    clue: str  # in the source of a template that writes it
    opener: str
    closer: str
    pad: str = ""  # may stand on either side of those two, and belongs to no text
    answer_opener: str = ""  # stands before the text that follows the reasoning
    may_be_inline: bool = True  # it can be left in an answer's text, and be told apart there


_THINK = ThinkingFormat(clue="</think>", opener="<think>", closer="</think>", pad="\n")
_THINKING = (  # A template has the first of these whose clue it holds.
    ThinkingFormat(  # gpt-oss
        clue=CHANNEL,
        opener=f"{CHANNEL}analysis{MESSAGE}",
        closer=f"{END}{START}assistant",
        answer_opener=f"{CHANNEL}final{MESSAGE}",
        may_be_inline=False,
    ),
    ThinkingFormat(  # Gemma 4
        clue="<channel|>",
        opener="<|channel>thought",
        closer="<channel|>",
        pad="\n",
        may_be_inline=False,
    ),
    ThinkingFormat(clue="[/THINK]", opener="[THINK]", closer="[/THINK]"),  # Mistral
    ThinkingFormat(clue="</seed:think>", opener="<seed:think>", closer="</seed:think>", pad="\n"),
    _THINK,
)


@dataclass(frozen=True, slots=True)
class Formats:
    """Holds the formats of one chat template, for calls and for reasoning."""

    calls: CallFormat = TAGGED
    thinking: ThinkingFormat = _THINK
    thinks: bool = False  # the template knows of reasoning

    @classmethod
    def of(cls, template: str) -> Self:
        """Finds the formats that a chat template writes, from its source."""
        fitting = (each for each in _CALLS if each.clue in template)
        calls = next((each for each in fitting if each.second_clue in template), TAGGED)
        thinking = next((each for each in _THINKING if each.clue in template), None)
        return cls(calls, thinking or _THINK, thinks=thinking is not None)

    def markers(self, with_calls: bool) -> set[str]:
        """Returns all that may be a special token, and that a reader must see."""
        texts = [self.thinking.opener, self.thinking.closer]
        if with_calls or self.calls is CHANNELS:
            texts += self.calls.texts() + TAGGED.texts()
        return {piece for text in texts for piece in split_markers(text)}


Stage = Literal["before", "inside", "after"]


@dataclass(frozen=True, slots=True)
class AnswerShape:
    """Says what one chat's answer can hold. Its reader and its grammar both go by this."""

    formats: Formats
    stage: Stage  # where the answer begins, as against its reasoning
    splits_reasoning: bool
    tools: ToolUse | None = None
    is_enforced: bool = False  # a grammar decides how calls are written

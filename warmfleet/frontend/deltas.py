"""What a model says, as typed pieces. An API dialect translates these, and reads no model's text.

In goes a `Request` whose prompt is a `Chat`. It holds the tools, the choice among them and the
reasoning effort; its `SamplingParams` hold the response format (`structured_outputs`) and the
thinking budget. Earlier reasoning is the `reasoning` of an assistant's message. A dialect that
always gives reasoning apart sets `split_reasoning=True`.

Out come `chunk.deltas()` for each chunk of a stream, or `result.deltas()` for a whole answer, so
one translation serves both:

    for delta in chunk.deltas():
        match delta:
            case ReasoningDelta(text) | TextDelta(text): ...
            case ToolNameDelta(index, name): ...      # a call begins; the dialect gives it an id
            case ToolArgumentsDelta(index, text): ...  # of the call that began last
            case EndDelta(): ...                       # once for each choice, and last

No text is empty, and a chunk may have no deltas at all. Text may also follow a call. A finished
call's arguments join to a JSON object. Those of an unfinished one never parse as JSON: it ran out
of tokens, or the model broke it after a stream had sent its start.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, TypeAlias

from warmfleet.messages.advice import CacheAdvice
from warmfleet.messages.cache_report import CacheReport


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int  # once, whatever `n`
    completion_tokens: int  # of all choices
    cached_tokens: int
    reasoning_tokens: int = 0  # among `completion_tokens`
    cache_retention_s: int | None = None  # that was granted, if any was asked for

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(slots=True)
class TextDelta:
    text: str


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(slots=True)
class ToolNameDelta:
    index: int  # among the choice's calls
    name: str


@dataclass(slots=True)
class ToolArgumentsDelta:
    index: int
    text: str


@dataclass(slots=True)
class EndDelta:
    reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None  # the caller's stop string or stop token that ended the choice
    reasoning_tokens: int  # of the choice
    usage: Usage | None  # these four are the request's, and come with the last choice to end
    cache_report: CacheReport | None
    cache_advice: CacheAdvice | None = None
    weights_version: str = ""
    notes: tuple[str, ...] = ()


Part: TypeAlias = TextDelta | ReasoningDelta | ToolNameDelta | ToolArgumentsDelta
Delta: TypeAlias = Part | EndDelta


@dataclass(slots=True)
class ParsedText:
    """What a stretch of a choice's text means. The counts are of the whole choice so far."""

    parts: list[Part]  # no two neighbours could be one
    reasoning_tokens: int = 0
    num_tool_calls: int = 0  # without a call that the model broke


def joined(parts: Iterable[Part]) -> list[Part]:
    """With each run of one kind of text as one part."""
    result: list[Part] = []
    for _, run in groupby(parts, lambda part: (type(part), getattr(part, "index", None))):
        first, *rest = run
        if rest and not isinstance(first, ToolNameDelta):
            first.text += "".join(p.text for p in rest if not isinstance(p, ToolNameDelta))
        result.append(first)
    return result

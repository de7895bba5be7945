"""What a request gives back: whole, under vLLM's names, or in chunks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import groupby
from typing import Literal, Self, TypeAlias

from warmfleet.wire.advice import CacheAdvice
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.lora import AdapterInfo

# What a model says, as typed pieces. An API dialect translates these, and reads no model's text.
#
# In goes a `Request` whose prompt is a `Chat`. It holds the tools, the choice among them and the
# reasoning effort; its `SamplingParams` hold the response format (`structured_outputs`) and the
# thinking budget. Earlier reasoning is the `reasoning` of an assistant's message. A dialect that
# always gives reasoning apart sets `split_reasoning=True`.
#
# Out come `chunk.deltas()` for each chunk of a stream, or `result.deltas()` for a whole answer, so
# one translation serves both:
#
#     for delta in chunk.deltas():
#         match delta:
#             case ReasoningDelta(text) | TextDelta(text): ...
#             case ToolNameDelta(index, name): ...      # a call begins; the dialect gives it an id
#             case ToolArgumentsDelta(index, text): ...  # of the call that began last
#             case EndDelta(): ...                       # once for each choice, and last
#
# No text is empty, and a chunk may have no deltas at all. Text may also follow a call. A finished
# call's arguments join to a JSON object. Those of an unfinished one never parse as JSON: it ran out
# of tokens, or the model broke it after a stream had sent its start.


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


# What a request gives back: whole, under vLLM's names, or in chunks.

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # 1 for the likeliest; None when outside the alternatives asked for
    decoded_token: str = ""
    token_bytes: bytes = b""  # exact, where the token is only part of a character


# One position, by token id: the token that is there first, then the alternatives, best first.
TokenLogprobs: TypeAlias = dict[int, Logprob]


@dataclass(slots=True)
class ToolCall:
    name: str  # empty in a chunk that only goes on with a call
    arguments: str  # a JSON object; in a chunk, the next piece of it
    index: int = 0  # among the choice's calls


class _Said:
    """The whole `text` of a chat's answer, taken apart."""

    __slots__ = ()
    text: str
    parsed: ParsedText | None

    @property
    def content(self) -> str:
        """The text without reasoning and tool calls."""
        return "".join(part.text for part in self._parts() if isinstance(part, TextDelta))

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self._parts() if isinstance(part, ReasoningDelta))

    @property
    def reasoning_tokens(self) -> int:
        """Of the whole choice so far, with the tokens that open and close the reasoning."""
        return self.parsed.reasoning_tokens if self.parsed else 0

    @property
    def tool_calls(self) -> list[ToolCall]:
        calls: dict[int, ToolCall] = {}
        for part in self._parts():
            if isinstance(part, ToolNameDelta):
                calls[part.index] = ToolCall(part.name, "", part.index)
            elif isinstance(part, ToolArgumentsDelta):
                calls.setdefault(part.index, ToolCall("", "", part.index)).arguments += part.text
        return list(calls.values())

    def _parts(self) -> list[Part]:
        if self.parsed is not None:
            return self.parsed.parts
        return [TextDelta(self.text)] if self.text else []


@dataclass(slots=True)
class Chunk(_Said):
    """What one choice has gained since its last chunk. `text` may lag behind `token_ids`."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None  # one for each of `token_ids`
    finish_reason: FinishReason | None = None  # on a choice's last chunk
    stop_reason: str | int | None = None  # the caller's stop string or stop token that ended it
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # on the stream's first chunk
    usage: Usage | None = None  # these two on the stream's last chunk
    cache_report: CacheReport | None = None
    parsed: ParsedText | None = field(default=None, repr=False)  # None for plain text
    cache_advice: CacheAdvice | None = None  # on the last chunk too, if there is any
    weights_version: str = ""  # on the last chunk too
    notes: tuple[str, ...] = ()  # on the last chunk too, as in `RequestOutput`

    def split_end(self) -> "Chunk":
        """Moves the choice's end to a chunk that has nothing else."""
        logprobs: list[TokenLogprobs] | None = None if self.logprobs is None else []
        end = Chunk(self.index, "", [], logprobs, self.finish_reason, self.stop_reason)
        end.parsed = self.parsed and replace(self.parsed, parts=[])
        self.finish_reason = self.stop_reason = None
        return end

    def deltas(self) -> Sequence[Delta]:
        if self.finish_reason is None:
            return self._parts()
        has_called = self.finish_reason == "stop" and self.parsed and self.parsed.num_tool_calls
        end = EndDelta(
            "tool_calls" if has_called else self.finish_reason,
            self.stop_reason,
            self.reasoning_tokens,
            self.usage,
            self.cache_report,
            self.cache_advice,
            self.weights_version,
            self.notes,
        )
        return [*self._parts(), end]


def is_small(chunk: Chunk) -> bool:
    """Whether it takes about a millisecond to put on a wire."""
    num_positions = len(chunk.logprobs or ()) + len(chunk.prompt_logprobs or ())
    return num_positions <= 64 and len(chunk.text) + len(chunk.token_ids) <= 2**14


@dataclass(slots=True)
class CompletionOutput(_Said):
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    parsed: ParsedText | None = field(default=None, repr=False)

    @classmethod
    def of(cls, whole: Chunk) -> Self:
        reasons = (whole.finish_reason, whole.stop_reason)
        return cls(whole.index, whole.text, whole.token_ids, whole.logprobs, *reasons, whole.parsed)

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        pairs = zip(self.logprobs, self.token_ids, strict=True)
        return sum(position[token].logprob for position, token in pairs)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # a chat as rendered; None for token ids
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    cache_report: CacheReport
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # None for the first token
    finished: bool = field(default=True, repr=False)
    cache_retention_s: int | None = field(default=None, repr=False)  # as in `Usage`
    cache_advice: CacheAdvice | None = None
    weights_version: str = ""
    # Of the adapter that answered, whatever its name means by now. Empty for the model itself.
    adapter_digest: str = field(default="", repr=False)
    # What was changed in a chat so that the model could take it, such as an image left out.
    notes: tuple[str, ...] = ()

    @property
    def num_cached_tokens(self) -> int:
        return self.cache_report.num_cached_tokens

    @property
    def usage(self) -> Usage:
        generated = sum(len(output.token_ids) for output in self.outputs)
        reasoned = sum(output.reasoning_tokens for output in self.outputs)
        return Usage(
            len(self.prompt_token_ids),
            generated,
            self.num_cached_tokens,
            reasoned,
            self.cache_retention_s,
        )

    def chunks(self) -> list[Chunk]:
        """The stream that a reader who waited for the end would get: one chunk for each choice."""
        chunks = [
            Chunk(**{item.name: getattr(output, item.name) for item in fields(output)})
            for output in self.outputs
        ]
        chunks[0].prompt_logprobs = self.prompt_logprobs
        chunks[-1].usage, chunks[-1].cache_report = self.usage, self.cache_report
        chunks[-1].cache_advice = self.cache_advice
        chunks[-1].weights_version = self.weights_version
        chunks[-1].notes = self.notes
        return chunks

    def deltas(self) -> list[Delta]:
        """Of each choice in turn."""
        return [delta for chunk in self.chunks() for delta in chunk.deltas()]


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    max_model_len: int
    vocab_size: int
    block_size: int
    enable_prefix_caching: bool
    has_chat_template: bool
    eos_token_ids: tuple[int, ...]
    fingerprint: str  # of weights, config and tokenizer
    weights_version: str = ""
    adapters: tuple[AdapterInfo, ...] = ()
    # The fingerprint as batch states of version 1 hold it, from samples of weights over 1 GiB.
    sampled_fingerprint: str = field(default="", repr=False)
    # Of the chat template, the tokens that end an answer and the defaults for sampling.
    settings_digest: str = field(default="", repr=False)

"""What a request gives back: whole, under vLLM's names, or in chunks.

Both forms also give what the model said as typed deltas, so that an API dialect reads no model's
text. `chunk.deltas()` serves a stream and `result.deltas()` a whole answer, with one translation:

    for delta in chunk.deltas():
        match delta:
            case ReasoningDelta(text) | TextDelta(text): ...
            case ToolNameDelta(index, name): ...       # a call begins; the dialect gives it an id
            case ToolArgumentsDelta(index, text): ...  # of the call that began last
            case EndDelta(): ...                       # once for each choice, and last

No text is empty, and a chunk may have no deltas at all. Text may also follow a call. A finished
call's arguments join to a JSON object. Those of an unfinished one never parse as JSON: it ran out
of tokens, or the model broke it after a stream had sent its start.

Reasoning is given apart from the text if the request says so with `split_reasoning`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal, Self, TypeAlias

from warmfleet.core.arrays import Floats
from warmfleet.wire.advice import CacheAdvice
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.lora import AdapterInfo

FinishReason: TypeAlias = Literal["stop", "length"]

# A chunk within these bounds takes about a millisecond to serialise.
_SMALL_POSITIONS = 64  # with log-probabilities
_SMALL_LENGTH = 2**14  # characters and token ids


@dataclass(frozen=True, slots=True)
class Usage:
    """Counts a request's tokens."""

    prompt_tokens: int  # once, whatever `n`
    completion_tokens: int  # of all choices
    cached_tokens: int
    reasoning_tokens: int = 0  # among `completion_tokens`
    cache_retention_s: int | None = None  # the time that was granted, if any was asked for

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(slots=True)
class TextDelta:
    """Adds to the answer's visible text."""

    text: str


@dataclass(slots=True)
class ReasoningDelta:
    """Adds to the answer's reasoning."""

    text: str


@dataclass(slots=True)
class ToolNameDelta:
    """Begins a tool call."""

    index: int  # among the choice's calls
    name: str


@dataclass(slots=True)
class ToolArgumentsDelta:
    """Adds to the JSON text of a tool call's arguments."""

    index: int
    text: str


@dataclass(slots=True)
class EndDelta:
    """Ends a choice."""

    reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None  # the caller's stop string or stop token that ended the choice
    reasoning_tokens: int  # of the choice
    # The fields below are the whole request's, and come with the last choice to end.
    usage: Usage | None
    cache_report: CacheReport | None
    cache_advice: CacheAdvice | None = None
    weights_version: str = ""
    notes: tuple[str, ...] = ()


Part: TypeAlias = TextDelta | ReasoningDelta | ToolNameDelta | ToolArgumentsDelta
Delta: TypeAlias = Part | EndDelta


@dataclass(slots=True)
class ParsedText:
    """Says what a stretch of a choice's text means. The counts are of the whole choice so far."""

    parts: list[Part]  # Neighbours of one kind are joined.
    reasoning_tokens: int = 0
    num_tool_calls: int = 0  # without a call that the model broke


def joined(parts: Iterable[Part]) -> list[Part]:
    """Joins each run of parts of one kind into the first of them, which it changes."""
    result: list[Part] = []
    for _, run in groupby(parts, lambda part: (type(part), getattr(part, "index", None))):
        first, *rest = run
        if rest and not isinstance(first, ToolNameDelta):
            first.text += "".join(part.text for part in rest if not isinstance(part, ToolNameDelta))
        result.append(first)
    return result


@dataclass(frozen=True, slots=True)
class Logprob:
    """Holds the model's own log-probability of a token, before temperature and penalties."""

    logprob: float
    rank: int | None = None  # 1 for the likeliest; None when outside the alternatives asked for
    decoded_token: str = ""
    token_bytes: bytes = b""  # exact, where the token is only part of a character


# One position, by token id: the token that is there first, then the alternatives, best first.
TokenLogprobs: TypeAlias = dict[int, Logprob]


@dataclass(slots=True)
class ToolCall:
    """Holds a call that the model made, or a piece of one."""

    name: str  # empty in a chunk that only goes on with a call
    arguments: str  # a JSON object; in a chunk, the next piece of it
    index: int = 0  # among the choice's calls


class _ChoiceText:
    """Gives a choice's `text` taken apart into content, reasoning and tool calls."""

    __slots__ = ()
    text: str
    parsed: ParsedText | None

    @property
    def content(self) -> str:
        """Returns the text without reasoning and tool calls."""
        return "".join(part.text for part in self._parts() if isinstance(part, TextDelta))

    @property
    def reasoning(self) -> str:
        """Returns the reasoning, without the markers around it."""
        return "".join(part.text for part in self._parts() if isinstance(part, ReasoningDelta))

    @property
    def reasoning_tokens(self) -> int:
        """Counts the whole choice's reasoning so far, with the tokens that open and close it."""
        return self.parsed.reasoning_tokens if self.parsed else 0

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Returns the calls in order, each with its arguments joined."""
        calls: dict[int, ToolCall] = {}
        for part in self._parts():
            if isinstance(part, ToolNameDelta):
                calls[part.index] = ToolCall(part.name, "", part.index)
            elif isinstance(part, ToolArgumentsDelta):
                call = calls.setdefault(part.index, ToolCall("", "", part.index))
                call.arguments += part.text
        return list(calls.values())

    def _parts(self) -> list[Part]:
        if self.parsed is not None:
            return self.parsed.parts
        return [TextDelta(self.text)] if self.text else []


@dataclass(slots=True)
class Chunk(_ChoiceText):
    """Holds what one choice has gained since its last chunk. `text` may lag behind `token_ids`."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None  # one for each of `token_ids`
    finish_reason: FinishReason | None = None  # on a choice's last chunk
    stop_reason: str | int | None = None  # the caller's stop string or stop token that ended it
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # on the stream's first chunk
    usage: Usage | None = None  # on the stream's last chunk
    cache_report: CacheReport | None = None  # on the last chunk too
    parsed: ParsedText | None = field(default=None, repr=False)  # None for plain text
    cache_advice: CacheAdvice | None = None  # on the last chunk too, if there is any
    weights_version: str = ""  # on the last chunk too
    notes: tuple[str, ...] = ()  # on the last chunk too, as in `RequestOutput`
    system_fingerprint: str = field(default="", repr=False)  # on the last chunk too

    def split_end(self) -> "Chunk":
        """Moves the choice's end to a new chunk that has nothing else, and returns that."""
        end = Chunk(
            index=self.index,
            text="",
            token_ids=[],
            logprobs=None if self.logprobs is None else [],
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            parsed=None if self.parsed is None else replace(self.parsed, parts=[]),
        )
        self.finish_reason = None
        self.stop_reason = None
        return end

    def deltas(self) -> Sequence[Delta]:
        """Returns what the chunk says as typed pieces, and then the choice's end if it has one."""
        if self.finish_reason is None:
            return self._parts()
        has_calls = self.parsed is not None and self.parsed.num_tool_calls > 0
        ends_with_calls = has_calls and self.finish_reason == "stop"
        end = EndDelta(
            reason="tool_calls" if ends_with_calls else self.finish_reason,
            stop_reason=self.stop_reason,
            reasoning_tokens=self.reasoning_tokens,
            usage=self.usage,
            cache_report=self.cache_report,
            cache_advice=self.cache_advice,
            weights_version=self.weights_version,
            notes=self.notes,
        )
        return [*self._parts(), end]


def is_small(chunk: Chunk) -> bool:
    """Says whether a chunk can be serialised on the event loop, in about a millisecond."""
    length = len(chunk.text) + len(chunk.token_ids)
    if chunk.logprobs is None and chunk.prompt_logprobs is None:
        return length <= _SMALL_LENGTH
    num_positions = len(chunk.logprobs or ()) + len(chunk.prompt_logprobs or ())
    return num_positions <= _SMALL_POSITIONS and length <= _SMALL_LENGTH


@dataclass(slots=True)
class CompletionOutput(_ChoiceText):
    """Holds one of a request's `n` answers, whole."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    parsed: ParsedText | None = field(default=None, repr=False)

    @classmethod
    def of(cls, whole: Chunk) -> Self:
        """Returns the answer that a chunk holds from its start to its end."""
        return cls(
            index=whole.index,
            text=whole.text,
            token_ids=whole.token_ids,
            logprobs=whole.logprobs,
            finish_reason=whole.finish_reason,
            stop_reason=whole.stop_reason,
            parsed=whole.parsed,
        )

    @property
    def cumulative_logprob(self) -> float | None:
        """Returns the sum of the tokens' log-probabilities, or None if none were asked for."""
        if self.logprobs is None:
            return None
        pairs = zip(self.logprobs, self.token_ids, strict=True)
        return sum(position[token].logprob for position, token in pairs)

    def finished(self) -> bool:
        """Says whether the answer has ended."""
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    """Holds all the answers to one prompt, and what the cache did for it."""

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
    # Names the adapter that answered, even if it has been replaced. Empty for the model itself.
    adapter_digest: str = field(default="", repr=False)
    # What was changed in a chat so that the model could take it, such as an image left out.
    notes: tuple[str, ...] = ()
    # Starts with `weights_version`, and changes whenever an answer's bits may.
    system_fingerprint: str = field(default="", repr=False)
    # The embedding or the score, of a request that asks for one. `api/pooling.py` presents it.
    pooled: Floats | None = field(default=None, repr=False, compare=False)

    @property
    def num_cached_tokens(self) -> int:
        """Counts the prompt's tokens that were reused, from any tier."""
        return self.cache_report.num_cached_tokens

    @property
    def usage(self) -> Usage:
        """Returns the request's token counts."""
        return Usage(
            prompt_tokens=len(self.prompt_token_ids),
            completion_tokens=sum(len(output.token_ids) for output in self.outputs),
            cached_tokens=self.num_cached_tokens,
            reasoning_tokens=sum(output.reasoning_tokens for output in self.outputs),
            cache_retention_s=self.cache_retention_s,
        )

    def chunks(self) -> list[Chunk]:
        """Returns the result as a stream that has one chunk for each choice."""
        chunks = [
            Chunk(
                index=output.index,
                text=output.text,
                token_ids=output.token_ids,
                logprobs=output.logprobs,
                finish_reason=output.finish_reason,
                stop_reason=output.stop_reason,
                parsed=output.parsed,
            )
            for output in self.outputs
        ]
        chunks[0].prompt_logprobs = self.prompt_logprobs
        last = chunks[-1]
        last.usage = self.usage
        last.cache_report = self.cache_report
        last.cache_advice = self.cache_advice
        last.weights_version = self.weights_version
        last.system_fingerprint = self.system_fingerprint
        last.notes = self.notes
        return chunks

    def deltas(self) -> list[Delta]:
        """Returns the deltas of each choice in turn."""
        return [delta for chunk in self.chunks() for delta in chunk.deltas()]


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """Describes the model that is served."""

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
    # Covers the chat template, the tokens that end an answer and the defaults for sampling.
    settings_digest: str = field(default="", repr=False)

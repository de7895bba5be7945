"""What a request gives back: whole, under vLLM's names, or in chunks."""

from dataclasses import dataclass, field
from typing import Literal, Self, TypeAlias

from warmfleet.messages.cache_report import CacheReport

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # 1 for the likeliest; None when outside the alternatives asked for
    decoded_token: str = ""
    token_bytes: bytes = b""  # exact, where the token is only part of a character


# One position, by token id: the token that is there first, then the alternatives, best first.
TokenLogprobs: TypeAlias = dict[int, Logprob]


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int  # once, whatever `n`
    completion_tokens: int  # of all choices
    cached_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(slots=True)
class Chunk:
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


def is_small(chunk: Chunk) -> bool:
    """Whether it takes about a millisecond to put on a wire."""
    num_positions = len(chunk.logprobs or ()) + len(chunk.prompt_logprobs or ())
    return num_positions <= 64 and len(chunk.text) + len(chunk.token_ids) <= 2**14


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None

    @classmethod
    def of(cls, whole: Chunk) -> Self:
        reasons = (whole.finish_reason, whole.stop_reason)
        return cls(whole.index, whole.text, whole.token_ids, whole.logprobs, *reasons)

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

    @property
    def num_cached_tokens(self) -> int:
        return self.cache_report.num_cached_tokens

    @property
    def usage(self) -> Usage:
        generated = sum(len(output.token_ids) for output in self.outputs)
        return Usage(len(self.prompt_token_ids), generated, self.num_cached_tokens)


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

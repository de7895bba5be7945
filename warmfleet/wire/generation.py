"""A request as a worker gets it, and what the worker sends back after each step."""

import hashlib
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NewType

from warmfleet.core.arrays import Floats, Hashes, Ints, Longs, Tokens
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.placement import CacheHint

# A random 63-bit number for one attempt at one request. Never the client's id, which may repeat.
RequestKey = NewType("RequestKey", int)


class Priority(IntEnum):
    ONLINE = 0
    BATCH = 1


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    num_tokens: int  # after `opener`; then the model is made to write `closing`
    opener: str  # starts an answer that reasons; empty if the prompt has opened the reasoning
    closer: str  # by which the model ends its reasoning itself
    closing: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Sampling:
    """Validated sampling settings with every default filled in. Stop strings stay with the text."""

    max_tokens: int  # may be 0; prompt + max_tokens is within the context
    seed: int = 0  # unsigned, 64 bits
    temperature: float = 0.0  # exactly 0 for greedy
    top_k: int = 0  # 0 for no limit
    top_p: float = 1.0
    min_p: float = 0.0
    min_tokens: int = 0  # until then, `stop_token_ids` cannot be sampled
    stop_token_ids: tuple[int, ...] = ()  # end-of-sequence tokens included, unless ignored
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None  # how many alternatives come with each output token
    prompt_logprobs: int | None = None
    grammar: str | None = None  # in llguidance's format
    allowed_token_ids: tuple[int, ...] = ()  # none: all
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that an answer must not hold
    thinking_budget: ThinkingBudget | None = None
    bad_openings: tuple[tuple[int, ...], ...] = ()  # runs that an answer must not start with

    @property
    def has_token_rules(self) -> bool:
        bars_tokens = self.allowed_token_ids or self.bad_words or self.bad_openings
        return bool(bars_tokens or self.thinking_budget)


@dataclass(frozen=True, slots=True)
class Choice:
    """One of a request's `n` answers that is not finished."""

    index: int
    generated: tuple[int, ...] = ()  # by earlier attempts


@dataclass(frozen=True, slots=True)
class Keep:
    """Asks a worker to hold a prompt's blocks: for some time, or as a pin until told otherwise."""

    tenant: int
    seconds: int = 0
    pin: str = ""


def tenant_number(tenant: str) -> int:
    return int.from_bytes(hashlib.sha256(tenant.encode()).digest()[:7])


@dataclass(frozen=True, slots=True)
class Submission:
    key: RequestKey
    request_id: str  # for logs
    prompt: Tokens
    root: bytes  # where the hash chain starts: covers fleet spec, tenant and salt
    hashes: Hashes  # of the prompt's full blocks; none when prefix caching is off
    sampling: Sampling
    choices: tuple[Choice, ...] = (Choice(0),)
    priority: Priority = Priority.ONLINE
    attempt: int = 0
    hint: CacheHint = field(default_factory=CacheHint)
    call_token_ids: tuple[int, ...] = ()  # an answer with one of them calls a tool
    keep: Keep | None = None
    is_private: bool = False  # only callers who trust each other have its `root`
    states_seed: bool = False
    num_updates: int = 0  # of the weights that it was hashed for, and that alone may run it
    adapter: str = ""  # its digest, which `root` covers too
    salt: str = ""  # only of a pin, which is hashed again for new weights
    priority_value: int = 0  # as `Request` has it


@dataclass(frozen=True, slots=True)
class Logprobs:
    """Log-probabilities at consecutive positions, before temperature, penalties and masks."""

    chosen: Floats  # [positions]
    top_ids: Ints  # [positions, k], best first
    top: Floats  # [positions, k]


@dataclass(frozen=True, slots=True)
class Start:
    """Sent once for a submission, no later than its first token or its end."""

    key: RequestKey
    report: CacheReport
    queued_s: float
    saved_s: float  # the prefill time that reuse saved, at the worker's measured rate
    prompt_logprobs: Logprobs | None = None  # for every prompt token but the first
    is_kept: bool = False  # as its submission asked


class EndReason(IntEnum):
    STOP = 0  # the last token is a stop token, or completes the grammar
    LENGTH = 1


@dataclass(frozen=True, slots=True)
class End:
    key: RequestKey
    choice: int
    reason: EndReason


@dataclass(frozen=True, slots=True)
class Failure:
    """Ends all of a submission's choices."""

    key: RequestKey
    message: str
    invalid_field: str | None = None  # set when the request is at fault, so a retry is pointless


@dataclass(frozen=True, slots=True)
class StepOutput:
    """One step's news, to be read in the order of the fields. A cancelled choice gets none."""

    starts: tuple[Start, ...]
    keys: Longs  # [sampled tokens]
    choices: Ints
    token_ids: Tokens
    logprobs: dict[int, Logprobs]  # by row of `token_ids`; one position each
    ends: tuple[End, ...]
    failures: tuple[Failure, ...]

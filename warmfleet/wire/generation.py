"""A request as a worker gets it, and what the worker sends back after each step."""

from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum
from typing import Annotated, NewType

import numpy as np

from warmfleet.cache.hashing import Span
from warmfleet.core.arrays import Floats, Hashes, Ints, Longs, Tokens
from warmfleet.core.ownership import DEFAULT_SHARE, NO_KEY_OWNER, Owner, TenantShare
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.markers import NotSent, Packed
from warmfleet.wire.placement import CacheHint
from warmfleet.wire.sampling import SamplerParams

# A random 63-bit number for one attempt at one request. Never the client's id, which may repeat.
RequestKey = NewType("RequestKey", int)

# A gateway only reads a step's arrays, so it need not copy them out of their message.
_VIEW = Packed(is_view=True)
_MATRIX_VIEW = Packed(shape=("num_positions", "num_alternatives"), is_view=True)

NO_IMAGE_ROWS: Floats = np.empty(0, np.float32)  # from a worker that lacks a tower's output


class Priority(IntEnum):
    """Says who goes first when requests wait."""

    ONLINE = 0
    BATCH = 1
    IDLE = 2  # The gateway's own work, which prepares a next turn. No caller can ask for it.


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    """Bounds the reasoning of an answer, and says how to make the model end it."""

    num_tokens: int  # after `opener`; then the model is made to write `closing`
    opener: str  # starts an answer that reasons; empty if the prompt has opened the reasoning
    closer: str  # by which the model ends its reasoning itself
    closing: tuple[int, ...]


@dataclass(slots=True, unsafe_hash=True)
class Sampling(SamplerParams):
    """Holds all that a worker needs to sample, validated and with every default filled in.

    The fields below are those that the frontend works out from the request and the model. Stop
    strings are not here, since only the gateway has the text.

    Never change one in place. It is not frozen only because it shares its base with
    `SamplingParams`, which callers may change.
    """

    max_tokens: int  # may be 0; prompt + max_tokens is within the context
    seed: int = 0  # unsigned, 64 bits
    _: KW_ONLY
    temperature: float = 0.0  # exactly 0 for greedy
    top_k: int = 0  # 0 for no limit
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop_token_ids: tuple[int, ...] = ()  # end-of-sequence tokens included, unless ignored
    logit_bias: tuple[tuple[int, float], ...] = ()  # pairs of a token id and its bias
    grammar: str | None = None  # in llguidance's format
    allowed_token_ids: tuple[int, ...] = ()  # If it is empty, all are allowed.
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that an answer must not hold
    bad_openings: tuple[tuple[int, ...], ...] = ()  # runs that an answer must not start with
    thinking_budget: ThinkingBudget | None = None

    @property
    def has_token_rules(self) -> bool:
        """Says whether a rule other than the grammar limits which tokens may come next."""
        bars_tokens = self.allowed_token_ids or self.bad_words or self.bad_openings
        return bool(bars_tokens or self.thinking_budget)


@dataclass(frozen=True, slots=True)
class Choice:
    """Names one of a request's `n` answers that is not finished."""

    index: int
    generated: tuple[int, ...] = ()  # the tokens that earlier attempts gave


@dataclass(frozen=True, slots=True)
class Keep:
    """Asks a worker to hold a prompt's blocks: for some time, or as a pin until told otherwise."""

    tenant: int  # as `Owner` has it
    seconds: int = 0
    pin: str = ""  # the id of the pin


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """Says where an image lies in a prompt: from its first placeholder token to its last.

    Other tokens may lie between them, such as those that end each row of patches. The file stays
    with the gateway, until a worker finds that its cache lacks the span and sends an `ImageWanted`.
    """

    start: int
    length: int
    digest: bytes  # covers every byte of the file, and the settings of its processor and tower
    grid: tuple[int, ...] = ()  # rows and columns of its placeholders, if positions follow them
    file: Annotated[bytes, NotSent()] = field(default=b"", repr=False)  # as the client sent it

    @property
    def end(self) -> int:
        return self.start + self.length

    def hash_span(self) -> Span:
        """Returns what enters the prompt's hash chain for it."""
        return Span(self.start, b"%d:%d:%b" % (self.start, self.length, self.digest))


@dataclass(frozen=True, slots=True)
class ImageName:
    """Names a tower's output for those who may share it, since its speed tells that it was sent."""

    owner: Owner
    digest: bytes
    # Callers with neither a key nor a salt are one owner, but strangers. They share an output only
    # as they share its blocks: behind the same prefix.
    prefix: bytes
    num_updates: int  # of the weights, which a peer may have swapped sooner or later


@dataclass(frozen=True, slots=True)
class ImageWanted:
    """Asks a request's gateway for the file of one of its images."""

    key: RequestKey
    index: int  # into `Submission.images`


@dataclass(frozen=True, slots=True)
class ImageFile:
    """Answers an `ImageWanted`."""

    key: RequestKey
    index: int
    file: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class Pooling:
    """Asks for what the model makes of the whole prompt, in place of an answer."""

    is_score: bool = False  # It wants a pair's score, and not an embedding.
    pair_start: int = 0  # where a cross-encoder's second text begins; 0 for one text
    num_skipped: int = 0  # leading tokens, of an instruction, that the pooling leaves out
    dimensions: int = 1  # how many leading values of the result it wants
    # Whether to normalise an embedding, or to squash a score. None leaves that to the model.
    use_activation: bool | None = None


@dataclass(frozen=True, slots=True)
class Submission:
    """Holds one attempt at a request, as a worker gets it: tokenised, hashed and validated."""

    key: RequestKey
    request_id: str  # for logs
    prompt: Tokens  # [prompt tokens]
    root: bytes  # where the hash chain starts: covers fleet spec, tenant and salt
    hashes: Hashes  # [full blocks of the prompt, 2]; empty when prefix caching is off
    sampling: Sampling
    choices: tuple[Choice, ...] = (Choice(0),)
    priority: Priority = Priority.ONLINE
    attempt: int = 0  # how often it has been sent before
    hint: CacheHint = field(default_factory=CacheHint)
    call_token_ids: tuple[int, ...] = ()  # An answer with one of them calls a tool.
    keep: Keep | None = None
    is_private: bool = False  # Only callers who trust each other have its `root`.
    states_seed: bool = False  # The caller chose the seed.
    num_updates: int = 0  # names the weights that it was hashed for; no others may run it
    adapter: str = ""  # the digest of a LoRA adapter, which `root` covers too
    salt: Annotated[str, NotSent()] = ""  # Only a pin has it, to be hashed again for new weights.
    priority_value: int = 0  # as `Request` has it
    owner: Owner = NO_KEY_OWNER
    share: TenantShare = DEFAULT_SHARE  # It travels here, so a worker needs no table of tenants.
    keeps_nothing: bool = False  # It may reuse blocks, but leaves nothing new behind.
    images: tuple[ImageSpan, ...] = ()  # in the prompt's order; `hashes` cover them
    pooling: Pooling | None = None  # With it, `max_tokens` is 0 and `Start.pooled` is the result.


@dataclass(frozen=True, slots=True)
class Logprobs:
    """Holds log-probabilities at consecutive positions, before temperature, penalties and masks."""

    chosen: Annotated[Floats, _VIEW]  # [positions]
    top_ids: Annotated[Ints, _MATRIX_VIEW]  # [positions, alternatives], best first
    top: Annotated[Floats, _MATRIX_VIEW]  # [positions, alternatives]

    @property
    def num_positions(self) -> int:
        return len(self.chosen)

    @property
    def num_alternatives(self) -> int:
        return int(self.top.shape[1])


@dataclass(frozen=True, slots=True)
class Start:
    """Says that a worker has begun a submission. It comes once, no later than its first token.

    A submission that generates no token gets it no later than its end.
    """

    key: RequestKey
    report: CacheReport
    queued_s: float
    saved_s: float  # the prefill time that reuse saved, at the worker's measured rate
    prompt_logprobs: Logprobs | None = None  # for every prompt token but the first
    is_kept: bool = False  # The worker holds the prompt, as `Submission.keep` asked.
    # The seconds for which it waited for blocks, by tier: "host", "peer" or "disk".
    fetch_s: dict[str, float] = field(default_factory=dict)
    pooled: Annotated[Floats | None, _VIEW] = None  # what `Submission.pooling` asked for


class EndReason(IntEnum):
    """Says why a choice ended."""

    STOP = 0  # the last token is a stop token, or completes the grammar
    LENGTH = 1


@dataclass(frozen=True, slots=True)
class End:
    """Says that one choice has ended."""

    key: RequestKey
    choice: int
    reason: EndReason
    num_preemptions: int = 0


@dataclass(frozen=True, slots=True)
class Failure:
    """Ends all of a submission's choices with an error."""

    key: RequestKey
    message: str
    invalid_field: str | None = None  # set when the request is at fault, so a retry is pointless


@dataclass(frozen=True, slots=True)
class StepOutput:
    """Holds what one step produced, to be read in the order of the fields.

    It has nothing for a choice that was cancelled.
    """

    starts: tuple[Start, ...]
    keys: Annotated[Longs, _VIEW]  # [sampled tokens]
    choices: Annotated[Ints, _VIEW]  # [sampled tokens]
    token_ids: Annotated[Tokens, _VIEW]  # [sampled tokens]
    logprobs: dict[int, Logprobs]  # by index in `token_ids`; one position each
    ends: tuple[End, ...]
    failures: tuple[Failure, ...]
    wanted_images: tuple[ImageWanted, ...] = ()

    @property
    def is_empty(self) -> bool:
        has_events = self.starts or self.ends or self.failures or self.wanted_images
        return not (len(self.keys) or has_events)

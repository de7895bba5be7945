"""Checks a submission, splits it into sequences, and counts what its prompt reused."""

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Protocol

import numpy as np

from warmfleet.cache.hashing import hash_blocks
from warmfleet.core.arrays import Hashes, Ints, Tokens
from warmfleet.core.errors import InvalidRequestError
from warmfleet.core.options import SchedulingPolicy
from warmfleet.core.spec import FULL_ONLY, CacheGroups
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import Choice, Logprobs, Priority, Submission
from warmfleet.wire.placement import CacheHint, PullSource
from warmfleet.workers.runner.plan import MIN_SAMPLED_ROWS
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.edits import Edits, needs_edits
from warmfleet.workers.scheduler.kernels import NO_SLOT

_SNAPSHOTS_OF_A_PROMPT = 4
_counts_of = operator.attrgetter(*(each.name for each in fields(CacheReport)))


def add_reports(first: CacheReport, second: CacheReport) -> CacheReport:
    return CacheReport(*map(operator.add, _counts_of(first), _counts_of(second)))


@dataclass(slots=True)
class Reuse:
    """Leading tokens that a prompt did not compute: local ones, then those that were copied."""

    local: int
    num_blocks_seen: int  # leading blocks that this worker holds, or remembers
    num_blocks_matched: int = 0  # that it holds, if only for full attention
    host: int = 0
    peer: int = 0
    disk: int = 0

    def report(self, num_tokens: int, hint: CacheHint, block_size: int) -> CacheReport:
        # A resumed sequence also reuses what it generated, which is no part of the prompt.
        local = min(self.local, num_tokens)
        host = min(self.host, num_tokens - local)
        peer = min(self.peer, num_tokens - local - host)
        disk = min(self.disk, num_tokens - local - host - peer)
        hit = local + host + peer + disk
        # The last token has to run, for its logits.
        reusable = max(hit, (num_tokens - 1) // block_size * block_size)
        elsewhere = min(max(hit, hint.num_blocks_elsewhere * block_size), reusable)
        num_blocks_matched = max(self.num_blocks_matched, hint.num_blocks_matched)
        matched = min(max(elsewhere, num_blocks_matched * block_size), reusable)
        num_blocks_seen = max(self.num_blocks_seen, hint.num_blocks_seen)
        seen = min(max(matched, num_blocks_seen * block_size), reusable)
        return CacheReport(
            hit_local=local,
            hit_peer=peer,
            hit_host=host,
            hit_disk=disk,
            miss_elsewhere=elsewhere - hit,
            miss_state=matched - elsewhere,
            miss_evicted=seen - matched,
            miss_new=reusable - seen,
            miss_tail=num_tokens - reusable,
        )


class TokenConstraint(Protocol):
    """One choice's place in its grammar."""

    cost_s: float  # of the last `advance`

    @property
    def mask(self) -> Ints:
        """The tokens allowed next, as a row of `TokenMasks.bits`."""

    def advance(self, token_id: int) -> bool:
        """Returns whether the text is complete. Raises `InvalidRequestError` if it cannot go on."""

    def copy(self) -> "TokenConstraint":
        """To advance along a draft. It is good only until this one advances."""


def allows(mask: Ints, token_id: int) -> bool:
    return bool(mask[token_id // 32] >> token_id % 32 & 1)


class State(Enum):
    HELD = auto()  # until the request's first sequence has computed the prompt
    FORK = auto()  # goes wherever its leader goes, until their first tokens are sampled
    WAITING = auto()
    ASIDE = auto()  # until its adapter can have a slot
    FOLLOWING = auto()  # waits for blocks that another sequence is fetching
    FETCHING = auto()  # has a slot and blocks, some of which are being copied in
    RUNNING = auto()
    ENDED = auto()


@dataclass(eq=False, slots=True)
class LiveRequest:
    submission: Submission
    arrived_s: float
    hint: CacheHint
    source: PullSource | None  # until it has been tried
    is_cacheable: bool
    stop_token_ids: frozenset[int]
    scores: Logprobs | None  # of the prompt: filled chunk by chunk, until the request starts
    sequences: list["Sequence"] = field(default_factory=list)  # that have not ended
    queued_s: float = 0.0
    num_blocks_on_disk: int | None = None  # once it is looked up; 0 after it has been tried
    reuse: Reuse | None = None
    has_started: bool = False

    @property
    def is_resumed(self) -> bool:
        """Another worker has started it, and has said what its prompt reused."""
        return any(choice.generated for choice in self.submission.choices)

    @property
    def may_reuse(self) -> bool:
        return self.is_cacheable and self.scores is None


@dataclass(eq=False, slots=True)
class Sequence:
    request: LiveRequest
    choice: int
    tokens: Tokens  # these two are stale while it has a slot
    hashes: Hashes  # of the full blocks of `tokens`; none if the request is not cacheable
    max_len: int
    priority: Priority
    edits: Edits | None
    constraint: TokenConstraint | None
    state: State = State.HELD
    slot: int = NO_SLOT
    forks: list["Sequence"] = field(default_factory=list)
    reuse: Reuse | None = None  # the request's, for as long as this run counts towards it
    has_offloaded: bool = False  # what its admission will evict has been sent to the host
    may_restore: bool = True  # until a copy from the host fails
    marks: frozenset[int] = frozenset()  # counts of blocks that later prompts may go on from
    is_torn: bool = False  # lost its recurrent state to a failed step, and has not run again
    num_failures: int = 0  # of steps that held nothing else, since it last got past one

    @property
    def num_seats(self) -> int:
        return 1 + len(self.forks)


@dataclass(frozen=True)
class Limits:
    block_size: int
    num_blocks: int
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_prefix_caching: bool = True
    groups: CacheGroups = FULL_ONLY
    rounds: bool = False  # to fewer bits than float32's
    num_adapter_slots: int = 0
    long_prefill_token_threshold: int = 0  # 0 for none
    max_draft_tokens: int | None = None
    scheduling_policy: SchedulingPolicy = "cache-aware"

    @property
    def max_chunk_tokens(self) -> int:
        """The most tokens of one prompt that a step computes."""
        budget = self.max_num_batched_tokens
        return min(self.long_prefill_token_threshold or budget, budget)

    @property
    def max_sampled_rows(self) -> int:
        return max(self.max_num_seqs, MIN_SAMPLED_ROWS)

    @functools.cached_property
    def capacity(self) -> int:
        """The most tokens of one sequence that the pool can take."""
        return self.groups.capacity(self.num_blocks, self.block_size, self.max_model_len)

    @property
    def max_len(self) -> int:
        """The longest sequence. Its last token never enters the model, so it needs no block."""
        return min(self.max_model_len, self.capacity + 1)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def count_lanes_to_prefill(self, num_blocks: int) -> int:
        """About the most that a prefill allocates as it goes, before it can use its own again."""
        two_steps = 2 * self.blocks_for(self.max_num_batched_tokens)
        num_rows = min(num_blocks, two_steps if self.groups.window else _SNAPSHOTS_OF_A_PROMPT)
        return num_rows * self.groups.num_lanes

    def reusable(self, sequence: Sequence) -> Hashes:
        """Its blocks before the one with its last token, which is computed for its logits."""
        end = (len(sequence.tokens) - 1) // self.block_size
        return sequence.hashes[: end if sequence.request.may_reuse else 0]


def check_submission(submission: Submission, limits: Limits) -> None:
    """Raises `InvalidRequestError` for what can never run here, or would take a kernel astray."""
    num_tokens, sampling = len(submission.prompt), submission.sampling
    if not num_tokens:
        raise InvalidRequestError("prompt", "is empty")
    if not submission.choices:
        raise InvalidRequestError("n", "must be at least 1")
    if num_tokens > limits.max_model_len:
        problem = f"has {num_tokens} tokens, but the context holds {limits.max_model_len}"
        raise InvalidRequestError("prompt", problem)
    if num_tokens > (capacity := limits.capacity):
        problem = f"has {num_tokens} tokens, but a worker's whole KV pool holds {capacity}"
        raise InvalidRequestError("prompt", problem)
    outside = f"has a token id outside the vocabulary of {limits.vocab_size}"
    if not kernels.all_below(_writable(submission.prompt), limits.vocab_size):
        raise InvalidRequestError("prompt", outside)
    for name, token_ids in (
        ("stop_token_ids", sampling.stop_token_ids),
        ("logit_bias", [token_id for token_id, _ in sampling.logit_bias]),
        *(("prompt", choice.generated) for choice in submission.choices),
    ):
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < limits.vocab_size:
            raise InvalidRequestError(name, outside)


def new_request(
    submission: Submission, constraints: Mapping[int, TokenConstraint], limits: Limits, now_s: float
) -> LiveRequest:
    """Choices that have generated nothing become forks of one, as many as can run together."""
    num_tokens, sampling = len(submission.prompt), submission.sampling
    has_hashes = len(submission.hashes) == num_tokens // limits.block_size
    request = LiveRequest(
        submission,
        now_s,
        submission.hint,
        submission.hint.source,
        is_cacheable=limits.enable_prefix_caching and has_hashes,
        stop_token_ids=frozenset(sampling.stop_token_ids),
        scores=_blank_scores(num_tokens - 1, sampling.prompt_logprobs, limits.vocab_size),
    )
    leader = None
    for choice in submission.choices:
        sequence = _new_sequence(request, choice, constraints.get(choice.index), limits)
        request.sequences.append(sequence)
        if choice.generated:
            continue
        if leader is None or leader.num_seats == limits.max_num_seqs:
            leader = sequence
        else:
            sequence.state = State.FORK
            leader.forks.append(sequence)
    return request


def extend_hashes(request: LiveRequest, hashes: Hashes, tokens: Tokens, block_size: int) -> Hashes:
    """Continues `hashes` over the full blocks of `tokens`."""
    if not request.is_cacheable:
        return hashes[:0]
    if len(hashes) == len(tokens) // block_size:
        return hashes
    parent = hashes[-1].tobytes() if len(hashes) else request.submission.root
    more = hash_blocks(parent, tokens[len(hashes) * block_size :], block_size)
    return np.concatenate([hashes, more])


def _new_sequence(
    request: LiveRequest, choice: Choice, constraint: TokenConstraint | None, limits: Limits
) -> Sequence:
    submission = request.submission
    tokens, sampling = submission.prompt, submission.sampling
    max_len = min(len(tokens) + sampling.max_tokens, limits.max_len)
    edits = Edits(sampling, tokens, choice.generated) if needs_edits(sampling) else None
    if len(tokens) + len(choice.generated) >= max_len:
        max_len = len(tokens)  # Nothing is left to sample.
    elif choice.generated:
        tokens = np.concatenate([tokens, np.array(choice.generated, np.int32)])
    hashes = extend_hashes(request, submission.hashes, tokens, limits.block_size)
    return Sequence(
        request, choice.index, tokens, hashes, max_len, submission.priority, edits, constraint
    )


def _blank_scores(num_positions: int, num_top: int | None, vocab_size: int) -> Logprobs | None:
    if num_top is None:
        return None
    shape = (num_positions, min(num_top, vocab_size))
    return Logprobs(
        np.empty(num_positions, np.float32), np.empty(shape, np.int32), np.empty(shape, np.float32)
    )


def _writable(tokens: Tokens) -> Tokens:
    """To numba a read-only or strided array is another type, which it would stop to compile."""
    return tokens if tokens.flags.carray else tokens.copy()

"""Checks a submission, splits it into sequences, and counts what its prompt reused."""

import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Protocol

import numpy as np

from warmfleet.cache.hashing import enter_spans, hash_blocks
from warmfleet.core.arrays import Floats, Hashes, Ints, Tokens
from warmfleet.core.errors import InvalidRequestError
from warmfleet.core.options import SchedulingPolicy
from warmfleet.core.spec import FULL_ONLY, CacheGroups
from warmfleet.models.vision import Vision
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import Choice, Logprobs, Priority, Submission
from warmfleet.wire.placement import CacheHint, PullSource
from warmfleet.workers.runner.plan import MIN_SAMPLED_ROWS
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.edits import Edits, needs_edits
from warmfleet.workers.scheduler.kernels import NO_ROW

_counts_of = operator.attrgetter(*(each.name for each in fields(CacheReport)))


def add_reports(first: CacheReport, second: CacheReport) -> CacheReport:
    """Returns the sum of two cache reports, field by field."""
    return CacheReport(*map(operator.add, _counts_of(first), _counts_of(second)))


@dataclass(slots=True)
class Reuse:
    """Counts the leading tokens that a prompt did not compute, by where they came from."""

    local: int
    num_blocks_seen: int  # leading blocks that this worker holds, or remembers
    num_blocks_matched: int = 0  # that it holds, if only for full attention
    host: int = 0
    peer: int = 0
    disk: int = 0

    @property
    def num_tokens(self) -> int:
        return self.local + self.host + self.peer + self.disk

    def report(self, num_tokens: int, hint: CacheHint, block_size: int) -> CacheReport:
        """Splits a prompt's tokens into hits by tier, and misses by cause."""
        # A resumed sequence also reuses what it generated, which is no part of the prompt.
        local = min(self.local, num_tokens)
        host = min(self.host, num_tokens - local)
        peer = min(self.peer, num_tokens - local - host)
        disk = min(self.disk, num_tokens - local - host - peer)
        hit = local + host + peer + disk
        # Each cause of a miss takes over where the one before it ends. The last token has to run.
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
    """Says which tokens one choice may generate next, under a grammar or other rules."""

    cost_s: float  # of the last `advance`

    @property
    def mask(self) -> Ints:
        """The tokens allowed next, as a row of `TokenMasks.bits`."""

    def advance(self, token_id: int) -> bool:
        """Takes in a token, and returns whether the text is complete.

        It raises `InvalidRequestError` if the text cannot go on.
        """

    def copy(self) -> "TokenConstraint":
        """Returns a copy to advance along a draft. It is good only until this one advances."""


def allows(mask: Ints, token_id: int) -> bool:
    """Returns whether a token's bit is set in a mask."""
    word, bit = divmod(token_id, 32)
    return bool((mask[word] >> bit) & 1)


class State(Enum):
    """Where a sequence is in its life."""

    HELD = auto()  # until the request's first sequence has computed the prompt
    FORK = auto()  # goes wherever its leader goes, until their first tokens are sampled
    WAITING = auto()
    BLOCKED = auto()  # until its adapter can have a LoRA slot
    FOLLOWING = auto()  # waits for blocks that another sequence is fetching
    FETCHING = auto()  # has a row and blocks, some of which are being copied in
    RUNNING = auto()
    ENDED = auto()


@dataclass(eq=False, slots=True)
class LiveRequest:
    """A submission that has been queued, with what its choices share."""

    submission: Submission
    arrived_s: float
    hint: CacheHint  # what the controller knew of its prompt
    source: PullSource | None  # until it has been tried
    is_cacheable: bool
    stop_token_ids: frozenset[int]
    scores: Logprobs | None  # of the prompt: filled chunk by chunk, until the request starts
    sequences: list["Sequence"] = field(default_factory=list)  # that have not ended
    queued_s: float = 0.0
    num_blocks_on_disk: int | None = None  # once it is looked up; 0 after it has been tried
    reuse: Reuse | None = None  # from its first admission on
    has_started: bool = False  # its prompt is written
    num_scored_blocks: int = 0  # leading blocks whose scores were cached when it was looked up
    fetch_s: dict[str, float] = field(default_factory=dict)  # spent waiting for blocks, by tier
    pooled: Floats | None = None  # set by the step that ends its prompt, if it asks for pooling

    @property
    def counts_in_hit_rate(self) -> bool:
        """Whether a caller sent its prompt, and no other worker has counted that."""
        return self.submission.priority is not Priority.IDLE and not self.is_resumed

    @property
    def is_resumed(self) -> bool:
        """Whether another worker has started it, and has reported what its prompt reused."""
        for choice in self.submission.choices:  # noqa: SIM110 (A generator takes thrice as long.)
            if choice.generated:
                return True
        return False

    @property
    def leaves_blocks(self) -> bool:
        """Whether the blocks that it computes enter the cache."""
        return self.is_cacheable and not self.submission.keeps_nothing

    @property
    def num_blocks_at_peer(self) -> int:
        """The leading blocks that a peer is said to have, until it has been tried."""
        return self.source.num_blocks if self.source else 0

    @property
    def is_proven(self) -> bool:
        """Whether its prefix is likely to come again: it was reused, or is asked to be kept."""
        if self.submission.keep is not None:
            return True
        return not self.is_resumed and self.reuse is not None and self.reuse.num_tokens > 0

    def cache_report(self, block_size: int) -> CacheReport:
        """Says what became of each of the prompt's tokens. The request must have been admitted."""
        assert self.reuse is not None
        num_tokens = len(self.submission.prompt)
        if not self.is_cacheable:
            return CacheReport(miss_bypassed=num_tokens)
        report = self.reuse.report(num_tokens, self.hint, block_size)
        if self.scores is None:
            return report
        # The rest had to be computed for its scores, whether or not its blocks were cached.
        return CacheReport(
            hit_local=report.hit_local,
            hit_peer=report.hit_peer,
            hit_host=report.hit_host,
            hit_disk=report.hit_disk,
            miss_bypassed=num_tokens - report.num_cached_tokens,
        )


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice of a request.

    Choices that have generated nothing are equal, so one *leader* computes the prompt for its
    *forks*. They split off when their first tokens have been sampled from the leader's logits.
    """

    request: LiveRequest
    choice: int
    tokens: Tokens  # these two are stale while it has a row
    hashes: Hashes  # of the full blocks of `tokens`; none if the request is not cacheable
    max_len: int
    priority: Priority
    tenant: int
    weight: float  # of its tenant
    edits: Edits | None
    constraint: TokenConstraint | None
    state: State = State.HELD
    row: int = NO_ROW  # of the batch table
    forks: list["Sequence"] = field(default_factory=list)
    reuse: Reuse | None = None  # the request's, for as long as this run counts towards it
    has_offloaded: bool = False  # what its admission will evict has been sent to the host
    may_restore: bool = True  # until a copy from the host fails
    resume_points: frozenset[int] = frozenset()  # in blocks: where later prompts may continue
    has_lost_state: bool = False  # its recurrent one, to a failed step; until it runs again
    num_failures: int = 0  # of steps that held nothing else, since it last got past one
    num_preemptions: int = 0
    num_steps_passed: int = 0  # in which online prompts went before this started batch one

    @property
    def num_rows(self) -> int:
        """The rows that it takes with its forks."""
        return 1 + len(self.forks)

    def promote(self) -> None:
        """Makes a batch sequence and its forks online ones, when they have waited long enough."""
        for member in (self, *self.forks):
            member.priority = Priority.ONLINE


@dataclass(frozen=True)
class Limits:
    """The sizes and options that a scheduler works within."""

    block_size: int
    num_blocks: int
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_prefix_caching: bool = True
    groups: CacheGroups = FULL_ONLY
    rounds: bool = False  # The worker is not exact, and its keys and values have under 32 bits.
    num_lora_slots: int = 0
    long_prefill_token_threshold: int = 0  # 0 for none
    max_draft_tokens: int | None = None
    scheduling_policy: SchedulingPolicy = "cache-aware"
    vision: Vision | None = None  # if the worker has a tower
    max_image_rows: int = 0  # of the tower's outputs, that the worker holds at once

    @functools.cached_property
    def max_chunk_tokens(self) -> int:
        """The most tokens of one prompt that a step computes."""
        budget = self.max_num_batched_tokens
        return min(self.long_prefill_token_threshold or budget, budget)

    @property
    def max_sampled_rows(self) -> int:
        """The most tokens that a step samples, drafts included."""
        return max(self.max_num_seqs, MIN_SAMPLED_ROWS)

    @functools.cached_property
    def capacity(self) -> int:
        """The most tokens of one sequence that the pool can take."""
        return self.groups.capacity(self.num_blocks, self.block_size, self.max_model_len)

    @functools.cached_property
    def max_len(self) -> int:
        """The longest sequence. Its last token never enters the model, so it needs no block."""
        return min(self.max_model_len, self.capacity + 1)

    def blocks_for(self, num_tokens: int) -> int:
        """Returns how many blocks hold so many tokens."""
        return -(-num_tokens // self.block_size)

    def reusable(self, sequence: Sequence) -> Hashes:
        """Returns the hashes of the blocks that a sequence could skip.

        They end before the block with its last token, which is computed for its logits. If it
        scores its prompt, they end before the last block whose scores are cached.
        """
        request = sequence.request
        if request.scores is not None:
            return sequence.hashes[: max(0, request.num_scored_blocks - 1)]
        return sequence.hashes[: (len(sequence.tokens) - 1) // self.block_size]


def check_submission(submission: Submission, limits: Limits) -> None:
    """Raises `InvalidRequestError` for what can never run here, or would take a kernel astray."""
    num_tokens = len(submission.prompt)
    sampling = submission.sampling
    if not num_tokens:
        raise InvalidRequestError("prompt", "is empty")
    if not submission.choices:
        raise InvalidRequestError("n", "must be at least 1")
    if submission.priority is Priority.IDLE and (
        sampling.max_tokens or len(submission.choices) > 1
    ):
        raise InvalidRequestError("priority", "is idle, so it can have no answer")
    if num_tokens > limits.max_model_len:
        problem = f"has {num_tokens} tokens, but the context holds {limits.max_model_len}"
        raise InvalidRequestError("prompt", problem)
    if num_tokens > limits.capacity:
        problem = f"has {num_tokens} tokens, but a worker's whole KV pool holds {limits.capacity}"
        raise InvalidRequestError("prompt", problem)
    outside = f"has a token id outside the vocabulary of {limits.vocab_size}"
    if not kernels.all_below(_writable(submission.prompt), limits.vocab_size):
        raise InvalidRequestError("prompt", outside)
    lists = [("stop_token_ids", sampling.stop_token_ids)]
    if sampling.logit_bias:
        lists.append(("logit_bias", tuple(token_id for token_id, _ in sampling.logit_bias)))
    for choice in submission.choices:
        lists.append(("prompt", choice.generated))
    for name, token_ids in lists:
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < limits.vocab_size:
            raise InvalidRequestError(name, outside)
    if submission.images:
        _check_images(submission, limits)


def _check_images(submission: Submission, limits: Limits) -> None:
    vision = limits.vision
    if vision is None:
        problem = "cannot be read, since the worker has no vision tower; its log says why"
        raise InvalidRequestError("image", problem)
    prompt = submission.prompt
    end = 0
    for image in submission.images:
        is_placed = end <= image.start < image.end <= len(prompt)
        if not is_placed or (prompt[[image.start, image.end - 1]] != vision.token_id).any():
            raise InvalidRequestError("image", "does not lie where the prompt has placeholders")
        if vision.pair_axes and (len(image.grid) != 2 or math.prod(image.grid) != image.length):
            raise InvalidRequestError("image", "has a grid that does not match its placeholders")
        end = image.end
    if not vision.two_way_layers:
        return
    longest = max(image.length for image in submission.images)
    in_one_step = f"has {longest} tokens, which this model computes in one step"
    if longest > limits.max_num_batched_tokens:
        problem = f"{in_one_step}, but --max-num-batched-tokens is {limits.max_num_batched_tokens}"
        raise InvalidRequestError("image", problem)
    # A window needs blocks for all of a step's tokens, beside those that it looks back on.
    max_len = min(len(prompt) + submission.sampling.max_tokens, limits.capacity)
    num_blocks = limits.groups.blocks_to_run(max_len, limits.block_size)
    if num_blocks + limits.groups.tail_width * limits.blocks_for(longest) > limits.num_blocks:
        problem = f"{in_one_step}, but a worker's KV pool has no room for that beside the rest"
        raise InvalidRequestError("image", problem)


def new_request(
    submission: Submission, constraints: Mapping[int, TokenConstraint], limits: Limits, now_s: float
) -> LiveRequest:
    """Splits a submission into sequences.

    Choices that have generated nothing become forks of one leader, as many as can run together.
    """
    num_tokens = len(submission.prompt)
    sampling = submission.sampling
    has_hashes = len(submission.hashes) == num_tokens // limits.block_size
    request = LiveRequest(
        submission=submission,
        arrived_s=now_s,
        hint=submission.hint,
        source=submission.hint.source,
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
        if leader is None or leader.num_rows == limits.max_num_seqs:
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
    parent = enter_images(request.submission, len(hashes), parent, block_size)
    more = hash_blocks(parent, tokens[len(hashes) * block_size :], block_size)
    return np.concatenate([hashes, more])


def enter_images(submission: Submission, block: int, parent: bytes, block_size: int) -> bytes:
    """Returns the parent with which to hash a block that holds generated tokens.

    An image may start in the prompt's last block, which the gateway cannot hash as it is not full.
    """
    spans = [each.hash_span() for each in submission.images if each.start // block_size == block]
    return enter_spans(parent, spans)


def _new_sequence(
    request: LiveRequest, choice: Choice, constraint: TokenConstraint | None, limits: Limits
) -> Sequence:
    submission = request.submission
    tokens = submission.prompt
    sampling = submission.sampling
    max_len = min(len(tokens) + sampling.max_tokens, limits.max_len)
    edits = Edits(sampling, tokens, choice.generated) if needs_edits(sampling) else None
    if len(tokens) + len(choice.generated) >= max_len:
        max_len = len(tokens)  # Nothing is left to sample.
    elif choice.generated:
        tokens = np.concatenate([tokens, np.array(choice.generated, np.int32)])
    hashes = extend_hashes(request, submission.hashes, tokens, limits.block_size)
    return Sequence(
        request=request,
        choice=choice.index,
        tokens=tokens,
        hashes=hashes,
        max_len=max_len,
        priority=submission.priority,
        tenant=submission.owner.tenant,
        weight=submission.share.weight,
        edits=edits,
        constraint=constraint,
    )


def _blank_scores(num_positions: int, num_top: int | None, vocab_size: int) -> Logprobs | None:
    """Returns room for a prompt's log-probabilities, or None if they are not wanted."""
    if num_top is None:
        return None
    shape = (num_positions, min(num_top, vocab_size))
    return Logprobs(
        chosen=np.empty(num_positions, np.float32),
        top_ids=np.empty(shape, np.int32),
        top=np.empty(shape, np.float32),
    )


def _writable(tokens: Tokens) -> Tokens:
    """Copies a read-only or strided array. To numba it is another type, which it would compile."""
    return tokens if tokens.flags.carray else tokens.copy()

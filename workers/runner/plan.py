"""One model step as flat arrays, and its result. Nothing here knows a device."""

from dataclasses import dataclass

from warmfleet.core.arrays import BlockIds, Floats, Ints, Longs, Tokens, Words
from warmfleet.messages.generation import Logprobs


@dataclass(frozen=True, slots=True)
class LogitEdits:
    """Penalties and biases. A (row, token) pair appears once.

    `logit = (logit / penalty if logit > 0 else logit * penalty) + bias`
    """

    rows: Ints  # into the sampled rows
    token_ids: Tokens
    penalties: Floats
    biases: Floats  # may be -inf


@dataclass(frozen=True, slots=True)
class TokenMasks:
    """Bit `t % 32` of word `t // 32` is set where token `t` is allowed."""

    rows: Ints  # into the sampled rows
    bits: Ints  # [rows, ceil(vocabulary / 32)]


@dataclass(frozen=True, slots=True)
class SamplingPlan:
    """Edits and masks apply first; then temperature, min-p, top-k and top-p; then Gumbel-max.

    The noise for a token depends only on seed, choice, position and the token's id.
    """

    rows: Ints  # into the step's tokens; forks repeat a row
    temperatures: Floats  # 0 for greedy
    top_ks: Ints  # 0 for no limit
    top_ps: Floats
    min_ps: Floats
    seeds: Words
    choices: Ints
    positions: Ints  # of the token being sampled
    edits: LogitEdits | None = None
    masks: TokenMasks | None = None
    logprob_rows: Ints | None = None  # into the sampled rows
    num_top_logprobs: int = 0


@dataclass(frozen=True, slots=True)
class ScoringPlan:
    """Prompt positions whose next token's log-probability is wanted."""

    rows: Ints  # into the step's tokens
    target_ids: Tokens
    num_top_logprobs: int


@dataclass(frozen=True, slots=True)
class StepPlan:
    """Valid until the next step is planned: the arrays may be views of the scheduler's own.

    Each layer writes the keys and values of the whole step before its attention reads any, so one
    sequence may read a block that another fills in the same step.
    """

    token_ids: Tokens  # [tokens], each sequence's run after the other
    positions: Ints  # [tokens]
    kv_slots: Longs  # [tokens]: block id * block size + offset
    query_starts: Ints  # [sequences + 1]
    context_lens: Ints  # [sequences], this step's tokens included
    block_tables: BlockIds  # [sequences, width]; past a sequence's length, any valid block id
    block_copies: BlockIds  # [copies, 2]: (from, to), made before the model runs
    sampling: SamplingPlan
    scoring: ScoringPlan | None = None


@dataclass(frozen=True, slots=True)
class StepResult:
    token_ids: Tokens  # one for each of `sampling.rows`
    logprobs: Logprobs | None = None  # one position for each of `sampling.logprob_rows`
    scores: Logprobs | None = None  # one position for each of `scoring.rows`

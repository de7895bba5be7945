"""One model step as flat arrays, and its result. Nothing here knows a device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import BlockIds, Floats, Ints, Longs, Tokens, Words
from warmfleet.wire.generation import Logprobs

NO_TOKENS: Tokens = np.zeros(0, np.int32)
# A step samples at most `max_num_seqs` rows, or with drafts this many if that is more.
MIN_SAMPLED_ROWS = 64
NO_ADAPTER = -1


@dataclass(frozen=True, slots=True)
class LogitEdits:
    """Penalties and biases. A (row, token) pair appears once.

    `logit = (logit / penalty if logit > 0 else logit * penalty) + bias`
    """

    rows: Ints  # into the sampled rows, ascending
    token_ids: Tokens
    penalties: Floats
    biases: Floats  # may be -inf


@dataclass(frozen=True, slots=True)
class TokenMasks:
    """Bit `t % 32` of word `t // 32` is set where token `t` is allowed."""

    rows: Ints  # into the sampled rows, ascending
    bits: Ints  # [rows, ceil(vocabulary / 32)]


@dataclass(frozen=True, slots=True)
class LogitRules:
    """What depends on a sequence's last token, and so is known later than the step's plan."""

    edits: LogitEdits | None = None
    masks: TokenMasks | None = None


NO_RULES = LogitRules()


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
    logprob_rows: Ints | None = None  # into the sampled rows, ascending
    num_top_logprobs: int = 0

    def parts(self, rules: LogitRules, size: int) -> Iterator[tuple["SamplingPlan", LogitRules]]:
        """Of at most `size` rows each, since each row's logits are as wide as the vocabulary."""
        if 0 < len(self.rows) <= size:
            yield self, rules
            return
        columns = [getattr(self, each.name) for each in fields(self)[:8]]
        edits, masks = rules.edits, rules.masks
        for start in range(0, len(self.rows), size):
            scored = _within(start, size, self.logprob_rows)
            edited = edits and _within(
                start, size, edits.rows, edits.token_ids, edits.penalties, edits.biases
            )
            masked = masks and _within(start, size, masks.rows, masks.bits)
            part: list[Any] = [column[start : start + size] for column in columns]
            part += [scored[0] if scored else None, self.num_top_logprobs]
            yield (
                SamplingPlan(*part),
                LogitRules(
                    LogitEdits(*edited) if edited else None, TokenMasks(*masked) if masked else None
                ),
            )


def _within(start: int, size: int, rows: Ints | None, *columns: NDArray[Any]) -> list[Any]:
    """The entries of `size` rows from `start`, numbered from there; nothing if there is none."""
    if rows is None:
        return []
    run = slice(*np.searchsorted(rows, (start, start + size)))
    return [rows[run] - start, *(each[run] for each in columns)] if len(rows[run]) else []


@dataclass(frozen=True, slots=True)
class ScoringPlan:
    """Prompt positions whose next token's log-probability is wanted."""

    rows: Ints  # into the step's tokens
    target_ids: Tokens
    num_top_logprobs: int

    def parts(self, size: int) -> Iterator["ScoringPlan"]:
        for start in range(0, len(self.rows), size):
            run = slice(start, start + size)
            yield ScoringPlan(self.rows[run], self.target_ids[run], self.num_top_logprobs)


@dataclass(frozen=True, slots=True)
class WindowPlan:
    """The blocks of window layers. A query at `p` sees the keys from `p - window + 1` to `p`."""

    first_blocks: Ints  # [sequences]: the block of tokens that its tables start with
    block_tables: BlockIds  # [lanes, sequences, width]; past a sequence's length, any valid id
    kv_slots: Longs  # [lanes, tokens]


@dataclass(frozen=True, slots=True)
class StatePlan:
    """The blocks of recurrent layers' states, [sequences, lanes].

    A sequence starts from `sources`, or from zeros at position 0, and leaves its last state in
    `targets`. They are the same blocks, or else the sources may be shared and must not change.
    """

    sources: BlockIds
    targets: BlockIds


@dataclass(frozen=True, slots=True)
class StepPlan:
    """Each layer writes the keys and values of the whole step before its attention reads any, so
    one sequence may read a block that another fills in the same step.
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
    # [count, 2]: a token of this step that the host has not seen, and the row that samples it in
    # the step before. Only a runner that finishes late gets any.
    carried: Ints = field(default_factory=lambda: np.zeros((0, 2), np.int32))
    windows: WindowPlan | None = None
    states: StatePlan | None = None
    adapters: Ints | None = None  # [sequences]: a slot or NO_ADAPTER; None if all have none

    def token_adapters(self) -> Ints | None:
        if self.adapters is None:
            return None
        return np.repeat(self.adapters, np.diff(self.query_starts))

    def for_lane(self, lane: int, block_size: int) -> "StepPlan":
        """The step as a window layer's attention sees it. Positions count from each table's start,
        so they serve for masks, but not for rotations.
        """
        assert self.windows is not None
        skipped = self.windows.first_blocks * np.int32(block_size)
        return replace(
            self,
            positions=self.positions - np.repeat(skipped, np.diff(self.query_starts)),
            kv_slots=self.windows.kv_slots[lane],
            context_lens=self.context_lens - skipped,
            block_tables=self.windows.block_tables[lane],
        )

    def wanted_rows(self) -> Ints:
        """The tokens whose logits are needed, ascending."""
        scored = () if self.scoring is None else (self.scoring.rows,)
        return np.unique(np.concatenate([self.sampling.rows, *scored]))


@dataclass(frozen=True, slots=True)
class StepResult:
    token_ids: Tokens  # one for each of `sampling.rows`
    logprobs: Logprobs | None = None  # one position for each of `sampling.logprob_rows`
    scores: Logprobs | None = None  # one position for each of `scoring.rows`

    @staticmethod
    def join(parts: Sequence["StepResult"]) -> "StepResult":
        """The results of a plan's parts, as the whole plan's."""
        if len(parts) == 1:
            return parts[0]
        return StepResult(
            np.concatenate([NO_TOKENS, *(part.token_ids for part in parts)]),
            _join_logprobs([part.logprobs for part in parts if part.logprobs]),
            _join_logprobs([part.scores for part in parts if part.scores]),
        )


def _join_logprobs(parts: list[Logprobs]) -> Logprobs | None:
    columns = zip(*((part.chosen, part.top_ids, part.top) for part in parts), strict=True)
    return Logprobs(*map(np.concatenate, columns)) if parts else None

"""One model step as flat arrays, and its outputs. Nothing here knows a device.

A plan lays the new tokens of all its sequences end to end. With a prefill of 3 tokens and a decode
at position 9, it has

    positions     [0, 1, 2, 9]
    query_starts  [0, 3, 4]
    context_lens  [3, 10]

A *row* here is an index into those tokens. A plan asks for each output by naming its rows, and the
`StepResult` has only the outputs that were asked for:

    sampling.rows            token_ids
    sampling.logprob_rows    logprobs, of the sampled tokens
    scoring.rows             scores, of tokens that the plan gives
    hidden_rows              hidden_states
    pooling                  pooled
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np

from warmfleet.core.arrays import BlockIds, Floats, Ints, Longs, Tokens, Words
from warmfleet.wire.generation import Logprobs, Pooling

NO_TOKENS: Tokens = np.zeros(0, np.int32)
# A step samples at most `max_num_seqs` rows, or with drafts this many if that is more.
MIN_SAMPLED_ROWS = 64
MAX_DRAFT_TOKENS = 15  # of one sequence
NO_ADAPTER = -1  # in place of a LoRA slot


def _entries_within(rows: Ints, start: int, stop: int) -> slice | None:
    """Finds the entries of the ascending `rows` that lie from `start` to `stop`, if any do."""
    first, end = np.searchsorted(rows, (start, stop))
    return slice(first, end) if first < end else None


@dataclass(frozen=True, slots=True)
class LogitEdits:
    """Penalties and biases on single logits. A (row, token) pair appears once.

    logit = (logit / penalty if logit > 0 else logit * penalty) + bias
    """

    rows: Ints  # into the sampled rows, ascending
    token_ids: Tokens
    penalties: Floats
    biases: Floats  # may be -inf

    def within(self, start: int, stop: int) -> "LogitEdits | None":
        """Returns the edits of these sampled rows, numbered from `start`, if they have any."""
        entries = _entries_within(self.rows, start, stop)
        if entries is None:
            return None
        return LogitEdits(
            rows=self.rows[entries] - start,
            token_ids=self.token_ids[entries],
            penalties=self.penalties[entries],
            biases=self.biases[entries],
        )


@dataclass(frozen=True, slots=True)
class TokenMasks:
    """The tokens that some rows may sample. Bit `t % 32` of word `t // 32` allows token `t`."""

    rows: Ints  # into the sampled rows, ascending
    bits: Ints  # [rows, ceil(vocabulary / 32)]

    def within(self, start: int, stop: int) -> "TokenMasks | None":
        """Returns the masks of these sampled rows, numbered from `start`, if they have any."""
        entries = _entries_within(self.rows, start, stop)
        if entries is None:
            return None
        return TokenMasks(self.rows[entries] - start, self.bits[entries])


@dataclass(frozen=True, slots=True)
class LogitRules:
    """Changes to the logits that depend on a sequence's last token.

    While steps overlap, that token is known later than the next step's plan, so they travel apart.
    """

    edits: LogitEdits | None = None
    masks: TokenMasks | None = None

    def within(self, start: int, stop: int) -> "LogitRules":
        """Returns the rules of these sampled rows, numbered from `start`."""
        edits = None if self.edits is None else self.edits.within(start, stop)
        masks = None if self.masks is None else self.masks.within(start, stop)
        return LogitRules(edits, masks)


NO_RULES = LogitRules()


@dataclass(frozen=True, slots=True)
class SamplingPlan:
    """Asks for a token from each of some rows. Its arrays have an entry for each of those.

    Edits and masks apply first; then temperature, min-p, top-k and top-p; then Gumbel-max. The
    noise for a token depends only on seed, choice, position and the token's id.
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
        """Splits the plan and its rules into parts of at most `size` rows.

        Each row's logits are as wide as the vocabulary, so a runner holds only so many at a time.
        """
        if 0 < len(self.rows) <= size:
            yield self, rules
            return
        for start in range(0, len(self.rows), size):
            yield self._within(start, start + size), rules.within(start, start + size)

    def _within(self, start: int, stop: int) -> "SamplingPlan":
        arrays = {name: getattr(self, name)[start:stop] for name in _PER_ROW_FIELDS}
        logprob_rows = None
        if self.logprob_rows is not None:
            entries = _entries_within(self.logprob_rows, start, stop)
            if entries is not None:
                logprob_rows = self.logprob_rows[entries] - start
        return replace(self, logprob_rows=logprob_rows, **arrays)


# Found by name, so that a new sampling parameter is split like the others with no edit here.
_PER_ROW_FIELDS = [
    each.name
    for each in fields(SamplingPlan)
    if each.name not in ("logprob_rows", "num_top_logprobs")
]


@dataclass(frozen=True, slots=True)
class ScoringPlan:
    """Asks for the log-probability of the token that follows each of some prompt positions."""

    rows: Ints  # into the step's tokens
    target_ids: Tokens
    num_top_logprobs: int

    def parts(self, size: int) -> Iterator["ScoringPlan"]:
        """Splits the plan into parts of at most `size` rows."""
        for start in range(0, len(self.rows), size):
            run = slice(start, start + size)
            yield ScoringPlan(self.rows[run], self.target_ids[run], self.num_top_logprobs)


@dataclass(frozen=True, slots=True)
class WindowPlan:
    """The blocks of the window group, with a block table for each of the group's columns.

    A query at position `p` sees the keys from `p - window + 1` to `p`. Earlier blocks have been
    freed, so a table starts where its sequence's window does.
    """

    first_blocks: Ints  # [sequences]: the block of tokens that its tables start with
    block_tables: BlockIds  # [columns, sequences, width]; past a sequence's length, any valid id
    kv_slots: Longs  # [columns, tokens]


@dataclass(frozen=True, slots=True)
class StatePlan:
    """The blocks of the recurrent group's states, both [sequences, columns].

    A sequence starts from `sources`, or from zeros at position 0, and leaves its last state in
    `targets`. They are the same blocks, or else the sources may be shared and must not change.
    """

    sources: BlockIds
    targets: BlockIds


@dataclass(frozen=True, slots=True)
class PoolingPlan:
    """Asks for an embedding or a score from each sequence whose prompt ends in this step."""

    sequences: Ints  # into the plan's sequences, ascending
    requests: tuple[Pooling, ...]  # what each of them asks for


@dataclass(frozen=True, slots=True)
class ImageRows:
    """What a vision tower made of the images whose placeholder tokens are in a step."""

    rows: Ints  # into the step's tokens, ascending
    # [levels, rows, hidden]. The first level takes the place of the tokens' embeddings. Each
    # further one is added to the stream after a layer, which Qwen3-VL calls deepstack.
    embeddings: Floats


@dataclass(frozen=True, slots=True)
class HeadPlan:
    """Has the prediction head take part in a step, as `runner/head.py` explains."""

    rows: Ints  # [sequences]: the ring of each, which is its own for as long as it runs
    copies: Ints  # [copies, 2]: rings to copy first, from a leader to its fork
    is_draft: bool = False  # The head alone runs, on one token of each sequence, and is sampled.


@dataclass(frozen=True, slots=True)
class StepPlan:
    """All that a runner needs for one step: its tokens, their blocks, and the wanted outputs.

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
    # [count, 2]: a token of this step that the host has not seen, and the row that samples it in
    # the step before. Only a runner that finishes late gets any.
    carried: Ints = field(default_factory=lambda: np.zeros((0, 2), np.int32))
    windows: WindowPlan | None = None
    states: StatePlan | None = None
    adapters: Ints | None = None  # [sequences]: a LoRA slot or NO_ADAPTER; None if all have none
    hidden_rows: Ints | None = None  # the rows whose hidden states are wanted
    pooling: PoolingPlan | None = None
    images: ImageRows | None = None
    # [3, tokens]: time, row and column, which a rotation with `Rope.axes` follows (Qwen's M-RoPE).
    # None stands for `positions` on every axis.
    rotary_positions: Ints | None = None
    # [tokens]: the last position that each token sees in a layer that `sees_ahead`, which is the
    # end of its image (Gemma). It lies within the step, and never falls within a sequence. None
    # stands for `positions`.
    last_seen: Ints | None = None
    head: HeadPlan | None = None
    cleared_blocks: BlockIds | None = None  # set to zeros, after the copies and before the model

    @property
    def is_draft(self) -> bool:
        """Whether this is a pass of the prediction head, and no step of the model."""
        return self.head is not None and self.head.is_draft

    def for_head(self) -> "StepPlan":
        """Returns the step as a head sees it: with no adapters, and images as their tokens."""
        return replace(self, adapters=None, images=None, rotary_positions=None, last_seen=None)

    def begun_blocks(self, block_size: int, has_full_attention: bool) -> BlockIds:
        """Returns the blocks of all cache groups that this step is the first to write to."""
        begins_block = self.positions % block_size == 0
        parts = [self.kv_slots[begins_block] // block_size] if has_full_attention else []
        if self.windows is not None:
            parts.append(self.windows.kv_slots[:, begins_block].ravel() // block_size)
        if self.states is not None:
            has_moved = (self.states.sources != self.states.targets).any(1)
            is_first = self.positions[self.query_starts[:-1]] == 0
            parts.append(self.states.targets[has_moved | is_first].ravel())
        return np.concatenate(parts, dtype=np.int32)

    def token_adapters(self) -> Ints | None:
        """Returns each token's LoRA slot, or None if no sequence has an adapter."""
        if self.adapters is None:
            return None
        return np.repeat(self.adapters, np.diff(self.query_starts))

    def for_column(self, column: int, block_size: int) -> "StepPlan":
        """Returns the step as a window layer in this column of the window group sees it.

        Positions count from each table's start, so they serve for masks, but not for rotations.
        """
        assert self.windows is not None
        num_skipped = self.windows.first_blocks * np.int32(block_size)
        return replace(
            self,
            positions=self.positions - np.repeat(num_skipped, np.diff(self.query_starts)),
            kv_slots=self.windows.kv_slots[column],
            context_lens=self.context_lens - num_skipped,
            block_tables=self.windows.block_tables[column],
        )

    def wanted_rows(self) -> Ints:
        """Returns the rows that any output needs, ascending. Others can skip the last MLP."""
        rows = [self.sampling.rows]
        if self.scoring is not None:
            rows.append(self.scoring.rows)
        if self.hidden_rows is not None:
            rows.append(self.hidden_rows)
        return np.unique(np.concatenate(rows))


@dataclass(frozen=True, slots=True)
class StepResult:
    """A step's outputs, by name. One that the plan did not ask for is None."""

    token_ids: Tokens  # one for each of `sampling.rows`
    logprobs: Logprobs | None = None  # one position for each of `sampling.logprob_rows`
    scores: Logprobs | None = None  # one position for each of `scoring.rows`
    # [`hidden_rows`, hidden]: what the head multiplies, which is after the final norm.
    hidden_states: Floats | None = None
    pooled: tuple[Floats, ...] = ()  # a vector for each of `pooling.sequences`

    @staticmethod
    def join(parts: Sequence["StepResult"]) -> "StepResult":
        """Joins the results of a plan's parts into the whole plan's."""
        if len(parts) == 1:
            return parts[0]
        hidden_states = [part.hidden_states for part in parts if part.hidden_states is not None]
        return StepResult(
            token_ids=np.concatenate([NO_TOKENS, *(part.token_ids for part in parts)]),
            logprobs=_join_logprobs([part.logprobs for part in parts if part.logprobs]),
            scores=_join_logprobs([part.scores for part in parts if part.scores]),
            hidden_states=np.concatenate(hidden_states) if hidden_states else None,
        )


def _join_logprobs(parts: list[Logprobs]) -> Logprobs | None:
    if not parts:
        return None
    return Logprobs(
        chosen=np.concatenate([part.chosen for part in parts]),
        top_ids=np.concatenate([part.top_ids for part in parts]),
        top=np.concatenate([part.top for part in parts]),
    )

"""Has the model's prediction head guess, one pass for each token, while another pass would pay."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from warmfleet.core.arrays import Floats, Ints, Tokens
from warmfleet.workers.runner.plan import HeadPlan, SamplingPlan, StepPlan
from warmfleet.workers.scheduler.batch_table import BatchTable
from warmfleet.workers.scheduler.drafter import GUESSED_TOKENS, Guesses

_NUM_LEVELS = 8  # Guesses are classed by the probability that the head gives them.
_PRIOR_TRIALS = 4
_MAX_TRIALS = 256
_FIRST_HOPE = 0.7  # that a guess is right, before any has been checked
_LEAST_CHANCE = 0.1  # A sequence whose next guess would have less takes no further pass.
_TRIAL_EVERY = 32  # refusals, one pass runs all the same, to learn whether things have changed
_REST_AFTER_FAILURE = 1024  # steps
_NO_PAIRS: Ints = np.zeros((0, 2), np.int32)


class DraftPass(NamedTuple):
    """What one pass of the head gave, for each of its sequences."""

    token_ids: Tokens
    logprobs: Floats
    seconds: float


# Runs a pass to its end. It returns None if that fails.
RunHead: TypeAlias = Callable[[StepPlan], DraftPass | None]


class DraftPrices(Protocol):
    """Says what drafts add to the step that is being planned, where a plain step costs 1."""

    @property
    def of_pass(self) -> float:
        """The cost of one pass of the head."""

    def of_step(self, num_drafts: Floats) -> Floats:
        """Returns the cost of the whole step with each of these counts of drafts."""


class HeadGuesses(NamedTuple):
    """The guesses for one step, and what making them took."""

    guesses: Guesses  # of the tokens after each sequence's last, be that a placeholder or not
    num_passes: int
    seconds: float | None  # None if a pass also waited for the step in flight


class HeadDrafter:
    """Guesses with the head, and learns from the tokens that follow how far to trust it.

    A pass samples with the sequence's own parameters and seed, so it draws the very noise that the
    model will. The two then agree at any temperature, as far as their logits do.
    """

    def __init__(self, table: BatchTable, block_size: int, run: RunHead) -> None:
        self._table = table
        self._block_size = block_size
        self._run = run
        self._num_refusals = 0
        self._rest = 0
        # Each row's last guesses, until the tokens are known.
        shape = (len(table.records), GUESSED_TOKENS)
        self._guessed = np.zeros(shape, np.int32)
        self._levels = np.zeros(shape, np.int32)
        self._starts = np.zeros(len(table.records), np.int32)
        self._counts = np.zeros(len(table.records), np.int32)
        # How often a guess is right if those before it were: by its depth, and by its level.
        self._by_depth = _Odds(np.full(GUESSED_TOKENS, _FIRST_HOPE))
        # A sampled guess can be improbable and still right, so those have levels of their own.
        of_greedy = (np.arange(_NUM_LEVELS) + 0.5) / _NUM_LEVELS
        self._by_level = _Odds(np.append(of_greedy, np.maximum(of_greedy, _FIRST_HOPE)))

    def begin(self, row: int) -> None:
        """Notes that a new sequence has the row."""
        self._counts[row] = 0

    def expected_tokens(self, most: Ints) -> Floats:
        """Returns how many of its guesses are usually right, if it may make so many."""
        sums = np.append(0, np.cumsum(np.cumprod(self._by_depth.chances)))
        return sums[most].astype(np.float32)

    def guess(self, rows: Ints, most: Ints, num_seqs: int, prices: DraftPrices) -> HeadGuesses:
        """Guesses up to `most` tokens for each row, for a step of `num_seqs` sequences."""
        self._learn(rows)
        shape = (len(rows), GUESSED_TOKENS)
        guesses = Guesses(np.zeros(shape, np.int32), np.zeros(shape, np.float32))
        chances = np.ones(len(rows), np.float32)  # that all of a row's guesses so far are right
        seconds = 0.0
        depth = 0
        while not self._rest:
            is_open = most > depth
            if depth:
                is_open &= chances * self._by_depth.chances[depth] >= _LEAST_CHANCE
            if not is_open.any():
                break
            if not self._pays(guesses, depth, chances[is_open], most[is_open], num_seqs, prices):
                self._num_refusals += not depth
                if depth or self._num_refusals % _TRIAL_EVERY:
                    break
            result = self._run(self._plan(rows[is_open], depth))
            if result is None:
                self._rest = _REST_AFTER_FAILURE
                break
            chances[is_open] *= self._note(rows[is_open], depth, result)
            chances[~is_open] = 0
            guesses.token_ids[is_open, depth] = result.token_ids
            guesses.chances[:, depth] = chances
            seconds += result.seconds
            depth += 1
        self._rest = max(0, self._rest - 1)
        has_waited = depth and self._table.num_placeholders[rows].any()
        return HeadGuesses(guesses, depth, None if has_waited else seconds)

    def _pays(
        self,
        so_far: Guesses,
        depth: int,
        chances: Floats,
        most: Ints,
        num_seqs: int,
        prices: DraftPrices,
    ) -> bool:
        """Says whether any number of further passes would give the step more tokens a second."""
        depths = np.arange(depth, most.max())
        takes_part = most[:, None] > depths  # [rows, further passes]
        gains = (chances @ takes_part) * np.cumprod(self._by_depth.chances[depths])
        # Entry `i` of each array is for `i` further passes.
        num_tokens = num_seqs + so_far.chances.sum() + np.append(0, np.cumsum(gains))
        num_drafts = np.count_nonzero(so_far.chances) + np.append(0, np.cumsum(takes_part.sum(0)))
        num_passes = depth + np.arange(len(num_drafts))
        rates = num_tokens / (prices.of_step(num_drafts) + num_passes * prices.of_pass)
        return bool(rates.argmax())

    def _plan(self, rows: Ints, depth: int) -> StepPlan:
        """Plans a pass over each row's last token, or over the last guess."""
        table = self._table
        size = self._block_size
        positions = table.num_tokens[rows] - 1 + depth
        carried = _NO_PAIRS
        if depth:
            token_ids = self._guessed[rows, depth - 1]
        else:
            token_ids = table.tokens[rows, positions]
            unseen = np.flatnonzero(table.num_placeholders[rows])
            token_ids[unseen] = 0
            last_samples = table.records["last_sample"][rows[unseen]]
            carried = np.stack([unseen, last_samples], 1).astype(np.int32)

        indices = np.arange(len(rows), dtype=np.int32)
        blocks = positions // size
        tables = table.block_tables[rows, : blocks.max() + 1]
        tables[np.arange(tables.shape[1]) > blocks[:, None]] = 0
        sampling = SamplingPlan(
            rows=indices,
            choices=table.records["choice"][rows],
            positions=positions + 1,
            logprob_rows=indices,
            **table.sampling_columns(rows),
        )
        plan = StepPlan(
            token_ids=token_ids,
            positions=positions,
            kv_slots=tables[indices, blocks].astype(np.int64) * size + positions % size,
            query_starts=np.arange(len(rows) + 1, dtype=np.int32),
            context_lens=positions + 1,
            block_tables=tables,
            block_copies=_NO_PAIRS,
            sampling=sampling,
            carried=carried,
            head=HeadPlan(rows, _NO_PAIRS, is_draft=True),
        )
        return table.add_windows_to_plan(plan, rows)

    def _note(self, rows: Ints, depth: int, result: DraftPass) -> Floats:
        """Remembers a pass's guesses, and returns the chance of each if those before are right."""
        probabilities = np.nan_to_num(np.exp(result.logprobs))
        levels = (probabilities * _NUM_LEVELS).clip(0, _NUM_LEVELS - 1).astype(np.int32)
        levels[self._table.records["temperature"][rows] > 0] += _NUM_LEVELS
        self._guessed[rows, depth] = result.token_ids
        self._levels[rows, depth] = levels
        self._starts[rows] = self._table.num_tokens[rows]
        self._counts[rows] = depth + 1
        chances: Floats = self._by_level.chances[levels]
        return chances

    def _learn(self, rows: Ints) -> None:
        """Compares earlier guesses with the tokens that came, be they drafted or not."""
        table = self._table
        num_known = table.num_tokens[rows] - table.num_placeholders[rows] - self._starts[rows]
        counts = np.minimum(self._counts[rows], num_known)
        rows = rows[counts > 0]
        if not len(rows):
            return
        depths = np.arange(GUESSED_TOKENS)
        positions = np.minimum(self._starts[rows, None] + depths, table.tokens.shape[1] - 1)
        is_right = table.tokens[rows[:, None], positions] == self._guessed[rows]
        # A guess is a trial only if those before it were right.
        is_wrong = ~is_right
        is_trial = (depths < counts[counts > 0, None]) & (is_wrong.cumsum(1) == is_wrong)
        self._by_depth.add(is_trial.nonzero()[1], is_right[is_trial])
        self._by_level.add(self._levels[rows][is_trial], is_right[is_trial])
        self._counts[rows] = 0


class _Odds:
    """Keeps a running mean of how often each class of guesses is right."""

    def __init__(self, priors: Floats) -> None:
        self.chances: Floats = priors.astype(np.float32)
        self._trials = np.full(len(priors), _PRIOR_TRIALS)

    def add(self, classes: Ints, is_right: np.ndarray) -> None:
        """Takes in one trial for each entry."""
        counts = np.bincount(classes, minlength=len(self.chances))
        num_right = np.bincount(classes, is_right, minlength=len(self.chances))
        total = self._trials + counts
        self.chances += (num_right - counts * self.chances) / total
        self._trials = np.minimum(total, _MAX_TRIALS)

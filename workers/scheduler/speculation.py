"""Decides which guessed tokens a step checks: as many as their chances and its cost pay for.

A draft ends with the block that its sequence is writing. So it takes no block, preempts nobody, and
passes no boundary at which a hash or a snapshot is due.

Guesses come from a `Drafter`, which costs next to nothing, and from the model's prediction head if
it has one. The head is asked for the sequences that it usually does better on than the drafter now
promises to.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Tokens
from warmfleet.core.jit import compiled
from warmfleet.core.ownership import ForgetOrder
from warmfleet.workers.scheduler.batch_table import BatchTable
from warmfleet.workers.scheduler.drafter import GUESSED_TOKENS, NO_SCOPE, Drafter, Guesses
from warmfleet.workers.scheduler.head_drafter import HeadDrafter, RunHead
from warmfleet.workers.scheduler.kernels import Records
from warmfleet.workers.scheduler.requests import Limits, Sequence
from warmfleet.workers.scheduler.step import Step

_KNOTS = 2.0 ** np.arange(15, dtype=np.float32)  # counts of drafts; costs are linear between them
_LEAST_GAIN = 1.03  # the factor by which drafts must raise a step's tokens a second
_FRESH_STEPS = 8  # for which a plain step's time is one to compare with
_MAX_SAMPLES = 8  # that a cost is the mean of
_MAX_SURPRISE = 1.5  # One slow step counts as at most so many times the expected cost.
# A step with fewer drafts mostly shows drafting's fixed cost, and says little about longer drafts.
_DRAFTS_TO_EXTRAPOLATE = 8
_DOUBT = 0.002  # the share by which a cost returns to its first guess, each time that it refuses
_NUM_LEVELS = 64  # Guesses are sorted by their chances, in so many steps.
_HOPED_PASS = 0.05  # the first guess of what a pass of the head costs
_PLAIN_EVERY = 48  # With a head, one step in so many has no drafts, to compare the others with.


class StepCosts:
    """Learns how long a step with drafts takes, as a multiple of a plain step of as many sequences.

    It starts from an optimistic guess, and drifts back to it while it refuses drafts. Otherwise one
    slow measurement would end all measuring.
    """

    def __init__(self, max_num_seqs: int) -> None:
        sizes = 2.0 ** np.arange(max_num_seqs.bit_length(), dtype=np.float32)
        self._hoped: Floats = (1.03 + _KNOTS / (32 + sizes[:, None])).astype(np.float32)
        self._costs = self._hoped.copy()  # [batch sizes by powers of two, knots]
        self._samples = np.zeros_like(self._hoped)
        self._passes = np.full(len(sizes), _HOPED_PASS)  # of the head, by batch size
        self._plain_s = 0.0  # the time of the last steps without drafts
        self._num_plain_seqs = 0
        self._age = 0  # steps since then

    def of(self, num_seqs: int) -> Floats:
        """Returns a view of the costs at each of `_KNOTS`."""
        costs: Floats = self._costs[num_seqs.bit_length() - 1]
        return costs

    def of_pass(self, num_seqs: int) -> float:
        """Returns the cost of one pass of the head."""
        return float(self._passes[num_seqs.bit_length() - 1])

    def add_pass(self, num_seqs: int, seconds: float) -> None:
        """Learns from a pass's time, if the last plain step was of about its step's size."""
        if self.is_like_plain(num_seqs) and self._plain_s:
            expected = self.of_pass(num_seqs)
            measured = min(seconds / self._plain_s, expected + _MAX_SURPRISE - 1)
            self._passes[num_seqs.bit_length() - 1] += (measured - expected) / _MAX_SAMPLES

    def doubt(self, num_seqs: int) -> None:
        """Moves the costs a little towards the first guess."""
        costs = self.of(num_seqs)
        costs += (self._hoped[num_seqs.bit_length() - 1] - costs) * _DOUBT
        self._passes += (_HOPED_PASS - self._passes) * _DOUBT

    def add(self, num_seqs: int, num_drafts: int, seconds: float) -> None:
        """Learns from a step's time, if a recent plain step of about its size is known."""
        is_alike = self.is_like_plain(num_seqs) and self._age < _FRESH_STEPS
        if not num_drafts:
            self._plain_s = (self._plain_s + seconds) / 2 if is_alike else seconds
            self._num_plain_seqs = num_seqs
            self._age = 0
            return
        self._age += 1
        if is_alike and self._plain_s:
            costs = self.of(num_seqs)
            samples = self._samples[num_seqs.bit_length() - 1]
            expected = float(np.interp(num_drafts, _KNOTS, costs))
            measured = min(max(seconds / self._plain_s, 1.0), expected * _MAX_SURPRISE)
            # The two knots around `num_drafts` share the correction.
            below = min(num_drafts.bit_length() - 1, len(_KNOTS) - 2)
            share = num_drafts / 2**below - 1
            for knot, weight in ((below, 1 - share), (below + 1, share)):
                samples[knot] = min(samples[knot] + weight, _MAX_SAMPLES)
                costs[knot] += (measured - expected) * weight / max(1, samples[knot])
            if num_drafts >= _DRAFTS_TO_EXTRAPOLATE:
                # Larger counts that were never timed get this step's cost for each draft. At their
                # optimistic first guess, each would be tried in turn, at the price of a slow step.
                untried = (samples == 0) & (num_drafts < _KNOTS)
                costs[untried] = 1 + (measured - 1) * _KNOTS[untried] / num_drafts

    def is_like_plain(self, num_seqs: int) -> bool:
        """Says whether the last plain step had about so many sequences."""
        return abs(num_seqs - self._num_plain_seqs) * 8 <= num_seqs


class _Prices(NamedTuple):
    """The `DraftPrices` of one step."""

    at_knots: Floats
    of_pass: float

    def of_step(self, num_drafts: Floats) -> Floats:
        costs: Floats = np.where(num_drafts > 0, np.interp(num_drafts, _KNOTS, self.at_knots), 1)
        return costs


class Speculation:
    """Adds a drafter's guesses to the steps that only decode."""

    def __init__(
        self,
        limits: Limits,
        table: BatchTable,
        drafter: Drafter,
        stop_counts: Ints,
        head: RunHead | None = None,
    ) -> None:
        self._limits = limits
        self._table = table
        self._drafter = drafter
        self._stop_counts = stop_counts
        self._costs = StepCosts(limits.max_num_seqs)
        self._may_draft = np.zeros(limits.max_num_seqs, np.bool_)  # by row
        self._head = None if head is None else HeadDrafter(table, limits.block_size, head)
        self._steps_since_plain = _PLAIN_EVERY
        self._drafting_s: float | None = 0.0  # the head's time since the last `note_time`, if known
        table.has_head = head is not None
        table.on_add = self._begin_sequence
        table.on_remove = self._end_sequence

    def add_drafts(self, scheduled: Ints, budget: int) -> None:
        """Adds the drafts that pay to a step that has no prefill, and `budget` tokens to spare."""
        table = self._table
        limits = self._limits
        num_seqs = len(scheduled)
        room = min(budget, limits.max_sampled_rows - num_seqs)
        if room <= 0:
            return
        rows, lengths, bounds = _list_draftable(
            table.records, self._may_draft, scheduled, limits.block_size
        )
        if not len(rows):
            return
        if limits.max_draft_tokens is not None:
            num_allowed = min(limits.max_draft_tokens, GUESSED_TOKENS)
            bounds[:, 1] = np.minimum(bounds[:, 1], bounds[:, 0] + num_allowed)
        guesses = self._drafter.guess(table.tokens, rows, lengths)
        costs = self._costs.of(num_seqs)
        if limits.groups.is_recurrent:  # After a rejection, the tokens kept are computed again.
            costs = 2 * costs - 1
        if self._head is not None:
            if self._needs_plain_step(scheduled):
                return
            self._ask_head(self._head, guesses, rows, bounds, costs, num_seqs, room)
        counts, is_refused = _choose(guesses.chances, bounds, costs, num_seqs, room)
        if is_refused:
            self._costs.doubt(num_seqs)
        for i in counts.nonzero()[0].tolist():
            row = int(rows[i])
            first = bounds[i, 0]
            draft = self._cut_at_stop(row, guesses.token_ids[i, first : first + counts[i]])
            if len(draft):
                table.add_draft(row, draft)

    def note_time(self, step: Step, seconds: float) -> None:
        """Learns from the time between a step's start and the next one's, lost overlap included."""
        drafting_s = self._drafting_s
        self._drafting_s = 0.0
        if drafting_s is None or step.num_prefill_tokens:
            return
        # A token that a recurrent model computes again costs about as much as a drafted one.
        num_extra = len(step.plan.token_ids) - len(step.rows)
        if step.samples.num_drafts or not num_extra:
            # The head drafts for the next step within this time, and its passes are priced apart.
            self._costs.add(len(step.rows), num_extra, max(0, seconds - drafting_s))

    def forget(self, order: ForgetOrder) -> int:
        """Makes the drafter forget these owners' texts. Returns how many tokens it had kept."""
        return self._drafter.forget(order)

    def _needs_plain_step(self, scheduled: Ints) -> bool:
        """Says whether to go without drafts. A head could leave no plain step to compare with."""
        self._steps_since_plain += 1
        is_known = self._costs.is_like_plain(len(scheduled))
        if self._steps_since_plain < (_PLAIN_EVERY if is_known else _FRESH_STEPS):
            return False
        # After a rejection, a recurrent model's next step has more tokens than a plain one.
        if self._table.num_scheduled[scheduled].max() == 1:
            self._steps_since_plain = 0
        return True

    def _ask_head(
        self,
        head: HeadDrafter,
        guesses: Guesses,
        rows: Ints,
        bounds: Ints,
        costs: Floats,
        num_seqs: int,
        room: int,
    ) -> None:
        """Puts the head's guesses in place of the drafter's, wherever they promise more tokens."""
        columns = np.arange(GUESSED_TOKENS)
        is_usable = (bounds[:, :1] <= columns) & (columns < bounds[:, 1:])
        promised = (guesses.chances * is_usable).sum(1)
        most = np.minimum(bounds[:, 1] - bounds[:, 0], max(1, room // len(rows)))
        most[head.expected_tokens(most) <= promised] = 0
        most[most.nonzero()[0][room:]] = 0
        if self._table.fork_copies:  # Such a fork has no block or state until the step copies them.
            most[np.isin(rows, list(self._table.fork_copies))] = 0

        prices = _Prices(costs, self._costs.of_pass(num_seqs))
        own, num_passes, seconds = head.guess(rows, most, num_seqs, prices)
        if not num_passes:
            self._costs.doubt(num_seqs)
            return
        self._drafting_s = seconds
        if seconds is not None:
            self._costs.add_pass(num_seqs, seconds / num_passes)
        better = np.flatnonzero(own.chances.sum(1) > promised)[:, None]
        places = bounds[better, 0] + columns[:-1]
        guesses.token_ids[better, places] = own.token_ids[better, columns[:-1]]
        guesses.chances[better, places] = own.chances[better, columns[:-1]]

    def _cut_at_stop(self, row: int, draft: Tokens) -> Tokens:
        """Ends a draft before its first stop token, after which nothing would be sampled."""
        for index in self._stop_counts[draft].nonzero()[0].tolist():
            if draft[index] in self._table.sequences[row].request.stop_token_ids:
                return draft[:index]
        return draft

    def _begin_sequence(self, sequence: Sequence) -> None:
        submission = sequence.request.submission
        # On a worker that is not exact, a draft changes the rounding, which tips near-ties.
        # Whoever states a seed wants the same answer again.
        self._may_draft[sequence.row] = not (submission.states_seed and self._limits.rounds)
        is_scoped = submission.is_private and sequence.request.leaves_blocks
        scope = int.from_bytes(submission.root[:8]) if is_scoped else NO_SCOPE
        self._drafter.begin(sequence.row, scope, submission.owner)
        if self._head is not None:
            self._head.begin(sequence.row)

    def _end_sequence(self, sequence: Sequence) -> None:
        row = sequence.row
        num_known = self._table.num_tokens[row] - self._table.num_placeholders[row]
        num_prompt_tokens = len(sequence.request.submission.prompt)
        self._drafter.end(row, self._table.tokens[row, :num_known], num_prompt_tokens)


@compiled()
def _list_draftable(
    records: Records, may_draft: NDArray[np.bool_], scheduled: Ints, block_size: int
) -> tuple[Ints, Ints, Ints]:
    """Returns the rows that can take a draft, their counts of known tokens, and their bounds.

    Bounds are [rows, 2]: the range of its guesses that each could check. The first guess stands in
    for a placeholder, if the row has one.
    """
    rows = np.empty(len(scheduled), np.int32)
    lengths = np.empty(len(scheduled), np.int32)
    bounds = np.empty((len(scheduled), 2), np.int32)
    count = 0
    for row in scheduled:
        record = records[row]
        if record.is_prefilling:  # A step with a prefill gets no drafts at all.
            count = 0
            break
        if may_draft[row] and record.num_scheduled == record.num_tokens - record.num_computed == 1:
            most = min(-record.num_tokens % block_size, record.max_len - record.num_tokens - 1)
            rows[count] = row
            lengths[count] = record.num_tokens - record.num_placeholders
            bounds[count, 0] = record.num_placeholders
            bounds[count, 1] = record.num_placeholders + min(most, GUESSED_TOKENS - 1)
            count += 1
    return rows[:count], lengths[:count], bounds[:count]


@compiled()
def _choose(
    chances: Floats, bounds: Ints, costs: Floats, num_seqs: int, room: int
) -> tuple[Ints, bool]:
    """Returns how many of each sequence's guesses give the step the most tokens a second.

    It also returns whether there were guesses, and none paid.
    """
    # First, a histogram of the guesses by their chances.
    num_guesses = np.zeros(_NUM_LEVELS, np.int64)
    sums = np.zeros(_NUM_LEVELS)
    for i in range(len(chances)):
        for chance in chances[i, bounds[i, 0] : bounds[i, 1]]:
            level = min(int(chance * _NUM_LEVELS), _NUM_LEVELS - 1)
            num_guesses[level] += 1
            sums[level] += chance

    # Then add them one at a time, the likeliest first, and remember where the rate was best.
    best_rate = num_seqs * _LEAST_GAIN
    last_level = _NUM_LEVELS
    num_of_last = 0
    expected_tokens = float(num_seqs)
    count = 0
    knot = 0
    for level in range(_NUM_LEVELS - 1, 0, -1):
        for taken in range(min(num_guesses[level], room - count)):
            count += 1
            expected_tokens += sums[level] / num_guesses[level]
            if count > _KNOTS[knot + 1]:
                knot += 1
            cost = costs[knot] + (costs[knot + 1] - costs[knot]) * (count / _KNOTS[knot] - 1)
            if expected_tokens > best_rate * cost:
                best_rate = expected_tokens / cost
                last_level = level
                num_of_last = taken + 1

    # Last, give each sequence its guesses above that level, and share out those on it.
    counts = np.zeros(len(chances), np.int32)
    if last_level == _NUM_LEVELS:
        return counts, count > 0
    for i in range(len(chances)):
        for chance in chances[i, bounds[i, 0] : bounds[i, 1]]:
            level = min(int(chance * _NUM_LEVELS), _NUM_LEVELS - 1)
            if level < last_level or (level == last_level and not num_of_last):
                break
            if level == last_level:
                num_of_last -= 1
            counts[i] += 1
    return counts, False

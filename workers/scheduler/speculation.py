"""Decides which guessed tokens a step checks: as many as their chances and its cost pay for.

A draft ends with the block that its sequence is writing. So it takes no block, preempts nobody, and
passes no boundary at which a hash or a snapshot is due.
"""

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Tokens
from warmfleet.core.jit import compiled
from warmfleet.workers.scheduler.drafter import GUESSED_TOKENS, NO_SCOPE, Drafter
from warmfleet.workers.scheduler.kernels import Rows
from warmfleet.workers.scheduler.requests import Limits, Sequence
from warmfleet.workers.scheduler.slots import Slots
from warmfleet.workers.scheduler.step import Step

_KNOTS = 2.0 ** np.arange(15, dtype=np.float32)  # counts of drafts; costs are linear between them
_LEAST_GAIN = 1.03
_FRESH_STEPS = 8  # for which a plain step's time is one to compare with
_MAX_SAMPLES = 8
_MAX_SURPRISE = 1.5
_DOUBT = 0.002


class StepCosts:
    """What drafts add to a step, in plain steps of as many sequences.

    It starts hopeful, and grows hopeful again while it refuses, so that it goes on measuring.
    """

    def __init__(self, max_num_seqs: int) -> None:
        sizes = 2.0 ** np.arange(max_num_seqs.bit_length(), dtype=np.float32)
        self._hoped: Floats = (1.03 + _KNOTS / (32 + sizes[:, None])).astype(np.float32)
        self._costs = self._hoped.copy()
        self._samples = np.zeros_like(self._hoped)
        self._plain_s, self._num_plain_seqs, self._age = 0.0, 0, 0

    def of(self, num_seqs: int) -> Floats:
        """At each of `_KNOTS`."""
        costs: Floats = self._costs[num_seqs.bit_length() - 1]
        return costs

    def doubt(self, num_seqs: int) -> None:
        costs = self.of(num_seqs)
        costs += (self._hoped[num_seqs.bit_length() - 1] - costs) * _DOUBT

    def add(self, num_seqs: int, num_drafts: int, seconds: float) -> None:
        is_alike = abs(num_seqs - self._num_plain_seqs) * 8 <= num_seqs and self._age < _FRESH_STEPS
        if not num_drafts:
            self._plain_s = (self._plain_s + seconds) / 2 if is_alike else seconds
            self._num_plain_seqs, self._age = num_seqs, 0
            return
        self._age += 1
        if is_alike and self._plain_s:
            costs, samples = self.of(num_seqs), self._samples[num_seqs.bit_length() - 1]
            expected = float(np.interp(num_drafts, _KNOTS, costs))
            measured = min(max(seconds / self._plain_s, 1.0), expected * _MAX_SURPRISE)
            below = min(num_drafts.bit_length() - 1, len(_KNOTS) - 2)
            share = num_drafts / 2**below - 1
            for knot, weight in ((below, 1 - share), (below + 1, share)):
                samples[knot] = min(samples[knot] + weight, _MAX_SAMPLES)
                costs[knot] += (measured - expected) * weight / max(1, samples[knot])


class Speculation:
    def __init__(self, limits: Limits, slots: Slots, drafter: Drafter, stop_counts: Ints) -> None:
        self._limits, self._slots, self._drafter = limits, slots, drafter
        self._stop_counts = stop_counts
        self._costs = StepCosts(limits.max_num_seqs)
        self._may_draft = np.zeros(limits.max_num_seqs, np.bool_)
        slots.on_seat, slots.on_release = self._seat, self._release

    def add_drafts(self, scheduled: Ints, budget: int) -> None:
        """To a step that has no prefill, and `budget` tokens to spare."""
        slots, limits, num_seqs = self._slots, self._limits, len(scheduled)
        room = min(budget, limits.max_sampled_rows - num_seqs)
        if room <= 0:
            return
        able, lengths, bounds = _list_able(
            slots.rows, self._may_draft, scheduled, limits.block_size
        )
        if not len(able):
            return
        if limits.max_draft_tokens is not None:
            num_allowed = min(limits.max_draft_tokens, GUESSED_TOKENS)
            bounds[:, 1] = np.minimum(bounds[:, 1], bounds[:, 0] + num_allowed)
        guesses = self._drafter.guess(slots.tokens, able, lengths)
        costs = self._costs.of(num_seqs)
        if limits.groups.is_recurrent:  # After a rejection, the tokens kept are computed again.
            costs = 2 * costs - 1
        counts, is_refused = _choose(guesses.chances, bounds, costs, num_seqs, room)
        if is_refused:
            self._costs.doubt(num_seqs)
        for i in counts.nonzero()[0].tolist():
            slot, first = int(able[i]), bounds[i, 0]
            draft = self._before_stop(slot, guesses.token_ids[i, first : first + counts[i]])
            if len(draft) and (not slots.lanes or slots.lanes.prepare_draft(slot)):
                slots.add_draft(slot, draft)

    def note_time(self, step: Step, seconds: float) -> None:
        """From its start to the next step's, and so with any overlap that it has lost."""
        if not step.num_prefill_tokens and len(step.plan.token_ids) == len(step.sampled_slots):
            self._costs.add(len(step.slots), step.num_drafts, seconds)

    def forget(self) -> None:
        self._drafter.forget()

    def _before_stop(self, slot: int, draft: Tokens) -> Tokens:
        """Nothing is sampled after a stop token, and the token itself needs no row."""
        for index in self._stop_counts[draft].nonzero()[0].tolist():
            if draft[index] in self._slots.occupants[slot].request.stop_token_ids:
                return draft[:index]
        return draft

    def _seat(self, sequence: Sequence) -> None:
        submission = sequence.request.submission
        # Rounding tips near-ties, and whoever states a seed wants the same answer again.
        self._may_draft[sequence.slot] = not (submission.states_seed and self._limits.rounds)
        is_scoped = submission.is_private and sequence.request.is_cacheable
        scope = int.from_bytes(submission.root[:8]) if is_scoped else NO_SCOPE
        self._drafter.begin(sequence.slot, scope)

    def _release(self, sequence: Sequence) -> None:
        slot, slots = sequence.slot, self._slots
        tokens = slots.tokens[slot, : slots.num_tokens[slot] - slots.num_unseen[slot]]
        self._drafter.end(slot, tokens, len(sequence.request.submission.prompt))


@compiled()
def _list_able(
    rows: Rows, may_draft: NDArray[np.bool_], scheduled: Ints, block_size: int
) -> tuple[Ints, Ints, Ints]:
    """The slots, their counts of known tokens, and the range of guesses that each could check.

    The first guess stands in for a token that a launched step is yet to give.
    """
    able, lengths = np.empty(len(scheduled), np.int32), np.empty(len(scheduled), np.int32)
    bounds, count = np.empty((len(scheduled), 2), np.int32), 0
    for slot in scheduled:
        row = rows[slot]
        if row.is_prefilling:
            count = 0
            break
        if may_draft[slot] and row.num_scheduled == row.num_tokens - row.num_computed == 1:
            most = min(-row.num_tokens % block_size, row.max_len - row.num_tokens - 1)
            able[count], lengths[count] = slot, row.num_tokens - row.num_unseen
            bounds[count, 0] = row.num_unseen
            bounds[count, 1] = row.num_unseen + min(most, GUESSED_TOKENS - 1)
            count += 1
    return able[:count], lengths[:count], bounds[:count]


@compiled()
def _choose(
    chances: Floats, bounds: Ints, costs: Floats, num_seqs: int, room: int
) -> tuple[Ints, bool]:
    """How many guesses of each sequence give the most tokens a second, the likeliest first. Also
    whether there were guesses, and none paid.
    """
    # Sorted by their chances, in steps that are fine enough.
    num_levels = 64
    num_guesses, sums = np.zeros(num_levels, np.int64), np.zeros(num_levels)
    for i in range(len(chances)):
        for chance in chances[i, bounds[i, 0] : bounds[i, 1]]:
            level = min(int(chance * num_levels), num_levels - 1)
            num_guesses[level] += 1
            sums[level] += chance
    best, best_rate, count, gain, knot = 0, num_seqs * _LEAST_GAIN, 0, float(num_seqs), 0
    last_level, num_of_last = num_levels, 0
    for level in range(num_levels - 1, 0, -1):
        for taken in range(min(num_guesses[level], room - count)):
            count, gain = count + 1, gain + sums[level] / num_guesses[level]
            knot += count > _KNOTS[knot + 1]
            cost = costs[knot] + (costs[knot + 1] - costs[knot]) * (count / _KNOTS[knot] - 1)
            if gain > best_rate * cost:
                best, best_rate, last_level, num_of_last = count, gain / cost, level, taken + 1
    counts = np.zeros(len(chances), np.int32)
    for i in range(len(chances) if best else 0):
        for chance in chances[i, bounds[i, 0] : bounds[i, 1]]:
            level = min(int(chance * num_levels), num_levels - 1)
            if level < last_level or (level == last_level and not num_of_last):
                break
            num_of_last -= level == last_level
            counts[i] += 1
    return counts, count > 0 and not best

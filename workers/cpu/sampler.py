"""Picks tokens from logits, and reports log-probabilities. A task is one row."""

import math
from dataclasses import MISSING, fields
from typing import Any, NamedTuple

import numpy as np

from warmfleet.core.arrays import Floats, Ints, Tokens, Words
from warmfleet.wire.generation import Logprobs
from warmfleet.workers.cpu.machine import LANES, round_up
from warmfleet.workers.cpu.program import Cell, KernelCall, Threads
from warmfleet.workers.cpu.simd import (
    at,
    exp,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    where_less,
)
from warmfleet.workers.cpu.tasks import scratch_of, subroutine, take_task, task_of
from warmfleet.workers.runner.plan import (
    NO_RULES,
    LogitEdits,
    LogitRules,
    SamplingPlan,
    StepResult,
    TokenMasks,
)

_STRIDE = 4 * LANES  # a pass over a row takes four vectors a turn
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOWEST = float(np.finfo(np.float32).min)
_INTS = np.zeros(0, np.int32)
_FLOATS = np.zeros(0, np.float32)
_NO_EDITS = LogitEdits(rows=_INTS, token_ids=_INTS, penalties=_FLOATS, biases=_FLOATS)
_NO_MASKS = TokenMasks(rows=_INTS, bits=_INTS)
# A plan of no rows. `_draw_arguments` gives each of its arrays the right type.
_NO_ROWS: dict[str, Any] = {
    each.name: _INTS for each in fields(SamplingPlan) if each.default is MISSING
}
_EMPTY_PLAN = SamplingPlan(**_NO_ROWS)


class _Draw(NamedTuple):
    """Holds the arguments of `_draw`. The sampling parameters are named as in `SamplingPlan`."""

    logits: Floats
    stride: int
    vocab_size: int
    num_rows: int
    temperatures: Floats
    top_ks: Ints
    top_ps: Floats
    min_ps: Floats
    seeds: Words
    choices: Ints
    positions: Ints
    edit_starts: Ints  # [rows + 1]
    edit_ids: Tokens
    penalties: Floats
    biases: Floats
    mask_of_row: Ints  # -1 for none
    mask_bits: Ints
    token_ids: Tokens  # [rows]: the result


class _Score(NamedTuple):
    """Holds the arguments of `_score`."""

    logits: Floats
    stride: int
    vocab_size: int
    num_rows: int
    rows: Ints
    target_ids: Tokens
    num_top: int
    chosen: Floats  # [rows]; this and the next two are the result
    top_ids: Ints  # [rows, num_top], as is the next
    top: Floats


class Sampler:
    """Samples and scores `logits` of [rows, vocabulary or more], which it leaves as they were."""

    def __init__(self, vocab_size: int, threads: Threads) -> None:
        self._vocab_size = vocab_size
        # Arguments with no rows give the kernels their types, so that they are compiled here.
        nothing = np.zeros((0, vocab_size), np.float32)
        self._draw = Cell(self._draw_arguments(nothing, _EMPTY_PLAN, NO_RULES))
        self._score = Cell(self._score_arguments(nothing, _INTS, _INTS, 0))
        scratch_floats = 2 * round_up(vocab_size, _STRIDE)
        self._run_draw = threads.program([KernelCall(_draw, self._draw, scratch_floats)])
        self._run_score = threads.program([KernelCall(_score, self._score, scratch_floats)])

    def sample(
        self, logits: Floats, plan: SamplingPlan, rules: LogitRules = NO_RULES
    ) -> StepResult:
        """Draws a token for each row, with the log-probabilities that the plan asks for."""
        arguments = self._draw_arguments(logits, plan, rules)
        self._draw.set(arguments)
        self._run_draw()
        token_ids = arguments.token_ids
        rows = plan.logprob_rows
        if rows is None:
            return StepResult(token_ids)
        logprobs = self.score(logits, rows, token_ids[rows], plan.num_top_logprobs)
        return StepResult(token_ids, logprobs=logprobs)

    def score(self, logits: Floats, rows: Ints, target_ids: Tokens, num_top: int) -> Logprobs:
        """Returns the log-probability of each row's target, and of its `num_top` best tokens."""
        arguments = self._score_arguments(logits, rows, target_ids, num_top)
        self._score.set(arguments)
        self._run_score()
        return Logprobs(arguments.chosen, arguments.top_ids, arguments.top)

    def _draw_arguments(self, logits: Floats, plan: SamplingPlan, rules: LogitRules) -> _Draw:
        edits = rules.edits or _NO_EDITS
        masks = rules.masks or _NO_MASKS
        starts = np.searchsorted(edits.rows, np.arange(len(logits) + 1))
        mask_of_row = np.full(len(plan.rows), -1, np.int32)
        mask_of_row[masks.rows] = np.arange(len(masks.rows))
        assert not len(masks.rows) or masks.bits.shape[1] == -(-self._vocab_size // 32)
        return _Draw(
            logits=np.ascontiguousarray(logits),
            stride=logits.shape[1],
            vocab_size=self._vocab_size,
            num_rows=len(logits),
            temperatures=np.ascontiguousarray(plan.temperatures, np.float32),
            top_ks=np.ascontiguousarray(plan.top_ks, np.int32),
            top_ps=np.ascontiguousarray(plan.top_ps, np.float32),
            min_ps=np.ascontiguousarray(plan.min_ps, np.float32),
            seeds=np.ascontiguousarray(plan.seeds, np.uint64),
            choices=np.ascontiguousarray(plan.choices, np.int32),
            positions=np.ascontiguousarray(plan.positions, np.int32),
            edit_starts=starts.astype(np.int32),
            edit_ids=edits.token_ids,
            penalties=edits.penalties,
            biases=edits.biases,
            mask_of_row=mask_of_row,
            mask_bits=np.ascontiguousarray(masks.bits),
            token_ids=np.zeros(len(logits), np.int32),
        )

    def _score_arguments(self, logits: Floats, rows: Ints, targets: Tokens, num_top: int) -> _Score:
        shape = (len(rows), min(num_top, self._vocab_size))
        return _Score(
            logits=np.ascontiguousarray(logits),
            stride=logits.shape[1],
            vocab_size=self._vocab_size,
            num_rows=len(rows),
            rows=np.ascontiguousarray(rows, np.int32),
            target_ids=np.ascontiguousarray(targets, np.int32),
            num_top=shape[1],
            chosen=np.zeros(len(rows), np.float32),
            top_ids=np.zeros(shape, np.int32),
            top=np.zeros(shape, np.float32),
        )


@subroutine
def _copy_row(source: Floats, x: Floats, vocab_size: int) -> int:
    """Copies a row to `x`, padded with -inf to whole strides, and returns that size."""
    size = (vocab_size + _STRIDE - 1) // _STRIDE * _STRIDE
    for token in range(vocab_size):
        x[token] = source[token]
    for token in range(vocab_size, size):
        x[token] = -np.inf
    return size


@subroutine
def _highest(x: Floats, size: int) -> float:
    """Returns the highest logit of a padded row."""
    a = b = c = d = splat(_LOWEST)  # Four chains, so that none waits for the one before.
    for i in range(0, size, _STRIDE):
        a = maximum(load(x, i), a)
        b = maximum(load(x, i + LANES), b)
        c = maximum(load(x, i + 2 * LANES), c)
        d = maximum(load(x, i + 3 * LANES), d)
    highest: float = lane_max(maximum(maximum(a, b), maximum(c, d)))
    return highest


@subroutine
def _mass_from(x: Floats, weights: Floats, size: int, cut: float) -> float:
    """Returns the sum of the weights of the tokens whose logit is `cut` or more."""
    a = b = c = d = zero = splat(0)
    bound = splat(cut)
    for i in range(0, size, _STRIDE):
        a = a + where_less(load(x, i), bound, zero, load(weights, i))
        b = b + where_less(load(x, i + LANES), bound, zero, load(weights, i + LANES))
        c = c + where_less(load(x, i + 2 * LANES), bound, zero, load(weights, i + 2 * LANES))
        d = d + where_less(load(x, i + 3 * LANES), bound, zero, load(weights, i + 3 * LANES))
    mass: float = lane_sum((a + b) + (c + d))
    return mass


@subroutine
def _ranked(rank: int) -> float:
    """Returns the float32 that has this place among all of them in order, where 0.0 has 0."""
    return float(np.int32(rank if rank >= 0 else -(2**31) - rank).view(np.float32))


@subroutine
def _highest_cut(x: Floats, weights: Floats, size: int, needed: float) -> float:
    """Returns the highest cut that keeps the mass `needed`, by bisection over finite floats."""
    low = -0x7F7FFFFF
    high = 0x7F800000
    while high - low > 1:
        middle = (low + high) // 2
        if _mass_from(x, weights, size, _ranked(middle)) >= needed:
            low = middle
        else:
            high = middle
    return _ranked(low)


@subroutine
def _mix(z: np.uint64) -> np.uint64:
    """Scrambles 64 bits with SplitMix64's output function."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@subroutine
def _race(op: _Draw, row: int, x: Floats, weights: Floats, cut: float) -> int:
    """Draws one of the tokens at or above `cut`, in proportion to their weights.

    This is Gumbel-max, taken as the highest weight over an exponential variate, which needs few
    logarithms. A token's variate depends only on the seed, the choice, the position and its id.
    """
    stream = np.uint64(op.choices[row]) << np.uint64(32) | np.uint64(op.positions[row])
    key = _mix(_mix(op.seeds[row] + _GOLDEN) ^ stream)
    winner = 0
    best = 0.0
    for token in range(op.vocab_size):
        if x[token] >= cut:
            bits = _mix(key + np.uint64(token + 1) * _GOLDEN) >> np.uint64(32)
            uniform = (np.int64(bits) + 0.5) * 2.0**-32
            if weights[token] > best * uniform:  # the variate is never below `uniform`
                score = weights[token] / -math.log1p(-uniform)
                if score > best:
                    winner = token
                    best = score
    return winner


@subroutine
def _sample_row(op: _Draw, row: int, x: Floats, size: int) -> int:
    """Applies one row's temperature, min-p, top-k and top-p to `x`, and returns its token."""
    peak = _highest(x, size)
    weights = at(x, size)
    if op.temperatures[row] == 0:
        for token in range(op.vocab_size):
            if x[token] == peak:
                return token
        return 0
    cut = _LOWEST
    # Top-k and top-p both come down to the lowest logit that is kept, so nothing is sorted. With
    # weights of 1, the mass above a cut is the number of tokens there.
    if 0 < op.top_ks[row] < op.vocab_size:
        for index in range(0, size, LANES):
            store(weights, index, splat(1))
        cut = _highest_cut(x, weights, size, float(op.top_ks[row]))
    temperature = splat(op.temperatures[row])
    least = splat(op.min_ps[row])
    for index in range(0, size, LANES):
        weight = exp((load(x, index) - splat(peak)) / temperature)
        store(weights, index, where_less(weight, least, splat(0), weight))
    if op.top_ps[row] < 1:
        needed = max(op.top_ps[row] * _mass_from(x, weights, size, cut), 1.0)  # the best weighs 1
        cut = _highest_cut(x, weights, size, needed)
    return _race(op, row, x, weights, cut)


def _draw(arguments: Cell[_Draw], thread: Floats) -> int:
    """Applies each row's edits and mask to a copy of its logits, and samples from that."""
    op = arguments[0]
    x = scratch_of(thread)
    while take_task(thread, op.num_rows):
        row = task_of(thread)
        size = _copy_row(at(op.logits, row * op.stride), x, op.vocab_size)
        for edit in range(op.edit_starts[row], op.edit_starts[row + 1]):
            logit = x[op.edit_ids[edit]]
            penalty = op.penalties[edit]
            logit = logit / penalty if logit > 0 else logit * penalty
            x[op.edit_ids[edit]] = min(max(logit, _LOWEST), -_LOWEST) + op.biases[edit]
        if op.mask_of_row[row] >= 0:
            bits = at(op.mask_bits, op.mask_of_row[row] * ((op.vocab_size + 31) // 32))
            for token in range(op.vocab_size):
                if not bits[token >> 5] >> (token & 31) & 1:
                    x[token] = -np.inf
        op.token_ids[row] = _sample_row(op, row, x, size)
    return op.num_rows


@subroutine
def _keep_best(x: Floats, vocab_size: int, count: int, ids: Ints, values: Floats) -> None:
    """Writes the `count` highest logits and their tokens, best first, by insertion."""
    for token in range(vocab_size if count else 0):
        if token < count or x[token] > values[count - 1]:
            place = min(token, count - 1)
            while place > 0 and x[token] > values[place - 1]:
                ids[place] = ids[place - 1]
                values[place] = values[place - 1]
                place -= 1
            ids[place] = token
            values[place] = x[token]


def _score(arguments: Cell[_Score], thread: Floats) -> int:
    """Computes the log-softmax of each row at its target and at its best tokens."""
    op = arguments[0]
    x = scratch_of(thread)
    while take_task(thread, op.num_rows):
        task = task_of(thread)
        size = _copy_row(at(op.logits, op.rows[task] * op.stride), x, op.vocab_size)
        peak = _highest(x, size)
        weights = at(x, size)
        for index in range(0, size, LANES):
            store(weights, index, exp(load(x, index) - splat(peak)))
        log_sum = peak + math.log(float(_mass_from(x, weights, size, _LOWEST)))
        op.chosen[task] = x[op.target_ids[task]] - log_sum
        top = at(op.top, task * op.num_top)
        _keep_best(x, op.vocab_size, op.num_top, at(op.top_ids, task * op.num_top), top)
        for place in range(op.num_top):
            top[place] -= log_sum
    return op.num_rows

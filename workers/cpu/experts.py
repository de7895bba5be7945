"""Chooses each token's experts, groups the choices by expert, and sums what the experts give.

Between the last two steps the linear kernel takes the groups. It sees a row for each choice.
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.models.builder import ExpertGroups, Routing
from warmfleet.workers.cpu.linear import ExpertRows
from warmfleet.workers.cpu.machine import LANES
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.simd import at, fma, load, splat, store, times_sigmoid, typed_like
from warmfleet.workers.cpu.tasks import (
    num_row_tasks,
    rows_of_task,
    scratch_of,
    subroutine,
    take_task,
)

_SMALLEST = float(np.finfo(np.float32).tiny)
_NO_TABLE = np.zeros(0, np.int32)


class _Scoring(IntEnum):
    """Numbers the names of `ScoreFunction`, for compiled code."""

    SOFTMAX = 0
    SIGMOID = 1
    SQRTSOFTPLUS = 2


class _Choices(NamedTuple):
    """Holds what the three kernels pass on. A choice is one token's use of one expert."""

    num_experts: int
    per_token: int
    experts: Ints  # [tokens, per_token], as are the next two
    weights: Floats
    places: Ints  # among the grouped rows
    sources: Ints  # the token of each grouped row
    cursors: Ints  # [experts]
    block_rows: int
    blocks: Ints  # as in `ExpertRows`


class _Route(NamedTuple):
    """Holds the arguments of `_choose` and `_group`."""

    num_rows: Longs
    choices: Cell[_Choices]
    logits: Floats  # [tokens, experts]
    stride: int
    function: int
    ranks_by_logits: int  # There is no bias, and there are no groups.
    bias: Floats
    num_groups: int
    groups_per_token: int
    num_summed: int
    has_table: int
    table: Ints  # [vocabulary, per_token]
    token_ids: Ints
    renormalizes: int
    scales: Floats
    num_blocks: Longs


class _GateInput(NamedTuple):
    """Holds the arguments of `_gate_input`."""

    num_rows: Longs
    x: Floats
    stride: int
    logits: Floats
    logits_stride: int
    num_experts: int


class _Combine(NamedTuple):
    """Holds the arguments of `_combine`."""

    num_rows: Longs
    choices: Cell[_Choices]
    results: Floats
    out: Floats
    stride: int  # of `results`, `out` and `shared`
    width: int
    adds: int
    has_shared: int
    shared: Floats
    gates: Floats
    gate_stride: int


class ExpertChooser:
    """Makes the calls that go before and after a layer's experts.

    It holds one layer's choices at a time. A block has at most `block_rows` of one expert's.
    """

    def __init__(self, num_experts: int, per_token: int, max_num_rows: int, block_rows: int):
        count = max_num_rows * per_token
        self.num_choices = count
        experts, places, sources = np.zeros((3, count), np.int32)
        self._choices = Cell(
            _Choices(
                num_experts=num_experts,
                per_token=per_token,
                experts=experts,
                weights=np.zeros(count, np.float32),
                places=places,
                sources=sources,
                cursors=np.zeros(num_experts, np.int32),
                block_rows=block_rows,
                blocks=np.zeros((num_experts + count // block_rows, 3), np.int32),
            )
        )

    def route(
        self, num_rows: Longs, logits: Floats, routing: Routing[Any], token_ids: Ints
    ) -> tuple[list[KernelCall], ExpertRows]:
        """Returns the calls that choose each token's experts, and the groups that they make."""
        choices = self._choices[0]
        scales = routing.expert_scales()
        if scales is None:
            scales = np.ones(choices.num_experts, np.float32)
        bias = np.zeros(choices.num_experts) if routing.bias is None else routing.bias
        groups = routing.groups or ExpertGroups(1, 1)
        num_blocks = np.zeros(1, np.int64)  # A number of tasks, so no later layer may change it.
        route = _Route(
            num_rows=num_rows,
            choices=self._choices,
            logits=logits,
            stride=logits.shape[1],
            function=_Scoring[routing.score_function.upper()],
            ranks_by_logits=routing.bias is None and routing.groups is None,
            bias=np.array(bias, np.float32),
            num_groups=groups.count,
            groups_per_token=groups.per_token,
            num_summed=groups.num_summed,
            has_table=routing.table is not None,
            table=_NO_TABLE if routing.table is None else routing.table.ravel(),
            token_ids=token_ids,
            renormalizes=routing.renormalizes,
            scales=np.array(scales, np.float32),
            num_blocks=num_blocks,
        )
        calls = [KernelCall(_choose, route, 4 * choices.num_experts), KernelCall(_group, route)]
        return calls, ExpertRows(num_blocks, choices.blocks, choices.sources)

    def gate_input(self, num_rows: Longs, x: Floats, logits: Floats) -> KernelCall:
        """Returns the call that multiplies each row of `x` by the sigmoid of its highest logit."""
        num_experts = self._choices[0].num_experts
        arguments = _GateInput(num_rows, x, x.shape[1], logits, logits.shape[1], num_experts)
        return KernelCall(_gate_input, arguments)

    def combine(
        self,
        num_rows: Longs,
        results: Floats,
        out: Floats,
        width: int,
        adds: bool,
        shared: tuple[Floats, Floats] | None = None,
    ) -> KernelCall:
        """Returns the call that writes, or `adds`, each token's weighted sum of results to `out`.

        `shared` has the shared expert's result for each token, and an array whose first column is
        the logit of that result's weight.
        """
        extra, gates = shared or (out, out)
        assert results.shape[1] == extra.shape[1] == out.shape[1]
        arguments = _Combine(
            num_rows=num_rows,
            choices=self._choices,
            results=results,
            out=out,
            stride=out.shape[1],
            width=width,
            adds=adds,
            has_shared=shared is not None,
            shared=extra,
            gates=gates,
            gate_stride=gates.shape[1],
        )
        return KernelCall(_combine, arguments)


@subroutine
def _find_highest(values: Floats, length: int, count: int, best: Floats, places: Ints) -> None:
    """Writes the `count` highest values, and their places. Of equal ones, the first wins."""
    # An insertion sort, which names distinct places even where values are NaN.
    for index in range(length):
        rank = min(index, count)
        while rank > 0 and values[index] > best[rank - 1]:
            if rank < count:
                best[rank] = best[rank - 1]
                places[rank] = places[rank - 1]
            rank -= 1
        if rank < count:
            best[rank] = values[index]
            places[rank] = index


@subroutine
def _highest(values: Floats, length: int) -> np.float32:
    peak: np.float32 = values[0]
    for index in range(1, length):
        peak = max(peak, values[index])
    return peak


@subroutine
def _mass(logs: Floats, length: int, peak: np.float32) -> np.float32:
    """Returns the denominator of a softmax whose highest input is `peak`."""
    mass = np.float32(0)
    for index in range(length):
        mass += math.exp(logs[index] - peak)
    return mass


@subroutine
def _log_score(function: int, logit: np.float32) -> np.float32:
    """Returns the logarithm of a score. That of a softmax is not divided by its mass yet."""
    if function == _Scoring.SOFTMAX.value:
        return logit
    tail = math.log1p(math.exp(-abs(logit)))
    if function == _Scoring.SIGMOID.value:
        return np.float32(min(float(logit), 0.0) - tail)
    return np.float32(math.log(max(max(float(logit), 0.0) + tail, _SMALLEST)) / 2)


@subroutine
def _keep_best_groups(op: _Route, ranking: Floats, scratch: Floats) -> None:
    """Sets the ranking of the experts outside a token's best groups to -inf."""
    num_experts = op.choices[0].num_experts
    size = num_experts // op.num_groups
    best = scratch
    places = typed_like(op.table, at(scratch, num_experts))
    group_scores = at(scratch, 2 * num_experts)
    for group in range(op.num_groups):
        _find_highest(at(ranking, group * size), size, op.num_summed, best, places)
        group_scores[group] = 0
        for rank in range(op.num_summed):
            group_scores[group] += best[rank]
    _find_highest(group_scores, op.num_groups, op.num_groups, best, places)
    for rank in range(op.groups_per_token, op.num_groups):
        for expert in range(places[rank] * size, (places[rank] + 1) * size):
            ranking[expert] = -np.inf


@subroutine
def _choose_for_row(op: _Route, row: int, scratch: Floats) -> None:
    """Carries out the `Routing` of one token. `scratch` has room for four floats an expert."""
    choices = op.choices[0]
    num_experts = choices.num_experts
    count = choices.per_token
    logits = at(op.logits, row * op.stride)
    chosen = at(choices.experts, row * count)

    # A score is `exp(_log_score(logit) - peak) / mass`. Only a softmax needs those two.
    peak = np.float32(0)
    mass = np.float32(1)
    if op.function == _Scoring.SOFTMAX.value and not (op.ranks_by_logits and op.renormalizes):
        peak = _highest(logits, num_experts)
        mass = _mass(logits, num_experts, peak)

    if op.has_table:
        for place in range(count):
            chosen[place] = op.table[op.token_ids[row] * count + place]
    elif op.ranks_by_logits:
        _find_highest(logits, num_experts, count, scratch, chosen)
    else:
        ranking = at(scratch, 3 * num_experts)
        for expert in range(num_experts):
            score = math.exp(_log_score(op.function, logits[expert]) - peak) / mass
            ranking[expert] = score + op.bias[expert]
        if op.num_groups > 1:
            _keep_best_groups(op, ranking, scratch)
        _find_highest(ranking, num_experts, count, scratch, chosen)

    logs = scratch
    for place in range(count):
        logs[place] = _log_score(op.function, logits[chosen[place]])
    if op.renormalizes:  # as a softmax, which cannot divide by scores that have all rounded to 0
        peak = _highest(logs, count)
        mass = _mass(logs, count, peak)
    for place in range(count):
        share = math.exp(logs[place] - peak) / mass
        choices.weights[row * count + place] = share * op.scales[chosen[place]]


def _choose(arguments: Cell[_Route], thread: Floats) -> int:
    """Finds each token's best experts, and their weights."""
    op = arguments[0]
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            _choose_for_row(op, row, scratch_of(thread))
    return num_tasks


def _gate_input(arguments: Cell[_GateInput], thread: Floats) -> int:
    """Multiplies each row by the sigmoid of its highest logit."""
    op = arguments[0]
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            x = at(op.x, row * op.stride)
            gate = splat(_highest(at(op.logits, row * op.logits_stride), op.num_experts))
            for index in range(0, op.stride, LANES):
                store(x, index, times_sigmoid(load(x, index), gate))
    return num_tasks


def _group(arguments: Cell[_Route], thread: Floats) -> int:
    """Sorts the choices by expert, in one task, with a counting sort."""
    choices = arguments[0].choices[0]
    cursors = choices.cursors
    num_choices = arguments[0].num_rows[0] * choices.per_token
    while take_task(thread, 1):
        for expert in range(choices.num_experts):
            cursors[expert] = 0
        for choice in range(num_choices):
            cursors[choices.experts[choice]] += 1
        # Turn each expert's count into where its rows start, and cut those into even blocks.
        start = 0
        num_blocks = 0
        for expert in range(choices.num_experts):
            count = cursors[expert]
            cursors[expert] = start
            num_parts = -(-count // choices.block_rows)
            for part in range(num_parts):
                first = count * part // num_parts
                stop = count * (part + 1) // num_parts
                block = at(choices.blocks, 3 * (num_blocks + part))
                block[0] = expert
                block[1] = start + first
                block[2] = stop - first
            start = start + count
            num_blocks = num_blocks + num_parts
        arguments[0].num_blocks[0] = num_blocks
        for choice in range(num_choices):
            place = cursors[choices.experts[choice]]
            cursors[choices.experts[choice]] = place + 1
            choices.places[choice] = place
            choices.sources[place] = choice // choices.per_token
    return 1


def _combine(arguments: Cell[_Combine], thread: Floats) -> int:
    """Sums the results of each token's experts, best expert first."""
    op = arguments[0]
    choices = op.choices[0]
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            first = row * choices.per_token
            out = at(op.out, row * op.stride)
            share = 1 / (1 + math.exp(-op.gates[row * op.gate_stride])) if op.has_shared else 0.0
            for index in range(0, op.width, LANES):
                total = splat(0)
                if op.has_shared:
                    total = load(op.shared, row * op.stride + index) * splat(share)
                for choice in range(first, first + choices.per_token):
                    result = load(op.results, choices.places[choice] * op.stride + index)
                    total = fma(result, splat(choices.weights[choice]), total)
                store(out, index, total + load(out, index) if op.adds else total)
    return num_tasks

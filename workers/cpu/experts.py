"""Chooses each token's experts, groups the choices by expert, and sums what the experts give.

Between the last two steps the linear kernel takes the groups. It sees a row for each choice.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.models.builder import Routing
from warmfleet.workers.cpu.linear import ExpertRows
from warmfleet.workers.cpu.machine import LANES
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.simd import at, fma, load, splat, store
from warmfleet.workers.cpu.tasks import num_row_tasks, rows_of_task, scratch_of, take_task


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
    scores: Floats  # [tokens, experts]
    stride: int
    renormalizes: int
    scales: Floats
    num_blocks: Longs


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
        self, num_rows: Longs, scores: Floats, routing: Routing[Any]
    ) -> tuple[list[KernelCall], ExpertRows]:
        """Returns the calls that choose each token's experts, and the groups that they make.

        It raises `ModelError` for a kind of routing that the kernel lacks.
        """
        routing.require_plain_softmax("the CPU")
        choices = self._choices[0]
        scales = routing.expert_scales()
        if scales is None:
            scales = np.ones(choices.num_experts, np.float32)
        num_blocks = np.zeros(1, np.int64)  # A number of tasks, so no later layer may change it.
        route = _Route(
            num_rows=num_rows,
            choices=self._choices,
            scores=scores,
            stride=scores.shape[1],
            renormalizes=routing.renormalizes,
            scales=np.array(scales, np.float32),
            num_blocks=num_blocks,
        )
        calls = [KernelCall(_choose, route, choices.per_token), KernelCall(_group, route)]
        return calls, ExpertRows(num_blocks, choices.blocks, choices.sources)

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


def _choose(arguments: Cell[_Route], thread: Floats) -> int:
    """Finds each token's best experts, and their weights."""
    op = arguments[0]
    best = scratch_of(thread)
    choices = op.choices[0]
    count = choices.per_token
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            scores = at(op.scores, row * op.stride)
            chosen = at(choices.experts, row * count)
            # An insertion sort, which names distinct experts even where scores are NaN.
            for expert in range(choices.num_experts):
                place = min(expert, count)
                while place > 0 and scores[expert] > best[place - 1]:
                    if place < count:
                        best[place] = best[place - 1]
                        chosen[place] = chosen[place - 1]
                    place -= 1
                if place < count:
                    best[place] = scores[expert]
                    chosen[place] = expert
            # The softmax is over the chosen experts if it renormalizes, and else over all.
            summed = best if op.renormalizes else scores
            mass = np.float32(0)
            for index in range(count if op.renormalizes else choices.num_experts):
                mass += math.exp(summed[index] - best[0])
            for place in range(count):
                share = math.exp(best[place] - best[0]) / mass
                choices.weights[row * count + place] = share * op.scales[chosen[place]]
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

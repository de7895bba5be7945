"""Chooses each token's experts, groups the choices by expert, and sums what the experts give.

Between the last two steps the linear kernel takes the groups. It sees a row for each choice.
"""

import math
from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.workers.cpu.linear import ExpertRows
from warmfleet.workers.cpu.machine import LANES
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.simd import at, fma, load, splat, store
from warmfleet.workers.cpu.tasks import num_row_tasks, rows_of_task, scratch_of, take_task


class _Choices(NamedTuple):
    num_experts: int
    per_token: int
    experts: Ints  # [tokens, per_token], as are the next two
    weights: Floats
    places: Ints  # among the grouped rows
    sources: Ints  # the token of each grouped row
    cursors: Ints  # [experts]
    block_rows: int
    blocks: Ints


class _Route(NamedTuple):
    num_rows: Longs
    choices: Cell[_Choices]
    scores: Floats
    stride: int
    renormalizes: int
    scales: Floats
    num_blocks: Longs


class _Combine(NamedTuple):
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
    """Holds one layer's choices at a time. A block has at most `block_rows` of one expert's."""

    def __init__(self, num_experts: int, per_token: int, max_num_rows: int, block_rows: int):
        self.num_choices = count = max_num_rows * per_token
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
        self, num_rows: Longs, scores: Floats, renormalizes: bool, scales: Floats | None
    ) -> tuple[list[KernelCall], ExpertRows]:
        """The calls, and the groups that they make of an input with a row for each token."""
        cell, choices = self._choices, self._choices[0]
        scales = np.array(np.ones(choices.num_experts) if scales is None else scales, np.float32)
        num_blocks = np.zeros(1, np.int64)  # A number of tasks, so no later layer may change it.
        route = _Route(num_rows, cell, scores, scores.shape[1], renormalizes, scales, num_blocks)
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
        """`shared` is a result for each token, and in its first column the logit of its weight."""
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
    op, best = arguments[0], scratch_of(thread)
    choices = op.choices[0]
    count = choices.per_token
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            scores, chosen = at(op.scores, row * op.stride), at(choices.experts, row * count)
            # An insertion sort, which names distinct experts even where scores are NaN.
            for expert in range(choices.num_experts):
                place = min(expert, count)
                while place > 0 and scores[expert] > best[place - 1]:
                    if place < count:
                        best[place], chosen[place] = best[place - 1], chosen[place - 1]
                    place -= 1
                if place < count:
                    best[place], chosen[place] = scores[expert], expert
            pool, mass = best if op.renormalizes else scores, np.float32(0)
            for index in range(count if op.renormalizes else choices.num_experts):
                mass += math.exp(pool[index] - best[0])
            for place in range(count):
                share = math.exp(best[place] - best[0]) / mass
                choices.weights[row * count + place] = share * op.scales[chosen[place]]
    return num_tasks


def _group(arguments: Cell[_Route], thread: Floats) -> int:
    """A counting sort."""
    choices = arguments[0].choices[0]
    cursors, num_choices = choices.cursors, arguments[0].num_rows[0] * choices.per_token
    while take_task(thread, 1):
        for expert in range(choices.num_experts):
            cursors[expert] = 0
        for choice in range(num_choices):
            cursors[choices.experts[choice]] += 1
        start = num_blocks = 0
        for expert in range(choices.num_experts):
            count, cursors[expert] = cursors[expert], start
            num_parts = -(-count // choices.block_rows)
            for part in range(num_parts):
                first, stop = count * part // num_parts, count * (part + 1) // num_parts
                block = at(choices.blocks, 3 * (num_blocks + part))
                block[0], block[1], block[2] = expert, start + first, stop - first
            start, num_blocks = start + count, num_blocks + num_parts
        arguments[0].num_blocks[0] = num_blocks
        for choice in range(num_choices):
            place = cursors[choices.experts[choice]]
            cursors[choices.experts[choice]] = place + 1
            choices.places[choice], choices.sources[place] = place, choice // choices.per_token
    return 1


def _combine(arguments: Cell[_Combine], thread: Floats) -> int:
    op = arguments[0]
    choices = op.choices[0]
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            first, out = row * choices.per_token, at(op.out, row * op.stride)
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

"""The linear layer: one kernel for prefill, decode and experts, with what follows it fused in."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.models.builder import SILU, Activation
from warmfleet.workers.cpu import amx
from warmfleet.workers.cpu.low_rank import NO_CHANGES, Changes, project_up
from warmfleet.workers.cpu.machine import LANES, PANEL, round_up
from warmfleet.workers.cpu.packing import MAX_GROUP, PackedMatrix
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.simd import (
    at,
    copy_line,
    exp,
    fma,
    load,
    maximum,
    minimum,
    per_line,
    splat,
    store,
    times_sigmoid,
    typed_like,
)
from warmfleet.workers.cpu.tasks import num_threads_of, scratch_of, subroutine, take_task, task_of
from warmfleet.workers.cpu.tiles import THIN_PANELS, THIN_ROWS, multiply_thin, multiply_weights

# The functions that join a gate and what it gates.

# The normal distribution's tail, to within 1e-7: Abramowitz and Stegun, formula 26.2.17.
_TAIL_RATE = 0.2316419
_TAIL_SERIES = (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)
_DENSITY_AT_0 = 1 / math.sqrt(2 * math.pi)
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)


class Function(IntEnum):
    """By the names of `Activation`."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3
    CLAMPED = 4


@subroutine
def activate(
    function: int, alpha: float, limit: float, gates: Floats, ups: Floats, stride: int, count: int
) -> None:
    """In place, on a vector from each of `count` rows. Gates are PANEL apart, and ups `stride`."""
    for row in range(count):
        gate, up = load(gates, row * PANEL), load(ups, row * stride)
        if function == Function.SILU.value:
            result = times_sigmoid(gate * up, gate)
        elif function == Function.GELU_TANH.value:
            slope = fma(gate * gate, splat(0.044715 * _TANH_SLOPE), splat(_TANH_SLOPE))
            result = times_sigmoid(gate * up, gate * slope)
        elif function == Function.CLAMPED.value:
            gate, up = minimum(gate, splat(limit)), minimum(up, splat(limit))
            up = maximum(up, splat(-limit)) + splat(1)
            result = times_sigmoid(gate * up, gate * splat(alpha))
        elif function == Function.GELU.value:
            size = maximum(gate, splat(0) - gate)
            t, series = splat(1) / fma(size, splat(_TAIL_RATE), splat(1)), splat(0)
            for coefficient in _TAIL_SERIES:
                series = (series + splat(coefficient * _DENSITY_AT_0)) * t
            result = (maximum(gate, splat(0)) - size * series * exp(size * size * splat(-0.5))) * up
        else:
            result = maximum(gate, splat(0)) * up
        store(gates, row * PANEL, result)


# The linear layer: one kernel for prefill, decode and experts, with what follows it fused in.

# A task multiplies a block of rows, which stays in the second-level cache, by a few panels.
_BLOCK_FLOATS = 80_000
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 48, 3 * amx.ROWS
_MAX_TASK_PANELS = 8
_TASKS_PER_THREAD = 16
_MAX_WIDENED_DEPTH = 8 * MAX_GROUP
# Scratch holds the sums, then a widened panel, then a block of gathered rows.
_WIDENED = _MAX_TASK_PANELS * _MAX_BLOCK_ROWS * PANEL
_GATHERED = _WIDENED + _MAX_WIDENED_DEPTH * PANEL
_NO_INTS, _NO_FLOATS = np.zeros(0, np.int32), np.zeros((0, 0), np.float32)


class Finish(IntEnum):
    """What becomes of the product and its bias."""

    SET = 0  # out = product
    ADD = 1  # out += product
    GATE = 2  # out = activation(product, ups)
    GATE_PAIRS = 3  # out = activation(gate, up), for a matrix from `pack_gated`


class ExpertRows(NamedTuple):
    """Rows of the output that are grouped by expert."""

    num_blocks: Longs
    blocks: Ints  # [blocks, 3]: expert, first row, number of rows
    sources: Ints | None = None  # [rows]: the row of the input, if it is not the same


class _Linear(NamedTuple):
    num_rows: Longs
    block_rows: int
    is_grouped: int
    num_blocks: Longs
    blocks: Ints
    has_sources: int
    sources: Ints
    has_orders: int
    orders: Ints
    x: NDArray[Any]
    x_stride: int
    panels: NDArray[Any]
    num_panels: int  # of one expert
    panel_size: int
    depth: int
    code: int
    group: int
    has_bias: int
    bias: Floats
    out: NDArray[Any]
    out_stride: int
    finish: int
    function: int
    alpha: float
    limit: float
    ups: Floats
    ups_stride: int
    changes: Cell[Changes]


class _Block(NamedTuple):
    expert: int
    first_row: int
    num_rows: int
    x: NDArray[Any]
    stride: int


def block_rows(depth: int) -> int:
    return min(max(_BLOCK_FLOATS // depth // 24 * 24, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)


def linear(
    num_rows: Longs,
    x: NDArray[Any],
    matrix: PackedMatrix,
    out: NDArray[Any],
    finish: Finish = Finish.SET,
    bias: Floats | None = None,
    *,
    activation: Activation = SILU,
    ups: Floats = _NO_FLOATS,
    groups: ExpertRows | None = None,
    changes: Cell[Changes] = NO_CHANGES,
) -> KernelCall:
    """Multiplies the first `num_rows[0]` rows of `x`, whose padding must be finite.

    `bias` is from `pack_vector`. `ups` may be some columns of a wider array.
    """
    assert matrix.orders is not None or x.shape[1] >= matrix.depth
    assert out.shape[1] >= matrix.width // (2 if finish == Finish.GATE_PAIRS else 1)
    assert bias is None or bias.size == len(matrix.panels) * matrix.width
    sources = None if groups is None else groups.sources
    arguments = _Linear(
        num_rows=num_rows,
        block_rows=block_rows(matrix.depth),
        is_grouped=groups is not None,
        num_blocks=num_rows if groups is None else groups.num_blocks,
        blocks=_NO_INTS if groups is None else groups.blocks,
        has_sources=sources is not None,
        sources=_NO_INTS if sources is None else sources,
        has_orders=matrix.orders is not None,
        orders=_NO_INTS if matrix.orders is None else matrix.orders,
        x=x,
        x_stride=x.shape[1],
        panels=matrix.panels,
        num_panels=matrix.panels.shape[1],
        panel_size=matrix.panels[0, 0].size,
        depth=matrix.depth,
        code=matrix.code or 0,
        group=matrix.group,
        has_bias=bias is not None,
        bias=_NO_FLOATS if bias is None else bias,
        out=out,
        out_stride=out.shape[1],
        finish=finish,
        function=Function[activation.name.upper()],
        alpha=float(activation.alpha),
        limit=float(activation.limit),
        ups=ups[:1],
        ups_stride=ups.strides[0] // ups.itemsize,
        changes=changes,
    )
    gathers = sources is not None or matrix.orders is not None
    gathered = round_up(block_rows(matrix.depth), amx.ROWS) * (round_up(matrix.depth, 64) + 32)
    return KernelCall(_linear, arguments, _GATHERED + gathers * gathered)


@subroutine
def _gathered(op: _Linear, block: _Block, room: Floats, is_there: bool) -> _Block:
    """Copies the block's inputs next to each other, with their columns in the matrix's order."""
    rows, order = typed_like(op.x, room), at(op.orders, block.expert * op.depth)
    stride = (op.depth + 63) // 64 * 64 + per_line(rows)
    for index in range(0 if is_there else block.num_rows):
        row = op.sources[block.first_row + index] if op.has_sources else block.first_row + index
        source, target = at(op.x, row * op.x_stride), at(rows, index * stride)
        if op.has_orders:
            for column in range(op.depth):
                target[column] = source[order[column]]
        else:
            for column in range(0, op.depth, per_line(rows)):
                copy_line(at(target, column), at(source, column))
    return _Block(block.expert, block.first_row, block.num_rows, rows, stride)


@subroutine
def _finish(op: _Linear, block: _Block, sums: Floats, panel: int) -> None:
    count, out = block.num_rows, at(op.out, block.first_row * op.out_stride)
    if op.changes[0].num_pairs[0]:
        project_up(op.changes, sums, block.first_row, count, panel)
    bias = at(op.bias, (block.expert * op.num_panels + panel) * PANEL)
    for index in range(0, count * PANEL if op.has_bias else 0, LANES):
        store(sums, index, load(sums, index) + load(bias, index % PANEL))
    if op.finish == Finish.GATE_PAIRS.value:
        activate(op.function, op.alpha, op.limit, sums, at(sums, LANES), PANEL, count)
        for row in range(count):
            store(out, row * op.out_stride + panel * LANES, load(sums, row * PANEL))
        return
    for half in range(0, PANEL if op.finish == Finish.GATE.value else 0, LANES):
        ups = at(op.ups, block.first_row * op.ups_stride + panel * PANEL + half)
        activate(op.function, op.alpha, op.limit, at(sums, half), ups, op.ups_stride, count)
    for row in range(count):
        low, high = load(sums, row * PANEL), load(sums, row * PANEL + LANES)
        target = at(out, row * op.out_stride + panel * PANEL)
        if op.finish == Finish.ADD.value:
            low, high = low + load(target, 0), high + load(target, LANES)
        store(target, 0, low)
        store(target, LANES, high)


@subroutine
def _multiply_strip(op: _Linear, block: _Block, first: int, stop: int, scratch: Floats) -> None:
    panels, count = at(op.panels, block.expert * op.num_panels * op.panel_size), block.num_rows
    while count <= THIN_ROWS and first + THIN_PANELS <= stop:
        b, size = at(panels, first * op.panel_size), op.panel_size
        multiply_thin(scratch, block.x, block.stride, b, size, count, op.depth, op.code, op.group)
        for index in range(THIN_PANELS):
            _finish(op, block, at(scratch, index * count * PANEL), first + index)
        first += THIN_PANELS
    most_depth = _BLOCK_FLOATS // count // amx.DEPTH * amx.DEPTH
    if op.code:
        most_depth = min(most_depth // MAX_GROUP * MAX_GROUP, _MAX_WIDENED_DEPTH)
    room = typed_like(op.x, at(scratch, _WIDENED))
    for start in range(0, op.depth, most_depth):
        depth = min(most_depth, op.depth - start)
        x, skipped = at(block.x, start), start * op.panel_size // op.depth
        for panel in range(first, stop):
            sums = at(scratch, (panel - first if depth < op.depth else 0) * _MAX_BLOCK_ROWS * PANEL)
            b, size = at(panels, panel * op.panel_size + skipped), op.panel_size
            multiply_weights(
                sums, x, block.stride, b, size, count, depth, start > 0, op.code, op.group, room
            )
            if start + depth == op.depth:
                _finish(op, block, sums, panel)


def _linear(arguments: Cell[_Linear], thread: Floats) -> int:
    op, scratch = arguments[0], scratch_of(thread)
    total_rows, gathered = op.num_rows[0], -1
    num_blocks = op.num_blocks[0] if op.is_grouped else -(-total_rows // op.block_rows)
    strip = op.num_panels * num_blocks // (_TASKS_PER_THREAD * num_threads_of(thread))
    strip = THIN_PANELS if total_rows <= THIN_ROWS else min(max(strip, 1), _MAX_TASK_PANELS)
    num_strips = (op.num_panels + strip - 1) // strip
    num_tasks: int = num_blocks * num_strips
    while take_task(thread, num_tasks):
        number, first = task_of(thread) // num_strips, task_of(thread) % num_strips * strip
        if op.is_grouped:
            entry = at(op.blocks, 3 * number)
            expert, row, count = int(entry[0]), int(entry[1]), int(entry[2])
        else:
            expert, row = 0, total_rows * number // num_blocks
            count = total_rows * (number + 1) // num_blocks - row
        block = _Block(expert, row, count, at(op.x, row * op.x_stride), op.x_stride)
        if op.has_sources or op.has_orders:
            block = _gathered(op, block, at(scratch, _GATHERED), number == gathered)
            gathered = number
        _multiply_strip(op, block, first, min(first + strip, op.num_panels), scratch)
    return num_tasks

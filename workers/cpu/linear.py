"""The linear layer: one kernel for prefill, decode and experts, with what follows it fused in.

A task multiplies a block of the input's rows by a strip of the matrix, which is a few panels.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.models.builder import SILU, Activation
from warmfleet.workers.cpu.activation import Function, activate
from warmfleet.workers.cpu.low_rank import NO_LORA, LoraOperands, project_up
from warmfleet.workers.cpu.machine import LANES, PANEL, round_up
from warmfleet.workers.cpu.packing import MAX_GROUP, PackedMatrix
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.simd import (
    at,
    copy_line,
    load,
    per_line,
    store,
    typed_like,
)
from warmfleet.workers.cpu.tasks import num_threads_of, scratch_of, subroutine, take_task, task_of
from warmfleet.workers.cpu.tiles import THIN_PANELS, THIN_ROWS, multiply_thin, multiply_weights

_BLOCK_FLOATS = 80_000  # so that a block of rows stays in the second-level cache
DEPTH_MULTIPLE = 32  # a cache line of bfloat16; a deep product is cut at multiples of it
_MIN_BLOCK_ROWS = 48
_MAX_BLOCK_ROWS = 96
_MAX_TASK_PANELS = 8
_TASKS_PER_THREAD = 16
_MAX_WIDENED_DEPTH = 8 * MAX_GROUP
# Scratch holds the sums, then a widened panel, then a block of gathered rows.
_WIDENED = _MAX_TASK_PANELS * _MAX_BLOCK_ROWS * PANEL
_GATHERED = _WIDENED + _MAX_WIDENED_DEPTH * PANEL
_NO_INTS = np.zeros(0, np.int32)
_NO_FLOATS = np.zeros((0, 0), np.float32)


class Finish(IntEnum):
    """Says what becomes of the product and its bias."""

    SET = 0  # out = product
    ADD = 1  # out += product
    GATE = 2  # out = activation(product, ups)
    GATE_PAIRS = 3  # out = activation(gate, up), for a matrix from `pack_gated`
    ACTIVATE = 4  # out = activation(product, product): with RELU, the square of a ReLU


class ExpertRows(NamedTuple):
    """Groups the output's rows into blocks that each belong to one expert."""

    num_blocks: Longs
    blocks: Ints  # [blocks, 3]: expert, first row, number of rows
    sources: Ints | None = None  # [rows]: the row of the input, if it is not the same


class _Linear(NamedTuple):
    """Holds the arguments of `_linear`."""

    num_rows: Longs  # [1], so that each step can change it
    block_rows: int
    is_grouped: int  # by expert; the next four are from `ExpertRows`
    num_blocks: Longs
    blocks: Ints
    has_sources: int
    sources: Ints
    has_orders: int
    orders: Ints
    x: NDArray[Any]  # [rows, depth]
    x_stride: int
    panels: NDArray[Any]  # [experts, num_panels, panel_size]
    num_panels: int  # of one expert
    panel_size: int
    depth: int
    code: int  # 0 for a matrix of floats
    group: int
    has_row_scales: int
    row_scales: Floats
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
    lora: Cell[LoraOperands]


class _Block(NamedTuple):
    """Points to consecutive rows of the input that one task multiplies."""

    expert: int
    first_row: int
    num_rows: int
    x: NDArray[Any]
    stride: int


def block_rows(depth: int) -> int:
    """Returns how many rows of this depth a task takes. 24 is whole tiles on every CPU."""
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
    lora: Cell[LoraOperands] = NO_LORA,
) -> KernelCall:
    """Returns the call that multiplies the first `num_rows[0]` rows of `x` by the matrix.

    The padding of `x` must be finite. `bias` is from `pack_vector`. `ups` may be some columns of a
    wider array.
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
        has_row_scales=matrix.row_scales is not None,
        row_scales=_NO_FLOATS if matrix.row_scales is None else matrix.row_scales,
        has_bias=bias is not None,
        bias=_NO_FLOATS if bias is None else bias,
        out=out,
        out_stride=out.shape[1],
        finish=finish,
        function=Function.RELU if finish == Finish.ACTIVATE else Function[activation.name.upper()],
        alpha=float(activation.alpha),
        limit=float(activation.limit),
        ups=ups[:1],
        ups_stride=ups.strides[0] // ups.itemsize,
        lora=lora,
    )
    scratch_floats = _GATHERED
    if sources is not None or matrix.orders is not None:
        scratch_floats += block_rows(matrix.depth) * (round_up(matrix.depth, 64) + 32)
    return KernelCall(_linear, arguments, scratch_floats)


@subroutine
def _gathered(op: _Linear, block: _Block, room: Floats, is_there: bool) -> _Block:
    """Copies the block's inputs next to each other, with their columns in the matrix's order.

    It copies nothing if the block `is_there` from this thread's last task.
    """
    rows = typed_like(op.x, room)
    order = at(op.orders, block.expert * op.depth)
    stride = (op.depth + 63) // 64 * 64 + per_line(rows)
    for index in range(0 if is_there else block.num_rows):
        row = op.sources[block.first_row + index] if op.has_sources else block.first_row + index
        source = at(op.x, row * op.x_stride)
        target = at(rows, index * stride)
        if op.has_orders:
            for column in range(op.depth):
                target[column] = source[order[column]]
        else:
            for column in range(0, op.depth, per_line(rows)):
                copy_line(at(target, column), at(source, column))
    return _Block(block.expert, block.first_row, block.num_rows, rows, stride)


@subroutine
def _finish(op: _Linear, block: _Block, sums: Floats, panel: int) -> None:
    """Adds adapters and bias to one panel's `sums` [rows, PANEL], and does what `Finish` says."""
    count = block.num_rows
    out = at(op.out, block.first_row * op.out_stride)
    first_output = (block.expert * op.num_panels + panel) * PANEL
    scales = at(op.row_scales, first_output)
    for index in range(0, count * PANEL if op.has_row_scales else 0, LANES):
        store(sums, index, load(sums, index) * load(scales, index % PANEL))
    if op.lora[0].num_pairs[0]:  # Some row has an adapter.
        project_up(op.lora, sums, block.first_row, count, panel)
    bias = at(op.bias, first_output)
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
    for half in range(0, PANEL if op.finish == Finish.ACTIVATE.value else 0, LANES):
        activate(op.function, op.alpha, op.limit, at(sums, half), at(sums, half), PANEL, count)
    for row in range(count):
        low = load(sums, row * PANEL)
        high = load(sums, row * PANEL + LANES)
        target = at(out, row * op.out_stride + panel * PANEL)
        if op.finish == Finish.ADD.value:
            low = low + load(target, 0)
            high = high + load(target, LANES)
        store(target, 0, low)
        store(target, LANES, high)


@subroutine
def _multiply_strip(op: _Linear, block: _Block, first: int, stop: int, scratch: Floats) -> None:
    """Multiplies a block by the panels from `first` to `stop`, and writes the output."""
    panels = at(op.panels, block.expert * op.num_panels * op.panel_size)
    count = block.num_rows
    # A row or two wait on memory, so they read several panels at once.
    while count <= THIN_ROWS and first + THIN_PANELS <= stop:
        b = at(panels, first * op.panel_size)
        size = op.panel_size
        multiply_thin(scratch, block.x, block.stride, b, size, count, op.depth, op.code, op.group)
        for index in range(THIN_PANELS):
            _finish(op, block, at(scratch, index * count * PANEL), first + index)
        first += THIN_PANELS
    # A deep product goes in parts, so that the rows stay in the cache for the whole strip. Each
    # panel then keeps its own sums from part to part.
    most_depth = _BLOCK_FLOATS // count // DEPTH_MULTIPLE * DEPTH_MULTIPLE
    if op.code:
        most_depth = min(most_depth // MAX_GROUP * MAX_GROUP, _MAX_WIDENED_DEPTH)
    room = typed_like(op.x, at(scratch, _WIDENED))
    for start in range(0, op.depth, most_depth):
        depth = min(most_depth, op.depth - start)
        x = at(block.x, start)
        skipped = start * op.panel_size // op.depth
        for panel in range(first, stop):
            sums = at(scratch, (panel - first if depth < op.depth else 0) * _MAX_BLOCK_ROWS * PANEL)
            b = at(panels, panel * op.panel_size + skipped)
            size = op.panel_size
            multiply_weights(
                sums, x, block.stride, b, size, count, depth, start > 0, op.code, op.group, room
            )
            if start + depth == op.depth:
                _finish(op, block, sums, panel)


def _linear(arguments: Cell[_Linear], thread: Floats) -> int:
    """Runs a linear layer. A task is one block and one strip."""
    op = arguments[0]
    scratch = scratch_of(thread)
    total_rows = op.num_rows[0]
    gathered = -1  # the block whose rows are in this thread's scratch
    num_blocks = op.num_blocks[0] if op.is_grouped else -(-total_rows // op.block_rows)
    # Strips are as wide as leaves each thread enough tasks to even out the load.
    strip = op.num_panels * num_blocks // (_TASKS_PER_THREAD * num_threads_of(thread))
    strip = THIN_PANELS if total_rows <= THIN_ROWS else min(max(strip, 1), _MAX_TASK_PANELS)
    num_strips = (op.num_panels + strip - 1) // strip
    num_tasks: int = num_blocks * num_strips
    while take_task(thread, num_tasks):
        number = task_of(thread) // num_strips
        first = task_of(thread) % num_strips * strip
        if op.is_grouped:
            entry = at(op.blocks, 3 * number)
            expert = int(entry[0])
            row = int(entry[1])
            count = int(entry[2])
        else:
            expert = 0
            row = total_rows * number // num_blocks
            count = total_rows * (number + 1) // num_blocks - row
        block = _Block(expert, row, count, at(op.x, row * op.x_stride), op.x_stride)
        if op.has_sources or op.has_orders:
            block = _gathered(op, block, at(scratch, _GATHERED), number == gathered)
            gathered = number
        _multiply_strip(op, block, first, min(first + strip, op.num_panels), scratch)
    return num_tasks

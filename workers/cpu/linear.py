"""The linear layer: one kernel for prefill and decode, with what follows it fused in."""

from enum import IntEnum
from typing import Any, NamedTuple

from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Longs
from warmfleet.workers.cpu import amx
from warmfleet.workers.cpu.machine import LANES, PANEL
from warmfleet.workers.cpu.memory import aligned_zeros
from warmfleet.workers.cpu.packing import PackedMatrix
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.simd import at, exp, load, maximum, splat, store
from warmfleet.workers.cpu.tasks import num_threads_of, scratch_of, subroutine, take_task, task_of
from warmfleet.workers.cpu.tiles import THIN_PANELS, THIN_ROWS, multiply_thin, multiply_weights

# A task multiplies a block of rows, which stays in the second-level cache, by a few panels.
_BLOCK_FLOATS = 80_000
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 48, 3 * amx.ROWS
_MAX_TASK_PANELS = 8
_TASKS_PER_THREAD = 16
SCRATCH_FLOATS = _MAX_TASK_PANELS * _MAX_BLOCK_ROWS * PANEL


class Finish(IntEnum):
    """What becomes of the product."""

    SET = 0  # out = product + bias
    ADD = 1  # out += product
    SWIGLU = 2  # out = silu(gate) * up, for a matrix from `interleave`


class _Linear(NamedTuple):
    num_rows: Longs
    x: NDArray[Any]
    x_stride: int
    panels: NDArray[Any]
    num_panels: int
    depth: int
    bias: Floats
    out: NDArray[Any]
    out_stride: int
    finish: int


def linear(
    num_rows: Longs,
    x: NDArray[Any],
    matrix: PackedMatrix,
    out: NDArray[Any],
    finish: Finish = Finish.SET,
    bias: Floats | None = None,
) -> KernelCall:
    """Multiplies the first `num_rows[0]` rows of `x`, whose padding must be finite."""
    assert x.shape[1] >= matrix.depth
    assert out.shape[1] >= matrix.width // (2 if finish == Finish.SWIGLU else 1)
    arguments = _Linear(
        num_rows=num_rows,
        x=x,
        x_stride=x.shape[1],
        panels=matrix.panels,
        num_panels=len(matrix.panels),
        depth=matrix.depth,
        bias=aligned_zeros((matrix.width,)) if bias is None else bias,
        out=out,
        out_stride=out.shape[1],
        finish=finish,
    )
    return KernelCall(_linear, arguments)


@subroutine
def _finish(op: _Linear, sums: Floats, first_row: int, num_rows: int, panel: int) -> None:
    out = at(op.out, first_row * op.out_stride)
    for row in range(num_rows):
        low, high = load(sums, row * PANEL), load(sums, row * PANEL + LANES)
        if op.finish == Finish.SWIGLU.value:
            decay = exp(splat(0) - maximum(splat(-80), low))
            store(out, row * op.out_stride + panel * LANES, low * high / (splat(1) + decay))
        else:
            target, bias = at(out, row * op.out_stride + panel * PANEL), at(op.bias, panel * PANEL)
            adds = op.finish == Finish.ADD.value
            store(target, 0, low + (load(target, 0) if adds else load(bias, 0)))
            store(target, LANES, high + (load(target, LANES) if adds else load(bias, LANES)))


@subroutine
def _multiply_block(
    op: _Linear, first_row: int, num_rows: int, first_panel: int, num_panels: int, scratch: Floats
) -> None:
    most_depth = _BLOCK_FLOATS // num_rows // amx.DEPTH * amx.DEPTH
    for start in range(0, op.depth, most_depth):
        depth = min(most_depth, op.depth - start)
        x = at(op.x, first_row * op.x_stride + start)
        for index in range(num_panels):
            sums = at(scratch, (index if depth < op.depth else 0) * _MAX_BLOCK_ROWS * PANEL)
            panel = at(op.panels, ((first_panel + index) * op.depth + start) * PANEL)
            upcoming = at(panel, op.depth * PANEL)
            multiply_weights(sums, x, op.x_stride, panel, num_rows, depth, start > 0, upcoming)
            if start + depth == op.depth:
                _finish(op, sums, first_row, num_rows, first_panel + index)


def _linear(arguments: Cell[_Linear], thread: Floats) -> int:
    op, scratch = arguments[0], scratch_of(thread)
    total_rows = op.num_rows[0]
    most_rows = min(max(_BLOCK_FLOATS // op.depth // 24 * 24, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
    num_blocks = (total_rows + most_rows - 1) // most_rows
    strip = op.num_panels * num_blocks // (_TASKS_PER_THREAD * num_threads_of(thread))
    is_thin = total_rows <= THIN_ROWS
    strip = THIN_PANELS if is_thin else min(max(strip, 1), _MAX_TASK_PANELS)
    num_strips = (op.num_panels + strip - 1) // strip
    num_tasks: int = num_blocks * num_strips
    while take_task(thread, num_tasks):
        block, first_panel = task_of(thread) // num_strips, task_of(thread) % num_strips * strip
        first_row = total_rows * block // num_blocks
        num_rows = total_rows * (block + 1) // num_blocks - first_row
        num_panels = min(strip, op.num_panels - first_panel)
        if is_thin and num_panels == THIN_PANELS:
            panels = at(op.panels, first_panel * op.depth * PANEL)
            multiply_thin(scratch, op.x, op.x_stride, panels, num_rows, op.depth)
            for index in range(num_panels):
                sums = at(scratch, index * num_rows * PANEL)
                _finish(op, sums, first_row, num_rows, first_panel + index)
        else:
            _multiply_block(op, first_row, num_rows, first_panel, num_panels, scratch)
    return num_tasks

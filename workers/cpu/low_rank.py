"""The kernels of LoRA adapters, many of which share a step.

Before a product, one kernel projects each row down with its own adapter. The product's kernel then
projects that up into its sums, ahead of whatever it fuses after them.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.workers.cpu.machine import LANES, PANEL, TILE_ROWS
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.simd import (
    FLOATS,
    I64,
    Pointer,
    at,
    broadcast,
    fma,
    instruction,
    lane_sum,
    load,
    multiply_add,
    splat,
)
from warmfleet.workers.cpu.tasks import subroutine, take_task, task_of
from warmfleet.workers.cpu.tiles import each_height

RANKS_AT_ONCE = 4


class LoraOperands(NamedTuple):
    """Holds every LoRA slot's factors for one product, and says which rows use which slot.

    A product may stack several modules, such as q, k and v, and each has factors of its own. A part
    is one module's outputs within one vector of the product's.
    """

    num_pairs: Longs  # [1]; 0 in a step without adapters
    pairs: Ints  # [pairs, 2]: rows with the same adapter, which share its loads
    lora_slots: Ints  # [rows]; negative for none
    run_lens: Ints  # [rows]: how many from here on have the same slot
    num_modules: int
    max_rank: int
    ranks: Ints  # [slots, modules + 1], with their largest last
    depth: int
    downs: NDArray[Any]  # [slots, modules, max_rank, depth]
    lows: Floats  # [rows, modules, max_rank]: the rows, projected down
    first_parts: Ints  # [vectors + 1]
    part_modules: Ints  # [parts]
    ups: NDArray[Any]  # a slot has [parts, its largest rank, LANES], at its start
    ups_stride: int


_INTS = np.zeros(0, np.int32)
_FLOATS = np.zeros(0, np.float32)
NO_LORA = Cell(
    LoraOperands(
        num_pairs=np.zeros(1, np.int64),
        pairs=_INTS,
        lora_slots=_INTS,
        run_lens=_INTS,
        num_modules=0,
        max_rank=0,
        ranks=_INTS,
        depth=0,
        downs=_FLOATS,
        lows=_FLOATS,
        first_parts=_INTS,
        part_modules=_INTS,
        ups=_FLOATS,
        ups_stride=0,
    )
)


class _Down(NamedTuple):
    """Holds the arguments of `_project_down`."""

    lora: Cell[LoraOperands]
    x: NDArray[Any]
    x_stride: int


def project_down(lora: Cell[LoraOperands], x: NDArray[Any]) -> KernelCall:
    """Returns the call that fills `lows` from `x`, whose padding must be finite."""
    assert x.shape[1] >= lora[0].depth
    return KernelCall(_project_down, _Down(lora, x, x.shape[1]))


@subroutine
def _four_ranks(
    x: NDArray[Any], y: NDArray[Any], downs: NDArray[Any], depth: int, low: Floats, high: Floats
) -> None:
    """Multiplies the rows `x` and `y` by four rows of `downs`, into `low` and `high`."""
    x0 = x1 = x2 = x3 = y0 = y1 = y2 = y3 = splat(0)
    for k in range(0, depth, LANES):
        first = load(x, k)
        second = load(y, k)
        a = load(downs, k)
        b = load(downs, depth + k)
        c = load(downs, 2 * depth + k)
        d = load(downs, 3 * depth + k)
        x0 = fma(first, a, x0)
        x1 = fma(first, b, x1)
        x2 = fma(first, c, x2)
        x3 = fma(first, d, x3)
        y0 = fma(second, a, y0)
        y1 = fma(second, b, y1)
        y2 = fma(second, c, y2)
        y3 = fma(second, d, y3)
    low[0] = lane_sum(x0)
    low[1] = lane_sum(x1)
    low[2] = lane_sum(x2)
    low[3] = lane_sum(x3)
    high[0] = lane_sum(y0)
    high[1] = lane_sum(y1)
    high[2] = lane_sum(y2)
    high[3] = lane_sum(y3)


def _project_down(arguments: Cell[_Down], thread: Floats) -> int:
    """Projects rows down. A task is one pair of rows and one module."""
    op = arguments[0]
    site = op.lora[0]
    count = site.num_modules
    num_pairs = site.num_pairs[0]
    num_tasks: int = num_pairs * count
    while take_task(thread, num_tasks):
        pair = task_of(thread) // count
        module = task_of(thread) % count
        first = site.pairs[2 * pair]
        second = site.pairs[2 * pair + 1]
        x = at(op.x, first * op.x_stride)
        y = at(op.x, second * op.x_stride)
        lora_slot = site.lora_slots[first]
        for k in range(0, site.ranks[lora_slot * (count + 1) + module], RANKS_AT_ONCE):
            downs = at(site.downs, ((lora_slot * count + module) * site.max_rank + k) * site.depth)
            low = at(site.lows, (first * count + module) * site.max_rank + k)
            high = at(site.lows, (second * count + module) * site.max_rank + k)
            _four_ranks(x, y, downs, site.depth, low, high)
    return num_tasks


@instruction(types.void, None, None, types.int64, None, types.int64, types.int64, types.int64)
def _add_tile(builder: Any, sums: Pointer, low: Pointer, stride: Any, *rest: Any) -> None:
    """Adds low @ ups to one vector of the sums of each of a few rows.

    _add_tile(sums, low, stride, ups, ahead, rank, rows)
    """
    ups, ahead, rank, num_rows = rest
    for height in each_height(builder, num_rows, TILE_ROWS):
        totals = [cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in range(height)]
        lows = [low + builder.mul(stride, I64(row)) for row in range(height)]
        with cgutils.for_range_slice(builder, I64(0), rank, I64(RANKS_AT_ONCE)) as (start, _):
            for k in range(RANKS_AT_ONCE):
                vector = ups + builder.mul(start, I64(LANES)) + k * LANES
                (vector + ahead).prefetch(is_near=False)
                right = vector.load()
                for row in range(height):
                    left = broadcast(builder, (lows[row] + start + k).read(ir.FloatType()))
                    total = totals[row]
                    builder.store(multiply_add(builder, left, right, builder.load(total)), total)
        for row, total in enumerate(totals):
            target = sums + row * PANEL
            target.store(builder.fadd(target.load(), builder.load(total)))


@subroutine
def project_up(
    lora: Cell[LoraOperands], sums: Floats, first_row: int, num_rows: int, panel: int
) -> None:
    """Adds what each row's adapter contributes to one panel's `sums`, which is [rows, PANEL]."""
    site = lora[0]
    count = site.num_modules
    stride = site.num_modules * site.max_rank
    middle = site.first_parts[2 * panel + 1]  # the first part of the panel's second vector
    for part in range(site.first_parts[2 * panel], site.first_parts[2 * panel + 2]):
        module = site.part_modules[part]
        target = at(sums, (part >= middle) * LANES)
        row = 0
        lows = at(site.lows, first_row * stride + module * site.max_rank)
        while row < num_rows:
            lora_slot = site.lora_slots[first_row + row]
            height = min(site.run_lens[first_row + row], num_rows - row, TILE_ROWS)
            if lora_slot >= 0:
                ranks = at(site.ranks, lora_slot * (count + 1))
                size = ranks[count] * LANES
                ups = at(site.ups, lora_slot * site.ups_stride + part * size)
                low = at(lows, row * stride)
                # Each adapter is a stream of its own, which the hardware is slow to follow.
                _add_tile(
                    at(target, row * PANEL), low, stride, ups, 2 * size, ranks[module], height
                )
            row += height

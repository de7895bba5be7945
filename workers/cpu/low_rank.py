"""The kernels of LoRA adapters, many of which share a step.

Before a product, one kernel projects each row down with its own adapter. The product's kernel then
projects that up into its sums, ahead of whatever it fuses after them.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.workers.cpu.machine import LANES, PANEL
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.simd import at, fma, lane_sum, load, splat, store
from warmfleet.workers.cpu.tasks import subroutine, take_task, task_of

RANKS_AT_ONCE = 4


class Changes(NamedTuple):
    """One product's share of every slot. A part is one module's outputs within one vector."""

    num_pairs: Longs
    pairs: Ints
    slots: Ints  # [rows]; negative for none
    num_modules: int
    max_rank: int
    ranks: Ints  # [slots, modules + 1], with their largest last
    depth: int
    downs: NDArray[Any]  # [slots, modules, max_rank, depth]
    lows: Floats  # [rows, modules, max_rank]: the rows, projected down
    first_parts: Ints  # [vectors + 1]
    part_modules: Ints
    ups: NDArray[Any]  # a slot has [parts, its largest rank, LANES], at its start
    ups_stride: int


_ZERO, _INTS, _FLOATS = np.zeros(1, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32)
NO_CHANGES = Cell(
    Changes(
        np.zeros(1, np.int64),
        _INTS,
        _INTS,
        0,
        0,
        _INTS,
        0,
        _FLOATS,
        _FLOATS,
        _INTS,
        _INTS,
        _FLOATS,
        0,
    )
)


class _Down(NamedTuple):
    changes: Cell[Changes]
    x: NDArray[Any]
    x_stride: int


def project_down(changes: Cell[Changes], x: NDArray[Any]) -> KernelCall:
    """The padding of `x` must be finite."""
    assert x.shape[1] >= changes[0].depth
    return KernelCall(_project_down, _Down(changes, x, x.shape[1]))


@subroutine
def _four_ranks(
    x: NDArray[Any], y: NDArray[Any], downs: NDArray[Any], depth: int, low: Floats, high: Floats
) -> None:
    """Rows `x` and `y` by four of `downs`, into `low` and `high`."""
    x0 = x1 = x2 = x3 = y0 = y1 = y2 = y3 = splat(0)
    for k in range(0, depth, LANES):
        first, second = load(x, k), load(y, k)
        a, b = load(downs, k), load(downs, depth + k)
        c, d = load(downs, 2 * depth + k), load(downs, 3 * depth + k)
        x0, x1, x2, x3 = fma(first, a, x0), fma(first, b, x1), fma(first, c, x2), fma(first, d, x3)
        y0, y1 = fma(second, a, y0), fma(second, b, y1)
        y2, y3 = fma(second, c, y2), fma(second, d, y3)
    low[0], low[1], low[2], low[3] = lane_sum(x0), lane_sum(x1), lane_sum(x2), lane_sum(x3)
    high[0], high[1], high[2], high[3] = lane_sum(y0), lane_sum(y1), lane_sum(y2), lane_sum(y3)


def _project_down(arguments: Cell[_Down], thread: Floats) -> int:
    op = arguments[0]
    site = op.changes[0]
    count, num_pairs = site.num_modules, site.num_pairs[0]
    num_tasks: int = num_pairs * count
    while take_task(thread, num_tasks):
        pair, module = task_of(thread) // count, task_of(thread) % count
        first, second = site.pairs[2 * pair], site.pairs[2 * pair + 1]
        x, y = at(op.x, first * op.x_stride), at(op.x, second * op.x_stride)
        slot = site.slots[first]
        for k in range(0, site.ranks[slot * (count + 1) + module], RANKS_AT_ONCE):
            downs = at(site.downs, ((slot * count + module) * site.max_rank + k) * site.depth)
            low = at(site.lows, (first * count + module) * site.max_rank + k)
            high = at(site.lows, (second * count + module) * site.max_rank + k)
            _four_ranks(x, y, downs, site.depth, low, high)
    return num_tasks


@subroutine
def _up_one_row(sums: Floats, low: Floats, ups: NDArray[Any], rank: int) -> None:
    a, b = load(sums, 0), splat(0)
    for k in range(0, rank, 2):
        a = fma(splat(low[k]), load(ups, k * LANES), a)
        b = fma(splat(low[k + 1]), load(ups, (k + 1) * LANES), b)
    store(sums, 0, a + b)


@subroutine
def _up_four_rows(sums: Floats, low: Floats, stride: int, ups: NDArray[Any], rank: int) -> None:
    a, b, c, d = load(sums, 0), load(sums, PANEL), load(sums, 2 * PANEL), load(sums, 3 * PANEL)
    for k in range(rank):
        up = load(ups, k * LANES)
        a, b = fma(splat(low[k]), up, a), fma(splat(low[stride + k]), up, b)
        c, d = fma(splat(low[2 * stride + k]), up, c), fma(splat(low[3 * stride + k]), up, d)
    store(sums, 0, a)
    store(sums, PANEL, b)
    store(sums, 2 * PANEL, c)
    store(sums, 3 * PANEL, d)


@subroutine
def project_up(
    changes: Cell[Changes], sums: Floats, first_row: int, num_rows: int, panel: int
) -> None:
    """Adds to `sums`, which is [rows, PANEL]."""
    site = changes[0]
    slots, count, row = at(site.slots, first_row), site.num_modules, 0
    stride = count * site.max_rank
    while row < num_rows:
        slot = slots[row]
        is_run = row + 4 <= num_rows and slot == slots[row + 1] == slots[row + 2] == slots[row + 3]
        ranks, lows = at(site.ranks, slot * (count + 1)), at(site.lows, (first_row + row) * stride)
        for half in range(0 if slot < 0 else 2):
            target, vector = at(sums, row * PANEL + half * LANES), 2 * panel + half
            for part in range(site.first_parts[vector], site.first_parts[vector + 1]):
                module = site.part_modules[part]
                low = at(lows, module * site.max_rank)
                ups = at(site.ups, slot * site.ups_stride + part * ranks[count] * LANES)
                if is_run:
                    _up_four_rows(target, low, stride, ups, ranks[module])
                else:
                    _up_one_row(target, low, ups, ranks[module])
        row += 4 if is_run else 1

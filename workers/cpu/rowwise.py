"""Kernels that take a token's row at a time: RMS norm, and changes to each of its elements."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Longs
from warmfleet.workers.cpu.machine import LANES
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.replaced_norms import NOT_REPLACED, SlotWeights, weight_of_row
from warmfleet.workers.cpu.simd import (
    at,
    fma,
    lane_sum,
    load,
    soft_cap,
    splat,
    store,
    times_sigmoid,
)
from warmfleet.workers.cpu.tasks import num_row_tasks, rows_of_task, subroutine, take_task


class _Norm(NamedTuple):
    num_rows: Longs
    x: Floats
    weight: Floats
    out: NDArray[Any]
    stride: int
    out_stride: int
    size: int
    eps: float
    replaced: Cell[SlotWeights]


def rms_norm(
    num_rows: Longs,
    x: Floats,
    weight: Floats,
    out: NDArray[Any],
    size: int,
    eps: float,
    replaced: Cell[SlotWeights] = NOT_REPLACED,
) -> KernelCall:
    """Over the first `size` columns. The padding of `x` and `weight` is zero."""
    return KernelCall(
        _rms_norm,
        _Norm(num_rows, x, weight, out, x.shape[1], out.shape[1], size, float(eps), replaced),
    )


@subroutine
def normalize(x: Floats, weight: Floats, out: Floats, size: int, eps: float) -> None:
    squares = splat(0)
    for index in range(0, size, LANES):
        squares = fma(load(x, index), load(x, index), squares)
    scale = splat(1 / math.sqrt(lane_sum(squares) / size + eps))
    for index in range(0, size, LANES):
        store(out, index, load(x, index) * scale * load(weight, index))


def _rms_norm(arguments: Cell[_Norm], thread: Floats) -> int:
    op = arguments[0]
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            x, out = at(op.x, row * op.stride), at(op.out, row * op.out_stride)
            normalize(x, weight_of_row(op.replaced, row, op.weight), out, op.size, op.eps)
    return num_tasks


class Change(IntEnum):
    ADD = 0  # x = (x + other) * number
    GATE = 1  # x *= sigmoid(other)
    CAP = 2  # x = number * tanh(x / number)


class _Change(NamedTuple):
    num_rows: Longs
    how: int
    x: Floats
    stride: int
    width: int
    other: Floats
    other_stride: int
    number: float


def change(
    num_rows: Longs, how: Change, x: Floats, width: int, other: Floats, number: float = 1.0
) -> KernelCall:
    """In place. `other` may be some columns of a wider array."""
    stride = other.strides[0] // other.itemsize
    return KernelCall(
        _change, _Change(num_rows, how, x, x.shape[1], width, other[:1], stride, float(number))
    )


def _change(arguments: Cell[_Change], thread: Floats) -> int:
    op = arguments[0]
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            x, other = at(op.x, row * op.stride), at(op.other, row * op.other_stride)
            for index in range(0, op.width, LANES):
                if op.how == Change.ADD.value:
                    store(x, index, (load(x, index) + load(other, index)) * splat(op.number))
                elif op.how == Change.GATE.value:
                    store(x, index, times_sigmoid(load(x, index), load(other, index)))
                else:
                    store(x, index, soft_cap(load(x, index), op.number))
    return num_tasks

"""Kernels that take a token's row at a time: RMS norm, and elementwise operations."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.workers.cpu.machine import LANES
from warmfleet.workers.cpu.program import Cell, KernelCall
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


class ReplacedNorm(NamedTuple):
    """Holds the weights that adapters have saved for one norm, and each row's LoRA slot."""

    num_pairs: Longs  # 0 in a step without adapters, whose `lora_slots` are an earlier step's
    lora_slots: Ints  # [rows]; negative for none
    is_replaced: Ints  # [slots]
    weights: Floats  # [slots, stride]; empty until an adapter replaces this norm
    stride: int


NO_WEIGHTS: Floats = np.zeros((0, 0), np.float32)
_NO_INTS = np.zeros(0, np.int32)
NOT_REPLACED = Cell(
    ReplacedNorm(
        num_pairs=np.zeros(1, np.int64),
        lora_slots=_NO_INTS,
        is_replaced=_NO_INTS,
        weights=NO_WEIGHTS,
        stride=0,
    )
)


@subroutine
def weight_of_row(replaced: Cell[ReplacedNorm], row: int, model_weight: Floats) -> Floats:
    """Returns the norm's weight for this row: its adapter's if that has one, else the model's."""
    norm = replaced[0]
    if norm.num_pairs[0]:
        lora_slot = norm.lora_slots[row]
        if lora_slot >= 0 and norm.is_replaced[lora_slot]:
            weight: Floats = at(norm.weights, lora_slot * norm.stride)
            return weight
    return model_weight


class _Norm(NamedTuple):
    """Holds the arguments of `_rms_norm`."""

    num_rows: Longs
    x: Floats
    weight: Floats
    out: NDArray[Any]
    stride: int
    out_stride: int
    size: int
    eps: float
    replaced: Cell[ReplacedNorm]


def rms_norm(
    num_rows: Longs,
    x: Floats,
    weight: Floats,
    out: NDArray[Any],
    size: int,
    eps: float,
    replaced: Cell[ReplacedNorm] = NOT_REPLACED,
) -> KernelCall:
    """Returns the call that norms `size` columns of each row. All padding must be zero."""
    arguments = _Norm(
        num_rows=num_rows,
        x=x,
        weight=weight,
        out=out,
        stride=x.shape[1],
        out_stride=out.shape[1],
        size=size,
        eps=float(eps),
        replaced=replaced,
    )
    return KernelCall(_rms_norm, arguments)


@subroutine
def normalize(x: Floats, weight: Floats, out: Floats, size: int, eps: float) -> None:
    """Writes the RMS norm of one row. `out` may be `x`."""
    squares = splat(0)
    for index in range(0, size, LANES):
        squares = fma(load(x, index), load(x, index), squares)
    scale = splat(1 / math.sqrt(lane_sum(squares) / size + eps))
    for index in range(0, size, LANES):
        store(out, index, load(x, index) * scale * load(weight, index))


def _rms_norm(arguments: Cell[_Norm], thread: Floats) -> int:
    """Norms rows, each with its own adapter's weight."""
    op = arguments[0]
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            x = at(op.x, row * op.stride)
            out = at(op.out, row * op.out_stride)
            normalize(x, weight_of_row(op.replaced, row, op.weight), out, op.size, op.eps)
    return num_tasks


class Elementwise(IntEnum):
    """Names an operation on each element of `x`."""

    ADD = 0  # x = (x + other) * number
    GATE = 1  # x *= sigmoid(other)
    CAP = 2  # x = number * tanh(x / number)


class _Elementwise(NamedTuple):
    """Holds the arguments of `_apply_elementwise`."""

    num_rows: Longs
    how: int
    x: Floats
    stride: int
    width: int
    other: Floats
    other_stride: int
    number: float


def elementwise(
    num_rows: Longs, how: Elementwise, x: Floats, width: int, other: Floats, number: float = 1.0
) -> KernelCall:
    """Returns the call that changes `x` in place. `other` may be some columns of a wider array."""
    arguments = _Elementwise(
        num_rows=num_rows,
        how=how,
        x=x,
        stride=x.shape[1],
        width=width,
        other=other[:1],  # One row is contiguous, as a cell requires, and has the same address.
        other_stride=other.strides[0] // other.itemsize,
        number=float(number),
    )
    return KernelCall(_apply_elementwise, arguments)


def _apply_elementwise(arguments: Cell[_Elementwise], thread: Floats) -> int:
    """Applies the operation to each element of the step's rows."""
    op = arguments[0]
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            x = at(op.x, row * op.stride)
            other = at(op.other, row * op.other_stride)
            for index in range(0, op.width, LANES):
                if op.how == Elementwise.ADD.value:
                    store(x, index, (load(x, index) + load(other, index)) * splat(op.number))
                elif op.how == Elementwise.GATE.value:
                    store(x, index, times_sigmoid(load(x, index), load(other, index)))
                else:
                    store(x, index, soft_cap(load(x, index), op.number))
    return num_tasks

"""Rounds a linear layer's input to bfloat16, on CPUs that multiply that faster than float32."""

import functools
import logging
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Longs
from warmfleet.models.matrix import Matrix
from warmfleet.workers.cpu.linear import DEPTH_MULTIPLE, linear
from warmfleet.workers.cpu.machine import (
    HAS_BFLOAT16_DOT,
    LANES,
    Arena,
    activations,
    aligned_zeros,
    round_up,
)
from warmfleet.workers.cpu.packing import PackedMatrix, pack
from warmfleet.workers.cpu.program import Cell, KernelCall, Threads
from warmfleet.workers.cpu.simd import load, store
from warmfleet.workers.cpu.tasks import num_row_tasks, rows_of_task, take_task

_log = logging.getLogger(__name__)


class _Round(NamedTuple):
    """Holds the arguments of `_round`."""

    num_rows: Longs
    x: Floats
    x_stride: int
    out: NDArray[Any]
    out_stride: int
    depth: int


class Input:
    """Holds what a linear layer reads: rows of float32, and a twin in bfloat16 if it may round."""

    def __init__(self, floats: Floats, may_round: bool) -> None:
        self.floats = floats
        # Each row has one more cache line, as in `activations`.
        shape = (len(floats), round_up(floats.shape[1], 64) + 32)
        self._rounded = aligned_zeros(shape, np.uint16) if may_round else None

    def to(self, matrix: PackedMatrix) -> NDArray[Any]:
        """Returns the array to write, and then to multiply by `matrix`."""
        is_narrow = matrix.code is not None or matrix.panels.dtype == np.uint16
        suits = is_narrow and matrix.depth % DEPTH_MULTIPLE == 0
        return self._rounded if suits and self._rounded is not None else self.floats

    def round_for(self, matrix: PackedMatrix, num_rows: Longs) -> list[KernelCall]:
        """Returns any call that fills `to(matrix)`, after a kernel that wrote only `floats`."""
        x = self.floats
        out = self.to(matrix)
        if out is x:
            return []
        width = x.shape[1] if matrix.orders is not None else matrix.depth
        arguments = _Round(
            num_rows=num_rows,
            x=x,
            x_stride=x.shape[1],
            out=out,
            out_stride=out.shape[1],
            depth=width,
        )
        return [KernelCall(_round, arguments)]


@functools.cache
def has_fast_products() -> bool:
    """Tells whether the CPU has bfloat16 dot products, and they give the right result."""
    if not HAS_BFLOAT16_DOT:
        return False
    # One row takes the thin kernel, and 70 take the tiles.
    is_right = _multiplies_rightly(num_rows=1) and _multiplies_rightly(num_rows=70)
    if not is_right:
        _log.warning("This CPU's bfloat16 products failed their check; multiplying in float32.")
    return is_right


def _multiplies_rightly(num_rows: int) -> bool:
    """Checks a product of small whole numbers, whose products and sums are exact."""
    rng = np.random.default_rng(0)
    depth = 1280
    width = 96
    matrix = rng.integers(-8, 8, (width, depth)).astype(np.float32)
    x = activations(num_rows, depth)
    out = activations(num_rows, width)
    x[:, :depth] = rng.integers(-8, 8, (num_rows, depth))
    rows = np.array([num_rows])
    source = Input(x, may_round=True)
    packed = pack([Matrix(matrix)], Arena(), bfloat16)
    calls = [*source.round_for(packed, rows), linear(rows, source.to(packed), packed, out)]
    Threads(1).program(calls)()
    return np.array_equal(out[:, :width], np.einsum("rk,nk->rn", x[:, :depth], matrix))


def _round(arguments: Cell[_Round], thread: Floats) -> int:
    """Copies rows of float32 to bfloat16."""
    op = arguments[0]
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            for index in range(0, op.depth, LANES):
                store(op.out, row * op.out_stride + index, load(op.x, row * op.x_stride + index))
    return num_tasks

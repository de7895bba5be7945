"""Rounds a linear layer's input to bfloat16, on CPUs that multiply that faster than float32."""

import functools
import logging
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Longs
from warmfleet.models.matrix import Matrix
from warmfleet.workers.cpu import amx, linear
from warmfleet.workers.cpu.machine import (
    HAS_AMX,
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
    num_rows: Longs
    x: Floats
    x_stride: int
    out: NDArray[Any]
    out_stride: int
    depth: int


class Input:
    """What a linear layer reads: rows of float32, or their twin in bfloat16 if that is faster."""

    def __init__(self, floats: Floats, may_round: bool) -> None:
        self.floats = floats
        # The matrix unit reads whole turns of rows. The odd line is as in `activations`.
        shape = (len(floats) + amx.ROWS, round_up(floats.shape[1], 64) + 32)
        self._rounded = aligned_zeros(shape, np.uint16) if may_round else None

    def to(self, matrix: PackedMatrix) -> NDArray[Any]:
        """The rows to write, and then to multiply by `matrix`."""
        is_narrow = matrix.code is not None or matrix.panels.dtype == np.uint16
        suits = is_narrow and matrix.depth % amx.DEPTH == 0
        return self._rounded if suits and self._rounded is not None else self.floats

    def round_for(self, matrix: PackedMatrix, num_rows: Longs) -> list[KernelCall]:
        """For a kernel that can write only `floats`."""
        x, out = self.floats, self.to(matrix)
        if out is x:
            return []
        width = x.shape[1] if matrix.orders is not None else matrix.depth
        return [KernelCall(_round, _Round(num_rows, x, x.shape[1], out, out.shape[1], width))]


@functools.cache
def has_fast_products() -> bool:
    if not HAS_BFLOAT16_DOT or (HAS_AMX and not amx.ask_permission()):
        return False
    if not (is_right := all(map(_multiplies_rightly, (1, 70)))):
        _log.warning("This CPU's bfloat16 products failed their check; multiplying in float32.")
    return is_right


def _multiplies_rightly(num_rows: int) -> bool:
    """Small whole numbers, whose products and sums are exact."""
    rng, depth, width = np.random.default_rng(0), 1280, 96
    matrix = rng.integers(-8, 8, (width, depth)).astype(np.float32)
    x, out = activations(num_rows, depth), activations(num_rows, width)
    x[:, :depth] = rng.integers(-8, 8, (num_rows, depth))
    rows, source, packed = (
        np.array([num_rows]),
        Input(x, True),
        pack([Matrix(matrix)], Arena(), bfloat16),
    )
    calls = [*source.round_for(packed, rows), linear.linear(rows, source.to(packed), packed, out)]
    Threads(1).program(calls)()
    return np.array_equal(out[:, :width], np.einsum("rk,nk->rn", x[:, :depth], matrix))


def _round(arguments: Cell[_Round], thread: Floats) -> int:
    op = arguments[0]
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            for index in range(0, op.depth, LANES):
                store(op.out, row * op.out_stride + index, load(op.x, row * op.x_stride + index))
    return num_tasks

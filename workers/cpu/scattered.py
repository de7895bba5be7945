"""The innermost loops of decoding attention: a few vectors against LANES rows of the pool.

Both take `(weights, stride, x, count, base, offsets, size, upcoming, pace)`. `x` is [count, size],
with `count` up to MAX_VECTORS. `weights` is [count, LANES], with rows `stride` apart. Row `i` of
the pool starts at `base + offsets[i]`. For each line read, the prefetch from `upcoming` moves on by
`pace` elements.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from warmfleet.workers.cpu.machine import LANES
from warmfleet.workers.cpu.simd import (
    FLOATS,
    I64,
    Pointer,
    broadcast,
    instruction,
    multiply_add,
    shuffle,
)
from warmfleet.workers.cpu.tiles import each_height, fence, prefetch_turn

MAX_VECTORS = 3
_ROWS = 4  # at a time, which with MAX_VECTORS fills 12 registers
_LONG = types.int64
_row_loop = instruction(types.void, None, _LONG, None, _LONG, None, None, _LONG, None, _LONG)


class _Operands(NamedTuple):
    weights: Pointer
    stride: Any
    x: Pointer
    num_vectors: Any
    base: Pointer
    offsets: Pointer
    size: Any
    upcoming: Pointer
    pace: Any


@contextlib.contextmanager
def _along_rows(builder: Any, op: _Operands, first: int) -> Iterator[tuple[Any, list[Pointer]]]:
    """Emits a loop along the rows from `first` on, and yields its index and where they stand."""
    rows = [op.base + (op.offsets + (first + row)).read(I64) for row in range(_ROWS)]
    num_lines = max(1, _ROWS * LANES * op.base.dtype.bitwidth // 512)
    turns_before = builder.mul(builder.udiv(op.size, I64(LANES)), I64(first // _ROWS))
    with cgutils.for_range_slice(builder, I64(0), op.size, I64(LANES)) as (index, turn):
        turn = builder.add(turns_before, turn)
        prefetch_turn(builder, op.upcoming, op.pace, turn, num_lines, is_near=True)
        yield index, [row + index for row in rows]


def _fold(builder: Any, vectors: list[Any], bit: int) -> Any:
    """Each round adds the lanes that differ in one bit, which then tells two vectors apart."""
    while len(vectors) > 1:
        kept = [lane + LANES * bool(lane & bit) for lane in range(LANES)]
        swapped = [lane ^ bit for lane in kept]
        vectors = [
            builder.fadd(shuffle(builder, a, b, kept), shuffle(builder, a, b, swapped))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
        bit *= 2
    return vectors[0]


@_row_loop
def dot_rows(builder: Any, *operands: Any) -> None:
    """weights = x @ rows.T"""
    op = _Operands(*operands)
    for count in each_height(builder, op.num_vectors, MAX_VECTORS):
        vectors = [op.x + builder.mul(op.size, I64(vector)) for vector in range(count)]
        folded: list[list[Any]] = [[] for _ in vectors]
        for first in range(0, LANES, _ROWS):
            places = itertools.product(range(count), range(_ROWS))
            sums = {place: cgutils.alloca_once_value(builder, FLOATS(0.0)) for place in places}
            with _along_rows(builder, op, first) as (index, rows):
                lefts = [(vector + index).load() for vector in vectors]
                for row, pointer in enumerate(rows):
                    fence(builder)
                    right = pointer.load()
                    for vector, left in enumerate(lefts):
                        total = sums[vector, row]
                        builder.store(
                            multiply_add(builder, left, right, builder.load(total)), total
                        )
            for vector, parts in enumerate(folded):
                parts.append(
                    _fold(builder, [builder.load(sums[vector, r]) for r in range(_ROWS)], 1)
                )
        for vector, parts in enumerate(folded):
            (op.weights + builder.mul(op.stride, I64(vector))).store(_fold(builder, parts, _ROWS))


@_row_loop
def add_rows(builder: Any, *operands: Any) -> None:
    """x += weights @ rows"""
    op = _Operands(*operands)
    for count in each_height(builder, op.num_vectors, MAX_VECTORS):
        vectors = [op.x + builder.mul(op.size, I64(vector)) for vector in range(count)]
        weights = [op.weights + builder.mul(op.stride, I64(vector)) for vector in range(count)]
        for first in range(0, LANES, _ROWS):
            factors = [
                [broadcast(builder, (start + row).read(ir.FloatType())) for start in weights]
                for row in range(first, first + _ROWS)
            ]
            with _along_rows(builder, op, first) as (index, rows):
                sums = [(vector + index).load() for vector in vectors]
                for pointer, of_row in zip(rows, factors, strict=True):
                    fence(builder)
                    right = pointer.load()
                    sums = [
                        multiply_add(builder, factor, right, total)
                        for factor, total in zip(of_row, sums, strict=True)
                    ]
                for vector, total in zip(vectors, sums, strict=True):
                    (vector + index).store(total)

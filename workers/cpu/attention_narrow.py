"""Attention for a few columns, as in a decode, where the time goes to reading the pool.

Vectors run along a head, and keys and values are read where they lie, LANES of them at a time.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from warmfleet.core.arrays import Floats
from warmfleet.workers.cpu.attention_task import MASKED, Layer, Task, find_keys
from warmfleet.workers.cpu.machine import LANES
from warmfleet.workers.cpu.simd import (
    FLOATS,
    I64,
    Pointer,
    at,
    broadcast,
    exp,
    instruction,
    lane_max,
    lane_sum,
    load,
    maximum,
    multiply_add,
    per_line,
    shuffle,
    soft_cap,
    splat,
    store,
)
from warmfleet.workers.cpu.tasks import subroutine
from warmfleet.workers.cpu.tiles import each_height, fence, prefetch_turn

NARROW_KEYS = 512  # in one round of the running softmax
_PREFETCH_KEYS = 16
MAX_VECTORS = 3
_ROWS = 4  # at a time, which with MAX_VECTORS fills 12 registers
_LONG = types.int64
_row_loop = instruction(types.void, None, _LONG, None, _LONG, None, None, _LONG, None, _LONG)


class _Operands(NamedTuple):
    """Names the arguments of `dot_rows` and `add_rows`: a few vectors, and LANES rows of the pool.

    `x` is [num_vectors, size], with up to MAX_VECTORS. `weights` is [num_vectors, LANES], with rows
    `stride` apart. Row `i` of the pool starts at `base + offsets[i]`. For each line read, the
    prefetch from `upcoming` moves on by `pace` elements.
    """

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
    """Emits one vector that has the sums across each of `vectors` in different lanes.

    Each round adds the lanes that differ in one bit, which then tells two vectors apart.
    """
    while len(vectors) > 1:
        kept = [lane + LANES if lane & bit else lane for lane in range(LANES)]
        swapped = [lane ^ bit for lane in kept]
        vectors = [
            builder.fadd(shuffle(builder, a, b, kept), shuffle(builder, a, b, swapped))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
        bit *= 2
    return vectors[0]


@_row_loop
def dot_rows(builder: Any, *operands: Any) -> None:
    """Computes weights = x @ rows.T."""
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
    """Computes x += weights @ rows."""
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


@subroutine
def _mask_column(scores: Floats, floor: int, limit: int, count: int, cap: float) -> None:
    """Caps a column's scores, and masks those of the keys outside `floor` to `limit`."""
    for key in range(0, count if cap else 0, LANES):
        store(scores, key, soft_cap(load(scores, key), cap))
    for key in range(min(floor, count)):
        scores[key] = MASKED
    for key in range(max(limit, 0), count):
        scores[key] = MASKED


@subroutine
def _softmax_column(task: Task, column: int, scores: Floats, count: int, size: int) -> None:
    """Turns scores into weights, and rescales what the column has summed so far."""
    highest = splat(task.peaks[column])
    mass = splat(0)
    for key in range(0, count, LANES):
        highest = maximum(load(scores, key), highest)
    peak = lane_max(highest)
    for key in range(0, count, LANES):
        weights = exp(load(scores, key) - splat(peak))
        store(scores, key, weights)
        mass = mass + weights
    fade = exp(splat(task.peaks[column] - peak))
    sums = at(task.sums, column * size)
    task.peaks[column] = peak
    task.masses[column] = task.masses[column] * lane_max(fade) + lane_sum(mass)
    for index in range(0, size, LANES):
        store(sums, index, load(sums, index) * fade)


@subroutine
def attend_narrow(op: Layer, task: Task) -> None:
    """Runs a task in rounds of keys: all scores, then the softmax, then all values."""
    size = op.size
    offsets = task.offsets
    scores = task.rest
    # Columns go over the rows in a few passes, and each pass prefetches its share of later rows.
    num_passes = (task.num_columns + MAX_VECTORS - 1) // MAX_VECTORS
    height = (task.num_columns + num_passes - 1) // num_passes
    share = LANES * size // num_passes
    pace = (per_line(op.pool) + num_passes - 1) // num_passes
    for start in range(task.first_key, task.end_key, NARROW_KEYS):
        count = min(NARROW_KEYS, task.end_key - start)
        padded = (count + LANES - 1) // LANES * LANES
        find_keys(op, task, start, count, padded)
        # The values' offsets follow the keys', so that prefetching runs on from one to the other.
        for key in range(padded):
            offsets[padded + key] = offsets[key] + op.block_size * size
        for key in range(0, 2 * padded, LANES):  # the keys, then the values
            # Between the last key and the first value, turn the scores into weights.
            for column in range(task.num_columns if key == padded else 0):
                done = start - task.first_key
                row = at(scores, column * padded)
                limit = min(count, int(task.limits[column]) - done)
                _mask_column(row, int(task.floors[column]) - done, limit, padded, op.cap)
                _softmax_column(task, column, row, padded, size)
            rows = at(offsets, key)
            ahead = at(op.pool, offsets[min(key + _PREFETCH_KEYS, 2 * padded - 1)])
            for first in range(0, task.num_columns, height):
                columns = min(height, task.num_columns - first)
                if key < padded:
                    row = at(scores, first * padded + key)
                    x = at(task.queries, first * size)
                    dot_rows(row, padded, x, columns, op.pool, rows, size, ahead, pace)
                else:
                    row = at(scores, (first - 1) * padded + key)
                    x = at(task.sums, first * size)
                    add_rows(row, padded, x, columns, op.pool, rows, size, ahead, pace)
                ahead = at(ahead, share)

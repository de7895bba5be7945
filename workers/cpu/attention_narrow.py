"""Attention for a few columns. Vectors run along a head, and the time goes to reading the pool."""

from warmfleet.core.arrays import Floats
from warmfleet.workers.cpu.attention_task import NOTHING, Layer, Task, find_keys
from warmfleet.workers.cpu.machine import LANES
from warmfleet.workers.cpu.scattered import MAX_VECTORS, add_rows, dot_rows
from warmfleet.workers.cpu.simd import (
    at,
    exp,
    lane_max,
    lane_sum,
    load,
    maximum,
    per_line,
    soft_cap,
    splat,
    store,
)
from warmfleet.workers.cpu.tasks import subroutine

NARROW_KEYS = 512  # in one round of the running softmax
_PREFETCH_KEYS = 16


@subroutine
def _mask_column(scores: Floats, floor: int, limit: int, count: int, cap: float) -> None:
    for key in range(0, count if cap else 0, LANES):
        store(scores, key, soft_cap(load(scores, key), cap))
    for key in range(min(floor, count)):
        scores[key] = NOTHING
    for key in range(max(limit, 0), count):
        scores[key] = NOTHING


@subroutine
def _soften_column(task: Task, column: int, scores: Floats, count: int, size: int) -> None:
    """Turns scores into weights, and rescales what the column has summed so far."""
    highest, mass = splat(task.peaks[column]), splat(0)
    for key in range(0, count, LANES):
        highest = maximum(load(scores, key), highest)
    peak = lane_max(highest)
    for key in range(0, count, LANES):
        weights = exp(load(scores, key) - splat(peak))
        store(scores, key, weights)
        mass = mass + weights
    fade, sums = exp(splat(task.peaks[column] - peak)), at(task.sums, column * size)
    task.peaks[column] = peak
    task.masses[column] = task.masses[column] * lane_max(fade) + lane_sum(mass)
    for index in range(0, size, LANES):
        store(sums, index, load(sums, index) * fade)


@subroutine
def attend_narrow(op: Layer, task: Task) -> None:
    size, offsets, scores = op.size, task.offsets, task.rest
    # Columns go over the rows in a few passes, and each pass prefetches its share of later rows.
    num_passes = (task.num_columns + MAX_VECTORS - 1) // MAX_VECTORS
    height = (task.num_columns + num_passes - 1) // num_passes
    share, pace = LANES * size // num_passes, (per_line(op.pool) + num_passes - 1) // num_passes
    for start in range(task.first_key, task.end_key, NARROW_KEYS):
        count = min(NARROW_KEYS, task.end_key - start)
        padded = (count + LANES - 1) // LANES * LANES
        find_keys(op, task, start, count, padded)
        for key in range(padded):
            offsets[padded + key] = offsets[key] + op.block_size * size
        for key in range(0, 2 * padded, LANES):  # the keys, then the values
            for column in range(task.num_columns if key == padded else 0):
                done, row = start - task.first_key, at(scores, column * padded)
                limit = min(count, int(task.limits[column]) - done)
                _mask_column(row, int(task.floors[column]) - done, limit, padded, op.cap)
                _soften_column(task, column, row, padded, size)
            rows = at(offsets, key)
            ahead = at(op.pool, offsets[min(key + _PREFETCH_KEYS, 2 * padded - 1)])
            for first in range(0, task.num_columns, height):
                columns = min(height, task.num_columns - first)
                if key < padded:
                    row, x = at(scores, first * padded + key), at(task.queries, first * size)
                    dot_rows(row, padded, x, columns, op.pool, rows, size, ahead, pace)
                else:
                    row, x = at(scores, (first - 1) * padded + key), at(task.sums, first * size)
                    add_rows(row, padded, x, columns, op.pool, rows, size, ahead, pace)
                ahead = at(ahead, share)

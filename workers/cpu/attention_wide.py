"""Attention for many columns, as in a prefill. Both of its products use the matrix kernel.

Vectors run across the columns, so meanwhile `queries` and `sums` are [panels, size, PANEL]. With
`in_pairs`, queries, keys, weights and values are bfloat16, as in transformers. Scores and sums are
always float32.
"""

from warmfleet.core.arrays import Floats
from warmfleet.workers.cpu.attention_task import MASKED, Layer, Task, find_keys, prefetch_token
from warmfleet.workers.cpu.machine import DEPTH_STEP, LANES, PANEL
from warmfleet.workers.cpu.simd import (
    as_bfloat16,
    at,
    copy_line,
    exp,
    fma,
    lane_max,
    load,
    maximum,
    minimum,
    per_line,
    rough_exp,
    soft_cap,
    splat,
    store,
    store_pairs,
    transpose,
    where_less,
)
from warmfleet.workers.cpu.tasks import subroutine
from warmfleet.workers.cpu.tiles import add_transposed, multiply

WIDE_KEYS = 96  # in one round of the running softmax


@subroutine
def _transpose_queries(op: Layer, task: Task) -> None:
    """Turns the queries from [columns, size] into panels, in place."""
    size = op.size
    rows = task.rest
    words = size // 2 if op.in_pairs else size
    for first in range(0, task.num_columns, PANEL):
        panel = at(task.queries, first * size)
        for index in range(0, PANEL * size, LANES):
            if op.in_pairs:
                store(as_bfloat16(rows), index, load(panel, index))
            else:
                store(rows, index, load(panel, index))
        for half in range(0, PANEL, LANES):
            for word in range(0, words, LANES):
                source = at(rows, half * words + word)
                transpose(at(panel, word * PANEL + half), PANEL, source, words)


@subroutine
def _transpose_sums_back(op: Layer, task: Task) -> None:
    """Turns the sums from panels back into [columns, size], in place."""
    size = op.size
    rows = task.rest
    for first in range(0, task.num_columns, PANEL):
        panel = at(task.sums, first * size)
        for half in range(0, PANEL, LANES):
            for index in range(0, size, LANES):
                source = at(panel, index * PANEL + half)
                transpose(at(rows, half * size + index), size, source, PANEL)
        for index in range(0, PANEL * size, LANES):
            store(panel, index, load(rows, index))


@subroutine
def _gather(op: Layer, task: Task, count: int, keys: Floats, values: Floats) -> None:
    """Copies a round's keys and values from the pool into two [count, size] arrays."""
    size = op.size
    to_value = op.block_size * op.size
    if not op.in_pairs:
        for key in range(count):
            source = at(op.pool, task.offsets[key])
            for index in range(0, size, LANES):
                store(keys, key * size + index, load(source, index))
                store(values, key * size + index, load(source, to_value + index))
        return
    for key in range(0, count, 2):
        even = at(op.pool, task.offsets[key])
        odd = at(op.pool, task.offsets[key + 1])
        target = at(as_bfloat16(keys), key * size)
        for index in range(0, size, per_line(target)):
            copy_line(at(target, index), at(even, index))
            copy_line(at(target, size + index), at(odd, index))
        for index in range(0, size, LANES):
            first = load(even, to_value + index)
            second = load(odd, to_value + index)
            store_pairs(values, key // 2 * size + index, first, second)


@subroutine
def _softmax_panel(op: Layer, task: Task, first: int, scores: Floats, count: int) -> None:
    """Turns scores into weights, and rescales what the columns from `first` on have summed."""
    sums = at(task.sums, first * op.size)
    for half in range(0, PANEL, LANES):
        before = load(task.peaks, first + half)
        # Four maxima, so that none waits for the one before.
        a = before
        b = before
        c = before
        d = before
        mass = splat(0)
        for index in range(half, count * PANEL, 4 * PANEL):
            a = maximum(load(scores, index), a)
            b = maximum(load(scores, index + PANEL), b)
            c = maximum(load(scores, index + 2 * PANEL), c)
            d = maximum(load(scores, index + 3 * PANEL), d)
        peak = maximum(maximum(a, b), maximum(c, d))
        if op.in_pairs:
            for key in range(0, count, 2):
                even = rough_exp(load(scores, key * PANEL + half), peak)
                odd = rough_exp(load(scores, (key + 1) * PANEL + half), peak)
                store_pairs(scores, key // 2 * PANEL + half, even, odd)
                mass = mass + (even + odd)
        else:
            for index in range(half, count * PANEL, PANEL):
                weights = exp(load(scores, index) - peak)
                store(scores, index, weights)
                mass = mass + weights
        fade = exp(before - peak)
        store(task.peaks, first + half, peak)
        store(task.masses, first + half, fma(load(task.masses, first + half), fade, mass))
        for index in range(half, op.size * PANEL, PANEL):
            store(sums, index, load(sums, index) * fade)


@subroutine
def _extremes(bounds: Floats, done: int) -> tuple[int, int]:
    """Returns the least and the greatest of a panel's bounds, less `done`."""
    low = load(bounds, 0)
    high = load(bounds, LANES)
    least = -lane_max(splat(0) - minimum(low, high))
    return int(least) - done, int(lane_max(maximum(low, high))) - done


@subroutine
def _attend_panel(op: Layer, task: Task, first: int, done: int, count: int) -> None:
    """Attends one panel of columns to `count` gathered keys, which follow the `done` before."""
    size = op.size
    keys = task.rest
    values = at(keys, WIDE_KEYS * size)
    scores = at(keys, 2 * WIDE_KEYS * size)
    queries = at(task.queries, first * size)
    sums = at(task.sums, first * size)
    least, most = _extremes(at(task.limits, first), done)
    lowest_floor, highest_floor = _extremes(at(task.floors, first), done)
    # Skip the keys that are in the future of every column, or before every column's window.
    depth = min(count, (most + DEPTH_STEP - 1) // DEPTH_STEP * DEPTH_STEP)
    if depth <= max(lowest_floor, 0):
        return
    if op.in_pairs:
        multiply(scores, as_bfloat16(keys), size, as_bfloat16(queries), depth, size)
    else:
        multiply(scores, keys, size, queries, depth, size)
    for index in range(0, depth * PANEL if op.cap else 0, LANES):
        store(scores, index, soft_cap(load(scores, index), op.cap))
    # Mask. Without a window, the keys that every column sees need no look.
    for half in range(0, PANEL, LANES):
        floors = load(task.floors, first + half)
        limits = load(task.limits, first + half)
        for key in range(0 if highest_floor > 0 else max(least, 0), depth):
            number = splat(done + key)
            row = at(scores, key * PANEL + half)
            seen = where_less(number, limits, load(row, 0), splat(MASKED))
            store(row, 0, where_less(number, floors, splat(MASKED), seen))
    _softmax_panel(op, task, first, scores, depth)
    if op.in_pairs:
        add_transposed(sums, as_bfloat16(values), size, as_bfloat16(scores), size, depth)
    else:
        add_transposed(sums, values, size, scores, size, depth)


@subroutine
def attend_wide(op: Layer, task: Task) -> None:
    """Runs a task in rounds of keys, each gathered once for all panels of columns."""
    _transpose_queries(op, task)
    num_panels = (task.num_columns + PANEL - 1) // PANEL
    for start in range(task.first_key, task.end_key, WIDE_KEYS):
        # Find the next round's keys too, to prefetch them.
        known = min(2 * WIDE_KEYS, task.end_key - start)
        count = (min(WIDE_KEYS, known) + DEPTH_STEP - 1) // DEPTH_STEP * DEPTH_STEP
        find_keys(op, task, start, known, count)
        _gather(op, task, count, task.rest, at(task.rest, WIDE_KEYS * op.size))
        for panel in range(num_panels):
            for key in range(WIDE_KEYS + panel, known, num_panels):  # its share of the next round
                prefetch_token(op, task.offsets[key])
            _attend_panel(op, task, panel * PANEL, start - task.first_key, count)
    _transpose_sums_back(op, task)

"""Attention over the paged pool, with a running softmax, for prefill and decode.

A task is one piece and one key head. Its columns are the piece's rows times the query heads that
share that key head. With many columns, vectors run across them, and both products use the matrix
kernel. With few, vectors run along a head, and the task is bound by reading the pool.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.checkpoint.config import ModelConfig
from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.workers.cpu.attention_plan import Pieces, Planner
from warmfleet.workers.cpu.machine import DEPTH_STEP, LANES, PANEL, round_up
from warmfleet.workers.cpu.memory import activations, aligned_zeros
from warmfleet.workers.cpu.scattered import MAX_VECTORS, add_rows, dot_rows
from warmfleet.workers.cpu.simd import (
    as_longs,
    at,
    exp,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    per_line,
    splat,
    store,
    where_less,
)
from warmfleet.workers.cpu.tasks import scratch_of, subroutine, take_task, task_of
from warmfleet.workers.cpu.team import Call, Cell
from warmfleet.workers.cpu.tiles import add_transposed, multiply

_WIDE_KEYS, _NARROW_KEYS = 96, 512  # keys in one round of the running softmax
_PREFETCH_KEYS = 16
_NOTHING = -1e30  # the score of a masked key; finite, so that differences are never NaN


class _Attend(NamedTuple):
    step: Cell[Pieces]
    queries: Floats
    query_stride: int
    pool: NDArray[Any]
    layer_start: int
    block_stride: int
    block_size: int
    num_kv_heads: int
    group: int
    head_size: int
    size: int  # of a stored head


class _Output(NamedTuple):
    step: Cell[Pieces]
    values: Floats
    stride: int
    log_sums: Floats  # [rows, heads]
    num_heads: int
    head_size: int


class _Task(NamedTuple):
    rows: Ints
    table: Ints
    kv_head: int
    first_key: int
    end_key: int
    num_columns: int
    # Scratch. `queries` and `sums` are [columns, size], or when wide [panels, size, PANEL].
    queries: Floats
    sums: Floats
    peaks: Floats  # the highest score so far
    masses: Floats  # the sum of exp(score - peak)
    limits: Floats  # the number of keys from `first_key` on that a column sees
    offsets: Longs
    rest: Floats


class _Arguments(NamedTuple):
    attend: Cell[_Attend]
    output: Cell[_Output]


class Attention:
    def __init__(self, config: ModelConfig, pool: NDArray[Any], planner: Planner) -> None:
        self._config, self._pool = config, pool
        self._group, size = config.num_heads // config.num_kv_heads, pool.shape[-1]
        self.output = activations(planner.num_output_rows, config.num_heads * config.head_size)
        self._log_sums = aligned_zeros((planner.num_output_rows, config.num_heads))
        columns = round_up(planner.max_piece_rows * self._group, PANEL)
        rest = max(_WIDE_KEYS * (2 * size + PANEL), _NARROW_KEYS * columns)
        self.scratch_floats = columns * (2 * size + 3) + 4 * _NARROW_KEYS + rest

    def calls(self, layer: int, step: Cell[Pieces], queries: Floats) -> list[Call]:
        config, pool = self._config, self._pool
        attend = _Attend(
            step=step,
            queries=queries,
            query_stride=queries.shape[1],
            pool=pool,
            layer_start=layer * pool[0, 0].size,
            block_stride=pool[0].size,
            block_size=pool.shape[-2],
            num_kv_heads=config.num_kv_heads,
            group=self._group,
            head_size=config.head_size,
            size=pool.shape[-1],
        )
        stride = self.output.shape[1]
        out = _Output(step, self.output, stride, self._log_sums, config.num_heads, config.head_size)
        return [Call(_attend, _Arguments(Cell(attend), Cell(out))), Call(_merge, out)]


@subroutine
def _find_keys(op: _Attend, task: _Task, start: int, count: int, padded: int) -> None:
    """Fills `task.offsets` with where `count` keys lie in the pool, and repeats the last."""
    head = op.layer_start + task.kv_head * 2 * op.block_size * op.size
    block, offset = divmod(start, op.block_size)
    for key in range(count):
        task.offsets[key] = task.table[block] * op.block_stride + head + offset * op.size
        offset += 1
        if offset == op.block_size:
            block, offset = block + 1, 0
    for key in range(count, padded):
        task.offsets[key] = task.offsets[count - 1]


@subroutine
def _soften_column(task: _Task, column: int, scores: Floats, count: int, size: int) -> None:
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
def _attend_narrow(op: _Attend, task: _Task) -> None:
    size, offsets, scores = op.size, task.offsets, task.rest
    # Columns go over the rows in a few passes, and each pass prefetches its share of later rows.
    num_passes = (task.num_columns + MAX_VECTORS - 1) // MAX_VECTORS
    height = (task.num_columns + num_passes - 1) // num_passes
    share, pace = LANES * size // num_passes, (per_line(op.pool) + num_passes - 1) // num_passes
    for start in range(task.first_key, task.end_key, _NARROW_KEYS):
        count = min(_NARROW_KEYS, task.end_key - start)
        padded = (count + LANES - 1) // LANES * LANES
        _find_keys(op, task, start, count, padded)
        for key in range(padded):
            offsets[padded + key] = offsets[key] + op.block_size * size
        for key in range(0, 2 * padded, LANES):  # the keys, then the values
            for column in range(task.num_columns if key == padded else 0):
                seen = min(count, int(task.limits[column]) - (start - task.first_key))
                for hidden in range(max(seen, 0), padded):
                    scores[column * padded + hidden] = _NOTHING
                _soften_column(task, column, at(scores, column * padded), padded, size)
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


@subroutine
def _soften_panel(
    task: _Task, first: int, scores: Floats, count: int, sums: Floats, size: int
) -> None:
    """`_soften_column` for the PANEL columns from `first` on."""
    for half in range(0, PANEL, LANES):
        before = load(task.peaks, first + half)
        even, odd, mass = before, before, splat(0)
        for index in range(half, count * PANEL, 2 * PANEL):
            even = maximum(load(scores, index), even)
            odd = maximum(load(scores, index + PANEL), odd)
        peak = maximum(even, odd)
        for index in range(half, count * PANEL, PANEL):
            weights = exp(load(scores, index) - peak)
            store(scores, index, weights)
            mass = mass + weights
        fade = exp(before - peak)
        store(task.peaks, first + half, peak)
        store(task.masses, first + half, fma(load(task.masses, first + half), fade, mass))
        for index in range(half, size * PANEL, PANEL):
            store(sums, index, load(sums, index) * fade)


@subroutine
def _attend_wide(op: _Attend, task: _Task) -> None:
    size, keys = op.size, task.rest
    values, scores = at(keys, _WIDE_KEYS * size), at(keys, 2 * _WIDE_KEYS * size)
    for start in range(task.first_key, task.end_key, _WIDE_KEYS):
        count, done = min(_WIDE_KEYS, task.end_key - start), start - task.first_key
        padded = (count + DEPTH_STEP - 1) // DEPTH_STEP * DEPTH_STEP
        _find_keys(op, task, start, count, padded)
        for key in range(padded):
            source = at(op.pool, task.offsets[key])
            for index in range(0, size, LANES):
                store(keys, key * size + index, load(source, index))
                store(values, key * size + index, load(source, op.block_size * size + index))
        for first in range(0, task.num_columns, PANEL):
            low, high = load(task.limits, first), load(task.limits, first + LANES)
            most = int(lane_max(maximum(low, high))) - done
            least = int(-lane_max(maximum(splat(0) - low, splat(0) - high))) - done
            depth = min(padded, (most + DEPTH_STEP - 1) // DEPTH_STEP * DEPTH_STEP)
            if depth <= 0:
                continue
            sums = at(task.sums, first * size)
            multiply(scores, keys, size, at(task.queries, first * size), depth, size)
            for key in range(max(least, 0), depth):
                number, row = splat(done + key), at(scores, key * PANEL)
                store(row, 0, where_less(number, low, load(row, 0), splat(_NOTHING)))
                store(row, LANES, where_less(number, high, load(row, LANES), splat(_NOTHING)))
            _soften_panel(task, first, scores, depth, sums, size)
            add_transposed(sums, values, size, scores, size, depth)


@subroutine
def _place(column: int, size: int, step: int) -> int:
    """Where a column starts in scratch, when its elements are `step` apart."""
    return column // step * step * size + column % step


@subroutine
def _begin(op: _Attend, task: _Task, step: int) -> None:
    for column in range((task.num_columns + step - 1) // step * step):
        entry, head = divmod(min(column, task.num_columns - 1), op.group)
        row = task.rows[entry]
        source = at(op.queries, row * op.query_stride + (task.kv_head * op.group + head) * op.size)
        query = at(task.queries, _place(column, op.size, step))
        for index in range(op.size):
            query[index * step] = source[index]
        for index in range(0, op.size, LANES):
            store(task.sums, column * op.size + index, splat(0))
        task.peaks[column], task.masses[column] = _NOTHING, 0
        task.limits[column] = min(op.step[0].positions[row] + 1, task.end_key) - task.first_key


@subroutine
def _end(op: _Attend, out: _Output, task: _Task, targets: Ints, step: int) -> None:
    for column in range(task.num_columns):
        entry, head = divmod(column, op.group)
        row, head = targets[entry], task.kv_head * op.group + head
        sums = at(task.sums, _place(column, op.size, step))
        target = at(out.values, row * out.stride + head * op.head_size)
        scale = np.float32(1) / task.masses[column]
        for index in range(op.head_size):
            target[index] = sums[index * step] * scale
        if row != task.rows[entry]:
            log_sum = task.peaks[column] + math.log(task.masses[column])
            out.log_sums[row * out.num_heads + head] = log_sum


def _attend(arguments: Cell[_Arguments], thread: Floats) -> int:
    op, out = arguments[0].attend[0], arguments[0].output[0]
    step, scratch = op.step[0], scratch_of(thread)
    num_tasks = step.num_pieces * op.num_kv_heads
    while take_task(thread, num_tasks):
        number = task_of(thread)
        piece = at(step.pieces, number // op.num_kv_heads * 5)
        num_columns = piece[1] * op.group
        room = (num_columns + PANEL - 1) // PANEL * PANEL
        state = at(scratch, 2 * room * op.size)
        task = _Task(
            rows=at(step.rows, piece[0]),
            table=at(step.block_tables, piece[2] * step.table_width),
            kv_head=number % op.num_kv_heads,
            first_key=piece[3],
            end_key=piece[4],
            num_columns=num_columns,
            queries=scratch,
            sums=at(scratch, room * op.size),
            peaks=state,
            masses=at(state, room),
            limits=at(state, 2 * room),
            offsets=as_longs(at(state, 3 * room)),
            rest=at(state, 3 * room + 4 * _NARROW_KEYS),
        )
        is_wide = 4 * num_columns >= 3 * room
        _begin(op, task, PANEL if is_wide else 1)
        if is_wide:
            _attend_wide(op, task)
        else:
            _attend_narrow(op, task)
        _end(op, out, task, at(step.targets, piece[0]), PANEL if is_wide else 1)
    return num_tasks


def _merge(arguments: Cell[_Output], thread: Floats) -> int:
    out = arguments[0]
    step = out.step[0]
    while take_task(thread, step.num_merges):
        task = task_of(thread)
        row, first, count = (
            step.merges[3 * task],
            step.merges[3 * task + 1],
            step.merges[3 * task + 2],
        )
        for head in range(out.num_heads):
            log_sums = at(out.log_sums, first * out.num_heads + head)
            peak, mass = log_sums[0], np.float32(0)
            for part in range(count):
                peak = max(peak, log_sums[part * out.num_heads])
            for part in range(count):
                mass += math.exp(log_sums[part * out.num_heads] - peak)
            target = at(out.values, row * out.stride + head * out.head_size)
            for index in range(out.head_size):
                target[index] = 0
            for part in range(count):
                share = math.exp(log_sums[part * out.num_heads] - peak) / mass
                source = at(out.values, (first + part) * out.stride + head * out.head_size)
                for index in range(out.head_size):
                    target[index] += share * source[index]
    return step.num_merges

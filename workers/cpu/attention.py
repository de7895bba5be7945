"""Attention over the paged pool, with a running softmax, for prefill and decode.

A task is one piece and one key head. Its columns are the piece's rows times the query heads that
share that key head. Their number decides whether the wide or the narrow kernel takes it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.checkpoint.config import ModelConfig
from warmfleet.core.arrays import Floats, Ints
from warmfleet.workers.cpu.attention_narrow import NARROW_KEYS, attend_narrow
from warmfleet.workers.cpu.attention_plan import Pieces, Planner
from warmfleet.workers.cpu.attention_task import NOTHING, Layer, Task
from warmfleet.workers.cpu.attention_wide import WIDE_KEYS, attend_wide
from warmfleet.workers.cpu.machine import LANES, PANEL, round_up
from warmfleet.workers.cpu.memory import activations, aligned_zeros
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.simd import as_longs, at, fma, load, splat, store
from warmfleet.workers.cpu.tasks import scratch_of, subroutine, take_task, task_of


class _Output(NamedTuple):
    step: Cell[Pieces]
    values: Floats
    stride: int
    log_sums: Floats  # [rows, heads]
    num_heads: int
    head_size: int


class _Arguments(NamedTuple):
    attend: Cell[Layer]
    output: Cell[_Output]


class Attention:
    def __init__(
        self, config: ModelConfig, pool: NDArray[Any], planner: Planner, in_bfloat16: bool
    ) -> None:
        self._config, self._pool = config, pool
        self._in_pairs = in_bfloat16 and pool.shape[-1] % 32 == 0
        self._group, size = config.num_heads // config.num_kv_heads, pool.shape[-1]
        self.output = activations(planner.num_output_rows, config.num_heads * config.head_size)
        self._log_sums = aligned_zeros((planner.num_output_rows, config.num_heads))
        columns = round_up(planner.max_piece_rows * self._group, PANEL)
        rest = max(WIDE_KEYS * (2 * size + PANEL), NARROW_KEYS * columns)
        self.scratch_floats = columns * (2 * size + 3) + 4 * NARROW_KEYS + rest

    def calls(self, layer: int, step: Cell[Pieces], queries: Floats) -> list[KernelCall]:
        config, pool = self._config, self._pool
        attend = Layer(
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
            in_pairs=self._in_pairs,
        )
        stride = self.output.shape[1]
        out = _Output(step, self.output, stride, self._log_sums, config.num_heads, config.head_size)
        return [KernelCall(_attend, _Arguments(Cell(attend), Cell(out))), KernelCall(_merge, out)]


@subroutine
def _begin(op: Layer, task: Task, num_columns: int) -> None:
    """Columns past the task's own repeat its last."""
    for column in range(num_columns):
        entry, head = divmod(min(column, task.num_columns - 1), op.group)
        row = task.rows[entry]
        source = at(op.queries, row * op.query_stride + (task.kv_head * op.group + head) * op.size)
        for index in range(0, op.size, LANES):
            store(task.queries, column * op.size + index, load(source, index))
            store(task.sums, column * op.size + index, splat(0))
        task.peaks[column], task.masses[column] = NOTHING, 0
        task.limits[column] = min(op.step[0].positions[row] + 1, task.end_key) - task.first_key


@subroutine
def _end(op: Layer, out: _Output, task: Task, targets: Ints) -> None:
    for column in range(task.num_columns):
        entry, head = divmod(column, op.group)
        row, head = targets[entry], task.kv_head * op.group + head
        sums = at(task.sums, column * op.size)
        target = at(out.values, row * out.stride + head * op.head_size)
        scale = np.float32(1) / task.masses[column]
        whole = op.head_size // LANES * LANES
        for index in range(0, whole, LANES):
            store(target, index, load(sums, index) * splat(scale))
        for index in range(whole, op.head_size):
            target[index] = sums[index] * scale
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
        task = Task(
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
            rest=at(state, 3 * room + 4 * NARROW_KEYS),
        )
        is_wide = 4 * num_columns >= 3 * room
        _begin(op, task, room if is_wide else num_columns)
        if is_wide:
            attend_wide(op, task)
        else:
            attend_narrow(op, task)
        _end(op, out, task, at(step.targets, piece[0]))
    return num_tasks


@subroutine
def _merge_head(out: _Output, row: int, head: int, first: int, count: int, shares: Floats) -> None:
    log_sums = at(out.log_sums, first * out.num_heads + head)
    peak, mass = log_sums[0], np.float32(0)
    for part in range(count):
        peak = max(peak, log_sums[part * out.num_heads])
    for part in range(count):
        shares[part] = math.exp(log_sums[part * out.num_heads] - peak)
        mass += shares[part]
    parts = at(out.values, first * out.stride + head * out.head_size)
    target = at(out.values, row * out.stride + head * out.head_size)
    # A last vector may run into the next head, which is merged next, or into the row's padding.
    for index in range(0, out.head_size, LANES):
        total = splat(0)
        for part in range(count):
            total = fma(load(parts, part * out.stride + index), splat(shares[part]), total)
        store(target, index, total * splat(1 / mass))


def _merge(arguments: Cell[_Output], thread: Floats) -> int:
    out = arguments[0]
    step = out.step[0]
    while take_task(thread, step.num_merges):
        merge = at(step.merges, 3 * task_of(thread))
        for head in range(out.num_heads):
            _merge_head(out, merge[0], head, merge[1], merge[2], scratch_of(thread))
    return step.num_merges

"""Attention over the paged pool, with a running softmax, for prefill and decode.

A task is one piece and one key head. Its columns are the piece's rows times the query heads that
share that key head. Their number decides whether the wide or the narrow kernel takes it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.models.builder import AttentionSpec
from warmfleet.models.config import AttentionShape
from warmfleet.models.layout import KvPlace
from warmfleet.workers.cpu.attention_narrow import NARROW_KEYS, attend_narrow
from warmfleet.workers.cpu.attention_plan import NO_PIECES, Pieces, Planner
from warmfleet.workers.cpu.attention_task import MASKED, Heads, Layer, Task
from warmfleet.workers.cpu.attention_wide import WIDE_KEYS, attend_wide
from warmfleet.workers.cpu.machine import LANES, PANEL, activations, aligned_zeros, round_up
from warmfleet.workers.cpu.program import Cell, KernelCall, Threads
from warmfleet.workers.cpu.rotary import Rotary
from warmfleet.workers.cpu.rowwise import Elementwise, ReplacedNorm, elementwise
from warmfleet.workers.cpu.simd import as_longs, at, fma, load, splat, store
from warmfleet.workers.cpu.sizing import stored_head_size
from warmfleet.workers.cpu.tasks import scratch_of, subroutine, take_task, task_of
from warmfleet.workers.runner.plan import StepPlan


class _Output(NamedTuple):
    """Says where attention's results go, and is the argument of `_merge`."""

    step: Cell[Pieces]
    values: Floats  # [rows, heads * head_size]
    stride: int
    log_sums: Floats  # [rows, heads]
    num_heads: int
    head_size: int


class _Arguments(NamedTuple):
    """Holds the arguments of `_attend`."""

    attend: Cell[Layer]
    output: Cell[_Output]


class Attention:
    """Makes the calls of the attention layers of one shape. `pool` is [blocks, items]."""

    def __init__(
        self,
        shape: AttentionShape,
        eps: float,
        pool: NDArray[Any],
        block_size: int,
        max_num_rows: int,
        threads: Threads,
        in_bfloat16: bool,
    ) -> None:
        self._shape = shape
        self._pool = pool
        self._block_size = block_size
        self._max_num_rows = max_num_rows
        is_whole_lines = stored_head_size(shape) % 32 == 0
        self._in_pairs = in_bfloat16 and pool.dtype == np.uint16 and is_whole_lines
        self._rotary = Rotary(shape, eps, max_num_rows)
        self._planner = Planner(shape, block_size, max_num_rows, threads)
        num_output_rows = self._planner.num_output_rows
        self.output = activations(num_output_rows, shape.num_heads * shape.head_size)
        self._log_sums = aligned_zeros((num_output_rows, shape.num_heads))
        # What changes at each step. Layers differ in their block table (`KvPlace.column`), and the
        # last one also in that only the wanted rows attend.
        self._kv_slots: dict[int | None, Longs] = {}  # by table
        self._pieces: dict[bool, dict[int | None, Cell[Pieces]]] = {}  # by `only_wanted`, table

    def prepare(self, plan: StepPlan, wanted: Ints) -> None:
        """Gives the calls of all layers the step's positions, slots and pieces."""
        self._rotary.prepare(plan.positions)
        views = {}
        for table, kv_slots in self._kv_slots.items():
            views[table] = plan if table is None else plan.for_column(table, self._block_size)
            kv_slots[: len(plan.positions)] = views[table].kv_slots

        # The views differ only in their blocks, so any one of them can be planned for all.
        first = next(iter(views.values()))
        shared = self._planner.find_shared(first)
        planned: dict[int, Pieces] = {}  # by the number of rows; in a decode, all rows are wanted
        for only_wanted, cells in self._pieces.items():
            rows = wanted if only_wanted else np.arange(len(plan.positions), dtype=np.int32)
            if len(rows) not in planned:
                planned[len(rows)] = self._planner.plan(first, rows, shared)
            for table, cell in cells.items():
                block_tables = np.ascontiguousarray(views[table].block_tables, np.int32)
                cell.set(planned[len(rows)]._replace(block_tables=block_tables))

    def calls(
        self,
        spec: AttentionSpec,
        place: KvPlace,
        num_rows: Longs,
        qkv: Floats,
        only_wanted: bool,
        replaced_norms: Sequence[Cell[ReplacedNorm]] = (),
    ) -> list[KernelCall]:
        """Returns one layer's calls, which store its keys and values and fill `output`.

        `replaced_norms` go with the spec's `head_norms`.
        """
        shape = self._shape
        heads = Heads(self._pool, place.offset // self._pool.itemsize, self._block_size)
        kv_slots = self._kv_slots.setdefault(place.column, np.zeros(self._max_num_rows, np.int64))
        step = self._pieces.setdefault(only_wanted, {}).setdefault(place.column, Cell(NO_PIECES))
        layer = self._describe_layer(spec, heads, step)
        out = _Output(
            step=step,
            values=self.output,
            stride=self.output.shape[1],
            log_sums=self._log_sums,
            num_heads=shape.num_heads,
            head_size=shape.head_size,
        )
        calls = [
            self._rotary.call(spec, num_rows, qkv, heads, kv_slots, replaced_norms),
            KernelCall(_attend, _Arguments(Cell(layer), Cell(out)), self._scratch_floats(layer)),
            KernelCall(_merge, out, self._planner.num_output_rows),
        ]
        if spec.is_gated:
            width = shape.num_heads * shape.head_size
            key_width = shape.num_kv_heads * shape.head_size if spec.shape.kv_layer is None else 0
            gates = qkv[:, width + 2 * key_width :]
            calls.append(elementwise(num_rows, Elementwise.GATE, self.output, width, gates))
        return calls

    def _describe_layer(self, spec: AttentionSpec, heads: Heads, step: Cell[Pieces]) -> Layer:
        shape = self._shape
        queries = self._rotary.queries
        sinks = np.full(shape.num_heads, MASKED) if spec.sinks is None else spec.sinks
        return Layer(
            step=step,
            queries=queries,
            query_stride=queries.shape[1],
            pool=heads.pool,
            layer_start=heads.start,
            block_stride=heads.pool.shape[1],
            block_size=heads.block_size,
            num_kv_heads=shape.num_kv_heads,
            group=shape.num_heads // shape.num_kv_heads,
            head_size=shape.head_size,
            size=stored_head_size(shape),
            in_pairs=self._in_pairs,
            window=self._planner.window,
            cap=float(shape.soft_cap),
            sinks=sinks.astype(np.float32),
        )

    def _scratch_floats(self, layer: Layer) -> int:
        """Returns the size of the largest `Task`, as `_attend` lays it out."""
        columns = round_up(self._planner.max_piece_rows * layer.group, PANEL)
        rest = max(WIDE_KEYS * (2 * layer.size + PANEL), NARROW_KEYS * columns)
        return columns * (2 * layer.size + 4) + 4 * NARROW_KEYS + rest


@subroutine
def _begin(op: Layer, task: Task, num_columns: int) -> None:
    """Loads the task's queries and starts its softmax. Columns past its own repeat its last."""
    for column in range(num_columns):
        entry, head = divmod(min(column, task.num_columns - 1), op.group)
        row = task.rows[entry]
        head += task.kv_head * op.group
        source = at(op.queries, row * op.query_stride + head * op.size)
        for index in range(0, op.size, LANES):
            store(task.queries, column * op.size + index, load(source, index))
            store(task.sums, column * op.size + index, splat(0))
        end = op.step[0].positions[row] + 1
        # Of a row's pieces, the one with its own key has the sink. A peak of MASKED fades to 0.
        task.peaks[column] = op.sinks[head] if end <= task.end_key else MASKED
        task.masses[column] = 1
        task.floors[column] = max(end - op.window - task.first_key, 0)
        task.limits[column] = min(end, task.end_key) - task.first_key


@subroutine
def _end(op: Layer, out: _Output, task: Task, targets: Ints) -> None:
    """Divides each column's sums by its mass, and writes them to its row of the output."""
    for column in range(task.num_columns):
        entry, head = divmod(column, op.group)
        row = targets[entry]
        head = task.kv_head * op.group + head
        sums = at(task.sums, column * op.size)
        target = at(out.values, row * out.stride + head * op.head_size)
        scale = np.float32(1) / task.masses[column]
        whole = op.head_size // LANES * LANES
        for index in range(0, whole, LANES):
            store(target, index, load(sums, index) * splat(scale))
        for index in range(whole, op.head_size):
            target[index] = sums[index] * scale
        if row != task.rows[entry]:  # It is a partial result, which `_merge` must weigh.
            log_sum = task.peaks[column] + math.log(task.masses[column])
            out.log_sums[row * out.num_heads + head] = log_sum


def _attend(arguments: Cell[_Arguments], thread: Floats) -> int:
    """Runs attention. A task is one piece and one key head."""
    op = arguments[0].attend[0]
    out = arguments[0].output[0]
    step = op.step[0]
    scratch = scratch_of(thread)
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
            floors=at(state, 2 * room),
            limits=at(state, 3 * room),
            offsets=as_longs(at(state, 4 * room)),
            rest=at(state, 4 * room + 4 * NARROW_KEYS),
        )
        # The wide kernel computes whole panels, which pays if they are three quarters full.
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
    """Averages one head's `count` partial results from row `first` on, by their masses."""
    log_sums = at(out.log_sums, first * out.num_heads + head)
    peak = log_sums[0]
    mass = np.float32(0)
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
    """Merges partial results. A task is one row that was in several pieces."""
    out = arguments[0]
    step = out.step[0]
    while take_task(thread, step.num_merges):
        merge = at(step.merges, 3 * task_of(thread))
        for head in range(out.num_heads):
            _merge_head(out, merge[0], head, merge[1], merge[2], scratch_of(thread))
    return step.num_merges

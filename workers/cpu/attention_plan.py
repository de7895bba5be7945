"""Cuts a step's attention into pieces that threads can take in any order.

A piece is some query rows and a range of one sequence's keys. A row whose keys are spread over
several pieces (a shared prefix and its own tail, or parts of a long context) gets a partial result
from each, and these are merged by their log-sum-exp.
"""

import collections
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import BlockIds, Floats, Ints, Longs
from warmfleet.models.config import AttentionShape
from warmfleet.workers.cpu.machine import PANEL
from warmfleet.workers.cpu.program import Cell, Threads
from warmfleet.workers.cpu.simd import at, per_line, prefetch
from warmfleet.workers.cpu.tasks import subroutine
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.runner.prefixes import SharedSpans, find_shared_spans

_PIECE_COLUMNS = 192  # query rows times the heads of a key head
_TASKS_PER_THREAD = 4
_MIN_SPLIT_KEYS = 128
_MIN_SHARED_KEYS = 32
_FEW_ROWS = 16  # of a sequence that decodes, with its drafts
_NO_WINDOW = 2**40


class Pieces(NamedTuple):
    block_tables: BlockIds
    table_width: int
    positions: Ints
    pieces: Ints  # [pieces, 5]: first entry, number of entries, sequence, first key, end of keys
    num_pieces: int
    rows: Ints  # [entries]: the query
    targets: Ints  # [entries]: the row of the output; partial results lie past the step's rows
    merges: Ints  # [merges, 3]: row, first partial result, number of them
    num_merges: int


_NONE = np.zeros(0, np.int32)
NO_PIECES = Pieces(_NONE, 0, _NONE, _NONE, 0, _NONE, _NONE, _NONE, 0)


class Planner:
    """For the layers of one shape. With a window, a plan is one from `StepPlan.for_lane`."""

    def __init__(
        self, shape: AttentionShape, block_size: int, max_num_rows: int, threads: Threads
    ) -> None:
        self._block_size, self._max_num_rows = block_size, max_num_rows
        self._threads, self._num_kv_heads = threads, shape.num_kv_heads
        self.window = shape.window or _NO_WINDOW
        group = shape.num_heads // shape.num_kv_heads
        self.max_piece_rows = max(PANEL, _PIECE_COLUMNS // group // PANEL * PANEL)
        enough = self._enough_pieces(threads.max_threads)
        self.num_output_rows = 3 * max_num_rows + 2 * enough * (_FEW_ROWS + self.max_piece_rows)

    def _enough_pieces(self, num_threads: int) -> int:
        num_tasks = _TASKS_PER_THREAD * min(num_threads, self._threads.max_threads)
        return -(-num_tasks // self._num_kv_heads) if num_threads > 1 else 1

    def find_shared(self, plan: StepPlan) -> SharedSpans:
        """Not of a long prefill, which has enough queries of its own for each key read.

        Windows start at different keys, so they share none.
        """
        return find_shared_spans(
            plan,
            self._block_size,
            min_keys=_MIN_SHARED_KEYS,
            max_query_len=_FEW_ROWS if self.window == _NO_WINDOW else 0,
            max_tokens=self._max_num_rows,
        )

    def plan(self, plan: StepPlan, wanted: Ints, shared: SharedSpans) -> Pieces:
        """Pieces for the rows `wanted`, which ascend."""
        bounds = np.searchsorted(wanted, plan.query_starts).tolist()
        all_rows, positions = wanted.tolist(), plan.positions.tolist()
        rows_of = [all_rows[start:stop] for start, stop in itertools.pairwise(bounds)]
        enough = self._enough_pieces(self._threads.num_threads)
        height = len(wanted) // enough // PANEL * PANEL
        height = min(max(height, PANEL), self.max_piece_rows)
        spans: list[tuple[list[int], int, int, int]] = []  # rows, sequence, first key, end of keys
        for start, stop, first_block, end_block in shared.spans.tolist():
            members = shared.order[start:stop].tolist()
            runs = _runs([row for member in members for row in rows_of[member]], height)
            max_parts = -(-enough // (len(shared.spans) * len(runs) or 1))
            cuts = _cuts(first_block * self._block_size, end_block * self._block_size, max_parts)
            spans += [(run, members[0], *keys) for run in runs for keys in cuts]
        first_keys = (shared.first_own_blocks * self._block_size).tolist()
        max_parts = -(-enough // len(rows_of))
        for sequence, (rows, first_own) in enumerate(zip(rows_of, first_keys, strict=True)):
            for run in _runs(rows, height):
                first = max(first_own, positions[run[0]] + 1 - self.window)
                end = positions[run[-1]] + 1
                cuts = _cuts(first, end, max_parts if len(rows) <= _FEW_ROWS else 1)
                spans += [(run, sequence, *keys) for keys in cuts]
        return self._flatten(plan, spans)

    def _flatten(self, plan: StepPlan, spans: list[tuple[list[int], int, int, int]]) -> Pieces:
        pieces = []
        rows: list[int] = []
        for run, sequence, first_key, end_key in spans:
            pieces.append((len(rows), len(run), sequence, first_key, end_key))
            rows += run
        num_parts = collections.Counter(rows)
        merges, next_part, end = [], {}, self._max_num_rows
        for row, count in num_parts.items():
            if count > 1:
                merges.append((row, end, count))
                next_part[row] = itertools.count(end)
                end += count
        assert end <= self.num_output_rows
        targets = [next(next_part[row]) if row in next_part else row for row in rows]
        return Pieces(
            block_tables=np.ascontiguousarray(plan.block_tables, np.int32),
            table_width=plan.block_tables.shape[1],
            positions=np.ascontiguousarray(plan.positions, np.int32),
            pieces=np.array(pieces, np.int32),
            num_pieces=len(pieces),
            rows=np.array(rows, np.int32),
            targets=np.array(targets, np.int32),
            merges=np.array(merges, np.int32),
            num_merges=len(merges),
        )


def _runs(rows: list[int], height: int) -> list[list[int]]:
    return [rows[start : start + height] for start in range(0, len(rows), height)]


def _cuts(first_key: int, end_key: int, max_parts: int) -> list[tuple[int, int]]:
    num_keys = end_key - first_key
    if (parts := min(max_parts, num_keys // _MIN_SPLIT_KEYS)) <= 1:
        return [(first_key, end_key)]
    return list(itertools.pairwise(first_key + num_keys * i // parts for i in range(parts + 1)))


# What the attention kernels are given: one piece of a step, for one key head.

NOTHING = -1e30  # the score of a masked key; finite, so that differences are never NaN


class Heads(NamedTuple):
    """Where a layer's [key heads, 2, block size, stored head size] lie in each block."""

    pool: NDArray[Any]  # [blocks, items]
    start: int
    block_size: int


class Layer(NamedTuple):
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
    in_pairs: int  # whether wide tasks multiply bfloat16
    window: int  # the most keys that a query sees
    cap: float  # of scores; 0 for none
    sinks: Floats  # [heads]: the score of a key with no value


class Task(NamedTuple):
    rows: Ints
    table: Ints
    kv_head: int
    first_key: int
    end_key: int
    num_columns: int
    # Scratch. `queries` and `sums` start and end as [columns, size].
    queries: Floats
    sums: Floats
    peaks: Floats  # the highest score so far
    masses: Floats  # the sum of exp(score - peak)
    floors: Floats  # a column sees the keys from its floor to its limit, counted from `first_key`
    limits: Floats
    offsets: Longs
    rest: Floats


@subroutine
def find_keys(op: Layer, task: Task, start: int, count: int, padded: int) -> None:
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
def prefetch_token(op: Layer, offset: int) -> None:
    """The key that `find_keys` put at `offset`, and its value."""
    for index in range(offset, offset + op.size, per_line(op.pool)):
        prefetch(at(op.pool, index))
        prefetch(at(op.pool, index + op.block_size * op.size))

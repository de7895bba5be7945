"""Cuts a step's attention into pieces that threads can take in any order.

A piece is some query rows and a range of one sequence's keys. A row whose keys are spread over
several pieces (a shared prefix and its own tail, or parts of a long context) gets a partial result
from each, and these are merged by their log-sum-exp. Two sequences that decode at positions 70 and
99, and share their first 64 tokens, make three pieces:

    rows 0 and 1, keys 0 to 63      the prefix is read once
    row 0,        keys 64 to 70
    row 1,        keys 64 to 99
"""

import collections
import itertools
from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import BlockIds, Ints
from warmfleet.models.config import AttentionShape
from warmfleet.workers.cpu.machine import PANEL
from warmfleet.workers.cpu.program import Threads
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.runner.prefixes import SharedSpans, find_shared_spans

_PIECE_COLUMNS = 192  # query rows times the heads of a key head
_TASKS_PER_THREAD = 4
_MIN_SPLIT_KEYS = 128
_MIN_SHARED_KEYS = 32
_FEW_ROWS = 16  # of a sequence that decodes, with its drafts
_NO_WINDOW = 2**40

# A piece while it is planned: rows, sequence, first key, end of keys. A step makes many of these.
_Span = tuple[list[int], int, int, int]


class Pieces(NamedTuple):
    """Lists a step's pieces for the kernels. An entry is one row in one piece."""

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
NO_PIECES = Pieces(
    block_tables=_NONE,
    table_width=0,
    positions=_NONE,
    pieces=_NONE,
    num_pieces=0,
    rows=_NONE,
    targets=_NONE,
    merges=_NONE,
    num_merges=0,
)


class Planner:
    """Plans for the layers of one shape. With a window, give it `StepPlan.for_column`."""

    def __init__(
        self, shape: AttentionShape, block_size: int, max_num_rows: int, threads: Threads
    ) -> None:
        self._block_size = block_size
        self._max_num_rows = max_num_rows
        self._threads = threads
        self._num_kv_heads = shape.num_kv_heads
        self.window = shape.window or _NO_WINDOW
        group = shape.num_heads // shape.num_kv_heads
        self.max_piece_rows = max(PANEL, _PIECE_COLUMNS // group // PANEL * PANEL)
        enough = self._enough_pieces(threads.max_threads)
        # The step's own rows, and then room for as many partial results as a plan can have.
        self.num_output_rows = 3 * max_num_rows + 2 * enough * (_FEW_ROWS + self.max_piece_rows)

    def _enough_pieces(self, num_threads: int) -> int:
        """Returns how many pieces give each thread a few tasks."""
        num_tasks = _TASKS_PER_THREAD * min(num_threads, self._threads.max_threads)
        return -(-num_tasks // self._num_kv_heads) if num_threads > 1 else 1

    def find_shared(self, plan: StepPlan) -> SharedSpans:
        """Finds the prefixes that several sequences should read together.

        A long prefill takes no part, since it has enough queries of its own for each key read.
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
        """Cuts the attention of the rows `wanted`, which ascend, into enough pieces."""
        bounds = np.searchsorted(wanted, plan.query_starts).tolist()
        all_rows = wanted.tolist()
        rows_of = [all_rows[start:stop] for start, stop in itertools.pairwise(bounds)]
        enough = self._enough_pieces(self._threads.num_threads)
        height = len(wanted) // enough // PANEL * PANEL  # the most rows in a piece
        height = min(max(height, PANEL), self.max_piece_rows)
        spans = self._shared_spans(shared, rows_of, height, enough)
        spans += self._own_spans(plan, shared, rows_of, height, enough)
        return self._flatten(plan, spans)

    def _shared_spans(
        self, shared: SharedSpans, rows_of: list[list[int]], height: int, enough: int
    ) -> list[_Span]:
        """Returns the pieces in which the rows of several sequences read a prefix together."""
        spans: list[_Span] = []
        for start, stop, first_block, end_block in shared.spans.tolist():
            members = shared.order[start:stop].tolist()
            runs = _runs([row for member in members for row in rows_of[member]], height)
            max_parts = -(-enough // max(1, len(shared.spans) * len(runs)))
            cuts = _cuts(first_block * self._block_size, end_block * self._block_size, max_parts)
            spans += [(run, members[0], *keys) for run in runs for keys in cuts]
        return spans

    def _own_spans(
        self,
        plan: StepPlan,
        shared: SharedSpans,
        rows_of: list[list[int]],
        height: int,
        enough: int,
    ) -> list[_Span]:
        """Returns the pieces in which each sequence reads the keys that it shares with none."""
        spans: list[_Span] = []
        positions = plan.positions.tolist()
        first_keys = (shared.first_own_blocks * self._block_size).tolist()
        max_parts = -(-enough // len(rows_of))
        for sequence, (rows, first_own) in enumerate(zip(rows_of, first_keys, strict=True)):
            for run in _runs(rows, height):
                first = max(first_own, positions[run[0]] + 1 - self.window)
                end = positions[run[-1]] + 1
                # A prefill's rows already make several pieces, so only a decode's keys are cut.
                cuts = _cuts(first, end, max_parts if len(rows) <= _FEW_ROWS else 1)
                spans += [(run, sequence, *keys) for keys in cuts]
        return spans

    def _flatten(self, plan: StepPlan, spans: list[_Span]) -> Pieces:
        """Turns the pieces into the arrays that the kernels read."""
        pieces = []
        rows: list[int] = []
        for run, sequence, first_key, end_key in spans:
            pieces.append((len(rows), len(run), sequence, first_key, end_key))
            rows += run

        # A row that is in several pieces gets a spare output row for each, to be merged later.
        merges = []
        next_part = {}
        end = self._max_num_rows
        for row, count in collections.Counter(rows).items():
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
    """Splits the rows into runs of at most `height`."""
    return [rows[start : start + height] for start in range(0, len(rows), height)]


def _cuts(first_key: int, end_key: int, max_parts: int) -> list[tuple[int, int]]:
    """Splits a range of keys into at most `max_parts` even ranges, none of them short."""
    num_keys = end_key - first_key
    parts = min(max_parts, num_keys // _MIN_SPLIT_KEYS)
    if parts <= 1:
        return [(first_key, end_key)]
    return list(itertools.pairwise(first_key + num_keys * i // parts for i in range(parts + 1)))

"""Cuts a step's attention into pieces that threads can take in any order.

How a query's keys are grouped decides the rounding of its result, so that is fixed by position:

- A *round* is ROUND_KEYS keys, and is one update of a running softmax.
- A *part* is PART_KEYS keys. Each has a running softmax of its own, and these are merged in order.

A plan is free in all else. A *piece* is some query rows, with a list of *reads* that take each row
through its keys in order. Two sequences that decode at positions 140 and 199, and share their first
80 tokens, make one piece of three reads:

    rows 0 and 1, keys 0 to 63      whole rounds of the prefix are read once
    row 0,        keys 64 to 140
    row 1,        keys 64 to 199

A piece that would keep one thread busy for too long is split into its parts. Each then leaves a
partial result, and a second kernel merges those just as one piece would have.
"""

import bisect
import itertools
from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import BlockIds, Ints
from warmfleet.models.config import AttentionShape
from warmfleet.workers.cpu.program import Threads
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.runner.prefixes import SharedSpans, find_shared_spans
from warmfleet.workers.runner.visibility import visible_keys

# Changing either of these changes the bits of every answer.
ROUND_KEYS = 64
PART_KEYS = 4 * ROUND_KEYS

NO_PARTIAL = -1
_MIN_PIECE_COLUMNS = 48  # query rows times the heads of a key head
_MAX_PIECE_COLUMNS = 192
_LOADING_COLUMNS = 16  # Loading a key takes about as long as attending so many columns to it.
_TASKS_PER_THREAD = 4
_FEW_ROWS = 16  # of a sequence that decodes, with its drafts


class Read(NamedTuple):
    """Attends consecutive entries to a range of keys. An entry is an index into `Pieces.rows`."""

    first_entry: int
    end_entry: int
    table: int  # where in `Pieces.block_tables` the block of position 0 is, or would be
    first_key: int
    end_key: int


class Piece(NamedTuple):
    """Names the entries and the reads of one piece."""

    first_entry: int
    end_entry: int
    first_read: int
    end_read: int
    first_partial: int  # where its entries' partial results go, or NO_PARTIAL
    has_sinks: int  # Of the pieces that a row is in, only the first has.


class Merge(NamedTuple):
    """Names the partial results of one row, which are `stride` apart."""

    row: int
    first_partial: int
    num_partials: int
    stride: int


class Pieces(NamedTuple):
    """Lists a step's pieces for the kernels. Each table has the fields of its class as columns."""

    block_tables: BlockIds
    first_seen: Ints  # by row, as in `VisibleKeys`
    last_seen: Ints
    rows: Ints  # [entries]: the step's rows, with those that share a prefix next to each other
    reads: Ints
    num_reads: int
    pieces: Ints
    num_pieces: int
    merges: Ints
    num_merges: int


_NONE = np.zeros(0, np.int32)
NO_PIECES = Pieces(
    block_tables=_NONE,
    first_seen=_NONE,
    last_seen=_NONE,
    rows=_NONE,
    reads=_NONE,
    num_reads=0,
    pieces=_NONE,
    num_pieces=0,
    merges=_NONE,
    num_merges=0,
)


class Planner:
    """Plans for the layers of one shape."""

    def __init__(
        self, shape: AttentionShape, block_size: int, max_num_rows: int, threads: Threads
    ) -> None:
        self._block_size = block_size
        self._max_num_rows = max_num_rows
        self._threads = threads
        self._num_kv_heads = shape.num_kv_heads
        self._group = shape.num_heads // shape.num_kv_heads
        self._shape = shape
        # One row of latent attention may have more columns than a core's cache has room for.
        least_rows = 1 if shape.latent else 2 * _FEW_ROWS
        self.max_piece_rows = max(_MAX_PIECE_COLUMNS // self._group, least_rows)
        self.max_partials = max_num_rows

    def find_shared(self, plan: StepPlan) -> SharedSpans | None:
        """Finds the prefixes that several sequences should read together.

        A long prefill takes no part, since it has enough queries of its own for each key read.
        Windows start at different keys, so they share none.
        """
        if self._shape.window or len(plan.context_lens) == 1:
            return None
        return find_shared_spans(
            plan,
            self._block_size,
            min_keys=ROUND_KEYS,
            max_query_len=_FEW_ROWS,
            max_tokens=self._max_num_rows,
        )

    def plan(self, plan: StepPlan, wanted: Ints, shared: SharedSpans | None) -> Pieces:
        """Plans the attention of the rows `wanted`, which ascend. It sets no block tables."""
        count = len(plan.context_lens)
        if shared is None:
            shared = SharedSpans(np.arange(count, dtype=np.int32), _NONE, np.zeros(count, np.int32))
        bounds = np.searchsorted(wanted, plan.query_starts).tolist()
        all_rows = wanted.tolist()
        rows: list[int] = []
        starts = [0]  # the first entry of each sequence in `shared.order`
        for sequence in shared.order.tolist():
            rows += all_rows[bounds[sequence] : bounds[sequence + 1]]
            starts.append(len(rows))

        reads = self._whole_reads(plan, shared, starts)
        cuts = self._cut_entries(shared, starts)
        visible = visible_keys(plan, self._shape)
        first_seen = visible.first[rows].tolist()
        last_seen = visible.last[rows].tolist()
        reads_by_piece: list[list[Read]] = [[] for _ in cuts[1:]]
        for read in reads:
            for piece in range(bisect.bisect_right(cuts, read.first_entry) - 1, len(cuts) - 1):
                first = max(read.first_entry, cuts[piece])
                end = min(read.end_entry, cuts[piece + 1])
                if first >= end:
                    break
                # Leave out the keys that are before every row's window, or in every row's future.
                first_key = max(read.first_key, first_seen[first])
                end_key = min(read.end_key, last_seen[end - 1] + 1)
                reads_by_piece[piece].append(Read(first, end, read.table, first_key, end_key))
        return self._flatten(rows, cuts, reads_by_piece)._replace(
            first_seen=np.ascontiguousarray(visible.first, np.int32),
            last_seen=np.ascontiguousarray(visible.last, np.int32),
        )

    def _enough_pieces(self) -> int:
        """Returns how many pieces give each thread a few tasks."""
        num_threads = self._threads.num_threads
        return -(-_TASKS_PER_THREAD * num_threads // self._num_kv_heads) if num_threads > 1 else 1

    def _whole_reads(self, plan: StepPlan, shared: SharedSpans, starts: list[int]) -> list[Read]:
        """Returns a read for each shared span, outer ones first, then one for each sequence."""
        tables = self._table_starts(plan)[shared.order].tolist()

        def round_start(block: int) -> int:
            return block * self._block_size // ROUND_KEYS * ROUND_KEYS

        reads = [
            Read(starts[first], starts[end], tables[first], round_start(low), round_start(high))
            for first, end, low, high in shared.spans.tolist()
        ]
        first_blocks = shared.first_own_blocks[shared.order].tolist()
        lengths = plan.context_lens[shared.order].tolist()
        for place, (block, length) in enumerate(zip(first_blocks, lengths, strict=True)):
            first_key = round_start(block)
            reads.append(Read(starts[place], starts[place + 1], tables[place], first_key, length))
        return reads

    def _table_starts(self, plan: StepPlan) -> Ints:
        """Returns `Read.table` for each sequence. A window's table lacks its first blocks."""
        sequences = np.arange(len(plan.context_lens), dtype=np.int32)
        if not self._shape.window:
            return sequences * np.int32(plan.block_tables.shape[1])
        assert plan.windows is not None
        return sequences * np.int32(plan.windows.block_tables.shape[2]) - plan.windows.first_blocks

    def _cut_entries(self, shared: SharedSpans, starts: list[int]) -> list[int]:
        """Returns the first entry of each piece, and then the number of entries.

        Sequences go into one piece only if they share a span.
        """
        height = max(-(-starts[-1] // self._enough_pieces()), _MIN_PIECE_COLUMNS // self._group)
        height = min(max(height, 1), self.max_piece_rows)
        is_boundary = np.ones(len(starts), bool)
        for first, end, _, _ in shared.spans.tolist():
            is_boundary[first + 1 : end] = False
        cuts = [0]
        for first, end in itertools.pairwise(itertools.compress(starts, is_boundary)):
            count = -(-(end - first) // height)
            cuts += [first + (end - first) * (index + 1) // count for index in range(count)]
        return cuts

    def _flatten(
        self, rows: list[int], cuts: list[int], reads_by_piece: list[list[Read]]
    ) -> Pieces:
        """Splits the pieces that are too long, and makes the arrays that the kernels read."""
        costs = [sum(map(self._cost, reads)) for reads in reads_by_piece]
        most_cost = 2 * sum(costs) / self._enough_pieces()
        all_reads: list[Read] = []
        pieces = []
        merges = []
        num_partials = 0
        for index, reads in enumerate(reads_by_piece):
            first = cuts[index]
            end = cuts[index + 1]
            height = end - first
            splits = [reads]
            if costs[index] > most_cost:
                splits = _split_into_parts(reads, (self.max_partials - num_partials) // height)
            is_split = len(splits) > 1
            for entry in range(height if is_split else 0):
                merges.append(Merge(rows[first + entry], num_partials + entry, len(splits), height))
            for number, split in enumerate(splits):
                first_read = len(all_reads)
                all_reads += split
                partial = num_partials if is_split else NO_PARTIAL
                pieces.append(Piece(first, end, first_read, len(all_reads), partial, number == 0))
                num_partials += height * is_split
        return NO_PIECES._replace(
            rows=np.array(rows, np.int32),
            reads=np.array(all_reads, np.int32),
            num_reads=len(all_reads),
            pieces=np.array(pieces, np.int32),
            num_pieces=len(pieces),
            merges=np.array(merges, np.int32),
            num_merges=len(merges),
        )

    def _cost(self, read: Read) -> int:
        """Estimates a read's time, in products of one column and one key."""
        num_columns = (read.end_entry - read.first_entry) * self._group
        return (num_columns + _LOADING_COLUMNS) * (read.end_key - read.first_key)


def _split_into_parts(reads: list[Read], most: int) -> list[list[Read]]:
    """Splits a piece's reads into at most `most` lists, each for one part.

    Only the first list may have several parts, since merging goes from left to right.
    """
    end_part = -(-max(read.end_key for read in reads) // PART_KEYS)
    first_part = max(min(read.first_key for read in reads) // PART_KEYS, end_part - most)
    cuts = [0, *(part * PART_KEYS for part in range(first_part + 1, end_part))]
    return [
        [
            Read(first, end, table, max(first_key, low), min(end_key, high))
            for first, end, table, first_key, end_key in reads
            if first_key < high and end_key > low
        ]
        for low, high in itertools.pairwise([*cuts, end_part * PART_KEYS])
    ]

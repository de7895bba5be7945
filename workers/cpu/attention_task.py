"""The kernels of attention. Prefill and decode take the same path, whatever their number of rows.

A task is one piece and one key head. Its columns are the piece's rows times the query heads that
share that key head. For each round of keys it loads keys and values as panels, and then the matrix
kernel computes both products. So each score sums over a head in order, and each result over the
keys in order. Scores and sums are always float32.
"""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.workers.cpu.attention_keys import (
    Heads,
    Upcoming,
    find_keys,
    load_keys,
    load_values,
    prefetch_some,
    start_prefetching,
)
from warmfleet.workers.cpu.attention_plan import (
    NO_PARTIAL,
    PART_KEYS,
    ROUND_KEYS,
    Merge,
    Piece,
    Pieces,
    Read,
)
from warmfleet.workers.cpu.machine import DEPTH_STEP, LANES, PANEL, round_up
from warmfleet.workers.cpu.program import Cell
from warmfleet.workers.cpu.simd import as_longs, at, load, per_line, soft_cap, store, typed_like
from warmfleet.workers.cpu.softmax import (
    NO_PEAK,
    SUMS,
    clear,
    finish,
    mask,
    merge,
    next_peak,
    weigh,
)
from warmfleet.workers.cpu.tasks import inlined, scratch_of, subroutine, take_task, task_of
from warmfleet.workers.cpu.tiles import multiply

_BAND_COLUMNS = 48  # go through a round together, so that their scores stay in the nearest cache
_LINE_FLOATS = 16
_READ_FIELDS = len(Read._fields)
_PIECE_FIELDS = len(Piece._fields)
_MERGE_FIELDS = len(Merge._fields)


class Layer(NamedTuple):
    """Describes one attention layer to the kernels."""

    step: Cell[Pieces]
    heads: Cell[Heads]
    queries: Floats  # [rows, heads * size], rotated, and scaled for scores in base 2
    query_stride: int
    operands: NDArray[Any]  # empty, of the type that the products multiply
    num_kv_heads: int
    group: int  # query heads for each key head
    value_size: int
    key_width: int  # a key, padded to whole panels
    width: int  # of a record's sums: a value, padded to whole panels
    cap: float  # of scores; 0 for none
    sinks: Floats  # [heads]: the score of a key with no value, or NO_PEAK
    partials: Floats  # [partials, heads] records
    out: Floats  # [rows, heads * value_size]
    out_stride: int
    value_scale: float  # what the pool's values were divided by


class _Scratch(NamedTuple):
    """Divides a thread's scratch space."""

    offsets: Longs  # [2, ROUND_KEYS]: of this round and the next, which take turns
    progress: Longs  # `Upcoming.state`
    peaks: Floats  # [_BAND_COLUMNS]
    scores: Floats  # [_BAND_COLUMNS, ROUND_KEYS]
    keys: NDArray[Any]
    values: NDArray[Any]
    queries: NDArray[Any]  # [columns, size]
    first_seen: Longs  # [columns]
    last_seen: Longs  # [columns]
    parts: Floats  # [columns] records, of the part that each column is in
    totals: Floats  # [columns] records, of the parts before that


def scratch_floats(layer: Layer, num_columns: int) -> int:
    """Returns the size of a `_Scratch` for this many columns."""
    fixed = 4 * ROUND_KEYS + _LINE_FLOATS + _BAND_COLUMNS * (1 + ROUND_KEYS)
    panels = ROUND_KEYS * (layer.key_width + layer.width)
    per_column = 4 + layer.key_width + 2 * (SUMS + layer.width)
    return fixed + panels + round_up(num_columns, _LINE_FLOATS) * per_column


@inlined
def _divide_scratch(op: Layer, scratch: Floats, num_columns: int) -> _Scratch:
    room = (num_columns + _LINE_FLOATS - 1) // _LINE_FLOATS * _LINE_FLOATS
    progress = at(scratch, 4 * ROUND_KEYS)
    peaks = at(progress, _LINE_FLOATS)
    scores = at(peaks, _BAND_COLUMNS)
    keys = at(scores, _BAND_COLUMNS * ROUND_KEYS)
    values = at(keys, ROUND_KEYS * op.key_width)
    queries = at(values, ROUND_KEYS * op.width)
    first_seen = at(queries, room * op.key_width)
    last_seen = at(first_seen, 2 * room)
    parts = at(last_seen, 2 * room)
    return _Scratch(
        offsets=as_longs(scratch),
        progress=as_longs(progress),
        peaks=peaks,
        scores=scores,
        keys=typed_like(op.operands, keys),
        values=typed_like(op.operands, values),
        queries=typed_like(op.operands, queries),
        first_seen=as_longs(first_seen),
        last_seen=as_longs(last_seen),
        parts=parts,
        totals=at(parts, room * (SUMS + op.width)),
    )


@inlined
def _piece_at(pieces: Ints, number: int) -> Piece:
    row = at(pieces, number * _PIECE_FIELDS)
    return Piece(row[0], row[1], row[2], row[3], row[4], row[5])


@inlined
def _read_at(reads: Ints, number: int) -> Read:
    row = at(reads, number * _READ_FIELDS)
    return Read(row[0], row[1], row[2], row[3], row[4])


@inlined
def _begin(op: Layer, scratch: _Scratch, piece: Piece, kv_head: int) -> None:
    """Loads the task's queries, and starts its records."""
    step = op.step[0]
    size = op.heads[0].size
    column = 0
    for entry in range(piece.first_entry, piece.end_entry):
        row = step.rows[entry]
        for head in range(kv_head * op.group, (kv_head + 1) * op.group):
            query = at(op.queries, row * op.query_stride + head * size)
            for index in range(0, size, LANES):
                store(scratch.queries, column * size + index, load(query, index))
            scratch.first_seen[column] = step.first_seen[row]
            scratch.last_seen[column] = step.last_seen[row]
            record = column * (SUMS + op.width)
            sink = op.sinks[head] if piece.has_sinks else NO_PEAK
            clear(at(scratch.totals, record), op.width, sink, 1.0)
            clear(at(scratch.parts, record), op.width, NO_PEAK, 0.0)
            column += 1


@inlined
def _end(op: Layer, scratch: _Scratch, piece: Piece, kv_head: int) -> None:
    """Merges each column's last part, and writes its result or its partial result."""
    record_floats = SUMS + op.width
    num_heads = op.num_kv_heads * op.group
    column = 0
    for entry in range(piece.first_entry, piece.end_entry):
        out = at(op.out, op.step[0].rows[entry] * op.out_stride)
        partial = piece.first_partial + entry - piece.first_entry
        for head in range(kv_head * op.group, (kv_head + 1) * op.group):
            total = at(scratch.totals, column * record_floats)
            merge(total, at(scratch.parts, column * record_floats), op.width)
            if piece.first_partial == NO_PARTIAL:
                finish(total, at(out, head * op.value_size), op.value_size, op.value_scale)
            else:
                target = at(op.partials, (partial * num_heads + head) * record_floats)
                for index in range(0, record_floats, LANES):
                    store(target, index, load(total, index))
            column += 1


@subroutine
def _product(
    c: Floats,
    c_stride: int,
    a: NDArray[Any],
    a_stride: int,
    b: NDArray[Any],
    num_rows: int,
    depth: int,
    accumulate: bool,
) -> None:
    """Holds the one copy of the matrix kernel that both of attention's products use."""
    multiply(c, c_stride, a, a_stride, b, num_rows, depth, accumulate)


@inlined
def _attend_band(
    op: Layer, scratch: _Scratch, first: int, count: int, start: int, known: int, upcoming: Upcoming
) -> None:
    """Attends `count` columns from `first` on to the `known` keys of the round at `start`."""
    heads = op.heads[0]
    record_floats = SUMS + op.width
    records = at(scratch.parts, first * record_floats)
    first_seen = at(scratch.first_seen, first)
    last_seen = at(scratch.last_seen, first)
    # A read's rows ascend, or else all lie past its keys. Skip what is in the last one's future.
    num_keys = min(known, last_seen[count - 1] + 1 - start)
    if num_keys <= 0:
        return

    queries = at(scratch.queries, first * heads.size)
    for key in range(0, num_keys, PANEL):
        prefetch_some(heads, upcoming)
        scores = at(scratch.scores, key)
        keys = at(scratch.keys, key * heads.size)
        _product(scores, ROUND_KEYS, queries, heads.size, keys, count, heads.size, False)

    # Two loops, since each is a long chain of operations, and short turns overlap better.
    for column in range(count):
        scores = at(scratch.scores, column * ROUND_KEYS)
        for key in range(0, num_keys if op.cap else 0, LANES):
            store(scores, key, soft_cap(load(scores, key), op.cap))
        end = last_seen[column] + 1 - start
        if end < ROUND_KEYS or first_seen[column] > start:
            mask(scores, max(first_seen[column] - start, 0), end)
        scratch.peaks[column] = next_peak(at(records, column * record_floats), scores)
    for column in range(count):
        prefetch_some(heads, upcoming)
        scores = at(scratch.scores, column * ROUND_KEYS)
        record = at(records, column * record_floats)
        weigh(record, op.width, scratch.peaks[column], scores, typed_like(op.operands, scores))

    weights = typed_like(op.operands, scratch.scores)
    stride = ROUND_KEYS * per_line(weights) // _LINE_FLOATS
    depth = (num_keys + DEPTH_STEP - 1) // DEPTH_STEP * DEPTH_STEP
    for index in range(0, op.width, PANEL):
        prefetch_some(heads, upcoming)
        values = at(scratch.values, index * ROUND_KEYS)
        sums = at(records, SUMS + index)
        _product(sums, record_floats, weights, stride, values, count, depth, True)


@inlined
def _attend_round(
    op: Layer, scratch: _Scratch, columns: range, keys: range, offsets: Longs, upcoming: Upcoming
) -> None:
    """Attends some of the task's columns to one round, whose keys lie at `offsets`."""
    heads = op.heads[0]
    known = keys.stop - keys.start
    per_word = per_line(op.operands) // _LINE_FLOATS
    for key in range(0, (known + PANEL - 1) // PANEL * PANEL, LANES):
        prefetch_some(heads, upcoming)
        panel = at(scratch.keys, key // PANEL * PANEL * heads.size + key % PANEL * per_word)
        load_keys(panel, heads.pool, at(offsets, key), heads.size)
    pool_values = at(heads.pool, heads.to_value)
    for key in range(0, known, LANES):
        prefetch_some(heads, upcoming)
        load_values(
            at(scratch.values, key * PANEL), pool_values, at(offsets, key), heads.value_size
        )

    if keys.start % PART_KEYS == 0 and keys.start > 0:  # A new part begins.
        for column in columns:
            part = at(scratch.parts, column * (SUMS + op.width))
            merge(at(scratch.totals, column * (SUMS + op.width)), part, op.width)
            clear(part, op.width, NO_PEAK, 0.0)
    for first in range(columns.start, columns.stop, _BAND_COLUMNS):
        count = min(_BAND_COLUMNS, columns.stop - first)
        _attend_band(op, scratch, first, count, keys.start, known, upcoming)


@inlined
def _num_prefetch_calls(op: Layer, num_columns: int, num_keys: int) -> int:
    """Counts the calls of `prefetch_some` in a round."""
    num_bands = (num_columns + _BAND_COLUMNS - 1) // _BAND_COLUMNS
    num_products = (num_keys + PANEL - 1) // PANEL + op.width // PANEL
    return 2 * ((num_keys + LANES - 1) // LANES) + num_bands * num_products + num_columns


@subroutine
def _find_round(
    heads: Cell[Heads], step: Cell[Pieces], number: int, kv_head: int, key: int, offsets: Longs
) -> None:
    """Finds the keys of a read's round: the one that has `key`, or else its first."""
    read = _read_at(step[0].reads, number)
    table = at(step[0].block_tables, read.table)
    find_keys(heads[0], table, kv_head, max(key, read.first_key), read.end_key, offsets)


@inlined
def _run_reads(op: Layer, scratch: _Scratch, piece: Piece, kv_head: int) -> None:
    """Takes the task's columns through the piece's reads, a round at a time."""
    step = op.step[0]
    offsets = scratch.offsets
    next_offsets = at(offsets, ROUND_KEYS)
    _find_round(op.heads, op.step, piece.first_read, kv_head, 0, offsets)
    for number in range(piece.first_read, piece.end_read):
        read = _read_at(step.reads, number)
        first_column = (read.first_entry - piece.first_entry) * op.group
        columns = range(first_column, (read.end_entry - piece.first_entry) * op.group)
        for start in range(read.first_key // ROUND_KEYS * ROUND_KEYS, read.end_key, ROUND_KEYS):
            # Find the next round too, to prefetch it. After the task's last comes the next task's
            # first, which this thread is likely to take.
            if start + ROUND_KEYS < read.end_key:
                _find_round(op.heads, op.step, number, kv_head, start + ROUND_KEYS, next_offsets)
            elif number + 1 < step.num_reads:
                _find_round(op.heads, op.step, number + 1, kv_head, 0, next_offsets)
            else:
                next_head = min(kv_head + 1, op.num_kv_heads - 1)
                _find_round(op.heads, op.step, 0, next_head, 0, next_offsets)
            keys = range(start, min(start + ROUND_KEYS, read.end_key))
            num_calls = _num_prefetch_calls(op, columns.stop - first_column, keys.stop - start)
            upcoming = start_prefetching(op.heads[0], next_offsets, num_calls, scratch.progress)
            _attend_round(op, scratch, columns, keys, offsets, upcoming)
            offsets, next_offsets = next_offsets, offsets


def attend(arguments: Cell[Layer], thread: Floats) -> int:
    """Runs attention. A task is one key head and one piece."""
    op = arguments[0]
    step = op.step[0]
    num_tasks = op.num_kv_heads * step.num_pieces
    while take_task(thread, num_tasks):
        kv_head, number = divmod(task_of(thread), step.num_pieces)
        piece = _piece_at(step.pieces, number)
        num_columns = (piece.end_entry - piece.first_entry) * op.group
        scratch = _divide_scratch(op, scratch_of(thread), num_columns)
        _begin(op, scratch, piece, kv_head)
        _run_reads(op, scratch, piece, kv_head)
        _end(op, scratch, piece, kv_head)
    return num_tasks


def merge_partials(arguments: Cell[Layer], thread: Floats) -> int:
    """Merges the partial results of split pieces, in order. A task is one head of one row."""
    op = arguments[0]
    step = op.step[0]
    num_heads = op.num_kv_heads * op.group
    record_floats = SUMS + op.width
    num_tasks = step.num_merges * num_heads
    while take_task(thread, num_tasks):
        number, head = divmod(task_of(thread), num_heads)
        fields = at(step.merges, number * _MERGE_FIELDS)
        job = Merge(fields[0], fields[1], fields[2], fields[3])
        total = at(op.partials, (job.first_partial * num_heads + head) * record_floats)
        for part in range(1, job.num_partials):
            merge(total, at(total, part * job.stride * num_heads * record_floats), op.width)
        out = at(op.out, job.row * op.out_stride + head * op.value_size)
        finish(total, out, op.value_size, op.value_scale)
    return num_tasks

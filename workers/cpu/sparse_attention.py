"""The kernels of sparse attention that read many rows: `Select` and `Attend`.

Both take one token at a time, since each has its own keys, and multiply its heads by a round of
gathered rows. A score is one chain of multiply-adds, and a token's rounds depend only on its
position. So no bit depends on the step, or on how a token's work is cut into parts.
"""

from typing import Any, NamedTuple

from numba import types

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.workers.cpu.attention_keys import load_keys, load_values
from warmfleet.workers.cpu.attention_plan import ROUND_KEYS
from warmfleet.workers.cpu.machine import DEPTH_STEP, LANES, PANEL
from warmfleet.workers.cpu.program import Cell
from warmfleet.workers.cpu.simd import (
    I32,
    as_longs,
    at,
    fma,
    instruction,
    load,
    maximum,
    splat,
    store,
)
from warmfleet.workers.cpu.softmax import SUMS, clear, finish, mask, next_peak, weigh
from warmfleet.workers.cpu.sparse_rows import (
    PoolRows,
    SparseTokens,
    copy_padded,
    find_row,
    position_of,
)
from warmfleet.workers.cpu.tasks import inlined, scratch_of, subroutine, take_task, task_of
from warmfleet.workers.cpu.tiles import multiply

_OFFSET_FLOATS = 2 * ROUND_KEYS  # the room that a round's offsets take
_LAST_ROW = 2**31 - 1
_NO_RANK = -(2**63)


@subroutine
def _product(
    c: Floats, c_stride: int, a: Floats, a_stride: int, b: Floats, rows: int, depth: int, adds: bool
) -> None:
    """Holds the one copy of the matrix kernel that all products here use."""
    multiply(c, c_stride, a, a_stride, b, rows, depth, adds)


class _KeyRound(NamedTuple):
    """Points to a round of keys, and to the room for their scores."""

    offsets: Longs  # [ROUND_KEYS]: where each lies in the pool
    num_keys: int
    panel: Floats  # [width, PANEL]
    scores: Floats  # [heads, ROUND_KEYS]


@subroutine
def _score(table: PoolRows, keys: _KeyRound, queries: Floats, num_heads: int, adds: bool) -> None:
    """Multiplies queries, [heads, the table's width], by a round of keys."""
    # Kernels take whole vectors of keys. The pool may hold anything elsewhere, even NaN.
    for key in range(keys.num_keys, ROUND_KEYS):
        keys.offsets[key] = keys.offsets[0]
    width = table.width
    for first in range(0, keys.num_keys, PANEL):
        for half in range(0, PANEL, LANES):
            load_keys(at(keys.panel, half), table.pool, at(keys.offsets, first + half), width)
        scores = at(keys.scores, first)
        _product(scores, ROUND_KEYS, queries, width, keys.panel, num_heads, width, adds)


@subroutine
def _load_queries(source: Floats, target: Floats, num_heads: int, size: int, width: int) -> None:
    for head in range(num_heads):
        copy_padded(at(source, head * size), at(target, head * width), size, width)


class Selecting(NamedTuple):
    """Holds the arguments of `rank_rows` and `pick_rows`."""

    step: Cell[SparseTokens]
    keys: Cell[PoolRows]
    queries: Floats
    query_stride: int
    weights: Floats
    weight_stride: int
    num_heads: int
    size: int
    num_chosen: int
    heaps: Longs  # [tokens * parts, chosen]: the best ranks of each part of a token's rows
    chosen: Ints  # [tokens, chosen], ascending
    chosen_stride: int


def selecting_scratch_floats(op: Selecting) -> int:
    """Counts a round's offsets, panel, totals and scores, and a token's queries."""
    width = op.keys[0].width
    return _OFFSET_FLOATS + width * PANEL + ROUND_KEYS + op.num_heads * (ROUND_KEYS + width)


@instruction(types.int32, types.float32)
def _bits_of(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, I32)


@inlined
def _rank(score: float, row: int) -> int:
    """Returns a number that is greater for a higher score, and of equal scores for a lower row."""
    bits: int = _bits_of(score)
    # The bits of negative floats count the wrong way.
    ordered = bits ^ _LAST_ROW if bits < 0 else bits
    return ordered << 32 | _LAST_ROW - row


@subroutine
def _replace_least(heap: Longs, size: int, value: int) -> None:
    """Puts a value in place of the least of a heap, which is its first."""
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= value:
            break
        heap[place] = heap[child]
        place = child
    heap[place] = value


@inlined
def _rank_part(op: Selecting, token: int, rows: range, heap: Longs, scratch: Floats) -> None:
    """Scores some of a token's rows, and keeps the best ranks in a heap."""
    table = op.keys[0]
    offsets = as_longs(scratch)
    panel = at(scratch, _OFFSET_FLOATS)
    totals = at(panel, table.width * PANEL)
    scores = at(totals, ROUND_KEYS)
    queries = at(scores, op.num_heads * ROUND_KEYS)
    _load_queries(
        at(op.queries, token * op.query_stride), queries, op.num_heads, op.size, table.width
    )
    weights = at(op.weights, token * op.weight_stride)
    for index in range(op.num_chosen):
        heap[index] = _NO_RANK

    for first in range(rows.start, rows.stop, ROUND_KEYS):
        num_keys = min(ROUND_KEYS, rows.stop - first)
        for key in range(num_keys):
            offsets[key] = find_row(op.step[0], table, token, first + key)
        _score(table, _KeyRound(offsets, num_keys, panel, scores), queries, op.num_heads, False)
        for key in range(0, num_keys, LANES):
            total = splat(0)
            for head in range(op.num_heads):
                score = maximum(load(scores, head * ROUND_KEYS + key), splat(0))
                total = fma(splat(weights[head]), score, total)
            store(totals, key, total)
        for key in range(num_keys):
            rank = _rank(totals[key], first + key)
            if rank > heap[0]:
                _replace_least(heap, op.num_chosen, rank)


def rank_rows(arguments: Cell[Selecting], thread: Floats) -> int:
    """Does the first half of a `Select`. A task is a part of one token's rows."""
    op = arguments[0]
    step = op.step[0]
    num_tasks: int = step.num_tokens * step.num_parts
    while take_task(thread, num_tasks):
        token, part = divmod(task_of(thread), step.num_parts)
        num_rows = (position_of(step, token) + 1) // op.keys[0].rate
        if num_rows > op.num_chosen:
            rows = range(num_rows * part // step.num_parts, num_rows * (part + 1) // step.num_parts)
            heap = at(op.heaps, task_of(thread) * op.num_chosen)
            _rank_part(op, token, rows, heap, scratch_of(thread))
    return num_tasks


def pick_rows(arguments: Cell[Selecting], thread: Floats) -> int:
    """Does the second half of a `Select`: it joins each token's heaps, and lists their rows."""
    op = arguments[0]
    step = op.step[0]
    num_tasks: int = step.num_tokens
    while take_task(thread, num_tasks):
        token = task_of(thread)
        chosen = at(op.chosen, token * op.chosen_stride)
        num_rows = (position_of(step, token) + 1) // op.keys[0].rate
        if num_rows <= op.num_chosen:
            for row in range(num_rows):
                chosen[row] = row
            continue
        ranks = at(op.heaps, token * step.num_parts * op.num_chosen)
        for index in range(op.num_chosen, step.num_parts * op.num_chosen):
            if ranks[index] > ranks[0]:
                _replace_least(ranks, op.num_chosen, ranks[index])

        # A heap sort. Rows in order of position are read faster, and summed in one order.
        rows = as_longs(scratch_of(thread))
        for index in range(op.num_chosen):
            rows[index] = _NO_RANK
        for index in range(op.num_chosen):
            _replace_least(rows, op.num_chosen, _LAST_ROW - (ranks[index] & _LAST_ROW))
        for index in range(op.num_chosen):
            chosen[index] = rows[0]
            num_left = op.num_chosen - 1 - index
            _replace_least(rows, num_left, rows[num_left])
    return num_tasks


class Attending(NamedTuple):
    """Holds the arguments of `attend_rows`. A table that is absent has a width of 0."""

    step: Cell[SparseTokens]
    recent: Cell[PoolRows]
    window: int
    distant: Cell[PoolRows]
    num_selected: int
    chosen: Ints
    chosen_stride: int
    extra: Cell[PoolRows]
    queries: Floats
    query_stride: int
    extra_queries: Floats
    extra_stride: int
    num_heads: int
    size: int
    extra_size: int
    width: int  # of a head, padded to whole panels
    scale: float  # for scores in base 2
    sinks: Floats  # [heads], in base 2; NO_PEAK for none
    out: Floats
    out_stride: int


class _Band(NamedTuple):
    """Divides a thread's scratch space among some heads of one token."""

    num_heads: int
    offsets: Longs
    panels: Floats  # for keys, and then for values
    scores: Floats  # [heads, ROUND_KEYS]
    queries: Floats
    extra_queries: Floats
    records: Floats  # as in `softmax`


def attending_scratch_floats(op: Attending) -> int:
    """Counts the floats of a `_Band` of all heads."""
    extra = op.extra[0].width
    per_head = ROUND_KEYS + extra + SUMS + 2 * op.width
    return _OFFSET_FLOATS + ROUND_KEYS * (op.width + extra) + op.num_heads * per_head


@inlined
def _start_band(op: Attending, token: int, heads: range, scratch: Floats) -> _Band:
    """Loads the heads' queries, and starts their records."""
    count = heads.stop - heads.start
    extra_width = op.extra[0].width
    panels = at(scratch, _OFFSET_FLOATS)
    scores = at(panels, ROUND_KEYS * (op.width + extra_width))
    queries = at(scores, count * ROUND_KEYS)
    extra_queries = at(queries, count * op.width)
    records = at(extra_queries, count * extra_width)

    source = at(op.queries, token * op.query_stride + heads.start * op.size)
    _load_queries(source, queries, count, op.size, max(op.recent[0].width, op.distant[0].width))
    source = at(op.extra_queries, token * op.extra_stride + heads.start * op.extra_size)
    _load_queries(source, extra_queries, count, op.extra_size, extra_width)
    for head in range(count):
        clear(at(records, head * (SUMS + op.width)), op.width, op.sinks[heads.start + head], 1.0)
    return _Band(count, as_longs(scratch), panels, scores, queries, extra_queries, records)


@subroutine
def _attend_round(op: Attending, band: _Band, table: PoolRows, num_keys: int) -> None:
    """Adds the round at the band's offsets to its records. Any extra columns are already scored."""
    keys = _KeyRound(band.offsets, num_keys, band.panels, band.scores)
    _score(table, keys, band.queries, band.num_heads, op.extra[0].width > 0)
    record_floats = SUMS + op.width
    for head in range(band.num_heads):
        scores = at(band.scores, head * ROUND_KEYS)
        for key in range(0, num_keys, LANES):
            store(scores, key, load(scores, key) * splat(op.scale))
        if num_keys < ROUND_KEYS:
            mask(scores, 0, num_keys)
        record = at(band.records, head * record_floats)
        weigh(record, op.width, next_peak(record, scores), scores, scores)

    for key in range(0, num_keys, LANES):
        load_values(at(band.panels, key * PANEL), table.pool, at(band.offsets, key), table.width)
    depth = (num_keys + DEPTH_STEP - 1) // DEPTH_STEP * DEPTH_STEP
    for index in range(0, op.width, PANEL):
        sums = at(band.records, SUMS + index)
        values = at(band.panels, index * ROUND_KEYS)
        _product(sums, record_floats, band.scores, ROUND_KEYS, values, band.num_heads, depth, True)


@subroutine
def _find_distant(op: Attending, table: PoolRows, token: int, keys: range, offsets: Longs) -> None:
    """Writes where a round of the token's distant keys lie in a table."""
    chosen = at(op.chosen, token * op.chosen_stride)
    for key in keys:
        row = chosen[key] if op.num_selected else key
        offsets[key - keys.start] = find_row(op.step[0], table, token, row)


@inlined
def _attend_band(op: Attending, token: int, band: _Band) -> None:
    """Takes some heads through a token's recent keys, and then its distant ones."""
    end = position_of(op.step[0], token) + 1
    for first in range(max(0, end - op.window), end, ROUND_KEYS):
        num_keys = min(ROUND_KEYS, end - first)
        for key in range(num_keys):
            band.offsets[key] = find_row(op.step[0], op.recent[0], token, first + key)
        _attend_round(op, band, op.recent[0], num_keys)

    num_distant = end // op.distant[0].rate if op.distant[0].width else 0
    if op.num_selected:
        num_distant = min(num_distant, op.num_selected)
    for first in range(0, num_distant, ROUND_KEYS):
        num_keys = min(ROUND_KEYS, num_distant - first)
        if op.extra[0].width:
            _find_distant(op, op.extra[0], token, range(first, first + num_keys), band.offsets)
            keys = _KeyRound(band.offsets, num_keys, band.panels, band.scores)
            _score(op.extra[0], keys, band.extra_queries, band.num_heads, False)
        _find_distant(op, op.distant[0], token, range(first, first + num_keys), band.offsets)
        _attend_round(op, band, op.distant[0], num_keys)


def attend_rows(arguments: Cell[Attending], thread: Floats) -> int:
    """Carries out an `Attend`. A task is a part of one token's heads."""
    op = arguments[0]
    step = op.step[0]
    num_parts = min(step.num_parts, op.num_heads)
    num_tasks: int = step.num_tokens * num_parts
    while take_task(thread, num_tasks):
        token, part = divmod(task_of(thread), num_parts)
        heads = range(op.num_heads * part // num_parts, op.num_heads * (part + 1) // num_parts)
        band = _start_band(op, token, heads, scratch_of(thread))
        _attend_band(op, token, band)
        for head in heads:
            record = at(band.records, (head - heads.start) * (SUMS + op.width))
            finish(record, at(op.out, token * op.out_stride + head * op.size), op.size, 1.0)
    return num_tasks

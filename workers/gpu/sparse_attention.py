"""The kernels of sparse attention that read many rows: `Select` and `Attend`.

A program takes one token, since each has keys of its own, and its heads are the rows of the
products. The paged kernel cannot serve: its tasks share a run of consecutive keys among tokens.
No tile depends on the step, so these kernels are exact as they are.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from warmfleet.models.mixers.sparse import Attend, Select
from warmfleet.workers.gpu.attention import NO_PEAK
from warmfleet.workers.gpu.launch import Launcher, follow, kernel, next_power_of_2
from warmfleet.workers.gpu.sparse_rows import (
    find_rows,
    load_rows,
    position_of,
    table_arguments,
    table_form,
)
from warmfleet.workers.torch.sparse import AttendedTables, PlacedTable

_LOG2_E = tl.constexpr(math.log2(math.e))
_SCORED_ROWS = 64  # in a turn
_PICKED_ROWS = 2048
_ATTENDED_ROWS = 32
_MAX_ATTENDING_HEADS = 32


def _padded(size: int) -> int:
    """Returns the side of a tile that the matrix units take."""
    return max(16, next_power_of_2(size))


def select(
    launch: Launcher,
    words: Tensor,
    op: Select,
    queries: Tensor,
    weights: Tensor,
    keys: PlacedTable,
    scores: Tensor,
    num_programs: int,
) -> Tensor:
    """Carries out a `Select`, with about `num_programs` at once.

    `scores` is float32 room for [some tokens, the most rows]. Tokens take it in turns.
    """
    chosen = queries.new_empty((len(queries), op.count), dtype=torch.int32)
    size = keys.width
    common = {"SCORES_STRIDE": scores.stride(0), "COUNT": op.count}
    for first in range(0, len(queries), len(scores)):
        count = min(len(scores), len(queries) - first)
        num_parts = min(-(-num_programs // count), -(-scores.shape[1] // _SCORED_ROWS))
        launch(
            _score_rows,
            (count, num_parts),
            *(words, queries, weights, *table_arguments(keys), scores, first),
            HEADS=op.num_heads,
            SIZE=size,
            PADDED_HEADS=_padded(op.num_heads),
            PADDED=_padded(size),
            KEYS=_SCORED_ROWS,
            TABLE=table_form(keys),
            **common,
        )
        launch(
            _pick_rows,
            (count,),
            *(words, scores, chosen, first),
            RATE=keys.rate,
            KEYS=min(_PICKED_ROWS, max(256, next_power_of_2(scores.shape[1]))),
            num_warps=8,
            **common,
        )
    return chosen


@kernel
def _score_rows(
    words: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    column: int,
    scores: tl.tensor,
    first_token: int,
    SCORES_STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
    TABLE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Scores the rows of a token that sees more than it may choose. Its programs take turns."""
    follow(EARLY)
    token = first_token + tl.program_id(0)
    num_rows = (position_of(words, token) + 1) // TABLE[0]
    if (num_rows > COUNT) & (tl.program_id(1) * KEYS < num_rows):
        heads = tl.arange(0, PADDED_HEADS)
        dims = tl.arange(0, PADDED)[None, :]
        is_head = heads < HEADS
        own = token.to(tl.int64) * HEADS + heads
        q = tl.load(queries + own[:, None] * SIZE + dims, is_head[:, None] & (dims < SIZE), 0.0)
        shares = tl.load(weights + own, is_head, 0.0).to(tl.float32)
        out = scores + tl.program_id(0).to(tl.int64) * SCORES_STRIDE
        for first in range(tl.program_id(1) * KEYS, num_rows, tl.num_programs(1) * KEYS):
            rows = first + tl.arange(0, KEYS)
            offsets = find_rows(words, token, column, tl.minimum(rows, num_rows - 1), TABLE)
            found = load_rows(keys + offsets[:, None] + dims, dims < SIZE, q.dtype)
            by_head = tl.maximum(tl.dot(found, q.T, input_precision="ieee"), 0.0)
            tl.store(out + rows, tl.sum(by_head * shares[None, :], 1), rows < num_rows)


@kernel
def _load_ranks(scores: tl.tensor, rows: tl.tensor, num_rows: tl.tensor) -> tl.tensor:
    """Loads scores as unsigned integers that have the same order, with one for both zeros."""
    found = tl.load(scores + rows, rows < num_rows, 0.0)
    bits = tl.where(found == 0, 0.0, found).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True)


@kernel
def _pick_rows(
    words: tl.tensor,
    scores: tl.tensor,
    chosen: tl.tensor,
    first_token: int,
    SCORES_STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    RATE: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Lists a token's best rows. It first finds the least rank among them, a byte at a time."""
    follow(EARLY)
    token = first_token + tl.program_id(0)
    num_rows = (position_of(words, token) + 1) // RATE
    own = scores + tl.program_id(0).to(tl.int64) * SCORES_STRIDE
    out = chosen + token.to(tl.int64) * COUNT
    lanes = tl.arange(0, KEYS)
    if num_rows <= COUNT:
        for first in range(0, COUNT, KEYS):
            tl.store(out + first + lanes, first + lanes, first + lanes < COUNT)
    else:
        bins = tl.arange(0, 256)
        least = tl.full((), 0, tl.uint32)  # its leading bytes, so far
        num_wanted = tl.full((), COUNT, tl.int32)  # of the ranks that start with those
        for shift in tl.static_range(24, -8, -8):
            counts = tl.zeros((256,), tl.int32)
            for first in range(0, num_rows, KEYS):
                leading = _load_ranks(own, first + lanes, num_rows) >> shift
                is_candidate = (first + lanes < num_rows) & (leading >> 8 == least)
                counts += tl.histogram((leading & 255).to(tl.int32), 256, is_candidate)
            byte = tl.sum((tl.cumsum(counts, 0, reverse=True) >= num_wanted).to(tl.int32)) - 1
            num_wanted -= tl.sum(tl.where(bins > byte, counts, 0))
            least = least << 8 | byte.to(tl.uint32)

        # All higher ranks are taken, and the first `num_wanted` of the equal ones.
        num_taken = tl.full((), 0, tl.int32)
        for first in range(0, num_rows, KEYS):
            rows = first + lanes
            ranks = _load_ranks(own, rows, num_rows)
            is_equal = ((ranks == least) & (rows < num_rows)).to(tl.int32)
            is_early = (is_equal == 1) & (tl.cumsum(is_equal, 0) <= num_wanted)
            is_taken = is_early | (ranks > least) & (rows < num_rows)
            tl.store(out + num_taken + tl.cumsum(is_taken.to(tl.int32), 0) - 1, rows, is_taken)
            num_taken += tl.sum(is_taken.to(tl.int32))
            num_wanted -= tl.sum(is_equal)


def attend(
    launch: Launcher,
    words: Tensor,
    op: Attend,
    queries: Tensor,
    extra_queries: Tensor | None,
    chosen: Tensor | None,
    sinks: Tensor | None,
    tables: AttendedTables,
) -> Tensor:
    """Carries out an `Attend`. Both kinds of queries are contiguous."""
    out = torch.empty_like(queries)
    some_heads = min(_padded(op.num_heads), _MAX_ATTENDING_HEADS)
    extra_size = tables.extra.width if tables.extra else 0
    launch(
        _attend_rows,
        (len(queries), -(-op.num_heads // some_heads)),
        *(words, queries, extra_queries, chosen, sinks, out),
        *table_arguments(tables.recent),
        table_arguments(tables.distant)[0],
        table_arguments(tables.extra)[0],
        op.scale * _LOG2_E.value,
        HEADS=op.num_heads,
        SOME_HEADS=some_heads,
        SIZE=op.size,
        PADDED=_padded(op.size),
        EXTRA_SIZE=extra_size,
        PADDED_EXTRA=_padded(max(1, extra_size)),
        WINDOW=op.window,
        SELECTED=op.num_selected,
        KEYS=_ATTENDED_ROWS,
        RECENT=table_form(tables.recent),
        DISTANT=table_form(tables.distant),
        EXTRA=table_form(tables.extra),
        num_warps=8 if op.size > 128 else 4,
        num_stages=2 if queries.itemsize == 2 else 1,
    )
    return out


@kernel
def _add_keys(
    q: tl.tensor,
    keys: tl.tensor,
    is_seen: tl.tensor,
    scores: tl.tensor,
    scale: tl.tensor,
    state: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Takes a running softmax, its total, peak and mass, through the rows that `keys` point to."""
    total, peak, mass = state
    dims = tl.arange(0, q.shape[1])[None, :]
    found = load_rows(keys[:, None] + dims, dims < SIZE, q.dtype)
    scores = tl.dot(q, found.T, scores, input_precision="ieee")
    scores = tl.where(is_seen[None, :], scores * scale, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    fade = tl.exp2(peak - higher)
    shares = tl.exp2(scores - higher[:, None])
    total = tl.dot(shares.to(q.dtype), found, total * fade[:, None], input_precision="ieee")
    return total, higher, mass * fade + tl.sum(shares, 1)


@kernel
def _attend_rows(
    words: tl.tensor,
    queries: tl.tensor,
    extra_queries: tl.tensor,
    chosen: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    recent: tl.tensor,
    column: int,
    distant: tl.tensor,
    extra: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    SOME_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    EXTRA_SIZE: tl.constexpr,
    PADDED_EXTRA: tl.constexpr,
    WINDOW: tl.constexpr,
    SELECTED: tl.constexpr,
    KEYS: tl.constexpr,
    RECENT: tl.constexpr,
    DISTANT: tl.constexpr,
    EXTRA: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A turn that has too few keys repeats its last, since the pool may hold even NaN elsewhere."""
    follow(EARLY)
    token = tl.program_id(0)
    end = position_of(words, token) + 1
    heads = tl.program_id(1) * SOME_HEADS + tl.arange(0, SOME_HEADS)
    own = (token.to(tl.int64) * HEADS + heads)[:, None]
    dims = tl.arange(0, PADDED)[None, :]
    live = (heads[:, None] < HEADS) & (dims < SIZE)
    q = tl.load(queries + own * SIZE + dims, live, 0.0)
    lanes = tl.arange(0, KEYS)
    no_scores = tl.zeros((SOME_HEADS, KEYS), tl.float32)

    # A sink is a first key with no value. Without one, its weight fades to 0 at the first real key.
    peak = tl.full((SOME_HEADS,), NO_PEAK, tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + heads, heads < HEADS, 0.0) * _LOG2_E
    state = tl.zeros(q.shape, tl.float32), peak, tl.full((SOME_HEADS,), 1.0, tl.float32)

    if RECENT is not None:
        for first in range(tl.maximum(end - WINDOW, 0), end, KEYS):
            offsets = find_rows(words, token, column, tl.minimum(first + lanes, end - 1), RECENT)
            state = _add_keys(
                q, recent + offsets, first + lanes < end, no_scores, scale, state, SIZE
            )

    if DISTANT is not None:
        count = end // DISTANT[0]
        if SELECTED:
            count = tl.minimum(count, SELECTED)
        if EXTRA is not None:
            extra_dims = tl.arange(0, PADDED_EXTRA)[None, :]
            is_extra = extra_dims < EXTRA_SIZE
            places = extra_queries + own * EXTRA_SIZE + extra_dims
            extra_q = tl.load(places, (heads[:, None] < HEADS) & is_extra, 0.0)
        for first in range(0, count, KEYS):
            rows = tl.minimum(first + lanes, count - 1)
            if SELECTED:
                rows = tl.load(chosen + token.to(tl.int64) * SELECTED + rows)
            scores = no_scores
            if EXTRA is not None:
                starts = extra + find_rows(words, token, 0, rows, EXTRA)[:, None]
                found = load_rows(starts + extra_dims, is_extra, q.dtype)
                scores = tl.dot(extra_q, found.T, input_precision="ieee")
            keys = distant + find_rows(words, token, 0, rows, DISTANT)
            state = _add_keys(q, keys, first + lanes < count, scores, scale, state, SIZE)

    total, _, mass = state
    tl.store(out + own * SIZE + dims, total / mass[:, None], live)

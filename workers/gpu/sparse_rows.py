"""The kernels of sparse attention that make rows, `FormHeads` and `Compress`, and finding a row.

They read a step from the words of `row_tables`, where a token of padding has the position -1.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from warmfleet.models.mixers.sparse import Compress, FormHeads
from warmfleet.workers.gpu.elements import from_fp8, to_fp8
from warmfleet.workers.gpu.launch import Launcher, as_bits, follow, kernel, next_power_of_2
from warmfleet.workers.runner import row_tables
from warmfleet.workers.torch.sparse import Arrays, PlacedTable

_HEADER = tl.constexpr(row_tables.HEADER_WORDS)
_TOKEN = tl.constexpr(row_tables.TOKEN_WORDS)
_POSITION = tl.constexpr(row_tables.POSITION)
_NUM_SKIPPED = tl.constexpr(row_tables.NUM_SKIPPED)
_STORES = tl.constexpr(row_tables.STORES)
_FULL_TABLE = tl.constexpr(row_tables.FULL_TABLE)
_WINDOW_TABLE = tl.constexpr(row_tables.WINDOW_TABLE)
_COLUMN_STRIDE = tl.constexpr(row_tables.COLUMN_STRIDE)
_TILE = 2048  # elements for a program of four warps


def table_form(table: PlacedTable | None) -> tuple[int, ...] | None:
    """Returns what `find_rows` takes as `TABLE`."""
    if table is None:
        return None
    rows = table.rows
    return table.rate, table.block_size, rows.stride(0), rows.stride(1), table.column is not None


def table_arguments(table: PlacedTable | None) -> tuple[Tensor | None, int]:
    """Returns a table's memory, and its column."""
    return (as_bits(table.rows), table.column or 0) if table else (None, 0)


@kernel
def position_of(words: tl.tensor, token: tl.tensor) -> tl.tensor:
    return tl.load(words + _HEADER + token * _TOKEN + _POSITION)


@kernel
def find_rows(
    words: tl.tensor, token: tl.tensor, column: tl.tensor, rows: tl.tensor, TABLE: tl.constexpr
) -> tl.tensor:
    """Returns where in a table's memory some rows of the token's sequence start."""
    RATE: tl.constexpr = TABLE[0]
    BLOCK: tl.constexpr = TABLE[1]
    fields = words + _HEADER + token * _TOKEN
    if TABLE[4]:
        start = tl.load(fields + _WINDOW_TABLE) + column * tl.load(words + _COLUMN_STRIDE)
    else:
        start = tl.load(fields + _FULL_TABLE)
    last_tokens = tl.load(fields + _NUM_SKIPPED) + (rows + 1) * RATE - 1
    blocks = tl.load(words + start + last_tokens // BLOCK)
    return blocks.to(tl.int64) * TABLE[2] + last_tokens % BLOCK // RATE * TABLE[3]


@kernel
def load_rows(places: tl.tensor, held: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    found = tl.load(places, held, 0)
    if found.dtype == tl.uint8:
        found = from_fp8(found)
    return found.to(dtype)


def form_heads(
    launch: Launcher,
    words: Tensor,
    op: FormHeads,
    arrays: Arrays,
    x: Tensor,
    target: Tensor | PlacedTable,
) -> None:
    """Carries out a `FormHeads`, into [tokens, heads * size] or into a table."""
    table = None if isinstance(target, Tensor) else target
    out, column = table_arguments(table) if table else (target, 0)
    padded = next_power_of_2(op.size)
    some_heads = min(next_power_of_2(op.count), max(1, _TILE // padded))
    rotation: Any = op.rotation
    launch(
        _form_heads,
        (len(x), -(-op.count // some_heads)),
        *(words, x, arrays.get("gains"), arrays.get("bias"), arrays.get("rotation"), out, column),
        float(op.norm.eps if op.norm else 0),
        X_STRIDE=x.stride(0),
        START=op.start,
        HEAD_STRIDE=op.stride or op.size,
        HEADS=op.count,
        SIZE=op.size,
        SOME_HEADS=some_heads,
        PADDED=padded,
        IS_CENTERED=bool(op.norm and op.norm.kind == "layer"),
        ROTATION=rotation and (rotation.num_pairs, *rotation[1:]),
        TABLE=table_form(table),
    )


@kernel
def _normed(
    x: tl.tensor,
    dims: tl.tensor,
    held: tl.tensor,
    mean: tl.tensor,
    scale: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
) -> tl.tensor:
    x = (x - mean) * scale * tl.load(gains + dims, held, 0.0)
    if bias is not None:
        x += tl.load(bias + dims, held, 0.0)
    return x


@kernel
def _form_heads(
    words: tl.tensor,
    x: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    angles: tl.tensor,
    out: tl.tensor,
    column: int,
    eps: tl.tensor,
    X_STRIDE: tl.constexpr,
    START: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SOME_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    IS_CENTERED: tl.constexpr,
    ROTATION: tl.constexpr,
    TABLE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`ROTATION` has the fields of a `Rotation`, with the number of pairs in place of its rope."""
    follow(EARLY)
    token = tl.program_id(0)
    position = position_of(words, token)
    heads = tl.program_id(1) * SOME_HEADS + tl.arange(0, SOME_HEADS)[:, None]
    dims = tl.arange(0, PADDED)[None, :]
    live = (heads < HEADS) & (dims < SIZE)
    source = x + token.to(tl.int64) * X_STRIDE + START + heads * HEAD_STRIDE
    own = tl.load(source + dims, live, 0.0).to(tl.float32)
    if gains is not None:
        mean = tl.sum(own, 1)[:, None] * (IS_CENTERED / SIZE)
        centered = tl.where(live, own - mean, 0.0)
        scale = 1 / tl.sqrt(tl.sum(centered * centered, 1)[:, None] / SIZE + eps)
        own = _normed(own, dims, dims < SIZE, mean, scale, gains, bias)

    if ROTATION is not None:
        # Each element reads its partner too, which is cheaper than an exchange between threads.
        PAIRS: tl.constexpr = ROTATION[0]
        place = dims - ROTATION[1]
        turns = (place >= 0) & (place < 2 * PAIRS)
        if ROTATION[2]:
            pairs = place // 2
            is_low = place % 2 == 0
            partners = tl.where(is_low, dims + 1, dims - 1)
        else:
            pairs = place % PAIRS
            is_low = place < PAIRS
            partners = tl.where(is_low, dims + PAIRS, dims - PAIRS)
        other = tl.load(source + partners, live & turns, 0.0).to(tl.float32)
        if gains is not None:
            other = _normed(other, partners, turns, mean, scale, gains, bias)
        cosines = angles + tl.maximum(position - ROTATION[4], 0).to(tl.int64) * (2 * PAIRS) + pairs
        sines = tl.load(cosines + PAIRS, turns, 0.0) * ROTATION[3]
        own = own * tl.load(cosines, turns, 1.0) + other * tl.where(is_low, -sines, sines)

    stores = tl.load(words + _HEADER + token * _TOKEN + _STORES)
    if TABLE is None:
        tl.store(out + token.to(tl.int64) * (HEADS * SIZE) + heads * SIZE + dims, own, live)
    elif (stores != 0) & ((position + 1) % TABLE[0] == 0):
        row = out + find_rows(words, token, column, position // TABLE[0], TABLE)
        if out.dtype.element_ty == tl.uint8:
            tl.store(row + dims, to_fp8(own), live)
        else:
            tl.store(row + dims, own, live)


def compress(
    launch: Launcher, words: Tensor, op: Compress, bias: Tensor, source: PlacedTable, size: int
) -> Tensor:
    """Carries out a `Compress` for a step of `size` tokens."""
    out = bias.new_empty((size, op.size), dtype=torch.float32)
    span = op.rate * (2 if op.overlaps else 1)
    terms = next_power_of_2(span)
    columns = min(next_power_of_2(op.size), max(16, _TILE // terms))
    launch(
        _compress,
        (size, -(-op.size // columns)),
        *(words, *table_arguments(source), bias, out),
        SIZE=op.size,
        RATE=op.rate,
        SPAN=span,
        TERMS=terms,
        COLUMNS=columns,
        TABLE=table_form(source),
    )
    return out


@kernel
def _compress(
    words: tl.tensor,
    source: tl.tensor,
    column: int,
    bias: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    RATE: tl.constexpr,
    SPAN: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TABLE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A mean covers `SPAN` tokens: `RATE`, or twice that if groups overlap."""
    follow(EARLY)
    VALUES: tl.constexpr = SPAN // RATE * SIZE
    token = tl.program_id(0)
    end = position_of(words, token) + 1
    dims = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mean = tl.zeros((COLUMNS,), tl.float32)
    if (end > 0) & (end % RATE == 0):
        terms = tl.arange(0, TERMS)[:, None]
        positions = end - SPAN + terms
        is_term = (terms < SPAN) & (positions >= 0)
        positions = tl.where(is_term, positions, end - 1)
        places = tl.where(positions >= end - RATE, VALUES - SIZE, 0) + dims[None, :]
        held = dims[None, :] < SIZE
        values = source + find_rows(words, token, column, positions, TABLE) + places
        gates = load_rows(values + VALUES, held, tl.float32)
        gates += tl.load(bias + positions % RATE * VALUES + places, held, 0.0)
        gates = tl.where(is_term, gates, -float("inf"))
        weights = tl.exp(gates - tl.max(gates, 0)[None, :])
        mean = tl.sum(weights * load_rows(values, held, tl.float32), 0) / tl.sum(weights, 0)
    tl.store(out + token.to(tl.int64) * SIZE + dims, mean, dims < SIZE)

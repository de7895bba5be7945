"""Kernels that take a token at a time: embedding, RMS norm, the gate, and rotate-and-store."""

import torch
import triton.language as tl
from torch import Tensor

from warmfleet.workers.gpu import inputs
from warmfleet.workers.gpu.launch import Launcher, follow, kernel, next_power_of_2

_HEADER, _TOKEN = tl.constexpr(inputs.HEADER_WORDS), tl.constexpr(inputs.TOKEN_WORDS)
_TILE = 2048  # elements for a program of four warps: two loads of 16 bytes a thread


def _tile(num_rows: int, width: int, whole_rows: bool) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the options of a kernel that starts with `_place`."""
    columns = next_power_of_2(width if whole_rows else min(width, _TILE))
    rows, warps = max(1, _TILE // columns), 4 if columns <= _TILE else 8
    grid = (-(-num_rows // rows), -(-width // columns))
    return grid, {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": warps}


@kernel
def _place(
    num_rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < num_rows) & (columns < WIDTH)


def embed(
    launch: Launcher, words: Tensor, sampled: Tensor, table: Tensor, first_id: int, out: Tensor
) -> Tensor:
    """`table` starts at the token `first_id`. A token outside it gives zeros."""
    grid, options = _tile(len(out), out.shape[1], whole_rows=False)
    launch(_embed, grid, words, sampled, table, out, len(out), first_id, len(table), **options)
    return out


@kernel
def _embed(
    words: tl.tensor,
    sampled: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    first_id: int,
    num_ids: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    rows, columns, live = _place(num_rows, WIDTH, ROWS, COLUMNS)
    ids = tl.load(words + _HEADER + rows * _TOKEN, rows < num_rows, 0)
    ids = tl.where(ids < 0, tl.load(sampled + (-1 - ids), ids < 0, 0), ids) - first_id
    is_held = live & (ids >= 0) & (ids < num_ids)
    found = tl.load(table + ids.to(tl.int64) * WIDTH + columns, is_held, 0.0)
    tl.store(out + rows * WIDTH + columns, found, live)


def normalize(launch: Launcher, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    grid, options = _tile(len(x), x.shape[1], whole_rows=True)
    launch(_normalize, grid, x, weight, out, len(x), float(eps), **options)
    return out


@kernel
def _normalize(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    rows, columns, live = _place(num_rows, WIDTH, ROWS, COLUMNS)
    wide = tl.load(x + rows * WIDTH + columns, live, 0.0).to(tl.float32)
    gains = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    scales = tl.rsqrt(tl.sum(wide * wide, 1) / WIDTH + eps)[:, None]
    tl.store(out + rows * WIDTH + columns, wide * scales * gains, live)


def gate(launch: Launcher, x: Tensor) -> Tensor:
    out = x.new_empty((len(x), x.shape[1] // 2))
    grid, options = _tile(len(x), out.shape[1], whole_rows=False)
    launch(_gate, grid, x, out, len(x), **options)
    return out


@kernel
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-tl.maximum(x, -80.0)))


@kernel
def _gate(
    x: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    rows, columns, live = _place(num_rows, WIDTH, ROWS, COLUMNS)
    gates = tl.load(x + 2 * rows * WIDTH + columns, live, 0.0).to(tl.float32)
    ups = tl.load(x + (2 * rows + 1) * WIDTH + columns, live, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, silu(gates) * ups, live)


def rotate_and_store(
    launch: Launcher,
    words: Tensor,
    qkv: Tensor,
    rotations: Tensor,
    head_norms: Tensor | None,
    eps: float,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """Writes the keys and values to one layer of the pool, and returns the queries."""
    kv_heads, size = keys.shape[-2:]
    heads = qkv.shape[1] // size - 2 * kv_heads
    queries = qkv.new_empty((len(qkv), heads, size))
    half, padded_heads = next_power_of_2(size // 2), next_power_of_2(heads)
    rows = max(1, _TILE // (2 * half * padded_heads))
    launch(
        _rotate_and_store,
        (-(-len(qkv) // rows),),
        words,
        qkv,
        rotations,
        head_norms,
        queries,
        keys,
        values,
        len(qkv),
        float(eps),
        HEADS=heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        BLOCK=keys.shape[1],
        BLOCK_STRIDE=keys.stride(0),
        ROWS=rows,
        PADDED_HEADS=padded_heads,
        PADDED_KV_HEADS=next_power_of_2(kv_heads),
        HALF=half,
        num_warps=4 if half * padded_heads <= _TILE else 8,
    )
    return queries


@kernel
def _move_heads(
    source: tl.tensor,
    target: tl.tensor,
    live: tl.tensor,
    turns: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Tiles are [tokens, heads, half a head]. `turns` and `norm` may be None."""
    heads, dims = tl.arange(0, PADDED)[None, :, None], tl.arange(0, HALF)[None, None, :]
    at, in_head = heads * SIZE + dims, dims < SIZE // 2
    inside = live & (heads < COUNT) & in_head
    low = tl.load(source + at, inside, 0.0).to(tl.float32)
    high = tl.load(source + at + SIZE // 2, inside, 0.0).to(tl.float32)
    if norm is not None:
        scales = tl.rsqrt(tl.sum(low * low + high * high, 2) / SIZE + eps)[:, :, None]
        low *= scales * tl.load(norm + dims, in_head, 0.0).to(tl.float32)
        high *= scales * tl.load(norm + SIZE // 2 + dims, in_head, 0.0).to(tl.float32)
    if turns is not None:
        cos, sin = (
            tl.load(turns + dims, in_head, 0.0),
            tl.load(turns + SIZE // 2 + dims, in_head, 0.0),
        )
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(target + at, low, inside)
    tl.store(target + at + SIZE // 2, high, inside)


@kernel
def _rotate_and_store(
    words: tl.tensor,
    qkv: tl.tensor,
    rotations: tl.tensor,
    head_norms: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    num_rows: int,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]).to(tl.int64)
    token = words + _HEADER + rows * _TOKEN
    turns = rotations + tl.load(token + 1, rows < num_rows, 0).to(tl.int64) * SIZE
    slots = tl.load(token + 2, rows < num_rows, -1).to(tl.int64)
    source, live, stored = (
        qkv + rows * (HEADS + 2 * KV_HEADS) * SIZE,
        slots >= 0,
        slots // BLOCK * BLOCK_STRIDE + slots % BLOCK * KV_HEADS * SIZE,
    )
    key_norm = head_norms + SIZE if head_norms is not None else None
    _move_heads(
        source,
        queries + rows * HEADS * SIZE,
        live,
        turns,
        head_norms,
        eps,
        HEADS,
        PADDED_HEADS,
        SIZE,
        HALF,
    )
    source += HEADS * SIZE
    _move_heads(
        source, keys + stored, live, turns, key_norm, eps, KV_HEADS, PADDED_KV_HEADS, SIZE, HALF
    )
    source += KV_HEADS * SIZE
    _move_heads(
        source, values + stored, live, None, None, eps, KV_HEADS, PADDED_KV_HEADS, SIZE, HALF
    )

"""Turns projected rows into normed, rotated queries, and into keys and values in the pool."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from warmfleet.workers.gpu import inputs
from warmfleet.workers.gpu.elements import to_fp8
from warmfleet.workers.gpu.launch import Launcher, as_bits, follow, kernel, next_power_of_2
from warmfleet.workers.torch.ops import AttentionLayer

_HEADER = tl.constexpr(inputs.HEADER_WORDS)
_TOKEN = tl.constexpr(inputs.TOKEN_WORDS)
_AXES = tl.constexpr(inputs.TOKEN_AXES)
_TILE = 2048  # elements for a program of four warps: two loads of 16 bytes a thread


class LayerPool(NamedTuple):
    """Where a layer's keys and values are."""

    keys: Tensor  # [blocks, block size, KV heads, size]
    values: Tensor
    column: int = 0  # of the window group
    scales: Tensor | None = None  # [2]: what keys and values are divided by


def head_tile(size: int, pairs: int) -> tuple[int, int, int, int]:
    """Returns the `HEAD` of `move_heads`, for a head whose first `2 * pairs` elements turn."""
    return size, pairs, next_power_of_2(pairs), next_power_of_2(size - 2 * pairs)


def token_tiling(num_tokens: int, token_items: int) -> tuple[tuple[int], dict[str, Any]]:
    """Returns the grid and the options of a kernel that starts with `locate_tokens`."""
    rows = max(1, _TILE // token_items)
    num_warps = 4 if token_items <= 2 * _TILE else 8
    return (-(-num_tokens // rows),), {"ROWS": rows, "num_warps": num_warps}


def mean_squares(launch: Launcher, layer: AttentionLayer, qkv: Tensor) -> Tensor:
    """Returns [tokens, 2]: the mean square of all of a token's queries, and of all its keys."""
    num_queries = layer.shape.num_heads * layer.shape.head_size
    num_keys = layer.shape.num_kv_heads * layer.shape.head_size
    out = qkv.new_empty((len(qkv), 2), dtype=torch.float32)
    launch(
        _mean_squares,
        (len(qkv),),
        qkv,
        out,
        WIDTH=qkv.shape[1],
        QUERIES=(num_queries, next_power_of_2(num_queries)),
        KEYS=(num_keys, next_power_of_2(num_keys)),
    )
    return out


def rotate_and_store(
    launch: Launcher,
    words: Tensor,
    layer: AttentionLayer,
    qkv: Tensor,
    eps: float,
    pool: LayerPool,
    squares: Tensor | None = None,
) -> Tensor:
    """Writes any keys and values to the pool, and returns the queries.

    A layer with `wide_norms` needs the `mean_squares` of all ranks.
    """
    shape = layer.shape
    temperature = shape.temperature
    queries = qkv.new_empty((len(qkv), shape.num_heads, shape.head_size))
    padded_heads = next_power_of_2(shape.num_heads)
    grid, tiling = token_tiling(len(qkv), padded_heads * next_power_of_2(shape.head_size))
    launch(
        _rotate_and_store,
        grid,
        words,
        qkv,
        layer.rotations if shape.rope.frequencies else None,
        layer.axes,
        layer.head_norms if squares is None else layer.wide_norms,
        squares,
        queries,
        as_bits(pool.keys),
        as_bits(pool.values),
        pool.scales,
        len(qkv),
        pool.column,
        float(eps),
        int(layer.head_norms is not None and layer.head_norms.dim() == 3),
        WIDTH=qkv.shape[1],
        HEADS=(shape.num_heads, padded_heads),
        KV_HEADS=(shape.num_stored_heads, next_power_of_2(shape.num_stored_heads)),
        HEAD=head_tile(shape.head_size, len(shape.rope.frequencies)),
        NORMS_VALUES=layer.norms_values,
        TEMPERATURE=temperature and (temperature.scale, temperature.period, temperature.offset),
        BLOCK=pool.keys.shape[1],
        BLOCK_STRIDE=pool.keys.stride(0),
        **tiling,
    )
    return queries


@kernel
def _mean_square(row: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """`COUNT` is a number of elements, and the power of two that holds them."""
    columns = tl.arange(0, COUNT[1])
    x = tl.load(row + columns, columns < COUNT[0], 0.0).to(tl.float32)
    return tl.sum(x * x) / COUNT[0]


@kernel
def _mean_squares(
    qkv: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    row = tl.program_id(0).to(tl.int64)
    tl.store(out + 2 * row, _mean_square(qkv + row * WIDTH, QUERIES))
    tl.store(out + 2 * row + 1, _mean_square(qkv + row * WIDTH + QUERIES[0], KEYS))


@kernel
def locate_tokens(
    words: tl.tensor, column: tl.tensor, num_rows: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Returns a program's rows, their words, and their slots, each as [rows, 1, 1]."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]).to(tl.int64)
    token = words + _HEADER + (column * num_rows + rows) * _TOKEN
    return rows, token, tl.load(token + 2, rows < num_rows, -1).to(tl.int64)


@kernel
def find_turns(
    rotations: tl.tensor, axes: tl.tensor, token: tl.tensor, live: tl.tensor, HEAD: tl.constexpr
) -> tl.tensor:
    """Returns each token's row of `rotations`. With `axes`, each pair has a row of its own."""
    if axes is None:
        positions = tl.load(token + 1, live, 0)
    else:
        pairs = tl.arange(0, HEAD[2])[None, None, :]
        positions = tl.load(token + _AXES + tl.load(axes + pairs, pairs < HEAD[1], 0), live, 0)
    return rotations + positions.to(tl.int64) * (2 * HEAD[1])


@kernel
def _put(
    target: tl.tensor, x: tl.tensor, held: tl.tensor, like: tl.tensor, scale: tl.tensor
) -> None:
    """Stores `x`. An FP8 pool gets it rounded to the type of `like`, and divided by any scale."""
    if target.dtype.element_ty == tl.uint8:
        x = x.to(like.dtype.element_ty).to(tl.float32)
        if scale is not None:
            x *= 1 / tl.load(scale)
        tl.store(target, to_fp8(x), held)
    else:
        tl.store(target, x, held)


@kernel
def move_heads(
    source: tl.tensor,
    target: tl.tensor,
    live: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    STRIDES: tl.constexpr,
    turns: tl.tensor = None,
    eps: tl.tensor = None,
    gains: tl.tensor = None,
    factor: tl.tensor = None,
    scale: tl.tensor = None,
) -> None:
    """Copies heads, in tiles of [tokens, heads, part]: each side of the pairs, and the rest.

    `HEADS` is their number, and the power of two that holds it. `HEAD` is from `head_tile`.
    `STRIDES` lead to the next head in the source, the target and the gains. A head is normed if
    there is an `eps`, multiplied by any `gains` and by any `factor` of its token, and then turned.
    """
    SIZE: tl.constexpr = HEAD[0]
    PAIRS: tl.constexpr = HEAD[1]
    heads = tl.arange(0, HEADS[1])[None, :, None]
    is_real = live & (heads < HEADS[0])
    source += heads * STRIDES[0]
    target += heads * STRIDES[1]
    has_gains = live
    if STRIDES[2]:
        gains += heads * STRIDES[2]
        has_gains = is_real

    squares = 0.0
    if PAIRS:
        dims = tl.arange(0, HEAD[2])[None, None, :]
        is_paired = dims < PAIRS
        low = tl.load(source + dims, is_real & is_paired, 0.0).to(tl.float32)
        high = tl.load(source + dims + PAIRS, is_real & is_paired, 0.0).to(tl.float32)
        squares = tl.sum(low * low + high * high, 2)
    if SIZE > 2 * PAIRS:
        others = 2 * PAIRS + tl.arange(0, HEAD[3])[None, None, :]
        rest = tl.load(source + others, is_real & (others < SIZE), 0.0).to(tl.float32)
        squares += tl.sum(rest * rest, 2)
    scales = 1.0 if eps is None else tl.rsqrt(squares / SIZE + eps)[:, :, None]
    if factor is not None:
        scales *= factor

    if PAIRS:
        low *= scales
        high *= scales
        if gains is not None:
            low *= tl.load(gains + dims, has_gains & is_paired, 0.0).to(tl.float32)
            high *= tl.load(gains + PAIRS + dims, has_gains & is_paired, 0.0).to(tl.float32)
        if turns is not None:
            cos = tl.load(turns + dims, is_paired, 0.0)
            sin = tl.load(turns + PAIRS + dims, is_paired, 0.0)
            low, high = low * cos - high * sin, high * cos + low * sin
        _put(target + dims, low, is_real & is_paired, source, scale)
        _put(target + dims + PAIRS, high, is_real & is_paired, source, scale)
    if SIZE > 2 * PAIRS:
        if gains is not None:
            rest *= tl.load(gains + others, has_gains & (others < SIZE), 0.0).to(tl.float32)
        _put(target + others, rest * scales, is_real & (others < SIZE), source, scale)


@kernel
def _rotate_and_store(
    words: tl.tensor,
    qkv: tl.tensor,
    rotations: tl.tensor,
    axes: tl.tensor,
    gains: tl.tensor,
    squares: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kv_scales: tl.tensor,
    num_rows: int,
    column: int,
    eps: tl.tensor,
    has_own_gains: int,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    TEMPERATURE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`gains` are a layer's `head_norms`, or with `squares` its `wide_norms`."""
    follow(EARLY)
    SIZE: tl.constexpr = HEAD[0]
    IS_WIDE: tl.constexpr = squares is not None
    STRIDES: tl.constexpr = (SIZE, SIZE, SIZE if IS_WIDE else 0)
    rows, token, slots = locate_tokens(words, column, num_rows, ROWS)
    live = slots >= 0
    turns = None if rotations is None else find_turns(rotations, axes, token, live, HEAD)

    head_eps = None
    key_gains = None
    query_factor = None
    key_factor = None
    if IS_WIDE:
        key_gains = gains + (HEADS[0] * SIZE + 0 * rows)
        gains += 0 * rows
        query_factor = tl.rsqrt(tl.load(squares + 2 * rows, live, 1.0) + eps)
        key_factor = tl.rsqrt(tl.load(squares + 2 * rows + 1, live, 1.0) + eps)
    elif gains is not None:
        head_eps = eps
        gains += rows * has_own_gains * (2 * SIZE)
        key_gains = gains + SIZE
    if TEMPERATURE is not None:
        num_periods = (tl.load(token + 1, live, 0) + TEMPERATURE[2]) // TEMPERATURE[1]
        heat = 1 + TEMPERATURE[0] * tl.log(1 + num_periods.to(tl.float32))
        query_factor = query_factor * heat if IS_WIDE else heat

    source = qkv + rows * WIDTH
    target = queries + rows * HEADS[0] * SIZE
    move_heads(source, target, live, HEADS, HEAD, STRIDES, turns, head_eps, gains, query_factor)
    if KV_HEADS[0]:
        at = slots // BLOCK * BLOCK_STRIDE + slots % BLOCK * KV_HEADS[0] * SIZE
        source += HEADS[0] * SIZE
        move_heads(
            source,
            keys + at,
            live,
            KV_HEADS,
            HEAD,
            STRIDES,
            turns=turns,
            eps=head_eps,
            gains=key_gains,
            factor=key_factor,
            scale=kv_scales,
        )
        source += KV_HEADS[0] * SIZE
        move_heads(
            source,
            values + at,
            live,
            KV_HEADS,
            HEAD,
            (SIZE, SIZE, 0),
            eps=eps if NORMS_VALUES else None,
            scale=None if kv_scales is None else kv_scales + 1,
        )

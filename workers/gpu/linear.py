"""One kernel for products with weights of any form, with their norm, bias, gate and residual.

A program takes a tile of rows against a strip of the weights, which it widens as it reads them.
The rows are a run of tokens, or some of those that go to one expert.
"""

from dataclasses import astuple
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.elements import above_2_23, activate, from_e2m1, from_fp8
from warmfleet.workers.gpu.launch import Launcher, as_bits, follow, kernel, next_power_of_2
from warmfleet.workers.runner.torch_matrix import TorchMatrix
from warmfleet.workers.runner.torch_model import Projection

THIN_ROWS = 16  # So few are bound by reading the weights.
TILE_ROWS = (THIN_ROWS, 64, 128)
_THIN_TURN_BYTES = 512  # of each row of activations. With fewer, Triton loads the gains late.


class ExpertPairs(NamedTuple):
    """Which rows go to each expert. A pair is `token * per_token + choice`."""

    counts: Tensor  # [experts]
    pairs: Tensor  # [experts, tokens]
    per_token: int


def tile_rows_for(num_rows: float) -> int:
    return next((rows for rows in TILE_ROWS if num_rows <= rows), TILE_ROWS[-1])


def may_fuse_norm(dtype: torch.dtype) -> bool:
    """The kernel applies a norm's gains before its scale, which could overflow float16."""
    return dtype != torch.float16


def project(
    launch: Launcher,
    gpu: Gpu,
    tile_rows: int,
    projection: Projection,
    x: Tensor,
    onto: Tensor | None = None,
    groups: ExpertPairs | None = None,
) -> Tensor:
    """With `groups` the result has a row for each pair, and so has `x` unless it is gated."""
    weight, activation = projection.weight, projection.activation
    num_rows, num_tiles, sharing = len(x), -(-len(x) // tile_rows), 1
    if groups is not None:
        num_experts, num_tokens = groups.pairs.shape
        num_rows, sharing = num_tokens * groups.per_token, groups.per_token if activation else 1
        num_tiles = min(num_rows, num_experts + num_rows // tile_rows)
    tiling = _tiling(gpu, tile_rows, weight, x.element_size(), bool(activation or groups))
    width = weight.num_outputs // (1 + bool(activation))
    out = x.new_empty((num_rows, width)) if onto is None else onto
    group = weight.group or next_power_of_2(max(weight.num_columns, tiling["TURN"]))
    launch(
        _project,
        (-(-weight.num_outputs // tiling["STRIP"]), num_tiles),
        x,
        projection.norm,
        *map(as_bits, (weight.values, weight.scales, weight.zeros, weight.order)),
        projection.bias,
        *(groups[:2] if groups else (None, None)),
        out,
        groups.pairs.shape[1] if groups else num_rows,
        float(projection.eps),
        INPUTS=x.shape[1],
        OUTPUTS=weight.num_outputs,
        DEPTH=weight.num_columns,
        IS_4BIT=weight.is_4bit,
        GROUP=group,
        SPAN=min(group & -group, tiling["TURN"]),
        EXPERTS=len(groups.counts) if groups else 0,
        PADDED_EXPERTS=next_power_of_2(len(groups.counts)) if groups else 0,
        SHARING=sharing,
        ACTIVATION=activation and astuple(activation),
        ADDS=onto is not None,
        **tiling,
    )
    return out


def _tiling(
    gpu: Gpu, rows: int, weight: TorchMatrix, item_bytes: int, is_broad: bool
) -> dict[str, int]:
    if rows == THIN_ROWS:
        # Strips of 32 weight rows, unless that would leave half the processors without one.
        strip = 32 if is_broad or weight.num_outputs >= 16 * gpu.num_processors else 16
        turn, warps = _THIN_TURN_BYTES // item_bytes, strip // 8
    elif item_bytes == 4:  # The matrix units would round float32; without them registers run out.
        rows, strip, turn, warps = rows, 64, 32, 8
    else:
        strip, turn, warps = rows, 64, rows // 16
    turn = max(32, min(turn, next_power_of_2(weight.num_columns)))
    stages = min(4, gpu.shared_memory_bytes // ((rows + strip) * turn * item_bytes + 4096))
    return {"ROWS": rows, "STRIP": strip, "TURN": turn, "num_warps": warps, "num_stages": stages}


@kernel
def _strip(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    k: tl.tensor,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_4BIT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    STRIP: tl.constexpr,
    TURN: tl.constexpr,
) -> tl.tensor:
    """[strip, turn] of the weights, from column `k`. Each `SPAN` of columns is in one group."""
    PER_VALUE: tl.constexpr = 1 + IS_4BIT
    left = TURN if DEPTH % TURN == 0 else DEPTH - k
    at = tl.arange(0, TURN // PER_VALUE)[None, :]
    starts = values + outputs[:, None].to(tl.int64) * (DEPTH // PER_VALUE) + k // PER_VALUE
    found = tl.load(starts + at, at < left // PER_VALUE, 0)
    if scales is not None:
        spans = tl.arange(0, TURN // SPAN)[None, :] * SPAN
        places = (k + spans) // GROUP * OUTPUTS + outputs[:, None]
        factors = tl.load(scales + places, spans < left, 0)
        if factors.dtype == tl.uint8:  # exponents
            factors = (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        if IS_4BIT:
            found = tl.interleave(found & 15, found >> 4)
        found = found.reshape(STRIP, TURN // SPAN, SPAN)
        if zeros is not None:
            origins = above_2_23(tl.load(zeros + places, spans < left, 0))
            found = above_2_23(found) - origins[:, :, None]
        else:
            found = from_e2m1(found) if IS_4BIT else from_fp8(found)
        found = (found.to(tl.float32) * factors.to(tl.float32)[:, :, None]).reshape(STRIP, TURN)
    return found


@kernel
def _project(
    x: tl.tensor,
    norm: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    eps: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_4BIT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    SHARING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    STRIP: tl.constexpr,
    TURN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`SHARING` rows of the result have one row of `x`. A gated strip is gates, and then ups."""
    follow(EARLY)
    tile = tl.program_id(1)
    if counts is None:
        rows = tile * ROWS + tl.arange(0, ROWS)
        live = rows < num_tokens
    else:
        experts = tl.arange(0, PADDED_EXPERTS)
        num_tiles = (tl.load(counts + experts, experts < EXPERTS, 0) + ROWS - 1) // ROWS
        is_before = tl.cumsum(num_tiles, 0) <= tile
        expert = tl.sum(is_before.to(tl.int32), 0).to(tl.int64)
        if expert >= EXPERTS:
            return
        members = (tile - tl.sum(tl.where(is_before, num_tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        live = members < tl.load(counts + expert)
        rows = tl.load(pairs + expert * num_tokens + members, live, 0)
        values += expert * (OUTPUTS * DEPTH // (1 + IS_4BIT))
        if scales is not None:
            scales += expert * ((DEPTH + GROUP - 1) // GROUP * OUTPUTS)
        if zeros is not None:
            zeros += expert * ((DEPTH + GROUP - 1) // GROUP * OUTPUTS)
        if order is not None:
            order += expert * DEPTH
        if bias is not None:
            bias += expert * OUTPUTS

    HALVES: tl.constexpr = 1 if ACTIVATION is None else 2
    WIDTH: tl.constexpr = OUTPUTS // HALVES
    PART: tl.constexpr = STRIP // HALVES
    lanes, ks = tl.arange(0, STRIP), tl.arange(0, TURN)[None, :]
    outputs = tl.program_id(0) * PART + (lanes if HALVES == 1 else lanes % PART)
    if WIDTH % PART != 0:
        outputs = tl.minimum(outputs, WIDTH - 1)
    outputs += lanes // PART * WIDTH
    sources = x + (rows // SHARING).to(tl.int64)[:, None] * INPUTS
    # In large tiles, only the left side of a product can come from registers.
    IS_SWAPPED: tl.constexpr = scales is not None and ROWS > 16
    total = tl.zeros((STRIP, ROWS) if IS_SWAPPED else (ROWS, STRIP), tl.float32)
    squares = tl.zeros((ROWS, TURN), tl.float32)
    for k in range(0, DEPTH, TURN):
        inside = ks < (TURN if DEPTH % TURN == 0 else DEPTH - k)
        inputs = ks + k if order is None else tl.load(order + ks + k, inside, 0)
        a = tl.load(sources + inputs, live[:, None] & inside, 0.0)
        if norm is not None:
            squares += a.to(tl.float32) * a.to(tl.float32)
            a *= tl.load(norm + inputs, inside, 0.0).to(a.dtype)
        b = _strip(
            values, scales, zeros, outputs, k, OUTPUTS, DEPTH, IS_4BIT, GROUP, SPAN, STRIP, TURN
        ).to(a.dtype)
        if IS_SWAPPED:
            total = tl.dot(b, a.T, total, input_precision="ieee")
        else:
            total = tl.dot(a, b.T, total, input_precision="ieee")
    result = total.T if IS_SWAPPED else total
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares, 1) / DEPTH + eps)[:, None]
    if bias is not None:
        result += tl.load(bias + outputs)[None, :].to(tl.float32)
    if ACTIVATION is not None:
        gates, ups = result.reshape(ROWS, 2, PART).permute(0, 2, 1).split()
        result = activate(gates, ups, ACTIVATION)
    columns = tl.program_id(0) * PART + tl.arange(0, PART)[None, :]
    targets, held = (
        out + rows.to(tl.int64)[:, None] * WIDTH + columns,
        live[:, None] & (columns < WIDTH),
    )
    if ADDS:
        result += tl.load(targets, held, 0.0).to(tl.float32)
    tl.store(targets, result, held)

"""One kernel for products with weights of any form, with their norm, bias, gate and residual.

A program takes a tile of rows against a strip of the weights, which it widens as it reads them.
The rows are a run of tokens, or some of those that go to one expert.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.elements import (
    above_2_23,
    activate,
    activation_fields,
    from_e2m1,
    from_fp8,
)
from warmfleet.workers.gpu.launch import Launcher, as_bits, follow, kernel, next_power_of_2
from warmfleet.workers.torch.matrix import TorchMatrix
from warmfleet.workers.torch.ops import Projection

THIN_ROWS = 16  # So few are bound by reading the weights.
TILE_ROWS = (THIN_ROWS, 64, 128)
MIDDLE_ROWS = TILE_ROWS[1]
_THIN_TURN_BYTES = 512  # of each row of activations. With fewer, Triton loads the gains late.
# By the rows of a tile: how many programs a processor needs, to be busy while some wait for memory.
_PROGRAMS_PER_PROCESSOR = {THIN_ROWS: 4, 64: 2, 128: 1}
_MAX_SPLITS = 8
_MIN_SPLIT_TURNS = 4  # With fewer, adding the splits up would cost more than they save.


class RowsByExpert(NamedTuple):
    """A step's rows sorted by expert. Each token has a row for each expert that it chose."""

    ends: Tensor  # [experts]: where each one's rows end. Those of padding come after the last.
    tokens: Tensor  # [rows]: the token of each


class _Tiling(NamedTuple):
    rows: int
    strip: int  # outputs
    turn: int  # inputs at a time
    num_warps: int
    num_stages: int


def tile_rows_for(num_rows: float) -> int:
    return next((rows for rows in TILE_ROWS if num_rows <= rows), TILE_ROWS[-1])


def may_fuse_norm(dtype: torch.dtype) -> bool:
    """The kernel applies a norm's gains before its scale, which could overflow float16."""
    return dtype != torch.float16


class ProductKernel:
    """Launches the kernel, and owns the memory in which the splits of a product meet.

    A quantized product of few rows and outputs has too few tiles to fill the GPU: 128 rows against
    4,096 outputs are 32 programs, for 132 processors. So its inputs are split among several
    programs. Each stores its sums, and whichever finishes last adds them all up, in a fixed order.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        max_tiles = gpu.num_processors * max(_PROGRAMS_PER_PROCESSOR.values())
        max_sums = gpu.num_processors * TILE_ROWS[-1] ** 2
        self._split_sums = torch.empty(max_sums, dtype=torch.float32, device=gpu.where)
        self._num_finished = torch.zeros(max_tiles, dtype=torch.int32, device=gpu.where)

    def __call__(
        self,
        launch: Launcher,
        tile_rows: int,
        projection: Projection,
        x: Tensor,
        onto: Tensor | None = None,
        experts: RowsByExpert | None = None,
    ) -> Tensor:
        """Returns the product, or adds it to `onto`.

        With `experts` the result has their rows. So has `x`, unless the projection has the
        activation, and so comes first and reads a row for each token.
        """
        weight, activation = projection.weight, projection.activation
        num_rows = len(experts.tokens) if experts else len(x)
        num_experts = len(experts.ends) if experts else 0
        num_tiles = -(-num_rows // tile_rows)
        if experts:  # Each expert's last tile may be nearly empty.
            num_tiles = min(num_rows, num_experts + num_rows // tile_rows)
        tiling = self._tiling(tile_rows, weight, x.element_size(), bool(activation or experts))
        num_strips = -(-weight.num_outputs // tiling.strip)
        # A fused norm needs a whole row in one program.
        may_split = weight.scales is not None and not experts and projection.norm is None
        may_split &= not launch.is_exact  # The number of splits depends on that of the rows.
        num_splits = self._num_splits(tiling, num_strips * num_tiles, weight) if may_split else 1
        width = weight.num_outputs // (2 if activation and activation.is_gated else 1)
        out = x.new_empty((num_rows, width)) if onto is None else onto
        group = weight.group or next_power_of_2(max(weight.num_columns, tiling.turn))
        launch(
            _project,
            (num_strips, num_tiles, num_splits),
            x,
            projection.norm,
            *map(as_bits, (weight.values, weight.scales, weight.zeros, weight.order)),
            weight.row_scales,
            projection.bias,
            experts.ends if experts else None,
            experts.tokens if experts and activation else None,
            self._split_sums if may_split else None,
            self._num_finished if may_split else None,
            out,
            num_rows,
            float(projection.eps),
            INPUTS=x.shape[1],
            OUTPUTS=weight.num_outputs,
            WIDTH=width,
            DEPTH=weight.num_columns,
            IS_4BIT=weight.is_4bit,
            HAS_FP8_SCALES=weight.row_scales is not None,
            GROUP=group,
            SPAN=min(group & -group, tiling.turn),
            EXPERTS=num_experts,
            PADDED_EXPERTS=next_power_of_2(num_experts) if experts else 0,
            ACTIVATION=activation and activation_fields(activation),
            ADDS=onto is not None,
            ROWS=tiling.rows,
            STRIP=tiling.strip,
            TURN=tiling.turn,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            # Two such programs then fit a processor, and one multiplies while the other widens.
            maxnreg=128 if may_split and tiling.strip == TILE_ROWS[-1] else None,
        )
        return out

    def _tiling(self, rows: int, weight: TorchMatrix, item_bytes: int, is_broad: bool) -> _Tiling:
        gpu = self._gpu
        if rows == THIN_ROWS:
            # Strips of 32 weight rows, unless that would leave half the processors without one.
            strip = 32 if is_broad or weight.num_outputs >= 16 * gpu.num_processors else 16
            turn, warps = _THIN_TURN_BYTES // item_bytes, strip // 8
        elif item_bytes == 4:
            # The matrix units would round float32, and without them registers run out sooner.
            strip, turn, warps = 64, 32, 8
        else:
            strip, turn, warps = rows, 64, rows // 16
        turn = max(32, min(turn, next_power_of_2(weight.num_columns)))
        stages = min(4, gpu.shared_memory_bytes // ((rows + strip) * turn * item_bytes + 4096))
        return _Tiling(rows, strip, turn, warps, stages)

    def _num_splits(self, tiling: _Tiling, num_programs: int, weight: TorchMatrix) -> int:
        to_fill = self._gpu.num_processors * _PROGRAMS_PER_PROCESSOR[tiling.rows] // num_programs
        worth_it = weight.num_columns // (_MIN_SPLIT_TURNS * tiling.turn)
        return max(1, min(to_fill, worth_it, _MAX_SPLITS))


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
    HAS_FP8_SCALES: tl.constexpr,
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
        if HAS_FP8_SCALES:
            factors = from_fp8(factors)
        elif factors.dtype == tl.uint8:  # exponents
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
def _finished(total: tl.tensor) -> tl.tensor:
    """Returns `total`, once the product that makes it has ended.

    On Hopper, Triton lets a product run on into the next turn of its loop. If its left side is in
    registers, that turn overwrites them while they are still read (triton#9433). An instruction
    that the compiler cannot see through makes it wait first.
    """
    if cuda_capability_geq(9, 0):
        total = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=f,f", [total], tl.float32, is_pure=True, pack=1
        )
    return total


@kernel
def _store_result(
    result: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    outputs: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PART: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    """Applies the bias and the activation to some rows of a strip, and stores `PART` columns."""
    if bias is not None:
        result += tl.load(bias + outputs)[None, :].to(tl.float32)
    if result.shape[1] != PART:
        gates, ups = result.reshape(result.shape[0], 2, PART).permute(0, 2, 1).split()
        result = activate(gates, ups, ACTIVATION)
    elif ACTIVATION is not None:
        result = activate(result, result, ACTIVATION)
    columns = tl.program_id(0) * PART + tl.arange(0, PART)[None, :]
    targets = out + rows.to(tl.int64)[:, None] * WIDTH + columns
    held = live[:, None] & (columns < WIDTH)
    if ADDS:
        result += tl.load(targets, held, 0.0).to(tl.float32)
    tl.store(targets, result, held)


@kernel
def _project(
    x: tl.tensor,
    norm: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    ends: tl.tensor,
    tokens: tl.tensor,
    split_sums: tl.tensor,
    num_finished: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    eps: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_4BIT: tl.constexpr,
    HAS_FP8_SCALES: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    STRIP: tl.constexpr,
    TURN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The grid is [strips, tiles, splits]. A gated strip is some gates, and then their ups."""
    follow(EARLY)
    tile = tl.program_id(1)
    if ends is None:
        rows = tile * ROWS + tl.arange(0, ROWS)
        live = rows < num_rows
    else:
        # Tiles are numbered through all experts in turn, so count those of the earlier ones.
        experts = tl.arange(0, PADDED_EXPERTS)
        counts = tl.load(ends + experts, experts < EXPERTS, 0)
        counts -= tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), 0)
        num_tiles = (counts + ROWS - 1) // ROWS
        is_before = tl.cumsum(num_tiles, 0) <= tile
        expert = tl.sum(is_before.to(tl.int32), 0).to(tl.int64)
        if expert >= EXPERTS:
            return
        own_tile = tile - tl.sum(tl.where(is_before, num_tiles, 0), 0)
        rows = tl.load(ends + expert - 1, expert > 0, 0) + own_tile * ROWS + tl.arange(0, ROWS)
        live = rows < tl.load(ends + expert)
        values += expert * (OUTPUTS * DEPTH // (1 + IS_4BIT))
        if scales is not None:
            scales += expert * ((DEPTH + GROUP - 1) // GROUP * OUTPUTS)
        if zeros is not None:
            zeros += expert * ((DEPTH + GROUP - 1) // GROUP * OUTPUTS)
        if order is not None:
            order += expert * DEPTH
        if row_scales is not None:
            row_scales += expert * OUTPUTS
        if bias is not None:
            bias += expert * OUTPUTS

    HALVES: tl.constexpr = OUTPUTS // WIDTH
    PART: tl.constexpr = STRIP // HALVES
    lanes, ks = tl.arange(0, STRIP), tl.arange(0, TURN)[None, :]
    outputs = tl.program_id(0) * PART + (lanes if HALVES == 1 else lanes % PART)
    if WIDTH % PART != 0:
        outputs = tl.minimum(outputs, WIDTH - 1)
    outputs += lanes // PART * WIDTH
    source_rows = rows if tokens is None else tl.load(tokens + rows, live, 0)
    sources = x + source_rows.to(tl.int64)[:, None] * INPUTS
    first_turn = 0
    end_turn = (DEPTH + TURN - 1) // TURN
    if split_sums is not None:
        first_turn = end_turn * tl.program_id(2) // tl.num_programs(2)
        end_turn = end_turn * (tl.program_id(2) + 1) // tl.num_programs(2)

    # In large tiles, only the left side of a product can come from registers.
    IS_SWAPPED: tl.constexpr = scales is not None and ROWS > 16
    total = tl.zeros((STRIP, ROWS) if IS_SWAPPED else (ROWS, STRIP), tl.float32)
    squares = tl.zeros((ROWS, TURN), tl.float32)
    for turn in range(first_turn, end_turn):
        k = turn * TURN
        inside = ks < (TURN if DEPTH % TURN == 0 else DEPTH - k)
        inputs = ks + k if order is None else tl.load(order + ks + k, inside, 0)
        a = tl.load(sources + inputs, live[:, None] & inside, 0.0)
        if norm is not None:
            squares += a.to(tl.float32) * a.to(tl.float32)
            a *= tl.load(norm + inputs, inside, 0.0).to(a.dtype)
        b = _strip(
            values,
            scales,
            zeros,
            outputs,
            k,
            OUTPUTS,
            DEPTH,
            IS_4BIT,
            HAS_FP8_SCALES,
            GROUP,
            SPAN,
            STRIP,
            TURN,
        ).to(a.dtype)
        if IS_SWAPPED:
            total = _finished(tl.dot(b, a.T, total, input_precision="ieee"))
        else:
            total = tl.dot(a, b.T, total, input_precision="ieee")
    result = total.T if IS_SWAPPED else total

    if row_scales is not None:
        result *= tl.load(row_scales + outputs)[None, :]
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares, 1) / DEPTH + eps)[:, None]

    num_splits = 1 if split_sums is None else tl.num_programs(2)
    if split_sums is None or num_splits == 1:
        _store_result(result, rows, live, outputs, bias, out, WIDTH, PART, ACTIVATION, ADDS)
    else:
        place = tile * tl.num_programs(0) + tl.program_id(0)
        sums = split_sums + place * num_splits * (ROWS * STRIP) + lanes[None, :]
        own_sums = sums + (tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None]) * STRIP
        tl.store(own_sums, result, live[:, None])
        tl.debug_barrier()  # One thread counts for the program, so all must have stored.
        if tl.atomic_add(num_finished + place, 1, sem="acq_rel") == num_splits - 1:
            tl.store(num_finished + place, 0)  # for the next launch
            # A whole tile at a time would take the registers of a processor's second program.
            SOME_ROWS: tl.constexpr = min(ROWS, 32)
            for first in range(0, ROWS, SOME_ROWS):
                some = first + tl.arange(0, SOME_ROWS)
                is_real = tile * ROWS + some < num_rows
                whole = tl.zeros((SOME_ROWS, STRIP), tl.float32)
                for split in range(num_splits):
                    at = sums + (split * ROWS + some[:, None]) * STRIP
                    # Past this processor's own cache, which may hold an earlier product's sums.
                    whole += tl.load(at, is_real[:, None], 0.0, cache_modifier=".cg")
                some += tile * ROWS
                _store_result(
                    whole, some, is_real, outputs, bias, out, WIDTH, PART, ACTIVATION, ADDS
                )

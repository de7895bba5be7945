"""A projection of a few rows in one kernel, with its norm, bias, gate and residual.

So few rows are bound by reading the weights. Each program streams a strip of them once.
"""

import torch
import triton.language as tl
from torch import Tensor

from warmfleet.workers.gpu.launch import Launcher, follow, kernel, next_power_of_2
from warmfleet.workers.gpu.rowwise import silu
from warmfleet.workers.runner.torch_model import Projection

THIN_ROWS = 16
_STRIP_ROW_BYTES = 512  # of each row, in one turn. With fewer, Triton loads the gains late.


def project_thin(
    launch: Launcher, projection: Projection, x: Tensor, onto: Tensor | None, num_processors: int
) -> Tensor:
    weight, is_gated = projection.weight, projection.is_gated
    width, depth = len(weight) // (1 + is_gated), weight.shape[1]
    # Strips of 32 weight rows, unless that would leave half the processors without one.
    strip = 32 if width >= 16 * num_processors and not is_gated else 16
    turn = _STRIP_ROW_BYTES // x.element_size()
    out = x.new_empty((len(x), width)) if onto is None else onto
    launch(
        _project,
        (-(-width // strip),),
        x,
        projection.norm,
        weight,
        projection.bias,
        out,
        len(x),
        float(projection.eps),
        WIDTH=width,
        DEPTH=depth,
        IS_GATED=is_gated,
        ADDS=onto is not None,
        ROWS=THIN_ROWS,
        STRIP=strip,
        TURN=max(16, min(turn, next_power_of_2(depth))),
        num_warps=strip // 8,
        num_stages=4,
    )
    return out


def may_fuse_norm(dtype: torch.dtype) -> bool:
    """The kernel applies a norm's gains before its scale, which could overflow float16."""
    return dtype != torch.float16


@kernel
def _project(
    x: tl.tensor,
    norm: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_GATED: tl.constexpr,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    STRIP: tl.constexpr,
    TURN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    rows, ks = tl.arange(0, ROWS)[:, None], tl.arange(0, TURN)[None, :]
    columns = tl.program_id(0) * STRIP + tl.arange(0, STRIP)
    safe_columns = tl.minimum(columns, WIDTH - 1).to(tl.int64)
    sources = x + rows * DEPTH + ks
    weights = weight + safe_columns[:, None] * DEPTH + ks
    up_weights = weight + (safe_columns[:, None] + WIDTH) * DEPTH + ks
    total, ups = tl.zeros((ROWS, STRIP), tl.float32), tl.zeros((ROWS, STRIP), tl.float32)
    squares = tl.zeros((ROWS, TURN), tl.float32)
    for k in range(0, DEPTH, TURN):
        inside = ks < (TURN if DEPTH % TURN == 0 else DEPTH - k)
        a = tl.load(sources + k, (rows < num_rows) & inside, 0.0)
        if norm is not None:
            squares += a.to(tl.float32) * a.to(tl.float32)
            a *= tl.load(norm + ks + k, inside, 0.0)
        total = tl.dot(a, tl.load(weights + k, inside, 0.0).T, total, input_precision="ieee")
        if IS_GATED:
            ups = tl.dot(a, tl.load(up_weights + k, inside, 0.0).T, ups, input_precision="ieee")
    if norm is not None:
        scales = tl.rsqrt(tl.sum(squares, 1) / DEPTH + eps)[:, None]
        total, ups = total * scales, ups * scales
    if bias is not None:
        total += tl.load(bias + safe_columns)[None, :].to(tl.float32)
        if IS_GATED:
            ups += tl.load(bias + safe_columns + WIDTH)[None, :].to(tl.float32)
    if IS_GATED:
        total = silu(total) * ups
    targets = out + rows * WIDTH + columns[None, :]
    live = (rows < num_rows) & (columns[None, :] < WIDTH)
    if ADDS:
        total += tl.load(targets, live, 0.0).to(tl.float32)
    tl.store(targets, total, live)

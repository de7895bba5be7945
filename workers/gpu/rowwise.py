"""Kernels that take a token at a time: embedding, RMS norm and the gate."""

import torch
import triton.language as tl
from torch import Tensor

from warmfleet.models.builder import Activation
from warmfleet.workers.gpu import inputs
from warmfleet.workers.gpu.elements import FP8_MAX, activate, activation_fields, sigmoid, to_fp8
from warmfleet.workers.gpu.fp8 import Rounded
from warmfleet.workers.gpu.launch import Launcher, as_bits, follow, kernel, next_power_of_2
from warmfleet.workers.torch.ops import gates_and_ups

_HEADER, _TOKEN = tl.constexpr(inputs.HEADER_WORDS), tl.constexpr(inputs.TOKEN_WORDS)
_TILE = 2048  # elements for a program of four warps: two loads of 16 bytes a thread


def tile(num_rows: int, width: int, whole_rows: bool) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the options of a kernel that starts with `place`."""
    columns = next_power_of_2(width if whole_rows else min(width, _TILE))
    rows = max(1, _TILE // columns)
    warps = 4 if columns <= _TILE else min(32, max(8, columns // 1024))
    grid = (-(-num_rows // rows), -(-width // columns))
    return grid, {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": warps}


@kernel
def place(
    num_rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < num_rows) & (columns < WIDTH)


def embed(
    launch: Launcher, words: Tensor, sampled: Tensor, table: Tensor, first_id: int, out: Tensor
) -> Tensor:
    """`table` starts at the token `first_id`. A token outside it gives zeros."""
    grid, options = tile(len(out), out.shape[1], whole_rows=False)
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
    rows, columns, live = place(num_rows, WIDTH, ROWS, COLUMNS)
    ids = tl.load(words + _HEADER + rows * _TOKEN, rows < num_rows, 0)
    ids = tl.where(ids < 0, tl.load(sampled + (-1 - ids), ids < 0, 0), ids) - first_id
    is_held = live & (ids >= 0) & (ids < num_ids)
    found = tl.load(table + ids.to(tl.int64) * WIDTH + columns, is_held, 0.0)
    tl.store(out + rows * WIDTH + columns, found, live)


@kernel
def _store_rows(
    out: tl.tensor,
    scales: tl.tensor,
    scales_stride: tl.tensor,
    wide: tl.tensor,
    num_rows: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Stores a program's tile. With `scales`, it is rounded into the fields of a `Rounded`."""
    ROWS: tl.constexpr = wide.shape[0]
    COLUMNS: tl.constexpr = wide.shape[1]
    rows, columns, live = place(num_rows, WIDTH, ROWS, COLUMNS)
    if scales is None:
        tl.store(out + rows * WIDTH + columns, wide, live)
    else:
        SPAN: tl.constexpr = GROUP if GROUP else COLUMNS
        spans = wide.reshape(ROWS, COLUMNS // SPAN, SPAN)
        factors = tl.maximum(tl.max(tl.abs(spans), 2), 1e-12) / FP8_MAX
        narrow = to_fp8(spans * (1 / factors)[:, :, None])
        tl.store(out + rows * WIDTH + columns, narrow.reshape(ROWS, COLUMNS), live)
        groups = tl.program_id(1) * (COLUMNS // SPAN) + tl.arange(0, COLUMNS // SPAN)[None, :]
        is_real = (rows < num_rows) & (groups * SPAN < WIDTH)
        tl.store(scales + groups * scales_stride + rows, factors, is_real)


def _targets(out: Tensor | Rounded) -> tuple[Tensor | None, Tensor | None, int]:
    """Returns the first arguments of `_store_rows`."""
    if isinstance(out, Rounded):
        return as_bits(out.values), out.scales, out.scales.stride(0)
    return out, None, 0


def normalize(
    launch: Launcher,
    x: Tensor,
    weight: Tensor,
    eps: float,
    onto: Tensor | None = None,
    gates: Tensor | None = None,
) -> Tensor:
    """Norms each run of a weight's width, and multiplies by the `silu` of any `gates`.

    With `gates`, `weight` may have a row for each token.
    """
    out = torch.empty_like(x) if onto is None else onto
    width = weight.shape[-1]
    grid, options = tile(x.numel() // width, width, whole_rows=True)
    launch(
        _normalize,
        grid,
        *(x, weight, gates, *_targets(out), x.numel() // width, float(eps)),
        int(weight.dim() == 2),
        RUNS=x.shape[1] // width,
        GATES_STRIDE=0 if gates is None else gates.stride(0),
        ADDS=onto is not None,
        GROUP=0,
        **options,
    )
    return out


def normalize_to_fp8(
    launch: Launcher, x: Tensor, weight: Tensor | None, eps: float, group: int
) -> Rounded:
    """Norms each row, unless there is no `weight`, and rounds it in the same pass."""
    out = Rounded.empty(x, group)
    grid, options = tile(len(x), x.shape[1], whole_rows=True)
    launch(
        _normalize,
        grid,
        *(x, weight, None, *_targets(out), len(x), float(eps), 0),
        RUNS=1,
        GATES_STRIDE=0,
        ADDS=False,
        GROUP=group,
        **options,
    )
    return out


@kernel
def _normalize(
    x: tl.tensor,
    weight: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    scales_stride: int,
    num_rows: int,
    eps: tl.tensor,
    has_own_weights: int,
    RUNS: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    ADDS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    rows, columns, live = place(num_rows, WIDTH, ROWS, COLUMNS)
    wide = tl.load(x + rows * WIDTH + columns, live, 0.0).to(tl.float32)
    if weight is not None:
        if gates is None:
            gains = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
        else:
            own = weight + rows // RUNS * has_own_weights * WIDTH
            gains = tl.load(own + columns, live, 0.0).to(tl.float32)
        wide = wide * tl.rsqrt(tl.sum(wide * wide, 1) / WIDTH + eps)[:, None] * gains
    if gates is not None:
        at = rows // RUNS * GATES_STRIDE + rows % RUNS * WIDTH + columns
        found = tl.load(gates + at, live, 0.0).to(tl.float32)
        wide *= found * sigmoid(found)
    if ADDS:
        wide += tl.load(out + rows * WIDTH + columns, live, 0.0).to(tl.float32)
    _store_rows(out, scales, scales_stride, wide, num_rows, GROUP, WIDTH)


def gate(launch: Launcher, activation: Activation | None, gates: Tensor, ups: Tensor) -> Tensor:
    """With no activation, `sigmoid(gates) * ups`. Each may be some columns of a wider tensor."""
    out = gates.new_empty(gates.shape)
    _launch_gate(launch, activation, gates, ups, out, group=0, whole_rows=False)
    return out


def gate_to_fp8(launch: Launcher, activation: Activation, inner: Tensor, group: int) -> Rounded:
    """Joins the two halves of each row, and rounds the result in the same pass."""
    gates, ups = gates_and_ups(activation, inner)
    out = Rounded.empty(gates, group)
    _launch_gate(launch, activation, gates, ups, out, group, whole_rows=not group)
    return out


def _launch_gate(
    launch: Launcher,
    activation: Activation | None,
    gates: Tensor,
    ups: Tensor,
    out: Tensor | Rounded,
    group: int,
    whole_rows: bool,
) -> None:
    grid, options = tile(len(gates), gates.shape[1], whole_rows)
    launch(
        _gate,
        grid,
        *(gates, ups, *_targets(out), len(gates)),
        GATES_STRIDE=gates.stride(0),
        UPS_STRIDE=ups.stride(0),
        ACTIVATION=activation_fields(activation) if activation else ("sigmoid",),
        GROUP=group,
        **options,
    )


@kernel
def _gate(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    scales_stride: int,
    num_rows: int,
    GATES_STRIDE: tl.constexpr,
    UPS_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    rows, columns, live = place(num_rows, WIDTH, ROWS, COLUMNS)
    left = tl.load(gates + rows * GATES_STRIDE + columns, live, 0.0).to(tl.float32)
    right = tl.load(ups + rows * UPS_STRIDE + columns, live, 0.0).to(tl.float32)
    wide = activate(left, right, ACTIVATION)
    _store_rows(out, scales, scales_stride, wide, num_rows, GROUP, WIDTH)

"""Kernels that take a token at a time: RMS norm, and the rotation with the cache write."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.checkpoint.config import ModelConfig
from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.workers.cpu.machine import LANES
from warmfleet.workers.cpu.memory import activations, aligned_zeros
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.simd import at, fma, lane_sum, load, splat, store
from warmfleet.workers.cpu.sizing import stored_head_size
from warmfleet.workers.cpu.tasks import scratch_of, subroutine, take_task, task_of

_TASK_ROWS = 8


class _Norm(NamedTuple):
    num_rows: Longs
    x: Floats
    weight: Floats
    out: NDArray[Any]
    stride: int
    out_stride: int
    size: int
    eps: float


def rms_norm(
    num_rows: Longs, x: Floats, weight: Floats, out: NDArray[Any], size: int, eps: float
) -> KernelCall:
    """Over the first `size` columns. The padding of `x` and `weight` is zero."""
    return KernelCall(
        _rms_norm, _Norm(num_rows, x, weight, out, x.shape[1], out.shape[1], size, float(eps))
    )


@subroutine
def _normalize(x: Floats, weight: Floats, out: Floats, size: int, eps: float) -> None:
    squares = splat(0)
    for index in range(0, size, LANES):
        squares = fma(load(x, index), load(x, index), squares)
    scale = splat(1 / math.sqrt(lane_sum(squares) / size + eps))
    for index in range(0, size, LANES):
        store(out, index, load(x, index) * scale * load(weight, index))


def _rms_norm(arguments: Cell[_Norm], thread: Floats) -> int:
    op = arguments[0]
    num_tasks: int = (op.num_rows[0] + _TASK_ROWS - 1) // _TASK_ROWS
    while take_task(thread, num_tasks):
        task = task_of(thread)
        for row in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, op.num_rows[0])):
            x, out = at(op.x, row * op.stride), at(op.out, row * op.out_stride)
            _normalize(x, op.weight, out, op.size, op.eps)
    return num_tasks


class _Rotate(NamedTuple):
    num_rows: Longs
    qkv: Floats
    qkv_stride: int
    cosines: Floats
    sines: Floats
    angle_stride: int
    has_norm: int
    query_norm: Floats
    key_norm: Floats
    eps: float
    scale: float
    num_heads: int
    num_kv_heads: int
    head_size: int
    stored_size: int
    queries: Floats
    query_stride: int
    slots: Longs
    pool: NDArray[Any]
    layer_start: int
    block_stride: int
    block_size: int


class Rotary:
    """Turns projected rows into scaled, rotated queries, and into keys and values in the pool."""

    def __init__(self, config: ModelConfig, pool: NDArray[Any], max_num_rows: int) -> None:
        self._config, self._pool = config, pool
        self._frequencies = np.array(config.attentions[0].rope.frequencies, np.float32)
        self._cosines, self._sines = (
            activations(max_num_rows, config.head_size // 2) for _ in "cs"
        )
        self._slots = aligned_zeros((max_num_rows,), np.int64)
        self.scratch_floats = 2 * (stored_head_size(config) + LANES)

    def prepare(self, positions: Ints, kv_slots: Longs) -> None:
        # The product is rounded to float32 as in transformers, which shows at far positions.
        angles = positions.astype(np.float32)[:, None] * self._frequencies
        num_rows, half = angles.shape
        self._cosines[:num_rows, :half] = np.cos(angles)
        self._sines[:num_rows, :half] = np.sin(angles)
        self._slots[:num_rows] = kv_slots

    def call(
        self,
        layer: int,
        num_rows: Longs,
        qkv: Floats,
        queries: Floats,
        norms: tuple[Floats, Floats] | None,
    ) -> KernelCall:
        config, pool = self._config, self._pool
        query_norm, key_norm = norms or (qkv, qkv)
        arguments = _Rotate(
            num_rows=num_rows,
            qkv=qkv,
            qkv_stride=qkv.shape[1],
            cosines=self._cosines,
            sines=self._sines,
            angle_stride=self._sines.shape[1],
            has_norm=norms is not None,
            query_norm=query_norm,
            key_norm=key_norm,
            eps=float(config.norm_eps),
            scale=config.attentions[0].scale,
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_size=config.head_size,
            stored_size=pool.shape[-1],
            queries=queries,
            query_stride=queries.shape[1],
            slots=self._slots,
            pool=pool,
            layer_start=layer * pool[0, 0].size,
            block_stride=pool[0].size,
            block_size=pool.shape[-2],
        )
        return KernelCall(_rotate, arguments)


@subroutine
def _finished_head(op: _Rotate, row: int, head: int, scratch: Floats) -> Floats:
    """One head of a row, padded with zeros; normalised and rotated unless it is a value."""
    size, half = op.head_size, op.head_size // 2
    source, x = at(op.qkv, row * op.qkv_stride + head * size), scratch
    for index in range(0, size, LANES):
        store(x, index, load(source, index))
    for index in range(size, op.stored_size + 1, LANES):
        store(x, index, splat(0))
    if head >= op.num_heads + op.num_kv_heads:
        return x
    if op.has_norm:
        _normalize(x, op.query_norm if head < op.num_heads else op.key_norm, x, size, op.eps)
    out: Floats = at(scratch, op.stored_size + LANES)
    cosines, sines = at(op.cosines, row * op.angle_stride), at(op.sines, row * op.angle_stride)
    # A last vector may run past its half. What comes next overwrites that.
    for i in range(0, half, LANES):
        store(out, i, load(x, i) * load(cosines, i) - load(x, half + i) * load(sines, i))
    for i in range(0, half, LANES):
        store(out, half + i, load(x, half + i) * load(cosines, i) + load(x, i) * load(sines, i))
    for index in range(size, op.stored_size, LANES):
        store(out, index, splat(0))
    return out


def _rotate(arguments: Cell[_Rotate], thread: Floats) -> int:
    op = arguments[0]
    size, scale = op.stored_size, splat(op.scale)
    num_tasks: int = (op.num_rows[0] + _TASK_ROWS - 1) // _TASK_ROWS
    while take_task(thread, num_tasks):
        task = task_of(thread)
        for row in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, op.num_rows[0])):
            for head in range(op.num_heads):
                x = _finished_head(op, row, head, scratch_of(thread))
                query = at(op.queries, row * op.query_stride + head * size)
                for index in range(0, size, LANES):
                    store(query, index, load(x, index) * scale)
            block, offset = divmod(op.slots[row], op.block_size)
            token = at(op.pool, block * op.block_stride + op.layer_start + offset * size)
            for head in range(2 * op.num_kv_heads):
                x = _finished_head(op, row, op.num_heads + head, scratch_of(thread))
                is_value, kv_head = divmod(head, op.num_kv_heads)
                target = at(token, (2 * kv_head + is_value) * op.block_size * size)
                for index in range(0, size, LANES):
                    store(target, index, load(x, index))
    return num_tasks

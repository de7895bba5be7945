"""Turns projected rows into scaled, rotated queries, and into keys and values in the pool."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Longs
from warmfleet.models.builder import AttentionSpec
from warmfleet.models.config import AttentionShape
from warmfleet.workers.cpu.attention_keys import Heads
from warmfleet.workers.cpu.machine import LANES, activations
from warmfleet.workers.cpu.packing import pack_vector
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.rowwise import NOT_REPLACED, ReplacedNorm, normalize, weight_of_row
from warmfleet.workers.cpu.simd import at, load, splat, store
from warmfleet.workers.cpu.sizing import stored_head_size
from warmfleet.workers.cpu.softmax import TO_BASE_2
from warmfleet.workers.cpu.tasks import (
    inlined,
    num_row_tasks,
    rows_of_task,
    scratch_of,
    take_task,
)
from warmfleet.workers.runner.plan import StepPlan

_QUERY = 0
_KEY = 1
_VALUE = 2


class _Rotate(NamedTuple):
    """Holds the arguments of `_rotate`."""

    num_rows: Longs
    qkv: Floats
    qkv_stride: int
    cosines: Floats
    sines: Floats
    angle_stride: int
    num_pairs: int
    first_rotated: int  # of a head's elements
    norms_keys: int  # and queries
    norms_values: int
    norms: Floats  # [3, norm_stride]: of queries, keys and values
    norm_stride: int
    replaced_query_norm: Cell[ReplacedNorm]
    replaced_key_norm: Cell[ReplacedNorm]
    eps: float
    query_scales: Floats  # [rows]
    key_scale: float  # what the pool's keys are divided by
    value_scale: float
    num_heads: int
    num_kv_heads: int  # 0 in a layer that stores none
    num_kv_parts: int
    head_size: int
    stored_size: int
    queries: Floats
    query_stride: int
    kv_slots: Longs
    pool: NDArray[Any]
    layer_start: int
    block_stride: int
    block_size: int


class Rotary:
    """Makes the call that goes before attention, for the layers of one shape."""

    def __init__(self, shape: AttentionShape, eps: float, max_num_rows: int) -> None:
        self._shape = shape
        self._eps = eps
        self._frequencies = np.array(shape.rope.frequencies, np.float32)
        self._cosines = activations(max_num_rows, len(self._frequencies))
        self._sines = activations(max_num_rows, len(self._frequencies))
        self.queries = activations(max_num_rows, shape.num_heads * stored_head_size(shape))
        self._axes = np.array(shape.rope.axes, np.int32)
        self._scale = np.float32(shape.scale * TO_BASE_2)
        self._query_scales = np.full(max_num_rows, self._scale, np.float32)

    def prepare(self, plan: StepPlan) -> None:
        """Computes the step's cosines, sines and scales of queries, once for all layers."""
        if temperature := self._shape.temperature:
            num_periods = (plan.positions + temperature.offset) // temperature.period
            gains = 1 + temperature.scale * np.log1p(num_periods)
            self._query_scales[: len(gains)] = self._scale * gains
        positions = plan.positions[:, None]  # [rows, 1 or pairs]
        if len(self._axes) and plan.rotary_positions is not None:
            positions = np.ascontiguousarray(plan.rotary_positions[self._axes].T)
        # The product is rounded to float32 as in transformers, which shows at far positions.
        angles = positions.astype(np.float32) * self._frequencies
        num_rows, num_pairs = angles.shape
        factor = np.float32(self._shape.rope.factor)
        self._cosines[:num_rows, :num_pairs] = np.cos(angles) * factor
        self._sines[:num_rows, :num_pairs] = np.sin(angles) * factor

    def call(
        self,
        spec: AttentionSpec,
        num_rows: Longs,
        qkv: Floats,
        heads: Heads,
        kv_slots: Longs,
        kv_scales: tuple[float, float],
        replaced_norms: Sequence[Cell[ReplacedNorm]] = (),
    ) -> KernelCall:
        """Returns the call that fills `queries`, and writes keys and values to `kv_slots`."""
        shape = spec.shape
        ones = np.ones(spec.shape.head_size, np.float32)
        norms = pack_vector(np.stack([*(spec.head_norms or (ones, ones)), ones]))
        query_norm, key_norm = replaced_norms or (NOT_REPLACED, NOT_REPLACED)
        arguments = _Rotate(
            num_rows=num_rows,
            qkv=qkv,
            qkv_stride=qkv.shape[1],
            cosines=self._cosines,
            sines=self._sines,
            angle_stride=self._sines.shape[1],
            num_pairs=len(self._frequencies),
            first_rotated=shape.latent.size if shape.latent else 0,
            norms_keys=spec.head_norms is not None,
            norms_values=spec.norms_values,
            norms=norms,
            norm_stride=norms.shape[1],
            replaced_query_norm=query_norm,
            replaced_key_norm=key_norm,
            eps=float(self._eps),
            query_scales=self._query_scales,
            key_scale=float(kv_scales[0]),
            value_scale=float(kv_scales[1]),
            num_heads=shape.num_heads,
            num_kv_heads=shape.num_kv_heads if shape.kv_layer is None else 0,
            num_kv_parts=shape.num_kv_parts,
            head_size=shape.head_size,
            stored_size=stored_head_size(shape),
            queries=self.queries,
            query_stride=self.queries.shape[1],
            kv_slots=kv_slots,
            pool=heads.pool,
            layer_start=heads.start,
            block_stride=heads.block_stride,
            block_size=heads.block_size,
        )
        return KernelCall(_rotate, arguments, 2 * (stored_head_size(shape) + 2 * LANES))


@inlined
def _finished_head(op: _Rotate, row: int, head: int, scratch: Floats) -> Floats:
    """Returns one head of a row in scratch: padded, normed, and rotated unless it is a value."""
    size = op.head_size
    half = op.num_pairs
    source = at(op.qkv, row * op.qkv_stride + head * size)
    x = scratch
    for index in range(0, size, LANES):
        store(x, index, load(source, index))
    for index in range(size, op.stored_size + 1, LANES):
        store(x, index, splat(0))
    # A row has its query heads, then its key heads, then its value heads.
    kind = (head >= op.num_heads) + (head >= op.num_heads + op.num_kv_heads)
    if op.norms_values if kind == _VALUE else op.norms_keys:
        weight = at(op.norms, kind * op.norm_stride)
        if kind == _QUERY:
            weight = weight_of_row(op.replaced_query_norm, row, weight)
        elif kind == _KEY:
            weight = weight_of_row(op.replaced_key_norm, row, weight)
        normalize(x, weight, x, size, op.eps)
    if kind == _VALUE:
        return x
    out: Floats = at(scratch, op.stored_size + 2 * LANES)
    cosines = at(op.cosines, row * op.angle_stride)
    sines = at(op.sines, row * op.angle_stride)
    low = op.first_rotated
    high = low + half
    # A last vector may run past its part. What comes next overwrites that.
    for index in range(0, low, LANES):
        store(out, index, load(x, index))
    for i in range(0, half, LANES):
        turned = load(x, low + i) * load(cosines, i) - load(x, high + i) * load(sines, i)
        store(out, low + i, turned)
    for i in range(0, half, LANES):
        turned = load(x, high + i) * load(cosines, i) + load(x, low + i) * load(sines, i)
        store(out, high + i, turned)
    for index in range(high + half, op.stored_size, LANES):
        store(out, index, load(x, index))
    return out


def _rotate(arguments: Cell[_Rotate], thread: Floats) -> int:
    """Writes each row's queries, and stores its keys and values in the pool."""
    op = arguments[0]
    size = op.stored_size
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            query_scale = splat(op.query_scales[row] * op.key_scale)
            for head in range(op.num_heads):
                x = _finished_head(op, row, head, scratch_of(thread))
                query = at(op.queries, row * op.query_stride + head * size)
                for index in range(0, size, LANES):
                    store(query, index, load(x, index) * query_scale)
            block, offset = divmod(op.kv_slots[row], op.block_size)
            token = at(op.pool, block * op.block_stride + op.layer_start + offset * size)
            for head in range(op.num_kv_parts * op.num_kv_heads):
                x = _finished_head(op, row, op.num_heads + head, scratch_of(thread))
                is_value, kv_head = divmod(head, op.num_kv_heads)
                target = at(token, (2 * kv_head + is_value) * op.block_size * size)
                factor = splat(1 / (op.value_scale if is_value else op.key_scale))
                for index in range(0, size, LANES):
                    store(target, index, load(x, index) * factor)
    return num_tasks

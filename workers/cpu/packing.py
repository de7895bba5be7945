"""Lays weight matrices out in the panels that the matrix kernel streams."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_dtypes import bfloat16, float8_e8m0fnu
from numpy.typing import DTypeLike, NDArray

from warmfleet.core.arrays import Floats, Ints
from warmfleet.models.matrix import Matrix, stack
from warmfleet.workers.cpu.machine import (
    DEPTH_STEP,
    HAS_FLOAT16,
    LANES,
    PANEL,
    Arena,
    aligned_zeros,
    round_up,
)
from warmfleet.workers.cpu.quantized import Code

_LEAST_GROUP = 8
MAX_GROUP = 128


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """Holds one matrix, or one for each expert, as panels padded with zeros.

    Of floats, `panels[e, p, k, n, j]` is `matrix[e][p * PANEL + n, k * pair + j]`. `pair` is 2 for
    bfloat16, where a shift and a mask widen two rows from one load, and else 1. Of codes,
    `panels[e, p]` is as `quantized` describes.
    """

    panels: NDArray[Any]
    depth: int
    code: Code | None = None
    group: int = 0
    orders: Ints | None = None  # [experts, depth]: the input that each column multiplies
    row_scales: Floats | None = None  # [experts, width]: on each output's sum

    @property
    def width(self) -> int:
        """The number of outputs, padding included."""
        return int(self.panels.shape[1]) * PANEL

    def rows(self, indices: Ints) -> Floats:
        """Reads rows of a matrix of floats, so that a tied embedding table is kept only once."""
        panels = self.panels[0]
        words = panels.view(f"u{panels[0, 0, 0].nbytes}")[..., 0]  # a pair moves as one
        rows = np.ascontiguousarray(words[indices // PANEL, :, indices % PANEL])
        dtype = bfloat16 if panels.dtype == np.uint16 else panels.dtype
        wide: Floats = rows.view(dtype).astype(np.float32)
        return wide


def pack(matrices: Sequence[Matrix], arena: Arena, wide: DTypeLike = np.float32) -> PackedMatrix:
    """Packs matrices of one shape. Weights that are float32, or must be widened, become `wide`."""
    return _pack(matrices, matrices, len(matrices[0].values), arena, wide)


def pack_gated(
    gates: Sequence[Matrix], ups: Sequence[Matrix], arena: Arena, wide: DTypeLike = np.float32
) -> PackedMatrix:
    """Packs each gate with its `up`, so that one product gives both. The two must be stackable.

    A panel holds LANES outputs of the gate, and then the same outputs of the `up`.
    """
    rows = gated_rows(len(gates[0].values))
    joined = (stack(pair).rows(rows) for pair in zip(gates, ups, strict=True))
    return _pack(gates, joined, len(rows), arena, wide)


def gated_rows(num_outputs: int) -> Ints:
    """Returns the row of the stacked gate and `up` that each output of `pack_gated` comes from.

    Padding repeats the last row.
    """
    rows = np.minimum(np.arange(round_up(num_outputs, LANES), dtype=np.int32), num_outputs - 1)
    return np.hstack([rows.reshape(-1, LANES), rows.reshape(-1, LANES) + num_outputs]).ravel()


def pack_vector(vector: Floats) -> Floats:
    """Returns an aligned copy whose last axis is padded with zeros to whole panels."""
    packed: Floats = aligned_zeros((*vector.shape[:-1], round_up(vector.shape[-1], PANEL)))
    packed[..., : vector.shape[-1]] = vector
    return packed


def _pack(
    models: Sequence[Matrix], matrices: Iterable[Matrix], width: int, arena: Arena, wide: DTypeLike
) -> PackedMatrix:
    """Packs `matrices`, which have `width` outputs, and the columns and formats of `models`.

    They are made one at a time, so that no more than one is in memory unpacked.
    """
    num_panels = -(-width // PANEL)
    codes = {_code_of(each) for each in models}
    code = codes.pop() if len(codes) == 1 else None
    if code is None:
        return _pack_floats(models, matrices, num_panels, arena, _packed_dtype(models, wide))
    return _pack_codes(models, matrices, num_panels, arena, code)


def _packed_dtype(models: Sequence[Matrix], wide: DTypeLike) -> np.dtype:
    """Returns the 16-bit type that all the matrices are stored in, or else `wide`."""
    stored = {each.values.dtype for each in models}
    dtype = np.dtype(wide)
    if len(stored) == 1 and models[0].values.dtype in (bfloat16, np.float16):
        dtype = models[0].values.dtype
    if dtype == np.float16 and not HAS_FLOAT16:
        return np.dtype(np.float32)
    return dtype


def _pack_floats(
    models: Sequence[Matrix],
    matrices: Iterable[Matrix],
    num_panels: int,
    arena: Arena,
    dtype: np.dtype,
) -> PackedMatrix:
    depth = round_up(models[0].shape[1], DEPTH_STEP)
    pair = 2 if dtype == bfloat16 else 1
    shape = (len(models), num_panels, depth // pair, PANEL, pair)
    panels = arena.zeros(shape, np.uint16 if dtype == bfloat16 else dtype)
    word = f"u{pair * dtype.itemsize}"  # A pair moves as one.
    for target, matrix in zip(panels, matrices, strict=True):
        values = matrix.values if matrix.values.dtype == dtype else matrix.float32()
        words = _padded(values.astype(dtype, copy=False), depth).view(word)
        target.view(word)[..., 0] = words.reshape(num_panels, PANEL, -1).transpose(0, 2, 1)
    return PackedMatrix(panels, depth)


def _pack_codes(
    models: Sequence[Matrix], matrices: Iterable[Matrix], num_panels: int, arena: Arena, code: Code
) -> PackedMatrix:
    depth = round_up(max(map(_num_columns, models)), _LEAST_GROUP)
    # A packed group has one scale, so it must lie within a group of every matrix.
    group = math.gcd(MAX_GROUP, depth, *map(_group_of, models))
    group_words = code.scale_words + group * code.bits // 32 * PANEL
    panels = arena.zeros((len(models), num_panels, depth // group, group_words), np.uint32)
    orders = np.zeros((len(models), depth), np.int32)
    row_scales = None
    if code is Code.NVFP4:
        row_scales = arena.zeros((len(models), num_panels * PANEL), np.float32)
    for index, matrix in enumerate(matrices):
        _fill_groups(panels[index], matrix, code, group)
        count = _num_columns(matrix)
        orders[index, :count] = np.arange(count) if matrix.order is None else matrix.order
        if row_scales is not None:
            row_scales[index, : len(matrix.values)] = matrix.row_scales
    is_ordered = any(each.order is not None for each in models)
    return PackedMatrix(panels, depth, code, group, orders if is_ordered else None, row_scales)


def _num_columns(matrix: Matrix) -> int:
    per_item = 2 if matrix.is_4bit else 1
    return int(matrix.values.shape[1]) * per_item


def _group_of(matrix: Matrix) -> int:
    """Returns how many columns share a scale, or 0 where a row has only one."""
    return matrix.group if matrix.group < _num_columns(matrix) else 0


def _code_of(matrix: Matrix) -> Code | None:
    """Returns the kernel's format for the matrix, or None if it is to be packed as floats.

    Groups so odd that they do not fill words have no format.
    """
    if matrix.scales is None or _group_of(matrix) % _LEAST_GROUP:
        return None
    if not matrix.is_4bit:
        return Code.FP8
    if matrix.zeros is not None:
        return Code.INT4
    if matrix.row_scales is not None:
        return Code.NVFP4
    return Code.MXFP4 if matrix.scales.dtype == float8_e8m0fnu else None


def _fill_groups(panels: NDArray[np.uint32], matrix: Matrix, code: Code, group: int) -> None:
    """Writes one quantized matrix's scales and codes into `panels` [panels, groups, words]."""
    assert matrix.scales is not None
    num_panels, num_groups, _ = panels.shape
    height, num_bytes = matrix.values.shape
    codes = _padded(matrix.values.view(np.uint8), num_groups * group * code.bits // 8)
    scales = matrix.scales.reshape(height, -1)
    # Groups past a matrix's own take its last one's scale.
    owners = np.arange(num_groups) * group // (matrix.group or num_groups * group)
    owners = np.minimum(owners, scales.shape[1] - 1)
    scales = scales.take(owners, 1)
    is_a_byte = code.scale_words < PANEL
    scales = scales.view(np.uint8) if is_a_byte else scales.astype("f4").view(np.uint32)
    if matrix.zeros is not None:
        zeros = matrix.zeros.reshape(height, -1).take(owners, 1)
        # The zero point takes the place of the scale's last four bits.
        scales = scales & ~np.uint32(15) | zeros
        if num_bytes < codes.shape[1]:  # Padding gets the zero point, so that it weighs 0.
            codes[:height, num_bytes:] = zeros[:, -1:] * np.uint8(0x11)
    heads = _padded(scales, num_groups).reshape(num_panels, PANEL, num_groups).transpose(0, 2, 1)
    panels[..., : code.scale_words] = np.ascontiguousarray(heads).view(np.uint32)
    words = codes.view(np.uint32).reshape(num_panels, PANEL, num_groups, -1).transpose(0, 2, 3, 1)
    panels[..., code.scale_words :] = words.reshape(num_panels, num_groups, -1)


def _padded(values: NDArray[Any], num_columns: int) -> NDArray[Any]:
    """Returns the values as a contiguous array of whole panels and `num_columns` columns."""
    rows = -len(values) % PANEL
    columns = num_columns - values.shape[1]
    padded = np.pad(values, ((0, rows), (0, columns))) if rows or columns else values
    return np.ascontiguousarray(padded)

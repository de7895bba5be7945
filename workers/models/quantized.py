"""Reads a part of a matrix, in whichever format its checkpoint stores it."""

import math
from typing import Any, Literal

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.typing import NDArray

from warmfleet.checkpoint.quantization import Quantization
from warmfleet.checkpoint.tensors import Tensors
from warmfleet.core.arrays import Floats
from warmfleet.core.errors import ModelError
from warmfleet.workers.models.matrix import Matrix

# What FP8 weights become on load. Those with a scale for each block are never kept in 8 bits.
Fp8Target = Literal["fp8", "bfloat16", "float32"]

_FP8 = "F8_E4M3"


class MatrixReader:
    """A shape is [outputs, inputs] of the whole matrix. A range of rows may have a step."""

    def __init__(
        self, tensors: Tensors, quantization: Quantization | None, fp8_target: Fp8Target
    ) -> None:
        self._tensors = tensors
        self._block = quantization.block if quantization else None
        self._fp8_target = fp8_target

    @property
    def is_fp8(self) -> bool:
        return any(tensor.dtype == _FP8 for tensor in self._tensors.stored.values())

    def num_bytes(self, item_bytes: int | None) -> int:
        """About what all tensors take once loaded: as stored, or converted to `item_bytes`."""
        kept = self._fp8_target == "fp8" and self._block is None
        fp8_bytes = 1 if kept else item_bytes or (2 if self._fp8_target == "bfloat16" else 4)
        total = 0
        for tensor in self._tensors.stored.values():
            count = math.prod(tensor.shape)
            if tensor.dtype == _FP8:
                total += count * fp8_bytes
            else:
                total += count * item_bytes if item_bytes else tensor.num_bytes
        return total

    def matrix(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Matrix:
        """`name` is the module's, without `.weight`."""
        values = _part(self._tensors.mapped(f"{name}.weight", shape), rows, columns)
        if values.dtype != float8_e4m3fn:
            return Matrix(values)
        scales = self._scales(name, shape, rows, columns)
        if self._fp8_target == "fp8" and self._block is None:
            return Matrix(values, scales[:, 0].copy())
        wide = values.astype(np.float32)
        wide *= scales
        return Matrix(wide.astype(bfloat16) if self._fp8_target == "bfloat16" else wide)

    def experts(
        self,
        name: str,
        shape: tuple[int, int, int],
        rows: range,
        columns: range,
        is_transposed: bool = False,
    ) -> list[Matrix]:
        """From the one tensor `name` that holds them all.

        `shape` is [experts, outputs, inputs]. Unquantized, a transposed one has its inputs first.
        """
        count, height, width = shape
        stored = self._tensors.mapped(name, (count, width, height) if is_transposed else shape)
        if stored.dtype == float8_e4m3fn:
            raise ModelError(
                f"Model {self._tensors.model} has all experts in the one FP8 tensor {name}, "
                "which warmfleet does not implement."
            )
        return [Matrix(_part(each.T if is_transposed else each, rows, columns)) for each in stored]

    def _scales(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Floats:
        """[rows, 1] or [rows, columns], from a scale for the tensor, each row or each block."""
        key = f"{name}.weight_scale_inv"  # Despite the name, it multiplies too.
        key = key if key in self._tensors else f"{name}.weight_scale"
        scales = self._tensors.mapped(key).reshape(-1).astype(np.float32)
        if len(scales) == 1 or (len(scales) == shape[0] and self._block is None):
            return np.broadcast_to(scales, shape[0])[np.array(rows), None]
        height, width = self._block or shape
        grid = self._tensors.mapped(key, (-(-shape[0] // height), -(-shape[1] // width)))
        at = np.ix_(np.array(rows) // height, np.array(columns) // width)
        each: Floats = grid.astype(np.float32)[at]
        return each


def _part(values: NDArray[Any], rows: range, columns: range) -> NDArray[Any]:
    return values[rows.start : rows.stop : rows.step, columns.start : columns.stop]

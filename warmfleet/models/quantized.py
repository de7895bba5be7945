"""Reads a part of a matrix, in whichever format its checkpoint stores it."""

import bisect
import math
import re
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
from ml_dtypes import float8_e4m3fn, float8_e8m0fnu
from numpy.typing import NDArray

from warmfleet.core.arrays import Bytes, Floats
from warmfleet.core.errors import ModelError
from warmfleet.models.matrix import Matrix, unpack
from warmfleet.models.quantization import MX_GROUP, NVFP4_GROUP, Quantization
from warmfleet.models.tensors import Tensors

# What a module may have beside its matrix: its bias, and a router's bias on the experts' scores.
BIAS_NAMES = ("bias", "e_score_correction_bias")

_FP8 = "F8_E4M3"
_WIDE = ("F32", "F16", "BF16")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a 32-bit word each of its eight outputs is
_EXPONENTS = ("F8_E8M0", "U8")  # scales that are powers of two
KV_SCALE = re.compile(r"\.(k|v|kv)_scale$")  # the end of the name of a scale for the KV cache

# The ends of names whose tensors do not change what a matrix is.
_WITHOUT_EFFECT = (
    # How to round activations, which we leave wider or scale afresh, and keys and values.
    "input_scale",
    "input_global_scale",
    "input_scale_ub",
    "input_zero_point",
    "activation_scale",
    "output_scale",
    "output_zero_point",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".k_bias",
    ".v_bias",
    "input_quantizer._amax",
    # The shape before packing, which the config gives too.
    ".weight_shape",
)


class Companions:
    """Finds the tensors that are stored beside a matrix, so that none is dropped.

    A quantizer stores `q_proj.weight_scale` or `q_proj.pre_quant_scale` beside `q_proj.weight`. A
    loader that reads only the names it knows gets a matrix of the right shape and the wrong values.
    """

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._names = sorted(tensors.stored)

    def starting_with(self, prefix: str) -> Iterator[str]:
        """Lists the names of the tensors that start with `prefix`."""
        for index in range(bisect.bisect_left(self._names, prefix), len(self._names)):
            if not self._names[index].startswith(prefix):
                return
            yield self._names[index]

    def refuse_unread(self, prefix: str, read: Container[str]) -> None:
        """Refuses a tensor under `prefix` that changes the arithmetic and is not among `read`."""
        for name in self.starting_with(prefix):
            if name in read or name.endswith(_WITHOUT_EFFECT):
                continue
            # Some quantizers write zeros for every offset or bias that a model lacks.
            if name.endswith(("zero_point", "bias")) and not self._tensors.mapped(name).any():
                continue
            raise ModelError(
                f"Model {self._tensors.model} has the tensor {name}, which changes "
                f"{prefix[:-1]} in a way that its config.json does not call for, or that "
                "warmfleet does not implement."
            )


class MatrixReader:
    """Turns a checkpoint's tensors into `Matrix` values, without widening them.

    A shape is [outputs, inputs] of the whole matrix, also called its height and width. A range of
    rows may have a step.
    """

    def __init__(self, tensors: Tensors, quantization: Quantization | None) -> None:
        self._tensors = tensors
        self._format = quantization or Quantization("fp8")
        self._is_declared = quantization is not None
        self._companions = Companions(tensors)

    @property
    def is_fp8(self) -> bool:
        return any(tensor.dtype == _FP8 for tensor in self._tensors.stored.values())

    def num_bytes(self, item_bytes: int | None) -> int:
        """Estimates what all tensors take once loaded, with wide floats in any `item_bytes`."""
        total = 0
        for tensor in self._tensors.stored.values():
            if item_bytes and tensor.dtype in _WIDE:
                total += math.prod(tensor.shape) * item_bytes
            else:
                total += tensor.num_bytes
        return total

    def matrix(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Matrix:
        """Reads a part of one module's matrix. `name` has no `.weight` at its end."""
        method = self._format.method
        if method == "awq" and f"{name}.qweight" in self._tensors:
            whole = self._awq(name, *shape)
        elif method.startswith("gptq") and f"{name}.qweight" in self._tensors:
            whole = self._gptq(name, *shape)
        elif self._is_declared and self._type_of(f"{name}.weight_packed") == "U8":
            whole = self._fp4(f"{name}.weight_packed", *shape)
        elif self._is_declared and f"{name}.weight_packed" in self._tensors:
            whole = self._compressed(name, *shape)
        elif self._is_declared and self._type_of(f"{name}.weight") in ("U8", "I8"):
            whole = self._fp4(f"{name}.weight", *shape)
        else:
            (whole,) = self._floats(f"{name}.weight", shape)
        self._refuse_unread(f"{name}.")
        return whole.rows(rows).columns(columns)

    def experts(
        self,
        name: str,
        shape: tuple[int, int, int],
        rows: range,
        columns: range,
        is_transposed: bool = False,
    ) -> list[Matrix]:
        """Reads a part of each expert's matrix, from the one tensor `name` that holds them all.

        `shape` is [experts, outputs, inputs]. But for MXFP4, a transposed one has its inputs first.
        """
        count, height, width = shape
        if self._format.method == "mxfp4" and f"{name}_blocks" in self._tensors:
            groups = (count, height, -(-width // MX_GROUP))
            blocks = self._typed(f"{name}_blocks", (*groups, MX_GROUP // 2), "U8")
            exponents = self._typed(f"{name}_scales", groups, "U8").view(float8_e8m0fnu)
            pairs = zip(blocks.reshape(count, height, -1), exponents, strict=True)
            wholes = [Matrix(codes, scales, MX_GROUP) for codes, scales in pairs]
        elif is_transposed and self._type_of(name) in (_FP8, "U8"):
            wholes = self._modelopt_experts(name, count, height, width)
        elif is_transposed:
            wholes = [Matrix(each.T) for each in self._typed(name, (count, width, height), *_WIDE)]
        else:
            wholes = self._floats(name, shape)
        self._refuse_unread(f"{name}_")
        self._refuse_unread(f"{name}.")
        return [whole.rows(rows).columns(columns) for whole in wholes]

    def kv_scales(self, prefix: str) -> tuple[float, float]:
        """Returns what an FP8 cache divides the keys and the values of the layer `prefix` by.

        Each is 1 where the checkpoint has none. Of a scale for each head the largest serves all,
        so that none is clipped.
        """
        found = {}
        for name in self._companions.starting_with(prefix):
            if match := KV_SCALE.search(name):
                scales = self._typed(name, None, *_WIDE).astype(np.float32)
                if not (scales.size and np.isfinite(scales).all() and (scales > 0).all()):
                    raise ModelError(
                        f"Tensor {name} of {self._tensors.model} is no positive scale."
                    )
                found[match[1]] = float(scales.max())
        both = found.get("kv", 1.0)
        return found.get("k", both), found.get("v", both)

    def _type_of(self, name: str) -> str | None:
        return self._tensors.stored[name].dtype if name in self._tensors else None

    def _scale_name(self, name: str) -> str:
        """Names the scales of the tensor `name`. DeepSeek V4 calls them just `scale`."""
        # Despite its name, the first multiplies too.
        for other in (f"{name}_scale_inv", f"{name.removesuffix('.weight')}.scale"):
            if other in self._tensors:
                return other
        return f"{name.removesuffix('_packed')}_scale"

    def _refuse_unread(self, prefix: str) -> None:
        """Refuses a matrix that has a scale or the like which reading it did not use."""
        # The family reads these itself, maybe later. `Weights.build` checks that it has.
        biases = [f"{prefix}{name}" for name in BIAS_NAMES]
        names = self._companions.starting_with(prefix)
        read = {name for name in names if name in self._tensors.used or name in biases}
        self._companions.refuse_unread(prefix, read)

    def _floats(self, name: str, shape: tuple[int, ...]) -> list[Matrix]:
        """Reads the one matrix, or the several, of a tensor of wide floats or FP8."""
        height, width = shape[-2:]
        values = self._typed(name, shape, *_WIDE, _FP8).reshape(-1, height, width)
        if values.dtype != float8_e4m3fn:
            return list(map(Matrix, values))

        # FP8 has a scale for the whole matrix, for each row, or for each block.
        key = self._scale_name(name)
        block = self._format.block
        if self._type_of(key) in _EXPONENTS:
            block = block or (1, MX_GROUP)  # MXFP8
            scales = self._tensors.mapped(key).view(float8_e8m0fnu).astype(np.float32)
        else:
            scales = self._typed(key, None, *_WIDE).astype(np.float32)
        is_by_matrix = scales.size == len(values)
        is_by_row = scales.size == len(values) * height and block is None
        if is_by_matrix or is_by_row:
            row_scales = np.broadcast_to(scales.reshape(len(values), -1), values.shape[:2])
            return list(map(Matrix, values, row_scales.copy()))
        rows, group = block or (height, width)
        # This checks the shape of the scales. Each row then gets a copy of its blocks' scales.
        self._tensors.mapped(key, (*shape[:-2], -(-height // rows), -(-width // group)))
        grids = scales.reshape(-1, *scales.shape[-2:])[:, np.arange(height) // rows]
        return [Matrix(one, grid, group) for one, grid in zip(values, grids, strict=True)]

    def _fp4(self, name: str, height: int, width: int) -> Matrix:
        """Reads NVFP4 or MXFP4, whose tensor `name` has two inputs of one output in a byte."""
        pairs = self._typed(name, (height, width // 2), "U8", "I8").view(np.uint8)
        key = self._scale_name(name)
        if self._type_of(key) in _EXPONENTS:
            exponents = self._tensors.mapped(key, (height, -(-width // MX_GROUP)))
            return Matrix(pairs, exponents.view(float8_e8m0fnu), MX_GROUP)

        scales = self._typed(key, (height, -(-width // NVFP4_GROUP)), _FP8)
        # Model Optimizer's second scale multiplies, and compressed-tensors' divides.
        divides = name.endswith("_packed")
        key = name.removesuffix("_packed") + ("_global_scale" if divides else "_scale_2")
        second = self._for_each_row(key, height)
        if divides:
            second = np.reciprocal(second)
        return Matrix(pairs, scales, NVFP4_GROUP, row_scales=second)

    def _modelopt_experts(self, name: str, count: int, height: int, width: int) -> list[Matrix]:
        """Reads Model Optimizer's Llama 4, whose experts share a scale and have inputs first."""
        key = f"{name}_weight_scale"
        if self._type_of(name) == _FP8:
            scales = self._for_each_row(key, height)
            values = self._tensors.mapped(name, (count, width, height))
            return [Matrix(each.T, scales) for each in values]
        pairs = self._tensors.mapped(name, (count, width // 2, height))
        by_group = self._typed(key, (count, -(-width // NVFP4_GROUP), height), _FP8)
        second = self._for_each_row(f"{key}_2", height)
        return [
            Matrix(codes.T, scales.T, NVFP4_GROUP, row_scales=second)
            for codes, scales in zip(pairs, by_group, strict=True)
        ]

    def _for_each_row(self, key: str, height: int) -> Floats:
        """Reads a scale that is one number, and repeats it for each output."""
        scale = self._typed(key, None, *_WIDE).astype(np.float32)
        if scale.size != 1:
            raise ModelError(f"Tensor {key} of {self._tensors.model} must be a single number.")
        return np.repeat(scale, height)

    def _awq(self, name: str, height: int, width: int) -> Matrix:
        """Reads AWQ's format, in which a 32-bit word holds eight outputs of one input."""
        words = self._words(f"{name}.qweight", width, height // 8)
        # We need two inputs of one output in a byte. Pairing the codes while they are still in
        # their words spares a transpose of the unpacked matrix.
        even_inputs = words[0::2]
        odd_inputs = words[1::2]
        mask = np.uint32(0x0F0F0F0F)
        of_even_places = (even_inputs & mask) | (odd_inputs & mask) << 4
        of_odd_places = (even_inputs >> 4 & mask) | (odd_inputs & ~mask)
        pairs = np.empty((height // 8, 8, width // 2), np.uint8)
        for parity, half in enumerate((of_even_places, of_odd_places)):
            turned = np.ascontiguousarray(half.T).view(np.uint8).reshape(height // 8, -1, 4)
            for place in range(parity, 8, 2):
                pairs[:, _AWQ_PLACES.index(place)] = turned[:, :, place // 2]
        scales = self._scales(f"{name}.scales", height, width, is_transposed=True)
        zeros = _codes(self._words(f"{name}.qzeros", scales.shape[1], height // 8))
        zeros = zeros.reshape(len(zeros), -1, 8)[:, :, _AWQ_PLACES].reshape(len(zeros), -1)
        return self._grouped(pairs.reshape(height, -1), scales, zeros.T)

    def _gptq(self, name: str, height: int, width: int) -> Matrix:
        """Reads GPTQ's format, in which a 32-bit word holds eight inputs of one output."""
        pairs = np.ascontiguousarray(self._words(f"{name}.qweight", width // 8, height).T)
        scales = self._scales(f"{name}.scales", height, width, is_transposed=True)
        zeros = self._words(f"{name}.qzeros", scales.shape[1], height // 8)
        if self._format.method == "gptq":  # Its zeros are one less, and a 0 borrows from the next.
            zeros = zeros + np.uint32(0x11111111)
        return self._grouped(pairs.view(np.uint8), scales, _codes(zeros).T, f"{name}.g_idx")

    def _compressed(self, name: str, height: int, width: int) -> Matrix:
        """Reads compressed-tensors' format, whose signed codes and zeros have 8 added."""
        pairs = self._words(f"{name}.weight_packed", height, -(-width // 8)).view(np.uint8)
        scales = self._scales(f"{name}.weight_scale", height, width)
        zeros = np.full(scales.shape, 8, np.uint8)
        key = f"{name}.weight_zero_point"
        if key in self._tensors:
            if self._tensors.stored[key].dtype == "I8":  # as early releases wrote it
                zeros += self._tensors.mapped(key, scales.shape).view(np.uint8)
            else:
                zeros = _codes(self._words(key, -(-height // 8), scales.shape[1]).T).T[:height]
        return self._grouped(pairs[:, : width // 2], scales, zeros, f"{name}.weight_g_idx")

    def _scales(
        self, key: str, height: int, width: int, is_transposed: bool = False
    ) -> NDArray[Any]:
        """Reads the scales of a 4-bit matrix, as [outputs, groups]."""
        # A module may have another size of group than the config's, so what is stored comes first.
        num_groups = self._tensors.mapped(key).size // height
        if not num_groups or width % num_groups:
            num_groups = -(-width // (self._format.group or width))
        if is_transposed:
            return self._typed(key, (num_groups, height), *_WIDE).T
        return self._typed(key, (height, num_groups), *_WIDE)

    def _grouped(self, pairs: Bytes, scales: NDArray[Any], zeros: Bytes, order: str = "") -> Matrix:
        """Makes a 4-bit matrix. The tensor `order`, if it is there, has the group of each input."""
        width = 2 * pairs.shape[1]
        count = scales.shape[1]
        group = self._format.group
        if not group or -(-width // group) != count:
            group = width // count
        matrix = Matrix(pairs, scales, group, zeros)
        if order not in self._tensors:
            return matrix
        groups = self._typed(order, (width,), "I32", "I64")
        inputs = np.arange(width)
        if (groups == -1).all() or (groups == inputs // group).all():
            return matrix
        if not 0 <= groups.min() <= groups.max() < count:
            raise ModelError(
                f"Tensor {order} of {self._tensors.model} names a group that has no scale."
            )
        return matrix.regrouped(inputs, groups)

    def _words(self, name: str, *shape: int) -> NDArray[np.uint32]:
        return self._typed(name, shape, "I32").view(np.uint32)

    def _typed(self, name: str, shape: tuple[int, ...] | None, *types: str) -> NDArray[Any]:
        """Returns a view of a tensor, which must have one of `types`."""
        values = self._tensors.mapped(name, shape)
        found = self._tensors.stored[name].dtype
        if found not in types:
            raise ModelError(
                f"Tensor {name} of {self._tensors.model} has the type {found}, "
                "which warmfleet does not implement there."
            )
        return values


def _codes(words: NDArray[Any]) -> Bytes:
    """Splits each 32-bit word along the last axis into its eight 4-bit codes."""
    return unpack(np.ascontiguousarray(words).view(np.uint8))

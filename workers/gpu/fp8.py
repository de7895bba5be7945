"""Products with FP8 on both sides, by torch's kernels. The norm or the gate before one rounds."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.workers.torch.matrix import TorchMatrix

GROUP = 128  # The columns that share a scale, unless a whole row does. cuBLAS takes no other size.
_ALIGNMENT = 16  # of a matrix's sizes
_ROW_MULTIPLE = 4  # that cuBLAS wants, with groups


class Rounded(NamedTuple):
    """Activations in FP8, each divided by the scale of its row or of its group of columns.

    Rows past `num_rows` only fill a multiple up. Nothing writes them, and their results are cut.
    """

    values: Tensor  # [rows, columns]
    scales: Tensor  # float32 [groups, rows]
    num_rows: int

    @staticmethod
    def empty(like: Tensor, group: int) -> "Rounded":
        """Room for `like`, with a scale for each `group` of columns, or for each row if it is 0."""
        num_rows, width = like.shape
        padded = num_rows + -num_rows % _ROW_MULTIPLE
        values = like.new_empty((padded, width), dtype=torch.float8_e4m3fn)
        scales = like.new_empty((width // group if group else 1, padded), dtype=torch.float32)
        return Rounded(values, scales, num_rows)


def can_multiply(weight: TorchMatrix, capability: tuple[int, int]) -> bool:
    """Whether torch has a kernel for this matrix, or these experts, on such a GPU."""
    if weight.values.dtype != torch.float8_e4m3fn:
        return False
    if weight.num_outputs % _ALIGNMENT or weight.num_columns % _ALIGNMENT:
        return False
    is_hopper = capability[0] == 9
    if weight.values.dim() == 3:
        return is_hopper and not weight.group
    if weight.group:
        return is_hopper and weight.group == GROUP and weight.num_columns % GROUP == 0
    return capability >= (8, 9)


def multiply(x: Rounded, weight: TorchMatrix) -> Tensor:
    """Returns `x @ weight.T` in bfloat16."""
    assert weight.scales is not None
    if weight.group:
        # A matrix keeps a block's scale once for each of its rows, so both sides have one form.
        recipe = functional.ScalingType.BlockWise1x128
        x_scales, weight_scales = x.scales.T, weight.scales.T
    else:
        recipe = functional.ScalingType.RowWise
        x_scales, weight_scales = x.scales.view(-1, 1), weight.scales
    out = functional.scaled_mm(x.values, weight.values.T, x_scales, recipe, weight_scales, recipe)
    return out[: x.num_rows]


def multiply_by_experts(x: Rounded, weight: TorchMatrix, ends: Tensor) -> Tensor:
    """Returns the rows up to each of `ends` times that expert's weights, in bfloat16."""
    assert weight.scales is not None
    out = torch._scaled_grouped_mm(
        x.values, weight.values.mT, x.scales[0], weight.scales[:, 0], ends, out_dtype=torch.bfloat16
    )
    return out[: x.num_rows]

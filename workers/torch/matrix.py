"""A `Matrix` on a torch device, in as few bits as it came in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmfleet.models.matrix import E2M1, Matrix, made_alike

# Types that torch does not know from NumPy. Both libraries give them the same names.
_BITS = {"bfloat16": np.uint16, "float8_e4m3fn": np.uint8, "float8_e8m0fnu": np.uint8}


@dataclass(frozen=True, slots=True)
class TorchMatrix:
    """The fields of a `Matrix`, as tensors.

    One of these holds all of a layer's experts, with a first axis more on each tensor.
    """

    values: Tensor  # [outputs, columns]
    scales: Tensor | None = None  # [groups, outputs]
    group: int = 0
    zeros: Tensor | None = None  # [groups, outputs]
    order: Tensor | None = None  # [columns]
    row_scales: Tensor | None = None  # [outputs]

    @staticmethod
    def of(matrix: Matrix, where: torch.device, dtype: torch.dtype) -> "TorchMatrix":
        """Copies a matrix to the device. Floats with no scales become `dtype`."""
        if matrix.scales is None:
            return TorchMatrix(to_device(matrix.values, where).to(dtype))
        scales = to_device(matrix.scales.T if matrix.group else matrix.scales[None], where)
        zeros = None if matrix.zeros is None else to_device(matrix.zeros.T, where)
        order = None if matrix.order is None else to_device(matrix.order, where)
        row_scales = None if matrix.row_scales is None else to_device(matrix.row_scales, where)
        values = to_device(matrix.values, where)
        return TorchMatrix(values, scales, matrix.group, zeros, order, row_scales)

    @staticmethod
    def of_experts(
        matrices: Sequence[Matrix], where: torch.device, dtype: torch.dtype
    ) -> "TorchMatrix":
        """Copies a layer's experts to the device one by one, so that none is there twice."""
        whole: dict[str, Any] = {}
        for index, matrix in enumerate(made_alike(matrices)):
            one = TorchMatrix.of(matrix, where, dtype)
            for name, tensor in one.tensors().items():
                if not index:
                    whole[name] = tensor.new_empty((len(matrices), *tensor.shape))
                whole[name][index] = tensor
        return replace(one, **whole)

    @property
    def is_4bit(self) -> bool:
        return self.values.dtype == torch.uint8

    @property
    def num_outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def num_columns(self) -> int:
        return self.values.shape[-1] * (2 if self.is_4bit else 1)

    def expert(self, index: int) -> "TorchMatrix":
        """Returns a view of one expert's matrix."""
        parts: dict[str, Any] = {name: each[index] for name, each in self.tensors().items()}
        return replace(self, **parts)

    def plain(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the operands of an ordinary product: `x`, and the weights widened to its type.

        The columns of `x` are put in the order of the weights'.
        """
        if self.scales is None:
            return x, self.values
        wide = self.values
        if self.is_4bit:
            wide = torch.stack([wide & 15, wide >> 4], -1).flatten(1)
            if self.zeros is None:
                wide = torch.from_numpy(E2M1).to(wide.device)[wide.int()]
            else:
                wide = wide.float() - self._spread(self.zeros)
        wide = wide.float() * self._spread(self.scales.float())
        if self.row_scales is not None:
            wide *= self.row_scales[:, None]
        if self.order is not None:
            x = x.index_select(1, self.order)
        return x, wide.to(x.dtype)

    def _spread(self, each: Tensor) -> Tensor:
        """Repeats scales or zeros, so that they broadcast against [outputs, columns]."""
        if len(each) == 1:
            return each.T
        return each.T.repeat_interleave(self.group, 1)[:, : self.num_columns]

    def tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that it has, by the name of their field."""
        names = ("values", "scales", "zeros", "order", "row_scales")
        fields = {name: getattr(self, name) for name in names}
        return {name: each for name, each in fields.items() if each is not None}


def to_device(values: NDArray[Any], where: torch.device) -> Tensor:
    """Copies an array to the device straight from a file's pages, in the type it has there."""
    name = values.dtype.name
    values = np.require(values, None, ["C", "A", "W"])
    tensor = torch.from_numpy(values.view(_BITS.get(name, values.dtype)))
    return tensor.to(where, copy=True).view(getattr(torch, name))

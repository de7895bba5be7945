"""A weight matrix in the type that its checkpoint stores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats


@dataclass(frozen=True, slots=True)
class Matrix:
    values: NDArray[Any]  # [outputs, inputs]: float32, float16, bfloat16 or FP8 (e4m3)
    scales: Floats | None = None  # [outputs], for FP8 only

    def float32(self) -> Floats:
        wide = self.values.astype(np.float32)
        if self.scales is not None:
            wide *= self.scales[:, None]
        return wide


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """One matrix with the rows of all. Matrices of different types meet in float32."""
    if len({matrix.values.dtype for matrix in matrices}) > 1:
        return Matrix(np.concatenate([matrix.float32() for matrix in matrices]))
    scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
    values = np.concatenate([matrix.values for matrix in matrices])
    return Matrix(values, np.concatenate(scales) if scales else None)

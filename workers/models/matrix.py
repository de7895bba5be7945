"""A weight matrix in the type that its checkpoint stores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats


def _e4m3_values() -> Floats:
    bits = np.arange(128)
    exponent, fraction = bits >> 3, (bits & 7) / 8
    values = np.where(exponent > 0, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - 7)
    values[127] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


_E4M3 = _e4m3_values()


def widen(values: NDArray[Any]) -> Floats:
    """A float32 copy. uint16 holds the bits of bfloat16, and uint8 those of FP8 (e4m3)."""
    if values.dtype == np.uint16:
        wide: Floats = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return wide
    return _E4M3[values] if values.dtype == np.uint8 else values.astype(np.float32)


def bfloat16_bits(values: Floats) -> NDArray[np.uint16]:
    """Rounds to the nearest, ties to even."""
    bits = values.view(np.uint32)
    return ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16)


@dataclass(frozen=True, slots=True)
class Matrix:
    values: NDArray[Any]  # [outputs, inputs]: float32, float16, or bits as `widen` takes them
    scales: Floats | None = None  # [outputs], for FP8 only

    def float32(self) -> Floats:
        wide = widen(self.values)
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

"""Lays a weight matrix out in the panels that the matrix kernel streams."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints
from warmfleet.workers.cpu.machine import DEPTH_STEP, HAS_FLOAT16, LANES, PANEL, round_up
from warmfleet.workers.cpu.memory import Arena, aligned_zeros


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """`panels[p, k, n, j]` is `matrix[p * PANEL + n, k * pair + j]`, padded with zeros.

    `pair` is 2 for bfloat16, where a shift and a mask widen two rows from one load, and else 1.
    """

    panels: NDArray[Any]

    @property
    def depth(self) -> int:
        return int(self.panels.shape[1] * self.panels.shape[3])

    @property
    def width(self) -> int:
        return len(self.panels) * PANEL

    def rows(self, indices: Ints) -> Floats:
        """Rows of the matrix, so that an embedding table that is also the head is kept once."""
        words = self.panels.view(f"u{self.panels[0, 0, 0].nbytes}")[..., 0]  # a pair moves as one
        rows = np.ascontiguousarray(words[indices // PANEL, :, indices % PANEL])
        dtype = bfloat16 if self.panels.dtype == np.uint16 else self.panels.dtype
        return rows.view(dtype).astype(np.float32)


def pack(matrix: NDArray[Any], arena: Arena) -> PackedMatrix:
    """`matrix` is [outputs, inputs], of float32, float16 or bfloat16, which is kept as its bits."""
    if matrix.dtype == np.float16 and not HAS_FLOAT16:
        matrix = matrix.astype(np.float32)
    elif matrix.dtype == bfloat16:
        matrix = matrix.view(np.uint16)
    matrix = np.ascontiguousarray(_padded(matrix, PANEL, DEPTH_STEP))
    pair = 2 if matrix.dtype == np.uint16 else 1
    num_panels, depth = len(matrix) // PANEL, matrix.shape[1]
    panels = arena.zeros((num_panels, depth // pair, PANEL, pair), matrix.dtype)
    word = f"u{pair * matrix.itemsize}"
    panels.view(word)[..., 0] = matrix.view(word).reshape(num_panels, PANEL, -1).transpose(0, 2, 1)
    return PackedMatrix(panels)


def interleave(gate: NDArray[Any], up: NDArray[Any]) -> NDArray[Any]:
    """One matrix whose panels hold LANES outputs of `gate`, then the same outputs of `up`."""
    if gate.dtype != up.dtype:
        gate, up = gate.astype(np.float32), up.astype(np.float32)
    depth = gate.shape[1]
    halves = [_padded(half, LANES, 1).reshape(-1, LANES, depth) for half in (gate, up)]
    return np.concatenate(halves, axis=1).reshape(-1, depth)


def pack_vector(vector: Floats) -> Floats:
    """Padded with zeros to whole panels."""
    packed: Floats = aligned_zeros((round_up(len(vector), PANEL),))
    packed[: len(vector)] = vector
    return packed


def _padded(matrix: NDArray[Any], row_multiple: int, column_multiple: int) -> NDArray[Any]:
    rows, columns = -len(matrix) % row_multiple, -matrix.shape[1] % column_multiple
    return np.pad(matrix, ((0, rows), (0, columns))) if rows or columns else matrix

"""A weight matrix, in as few bits as its checkpoint stores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Bytes, Floats, Ints

E2M1 = np.array([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
_LEAST_GROUP = 8  # of 4-bit columns; the scales of fewer would take more room than padding does
_PADDED_GROUP = 16


class Module(NamedTuple):
    """A linear layer of a checkpoint."""

    name: str
    shape: tuple[int, int]
    columns: range  # that a matrix has of it


@dataclass(frozen=True, slots=True)
class Provenance:
    """Where a matrix's outputs come from, however it was cut and fused. Adapters name modules."""

    modules: tuple[Module, ...]
    owners: Ints  # [outputs]: into `modules`
    rows: Ints  # [outputs]: within the owner

    @staticmethod
    def of(name: str, shape: tuple[int, int], rows: range, columns: range) -> "Provenance":
        own = np.arange(rows.start, rows.stop, rows.step, dtype=np.int32)
        return Provenance((Module(name, shape, columns),), np.zeros_like(own), own)

    @staticmethod
    def join(parts: Sequence["Provenance"]) -> "Provenance":
        modules = tuple(dict.fromkeys(module for part in parts for module in part.modules))
        owners = [np.array([*map(modules.index, p.modules)], np.int32)[p.owners] for p in parts]
        return Provenance(modules, np.concatenate(owners), np.concatenate([p.rows for p in parts]))

    @property
    def num_inputs(self) -> int:
        return len(self.modules[0].columns)

    def take(self, outputs: slice | Ints) -> "Provenance":
        return Provenance(self.modules, self.owners[outputs], self.rows[outputs])


@dataclass(frozen=True, slots=True)
class Matrix:
    """Floats, with scales if they are FP8 (e4m3); or 4-bit codes, with scales.

    A code stands for `code - zero`, or where there are no zeros for `E2M1[code]`.
    """

    values: NDArray[Any]  # [outputs, columns]; or uint8, two codes each and the low one first
    scales: NDArray[Any] | None = None  # of any float type: [outputs], or [outputs, groups]
    group: int = 0  # columns that share a scale, the last ones maybe fewer; 0 for a scale a row
    zeros: Bytes | None = None  # [outputs, groups]
    # The input that each column multiplies, where groups are not runs of inputs. Columns that only
    # fill a group up stand for 0, and repeat the input before them.
    order: Ints | None = None
    origin: Provenance | None = None  # `rows` and `stack` keep it

    @property
    def is_4bit(self) -> bool:
        return bool(self.values.dtype == np.uint8)

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        if self.order is not None:
            return len(self.values), int(self.order.max()) + 1
        return len(self.values), self.values.shape[1] * (1 + self.is_4bit)

    @property
    def form(self) -> tuple[object, ...]:
        """Matrices of one form can be multiplied by the same code."""
        scales = None if self.scales is None else self.scales.dtype.name
        return self.values.dtype, scales, self.group, self.zeros is None, self.order is None

    def float32(self) -> Floats:
        """[outputs, inputs]"""
        if not self.is_4bit:
            wide = self.values.astype(np.float32)
        elif self.zeros is None:
            wide = E2M1[unpack(self.values)]
        else:
            wide = unpack(self.values).astype(np.float32)
            wide -= self._spread(self.zeros, wide.shape[1])
        if self.scales is not None:
            wide *= self._spread(self.scales.astype(np.float32), wide.shape[1])
        if self.order is None:
            return wide
        return wide.take(np.unique(self.order, return_index=True)[1], 1)

    def rows(self, chosen: range | slice | Ints) -> "Matrix":
        at = slice(chosen.start, chosen.stop, chosen.step) if isinstance(chosen, range) else chosen
        scales, zeros = (None if each is None else each[at] for each in (self.scales, self.zeros))
        origin = self.origin and self.origin.take(at)
        return replace(self, values=self.values[at], scales=scales, zeros=zeros, origin=origin)

    def columns(self, chosen: range) -> "Matrix":
        """For a run of the inputs, which may cut through groups."""
        start, stop = chosen.start, chosen.stop
        if len(chosen) == self.shape[1]:
            return self
        if not self.group:
            return replace(self, values=self.values[:, start:stop])
        is_inside_one = start // self.group == (stop - 1) // self.group
        group = self.group if is_inside_one else math.gcd(self.group, start)
        if self.is_4bit and (self.order is not None or (start | stop) & 1 or group < _LEAST_GROUP):
            inputs = np.arange(self.shape[1]) if self.order is None else self.order
            places = np.unique(inputs, return_index=True)[1][start:stop]
            return self.regrouped(places, places // self.group)
        per_value = 1 + self.is_4bit
        values = self.values[:, start // per_value : stop // per_value]
        return self._with_groups(values, np.arange(start, stop, group) // self.group, group)

    def regrouped(self, places: NDArray[Any], groups: NDArray[Any]) -> "Matrix":
        """The 4-bit matrix whose input `i` is in column `places[i]`, with the scale `groups[i]`."""
        order = np.argsort(groups, kind="stable").astype(np.int32)
        used, counts = np.unique(groups, return_counts=True)
        size = int(np.gcd.reduce(counts))
        size = _PADDED_GROUP if size % _PADDED_GROUP else size
        padded = -(-counts // size) * size
        if padded.sum() > len(groups):  # Layers then have few widths, and so few kernels.
            padded[-1] += -padded.sum() % (8 * _PADDED_GROUP)
        owners = np.repeat(used, padded)
        is_real = np.arange(len(owners)) < np.repeat(np.cumsum(padded) - padded + counts, padded)
        inputs = order[np.cumsum(is_real) - 1]
        codes = unpack(self.values).take(places[inputs], 1)
        codes[:, ~is_real] = 0 if self.zeros is None else self.zeros[:, owners[~is_real]]
        return replace(self._with_groups(pack(codes), owners[::size], size), order=inputs)

    def _with_groups(self, values: NDArray[Any], groups: NDArray[Any], size: int) -> "Matrix":
        assert self.scales is not None
        zeros = None if self.zeros is None else self.zeros.take(groups, 1)
        return Matrix(values, self.scales.take(groups, 1), size, zeros)

    def _spread(self, each: NDArray[Any], width: int) -> NDArray[Any]:
        if each.size == len(each):
            return each.reshape(-1, 1)
        return np.repeat(each, self.group, 1)[:, :width]


def unpack(pairs: Bytes) -> Bytes:
    """The 4-bit codes along the last axis."""
    codes = np.empty((*pairs.shape[:-1], 2 * pairs.shape[-1]), np.uint8)
    codes[..., 0::2], codes[..., 1::2] = pairs & 15, pairs >> 4
    return codes


def pack(codes: Bytes) -> Bytes:
    pairs: Bytes = np.ascontiguousarray(codes[..., 0::2] | codes[..., 1::2] << 4)
    return pairs


def can_stack(matrices: Sequence[Matrix]) -> bool:
    """Whether `stack` keeps them as they are stored."""
    first = matrices[0]
    return all(
        each.form == first.form and np.array_equal(each.order, first.order)  # type: ignore[arg-type]
        for each in matrices[1:]
    )


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """One matrix with the rows of all. Matrices of different forms meet in float32."""
    if len(matrices) == 1:
        return matrices[0]
    if not can_stack(matrices):
        return Matrix(
            np.concatenate([matrix.float32() for matrix in matrices]), origin=origin_of(matrices)
        )
    parts: dict[str, Any] = {
        name: np.concatenate([getattr(matrix, name) for matrix in matrices])
        for name in ("values", "scales", "zeros")
        if getattr(matrices[0], name) is not None
    }
    return replace(matrices[0], **parts, origin=origin_of(matrices))


def origin_of(matrices: Sequence[Matrix]) -> Provenance | None:
    """Of their stack."""
    origins = [each.origin for each in matrices if each.origin]
    return Provenance.join(origins) if len(origins) == len(matrices) else None


def made_alike(matrices: Sequence[Matrix]) -> Sequence[Matrix]:
    """Matrices of one shape in one form and size, as a layer's experts are kept together."""
    if len({(each.form, each.values.shape) for each in matrices}) == 1:
        return matrices
    if not all(each.is_4bit and each.zeros is not None for each in matrices):
        return [each if each.scales is None else Matrix(each.float32()) for each in matrices]
    # Each has its own order, and so its own filling.
    group = math.gcd(*(each.group for each in matrices))
    width = max(each.values.shape[1] for each in matrices)
    alike = []
    for each in matrices:
        assert each.scales is not None and each.zeros is not None
        order = np.arange(each.shape[1], dtype=np.int32) if each.order is None else each.order
        groups = np.minimum(np.arange(0, 2 * width, group), len(order) - 1) // each.group
        values = np.repeat(each.zeros[:, -1:] * np.uint8(0x11), width, 1)
        values[:, : len(order) // 2] = each.values
        order = np.pad(order, (0, 2 * width - len(order)), "edge")
        alike.append(replace(each._with_groups(values, groups, group), order=order))
    return alike

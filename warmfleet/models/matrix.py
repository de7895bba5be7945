"""A weight matrix, in as few bits as its checkpoint stores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Bytes, Floats, Ints

# The value of each code of the 4-bit float that MXFP4 and NVFP4 use.
E2M1 = np.array([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
_LEAST_GROUP = 8  # of 4-bit columns; the scales of fewer would take more room than padding does
_PADDED_GROUP = 16


class Module(NamedTuple):
    """A linear layer of a checkpoint."""

    name: str
    shape: tuple[int, int]  # [outputs, inputs], whole
    columns: range  # the inputs that this rank's matrix has


@dataclass(frozen=True, slots=True)
class Provenance:
    """Says which module each of a matrix's outputs comes from, however it was cut and fused.

    Adapters name modules, but a device multiplies by fused matrices. One with rows 2 and 3 of
    `q_proj` and then row 1 of `k_proj` has the `owners` [0, 0, 1] and the `rows` [2, 3, 1].
    """

    modules: tuple[Module, ...]
    owners: Ints  # [outputs]: into `modules`
    rows: Ints  # [outputs]: within the owner

    @staticmethod
    def of(name: str, shape: tuple[int, int], rows: range, columns: range) -> "Provenance":
        """Describes these rows and columns of one module."""
        own = np.arange(rows.start, rows.stop, rows.step, dtype=np.int32)
        return Provenance((Module(name, shape, columns),), np.zeros_like(own), own)

    @staticmethod
    def join(parts: Sequence["Provenance"]) -> "Provenance":
        """Describes the outputs of all parts, one after another."""
        modules = tuple(dict.fromkeys(module for part in parts for module in part.modules))
        owners = []
        for part in parts:
            new_indices = np.array([modules.index(module) for module in part.modules], np.int32)
            owners.append(new_indices[part.owners])
        rows = [part.rows for part in parts]
        return Provenance(modules, np.concatenate(owners), np.concatenate(rows))

    @property
    def num_inputs(self) -> int:
        return len(self.modules[0].columns)

    def take(self, outputs: slice | Ints) -> "Provenance":
        """Describes some of the outputs."""
        return Provenance(self.modules, self.owners[outputs], self.rows[outputs])


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight matrix in one of three formats: wide floats, FP8 (e4m3), or 4-bit codes.

    The last two have scales. A code stands for `code - zero`, or where there are no zeros for
    `E2M1[code]`. MXFP4 has such codes with a power of two for each 32. NVFP4 has them with an FP8
    scale for each 16, and a second scale for the whole module, which is kept by row so that modules
    can be stacked.
    """

    values: NDArray[Any]  # [outputs, columns]; or uint8, two codes each and the low one first
    scales: NDArray[Any] | None = None  # of any float type: [outputs], or [outputs, groups]
    group: int = 0  # columns that share a scale, the last ones maybe fewer; 0 for a scale a row
    zeros: Bytes | None = None  # [outputs, groups]
    # The input that each column multiplies, where groups are not runs of inputs. Columns that only
    # fill a group up stand for 0, and repeat the input before them.
    order: Ints | None = None
    origin: Provenance | None = None  # `rows` and `stack` keep it
    row_scales: Floats | None = None  # [outputs]: NVFP4's second scale

    @property
    def is_4bit(self) -> bool:
        return bool(self.values.dtype == np.uint8)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of outputs and of inputs."""
        if self.order is not None:
            return len(self.values), int(self.order.max()) + 1
        return len(self.values), self.values.shape[1] * self._columns_per_value

    @property
    def _columns_per_value(self) -> int:
        return 2 if self.is_4bit else 1

    @property
    def form(self) -> tuple[object, ...]:
        """A key that is equal for matrices that the same kernel can multiply by."""
        scales = None if self.scales is None else self.scales.dtype.name
        return self.values.dtype, scales, self.group, self.zeros is None, self.order is None

    def float32(self) -> Floats:
        """Returns the weights in float32, [outputs, inputs]."""
        if not self.is_4bit:
            wide = self.values.astype(np.float32)
        elif self.zeros is None:
            wide = E2M1[unpack(self.values)]
        else:
            wide = unpack(self.values).astype(np.float32)
            wide -= self._spread(self.zeros, wide.shape[1])
        if self.scales is not None:
            wide *= self._spread(self.scales.astype(np.float32), wide.shape[1])
        if self.row_scales is not None:
            wide *= self.row_scales[:, None]
        if self.order is None:
            return wide
        return wide.take(self._column_of_each_input(), 1)

    def rows(self, chosen: range | slice | Ints) -> "Matrix":
        """Returns the matrix of some of the outputs."""
        at = slice(chosen.start, chosen.stop, chosen.step) if isinstance(chosen, range) else chosen
        return replace(
            self,
            values=self.values[at],
            scales=None if self.scales is None else self.scales[at],
            zeros=None if self.zeros is None else self.zeros[at],
            origin=None if self.origin is None else self.origin.take(at),
            row_scales=None if self.row_scales is None else self.row_scales[at],
        )

    def columns(self, chosen: range) -> "Matrix":
        """Returns the matrix of a run of the inputs, which may cut through groups."""
        start = chosen.start
        stop = chosen.stop
        if len(chosen) == self.shape[1]:
            return self
        if not self.group:
            return replace(self, values=self.values[:, start:stop])

        # Smaller groups, which repeat the old scales, make the run start where a group does.
        is_inside_one = start // self.group == (stop - 1) // self.group
        group = self.group if is_inside_one else math.gcd(self.group, start)
        splits_a_byte = start % 2 == 1 or stop % 2 == 1
        if self.is_4bit and (self.order is not None or splits_a_byte or group < _LEAST_GROUP):
            places = self._column_of_each_input()[start:stop]
            return self.regrouped(places, places // self.group)
        per_value = self._columns_per_value
        values = self.values[:, start // per_value : stop // per_value]
        return self._with_groups(values, np.arange(start, stop, group) // self.group, group)

    def regrouped(self, places: NDArray[Any], groups: NDArray[Any]) -> "Matrix":
        """Returns the 4-bit matrix whose input `i` has column `places[i]` and scale `groups[i]`.

        Kernels need the columns of a scale side by side, in groups of one size. So the columns are
        sorted by scale, and each scale's are padded to whole groups. With groups of 2, the `groups`
        [1, 0, 1] would give the `order` [1, 1, 0, 2], whose second column is padding.
        """
        order = np.argsort(groups, kind="stable").astype(np.int32)
        used, counts = np.unique(groups, return_counts=True)
        size = int(np.gcd.reduce(counts))
        if size % _PADDED_GROUP:
            size = _PADDED_GROUP
        padded = -(-counts // size) * size  # [scales in use]: the new columns of each
        if padded.sum() > len(groups):  # Layers then have few widths, and so few kernels.
            padded[-1] += -padded.sum() % (8 * _PADDED_GROUP)

        # For each new column: its scale, whether it is more than padding, and its input.
        owners = np.repeat(used, padded)
        real_ends = np.cumsum(padded) - padded + counts
        is_real = np.arange(len(owners)) < np.repeat(real_ends, padded)
        inputs = order[np.cumsum(is_real) - 1]
        codes = unpack(self.values).take(places[inputs], 1)
        codes[:, ~is_real] = 0 if self.zeros is None else self.zeros[:, owners[~is_real]]
        return replace(self._with_groups(pack(codes), owners[::size], size), order=inputs)

    def padded_to(self, num_columns: int, group: int) -> "Matrix":
        """Returns this matrix of 4-bit integers with so many columns, in groups of `group`.

        `group` divides its own size of group.
        """
        assert self.zeros is not None
        order = np.arange(self.shape[1], dtype=np.int32) if self.order is None else self.order
        groups = np.minimum(np.arange(0, num_columns, group), len(order) - 1) // self.group
        # Padding has the last group's zero in both halves of each byte, and so stands for 0.
        values = np.repeat(self.zeros[:, -1:] * np.uint8(0x11), num_columns // 2, 1)
        values[:, : len(order) // 2] = self.values
        order = np.pad(order, (0, num_columns - len(order)), "edge")
        return replace(self._with_groups(values, groups, group), order=order)

    def _column_of_each_input(self) -> NDArray[Any]:
        if self.order is None:
            return np.arange(self.shape[1])
        _, first_columns = np.unique(self.order, return_index=True)
        return first_columns

    def _with_groups(self, values: NDArray[Any], groups: NDArray[Any], size: int) -> "Matrix":
        """Returns a matrix of `values`, whose group `g` has the scale of our group `groups[g]`."""
        assert self.scales is not None
        zeros = None if self.zeros is None else self.zeros.take(groups, 1)
        return Matrix(values, self.scales.take(groups, 1), size, zeros, row_scales=self.row_scales)

    def _spread(self, by_group: NDArray[Any], width: int) -> NDArray[Any]:
        """Repeats scales or zeros, so that they broadcast against [outputs, width]."""
        if by_group.size == len(by_group):
            return by_group.reshape(-1, 1)
        return np.repeat(by_group, self.group, 1)[:, :width]


def unpack(pairs: Bytes) -> Bytes:
    """Splits each byte along the last axis into its two 4-bit codes, the low one first."""
    codes = np.empty((*pairs.shape[:-1], 2 * pairs.shape[-1]), np.uint8)
    codes[..., 0::2] = pairs & 15
    codes[..., 1::2] = pairs >> 4
    return codes


def pack(codes: Bytes) -> Bytes:
    """Joins each two 4-bit codes along the last axis into a byte."""
    pairs: Bytes = np.ascontiguousarray(codes[..., 0::2] | codes[..., 1::2] << 4)
    return pairs


def can_stack(matrices: Sequence[Matrix]) -> bool:
    """Says whether `stack` keeps these matrices in the format that they are stored in."""
    first = matrices[0]
    return all(
        each.form == first.form and np.array_equal(each.order, first.order)  # type: ignore[arg-type]
        for each in matrices[1:]
    )


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """Returns one matrix with the rows of all. Matrices of different forms meet in float32."""
    if len(matrices) == 1:
        return matrices[0]
    if not can_stack(matrices):
        return Matrix(
            np.concatenate([matrix.float32() for matrix in matrices]), origin=origin_of(matrices)
        )
    parts: dict[str, Any] = {
        name: np.concatenate([getattr(matrix, name) for matrix in matrices])
        for name in ("values", "scales", "zeros", "row_scales")
        if getattr(matrices[0], name) is not None
    }
    return replace(matrices[0], **parts, origin=origin_of(matrices))


def origin_of(matrices: Sequence[Matrix]) -> Provenance | None:
    """Returns the provenance of the matrices' stack, if each of them has one."""
    origins = [each.origin for each in matrices if each.origin]
    return Provenance.join(origins) if len(origins) == len(matrices) else None


def made_alike(matrices: Sequence[Matrix]) -> Sequence[Matrix]:
    """Brings matrices of one shape to one form and size, so that one tensor can hold them all."""
    if len({(each.form, each.values.shape) for each in matrices}) == 1:
        return matrices
    if not all(each.is_4bit and each.zeros is not None for each in matrices):
        return [each if each.scales is None else Matrix(each.float32()) for each in matrices]
    # Each has its own order, and so its own padding.
    group = math.gcd(*(each.group for each in matrices))
    num_columns = 2 * max(each.values.shape[1] for each in matrices)
    return [each.padded_to(num_columns, group) for each in matrices]

"""Every form of a matrix, cut and joined, against its values written out one by one."""

import numpy as np
import pytest
from ml_dtypes import float4_e2m1fn

from support.matrices import FORMS, random_matrix
from warmfleet.models.matrix import can_stack, stack


def written_out(matrix):
    out = np.zeros(matrix.shape, np.float32)
    for column in range(matrix.values.shape[1] * (1 + matrix.is_4bit)):
        group = column // matrix.group if matrix.group else 0
        if not matrix.is_4bit:
            value = matrix.values[:, column].astype(np.float32)
        else:
            code = matrix.values[:, column // 2] >> 4 * (column % 2) & 15
            if matrix.zeros is None:
                value = code.view(float4_e2m1fn).astype(np.float32)
            else:
                value = code.astype(np.float32) - matrix.zeros[:, group]
        if matrix.scales is not None:
            value = value * matrix.scales.reshape(len(out), -1)[:, group].astype(np.float32)
        out[:, column if matrix.order is None else matrix.order[column]] += value
    return out if matrix.row_scales is None else out * matrix.row_scales[:, None]


@pytest.mark.parametrize("form", FORMS)
def test_any_part_of_a_matrix_keeps_its_bits_and_its_values(form):
    matrix = random_matrix(form, 6, 160)
    whole = matrix.float32()
    np.testing.assert_array_equal(whole, written_out(matrix))
    for start, stop in [(0, 160), (0, 80), (80, 160), (53, 106), (36, 44), (2, 90), (159, 160)]:
        part = matrix.rows(range(1, 6, 2)).columns(range(start, stop))
        assert part.values.dtype == matrix.values.dtype and part.shape == (3, stop - start)
        for found in (part.float32(), written_out(part)):
            np.testing.assert_array_equal(found, whole[1::2, start:stop])


@pytest.mark.parametrize("form", FORMS)
def test_matrices_are_stacked_as_they_are_stored_only_if_they_are_alike(form):
    matrix, other = random_matrix(form, 6, 64), random_matrix("act-order", 2, 64, seed=1)
    alike, unlike = [matrix.rows(range(2)), matrix.rows(range(2, 6))], [matrix, other]
    assert can_stack(alike) and stack(alike).form == matrix.form and not can_stack(unlike)
    for parts in (alike, unlike):
        expected = np.concatenate([part.float32() for part in parts])
        np.testing.assert_array_equal(stack(parts).float32(), expected)

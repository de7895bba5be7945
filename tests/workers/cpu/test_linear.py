"""The matrix kernel against NumPy."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from warmfleet.workers.cpu import amx
from warmfleet.workers.cpu.bfloat16 import Input
from warmfleet.workers.cpu.linear import SCRATCH_FLOATS, Finish, linear
from warmfleet.workers.cpu.machine import HAS_AMX
from warmfleet.workers.cpu.memory import Arena, activations
from warmfleet.workers.cpu.packing import interleave, pack, pack_vector
from warmfleet.workers.cpu.program import Threads


def narrow(values):
    return values.astype(bfloat16)


def widen(values):
    return values.astype(np.float32)


STORED = {"float32": np.asarray, "float16": np.float16, "bfloat16": narrow}
# Thin, every height of a tile, several blocks of rows, and a depth that is taken in parts.
SHAPES = [(1, 5, 3), (2, 64, 200), *((n, 37, 70) for n in range(3, 18)), (250, 2100, 300)]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def filled(values):
    """With a spare row, which must stay zero."""
    buffer = activations(len(values) + 1, values.shape[1])
    buffer[:-1, : values.shape[1]] = values
    return buffer


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("finish", Finish)
def test_products_of_any_shape_equal_numpys(stored, finish):
    rng = np.random.default_rng(0)
    for num_rows, depth, width in SHAPES:
        x, before = normal(rng, num_rows, depth), normal(rng, num_rows, width)
        first, second = (STORED[stored](normal(rng, width, depth) / depth**0.5) for _ in "12")
        product, bias = x @ widen(first).T, normal(rng, width)
        matrix, expected = {
            Finish.SET: (first, product + bias),
            Finish.ADD: (first, product + before),
            Finish.SWIGLU: (
                interleave(first, second),
                product / (1 + np.exp(-product)) * (x @ widen(second).T),
            ),
        }[finish]
        out, rows = filled(before), np.array([num_rows])
        call = linear(rows, filled(x), pack(matrix, Arena()), out, finish, pack_vector(bias))
        Threads(1 + num_rows % 3).program([call], SCRATCH_FLOATS)()
        np.testing.assert_allclose(out[:-1, :width], expected, atol=5e-5)
        assert not out[-1].any()


@pytest.mark.parametrize("num_rows", [1, 2, 7, 33, 200])
def test_rounded_inputs_give_the_product_of_the_rounded_values(num_rows):
    if HAS_AMX and not amx.ask_permission():
        pytest.skip("this system does not allow the CPU's matrix unit")
    rng, rows = np.random.default_rng(0), np.array([num_rows])
    x, matrix = normal(rng, num_rows, 1280), narrow(normal(rng, 100, 1280) / 36)
    out, source, packed = activations(num_rows, 100), Input(filled(x), True), pack(matrix, Arena())
    calls = [*source.round_for(packed, rows), linear(rows, source.to(packed), packed, out)]
    Threads(2).program(calls, SCRATCH_FLOATS)()
    np.testing.assert_allclose(out[:, :100], widen(narrow(x)) @ widen(matrix).T, atol=5e-5)


@pytest.mark.parametrize("stored", STORED)
def test_a_packed_matrix_still_gives_its_rows(stored):
    matrix = STORED[stored](normal(np.random.default_rng(0), 70, 36))
    indices = np.array([69, 0, 32, 31, 0], np.int32)
    np.testing.assert_array_equal(pack(matrix, Arena()).rows(indices), widen(matrix[indices]))

"""The matrix kernel, in each form of weights and with experts, against NumPy."""

import ctypes
import math
import threading
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from support.matrices import random_matrix
from warmfleet.models.builder import (
    SILU,
    Activation,
    Gated,
    GatedInput,
    Linear,
    Mixture,
    Mlp,
    Normed,
    Product,
    Routing,
)
from warmfleet.models.matrix import Matrix
from warmfleet.workers.cpu import program
from warmfleet.workers.cpu.bfloat16 import Input, has_fast_products
from warmfleet.workers.cpu.linear import Finish
from warmfleet.workers.cpu.machine import Arena, activations
from warmfleet.workers.cpu.packing import pack
from warmfleet.workers.cpu.products import Products
from warmfleet.workers.cpu.program import Threads

FLOATS = {"float32": np.float32, "float16": np.float16, "bfloat16": bfloat16}
BITS = {"fp8": 8.25, "block-fp8": 8.25, "int4": 4.25, "act-order": 4.25, "mxfp4": 4.07}
BITS["nvfp4"] = 4.07
FORMS = [*FLOATS, *BITS]
# Thin, every height of a tile, several blocks of rows, and a depth that is taken in parts.
SHAPES = [(1, 6, 3), (1, 70, 99), (2, 64, 200), *((n, 38, 70) for n in range(3, 18))]
SHAPES += [(250, 2100, 100)]
ACTIVATIONS = {
    SILU: lambda g, u: g * sigmoid(g) * u,
    Activation("relu"): lambda g, u: np.maximum(g, 0) * u,
    Activation("gelu"): lambda g, u: g / 2 * (1 + np.vectorize(math.erf)(g / 2**0.5)) * u,
    Activation("gelu_tanh"): lambda g, u: (
        g / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) * u
    ),
    Activation("clamped", 1.7, 1.5): lambda g, u: (
        g.clip(max=1.5) * sigmoid(1.7 * g.clip(max=1.5)) * (u.clip(-1.5, 1.5) + 1)
    ),
}


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def layer(rng, form, outputs, inputs, has_bias=True):
    if form in FLOATS:
        matrix = Matrix((normal(rng, outputs, inputs) / inputs**0.5).astype(FLOATS[form]))
    else:
        matrix = random_matrix(form, outputs, inputs, rng.integers(1000))
    return Linear(matrix, normal(rng, outputs) if has_bias else None)


def mlp(rng, form, hidden, size, activation=SILU, has_bias=True):
    shapes = [(size, hidden), (size, hidden), (hidden, size)]
    return Mlp(*(layer(rng, form, *shape, has_bias) for shape in shapes), activation)


def filled(values, rounds=False):
    """With a spare row, which must stay zero."""
    buffer = activations(len(values) + 1, values.shape[1])
    buffer[:-1, : values.shape[1]] = values
    return Input(buffer, rounds)


def normed(rng, num_rows, width):
    """As a builder has it, and its values."""
    x, weight = normal(rng, num_rows, width), normal(rng, width)
    return Normed(filled(x), weight), x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) * weight


def through(x, weights):
    if isinstance(weights, Mlp):
        inner = ACTIVATIONS[weights.activation](through(x, weights.gate), through(x, weights.up))
        return through(inner, weights.down)
    return x @ weights.matrix.float32().T + (0 if weights.bias is None else weights.bias)


def assert_gives(term, expected, adds=False, rounds=False, tolerance=5e-5):
    (num_rows, width), before = expected.shape, normal(np.random.default_rng(1), *expected.shape)
    products = Products(np.array([num_rows]), num_rows, 1e-6, np.float32, rounds)
    out = filled(before).floats
    products.write(term, out, Finish.ADD if adds else Finish.SET)
    Threads(1 + num_rows % 3).program(products.stages)()
    found = out[:-1, :width] - adds * before
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=tolerance)
    assert not out[-1].any() and not out[:, width:].any()


@pytest.mark.parametrize("form", FORMS)
def test_products_of_any_shape_equal_numpys(form):
    rng = np.random.default_rng(0)
    for index, (num_rows, depth, width) in enumerate(SHAPES):
        x, weights = normal(rng, num_rows, depth), layer(rng, form, width, depth, index % 3 > 0)
        source = filled(x)
        source.floats[:-1, depth:] = 3  # as another layer may have left it
        assert_gives(Product(source, *weights), through(x, weights), adds=index % 2)


@pytest.mark.parametrize(("form", "bits"), BITS.items())
def test_quantized_weights_take_only_their_own_bits_and_their_scales(form, bits):
    packed = pack([random_matrix(form, 64, 512, group=128)], Arena())
    assert 8 * packed.panels.nbytes <= bits * 64 * 512


@pytest.mark.parametrize("form", BITS)
def test_a_shard_that_cuts_through_groups_multiplies_rightly(form):
    rng, whole = np.random.default_rng(0), random_matrix(form, 50, 192, group=64)
    for columns in (range(96, 192), range(12, 100), range(7, 50), range(130, 140)):
        x, part = normal(rng, 2, len(columns)), whole.columns(columns)
        assert_gives(Product(filled(x), part), x @ whole.float32()[:, columns].T)


def test_every_fp8_weight_is_widened_exactly():
    values = np.arange(256, dtype=np.uint8).view(float8_e4m3fn)
    values[np.isnan(values)] = 0
    matrix = Matrix(values.reshape(32, 8), np.ones(32, np.float32))
    out, rows = activations(8, 32), Products(np.array([8]), 8, 0, np.float32, False)
    rows.write(Product(filled(np.eye(8)), matrix), out)
    Threads(1).program(rows.stages)()
    np.testing.assert_array_equal(out[:, :32], matrix.float32().T)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: each.name)
@pytest.mark.parametrize("form", ["bfloat16", "int4", "act-order"])
def test_gated_mlps_equal_numpys(form, activation):
    rng = np.random.default_rng(0)
    for num_rows in (1, 2, 130):
        (x, values), block = normed(rng, num_rows, 70), mlp(rng, form, 70, 90, activation)
        term = Product(Gated(x, block.gate, block.up, activation), *block.down)
        assert_gives(term, through(values, block))


def test_a_gate_may_differ_in_form_from_what_it_gates():
    rng = np.random.default_rng(0)
    x, values = normed(rng, 5, 64)
    block = replace(mlp(rng, "bfloat16", 64, 40), up=layer(rng, "fp8", 40, 64))
    assert_gives(Product(Gated(x, block.gate, block.up, SILU), *block.down), through(values, block))


def test_a_gate_takes_its_columns_of_the_layers_inputs():
    rng = np.random.default_rng(0)
    x, inputs, block = 30 * normal(rng, 9, 40), normal(rng, 9, 36), mlp(rng, "bfloat16", 40, 12)
    gated = GatedInput(filled(x), block.gate.matrix, filled(inputs), range(24, 36), SILU)
    inner = ACTIVATIONS[SILU](x @ block.gate.matrix.float32().T, inputs[:, 24:])
    assert_gives(Product(gated, *block.down), through(inner, block.down))


@pytest.mark.parametrize("is_plain", [True, False])
@pytest.mark.parametrize("form", ["bfloat16", "block-fp8", "act-order", "mxfp4"])
def test_a_mixture_equals_every_expert_computed_and_weighted(form, is_plain):
    rng, hidden, count, per_token = np.random.default_rng(0), 70, 7, 3
    experts = [mlp(rng, form, hidden, 52, has_bias=not is_plain) for _ in range(count)]
    router, shared_gate = layer(rng, "bfloat16", count, hidden), layer(rng, form, 1, hidden, False)
    shared, scales = mlp(rng, form, hidden, 52), normal(rng, count)
    for num_rows in (1, 2, 7, 400):
        x, values = normed(rng, num_rows, hidden)
        shares = np.exp(through(values, router))
        weights = shares * (shares >= np.sort(shares)[:, [-per_token]])
        mixture = Mixture(x, Routing(Product(x, *router), per_token), experts)
        if is_plain:
            weights, expected = weights / weights.sum(1, keepdims=True), 0
        else:
            routing = replace(mixture.routing, renormalizes=False, scales=scales)
            mixture = Mixture(x, routing, experts, shared, shared_gate.matrix)
            weights = weights / shares.sum(1, keepdims=True) * scales
            expected = sigmoid(through(values, shared_gate)) * through(values, shared)
        expected += sum(weights[:, [e]] * through(values, experts[e]) for e in range(count))
        assert_gives(mixture, expected, adds=is_plain)


def test_the_routings_scale_multiplies_the_mixture():
    rng = np.random.default_rng(0)
    (x, values), expert = normed(rng, 20, 32), mlp(rng, "bfloat16", 32, 16)
    routing = Routing(Product(x, Matrix(np.zeros((2, 32), bfloat16))), 1, scale=0.5)
    assert_gives(Mixture(x, routing, [expert] * 2), 0.5 * through(values, expert))


def test_an_expert_that_no_token_chooses_is_not_computed():
    rng = np.random.default_rng(0)
    (x, values), good = normed(rng, 20, 32), mlp(rng, "bfloat16", 32, 16)
    spoilt = replace(good, down=Linear(good.down.matrix, np.full(32, np.nan, np.float32)))
    scores = Product(x, Matrix(np.zeros((3, 32), bfloat16)), np.array([0, 1, 0], np.float32))
    assert_gives(Mixture(x, Routing(scores, 1), [spoilt, good, spoilt]), through(values, good))


@pytest.mark.parametrize("form", ["bfloat16", "mxfp4"])  # whose weights bfloat16 holds exactly
@pytest.mark.parametrize("num_rows", [1, 2, 7, 33, 200])
def test_rounded_inputs_give_the_product_of_the_rounded_values(form, num_rows):
    rng = np.random.default_rng(0)
    x, weights = normal(rng, num_rows, 1280), layer(rng, form, 100, 1280)
    expected = through(x.astype(bfloat16).astype(np.float32), weights)
    assert_gives(Product(filled(x, rounds=True), *weights), expected, rounds=True)


def test_bfloat16_products_are_used_only_if_they_pass_their_check(monkeypatch, caplog):
    monkeypatch.setattr("warmfleet.workers.cpu.bfloat16.HAS_BFLOAT16_DOT", True)
    assert has_fast_products.__wrapped__()
    monkeypatch.setattr(Input, "round_for", lambda *_: [])  # The product then reads zeros.
    assert not has_fast_products.__wrapped__()
    assert "failed their check" in caplog.text


@pytest.mark.parametrize("form", FLOATS)
def test_a_packed_matrix_still_gives_its_rows(form):
    matrix = layer(np.random.default_rng(0), form, 70, 36).matrix
    indices = np.array([69, 0, 32, 31, 0], np.int32)
    np.testing.assert_array_equal(pack([matrix], Arena()).rows(indices), matrix.float32()[indices])


def test_a_thread_that_comes_layers_late_finds_nothing_left_to_do(monkeypatch):
    def first_one_thread_then_another(work, schedule, *_):
        run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(work)
        run(schedule)
        late = threading.Thread(target=run, args=(schedule,), daemon=True)
        late.start()
        late.join(60)
        assert not late.is_alive()

    monkeypatch.setattr(program, "_openmp_parallel", lambda: first_one_thread_then_another)
    rng = np.random.default_rng(0)
    (x, values), expert = normed(rng, 20, 32), mlp(rng, "bfloat16", 32, 16)
    products, out = Products(np.array([20]), 20, 1e-6, np.float32, False), activations(20, 32)
    for spread in (0, 1):  # The first layer uses one expert, and the second all.
        scores = Product(x, Matrix((spread * normal(rng, 4, 32)).astype(bfloat16)))
        products.write(Mixture(x, Routing(scores, 1), [expert] * 4), out, Finish.ADD)
    Threads(2).program(products.stages)()
    np.testing.assert_allclose(out[:, :32], 2 * through(values, expert), atol=5e-5)

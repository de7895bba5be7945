"""Each fused operation against plain torch in float64, at sizes that fit no tile."""

import numpy as np
import pytest
import torch

from support.attention import assert_close, attention_shape
from support.matrices import FORMS, random_matrix
from warmfleet.workers.gpu import inputs, linear, rowwise
from warmfleet.workers.gpu.kernels import GpuKernels, Tuning
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.models.builder import SILU, Activation
from warmfleet.workers.runner.reference import PlainKernels
from warmfleet.workers.runner.torch_matrix import TorchMatrix
from warmfleet.workers.runner.torch_model import (
    AttentionLayer,
    ExpertsLayer,
    Projection,
    SharedExpert,
    activate,
)


@pytest.fixture
def random(gpu, torch_dtype):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(*shape, generator=generator).to(gpu.where, torch_dtype)


def kernels_on(gpu, thin=True, num_tokens=0):
    kernels = object.__new__(GpuKernels)  # These operations need no model.
    kernels.gpu = kernels.device = gpu
    kernels.tuning, words = Tuning(thin_products=thin), inputs.padding(0)
    words[inputs.NUM_TOKENS] = num_tokens
    (kernels.words,) = gpu.upload(words)
    return kernels


@pytest.mark.parametrize(("thin", "rows"), [(True, 1), (True, 16), (False, 19)])
@pytest.mark.parametrize(
    ("width", "depth", "parts"),
    [(70, 600, "norm bias"), (48, 256, "norm gate"), (21, 40, "gate bias"), (64, 2100, "add")],
)
def test_a_projection_with_all_that_is_fused_into_it(gpu, random, thin, rows, width, depth, parts):
    x, is_gated = random(rows, depth), "gate" in parts
    weight = random(width * (1 + is_gated), depth) * depth**-0.5
    norm = 1 + random(depth) / 4 if "norm" in parts else None
    bias = random(len(weight)) if "bias" in parts else None
    onto = random(rows, width) if "add" in parts else None

    expected = x.double()
    if norm is not None:
        expected = expected / (expected.square().mean(1, keepdim=True) + 0.1).sqrt() * norm
    expected = expected @ weight.double().T + (0 if bias is None else bias)
    if is_gated:
        expected = expected[:, :width] * expected[:, :width].sigmoid() * expected[:, width:]
    expected = expected + (0 if onto is None else onto)
    projection = Projection(TorchMatrix(weight), norm, 0.1, bias, SILU if is_gated else None)
    found = kernels_on(gpu, thin).project(projection, x, onto)
    assert onto is None or found is onto
    assert_close(found, expected)


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize(
    ("rows", "group", "columns"), [(3, 128, range(384)), (70, 32, range(8, 150))], ids=str
)
def test_quantized_weights_are_widened_as_they_are_multiplied(
    gpu, random, form, rows, group, columns
):
    matrix = random_matrix(form, 42, 384, group=group).columns(columns)
    x, norm = random(rows, len(columns)), 1 + random(len(columns)) / 4
    weight = TorchMatrix.of(matrix, gpu.where, x.dtype)
    assert weight.values.nbytes == matrix.values.nbytes
    normed = torch.nn.functional.rms_norm(x.double(), norm.shape, norm.double(), 0.1).cpu()
    expected = activate(SILU, *(normed @ torch.from_numpy(matrix.float32()).double().T).chunk(2, 1))
    for kernels in (kernels_on(gpu), PlainKernels(None, gpu)):
        assert_close(kernels.project(Projection(weight, norm, 0.1, activation=SILU), x), expected)


@pytest.mark.parametrize(
    "activation",
    [
        Activation("gelu"),
        Activation("gelu_tanh"),
        Activation("relu"),
        Activation("clamped", 1.7, 2.0),
    ],
    ids=lambda activation: activation.name,
)
def test_each_activation(gpu, activation):
    gates = torch.tensor(
        [-1e4, *np.linspace(-6, 6, 47), 1e4], dtype=torch.float32, device=gpu.where
    )
    x = torch.cat([gates, gates.roll(9).clamp(-3, 3)])[None]
    assert_close(kernels_on(gpu).gate(x, activation), activate(activation, *x.double().chunk(2, 1)))


@pytest.mark.parametrize(
    ("form", "tile_rows"), [*((form, 16) for form in FORMS), ("float", 64), ("act-order", 128)]
)
def test_each_token_meets_its_own_experts_and_padding_meets_none(gpu, monkeypatch, form, tile_rows):
    def random(*shape):
        return torch.randn(*shape, generator=generator).to(gpu.where)

    def load(matrices, **rest):
        weight = TorchMatrix.of_experts(matrices, gpu.where, torch.float32)
        assert weight.values.itemsize == 1 or form == "float"
        return Projection(weight, bias=random(5, weight.num_outputs), **rest)

    generator, is_plain = torch.Generator().manual_seed(0), form in ("fp8", "int4")
    inward = [random_matrix(form, 40, 64, seed) for seed in range(5)]
    outward = [random_matrix(form, 64, 96, seed).columns(range(40, 60)) for seed in range(5)]
    scales = None if is_plain else 1 + random(5) / 4
    layer = ExpertsLayer(load(inward, activation=SILU), load(outward), 3, is_plain, scales)
    x, scores, onto = random(22, 64), random(22, 5).round(), random(22, 64)  # with many ties
    scores[:, 1], scores[:, 4], scores[20:], x[20:] = -9, scores[:, 4] + 9, torch.nan, torch.nan
    shared = None if is_plain else SharedExpert(random(22, 64), random(22, 1))

    expected = onto.double() + (shared.result * shared.gates.sigmoid() if shared else 0)
    for token, row in enumerate(scores[:20].tolist()):
        chosen = sorted(range(5), key=lambda expert: -row[expert])[:3]
        shares = scores[token].double().softmax(0)
        shares = shares / shares[chosen].sum() if is_plain else shares * scales
        for each in chosen:
            first, second = (
                torch.from_numpy(m[each].float32()).to(expected) for m in (inward, outward)
            )
            inner = activate(SILU, *(first @ x[token].double() + layer.inward.bias[each]).chunk(2))
            expected[token] += shares[each] * (second @ inner + layer.outward.bias[each])
    project, counts = linear.project, []
    monkeypatch.setattr(
        linear,
        "project",
        lambda *a, groups: counts.append(groups.counts) or project(*a, groups=groups),
    )
    assert_close(
        kernels_on(gpu, num_tokens=20).mix(layer, x, scores, shared, onto, tile_rows), expected
    )
    assert counts[0].sum() == 60 and counts[0][[1, 4]].tolist() == [0, 20]


def test_a_norm_after_a_branch_adds_to_the_stream(gpu, random):
    x, gains, onto = random(3, 70), random(70), random(3, 70)
    expected = onto + torch.nn.functional.rms_norm(x.double(), (70,), gains.double(), 0.1)
    assert kernels_on(gpu).normalize(x, gains, 0.1, onto) is onto
    assert_close(onto, expected)


def test_large_activations_and_gains_do_not_overflow_float16(gpu):
    x, norm = (torch.full(shape, 1000.0, device=gpu.where).half() for shape in ((1, 32), (32,)))
    weight = torch.eye(32, device=gpu.where).half()
    assert_close(kernels_on(gpu).project(Projection(TorchMatrix(weight), norm), x), norm[None])


def test_a_rank_embeds_its_own_tokens_whether_the_host_has_seen_them_or_not(gpu, random):
    words, table = inputs.padding(5), random(10, 2100)
    words[inputs.HEADER_WORDS :: inputs.TOKEN_WORDS] = [20, ~1, 19, 30, ~0]
    sampled = torch.tensor([5, 29], dtype=torch.int32, device=gpu.where)
    out = rowwise.embed(Launcher(), *gpu.upload(words), sampled, table, 20, random(5, 2100))
    assert torch.equal(out[:2], table[[0, 9]]) and not out[2:].any()


@pytest.mark.parametrize(("has_norms", "pairs"), [(False, 12), (True, 12), (True, 3)])
def test_keys_are_rotated_and_stored_and_padding_stores_nothing(gpu, random, has_norms, pairs):
    heads, kv_heads, size, positions, slots = 9, 3, 24, [7, 0, 3], [5, 2]
    qkv, norms = random(3, heads + 2 * kv_heads, size), random(2, size) if has_norms else None
    angles, pool = random(8, pairs).float(), random(2, 2, 4, kv_heads, size)
    words = inputs.padding(3, num_lanes=2)
    words[-9:].reshape(3, 3)[:, 1:] = [*zip(positions, [*slots, -1], strict=True)]

    wide, expected = qkv.double(), pool.double().flatten(1, 2)
    if has_norms:
        wide = wide / (wide.square().mean(2, keepdim=True) + 0.1).sqrt()
        wide[:, :-kv_heads] *= norms[[0] * heads + [1] * kv_heads]
    paired = wide[:, :-kv_heads, : 2 * pairs]
    turned = torch.complex(*paired.chunk(2, 2)) * torch.exp(1j * angles[positions, None].double())
    paired[...] = torch.cat([turned.real, turned.imag], 2)
    expected[0, slots], expected[1, slots] = wide[:2, heads:].chunk(2, 1)
    rotations = torch.cat([angles.cos(), angles.sin()], 1)
    layer = AttentionLayer(0, attention_shape(heads, kv_heads, size), rotations, norms, has_norms)
    queries = rowwise.rotate_and_store(
        Launcher(), *gpu.upload(words), 1, layer, qkv.flatten(1), 0.1, *pool
    )
    assert_close(queries[:2], wide[:2, :heads])
    assert_close(pool.flatten(1, 2), expected)


def test_an_fp8_pool_gets_the_nearest_value_to_every_float16(gpu):
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16).to(gpu.where)
    values = values.nan_to_num(0).view(16, 8, 512)
    words = inputs.padding(16)
    words[inputs.HEADER_WORDS + 2 :: inputs.TOKEN_WORDS] = range(16)
    layer = AttentionLayer(0, attention_shape(8, 8, 512), values.new_ones((1, 512)).float())
    pool = values.new_zeros((2, 1, 16, 8, 512), dtype=torch.float8_e4m3fn)
    qkv = torch.cat([values] * 3, 1).flatten(1)
    rowwise.rotate_and_store(Launcher(), *gpu.upload(words), 0, layer, qkv, 0.0, *pool)
    assert torch.equal(pool[1, 0].float(), values.clamp(-448, 448).to(pool.dtype).float())

"""Each fused operation against plain torch in float64, at sizes that fit no tile."""

import types

import numpy as np
import pytest
import torch

from support.attention import assert_close
from support.gpu_doubles import HAS_GPU
from support.matrices import FORMS, random_matrix
from support.routings import ROUTINGS, routing_case
from support.sweeps import sweep
from warmfleet.models.builder import SILU, Activation
from warmfleet.workers.gpu import experts, inputs, linear, products, rowwise
from warmfleet.workers.gpu.compared_step import row_error
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.gpu.products import TORCH_WAYS, GpuProducts, Way
from warmfleet.workers.torch.experts import route
from warmfleet.workers.torch.matrix import TorchMatrix
from warmfleet.workers.torch.ops import (
    ExpertsLayer,
    Projection,
    SharedExpert,
    activate,
)
from warmfleet.workers.torch.reference import PlainKernels


@pytest.fixture
def random(gpu, torch_dtype):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(*shape, generator=generator).to(gpu.where, torch_dtype)


def products_on(gpu, dtype, thin=True, refused=TORCH_WAYS):
    return GpuProducts(gpu, linear.ProductKernel(gpu), Launcher(), dtype, frozenset(refused), thin)


def words_for(gpu, num_tokens):
    words = inputs.padding(0)
    words[inputs.NUM_TOKENS] = num_tokens
    return gpu.upload(words)[0]


def widened(matrix):
    return torch.from_numpy(matrix.float32()).double()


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
    found = products_on(gpu, x.dtype, thin).project(projection, x, onto)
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
    expected = activate(SILU, *(normed @ widened(matrix).T).chunk(2, 1))
    for kernels in (products_on(gpu, x.dtype), PlainKernels(None, gpu)):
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
    found = rowwise.gate(Launcher(), activation, *x.chunk(2, 1))
    assert_close(found, activate(activation, *x.double().chunk(2, 1)))


@sweep(("form", "tile_rows"), [*((form, 16) for form in FORMS), ("float", 64), ("act-order", 128)])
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
    monkeypatch.setattr(products, "_tile_rows", lambda *_: tile_rows)
    words = words_for(gpu, 20)
    assert_close(products_on(gpu, x.dtype).mix(words, layer, x, scores, shared, onto), expected)
    counts = experts.route(Launcher(), words, layer, scores).rows.ends.diff(prepend=words[:1] * 0)
    assert counts.sum() == 60 and counts[[1, 4]].tolist() == [0, 20]


@pytest.mark.parametrize("case", ROUTINGS)
def test_the_kernel_routes_as_plain_torch_does(gpu, case):
    layer, logits = routing_case(case, gpu.where)
    weights, chosen = route(layer, logits)
    logits[-2:] = torch.nan  # padding
    found = experts.route(Launcher(), words_for(gpu, len(logits) - 2), layer, logits)
    found_experts = torch.searchsorted(found.rows.ends, found.places, right=True)
    assert found_experts[:-2].tolist() == chosen[:-2].tolist()
    torch.testing.assert_close(found.weights[:-2], weights[:-2], rtol=1e-4, atol=1e-30)
    assert not found.weights[-2:].any() and (found_experts[-2:] == logits.shape[1]).all()


@pytest.mark.parametrize(("form", "way"), [("float", Way.GROUPED_MM), ("fp8", Way.SCALED_MM)])
def test_torchs_kernels_take_experts_with_padding_and_an_expert_that_nobody_chose(gpu, form, way):
    def load(outputs, depth, **rest):
        matrices = [random_matrix(form, outputs, depth, seed) for seed in range(5)]
        return Projection(TorchMatrix.of_experts(matrices, gpu.where, x.dtype), **rest)

    generator = torch.Generator().manual_seed(0)
    x, scores = (torch.randn(23, n, generator=generator).to(gpu.where).bfloat16() for n in (128, 5))
    scores[:, 1], x[20:] = -9, torch.nan
    layer = ExpertsLayer(load(192, 128, activation=SILU), load(128, 96), 3, True, None)
    ours = products_on(gpu, x.dtype, thin=False, refused=())
    if ours.experts_way(layer, len(x)) is not way:
        assert HAS_GPU
        pytest.skip("torch has no such kernel for this GPU")
    found = ours.mix(words_for(gpu, 20), layer, x, scores)
    expected = PlainKernels(None, gpu).mix(layer, x[:20], scores[:20])
    assert row_error(found[:20], expected) < (0.02 if form == "float" else 0.1)
    assert not found[20:].any()


@pytest.mark.parametrize("form", ["int4", "block-fp8"])
@pytest.mark.parametrize(("rows", "depth"), [(3, 3200), (50, 896), (130, 640)])
def test_a_product_of_few_tiles_is_split_along_its_inputs(gpu, monkeypatch, form, rows, depth):
    generator = torch.Generator().manual_seed(0)
    matrix = random_matrix(form, 24, depth, group=128)
    x, bias, onto = (
        torch.randn(size, generator=generator).to(gpu.where).half()
        for size in ((rows, depth), 24, (rows, 12))
    )
    projection = Projection(TorchMatrix.of(matrix, gpu.where, x.dtype), bias=bias, activation=SILU)
    product = x.double().cpu() @ widened(matrix).T + bias.cpu()
    expected = onto.cpu() + activate(SILU, *product.chunk(2, 1))
    ours, grids, launch = products_on(gpu, x.dtype), [], Launcher.__call__
    monkeypatch.setattr(
        Launcher,
        "__call__",
        lambda *args, **kwargs: grids.append(args[2]) or launch(*args, **kwargs),
    )
    first, second = (ours.project(projection, x, onto.clone()) for _ in range(2))
    assert_close(first, expected)
    assert torch.equal(first, second) and grids[0][2] > 1


@pytest.mark.parametrize(("rows", "num_programs"), [(1, 512), (64, 256), (128, 128), (8192, 2048)])
def test_an_8b_models_down_projection_fills_an_h100(rows, num_programs):
    def absent(dtype, *shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    h100 = types.SimpleNamespace(where="meta", num_processors=132, shared_memory_bytes=227 << 10)
    groups = absent(torch.uint8, 112, 4096)
    weight = TorchMatrix(absent(torch.uint8, 4096, 7168), groups.half(), 128, groups)
    grids, x = [], absent(torch.bfloat16, rows, 14336)
    kernel, tile_rows = linear.ProductKernel(h100), linear.tile_rows_for(rows)

    def launch(_, grid, *arguments, **constants):
        grids.append(grid)

    launch.is_exact = False
    kernel(launch, tile_rows, Projection(weight), x)
    assert np.prod(grids) == num_programs


@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize("step", ["norm", "gate", "nothing"])
def test_the_norm_and_the_gate_round_to_fp8_as_torch_does(gpu, step, group):
    generator = torch.Generator().manual_seed(0)
    x, gains = torch.randn(6, 2 * 2304, generator=generator).to(gpu.where).split([5, 1])
    x = x * 10.0 ** torch.arange(-2, 3, device=gpu.where)[:, None]
    x[0, :128] = 0
    if step == "gate":
        wide = activate(SILU, *x.chunk(2, 1))
        rounded = rowwise.gate_to_fp8(Launcher(), SILU, x, group)
    else:
        gains = gains[0] if step == "norm" else None
        wide = torch.nn.functional.rms_norm(x, x.shape[1:], gains, 0.1) if step == "norm" else x
        rounded = rowwise.normalize_to_fp8(Launcher(), x, gains, 0.1, group)
    groups = wide.unflatten(1, (-1, group or wide.shape[1]))
    scales = groups.abs().amax(2).clamp(min=1e-12) / 448
    torch.testing.assert_close(rounded.scales[:, :5].T, scales, rtol=1e-5, atol=0)
    expected = (groups / scales[:, :, None]).to(torch.float8_e4m3fn).flatten(1).float()
    assert (rounded.values[:5].float() != expected).float().mean() < 1e-3  # only at ties


@pytest.mark.parametrize("form", ["fp8", "block-fp8"])
def test_an_mlp_in_fp8_is_two_of_our_kernels_and_two_of_torchs(gpu, monkeypatch, form):
    def load(outputs, depth):
        return TorchMatrix.of(random_matrix(form, outputs, depth, group=128), gpu.where, x.dtype)

    generator = torch.Generator().manual_seed(0)
    x = torch.randn(19, 256, generator=generator).to(gpu.where).bfloat16()
    inward = Projection(load(768, 256), x[0].abs(), 0.1, activation=SILU)
    outward = Projection(load(256, 384))
    ours, launched, launch = products_on(gpu, x.dtype, refused=()), [], Launcher.__call__
    if ours.way(outward, len(x)) is not Way.SCALED_MM:
        assert HAS_GPU
        pytest.skip("torch has no such kernel for this GPU")
    monkeypatch.setattr(
        Launcher,
        "__call__",
        lambda *args, **keys: launched.append(args[1]) or launch(*args, **keys),
    )
    found = ours.mlp(inward, outward, x)
    assert 0.01 < row_error(found, PlainKernels(None, gpu).mlp(inward, outward, x)) < 0.1
    assert launched == [rowwise._normalize, rowwise._gate]


def test_a_norm_after_a_branch_adds_to_the_stream(gpu, random):
    x, gains, onto = random(3, 70), random(70), random(3, 70)
    expected = onto + torch.nn.functional.rms_norm(x.double(), (70,), gains.double(), 0.1)
    assert rowwise.normalize(Launcher(), x, gains, 0.1, onto) is onto
    assert_close(onto, expected)


def test_large_activations_and_gains_do_not_overflow_float16(gpu):
    x, norm = (torch.full(shape, 1000.0, device=gpu.where).half() for shape in ((1, 32), (32,)))
    weight = torch.eye(32, device=gpu.where).half()
    found = products_on(gpu, x.dtype).project(Projection(TorchMatrix(weight), norm), x)
    assert_close(found, norm[None])


def test_a_rank_embeds_its_own_tokens_whether_the_host_has_seen_them_or_not(gpu, random):
    words, table = inputs.padding(5), random(10, 2100)
    words[inputs.HEADER_WORDS :: inputs.TOKEN_WORDS] = [20, ~1, 19, 30, ~0]
    sampled = torch.tensor([5, 29], dtype=torch.int32, device=gpu.where)
    out = rowwise.embed(Launcher(), *gpu.upload(words), sampled, table, 20, random(5, 2100))
    assert torch.equal(out[:2], table[[0, 9]]) and not out[2:].any()

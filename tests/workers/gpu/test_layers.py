"""Each fused operation against plain torch in float64, at sizes that fit no tile."""

import pytest
import torch

from support.attention import assert_close
from warmfleet.workers.gpu import inputs, rowwise
from warmfleet.workers.gpu.kernels import GpuKernels, Tuning
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.models.builder import SILU
from warmfleet.workers.runner.torch_model import Projection


@pytest.fixture
def random(gpu, torch_dtype):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(*shape, generator=generator).to(gpu.where, torch_dtype)


def project(gpu, thin, *arguments):
    kernels = object.__new__(GpuKernels)  # A projection needs no model.
    kernels.gpu, kernels.tuning = gpu, Tuning(thin_products=thin)
    return kernels.project(*arguments)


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
    found = project(
        gpu, thin, Projection(weight, None, norm, 0.1, bias, SILU if is_gated else None), x, onto
    )
    assert onto is None or found is onto
    assert_close(found, expected)


def test_large_activations_and_gains_do_not_overflow_float16(gpu):
    x, norm = (torch.full(shape, 1000.0, device=gpu.where).half() for shape in ((1, 32), (32,)))
    weight = torch.eye(32, device=gpu.where).half()
    assert_close(project(gpu, True, Projection(weight, norm=norm), x), norm[None])


def test_a_rank_embeds_its_own_tokens_whether_the_host_has_seen_them_or_not(gpu, random):
    words, table = inputs.padding(5), random(10, 2100)
    words[inputs.HEADER_WORDS :: inputs.TOKEN_WORDS] = [20, ~1, 19, 30, ~0]
    sampled = torch.tensor([5, 29], dtype=torch.int32, device=gpu.where)
    out = rowwise.embed(Launcher(), *gpu.upload(words), sampled, table, 20, random(5, 2100))
    assert torch.equal(out[:2], table[[0, 9]]) and not out[2:].any()


@pytest.mark.parametrize("has_norms", [False, True])
def test_keys_are_rotated_and_stored_and_padding_stores_nothing(gpu, random, has_norms):
    heads, kv_heads, size, positions, slots = 9, 3, 24, [7, 0, 3], [5, 2]
    qkv, norms = random(3, heads + 2 * kv_heads, size), random(2, size) if has_norms else None
    angles, pool = random(8, size // 2).float(), random(2, 2, 4, kv_heads, size)
    words = inputs.padding(3)
    words[inputs.HEADER_WORDS :].reshape(3, 3)[:, 1:] = [*zip(positions, [*slots, -1], strict=True)]

    qk, expected = qkv[:, :-kv_heads].double(), pool.double().flatten(1, 2)
    if has_norms:
        gains = norms[[0] * heads + [1] * kv_heads]
        qk = qk / (qk.square().mean(2, keepdim=True) + 0.1).sqrt() * gains
    turned = torch.complex(*qk.chunk(2, 2)) * torch.exp(1j * angles[positions, None].double())
    qk = torch.cat([turned.real, turned.imag], 2)
    expected[0, slots], expected[1, slots] = qk[:2, heads:], qkv[:2, -kv_heads:].double()
    rotations = torch.cat([angles.cos(), angles.sin()], 1)
    queries = rowwise.rotate_and_store(
        Launcher(), *gpu.upload(words), qkv.flatten(1), rotations, norms, 0.1, *pool
    )
    assert_close(queries[:2], qk[:2, :heads])
    assert_close(pool.flatten(1, 2), expected)

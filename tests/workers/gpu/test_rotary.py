"""The kernel that rotates queries and keys, and stores keys and values."""

import pytest
import torch

from support.attention import assert_close, attention_shape
from warmfleet.workers.gpu import inputs
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.gpu.rotary import LayerPool, rotate_and_store
from warmfleet.workers.torch.ops import AttentionLayer


@pytest.fixture
def random(gpu, torch_dtype):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(*shape, generator=generator).to(gpu.where, torch_dtype)


@pytest.mark.parametrize(("has_norms", "pairs"), [(False, 12), (True, 12), (True, 3)])
def test_keys_are_rotated_and_stored_and_padding_stores_nothing(gpu, random, has_norms, pairs):
    heads, kv_heads, size, positions, slots = 9, 3, 24, [7, 0, 3], [5, 2]
    qkv, norms = random(3, heads + 2 * kv_heads, size), random(2, size) if has_norms else None
    angles, pool = random(8, pairs).float(), random(2, 2, 4, kv_heads, size)
    words = inputs.padding(3, num_columns=2)
    words[-3 * inputs.TOKEN_WORDS :].reshape(3, -1)[:, 1:3] = [
        *zip(positions, [*slots, -1], strict=True)
    ]

    wide, expected = qkv.double(), pool.double().flatten(1, 2)
    if has_norms:
        wide = wide / (wide.square().mean(2, keepdim=True) + 0.1).sqrt()
        wide[:, :-kv_heads] *= norms[[0] * heads + [1] * kv_heads]
    paired = wide[:, :-kv_heads, : 2 * pairs]
    turned = torch.complex(*paired.chunk(2, 2)) * torch.exp(1j * angles[positions, None].double())
    paired[...] = torch.cat([turned.real, turned.imag], 2)
    expected[0, slots], expected[1, slots] = wide[:2, heads:].chunk(2, 1)
    rotations = torch.cat([angles.cos(), angles.sin()], 1)
    layer = AttentionLayer(
        0, attention_shape(heads, kv_heads, size, pairs), rotations, norms, has_norms
    )
    queries = rotate_and_store(
        Launcher(), *gpu.upload(words), layer, qkv.flatten(1), 0.1, LayerPool(*pool, column=1)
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
    rotate_and_store(Launcher(), *gpu.upload(words), layer, qkv, 0.0, LayerPool(*pool))
    assert torch.equal(pool[1, 0].float(), values.clamp(-448, 448).to(pool.dtype).float())

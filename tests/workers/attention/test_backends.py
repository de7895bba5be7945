import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import flash_doubles
from warmfleet.workers.attention.base import AttentionShape
from warmfleet.workers.attention.check import TOLERANCES, attention_error, reference_attention
from warmfleet.workers.attention.flash import FlashAttention2, FlashAttention4
from warmfleet.workers.attention.plain import PlainAttention
from warmfleet.workers.attention.step import plan_attention
from warmfleet.workers.runner.prefix_groups import find_prefix_groups

CPU = torch.device("cpu")
FLASH = {2: FlashAttention2, 4: FlashAttention4}


@settings(max_examples=40)
@given(
    # Which of two prefixes, how many of its blocks, own keys before the step, and queries.
    sequences=st.lists(
        st.tuples(st.integers(0, 1), st.integers(0, 3), st.integers(0, 9), st.integers(1, 6)),
        min_size=1,
        max_size=7,
    ),
    tile_elements=st.sampled_from([1, 2000, 1 << 26]),
    share=st.booleans(),
)
def test_plain_attention_equals_the_reference_however_it_is_tiled_or_shared(
    sequences, tile_elements, share
):
    tables = np.arange(6, 6 + 7 * len(sequences), dtype=np.int32).reshape(-1, 7)
    for row, (prefix, num_blocks, _, _) in zip(tables, sequences, strict=True):
        row[:num_blocks] = 3 * prefix + np.arange(num_blocks)
    lens = np.array([4 * blocks + own + new for _, blocks, own, new in sequences], np.int32)
    starts = np.cumsum([0] + [sequence[3] for sequence in sequences], dtype=np.int32)
    generator = torch.Generator().manual_seed(0)
    keys, values = torch.randn(2, tables.max() + 1, 4, 2, 8, generator=generator)
    queries = torch.randn(starts[-1], 6, 8, generator=generator)
    groups = find_prefix_groups(tables, lens, starts, 4, min_saved_tokens=1) if share else []
    backend = PlainAttention(tile_elements)
    attention = plan_attention(backend, starts, lens, tables, 4, groups, torch.tensor)
    expected = reference_attention(queries, keys, values, starts, lens, tables)
    torch.testing.assert_close(attention(queries, keys, values), expected)


@pytest.mark.parametrize("version", FLASH)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("num_kv_heads", [2, 4])
def test_flash_adapters_call_their_library_rightly(
    monkeypatch, tmp_path, version, dtype, num_kv_heads
):
    calls = flash_doubles.install(monkeypatch, tmp_path, version)
    backend = FLASH[version]()
    shape = AttentionShape(4, num_kv_heads, 32, backend.default_block_size, dtype)
    assert backend.refusal(shape, (9, 0)) is None
    assert attention_error(backend, shape, CPU) < TOLERANCES[dtype]
    # A step is one call, and one more for all its shared prefixes together.
    assert [call["causal"] for call in calls] == [True, True, False] * 2


@pytest.mark.parametrize("version", FLASH)
def test_the_noted_signatures_are_those_of_the_libraries(version):
    real = flash_doubles.real_signature(version)
    if real is None:
        pytest.skip("the library's source is not at hand")
    noted = flash_doubles.noted_signature(version).parameters
    assert list(real.parameters)[:3] == list(noted)[:3]
    for name, parameter in noted.items():
        assert real.parameters[name].default == parameter.default


@pytest.mark.parametrize(
    ("version", "head_size", "block_size", "dtype", "capability", "reason"),
    [
        (2, 64, 16, torch.bfloat16, (9, 0), "multiple of 256"),
        (2, 36, 256, torch.bfloat16, (9, 0), "size 36"),
        (2, 64, 256, torch.float32, (9, 0), "bfloat16 or float16"),
        (2, 64, 256, torch.float16, (7, 5), "8.0 or more"),
        (4, 72, 16, torch.bfloat16, (9, 0), "size 72"),
        (4, 160, 16, torch.bfloat16, (10, 0), "size 160"),
        (4, 64, 16, torch.bfloat16, (13, 0), "does not know this GPU"),
    ],
)
def test_a_back_end_states_what_it_cannot_take(
    version, head_size, block_size, dtype, capability, reason
):
    shape = AttentionShape(4, 2, head_size, block_size, dtype)
    assert reason in FLASH[version]().refusal(shape, capability)

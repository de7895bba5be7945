"""flash-attn takes a step's long chunks: the library on a GPU, and a strict double elsewhere."""

import os

import pytest
import torch

from support import flash_doubles
from support.attention import step_of
from support.families import write_family
from support.gpu_doubles import HAS_GPU
from support.stepping import assert_like_transformers, random_prompts
from support.torch_runners import fused_runner
from warmfleet.workers.gpu import flash

FLASH = {2: flash.FlashAttention2, 4: flash.FlashAttention4}


@pytest.mark.parametrize(("version", "block_size"), [(4, 16), (2, 256)])
def test_long_chunks_go_to_flash_attn_and_the_rest_to_triton(
    gpu, monkeypatch, tmp_path, version, block_size
):
    monkeypatch.setattr(flash, "MIN_TOKENS", 100)
    calls = None if HAS_GPU else flash_doubles.install(monkeypatch, tmp_path, version)
    library, model = FLASH[version](512, 512), write_family(tmp_path, "qwen3")
    if refusal := library.load(32, block_size, torch.float16, gpu.capability[0]):
        assert HAS_GPU
        pytest.skip(refusal)
    runner = fused_runner(gpu, model, torch.float16, block_size=block_size, flash=library)
    assert_like_transformers(runner, model, random_prompts(3, 70, 64, 9), 0, 0.03, num_tokens=2)
    assert HAS_GPU or [call["cu_seqlens_q"].tolist() for call in calls] == [[0, 70, 134]] * 2


@pytest.mark.parametrize(
    ("query_lens", "chosen"),
    [
        ([1, 1, 600, 600, 9], range(2, 4)),
        ([900, 1, 500, 600], range(2, 4)),
        ([1023], range(0)),
        ([30] * 100, range(0)),
        ([64] * 300, range(256)),
    ],
)
def test_it_gets_the_longest_run_of_long_chunks_if_that_fills_a_gpu(query_lens, chosen):
    plan = step_of(1024, query_lens, query_lens, [[0]] * len(query_lens))
    assert flash.long_chunks(plan) == chosen


def test_flash_attn_4_keeps_its_kernels_on_disk(monkeypatch, tmp_path):
    flash_doubles.install(monkeypatch, tmp_path, 4)
    monkeypatch.delenv("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", raising=False)
    assert flash.FlashAttention4(1, 1).load(64, 16, torch.bfloat16, 9) is None
    assert os.environ["FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"] == "1"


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
    ("version", "head_size", "block_size", "dtype", "major", "reason"),
    [
        (2, 64, 16, torch.bfloat16, 9, "multiple of 256"),
        (2, 36, 256, torch.bfloat16, 9, "size 36"),
        (2, 64, 256, torch.float32, 9, "bfloat16 or float16"),
        (4, 72, 16, torch.bfloat16, 9, "size 72"),
        (4, 160, 16, torch.bfloat16, 10, "size 160"),
        (4, 64, 16, torch.bfloat16, 13, "does not know this GPU"),
    ],
)
def test_a_library_states_what_it_cannot_take(
    monkeypatch, tmp_path, version, head_size, block_size, dtype, major, reason
):
    flash_doubles.install(monkeypatch, tmp_path, version)
    assert reason in FLASH[version](1, 1).load(head_size, block_size, dtype, major)

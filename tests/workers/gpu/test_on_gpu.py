"""What only a real GPU can show. These have not been run; see docs/gpu.md."""

import pytest
import torch

from support.families import FAMILIES, write_family, write_fp8
from support.formats import write_4bit
from support.fp4 import write_quantized
from support.gpu_doubles import HAS_GPU
from support.stepping import assert_like_transformers, random_prompts, small_options
from warmfleet.workers.start.build import build_runner
from warmfleet.workers.start.diagnosis import diagnose

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")]


def on_gpu(model, **changes):
    return small_options(model, **{"device": "cuda", "dtype": "float16"} | changes)


def test_fp8_is_close_to_its_widened_twin(tmp_path):
    narrow, wide = write_fp8(tmp_path, "channel")
    runner = build_runner(on_gpu(narrow))
    assert_like_transformers(runner, wide, random_prompts(5, 20), tolerance=0.6)


def test_a_worker_passes_every_check_within_its_memory_budget(tmp_path):
    options = on_gpu(
        write_family(tmp_path, "qwen3"),
        max_num_batched_tokens=8192,
        dtype="auto",
        num_blocks=None,
        gpu_memory_utilization=0.5,
    )
    free, total = torch.cuda.mem_get_info()
    started = diagnose(options)
    assert [check for check in started.checks if check.passed is False] == []
    assert free - torch.cuda.mem_get_info()[0] <= total / 2


@pytest.mark.parametrize(
    ("family", "name", "pool"),
    [
        ("gpt-oss", "mxfp4", "fp8"),
        ("qwen3.5-moe", "gptq-act-order", "auto"),
        ("gemma-4", "awq", "auto"),
        ("lfm2-moe", "awq", "auto"),
    ],
)
def test_a_4_bit_model_with_windows_or_states_passes_every_check(tmp_path, family, name, pool):
    narrow, _ = write_4bit(tmp_path, family, name)
    started = diagnose(on_gpu(narrow, kv_cache_dtype=pool, num_blocks=200))
    assert [check for check in started.checks if check.passed is False] == []


@pytest.mark.parametrize(("family", "name"), [("qwen3-moe", "modelopt"), ("llama-3", "mixed")])
def test_an_nvfp4_model_passes_every_check(tmp_path, family, name):
    started = diagnose(on_gpu(write_quantized(tmp_path, family, name)[0], num_blocks=200))
    assert [check for check in started.checks if check.passed is False] == []


# Each has a kind of mixer or of routing that no family above has.
OTHER_KINDS = ["deepseek-v3", "minimax-m2", "llama-4", "nemotron-3", "granite-4-h"]
OTHER_KINDS += [name for name in FAMILIES if name.startswith(("deepseek-v3.2", "deepseek-v4"))]


@pytest.mark.parametrize("family", OTHER_KINDS)
def test_each_further_kind_of_layer_passes_every_check(tmp_path, family):
    started = diagnose(on_gpu(write_family(tmp_path, family), dtype="bfloat16", num_blocks=200))
    assert [check for check in started.checks if check.passed is False] == []


@pytest.mark.parametrize("family", ["qwen3", "gpt-oss", "qwen3.5-moe", "gemma-4", *OTHER_KINDS])
def test_a_worker_proves_that_it_is_exact(tmp_path, family):
    options = {"dtype": "bfloat16", "num_blocks": 200, "enable_lora": True, "exact": True}
    started = diagnose(on_gpu(write_family(tmp_path, family), **options))
    assert [check for check in started.checks if check.passed is False] == []
    assert started.runner.info.spec.is_exact


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_ranks_over_nccl_match_the_reference(tmp_path):
    started = diagnose(on_gpu(write_family(tmp_path, "llama-3"), tensor_parallel_size=2))
    assert [check for check in started.checks if check.passed is False] == []
    assert started.checks[-1].passed

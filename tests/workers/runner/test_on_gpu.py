"""`pytest -m gpu`: the real kernels on a real GPU. These have not been run; see docs/gpu.md."""

import numpy as np
import pytest
import torch

from support.families import FAMILIES, write_family, write_fp8
from support.stepping import assert_like_transformers, plan_of, random_prompts, small_options
from warmfleet.workers.attention.base import AttentionShape
from warmfleet.workers.attention.check import TOLERANCES, attention_error
from warmfleet.workers.attention.flash import FlashAttention2, FlashAttention4
from warmfleet.workers.attention.plain import PlainAttention
from warmfleet.workers.runner import torch_runner
from warmfleet.workers.runner.build import build_runner
from warmfleet.workers.runner.diagnosis import diagnose

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def on_gpu(model, **changes):
    return small_options(model, **{"device": "cuda", "dtype": "float16"} | changes)


@pytest.mark.parametrize("kind", [FlashAttention4, FlashAttention2, PlainAttention])
@pytest.mark.parametrize("heads", [(32, 8, 128), (9, 3, 64), (8, 8, 128)])
def test_each_back_end_matches_the_reference(kind, heads):
    backend = kind()
    shape = AttentionShape(*heads, backend.default_block_size, torch.float16)
    if reason := backend.refusal(shape, torch.cuda.get_device_capability()):
        pytest.skip(reason)
    assert attention_error(backend, shape, torch.device("cuda")) < TOLERANCES[shape.dtype]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_transformers(tmp_path, name):
    folder = write_family(tmp_path, name)
    runner = build_runner(on_gpu(folder))
    assert_like_transformers(runner, folder, random_prompts(1, 17, 100), tolerance=0.05)


def test_shared_prefixes_match_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(torch_runner, "SHARING_PAYS_BYTES", 1)
    folder, prompts = write_family(tmp_path, "llama-3"), random_prompts(1, 9, 20, shared=256)
    runner = build_runner(on_gpu(folder, enforce_eager=True))
    assert_like_transformers(runner, folder, prompts, shared=256, tolerance=0.05)


def test_fp8_is_close_to_its_widened_twin(tmp_path):
    narrow, wide = write_fp8(tmp_path, "channel")
    runner = build_runner(on_gpu(narrow))
    assert_like_transformers(runner, wide, random_prompts(5, 20), tolerance=0.6)


def test_blocks_survive_a_trip_through_the_host(tmp_path):
    runner = build_runner(on_gpu(write_family(tmp_path, "llama-3")))
    info, (prompt,) = runner.info, random_prompts(12)
    tables = np.array([[3], [5]], np.int32)
    runner.run(plan_of(info, [prompt[:-1]], [0], tables[:1]))
    data = np.zeros((1, info.block_bytes), np.uint8)
    runner.read_blocks(tables[0], data)
    runner.write_blocks(tables[1], data)
    top = runner.run(plan_of(info, [prompt] * 2, [11] * 2, tables)).logprobs.top
    np.testing.assert_allclose(top[0], top[1], atol=1e-2)


def test_the_real_model_passes_every_check_within_its_memory_budget(real_model):
    options = on_gpu(real_model, dtype="auto", num_blocks=None, gpu_memory_utilization=0.5)
    free, total = torch.cuda.mem_get_info()
    started = diagnose(options)
    assert [check for check in started.checks if check.passed is False] == []
    assert free - torch.cuda.mem_get_info()[0] <= total / 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_ranks_over_nccl_match_the_reference(tmp_path):
    started = diagnose(on_gpu(write_family(tmp_path, "llama-3"), tensor_parallel_size=2))
    assert [check for check in started.checks if check.passed is False] == []
    assert started.checks[-1].passed

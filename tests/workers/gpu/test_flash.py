"""What flash-attn takes of a step: the library on a GPU, and a plain stand-in elsewhere."""

import dataclasses
import os

import pytest
import torch

from support import flash_stand_in
from support.attention import step_of
from support.families import family_folder
from support.gpu_doubles import HAS_GPU
from support.stepping import assert_like_transformers, random_prompts
from support.sweeps import sweep
from support.torch_runners import fused_runner, plain_runner
from warmfleet.workers.gpu import flash, flash_calls
from warmfleet.workers.gpu.graphs import StepForm
from warmfleet.workers.gpu.kernels import GpuKernels

FLASH = {2: flash.FlashAttention2, 4: flash.FlashAttention4}
versions = pytest.mark.parametrize(("version", "block_size"), [(4, 16), (2, 256)])
with_and_without_graphs = pytest.mark.parametrize("has_graphs", [False, True])


@pytest.fixture
def library(gpu, monkeypatch, tmp_path, version, block_size):
    if not HAS_GPU:
        flash_stand_in.install(monkeypatch, tmp_path, version)
    library = FLASH[version](512, 512)
    if refusal := library.load(32, block_size, torch.float16, gpu.capability[0]):
        assert HAS_GPU
        pytest.skip(refusal)
    return library


def set_up(runner, monkeypatch, graph_sizes, **tuning):
    """Returns a list that gains each step as it is uploaded."""
    kernels, steps = runner.kernels, []
    kernels.tuning = dataclasses.replace(kernels.tuning, thin_products=False, **tuning)
    if graph_sizes:
        kernels.capture(graph_sizes, runner.state)
        monkeypatch.delattr(GpuKernels, "begin")  # so that no step can run without a graph
    upload = kernels._upload_step
    kernels._upload_step = lambda *a, **k: steps.append(upload(*a, **k)) or steps[-1]
    return steps


@pytest.mark.slow
@versions
@with_and_without_graphs
def test_long_chunks_go_to_flash_attn_and_the_rest_to_triton(
    gpu, library, monkeypatch, block_size, has_graphs
):
    monkeypatch.setattr(flash_calls, "MIN_TOKENS", 100)
    folder = family_folder("qwen3")
    runner = fused_runner(gpu, folder, torch.float16, block_size=block_size)
    chunks = flash_calls.LongChunks(library, gpu, runner.kernels.bounds.max_blocks)
    steps = set_up(runner, monkeypatch, [200] * has_graphs, flash_chunks=chunks)
    assert_like_transformers(runner, folder, random_prompts(3, 70, 64, 9), 0, 0.03, num_tokens=2)
    assert [step.num_flash_chunks for step in steps] == [2, 0]


@sweep(("version", "block_size"), [(4, 16), (2, 256)])
@sweep("has_graphs", [False, True], quick=1)
def test_so_do_shared_prefixes_whose_parts_are_merged_with_tritons(
    gpu, library, monkeypatch, block_size, has_graphs
):
    monkeypatch.setattr(flash_calls, "PREFIX_STEP_SIZES", range(20, 65))
    folder = family_folder("qwen3")
    runner = fused_runner(gpu, folder, torch.float16, block_size=block_size)
    kernels = runner.kernels
    builder = kernels.flash_kind.inputs
    prefixes = flash_calls.SharedPrefixes(library, gpu, kernels.bounds.max_blocks, builder)
    prompts = random_prompts(5, 7, 3, 6, shared=256)
    assert_like_transformers(runner, folder, prompts[:1], 0, 0.03, num_tokens=1)  # It is cached.
    tuning = {"flash_prefixes": prefixes, "min_prefix_pairs": 21 * 256}
    steps = set_up(runner, monkeypatch, [32] * has_graphs, **tuning)
    assert_like_transformers(runner, folder, prompts, 256, 0.03, num_tokens=2, is_cached=True)
    sizes = [32, 32] if has_graphs else [21, 4]
    assert [step.form for step in steps] == [StepForm(sizes[0], False, True), StepForm(sizes[1])]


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
    assert flash_calls.long_chunks(plan) == chosen
    assert len(chosen) <= flash_calls.LongChunks.most_in(sum(query_lens))


def test_flash_attn_4_keeps_its_kernels_on_disk(monkeypatch, tmp_path):
    flash_stand_in.install(monkeypatch, tmp_path, 4)
    monkeypatch.delenv("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", raising=False)
    assert flash.FlashAttention4(1, 1).load(64, 16, torch.bfloat16, 9) is None
    assert os.environ["FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"] == "1"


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
    flash_stand_in.install(monkeypatch, tmp_path, version)
    assert reason in FLASH[version](1, 1).load(head_size, block_size, dtype, major)


@pytest.mark.parametrize(
    ("family", "pool", "reason"),
    [
        ("mistral-window", None, "every layer has a window"),
        ("gpt-oss", None, "sinks or a soft cap"),
        ("gemma-2", None, "sinks or a soft cap"),
        ("qwen3.5", None, "recurrent state"),
        ("gemma-3", torch.float8_e4m3fn, "FP8"),
    ],
)
def test_flash_attn_is_not_given_what_it_would_compute_otherwise(family, pool, reason):
    model = plain_runner(family_folder(family), kv_dtype=pool).kernels.model
    assert reason in flash.model_refusal(model)

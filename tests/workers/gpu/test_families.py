"""Models with windows, experts and states on the fused kernels: in graphs, and as they start."""

import pytest
import torch

from support.families import FAMILIES, LLAMAS, family_folder, write_family
from support.formats import write_4bit
from support.gpu_doubles import HAS_GPU, note_kernel_forms, pretend_gpu
from support.stepping import (
    assert_hidden_states_like_transformers,
    assert_like_transformers,
    assert_scores_like_transformers,
    random_prompts,
    small_options,
)
from support.sweeps import sweep
from support.torch_runners import fused_runner
from warmfleet.models.config import DeltaNetShape
from warmfleet.workers.gpu import checks, fla, graphs
from warmfleet.workers.gpu.kernels import GpuKernels
from warmfleet.workers.gpu.probe_steps import of_size, plan_of
from warmfleet.workers.gpu.products import Way
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.runner.probes import with_adapters
from warmfleet.workers.runner.startup import Deviation
from warmfleet.workers.start.build import MachineShare, start_runner

# Between them these have every operation. The interpreter would take minutes over the others.
FEW = [
    "gemma-4",
    "gemma-4-moe",
    "gpt-oss",
    "qwen3.5-moe",
    "glm-4.5",
    "minimax-m2",
    "llama-4",
    "qwen3-next",
]


@sweep("name", [name for name in FAMILIES if name not in LLAMAS] if HAS_GPU else FEW)
def test_one_graph_serves_a_familys_padded_and_mixed_steps(gpu, name, monkeypatch, tmp_path):
    folder = twin = family_folder(name)
    if name == "gpt-oss":
        folder, twin = write_4bit(tmp_path, name, "mxfp4")
    runner = fused_runner(gpu, folder, graphs=[28], thin_products=False)
    monkeypatch.delattr(GpuKernels, "begin")  # so that no step can run without a graph
    assert_scores_like_transformers(runner, twin, random_prompts(28, 5), sizes=(26, 1, 3))


@pytest.mark.slow
@pytest.mark.parametrize("name", LLAMAS)
def test_each_llama_matches_transformers(gpu, name):
    folder = family_folder(name)
    assert_like_transformers(fused_runner(gpu, folder), folder, random_prompts(1, 17, 100))


def test_a_step_in_a_graph_gives_the_hidden_states_that_it_asks_for(gpu):
    folder = family_folder("llama-3")
    runner = fused_runner(gpu, folder, graphs=[28], thin_products=False)
    assert_hidden_states_like_transformers(runner, folder)


def test_a_graph_serves_experts_through_torchs_kernel(gpu, monkeypatch):
    folder = family_folder("granite-moe")
    runner = fused_runner(gpu, folder, torch.bfloat16, graphs=[28], thin_products=False)
    assert HAS_GPU or runner.kernels.torch_ways() == [Way.GROUPED_MM]
    monkeypatch.delattr(GpuKernels, "begin")
    assert_scores_like_transformers(runner, folder, random_prompts(20, 5), (17, 1, 3), 0.1)


def test_long_runs_go_to_flash_linear_attention_and_the_rest_to_triton(
    real_fla, gpu, monkeypatch, tmp_path
):
    monkeypatch.setattr(fla, "MIN_RUN_TOKENS", 5)
    library, lengths = fla.LinearAttentionLibrary(), []
    assert library.load(DeltaNetShape(2, 4, 16, 32, 4), torch.float16) is None
    rule = library._rule
    library._rule = lambda q, *rest, **keys: lengths.append(q.shape[1]) or rule(q, *rest, **keys)
    folder = write_family(tmp_path, "qwen3.5", num_hidden_layers=2)
    runner = fused_runner(gpu, folder, torch.float16, thin_products=False, fla=library)
    assert_scores_like_transformers(runner, folder, random_prompts(9, 8), (7, 1), 0.05)
    assert lengths == [7, 6]


@pytest.fixture
def start_dry(monkeypatch):
    """Start-up launches all that it would, but no kernel runs and every check passes."""
    if HAS_GPU:
        pytest.skip("test_on_gpu.py starts the real thing")
    pretend_gpu(monkeypatch).runs_kernels = False
    monkeypatch.setattr(checks, "worst", lambda comparisons: Deviation(0.0, 1.0))
    monkeypatch.setattr(graphs, "SIZES", (1, 8, 2048))

    def start(folder, **changes):
        values = {"dtype": "float16", "max_model_len": 320, "num_blocks": 200} | changes
        return start_runner(small_options(folder, **values), MachineShare(), None)

    return start


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name", "pool"),
    [
        ("gpt-oss", "mxfp4", "fp8"),
        ("qwen3.5-moe", "gptq-act-order", "auto"),
        ("gemma-4", "awq", "auto"),
        ("deepseek-v3", None, "fp8"),
        ("nemotron-3", None, "auto"),
        ("glm-5", None, "fp8"),
        ("deepseek-v4", None, "auto"),
    ],
)
def test_no_step_compiles_after_start_up(start_dry, monkeypatch, tmp_path, family, name, pool):
    forms = note_kernel_forms(monkeypatch)
    folder = write_4bit(tmp_path, family, name)[0] if name else family_folder(family)
    started = start_dry(folder, kv_cache_dtype=pool, max_num_batched_tokens=256, num_blocks=800)
    runner, at_start = started.runner, set(forms)
    assert runner.info.description.endswith("CUDA graphs")
    runner.kernels.drop_graphs()
    for count in (1, 7, 13, 17, 50, 70, 256):
        run_step(runner, plan_of(runner.info, of_size(count)))
    assert forms == at_start


def test_no_step_with_adapters_compiles_after_start_up(start_dry, monkeypatch, tmp_path):
    forms, folder = note_kernel_forms(monkeypatch), write_4bit(tmp_path, "llama-3", "awq")[0]
    started = start_dry(
        folder,
        enable_lora=True,
        max_loras=2,
        max_lora_rank=8,
        max_num_batched_tokens=640,
        max_model_len=700,
    )
    runner, at_start = started.runner, set(forms)
    assert runner.info.description.endswith("CUDA graphs") and started.memory.adapter_bytes
    for count in (1, 7, 17, 70, 640):
        plan = plan_of(runner.info, of_size(count))
        run_step(runner, plan)
        run_step(runner, with_adapters(plan, 2))
    assert forms == at_start and any(form[0] == "_project_up" for form in forms)

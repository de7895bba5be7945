"""Models with windows, experts and states on the fused kernels: in graphs, and as they start."""

import pytest
import torch

from support import fla_double
from support.families import FAMILIES, LLAMAS, family_folder, write_family
from support.formats import write_4bit
from support.gpu_doubles import HAS_GPU, note_kernel_forms, pretend_gpu
from support.stepping import assert_scores_like_transformers, random_prompts, small_options
from support.torch_runners import fused_runner, plain_runner
from warmfleet.checkpoint.config import DeltaNetShape
from warmfleet.workers.gpu import checks, fla, flash, linear
from warmfleet.workers.gpu.delta_net import DeltaRule
from warmfleet.workers.gpu.kernels import GpuKernels
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.runner.build import MachineShare, start_runner
from warmfleet.workers.runner.probes import with_adapters

# Between them these have every operation. The interpreter would take minutes over the others.
FEW = ["gemma-4", "gemma-4-moe", "gpt-oss", "qwen3.5-moe"]


@pytest.mark.parametrize(
    "name", [name for name in FAMILIES if name not in LLAMAS] if HAS_GPU else FEW
)
def test_one_graph_serves_a_familys_padded_and_mixed_steps(gpu, name, monkeypatch, tmp_path):
    folder = twin = family_folder(name)
    if name == "gpt-oss":
        folder, twin = write_4bit(tmp_path, name, "mxfp4")
    runner = fused_runner(gpu, folder, graphs=[28], thin_products=False)
    monkeypatch.delattr(GpuKernels, "begin")  # so that no step can run without a graph
    assert_scores_like_transformers(runner, twin, random_prompts(28, 5), sizes=(26, 1, 3))


def test_long_runs_go_to_flash_linear_attention_and_the_rest_to_triton(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(fla, "MIN_RUN_TOKENS", 5)
    lengths = None if HAS_GPU else fla_double.install(monkeypatch, tmp_path)
    library, folder = (
        fla.LinearAttentionLibrary(),
        write_family(tmp_path, "qwen3.5", num_hidden_layers=2),
    )
    if refusal := library.load(DeltaNetShape(2, 4, 16, 32, 4), torch.float16):
        assert HAS_GPU
        pytest.skip(refusal)
    runner = fused_runner(gpu, folder, torch.float16, thin_products=False, fla=library)
    assert_scores_like_transformers(runner, folder, random_prompts(9, 8), (7, 1), 0.05)
    assert HAS_GPU or lengths == [7, 6]


@pytest.fixture
def start_dry(monkeypatch):
    """Start-up launches all that it would, but no kernel runs and every check passes."""
    if HAS_GPU:
        pytest.skip("test_on_gpu.py starts the real thing")
    pretend_gpu(monkeypatch).runs_kernels = False
    measure = checks.sampler_error
    monkeypatch.setattr(checks, "row_error", lambda *_: torch.zeros(()))
    monkeypatch.setattr(checks, "sampler_error", lambda *arguments: measure(*arguments) and 0.0)
    monkeypatch.setattr("warmfleet.workers.gpu.kernels._GRAPH_SIZES", (1, 8))

    def start(folder, **changes):
        values = {"dtype": "float16", "max_model_len": 320, "num_blocks": 200} | changes
        return start_runner(small_options(folder, **values), MachineShare(), None)

    return start


@pytest.mark.parametrize(
    ("family", "name", "pool"),
    [
        ("gpt-oss", "mxfp4", "fp8"),
        ("qwen3.5-moe", "gptq-act-order", "auto"),
        ("gemma-4", "awq", "auto"),
    ],
)
def test_no_step_compiles_after_start_up(start_dry, monkeypatch, tmp_path, family, name, pool):
    forms = note_kernel_forms(monkeypatch)
    started = start_dry(
        write_4bit(tmp_path, family, name)[0], kv_cache_dtype=pool, max_num_batched_tokens=256
    )
    runner, at_start = started.runner, set(forms)
    assert runner.info.description.endswith("CUDA graphs")
    for count in (1, 7, 13, 17, 50, 70, 256):
        run_step(runner, checks.plan_of(runner.info, checks.graph_shape(count)))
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
        plan = checks.plan_of(runner.info, checks.graph_shape(count))
        run_step(runner, plan)
        run_step(runner, with_adapters(plan, 2))
    assert forms == at_start and any(form[0] == "_project_up" for form in forms)


@pytest.mark.parametrize(
    ("family", "pool", "reason"),
    [
        ("mistral-window", "auto", "every layer has a window"),
        ("gpt-oss", "auto", "sinks or a soft cap"),
        ("gemma-2", "auto", "sinks or a soft cap"),
        ("qwen3.5", "auto", "recurrent state"),
        ("gemma-3", "fp8", "FP8"),
    ],
)
def test_flash_attn_is_not_given_what_it_would_compute_otherwise(family, pool, reason):
    model = plain_runner(
        family_folder(family), kv_dtype=torch.float8_e4m3fn if pool == "fp8" else None
    )
    assert reason in flash.model_refusal(model.kernels.model)


def keeping_no_state(recur):
    return lambda *arguments: recur(*arguments[:-1], arguments[-1].clone())


def wrong_in_large_tiles(project):
    def faulty(launch, gpu, tile_rows, *arguments, **keywords):
        return project(launch, gpu, 16, *arguments, **keywords) * (2 if tile_rows == 128 else 1)

    return faulty


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (DeltaRule, "recur", None),
        (DeltaRule, "recur", keeping_no_state),
        (linear, "project", wrong_in_large_tiles),
    ],
)
def test_start_up_passes_right_states_and_experts_and_finds_wrong_ones(
    gpu, monkeypatch, owner, name, fault
):
    runner = fused_runner(gpu, family_folder("qwen3.5-moe"), torch.float16, thin_products=False)
    if fault:
        monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    error = checks.kernel_error(
        runner.kernels, [checks.plan_of(runner.info, [(2, 0, 5)])], runner.state
    )
    assert (error <= checks.tolerance(torch.float16)) == (fault is None)

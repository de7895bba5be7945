import json
import re
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import typer
from typer.testing import CliRunner

from support.families import edit_tensors, family_folder, write_family
from support.gpu_doubles import pretend_gpu
from support.stepping import reference_logprobs, small_options
from warmfleet.cli.doctor import doctor
from warmfleet.core.errors import ModelError
from warmfleet.models import open_checkpoint
from warmfleet.models.weights import Weights
from warmfleet.workers.cpu.runner import CpuRunner
from warmfleet.workers.gpu import checks
from warmfleet.workers.runner.probes import probe_tokens
from warmfleet.workers.runner.startup import Deviation
from warmfleet.workers.start import diagnosis
from warmfleet.workers.start.build import build_runner
from warmfleet.workers.torch import streamed_reference
from warmfleet.workers.torch.matrix import TorchMatrix


@pytest.fixture
def run(tmp_path):
    app = typer.Typer()
    app.command()(doctor)
    small = ["--num-blocks", "9", "--max-num-seqs", "2", "--max-model-len", "64"]
    model = write_family(tmp_path / "model", "llama-3")
    return lambda *flags: CliRunner().invoke(app, [model, *small, *flags])


@pytest.mark.parametrize("ranks", ["1", pytest.param("2", marks=pytest.mark.slow)])
def test_it_shows_the_machine_the_memory_plan_and_the_check(run, ranks):
    result = run("--device", "cpu", "--dtype", "float32", "--tensor-parallel-size", ranks)
    assert result.exit_code == 0
    for row in (r"CUDA devices +\d", f"ranks +{ranks}", "9 blocks, 144 tokens", "whole model +ok"):
        assert re.search(row, result.output)


def forgetting_its_keys(plan):
    return replace(plan, kv_slots=plan.kv_slots * 0)


def decoding_at_the_wrong_position(plan):
    return replace(plan, positions=plan.positions - 1) if len(plan.token_ids) == 1 else plan


def sampling_at_random(plan):
    hot = replace(plan.sampling, temperatures=plan.sampling.temperatures + 100)
    return replace(plan, sampling=hot)


@pytest.mark.parametrize(
    "fault", [forgetting_its_keys, decoding_at_the_wrong_position, sampling_at_random]
)
def test_a_runner_that_computes_wrongly_fails_it(run, monkeypatch, fault):
    step = CpuRunner.launch
    monkeypatch.setattr(CpuRunner, "launch", lambda runner, plan: step(runner, fault(plan)))
    result = run("--device", "cpu", "--dtype", "bfloat16")
    assert re.search("whole model +FAILED", result.output)
    assert isinstance(result.exception, ModelError)


@pytest.mark.parametrize("family", ["llama-3", "gemma-4", "gpt-oss", "qwen3.5-moe"])
@pytest.mark.parametrize("pool", ["auto", pytest.param("fp8", marks=pytest.mark.slow)])
def test_other_weights_of_the_same_kind_fail_even_the_loosest_limit(
    tmp_path, monkeypatch, family, pool
):
    """Their best log-probabilities are as large as the right ones, but belong to other tokens."""

    def draw_afresh(tensors):
        generator = torch.Generator().manual_seed(1)
        for name, tensor in tensors.items():
            if ".layers." in name and tensor.dim() > 1:
                tensor.normal_(0, 0.2, generator=generator)

    folder = family_folder(family)
    edit_tensors(Path(shutil.copytree(folder, tmp_path / "other")), draw_afresh)
    options = small_options(folder, device="cpu", dtype="bfloat16", kv_cache_dtype=pool)
    assert diagnosis.diagnose(options).checks[-1].passed
    other = Weights(open_checkpoint(tmp_path / "other"))
    monkeypatch.setattr(diagnosis, "Weights", lambda checkpoint: other)
    assert diagnosis.diagnose(options).checks[-1].passed is False


@pytest.mark.parametrize("family", ["llama-3", "gemma-4", "qwen3.5-moe"])
def test_its_reference_is_transformers_with_one_layer_in_memory(monkeypatch, family):
    loaded, most_alive, load = [], [], TorchMatrix.of

    def noting(*arguments):
        matrix = load(*arguments)
        loaded.append(weakref.ref(matrix.values))
        most_alive.append(sum(each() is not None for each in loaded))
        return matrix

    monkeypatch.setattr(TorchMatrix, "of", noting)
    folder = family_folder(family)
    info = build_runner(small_options(folder, device="cpu")).info
    found = streamed_reference.reference_logprobs(Weights(open_checkpoint(folder)), info, 40)
    expected = reference_logprobs(folder, probe_tokens(np.arange(40), 0, info.vocab_size))
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert max(most_alive) <= 6 < len(loaded)


@pytest.mark.slow
def test_on_a_gpu_it_prints_the_start_up_checks(run, monkeypatch):
    pretend_gpu(monkeypatch, (8, 0))
    monkeypatch.setattr(checks, "kernel_deviation", lambda *_: Deviation(0.0, 1.0))
    monkeypatch.setattr(checks, "sampler_deviation", lambda *_: 1 / 0)
    result = run("--dtype", "float32", "--max-num-batched-tokens", "32", "--enforce-eager")
    for row in (
        "Triton kernels +ok",
        "fused sampler +FAILED",
        "thin products +ok.*; used: a step takes",
        "the full pool +ok",
        "whole model +ok",
    ):
        assert re.search(row, result.output)
    assert "fused sampler" in str(result.exception)


def test_a_plan_for_other_gpus_needs_only_the_config(tmp_path):
    """Mixtral 8x7B has 46.7 billion parameters, 45.1 of them in experts, and 128 KiB a token."""
    keys = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "vocab_size": 32000}
    keys |= {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    keys |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_local_experts": 8}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    app = typer.Typer()
    app.command()(doctor)

    def plan(*flags):
        result = CliRunner().invoke(app, [str(tmp_path), "--gpu-memory-gb", "80", *flags])
        weights_gib = float(re.search(r"weights +([\d.]+) GiB", result.output)[1])
        cached = re.search(r"fleet caches +([\d,]+)", result.output)
        return weights_gib * 2**30 / 2e9, cached and int(cached[1].replace(",", "")), result

    billions, num_tokens, _ = plan("-tp", "8")
    assert billions == pytest.approx(46.7 / 8, rel=0.01)
    assert num_tokens == pytest.approx((70 * 2**30 - billions * 2e9) * 8 / 2**17, rel=0.01)
    assert plan("-dp", "8", "-ep")[0] == pytest.approx(1.6 + 45.1 / 8, rel=0.01)
    billions, num_tokens, result = plan("-dp", "8")
    assert (round(billions, 1), num_tokens) == (46.7, None)
    assert "No KV pool fits" in str(result.exception)


def test_a_plan_counts_the_checkpoints_prediction_head_unless_it_is_off(tmp_path):
    """DeepSeek V3's head has 11.6 billion weights beside its tables."""
    keys = transformers.DeepseekV3Config().to_dict() | {"num_nextn_predict_layers": 1}
    keys["architectures"] = ["DeepseekV3ForCausalLM"]
    (tmp_path / "config.json").write_text(json.dumps(keys))
    app = typer.Typer()
    app.command()(doctor)

    def plan(*flags):
        output = CliRunner().invoke(app, [str(tmp_path), "--gpu-memory-gb", "1500", *flags]).output
        return float(re.search(r"weights +([\d.,]+) GiB", output)[1].replace(",", "")), output

    (with_gib, counted), (without_gib, _) = plan(), plan("--speculation", "off")
    assert re.search("prediction head +counted", counted)
    assert (with_gib - without_gib) * 2**30 / 2e9 == pytest.approx(11.6, rel=0.02)

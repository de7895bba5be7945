import re
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from support.families import write_family
from support.gpu_doubles import pretend_gpu
from warmfleet.cli.doctor import doctor
from warmfleet.core.errors import ModelError
from warmfleet.workers.cpu.runner import CpuRunner
from warmfleet.workers.gpu import checks, tuning


@pytest.fixture
def run(tmp_path):
    app = typer.Typer()
    app.command()(doctor)
    small = ["--num-blocks", "9", "--max-num-seqs", "2", "--max-model-len", "64"]
    model = write_family(tmp_path / "model", "llama-3")
    return lambda *flags: CliRunner().invoke(app, [model, *small, *flags])


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_it_shows_the_machine_the_memory_plan_and_the_check(run, ranks):
    result = run("--device", "cpu", "--dtype", "float32", "--tensor-parallel-size", ranks)
    assert result.exit_code == 0
    for row in (r"CUDA devices +\d", f"ranks +{ranks}", "9 blocks, 144 tokens", "whole model +ok"):
        assert re.search(row, result.output)


def test_a_runner_that_computes_wrongly_fails_it(run, monkeypatch):
    step = CpuRunner.launch

    def forgetful(runner, plan):
        return step(runner, replace(plan, kv_slots=plan.kv_slots * 0))

    monkeypatch.setattr(CpuRunner, "launch", forgetful)
    result = run("--device", "cpu", "--dtype", "float32")
    assert re.search("whole model +FAILED", result.output)
    assert isinstance(result.exception, ModelError)


def test_on_a_gpu_it_prints_the_start_up_checks(run, monkeypatch):
    pretend_gpu(monkeypatch, (8, 0))
    monkeypatch.setattr(checks, "kernel_error", lambda *_: 0.0)
    monkeypatch.setattr(checks, "sampler_error", lambda *_: 1 / 0)
    monkeypatch.setattr(tuning.Tuner, "add_graphs", lambda *_: False)
    result = run("--dtype", "float32", "--max-num-batched-tokens", "4")
    for row in (
        "Triton kernels +ok",
        "fused sampler +FAILED",
        "thin products +ok.*; used: a step takes",
        "whole model +ok",
    ):
        assert re.search(row, result.output)
    assert "fused sampler" in str(result.exception)

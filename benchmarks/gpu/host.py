"""How long a GPU would wait for Python, with no GPU: `python benchmarks/gpu/host.py [SHAPE ...]`.

`LLM`, the engine, the runner and Triton's launcher are real, and each launch goes to a stub of the
driver. A product of cuBLAS costs what torch takes for one of a single element on the CPU. The GPU
is a clock: a step takes its floor on an H100, and cannot end before its last launch. The real
driver's own time is left out, a few microseconds for each launch, so the host's cost is a lower
bound.
"""

import dataclasses
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))

import pytest
import torch
from jobs import seconds_for
from workloads import ENGINE_OPTIONS, Card, workloads_of

from support import absent_gpu
from support.shapes import shape_named, write_model
from warmfleet import LLM, SamplingParams
from warmfleet.workers.gpu import checks, inputs, probe_steps
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.runner.startup import Deviation
from warmfleet.workers.start import build
from warmfleet.workers.torch import reference

H100 = Card(bytes_per_s=3.0e12, flops=800e12)
ROUNDS = 3
TIMED_STEPS = {"1 token": [(1, 0, 512)], "256 tokens": [(1, 0, 512)] * 256}
TIMED_STEPS["8,192 tokens"] = probe_steps.of_size(8192)


class Products:
    """Stands for cuBLAS, since torch's checks for the meta device are far slower than its call."""

    def __init__(self):
        self.count = 0
        self._one = torch.ones((1, 1))

    def __call__(self, projection, x, onto=None):
        self.count += 1
        torch.nn.functional.linear(self._one, self._one)
        return x.new_empty((len(x), projection.weight.num_outputs)) if onto is None else onto


def new_empty(like, shape, dtype=None, device=None):
    """On the meta device torch's own goes through Python, which on a GPU it does not."""
    return torch.empty(shape, dtype=dtype or like.dtype, device=device or like.device)


class ClockedRunner:
    """A real runner, whose results come when an H100's would."""

    def __init__(self, runner, shape):
        self.runner, self.info, self._shape = runner, runner.info, shape
        self.free_at_s = self.busy_s = 0.0
        builder = runner.kernels.kinds[0].inputs
        build_words = builder.build

        def build_and_note(*arguments):
            self._words = build_words(*arguments)
            self._launches_from_s = time.perf_counter()
            return self._words

        builder.build = build_and_note

    def __getattr__(self, name):
        return getattr(self.runner, name)

    def launch(self, plan):
        launch = self.runner.launch(plan)
        seconds = self._floor_s(plan)
        self.free_at_s = max(self.free_at_s, self._launches_from_s) + seconds
        self.busy_s += seconds
        return ClockedLaunch(self, launch)

    def _floor_s(self, plan):
        words, num_tokens = self._words, len(plan.token_ids)
        tasks = words[words[0] : words[2 * inputs.MERGES]].reshape(-1, inputs.TASK_WORDS)
        is_decoding = num_tokens == len(plan.context_lens)
        num_keys = int((tasks[:, -1] - tasks[:, 3]).sum()) if is_decoding else 0
        num_pairs = int(plan.positions.sum())
        return H100.step_s(self._shape, num_tokens, len(plan.sampling.rows), num_keys, num_pairs)


class ClockedLaunch:
    def __init__(self, runner, launch):
        self._runner, self._launch = runner, launch

    def sample(self, rules):
        self._launch.sample(rules)
        self._runner.free_at_s = self._ends_s = max(self._runner.free_at_s, time.perf_counter())

    def result(self):
        time.sleep(max(0.0, self._ends_s - time.perf_counter()))
        return self._launch.result()


def show_steps(runners, count_launches):
    for name, shape in TIMED_STEPS.items():
        cells = []
        for runner in runners:
            plan, times = probe_steps.plan_of(runner.info, shape), []
            plan = replace(plan, sampling=replace(plan.sampling, logprob_rows=None))
            for _ in range(30):
                before, began = count_launches(), time.perf_counter()
                run_step(runner.runner, plan)
                times.append(time.perf_counter() - began)
            cells.append(f"{statistics.median(times) * 1e3:5.2f} ms, {count_launches() - before:3}")
        print(f"  {name:14}", " / ".join(cells), flush=True)


def show_workloads(llms, runners, vocab_size):
    for name, workload in workloads_of(is_rehearsal=False).items():
        shares = [[] for _ in runners]
        for turn in range(ROUNDS):
            prompts = workload.prompts(vocab_size, f"{name} {turn}")
            for llm, runner, own in zip(llms, runners, shares, strict=True):
                runner.busy_s = 0.0
                seconds = seconds_for(llm, SamplingParams, workload, prompts)
                own.append(runner.busy_s / seconds)
        cells = [f"{statistics.median(own):4.0%}" for own in shares]
        print(f"  {name:14}", " / ".join(cells), flush=True)


def main():
    monkeypatch, products = pytest.MonkeyPatch(), Products()
    stub, start_runner = absent_gpu.install(monkeypatch), build.start_runner
    monkeypatch.setattr(reference, "multiply", products)
    monkeypatch.setattr(checks, "kernel_deviation", lambda *_: Deviation(0.0, 1.0))
    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    monkeypatch.setattr(torch, "empty_like", lambda x, **keys: new_empty(x, x.shape, **keys))
    for name in sys.argv[1:] or ["llama-8b", "qwen3-0.6b"]:
        shape, runners = shape_named(name), []

        def build_clocked(*arguments, shape=shape, runners=runners):
            started = start_runner(*arguments)
            runners.append(ClockedRunner(started.runner, shape))
            return dataclasses.replace(started, runner=runners[-1])

        monkeypatch.setattr(build, "start_runner", build_clocked)
        options = ENGINE_OPTIONS | {"speculation": "off"}
        with tempfile.TemporaryDirectory() as folder:
            write_model(shape, folder, is_hollow=True)
            with (
                LLM(folder, **options) as first,
                LLM(folder, enforce_eager=True, **options) as second,
            ):
                small = workloads_of(is_rehearsal=True)["agents"]
                for llm in (first, second):
                    seconds_for(llm, SamplingParams, small, small.prompts(shape.vocab_size, 0))
                print(f"{name}: a step's Python and its launches, with graphs / with none")
                show_steps(runners, lambda: stub.num_launches + products.count)
                print(f"{name}: the share of the time that the GPU works, likewise")
                show_workloads((first, second), runners, shape.vocab_size)


if __name__ == "__main__":
    main()

"""How long a GPU would wait for Python, with no GPU: `python benchmarks/gpu/host.py [SHAPE ...]`.

`LLM`, the engine and the planning of attention are real. The GPU is a clock that takes each step's
floor on an H100, and no time for a launch. So whatever is over that floor is the host's doing.
"""

import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from timing import seconds_for
from workloads import ENGINE_OPTIONS, SHAPES, Card, config_of, workloads_of, write_description

from warmfleet import LLM, SamplingParams
from warmfleet.core.spec import FleetSpec
from warmfleet.workers.gpu import inputs
from warmfleet.workers.gpu.start import DEFAULT_BATCHED_TOKENS, SWITCH_INTERVAL_S
from warmfleet.workers.runner import build
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.plan import StepResult

H100 = Card(bytes_per_s=3.0e12, flops=800e12)


class ClockRunner:
    def __init__(self, shape, overlaps):
        *_, heads, kv_heads, _, vocab_size, _ = SHAPES[shape]
        spec = FleetSpec("", "", "", 16, 1, 32768)
        self.info = RunnerInfo(spec, vocab_size, 26000, 1, DEFAULT_BATCHED_TOKENS, "", overlaps)
        tiling = inputs.Tiling((16 * kv_heads // heads, 128 * kv_heads // heads), (49, 16))
        self._shape, self._inputs = shape, inputs.InputBuilder(tiling, 16, 8192, 0)
        self._tokens = np.random.default_rng(0).integers(300, vocab_size, 512, np.int32)
        self.free_at_s = self.busy_s = 0.0

    def launch(self, plan):
        words = self._inputs.build(plan, len(plan.token_ids))
        tasks = words[words[0] : words[2 * inputs.MERGES]].reshape(-1, inputs.TASK_WORDS)
        decoding = tasks if len(plan.token_ids) == len(plan.context_lens) else tasks[:0]
        num_keys = int((decoding[:, -1] - decoding[:, 3]).sum())
        counts = len(plan.token_ids), len(plan.sampling.rows), num_keys, int(plan.positions.sum())
        seconds = H100.step_s(self._shape, *counts)
        self.free_at_s = max(self.free_at_s, time.perf_counter()) + seconds
        self.busy_s += seconds
        return _ClockLaunch(self, self._tokens[: counts[1]])


class _ClockLaunch:
    def __init__(self, runner, token_ids):
        self._runner, self._token_ids = runner, token_ids

    def sample(self, rules):
        self._runner.free_at_s = self._ends_s = max(self._runner.free_at_s, time.perf_counter())

    def result(self):
        time.sleep(max(0.0, self._ends_s - time.perf_counter()))
        return StepResult(self._token_ids)


def main():
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    for shape in sys.argv[1:] or ["llama-8b", "qwen3-0.6b"]:
        print(f"{shape}: seconds, and the share of them that the GPU works, overlapped / not")
        runners = [ClockRunner(shape, overlaps) for overlaps in (True, False)]
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.object(build, "build_runner", side_effect=runners),
        ):
            write_description(shape, Path(folder))
            with LLM(folder, **ENGINE_OPTIONS) as first, LLM(folder, **ENGINE_OPTIONS) as second:
                small, vocab_size = (
                    workloads_of("rehearsal")["agents"],
                    config_of(shape)["vocab_size"],
                )
                for llm in (first, second):
                    seconds_for(llm, SamplingParams, small, small.prompts(vocab_size, 0))
                for name, workload in workloads_of(shape).items():
                    prompts, cells = workload.prompts(vocab_size, name), []
                    for llm, runner in zip((first, second), runners, strict=True):
                        runner.busy_s = 0.0
                        seconds = seconds_for(llm, SamplingParams, workload, prompts)
                        cells.append(f"{seconds:6.2f} s, {runner.busy_s / seconds:4.0%}")
                    print(f"  {name:12}", " / ".join(cells), flush=True)


if __name__ == "__main__":
    main()

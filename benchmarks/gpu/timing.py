"""One job of the GPU benchmarks, in a process of its own. It prints a JSON line for each figure.

    python benchmarks/gpu/timing.py model|card|warmfleet|served|vllm SHAPE FOLDER [WORKLOAD ...]

With `--profile`, it also prints the kernels that took a workload's time.
"""

import argparse
import contextlib
import functools
import importlib
import json
import sys
import time
from pathlib import Path

from workloads import ENGINE_OPTIONS, NAMES, config_of, workloads_of, write_model


def tell(name, value):
    print(json.dumps({"figure": name, "value": value}), flush=True)


def measure_card():
    import torch

    is_gpu = torch.cuda.is_available()
    side, device = (8192, "cuda") if is_gpu else (256, "cpu")
    dtype = torch.bfloat16 if is_gpu else torch.float32  # Many CPUs only emulate bfloat16.
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    source = matrix.repeat(16, 1)

    def seconds(work):
        times = []
        for _ in range(7):
            began = time.perf_counter()
            [work() for _ in range(4)][-1][0, 0].item()
            times.append((time.perf_counter() - began) / 4)
        return min(times)

    tell("name", torch.cuda.get_device_name() if is_gpu else "a CPU")
    tell("bytes_per_s", 2 * source.nbytes / seconds(source.clone))
    tell("flops", 2 * side**3 / seconds(lambda: matrix @ matrix))


@contextlib.contextmanager
def open_engine(name, folder, options):
    """Yields something with `generate`, and its `SamplingParams`."""
    library = importlib.import_module("vllm" if name == "vllm" else "warmfleet")
    if name != "vllm":  # Forced lengths make a model loop, which would flatter drafts.
        options = options | {"speculation": "off"}
    if name != "served":
        yield library.LLM(folder, **options), library.SamplingParams
        return
    sys.path.append(str(Path(__file__).parents[1]))
    from fleets import Served

    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    with (
        Served("serve", folder, *flags, "--max-queued-requests=4096") as served,
        library.Client(served.address) as client,
    ):
        yield client, library.SamplingParams


def seconds_for(engine, params_type, workload, prompts):
    lengths = workload.output_lens
    params = [params_type(max_tokens=n, ignore_eos=True, **workload.sampling) for n in lengths]
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    began = time.perf_counter()
    results = engine.generate(inputs, params, use_tqdm=False)
    seconds = time.perf_counter() - began
    assert [len(result.outputs[0].token_ids) for result in results] == lengths
    return seconds


def kernel_seconds(work):
    from torch import profiler

    with profiler.profile(activities=profiler.supported_activities()) as profile:
        work()
    events = [each for each in profile.key_averages() if each.device_type.name == "CUDA"]
    events.sort(key=lambda event: -event.self_device_time_total)
    return {event.key[:60]: round(event.self_device_time_total / 1e6, 3) for event in events[:12]}


def time_engine(arguments):
    shape, began = arguments.shape, time.perf_counter()
    workloads, vocab_size = workloads_of(shape), config_of(shape)["vocab_size"]
    options = ENGINE_OPTIONS | json.loads(arguments.options)
    with open_engine(arguments.job, arguments.folder, options) as engine:
        tell("start", time.perf_counter() - began)
        small = workloads_of("rehearsal")["sampled"]
        seconds_for(*engine, small, small.prompts(vocab_size, "warm-up"))
        for name in arguments.workloads or NAMES:
            workload = workloads[name]
            for turn in range(arguments.rounds):
                prompts = workload.prompts(vocab_size, f"{name} {turn}")
                tell(name, seconds_for(*engine, workload, prompts))
                if name == "fan-out":
                    tell("fan-out, warm", seconds_for(*engine, workload, prompts))
            if arguments.profile:
                work = functools.partial(
                    seconds_for, *engine, workload, workload.prompts(vocab_size, name)
                )
                tell(f"{name}, kernels", kernel_seconds(work))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("job", choices=["model", "card", "warmfleet", "served", "vllm"])
    parser.add_argument("shape")
    parser.add_argument("folder")
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--options", default="{}", help="the engine's, as JSON")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    if arguments.job == "model":
        write_model(arguments.shape, arguments.folder)
    elif arguments.job == "card":
        measure_card()
    else:
        time_engine(arguments)


if __name__ == "__main__":
    main()

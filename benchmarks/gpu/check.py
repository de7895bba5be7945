"""All that a GPU has to show, in ten minutes and with no network: `make gpu-check`.

The GPU tests, the start-up checks, the workloads through `LLM` after that first start has filled
the kernel cache, and some of them through `warmfleet serve` and gRPC; then the transfers. The model
with experts takes a run of its own: `--shapes qwen3-30b-a3b`.
"""

import os
import sys

from results import Results, new_parser, quoted

SERVED = ("one-stream", "sampled", "fan-out", "agents")
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
ALONE = "tests/workers/gpu/test_on_gpu.py"  # It measures the GPU's free memory.


def main():
    parser = new_parser(__doc__, seconds=580, shapes=["llama-8b", "qwen3-0.6b"])
    arguments = parser.parse_args()
    (arguments.out / "check.jsonl").unlink(missing_ok=True)
    results, sections = Results(arguments, "check.jsonl"), []

    def show(title, *command):
        sections.append(quoted(title, results.run(title, command)))

    workers = f"--numprocesses={min(12, os.cpu_count())}"  # Most of their time is compiling.
    show(
        "Tests",
        *PYTEST,
        workers,
        "--dist=load",
        "tests/workers/gpu",
        "tests/workers/models",
        f"--ignore={ALONE}",
    )
    for shape in arguments.shapes:
        results.prepare(shape)
        show(
            f"Start-up checks, {shape}",
            sys.executable,
            "-m",
            "warmfleet",
            "doctor",
            results.model(shape),
        )
        results.job("warmfleet", "warmfleet", shape, "--rounds=1")
        if shape == arguments.shapes[0]:
            results.job("served", "served", shape, *SERVED, "--rounds=1")
        sections.append(results.table(shape, "served", ["served"]))
    show("Transfers", sys.executable, "benchmarks/transfers.py", "--rounds=3")
    show("Tests of whole workers", *PYTEST, ALONE)
    results.finish("check.md", sections)


if __name__ == "__main__":
    main()

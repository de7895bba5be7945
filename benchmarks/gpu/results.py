"""Runs the GPU benchmarks' jobs within a time limit, keeps each figure, and makes tables."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import psutil
from workloads import NAMES, SHAPES, Card, workloads_of

ROOT = Path(__file__).parents[2]
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "DO_NOT_TRACK": "1",
    "PYTHONUNBUFFERED": "1",
}


def new_parser(description, seconds, shapes):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--shapes", nargs="+", default=shapes, choices=SHAPES, help="rehearsals suit a CPU"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-results", help="a folder")
    models = Path(tempfile.gettempdir()) / "warmfleet-models"
    parser.add_argument(
        "--models", type=Path, default=models, help="a folder: 18 GB, and 61 more for experts"
    )
    parser.add_argument("--seconds", type=float, default=seconds, help="after which it stops")
    return parser


class Results:
    """Figures by shape, contender and name. Those in the file from an earlier run count too."""

    def __init__(self, arguments, file_name):
        self._models, self._deadline = arguments.models, time.monotonic() + arguments.seconds
        self._path = arguments.out / file_name
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch()
        self.figures = defaultdict(list)
        for *key, value in map(json.loads, self._path.read_text().splitlines()):
            self.figures[tuple(key)].append(value)
        self.failures = {}  # the output of each command that failed, by its title

    def run(self, title, command, on_line=lambda line: None, environment=None):
        """Returns the end of the command's output."""
        print(f"-- {title}", flush=True)
        if (seconds := self._deadline - time.monotonic()) <= 0:
            return self.failures.setdefault(title, "No time was left for it.")
        lines, environment = [], os.environ | _OFFLINE | (environment or {})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(
            list(map(str, command)), cwd=ROOT, env=environment, **pipes
        ) as process:
            (timer := threading.Timer(seconds, _kill, [process.pid])).start()
            try:
                for line in process.stdout:
                    lines.append(line)
                    on_line(line)
            finally:
                timer.cancel()
        output = "".join(lines[-60:])
        if process.returncode:
            is_late = time.monotonic() >= self._deadline
            self.failures[title] = output + "It ran out of time.\n" * is_late
        return output

    def job(self, contender, job, shape, *arguments, python=sys.executable, environment=None):
        def keep(line):
            if line.startswith('{"figure"'):
                name, value = json.loads(line).values()
                self.figures[shape, contender, name].append(value)
                with self._path.open("a") as file:
                    print(json.dumps([shape, contender, name, value]), file=file)
                print(f"   {name}: {value}", flush=True)

        command = [python, Path(__file__).with_name("timing.py"), job, shape, self.model(shape)]
        self.run(f"{contender}, {shape}", [*command, *arguments], keep, environment)

    def model(self, shape):
        return self._models / shape

    def prepare(self, shape):
        if not (self.model(shape) / "whole").exists():
            self.job("random weights", "model", shape)
        if not self.figures[shape, "card", "flops"]:
            self.job("card", "card", shape)

    def best(self, shape, contenders, name):
        return min(
            (s for each in contenders for s in self.figures[shape, each, name]), default=None
        )

    def table(self, shape, other, contenders):
        """Seconds of warmfleet beside the best of `contenders`, and beside the card's floor."""
        name, *rates = (
            self.figures[shape, "card", key] for key in ("name", "bytes_per_s", "flops")
        )
        card = Card(*map(max, rates)) if all(rates) else None
        facts = (
            card
            and f" on {name[0]}: {card.bytes_per_s / 1e12:.2f} TB/s, {card.flops / 1e12:.0f} TFLOPS"
        )
        rows = [
            ["workload", "warmfleet", "floor", "times the floor", other, f"{other} / warmfleet"],
            ["---"] * 6,
        ]
        for each in (*NAMES, "fan-out, warm", "start"):
            ours, theirs = self.best(shape, ["warmfleet"], each), self.best(shape, contenders, each)
            floor = (
                card.floor_s(shape, workloads_of(shape)[each]) if card and each in NAMES else None
            )
            cells = (
                ours,
                floor,
                ours and floor and ours / floor,
                theirs,
                ours and theirs and theirs / ours,
            )
            rows.append([each, *("" if cell is None else f"{cell:.3f}" for cell in cells)])
        return f"## {shape}{facts or ''}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)

    def finish(self, file_name, sections):
        """Writes and prints the report, and exits with 1 if a command failed."""
        failed = [quoted(f"FAILED: {title}", output) for title, output in self.failures.items()]
        self._path.with_name(file_name).write_text(report := "\n".join([*failed, *sections]))
        print(report)
        sys.exit(bool(failed))


def quoted(title, output):
    return f"## {title}\n\n```\n{output.strip()}\n```\n"


def _kill(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

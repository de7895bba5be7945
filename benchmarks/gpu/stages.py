"""Runs stages, each a process with a deadline, and writes down what they find as they find it.

A hang or a CUDA fault so costs one stage. The record is kept in the work folder, and a later run
goes on with the stages that it lacks, or that an edit of the source has outdated.
"""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

PASSED, FAILED, RUNNING, SKIPPED, CUT_SHORT = "ok", "FAILED", "running", "skipped", "cut short"
_KEPT_LINES = 40  # of a stage's output, for the report
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "PYTHONUNBUFFERED": "1",
}


@dataclass(frozen=True)
class Launch:
    command: list
    environment: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    name: str
    deadline_s: float
    prepare: Callable[[], Launch]  # It is called when the stage's turn has come.
    obstacle: str = ""  # why it cannot run on this machine yet
    shape: str = ""  # These two say which column of which table its figures are for.
    contender: str = ""
    is_ours: bool = True  # Others' results still hold when our source has changed.


@dataclass
class Result:
    name: str
    shape: str
    contender: str
    source: str | None  # its digest
    verdict: str = RUNNING
    seconds: float = 0.0
    figures: dict = field(default_factory=dict)  # a list of values for each name
    output: str = ""


class Record:
    """Each stage's latest result, in the order of their first runs."""

    def __init__(self, path, source, on_change):
        self._path, self.source, self._on_change = path, source, on_change
        stored = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        results = (Result(**fields) for fields in stored)
        self.results = {each.name: each for each in results if each.source in (None, source)}

    def still_to_run(self, stages):
        """Those that failed come last, so that one that hangs never keeps a new one waiting."""
        verdicts = {name: result.verdict for name, result in self.results.items()}
        left = [stage for stage in stages if verdicts.get(stage.name) != PASSED]
        return sorted(left, key=lambda stage: verdicts.get(stage.name) == FAILED)

    def begin(self, stage):
        source = self.source if stage.is_ours else None
        result = self.results[stage.name] = Result(stage.name, stage.shape, stage.contender, source)
        return result

    def skip(self, stage, reason):
        """What an earlier run of it has found stays on record."""
        if stage.name not in self.results or self.results[stage.name].verdict == SKIPPED:
            result = self.begin(stage)
            result.verdict, result.output = SKIPPED, reason

    def answers(self, shape, but):
        """Returns the answers on record for a shape, by engine. One that disagreed has none."""
        return {
            each.contender: each.figures["answers"][-1]
            for each in self.results.values()
            if each.shape == shape and each.contender != but and "answers" in each.figures
            if not any(str(values[-1]).startswith(FAILED) for values in each.figures.values())
        }

    def as_lines(self):
        return "".join(json.dumps(vars(each)) + "\n" for each in self.results.values())

    def save(self):
        write_whole(self._path, self.as_lines())
        self._on_change(self)


def write_whole(path, text):
    """Whoever reads the file, also after a kill, finds the old text or the new."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text)
    draft.replace(path)


def run_stages(stages, record, seconds, log, cwd):
    """Runs them in turn until `seconds` have passed. The whole output goes to the file `log`."""
    end_s = time.monotonic() + seconds
    for stage in stages:
        left_s = end_s - time.monotonic()
        if stage.obstacle or left_s <= 0:
            record.skip(stage, stage.obstacle or "No time was left for it.")
        else:
            result = record.begin(stage)
            print(f"-- {stage.name}", flush=True)
            print(f"\n-- {stage.name}", file=log, flush=True)
            _run(stage, result, record, min(stage.deadline_s, left_s), log, cwd)
            print(f"   {result.verdict}, {result.seconds:.0f} s", flush=True)
        record.save()


def _run(stage, result, record, limit_s, log, cwd):
    began, lines = time.monotonic(), deque(maxlen=_KEPT_LINES)
    record.save()
    try:
        launch = stage.prepare()
        process = subprocess.Popen(
            list(map(str, launch.command)),
            cwd=cwd,
            env=os.environ | _OFFLINE | launch.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        result.verdict, result.output = FAILED, str(error)
        return

    def read():
        for line in process.stdout:
            if not line.startswith('{"figure"'):
                lines.append(line)
                print(line, end="", file=log, flush=True)
                continue
            name, value = json.loads(line).values()
            result.figures.setdefault(name, []).append(value)
            result.seconds = time.monotonic() - began
            record.save()
            if name != "answers":
                print(f"   {name}: {value}", flush=True)

    (reader := threading.Thread(target=read, daemon=True)).start()
    try:
        result.verdict = PASSED if process.wait(limit_s) == 0 else FAILED
    except subprocess.TimeoutExpired:
        result.verdict = FAILED if limit_s == stage.deadline_s else CUT_SHORT
        lines.append(f"It was stopped after {limit_s:.0f} s.\n")
    finally:
        _kill_session(process.pid)
    reader.join(5)  # A process that is stuck in the driver may never close its end.
    result.seconds, result.output = time.monotonic() - began, "".join(lines)


def _kill_session(leader):
    """Kills all that a stage has started, which would otherwise keep the GPU's memory."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(int(name)) == leader:
                os.kill(int(name), signal.SIGKILL)

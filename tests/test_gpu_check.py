"""`make gpu-check` and its bundle: deadlines, the record, arriving pieces, the race's gate."""

import copy
import json
import os
import random
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest

from support.served import eventually, is_alive

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "benchmarks" / "gpu"
sys.path += [str(FOLDER), str(FOLDER / "bundle")]

import agreement  # noqa: E402
import machine  # noqa: E402
import pack  # noqa: E402
import parts  # noqa: E402
import stages  # noqa: E402
from report import report_of  # noqa: E402

PYTHON = "{}.{}".format(*sys.version_info)
FIGURE = 'print(\'{"figure": "one-stream", "value": 1.5}\')'


def stage(name, code, deadline_s=60, **keywords):
    launch = stages.Launch([sys.executable, "-c", code])
    return stages.Stage(name, deadline_s, lambda: launch, **keywords)


def run(folder, listed, source="a", seconds=600, on_change=lambda record: None):
    record = stages.Record(folder / "record.jsonl", source, on_change)
    with (folder / "log.txt").open("a") as log:
        stages.run_stages(record.still_to_run(listed), record, seconds, log, folder)
    return record


def verdicts(record):
    return {name: result.verdict for name, result in record.results.items()}


def test_a_hang_or_a_fault_costs_one_stage_and_keeps_what_that_had_found(tmp_path):
    hangs = (
        "import subprocess, time; child = subprocess.Popen(['sleep', '600'], process_group=0);"
        f"open('child', 'w').write(str(child.pid)); {FIGURE}; time.sleep(600)"
    )
    listed = [
        stage("hangs", hangs, deadline_s=3, shape="llama-8b", contender="warmfleet"),
        stage("faults", "import os; print('an illegal address'); os.abort()"),
        stage("passes", "pass"),
    ]
    reports = []
    record = run(tmp_path, listed, on_change=lambda each: reports.append(report_of(each, False)))
    assert verdicts(record) == {"hangs": "FAILED", "faults": "FAILED", "passes": "ok"}
    assert any("| hangs | running" in each and "| 1.500 |" in each for each in reports)
    assert "an illegal address" in reports[-1] and "stopped after 3 s" in reports[-1]
    child = int((tmp_path / "child").read_text())
    eventually(lambda: not psutil.pid_exists(child) or not is_alive(psutil.Process(child)))


def test_a_later_run_takes_up_what_is_new_then_what_failed_and_all_of_ours_after_an_edit(tmp_path):
    def noting(name, code="", **keywords):
        return stage(name, f"open('ran', 'a').write('{name} '); {code}", **keywords)

    def ran(listed, **keywords):
        (tmp_path / "ran").write_text("")
        run(tmp_path, listed, **keywords)
        return (tmp_path / "ran").read_text().split()

    first = [noting("fails", "1 / 0"), noting("ours"), noting("theirs", is_ours=False)]
    assert ran([*first, noting("late", obstacle="It needs a part.")]) == ["fails", "ours", "theirs"]
    assert ran([*first, noting("late")]) == ["late", "fails"]
    assert ran(first, source="edited") == ["fails", "ours"]


def test_a_stage_that_the_whole_runs_limit_cuts_short_has_not_failed(tmp_path):
    listed = [stage("long", "import time; time.sleep(600)"), stage("next", "pass")]
    assert verdicts(run(tmp_path, listed, seconds=1)) == {"long": "cut short", "next": "skipped"}


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    """The folder of a bundle with our source, and a made-up part of three pieces."""
    (content := tmp_path / "content").mkdir()
    (content / "weights.bin").write_bytes(random.Random(0).randbytes(2500))
    (out := tmp_path / "bundle").mkdir()
    data = pack.packed(content, ["weights.bin"])
    with monkeypatch.context() as small:
        small.setattr(pack, "PIECE_BYTES", 1000)
        pieces = pack.write_pieces("serve", data, out)
    pack.write_first_part(out, PYTHON, pack.packed(content, []), {"serve": pieces}, {})
    return out


def test_pieces_may_arrive_one_at_a_time_and_one_that_is_cut_short_does_not_count(bundle, tmp_path):
    pieces = {path: path.read_bytes() for path in sorted(bundle.glob("serve.*"))}
    (work := tmp_path / "work").mkdir()

    def with_only(path, data):
        for each in pieces:
            each.unlink(missing_ok=True)
        path.write_bytes(data)
        return parts.Bundle(bundle / parts.FIRST_PART, work)

    first, second, third = pieces
    assert with_only(third, pieces[third]).obstacle(["serve"]).endswith(f"{second.name}.")
    assert first.name in with_only(first, pieces[first][:-1]).obstacle(["serve"])
    assert with_only(first, pieces[first]).obstacle(["serve"]) == f"It needs {second.name}."
    whole = with_only(second, pieces[second])
    assert whole.obstacle(["serve"]) == ""
    unpacked = Path(whole.environment(["serve"], [])["PYTHONPATH"].split(os.pathsep)[0])
    assert (unpacked / "weights.bin").read_bytes() == (
        tmp_path / "content/weights.bin"
    ).read_bytes()


def test_the_first_part_runs_with_nothing_but_python_and_says_what_is_missing(bundle, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    command = [tmp_path / "bare/bin/python", bundle / parts.FIRST_PART, "--stages", "packages"]
    done = subprocess.run(
        [*command, "--out", "results", "--work", "work"],
        cwd=tmp_path,
        env={"HOME": str(tmp_path), "PATH": os.environ["PATH"]},
    )
    assert done.returncode == 1
    assert "This machine lacks torch, triton" in (tmp_path / "results/report.md").read_text()


def pins_of(path):
    pins = re.findall(r"^([\w-]+)==(\S+)", path.read_text(), re.MULTILINE)
    return {name.lower().replace("_", "-"): version for name, version in pins}


def test_the_bundle_and_the_machine_have_every_dependency_in_the_version_that_is_tested():
    bundled = {}
    for part in ("core", "serve", "flash-attn"):
        bundled |= pins_of(FOLDER / "bundle" / f"{part}.txt")
    for name, version in pins_of(ROOT / "constraints.txt").items():
        assert bundled.get(name, version) == version, name
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}
    # Only a tokenizer.model, the console, images' URLs and --otlp-traces-endpoint use these.
    unused = {"sentencepiece", "plotly", "aiohttp", "yarl"}
    unused |= {name for name in needed if "opentelemetry" in name}
    assert needed - set(bundled) - set(machine.MACHINES_OWN.split()) == unused


def made_up_answers():
    rng = random.Random(0)

    def position():
        tokens = rng.sample(range(100_000), agreement.NUM_TOP)
        best = [[token, -7 - rank / 20] for rank, token in enumerate(tokens)]
        return {"token": tokens[0], "best": best}

    return [[position() for _ in range(4)] for _ in range(3)]


def other_ids(position):
    position["best"] = [[token + 1, logprob] for token, logprob in position["best"]]


def other_values(position):
    position["best"] = [[token, logprob - 1] for token, logprob in position["best"]]


@pytest.mark.parametrize("fault", [other_ids, other_values])
@pytest.mark.parametrize("where", [slice(1), slice(1, None)], ids=["prefill", "decoding"])
def test_engines_disagree_if_either_half_of_one_answer_does(fault, where):
    ours = made_up_answers()
    theirs = copy.deepcopy(ours)
    assert agreement.compare(ours, theirs)[0]
    for position in theirs[1][where]:
        fault(position)
    assert not agreement.compare(ours, theirs)[0]


def test_answers_that_part_at_a_near_tie_are_compared_up_to_it():
    ours = made_up_answers()
    theirs = copy.deepcopy(ours)
    theirs[0][1]["token"] = theirs[0][1]["best"][1][0]
    other_ids(theirs[0][2])
    assert agreement.compare(ours, theirs)[0]


def figures_of(job, folder, *flags):
    command = [sys.executable, FOLDER / "jobs.py", job, "rehearsal", folder, *flags, "--rehearse"]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"figure"')]
    return done.returncode, {line["figure"]: line["value"] for line in lines}


@pytest.mark.slow
def test_an_engine_is_timed_only_if_it_computes_the_other_engines_model(tmp_path):
    answers = figures_of("transformers", tmp_path / "model")[1]["answers"]
    for is_same in (True, False):
        others = {"vLLM": answers if is_same else answers[::-1]}
        (tmp_path / "others.json").write_text(json.dumps(others))
        flags = "one-stream", f"--others={tmp_path / 'others.json'}"
        code, figures = figures_of("warmfleet", tmp_path / "model", *flags)
        assert (code == 0) == ("one-stream" in figures) == is_same
        assert figures["against vLLM"].startswith("ok" if is_same else "FAILED")


@pytest.mark.slow
def test_a_rehearsal_starts_a_worker_on_the_gpus_kernels_and_passes_doctor(tmp_path):
    folders = [f"--{name}={tmp_path / name}" for name in ("out", "work", "bundle")]
    command = [sys.executable, FOLDER / "check.py", "--rehearse", *folders]
    subprocess.run([*command, "--stages", "doctor, rehearsal-experts+fp8"], check=True)
    report = (tmp_path / "out" / "report.md").read_text()
    assert "torch's scaled_mm: ok" in report and re.search("whole model +ok", report)

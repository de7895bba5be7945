"""Running the same command again, on a local file."""

import itertools
import json
import re
import signal
import subprocess
from dataclasses import replace

import pytest

from support import checkpoints
from support.batches import Job, choices, questions
from support.http_gateway import HOLD, FaultyBackend
from support.served import WARMFLEET, eventually, warmfleet
from warmfleet.batch import progress, runner
from warmfleet.core.errors import ConfigError, GenerationError, OverloadedError, UnavailableError


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_a_killed_job_is_finished_by_the_same_command(engine, tmp_path, how):
    backend = FaultyBackend(engine.backend, lambda name: name.endswith("0") and HOLD)
    with engine.gateway(backend) as gateway:
        job = Job(tmp_path, address=gateway.address).write([*questions(60), "not JSON"])
        command = ["batch", job.input, job.output, "--address", gateway.address]
        with subprocess.Popen([WARMFLEET, *command]) as process:
            try:
                eventually(lambda: job.output.exists() and job.output.read_text().count("\n") == 55)
                with pytest.raises(ConfigError, match="Another job is writing"):
                    job.run(overwrite=True)
            finally:
                process.send_signal(how)
        assert process.returncode == (-how if how == signal.SIGKILL else 130)
        eventually(lambda: not gateway.frontend.num_active)
        kept = job.output.read_bytes()
        job.output.write_bytes(
            kept + kept.splitlines()[-1][:70]
        )  # as a kill in mid-write leaves it
        backend.fault = lambda name: None
        gateway.records.clear()
        summary = warmfleet(*command).stdout
    assert "61 lines: 60 answered, 1 with errors" in summary
    assert "55 were done by an earlier run" in summary
    assert job.output.read_bytes().startswith(kept)
    assert [record["custom_id"] for record in job.records()] == [
        *(f"q{i}" for i in range(60)),
        None,
    ]
    assert len(gateway.records) == 6


def test_an_output_cut_at_any_point_is_finished_with_the_same_answers(job):
    whole = choices(job.write(questions(3)).run())
    data = job.output.read_bytes()
    first_end = data.index(b"\n")
    for size in [0, 1, 30, first_end, first_end + 1, first_end + 2, len(data) - 1, len(data)]:
        job.output.write_bytes(data[:size])
        records = job.run()
        assert (len(records), choices(records)) == (3, whole)


def test_a_changed_input_setting_or_model_is_refused_and_nothing_is_lost(job, tmp_path):
    job.write(questions(3)).run()
    data = job.output.read_bytes()[:-5]
    job.output.write_bytes(data)
    (tmp_path / "other").mkdir()
    other = checkpoints.write_tiny_llama(tmp_path / "other", seed=1)
    with pytest.raises(ConfigError, match="by another model"):
        job.run(address=None, model=other, num_blocks=16)
    with pytest.raises(ConfigError, match="serves tiny, not"):
        job.run(model=other)
    with pytest.raises(ConfigError, match="another --max-tokens"):
        job.run(max_tokens=4)
    with pytest.raises(ConfigError, match=r"another input.*--overwrite"):
        job.write(questions(2)).run()
    assert job.output.read_bytes() == data
    assert len(job.run(overwrite=True)) == len(job.run()) == 2


def test_a_job_stops_when_the_fleet_s_weights_change(job, engine, monkeypatch):
    backend, submit, count = engine.backend, engine.backend.submit, itertools.count(1)

    def submit_and_change(*arguments):
        if next(count) == 2:
            monkeypatch.setattr(backend, "spec", replace(backend.spec, model_fingerprint="new"))
        return submit(*arguments)

    monkeypatch.setattr(backend, "submit", submit_and_change)
    with pytest.raises(ConfigError, match=r"weights changed from version 0-\w+ to 0-new"):
        job.write(questions(4)).run(max_concurrency=1)
    assert len(job.output.read_text().splitlines()) == 2
    monkeypatch.undo()
    assert len(job.run()) == 4


def test_a_file_that_is_not_this_job_s_is_left_alone(job):
    job.write(questions(1)).output.write_text("My notes")
    with pytest.raises(ConfigError, match=r"exists, and has no \.state\.json"):
        job.run()
    assert job.output.read_text() == "My notes"
    job.run(overwrite=True)
    for text in ["My notes", "My\nnotes\n"]:
        job.output.write_text(text)
        with pytest.raises(ConfigError, match="other than a record on line 1"):
            job.run()
        assert job.output.read_text() == text


def test_the_input_is_never_the_output(job):
    job.write(questions(1)).output.symlink_to(job.input)
    with pytest.raises(ConfigError, match="is the input"):
        job.run(overwrite=True)


def test_the_state_has_a_version_and_a_later_one_is_refused(job):
    job.write(questions(1)).run()
    path = job.output.with_name("out.jsonl.state.json")
    state = json.loads(path.read_text())
    assert (state["version"], state["model"]) == (2, "tiny")
    path.write_text(json.dumps(state | {"version": 3}))
    with pytest.raises(ConfigError, match="is in format 3"):
        job.run()


def test_a_line_that_failed_for_a_passing_reason_runs_again(engine, tmp_path, capsys):
    backend = FaultyBackend(
        engine.backend, lambda name: name == "row-2" and GenerationError("It broke.")
    )
    with engine.gateway(backend) as gateway:
        job = Job(tmp_path, address=gateway.address).write([*questions(5), {"prompt": ""}])
        codes = [record["error"] and record["error"]["code"] for record in job.run()]
        assert codes == [None, "server_error", None, None, None, "invalid_request"]
        assert "1 failed while running" in capsys.readouterr().out
        backend.fault = lambda name: None
        gateway.records.clear()
        records = job.run()
        assert (len(records), len(choices(records))) == (6, 5)
        assert [record.request_id for record in gateway.records] == ["row-2"]


def test_a_short_outage_is_waited_out_and_a_long_one_leaves_the_rest(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "OUTAGE_PAUSE_S", 0.01)
    outage = iter([None, *[UnavailableError("No worker.")] * 8])
    backend = FaultyBackend(engine.backend, lambda name: next(outage, None))
    with engine.gateway(backend) as gateway:
        job = Job(tmp_path, address=gateway.address).write(questions(5))
        assert len(choices(job.run())) == 5
        monkeypatch.setattr(runner, "OUTAGE_LIMIT_S", 0.05)
        backend.fault = lambda name: name > "row-2" and UnavailableError("No worker.")
        with pytest.raises(UnavailableError, match="same command will finish"):
            job.run(overwrite=True, max_concurrency=1)
        assert [record["error"] for record in job.records()] == [None, None]
        backend.fault = lambda name: None
        assert len(choices(job.run())) == 5


def test_an_overloaded_fleet_is_sent_less_and_still_answers_every_line(engine, tmp_path):
    with engine.gateway(max_queued_requests=4, api_key=["key"]) as gateway:
        job = Job(tmp_path, address=gateway.address, api_key="key").write(questions(200))
        assert len(choices(job.run(max_concurrency=50))) == 200
        assert 0 < len(gateway.refusals) < 200


def test_a_log_gets_plain_lines_of_progress(job, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_EVERY_S", 0.02)
    job.write(questions(30)).run(max_concurrency=1)
    log = capsys.readouterr().err
    assert re.search(r"^Finished \d+ of 30 lines \(\d+%\), .* 0 errors, [\d:]+ left$", log, re.M)
    assert not {"\r", "\x1b"} & set(log)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (UnavailableError("No worker."), r"the fleet, 300 s at most \(.*127.0.0.1.*No worker\)"),
        (OverloadedError("Full.", 0.01), r"room at the fleet \(Full\)"),
    ],
)
def test_progress_says_what_the_job_waits_for(engine, tmp_path, monkeypatch, error, cause):
    log = []
    monkeypatch.setattr(progress, "say", log.append)
    monkeypatch.setattr(progress, "LOG_EVERY_S", 0.02)
    monkeypatch.setattr(runner, "OUTAGE_PAUSE_S", 0.01)

    def fault(name):
        return name == "row-2" and not any("waiting" in line for line in log) and error

    with engine.gateway(FaultyBackend(engine.backend, fault)) as gateway:
        job = Job(tmp_path, address=gateway.address).write(questions(3))
        assert len(choices(job.run(max_concurrency=1))) == 3
    waiting = next(line for line in log if "waiting" in line)
    assert re.fullmatch(f"Finished 1 of 3 lines .* 0 errors, waiting for {cause}", waiting)

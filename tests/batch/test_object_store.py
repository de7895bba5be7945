"""URLs, on a store that can only put, get, list and delete whole objects."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest

from support import object_store
from support.batches import choices, parse_records, questions
from support.http_gateway import HOLD, FaultyBackend
from support.served import eventually
from warmfleet.batch.job import run_job
from warmfleet.batch.location import Location
from warmfleet.batch.options import BatchOptions
from warmfleet.batch.store import PartsStore, SecondWriterError
from warmfleet.core.errors import ConfigError

INPUT, OUTPUT = "objects://bucket/in.jsonl", "objects://bucket/out.jsonl"
STATE = "bucket/out.jsonl.state.json"
QUICK_CLI = (
    "import support.object_store, warmfleet.batch.store as p, warmfleet.cli.main as m;"
    "p.UPLOAD_EVERY_S = 0.02; m.main()"
)


@pytest.fixture
def store(tmp_path, monkeypatch, job):
    monkeypatch.setenv(object_store.FOLDER, str(tmp_path / "objects"))
    monkeypatch.setattr("warmfleet.batch.store.UPLOAD_EVERY_S", 0.02)
    monkeypatch.setattr("warmfleet.batch.store.LEASE_S", 0.5)
    store = object_store.ObjectStore()
    store.makedirs("bucket")
    store.pipe_file(INPUT, job.write(questions(80)).input.read_bytes())
    return store


@pytest.fixture
def run(store, gateway):
    def run(overwrite=False):
        run_job(INPUT, OUTPUT, BatchOptions(address=gateway.address), overwrite)
        assert store.find("bucket") == ["bucket/in.jsonl", "bucket/out.jsonl", STATE]
        records = parse_records(store.cat_file(OUTPUT))
        assert len(records) == len(choices(records)) == 80

    return run


def test_a_killed_job_s_parts_are_kept_and_joined_with_the_rest(store, run, engine, gateway):
    def uploaded():
        return b"".join(store.cat_file(path) for path in store.find("bucket") if "/part-" in path)

    environment = os.environ | {"PYTHONPATH": str(Path(object_store.__file__).parents[1])}
    backend = FaultyBackend(engine.backend, lambda name: name.endswith("0") and HOLD)
    with engine.gateway(backend) as stalling:
        command = [sys.executable, "-c", QUICK_CLI, "batch", INPUT, OUTPUT]
        with subprocess.Popen(
            [*command, "--address", stalling.address], env=environment
        ) as process:
            try:
                eventually(lambda: uploaded().count(b"\n") == 72)
            finally:
                process.kill()
    kept, before = uploaded(), len(gateway.records)
    assert not store.exists(OUTPUT)
    run()
    assert store.cat_file(OUTPUT).startswith(kept)
    assert len(gateway.records) - before == 8


def test_a_kill_during_the_join_repeats_nothing(store, run, gateway):
    run()
    joined, before = store.cat_file(OUTPUT), len(gateway.records)
    store.pipe_file(f"{OUTPUT}.parts/part-left-behind.jsonl", joined.splitlines(True)[5])
    run()
    assert (store.cat_file(OUTPUT), len(gateway.records)) == (joined, before)


def test_a_live_writer_keeps_the_output(store, run, monkeypatch):
    monkeypatch.setattr("warmfleet.batch.store.LEASE_S", 30)
    first = PartsStore(Location(OUTPUT), print)
    with pytest.raises(SecondWriterError):
        run(overwrite=True)
    first.append(b"still mine\n")
    first.finish()
    first.close()
    assert store.cat_file(OUTPUT) == b"still mine\n"


def test_a_writer_that_was_taken_for_dead_stops(store, run, monkeypatch):
    with monkeypatch.context() as stalled:
        stalled.setattr(PartsStore, "_keep_uploading", lambda self: None)
        first = PartsStore(Location(OUTPUT), print)
    run()
    first.append(b"too late\n")
    with pytest.raises(SecondWriterError):
        first.finish()
    first.close()
    run()


def test_an_object_that_is_not_the_job_s_is_replaced_only_when_asked(store, run):
    store.pipe_file(OUTPUT, b"My notes")
    with pytest.raises(ConfigError, match="--overwrite"):
        run()
    assert store.find("bucket") == ["bucket/in.jsonl", "bucket/out.jsonl"]
    run(overwrite=True)
    with pytest.raises(ConfigError, match="is the input"):
        run_job(INPUT, INPUT, BatchOptions(), overwrite=True)


def test_a_bucket_that_does_not_exist_is_an_error_and_is_not_created(store):
    with pytest.raises(ConfigError, match="there is no bucket bukket"):
        run_job(INPUT, "objects://bukket/out.jsonl", BatchOptions(), overwrite=False)
    assert not store.exists("bukket")


def test_a_store_with_real_folders_gets_those_that_are_missing(tmp_path):
    location = Location("memory://unused")
    location.fs, location.path = (
        fsspec.filesystem("dir", path=tmp_path, target_protocol="file"),
        "old/new/out.jsonl",
    )
    (tmp_path / "old").mkdir()
    with contextlib.closing(PartsStore(location, print)) as output:
        output.append(b"a record\n")
        output.finish()
    assert (tmp_path / location.path).read_bytes() == b"a record\n"


def test_an_unknown_store_is_named_without_its_password():
    with pytest.raises(ConfigError, match=r"Cannot open nostore://bucket/in: .*nostore"):
        Location("nostore://me:secret@bucket/in?signature=secret")

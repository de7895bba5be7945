"""What users stored with each release opens whole.

A release recorded its folder's trace, wrote half of the batch job's output, and wrote all that is
expected. Never write these files again with a later one.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from pydantic import SecretStr
from typer.testing import CliRunner

from support.batches import Job, parse_records
from support.surface import key_paths
from warmfleet.cli.main import app
from warmfleet.core.config_file import read_config
from warmfleet.core.options import ServeOptions
from warmfleet.models import fingerprint, open_checkpoint
from warmfleet.models.loading import identified

FIRST = Path(__file__).with_name("0.1.0")


@pytest.fixture(params=["0.1.0", "451b536"])
def release(request):
    return Path(__file__).with_name(request.param)


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(FIRST / "model", tmp_path / "model")


def test_a_config_gives_every_option_the_same_value(release):
    def plain(value):
        return value.get_secret_value() if isinstance(value, SecretStr) else str(value)

    expected = json.loads((release / "config.expected.json").read_bytes())
    options = ServeOptions.parse(read_config(release / "config.yaml", ServeOptions))
    values = options.model_dump(include=set(expected))
    assert json.loads(json.dumps(values, default=plain)) == expected


def test_a_trace_is_simulated_with_the_same_hits_and_fields(release):
    expected = json.loads((release / "trace.expected.json").read_bytes())
    flags = ["--workers", "1", "--num-blocks", "64", "--speedup", "0.01", "--sweep", "32", "--json"]
    done = CliRunner().invoke(app, ["simulate", str(release / "trace.jsonl"), *flags])
    result = json.loads(done.stdout)
    assert set(key_paths(result)) >= set(key_paths(expected))
    for name in ["num_requests", "block_size", "hit_rate", "utilization"]:
        assert result[name] == pytest.approx(expected[name])


def test_a_half_done_batch_job_is_finished_with_the_same_answers(release, tmp_path, model, capsys):
    def gist(record):
        body = record["response"]["body"] if record["response"] else {}
        choices = body.get("choices", [])
        texts = [each["text"] if "text" in each else each["message"]["content"] for each in choices]
        for message in [body, *body.get("output", [])]:  # of Messages, and of Responses
            texts += [block["text"] for block in message.get("content", [])]
        return record["id"], record["custom_id"], record["error"], texts

    folder = shutil.copytree(release / "batch", tmp_path / "batch")
    job = Job(folder, model=str(model), served_model_name="small", dtype="float32", num_blocks=64)
    half = job.output.read_bytes()
    records = job.run(chat_template=folder / "chat.jinja", max_tokens=6)
    assert "6 were done by an earlier run" in capsys.readouterr().out
    assert job.output.read_bytes().startswith(half)
    assert json.loads((folder / "out.jsonl.state.json").read_bytes())["version"] == 2
    expected = parse_records((folder / "out.expected.jsonl").read_bytes())
    assert list(map(gist, records)) == list(map(gist, expected))
    assert set(key_paths(records)) >= set(key_paths(expected))


def test_every_kind_of_config_keeps_the_fingerprint_that_batch_jobs_stored(model):
    """Each line changes some keys of the model's config, and leaves out those that are null."""
    base = json.loads((model / "config.json").read_text())
    for line in (FIRST / "fingerprints.jsonl").read_text().splitlines():
        expected, keys = json.loads(line)
        config = {key: value for key, value in (base | keys).items() if value is not None}
        (model / "config.json").write_text(json.dumps(config))
        assert fingerprint(open_checkpoint(str(model))) == expected, keys


def test_a_model_that_is_large_enough_to_be_sampled_keeps_the_fingerprint_of_its_states(model):
    spans = {"varied": [0, 2**20], "hollow": [2**20, 2**20 + 2**30]}
    entries = {
        name: {"dtype": "U8", "shape": [stop - start], "data_offsets": [start, stop]}
        for name, (start, stop) in spans.items()
    }
    header = json.dumps(entries).encode()
    with (model / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + hashlib.shake_128().digest(2**20))
        file.truncate(file.tell() + 2**30)  # A hole takes no room on the disk.
    with identified(open_checkpoint(str(model))) as named:
        assert named.sampled_fingerprint == "7b02711244ac580636f255c3c087169a" != named.fingerprint

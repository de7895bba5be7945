"""An output holds the answers of one model, with one set of adapters and settings."""

import contextlib
import itertools
import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from support.adapters import adapter_folder
from support.batches import Job, choices, questions
from support.http_gateway import Engine
from warmfleet import AsyncClient
from warmfleet.core.errors import ConfigError
from warmfleet.models import identity, open_checkpoint
from warmfleet.models.loading import identified


@pytest.fixture(scope="module")
def lora_gateway(tiny_model):
    engine = Engine(tiny_model, num_blocks=64, enable_lora=True, max_lora_rank=8)
    with engine.gateway() as gateway:
        yield gateway
    engine.close()


def cut_short(job):
    """Leaves the first record, as a kill would, and returns the output."""
    kept = job.output.read_bytes().splitlines(keepends=True)[0]
    job.output.write_bytes(kept)
    return kept


@pytest.mark.parametrize("change", ["replaced", "unloaded"])
def test_a_job_stops_when_its_adapter_changes_even_for_one_request(
    lora_gateway, tiny_model, tmp_path, monkeypatch, change
):
    first, other = (adapter_folder(tiny_model, seed) for seed in range(2))
    models, run, count = lora_gateway.frontend.models, AsyncClient.run, itertools.count(1)

    def load(folder):
        lora_gateway.engine.call(models.load("sql", folder, replaces=True))

    async def run_the_third_without_it(client, request):
        if next(count) != 3:
            return await run(client, request)
        if change == "replaced":
            load(other)
        else:
            lora_gateway.engine.call(models.unload("sql"))
        try:
            return await run(client, request)
        finally:
            load(first)

    load(first)
    job = Job(tmp_path, address=lora_gateway.address, max_concurrency=1)
    expected = choices(job.write([line | {"model": "sql"} for line in questions(5)]).run())
    monkeypatch.setattr(AsyncClient, "run", run_the_third_without_it)
    with pytest.raises(ConfigError, match=f"adapter 'sql' was {change}, so the job stopped"):
        job.run(overwrite=True)
    assert len(job.records()) == 2
    assert choices(job.run()) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"chat_template": "{{ messages[0].content }}"},
        {"override_generation_config": {"top_k": 3}},
        {"default_chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_a_job_does_not_resume_on_a_fleet_with_other_settings(job, engine, tmp_path, settings):
    job.write(questions(2)).run()
    kept, [name] = cut_short(job), settings
    if name == "chat_template":
        (tmp_path / "chat.jinja").write_text(settings[name])
        settings = {name: tmp_path / "chat.jinja"}
    with (
        engine.gateway(**settings) as other,
        pytest.raises(ConfigError, match="another chat template or generation config"),
    ):
        job.run(address=other.address)
    with pytest.raises(ConfigError, match=f"drop --{name.replace('_', '-')}"):
        job.run(**settings)
    assert job.output.read_bytes() == kept


def test_a_large_model_resumes_a_state_of_version_1_and_is_then_told_from_an_edit(
    tiny_model, tmp_path, monkeypatch
):
    def sampled_fingerprint(folder):
        with identified(open_checkpoint(str(folder))) as model:
            return model.sampled_fingerprint

    monkeypatch.setattr(identity, "WHOLE_MODEL_BYTES", 0)  # so that the tiny model counts as large
    edited = shutil.copytree(tiny_model, tmp_path / "edited")
    tensors = load_file(edited / "model.safetensors")
    tensors["model.embed_tokens.weight"][1000:2000] += 1
    save_file(tensors, edited / "model.safetensors")
    assert sampled_fingerprint(edited) == sampled_fingerprint(tiny_model)

    with contextlib.closing(Engine(tiny_model, num_blocks=64)) as engine, engine.gateway() as fleet:
        job = Job(tmp_path, address=fleet.address).write(questions(2))
        job.run()
        kept, path = cut_short(job), tmp_path / "out.jsonl.state.json"
        state = json.loads(path.read_text())
        assert state["model_fingerprint"] != sampled_fingerprint(tiny_model)
        old = state | {"version": 1, "model_fingerprint": "another"}
        del old["settings_digest"]

        path.write_text(json.dumps(old))
        with pytest.raises(ConfigError, match="by another model"):
            job.run()
        assert json.loads(path.read_text()) == old

        path.write_text(json.dumps(old | {"model_fingerprint": sampled_fingerprint(tiny_model)}))
        assert len(job.run()) == 2
        assert job.output.read_bytes().startswith(kept)
        assert json.loads(path.read_text()) == state

        engine.call(engine.backend.update_weights(str(edited), None))
        with pytest.raises(ConfigError, match="by another model"):
            job.run()

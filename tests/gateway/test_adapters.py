"""Adapters through every interface of a gateway, over a real engine, against PEFT."""

import shutil
from pathlib import Path

import httpx
import openai
import pytest

from support.adapters import adapter_folder, assert_greedy_with, edit_settings
from support.batches import Job
from support.http_gateway import Engine
from support.reference import assert_greedy
from support.scripted import ScriptedBackend
from warmfleet import AuthenticationError, Client, ConfigError, InvalidRequestError, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
TEXT = "One small step for a man, and then a few more of them, until a whole block is full."
ADMIN = {"authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def folders(tiny_model):
    return [adapter_folder(tiny_model, seed) for seed in range(2)]


@pytest.fixture(scope="module")
def engine(tiny_model):
    engine = Engine(tiny_model, num_blocks=64, enable_lora=True, max_loras=2, max_lora_rank=8)
    yield engine
    engine.close()


@pytest.fixture
def gateway(engine, folders, tmp_path):
    """With the first adapter as `sql`."""
    allowed = [Path(folders[0]).parent, tmp_path]
    with (
        engine.gateway(admin_key="admin", allowed_model_dirs=allowed) as gateway,
        Client(gateway.address, api_key="admin") as client,
    ):
        gateway.admin = client
        client.load_lora_adapter("sql", folders[0])
        yield gateway
        for adapter in client.model_info().adapters:
            client.unload_lora_adapter(adapter.name)


def post(gateway, route, headers=ADMIN, **body):
    return httpx.post(
        f"{gateway.url}/v1/{route}_lora_adapter", json=body, headers=headers, timeout=60
    )


def test_every_dialect_picks_an_adapter_by_model_and_names_it(gateway, folders, tiny_model):
    messages, client = [{"role": "user", "content": "Hi"}], gateway.client()
    (plain,), (tuned,) = (gateway.admin.chat(messages, GREEDY, model=m) for m in ("tiny", "sql"))
    assert_greedy(tiny_model, plain.prompt_token_ids, plain.outputs[0].token_ids)
    assert_greedy_with(folders[0], tuned.prompt_token_ids, tuned.outputs[0].token_ids)
    text, asked = tuned.outputs[0].text, {"model": "sql", "temperature": 0}
    assert text != plain.outputs[0].text
    assert text == "".join(
        each.text for each in gateway.admin.stream(messages, GREEDY, model="sql")
    )

    chat = client.chat.completions.create(messages=messages, max_tokens=4, **asked)
    completion = client.completions.create(prompt=tuned.prompt_token_ids, max_tokens=4, **asked)
    response = client.responses.create(input="Hi", max_output_tokens=4, **asked)
    body = {"messages": messages, "max_tokens": 4, **asked}
    message = httpx.post(f"{gateway.url}/v1/messages", json=body, timeout=60).json()
    assert {chat.model, completion.model, response.model, message["model"]} == {"sql"}
    texts = chat.choices[0].message.content, completion.choices[0].text, response.output_text
    assert {each.strip() for each in (*texts, message["content"][0]["text"])} == {text.strip()}


def test_adapters_are_loaded_listed_and_unloaded_over_http(gateway, folders):
    client = gateway.client()
    assert post(gateway, "load", lora_name="acme/a b", lora_path=folders[1]).status_code == 200
    listed = {card.id: getattr(card, "parent", None) for card in client.models.list()}
    assert listed == {"tiny": None, "sql": "tiny", "acme/a b": "tiny"}
    assert client.models.retrieve("sql").id == "sql"
    assert [post(gateway, "unload", lora_name="sql").status_code for _ in "ab"] == [200, 404]
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="sql", prompt="Hi")
    with pytest.raises(InvalidRequestError, match=r"^model: 'sql' is not served"):
        gateway.admin.generate("Hi", model="sql")


def test_the_cache_follows_an_adapters_content_and_not_its_name(gateway, folders, tmp_path):
    def cached(name, folder):
        (result,) = gateway.admin.generate(TEXT, GREEDY, model=name)
        assert_greedy_with(folder, result.prompt_token_ids, result.outputs[0].token_ids)
        return result.cache_report.num_cached_tokens

    gateway.admin.generate(TEXT, GREEDY)
    assert [cached("sql", folders[0]) for _ in "ab"] == [0, 16]
    gateway.admin.load_lora_adapter("sql", folders[1], load_inplace=True)
    gateway.admin.load_lora_adapter("copy", shutil.copytree(folders[0], tmp_path / "copy"))
    shutil.rmtree(tmp_path / "copy")
    assert (cached("sql", folders[1]), cached("copy", folders[0])) == (0, 16)


def test_a_load_is_refused_with_its_cause(gateway, folders, tmp_path, tiny_model):
    edit_settings(dora := str(shutil.copytree(folders[0], tmp_path / "dora")), use_dora=True)
    good = {"lora_name": "new", "lora_path": folders[1]}
    for changes, cause in [
        ({"lora_path": dora}, "DoRA"),
        ({"lora_path": tiny_model}, "--allowed-model-dirs"),
        ({"lora_path": None}, "lora_path: must be a string"),
        ({"lora_name": "sql"}, "load_inplace"),
        ({"lora_name": "tiny"}, "the model's own name"),
        ({"lora_name": "a\nb"}, "printable"),
        ({"lora_pth": "x"}, "lora_pth: there is no such parameter"),
    ]:
        answer = post(gateway, "load", **good | changes)
        assert answer.status_code == 400 and cause in answer.json()["error"]["message"]
    assert post(gateway, "load", lora_name="x" * 70_000).status_code == 413
    assert post(gateway, "load", {}, **good).status_code == 401
    assert post(gateway, "unload", {}, lora_name="sql").status_code == 401
    assert [each.name for each in gateway.admin.model_info().adapters] == ["sql"]


def test_a_load_needs_an_admin_key_and_lora_to_be_on(engine, folders):
    allowed = {"allowed_model_dirs": [folders[0]]}
    with (
        engine.gateway(**allowed) as keyless,
        Client(keyless.address) as client,
        pytest.raises(AuthenticationError, match="--admin-key"),
    ):
        client.load_lora_adapter("sql", folders[0])
    with engine.gateway(ScriptedBackend(), admin_key="admin", **allowed) as off:
        assert "--enable-lora" in post(off, "load", lora_name="a", lora_path=folders[0]).text


def test_a_batch_picks_adapters_by_line_and_resumes_only_with_the_same(gateway, folders, tmp_path):
    models = ["sql", "tiny", None, "sql", "other"]
    lines = [{"prompt": TEXT, "temperature": 0, "max_tokens": 4, "model": each} for each in models]
    job = Job(tmp_path, address=gateway.address).write(lines)
    job.run()
    bodies = [record["response"]["body"] for record in job.records()[:4]]
    assert [body["model"] for body in bodies] == ["sql", "tiny", "tiny", "sql"]
    for body in bodies:
        (expected,) = gateway.admin.generate(TEXT, GREEDY, model=body["model"])
        assert body["choices"][0]["text"] == expected.outputs[0].text
    assert "'other' is not served" in str(job.records()[4])

    gateway.admin.load_lora_adapter("unused", folders[1])
    job.run()
    gateway.admin.load_lora_adapter("sql", folders[1], load_inplace=True)
    with pytest.raises(ConfigError, match="with other adapters"):
        job.run()

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from support.adapters import adapter_folder
from support.families import write_family
from support.mock_hub import COMMIT, MODEL, MockHub
from warmfleet.core.errors import ModelError
from warmfleet.core.options import EngineOptions
from warmfleet.models import checkpoint_of, fetch_weights, fingerprint, open_checkpoint
from warmfleet.models import hub as downloads
from warmfleet.models.lora import read_adapter


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    write_family(folder, "llama-3", max_shard_size="80KB")
    (folder / "consolidated.safetensors").write_bytes(b"the same weights for another program")
    return folder


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    server = MockHub(folder)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    server.stop()


def test_opening_resolves_the_commit_and_fetches_no_weights(hub):
    checkpoint = open_checkpoint(MODEL)
    assert (checkpoint.name, checkpoint.revision) == (MODEL, COMMIT)
    assert "config.json" in hub.downloads
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_workers_that_start_together_download_each_shard_once(hub, folder):
    checkpoint = open_checkpoint(MODEL)
    hub.downloads.clear()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(fetch_weights, [checkpoint] * 3))
    shards = sorted(path.name for path in folder.glob("model-*.safetensors"))
    assert len(shards) > 1
    assert sorted(hub.downloads) == shards


def test_the_hub_copy_and_a_folder_copy_have_one_fingerprint(hub, folder):
    assert fingerprint(open_checkpoint(MODEL)) == fingerprint(open_checkpoint(str(folder)))


def test_download_dir_takes_the_place_of_the_hubs_cache(hub, tmp_path, tmp_path_factory):
    options = EngineOptions(model=MODEL, download_dir=tmp_path_factory.mktemp("models"))
    checkpoint = checkpoint_of(options)
    assert checkpoint.folder.is_relative_to(options.download_dir)
    assert fetch_weights(checkpoint)
    assert not list(tmp_path.iterdir())
    hub.status = 503
    assert fingerprint(checkpoint_of(options)) == fingerprint(checkpoint)


def test_a_cached_commit_opens_without_a_request(hub):
    fetch_weights(open_checkpoint(MODEL))
    hub.requests.clear()
    assert fetch_weights(open_checkpoint(MODEL, COMMIT))
    assert hub.requests == []


@pytest.mark.parametrize("trouble", ["offline", "down", "silent", "failing"])
def test_a_cached_model_opens_without_the_hub(hub, monkeypatch, trouble):
    expected = fingerprint(open_checkpoint(MODEL))
    hub.requests.clear()
    monkeypatch.setattr(downloads, "_PROBE_TIMEOUT_S", 0.1)
    {
        "offline": lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True),
        "down": hub.stop,
        "silent": hub.answering.clear,
        "failing": lambda: setattr(hub, "status", 500),
    }[trouble]()
    assert fingerprint(open_checkpoint(MODEL)) == expected
    assert trouble != "offline" or hub.requests == []


@pytest.mark.parametrize("revision", [None, COMMIT])
@pytest.mark.parametrize("has_listing", [True, False])
def test_a_cached_copy_that_lacks_a_file_needs_the_hub(hub, revision, has_listing):
    if has_listing:
        huggingface_hub.snapshot_download(MODEL, allow_patterns="config.json")
    else:
        huggingface_hub.hf_hub_download(MODEL, "config.json")
    hub.status = 503
    with pytest.raises(ModelError, match="status 503"):
        open_checkpoint(MODEL, revision)
    hub.status = 200
    assert (open_checkpoint(MODEL, revision).folder / "generation_config.json").exists()


def test_a_copy_that_a_failing_hub_leaves_partial_is_refused(hub, monkeypatch):
    huggingface_hub.hf_hub_download(MODEL, "config.json")
    hub.status = 503
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: None)  # It answered once.
    with pytest.raises(ModelError, match=r"lacks generation_config\.json"):
        open_checkpoint(MODEL)


def test_a_copy_that_was_cached_file_by_file_opens_without_the_hub(hub):
    for name in ["config.json", "generation_config.json"]:
        huggingface_hub.hf_hub_download(MODEL, name)
    with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
        huggingface_hub.hf_hub_download(MODEL, "tokenizer_config.json")
    hub.status = 503
    assert open_checkpoint(MODEL).revision == COMMIT


def test_a_single_weight_file_beats_a_stale_index(hub, tmp_path):
    single = Path(write_family(tmp_path / "single", "llama-3"))
    hub.files = {name: data for name, data in hub.files.items() if not name.startswith("model-")}
    hub.files["model.safetensors"] = (single / "model.safetensors").read_bytes()
    assert "model.safetensors.index.json" in hub.files
    assert fingerprint(open_checkpoint(MODEL)) == fingerprint(open_checkpoint(str(single)))


def test_further_chat_templates_are_downloaded(hub):
    name = "additional_chat_templates/tool_use.jinja"
    hub.files[name] = b"tools"
    assert (open_checkpoint(MODEL).folder / name).read_text() == "tools"


def test_nothing_is_reported_about_the_user(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    fetch_weights(open_checkpoint(MODEL))
    assert all(MODEL in path and "torch" not in agent for path, agent in hub.requests)


@pytest.mark.parametrize(
    ("model", "revision", "sentence"),
    [
        ("acme/tyny", None, "acme/tyny is neither a folder nor a model on the hub"),
        ("a/b/c", None, "neither a folder nor a valid name"),
        ("./models/tiny", None, "folder ./models/tiny does not exist"),
        (MODEL, "v9", "has no revision 'v9'"),
    ],
)
def test_a_wrong_name_gets_one_sentence(hub, model, revision, sentence):
    with pytest.raises(ModelError, match=sentence) as caught:
        open_checkpoint(model, revision)
    assert "\n" not in str(caught.value)


def test_a_gated_model_says_to_set_a_token(hub):
    hub.gated = True
    with pytest.raises(ModelError, match=r"is gated.*HF_TOKEN"):
        open_checkpoint(MODEL)


@pytest.mark.parametrize("silent", [False, True])
def test_an_unreachable_hub_is_not_blamed_on_the_name(hub, monkeypatch, silent):
    monkeypatch.setattr(downloads, "_PROBE_TIMEOUT_S", 0.01)
    hub.answering.clear() if silent else hub.stop()
    with pytest.raises(ModelError, match="the hub cannot be reached"):
        open_checkpoint(MODEL)


def test_offline_with_weights_not_cached_names_the_variable(hub, monkeypatch):
    checkpoint = open_checkpoint(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        fetch_weights(checkpoint)


def test_a_shard_that_the_hub_lacks_is_named(hub):
    shard = min(name for name in hub.files if name.startswith("model-"))
    del hub.files[shard]
    with pytest.raises(ModelError, match=f"lacks its weight file {shard}"):
        fetch_weights(open_checkpoint(MODEL))


def test_an_adapter_comes_from_the_hub_or_its_cache_and_only_as_safetensors(hub, folder):
    adapter = adapter_folder(str(folder))
    hub.files = {path.name: path.read_bytes() for path in Path(adapter).iterdir()}
    hub.files["adapter_model.bin"] = b"a pickle"
    with pytest.raises(ModelError, match=r"^Adapter acme/other is neither a folder nor"):
        read_adapter("acme/other", 8)
    expected = read_adapter(adapter, 8).digest
    assert read_adapter(MODEL, 8).digest == expected
    assert sorted(hub.downloads) == ["adapter_config.json", "adapter_model.safetensors"]
    hub.status = 503
    assert read_adapter(MODEL, 8).digest == expected

"""The config file's `tenants` and `models`, as `serve` reads and checks them."""

import json

import pytest

from warmfleet.core.config_file import OptionSources
from warmfleet.core.errors import ConfigError
from warmfleet.core.models_config import models_of
from warmfleet.core.options import AttachOptions, FleetOptions, GatewayOptions, ServeOptions
from warmfleet.gateway import processes
from warmfleet.gateway.access import Keyring

FILE = """\
max-model-len: 8k
tenants:
  search: &usual
    api-keys: [0123, "!sign"]
    requests-per-minute: 600
    tokens_per_minute: 500k
    cache-share: 0.25
  Müller & Co: {<<: *usual, api-keys: third, weight: 2}
models:
  coder: {model: Qwen/Qwen3-8B, data-parallel-size: 2, served-model-name: code}
  org/Small:
    model: ./small
    max_model_len: 512
    override-generation-config: {temperature: 0}
"""


@pytest.fixture
def read(tmp_path):
    def read(content, group=ServeOptions, **given):
        """Returns the options, the keyring and the models, after every check that `serve` makes."""
        path = tmp_path / "fleet.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        sources = OptionSources(group, path, given)
        options = sources.read()
        with sources.naming_lines():
            models = models_of(options) if group is ServeOptions else []
            return options, Keyring(options), models

    return read


def test_each_key_opens_its_tenant_whose_limits_are_as_written(read):
    options, keyring, _ = read(FILE)
    opened = [keyring.tenant(f"Bearer {key}") for key in ("0123", "!sign", "third")]
    assert opened == ["search", "search", "Müller & Co"]
    merged = options.tenants["Müller & Co"]
    assert (merged.requests_per_minute, merged.tokens_per_minute, merged.weight) == (
        600,
        500_000,
        2,
    )
    assert "0123" not in repr(options) + keyring.describe()
    assert read(FILE, AttachOptions)[0].tenants == options.tenants


def test_a_model_has_its_own_options_over_the_flags_and_the_top_level(read):
    coder, small = read(FILE, workers=3, name="prod")[2]
    assert (coder.fleet.workers, coder.fleet.max_model_len) == (2, 8000)
    assert (small.fleet.workers, small.fleet.max_model_len) == (3, 512)
    assert coder.prompts.served_names == ["coder", "code"]
    assert small.prompts.override_generation_config == {"temperature": 0}
    assert coder.fleet.name == "prod.coder"


def test_models_whose_names_no_fleet_can_have_still_get_a_fleet_each(read):
    names = ["a/b", "a-b", "a b", "x" * 200, "x" * 201]
    models = read(json.dumps({"model": "m", "models": {name: {} for name in names}}))[2]
    assert len({model.fleet.name for model in models}) == len(names)


@pytest.mark.parametrize(
    "saved",
    [
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("  ", "\t").encode(),
        ("---\n# ours\n" + FILE.replace("\n", "  \n\n")).encode(),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(read, saved):
    assert read(saved)[0] == read(FILE)[0]


TENANT = "tenants:\n  a:\n    api-keys: [hush]\n"
MODEL = "models:\n  a:\n    model: m\n"


@pytest.mark.parametrize(
    ("content", "line", "problem"),
    [
        ("dtype: auto\nworkers: 0", 2, "workers"),
        ("tenants:\nworkers: 1", 1, "indented lines"),
        ("tenants:\n  hush: a", 2, "must be followed by"),
        ("tenants:\n  a:\n    weight: 2", 2, "needs api-keys"),
        ("tenants:\n  a:\n    api-keys: []", 3, "a key is missing"),
        ("tenants:\n  a:\n    api-keys: ${hush}", 3, "names a variable"),
        ("tenants:\n  a:\n    api-keys: hush, hush2", 3, "with no space"),
        ("tenants:\n  a:\n    api-keys: *hush", 3, "in quotes"),
        ("tenants:\n  a: {api-keys: k, hush}", 2, "several keys as"),
        ("tenants:\n  admin: {api-keys: hush}", 2, "reserved"),
        (f"tenants:\n  {'ab' * 32}: {{api-keys: hush}}", 2, "1 to 63 printable"),
        (TENANT + "    hush: 1", 4, "unknown setting; there are"),
        (TENANT + "    request-per-minute: 1", 4, "did you mean 'requests-per-minute'"),
        (TENANT + "    requests-per-minute:", 4, "has no value"),
        (TENANT + "    tokens-per-minute: 500,000", 4, "valid integer"),
        (TENANT + "\tweight: 2\n    cache-share: 1", 5, "in place of the file's tabs"),
        (TENANT + "    weight: 0", 4, "weight"),
        (TENANT + "    cache-share: 25", 4, "less than or equal to 1"),
        (TENANT + "    cache-share: .6\n  b: {api-keys: k, cache-share: .6}", 1, "add up to 1.2"),
        (TENANT + "  a: {api-keys: k}", 4, "set twice"),
        (TENANT + "  b:\n    api-keys: hush", 5, "also given for the tenant 'a'"),
        (TENANT + "api-key: hush", 3, "also given for the top level"),
        (TENANT + "admin-key: hush", 4, "must differ"),
        ("tenants:\n" + "".join(f"  t{n}: {{}}\n" for n in range(1025)), 1, "at most 1024"),
        ("models:\n  a: {workers: 2}", 2, "needs `model`"),
        (MODEL + "    wrokers: 2", 4, "did you mean 'workers'"),
        (MODEL + "    workers: 0", 4, "Model 'a': Option workers"),
        (MODEL + "    api-key: hush", 4, "set it at the top level"),
        (MODEL + "    tenants: {}", 4, "must not be indented"),
        (MODEL + "  b: {model: m, served-model-name: a}", 4, "Two models have the name 'a'"),
        (MODEL + "served-model-name: b", 4, "belongs under one"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_mistake_is_named_with_its_line_and_shows_no_key(read, content, line, problem):
    with pytest.raises(ConfigError, match=f"fleet.yaml, line {line}[:,] .*{problem}") as caught:
        read(content)
    assert "hush" not in str(caught.value).partition("fleet.yaml")[2]


@pytest.mark.parametrize(
    ("fleets", "num_cores", "gateway", "expected"),
    [
        ([{"workers": 8}], 2, {}, 1),
        ([{"workers": 1}], 128, {}, 1),
        ([{"workers": 8}], 128, {}, 4),
        ([{"workers": 8}], 8, {}, 2),
        ([{"workers": 2, "max_workers": 12}], 128, {}, 6),
        ([{"workers": 3}, {"workers": 3}], 128, {}, 3),
        ([{"workers": 8, "device": "cpu"}], 128, {}, 1),
        ([{"workers": 8}], 128, {"seed": 0}, 1),
    ],
)
def test_gateway_processes_follow_the_workers_as_far_as_the_cores_allow(
    fleets, num_cores, gateway, expected, monkeypatch
):
    monkeypatch.setattr(processes.sys, "platform", "linux")
    options = [FleetOptions.parse(each) for each in fleets]
    assert processes.choose_count(options, GatewayOptions(**gateway), num_cores) == expected


def test_a_tenants_settings_can_be_written_out_and_read_back():
    """A detached gateway stores them so, with null for each limit that is not set."""
    options = ServeOptions.parse({"tenants": {"a": {"api-keys": "key", "tokens-per-minute": "5k"}}})
    assert ServeOptions.parse(options.model_dump(include={"tenants"})) == options

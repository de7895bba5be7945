"""vLLM's options mean the same as a flag, a variable, a config key and a keyword of `LLM`."""

import json
import logging

import pytest

from support.options import parse
from warmfleet.cli.options import variable_of
from warmfleet.core.errors import ConfigError
from warmfleet.core.options import MOST_LOGPROBS, FleetOptions, ServeOptions, flag_of
from warmfleet.llm.keywords import read_options


@pytest.fixture
def config(tmp_path):
    def write(text):
        path = tmp_path / "fleet.yaml"
        path.write_text(text)
        return path

    return write


def each_way(name, value, config):
    """Four functions, each of which gives the option in another way and returns the options."""
    word = value if isinstance(value, str) else json.dumps(value)
    flags = [flag_of(name)] if value is True else [flag_of(name), word]
    keyword = [value] if name == "allowed_media_domains" else value
    return [
        lambda: parse(*flags),
        lambda: parse(env={variable_of(name): word}),
        lambda: parse("--config", config(f"{name}: {word}")),
        lambda: read_options("acme/big", {name: keyword}),
    ]


@pytest.mark.parametrize(
    ("name", "value", "field", "expected"),
    [
        ("data_parallel_size", 3, "workers", 3),
        ("runner", "generate", "runner", "generate"),
        ("max_logprobs", 100, "logprobs_limit", 100),
        ("max_logprobs", -1, "logprobs_limit", MOST_LOGPROBS),
        ("max_logprobs", 150_000, "logprobs_limit", MOST_LOGPROBS),
        ("long_prefill_token_threshold", "2K", "long_prefill_token_threshold", 2048),
        ("generation_config", "vllm", "generation_config", "vllm"),
        (
            "speculative_config",
            {"model": "ngram", "num_speculative_tokens": 4},
            "max_draft_tokens",
            4,
        ),
        ("limit_mm_per_prompt", {"image": 0, "video": 0}, "max_images", 0),
        ("limit_mm_per_prompt", {"image": {"count": 5, "width": 512}}, "max_images", 5),
        ("allowed_media_domains", "Images.example", "allowed_media_domains", ["images.example"]),
    ],
)
def test_a_value_means_the_same_in_every_way(name, value, field, expected, config):
    for read in each_way(name, value, config):
        assert getattr(read(), field) == expected


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("speculative_config", {"method": "medusa", "model": "acme/head"}, "'medusa'.*no draft"),
        ("speculative_config", {"method": "eagle3"}, "needs the head's model"),
        ("speculative_config", {"method": "glm4_moe_mtp", "model": "acme/head"}, "takes no model"),
        ("speculative_config", {"model": "acme/Small", "revision": "v2"}, "'acme/Small'.*no draft"),
        ("speculative_config", {"method": "ngram", "quantization": "fp8"}, "'quantization' is not"),
        ("speculative_config", {"num_speculative_tokens": 3}, "needs a method"),
        ("speculative_config", {"method": "ngram", "num_speculative_tokens": 0}, "tokens: .* 1"),
        ("limit_mm_per_prompt", {"image": 2, "video": 1}, "'video' is not implemented"),
        ("limit_mm_per_prompt", {"image": -1}, "count of 0 or more"),
        ("allowed_media_domains", "images.example:8080", "not a host"),
    ],
)
def test_what_is_not_built_is_refused_by_name_with_the_cause(name, value, cause, config):
    for read in each_way(name, value, config):
        with pytest.raises(ConfigError, match=f"Option {name}.*{cause}"):
            read()


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ({"model": "[ngram]"}, "ngram"),
        ({"method": "qwen3_next_mtp"}, "mtp"),
        ({"model": "acme/EAGLE3-Big"}, "eagle3"),
        ({"method": "eagle3", "model": "acme/head"}, "eagle3"),
    ],
)
def test_the_source_of_drafts_is_read_as_in_vllm(keys, kind):
    assert parse("-sc", json.dumps(keys)).speculative_config.kind == kind


def test_an_object_may_be_given_key_by_key():
    line = (
        'acme/big -dp 2 -sc {"method":"ngram"} --speculative_config.num_speculative_tokens=3 '
        "--default-chat-template-kwargs.enable_thinking false "
        "--default-chat-template-kwargs.style.tone dry"
    )
    options = parse(*line.split())
    assert (options.model, options.workers, options.max_draft_tokens) == ("acme/big", 2, 3)
    expected = {"enable_thinking": False, "style": {"tone": "dry"}}
    assert options.default_chat_template_kwargs == expected
    assert FleetOptions.part_of(options).max_draft_tokens == 3


def test_an_object_in_a_config_file_has_yamls_types(config):
    text = """
default-chat-template-kwargs:
  enable_thinking: no
  quoted: "false"
  date_string: 2026-01-02
  levels: [1, 0.5, null, high]
"""
    assert parse("--config", config(text)).default_chat_template_kwargs == {
        "enable_thinking": False,
        "quoted": "false",
        "date_string": "2026-01-02",
        "levels": [1, 0.5, None, "high"],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("override-generation-config: hot", "override_generation_config: must be a JSON object"),
        ("override-generation-config: {top_k: 1, top_k: 2}", "'top_k' is set twice"),
        ("default-chat-template-kwargs: &a {again: *a}", "cannot use a YAML alias"),
        ("allowed-origins: app.example", "neither \\* nor an origin"),
        ("allowed-origins: https://app.example/chat", "neither \\* nor an origin"),
        ("root-path: /a?b", "root_path: must be the path of a URL"),
        ("speculation: 'off'\nspeculative-config: {method: ngram}", "speculation is off"),
    ],
)
def test_a_wrong_value_is_named(text, message, config):
    with pytest.raises(ConfigError, match=message):
        parse("--config", config(text))


def test_folders_are_made_absolute_for_the_fleets_processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = parse("--generation-config", "tuned", "--download-dir", "models")
    assert options.generation_config == str(tmp_path / "tuned")
    assert options.download_dir == tmp_path / "models"


def test_vllms_default_of_one_replica_does_not_undo_workers():
    assert read_options("acme/big", {"workers": 2, "data_parallel_size": 1}).workers == 2


def test_what_is_not_needed_is_accepted_with_the_reason(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("warmfleet"), "propagate", True)
    lookup = {"method": "ngram", "prompt_lookup_max": 4}
    ServeOptions(speculative_config=lookup).warn()
    (speculation,) = caplog.messages
    assert "needs no prompt_lookup_min or prompt_lookup_max" in speculation

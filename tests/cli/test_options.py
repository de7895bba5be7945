"""Each option is a flag, a variable and a config key."""

import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import SecretStr

from support.options import parse
from warmfleet.cli.options import variable_of
from warmfleet.core.config_file import read_config
from warmfleet.core.errors import ConfigError
from warmfleet.core.options import AttachOptions, ServeOptions, flag_of

WORDS = {
    "device": "cpu",
    "dtype": "float16",
    "eviction": "lru",
    "routing": "round-robin",
    "log_level": "error",
    "gpu_memory_utilization": "0.5",
    "enable_prefix_caching": "false",
    "enforce_eager": "true",
    "kv_cache_dtype": "fp8",
    "speculation": "off",
    "enable_lora": "true",
    "lora_modules": "sql=acme/sql",
    "model_impl": "transformers",
    "internal_tls": "true",
    "enable_auto_tool_choice": "true",
    "trust_remote_code": "true",
    "runner": "generate",
    "scheduling_policy": "fcfs",
    "speculative_config": '{"method": "ngram", "num_speculative_tokens": 3}',
    "default_chat_template_kwargs": '{"enable_thinking": false, "style": {"words": [1, "2"]}}',
    "override_generation_config": '{"temperature": 0.5, "max_new_tokens": 9}',
    "limit_mm_per_prompt": '{"image": 0}',
    "allowed_origins": '["https://a.example", "http://localhost:3000"]',
    "enable_request_id_headers": "true",
    "exact": "true",
    "tenants": '{"search": {"api-keys": ["key"]}}',
    "models": '{"coder": {"model": "acme/coder"}}',
    "otlp_traces_endpoint": "grpc://localhost:4317",
    "enable_expert_parallel": "true",
}
CLEAN = "version: 1\nworkers: 3\nserved-model-name: café\napi_key: [a, b]\n"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "fleet.yaml"

    def write(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize("name", sorted(ServeOptions.model_fields))
def test_an_option_can_be_given_in_each_of_three_ways(name, config):
    word, flag = WORDS.get(name, "7"), flag_of(name)
    flags = {"true": [flag], "false": [f"--no-{flag[2:]}"]}.get(word, [flag, word])
    by_flag = parse(*flags)
    assert getattr(by_flag, name) != getattr(ServeOptions(), name)
    assert parse(env={variable_of(name): word}) == by_flag
    assert parse("--config", config(f"{flag[2:]}: {word}")) == by_flag


def test_a_line_written_for_vllm_means_the_same(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("warmfleet"), "propagate", True)
    line = (
        "acme/big --port 8001 -tp 2 --dtype half --max_model_len=8k --served-model-name a b "
        "--api-key k1 k2 --enable-auto-tool-choice --tool-call-parser hermes --swap-space 4 "
        "--reasoning-parser qwen3 --trust-remote-code --disable-log-requests"
    )
    assert parse(*line.split()) == ServeOptions(
        model="acme/big",
        http_port=8001,
        tensor_parallel_size=2,
        dtype="float16",
        max_model_len=8000,
        served_model_name=["a", "b"],
        api_key=["k1", "k2"],
        enable_auto_tool_choice=True,
        tool_call_parser="hermes",
        reasoning_parser="qwen3",
        trust_remote_code=True,
    )
    warned = [message.split()[0] for message in caplog.messages]
    assert warned == ["--swap-space", "--disable-log-requests", "--trust-remote-code"]


@pytest.mark.parametrize(
    ("line", "model", "names"),
    [
        ("--served-model-name a acme/big", "acme/big", ["a"]),
        ("--port 1 --served-model-name a --served-model-name b acme/big", "acme/big", ["a", "b"]),
        ("--served-model-name a b --model acme/big", "acme/big", ["a", "b"]),
        ("--served-model-name a b --port 1 acme/big", "acme/big", ["a", "b"]),
        ("--enforce-eager acme/big --served-model-name=a b", "acme/big", ["a", "b"]),
        ("--served-model-name --swap_space -- acme/big", "acme/big", ["--swap_space"]),
    ],
)
def test_a_word_after_a_name_is_another_name_unless_the_model_needs_it(line, model, names):
    options = parse(*line.split())
    assert (options.model, options.served_names) == (model, names)


def test_vllms_names_are_variables_and_config_keys_too(config):
    options = parse("--config", config("port: 9\nserved-model-name: [a, b]\nmax-model-len: 1.5K"))
    assert (options.http_port, options.served_names, options.max_model_len) == (9, ["a", "b"], 1536)
    env = {"WARMFLEET_PORT": "9", "WARMFLEET_SERVED_MODEL_NAME": "a b"}
    assert parse(env=env) == ServeOptions(http_port=9, served_model_name="a b")
    assert parse(env={"WARMFLEET_PORT": "tcp://warmfleet:9"}) == ServeOptions()
    assert parse("--max-model-len", "auto") == ServeOptions()


def test_a_flag_beats_a_variable_which_beats_the_file(config):
    path = config("workers: 2\nmax_num_seqs: 2\nblock_size: 2")
    env = {"WARMFLEET_WORKERS": "3", "WARMFLEET_MAX_NUM_SEQS": "3"}
    options = parse("--config", path, "--workers", 4, env=env)
    assert (options.workers, options.max_num_seqs, options.block_size) == (4, 3, 2)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.rstrip(),
        CLEAN.replace("version: 1\n", "# a comment\nrevision:\n"),
        '{"workers": 3, "served_model_name": "caf\\u00e9", "api-key": ["a", "b"]}',
        '{\n\t"workers": 3,\n\t"served_model_name": "café",\n\t"api-key": ["a", "b"]\n}',
        CLEAN.replace(": ", ":\t").replace("\n", " \t\n"),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(content, config):
    expected = ServeOptions(workers=3, served_model_name="café", api_key=["a", "b"])
    assert parse("--config", config(content)) == expected


def test_text_that_looks_like_a_number_stays_text(config):
    options = parse("--config", config("api-key: 0123\nrevision: 1e5\nname: no"))
    assert (options.api_key, options.revision, options.name) == ([SecretStr("0123")], "1e5", "no")


def test_an_emoji_that_json_escaped_is_the_emoji(config):
    path = config(json.dumps({"served_model_name": "llama 🦙"}))
    assert parse("--config", path).served_model_name == "llama 🦙"


KEYS = ["api-key", "shared-api-key", "admin-key"]
NO_KEYS = ["", "~", "null", "[]", "[a, ~]", "\n- a\n-", "''", "' '", "!9fKx2pQ", "&abc", "#Zr81mW"]


@pytest.mark.parametrize("name", KEYS)
def test_a_key_setting_without_a_key_is_refused_by_name(name, config):
    message = name.replace("-", ".") + " is set, but a key is missing"
    for value in NO_KEYS:
        with pytest.raises(ConfigError, match=f"fleet.yaml.*{message}"):
            parse("--config", config(f"{name}: {value}\nworkers: 2"))
    for value in ["", " "]:
        with pytest.raises(ConfigError, match=message):
            parse(f"--{name}", value)
        variable = variable_of(name.replace("-", "_"))
        with pytest.raises(ConfigError, match=f"{variable} is set, but a key is missing"):
            parse(env={variable: value})


def test_a_key_in_quotes_may_start_with_any_character(config):
    options = parse("--config", config("api-key: ['!9f', '&a', 'null']\nadmin-key: '#Z'"))
    assert options == ServeOptions(api_key=["!9f", "&a", "null"], admin_key="#Z")


@pytest.mark.parametrize("name", KEYS)
@pytest.mark.parametrize("text", ["${SEARCH_KEY}", "$SEARCH_KEY", "$(pass)", "'${A:-b}'"])
def test_the_name_of_a_variable_never_becomes_a_key(name, text, config):
    with pytest.raises(ConfigError, match=f"line 1: {name} names a variable"):
        parse("--config", config(f"{name}: {text}"))


def test_a_variable_in_another_option_stays_text_with_a_warning(config, caplog):
    path = config("revision: $TAG\napi-key: $2b$x")
    assert parse("--config", path) == ServeOptions(revision="$TAG", api_key=["$2b$x"])
    expected = f"{path}, line 1: variables are not expanded, so revision is that text."
    assert caplog.messages == [expected]


def test_one_file_serves_several_commands(config):
    assert read_config(config("workers: 3\nhttp-port: 9"), AttachOptions) == {"http_port": "9"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("wrokers: 2", "no option 'wrokers'; did you mean 'workers'"),
        ("workers: many", "Option workers: input should be a valid integer"),
        ("max-model-len: 8q", "Option max_model_len: input should be a valid integer"),
        ("port: 1\nhttp-port: 2", "line 2: 'http_port' is set twice"),
        ("workers: 0", "Option workers: input should be greater"),
        ("host-cache-gb: .nan", "Option host_cache_gb"),
        ("workers: 1\nworkers: 2", "line 2: 'workers' is set twice"),
        ("engine:\n  workers: 2", "line 1: .* cannot be nested"),
        ("workers: [1", "line 1, is not valid YAML"),
        ('{"revision": "\\ud83e"}', "line 1: .* half a character"),
        ("- workers", "option: value"),
        ("version: 2", "format version 2"),
        pytest.param("#" * 2**21, "larger than", id="huge"),
        pytest.param("a: " + "[" * 5000, "not valid YAML", id="deep"),
    ],
)
def test_a_wrong_file_is_named_with_its_mistake(content, message, config):
    with pytest.raises(ConfigError, match=f"fleet.yaml.*{message}"):
        read_config(config(content), ServeOptions)


PIECES = [*ServeOptions.model_fields, *"\n\n\n:-[]{},&*!|>'\"#%@ \t", ": ", ": ", "\\U0", "version"]


@given(
    st.binary(max_size=40) | st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join)
)
def test_no_file_gives_anything_but_options_or_a_config_error(config, content):
    try:
        values = read_config(config(content), ServeOptions)
    except ConfigError as error:
        assert "fleet.yaml" in str(error)
    else:
        assert values.keys() <= ServeOptions.model_fields.keys()

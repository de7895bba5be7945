"""Reading a model's generation config, with the operator's options."""

import json
import shutil

import pytest
import transformers

from support.families import edit_config, family_folder
from warmfleet.core.errors import ConfigError, ModelError
from warmfleet.core.options import ServeOptions
from warmfleet.models import checkpoint_of, open_checkpoint
from warmfleet.models.generation import (
    NEUTRAL_VALUES,
    WITHOUT_EFFECT,
    GenerationSettings,
    known_generation_keys,
    read_generation_config,
)

HONOURED = {
    "do_sample": False,
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.5,
    "min_p": 0.5,
    "repetition_penalty": 1.5,
    "max_new_tokens": 5,
    "min_new_tokens": 5,
    "min_length": 5,
    "eos_token_id": 5,
    "stop_strings": ["END"],
    "suppress_tokens": [5],
    "begin_suppress_tokens": [5],
    "bad_words_ids": [[5, 6]],
}


def read(keys, *options):
    return read_generation_config("m", keys, 100, *options)


@pytest.fixture
def folder(tmp_path):
    shutil.copy(f"{family_folder('llama-3')}/config.json", tmp_path)
    return tmp_path


def test_every_key_of_transformers_is_used_refused_by_name_or_listed():
    listed = {key for keys in WITHOUT_EFFECT.values() for key in keys}
    for key in vars(transformers.GenerationConfig()).keys() - listed - {"_commit_hash"}:
        if key in HONOURED:
            assert read({key: HONOURED[key]}) != GenerationSettings(), key
        else:
            with pytest.raises(ModelError, match=f"sets {key} to 2.*--override-generation-config"):
                read({key: 2})


def test_no_key_has_two_fates():
    keys = list(known_generation_keys())
    assert len(keys) == len(set(keys))


def test_values_that_ask_for_nothing_are_accepted():
    assert read(transformers.GenerationConfig().to_dict()) == GenerationSettings()
    neutral = {key: values[0] for key, values in NEUTRAL_VALUES.items() if values}
    assert read(neutral | {"a_tool_of_the_publisher": 1}) == GenerationSettings()


@pytest.mark.parametrize(
    "keys", [{"suppress_tokens": "all"}, {"bad_words_ids": [[]]}, {"top_p": 2}, {"top_k": 0.5}]
)
def test_a_value_that_is_not_valid_is_refused_by_name(keys):
    with pytest.raises(ModelError, match=f"no valid {next(iter(keys))}"):
        read(keys)
    with pytest.raises(ConfigError, match=f"override_generation_config .* {next(iter(keys))}"):
        read({}, "auto", keys)


def test_overrides_beat_the_file_and_can_lift_a_refusal():
    stated = {"do_sample": False, "top_k": 5, "num_beams": 4, "suppress_tokens": [5]}
    settings = read(stated, "auto", {"temperature": 0.7, "num_beams": None})
    assert settings == GenerationSettings({"temperature": 0.7, "top_k": 5}, suppressed=(5,))
    with pytest.raises(ConfigError, match="has the key 'temprature'"):
        read({}, "auto", {"temprature": 1})


def test_another_source_takes_the_place_of_the_file(tmp_path):
    stated = {"top_k": 5, "num_beams": 4}
    assert read(stated, "vllm") == GenerationSettings()
    with pytest.raises(ConfigError, match=r"generation_config is .* a folder with"):
        read(stated, str(tmp_path))
    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5}')
    assert read(stated, str(tmp_path)).defaults == {"top_p": 0.5}


def test_only_the_operators_max_new_tokens_limits_every_request():
    length = {"max_new_tokens": 9}
    assert read(length) == GenerationSettings(default_max_tokens=9)
    assert read({}, "auto", length).max_tokens_limit == 9


def test_config_json_stands_in_for_a_missing_file(folder):
    edit_config(folder, suppress_tokens=[5], temperature=0.5, do_sample=False, top_k=50)
    expected = GenerationSettings({"temperature": 0.5}, suppressed=(5,))
    assert open_checkpoint(str(folder)).generation_settings() == expected
    (folder / "generation_config.json").write_text("{}")
    assert open_checkpoint(str(folder)).generation_settings() == GenerationSettings()


def test_a_refusal_needs_no_weights(folder):
    (folder / "generation_config.json").write_text(json.dumps({"no_repeat_ngram_size": 3}))
    with pytest.raises(ModelError, match="no_repeat_ngram_size"):
        checkpoint_of(ServeOptions(model=str(folder)))
    unset = {"no_repeat_ngram_size": None}
    assert checkpoint_of(ServeOptions(model=str(folder), override_generation_config=unset))

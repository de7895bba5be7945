"""Rotary settings and windows, however a config spells them, and the names of stored blocks."""

import json
import math
import shutil

import pytest

from support.families import FAMILIES, SHAPE, edit_config, family_folder
from support.stepping import assert_scores_like_transformers, random_prompts
from support.torch_runners import plain_runner
from warmfleet.core.errors import ModelError
from warmfleet.models.registry import parse_config

FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA_3 = FAMILIES["llama-3.1"][2]["rope_scaling"]
BY_LAYER = {
    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    SLIDING: {"rope_type": "default", "rope_theta": 50.0},
}
GEMMA_4 = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}


def parse(keys, impl="auto"):
    return parse_config("m", {"model_type": "llama", **SHAPE, **keys}, impl)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama-3.1", {"original_max_position_embeddings": 16}),
        ("yarn", {"original_max_position_embeddings": 16}),
        ("gemma-3", {"rope_scaling": YARN, "original_max_position_embeddings": 16}),
        ("gemma-4", {"rope_scaling": BY_LAYER}),
        ("gemma-2", {"sliding_window_pattern": 1}),
        ("mixtral", {"sliding_window": 8, "layer_types": [FULL, SLIDING]}),
        ("llama-3", {"sliding_window": 8, "layer_types": [FULL, SLIDING]}),
    ],
)
def test_a_key_has_the_effect_that_it_has_in_transformers(tmp_path, name, keys):
    shutil.copytree(family_folder(name), tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, **keys)
    runner = plain_runner(str(tmp_path))
    assert_scores_like_transformers(runner, tmp_path, random_prompts(40), sizes=[40])


# Each config as it is written, and one that says the same in the one way that every reader knows.
SAME = {
    "a scaling beside a theta": (
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}, "rope_scaling": YARN},
        {"rope_parameters": YARN | {"rope_theta": 5e5}},
    ),
    "a scaling beside a partial rotation": (
        {"rope_parameters": {"partial_rotary_factor": 0.5}, "rope_scaling": YARN},
        {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}},
    ),
    "attn_factor": (
        {"rope_scaling": YARN | {"attn_factor": 0.5}},
        {"rope_scaling": YARN | {"attention_factor": 0.5 * (1 + 0.1 * math.log(4))}},
    ),
}


@pytest.mark.parametrize("case", SAME)
def test_a_setting_that_transformers_would_drop_is_kept(case):
    written, plain = SAME[case]
    assert parse(written).layers == parse(plain).layers != parse({"rope_scaling": YARN}).layers


@pytest.mark.parametrize("case", ["a scaling beside a theta", "attn_factor"])
def test_transformers_own_modules_are_given_that_setting_too(case):
    written, plain = (parse(keys, "transformers").family.parts()[1] for keys in SAME[case])
    assert written.rope_parameters == plain.rope_parameters


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, "extrapolation_factor"),
        ({"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_scaling": YARN | {"attn_factor": 0.5, "attention_factor": 2}}, "attn_factor"),
        ({"rope_scaling": LLAMA_3 | {"attn_factor": 0.5}}, "attn_factor"),
        ({"rope_scaling": LLAMA_3 | {"attention_factor": 0.5}}, "attention_factor"),
        ({"rope_scaling": {"factor": 4.0}}, "factor of its default"),
        ({"rope_scaling": {"rope_type": "default", "type": "linear"}}, "rope_type"),
        (GEMMA_4 | {"rope_scaling": YARN}, "rope_scaling"),
        (GEMMA_4 | {"rope_parameters": YARN}, "rope_parameters"),
        (GEMMA_4 | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "gemma3_text", "rope_parameters": YARN}, "rope_parameters"),
        ({"model_type": "qwen3_vl", "text_config": SHAPE, "rope_scaling": YARN}, "beside text_c"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused_by_name(keys, named):
    with pytest.raises(ModelError, match=named):
        parse(keys)


def described_as_written(keys):
    """Returns the words under which earlier releases stored its blocks: its keys, untouched."""
    family = type(parse(keys).family)
    return family.model_validate(SHAPE | keys).describe()


@pytest.mark.parametrize(
    "keys",
    [
        *(written for written, _ in SAME.values()),
        {"rope_scaling": YARN, "original_max_position_embeddings": 16},
        GEMMA_4 | {"rope_scaling": BY_LAYER},
        {"model_type": "gemma2", "sliding_window_pattern": 1},
        {"model_type": "mixtral", "sliding_window": 8, "layer_types": [FULL, SLIDING]},
        {"model_type": "qwen3_vl", "use_sliding_window": True, "max_window_layers": 0},
    ],
    ids=json.dumps,
)
def test_blocks_that_were_computed_without_a_key_are_not_found_again(keys):
    assert parse(keys).family.describe() != described_as_written(keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_scaling": YARN | {"attn_factor": 1.0}, "original_max_position_embeddings": 256},
        {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 1e4}},
        {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 5e5}, "rope_theta": 5e5},
        {"model_type": "phi3", "original_max_position_embeddings": 16},
        GEMMA_4 | {"rope_scaling": BY_LAYER, "rope_parameters": BY_LAYER},
    ],
    ids=json.dumps,
)
def test_a_config_that_lost_nothing_keeps_its_stored_blocks(keys):
    assert parse(keys).family.describe() == described_as_written(keys)

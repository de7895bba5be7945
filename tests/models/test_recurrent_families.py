"""What the configs of Nemotron-H, Granite 4's hybrids and LFM2 may say."""

import pytest

from support.families import FAMILIES, SHAPE
from warmfleet.core.errors import ModelError
from warmfleet.models.mixers.recurrent import NO_STEP_LIMIT
from warmfleet.models.registry import parse_config


def config_of(name, **changes):
    model_type, _, keys = FAMILIES[name]
    return parse_config("m", SHAPE | keys | {"model_type": model_type} | changes)


@pytest.mark.parametrize("most", [float("inf"), 1e308, {"__float__": "Infinity"}])
def test_each_spelling_of_an_unlimited_step_is_one_model(most):
    config = config_of("nemotron-3", time_step_limit=[0.0, most])
    assert config.family.time_step_limit == NO_STEP_LIMIT
    assert config.describe() == config_of("nemotron-3").describe()


def test_nemotrons_layers_are_named_by_letters_or_by_words():
    words = ["mamba", "mlp", "attention", "linear_attention", "moe"]
    changes = {"hybrid_override_pattern": None, "num_hidden_layers": None}
    assert config_of("nemotron-3", layers_block_type=words, **changes) == config_of("nemotron-3")


def test_a_granite_without_mamba_keeps_the_digests_that_it_had_before_mamba_was_served():
    assert "mamba" not in config_of("granite-4", mamba_n_heads=8, mamba_d_state=128).describe()
    assert config_of("granite-4-h", mamba_d_state=4) != config_of("granite-4-h")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("nemotron-3", {"hybrid_override_pattern": "M?"}, "layer_types to '\\?'"),
        ("nemotron-3", {"hybrid_override_pattern": "-E"}, "neither Mamba nor attention"),
        ("nemotron-3", {"hybrid_override_pattern": 7}, "no valid layers_block_type"),
        ("nemotron-3", {"n_groups": 3}, "number of Mamba groups"),
        ("nemotron-3", {"time_step_limit": [0, float("nan")]}, "no valid time_step_limit"),
        ("granite-4-h", {"mamba_n_heads": 5}, "no valid mamba_n_heads"),
        ("granite-4-h", {"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ("lfm2", {"conv_L_cache": 1}, "no valid conv_L_cache"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(name, changes, message):
    with pytest.raises(ModelError, match=message):
        config_of(name, **changes)

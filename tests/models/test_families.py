import copy
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from support.families import FAMILIES, SHAPE
from warmfleet.core.errors import ModelError
from warmfleet.models.registry import parse_config


def parse(**keys):
    return parse_config("m", {"model_type": "llama", **SHAPE, **keys})


def compressed(weights, **keys):
    groups = {"g": {"weights": {"type": "float", "num_bits": 8, "strategy": "tensor"} | weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **keys}


@pytest.mark.parametrize("name", FAMILIES)
def test_old_and_new_spellings_of_a_config_agree(name):
    family, _, keys = FAMILIES[name]
    old = parse(model_type=family, **keys)
    rewritten = transformers.AutoConfig.for_model(family, **copy.deepcopy(SHAPE | keys)).to_dict()
    assert "rope_parameters" in rewritten or family == "nemotron_h"  # which rotates nothing
    assert replace(parse_config("m", rewritten), family=old.family) == old


@pytest.mark.parametrize("model_type", sorted({kind for kind, _, _ in FAMILIES.values()}))
def test_a_key_that_is_left_out_has_the_value_that_transformers_gives_it(model_type):
    keys = {
        key: value for key, value in SHAPE.items() if "key_value" not in key and "max" not in key
    }
    keys |= {"num_attention_heads": 32, "hidden_size": 1024, "num_hidden_layers": 12}
    if model_type == "granitemoehybrid":
        keys["layer_types"] = ["attention"] * 12
    if model_type == "gemma4_text":
        del keys["vocab_size"]
    sparse = parse_config("m", {"model_type": model_type, **keys})
    whole = parse_config("m", transformers.AutoConfig.for_model(model_type, **keys).to_dict())
    assert replace(whole, family=sparse.family) == sparse


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 16.0},
        {"rope_type": "yarn", "factor": 16.0, "truncate": False, "beta_fast": 16, "beta_slow": 2},
        {"rope_type": "yarn", "factor": 16.0, "mscale": 0.7, "mscale_all_dim": 1.0},
        {
            "rope_type": "yarn",
            "factor": 16.0,
            "attention_factor": 1.5,
            "partial_rotary_factor": 0.5,
        },
        {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.25},
    ],
)
def test_scaled_frequencies_are_those_of_transformers(rope):
    rope = rope | {"original_max_position_embeddings": 8192, "rope_theta": 500000.0}
    keys = {"head_dim": 128, "max_position_embeddings": 131072, "rope_parameters": rope}
    found = parse(**keys).attentions[0].rope
    expected, factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](transformers.LlamaConfig(**keys))
    np.testing.assert_allclose(found.frequencies, expected, rtol=1e-6)
    assert found.factor == pytest.approx(factor)


def test_yarn_lengthens_a_context_that_the_config_leaves_as_it_was():
    rope = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    assert parse(model_type="qwen2", rope_scaling=rope).max_positions == 4096


def test_a_description_keeps_the_words_that_stored_fingerprints_were_made_from():
    described = parse_config(
        "m", {"model_type": "gemma3_text", "sliding_window": 512, "head_dim": 8}
    )
    assert described.family.describe() == 'gemma3_text {"head_dim": 8, "sliding_window": 512}'


def test_every_family_is_read_without_torch_or_numba():
    code = (
        "import sys; from warmfleet.models.registry import parse_config;"
        "assert parse_config('m', {'model_type': 'gemma4_text'}).num_layers == 30;"
        "assert not {'torch', 'numba', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model_type": "t5", "architectures": ["T5Model"]}, "T5Model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "xielu"}, "hidden_act to 'xielu'"),
        ({"model_type": "mistral3", "text_config": {"model_type": "new"}}, "mistral3 with new"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention", "conv"]}, "'conv'"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "bidirectional"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 1}, "vocab_size_per_layer_input"),
        ({"model_type": "gemma4_text", "per_layer_config": {"1": {"new": 1}}}, "per_layer_config"),
        ({"model_type": "gemma4_unified_text", "num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        (
            {"model_type": "gemma3_text", "rope_parameters": {"sliding_attention": 1}},
            "no valid rope",
        ),
        ({"model_type": "phi3", "rope_scaling": {"type": "su", "short_factor": [1]}}, "longrope"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, r"experts for a token \(9 of 8"),
        ({"model_type": "qwen3_5_text", "linear_num_key_heads": 5}, "linear_num_key_heads"),
        ({"layer_types": ["full_attention"]}, "name every layer"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.2}, "no valid partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "'dynamic'"),
        ({"layer_types": ["linear_attention"]}, "layer_types"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'"),
        ({"quantization_config": compressed({"type": "int", "num_bits": 8})}, "'int8'"),
        ({"quantization_config": compressed({}, kv_cache_scheme={"a": 1})}, "kv_cache_scheme"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "quantization_config"),
        ({"rope_scaling": {"type": "linear"}}, "no valid factor"),
        ({"hidden_size": "wide"}, "no valid hidden_size"),
        ({"num_hidden_layers": 0}, "no valid num_hidden_layers"),
        ({"num_key_value_heads": 3}, "no valid num_key_value_heads"),
    ],
)
def test_what_is_not_implemented_or_valid_is_refused_by_name(keys, named):
    with pytest.raises(ModelError, match=named):
        parse(**keys)


@pytest.mark.parametrize(
    ("keys", "windows"),
    [
        ({"model_type": "mistral", "sliding_window": 100}, [100, 100]),
        ({"model_type": "mistral", "sliding_window": None}, [0, 0]),
        ({"model_type": "mistral", "sliding_window": 1024}, [0, 0]),
        ({"model_type": "mistral", "max_position_embeddings": 32768}, [4096, 4096]),
        ({"model_type": "qwen2", "sliding_window": 100, "max_window_layers": 1}, [0, 0]),
    ],
)
def test_a_window_counts_where_it_is_in_force_and_shorter_than_the_context(keys, windows):
    assert [each.window for each in parse(**keys).attentions.values()] == windows

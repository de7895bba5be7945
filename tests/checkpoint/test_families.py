import copy
from dataclasses import replace

import numpy as np
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from support.families import FAMILIES, SHAPE
from warmfleet.checkpoint.families import parse_config
from warmfleet.core.errors import ModelError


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
    assert "rope_parameters" in rewritten
    assert replace(parse_config("m", rewritten), family=old.family) == old


def test_llama_3_1_frequencies_are_those_of_transformers():
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 8192, "rope_theta": 500000.0}
    keys = {"head_dim": 128, "max_position_embeddings": 131072, "rope_parameters": rope}
    expected, _ = ROPE_INIT_FUNCTIONS["llama3"](transformers.LlamaConfig(**keys))
    np.testing.assert_allclose(parse(**keys).attentions[0].rope.frequencies, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model_type": "t5", "architectures": ["T5Model"]}, "T5Model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "xielu"}, "hidden_act to 'xielu'"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.2}, "no valid partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "'dynamic'"),
        ({"layer_types": ["linear_attention"]}, "layer_types"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ({"quantization_config": compressed({"type": "int", "num_bits": 4})}, "'int4'"),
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

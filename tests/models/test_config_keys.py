"""Walks the keys of transformers' config classes, so that no family drops one in silence.

A key that a new release of transformers adds fails here until somebody decides what it does.
"""

import copy
import dataclasses
import json
import re

import numpy as np
import pytest
import torch
import transformers

from support.families import CONFIG_FILES, FAMILIES, SHAPE, WINDOW, randomize
from support.stepping import random_prompts, score
from support.torch_runners import plain_runner
from warmfleet.core.errors import ModelError
from warmfleet.models import open_checkpoint
from warmfleet.models.families.granite import Granite
from warmfleet.models.registry import known_families

(PROMPT,) = random_prompts(WINDOW + 6)

# These leave the logits of a text as they are, which a test below asks transformers to confirm.
WITHOUT_EFFECT = {
    "only training reads it": {
        "attention_dropout",
        "embd_pdrop",
        "initializer_range",
        "pretraining_tp",
        "resid_pdrop",
        "router_aux_loss_coef",
        "router_jitter_noise",
    },
    "it says what a call returns, or how it saves memory": {
        "chunk_size_feed_forward",
        "output_hidden_states",
        "output_router_logits",
        "return_dict",
        "use_cache",
    },
    "prompts come with their tokens, and are not padded": {"bos_token_id", "pad_token_id"},
}
# These belong to parts that are never run, or have no other value to try.
NOT_RUN = {
    "a classifier's head": r"id2label|label2id|problem_type",
    "a record of the file's writer": r"transformers_version",
    "a tower for images or sound": (
        r"(vision|audio)_config|scale_factor|vision_feature_layer|spatial_merge_size|mm_tokens_per_image"
        r"|(multimodal_)?projector_\w+"
        r"|(image|video|audio|boi|eoi|boa|eoa|vision_start|vision_end)_token_(id|index)"
    ),
}
# Keys that transformers takes, but that the forward pass of some models never reads.
UNREAD_BY = {"gpt_oss": {"hidden_act"}}
UNREAD_BY |= {name: {"rope_theta"} for name in known_families() if name.startswith("gemma4")}
# transformers also takes these, though they are not fields of its classes.
OLDER_KEYS = {"rope_scaling", "rope_theta"}
OLDER_KEYS_OF = {
    "gemma3": {"rope_local_base_freq", "sliding_window_pattern"},
    "gemma4": {"global_head_dim", "num_global_key_value_heads"},
    "qwen3_5": {"full_attention_interval", "partial_rotary_factor"},
    "qwen3_next": {"full_attention_interval", "partial_rotary_factor"},
    "glm4_moe": {"partial_rotary_factor"},
    "minimax_m2": {"rotary_dim"},
    "phi3": {"partial_rotary_factor"},
}

# Another value for each key whose own type does not suggest one.
OTHER_VALUES = {
    "architectures": ["OtherForCausalLM"],
    "attn_logit_softcapping": 2.0,
    "dtype": "float16",
    "eos_token_id": 11,
    "final_logit_softcapping": 2.0,
    "hidden_act": "gelu",
    "hidden_activation": "relu",
    "mlp_only_layers": [1],
    "num_kv_shared_layers": 1,
    "original_max_position_embeddings": 16,
    "partial_rotary_factor": 0.5,
    "position_embedding_type": "alibi",
    "rope_parameters": {"rope_type": "linear", "factor": 3.0},
    "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    "rope_theta": 77.0,
    "use_bidirectional_attention": "all",
    **dict.fromkeys(("layer_types", "layers_block_type"), ["chunked_attention"] * 4),
}

_WINDOWS = {"sliding_window": WINDOW, "use_sliding_window": True, "max_window_layers": 1}
_SCALED = {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}
_SCALED["rope_scaling"] |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_AXES = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}, "head_dim": 16}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
_TOWER |= {"num_attention_heads": 1, "num_key_value_heads": 1, "image_size": 28, "patch_size": 14}
_TOWER |= {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
_GEMMA_4 = FAMILIES["gemma-4"][2] | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA_4_MOE = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
_GEMMA_4_MOE |= _GEMMA_4 | {"moe_intermediate_size": 32}
_UNIFIED = _GEMMA_4 | {"hidden_size_per_layer_input": 0}

# For each model type, keys with which all of its features are in use.
TEXT_KEYS = {
    "llama": {},
    "mistral": FAMILIES["mistral-window"][2],
    "ministral": FAMILIES["mistral-window"][2] | {"head_dim": 16},
    "mistral3": FAMILIES["mistral-window"][2] | {"model_type": "mistral"},
    "mixtral": FAMILIES["mixtral"][2],
    "phi3": FAMILIES["phi3"][2],
    "qwen2": _WINDOWS,
    "qwen2_5_vl": _WINDOWS | _AXES,
    "qwen3": _WINDOWS,
    "qwen3_vl": _AXES,
    "qwen3_moe": FAMILIES["qwen3-moe"][2] | _WINDOWS | {"mlp_only_layers": [0]},
    "granite": FAMILIES["granite"][2],
    "granitemoe": FAMILIES["granite-moe"][2],
    "granitemoeshared": FAMILIES["granite-moe"][2] | {"shared_intermediate_size": 32},
    "granitemoehybrid": FAMILIES["granite-shared"][2] | {"position_embedding_type": "rope"},
    "gemma2": FAMILIES["gemma-2"][2],
    "gpt_oss": FAMILIES["gpt-oss"][2],
    **dict.fromkeys(("gemma3", "gemma3_text"), FAMILIES["gemma-3"][2]),
    **dict.fromkeys(("gemma4", "gemma4_text"), _GEMMA_4_MOE),
    **dict.fromkeys(("gemma4_unified", "gemma4_unified_text"), _UNIFIED),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), FAMILIES["qwen3.5"][2]),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), FAMILIES["qwen3.5-moe"][2]),
}
# What a key needs beside it to matter, where the keys above do not give that.
NEEDS = {
    "num_hidden_layers": {"num_kv_shared_layers": 0},
    "original_max_position_embeddings": _SCALED,
    "rope_parameters": {"rope_scaling": None},
    "decoder_sparse_step": {"mlp_only_layers": []},
}
# Each file of further configs adds to these tables. Unless its `WALKED` has other keys for a model
# type, those of the type's first config serve.
for _file in CONFIG_FILES:
    TEXT_KEYS = dict(reversed(_file.CONFIGS.values())) | TEXT_KEYS | getattr(_file, "WALKED", {})
    OTHER_VALUES |= getattr(_file, "OTHER_VALUES", {})
    UNREAD_BY |= getattr(_file, "UNREAD_BY", {})
    NOT_RUN |= getattr(_file, "NOT_RUN", {})
    NEEDS |= getattr(_file, "NEEDS", {})
# What a refusal says in place of a key's own name.
NAMED_AS = {"architectures": "OtherForCausalLM", "layers_block_type": "layer_types"}


def keys_of(config):
    """Lists every key that a class of transformers' takes."""
    return {field.name for field in dataclasses.fields(config)} | set(config.attribute_map)


def other_value(config, key):
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    if key == "num_hidden_layers":
        return config.num_hidden_layers - 1
    value = vars(config).get(config.attribute_map.get(key, key))
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return value * 50 if key == "rms_norm_eps" else value / 2 + 0.1
    return 2 * value if value else 4


def model_of(raw):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(raw))
    if "text_config" in raw:
        return transformers.AutoModelForImageTextToText.from_config(config).eval()
    return transformers.AutoModelForCausalLM.from_config(config).eval()


class Walk:
    """A small checkpoint of one model type, whose config is changed a key at a time."""

    def __init__(self, model_type, folder):
        self.folder = folder
        self.raw = {"model_type": model_type}
        text_keys = SHAPE | TEXT_KEYS[model_type]
        if "text_config" in transformers.CONFIG_MAPPING[model_type].sub_configs:
            tower = None if model_type == "gemma4_unified" else _TOWER
            self.raw |= {"text_config": text_keys, "vision_config": tower}
            self.raw["tie_word_embeddings"] = False
        else:
            self.raw |= text_keys
        self.model = randomize(model_of(self.raw))
        self.model.save_pretrained(folder)
        (folder / "generation_config.json").unlink()
        self.text = self.model.config.get_text_config()
        self.listed = set().union(*WITHOUT_EFFECT.values(), UNREAD_BY.get(model_type, ()))

    def edited(self, keys, is_outer=False):
        if is_outer or "text_config" not in self.raw:
            return self.raw | keys
        return self.raw | {"text_config": self.raw["text_config"] | keys}

    def dropped_keys(self):
        """Lists the keys that are neither used, refused nor listed."""
        older = [keys for name, keys in OLDER_KEYS_OF.items() if name in self.raw["model_type"]]
        places = [(self.text, key, False) for key in keys_of(self.text).union(OLDER_KEYS, *older)]
        if "text_config" in self.raw:
            outer = self.model.config
            places += [(outer, key, True) for key in keys_of(outer) - {"text_config"}]
        return sorted(
            key
            for config, key, is_outer in places
            if not self._is_listed(key, config)
            and not self._matters(key, other_value(config, key), is_outer)
        )

    def _is_listed(self, key, config):
        if key in ("architectures", "tie_word_embeddings"):  # The outermost config decides these.
            return config is not self.model.config
        return key in self.listed or any(re.fullmatch(each, key) for each in NOT_RUN.values())

    def _matters(self, key, value, is_outer):
        needs = NEEDS.get(key, {})
        before, after = self.edited(needs), self.edited(needs | {key: value}, is_outer)
        usual_shape = self._shape(before)
        try:
            if self._shape(after) != usual_shape:
                return True
        except ModelError as error:
            assert NAMED_AS.get(key, key) in str(error)
            return True
        usual_scores = self._scores(before)
        try:
            return not np.array_equal(self._scores(after), usual_scores)
        except ModelError as error:  # The key calls for other tensors than these weights have.
            assert "tensor" in str(error).lower()
            return True

    def _shape(self, raw):
        """Returns all that is read from a config, but for the family's own copy of the keys."""
        (self.folder / "config.json").write_text(json.dumps(raw))
        checkpoint = open_checkpoint(str(self.folder))
        return dataclasses.replace(checkpoint.config, family=None), checkpoint.eos_token_ids

    def _scores(self, raw):
        (self.folder / "config.json").write_text(json.dumps(raw))
        return score(plain_runner(str(self.folder)), PROMPT).chosen


OTHER_NAMES = {"kimi_k2", "deepseek_ref"}  # of model types, with no class in transformers


@pytest.fixture(scope="module", params=sorted(known_families().keys() - OTHER_NAMES))
def walk(request, tmp_path_factory):
    return Walk(request.param, tmp_path_factory.mktemp(request.param))


def test_every_key_is_used_refused_by_name_or_listed(walk):
    assert walk.dropped_keys() == []


def test_the_keys_that_are_listed_have_no_effect_in_transformers_either(walk):
    keys = walk.listed & (keys_of(walk.text) | OLDER_KEYS)
    changes = {key: other_value(walk.text, key) for key in keys}
    other = model_of(walk.edited(changes | {"return_dict": True}))
    other.load_state_dict(walk.model.state_dict())
    tokens = torch.tensor([PROMPT])
    with torch.inference_mode():
        torch.testing.assert_close(other(tokens).logits, walk.model(tokens).logits)


def test_the_walk_finds_a_key_that_a_family_reads_and_then_drops(tmp_path, monkeypatch):
    monkeypatch.delattr(Granite, "attention_shape")
    assert Walk("granite", tmp_path).dropped_keys() == ["attention_multiplier"]

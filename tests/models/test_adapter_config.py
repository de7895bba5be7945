"""No key of PEFT's LoraConfig is dropped in silence, and the digest covers all that is used."""

import dataclasses
import json

import numpy as np
import peft
import pytest
from safetensors.numpy import save_file

from warmfleet.core.errors import ModelError
from warmfleet.models.lora import pack_adapter, read_adapter, unpack_adapter
from warmfleet.models.lora_config import (
    ALLOWED_VALUES,
    KEYS_WITHOUT_EFFECT,
    UNIMPLEMENTED_KEYS,
    AdapterSettings,
)

PEFT_KEYS = [field.name for field in dataclasses.fields(peft.LoraConfig)]
TABLE = np.arange(600, dtype="f").reshape(100, 6)
FACTORS = {
    "model.layers.0.mlp.up_proj.lora_A.weight": np.ones((4, 6), "f"),
    "model.layers.0.mlp.up_proj.lora_B.weight": np.ones((5, 4), "f"),
}
SETTINGS = {"r": 4, "lora_alpha": 8, "modules_to_save": ["lm_head"]}
OTHER_VALUES = {
    "lora_alpha": 9,
    "use_rslora": True,
    "alpha_pattern": {"up_proj": 3},
    "modules_to_save": ["score"],
    "ensure_weight_tying": True,
}
OTHER_RANKS = {"r": 2, "rank_pattern": {"up_proj": 2}}


def read(folder, tensors=None, **settings):
    tensors = FACTORS | ({"lm_head.weight": TABLE} if tensors is None else tensors)
    named = {f"base_model.model.{name}": values for name, values in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(SETTINGS | settings))
    return read_adapter(str(folder), 4)


def test_each_key_of_peft_has_exactly_one_treatment():
    tables = AdapterSettings.model_fields, ALLOWED_VALUES, UNIMPLEMENTED_KEYS, KEYS_WITHOUT_EFFECT
    assert sorted(key for table in tables for key in table) == sorted(PEFT_KEYS)


@pytest.mark.parametrize("key", PEFT_KEYS)
def test_a_key_is_used_or_refused_by_name_or_listed_as_having_no_effect(tmp_path, key):
    usual = read(tmp_path).digest
    if key in KEYS_WITHOUT_EFFECT:
        assert read(tmp_path, **{key: "anything"}).digest == usual
    elif key in OTHER_VALUES:
        assert read(tmp_path, **{key: OTHER_VALUES[key]}).digest != usual
    elif key in OTHER_RANKS:
        with pytest.raises(ModelError, match="gives the rank 2"):
            read(tmp_path, **{key: OTHER_RANKS[key]})
    else:
        with pytest.raises(ModelError, match=f"sets {key} to 'anything'"):
            read(tmp_path, **{key: "anything"})


def test_the_digest_covers_each_saved_value_and_name_but_not_what_peft_never_runs(tmp_path):
    edited = TABLE.copy()
    edited[57, 3] += 1
    different = [
        {},
        {"lm_head.weight": TABLE},
        {"lm_head.weight": edited},
        {"model.embed_tokens.weight": TABLE},
        {"lm_head.weight": TABLE, "model.norm.weight": np.ones(6, "f")},
    ]
    digests = [read(tmp_path, tensors).digest for tensors in different]
    assert len(set(digests)) == len(different)
    for same in (
        {"lm_head.modules_to_save.default.weight": TABLE},
        {"lm_head.weight": TABLE, "lm_head.original_module.weight": edited},
        {"lm_head.weight": TABLE, "multi_modal_projector.linear.weight": edited},
    ):
        assert read(tmp_path, same).digest == digests[1]


def test_an_adapter_that_saves_nothing_has_the_digest_that_stored_files_know(tmp_path):
    assert read(tmp_path, {}).digest == "5cf9c667417a328f6b451f06ac72f104"


def test_tied_tables_are_held_and_sent_once(tmp_path):
    tied = read(tmp_path, {"lm_head.weight": TABLE, "model.embed_tokens.weight": TABLE.copy()})
    packed = pack_adapter(tied)
    head, embedding = unpack_adapter(packed).saved.values()
    assert head.values is embedding.values and (head.is_copy, embedding.is_copy) == (True, False)
    np.testing.assert_array_equal(head.values, TABLE)
    assert len(packed) < 2 * TABLE.nbytes

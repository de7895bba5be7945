"""Which head a model gets, and which are refused. `workers/engine/test_heads.py` runs them."""

import json
import shutil

import pytest
import torch

from support.families import edit_config, edit_tensors, family_folder
from support.heads import Eagle, Mtp
from support.stepping import small_options
from warmfleet.core.errors import ConfigError, ModelError
from warmfleet.models import open_checkpoint
from warmfleet.models.heads import expected_mtp_layer, head_of


@pytest.fixture(scope="module")
def mtp(tmp_path_factory):
    return Mtp(tmp_path_factory.mktemp("mtp"), "glm-4.5")


@pytest.fixture(scope="module")
def eagle(tmp_path_factory):
    return Eagle(tmp_path_factory.mktemp("eagle"), "llama-3", "original")


def found(folder, **options):
    return head_of(small_options(folder, **options), open_checkpoint(str(folder)))


def test_a_checkpoints_own_head_is_used_unless_the_options_say_otherwise(mtp):
    assert found(mtp.folder).kind == "MTP"
    assert found(mtp.folder, speculative_config={"method": "glm4_moe_mtp"}).kind == "MTP"
    assert found(mtp.folder, speculative_config={"method": "ngram"}) is None
    assert found(mtp.folder, speculation="off") is None


def test_a_model_without_a_head_runs_without_one_unless_one_was_asked_for():
    assert found(family_folder("glm-4.5")) is None
    with pytest.raises(ConfigError, match="has no such head"):
        found(family_folder("glm-4.5"), speculative_config={"method": "mtp"})


def test_a_damaged_head_stops_only_a_worker_that_asked_for_it(mtp, tmp_path, caplog):
    folder = shutil.copytree(mtp.folder, tmp_path / "copy")
    edit_tensors(folder, lambda each: each.pop("model.layers.2.self_attn.o_proj.weight"))
    assert found(folder) is None
    assert "prediction head is not used" in caplog.text
    with pytest.raises(ModelError, match="o_proj"):
        found(folder, speculative_config={"method": "mtp"})


def test_a_memory_plan_goes_by_the_index_or_else_by_the_config(mtp, tmp_path):
    folder = shutil.copytree(mtp.folder, tmp_path / "copy")
    assert expected_mtp_layer(open_checkpoint(str(folder))) is None
    edit_config(folder, num_nextn_predict_layers=1)
    assert expected_mtp_layer(open_checkpoint(str(folder))).layers[0].experts
    index = {"weight_map": {"model.norm.weight": "model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert expected_mtp_layer(open_checkpoint(str(folder))) is None


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"hidden_size": 32}, "hidden size is 32, not 64"),
        ({"num_hidden_layers": 2}, "num_hidden_layers to 2"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, "for a model of 6 layers"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2]}, "fc.weight"),
        ({"speculators_model_type": "eagle"}, "speculators_model_type to 'eagle'"),
        ({"eagle_config": 3}, "eagle_config"),
        ({"draft_vocab_size": 100}, "d2t"),
    ],
)
def test_an_eagle_head_that_does_not_fit_is_refused(eagle, tmp_path, keys, problem):
    head = shutil.copytree(eagle.head, tmp_path / "head")
    edit_config(head, **keys)
    with pytest.raises(ModelError, match=problem):
        found(eagle.folder, speculative_config={"method": "eagle3", "model": str(head)})


def test_an_eagle_head_cannot_name_a_token_that_the_model_lacks(eagle, tmp_path):
    head = shutil.copytree(eagle.head, tmp_path / "head")
    edit_tensors(head, lambda each: each["d2t"].add_(torch.tensor(1)))
    with pytest.raises(ModelError, match="outside the model's vocabulary"):
        found(eagle.folder, speculative_config={"method": "eagle3", "model": str(head)})

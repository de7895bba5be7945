"""Which head a model gets, and which are refused. `workers/engine/test_heads.py` runs them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from support.families import edit_config, edit_tensors, family_folder
from support.heads import HIDDEN, Eagle, Mtp, StreamsMtp
from support.stepping import small_options
from warmfleet.core.errors import ConfigError, ModelError
from warmfleet.models import open_checkpoint
from warmfleet.models.heads.base import HeadLayout
from warmfleet.models.heads.choice import head_of, planned_head
from warmfleet.models.heads.weights import HeadWeights
from warmfleet.models.layout import block_layout
from warmfleet.models.sizes import estimate_rank
from warmfleet.workers.runner.head import with_head
from warmfleet.workers.runner.memory import MemoryNeeds


@pytest.fixture(scope="module")
def mtp(tmp_path_factory):
    return Mtp(tmp_path_factory.mktemp("mtp"), "glm-4.5")


@pytest.fixture(scope="module")
def eagle(tmp_path_factory):
    return Eagle(tmp_path_factory.mktemp("eagle"), "llama-3", "original")


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    return StreamsMtp(tmp_path_factory.mktemp("streams"))


def found(folder, **options):
    return head_of(small_options(folder, **options), open_checkpoint(str(folder)))


def test_a_checkpoints_own_head_is_used_unless_the_options_say_otherwise(mtp):
    assert found(mtp.folder).kind == "MTP"
    assert found(mtp.folder, speculative_config={"method": "glm4_moe_mtp"}).kind == "MTP"
    assert found(mtp.folder, speculative_config={"method": "ngram"}) is None
    assert found(mtp.folder, speculation="off") is None


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("glm-4.5", "num_nextn_predict_layers"),
        ("qwen3.5", "mtp_num_hidden_layers"),
        ("deepseek-v4", "num_nextn_predict_layers"),
        ("minimax-m2", "num_mtp_modules"),
    ],
)
def test_a_head_that_is_only_named_is_reported_and_stops_only_a_worker_that_asked_for_it(
    tmp_path, caplog, name, key
):
    folder = shutil.copytree(family_folder(name), tmp_path / "copy")
    edit_config(folder, **{key: 0})
    assert found(folder) is None
    assert "prediction head" not in caplog.text
    edit_config(folder, **{key: 1})
    assert found(folder) is None
    assert "have no MTP head" in caplog.text
    with pytest.raises(ConfigError, match="have no MTP head"):
        found(folder, speculative_config={"method": "mtp"})


def test_a_head_in_a_family_that_runs_none_is_not_called_missing(tmp_path):
    folder = shutil.copytree(family_folder("minimax-m2"), tmp_path / "copy")
    edit_tensors(folder, lambda each: each.update({"model.layers.2.eh_proj.weight": torch.ones(1)}))
    with pytest.raises(ConfigError, match="runs no MTP head in the family"):
        found(folder, speculative_config={"method": "mtp"})


def test_a_damaged_head_stops_only_a_worker_that_asked_for_it(mtp, tmp_path, caplog):
    folder = shutil.copytree(mtp.folder, tmp_path / "copy")
    edit_tensors(folder, lambda each: each.pop("model.layers.2.self_attn.o_proj.weight"))
    assert found(folder) is None
    assert "prediction head is not used" in caplog.text
    with pytest.raises(ModelError, match="o_proj"):
        found(folder, speculative_config={"method": "mtp"})


def test_a_memory_plan_goes_by_the_index_or_else_by_the_config(mtp, tmp_path):
    folder = shutil.copytree(mtp.folder, tmp_path / "copy")

    def planned(**options):
        return planned_head(small_options(folder, **options), open_checkpoint(str(folder)))

    edit_config(folder, num_nextn_predict_layers=0)
    assert planned() is None
    edit_config(folder, num_nextn_predict_layers=1)
    assert planned().layer.layers[0].experts
    assert planned(speculation="off") is None
    index = {"weight_map": {"model.norm.weight": "model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert planned() is None


@pytest.mark.parametrize("kind", ["mtp", "eagle", "streams"])
def test_a_memory_plan_has_about_what_a_worker_then_needs(kind, request):
    written = request.getfixturevalue(kind)
    edit_config(Path(written.folder), num_nextn_predict_layers=1)
    options = small_options(written.folder, **written.options)
    checkpoint = open_checkpoint(written.folder)
    model = estimate_rank(checkpoint.config, 1, 16)
    plan = estimate_rank(checkpoint.config, 1, 16, head=planned_head(options, checkpoint))

    needs = MemoryNeeds(0, 0, 0, model.layout.block_bytes, 16, 64, None, model.layout.groups)
    weights = HeadWeights(head_of(options, checkpoint))
    needs = with_head(needs, weights, lambda config: block_layout(config, 16, 2), 2, 2, 1)
    assert plan.layout.block_bytes == needs.block_bytes
    assert plan.weight_bytes - model.weight_bytes == pytest.approx(needs.weight_bytes, rel=0.2)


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


def test_a_state_of_several_streams_is_spread_over_the_windows_columns(streams):
    checkpoint = open_checkpoint(streams.folder)
    model = block_layout(checkpoint.config, 16, 2)
    head = found(streams.folder).checkpoint.config
    of_layer = block_layout(head, 16, 2)
    place = HeadLayout.after(model.block_bytes, model.groups, of_layer, head.residual_size, 2)
    assert 1 < place.num_state_parts <= model.groups.tail_width
    assert place.num_state_parts * (place.state.stop - place.state.start) == 2 * 3 * HIDDEN

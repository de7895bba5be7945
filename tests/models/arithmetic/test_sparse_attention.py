"""What only DeepSeek V3.2, GLM-5 and DeepSeek V4 have, in plain torch against transformers."""

import re
import shutil

import pytest

from support.families import FAMILIES, SHAPE, edit_tensors, family_folder
from support.sparse_models import NAMES, TIED_PROMPTS, assert_hides_the_first_token, write_with_ties
from support.stepping import assert_scores_like_transformers, random_prompts
from support.sweeps import sweep
from support.torch_runners import ThreadRanks, plain_runner
from warmfleet.core.errors import ModelError
from warmfleet.models.layout import block_layout
from warmfleet.models.registry import parse_config
from warmfleet.workers.torch import sparse

SHORT = random_prompts(40)


def parse(name, **changes):
    model_type, _, keys = FAMILIES[name]
    return parse_config("m", {"model_type": model_type, **SHAPE, **keys, **changes})


@sweep("name", NAMES, quick=2)
def test_of_many_keys_with_equal_scores_the_lowest_win(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sparse, "TILE_ELEMENTS", 50_000)  # so that a chunk takes several tiles
    folder = write_with_ties(tmp_path, name, monkeypatch)
    assert_scores_like_transformers(plain_runner(folder), folder, TIED_PROMPTS, (130, 1, 57))


def test_v4_splits_a_group_of_heads_among_ranks():
    folder = family_folder("deepseek-v4")
    assert_scores_like_transformers(ThreadRanks(folder, 4), folder, SHORT, sizes=[39])


def test_v4_is_read_under_deepseeks_own_names(tmp_path):
    def rename(tensors):
        for name in list(tensors):
            own = name.removeprefix("model.").replace("embed_tokens", "embed")
            own = own.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")
            tensors[own] = tensors.pop(name)
        tensors["mtp.0.ffn.gate.bias"] = tensors["layers.1.ffn.gate.bias"].clone()

    saved = family_folder("deepseek-v4")
    edit_tensors(shutil.copytree(saved, tmp_path / "own"), rename)
    assert_scores_like_transformers(plain_runner(str(tmp_path / "own")), saved, SHORT, sizes=[39])


def test_sglangs_name_for_v4_takes_flashs_scale_of_experts_only_for_flash():
    for keys in ({"n_routed_experts": 256}, {"routed_scaling_factor": 2.5}):
        assert parse("deepseek-v4", model_type="deepseek_ref", **keys) == parse(
            "deepseek-v4", **keys
        )
    with pytest.raises(ModelError, match="routed_scaling_factor"):
        parse("deepseek-v4", model_type="deepseek_ref", n_routed_experts=384)


def test_a_block_of_v4_flash_holds_only_its_entries():
    config = parse_config(
        "flash",
        {
            "model_type": "deepseek_v4",
            "vocab_size": 129280,
            "hidden_size": 4096,
            "num_attention_heads": 64,
            "num_hidden_layers": 43,
            "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
        },
    )
    layout = block_layout(config, block_size=16, item_bytes=2)
    assert layout.block_bytes == 2 * (21 * 4 * (512 + 128) + 20 * 512)
    assert layout.groups.has_full and layout.groups.window == 128


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("glm-5", {"indexer_types": ["shared", "full"]}, "the first layer must have an indexer"),
        ("glm-5", {"indexer_types": ["full"]}, "indexer_types (it must name every layer)"),
        ("glm-5", {"indexer_types": None, "index_topk_pattern": "FX"}, "indexer_types to 'X'"),
        ("deepseek-v3.2", {"index_head_dim": 4}, "index_head_dim"),
        ("deepseek-v4", {"index_head_dim": 4}, "index_head_dim"),
        ("deepseek-v4", {"compress_ratios": [4, 0]}, "compress_ratios (it must name every layer)"),
        ("deepseek-v4", {"compress_ratios": [4, 0, 2]}, "compress_ratios to 2"),
        ("deepseek-v4", {"compress_rates": [4]}, "compress_rates"),
        ("deepseek-v4", {"o_groups": 3}, "o_groups"),
        ("deepseek-v4", {"num_hash_layers": 3}, "the last layer must have a router"),
    ],
)
def test_a_config_that_makes_no_sense_is_refused_by_name(name, changes, named):
    with pytest.raises(ModelError, match=re.escape(named)):
        parse(name, **changes)


def test_a_prediction_heads_layer_sees_nothing_of_position_0(monkeypatch):
    assert_hides_the_first_token(plain_runner, monkeypatch)

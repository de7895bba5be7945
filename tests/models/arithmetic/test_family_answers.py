"""Every family against transformers, in the plain torch that devices are checked against."""

import copy
import shutil

import numpy as np
import pytest
import torch
import transformers

from support.engines import Driver
from support.families import (
    FAMILIES,
    LLAMAS,
    SHAPE,
    edit_config,
    edit_tensors,
    family_folder,
    randomize,
    write_family,
)
from support.reference import assert_greedy
from support.stepping import (
    assert_hidden_states_like_transformers,
    assert_scores_like_transformers,
    random_prompts,
    score,
)
from support.torch_runners import ThreadRanks, plain_runner
from warmfleet.core.errors import ModelError
from warmfleet.models import open_checkpoint
from warmfleet.models.shard import check_tensor_parallel
from warmfleet.models.weights import Weights

PROMPTS = random_prompts(3, 40, 75)
SHORT = random_prompts(30)
OTHERS = [name for name in FAMILIES if name not in LLAMAS]


@pytest.mark.parametrize("name", OTHERS)
def test_a_family_matches_transformers_across_chunks_and_past_its_window(name):
    folder = family_folder(name)
    assert_scores_like_transformers(plain_runner(folder), folder, PROMPTS)


@pytest.mark.parametrize(
    ("name", "size"), [*((name, 2) for name in OTHERS), ("gpt-oss", 4), ("qwen3.5", 4)]
)
def test_a_family_splits_over_ranks(name, size):
    folder = family_folder(name)
    assert_scores_like_transformers(ThreadRanks(folder, size), folder, SHORT, sizes=[28])


@pytest.mark.parametrize(("name", "size"), [("gemma-3", 1), ("qwen3.5", 1), ("llama-3", 2)])
def test_a_step_gives_the_hidden_states_that_it_asks_for(name, size):
    folder = family_folder(name)
    assert_hidden_states_like_transformers(ThreadRanks(folder, size), folder)


def test_every_kind_of_layer_must_divide_among_the_ranks(tmp_path):
    shutil.copy(f"{family_folder('qwen3.5')}/config.json", tmp_path)
    edit_config(tmp_path, linear_num_value_heads=6)
    with pytest.raises(ModelError, match=r"6 value heads.* 4 ranks.* can be 1, 2\."):
        check_tensor_parallel(open_checkpoint(str(tmp_path)).config, 4)


@pytest.mark.parametrize("name", ["mistral-window", "gemma-4", "gpt-oss", "qwen3.5"])
def test_an_engine_continues_a_window_or_a_state_that_it_has_cached(name):
    folder, (prompt, more) = family_folder(name), random_prompts(70, 9)
    driver = Driver(plain_runner(folder))
    first = driver.generate(prompt, 12)
    longer = [*prompt, *first.tokens[0], *more]
    second = driver.generate(longer, 2)
    assert second.report.hit_local == 80
    assert_greedy(folder, prompt, first.tokens[0])
    assert_greedy(folder, longer, second.tokens[0])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mixtral", {}),
        ("granite-moe", {}),
        ("qwen3-moe", {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("qwen3.5-moe", {}),
    ],
)
def test_experts_are_read_under_the_names_that_transformers_has_in_memory(tmp_path, name, changes):
    published = write_family(tmp_path / "published", name, **changes)
    model = transformers.AutoModelForCausalLM.from_pretrained(published)
    model.save_pretrained(folder := str(tmp_path / "new"), save_original_format=False)
    names = [set(Weights(open_checkpoint(each)).tensors.stored) for each in (published, folder)]
    assert names[0] != names[1]
    assert_scores_like_transformers(plain_runner(folder), published, SHORT, sizes=[30])


@pytest.mark.parametrize(
    ("model_type", "name", "keys"),
    [
        ("ministral", "mistral-window", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("granitemoeshared", "granite-moe", {"shared_intermediate_size": 32}),
    ],
)
def test_a_family_serves_its_other_model_types(tmp_path, model_type, name, keys):
    keys = SHAPE | FAMILIES[name][2] | keys | {"head_dim": 16}
    config = transformers.AutoConfig.for_model(model_type, **keys)
    randomize(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    assert_scores_like_transformers(plain_runner(str(tmp_path)), tmp_path, SHORT, sizes=[30])


_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_SIGLIP |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
_QWEN_TOWER |= {"out_hidden_size": 64}
_AXES = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}, "head_dim": 16}


@pytest.mark.parametrize(
    ("model_type", "name", "keys", "tower"),
    [
        ("gemma3", "gemma-3", {}, _SIGLIP),
        ("gemma4", "gemma-4", {}, _SIGLIP | {"num_key_value_heads": 1, "head_dim": 16}),
        ("gemma4_unified", "gemma-4-moe", {"enable_moe_block": False}, None),
        ("mistral3", "mistral", {"model_type": "mistral"}, _SIGLIP | {"model_type": "pixtral"}),
        ("qwen2_5_vl", "qwen2", _AXES, _QWEN_TOWER),
        ("qwen3_vl", "qwen3", _AXES, _QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
        ("qwen3_5", "qwen3.5", {}, _QWEN_TOWER),
        ("qwen3_5_moe", "qwen3.5-moe", {}, _QWEN_TOWER),
    ],
)
def test_the_text_model_is_served_from_beside_a_vision_tower(
    tmp_path, model_type, name, keys, tower
):
    parts = {"text_config": SHAPE | FAMILIES[name][2] | keys | {"eos_token_id": 7}}
    parts["vision_config"] = tower
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(parts))
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    model.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()

    with torch.inference_mode():
        expected = model(torch.tensor(SHORT)).logits[0].log_softmax(1)[range(29), SHORT[0][1:]]
    np.testing.assert_allclose(
        score(plain_runner(str(tmp_path)), SHORT[0]).chosen, expected, atol=1e-3
    )
    checkpoint = open_checkpoint(str(tmp_path))
    assert 7 in checkpoint.eos_token_ids
    assert not any("vis" in name for name in Weights(checkpoint).tensors.stored)


def test_a_llama_that_rotates_part_of_each_head_does_so_as_phi_3_does(tmp_path):
    """transformers' own Llama ignores the key."""

    def split(tensors):
        for fused, names, sizes in [("qkv", "qkv", [64, 32, 32]), ("gate_up", ["gate", "up"], 96)]:
            for key in [key for key in tensors if f".{fused}_proj" in key]:
                for name, part in zip(names, tensors.pop(key).split(sizes), strict=True):
                    tensors[key.replace(fused, name)] = part.clone()

    shutil.copytree(family_folder("phi3"), tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path, split)
    edit_config(tmp_path, model_type="llama", architectures=None, rms_norm_eps=1e-5)
    assert_scores_like_transformers(plain_runner(str(tmp_path)), family_folder("phi3"), SHORT)


def test_an_fp8_pool_holds_keys_and_values_rounded_and_clipped(tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"][0] *= 1000

    shutil.copytree(family_folder("llama-3"), tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path, enlarge)
    wide, narrow = (plain_runner(str(tmp_path), kv_dtype=t) for t in (None, torch.float8_e4m3fn))
    scores = [score(runner, SHORT[0]).chosen for runner in (wide, narrow)]
    assert wide.info.block_bytes == 4 * narrow.info.block_bytes and np.isfinite(scores).all()
    assert wide.state.kv[0].max() > 448
    expected = wide.state.kv[0].clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(narrow.state.kv[0].float(), expected.float())

"""GLM-4.5, MiniMax M2, Qwen3-Next and Llama 4, in the forms that they are published in."""

import json
import shutil

import pytest
import torch

from support.configs_experts import CONFIGS
from support.engines import Driver
from support.families import (
    FP8_FORMATS,
    SHAPE,
    edit_config,
    edit_tensors,
    family_folder,
    write_family,
    write_fp8,
)
from support.reference import assert_greedy
from support.stepping import assert_scores_like_transformers, random_prompts
from support.sweeps import sweep
from support.torch_runners import ThreadRanks, plain_runner
from warmfleet.core.errors import ModelError
from warmfleet.models import open_checkpoint
from warmfleet.models.registry import parse_config
from warmfleet.models.weights import Weights

SHORT = random_prompts(30)


def assert_like(folder, twin, num_ranks=1):
    assert_scores_like_transformers(ThreadRanks(str(folder), num_ranks), twin, SHORT, sizes=[28])


@pytest.mark.parametrize(
    ("name", "kind", "tensor"),
    [
        ("glm-4.5", "channel", "1.mlp.experts.0.gate_proj.weight_scale"),
        ("minimax-m2", "block", "1.block_sparse_moe.experts.0.w1.weight_scale_inv"),
        ("qwen3-next", "block", "0.linear_attn.in_proj_qkvz.weight_scale_inv"),
    ],
)
def test_fp8_checkpoints_load_under_their_published_names(tmp_path, name, kind, tensor):
    narrow, wide = write_fp8(tmp_path, kind, name)
    assert f"model.layers.{tensor}" in Weights(open_checkpoint(narrow)).tensors
    assert_like(narrow, wide, num_ranks=2)


def test_llama_4_loads_beside_its_tower_with_an_fp8_module_for_each_expert(tmp_path):
    def round_experts(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            tensors[key] = (4 * tensors[key]).to(torch.float8_e4m3fn).float() / 4

    def publish(tensors):
        module = "model.layers.1.feed_forward.experts"
        gates, ups = tensors.pop(f"{module}.gate_up_proj").mT.chunk(2, 1)
        parts = {"gate": gates, "up": ups, "down": tensors.pop(f"{module}.down_proj").mT}
        for part, matrices in parts.items():
            for expert, matrix in enumerate(matrices):
                name = f"{module}.{expert}.{part}_proj.weight"
                tensors[name] = (4 * matrix).to(torch.float8_e4m3fn).contiguous()
                tensors[f"{name}_scale"] = torch.full((len(matrix), 1), 0.25)
        for key in list(tensors):
            tensors[f"language_model.{key}"] = tensors.pop(key)
        tensors["vision_model.layernorm_pre.bias"] = torch.ones(3)

    twin = shutil.copytree(family_folder("llama-4"), tmp_path / "twin")
    edit_tensors(twin, round_experts)
    folder = shutil.copytree(twin, tmp_path / "published")
    edit_tensors(folder, publish)
    config = {"model_type": "llama4", "quantization_config": FP8_FORMATS["channel"]}
    config["text_config"] = json.loads((twin / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config))
    assert_like(folder, str(twin))


def test_glms_prediction_head_is_no_layer_of_the_model(tmp_path):
    """It follows the last layer, and has biases that the model does not read."""
    shutil.copytree(family_folder("glm-4.5"), tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, num_hidden_layers=1)
    assert_like(tmp_path, str(tmp_path))


_LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 16.0, "original_max_position_embeddings": 16}
_LLAMA_3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 1.0}  # equal, as Scout has them
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@sweep(
    ("name", "changes", "num_ranks"),
    [
        ("llama-4", {"rope_scaling": _LLAMA_3_ROPE, "attention_bias": True}, 1),
        ("llama-4", {"use_qk_norm": False, "moe_layers": [0], "no_rope_layers": [0, 1]}, 1),
        ("llama-4", {"rope_scaling": _YARN, "attn_temperature_tuning": False}, 4),
        ("minimax-m2", {}, 4),  # Two ranks then hold each key head.
        ("qwen3-next", {"mlp_only_layers": [0], "norm_topk_prob": False}, 4),
        ("glm-4.5", {"n_group": 1, "topk_group": 1, "n_shared_experts": 2}, 1),
    ],
)
def test_other_settings_match_transformers(tmp_path, name, changes, num_ranks):
    folder = write_family(tmp_path, name, **changes)
    assert_like(folder, folder, num_ranks)


@sweep("name", ["llama-4", "glm-4.5", "minimax-m2", "qwen3-next"])
def test_an_engine_continues_what_it_has_cached(name):
    folder, (prompt, more) = family_folder(name), random_prompts(70, 19)
    driver = Driver(plain_runner(folder))
    longer = [*prompt, *driver.generate(prompt, 12).tokens[0], *more]
    second = driver.generate(longer, 2)
    assert second.report.hit_local == 80
    assert_greedy(folder, longer, second.tokens[0])


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama-4", "num_experts_per_tok", 2),
        ("llama-4", "no_rope_layers", [1]),
        ("minimax-m2", "attn_type_list", [1, 0]),
        ("minimax-m2", "qk_norm_type", "per_head"),
        ("minimax-m2", "sliding_window", 8),
        ("glm-4.5", "scoring_func", "softmax"),
    ],
)
def test_what_a_family_does_not_do_is_refused_by_name(name, key, value):
    model_type, keys = CONFIGS[name]
    with pytest.raises(ModelError, match=key):
        parse_config("m", {"model_type": model_type, **SHAPE, **keys, key: value})

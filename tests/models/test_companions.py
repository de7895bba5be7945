"""A checkpoint's scales are used or refused, wherever it says that it is quantized."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from support.families import edit_config, edit_tensors, family_folder, write_fp8
from support.stepping import assert_scores_like_transformers, random_prompts, small_options
from support.torch_runners import plain_runner
from warmfleet.core.errors import ModelError
from warmfleet.models import checkpoint_of, open_checkpoint
from warmfleet.workers.start.build import build_runner

MODULE = "model.layers.1.mlp.down_proj"


def declare(folder, algorithm):
    keys = {"quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(keys))


def through_transformers(folder):
    return build_runner(small_options(folder, device="cpu", model_impl="transformers"))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(family_folder("llama-3"), tmp_path / "model")


@pytest.fixture
def undeclared_fp8(tmp_path):
    narrow, wide = map(Path, write_fp8(tmp_path, "tensor"))
    edit_config(narrow, quantization_config=None)
    return narrow, wide


def test_fp8_that_only_hf_quant_config_declares_is_served(undeclared_fp8):
    narrow, wide = undeclared_fp8
    stored_under = open_checkpoint(str(narrow)).config.describe()
    declare(narrow, "FP8")
    key_scale = {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.1)}
    edit_tensors(narrow, lambda tensors: tensors.update(key_scale))
    config = checkpoint_of(small_options(narrow, quantization="modelopt")).config
    assert config.quantization.method == "fp8"
    assert config.describe() == stored_under
    assert_scores_like_transformers(plain_runner(str(narrow)), wide, random_prompts(20), sizes=[20])


@pytest.mark.parametrize("algorithm", ["NVFP4_AWQ", "W4A8_AWQ", "INT8_SQ"])
def test_another_algorithm_is_refused_by_name_in_either_file(folder, algorithm):
    declare(folder, algorithm)
    with pytest.raises(ModelError, match=rf"quant_algo in its hf_quant_config\.json .*{algorithm}"):
        open_checkpoint(str(folder))
    (folder / "hf_quant_config.json").unlink()
    edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": algorithm})
    with pytest.raises(ModelError, match=f"quant_algo to '{algorithm}'"):
        open_checkpoint(str(folder))


def test_a_file_that_quantizes_only_keys_and_values_leaves_the_weights_alone(folder):
    declare(folder, None)
    assert open_checkpoint(str(folder)).config.quantization is None


def test_transformers_modules_are_never_given_fp8(undeclared_fp8):
    narrow, _ = undeclared_fp8
    with pytest.raises(ModelError, match=r"its tensor .* is quantized, as F8_E4M3"):
        through_transformers(narrow)
    declare(narrow, "FP8")
    with pytest.raises(ModelError, match=r"hf_quant_config\.json says that it is quantized"):
        open_checkpoint(str(narrow), impl="transformers")


@pytest.mark.parametrize("load", [plain_runner, through_transformers])
@pytest.mark.parametrize("part", ["weight_scale", "input_quantizer._pre_quant_scale", "bias"])
def test_a_tensor_that_changes_a_matrix_is_never_dropped(folder, load, part):
    edit_tensors(folder, lambda tensors: tensors.update({f"{MODULE}.{part}": torch.ones(64) / 2}))
    with pytest.raises(ModelError, match=f"has the tensor {MODULE}.{part}"):
        load(str(folder))


def test_a_second_scale_is_never_dropped(undeclared_fp8):
    narrow, _ = undeclared_fp8
    second = {f"{MODULE}.weight_scale_2": torch.tensor(0.5)}
    edit_tensors(narrow, lambda tensors: tensors.update(second))
    with pytest.raises(ModelError, match="weight_scale_2"):
        plain_runner(str(narrow))


def test_a_scale_of_stacked_experts_is_never_dropped(tmp_path):
    shutil.copytree(family_folder("gpt-oss"), tmp_path, dirs_exist_ok=True)
    scale = {"model.layers.0.mlp.experts.down_proj_weight_scale": torch.tensor(0.5)}
    edit_tensors(tmp_path, lambda tensors: tensors.update(scale))
    with pytest.raises(ModelError, match="down_proj_weight_scale"):
        plain_runner(str(tmp_path))


@pytest.mark.parametrize("load", [plain_runner, through_transformers])
def test_tensors_that_change_nothing_are_passed_over(folder, load):
    harmless = {
        f"{MODULE}.input_scale": torch.tensor(0.5),
        f"{MODULE}.weight_zero_point": torch.zeros(1),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
    }
    edit_tensors(folder, lambda tensors: tensors.update(harmless))
    runner, original = load(str(folder)), family_folder("llama-3")
    assert_scores_like_transformers(runner, original, random_prompts(20), sizes=[20])

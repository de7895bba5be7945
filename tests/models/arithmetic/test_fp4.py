"""NVFP4, mixed checkpoints and the scales of an FP8 cache, as their makers define them."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from support.families import edit_tensors, family_folder
from support.fp4 import FORMATS, mixed, modelopt_fp8, modelopt_nvfp4, write_quantized
from support.stepping import assert_scores_like_transformers, random_prompts, small_options
from support.sweeps import sweep
from support.torch_runners import ThreadRanks, plain_runner
from warmfleet.core.errors import ModelError
from warmfleet.models import open_checkpoint
from warmfleet.models.builder import SILU
from warmfleet.models.quantization import parse_quantization
from warmfleet.models.quantized import MatrixReader
from warmfleet.models.shard import Shard
from warmfleet.models.tensors import Tensors, read_header
from warmfleet.models.weights import LayerWeights, Weights
from warmfleet.workers.cpu.machine import Arena
from warmfleet.workers.cpu.packing import pack
from warmfleet.workers.start.build import build_runner


@pytest.mark.parametrize("name", FORMATS)
def test_a_shard_stays_packed_and_has_its_makers_values(tmp_path, name):
    def matrices(folder):
        layer = LayerWeights(Weights(open_checkpoint(folder), Shard(1, 4)), 1)
        mlp = layer.mlp("mlp", SILU)
        return [each.matrix for each in (layer.qkv(), layer.out(), mlp.gate, mlp.down)]

    found, twins = map(matrices, write_quantized(tmp_path, "llama-3", name))
    assert [each.values.itemsize for each in found[:2]] == [1 if FORMATS[name][1] else 2] * 2
    assert all(each.is_4bit and each.scales.itemsize == 1 for each in found[2:])
    for matrix, twin in zip(found, twins, strict=True):
        np.testing.assert_allclose(matrix.float32(), twin.float32(), rtol=3e-7)


@pytest.mark.parametrize(("family", "name"), [("qwen3-moe", "modelopt"), ("llama-3", "mixed")])
def test_an_nvfp4_model_matches_transformers_on_the_same_values(tmp_path, family, name):
    narrow, wide = write_quantized(tmp_path, family, name)
    for runner in (plain_runner(narrow), build_runner(small_options(narrow, num_blocks=200))):
        assert_scores_like_transformers(runner, wide, random_prompts(3, 22))


# Every matrix's inputs must be whole groups.
_EXPERTS = {"moe_intermediate_size": 32}
_LATENT = _EXPERTS | {"q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 16}
_NEMOTRON = _EXPERTS | {"moe_latent_size": 32, "moe_shared_expert_intermediate_size": 48}
_V4 = _EXPERTS | {"intermediate_size": 32, "q_lora_rank": 32, "o_lora_rank": 16, "head_dim": 32}


@sweep(
    ("family", "name", "changes"),
    [
        ("nemotron-3", "mixed", _NEMOTRON),
        ("minimax-m2", "excluded", {"intermediate_size": 48}),
        ("deepseek-v3", "modelopt", _LATENT),
        ("glm-5", "mixed", _LATENT),
        ("deepseek-v4", "deepseek", _V4),
    ],
)
def test_each_kind_of_layer_is_read_in_the_format_that_it_ships_in(tmp_path, family, name, changes):
    narrow, wide = write_quantized(tmp_path, family, name, **changes)
    for runner in (ThreadRanks(narrow, 2), build_runner(small_options(narrow, num_blocks=512))):
        assert_scores_like_transformers(runner, wide, random_prompts(22))


@pytest.mark.parametrize("store", [modelopt_fp8, modelopt_nvfp4])
def test_stacked_experts_with_their_inputs_first_share_one_scale(tmp_path, store):
    stored, wide = store(torch.randn(3 * 10, 32, generator=torch.Generator().manual_seed(0)))
    tensors = {
        "e" if end == "weight" else f"e_{end}": each.view(3, 10, -1).mT.contiguous()
        if each.dim()
        else each
        for end, each in stored.items()
    }
    save_file(tensors, path := tmp_path / "model.safetensors")
    reader = MatrixReader(Tensors("m", read_header(path)), None)
    experts = reader.experts("e", (3, 10, 32), range(5, 10), range(16, 32), is_transposed=True)
    expected = wide.view(3, 10, 32)[:, 5:, 16:]
    packed = pack(experts, Arena())
    assert packed.code is not None
    np.testing.assert_allclose([each.float32() for each in experts], expected, rtol=3e-7)


@pytest.mark.parametrize(
    ("end", "change", "message"),
    [
        ("weight_scale_2", lambda tensor: tensor.repeat(2), "scale_2 .* a single number"),
        ("weight_scale", lambda tensor: tensor.float(), "weight_scale .* type F32"),
        ("weight_scale", lambda tensor: tensor[:, 1:].clone(), r"weight_scale .* \[64, 3\]"),
    ],
)
def test_a_scale_that_does_not_fit_nvfp4_is_named(tmp_path, end, change, message):
    narrow, _ = write_quantized(tmp_path, "llama-3", "modelopt")
    key = f"model.layers.0.self_attn.o_proj.{end}"
    edit_tensors(tmp_path / narrow, lambda tensors: tensors.update({key: change(tensors[key])}))
    with pytest.raises(ModelError, match=message):
        plain_runner(narrow)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (mixed(mlp="NVFP4", self_attn="INT4_AWQ"), "hf_quant_config.json to 'INT4_AWQ'"),
        ({"quant_algo": "MIXED_PRECISION"}, "hf_quant_config.json of .* is not valid"),
    ],
)
def test_a_mixed_checkpoint_must_name_algorithms_that_are_served(tmp_path, keys, message):
    shutil.copy(f"{family_folder('llama-3')}/config.json", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": keys}))
    with pytest.raises(ModelError, match=message):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("keys", "dense_bytes"),
    [
        ({"quant_algo": "NVFP4", "ignore": ["lm_head"]}, 4.5 / 8),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.1.self_attn*"]}, 2),
        (mixed(**{"mlp.experts": "NVFP4", "self_attn": "FP8"}), 1),
        (mixed(**{"mlp.experts": "NVFP4"}), 2),
    ],
)
def test_an_estimate_of_memory_counts_what_is_left_wider_than_the_experts(keys, dense_bytes):
    quantization = parse_quantization(keys)
    assert quantization.bytes_per_weight(is_routed=True) == 4.5 / 8
    assert quantization.bytes_per_weight(is_routed=False) == dense_bytes


@pytest.mark.parametrize(
    ("left_out", "dense_bytes"),
    [("re:.*self_attn.*", 2), ("model.layers.0.post_attention_layernorm", 1)],
)
@pytest.mark.parametrize("key", ["ignore", "modules_to_not_convert"])
def test_an_estimate_of_memory_knows_wide_attention_in_any_format(key, left_out, dense_bytes):
    quantization = parse_quantization({"quant_method": "fp8", key: [left_out]})
    assert [quantization.bytes_per_weight(each) for each in (True, False)] == [1, dense_bytes]


def test_an_estimate_of_memory_knows_fp4_experts_in_an_fp8_model():
    quantization = parse_quantization({"quant_method": "fp8"}, expert_dtype="fp4")
    assert [quantization.bytes_per_weight(each) for each in (True, False)] == [4.25 / 8, 1]

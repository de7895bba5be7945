"""4-bit checkpoints give what their widened twins do, and other formats are refused by name."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from support.families import edit_tensors
from support.formats import FORMATS, compressed, write_4bit
from support.stepping import assert_scores_like_transformers, random_prompts, small_options
from support.torch_runners import plain_runner
from warmfleet.core.errors import ModelError
from warmfleet.models import open_checkpoint
from warmfleet.models.builder import SILU
from warmfleet.models.quantization import Quantization
from warmfleet.models.quantized import MatrixReader
from warmfleet.models.registry import parse_config
from warmfleet.models.shard import Shard
from warmfleet.models.tensors import Tensors, read_header
from warmfleet.models.weights import LayerWeights, Weights
from warmfleet.workers.start.build import build_runner


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "mxfp4"])
def test_a_shard_stays_in_4_bits_and_has_its_twins_values(tmp_path, name):
    def matrices(folder):
        layer = LayerWeights(Weights(open_checkpoint(folder), Shard(1, 4)), 1)
        mlp = layer.mlp("mlp", SILU)
        return [each.matrix for each in (layer.qkv(), layer.out(), mlp.gate, mlp.down)]

    for matrix, twin in zip(*map(matrices, write_4bit(tmp_path, "llama-3", name)), strict=True):
        assert matrix.is_4bit
        np.testing.assert_array_equal(matrix.float32(), twin.values)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gpt-oss", "mxfp4"),
        ("qwen3.5-moe", "awq"),
        ("mixtral", "gptq-act-order"),
        ("phi3", "compressed"),
    ],
)
def test_a_4_bit_model_matches_transformers_on_the_same_values(tmp_path, family, name):
    narrow, wide = write_4bit(tmp_path, family, name)
    for runner in (plain_runner(narrow), build_runner(small_options(narrow, num_blocks=200))):
        assert_scores_like_transformers(runner, wide, random_prompts(3, 22))


def test_fp8_experts_in_one_tensor_take_their_own_blocks_scales(tmp_path):
    values = torch.arange(2 * 6 * 8).view(2, 6, 8).to(torch.float8_e4m3fn)
    scales = torch.arange(1.0, 9.0).view(2, 2, 2)
    save_file({"e": values, "e_scale_inv": scales}, path := tmp_path / "model.safetensors")
    reader = MatrixReader(Tensors("m", read_header(path)), Quantization("fp8", (4, 4)))
    found = [each.float32() for each in reader.experts("e", (2, 6, 8), range(3, 6), range(2, 8))]
    expected = values.float() * scales.repeat_interleave(4, 1)[:, :6].repeat_interleave(4, 2)
    np.testing.assert_array_equal(found, expected[:, 3:, 2:])


@pytest.mark.parametrize(
    ("end", "change", "message"),
    [
        ("g_idx", lambda tensor: tensor + 1, "g_idx .* names a group that has no scale"),
        ("qweight", lambda tensor: tensor[1:].clone(), r"qweight .* shape \[7, 64\]"),
        ("qzeros", lambda tensor: tensor.float(), "qzeros .* type F32"),
        ("scales", lambda tensor: tensor[1:].clone(), r"scales .* shape \[3, 64\]"),
    ],
)
def test_a_tensor_that_does_not_fit_its_format_is_named(tmp_path, end, change, message):
    narrow, _ = write_4bit(tmp_path, "llama-3", "gptq-act-order")
    key = f"model.layers.0.self_attn.o_proj.{end}"
    edit_tensors(tmp_path / narrow, lambda tensors: tensors.update({key: change(tensors[key])}))
    with pytest.raises(ModelError, match=message):
        plain_runner(narrow)


def with_inputs(keys):
    keys["config_groups"]["group_0"]["input_activations"] = {"type": "int", "num_bits": 8}
    return keys


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "modelopt"}, "quant_method to 'modelopt'"),
        (FORMATS["awq"] | {"version": "GEMV"}, "version to 'GEMV'"),
        (FORMATS["awq"] | {"backend": "llm-awq"}, "backend to 'llm-awq'"),
        (FORMATS["gptq"] | {"bits": 8}, "bits to 8"),
        (FORMATS["gptq"] | {"dynamic": {"-:.*gate": {}, "+:.*down": {"bits": 3}}}, "bits to 3"),
        (FORMATS["gptq"] | {"checkpoint_format": "marlin"}, "checkpoint_format to 'marlin'"),
        (FORMATS["gptq"] | {"pack_dtype": "int16"}, "pack_dtype to 'int16'"),
        (FORMATS["gptq"] | {"group_size": "wide"}, "no valid quantization_config"),
        (compressed(type="float", num_bits=6), "weights to 'float6'"),
        (compressed(type="float", strategy="tensor_group"), "format to 'pack-quantized'"),
        (compressed() | {"format": "marlin-24"}, "format to 'marlin-24'"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (with_inputs(compressed()), "input_activations to 'int8'"),
        (["awq"], "no valid quantization_config"),
    ],
)
def test_any_other_format_is_refused_from_the_config(quantization, named):
    keys = {"model_type": "llama", "vocab_size": 9, "hidden_size": 8, "intermediate_size": 8}
    keys |= {"num_hidden_layers": 1, "num_attention_heads": 2, "quantization_config": quantization}
    with pytest.raises(ModelError, match=named):
        parse_config("m", keys)

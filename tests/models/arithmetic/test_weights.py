import json

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, float8_e4m3fn

from support.families import FP8_FORMATS, edit_config, edit_tensors, write_family, write_fp8
from support.torch_runners import plain_runner
from warmfleet.core.errors import ModelError
from warmfleet.models import open_checkpoint
from warmfleet.models.builder import SILU
from warmfleet.models.shard import Shard
from warmfleet.models.tensors import Tensors, read_header
from warmfleet.models.weights import LayerWeights, Weights


def matrices(weights):
    layer = LayerWeights(weights, 1)
    mlp = layer.mlp("mlp", SILU)
    return [each.matrix for each in (layer.qkv(), layer.out(), mlp.gate, mlp.up, mlp.down)]


def test_a_file_larger_than_memory_is_mapped(tmp_path):
    size = 1 << 40  # It is a hole, and takes no room.
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with (path := tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    values = Tensors("m", read_header(path)).mapped("w")
    path.unlink()
    assert (len(values), values[-1]) == (size, 0)


def test_every_fp8_value_widens_as_in_torch():
    bits = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(
        bits.view(float8_e4m3fn).astype(np.float32),
        torch.tensor(bits).view(torch.float8_e4m3fn).float(),
    )


def test_bfloat16_rounds_as_in_torch():
    ties = np.array([0x3F808000, 0x3F818000], np.uint32).view(np.float32)
    values = np.append(np.random.default_rng(0).normal(size=1000).astype(np.float32), ties)
    np.testing.assert_array_equal(
        values.astype(bfloat16).astype(np.float32), torch.tensor(values).bfloat16().float()
    )


@pytest.mark.parametrize(("name", "dtype"), [("llama-2", np.float16), ("llama-3", bfloat16)])
def test_16_bit_weights_stay_as_they_are(tmp_path, name, dtype):
    weights = Weights(open_checkpoint(write_family(tmp_path, name)))
    assert matrices(weights)[0].values.dtype == weights.head().values.dtype == dtype


@pytest.mark.parametrize("kind", FP8_FORMATS)
def test_a_shard_of_fp8_takes_its_own_scales(tmp_path, kind):
    narrow, wide = (open_checkpoint(folder) for folder in write_fp8(tmp_path, kind))
    shard = Shard(1, 2)
    found, expected = matrices(Weights(narrow, shard)), matrices(Weights(wide, shard))
    for matrix, twin in zip(found, expected, strict=True):
        assert matrix.values.itemsize == 1
        np.testing.assert_array_equal(matrix.float32(), twin.values)


def test_a_rank_loads_only_its_part(tmp_path):
    checkpoint = open_checkpoint(write_family(tmp_path, "llama-3"))
    whole, half = Weights(checkpoint), Weights(checkpoint, Shard(1, 2))
    for matrix, part in zip(matrices(whole), matrices(half), strict=True):
        assert matrix.values.size == 2 * part.values.size
    np.testing.assert_array_equal(half.embedding().values, whole.embedding().values[129:])


@pytest.mark.parametrize(
    ("change", "sentence"),
    [
        (lambda tensors: tensors.pop("lm_head.weight"), "lack the tensor lm_head.weight"),
        (lambda tensors: tensors.update({"lm_head.bias": torch.ones(259)}), "tensor lm_head.bias"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(259, 64).char()}), "type I8"),
        (
            lambda tensors: tensors.update(
                {"lm_head.weight": torch.ones(259, 64).to(torch.float8_e4m3fn)}
            ),
            "lack the tensor lm_head.weight_scale",
        ),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, change, sentence):
    write_family(tmp_path, "llama-3")
    edit_tensors(tmp_path, change)
    with pytest.raises(ModelError, match=sentence):
        plain_runner(str(tmp_path))


def test_a_config_that_does_not_fit_the_weights_gives_both_shapes(tmp_path):
    write_family(tmp_path, "llama-3")
    edit_config(tmp_path, intermediate_size=48)
    with pytest.raises(ModelError, match=r"gate_proj.* \[96, 64\].* \[48, 64\]"):
        plain_runner(str(tmp_path))

"""Generated checkpoints with 4-bit weights, each beside a twin with the same values in float32."""

import re
import shutil
import zlib

import numpy as np
import torch
from ml_dtypes import float4_e2m1fn

from support.families import edit_config, edit_tensors, family_folder

GROUP = 16


def compressed(**weights):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
FORMATS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"},
    "gptq": _GPTQ | {"group_size": -1},
    "gptq-act-order": _GPTQ | {"desc_act": True},
    "gptq-v2": _GPTQ | {"checkpoint_format": "gptq_v2"},
    "compressed": compressed(symmetric=True),
    "compressed-act-order": compressed(symmetric=False, actorder="group"),
    "mxfp4": {"quant_method": "mxfp4"},
}
_PROJECTION = re.compile(r"(_proj|in_proj_qkv|in_proj_z|\.w[123])\.weight$")


def words(codes, order=range(8)):
    """Eight codes of the last axis in each, with the one that `order` names first at the bottom."""
    eights = codes.reshape(*codes.shape[:-1], -1, 8)[..., list(order)].astype(np.int64)
    return (eights << 4 * np.arange(8)).sum(-1).astype(np.uint32)


def integer_tensors(name, codes, zeros, scales, groups):
    """All are [outputs, ...]. Returns a module's tensors by the ends of their names."""
    if name == "awq":
        qweight, qzeros = (words(each.T, (0, 2, 4, 6, 1, 3, 5, 7)) for each in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}
    if name.startswith("gptq"):
        qzeros = words(zeros.T) - np.uint32(0x11111111 * (name != "gptq-v2"))
        return {"qweight": words(codes).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}
    tensors = {"weight_packed": words(codes), "weight_scale": scales}
    if name != "compressed":
        tensors |= {"weight_zero_point": words(zeros.T).T, "weight_g_idx": groups}
    return tensors | {"weight_shape": np.array(codes.shape)}


def random_integers(name, height, width, seed):
    """Codes, zeros, scales, and each input's group. As in GPTQ, equal inputs have one order."""
    rng, groups = np.random.default_rng(seed), np.arange(width, dtype=np.int32) // GROUP
    if "act-order" in name:
        groups = np.random.default_rng(width).permutation(groups)
    groups *= name != "gptq"
    shape = (height, groups.max() + 1)
    zeros = np.full(shape, 8) if name == "compressed" else rng.integers(0, 16, shape)
    scales = rng.uniform(0.01, 0.04, shape).astype(np.float16)
    return rng.integers(0, 16, (height, width)), zeros, scales, groups


def _as_tensor(array):
    array = np.ascontiguousarray(array)
    return torch.from_numpy(array.view(np.int32) if array.dtype == np.uint32 else array)


def write_4bit(folder, family, name):
    widened = {}

    def quantize(tensors):
        for key in list(tensors):
            seed = zlib.crc32(key.encode())
            if name == "mxfp4" and key.endswith(("experts.gate_up_proj", "experts.down_proj")):
                (count, width, height), rng = tensors.pop(key).shape, np.random.default_rng(seed)
                codes = rng.integers(0, 16, (count, height, width // 32, 32), np.uint8)
                exponents = rng.integers(121, 125, codes.shape[:3], np.uint8)
                tensors[f"{key}_blocks"] = _as_tensor(codes[..., ::2] + 16 * codes[..., 1::2])
                tensors[f"{key}_scales"] = _as_tensor(exponents)
                wide = codes.view(float4_e2m1fn).astype(np.float32)
                wide = np.ldexp(wide, exponents[..., None].astype(int) - 127)
                widened[key] = _as_tensor(wide.reshape(count, height, width).transpose(0, 2, 1))
            elif name != "mxfp4" and _PROJECTION.search(key):
                codes, zeros, scales, groups = parts = random_integers(
                    name, *tensors.pop(key).shape, seed
                )
                for end, array in integer_tensors(name, *parts).items():
                    tensors[key.removesuffix("weight") + end] = _as_tensor(array)
                widened[key] = _as_tensor((codes - zeros[:, groups]) * scales[:, groups]).float()

    narrow, wide = (shutil.copytree(family_folder(family), folder / each) for each in "nw")
    edit_tensors(narrow, quantize)
    assert widened
    edit_config(narrow, quantization_config=FORMATS[name])
    edit_tensors(wide, lambda tensors: tensors.update(widened))
    return str(narrow), str(wide)

"""Rounds generated checkpoints as Model Optimizer, llm-compressor and DeepSeek do.

Each format's function returns a module's tensors, and the weights that they stand for.
"""

import json
import re
import shutil
import zlib

import numpy as np
import torch
from ml_dtypes import float4_e2m1fn

from support.families import edit_config, edit_tensors, family_folder, write_family
from support.formats import compressed

FP8 = torch.float8_e4m3fn
_MATRIX = re.compile(r"(_proj|_mqa|\.w[123]|\.w[qo]_[ab]|attn\.wkv)\.weight$")
_OF_MIXERS = re.compile(r"attn|mixer\.(in|out|[qkvo])_proj")


def _rounded_to_fp4(values):
    """Returns the bytes, which have the even input in their low half, and what they stand for."""
    rounded = values.clamp(-6, 6).numpy().astype(float4_e2m1fn)
    codes = torch.from_numpy(rounded.view(np.uint8))
    return codes[:, 0::2] | codes[:, 1::2] << 4, torch.from_numpy(rounded.astype(np.float32))


def _peaks(weight, group):
    return weight.abs().unflatten(1, (-1, group)).amax(2)


def modelopt_nvfp4(weight):
    second = weight.abs().max() / (6 * 448)
    scales = (_peaks(weight, 16) / 6 / second).to(FP8)
    each = (scales.float() * second).repeat_interleave(16, 1)
    pairs, values = _rounded_to_fp4(weight / each)
    stored = {"weight": pairs, "weight_scale": scales, "weight_scale_2": second}
    return stored | {"input_scale": torch.tensor(0.1)}, values * each


def compressed_nvfp4(weight):
    whole = (6 * 448 / weight.abs().max()).reshape(1)
    scales = (_peaks(weight, 16) / 6 * whole).to(FP8)
    each = (scales.float() / whole).repeat_interleave(16, 1)
    pairs, values = _rounded_to_fp4(weight / each)
    stored = {"weight_packed": pairs, "weight_scale": scales, "weight_global_scale": whole}
    return stored | {"input_global_scale": torch.ones(1)}, values * each


def modelopt_fp8(weight):
    scale = weight.abs().max() / 448
    values = (weight / scale).to(FP8)
    return {"weight": values, "weight_scale": scale}, values.float() * scale


def _exponents(peaks):
    powers = peaks.log2().ceil()
    return (powers + 127).to(torch.uint8), powers.exp2()


def modelopt_mxfp8(weight):
    exponents, scales = _exponents(_peaks(weight, 32) / 448)
    each = scales.repeat_interleave(32, 1)
    values = (weight / each).to(FP8)
    return {"weight": values, "weight_scale": exponents}, values.float() * each


def compressed_mxfp4(weight):
    exponents, scales = _exponents(_peaks(weight, 32) / 6)
    each = scales.repeat_interleave(32, 1)
    pairs, values = _rounded_to_fp4(weight / each)
    return {"weight_packed": pairs, "weight_scale": exponents}, values * each


def deepseek_fp4(weight):
    stored, wide = compressed_mxfp4(weight)
    scales = stored["weight_scale"].view(torch.float8_e8m0fnu)
    return {"weight": stored["weight_packed"].view(torch.int8), "scale": scales}, wide


def deepseek_fp8(weight):
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], 32, ceil_mode=True)[0]
    exponents, scales = _exponents(peaks / 448)
    each = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[: len(weight)]
    values = (weight / each).to(FP8)
    return {"weight": values, "scale": exponents.view(torch.float8_e8m0fnu)}, values.float() * each


def mixed(**algorithms):
    layers = {f"model.layers.0.{name}": {"quant_algo": each} for name, each in algorithms.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


_FP4 = {"type": "float", "strategy": "tensor_group"}
# What the checkpoint says, and how it stores its mixers and its MLPs. None is for excluded.
FORMATS = {
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, *[modelopt_nvfp4] * 2),
    "excluded": (
        {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*.self_attn*", "lm_head"]}},
        None,
        modelopt_nvfp4,
    ),
    "mixed": (
        {"quantization": mixed(self_attn="FP8", mlp="W4A16_NVFP4")},
        modelopt_fp8,
        modelopt_nvfp4,
    ),
    "mxfp8": (mixed(self_attn="MXFP8", mlp="NVFP4"), modelopt_mxfp8, modelopt_nvfp4),
    "compressed": (
        compressed(**_FP4) | {"format": "nvfp4-pack-quantized"},
        *[compressed_nvfp4] * 2,
    ),
    "compressed-mxfp4": (
        compressed(type="float", group_size=32) | {"format": "mxfp4-pack-quantized"},
        None,
        compressed_mxfp4,
    ),
    "deepseek": (
        {"quant_method": "fp8", "weight_block_size": [32, 32]},
        deepseek_fp8,
        deepseek_fp4,
    ),
}


def write_quantized(folder, family, name, **changes):
    """Writes a checkpoint in a format, and its twin with the same values in float32."""
    keys, of_attention, of_others = FORMATS[name]
    widened = {}

    def quantize(tensors):
        for key in list(filter(_MATRIX.search, tensors)):
            if store := of_attention if _OF_MIXERS.search(key) else of_others:
                # Each module then has another second scale than those that it is stacked with.
                weight = tensors.pop(key).float() * (0.5 + zlib.crc32(key.encode()) % 8 / 10)
                stored, widened[key] = store(weight)
                tensors |= {key.removesuffix("weight") + end: t for end, t in stored.items()}

    source = (
        write_family(folder / "source", family, **changes) if changes else family_folder(family)
    )
    narrow, wide = (shutil.copytree(source, folder / each) for each in "nw")
    edit_tensors(narrow, quantize)
    edit_tensors(wide, lambda tensors: tensors.update(widened))
    if "quantization" in keys:
        (narrow / "hf_quant_config.json").write_text(json.dumps(keys))
    else:
        edit_config(narrow, quantization_config=keys)
    return str(narrow), str(wide)

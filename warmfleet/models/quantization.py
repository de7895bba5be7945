"""Reads how a model says that it is quantized, and refuses by name what cannot be served."""

from dataclasses import dataclass, field
from typing import Any, Literal

from warmfleet.models.files import MODELOPT_CONFIG
from warmfleet.models.keys import Json, RefusedKeyError, invalid, unsupported

# Model Optimizer's names for FP8 weights with a scale for each tensor, or for each row.
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
# Keys that are refused unless they are empty.
_UNIMPLEMENTED_KEYS = (
    "kv_cache_scheme",
    "transform_config",
    "is_marlin_format",
    "rotation",
    "adapter",
)
# The types of weight that compressed-tensors may have, and what may share a scale in each.
_STRATEGIES = {"int4": ("group", "channel"), "float8": ("tensor", "channel", "block")}


@dataclass(frozen=True, slots=True)
class Quantization:
    """How a checkpoint's matrices are quantized. The names of its tensors tell which ones are.

    Its `repr` is part of a model's digests, so its name and its fields must stay as they are.
    """

    method: Literal["fp8", "awq", "gptq", "gptq_v2", "compressed-tensors", "mxfp4"]
    block: tuple[int, int] | None = None  # the rows and columns that share one FP8 scale
    group: int = 0  # the 4-bit columns that share a scale; 0 for all of a row
    is_in_config: bool = field(default=True, repr=False)  # else only hf_quant_config.json tells


def parse_quantization(
    quantization: Json | None, modelopt: Json | None = None
) -> Quantization | None:
    """Reads a config.json's `quantization_config`, and the file hf_quant_config.json."""
    algorithm = modelopt_algorithm(modelopt)
    if algorithm not in (None, *_MODELOPT_FP8):
        raise unsupported(f"quant_algo in its {MODELOPT_CONFIG}", algorithm)
    if not quantization:
        return Quantization("fp8", is_in_config=False) if algorithm else None
    try:
        return _by_method(quantization)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise invalid("quantization_config") from None


def _by_method(keys: Json) -> Quantization:
    method = keys.get("quant_method")
    if "quant_algo" in keys and method in (None, "modelopt"):
        # Its scales for keys and values are not needed, as the pool does not store them so.
        if keys["quant_algo"] not in _MODELOPT_FP8:
            raise unsupported("quantization_config.quant_algo", keys["quant_algo"])
        return Quantization("fp8")
    for key in _UNIMPLEMENTED_KEYS:
        if keys.get(key):
            raise unsupported(f"quantization_config.{key}", keys[key])
    match method:
        case "fp8" | "fbgemm_fp8":
            return Quantization("fp8", _block(keys.get("weight_block_size")))
        case "compressed-tensors":
            return _compressed_tensors(keys)
        case "awq" | "gptq":
            return _awq_or_gptq(method, keys)
        case "mxfp4":
            return Quantization("mxfp4", group=32)
    raise unsupported("quantization_config.quant_method", method)


def modelopt_algorithm(modelopt: Json | None) -> object:
    """Returns how an hf_quant_config.json says the weights are stored, or None for unquantized."""
    if not modelopt:
        return None
    keys = modelopt.get("quantization", modelopt)  # Later releases have no such level.
    if not isinstance(keys, dict) or "quant_algo" not in keys:
        raise RefusedKeyError(f"The {MODELOPT_CONFIG} of {{model}} has no quant_algo.")
    return keys["quant_algo"]


def _require(keys: Json, key: str, *allowed: object) -> Any:
    """Returns a key's value in lower case, or refuses it. The first allowed one is the default."""
    value = allowed[0] if keys.get(key) is None else keys[key]
    folded = value.lower() if isinstance(value, str) else value
    if folded not in allowed:
        raise unsupported(f"quantization_config.{key}", value)
    return folded


def _block(sizes: Any) -> tuple[int, int] | None:
    """Reads the rows and columns of an FP8 block, if the config gives any."""
    if sizes is None:
        return None
    rows, columns = map(int, sizes)
    if min(rows, columns) <= 0:
        raise ValueError("an empty block")
    return rows, columns


def _awq_or_gptq(method: str, keys: Json) -> Quantization:
    """Accepts only 4-bit weights, in the packing that each method's own tools write."""
    _require(keys, "pack_dtype", "int32")
    for each in (keys, *(keys.get("dynamic") or {}).values()):  # Some modules may differ.
        for key in ("bits", "w_bit"):
            _require(each or {}, key, 4)
    group = max(0, int(keys.get("group_size", keys.get("q_group_size", 128))))
    layouts = ("gemm",) if method == "awq" else ("gptq", "gptq_v2")
    named = [_require(keys, key, *layouts) for key in ("checkpoint_format", "format")]
    if method == "gptq":
        return Quantization("gptq_v2" if "gptq_v2" in named else "gptq", group=group)
    _require(keys, "version", "gemm")
    if keys.get("backend") == "llm-awq":
        raise unsupported("quantization_config.backend", keys["backend"])
    return Quantization("awq", group=group)


def _compressed_tensors(keys: Json) -> Quantization:
    """Reads llm-compressor's format, whose groups of modules may be FP8 or 4-bit integers."""
    sparsity = (keys.get("sparsity_config") or {}).get("format")
    if sparsity not in (None, "dense"):
        raise unsupported("quantization_config.sparsity_config", sparsity)
    block = None
    group = None  # until a scheme with 4-bit weights is found
    for scheme in keys["config_groups"].values():
        weights = scheme["weights"]
        kind = f"{weights['type']}{weights['num_bits']}"
        if kind not in _STRATEGIES:
            raise unsupported("quantization_config's weights", kind)
        strategy = weights.get("strategy")
        if strategy not in _STRATEGIES[kind]:
            raise unsupported("quantization_config's strategy", strategy)
        if kind == "float8":
            block = _block(weights.get("block_structure")) or block
            continue
        _require(scheme if scheme.get("format") else keys, "format", "pack-quantized")
        if inputs := scheme.get("input_activations"):
            raise unsupported(
                "quantization_config's input_activations", f"{inputs['type']}{inputs['num_bits']}"
            )
        group = max(0, int(weights.get("group_size") or 0))
    if group is None:
        return Quantization("fp8", block)
    return Quantization("compressed-tensors", block, group)

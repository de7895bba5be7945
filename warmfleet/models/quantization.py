"""Reads how a model says that it is quantized, and refuses by name what cannot be served."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from warmfleet.models.files import MODELOPT_CONFIG
from warmfleet.models.keys import Json, RefusedKeyError, invalid, unsupported

# The bits of a weight, for each of Model Optimizer's algorithms that is served. Those that it has
# besides round to integers, or scale the inputs first.
_MODELOPT_BITS = {
    "FP8": 8,
    "FP8_PER_CHANNEL_PER_TOKEN": 8,
    "MXFP8": 8,
    "NVFP4": 4,
    "W4A16_NVFP4": 4,
}
_MIXED = "MIXED_PRECISION"  # `quantized_layers` then has an algorithm for each module.
_ROUTED_EXPERTS = re.compile(r"\.experts\b")
_MIXERS = re.compile(r"attn|attention")
_SMALL_PARTS = re.compile(r"norm|indexer|conv|vis(ion|ual)")  # or those of a vision tower
_EXCLUDING_KEYS = ("exclude_modules", "ignore", "modules_to_not_convert")
# Keys that are refused unless they are empty.
_UNIMPLEMENTED_KEYS = ("transform_config", "is_marlin_format", "rotation", "adapter")
# The types of weight that compressed-tensors may have, and what may share a scale in each.
_STRATEGIES = {
    "int4": ("group", "channel"),
    "float4": ("tensor_group", "group"),
    "float8": ("tensor", "channel", "block"),
}
_MALFORMED = (AttributeError, KeyError, TypeError, ValueError)
NVFP4_GROUP = 16  # the inputs that share a scale
MX_GROUP = 32  # the same, in MXFP4 and MXFP8


@dataclass(frozen=True, slots=True)
class Quantization:
    """How a checkpoint's matrices are quantized.

    The names and types of its tensors tell which ones are, and in a mixed checkpoint how. So no
    list of excluded modules is needed to load it.

    Its `repr` is part of a model's digests, so its name and those fields must stay as they are.
    """

    method: Literal["fp8", "awq", "gptq", "gptq_v2", "compressed-tensors", "mxfp4", "nvfp4"]
    block: tuple[int, int] | None = None  # the rows and columns that share one FP8 scale
    group: int = 0  # the 4-bit columns that share a scale; 0 for all of a row
    is_in_config: bool = field(default=True, repr=False)  # else only hf_quant_config.json tells
    # The bits of a weight outside the routed experts, where the config says that those are wider.
    dense_bits: int | None = field(default=None, repr=False, compare=False)
    # DeepSeek V4 says that it is FP8, and apart from that, that its routed experts are MXFP4.
    has_fp4_experts: bool = field(default=False, repr=False, compare=False)

    def bytes_per_weight(self, is_routed: bool) -> float:
        """Estimates one weight's size, in a routed expert or in the rest of a layer."""
        if self.dense_bits and not is_routed:
            return self.dense_bits / 8
        if self.method == "fp8" and self.has_fp4_experts and is_routed:
            return 0.5 + 1 / MX_GROUP
        if self.method == "fp8":
            return 1
        if self.method in ("mxfp4", "nvfp4"):
            return 0.5 + 1 / self.group
        return 0.5 + 2.5 / (self.group or 4096)  # A group has a 16-bit scale and a 4-bit zero.


def parse_quantization(
    quantization: Json | None, modelopt: Json | None = None, expert_dtype: object = None
) -> Quantization | None:
    """Reads a config.json's `quantization_config` and `expert_dtype`, and hf_quant_config.json."""
    in_file = None
    if modelopt and modelopt_algorithm(modelopt) is not None:
        keys = modelopt.get("quantization", modelopt)
        try:
            in_file = _modelopt(keys, f"quant_algo in its {MODELOPT_CONFIG}")
        except _MALFORMED:
            raise RefusedKeyError(f"The {MODELOPT_CONFIG} of {{model}} is not valid.") from None
    if not quantization:
        return in_file and replace(in_file, is_in_config=False)
    try:
        is_fp4 = quantization.get("expert_dtype", expert_dtype) == "fp4"
        found = replace(_by_method(quantization), has_fp4_experts=is_fp4)
        if found.dense_bits is None and _leaves_attention_wide(quantization):
            return replace(found, dense_bits=16)
        return found
    except _MALFORMED:
        raise invalid("quantization_config") from None


def _by_method(keys: Json) -> Quantization:
    method = keys.get("quant_method")
    # Model Optimizer leaves `fp8` there when it quantizes a part of such a model further.
    is_requantized = method == "fp8" and keys.get("quant_algo") == _MIXED
    if "quant_algo" in keys and (method in (None, "modelopt") or is_requantized):
        found = _modelopt(keys, "quantization_config.quant_algo")
        if is_requantized:
            return replace(found, block=_block(keys.get("weight_block_size")), dense_bits=8)
        return found
    for key in _UNIMPLEMENTED_KEYS:
        if keys.get(key):
            raise unsupported(f"quantization_config.{key}", keys[key])
    scheme = keys.get("kv_cache_scheme")
    if scheme and (scheme.get("type"), scheme.get("num_bits")) != ("float", 8):
        raise unsupported("quantization_config.kv_cache_scheme", scheme)
    match method:
        case "fp8" | "fbgemm_fp8":
            return Quantization("fp8", _block(keys.get("weight_block_size")))
        case "compressed-tensors":
            return _compressed_tensors(keys)
        case "awq" | "gptq":
            return _awq_or_gptq(method, keys)
        case "mxfp4":  # gpt-oss, which quantizes only its experts
            return Quantization("mxfp4", group=MX_GROUP, dense_bits=16)
    raise unsupported("quantization_config.quant_method", method)


def _modelopt(keys: Json, place: str) -> Quantization:
    """Reads what NVIDIA's Model Optimizer writes in either file. `place` names it in an error."""
    algorithms = {"": keys["quant_algo"]}  # by module
    if keys["quant_algo"] == _MIXED:
        algorithms = {name: each["quant_algo"] for name, each in keys["quantized_layers"].items()}
    for algorithm in algorithms.values():
        if algorithm not in _MODELOPT_BITS:
            raise unsupported(place, algorithm)
    bits = {name: _MODELOPT_BITS[algorithm] for name, algorithm in algorithms.items()}

    # The rest serves only estimates, which are made before any tensor is known.
    dense = (count for name, count in bits.items() if not _ROUTED_EXPERTS.search(name))
    dense_bits = max(dense, default=16)
    if _leaves_attention_wide(keys):
        dense_bits = 16
    if min(bits.values()) == 8:
        return Quantization("fp8", dense_bits=dense_bits)
    return Quantization(
        "nvfp4", group=NVFP4_GROUP, dense_bits=dense_bits if dense_bits > 4 else None
    )


def _leaves_attention_wide(keys: Json) -> bool:
    """Says whether a config leaves any of attention's projections unquantized.

    An estimate of memory then counts all but the routed experts as wide, so it may be too high.
    """
    excluded = [str(name) for key in _EXCLUDING_KEYS for name in keys.get(key) or ()]
    return any(_MIXERS.search(name) and not _SMALL_PARTS.search(name) for name in excluded)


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
    """Reads llm-compressor's format, whose groups of modules may be FP8, FP4 or 4-bit integers."""
    sparsity = (keys.get("sparsity_config") or {}).get("format")
    if sparsity not in (None, "dense"):
        raise unsupported("quantization_config.sparsity_config", sparsity)
    block = None
    group = None  # until a scheme with 4-bit weights is found
    is_fp4 = False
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
        packing = scheme if scheme.get("format") else keys
        if kind == "float4":  # Its activations may be FP4 too, and we leave them wider.
            _require(packing, "format", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
            group = _require(weights, "group_size", NVFP4_GROUP, MX_GROUP)
            is_fp4 = True
            continue
        _require(packing, "format", "pack-quantized")
        if inputs := scheme.get("input_activations"):
            raise unsupported(
                "quantization_config's input_activations", f"{inputs['type']}{inputs['num_bits']}"
            )
        group = max(0, int(weights.get("group_size") or 0))
    if group is None:
        return Quantization("fp8", block)
    if is_fp4:
        return Quantization("nvfp4" if group == NVFP4_GROUP else "mxfp4", block, group)
    return Quantization("compressed-tensors", block, group)

"""Reads the config.json of each supported family, and refuses by name what we do not implement."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from warmfleet.checkpoint.config import ModelConfig
from warmfleet.core.errors import ModelError

Json = Mapping[str, Any]

# Each family's architecture, and the values that transformers gives to keys that a file leaves out.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_FAMILIES: dict[str, tuple[str, Json]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": (
        "MistralForCausalLM",
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    ),
    "qwen2": ("Qwen2ForCausalLM", _QWEN),
    "qwen3": ("Qwen3ForCausalLM", {**_QWEN, "head_dim": 128}),
}

# Keys that change the computation, with the only values that we implement.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "compression_config": (),
}


class _Shape(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool | None = None
    layer_types: list[str] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    quantization_config: dict[str, Any] | None = None


def parse_config(name: str, raw: Json) -> ModelConfig:
    """`name` is the model's, for messages."""
    family = _family(name, raw)
    for key, implemented in _IMPLEMENTED.items():
        if raw.get(key) is not None and raw[key] not in implemented:
            raise _unsupported(name, key, raw[key])
    try:
        shape = _Shape.model_validate({**_FAMILIES[family][1], **raw})
    except ValidationError as error:
        first = error.errors()[0]
        raise _invalid(name, f"{first['loc'][0]} ({first['msg'].lower()})") from None

    num_kv_heads = shape.num_key_value_heads or shape.num_attention_heads
    head_size = shape.head_dim or shape.hidden_size // shape.num_attention_heads
    if shape.num_attention_heads % num_kv_heads:
        raise _invalid(name, "num_key_value_heads (it must divide num_attention_heads)")
    if head_size % 2 or not head_size:
        raise _invalid(name, "head_dim (it must be even)")
    rope = {
        "rope_theta": raw.get("rope_theta") or 10000.0,
        **(shape.rope_scaling or shape.rope_parameters or {}),
    }
    window = _window(name, family, shape)
    return ModelConfig(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        num_layers=shape.num_hidden_layers,
        num_heads=shape.num_attention_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        max_positions=window or shape.max_position_embeddings,
        norm_eps=shape.rms_norm_eps,
        rope_frequencies=_rope_frequencies(name, rope, head_size),
        tied_embeddings=shape.tie_word_embeddings,
        qkv_bias=family == "qwen2",
        qk_norm=family == "qwen3",
        dtype=str(raw.get("dtype") or raw.get("torch_dtype") or "float32"),
        sliding_window=window,
        fp8_block=_fp8_block(name, shape.quantization_config),
    )


def _unsupported(name: str, key: str, value: object) -> ModelError:
    return ModelError(f"Model {name} sets {key} to {value!r}, which warmfleet does not implement.")


def _invalid(name: str, what: str) -> ModelError:
    return ModelError(f"The config.json of {name} has no valid {what}.")


def _family(name: str, raw: Json) -> str:
    family = str(raw.get("model_type"))
    named = raw.get("architectures")
    architecture = named[0] if named and isinstance(named, list) else None
    if family in _FAMILIES and architecture in (None, _FAMILIES[family][0]):
        return family
    supported = ", ".join(known for known, _ in _FAMILIES.values())
    raise ModelError(
        f"Model {name} has the architecture {architecture or 'unnamed'} (model_type {family}), "
        f"but warmfleet runs only {supported}."
    )


def _window(name: str, family: str, shape: _Shape) -> int | None:
    """The attention window, where it is shorter than the context."""
    for kind in shape.layer_types or []:
        if kind not in ("full_attention", "sliding_attention"):
            raise _unsupported(name, "layer_types", kind)
    window = shape.sliding_window if family == "mistral" or shape.use_sliding_window else None
    return window if window and window < shape.max_position_embeddings else None


def _rope_frequencies(name: str, rope: Json, head_size: int) -> tuple[float, ...]:
    """In float32, as the models were trained: far positions magnify any other rounding."""

    def number(key: str) -> float:
        value = rope.get(key)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise _invalid(name, f"{key} for its rotary embedding")
        return value

    if rope.get("partial_rotary_factor") not in (None, 1):
        raise _unsupported(name, "partial_rotary_factor", rope["partial_rotary_factor"])
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    frequencies = 1 / (number("rope_theta") ** exponents.astype(np.float64)).astype(np.float32)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "linear":
        frequencies = frequencies / number("factor")
    elif kind == "llama3":
        # Pairs that turn often within the original context stay, slow ones are stretched in full.
        turns = number("original_max_position_embeddings") * frequencies / (2 * math.pi)
        low, high = number("low_freq_factor"), number("high_freq_factor")
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        frequencies = kept * frequencies + (1 - kept) * frequencies / number("factor")
    elif kind != "default":
        raise _unsupported(name, "rope_scaling", kind)
    return tuple(frequencies.tolist())


def _fp8_block(name: str, quantization: Json | None) -> tuple[int, int] | None:
    """Refuses every quantization but FP8 weights with scales."""
    if not quantization:
        return None
    for key in ("kv_cache_scheme", "transform_config"):
        if quantization.get(key):
            raise _unsupported(name, f"quantization_config.{key}", quantization[key])
    method = quantization.get("quant_method")
    try:
        if method == "compressed-tensors":
            block = _compressed_tensors_block(name, quantization)
        elif method in ("fp8", "fbgemm_fp8"):
            block = quantization.get("weight_block_size")
        else:
            raise _unsupported(name, "quantization_config.quant_method", method)
        if block is None:
            return None
        rows, columns = map(int, block)
        if min(rows, columns) > 0:
            return rows, columns
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise _invalid(name, "quantization_config")


def _compressed_tensors_block(name: str, quantization: Json) -> Any:
    block = None
    for group in quantization["config_groups"].values():
        weights = group["weights"]
        kind = f"{weights['type']}{weights['num_bits']}"
        if kind != "float8":
            raise _unsupported(name, "quantization_config's weights", kind)
        if weights.get("strategy") not in ("tensor", "channel", "block"):
            raise _unsupported(name, "quantization_config's strategy", weights.get("strategy"))
        block = weights.get("block_structure") or block
    return block

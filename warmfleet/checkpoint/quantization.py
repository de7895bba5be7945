"""Reads a config.json's `quantization_config`."""

from dataclasses import dataclass
from typing import Any, Literal

from warmfleet.checkpoint.keys import Json, invalid, unsupported


@dataclass(frozen=True, slots=True)
class Quantization:
    """Its `repr` is part of the fingerprint of a model that release 0.1.0 did not serve."""

    method: Literal["fp8"]
    block: tuple[int, int] | None = None  # the rows and columns that share one FP8 scale


def parse_quantization(quantization: Json | None) -> Quantization | None:
    """Refuses every quantization but FP8 weights with scales."""
    if not quantization:
        return None
    if not isinstance(quantization, dict):
        raise invalid("quantization_config")
    for key in ("kv_cache_scheme", "transform_config"):
        if quantization.get(key):
            raise unsupported(f"quantization_config.{key}", quantization[key])
    method = quantization.get("quant_method")
    try:
        if method == "compressed-tensors":
            block = _compressed_tensors_block(quantization)
        elif method in ("fp8", "fbgemm_fp8"):
            block = quantization.get("weight_block_size")
        else:
            raise unsupported("quantization_config.quant_method", method)
        if block is None:
            return Quantization("fp8")
        rows, columns = map(int, block)
        if min(rows, columns) > 0:
            return Quantization("fp8", (rows, columns))
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise invalid("quantization_config")


def _compressed_tensors_block(quantization: Json) -> Any:
    block = None
    for group in quantization["config_groups"].values():
        weights = group["weights"]
        kind = f"{weights['type']}{weights['num_bits']}"
        if kind != "float8":
            raise unsupported("quantization_config's weights", kind)
        if weights.get("strategy") not in ("tensor", "channel", "block"):
            raise unsupported("quantization_config's strategy", weights.get("strategy"))
        block = weights.get("block_structure") or block
    return block

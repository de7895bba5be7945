"""Reads the parameters of a rotary embedding."""

import math

import numpy as np

from warmfleet.checkpoint.config import Rope
from warmfleet.checkpoint.keys import Json, invalid, unsupported
from warmfleet.core.arrays import Floats


def read_rope(keys: Json, head_size: int) -> Rope:
    """In float32, as the models were trained: far positions magnify any other rounding."""
    kind, share = _kind(keys), _number(keys, "partial_rotary_factor", 1)
    # The proportional kind pairs all of a head, and leaves the slowest pairs still.
    size = head_size if kind == "proportional" else int(head_size * share)
    if share > 1 or size % 2 or not size:
        raise invalid("partial_rotary_factor (it must leave an even part of a head)")
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    powers = _number(keys, "rope_theta") ** exponents.astype(np.float64)
    turns = np.float32(1) / powers.astype(np.float32)
    if kind == "linear":
        turns = turns / _number(keys, "factor")
    elif kind == "proportional":
        turns = turns / _number(keys, "factor", 1)
        turns[int(share * size // 2) :] = 0
    elif kind in ("llama3", "yarn"):
        # Pairs that turn often within the original context stay, slow ones are stretched in full.
        kept = _kept_by_yarn(keys, size) if kind == "yarn" else _kept_by_llama3(keys, turns)
        turns = kept * turns + (1 - kept) * turns / _number(keys, "factor")
    elif kind not in ("default", "mrope"):  # The axes of an image are, for text, all the position.
        raise unsupported("rope_scaling", kind)
    return Rope(tuple(turns.tolist()), _yarn_factor(keys) if kind == "yarn" else 1.0)


def stretched_positions(keys: Json) -> int:
    """The context that YaRN gives, which a config need not repeat as its limit; else 0."""
    if _kind(keys) != "yarn":
        return 0
    return int(_number(keys, "original_max_position_embeddings") * _number(keys, "factor"))


def _kind(keys: Json) -> object:
    return keys.get("rope_type") or keys.get("type") or "default"


def _number(keys: Json, key: str, default: float | None = None) -> float:
    value = default if keys.get(key) is None else keys[key]
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise invalid(f"{key} for its rotary embedding")
    return value


def _kept_by_llama3(keys: Json, frequencies: Floats) -> Floats:
    turns = _number(keys, "original_max_position_embeddings") * frequencies / (2 * math.pi)
    low, high = _number(keys, "low_freq_factor"), _number(keys, "high_freq_factor")
    return np.clip((turns - low) / max(high - low, 1e-9), 0, 1)


def _kept_by_yarn(keys: Json, size: int) -> Floats:
    radians = _number(keys, "original_max_position_embeddings") / (2 * math.pi)
    if (theta := _number(keys, "rope_theta")) <= 1:
        raise invalid("rope_theta for its rotary embedding")
    # The pairs that make so many turns within the original context.
    first, last = (
        size / 2 * math.log(radians / turns, theta)
        for turns in (_number(keys, "beta_fast", 32), _number(keys, "beta_slow", 1))
    )
    if keys.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    pairs = np.arange(size // 2, dtype=np.float32)
    kept: Floats = 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)
    return kept


def _yarn_factor(keys: Json) -> float:
    growth = 0.1 * math.log(max(_number(keys, "factor"), 1))
    usual = 1 + growth
    if keys.get("mscale") and keys.get("mscale_all_dim"):
        above, below = (1 + growth * _number(keys, key) for key in ("mscale", "mscale_all_dim"))
        usual = above / below
    return _number(keys, "attention_factor", usual)

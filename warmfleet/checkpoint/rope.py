"""Reads the parameters of a rotary embedding."""

import math

import numpy as np

from warmfleet.checkpoint.config import Rope
from warmfleet.checkpoint.keys import Json, invalid, unsupported
from warmfleet.core.arrays import Floats

_COMMON_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
_KEYS_BY_KIND = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        "factor",
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
    ),
}
_WITHOUT_EFFECT = (
    # These say which pairs follow which axis of an image.
    "mrope_section",
    "mrope_interleaved",
    # These describe the training. The kinds that stretch only some pairs do read the first.
    "original_max_position_embeddings",
    "max_position_embeddings",
    "finetuned",
    # These only shape a scaling, so they do nothing without its `factor`.
    "low_freq_factor",
    "high_freq_factor",
    "beta_fast",
    "beta_slow",
    "truncate",
)
# Where a key is not read, this value of it asks for nothing.
_NEUTRAL = {
    "factor": 1,
    "attention_factor": 1,
    "attn_factor": 1,
    "extrapolation_factor": 1,
    "apply_yarn_scaling": True,
    "llama_4_scaling_beta": 0,
}


def read_rope(keys: Json, head_size: int) -> Rope:
    """In float32, as the models were trained: far positions magnify any other rounding."""
    kind, share = rope_kind(keys), rope_number(keys, "partial_rotary_factor", 1)
    _refuse_unread_keys(keys, kind)
    # The proportional kind pairs all of a head, and leaves the slowest pairs still.
    size = head_size if kind == "proportional" else int(head_size * share)
    if share > 1 or size % 2 or not size:
        raise invalid("partial_rotary_factor (it must leave an even part of a head)")
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    powers = rope_number(keys, "rope_theta") ** exponents.astype(np.float64)
    turns = np.float32(1) / powers.astype(np.float32)
    if kind == "linear":
        turns = turns / rope_number(keys, "factor")
    elif kind == "proportional":
        turns = turns / rope_number(keys, "factor", 1)
        turns[int(share * size // 2) :] = 0
    elif kind in ("llama3", "yarn"):
        # Pairs that turn often within the original context stay, slow ones are stretched in full.
        kept = _kept_by_yarn(keys, size) if kind == "yarn" else _kept_by_llama3(keys, turns)
        turns = kept * turns + (1 - kept) * turns / rope_number(keys, "factor")
    return Rope(tuple(turns.tolist()), yarn_factor(keys) if kind == "yarn" else 1.0)


def stretched_positions(keys: Json) -> int:
    """The context that YaRN gives, which a config need not repeat as its limit; else 0."""
    if rope_kind(keys) != "yarn":
        return 0
    return int(rope_number(keys, "original_max_position_embeddings") * rope_number(keys, "factor"))


def rope_kind(rope: Json) -> object:
    """Returns the kind of scaling that a dict of rotary settings asks for."""
    kind = rope.get("rope_type") or rope.get("type") or "default"
    # The axes of an image are, for text, all the position.
    return "default" if kind == "mrope" else kind


def _refuse_unread_keys(keys: Json, kind: object) -> None:
    """Refuses a setting that this kind of scaling would drop."""
    if kind not in tuple(_KEYS_BY_KIND):
        raise unsupported("rope_scaling", kind)
    if kind == "default" and keys.get("type") not in (None, "default", "mrope"):
        raise invalid(f"rope_type (it is 'default', but type is {keys['type']!r})")
    for key, value in keys.items():
        is_read = key in _COMMON_KEYS or key in _KEYS_BY_KIND[str(kind)]
        if not is_read and key not in _WITHOUT_EFFECT and value not in (None, _NEUTRAL.get(key)):
            raise unsupported(f"{key} of its {kind} rotary embedding", value)


def rope_number(keys: Json, key: str, default: float | None = None) -> float:
    """Returns a setting that must be a positive number."""
    value = default if keys.get(key) is None else keys[key]
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise invalid(f"{key} for its rotary embedding")
    return value


def _kept_by_llama3(keys: Json, frequencies: Floats) -> Floats:
    turns = rope_number(keys, "original_max_position_embeddings") * frequencies / (2 * math.pi)
    low, high = rope_number(keys, "low_freq_factor"), rope_number(keys, "high_freq_factor")
    return np.clip((turns - low) / max(high - low, 1e-9), 0, 1)


def _kept_by_yarn(keys: Json, size: int) -> Floats:
    radians = rope_number(keys, "original_max_position_embeddings") / (2 * math.pi)
    if (theta := rope_number(keys, "rope_theta")) <= 1:
        raise invalid("rope_theta for its rotary embedding")
    # The pairs that make so many turns within the original context.
    first, last = (
        size / 2 * math.log(radians / turns, theta)
        for turns in (rope_number(keys, "beta_fast", 32), rope_number(keys, "beta_slow", 1))
    )
    if keys.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    pairs = np.arange(size // 2, dtype=np.float32)
    kept: Floats = 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)
    return kept


def yarn_factor(keys: Json) -> float:
    """Returns what YaRN multiplies every cosine and sine by."""
    growth = 0.1 * math.log(max(rope_number(keys, "factor"), 1))
    usual = 1 + growth
    if keys.get("mscale") and keys.get("mscale_all_dim"):
        above, below = (1 + growth * rope_number(keys, key) for key in ("mscale", "mscale_all_dim"))
        usual = above / below
    return rope_number(keys, "attention_factor", usual)

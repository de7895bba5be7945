"""Reads the settings of a rotary embedding, and works out its frequencies."""

import math
from typing import Any

import numpy as np

from warmfleet.core.arrays import Floats, Ints
from warmfleet.models.config import Rope
from warmfleet.models.keys import Json, RefusedKeyError, invalid, unsupported

_DICT_KEYS = ("rope_scaling", "rope_parameters")  # The first that is set takes effect.
_ORIGINAL_LENGTH = "original_max_position_embeddings"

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
    """Computes the frequencies that `keys` ask for, or refuses a key that would be dropped.

    It computes in float32, as the models were trained: far positions magnify any other rounding.
    """
    kind = rope_kind(keys)
    share = rope_number(keys, "partial_rotary_factor", 1)
    _refuse_unread_keys(keys, kind)
    # The proportional kind pairs all of a head, and leaves the slowest pairs still.
    size = head_size if kind == "proportional" else int(head_size * share)
    if share > 1 or size % 2 or not size:
        raise invalid("partial_rotary_factor (it must leave an even part of a head)")
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    powers = rope_number(keys, "rope_theta") ** exponents.astype(np.float64)
    frequencies = np.float32(1) / powers.astype(np.float32)  # [pairs], in radians for a position
    if kind == "linear":
        frequencies = frequencies / rope_number(keys, "factor")
    elif kind == "proportional":
        frequencies = frequencies / rope_number(keys, "factor", 1)
        frequencies[int(share * size // 2) :] = 0
    elif kind in ("llama3", "yarn"):
        # Pairs that turn often within the original context stay, slow ones are stretched in full.
        kept = _kept_by_yarn(keys, size) if kind == "yarn" else _kept_by_llama3(keys, frequencies)
        frequencies = kept * frequencies + (1 - kept) * frequencies / rope_number(keys, "factor")
    factor = _yarn_factor(keys) if kind == "yarn" else 1.0
    return Rope(tuple(frequencies.tolist()), factor)


def pairs_apart(num_heads: int, head_size: int, first: int = 0) -> Ints:
    """Returns the order of a projection's rows that turns adjacent pairs into those of `Rope`.

    Some models rotate neighbours, from element `first` of a head to its end. One head of 6 with
    `first=2` gets the order [0, 1, 2, 4, 3, 5]. A score is the same if queries and keys both do.
    """
    own = np.arange(head_size, dtype=np.int32)
    order = np.concatenate([own[:first], own[first::2], own[first + 1 :: 2]])
    rows: Ints = (np.arange(num_heads, dtype=np.int32)[:, None] * head_size + order).ravel()
    return rows


def yarn_score_factor(keys: Json) -> float:
    """Returns what DeepSeek's YaRN multiplies every score by, rotated part or not."""
    if rope_kind(keys) != "yarn" or not keys.get("mscale_all_dim"):
        return 1.0
    return (1 + _yarn_growth(keys) * rope_number(keys, "mscale_all_dim")) ** 2


def stretched_positions(keys: Json) -> int:
    """Returns the context that YaRN gives, or else 0. A config need not repeat it."""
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
    """Returns, for each pair, the share of its frequency that Llama 3 does not stretch."""
    turns = rope_number(keys, "original_max_position_embeddings") * frequencies / (2 * math.pi)
    low = rope_number(keys, "low_freq_factor")
    high = rope_number(keys, "high_freq_factor")
    return np.clip((turns - low) / max(high - low, 1e-9), 0, 1)


def _kept_by_yarn(keys: Json, size: int) -> Floats:
    """Returns, for each pair, the share of its frequency that YaRN does not stretch."""
    radians = rope_number(keys, "original_max_position_embeddings") / (2 * math.pi)
    theta = rope_number(keys, "rope_theta")
    if theta <= 1:
        raise invalid("rope_theta for its rotary embedding")

    def pair_that_makes(num_turns: float) -> float:
        """Returns the index of the pair that turns so often within the original context."""
        return size / 2 * math.log(radians / num_turns, theta)

    # The share falls in a straight line, from 1 at the pair `first` to 0 at the pair `last`.
    first = pair_that_makes(rope_number(keys, "beta_fast", 32))
    last = pair_that_makes(rope_number(keys, "beta_slow", 1))
    if keys.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, size - 1)
    pairs = np.arange(size // 2, dtype=np.float32)
    kept: Floats = 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)
    return kept


def _yarn_growth(keys: Json) -> float:
    return 0.1 * math.log(max(rope_number(keys, "factor"), 1))


def _yarn_factor(keys: Json) -> float:
    """Returns what YaRN multiplies every cosine and sine by."""
    growth = _yarn_growth(keys)
    usual = 1 + growth
    if keys.get("mscale") and keys.get("mscale_all_dim"):
        above = 1 + growth * rope_number(keys, "mscale")
        below = 1 + growth * rope_number(keys, "mscale_all_dim")
        usual = above / below
    return rope_number(keys, "attention_factor", usual)


def gather_rope_keys(keys: Json, defaults: Json) -> Json:
    """Returns a config's `keys` with all rotary settings in the dict that takes effect.

    A config.json is often edited by hand to lengthen a model's context, following advice that was
    written for another release of transformers. Given

        "rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"rope_type": "yarn", "factor": 4}

    a reader that takes only `rope_scaling` rotates with the default theta, and answers nonsense.
    Our families and transformers' modules are therefore both given the gathered keys. A config that
    loses nothing as it is written stays as it is, since its keys name its stored blocks.

    `defaults` has the model's `rope_theta` and `partial_rotary_factor` for a config with none.
    """
    name = _name_in_effect(keys)
    if name is None:
        return keys
    rope = dict(keys[name])
    if any(isinstance(value, dict) for value in rope.values()):  # one for each type of layer
        for layer_type, own in rope.items():
            if isinstance(own, dict):
                rope[layer_type] = _with_attention_factor(own)
        return {**keys, name: rope}

    replaced = keys.get("rope_parameters")
    if name == "rope_scaling" and isinstance(replaced, dict):
        for key, default in defaults.items():
            is_stated = rope.get(key) is not None or keys.get(key) is not None
            if not is_stated and replaced.get(key) not in (None, default):
                rope[key] = replaced[key]
    return {**keys, name: _with_attention_factor(rope)}


def with_top_level_length(keys: Json) -> Json:
    """Moves a top-level original length into the rotary settings, where it beats their own.

    transformers does the same, so only our families need this.
    """
    name = _name_in_effect(keys)
    if name is None or rope_kind(keys[name]) not in ("llama3", "yarn"):
        return keys
    inner_length = keys[name].get(_ORIGINAL_LENGTH, keys.get("max_position_embeddings"))
    if keys.get(_ORIGINAL_LENGTH) in (None, inner_length):
        return keys
    return {**keys, name: keys[name] | {_ORIGINAL_LENGTH: keys[_ORIGINAL_LENGTH]}}


def refuse_misplaced_scaling(outer: Json, text: Json) -> None:
    """Refuses a scaling that stands beside `text_config`, where the text model would not see it."""
    for name in _DICT_KEYS:
        rope = outer.get(name)
        if not isinstance(rope, dict) or rope_kind(rope) == "default":
            continue
        inner = text.get("rope_scaling") or text.get("rope_parameters")
        stated = [key for key in ("factor", _ORIGINAL_LENGTH) if key in rope]
        is_repeated = isinstance(inner, dict) and all(inner.get(key) == rope[key] for key in stated)
        if not is_repeated:
            raise RefusedKeyError(
                f"Model {{model}} sets {name} beside text_config, where its text model does not "
                "read it; move it into text_config."
            )


def _name_in_effect(keys: Json) -> str | None:
    """Returns the key of the rotary settings that take effect, if there are any."""
    name = next((name for name in _DICT_KEYS if keys.get(name)), None)
    return name if name and isinstance(keys[name], dict) else None


def _with_attention_factor(rope: dict[str, Any]) -> dict[str, Any]:
    """Rewrites `attn_factor`, the name in YaRN's own code and in vLLM, as `attention_factor`.

    The first multiplies the usual factor on cosines and sines, and the second replaces it.
    """
    multiplier = rope.get("attn_factor")
    if multiplier in (None, 1):
        return rope
    is_alone = not any(rope.get(key) for key in ("attention_factor", "mscale", "mscale_all_dim"))
    if rope_kind(rope) != "yarn" or not is_alone:
        raise unsupported("attn_factor", multiplier)
    rest = {key: value for key, value in rope.items() if key != "attn_factor"}
    return rest | {"attention_factor": _yarn_factor(rest) * rope_number(rope, "attn_factor")}

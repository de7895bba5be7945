"""Gathers a config's rotary settings, which it may spread over several keys, into one of them.

A config.json is often edited by hand to lengthen a model's context, following advice that was
written for another release of transformers. Given

    {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"rope_type": "yarn", "factor": 4}}

a reader that takes only `rope_scaling` rotates with the default theta, and answers nonsense. Our
families and transformers' modules are therefore both given the gathered keys.

A config that loses nothing as it is written stays as it is, since its keys name its stored blocks.
"""

from typing import Any

from warmfleet.checkpoint.keys import Json, RefusedKeyError, unsupported
from warmfleet.checkpoint.rope import rope_kind, rope_number, yarn_factor

_DICT_KEYS = ("rope_scaling", "rope_parameters")  # The first that is set takes effect.
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def gather_rope_keys(keys: Json, defaults: Json) -> Json:
    """Returns `keys` with all rotary settings in the dict that takes effect.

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
        if not isinstance(inner, dict) or any(
            inner.get(key) != rope.get(key) for key in ("factor", _ORIGINAL_LENGTH) if key in rope
        ):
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
    return rest | {"attention_factor": yarn_factor(rest) * rope_number(rope, "attn_factor")}

"""Says how images enter the text model of a checkpoint that has a vision tower.

In every such model, the tower's output takes the place of the embeddings of placeholder tokens.
Qwen also rotates a placeholder by its row and its column, and Qwen3-VL adds further outputs of the
tower after its first layers. In Gemma, a placeholder attends to all of its image.

None of this changes what a text computes, so none of it enters the model's fingerprint. An image's
digest covers it instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from warmfleet.models.keys import Json

_TIME = 0  # the first of the three axes
_DEFAULT_DEEPSTACK = (8, 16, 24)


class _Defaults(NamedTuple):
    """What transformers takes where a config.json is silent."""

    token_id: int
    mrope_section: tuple[int, ...] = ()  # the rotary pairs of each axis, if the model has axes


_DEFAULTS = {
    "idefics3": _Defaults(128257),
    "smolvlm": _Defaults(128257),
    "mistral3": _Defaults(10),
    "gemma3": _Defaults(262144),
    "gemma4": _Defaults(258880),
    "gemma4_unified": _Defaults(258880),
    "qwen2_5_vl": _Defaults(151655, (16, 24, 24)),
    "qwen3_vl": _Defaults(151655, (24, 20, 20)),
    "qwen3_vl_moe": _Defaults(151655, (24, 20, 20)),
    "qwen3_5": _Defaults(248056, (11, 11, 10)),
    "qwen3_5_moe": _Defaults(248056, (11, 11, 10)),
}


@dataclass(frozen=True, slots=True)
class Vision:
    """Describes what the text model does with an image's placeholder tokens."""

    token_id: int  # of a placeholder in a prompt
    input_token_id: int  # what a step has in its place, for any table beside the embedding
    num_levels: int = 1  # the tower's outputs for each placeholder; see `ImageRows`
    # For each rotary pair, whether it follows the time (0), the row (1) or the column (2) of a
    # token. It is empty if a token has only one position.
    pair_axes: tuple[int, ...] = ()
    two_way_layers: frozenset[int] = frozenset()

    def sees_ahead(self, layer: int) -> bool:
        """Says whether, in this layer, a placeholder attends to the later ones of its image."""
        return layer in self.two_way_layers


class _TextModel(Protocol):
    """Is what is read of a `ModelConfig`, whose file imports this one."""

    @property
    def family(self) -> Any: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def num_layers(self) -> int: ...

    @property
    def attentions(self) -> dict[int, Any]: ...


def read_vision(raw: Json, text_keys: Json, text: _TextModel) -> Vision | None:
    """Reads the config.json `raw`, whose text model has been parsed from `text_keys`.

    Returns None if it has no tower that we can run. The model then still serves text.
    """
    model_type = str(raw.get("model_type"))
    defaults = _DEFAULTS.get(model_type)
    tower = raw.get("vision_config")
    if defaults is None or not isinstance(tower, dict):
        return None
    token_id = raw.get("image_token_id", raw.get("image_token_index", defaults.token_id))
    if not _is_token(token_id, text):
        return None
    vision = Vision(token_id, input_token_id=token_id)
    if model_type.startswith("qwen"):
        return _with_axes(vision, model_type, tower, text_keys, text)
    if model_type.startswith("gemma4"):
        return _as_gemma4(vision, model_type, text_keys, text)
    if model_type == "gemma3":
        return replace(vision, two_way_layers=frozenset(range(text.num_layers)))
    return vision


def _with_axes(
    vision: Vision, model_type: str, tower: Json, text_keys: Json, text: _TextModel
) -> Vision | None:
    """Adds Qwen's rotary axes, and the levels of Qwen3-VL."""
    rope = text_keys.get("rope_scaling") or text_keys.get("rope_parameters") or {}
    section = rope.get("mrope_section", _DEFAULTS[model_type].mrope_section)
    is_valid = isinstance(section, Sequence) and all(isinstance(each, int) for each in section)
    if not is_valid or len(section) != 3 or not text.attentions:
        return None
    num_pairs = len(next(iter(text.attentions.values())).rope.frequencies)
    if model_type == "qwen2_5_vl":
        if sum(section) != num_pairs or min(section) < 0:
            return None
        axes = [axis for axis, count in enumerate(section) for _ in range(count)]
    else:
        # The axes take turns. Once rows or columns have had their count, time takes their pairs.
        axes = [pair % 3 if pair // 3 < section[pair % 3] else _TIME for pair in range(num_pairs)]
    vision = replace(vision, pair_axes=tuple(axes))
    if not model_type.startswith("qwen3_vl"):
        return vision
    deepstack = tower.get("deepstack_visual_indexes", _DEFAULT_DEEPSTACK)
    if not isinstance(deepstack, Sequence) or len(deepstack) >= text.num_layers:
        return None
    return replace(vision, num_levels=1 + len(deepstack))


def _as_gemma4(vision: Vision, model_type: str, text_keys: Json, text: _TextModel) -> Vision | None:
    """Adds what Gemma 4 does: its layers' own embeddings are those of padding, and in its larger
    sizes the layers with a window attend both ways.
    """
    pad_token_id = text_keys.get("pad_token_id") or 0
    if not _is_token(pad_token_id, text):
        return None
    vision = replace(vision, input_token_id=pad_token_id)
    default = "vision" if model_type == "gemma4_unified" else None
    if text_keys.get("use_bidirectional_attention", default) != "vision":
        return vision
    # The family is asked, since a layer's shape has no window if that would cover the context.
    sliding = [each for each in range(text.num_layers) if text.family.window(each) is not None]
    return replace(vision, two_way_layers=frozenset(sliding))


def _is_token(value: object, text: _TextModel) -> bool:
    return isinstance(value, int) and 0 <= value < text.vocab_size

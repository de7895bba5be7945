"""Learns the shape of a model that has no family here, by running transformers' modules on no data.

It needs no weights, so what our attention and cache could not serve is refused before they
download. A checkpoint's own code is never run.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from warmfleet.checkpoint.config import AttentionShape, LayerShape, ModelConfig, Rope
from warmfleet.checkpoint.keys import Json

ATTENTION = "warmfleet"  # its name among transformers' implementations
_NUM_TOKENS = 3


class UntraceableError(Exception):
    """Says why, as a clause about the model."""


class AttentionCall(NamedTuple):
    module: Any
    queries: Tensor  # [1, heads, tokens, size], already rotated
    keys: Tensor
    values: Tensor
    mask: Tensor | None
    keywords: dict[str, Any]


_attend: ContextVar[Callable[[AttentionCall], Tensor]] = ContextVar("attend")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **rest: Any
) -> tuple[Tensor, None]:
    return _attend.get()(AttentionCall(module, query, key, value, attention_mask, rest)), None


transformers.AttentionInterface.register(ATTENTION, _attention)


@contextlib.contextmanager
def attending(attend: Callable[[AttentionCall], Tensor]) -> Iterator[None]:
    """`attend` returns [1, tokens, heads, size of a value]."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def inputs_of(tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    """Both are [1, tokens]. With no mask, some models would search the tokens for padding."""
    inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False}
    return inputs | {"attention_mask": torch.ones_like(tokens), "return_dict": True}


@dataclass(frozen=True, slots=True)
class Traced:
    """The definition of such a model."""

    config_json: str

    def build(self, ops: Any, weights: Any) -> None:
        raise AssertionError("Only transformers builds this model.")

    def describe(self) -> str:
        return self.config_json

    def parts(self) -> tuple[Any, Any]:
        """transformers' class and config."""
        return _parts(json.loads(self.config_json))


def trace(raw: Json) -> ModelConfig:
    try:
        kind, config = _parts(raw)
        text = config.get_text_config(decoder=True)
        _refuse_by_config(kind, config, text)
        calls, model = _calls(kind, config)
    except UntraceableError:
        raise
    except Exception as error:  # A model's modules can raise anything.
        first_line = str(error).strip().partition("\n")[0]
        raise UntraceableError(f"it raises {type(error).__name__} ({first_line})") from error
    if len(calls) != text.num_hidden_layers:
        raise UntraceableError("not each of its layers makes one call of a registered attention")
    layers = [LayerShape(_shape(text, index, call), 0) for index, call in enumerate(calls)]
    if len({layer.mixer.window for layer in layers} - {0}) > 1:  # type: ignore[union-attr]
        raise UntraceableError("its windows differ in length")
    vocab_size, hidden_size = model.get_output_embeddings().weight.shape
    return ModelConfig(
        Traced(json.dumps(raw, sort_keys=True)),
        vocab_size=min(vocab_size, model.get_input_embeddings().weight.shape[0]),
        hidden_size=hidden_size,
        layers=tuple(layers),
        max_positions=_max_positions(text),
        norm_eps=0.0,
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        num_parameters=model.num_parameters(),
    )


def _parts(raw: Json) -> tuple[Any, Any]:
    if str(raw.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise UntraceableError("it is unknown there, and a checkpoint's own code is never run")
    # A config could otherwise name kernels to download.
    keys = {key: value for key, value in raw.items() if not key.endswith("_implementation")}
    config = transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(json.loads(json.dumps(keys)))
    tables = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    )
    kinds = [table[type(config)] for table in tables if type(config) in table]
    named = [kind for kind in kinds if kind.__name__ in (config.architectures or [kind.__name__])]
    if not named or config.is_encoder_decoder:
        raise UntraceableError("it is no decoder that generates text")
    kind = named[0]
    return kind, config if isinstance(config, kind.config_class) else config.get_text_config()


def _refuse_by_config(kind: Any, config: Any, text: Any) -> None:
    if getattr(config, "quantization_config", None):
        raise UntraceableError("it has a quantization_config")
    for layer_type in getattr(text, "layer_types", None) or ():
        if layer_type not in ("full_attention", "sliding_attention"):
            raise UntraceableError(f"it has layers of the type {layer_type}")
    if getattr(kind, "_is_stateful", False):
        raise UntraceableError("it has recurrent layers")


def _calls(kind: Any, config: Any) -> tuple[list[AttentionCall], Any]:
    calls: list[AttentionCall] = []

    def note(call: AttentionCall) -> Tensor:
        calls.append(call)
        _, heads, tokens, _ = call.queries.shape
        return call.queries.new_empty((1, tokens, heads, call.values.shape[-1]))

    config._attn_implementation = ATTENTION
    # Only these experts run with no data, and these rotations without a look at the positions.
    config._experts_implementation = "batched_mm"
    with torch.device("meta"), torch.inference_mode(), attending(note):
        try:
            model = kind(config)
        except ValueError:  # It has no experts, or none that can be set.
            config._experts_implementation = None
            model = kind(config)
        for module in model.modules():
            if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
                module.rope_type = "default"
        positions = torch.arange(_NUM_TOKENS)[None]
        model.eval()(**inputs_of(positions, positions))
    return calls, model


def _shape(text: Any, index: int, call: AttentionCall) -> AttentionShape:
    keywords, (_, heads, _, size) = call.keywords, call.queries.shape
    is_causal = keywords.get("is_causal")
    if not (getattr(call.module, "is_causal", True) if is_causal is None else is_causal):
        raise UntraceableError("its attention is not causal")
    if call.mask is not None or keywords.get("position_bias") is not None:
        raise UntraceableError("its attention has a mask or a bias of its own")
    if call.keys.shape[2] != _NUM_TOKENS or call.values.shape[-1] > size:
        raise UntraceableError("its keys and values do not fit its queries")
    layer_types = getattr(text, "layer_types", None)
    is_sliding = not layer_types or layer_types[index] == "sliding_attention"
    window = keywords.get("sliding_window", getattr(text, "sliding_window", 0) if is_sliding else 0)
    return AttentionShape(
        num_heads=heads,
        num_kv_heads=call.keys.shape[1],
        head_size=size,
        rope=Rope((0.0,) * (size // 2)),
        scale=float(keywords.get("scaling") or size**-0.5),
        window=window if 0 < (window or 0) < _max_positions(text) else 0,
        soft_cap=float(keywords.get("softcap") or 0),
    )


def _max_positions(text: Any) -> int:
    """Past its first length, `longrope` rotates by a batch's length, which no cache can follow."""
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    if not (count := getattr(text, "max_position_embeddings", None)):
        raise UntraceableError("it states no max_position_embeddings")
    return int(count)

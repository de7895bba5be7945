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

from warmfleet.models.config import AttentionShape, LayerShape, ModelConfig, Rope
from warmfleet.models.keys import Json, RefusedKeyError
from warmfleet.models.rope import gather_rope_keys

ATTENTION = "warmfleet"  # its name among transformers' implementations
_TRACING = "warmfleet_tracing"  # the same, but transformers also says which mask it would use
_NUM_TOKENS = 3


class UntraceableError(Exception):
    """Refuses a model. Its text says why, as a clause such as "it has recurrent layers"."""


class AttentionCall(NamedTuple):
    """The arguments with which one of transformers' layers calls its attention."""

    module: Any
    queries: Tensor  # [1, heads, tokens, size], already rotated
    keys: Tensor  # [1, KV heads, tokens, size], already rotated
    values: Tensor  # [1, KV heads, tokens, size of a value]
    mask: Tensor | None
    keywords: dict[str, Any]
    masked_window: int | None = None  # in a trace, that of the mask that transformers made for it


_attend: ContextVar[Callable[[AttentionCall], Tensor]] = ContextVar("attend")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **rest: Any
) -> tuple[Tensor, None]:
    """Is the attention that transformers calls. It hands the call to what `attending` has set."""
    call = AttentionCall(module, query, key, value, mask=attention_mask, keywords=rest)
    return _attend.get()(call), None


# The masks that a model has asked for while it is traced, each with its window, or 0 for none.
_masks: ContextVar[list[tuple[Tensor, int]]] = ContextVar("masks")


def _note_mask(
    config: Any, local_size: int | None = None, use_vmap: bool = False, **rest: Any
) -> Tensor:
    """Returns an empty mask, by which the attention that is handed it can find its window."""
    if local_size is not None and local_size != getattr(config, "sliding_window", None):
        raise UntraceableError("its attention is in chunks")
    if use_vmap:  # transformers sets this when a model lays rules of its own over the mask.
        raise UntraceableError("its attention has a mask or a bias of its own")
    mask = torch.empty((1, 1, _NUM_TOKENS, _NUM_TOKENS), dtype=rest.get("dtype"))
    _masks.get().append((mask, local_size or 0))
    return mask


transformers.AttentionInterface.register(ATTENTION, _attention)
transformers.AttentionInterface.register(_TRACING, _attention)
transformers.AttentionMaskInterface.register(_TRACING, _note_mask)


@contextlib.contextmanager
def attending(attend: Callable[[AttentionCall], Tensor]) -> Iterator[None]:
    """Sends this thread's calls of attention to `attend`, during the block.

    `attend` returns [1, tokens, heads, size of a value].
    """
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


class ModelHalves:
    """Cuts one of transformers' models in two, so that only the wanted rows become logits.

    The first half is its decoder. The second is the whole model with the decoder's result put in,
    so it does whatever follows the decoder, such as scaling or capping the logits.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.decoder = decoder_of(model)
        self._decode = self.decoder.forward
        self._decoded: Any = None
        self.decoder.forward = lambda *arguments, **keywords: self._decoded

    def hidden_states(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Runs the decoder on [1, tokens] of each, and returns [tokens, hidden]."""
        self._decoded = self._decode(
            input_ids=tokens,
            position_ids=positions,
            # With no mask, some models would search the tokens for padding.
            attention_mask=torch.ones_like(tokens),
            use_cache=False,
            return_dict=True,
        )
        hidden: Tensor = self._decoded.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns [rows, vocabulary] for any rows of what `hidden_states` returned."""
        self._decoded.last_hidden_state = hidden[None]
        ignored = hidden.new_zeros((1, len(hidden)), dtype=torch.long)
        mask = torch.ones_like(ignored)
        output = self._model(input_ids=ignored, attention_mask=mask, use_cache=False)
        logits: Tensor = output.logits[0]
        return logits


def decoder_of(model: Any) -> Any:
    """Finds the part of a model that turns tokens into hidden states."""
    decoder = model.get_decoder()
    head = model.get_output_embeddings()
    if all(module is not head for module in decoder.modules()):
        return decoder
    # transformers goes by the names of attributes, and has given the head or a model that has it.
    parent = model if decoder is head else decoder
    inner = [each for each in parent.children() if isinstance(each, transformers.PreTrainedModel)]
    if len(inner) != 1:
        raise UntraceableError("its decoder cannot be told from its head")
    return inner[0]


@dataclass(frozen=True, slots=True)
class Traced:
    """The `Definition` of a model that transformers' modules run: just its config.json."""

    config_json: str
    # Each layer's window, if those of the forward pass are not the ones that the config suggests.
    other_windows: tuple[int, ...] | None = None

    def build(self, ops: Any, weights: Any) -> None:
        raise AssertionError("Only transformers builds this model.")

    def describe(self) -> str:
        if self.other_windows is None:
            return self.config_json
        return f"{self.config_json} windows {list(self.other_windows)}"

    @property
    def model_type(self) -> str:
        return str(json.loads(self.config_json)["model_type"])

    def parts(self) -> tuple[Any, Any]:
        """Returns transformers' class for the model, and its config object."""
        return _parts(json.loads(self.config_json))


def describe_failure(error: Exception) -> str:
    """Says how transformers' modules failed, as a clause about the model."""
    first_line = str(error).strip().partition("\n")[0]
    return f"it raises {type(error).__name__} ({first_line})"


def trace(raw: Json) -> ModelConfig:
    """Returns the shape of the model whose config.json is `raw`."""
    try:
        return _trace(_with_gathered_rope(raw))
    except (UntraceableError, RefusedKeyError):
        raise
    except Exception as error:  # A model's modules can raise anything.
        raise UntraceableError(describe_failure(error)) from error


def _trace(raw: Json) -> ModelConfig:
    model_class, config = _parts(raw)
    text = config.get_text_config(decoder=True)
    _refuse_by_config(model_class, config, text)
    calls, model = _run_without_data(model_class, config)
    if len(calls) != text.num_hidden_layers:
        raise UntraceableError("not each of its layers makes one call of a registered attention")
    shapes = [_shape(text, call) for call in calls]
    windows = tuple(shape.window for shape in shapes)
    if len(set(windows) - {0}) > 1:
        raise UntraceableError("its windows differ in length")
    suggested = tuple(_suggested_window(text, index, call) for index, call in enumerate(calls))
    vocab_size, hidden_size = model.get_output_embeddings().weight.shape
    return ModelConfig(
        Traced(json.dumps(raw, sort_keys=True), None if windows == suggested else windows),
        vocab_size=min(vocab_size, model.get_input_embeddings().weight.shape[0]),
        hidden_size=hidden_size,
        layers=tuple(LayerShape(shape, mlp_size=0) for shape in shapes),
        max_positions=_max_positions(text),
        norm_eps=0.0,
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        num_parameters=model.num_parameters(),
    )


def _with_gathered_rope(raw: Json) -> Json:
    """Puts the text model's rotary settings where transformers drops none of them."""
    has_text_config = isinstance(raw.get("text_config"), dict)
    text = raw["text_config"] if has_text_config else raw
    model_type = str(text.get("model_type"))
    usual_theta = None
    if model_type in transformers.CONFIG_MAPPING:
        usual_theta = transformers.CONFIG_MAPPING[model_type].default_theta
    text = gather_rope_keys(text, {"rope_theta": usual_theta, "partial_rotary_factor": None})
    return {**raw, "text_config": text} if has_text_config else text


def _parts(raw: Json) -> tuple[Any, Any]:
    """Finds transformers' class that generates text for a config.json, and parses the config."""
    if str(raw.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise UntraceableError("it is unknown there, and a checkpoint's own code is never run")
    # A config could otherwise name kernels to download.
    keys = {key: value for key, value in raw.items() if not key.endswith("_implementation")}
    config = transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(json.loads(json.dumps(keys)))
    tables = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    )
    classes = [table[type(config)] for table in tables if type(config) in table]
    if config.architectures:
        classes = [each for each in classes if each.__name__ in config.architectures]
    if not classes or config.is_encoder_decoder:
        raise UntraceableError("it is no decoder that generates text")
    model_class = classes[0]
    if not isinstance(config, model_class.config_class):
        config = config.get_text_config()
    return model_class, config


def _refuse_by_config(model_class: Any, config: Any, text: Any) -> None:
    """Refuses what a trace would not show. `text` is the config of the text model."""
    if getattr(config, "quantization_config", None):
        raise UntraceableError("it has a quantization_config")
    for layer_type in getattr(text, "layer_types", None) or ():
        if layer_type not in ("full_attention", "sliding_attention"):
            raise UntraceableError(f"it has layers of the type {layer_type}")
    if getattr(model_class, "_is_stateful", False):
        raise UntraceableError("it has recurrent layers")
    # Llama 4 scales the queries of a layer that has no rotation by their place in the step, which
    # is not their position. That starts too far into a sequence for the start-up check to see it.
    if getattr(text, "attn_temperature_tuning", False) and not all(text.no_rope_layers):
        raise UntraceableError("it sets attn_temperature_tuning")


def _run_without_data(model_class: Any, config: Any) -> tuple[list[AttentionCall], Any]:
    """Runs a model as a worker will, but on no data. Returns its calls of attention, and itself."""
    calls: list[AttentionCall] = []
    masks: list[tuple[Tensor, int]] = []
    _masks.set(masks)

    def note(call: AttentionCall) -> Tensor:
        for mask, window in masks:
            if call.mask is mask:
                call = call._replace(mask=None, masked_window=window)
        calls.append(call)
        _, heads, tokens, _ = call.queries.shape
        return call.queries.new_empty((1, tokens, heads, call.values.shape[-1]))

    config._attn_implementation = _TRACING
    # Only these experts run with no data, and these rotations without a look at the positions.
    config._experts_implementation = "batched_mm"
    with torch.device("meta"), torch.inference_mode(), attending(note):
        try:
            model = model_class(config)
        except ValueError:  # It has no experts, or none that can be set.
            config._experts_implementation = None
            model = model_class(config)
        for module in model.modules():
            if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
                module.rope_type = "default"
        positions = torch.arange(_NUM_TOKENS)[None]
        halves = ModelHalves(model.eval())
        halves.logits(halves.hidden_states(positions, positions))
    return calls, model


def _shape(text: Any, call: AttentionCall) -> AttentionShape:
    """Reads a layer's mixer off its call, or refuses what our attention cannot compute."""
    keywords = call.keywords
    _, heads, _, size = call.queries.shape
    is_causal = keywords.get("is_causal")
    if is_causal is None:
        is_causal = getattr(call.module, "is_causal", True)
    if not is_causal:
        raise UntraceableError("its attention is not causal")
    if call.mask is not None or keywords.get("position_bias") is not None:
        raise UntraceableError("its attention has a mask or a bias of its own")
    if call.keys.shape[2] != _NUM_TOKENS or call.values.shape[-1] > size:
        raise UntraceableError("its keys and values do not fit its queries")
    # The mask decides, as it does in transformers' eager attention. A config may have a
    # `sliding_window` that the model never uses, and a model may have one that it does not pass on.
    window = keywords.get("sliding_window") if call.masked_window is None else call.masked_window
    return AttentionShape(
        num_heads=heads,
        num_kv_heads=call.keys.shape[1],
        head_size=size,
        rope=Rope.identity(size),  # The modules rotate by themselves.
        scale=float(keywords.get("scaling") or size**-0.5),
        window=_window_in_force(text, window),
        soft_cap=float(keywords.get("softcap") or 0),
    )


def _suggested_window(text: Any, index: int, call: AttentionCall) -> int:
    """Returns the window that the config suggests, which a description need not repeat."""
    layer_types = getattr(text, "layer_types", None)
    is_sliding = not layer_types or layer_types[index] == "sliding_attention"
    stated = getattr(text, "sliding_window", 0) if is_sliding else 0
    return _window_in_force(text, call.keywords.get("sliding_window", stated))


def _window_in_force(text: Any, window: int | None) -> int:
    """Returns the window, or 0 for none. One that covers the whole context counts as none."""
    return window if window and 0 < window < _max_positions(text) else 0


def _max_positions(text: Any) -> int:
    """Returns the longest context that can be served.

    Past its first length, `longrope` rotates by a batch's length, which no cache can follow.
    """
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    count = getattr(text, "max_position_embeddings", None)
    if not count:
        raise UntraceableError("it states no max_position_embeddings")
    return int(count)

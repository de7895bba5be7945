"""EAGLE-3's one layer, and opening a head in any of the three forms that they are published in.

The original's config.json and SpecForge's have a Llama's keys at the top, beside the head's own.
The library `speculators` nests the Llama's under `transformer_layer_config`.
"""

import hashlib
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import NonNegativeInt, PositiveInt

from warmfleet.core.errors import ModelError
from warmfleet.core.options import EngineOptions
from warmfleet.models.builder import AttentionSpec, Builder, Linear, V
from warmfleet.models.checkpoint import Checkpoint, fetch_weights
from warmfleet.models.config import ModelConfig
from warmfleet.models.families.llama import Llama
from warmfleet.models.files import read_json
from warmfleet.models.heads.base import (
    EMBEDDING,
    LAYER,
    HeadBuilder,
    PlannedHead,
    PredictionHead,
    Renames,
    as_head,
    renamed,
)
from warmfleet.models.identity import arithmetic_digest
from warmfleet.models.keys import Json, RefusedKeyError, invalid, unsupported
from warmfleet.models.quantization import parse_quantization
from warmfleet.models.source import find_folder
from warmfleet.models.weights import LayerWeights, Weights, joined

_EAGLE_NAMES: Renames = {
    "midlayer.input_layernorm.": "token_norm.",  # `speculators` calls this layer `layers.0`.
    "midlayer.hidden_norm.": "state_norm.",
    "midlayer.": LAYER,
    "layers.0.input_layernorm.": "token_norm.",
    "layers.0.hidden_norm.": "state_norm.",
    "layers.0.": LAYER,
    "norm.": "model.norm.",
    "embed_tokens.": f"{EMBEDDING}.",
    "t2d": None,
    "": "",
}


class Eagle3(Llama):
    """A Llama's layer whose attention reads a token's embedding beside the state before it."""

    ARCHITECTURES: ClassVar = {"eagle3": "LlamaForCausalLMEagle3"}

    model_type: Literal["llama", "qwen3"] = "llama"
    draft_vocab_size: PositiveInt | None = None  # It predicts only the most frequent tokens.
    target_hidden_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt] | None = None
    use_aux_hidden_state: bool = True  # If not, it reads the model's last state, as MTP does.
    norm_before_residual: bool = False  # The stream starts as the normed state.
    norm_before_fc: bool = False  # One norm covers all the tapped streams.
    fc_norm: bool = False  # Each tapped stream has a norm.
    norm_output: bool = False  # A guess passes its state on after the final norm, not before.
    logit_scale: Literal[1] = 1
    use_sliding_window: Literal[False] = False

    @classmethod
    def keys_in_effect(cls, keys: Json) -> Json:
        flat = dict(keys)
        if kind := keys.get("speculators_model_type"):
            if kind != "eagle3":
                raise unsupported("speculators_model_type", kind)
            flat = {
                "norm_before_residual": True,
                **keys,
                **_nested(keys, "transformer_layer_config"),
            }
        flat |= _nested(keys, "eagle_config")
        if flat.get("num_hidden_layers", 1) != 1:
            raise unsupported("num_hidden_layers", flat["num_hidden_layers"])
        return super().keys_in_effect(
            {**flat, "num_hidden_layers": 1, "tie_word_embeddings": False}
        )

    def taps(self, num_layers: int) -> tuple[int, ...]:
        """Returns the layers whose inputs it reads, in a model that has so many."""
        if not self.use_aux_hidden_state:
            return ()
        taps = self.eagle_aux_hidden_state_layer_ids or (2, num_layers // 2, num_layers - 3)
        if not all(0 <= layer < num_layers for layer in taps):
            raise invalid(f"eagle_aux_hidden_state_layer_ids for a model of {num_layers} layers")
        return tuple(taps)

    def build(self, ops: Builder[V], weights: Weights) -> None:
        assert isinstance(ops, HeadBuilder)
        (layer,) = weights.layers()
        x = ops.embed(weights.embedding())
        qkv = ops.linear(ops.pair(), self._qkv(weights, layer))
        head_norms = layer.head_norms() if self.model_type == "qwen3" else None
        heads = ops.attention(qkv, AttentionSpec(0, layer.config.attentions[0], head_norms))
        x = ops.add(x, ops.linear(heads, layer.out(layer.has("self_attn.o_proj.bias"))))
        normed = ops.norm(x, layer.norm("post_attention_layernorm"))
        x = ops.add(x, *self.feed_forward(ops, layer, normed))
        ops.logits(ops.norm(x, weights.final_norm()), weights.head())

    def _qkv(self, weights: Weights, layer: LayerWeights) -> Linear:
        """Reads this rank's heads of the three projections, which are twice as wide as usual."""
        shape = weights.whole.attentions[0]
        counts = {"q": shape.num_heads, "k": shape.num_kv_heads, "v": shape.num_kv_heads}
        parts = []
        for letter, count in counts.items():
            name = f"self_attn.{letter}_proj"
            height = count * shape.head_size
            rows = weights.shard.heads(count, shape.head_size)
            matrix = weights.matrix(f"model.layers.0.{name}", (height, 2 * self.hidden_size), rows)
            bias = layer.floats(f"{name}.bias", height)[rows] if self.attention_bias else None
            parts.append(Linear(matrix, bias))
        return joined(parts)


def _nested(keys: Json, name: str) -> dict[str, Any]:
    """Returns the keys of an object within a config, or none if it has no such object."""
    nested = keys.get(name) or {}
    if not isinstance(nested, dict):
        raise invalid(name)
    return nested


def open_eagle_head(options: EngineOptions, target: ModelConfig) -> PredictionHead:
    """Opens the head that the options name, and downloads its weights."""
    own, family, taps = _read_eagle_config(options, target)
    stored = {each.removeprefix("model."): tensor for each, tensor in fetch_weights(own).items()}
    own = replace(own, tensors=renamed(stored, _EAGLE_NAMES))
    _check_sizes(own, family, target, taps)
    digest = hashlib.sha256(f"{arithmetic_digest(own)} {taps}".encode()).hexdigest()
    return PredictionHead("EAGLE-3", own, target, digest, taps)


def planned_eagle_head(options: EngineOptions, target: ModelConfig) -> PlannedHead:
    """Describes the head that the options name, from its config alone."""
    own, family, taps = _read_eagle_config(options, target)
    vocab_size = family.draft_vocab_size or family.vocab_size
    layer = replace(own.config, vocab_size=vocab_size, tied_embeddings=True)
    attention = layer.attentions[0]
    # Queries, keys and values read the embedding beside the state.
    qkv_width = (attention.num_heads + 2 * attention.num_kv_heads) * attention.head_size
    fuser_width = len(taps) * target.hidden_size
    return PlannedHead(layer, (qkv_width + fuser_width) * layer.hidden_size)


class _EagleConfig(NamedTuple):
    checkpoint: Checkpoint  # whose weights may not be downloaded yet
    family: Eagle3
    taps: tuple[int, ...]


def _read_eagle_config(options: EngineOptions, target: ModelConfig) -> _EagleConfig:
    asked = options.speculative_config
    assert asked is not None and asked.model is not None
    name = asked.model
    folder, commit = find_folder(name, asked.revision, options.download_dir)
    raw = read_json(name, folder / "config.json")
    if raw is None:
        raise ModelError(f"The head {name} has no config.json.")
    try:
        config = Eagle3.read(raw)
        family = config.family
        assert isinstance(family, Eagle3)
        taps = family.taps(target.num_layers)
        quantization = parse_quantization(raw.get("quantization_config"), None)
    except RefusedKeyError as error:
        raise ModelError(error.about(name)) from None
    config = replace(as_head(config, target), quantization=quantization)
    own = Checkpoint(name, folder, commit, config, eos_token_ids=(), generation_keys={})
    return _EagleConfig(own, family, taps)


def _check_sizes(
    own: Checkpoint, family: Eagle3, target: ModelConfig, taps: tuple[int, ...]
) -> None:
    """Refuses a head that was made for another model."""
    has_embedding = f"{EMBEDDING}.weight" in (own.tensors or ())
    sizes = [family.target_hidden_size or family.hidden_size]
    if not has_embedding or not taps:  # It takes these from the model as they are.
        sizes.append(family.hidden_size)
    for size in sizes:
        if size != target.hidden_size:
            raise ModelError(
                f"The head {own.name} is for a model whose hidden size is {size}, "
                f"not {target.hidden_size}."
            )
    if any(target.layers[tap].mixer is None for tap in taps):
        raise ModelError(f"The head {own.name} reads a layer that has no mixer, among {taps}.")

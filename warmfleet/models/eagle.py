"""EAGLE-3's one layer, and the three forms of config.json that its heads are published with.

The original's and SpecForge's have a Llama's keys at the top, beside the head's own. The library
`speculators` nests the Llama's under `transformer_layer_config`.
"""

import abc
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from warmfleet.models.builder import AttentionSpec, Builder, Linear, V
from warmfleet.models.families.llama import Llama
from warmfleet.models.keys import Json, invalid, unsupported
from warmfleet.models.weights import LayerWeights, Weights, joined


class HeadBuilder(Builder[V]):
    """Builds a prediction head's layer. Its `embed` gives the head's stream, not a table's rows."""

    @abc.abstractmethod
    def pair(self) -> V:
        """Returns [tokens, 2 * hidden]: the normed embedding, and then the normed state."""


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

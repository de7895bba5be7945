"""Gemma 2 and 3: a norm on each side of a branch, and windows between layers of full attention.

Their norms store a weight's difference from 1.
"""

from dataclasses import replace
from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from warmfleet.models.builder import Activation, AttentionSpec, Builder, V
from warmfleet.models.config import AttentionShape
from warmfleet.models.family import ACTIVATIONS, FULL, SLIDING, ActivationName, Family, without_key
from warmfleet.models.keys import Json, invalid
from warmfleet.models.weights import LayerWeights, Weights


class GemmaKeys(Family):
    """The keys that all Gemmas share. A published config leaves out any that has its default."""

    # Whether, without `layer_types`, the model ignores `sliding_window_pattern` and keeps its own.
    HAS_FIXED_PATTERN: ClassVar[bool] = True

    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    attention_bias: bool = False
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: PositiveInt = 6
    final_logit_softcapping: PositiveFloat | None = None

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.hidden_activation]

    @classmethod
    def keys_in_effect(cls, keys: Json) -> Json:
        keys = super().keys_in_effect(keys)
        if cls.HAS_FIXED_PATTERN and not keys.get("layer_types"):
            return without_key(keys, "sliding_window_pattern")
        return keys

    def layer_type(self, index: int) -> str:
        """Returns `FULL` or `SLIDING` for a layer."""
        return FULL if self.is_full(index, self.sliding_window_pattern) else SLIDING

    def rope_of(self, layer_type: str) -> Json:
        """Returns what `rope_parameters` says of one type of layer."""
        for key in self.rope_parameters or {}:
            if key not in (FULL, SLIDING):
                raise invalid(f"rope_parameters ({key} must be inside {FULL} or {SLIDING})")
        keys = (self.rope_parameters or {}).get(layer_type) or {}
        if not isinstance(keys, dict):
            raise invalid(f"rope_parameters for {layer_type}")
        return keys

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.layer_type(index) == SLIDING else None


class _Gemma2Or3(GemmaKeys):
    """The layer that Gemma 2 and Gemma 3 share."""

    MAY_OVERFLOW_FLOAT16: ClassVar = True

    query_pre_attn_scalar: PositiveFloat = 256

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(super().attention_shape(index), scale=self.query_pre_attn_scalar**-0.5)

    def attention_spec(self, layer: LayerWeights) -> AttentionSpec:
        """Describes a layer's attention."""
        return AttentionSpec(layer.index, layer.config.attentions[layer.index])

    def build(self, ops: Builder[V], weights: Weights) -> None:
        x = ops.embed(weights.embedding(), self.hidden_size**0.5)
        for layer in weights.layers():
            normed = ops.norm(x, 1 + layer.norm("input_layernorm"))
            qkv = ops.linear(normed, layer.qkv(bias=self.attention_bias))
            heads = ops.attention(qkv, self.attention_spec(layer))
            branch = ops.total(ops.linear(heads, layer.out(self.attention_bias)))
            x = ops.add(x, ops.norm(branch, 1 + layer.norm("post_attention_layernorm")))

            normed = ops.norm(x, 1 + layer.norm("pre_feedforward_layernorm"))
            branch = ops.total(ops.gated_mlp(normed, layer.mlp("mlp", self.activation)))
            x = ops.add(x, ops.norm(branch, 1 + layer.norm("post_feedforward_layernorm")))
        normed = ops.norm(x, 1 + weights.final_norm())
        ops.logits(normed, weights.head(), self.final_logit_softcapping or 0.0)


class Gemma2(_Gemma2Or3):
    """Gemma 2, which caps its attention scores and its logits."""

    ARCHITECTURES: ClassVar = {"gemma2": "Gemma2ForCausalLM"}

    vocab_size: PositiveInt = 256000
    max_position_embeddings: PositiveInt = 8192
    sliding_window_pattern: PositiveInt = 2
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(super().attention_shape(index), soft_cap=self.attn_logit_softcapping or 0.0)


class Gemma3(_Gemma2Or3):
    """Gemma 3, which norms query and key heads, and rotates its two types of layer differently."""

    ARCHITECTURES: ClassVar = {
        "gemma3_text": "Gemma3ForCausalLM",
        "gemma3": "Gemma3ForConditionalGeneration",
    }
    HAS_FIXED_PATTERN: ClassVar = False

    vocab_size: PositiveInt = 262208
    rope_theta: PositiveFloat = 1e6
    rope_local_base_freq: PositiveFloat = 1e4

    @classmethod
    def keys_in_effect(cls, keys: Json) -> Json:
        """Drops a top-level original length, which counts only in a layer type's own settings."""
        return super().keys_in_effect(without_key(keys, "original_max_position_embeddings"))

    def rope_keys(self, index: int) -> Json:
        if self.layer_type(index) == SLIDING:
            return {"rope_theta": self.rope_local_base_freq, **self.rope_of(SLIDING)}
        return {"rope_theta": self.rope_theta, **self.rope_of(FULL), **(self.rope_scaling or {})}

    def attention_spec(self, layer: LayerWeights) -> AttentionSpec:
        queries, keys = layer.head_norms()
        return replace(super().attention_spec(layer), head_norms=(1 + queries, 1 + keys))

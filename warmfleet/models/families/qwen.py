"""Qwen2: Llama with biases on queries, keys and values. Qwen3 norms heads instead."""

from dataclasses import replace
from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from warmfleet.models.builder import AttentionSpec, Builder, Mixture, Normed, Routing, Term, V
from warmfleet.models.config import LayerShape
from warmfleet.models.families.llama import Llama
from warmfleet.models.family import SLIDING, experts_shape, without_key
from warmfleet.models.keys import Json
from warmfleet.models.weights import LayerWeights


class _Qwen(Llama):
    """The keys that Qwen2 and Qwen3 share."""

    max_position_embeddings: PositiveInt = 32768
    num_key_value_heads: PositiveInt | None = 32
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28  # Despite the name, the first layer that has one.

    def window(self, index: int) -> int | None:
        if self.layer_types:
            slides = self.layer_types[index] == SLIDING
        else:
            slides = index >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None


class Qwen2(_Qwen):
    """Qwen2 and Qwen2.5."""

    ARCHITECTURES: ClassVar = {"qwen2": "Qwen2ForCausalLM"}

    def attend(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        qkv = ops.linear(x, layer.qkv(bias=True))
        heads = ops.attention(qkv, self.attention_spec(layer))
        return ops.linear(heads, layer.out())


class Qwen25Vl(Qwen2):
    """The text model of Qwen2.5-VL."""

    ARCHITECTURES: ClassVar = {
        "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    }

    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6
    max_window_layers: int = 80


class Qwen3(_Qwen):
    """The dense Qwen3."""

    ARCHITECTURES: ClassVar = {"qwen3": "Qwen3ForCausalLM"}

    head_dim: PositiveInt | None = 128

    def attention_spec(self, layer: LayerWeights) -> AttentionSpec:
        return replace(super().attention_spec(layer), head_norms=layer.head_norms())


class Qwen3Vl(Qwen3):
    """The text model of Qwen3-VL."""

    ARCHITECTURES: ClassVar = {
        "qwen3_vl": "Qwen3VLForConditionalGeneration",
    }

    max_position_embeddings: PositiveInt = 128000
    rope_theta: PositiveFloat = 5e5

    @classmethod
    def keys_in_effect(cls, keys: Json) -> Json:
        """Drops the switch for a window, which this model never has."""
        return without_key(super().keys_in_effect(keys), "use_sliding_window")


class Qwen3Moe(Qwen3):
    """Qwen3 with experts in place of the MLP, in all layers or in some."""

    ARCHITECTURES: ClassVar = {"qwen3_moe": "Qwen3MoeForCausalLM"}

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    num_experts: PositiveInt = 128
    num_local_experts: PositiveInt | None = None  # the same, as transformers writes it
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def layer_shape(self, index: int) -> LayerShape:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return super().layer_shape(index)
        count = self.num_local_experts or self.num_experts
        experts = experts_shape(count, self.num_experts_per_tok, self.moe_intermediate_size)
        return LayerShape(self.attention_shape(index), mlp_size=0, experts=experts)

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> list[Term[V]]:
        if layer.whole.experts is None:
            return super().feed_forward(ops, layer, x)
        scores = ops.linear(x, layer.router("mlp.gate"))
        routing = Routing(
            scores, per_token=self.num_experts_per_tok, renormalizes=self.norm_topk_prob
        )
        return [Mixture(x, routing, layer.experts("mlp.experts", self.activation))]

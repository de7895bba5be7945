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
    max_position_embeddings: PositiveInt = 32768
    num_key_value_heads: PositiveInt | None = 32
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28  # Despite the name, the first layer that has one.

    def window(self, index: int) -> int | None:
        kinds = self.layer_types
        slides = kinds[index] == SLIDING if kinds else index >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None


class Qwen2(_Qwen):
    ARCHITECTURES: ClassVar = {"qwen2": "Qwen2ForCausalLM"}

    def attend(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        qkv = ops.linear(x, layer.qkv(bias=True))
        return ops.linear(ops.attention(qkv, self.spec(layer)), layer.out())


class Qwen25Vl(Qwen2):
    ARCHITECTURES: ClassVar = {
        "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    }

    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6
    max_window_layers: int = 80


class Qwen3(_Qwen):
    ARCHITECTURES: ClassVar = {"qwen3": "Qwen3ForCausalLM"}

    head_dim: PositiveInt | None = 128

    def spec(self, layer: LayerWeights) -> AttentionSpec:
        return replace(super().spec(layer), head_norms=layer.head_norms())


class Qwen3Vl(Qwen3):
    ARCHITECTURES: ClassVar = {
        "qwen3_vl": "Qwen3VLForConditionalGeneration",
    }

    max_position_embeddings: PositiveInt = 128000
    rope_theta: PositiveFloat = 5e5

    @classmethod
    def keys_in_effect(cls, keys: Json) -> Json:
        """Unlike Qwen3, it never has a window."""
        return without_key(super().keys_in_effect(keys), "use_sliding_window")


class Qwen3Moe(Qwen3):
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
        counts = self.num_local_experts or self.num_experts, self.num_experts_per_tok
        experts = experts_shape(*counts, self.moe_intermediate_size)
        return LayerShape(self.attention_shape(index), 0, experts)

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> list[Term[V]]:
        if layer.whole.experts is None:
            return super().feed_forward(ops, layer, x)
        scores = ops.linear(x, layer.router("mlp.gate"))
        routing = Routing(scores, self.num_experts_per_tok, self.norm_topk_prob)
        return [Mixture(x, routing, layer.experts("mlp.experts", self.activation))]

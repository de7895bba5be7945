"""Llama, and the layer that most other families vary."""

from typing import ClassVar

from warmfleet.models.builder import Activation, AttentionSpec, Builder, Normed, Term, V
from warmfleet.models.family import ACTIVATIONS, ActivationName, Family
from warmfleet.models.weights import LayerWeights, Weights


class Llama(Family):
    ARCHITECTURES: ClassVar = {"llama": "LlamaForCausalLM"}

    hidden_act: ActivationName = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.hidden_act]

    def build(self, ops: Builder[V], weights: Weights) -> None:
        x = self.decode(ops, weights, ops.embed(weights.embedding()))  # [tokens, hidden]
        ops.logits(ops.norm(x, weights.final_norm()), weights.head())

    def decode(self, ops: Builder[V], weights: Weights, x: V) -> V:
        for layer in weights.layers():
            normed = ops.norm(x, layer.norm("input_layernorm"))
            x = ops.add(x, self.attend(ops, layer, normed))
            normed = ops.norm(x, layer.norm("post_attention_layernorm"))
            x = ops.add(x, *self.feed_forward(ops, layer, normed))
        return x

    def attend(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        qkv = ops.linear(x, layer.qkv(bias=self.attention_bias))
        return ops.linear(ops.attention(qkv, self.spec(layer)), layer.out(self.attention_bias))

    def spec(self, layer: LayerWeights) -> AttentionSpec:
        return AttentionSpec(layer.index, layer.config.attentions[layer.index])

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> list[Term[V]]:
        return [ops.gated_mlp(x, layer.mlp("mlp", self.activation, self.mlp_bias))]

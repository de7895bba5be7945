"""Llama, and the layer that most other families vary."""

from typing import ClassVar

from warmfleet.models.builder import Activation, AttentionSpec, Builder, Normed, Term, V
from warmfleet.models.family import ACTIVATIONS, ActivationName, Family
from warmfleet.models.weights import LayerWeights, Weights


class Llama(Family):
    """Llama 2 and 3. Another family overrides `attend`, `attention_spec` or `feed_forward`."""

    ARCHITECTURES: ClassVar = {
        "llama": "LlamaForCausalLM",
        "idefics3": "Idefics3ForConditionalGeneration",
        "smolvlm": "SmolVLMForConditionalGeneration",
    }

    hidden_act: ActivationName = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.hidden_act]

    def build(self, ops: Builder[V], weights: Weights) -> None:
        x = ops.embed(weights.embedding())  # the residual stream, [tokens, hidden]
        x = self.run_layers(ops, weights, x)
        ops.logits(ops.norm(x, weights.final_norm()), weights.head())

    def run_layers(self, ops: Builder[V], weights: Weights, x: V) -> V:
        """Adds each layer's two branches to the residual stream `x`."""
        num_image_levels = weights.config.vision.num_levels if weights.config.vision else 0
        for layer in weights.layers():
            normed = ops.norm(x, layer.norm("input_layernorm"))
            x = ops.add(x, self.attend(ops, layer, normed))
            normed = ops.norm(x, layer.norm("post_attention_layernorm"))
            x = ops.add(x, *self.feed_forward(ops, layer, normed))
            if layer.index + 1 < num_image_levels:
                x = ops.add_image_features(x, layer.index + 1)
        return x

    def attend(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        """Returns a layer's attention branch."""
        qkv = ops.linear(x, layer.qkv(bias=self.attention_bias))
        heads = ops.attention(qkv, self.attention_spec(layer))  # [tokens, heads * head size]
        return ops.linear(heads, layer.out(self.attention_bias))

    def attention_spec(self, layer: LayerWeights) -> AttentionSpec:
        """Describes a layer's attention, with any weights inside it, such as norms on heads."""
        return AttentionSpec(layer.index, layer.config.attentions[layer.index])

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> list[Term[V]]:
        """Returns the terms of a layer's second branch: an MLP, experts, or both."""
        return [ops.gated_mlp(x, layer.mlp("mlp", self.activation, self.mlp_bias))]

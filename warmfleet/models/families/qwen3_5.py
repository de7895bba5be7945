"""Qwen3.5: gated DeltaNet in most layers and gated attention in the rest, dense or with experts.

Its norms store a weight's difference from 1, but for the one inside a DeltaNet layer. Its rotary
embedding has three axes, which for text are all the position.
"""

from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from warmfleet.models.builder import (
    SILU,
    AttentionSpec,
    Builder,
    Linear,
    Mixture,
    Normed,
    Routing,
    Term,
    V,
)
from warmfleet.models.config import DeltaNetShape, LayerShape
from warmfleet.models.family import FULL, Family, experts_shape
from warmfleet.models.keys import invalid
from warmfleet.models.mixers.recurrent import delta_net
from warmfleet.models.weights import LayerWeights, Weights, joined


class Qwen35(Family):
    """The dense Qwen3.5."""

    ARCHITECTURES: ClassVar = {
        "qwen3_5_text": "Qwen3_5ForCausalLM",
        "qwen3_5": "Qwen3_5ForConditionalGeneration",
    }
    LAYER_TYPES: ClassVar = (FULL, "linear_attention")

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 32768
    partial_rotary_factor: PositiveFloat = 0.25
    hidden_act: Literal["silu", "swish"] = "silu"
    attn_output_gate: Literal[True] = True
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4

    def layer_shape(self, index: int) -> LayerShape:
        if self.is_full(index, self.full_attention_interval):
            return super().layer_shape(index)
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise invalid("linear_num_key_heads (it must divide linear_num_value_heads)")
        mixer = DeltaNetShape(
            num_key_heads=self.linear_num_key_heads,
            num_value_heads=self.linear_num_value_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            conv_size=self.linear_conv_kernel_dim,
        )
        return LayerShape(mixer, self.intermediate_size)

    def build(self, ops: Builder[V], weights: Weights) -> None:
        x = ops.embed(weights.embedding())
        for layer in weights.layers():
            mix = self._recur if isinstance(layer.whole.mixer, DeltaNetShape) else self._attend
            normed = ops.norm(x, 1 + layer.norm("input_layernorm"))
            x = ops.add(x, mix(ops, layer, normed))
            normed = ops.norm(x, 1 + layer.norm("post_attention_layernorm"))
            x = ops.add(x, self.feed_forward(ops, layer, normed))
        ops.logits(ops.norm(x, 1 + weights.final_norm()), weights.head())

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        """Returns a layer's second branch."""
        return ops.gated_mlp(x, layer.mlp("mlp", SILU))

    def mtp_layer(self) -> Self:
        return self.model_copy(update={"num_hidden_layers": 1, "layer_types": [FULL]})

    def delta_projections(self, layer: LayerWeights, whole: DeltaNetShape) -> tuple[Linear, Linear]:
        """Reads a DeltaNet's projections: to q, k, v and z, and to b and a."""
        count = whole.num_value_heads
        heads = layer.shard.heads(count)
        keys = (whole.num_key_heads, whole.key_size)
        values = (count, whole.value_size)
        qkv = layer.fused("linear_attn.in_proj_qkv", [keys, keys, values])
        z = layer.fused("linear_attn.in_proj_z", [values])
        b = layer.inward("linear_attn.in_proj_b", count, heads)
        a = layer.inward("linear_attn.in_proj_a", count, heads)
        return joined([qkv, z]), joined([b, a])

    def _attend(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        """Returns the branch of a layer whose mixer is gated attention."""
        whole = self.attention_shape(layer.index)
        shape = layer.config.attentions[layer.index]  # with this rank's heads
        size = shape.head_size

        # In `q_proj` each head's query is followed by its gate. Attention wants the gates last.
        both = layer.fused("self_attn.q_proj", [(whole.num_heads, 2 * size)]).matrix
        rows = np.arange(2 * shape.num_heads * size, dtype=np.int32).reshape(-1, 2, size)
        q = Linear(both.rows(rows[:, 0].ravel()))
        gates = Linear(both.rows(rows[:, 1].ravel()))
        k = layer.fused("self_attn.k_proj", [(whole.num_kv_heads, size)])
        v = layer.fused("self_attn.v_proj", [(whole.num_kv_heads, size)])
        qkv = ops.linear(x, joined([q, k, v, gates]))

        query_norm, key_norm = layer.head_norms()
        head_norms = (1 + query_norm, 1 + key_norm)
        heads = ops.attention(qkv, AttentionSpec(layer.index, shape, head_norms, is_gated=True))
        return ops.linear(heads, layer.out())

    def _recur(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        """Returns the branch of a layer whose mixer is gated DeltaNet."""
        whole = layer.whole.mixer
        assert isinstance(whole, DeltaNetShape)
        qkvz, ba = self.delta_projections(layer, whole)
        return delta_net(ops, layer, x, "linear_attn", qkvz=qkvz, ba=ba)


class Qwen35Moe(Qwen35):
    """Qwen3.5 with experts, and a gated shared expert, in place of each MLP."""

    ARCHITECTURES: ClassVar = {
        "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
        "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    }

    intermediate_size: PositiveInt = 1  # Its config has none, as it has no plain MLP.
    num_key_value_heads: PositiveInt | None = 2
    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512

    def layer_shape(self, index: int) -> LayerShape:
        mixer = super().layer_shape(index).mixer
        experts = experts_shape(
            self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        )
        return LayerShape(mixer, self.shared_expert_intermediate_size, experts)

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        scores = ops.linear(x, layer.router("mlp.gate"))
        return Mixture(
            x,
            Routing(scores, per_token=self.num_experts_per_tok),
            layer.experts("mlp.experts", SILU),
            shared=layer.mlp("mlp.shared_expert", SILU),
            shared_gate=layer.inward("mlp.shared_expert_gate", 1).matrix,
        )

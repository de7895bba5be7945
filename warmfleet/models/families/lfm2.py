"""LFM2: gated short convolutions in most layers, attention in the rest; dense or with experts."""

from typing import ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from warmfleet.models.builder import SILU, AttentionSpec, Builder, Mixture, Normed, Routing, Term, V
from warmfleet.models.config import LayerShape, Mixer
from warmfleet.models.family import FULL, Family, experts_shape, without_key
from warmfleet.models.keys import Json
from warmfleet.models.mixers.recurrent import ConvSize, ShortConvShape, short_conv
from warmfleet.models.weights import LayerWeights, Weights

_MLP_NAMES = ("w1", "w3", "w2")  # gate, up and down


class Lfm2Base(Family):
    """What the dense LFM2 and the one with experts have in common."""

    LAYER_TYPES: ClassVar = (FULL, "conv")
    ALIASES: ClassVar = {"norm_eps": "rms_norm_eps"}

    max_position_embeddings: PositiveInt = 128000
    num_key_value_heads: PositiveInt | None = 8
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1000000.0
    tie_word_embeddings: bool = True
    conv_bias: bool = False
    conv_L_cache: ConvSize = 3

    @classmethod
    def keys_in_effect(cls, keys: Json) -> Json:
        if "tie_embedding" in keys:  # An alias would be passed over where it is false.
            keys = {**keys, "tie_word_embeddings": keys["tie_embedding"]}
        return super().keys_in_effect(without_key(keys, "rms_norm_eps"))

    def has_attention(self, index: int) -> bool:
        """Says whether a layer's mixer is attention."""
        return self.is_full(index, period=1)

    def mixer_shape(self, index: int) -> Mixer:
        """Returns a layer's mixer."""
        if self.has_attention(index):
            return self.attention_shape(index)
        return ShortConvShape(self.hidden_size, self.conv_L_cache)

    def build(self, ops: Builder[V], weights: Weights) -> None:
        x = ops.embed(weights.embedding())
        for layer in weights.layers():
            normed = ops.norm(x, layer.norm("operator_norm"))
            if self.has_attention(layer.index):
                x = ops.add(x, self._attend(ops, layer, normed))
            else:
                x = ops.add(x, short_conv(ops, layer, normed, "conv", self.conv_bias))
            x = ops.add(x, self.feed_forward(ops, layer, ops.norm(x, layer.norm("ffn_norm"))))
        final_norm = weights.floats("model.embedding_norm.weight", self.hidden_size)
        ops.logits(ops.norm(x, final_norm), weights.head())

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        """Returns a layer's second branch."""
        return ops.gated_mlp(x, layer.mlp("feed_forward", SILU, names=_MLP_NAMES))

    def _attend(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        shape = layer.config.attentions[layer.index]  # with this rank's heads
        size = shape.head_size
        query_norm = layer.floats("self_attn.q_layernorm.weight", size)
        key_norm = layer.floats("self_attn.k_layernorm.weight", size)
        spec = AttentionSpec(layer.index, shape, head_norms=(query_norm, key_norm))
        heads = ops.attention(ops.linear(x, layer.qkv()), spec)
        return ops.linear(heads, layer.out(name="self_attn.out_proj"))


class Lfm2(Lfm2Base):
    """The dense LFM2, and LFM2.5."""

    ARCHITECTURES: ClassVar = {"lfm2": "Lfm2ForCausalLM"}
    ALIASES: ClassVar = {**Lfm2Base.ALIASES, "block_ff_dim": "intermediate_size"}

    full_attn_idxs: list[int] | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1.0
    block_multiple_of: PositiveInt = 256

    def has_attention(self, index: int) -> bool:
        if self.layer_types or self.full_attn_idxs is None:
            return super().has_attention(index)
        return index in self.full_attn_idxs

    def layer_shape(self, index: int) -> LayerShape:
        size = self.intermediate_size
        if self.block_auto_adjust_ff_dim:  # as in Llama's own code
            size = 2 * size // 3
            if self.block_ffn_dim_multiplier is not None:
                size = int(self.block_ffn_dim_multiplier * size)
                size += -size % self.block_multiple_of
        return LayerShape(self.mixer_shape(index), size)


class Lfm2Moe(Lfm2Base):
    """LFM2 with experts in place of all but its first MLPs."""

    ARCHITECTURES: ClassVar = {"lfm2_moe": "Lfm2MoeForCausalLM"}

    num_dense_layers: NonNegativeInt = 2
    num_experts: PositiveInt = 32
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0

    def layer_shape(self, index: int) -> LayerShape:
        if index < self.num_dense_layers:
            return LayerShape(self.mixer_shape(index), self.intermediate_size)
        experts = experts_shape(
            self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        )
        return LayerShape(self.mixer_shape(index), 0, experts)

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        if not layer.whole.experts:
            return super().feed_forward(ops, layer, x)
        bias = None
        if self.use_expert_bias:
            bias = layer.floats("feed_forward.expert_bias", self.num_experts)
        routing = Routing(
            ops.linear(x, layer.router("feed_forward.gate")),
            per_token=self.num_experts_per_tok,
            renormalizes=self.norm_topk_prob,
            score_function="sigmoid",
            bias=bias,
            scale=self.routed_scaling_factor,
        )
        return Mixture(x, routing, layer.experts("feed_forward.experts", SILU, _MLP_NAMES))

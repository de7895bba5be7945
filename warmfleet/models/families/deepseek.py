"""The families with latent attention: DeepSeek V3 and R1, Kimi K2, and GLM-4.7-Flash."""

from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from warmfleet.models.builder import (
    AttentionSpec,
    Builder,
    LatentWeights,
    Linear,
    Normed,
    Product,
    Term,
    V,
)
from warmfleet.models.config import AttentionShape, LatentShape
from warmfleet.models.families.routed import DeepseekMoe
from warmfleet.models.keys import invalid, unsupported
from warmfleet.models.matrix import Matrix
from warmfleet.models.rope import pairs_apart, read_rope, yarn_score_factor
from warmfleet.models.weights import LayerWeights

LATENT_EPS = 1e-6  # The norms of both latents ignore `rms_norm_eps`.


class DeepseekV3(DeepseekMoe):
    """DeepSeek V3, V3.1 and R1, and Kimi K2 and K2.5's text model, which have the same layer.

    A token's keys and values, for all heads, are linear in one short *latent*. Only that is cached,
    with one rotated key that all heads share. Queries come through a latent of their own.
    """

    ARCHITECTURES: ClassVar = {
        "deepseek_v3": "DeepseekV3ForCausalLM",
        "kimi_k2": "DeepseekV3ForCausalLM",
        "kimi_k25": "KimiK25ForConditionalGeneration",
    }

    max_position_embeddings: PositiveInt = 4096
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    @property
    def query_size(self) -> int:
        """The size of a query head, before it is folded."""
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    def has_experts(self, index: int) -> bool:
        if self.mlp_layer_types is None:
            return super().has_experts(index)
        if index >= len(self.mlp_layer_types):
            raise invalid("mlp_layer_types (it must name every layer)")
        return self.mlp_layer_types[index] == "sparse"

    def mtp_layer(self) -> Self:
        return super().mtp_layer().model_copy(update={"mlp_layer_types": None})

    def attention_shape(self, index: int) -> AttentionShape:
        if self.qk_rope_head_dim % 2:
            raise invalid("qk_rope_head_dim (it must be even)")
        rope_keys = self.rope_keys(index)
        if rope_keys["partial_rotary_factor"] != 1:
            raise unsupported("partial_rotary_factor", rope_keys["partial_rotary_factor"])
        return AttentionShape(
            num_heads=self.num_attention_heads,
            num_kv_heads=1,
            head_size=self.kv_lora_rank + self.qk_rope_head_dim,
            rope=read_rope(rope_keys, self.qk_rope_head_dim),
            scale=self.query_size**-0.5 * yarn_score_factor(rope_keys),
            latent=LatentShape(
                size=self.kv_lora_rank,
                key_size=self.qk_nope_head_dim,
                value_size=self.v_head_dim,
                query_rank=self.q_lora_rank or 0,
            ),
        )

    def tensor_name(self, stored: str) -> str:
        """Counts Kimi K2.5's projector with its tower. transformers saves its layers as blocks."""
        name = stored.replace("mm_projector.", "vision_projector.")
        return name.replace("language_model.model.blocks.", "model.layers.")

    def attend(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        queries = self.query_product(ops, layer, self.query_source(ops, layer, x))
        latents = self.latent_product(ops, layer, x)
        heads = ops.attention(queries, self.attention_spec(layer), latents)
        return ops.linear(heads, layer.out(self.attention_bias))

    def attention_spec(self, layer: LayerWeights) -> AttentionSpec:
        shape = layer.config.attentions[layer.index]
        return AttentionSpec(layer.index, shape, latent=self.latent_weights(layer))

    def query_source(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Normed[V]:
        """Returns what the queries are projected from: their normed latent, or else `x`."""
        if self.q_lora_rank is None:
            return x
        down = layer.inward("self_attn.q_a_proj", self.q_lora_rank, bias=self.attention_bias)
        latent = ops.compute("query latent", ops.linear(x, down))
        weight = layer.floats("self_attn.q_a_layernorm.weight", self.q_lora_rank)
        return ops.norm(latent, weight, LATENT_EPS)

    def query_product(self, ops: Builder[V], layer: LayerWeights, source: Normed[V]) -> Product[V]:
        """Returns this rank's query heads, each with its rotated part last."""
        name = "self_attn.q_proj" if self.q_lora_rank is None else "self_attn.q_b_proj"
        shape = self.num_attention_heads * self.query_size, len(source.weight)
        rows = layer.shard.heads(self.num_attention_heads, self.query_size)
        projection = Linear(layer.matrix(name, shape, rows))
        return ops.linear(source, self._with_pairs_apart(projection, self.query_size))

    def latent_product(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Product[V]:
        """Returns the latent and then the shared key. Every rank computes and stores all of it."""
        size = self.kv_lora_rank + self.qk_rope_head_dim
        projection = layer.inward("self_attn.kv_a_proj_with_mqa", size, bias=self.attention_bias)
        return ops.linear(x, self._with_pairs_apart(projection, size))

    def latent_weights(self, layer: LayerWeights) -> LatentWeights:
        """Cuts the projection from the latent into each head's matrix of keys, and of values."""
        rank = self.kv_lora_rank
        height = self.qk_nope_head_dim + self.v_head_dim
        rows = layer.shard.heads(self.num_attention_heads, height)
        stored = layer.matrix(
            "self_attn.kv_b_proj", (self.num_attention_heads * height, rank), rows
        )
        # Keys are multiplied along their outputs, across any groups of scales, so they are widened.
        weights = stored.values if stored.scales is None else stored.float32()
        keys, values = np.split(weights.reshape(-1, height, rank), [self.qk_nope_head_dim], 1)
        return LatentWeights(
            norm=np.asarray(layer.floats("self_attn.kv_a_layernorm.weight", rank)),
            eps=LATENT_EPS,
            keys=[Matrix(np.ascontiguousarray(each.T)) for each in keys],
            values=[Matrix(each) for each in values],
        )

    def _with_pairs_apart(self, projection: Linear, head_size: int) -> Linear:
        """Reorders the rotated end of each head, if the checkpoint has its pairs side by side."""
        if not self.rope_interleave:
            return projection
        num_heads = projection.matrix.shape[0] // head_size
        order = pairs_apart(num_heads, head_size, first=head_size - self.qk_rope_head_dim)
        bias = None if projection.bias is None else projection.bias[order]
        return Linear(projection.matrix.rows(order), bias)


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash, which has other defaults."""

    ARCHITECTURES: ClassVar = {"glm4_moe_lite": "Glm4MoeLiteForCausalLM"}
    ALIASES: ClassVar = {**DeepseekV3.ALIASES, "head_dim": "qk_rope_head_dim"}

    max_position_embeddings: PositiveInt = 202752
    rms_norm_eps: PositiveFloat = 1e-5
    q_lora_rank: PositiveInt | None = 768
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    first_k_dense_replace: NonNegativeInt = 1
    moe_intermediate_size: PositiveInt = 1536
    n_routed_experts: PositiveInt = 64
    num_experts_per_tok: PositiveInt = 4
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.8

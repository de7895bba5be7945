"""GLM-4.5 to 4.7: DeepSeek V3's experts behind ordinary attention that rotates half a head."""

from dataclasses import replace
from typing import ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from warmfleet.models.builder import AttentionSpec, Builder, Normed, Term, V
from warmfleet.models.families.routed import DeepseekMoe
from warmfleet.models.weights import LayerWeights


class Glm4Moe(DeepseekMoe):
    """GLM-4.5, GLM-4.5-Air, GLM-4.6 and GLM-4.7."""

    ARCHITECTURES: ClassVar = {"glm4_moe": "Glm4MoeForCausalLM"}

    max_position_embeddings: PositiveInt = 131072
    num_key_value_heads: PositiveInt | None = 8
    rms_norm_eps: PositiveFloat = 1e-5
    partial_rotary_factor: PositiveFloat = 0.5
    use_qk_norm: bool = False
    first_k_dense_replace: NonNegativeInt = 1
    moe_intermediate_size: PositiveInt = 1408
    n_routed_experts: PositiveInt = 128
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.0

    def attend(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        qkv = ops.linear(x, layer.qkv(bias=self.attention_bias))
        heads = ops.attention(qkv, self.attention_spec(layer))
        return ops.linear(heads, layer.out())  # It never has a bias.

    def attention_spec(self, layer: LayerWeights) -> AttentionSpec:
        spec = super().attention_spec(layer)
        return replace(spec, head_norms=layer.head_norms()) if self.use_qk_norm else spec

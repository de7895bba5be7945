"""MiniMax M2: experts chosen by a sigmoid with a bias, and one norm across all heads."""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from warmfleet.core.arrays import Floats
from warmfleet.models.builder import AttentionSpec, Builder, Mixture, Normed, Routing, Term, V
from warmfleet.models.config import LayerShape
from warmfleet.models.families.llama import Llama
from warmfleet.models.family import FULL, experts_shape
from warmfleet.models.keys import Json
from warmfleet.models.weights import LayerWeights


class MiniMaxM2(Llama):
    """MiniMax M2, M2.1, M2.5 and M2.7."""

    ARCHITECTURES: ClassVar = {"minimax_m2": "MiniMaxM2ForCausalLM"}
    LAYER_TYPES: ClassVar = (FULL,)
    ALIASES: ClassVar = {"num_experts": "num_local_experts"}

    max_position_embeddings: PositiveInt = 196608
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    rope_theta: PositiveFloat = 5e6
    num_local_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    # The published configs state these, for their own code. Every release has the same values.
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    use_routing_bias: Literal[True] = True
    scoring_func: Literal["sigmoid"] = "sigmoid"
    shared_intermediate_size: Literal[0] = 0
    attn_type_list: tuple[Literal[1], ...] = ()  # 1 is full attention
    sliding_window: None = None

    @classmethod
    def keys_in_effect(cls, keys: Json) -> Json:
        """Reads `rotary_dim`, by which the published configs say how much of a head is rotated."""
        rotated = keys.get("rotary_dim")
        head_size = keys.get("head_dim", cls.model_fields["head_dim"].default)
        if isinstance(rotated, int) and isinstance(head_size, int) and head_size:
            keys = {"partial_rotary_factor": rotated / head_size, **keys}
        return super().keys_in_effect(keys)

    def layer_shape(self, index: int) -> LayerShape:
        experts = experts_shape(
            self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        )
        return LayerShape(self.attention_shape(index), mlp_size=0, experts=experts)

    def attention_spec(self, layer: LayerWeights) -> AttentionSpec:
        whole = self.attention_shape(layer.index)

        def own_columns(name: str, num_heads: int) -> Floats:
            weight = layer.floats(f"self_attn.{name}.weight", num_heads * whole.head_size)
            return weight[layer.shard.heads(num_heads, whole.head_size)]

        norms = own_columns("q_norm", whole.num_heads), own_columns("k_norm", whole.num_kv_heads)
        return replace(super().attention_spec(layer), wide_norms=norms)

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> list[Term[V]]:
        module = "mlp" if layer.has("mlp.gate.weight") else "block_sparse_moe"
        routing = Routing(
            ops.linear(x, layer.router(f"{module}.gate")),
            per_token=self.num_experts_per_tok,
            score_function="sigmoid",
            bias=layer.floats(f"{module}.e_score_correction_bias", self.num_local_experts),
        )
        experts = layer.experts(f"{module}.experts", self.activation, ("w1", "w3", "w2"))
        return [Mixture(x, routing, experts)]

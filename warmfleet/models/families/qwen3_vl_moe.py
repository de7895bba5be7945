"""The text model of Qwen3-VL with experts: Qwen3's, whose router always renormalises."""

from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from warmfleet.models.builder import Builder, Mixture, Normed, Routing, Term, V
from warmfleet.models.families.qwen import Qwen3Moe
from warmfleet.models.family import without_key
from warmfleet.models.keys import Json
from warmfleet.models.weights import LayerWeights


class Qwen3VlMoe(Qwen3Moe):
    """Qwen3-VL-30B-A3B and its larger sibling."""

    ARCHITECTURES: ClassVar = {"qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration"}

    max_position_embeddings: PositiveInt = 128000
    num_key_value_heads: PositiveInt | None = 16
    rope_theta: PositiveFloat = 5e5
    num_experts: PositiveInt = 60
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1408

    @classmethod
    def keys_in_effect(cls, keys: Json) -> Json:
        """Drops the switches that this model lacks: for a window, and for the router's sum."""
        keys = without_key(super().keys_in_effect(keys), "use_sliding_window")
        return without_key(keys, "norm_topk_prob")

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> list[Term[V]]:
        if layer.whole.experts is None:
            return super().feed_forward(ops, layer, x)
        routing = Routing(ops.linear(x, layer.router("mlp.gate")), self.num_experts_per_tok)
        # The published checkpoints have each expert's inputs first, and transformers its outputs.
        down_shape = layer.stored_shape("mlp.experts.down_proj")
        is_transposed = down_shape is not None and down_shape[1] != self.hidden_size
        experts = layer.experts("mlp.experts", self.activation, is_transposed=is_transposed)
        return [Mixture(x, routing, experts)]

"""Mistral: Llama with a window. Mixtral: Mistral with experts."""

from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from warmfleet.models.builder import Builder, Mixture, Normed, Routing, Term, V
from warmfleet.models.config import LayerShape
from warmfleet.models.families.llama import Llama
from warmfleet.models.family import FULL, experts_shape, without_key
from warmfleet.models.keys import Json
from warmfleet.models.weights import LayerWeights


class Mistral(Llama):
    """Mistral and Ministral. Each layer has the window, unless `layer_types` says otherwise."""

    ARCHITECTURES: ClassVar = {
        "mistral": "MistralForCausalLM",
        "ministral": "MinistralForCausalLM",
        "mistral3": "Mistral3ForConditionalGeneration",
    }

    max_position_embeddings: PositiveInt = 131072
    num_key_value_heads: PositiveInt | None = 8
    sliding_window: PositiveInt | None = 4096

    def window(self, index: int) -> int | None:
        if self.layer_types and self.layer_types[index] == FULL:
            return None
        return self.sliding_window


class Mixtral(Mistral):
    """Mixtral, which has experts in place of each MLP."""

    ARCHITECTURES: ClassVar = {"mixtral": "MixtralForCausalLM"}
    ALIASES: ClassVar = {"num_experts": "num_local_experts"}

    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6
    sliding_window: PositiveInt | None = None
    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2

    @classmethod
    def keys_in_effect(cls, keys: Json) -> Json:
        """Drops `layer_types`, since Mixtral has its window in every layer whatever that says."""
        keys = super().keys_in_effect(keys)
        layer_types = keys.get("layer_types")
        if keys.get("sliding_window") and isinstance(layer_types, list) and FULL in layer_types:
            return without_key(keys, "layer_types")
        return keys

    def layer_shape(self, index: int) -> LayerShape:
        experts = experts_shape(
            self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        )
        return LayerShape(self.attention_shape(index), mlp_size=0, experts=experts)

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> list[Term[V]]:
        module = "mlp" if layer.has("mlp.gate.weight") else "block_sparse_moe"
        scores = ops.linear(x, layer.router(f"{module}.gate"))
        routing = Routing(scores, per_token=self.num_experts_per_tok)
        experts = layer.experts(f"{module}.experts", self.activation, ("w1", "w3", "w2"))
        return [Mixture(x, routing, experts)]

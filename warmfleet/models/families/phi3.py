"""Phi-3 and Phi-4: Mistral with fused projections, which may rotate only a part of each head."""

from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from warmfleet.models.builder import Builder, Normed, Term, V
from warmfleet.models.families.llama import Llama
from warmfleet.models.keys import Json, unsupported
from warmfleet.models.weights import LayerWeights


class Phi3(Llama):
    """Phi-3 and Phi-4, except those that stretch their context with `longrope`."""

    ARCHITECTURES: ClassVar = {"phi3": "Phi3ForCausalLM"}

    max_position_embeddings: PositiveInt = 4096
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None

    def window(self, index: int) -> int | None:
        return self.sliding_window

    def rope_keys(self, index: int) -> Json:
        keys = super().rope_keys(index)
        if "short_factor" in keys:  # Some configs call it YaRN.
            raise unsupported("rope_scaling", "longrope")
        return keys

    def attend(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        shape = self.attention_shape(layer.index)
        queries = (shape.num_heads, shape.head_size)
        keys = (shape.num_kv_heads, shape.head_size)
        qkv = ops.linear(x, layer.fused("self_attn.qkv_proj", [queries, keys, keys]))
        heads = ops.attention(qkv, self.attention_spec(layer))
        return ops.linear(heads, layer.out())

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> list[Term[V]]:
        mlp = layer.mlp("mlp", self.activation, names=("gate_up_proj", "down_proj"))
        return [ops.gated_mlp(x, mlp)]

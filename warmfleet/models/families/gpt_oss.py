"""gpt-oss: experts with a clamped gate, a sink for each head, and a window in every other layer."""

from dataclasses import replace
from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from warmfleet.models.builder import (
    Activation,
    AttentionSpec,
    Builder,
    Linear,
    Mixture,
    Mlp,
    Normed,
    Routing,
    Term,
    V,
)
from warmfleet.models.config import LayerShape
from warmfleet.models.families.llama import Llama
from warmfleet.models.family import experts_shape
from warmfleet.models.keys import Json
from warmfleet.models.weights import LayerWeights

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(Llama):
    ARCHITECTURES: ClassVar = {"gpt_oss": "GptOssForCausalLM"}
    ALIASES: ClassVar = {"num_experts": "num_local_experts"}

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 150000.0
    attention_bias: bool = True
    sliding_window: PositiveInt | None = 128
    num_local_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    def window(self, index: int) -> int | None:
        return None if self.is_full(index, 2) else self.sliding_window

    def rope_keys(self, index: int) -> Json:
        keys = super().rope_keys(index)
        return keys if self.rope_scaling or self.rope_parameters else {**keys, **_YARN}

    def layer_shape(self, index: int) -> LayerShape:
        counts = self.num_local_experts, self.num_experts_per_tok
        experts = experts_shape(*counts, self.intermediate_size)
        return LayerShape(self.attention_shape(index), 0, experts)

    def spec(self, layer: LayerWeights) -> AttentionSpec:
        heads = self.num_attention_heads
        sinks = layer.floats("self_attn.sinks", heads)[layer.shard.heads(heads)]
        return replace(super().spec(layer), sinks=sinks)

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> list[Term[V]]:
        scores = ops.linear(x, layer.router("mlp.router", bias=True))
        return [Mixture(x, Routing(scores, self.num_experts_per_tok), self._experts(layer))]

    def _experts(self, layer: LayerWeights) -> list[Mlp]:
        """The rows of gates, and of what they gate, take turns."""
        inward, outward = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
        count, own = self.num_local_experts, layer.shard.part(self.intermediate_size)
        biases = layer.floats(f"{inward}_bias", count, 2 * self.intermediate_size)
        gates, ups = (
            map(
                Linear,
                layer.experts_inward(inward, rows, is_transposed=True),
                biases[:, rows].copy(),
            )
            for rows in (range(2 * own.start + first, 2 * own.stop, 2) for first in (0, 1))
        )
        last_biases = layer.once(layer.floats(f"{outward}_bias", count, self.hidden_size))
        downs = map(Linear, layer.experts_outward(outward, is_transposed=True), last_biases)
        activation = Activation("clamped", self.swiglu_alpha, self.swiglu_limit)
        return [Mlp(*each, activation) for each in zip(gates, ups, downs, strict=True)]

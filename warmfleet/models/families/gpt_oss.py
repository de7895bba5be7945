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
    """OpenAI's gpt-oss, whose router and experts have biases."""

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
        experts = experts_shape(
            self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        )
        return LayerShape(self.attention_shape(index), mlp_size=0, experts=experts)

    def attention_spec(self, layer: LayerWeights) -> AttentionSpec:
        heads = self.num_attention_heads
        sinks = layer.floats("self_attn.sinks", heads)[layer.shard.heads(heads)]
        return replace(super().attention_spec(layer), sinks=sinks)

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> list[Term[V]]:
        scores = ops.linear(x, layer.router("mlp.router", bias=True))
        routing = Routing(scores, per_token=self.num_experts_per_tok)
        return [Mixture(x, routing, self._experts(layer))]

    def _experts(self, layer: LayerWeights) -> list[Mlp]:
        """Reads this rank's part of each expert."""
        # The even rows of `gate_up_proj` are the gate's, and the odd ones are what it gates.
        own = layer.shard.part(self.intermediate_size)
        gates = self._inward(layer, range(2 * own.start, 2 * own.stop, 2))
        ups = self._inward(layer, range(2 * own.start + 1, 2 * own.stop, 2))

        name = "mlp.experts.down_proj"
        biases = layer.floats(f"{name}_bias", self.num_local_experts, self.hidden_size)
        matrices = layer.experts_outward(name, is_transposed=True)
        downs = map(Linear, matrices, layer.on_first_rank(biases))

        activation = Activation("clamped", self.swiglu_alpha, self.swiglu_limit)
        return [
            Mlp(gate, up, down, activation)
            for gate, up, down in zip(gates, ups, downs, strict=True)
        ]

    def _inward(self, layer: LayerWeights, rows: range) -> list[Linear]:
        """Reads these rows of each expert's `gate_up_proj`, with their biases."""
        name = "mlp.experts.gate_up_proj"
        biases = layer.floats(f"{name}_bias", self.num_local_experts, 2 * self.intermediate_size)
        matrices = layer.experts_inward(name, rows, is_transposed=True)
        return list(map(Linear, matrices, biases[:, rows].copy()))

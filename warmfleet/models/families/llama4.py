"""Llama 4's text model: one routed expert for a token, and two kinds of attention.

Most layers rotate, and attend within fixed chunks. The others attend to the whole context with no
rotation, and sharpen a query as its position grows.
"""

from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from warmfleet.models.builder import (
    AttentionSpec,
    Builder,
    Linear,
    Mixture,
    Normed,
    Routing,
    Term,
    V,
)
from warmfleet.models.config import (
    AttentionShape,
    LayerShape,
    ModelConfig,
    QueryTemperature,
    Rope,
)
from warmfleet.models.families.llama import Llama
from warmfleet.models.family import FULL, experts_shape
from warmfleet.models.keys import invalid
from warmfleet.models.rope import pairs_apart
from warmfleet.models.weights import LayerWeights, joined

_CHUNKED = "chunked_attention"


class Llama4(Llama):
    """Llama 4 Scout and Maverick, without their vision tower."""

    ARCHITECTURES: ClassVar = {
        "llama4_text": "Llama4ForCausalLM",
        "llama4": "Llama4ForConditionalGeneration",
    }
    LAYER_TYPES: ClassVar = (FULL, _CHUNKED)

    max_position_embeddings: PositiveInt = 131072
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 5e5
    mlp_bias: Literal[False] = False
    intermediate_size_mlp: PositiveInt = 16384  # of a dense layer; the other size is an expert's
    num_local_experts: PositiveInt = 16
    num_experts_per_tok: Literal[1] = 1
    moe_layers: tuple[int, ...] | None = None
    interleave_moe_layer_step: PositiveInt = 1
    use_qk_norm: bool = True
    no_rope_layers: tuple[int, ...] = ()  # Despite the name, 1 for each layer that rotates.
    no_rope_layer_interval: PositiveInt = 4
    attention_chunk_size: PositiveInt | None = 8192
    attn_temperature_tuning: bool | int = True  # The first published configs say 4.
    floor_scale: PositiveInt = 8192
    attn_scale: NonNegativeFloat = 0.1

    def shape(self) -> ModelConfig:
        if 0 < len(self.no_rope_layers) < self.num_hidden_layers:
            raise invalid("no_rope_layers (it must name every layer)")
        return super().shape()

    def rotates(self, index: int) -> bool:
        """Says whether a layer has a rotary embedding."""
        if self.no_rope_layers:
            return bool(self.no_rope_layers[index])
        return (index + 1) % self.no_rope_layer_interval != 0

    def has_experts(self, index: int) -> bool:
        """Says whether a layer has experts, and not a plain MLP."""
        if self.moe_layers is not None:
            return index in self.moe_layers
        return (index + 1) % self.interleave_moe_layer_step == 0

    def window(self, index: int) -> int | None:
        is_chunked = (
            self.layer_types[index] == _CHUNKED if self.layer_types else self.rotates(index)
        )
        return self.attention_chunk_size if is_chunked else None

    def attention_shape(self, index: int) -> AttentionShape:
        shape = super().attention_shape(index)
        shape = replace(shape, is_chunked=bool(shape.window))
        if self.rotates(index):
            if 2 * len(shape.rope.frequencies) < shape.head_size:
                raise invalid("partial_rotary_factor (Llama 4 rotates whole heads)")
            if self.use_qk_norm:
                # The norm follows the rotation, and so undoes any factor on cosines and sines.
                return replace(shape, rope=replace(shape.rope, factor=1.0))
            return shape
        temperature = None
        if self.attn_temperature_tuning:
            temperature = QueryTemperature(self.attn_scale, self.floor_scale, offset=1)
        return replace(shape, rope=Rope(()), temperature=temperature)

    def layer_shape(self, index: int) -> LayerShape:
        attention = self.attention_shape(index)
        if not self.has_experts(index):
            return LayerShape(attention, self.intermediate_size_mlp)
        experts = experts_shape(self.num_local_experts, 1, self.intermediate_size)
        return LayerShape(attention, self.intermediate_size, experts)

    def attend(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        shape = layer.config.attentions[layer.index]  # with this rank's heads
        bias = self.attention_bias
        # The checkpoint rotates neighbours. Reordering queries and keys alike changes no score.
        order = pairs_apart(shape.num_heads + shape.num_kv_heads, shape.head_size)
        qk = layer.qkv("qk", bias)
        qk = Linear(qk.matrix.rows(order), None if qk.bias is None else qk.bias[order])
        qkv = ops.linear(x, joined([qk, layer.qkv("v", bias)]))

        spec = AttentionSpec(layer.index, shape)
        if self.use_qk_norm and self.rotates(layer.index):
            ones = np.ones(shape.head_size, np.float32)  # The norm has no weight.
            spec = replace(spec, head_norms=(ones, ones))
        return ops.linear(ops.attention(qkv, spec), layer.out(bias))

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> list[Term[V]]:
        if layer.whole.experts is None:
            return [ops.gated_mlp(x, layer.mlp("feed_forward", self.activation))]
        # The score weighs the expert's input. Its result has the weight of a lone choice, 1.
        routing = Routing(ops.linear(x, layer.router("feed_forward.router")), per_token=1)
        # Quantized checkpoints have a module for each expert.
        experts = layer.experts("feed_forward.experts", self.activation, is_transposed=True)
        shared = layer.mlp("feed_forward.shared_expert", self.activation)
        return [Mixture(x, routing, experts, gates_input=True), ops.gated_mlp(x, shared)]

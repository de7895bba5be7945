"""Gemma 4: Gemma 3 with normed values, and larger heads where attention is full.

By its size, it also has keys that serve as values, experts beside each MLP, an embedding for each
layer, or last layers that read the keys and values of earlier ones.
"""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from warmfleet.models.builder import (
    AttentionSpec,
    Builder,
    GatedInput,
    Linear,
    Mixture,
    Normed,
    Routing,
    V,
)
from warmfleet.models.config import LayerShape, ModelConfig
from warmfleet.models.families.gemma import GemmaKeys
from warmfleet.models.family import FULL, SLIDING, experts_shape
from warmfleet.models.keys import Json, invalid, unsupported
from warmfleet.models.shard import shifted
from warmfleet.models.weights import LayerWeights, Weights

_ROPES: dict[str, Json] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Gemma4(GemmaKeys):
    """Gemma 4, in all its sizes."""

    ARCHITECTURES: ClassVar = {
        "gemma4_text": "Gemma4ForCausalLM",
        "gemma4": "Gemma4ForConditionalGeneration",
    }

    vocab_size: PositiveInt = 262144
    num_hidden_layers: PositiveInt = 30
    sliding_window: PositiveInt | None = 512
    use_bidirectional_attention: Literal["vision", False] = False
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    # The two keys above, as transformers writes them: by the index of a layer.
    per_layer_config: (
        dict[int, dict[Literal["head_dim", "num_key_value_heads"], PositiveInt]] | None
    ) = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: NonNegativeInt = 256
    vocab_size_per_layer_input: int = 262144
    enable_moe_block: bool = False
    num_experts: NonNegativeInt = 0
    top_k_experts: NonNegativeInt = 0
    moe_intermediate_size: NonNegativeInt = 0

    @classmethod
    def keys_in_effect(cls, keys: Json) -> Json:
        """Takes `rope_scaling` as another name for `rope_parameters`, as transformers does."""
        keys = super().keys_in_effect(keys)
        if keys.get("partial_rotary_factor") not in (None, 1):
            raise invalid(f"partial_rotary_factor (it must be inside rope_parameters.{FULL})")
        scaling = keys.get("rope_scaling")
        if not scaling or scaling == keys.get("rope_parameters"):
            return keys
        if not isinstance(scaling, dict) or scaling.keys() != {FULL, SLIDING}:
            raise invalid(f"rope_scaling (it needs a part for each of {FULL} and {SLIDING})")
        return {**keys, "rope_parameters": scaling}

    def layer_type(self, index: int) -> str:
        return FULL if index == self.num_hidden_layers - 1 else super().layer_type(index)

    def rope_keys(self, index: int) -> Json:
        return self.rope_of(self.layer_type(index)) or _ROPES[self.layer_type(index)]

    def shape(self) -> ModelConfig:
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            raise unsupported("vocab_size_per_layer_input", self.vocab_size_per_layer_input)
        return replace(super().shape(), layer_input_size=self.hidden_size_per_layer_input)

    def layer_shape(self, index: int) -> LayerShape:
        source = self._kv_layer(index)
        attention = replace(self.attention_shape(index), scale=1.0, kv_layer=source)
        experts = None
        if self.enable_moe_block:
            experts = experts_shape(
                self.num_experts, self.top_k_experts, self.moe_intermediate_size
            )
        mlp_size = self.intermediate_size
        if self.use_double_wide_mlp and source is not None:
            mlp_size *= 2
        return LayerShape(attention, mlp_size, experts)

    def kv_heads(self, index: int) -> tuple[int | None, int | None]:
        count, size = super().kv_heads(index)
        if self.per_layer_config is not None:
            source = self._kv_layer(index)
            own = self.per_layer_config.get(index if source is None else source, {})
            return own.get("num_key_value_heads", count), own.get("head_dim", size)
        if self.layer_type(index) == SLIDING:
            return count, size
        if self.attention_k_eq_v:
            count = self.num_global_key_value_heads or count
        return count, self.global_head_dim

    def _kv_layer(self, index: int) -> int | None:
        """Returns the layer whose keys and values this one reads, or None if it has its own.

        That is the last layer of the same type that has its own.
        """
        num_own = self.num_hidden_layers - self.num_kv_shared_layers
        if index < num_own:
            return None
        alike = [each for each in range(num_own) if self.layer_type(each) == self.layer_type(index)]
        if not alike:
            raise invalid("num_kv_shared_layers (each kind of layer needs one with its own keys)")
        return alike[-1]

    def build(self, ops: Builder[V], weights: Weights) -> None:
        x = ops.embed(weights.embedding(), self.hidden_size**0.5)
        inputs = self._layer_inputs(ops, weights, x) if self.hidden_size_per_layer_input else None
        for layer in weights.layers():
            x = ops.add(x, self._attend(ops, layer, x))
            branch = self._feed_forward(ops, layer, x)
            if inputs is not None:
                x = ops.add(x, branch)
                branch = self._own_input(ops, layer, x, inputs)
            x = ops.add(x, branch, scale=float(layer.floats("layer_scalar", 1)[0]))
        normed = ops.norm(x, weights.final_norm())
        ops.logits(normed, weights.head(), self.final_logit_softcapping or 0.0)

    def _attend(self, ops: Builder[V], layer: LayerWeights, x: V) -> Normed[V]:
        """Returns the attention branch, normed on both sides."""
        shape = layer.config.attentions[layer.index]
        if shape.kv_layer is None:
            has_values = not self.attention_k_eq_v or self.layer_type(layer.index) == SLIDING
            projections = "qkv" if has_values else "qkk"
            norms = layer.head_norms()
        else:
            projections = "q"
            norms = layer.head_norms("qq")  # It has no keys, so the second is never used.
        normed = ops.norm(x, layer.norm("input_layernorm"))
        qkv = ops.linear(normed, layer.qkv(projections, self.attention_bias))
        spec = AttentionSpec(layer.index, shape, head_norms=norms, norms_values=True)
        heads = ops.attention(qkv, spec)
        branch = ops.total(ops.linear(heads, layer.out(self.attention_bias)))
        return ops.norm(branch, layer.norm("post_attention_layernorm"))

    def _feed_forward(self, ops: Builder[V], layer: LayerWeights, x: V) -> Normed[V]:
        """Returns the branch of the MLP and of any experts, which have norms of their own."""
        normed = ops.norm(x, layer.norm("pre_feedforward_layernorm"))
        branch = ops.total(ops.gated_mlp(normed, layer.mlp("mlp", self.activation)))
        if self.enable_moe_block:
            gains = layer.floats("router.scale", self.hidden_size) / self.hidden_size**0.5
            scores = ops.linear(ops.norm(x, gains), layer.router("router.proj"))
            scales = layer.floats("router.per_expert_scale", self.num_experts)
            mixture = Mixture(
                ops.norm(x, layer.norm("pre_feedforward_layernorm_2")),
                Routing(scores, self.top_k_experts, scales=scales),
                layer.experts("experts", self.activation),
            )
            branch = ops.total(
                ops.norm(branch, layer.norm("post_feedforward_layernorm_1")),
                ops.norm(ops.total(mixture), layer.norm("post_feedforward_layernorm_2")),
            )
        return ops.norm(branch, layer.norm("post_feedforward_layernorm"))

    def _layer_inputs(self, ops: Builder[V], weights: Weights, x: V) -> V:
        """Computes every layer's own embedding, side by side: [tokens, layers * size].

        (sqrt(size) * table[token] + norm(projection(x) / sqrt(hidden))) / sqrt(2)
        """
        size = self.hidden_size_per_layer_input
        hidden = self.hidden_size
        width = size * self.num_hidden_layers
        table = weights.embedding("model.embed_tokens_per_layer", width)
        projection = Linear(weights.matrix("model.per_layer_model_projection", (width, hidden)))
        gains = weights.floats("model.per_layer_projection_norm.weight", size) / 2**0.5
        context = ops.linear(x, projection)
        # Dividing a norm's input by sqrt(hidden) is the same as multiplying its epsilon by hidden.
        eps = self.rms_norm_eps * hidden
        return ops.layer_inputs(table, (size / 2) ** 0.5, context, gains, eps)

    def _own_input(self, ops: Builder[V], layer: LayerWeights, x: V, inputs: V) -> Normed[V]:
        """Returns the branch in which the stream gates this layer's own embedding."""
        size = self.hidden_size_per_layer_input
        rows = layer.shard.part(size)
        gate = layer.inward("per_layer_input_gate", size, rows).matrix
        columns = shifted(rows, layer.index * size)
        gated = GatedInput(x, gate, inputs, columns=columns, activation=self.activation)
        branch = ops.total(ops.linear(gated, layer.outward("per_layer_projection", size)))
        return ops.norm(branch, layer.norm("post_per_layer_input_norm"))


class Gemma4Unified(Gemma4):
    """The same model under other names, and with other defaults."""

    ARCHITECTURES: ClassVar = {
        "gemma4_unified_text": "Gemma4UnifiedForCausalLM",
        "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    }

    max_position_embeddings: PositiveInt = 262144
    sliding_window: PositiveInt | None = 1024
    hidden_size_per_layer_input: NonNegativeInt = 0

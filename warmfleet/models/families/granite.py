"""Granite: Llama with four multipliers. Its later kinds have experts, a fused MLP, and Mamba-2.

Our stream is Granite's divided by `residual_multiplier`, so that branches are added as they are.
Only norms read the stream, and they give the same if their epsilon is scaled with it.
"""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from warmfleet.models.builder import Builder, Mixture, Normed, Routing, Term, V
from warmfleet.models.config import AttentionShape, LayerShape, ModelConfig, Rope
from warmfleet.models.families.llama import Llama
from warmfleet.models.family import FULL, experts_shape
from warmfleet.models.keys import Json, invalid, unsupported
from warmfleet.models.mixers.recurrent import (
    NO_STEP_LIMIT,
    ConvSize,
    Mamba2Shape,
    StepLimits,
    mamba2,
)
from warmfleet.models.weights import LayerWeights, Weights

_MAMBA = ("mamba", "linear_attention")  # in `layer_types`, as published and as saved today


class Granite(Llama):
    """The dense Granite."""

    ARCHITECTURES: ClassVar = {"granite": "GraniteForCausalLM"}
    LAYER_TYPES: ClassVar[tuple[str, ...]] = (FULL, "attention")
    MAY_OVERFLOW_FLOAT16: ClassVar = True  # as ours is the larger stream

    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    def shape(self) -> ModelConfig:
        return replace(super().shape(), norm_eps=self.rms_norm_eps / self.residual_multiplier**2)

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(super().attention_shape(index), scale=self.attention_multiplier)

    def build(self, ops: Builder[V], weights: Weights) -> None:
        x = ops.embed(weights.embedding(), self.embedding_multiplier / self.residual_multiplier)
        x = self.run_layers(ops, weights, x)
        ops.logits(ops.norm(x, weights.final_norm() / self.logits_scaling), weights.head())


class GraniteMoe(Granite):
    """Granite with experts. Every token may also take a shared MLP, which has no gate."""

    ARCHITECTURES: ClassVar = {
        "granitemoe": "GraniteMoeForCausalLM",
        "granitemoeshared": "GraniteMoeSharedForCausalLM",
    }

    num_local_experts: NonNegativeInt = 8
    num_experts_per_tok: NonNegativeInt = 2
    shared_intermediate_size: NonNegativeInt = 0

    def layer_shape(self, index: int) -> LayerShape:
        experts = None
        if self.num_local_experts or not self.shared_intermediate_size:
            experts = experts_shape(
                self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
            )
        return LayerShape(self.attention_shape(index), self.shared_intermediate_size, experts)

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> list[Term[V]]:
        terms: list[Term[V]] = []
        if layer.whole.experts:
            terms.append(self._mixture(ops, layer, x))
        if layer.whole.mlp_size:
            names = ("input_linear", "output_linear")
            terms.append(ops.gated_mlp(x, layer.mlp("shared_mlp", self.activation, names=names)))
        return terms

    def _mixture(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Mixture[V]:
        """Reads the routed experts, under either of the names that checkpoints give them."""
        module = "block_sparse_moe"
        if layer.has(f"{module}.router.weight"):  # as transformers names them in memory
            router = layer.router(f"{module}.router")
            experts = layer.experts(f"{module}.experts", self.activation)
        else:
            router = layer.router(f"{module}.router.layer")
            stacked = ("input_linear.weight", "output_linear.weight")
            experts = layer.experts(module, self.activation, stacked=stacked)
        routing = Routing(ops.linear(x, router), per_token=self.num_experts_per_tok)
        return Mixture(x, routing, experts)


class GraniteMoeHybrid(GraniteMoe):
    """Granite 4, whose hybrids have Mamba-2 in place of most layers' attention."""

    ARCHITECTURES: ClassVar = {"granitemoehybrid": "GraniteMoeHybridForCausalLM"}
    LAYER_TYPES: ClassVar = (*Granite.LAYER_TYPES, *_MAMBA)
    ALIASES: ClassVar = {"layers_block_type": "layer_types"}

    shared_intermediate_size: NonNegativeInt = 1024
    position_embedding_type: Literal["rope", "nope"] = "nope"
    mamba_n_heads: PositiveInt = 128
    mamba_d_head: PositiveInt | Literal["auto"] = "auto"
    mamba_expand: PositiveInt = 2
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_conv: ConvSize = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: StepLimits = NO_STEP_LIMIT

    @classmethod
    def keys_in_effect(cls, keys: Json) -> Json:
        keys = super().keys_in_effect(keys)
        kinds = keys.get("layer_types")
        if not isinstance(kinds, list) or any(kind in _MAMBA for kind in kinds):
            return keys
        # A model with no Mamba layer has these keys too, and they must not enter its digests.
        of_mamba = ("mamba_", "time_step_limit")
        return {key: value for key, value in keys.items() if not key.startswith(of_mamba)}

    def layer_shape(self, index: int) -> LayerShape:
        shape = super().layer_shape(index)
        if self.layer_types and self.layer_types[index] not in _MAMBA:
            return shape
        if self.activation.name != "silu":  # It would be the convolution's too.
            raise unsupported("hidden_act", self.hidden_act)
        head_size, rest = divmod(self.mamba_expand * self.hidden_size, self.mamba_n_heads)
        if rest or self.mamba_d_head not in ("auto", head_size):
            raise invalid("mamba_n_heads and mamba_d_head (for mamba_expand * hidden_size)")
        mixer = Mamba2Shape(
            num_heads=self.mamba_n_heads,
            head_size=head_size,
            num_groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            conv_size=self.mamba_d_conv,
        )
        return replace(shape, mixer=mixer)

    def attend(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        if not isinstance(layer.whole.mixer, Mamba2Shape):
            return super().attend(ops, layer, x)
        return mamba2(
            ops,
            layer,
            x,
            "mamba",
            eps=self.rms_norm_eps,  # This norm does not read the stream, so it is not scaled.
            step_limits=self.time_step_limit,
            has_bias=self.mamba_proj_bias,
            has_conv_bias=self.mamba_conv_bias,
        )

    def attention_shape(self, index: int) -> AttentionShape:
        shape = super().attention_shape(index)
        if self.position_embedding_type == "nope":
            return replace(shape, rope=Rope.identity(shape.head_size))
        return shape

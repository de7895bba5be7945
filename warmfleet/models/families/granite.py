"""Granite: Llama with four multipliers. Its later kinds have experts, a fused MLP, or both.

Our stream is Granite's divided by `residual_multiplier`, so that branches are added as they are.
Only norms read the stream, and they give the same if their epsilon is scaled with it.
"""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat

from warmfleet.models.builder import Builder, Mixture, Normed, Routing, Term, V
from warmfleet.models.config import AttentionShape, LayerShape, ModelConfig, Rope
from warmfleet.models.families.llama import Llama
from warmfleet.models.family import FULL, experts_shape
from warmfleet.models.keys import unsupported
from warmfleet.models.weights import LayerWeights, Weights


class Granite(Llama):
    ARCHITECTURES: ClassVar = {"granite": "GraniteForCausalLM"}
    LAYER_TYPES: ClassVar = (FULL, "attention")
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
        x = self.decode(ops, weights, x)
        ops.logits(ops.norm(x, weights.final_norm() / self.logits_scaling), weights.head())


class GraniteMoe(Granite):
    ARCHITECTURES: ClassVar = {
        "granitemoe": "GraniteMoeForCausalLM",
        "granitemoeshared": "GraniteMoeSharedForCausalLM",
    }

    num_local_experts: NonNegativeInt = 8
    num_experts_per_tok: NonNegativeInt = 2
    shared_intermediate_size: NonNegativeInt = 0

    def layer_shape(self, index: int) -> LayerShape:
        experts, counts = None, (self.num_local_experts, self.num_experts_per_tok)
        if self.num_local_experts or not self.shared_intermediate_size:
            experts = experts_shape(*counts, self.intermediate_size)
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
        module = "block_sparse_moe"
        if layer.has(f"{module}.router.weight"):  # as transformers names them in memory
            router = layer.router(f"{module}.router")
            experts = layer.experts(f"{module}.experts", self.activation)
        else:
            router = layer.router(f"{module}.router.layer")
            stacked = ("input_linear.weight", "output_linear.weight")
            experts = layer.experts(module, self.activation, stacked=stacked)
        return Mixture(x, Routing(ops.linear(x, router), self.num_experts_per_tok), experts)


class GraniteMoeHybrid(GraniteMoe):
    """Those of Granite 4 that have no Mamba layer."""

    ARCHITECTURES: ClassVar = {"granitemoehybrid": "GraniteMoeHybridForCausalLM"}
    ALIASES: ClassVar = {"layers_block_type": "layer_types"}

    shared_intermediate_size: NonNegativeInt = 1024
    position_embedding_type: Literal["rope", "nope"] = "nope"

    def layer_shape(self, index: int) -> LayerShape:
        if not self.layer_types:
            raise unsupported("layer_types", "mamba")
        return super().layer_shape(index)

    def attention_shape(self, index: int) -> AttentionShape:
        shape = super().attention_shape(index)
        if self.position_embedding_type == "nope":
            return replace(shape, rope=Rope((0.0,) * (shape.head_size // 2)))
        return shape

"""DeepSeek V3's router and experts, which GLM-4.5, Nemotron and the latent families share."""

from typing import ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from warmfleet.models.builder import Builder, ExpertGroups, Mixture, Normed, Routing, Term, V
from warmfleet.models.config import LayerShape
from warmfleet.models.families.llama import Llama
from warmfleet.models.family import FULL, Family, experts_shape
from warmfleet.models.weights import LayerWeights


class SigmoidRouter(Family):
    """Scores experts by a sigmoid, and chooses within groups by that score plus a learned bias.

    The defaults are DeepSeek V3's.
    """

    n_routed_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5

    @property
    def groups(self) -> ExpertGroups | None:
        """The groups of experts, unless a token may choose from all of them."""
        if self.n_group == self.topk_group:
            return None
        return ExpertGroups(self.n_group, self.topk_group)

    def routing(self, ops: Builder[V], layer: LayerWeights, x: Normed[V], gate: str) -> Routing[V]:
        """Returns the choice of experts that the module `gate` makes."""
        return Routing(
            ops.linear(x, layer.router(gate)),
            per_token=self.num_experts_per_tok,
            renormalizes=self.norm_topk_prob,
            score_function="sigmoid",
            groups=self.groups,
            bias=layer.floats(f"{gate}.e_score_correction_bias", self.n_routed_experts),
            scale=self.routed_scaling_factor,
        )


class DeepseekMoe(SigmoidRouter, Llama):
    """A few dense layers, and then experts beside a shared one that every token takes."""

    LAYER_TYPES: ClassVar[tuple[str, ...]] = (FULL,)
    ALIASES: ClassVar = {"num_local_experts": "n_routed_experts"}

    mlp_bias: Literal[False] = False
    first_k_dense_replace: NonNegativeInt = 3
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: PositiveInt = 2048
    n_shared_experts: NonNegativeInt = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    def has_experts(self, index: int) -> bool:
        """Says whether a layer has experts, and not a plain MLP."""
        return index >= self.first_k_dense_replace

    def layer_shape(self, index: int) -> LayerShape:
        if not self.has_experts(index):
            return super().layer_shape(index)
        size = self.moe_intermediate_size
        experts = experts_shape(self.n_routed_experts, self.num_experts_per_tok, size, self.groups)
        return LayerShape(self.attention_shape(index), self.n_shared_experts * size, experts)

    def mtp_layer(self) -> Self:
        return self.model_copy(update={"num_hidden_layers": 1, "first_k_dense_replace": 0})

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> list[Term[V]]:
        if layer.whole.experts is None:
            return super().feed_forward(ops, layer, x)
        routing = self.routing(ops, layer, x, "mlp.gate")
        terms: list[Term[V]] = [Mixture(x, routing, layer.experts("mlp.experts", self.activation))]
        if self.n_shared_experts:
            terms.append(ops.gated_mlp(x, layer.mlp("mlp.shared_experts", self.activation)))
        return terms

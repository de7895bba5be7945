"""Qwen3-Next: the layers of Qwen3.5 with experts, but with a DeltaNet's projections interleaved."""

from typing import ClassVar

import numpy as np
from pydantic import PositiveInt

from warmfleet.core.arrays import Ints
from warmfleet.models.builder import SILU, Builder, Linear, Mixture, Normed, Routing, Term, V
from warmfleet.models.config import DeltaNetShape, LayerShape
from warmfleet.models.families.qwen3_5 import Qwen35
from warmfleet.models.family import experts_shape
from warmfleet.models.weights import LayerWeights


class Qwen3Next(Qwen35):
    """Qwen3-Next and Qwen3-Coder-Next."""

    ARCHITECTURES: ClassVar = {"qwen3_next": "Qwen3NextForCausalLM"}

    num_key_value_heads: PositiveInt | None = 2
    num_experts: PositiveInt = 512
    num_experts_per_tok: PositiveInt = 10
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    def layer_shape(self, index: int) -> LayerShape:
        dense = super().layer_shape(index)
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return dense
        experts = experts_shape(
            self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        )
        return LayerShape(dense.mixer, self.shared_expert_intermediate_size, experts)

    def feed_forward(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        if layer.whole.experts is None:
            return super().feed_forward(ops, layer, x)
        scores = ops.linear(x, layer.router("mlp.gate"))
        return Mixture(
            x,
            Routing(scores, per_token=self.num_experts_per_tok, renormalizes=self.norm_topk_prob),
            layer.experts("mlp.experts", SILU),
            shared=layer.mlp("mlp.shared_expert", SILU),
            shared_gate=layer.inward("mlp.shared_expert_gate", 1).matrix,
        )

    def delta_projections(self, layer: LayerWeights, whole: DeltaNetShape) -> tuple[Linear, Linear]:
        keys = (whole.num_key_heads, whole.key_size)  # Queries have the same heads.
        values = (whole.num_value_heads, whole.value_size)
        rates = (whole.num_value_heads, 1)

        def read(name: str, groups: list[tuple[int, int]]) -> Linear:
            order = _by_group(groups, whole.num_key_heads)
            own = order[np.concatenate(layer.shard.runs(groups))]
            return Linear(layer.inward(f"linear_attn.{name}", len(order)).matrix.rows(own))

        return read("in_proj_qkvz", [keys, keys, values, values]), read("in_proj_ba", [rates] * 2)


def _by_group(groups: list[tuple[int, int]], num_key_heads: int) -> Ints:
    """Returns the order that brings the rows of each group of heads together.

    A group is a count and a size. The checkpoint has all the rows of one key head, then those of
    the next: `q0 k0 v0 v1 z0 z1 q1 k1 v2 v3 z2 z3`. This reads `q0 q1 k0 k1 v0 v1 v2 v3 z0 ...`.
    """
    widths = [count * size // num_key_heads for count, size in groups]
    rows = np.arange(num_key_heads * sum(widths), dtype=np.int32).reshape(num_key_heads, -1)
    parts = np.split(rows, np.cumsum(widths[:-1]), axis=1)
    return np.concatenate([part.ravel() for part in parts])

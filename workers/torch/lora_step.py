"""A step in which some tokens' adapters replace the embedding, or norms of the layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from warmfleet.models.builder import Activation
from warmfleet.workers.torch.lora_replacements import RowGroup
from warmfleet.workers.torch.lora_slots import AdapterSite
from warmfleet.workers.torch.model import TorchModel
from warmfleet.workers.torch.ops import (
    AttentionLayer,
    DeltaNetLayer,
    ExpertsLayer,
    Projection,
    SharedExpert,
    StepOps,
)


class ReplacingStep:
    """Wraps the `StepOps` of any device, and needs no kernels beside theirs.

    An embedding or a norm first runs for all rows with the model's weights. It then runs again for
    each adapter's rows with that adapter's weights, and those rows are overwritten. The norms
    inside a mixer get a weight for each row instead. Either way, the other rows keep their bits.
    """

    has_adapters = True

    def __init__(self, ops: StepOps, model: TorchModel, groups: Sequence[RowGroup]) -> None:
        self.groups = groups
        self._ops = ops
        self._model = model

    def inputs(self) -> tuple[Tensor, Tensor]:
        return self._ops.inputs()

    def look_up(self, table: Tensor) -> Tensor:
        return self._ops.look_up(table)

    def adapt(self, site: AdapterSite, x: Tensor, out: Tensor) -> None:
        self._ops.adapt(site, x, out)

    def embed(self) -> Tensor:
        hidden = self._ops.embed()
        for replacement, rows in self.groups:
            if replacement.embedding is not None:
                hidden[rows] = self._ops.look_up(replacement.embedding)[rows]
        return hidden

    def normalize(
        self, x: Tensor, weight: Tensor, eps: float, onto: Tensor | None = None
    ) -> Tensor:
        own_results = [
            (rows, self._ops.normalize(x[rows], own, eps, None if onto is None else onto[rows]))
            for rows, own in self._replacements_of(weight)
        ]
        out = self._ops.normalize(x, weight, eps, onto)
        for rows, result in own_results:
            out[rows] = result
        return out

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        if projection.norm is not None:
            x = self.normalize(x, projection.norm, projection.eps)
        return self._ops.project(replace(projection, norm=None), x, onto)

    def mlp(
        self, inward: Projection, outward: Projection, x: Tensor, onto: Tensor | None = None
    ) -> Tensor:
        return self.project(outward, self.project(inward, x), onto)

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        return self._ops.gate(x, activation)

    def mix(
        self,
        layer: ExpertsLayer,
        x: Tensor,
        scores: Tensor,
        shared: SharedExpert | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        return self._ops.mix(layer, x, scores, shared, onto)

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        weights = () if layer.head_norms is None else self._model.qk_norms[layer.index]
        if any(self._replacements_of(weight) for weight in weights):
            by_row = [self._weight_of_each_row(weight, len(qkv)) for weight in weights]
            layer = replace(layer, head_norms=torch.stack(by_row, 1))
        return self._ops.attend(layer, qkv)

    def recur(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor) -> Tensor:
        if self._replacements_of(layer.norm):
            layer = replace(layer, norm=self._weight_of_each_row(layer.norm, len(qkvz)))
        return self._ops.recur(layer, qkvz, ba)

    def run_mixer(self, layer: Any, *inputs: Tensor) -> Tensor:
        return self._ops.run_mixer(layer, *inputs)

    def _replacements_of(self, weight: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Returns the rows and the weight of each adapter that replaces this norm's weight."""
        origin = self._model.norm_origins.get(weight)
        if origin is None:
            return []
        return [
            (rows, replacement.layer_norms[origin])
            for replacement, rows in self.groups
            if origin in replacement.layer_norms
        ]

    def _weight_of_each_row(self, weight: Tensor, num_rows: int) -> Tensor:
        """Returns [rows, size], for a norm that every head of a row has."""
        weights = weight.repeat(num_rows, 1)
        for rows, own_weight in self._replacements_of(weight):
            weights[rows] = own_weight
        return weights

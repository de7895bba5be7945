"""A step in which some tokens' adapters replace the embedding, or norms of the layers."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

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
    each adapter's rows with that adapter's weights, and those rows are overwritten.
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
        replaced = self._replacements_of(weight)
        if not replaced:
            return self._ops.normalize(x, weight, eps, onto)
        out = self._ops.normalize(x, weight, eps)
        for rows, own_weight in replaced:
            out[rows] = self._ops.normalize(x[rows], own_weight, eps)
        return out if onto is None else onto.add_(out)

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
        """Norms the queries and keys here if need be, as attention has one weight for all rows."""
        weights = () if layer.head_norms is None else self._model.qk_norms[layer.index]
        if not any(self._replacements_of(weight) for weight in weights):
            return self._ops.attend(layer, qkv)
        shape = layer.shape
        eps = self._model.config.norm_eps
        heads = qkv.view(len(qkv), -1, shape.head_size)
        queries = heads[:, : shape.num_heads]
        keys = heads[:, shape.num_heads : shape.num_heads + shape.num_stored_heads]
        for part, weight in zip((queries, keys), weights, strict=True):
            normed = functional.rms_norm(part.float(), (shape.head_size,), None, eps)
            part.copy_(normed * self._weight_of_each_row(weight, len(qkv)))
        return self._ops.attend(replace(layer, head_norms=None), qkv)

    def recur(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor) -> Tensor:
        """Applies the norm's weight last if need be, since the result is a product with it."""
        if not self._replacements_of(layer.norm):
            return self._ops.recur(layer, qkvz, ba)
        out = self._ops.recur(replace(layer, norm=torch.ones_like(layer.norm)), qkvz, ba)
        heads = out.reshape(len(out), -1, len(layer.norm))
        return heads.mul_(self._weight_of_each_row(layer.norm, len(out))).flatten(1)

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
        """Returns [rows, 1, size], for a norm that every head of a row has."""
        weights = weight.repeat(num_rows, 1)
        for rows, own_weight in self._replacements_of(weight):
            weights[rows] = own_weight
        return weights[:, None]

"""Steps that carry each operation out twice on the same input: in our kernels, and in plain torch.

The model goes on from the plain result, so errors do not add up, and a fault is found where it is.
An error is that of the worst row, relative to the row's size: 0 for equal results, and about 1 for
unrelated ones.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmfleet.models.builder import Activation
from warmfleet.workers.gpu.kernels import GpuKernels
from warmfleet.workers.gpu.products import Way
from warmfleet.workers.gpu.sparse import SparseKernels
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.torch.experts import is_clearly_routed
from warmfleet.workers.torch.lora_slots import AdapterSite
from warmfleet.workers.torch.mamba import Mamba2Layer, ShortConvLayer
from warmfleet.workers.torch.mixers import PlainMixer
from warmfleet.workers.torch.ops import (
    AttentionLayer,
    DeltaNetLayer,
    ExpertsLayer,
    Projection,
    SharedExpert,
    StepOps,
)
from warmfleet.workers.torch.reference import DeviceState, PlainKernels, PlainStep
from warmfleet.workers.torch.states import used_parts


class Tolerances(NamedTuple):
    """The largest errors that rounding explains."""

    ordinary: float
    attention: float
    rough: float  # of long chains of arithmetic, and of what passes through an FP8 pool
    fp8: float  # of products whose activations keep 3 bits, which costs 0.03 at each rounding


class Comparison(NamedTuple):
    error: Tensor  # still on the device, so that nothing waits for it
    limit: float
    place: str
    way: Way | None = None


def loose_limits(dtype: torch.dtype) -> Tolerances:
    """For a model's own activations, whose outliers make rounding hard to hint_reuse.

    They are far above it, since a false alarm would cost most of a GPU's speed.
    """
    limit = 0.01 if dtype == torch.float32 else 0.1
    return Tolerances(limit, limit, limit, 0.3)


def tight_limits(dtype: torch.dtype) -> Tolerances:
    """For made-up activations, whose rounding is known: at most half of these."""
    ordinary, attention = {
        torch.float32: (1e-4, 1e-4),
        torch.float16: (4e-3, 3e-3),
        torch.bfloat16: (0.03, 0.02),
    }[dtype]
    return Tolerances(ordinary, attention, 0.05, 0.12)


def row_error(found: Tensor, expected: Tensor, are_alike: bool = False) -> Tensor:
    """Returns the worst row's error: NaN if a value is, unless the plain way overflows too.

    Where rows `are_alike`, a small one is small by cancellation, and has the rounding of a typical
    one. So it is measured against that.
    """
    found, expected = found.flatten(1).float(), expected.flatten(1).float()
    sizes = expected.norm(dim=1)
    scales = sizes.maximum(sizes.nanmedian()) if are_alike else sizes
    errors = (found - expected).norm(dim=1) / (scales + 1e-6)
    return torch.where(sizes.isfinite(), errors, 0).max()


class ComparedStep:
    """Compares every operation of every layer, on the model's own activations."""

    def __init__(self, kernels: GpuKernels, plan: StepPlan, state: DeviceState) -> None:
        self.comparisons: list[Comparison] = []
        self._kernels, self._plan, self._state = kernels, plan, state
        self._limits = loose_limits(kernels.model.dtype)
        self._plain = PlainStep(PlainKernels(kernels.model, kernels.gpu), plan, state)
        self._fused = kernels.begin(plan, state)
        self._fused.launch_every_kernel()

    @property
    def has_adapters(self) -> bool:
        return self._plain.has_adapters

    def inputs(self) -> tuple[Tensor, Tensor]:
        return self._plain.inputs()

    def embed(self) -> Tensor:
        return self._compare("the embedding", self._fused.embed(), self._plain.embed())

    def look_up(self, table: Tensor) -> Tensor:
        return self._compare("an embedding", self._fused.look_up(table), self._plain.look_up(table))

    def normalize(
        self, x: Tensor, weight: Tensor, eps: float, onto: Tensor | None = None
    ) -> Tensor:
        expected = self._plain.normalize(x, weight, eps)
        return self._add(
            "a norm", lambda to: self._fused.normalize(x, weight, eps, to), expected, onto
        )

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        found, expected = self._fused.gate(x, activation), self._plain.gate(x, activation)
        return self._compare("a gate", found, expected)

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        way = self._kernels.products.way(projection, len(x))
        place = f"a product with {projection.weight.num_outputs:,} outputs, by {way.value}"
        expected = self._plain.project(projection, x)
        return self._add(
            place, lambda to: self._fused.project(projection, x, to), expected, onto, way
        )

    def mlp(
        self, inward: Projection, outward: Projection, x: Tensor, onto: Tensor | None = None
    ) -> Tensor:
        ways = [self._kernels.products.way(each, len(x)) for each in (inward, outward)]
        way = Way.SCALED_MM if Way.SCALED_MM in ways else ways[0]
        return self._add(
            f"an MLP, by {way.value}",
            lambda to: self._fused.mlp(inward, outward, x, to),
            self._plain.mlp(inward, outward, x),
            onto,
            way,
        )

    def mix(
        self,
        layer: ExpertsLayer,
        x: Tensor,
        scores: Tensor,
        shared: SharedExpert | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        # Where two experts nearly tie, either is right, so such a token gets no input.
        x = x * is_clearly_routed(layer, scores)[:, None]
        way = self._kernels.products.experts_way(layer, len(x))
        return self._add(
            f"experts, by {way.value}",
            lambda to: self._fused.mix(layer, x, scores, shared, to),
            self._plain.mix(layer, x, scores, shared),
            onto,
            way,
        )

    def adapt(self, site: AdapterSite, x: Tensor, out: Tensor) -> None:
        def fused(to: Tensor | None) -> Tensor:
            assert to is not None
            self._fused.adapt(site, x, to)
            return to

        expected = torch.zeros_like(out)
        self._plain.adapt(site, x, expected)
        self._add("an adapter", fused, expected, out)

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        pool, column = self._state.kv[layer.index], self._state.layout.places[layer.index].column
        plan = self._plan if column is None else self._plan.for_column(column, pool.shape[2])
        tokens = pool.view(torch.uint8).movedim(0, 2)  # Not every torch can index FP8.
        at = tuple(self._kernels.gpu.upload(*np.divmod(plan.kv_slots, pool.shape[2])))
        expected, stored = self._plain.attend(layer, qkv), tokens[at]
        # Spoil what the kernels should write, so that writing nothing is found too.
        if layer.shape.kv_layer is None:
            tokens[at] = 0
        self._kernels.kind_of[layer.index].attended.fill_(torch.nan)
        found = self._fused.attend(layer, qkv)

        limit = self._limits.rough if pool.itemsize == 1 else self._limits.attention
        ours, plain = (each.view(pool.dtype).flatten(0, 1) for each in (tokens[at], stored))
        self._compare(f"the keys and values of layer {layer.index}", ours, plain, limit)
        rows = (-1, self._attention_row_size(layer))
        place = f"the attention of layer {layer.index}"
        self._compare(place, found.reshape(rows), expected.reshape(rows), limit)
        return expected

    def recur(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor) -> Tensor:
        return self._compare_recurrent(layer, lambda step: step.recur(layer, qkvz, ba))

    def _compare_recurrent(
        self, layer: DeltaNetLayer | Mamba2Layer | ShortConvLayer, run: Callable[[StepOps], Tensor]
    ) -> Tensor:
        """Runs a recurrent layer both ways from the same state, and compares the new states too."""
        assert self._plan.states is not None
        pool, shape, limit = self._state.state_rows, layer.shape, self._limits.rough
        columns, rows = np.divmod(layer.first_row + np.arange(shape.num_state_rows), pool.shape[1])
        at = tuple(self._kernels.gpu.upload(self._plan.states.targets[:, columns], rows))
        before = pool[at]
        expected = run(self._plain)
        after = pool[at]
        pool[at] = before
        found = run(self._fused)
        parts = zip(used_parts(shape, pool[at]), used_parts(shape, after), strict=True)
        for ours, plain in parts:
            self._compare("a recurrent state", ours, plain, limit)
        return self._compare("a recurrent layer", found, expected, limit)

    def run_mixer(self, layer: PlainMixer, *inputs: Tensor) -> Tensor:
        if isinstance(layer, Mamba2Layer | ShortConvLayer):
            return self._compare_recurrent(layer, lambda step: step.run_mixer(layer, *inputs))
        kind = self._kernels.mixer_kinds[type(layer)]
        if isinstance(kind, SparseKernels):
            steps = self._fused.kind_step, self._plain.mixer_step
            compare = functools.partial(self._compare, limit=self._limits.rough)
            return kind.compare(*steps, compare, layer, *inputs)
        # The kernels go first, so that they cannot read what plain torch has stored for them.
        found = self._fused.run_mixer(layer, *inputs)
        expected = self._plain.run_mixer(layer, *inputs)
        return self._compare(f"a {type(layer).__name__}", found, expected, self._limits.rough)

    def _attention_row_size(self, layer: AttentionLayer) -> int:
        """A trained head's result can be nearly 0, and so all error. A token's whole row cannot."""
        return layer.shape.num_heads * layer.shape.output_size

    def _add(
        self,
        place: str,
        fused: Callable[[Tensor | None], Tensor],
        expected: Tensor,
        onto: Tensor | None,
        way: Way | None = None,
    ) -> Tensor:
        """Compares an operation that adds its result to `onto`, if there is one."""
        limit = self._limits.fp8 if way is Way.SCALED_MM else self._limits.ordinary
        if onto is None:
            return self._compare(place, fused(None), expected, limit, way)
        # Not onto the residual stream itself, which could be large enough to hide any error.
        self._compare(place, fused(expected / 2), expected * 1.5, limit, way)
        return onto.add_(expected)

    def _compare(
        self,
        place: str,
        found: Tensor,
        expected: Tensor,
        limit: float | None = None,
        way: Way | None = None,
    ) -> Tensor:
        place = f"{place}, in a step of {len(self._plan.token_ids):,} tokens"
        error = row_error(found, expected, are_alike=way is not None)  # as a product's rows are
        self.comparisons.append(Comparison(error, limit or self._limits.ordinary, place, way))
        return expected


class MadeUpStep(ComparedStep):
    """Compares one operation of each form, with the model's weights and random activations.

    Their rounding is known, so the limits are tight enough to show one key of 8,192 that is left
    out. The layers after the first cost nothing, so its steps can be large enough to fill any tile.
    """

    def __init__(self, kernels: GpuKernels, plan: StepPlan, state: DeviceState) -> None:
        super().__init__(kernels, plan, state)
        self._limits = tight_limits(kernels.model.dtype)
        self._results: dict[Hashable, Tensor] = {}

    def normalize(
        self, x: Tensor, weight: Tensor, eps: float, onto: Tensor | None = None
    ) -> Tensor:
        compare = super().normalize
        return self._once(("norm", x.shape), lambda to: compare(_random(x), weight, eps, to), onto)

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        compare = super().project
        return self._once(_form(projection), lambda to: compare(projection, _random(x), to), onto)

    def mlp(
        self, inward: Projection, outward: Projection, x: Tensor, onto: Tensor | None = None
    ) -> Tensor:
        compare, form = super().mlp, (_form(inward), _form(outward))
        return self._once(form, lambda to: compare(inward, outward, _random(x), to), onto)

    def mix(
        self,
        layer: ExpertsLayer,
        x: Tensor,
        scores: Tensor,
        shared: SharedExpert | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        compare, form = super().mix, (_form(layer.inward), _form(layer.outward))
        return self._once(
            form, lambda to: compare(layer, _random(x), _random(scores), shared, to), onto
        )

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        # Scores get a deviation of 2. With much less, no single key would matter to a long context.
        shape, qkv = layer.shape, _random(qkv)
        gain = 2 / (shape.scale * shape.head_size**0.5)
        if latent := layer.latent:  # A folded query then has elements of the same size.
            keys = _random(latent.keys) / latent.keys.shape[2] ** 0.5
            folds = latent._replace(norm=torch.ones_like(latent.norm), keys=keys)
            layer = replace(layer, latent=folds)
            qkv[:, : -shape.head_size] *= gain
        else:
            qkv[:, : shape.num_heads * shape.head_size] *= gain
        if layer.wide_norms is not None:
            norms = torch.ones_like(layer.wide_norms)
            norms[: shape.num_heads * shape.head_size] = gain
            layer = replace(layer, wide_norms=norms)
        if layer.head_norms is not None:
            norms = torch.ones_like(layer.head_norms)
            norms[0] = gain
            layer = replace(layer, head_norms=norms)
        compare = super().attend
        form = shape, self._state.layout.places[layer.index].column
        return self._once(form, lambda _: compare(layer, qkv), None)

    def recur(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor) -> Tensor:
        compare = super().recur
        return self._once(layer.shape, lambda _: compare(layer, _random(qkvz), _random(ba)), None)

    def run_mixer(self, layer: PlainMixer, *inputs: Tensor) -> Tensor:
        compare = super().run_mixer
        form = layer.shape, *(each.shape for each in inputs)
        return self._once(form, lambda _: compare(layer, *map(_random, inputs)), None)

    def _attention_row_size(self, layer: AttentionLayer) -> int:
        return layer.shape.output_size

    def _once(
        self, form: Hashable, compare: Callable[[Tensor | None], Tensor], onto: Tensor | None
    ) -> Tensor:
        """Compares the first operation of a form. Later ones only need a result of its shape."""
        key = form, onto is None
        if key not in self._results:
            self._results[key] = compare(None if onto is None else torch.zeros_like(onto))
        return self._results[key].clone() if onto is None else onto


class MixersStep(MadeUpStep):
    """Compares only attention and recurrent layers, which are all that touch the pool.

    Plain products widen whole matrices, for which a full pool leaves no room.
    """

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        width = projection.weight.num_outputs // (
            2 if projection.activation and projection.activation.is_gated else 1
        )
        return x.new_zeros((len(x), width)) if onto is None else onto

    def mlp(
        self, inward: Projection, outward: Projection, x: Tensor, onto: Tensor | None = None
    ) -> Tensor:
        return self.project(outward, x, onto)

    def mix(
        self,
        layer: ExpertsLayer,
        x: Tensor,
        scores: Tensor,
        shared: SharedExpert | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        return self.project(layer.outward, x, onto)


def _random(like: Tensor) -> Tensor:
    """Returns normal values, the same at every start, so that a check never passes by luck."""
    generator = torch.Generator(like.device).manual_seed(like.shape[1])
    return torch.empty_like(like).normal_(generator=generator)


def _form(projection: Projection) -> Hashable:
    """Returns all that a product's kernel is compiled for."""
    weight = projection.weight
    tensors = (*weight.tensors().values(), projection.bias, projection.norm)
    kinds = (None if each is None else (each.shape, each.dtype) for each in tensors)
    return *kinds, weight.group, projection.activation

"""Builds a model on a torch device: its weights, and the order of its fused operations.

The model is a list of stages, each a function that changes the residual stream. What carries an
operation out is chosen for each step, as its `StepOps`: plain torch, or a GPU's kernels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.arrays import Floats, Ints
from warmfleet.core.errors import ModelError
from warmfleet.models import Checkpoint
from warmfleet.models.builder import (
    Activation,
    AttentionSpec,
    Builder,
    DeltaNetSpec,
    Gated,
    GatedInput,
    Linear,
    MixerSpec,
    Mixture,
    Normed,
    Product,
    Term,
)
from warmfleet.models.config import Rope
from warmfleet.models.layout import BlockLayout, block_layout
from warmfleet.models.lora_fitting import AdapterRoom
from warmfleet.models.lora_norms import NormOrigin, norm_origin
from warmfleet.models.lora_replacements import Replaceable
from warmfleet.models.matrix import Matrix, origin_of, stack
from warmfleet.models.mixers.recurrent import Mamba2Spec, ShortConvSpec
from warmfleet.models.mixers.sparse import SparseSpec
from warmfleet.models.streams import Connection
from warmfleet.models.weights import Weights
from warmfleet.workers.runner.plan import ImageRows
from warmfleet.workers.torch.lora_replacements import TorchReplacement
from warmfleet.workers.torch.lora_slots import TorchAdapters
from warmfleet.workers.torch.mamba import Mamba2Layer, ShortConvLayer
from warmfleet.workers.torch.matrix import TorchMatrix, to_device
from warmfleet.workers.torch.ops import (
    AttentionLayer,
    DeltaNetLayer,
    ExpertsLayer,
    LatentTensors,
    MixerLoader,
    Projection,
    SharedExpert,
    StepOps,
)
from warmfleet.workers.torch.sparse import load_sparse
from warmfleet.workers.torch.spread_experts import TorchSpreadExperts
from warmfleet.workers.torch.streams import load_connection, streams_in

# For each class of `MixerSpec`, what loads one into the layer that `StepOps.run_mixer` takes.
_MIXER_LOADERS: dict[type, Callable[[MixerLoader, Any], object]] = {
    SparseSpec: load_sparse,
    Mamba2Spec: Mamba2Layer.load,
    ShortConvSpec: ShortConvLayer.load,
}


class TensorPeers(Protocol):
    """The other ranks of a worker, as `shard.Peers` but for tensors on the device."""

    def all_reduce(self, values: Tensor) -> None: ...

    def gather_columns(self, logits: Tensor) -> Tensor | None: ...


@dataclass(slots=True)
class ForwardPass:
    """One step on its way through the stages."""

    ops: StepOps
    hidden: Tensor  # the residual stream, [tokens, hidden]
    wanted: Tensor | None  # the rows that go on past the last mixer; None for all
    images: ImageRows | None = None
    kept: dict[str, Tensor] = field(default_factory=dict)  # for later stages; a row for each token

    def take_images(self, level: int) -> None:
        """Sets the stream's rows of images to their first level, or adds a later level to them."""
        if self.images is None:
            return
        where = self.hidden.device
        rows = to_device(self.images.rows, where)
        features = to_device(self.images.embeddings[level], where).to(self.hidden.dtype)
        self.hidden[rows] = self.hidden[rows] + features if level else features

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """Applies a projection, and each token's adapter.

        Adapters come between a product and its norm and gate, which then cannot be fused.
        """
        ops = self.ops
        activation = projection.activation
        if projection.site is None or not ops.has_adapters:
            return ops.project(projection, x, onto)
        if projection.norm is not None:
            x = ops.normalize(x, projection.norm, projection.eps)
        assert onto is None or not activation
        out = ops.project(replace(projection, norm=None, activation=None), x, onto)
        ops.adapt(projection.site, x, out)
        return ops.gate(out, activation) if activation else out

    def mlp(
        self, inward: Projection, outward: Projection, x: Tensor, onto: Tensor | None = None
    ) -> Tensor:
        """Applies an MLP, and each token's adapter."""
        if self.ops.has_adapters:
            return self.project(outward, self.project(inward, x), onto)
        return self.ops.mlp(inward, outward, x, onto)


Stage: TypeAlias = Callable[[ForwardPass], object]  # changes the residual stream
_Value: TypeAlias = Callable[[ForwardPass], Tensor]  # computes activations for a step
# Computes a term, and adds it in place to the value that it is given, if it is given one.
_Addend: TypeAlias = Callable[[ForwardPass, _Value | None], Tensor]


class _SharedProjections(NamedTuple):
    inward: Projection
    outward: Projection
    gate: Projection


class TorchModel(Builder[_Value]):
    """A family's model on a torch device.

    Its values are functions, not tensors. Each is computed by the one operation that takes it, when
    that runs, so a whole branch runs inside the stage that adds it to the stream.
    """

    def __init__(
        self,
        weights: Weights,
        where: torch.device,
        dtype: torch.dtype,
        max_positions: int,
        kv_dtype: torch.dtype | None = None,
        adapters: AdapterRoom | None = None,
    ) -> None:
        self.config = weights.config
        self.dtype = dtype
        self.kv_dtype = kv_dtype or dtype
        self.first_token_id = weights.vocab_rows.start  # of this rank's part of the embedding
        self.peers: TensorPeers | None = None  # Without them, a rank's sums are only its own.
        self.max_positions = max_positions
        self._where = where
        self._eps = self.config.norm_eps
        self._stages: list[Stage] = []
        self._rotations: dict[Rope, Tensor] = {}
        self._shard = weights.shard
        self._spread = TorchSpreadExperts(weights.expert_peers) if weights.expert_peers else None
        self._kv_scales = weights.kv_scales()
        self._tensors: list[Tensor] = []
        self._scales: list[float] = []  # of the stream; built into the stages, so never updated
        self.attention_layers: list[AttentionLayer] = []
        # Where to copy the stream as it enters each of these layers, for an EAGLE-3 head.
        self.taps: dict[int, Tensor] = {}
        # Where to copy several streams as they leave the last layer, for an MTP head.
        self.last_streams: Tensor | None = None
        self.mixer_layers: list[object] = []  # of the kinds in `_MIXER_LOADERS`
        self.projections: list[Projection] = []
        self.experts_layers: list[ExpertsLayer] = []
        self.adapters = TorchAdapters(adapters, where, dtype) if adapters else None
        self._vocab_rows = weights.vocab_rows
        self.norm_origins: dict[Tensor, NormOrigin] = {}  # of those that adapters may replace
        self.qk_norms: dict[int, tuple[Tensor, ...]] = {}  # the rows of each layer's `head_norms`
        weights.build(self)

    @property
    def num_ranks(self) -> int:
        return self._shard.size

    @property
    def adapter_room(self) -> AdapterRoom | None:
        return self.adapters.room if self.adapters else None

    def tensors(self) -> list[Tensor]:
        """Returns all that its weights have become, in an order that its config decides."""
        return self._tensors

    def twin(self, checkpoint: Checkpoint) -> "TorchModel":
        """Builds the same model with other weights on the host, only to take its `tensors`."""
        weights = Weights(checkpoint, self._shard)
        twin = TorchModel(weights, torch.device("cpu"), self.dtype, max_positions=1)
        if twin._scales != self._scales:
            raise ModelError(f"The layer_scalar values of {checkpoint.name} cannot be updated.")
        return twin

    def layout(self, block_size: int) -> BlockLayout:
        """Returns its cache groups, and where in a block each layer keeps its data."""
        return block_layout(self.config, block_size, self.kv_dtype.itemsize)

    def forward(
        self, ops: StepOps, wanted: Tensor | None = None, images: ImageRows | None = None
    ) -> Tensor:
        """Returns the last layer's output for the rows `wanted`, or for all, for `logits_of`."""
        # A step knows its adapters by token, so with any, all rows go on to the end.
        going_on = None if ops.has_adapters else wanted
        run = ForwardPass(ops, self.summed(ops.embed()), going_on, images)
        self._run_stages(run)
        if wanted is not None and ops.has_adapters:
            return run.hidden.index_select(0, wanted)
        return run.hidden

    def _run_stages(self, run: ForwardPass) -> None:
        for stage in self._stages:
            stage(run)
        if self.last_streams is not None:
            streams = streams_in(run.kept["streams"], self.config)
            self.last_streams[: len(streams)].copy_(streams)

    def logits_of(
        self,
        hidden: Tensor,
        project: Callable[[Projection, Tensor], Tensor],
        replacement: TorchReplacement | None = None,
    ) -> Tensor | None:
        """Returns the logits on rank 0, from the model's head or from what an adapter replaces."""
        logits = project(self._head_of(replacement), hidden)
        if cap := self._logit_cap:
            logits = torch.tanh(logits.float() / cap).mul_(cap).to(logits.dtype)
        return self.peers.gather_columns(logits) if self.peers else logits

    def final_states(
        self,
        hidden: Tensor,
        normalize: Callable[[Tensor, Tensor, float], Tensor],
        replacement: TorchReplacement | None = None,
    ) -> Tensor:
        """Applies the final norm, or an adapter's own, to rows that `forward` returned."""
        head = self._head_of(replacement)
        assert head.norm is not None
        return normalize(hidden, head.norm, head.eps)

    def _head_of(self, replacement: TorchReplacement | None) -> Projection:
        """Returns the final norm and the head, with whichever of them an adapter replaces."""
        head = self.head
        if replacement is None:
            return head
        if replacement.head is not None:
            head = replace(head, weight=TorchMatrix(replacement.head))
        for norm in replacement.head_norms.values():  # There is one at most.
            head = replace(head, norm=norm)
        return head

    def embed(self, table: Matrix, scale: float = 1.0) -> _Value:
        self.embedding = self._table(table)
        if scale != 1:
            self._add_stage(lambda run: run.hidden.mul_(scale))
        if self.config.vision:
            self._add_stage(lambda run: run.take_images(level=0))
        return lambda run: run.hidden

    def add_image_features(self, x: _Value, level: int) -> _Value:
        self._add_stage(lambda run: run.take_images(level))
        return x

    def layer_inputs(
        self, table: Matrix, scale: float, context: Product[_Value], norm: Floats, eps: float
    ) -> _Value:
        rows = self._table(table)
        weight = self.load_vector(norm)
        projected = self._value(context)

        def compute(run: ForwardPass) -> None:
            own = self.summed(run.ops.look_up(rows))
            normed = run.ops.normalize(projected(run).view(-1, len(weight)), weight, eps)
            run.kept["layer inputs"] = normed.view_as(own).add_(own, alpha=scale)

        self._add_stage(compute)
        return lambda run: run.kept["layer inputs"]

    def attention(
        self, qkv: Product[_Value], spec: AttentionSpec, kv: Product[_Value] | None = None
    ) -> _Value:
        layer = self._attention_layer(spec)
        if spec.head_norms is not None and layer.head_norms is not None:
            rows = zip(spec.head_norms, layer.head_norms, strict=True)
            self.qk_norms[spec.layer] = tuple(self._offered(*row) for row in rows)
        self.attention_layers.append(layer)
        first = self._value(qkv)
        second = None if kv is None else self._value(kv)

        def attend(run: ForwardPass) -> Tensor:
            projected = first(run) if second is None else torch.cat([first(run), second(run)], 1)
            return run.ops.attend(layer, projected)

        return self._mixer(spec.layer, attend)

    def _attention_layer(self, spec: AttentionSpec) -> AttentionLayer:
        """Loads the weights inside an attention mixer."""
        rope = spec.shape.rope
        latent = None
        if spec.latent is not None:
            keys, values = (
                self.load_vector(np.stack([matrix.float32() for matrix in by_head]))
                for by_head in (spec.latent.keys, spec.latent.values)
            )
            latent = LatentTensors(
                self.load_vector(spec.latent.norm), spec.latent.eps, keys, values
            )
        scales = self._kv_scales.get(spec.layer)
        return AttentionLayer(
            index=spec.layer,
            shape=spec.shape,
            rotations=self.rotations_for(rope),
            head_norms=self.load_vector(np.stack(spec.head_norms)) if spec.head_norms else None,
            norms_values=spec.norms_values,
            sinks=None if spec.sinks is None else self.load_floats(spec.sinks),
            is_gated=spec.is_gated,
            axes=to_device(np.array(rope.axes, np.int32), self._where) if rope.axes else None,
            wide_norms=self.load_vector(np.hstack(spec.wide_norms)) if spec.wide_norms else None,
            kv_scales=self.load_floats(np.array(scales, np.float32)) if scales else None,
            latent=latent,
        )

    def recurrent(self, qkvz: Product[_Value], ba: Product[_Value], spec: DeltaNetSpec) -> _Value:
        layer = DeltaNetLayer(
            first_row=self.config.first_state_row(spec.layer),
            shape=spec.shape,
            conv=self.load_floats(spec.conv),
            decay=self.load_floats(spec.decay),
            decay_bias=self.load_floats(spec.decay_bias),
            norm=self.load_floats(spec.norm),
        )
        self._offered(spec.norm, layer.norm)
        wide = self._value(qkvz)
        narrow = self._value(ba)
        return self._mixer(spec.layer, lambda run: run.ops.recur(layer, wide(run), narrow(run)))

    def mixer(self, spec: MixerSpec, *inputs: _Value | Product[_Value]) -> _Value:
        layer = _MIXER_LOADERS[type(spec)](self, spec)
        self.mixer_layers.append(layer)
        values = [self._value(each) if isinstance(each, Product) else each for each in inputs]
        return self._mixer(
            spec.layer, lambda run: run.ops.run_mixer(layer, *(value(run) for value in values))
        )

    def compute(self, name: str, product: Product[_Value]) -> _Value:
        value = self._value(product)

        def keep(run: ForwardPass) -> None:
            run.kept[name] = value(run)

        self._add_stage(keep)
        return lambda run: run.kept[name]

    def add(self, x: _Value, *terms: Term[_Value], scale: float = 1.0) -> _Value:
        # A lone term that needs no sum over the ranks can be written straight onto the stream.
        if len(terms) == 1 and (isinstance(terms[0], Normed) or self._shard.size == 1):
            addend = self._addend(terms[0])
            self._add_stage(lambda run: addend(run, x))
        else:
            total = self.total(*terms)

            def add_total(run: ForwardPass) -> None:
                branch = total(run)  # first, as it may leave the stream only its wanted rows
                x(run).add_(branch)

            self._add_stage(add_total)
        self._scales.append(scale)
        if scale != 1:
            self._add_stage(lambda run: x(run).mul_(scale))
        return x

    def connect(self, x: _Value, connection: Connection, *terms: Term[_Value]) -> _Value:
        layer = load_connection(self, connection)
        self.mixer_layers.append(layer)
        branch = self.total(*terms) if terms else x

        def mix(run: ForwardPass) -> None:
            added = branch(run)  # first, as it may leave the streams only their wanted rows
            before = [run.kept["streams"]] if "streams" in run.kept else []
            run.kept["streams"] = run.ops.run_mixer(layer, added, *before)
            x(run).copy_(run.kept["streams"][:, : added.shape[1]])

        self._add_stage(mix)
        return x

    def total(self, *terms: Term[_Value]) -> _Value:
        first, *others = map(self._value, terms)
        is_whole = isinstance(terms[0], Normed)

        def compute(run: ForwardPass) -> Tensor:
            total = first(run)
            for other in others:
                total.add_(other(run))
            return total if is_whole else self.summed(total)

        return compute

    def logits(self, x: Normed[_Value], head: Matrix | None, soft_cap: float = 0.0) -> None:
        weight = TorchMatrix(self.embedding) if head is None else self._load(head)
        norm = self._offered(x.weight, self.load_vector(x.weight), is_in_head=True)
        self.head = Projection(weight, norm, self._eps)
        self.projections.append(self.head)
        self._logit_cap = soft_cap
        if self.adapters:
            rows = self._vocab_rows
            is_tied = head is None
            tables = Replaceable.of_family(self.config, rows, is_tied, self.dtype.itemsize)
            self.adapters.replacements.offer_tables(tables, rows)

    def _offered(self, weight: Floats, on_device: Tensor, is_in_head: bool = False) -> Tensor:
        """Lets adapters replace a norm's weight, and returns its tensor."""
        origin = norm_origin(weight)
        if self.adapters and origin:
            self.norm_origins[on_device] = origin
            self.adapters.replacements.offer_norm(origin, on_device.dtype, is_in_head)
        return on_device

    def _eps_of(self, norm: Normed[Any] | None) -> float:
        return self._eps if norm is None or norm.eps is None else norm.eps

    def _add_stage(self, stage: Stage) -> None:
        self._stages.append(stage)

    def summed(self, part: Tensor) -> Tensor:
        """Sums a tensor over the ranks, in place."""
        if self.peers:
            self.peers.all_reduce(part)
        return part

    def _mixer(self, layer: int, mixed: _Value) -> _Value:
        """Returns a mixer's value. After the last mixer, it drops the rows that are not wanted."""
        is_last = layer == self.config.last_mixer_layer

        def run_mixer(run: ForwardPass) -> Tensor:
            if layer in self.taps:
                self.taps[layer][: len(run.hidden)].copy_(run.hidden)
            out = mixed(run)
            wanted = run.wanted
            if wanted is None or not is_last:
                return out
            out = out.index_select(0, wanted)
            run.hidden = run.hidden.index_select(0, wanted)
            run.kept = {name: each.index_select(0, wanted) for name, each in run.kept.items()}
            return out

        return run_mixer

    def _value(self, term: Term[_Value]) -> _Value:
        """Returns the value that computes this rank's part of a term, in new memory."""
        addend = self._addend(term)
        return lambda run: addend(run, None)

    def _addend(self, term: Term[_Value]) -> _Addend:
        """Loads a term's weights, and returns the function that computes it.

        That function computes its input before what it adds to, since the input may leave the
        stream only its wanted rows.
        """
        if isinstance(term, Mixture):
            return self._mixture(term)
        if isinstance(term, Normed):
            x = term.x
            weight = self._offered(term.weight, self.load_vector(term.weight))
            eps = self._eps_of(term)
            return lambda run, onto: run.ops.normalize(
                x(run), weight, eps, onto(run) if onto else None
            )
        if isinstance(term.x, Gated):
            gated = term.x
            stream = gated.x.x
            parts = (gated.up,) if gated.gate is None else (gated.gate, gated.up)
            inward = self.load_projection(*parts, norm=gated.x, activation=gated.activation)
            outward = self.load_projection(Linear(term.matrix, term.bias))
            return lambda run, onto: run.mlp(
                inward, outward, stream(run), onto(run) if onto else None
            )
        source, projection = self._fuse(term)
        return lambda run, onto: run.project(projection, source(run), onto(run) if onto else None)

    def _mixture(self, mixture: Mixture[_Value]) -> _Addend:
        routing = mixture.routing
        layer = self._experts(mixture)
        self.experts_layers.append(layer)
        normed = self._value(mixture.x)
        router = self.load_projection(Linear(routing.scores.matrix, routing.scores.bias))
        assert isinstance(routing.scores.x, Normed)
        # The router mostly reads what the experts do, and the norm then runs once.
        routed = None if routing.scores.x is mixture.x else self._value(routing.scores.x)
        shared = self._shared_expert(mixture)
        latent = [self.load_projection(each) for each in mixture.latent or ()]
        table = None if routing.table is None else self._chosen_by_table(routing.table)
        gates_input = mixture.gates_input

        def mix(run: ForwardPass, onto: _Value | None) -> Tensor:
            x = normed(run)
            scores = run.project(router, routed(run) if routed else x)
            this_step = layer if table is None else replace(layer, chosen=table(run))
            stream = onto(run) if onto else None
            if latent:
                inward, outward = latent
                mixed = run.ops.mix(this_step, run.project(inward, x), scores)
                return run.project(outward, mixed, stream)
            own = None
            if shared is not None:
                result = run.mlp(shared.inward, shared.outward, x)
                own = SharedExpert(result, run.project(shared.gate, x))
            if gates_input:
                x = x * scores.amax(1, keepdim=True).sigmoid()
            return run.ops.mix(this_step, x, scores, own, stream)

        return mix

    def _chosen_by_table(self, table: Ints) -> _Value:
        """Returns the value that has the row of a routing's table for each row of the stream."""
        # It is looked up as an embedding is: in floats, and a part on each rank.
        rows = self.load_floats(table[self._vocab_rows].astype(np.float32))

        def look_up(run: ForwardPass) -> Tensor:
            chosen = self.summed(run.ops.look_up(rows)).int()
            is_past_last_mixer = len(run.hidden) < len(chosen)
            return chosen[run.wanted] if is_past_last_mixer else chosen

        return look_up

    def _shared_expert(self, mixture: Mixture[_Value]) -> _SharedProjections | None:
        mlp = mixture.shared
        if mlp is None:
            return None
        assert mixture.shared_gate is not None
        return _SharedProjections(
            inward=self.load_projection(*mlp.inward, activation=mlp.activation),
            outward=self.load_projection(mlp.down),
            gate=self.load_projection(Linear(mixture.shared_gate)),
        )

    def _experts(self, mixture: Mixture[_Value]) -> ExpertsLayer:
        experts = mixture.experts
        routing = mixture.routing
        if self._spread is not None:
            experts = [experts[index] for index in self._spread.shard.part(len(experts))]
        scales = routing.expert_scales()
        layer = ExpertsLayer(
            inward=self._of_experts([expert.inward for expert in experts], experts[0].activation),
            outward=self._of_experts([(expert.down,) for expert in experts], None),
            per_token=routing.per_token,
            renormalizes=routing.renormalizes,
            scales=None if scales is None else self.load_floats(scales),
            score_function=routing.score_function,
            groups=routing.groups,
            score_bias=None if routing.bias is None else self.load_floats(routing.bias),
        )
        return layer if self._spread is None else self._spread.spread(layer, routing.num_experts)

    def _fuse(self, product: Product[_Value]) -> tuple[_Value, Projection]:
        """Returns a product's input, and its projection with any norm before it fused in."""
        x = product.x
        linear = Linear(product.matrix, product.bias)
        if isinstance(x, Normed):
            return x.x, self.load_projection(linear, norm=x)
        assert not isinstance(x, Gated)
        if isinstance(x, GatedInput):
            return self._gated_input(x), self.load_projection(linear)
        return x, self.load_projection(linear)

    def _gated_input(self, gated: GatedInput[_Value]) -> _Value:
        gate = self._value(Product(gated.x, gated.gate))
        # The function keeps only these, since `gated` would keep the checkpoint's file mapped.
        inputs = gated.inputs
        activation = gated.activation
        columns = slice(gated.columns.start, gated.columns.stop)

        def join(run: ForwardPass) -> Tensor:
            return run.ops.gate(torch.cat([gate(run), inputs(run)[:, columns]], 1), activation)

        return join

    def load_projection(
        self, *parts: Linear, norm: Normed[Any] | None = None, activation: Activation | None = None
    ) -> Projection:
        """Loads one projection with the outputs of all `parts`."""
        weight = self._load(*(part.matrix for part in parts))
        biases = self._biases([parts])
        gains = None if norm is None else self._offered(norm.weight, self.load_vector(norm.weight))
        bias = None if biases is None else biases[0]
        origin = origin_of([part.matrix for part in parts])
        site = self.adapters.add(origin) if self.adapters and origin else None
        projection = Projection(
            weight, norm=gains, eps=self._eps_of(norm), bias=bias, activation=activation, site=site
        )
        self.projections.append(projection)
        return projection

    def _load(self, *matrices: Matrix) -> TorchMatrix:
        """Loads one matrix with the rows of all."""
        matrix = TorchMatrix.of(stack(matrices), self._where, self.dtype)
        self._tensors += matrix.tensors().values()
        return matrix

    def _table(self, table: Matrix) -> Tensor:
        """Loads a table of embeddings, widened if it is quantized, so that rows can be read."""
        return self._load(table if table.scales is None else Matrix(table.float32())).values

    def _of_experts(
        self, experts: Sequence[Sequence[Linear]], activation: Activation | None
    ) -> Projection:
        """Loads one projection for all experts, each with the outputs of its parts."""
        matrices = [stack([part.matrix for part in parts]) for parts in experts]
        weight = TorchMatrix.of_experts(matrices, self._where, self.dtype)
        self._tensors += weight.tensors().values()
        return Projection(weight, bias=self._biases(experts), activation=activation)

    def _biases(self, rows: Sequence[Sequence[Linear]]) -> Tensor | None:
        """Loads a row for each of `rows` with the biases of its parts, if they have any."""
        biases = [part.bias for parts in rows for part in parts if part.bias is not None]
        return self.load_vector(np.concatenate(biases)).view(len(rows), -1) if biases else None

    def rotations_for(self, rope: Rope) -> Tensor:
        """Returns the table of cosines and sines, which layers with equal rotations share."""
        if rope not in self._rotations:
            # The product is rounded to float32 as in transformers, which shows at far positions.
            frequencies = to_device(np.array(rope.frequencies, np.float32), self._where)
            angles = torch.arange(self.max_positions, device=self._where)[:, None] * frequencies
            self._rotations[rope] = torch.cat([angles.cos(), angles.sin()], 1).mul_(rope.factor)
        return self._rotations[rope]

    def load_vector(self, values: Floats) -> Tensor:
        """Loads a small tensor in the type that the model computes in."""
        return self.load_floats(values, self.dtype)

    def load_floats(self, values: Floats, dtype: torch.dtype = torch.float32) -> Tensor:
        """Loads a small tensor, by default in float32."""
        self._tensors.append(to_device(values, self._where).to(dtype))
        return self._tensors[-1]

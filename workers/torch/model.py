"""Builds a model on a torch device: its weights, and the order of its fused operations.

What carries an operation out is chosen for each step: plain torch, or a GPU's kernels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.core.arrays import Floats
from warmfleet.core.errors import ModelError
from warmfleet.models import Checkpoint
from warmfleet.models.builder import (
    Activation,
    AttentionSpec,
    Builder,
    DeltaNetSpec,
    ExpertGroups,
    Gated,
    GatedInput,
    Linear,
    Mixture,
    Mlp,
    Normed,
    Product,
    ScoreFunction,
    Term,
)
from warmfleet.models.config import AttentionShape, DeltaNetShape, Rope
from warmfleet.models.layout import BlockLayout, block_layout
from warmfleet.models.lora_fitting import AdapterRoom
from warmfleet.models.matrix import Matrix, origin_of, stack
from warmfleet.models.norms import NormOrigin, norm_origin
from warmfleet.models.replacements import Replaceable
from warmfleet.models.weights import Weights
from warmfleet.workers.torch.lora_replacements import TorchReplacement
from warmfleet.workers.torch.lora_slots import AdapterSite, TorchAdapters
from warmfleet.workers.torch.matrix import TorchMatrix, to_device


class TensorPeers(Protocol):
    """`shard.Peers`, for tensors on the device."""

    def all_reduce(self, values: Tensor) -> None: ...

    def gather_columns(self, logits: Tensor) -> Tensor | None: ...


@dataclass(frozen=True, slots=True)
class Projection:
    """`norm(x) @ weight.T + bias`. An activation joins its first half, the gate, to its second."""

    weight: TorchMatrix
    norm: Tensor | None = None
    eps: float = 0.0
    bias: Tensor | None = None
    activation: Activation | None = None
    site: AdapterSite | None = None  # `project` leaves it to its caller

    def expert(self, index: int) -> "Projection":
        """Of a layer's experts, whose weights and biases have a first axis more."""
        bias = None if self.bias is None else self.bias[index]
        return Projection(self.weight.expert(index), bias=bias, activation=self.activation)


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    """An `AttentionSpec`, on the device."""

    index: int
    shape: AttentionShape
    rotations: Tensor  # float32 [positions, 2 * pairs]: cosines and then sines, with their factor
    head_norms: Tensor | None = None  # [2, head size]: of queries and of keys
    norms_values: bool = False
    sinks: Tensor | None = None  # float32
    is_gated: bool = False


@dataclass(frozen=True, slots=True)
class DeltaNetLayer:
    """A `DeltaNetSpec`, on the device and in float32."""

    first_row: int  # in a sequence's state
    shape: DeltaNetShape
    conv: Tensor
    decay: Tensor
    decay_bias: Tensor
    norm: Tensor


@dataclass(frozen=True, slots=True)
class ExpertsLayer:
    """The routed experts of a `Mixture` and the fields of its `Routing`, on the device."""

    inward: Projection  # of all experts, with the activation
    outward: Projection
    per_token: int
    renormalizes: bool
    scales: Tensor | None  # float32 [experts], with the routing's `scale` in them
    score_function: ScoreFunction = "softmax"
    groups: ExpertGroups | None = None
    score_bias: Tensor | None = None  # float32 [experts]

    @property
    def is_plain_softmax(self) -> bool:
        """Whether a token's experts are simply those with the highest logits."""
        return self.score_function == "softmax" and self.groups is None and self.score_bias is None

    @property
    def count(self) -> int:
        return len(self.inward.weight.values)


class SharedExpert(NamedTuple):
    result: Tensor
    gates: Tensor  # [tokens, 1], before their sigmoid


class StepOps(Protocol):
    """Carries out the operations for one step's tokens."""

    @property
    def has_adapters(self) -> bool: ...

    def inputs(self) -> tuple[Tensor, Tensor]:
        """The tokens, with those that the step before has sampled, and their positions."""

    def embed(self) -> Tensor:
        """With zeros for the tokens that another rank holds."""

    def look_up(self, table: Tensor) -> Tensor:
        """As `embed`, which has run, but in another table and into new memory."""

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """Adds the result to `onto` in place, if there is one."""

    def mlp(
        self, inward: Projection, outward: Projection, x: Tensor, onto: Tensor | None = None
    ) -> Tensor:
        """A gated projection and the one after it, together so that the gate can join either."""

    def adapt(self, site: AdapterSite, x: Tensor, out: Tensor) -> None:
        """Adds to `out`, a product of `x`, what each token's adapter changes in it."""

    def gate(self, x: Tensor, activation: Activation) -> Tensor: ...

    def normalize(
        self, x: Tensor, weight: Tensor, eps: float, onto: Tensor | None = None
    ) -> Tensor: ...

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """Stores the keys and values, and returns [tokens, heads * head size]."""

    def recur(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor) -> Tensor:
        """Carries each sequence's state on, and returns [tokens, value heads * value size]."""

    def mix(
        self,
        layer: ExpertsLayer,
        x: Tensor,
        scores: Tensor,
        shared: SharedExpert | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        """The weighted sum of each token's experts. `x` is normed; `scores` are the router's.

        Of experts with equal scores, the first is chosen.
        """


@dataclass(slots=True)
class ForwardPass:
    """One step on its way through the stages."""

    ops: StepOps
    hidden: Tensor
    wanted: Tensor | None
    layer_inputs: list[Tensor] = field(default_factory=list)

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """Adapters come between a product and its norm and gate, which then cannot be fused."""
        ops, activation = self.ops, projection.activation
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
        if self.ops.has_adapters:
            return self.project(outward, self.project(inward, x), onto)
        return self.ops.mlp(inward, outward, x, onto)


Stage: TypeAlias = Callable[[ForwardPass], object]  # changes the residual stream
_Value: TypeAlias = Callable[[ForwardPass], Tensor]
_Addend: TypeAlias = Callable[
    [ForwardPass, _Value | None], Tensor
]  # added to the value, if there is one


class TorchModel(Builder[_Value]):
    """A value is computed by the one operation that takes it, when that runs."""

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
        self.dtype, self.kv_dtype = dtype, kv_dtype or dtype
        self.first_token_id = weights.vocab_rows.start  # of this rank's part of the embedding
        self.peers: TensorPeers | None = None  # Without them, a rank's sums are only its own.
        self._where, self.max_positions = where, max_positions
        self._eps = self.config.norm_eps
        self._stages: list[Stage] = []
        self._rotations: dict[Rope, Tensor] = {}
        self._shard = weights.shard
        self._tensors: list[Tensor] = []
        self._scales: list[float] = []
        self.attention_layers: list[AttentionLayer] = []
        self.projections: list[Projection] = []
        self.experts_layers: list[ExpertsLayer] = []
        self.adapters = TorchAdapters(adapters, where, dtype) if adapters else None
        self._vocab_rows = weights.vocab_rows
        self.norm_origins: dict[Tensor, NormOrigin] = {}  # of those that adapters may replace
        self.qk_norms: dict[int, tuple[Tensor, ...]] = {}  # the rows of each layer's `head_norms`
        weights.build(self)

    @property
    def adapter_room(self) -> AdapterRoom | None:
        return self.adapters.room if self.adapters else None

    def tensors(self) -> list[Tensor]:
        """All that its weights have become, in an order that its config decides."""
        return self._tensors

    def twin(self, checkpoint: Checkpoint) -> "TorchModel":
        """The same model with other weights, on the host. It is good only for its `tensors`."""
        twin = TorchModel(Weights(checkpoint, self._shard), torch.device("cpu"), self.dtype, 1)
        if twin._scales != self._scales:
            raise ModelError(f"The layer_scalar values of {checkpoint.name} cannot be updated.")
        return twin

    def layout(self, block_size: int) -> BlockLayout:
        return block_layout(self.config, block_size, self.kv_dtype.itemsize)

    def forward(self, ops: StepOps, wanted: Tensor | None = None) -> Tensor:
        """The last hidden state of the rows `wanted`, or of all. `head` makes logits of it."""
        # A step knows its adapters by token, so with any, all rows go on to the end.
        early, late = (None, wanted) if ops.has_adapters else (wanted, None)
        run = ForwardPass(ops, self._summed(ops.embed()), early)
        for stage in self._stages:
            stage(run)
        return run.hidden if late is None else run.hidden.index_select(0, late)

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
        return lambda run: run.hidden

    def layer_inputs(
        self, table: Matrix, scale: float, context: Product[_Value], norm: Floats, eps: float
    ) -> _Value:
        rows, weight = self._table(table), self._vector(norm)
        projected = self._value(context)

        def compute(run: ForwardPass) -> None:
            own = self._summed(run.ops.look_up(rows))
            normed = run.ops.normalize(projected(run).view(-1, len(weight)), weight, eps)
            run.layer_inputs.append(normed.view_as(own).add_(own, alpha=scale))

        self._add_stage(compute)
        return lambda run: run.layer_inputs[0]

    def attention(self, qkv: Product[_Value], spec: AttentionSpec) -> _Value:
        layer = AttentionLayer(
            spec.layer,
            spec.shape,
            self._rotations_for(spec.shape.rope),
            None if spec.head_norms is None else self._vector(np.stack(spec.head_norms)),
            spec.norms_values,
            None if spec.sinks is None else self._floats(spec.sinks),
            spec.is_gated,
        )
        if spec.head_norms is not None and layer.head_norms is not None:
            rows = zip(spec.head_norms, layer.head_norms, strict=True)
            self.qk_norms[spec.layer] = tuple(self._offered(*row) for row in rows)
        self.attention_layers.append(layer)
        projected = self._value(qkv)
        return self._mixer(spec.layer, lambda run: run.ops.attend(layer, projected(run)))

    def recurrent(self, qkvz: Product[_Value], ba: Product[_Value], spec: DeltaNetSpec) -> _Value:
        vectors = map(self._floats, (spec.conv, spec.decay, spec.decay_bias, spec.norm))
        layer = DeltaNetLayer(self.config.first_state_row(spec.layer), spec.shape, *vectors)
        self._offered(spec.norm, layer.norm)
        wide, narrow = self._value(qkvz), self._value(ba)
        return self._mixer(spec.layer, lambda run: run.ops.recur(layer, wide(run), narrow(run)))

    def add(self, x: _Value, *terms: Term[_Value], scale: float = 1.0) -> _Value:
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

    def total(self, *terms: Term[_Value]) -> _Value:
        first, *others = map(self._value, terms)
        is_whole = isinstance(terms[0], Normed)

        def compute(run: ForwardPass) -> Tensor:
            total = first(run)
            for other in others:
                total.add_(other(run))
            return total if is_whole else self._summed(total)

        return compute

    def logits(self, x: Normed[_Value], head: Matrix | None, soft_cap: float = 0.0) -> None:
        weight = TorchMatrix(self.embedding) if head is None else self._load(head)
        norm = self._offered(x.weight, self._vector(x.weight), is_in_head=True)
        self.head = Projection(weight, norm, self._eps)
        self.projections.append(self.head)
        self._logit_cap = soft_cap
        if self.adapters:
            rows, is_tied = self._vocab_rows, head is None
            tables = Replaceable.of_family(self.config, rows, is_tied, self.dtype.itemsize)
            self.adapters.replacements.offer_tables(tables, rows)

    def _offered(self, weight: Floats, on_device: Tensor, is_in_head: bool = False) -> Tensor:
        """Lets adapters replace a norm's weight, and returns its tensor."""
        if self.adapters and (origin := norm_origin(weight)):
            self.norm_origins[on_device] = origin
            self.adapters.replacements.offer_norm(origin, on_device.dtype, is_in_head)
        return on_device

    def _add_stage(self, stage: Stage) -> None:
        self._stages.append(stage)

    def _summed(self, part: Tensor) -> Tensor:
        if self.peers:
            self.peers.all_reduce(part)
        return part

    def _mixer(self, layer: int, mixed: _Value) -> _Value:
        def keep_wanted(run: ForwardPass) -> Tensor:
            out = mixed(run)
            if run.wanted is not None:
                tensors = (out, run.hidden, *run.layer_inputs)
                out, run.hidden, *run.layer_inputs = (
                    t.index_select(0, run.wanted) for t in tensors
                )
            return out

        return keep_wanted if layer == self.config.num_layers - 1 else mixed

    def _value(self, term: Term[_Value]) -> _Value:
        """This rank's part, in new memory."""
        addend = self._addend(term)
        return lambda run: addend(run, None)

    def _addend(self, term: Term[_Value]) -> _Addend:
        """It computes its input first, as that may leave the stream only its wanted rows."""
        if isinstance(term, Mixture):
            return self._mixture(term)
        if isinstance(term, Normed):
            x, weight = term.x, self._offered(term.weight, self._vector(term.weight))
            return lambda run, onto: run.ops.normalize(
                x(run), weight, self._eps, onto(run) if onto else None
            )
        if isinstance(gated := term.x, Gated):
            stream, norm = gated.x.x, gated.x.weight
            inward = self._projection(gated.gate, gated.up, norm=norm, activation=gated.activation)
            outward = self._projection(Linear(term.matrix, term.bias))
            return lambda run, onto: run.mlp(
                inward, outward, stream(run), onto(run) if onto else None
            )
        source, projection = self._fuse(term)
        return lambda run, onto: run.project(projection, source(run), onto(run) if onto else None)

    def _mixture(self, mixture: Mixture[_Value]) -> _Addend:
        routing, layer = mixture.routing, self._experts(mixture)
        self.experts_layers.append(layer)
        normed = self._value(mixture.x)
        router = self._projection(Linear(routing.scores.matrix, routing.scores.bias))
        assert isinstance(routing.scores.x, Normed)
        routed = None if routing.scores.x is mixture.x else self._value(routing.scores.x)
        shared = mixture.shared and self._shared_expert(mixture.shared, mixture.shared_gate)

        def mix(run: ForwardPass, onto: _Value | None) -> Tensor:
            x, project, own = normed(run), run.project, None
            scores = project(router, routed(run) if routed else x)
            if shared:
                inward, outward, gate = shared
                own = SharedExpert(run.mlp(inward, outward, x), project(gate, x))
            return run.ops.mix(layer, x, scores, own, onto(run) if onto else None)

        return mix

    def _shared_expert(self, mlp: Mlp, gate: Matrix | None) -> tuple[Projection, ...]:
        assert gate is not None
        inward = self._projection(mlp.gate, mlp.up, activation=mlp.activation)
        return inward, self._projection(mlp.down), self._projection(Linear(gate))

    def _experts(self, mixture: Mixture[_Value]) -> ExpertsLayer:
        experts = mixture.experts
        routing = mixture.routing
        scales = routing.expert_scales()
        gates_and_ups = [(expert.gate, expert.up) for expert in experts]
        return ExpertsLayer(
            inward=self._of_experts(gates_and_ups, experts[0].activation),
            outward=self._of_experts([(expert.down,) for expert in experts], None),
            per_token=routing.per_token,
            renormalizes=routing.renormalizes,
            scales=None if scales is None else self._floats(scales),
            score_function=routing.score_function,
            groups=routing.groups,
            score_bias=None if routing.bias is None else self._floats(routing.bias),
        )

    def _fuse(self, product: Product[_Value]) -> tuple[_Value, Projection]:
        """The projection that takes in as much as it can of what leads up to it, and its input."""
        x, linear = product.x, Linear(product.matrix, product.bias)
        if isinstance(x, Normed):
            return x.x, self._projection(linear, norm=x.weight)
        assert not isinstance(x, Gated)
        if isinstance(x, GatedInput):
            return self._gated_input(x), self._projection(linear)
        return x, self._projection(linear)

    def _gated_input(self, gated: GatedInput[_Value]) -> _Value:
        x, inputs, activation = gated.x, gated.inputs, gated.activation
        gate, columns = self._value(Product(x, gated.gate)), gated.columns
        return lambda run: activate(
            activation, gate(run), inputs(run)[:, columns.start : columns.stop]
        )

    def _projection(
        self, *parts: Linear, norm: Floats | None = None, activation: Activation | None = None
    ) -> Projection:
        """With the outputs of all `parts`."""
        weight, biases = self._load(*(part.matrix for part in parts)), self._biases([parts])
        gains = None if norm is None else self._offered(norm, self._vector(norm))
        bias = None if biases is None else biases[0]
        origin = origin_of([part.matrix for part in parts])
        site = self.adapters.add(origin) if self.adapters and origin else None
        self.projections.append(Projection(weight, gains, self._eps, bias, activation, site))
        return self.projections[-1]

    def _load(self, *matrices: Matrix) -> TorchMatrix:
        """With the rows of all."""
        matrix = TorchMatrix.of(stack(matrices), self._where, self.dtype)
        self._tensors += matrix.tensors().values()
        return matrix

    def _table(self, table: Matrix) -> Tensor:
        return self._load(table if table.scales is None else Matrix(table.float32())).values

    def _of_experts(
        self, experts: Sequence[Sequence[Linear]], activation: Activation | None
    ) -> Projection:
        matrices = [stack([part.matrix for part in parts]) for parts in experts]
        weight = TorchMatrix.of_experts(matrices, self._where, self.dtype)
        self._tensors += weight.tensors().values()
        return Projection(weight, bias=self._biases(experts), activation=activation)

    def _biases(self, rows: Sequence[Sequence[Linear]]) -> Tensor | None:
        """A row for each, with the biases of its parts."""
        biases = [part.bias for parts in rows for part in parts if part.bias is not None]
        return self._vector(np.concatenate(biases)).view(len(rows), -1) if biases else None

    def _rotations_for(self, rope: Rope) -> Tensor:
        if rope not in self._rotations:
            # The product is rounded to float32 as in transformers, which shows at far positions.
            frequencies = to_device(np.array(rope.frequencies, np.float32), self._where)
            angles = torch.arange(self.max_positions, device=self._where)[:, None] * frequencies
            self._rotations[rope] = torch.cat([angles.cos(), angles.sin()], 1).mul_(rope.factor)
        return self._rotations[rope]

    def _vector(self, values: Floats) -> Tensor:
        return self._floats(values, self.dtype)

    def _floats(self, values: Floats, dtype: torch.dtype = torch.float32) -> Tensor:
        self._tensors.append(to_device(values, self._where).to(dtype))
        return self._tensors[-1]


def activate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    match activation.name:
        case "silu":
            return functional.silu(gate).mul_(up)
        case "gelu":
            return functional.gelu(gate).mul_(up)
        case "gelu_tanh":
            return functional.gelu(gate, approximate="tanh").mul_(up)
        case "relu":
            return gate.relu().mul_(up)
        case "clamped":
            gate, up = (
                gate.clamp(max=activation.limit),
                up.clamp(-activation.limit, activation.limit),
            )
            return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)

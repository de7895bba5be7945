"""The operations of a step on a torch device, and the weights that each of them takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.core.arrays import Floats
from warmfleet.models.builder import (
    Activation,
    ExpertGroups,
    Linear,
    Normed,
    ScoreFunction,
)
from warmfleet.models.config import AttentionShape, DeltaNetShape, ModelConfig, Rope
from warmfleet.workers.torch.lora_slots import AdapterSite
from warmfleet.workers.torch.matrix import TorchMatrix


@dataclass(frozen=True, slots=True)
class Projection:
    """A linear layer with what can be fused into it: `norm(x) @ weight.T + bias`.

    An `activation` joins the first half of the outputs, the gate, to the second, if it has one.
    """

    weight: TorchMatrix
    norm: Tensor | None = None
    eps: float = 0.0
    bias: Tensor | None = None
    activation: Activation | None = None
    site: AdapterSite | None = None  # `project` leaves it to its caller

    def expert(self, index: int) -> "Projection":
        """Picks one of a layer's experts, whose weights and biases have a first axis more."""
        bias = None if self.bias is None else self.bias[index]
        return Projection(self.weight.expert(index), bias=bias, activation=self.activation)


class LatentTensors(NamedTuple):
    """`LatentWeights`, on the device."""

    norm: Tensor
    eps: float
    keys: Tensor  # [heads, latent size, key size]
    values: Tensor  # [heads, value size, latent size]


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    """An `AttentionSpec`, on the device."""

    index: int
    shape: AttentionShape
    rotations: Tensor  # float32 [positions, 2 * pairs]: cosines and then sines, with their factor
    # [2, head size]: of queries and of keys. Adapters may make it [tokens, 2, head size].
    head_norms: Tensor | None = None
    norms_values: bool = False
    sinks: Tensor | None = None  # float32
    is_gated: bool = False
    axes: Tensor | None = None  # int32 [pairs]: `Rope.axes`
    wide_norms: Tensor | None = None  # [(heads + KV heads) * head size]
    kv_scales: Tensor | None = None  # float32 [2]; they apply only to an FP8 pool
    latent: LatentTensors | None = None


@dataclass(frozen=True, slots=True)
class DeltaNetLayer:
    """A `DeltaNetSpec`, on the device and in float32."""

    first_row: int  # in a sequence's state
    shape: DeltaNetShape
    conv: Tensor
    decay: Tensor
    decay_bias: Tensor
    norm: Tensor  # [value size]. Adapters may make it [tokens, value size].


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
    # With a routing's `table`, each step sets this to its tokens' rows of that, in int32.
    chosen: Tensor | None = None
    # With expert parallelism the projections have only this worker's experts. This then takes the
    # kernels that run those, and rows and counts for all experts.
    run_everywhere: Callable[["ExpertsKernels", Tensor, list[int]], Tensor] | None = None

    @property
    def ranks_by_logits(self) -> bool:
        """Whether a token's experts are simply those with the highest logits."""
        return self.groups is None and self.score_bias is None

    @property
    def count(self) -> int:
        return len(self.inward.weight.values)


# Runs a layer's experts on rows that are grouped by expert, given the count of each.
ExpertsKernels: TypeAlias = Callable[[ExpertsLayer, Tensor, list[int]], Tensor]


class SharedExpert(NamedTuple):
    """What the shared expert gave for a step's tokens, and how much of it each token takes."""

    result: Tensor
    gates: Tensor  # [tokens, 1], before their sigmoid


class MixerLoader(Protocol):
    """Puts the weights inside a mixer on the device, for a function that makes its layer."""

    config: ModelConfig

    def load_floats(self, values: Floats, dtype: torch.dtype = torch.float32) -> Tensor:
        """Loads a small tensor, by default in float32."""

    def load_vector(self, values: Floats) -> Tensor:
        """Loads a small tensor in the type that the model computes in."""

    def load_projection(
        self, *parts: Linear, norm: Normed[Any] | None = None, activation: Activation | None = None
    ) -> Projection:
        """Loads one projection with the outputs of all `parts`."""

    def summed(self, part: Tensor) -> Tensor:
        """Sums a tensor over the ranks, in place. A layer calls it within a step."""

    def rotations_for(self, rope: Rope) -> Tensor:
        """Returns the table of cosines and sines, as `AttentionLayer` has it."""


class StepOps(Protocol):
    """Carries out the operations for one step's tokens."""

    @property
    def has_adapters(self) -> bool: ...

    def inputs(self) -> tuple[Tensor, Tensor]:
        """Returns the tokens, with those that the step before has sampled, and their positions."""

    def embed(self) -> Tensor:
        """Looks up the tokens' embeddings, with zeros for the tokens that another rank holds."""

    def look_up(self, table: Tensor) -> Tensor:
        """Looks the tokens up in another table, into new memory. `embed` must have run."""

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """Applies a projection. With `onto`, it adds the result to that in place."""

    def mlp(
        self, inward: Projection, outward: Projection, x: Tensor, onto: Tensor | None = None
    ) -> Tensor:
        """Applies a gated projection and the next, so that the gate can be fused into either."""

    def adapt(self, site: AdapterSite, x: Tensor, out: Tensor) -> None:
        """Adds to `out`, a product of `x`, what each token's adapter changes in it."""

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        """Joins the first half of the columns, the gate, to the second."""

    def normalize(
        self, x: Tensor, weight: Tensor, eps: float, onto: Tensor | None = None
    ) -> Tensor:
        """Applies an RMS norm. With `onto`, it adds the result to that in place."""

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """Stores the keys and values, and returns [tokens, heads * head size]."""

    def recur(self, layer: DeltaNetLayer, qkvz: Tensor, ba: Tensor) -> Tensor:
        """Carries each sequence's state on, and returns [tokens, value heads * value size]."""

    def run_mixer(self, layer: Any, *inputs: Tensor) -> Tensor:
        """Runs any other kind of mixer. `layer` is its spec, on the device."""

    def mix(
        self,
        layer: ExpertsLayer,
        x: Tensor,
        scores: Tensor,
        shared: SharedExpert | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        """Returns the weighted sum of each token's experts, as `Routing` describes it.

        `x` is normed, and `scores` are the router's logits.
        """


def gates_and_ups(activation: Activation, x: Tensor) -> tuple[Tensor, Tensor]:
    """Splits an inward product into its two halves. With no gate, it is both."""
    if not activation.is_gated:
        return x, x
    gates, ups = x.chunk(2, -1)
    return gates, ups


def activate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    """Joins a gate to what it gates, as `Activation` describes."""
    match activation.name:
        case "silu":
            return functional.silu(gate).mul_(up)
        case "gelu":
            return functional.gelu(gate).mul_(up)
        case "gelu_tanh":
            return functional.gelu(gate, approximate="tanh").mul_(up)
        case "relu" | "relu2":
            return gate.relu().mul_(up)
        case "clamped":
            gate = gate.clamp(max=activation.limit)
            up = up.clamp(-activation.limit, activation.limit)
            return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)
        case "clamped_silu":
            gate = gate.clamp(max=activation.limit)
            return functional.silu(gate).mul_(up.clamp(-activation.limit, activation.limit))

"""The operations that a family of models is written in. A device is a builder of them.

A family's `build` runs once, when the model is loaded, and no tokens flow through it. It calls a
`Builder`, which makes the program that a device runs at each step.

Norms, gates, products and experts are not computed when the family asks for them. They are small
records that nest, so that a builder can fuse each into the operation that takes its result:

    x = ops.add(x, ops.gated_mlp(ops.norm(x, weight), mlp))

Here `add` gets `Product(Gated(Normed(x, weight), gate, up), down)`, and so sees the whole branch.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from warmfleet.core.arrays import Floats, Ints
from warmfleet.core.errors import ModelError
from warmfleet.models.config import AttentionShape, DeltaNetShape, Mixer
from warmfleet.models.matrix import Matrix
from warmfleet.models.streams import Connection

V = TypeVar("V")  # a builder's name for [tokens, width] activations


class Linear(NamedTuple):
    """A linear layer's weights: a matrix of [outputs, inputs], and any bias of [outputs]."""

    matrix: Matrix
    bias: Floats | None = None


ActivationFunction: TypeAlias = Literal[
    "silu", "gelu", "gelu_tanh", "relu", "clamped", "clamped_silu", "relu2"
]


@dataclass(frozen=True, slots=True)
class Activation:
    """Joins a gate and what it gates: `f(gate) * up`, for the function that is named.

    `gelu` is the exact one, with erf. `clamped` is `g * sigmoid(alpha * g) * (u + 1)`, where
    `g = min(gate, limit)` and `u = clip(up, -limit, limit)`, and `clamped_silu` is `silu(g) * u`.
    `relu2` has no gate: it is `relu(up) ** 2`, which is `relu` with `up` as its own gate.
    """

    name: ActivationFunction = "silu"
    alpha: float = 0.0
    limit: float = 0.0

    @property
    def is_gated(self) -> bool:
        return self.name != "relu2"


SILU = Activation()


@dataclass(frozen=True, slots=True)
class Mlp:
    """The weights of `down(activation(gate(x), up(x)))`.

    Gate and up both have a bias, or neither has.
    """

    gate: Linear | None  # None if the activation has no gate
    up: Linear
    down: Linear
    activation: Activation = SILU

    @property
    def inward(self) -> tuple[Linear, ...]:
        """The projections of its input: any gate, and then up."""
        return (self.up,) if self.gate is None else (self.gate, self.up)


class MixerSpec(Protocol):
    """One layer's mixer, with the weights inside it: a frozen dataclass for `Builder.mixer`.

    Each device has a table from the class of a spec to what runs it: `_MIXER_KINDS` in
    `workers/cpu/model.py`, and `_MIXER_LOADERS` in `workers/torch/model.py`.
    """

    @property
    def layer(self) -> int: ...

    @property
    def shape(self) -> Mixer:
        """With this rank's heads."""


class LatentWeights(NamedTuple):
    """What latent attention folds into its queries and its results, for this rank's heads."""

    norm: Floats  # of the latent
    eps: float
    keys: Sequence[Matrix]  # floats, [latent size, key size] each: a query to one of the latent
    values: Sequence[Matrix]  # floats, [value size, latent size] each: the latent to a result


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """Causal attention over one layer of the pool.

    Its input has the columns of the queries, the keys, the values, and then any gates. Where
    `shape.kv_layer` is set it has no keys or values, and stores none. In order:

    1. Each query and key head is normed, if there are `head_norms`, and then rotated. Each value
       head is normed with no weight, if `norms_values`.
    2. Keys and values are stored. An FP8 pool holds them over any `kv_scales`, clipped to ±448.
    3. Scores are scaled, capped, masked and put through a softmax. A head's sink joins that as one
       more score, neither scaled nor capped, whose value is zero.
    4. If `is_gated`, each element of the result is multiplied by the sigmoid of its gate.
    """

    layer: int
    shape: AttentionShape
    head_norms: tuple[Floats, Floats] | None = None  # of queries and of keys, [head size] each
    norms_values: bool = False
    sinks: Floats | None = None  # [heads]
    is_gated: bool = False
    # In place of `head_norms`: one norm over all query heads and one over all key heads, of all
    # ranks. These are this rank's columns.
    wide_norms: tuple[Floats, Floats] | None = None
    kv_scales: tuple[float, float] | None = None  # of keys and of values; builders fill it in
    latent: LatentWeights | None = None  # Then the inputs are the queries, and the one KV head.


@dataclass(frozen=True, slots=True)
class DeltaNetSpec:
    """The gated delta rule, in float32, over the state that `DeltaNetShape` lays out.

    One input has the columns q, k, v and z. The other has b and then a, one of each for a value
    head. The channels q, k and v first become `silu(sum(conv[:, j] * input[t - (K - 1) + j]))`
    over `j < K`, the size of the convolution, with zeros before position 0. Then, for each token
    and value head, with its state S of [key size, value size]:

        q, k = (each / sqrt(sum(each**2) + 1e-6) for each in (q, k))
        S *= exp(-decay * softplus(a + decay_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        result = rms_norm(q @ S / sqrt(key size), norm) * silu(z)
    """

    layer: int
    shape: DeltaNetShape
    conv: Floats  # [channels, K]
    decay: Floats  # [value heads]
    decay_bias: Floats  # [value heads]
    norm: Floats  # [value size]


@dataclass(frozen=True, slots=True)
class Normed(Generic[V]):
    """An RMS norm, `x / sqrt(mean(x**2) + eps) * weight`."""

    x: V
    weight: Floats
    eps: float | None = None  # if it is not the config's `norm_eps`


@dataclass(frozen=True, slots=True)
class Gated(Generic[V]):
    """The first half of an MLP, `activation(gate(x), up(x))`."""

    x: Normed[V]
    gate: Linear | None
    up: Linear
    activation: Activation


@dataclass(frozen=True, slots=True)
class GatedInput(Generic[V]):
    """A gate on a layer's own embedding, `activation(gate(x), inputs[:, columns])`.

    `inputs` is what `Builder.layer_inputs` returned.
    """

    x: V
    gate: Matrix
    inputs: V
    columns: range
    activation: Activation


@dataclass(frozen=True, slots=True)
class Product(Generic[V]):
    """A matrix product, `x @ matrix.T + bias`."""

    x: V | Normed[V] | Gated[V] | GatedInput[V]
    matrix: Matrix
    bias: Floats | None = None


ScoreFunction: TypeAlias = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True, slots=True)
class ExpertGroups:
    """Limits a token to the experts of its best groups, as DeepSeek does.

    The experts form `count` equal runs. A group's score is the sum of its `num_summed` best
    experts' scores, with their bias.
    """

    count: int
    per_token: int
    num_summed: int = 2

    def can_choose(self, per_token: int, num_experts: int) -> bool:
        """Says whether so many experts form these groups, with enough of them for a token."""
        if not 0 < self.per_token <= self.count or num_experts % self.count:
            return False
        group_size = num_experts // self.count
        return 0 < self.num_summed <= group_size and per_token <= self.per_token * group_size


@dataclass(frozen=True, slots=True)
class Routing(Generic[V]):
    """Says, as data, which experts a token goes to and how much each of them weighs.

    1. `score_function` turns the router's logits into a score for each expert.
    2. The token goes to the `per_token` experts with the highest `score + bias`, within its best
       `groups`. Of equal ones, the first wins. With a `table`, its id names its experts instead.
    3. An expert's weight is its score, without the bias. If it `renormalizes`, a token's weights
       are divided by their sum.
    4. Each weight is multiplied by `scale`, and by its expert's entry in `scales`.

    Mixtral is `Routing(logits, per_token=2)`. DeepSeek V3 is `Routing(logits, per_token=8,
    score_function="sigmoid", groups=ExpertGroups(8, 4), bias=bias, scale=2.5)`.

    `route` in `workers/torch/experts.py` is the plain form, which kernels are checked against.
    """

    # The router's logits, [tokens, experts]. Their input is a `Normed`, often the experts' own.
    # Every rank has the whole matrix.
    scores: Product[V]
    per_token: int
    renormalizes: bool = True
    scales: Floats | None = None  # [experts]
    score_function: ScoreFunction = "softmax"
    groups: ExpertGroups | None = None
    bias: Floats | None = None  # [experts]
    scale: float = 1.0
    table: Ints | None = None  # [vocabulary, per token]

    def __post_init__(self) -> None:
        groups = self.groups
        if groups is not None and not groups.can_choose(self.per_token, self.num_experts):
            raise ModelError(
                f"The model cannot choose {self.per_token} of its {self.num_experts} experts from "
                f"{groups.per_token} of {groups.count} equal groups, "
                f"each ranked by its best {groups.num_summed}."
            )
        table = self.table
        if table is not None and not 0 <= table.min() <= table.max() < self.num_experts:
            raise ModelError(f"The model's table names experts beyond its {self.num_experts}.")

    @property
    def num_experts(self) -> int:
        return self.scores.matrix.shape[0]

    def expert_scales(self) -> Floats | None:
        """Returns `scale * scales` as one factor for each expert, or None if there is neither."""
        if self.scale == 1:
            return self.scales
        scales = np.ones(self.num_experts, np.float32) if self.scales is None else self.scales
        return scales * np.float32(self.scale)


class LatentProjections(NamedTuple):
    """Into and out of the narrower space that Nemotron 3's experts work in. Ranks have them whole.

    Only the first rank has the bias of `outward`.
    """

    inward: Linear
    outward: Linear


@dataclass(frozen=True, slots=True)
class Mixture(Generic[V]):
    """The weighted sum of each token's experts, plus `sigmoid(shared_gate(x)) * shared(x)`.

    A shared expert that has no gate is an ordinary MLP, so it is one more term beside the mixture:
    `ops.add(stream, mixture, ops.gated_mlp(x, shared))`.
    """

    x: Normed[V]
    routing: Routing[V]
    experts: Sequence[Mlp]  # alike in shape, format and activation
    shared: Mlp | None = None
    shared_gate: Matrix | None = None  # [1, hidden]
    latent: LatentProjections | None = None  # around the routed experts; the router reads `x`
    # Llama 4 weighs its one expert's input: `x` times the sigmoid of the router's highest logit.
    gates_input: bool = False

    def __post_init__(self) -> None:
        assert (self.shared is None) == (self.shared_gate is None)
        assert self.latent is None or not (self.shared or self.gates_input)


# What can be added to the residual stream. Each rank computes a part of a product or a mixture, and
# the parts are summed, so only the first rank has their bias. A norm is whole on every rank.
Term: TypeAlias = Product[V] | Mixture[V] | Normed[V]


class Builder(abc.ABC, Generic[V]):
    """Makes a device's program from a family's calls.

    The matrices are one rank's shards. A builder sums and gathers over the ranks by itself.
    """

    def norm(self, x: V, weight: Floats, eps: float | None = None) -> Normed[V]:
        """Describes an RMS norm of `x`."""
        return Normed(x, weight, eps)

    def linear(self, x: V | Normed[V] | GatedInput[V], linear: Linear) -> Product[V]:
        """Describes a linear layer on `x`."""
        return Product(x, linear.matrix, linear.bias)

    def gated_mlp(self, x: Normed[V], mlp: Mlp) -> Product[V]:
        """Describes an MLP on `x`."""
        gated = Gated(x, mlp.gate, mlp.up, mlp.activation)
        return Product(gated, mlp.down.matrix, mlp.down.bias)

    @abc.abstractmethod
    def embed(self, table: Matrix, scale: float = 1.0) -> V:
        """Starts the residual stream with `scale * table[token]`, or with an image's own rows."""

    @abc.abstractmethod
    def add_image_features(self, x: V, level: int) -> V:
        """Adds this level of `ImageRows.embeddings` to the rows of images, on every rank."""

    @abc.abstractmethod
    def layer_inputs(
        self, table: Matrix, scale: float, context: Product[V], norm: Floats, eps: float
    ) -> V:
        """Computes the embeddings that each of Gemma 4's layers has of its own.

        They are `scale * table[token]`, plus `context` with each run of `len(norm)` columns normed.
        They come from the stream as it is at this call, and last to the end of the step. A rank has
        the same rows of `table` as of the embedding, and the whole matrix of `context`.
        """

    @abc.abstractmethod
    def attention(self, qkv: Product[V], spec: AttentionSpec, kv: Product[V] | None = None) -> V:
        """Runs an attention mixer, and returns [tokens, heads * head size].

        With `kv`, the first product has only the queries.
        Past the last layer's mixer, only the rows that a step wants outputs for need go on.
        """

    @abc.abstractmethod
    def recurrent(self, qkvz: Product[V], ba: Product[V], spec: DeltaNetSpec) -> V:
        """Runs a recurrent mixer, and returns [tokens, value heads * value size].

        Both products are of one `Normed`. Their matrices may differ in format.
        """

    @abc.abstractmethod
    def mixer(self, spec: MixerSpec, *inputs: V | Product[V]) -> V:
        """Runs any other kind of mixer, on the inputs that its spec describes."""

    @abc.abstractmethod
    def compute(self, name: str, product: Product[V]) -> V:
        """Computes a product now, for a norm or for several operations to take.

        It is not summed over the ranks, and lasts until the next product of this name.
        """

    @abc.abstractmethod
    def add(self, x: V, *terms: Term[V], scale: float = 1.0) -> V:
        """Makes the residual stream `(x + sum(terms)) * scale`, in place.

        Every term is of the stream as it was. Either all are norms, or none is.
        """

    @abc.abstractmethod
    def connect(self, x: V, connection: Connection, *terms: Term[V]) -> V:
        """Stands for `add` in a model of several streams. `x` becomes the next branch's input."""

    @abc.abstractmethod
    def total(self, *terms: Term[V]) -> V:
        """Computes `sum(terms)` beside the stream, for a norm to take before the next `add`."""

    @abc.abstractmethod
    def logits(self, x: Normed[V], head: Matrix | None, soft_cap: float = 0.0) -> None:
        """Ends the model. With no `head`, the embedding table is used again, without its scale.

        With a cap, a logit becomes `soft_cap * tanh(logit / soft_cap)`.
        """

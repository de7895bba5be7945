"""The operations that a family of models is written in. A device is a builder of them.

A family's function runs once, when the model is loaded. Norms, gates, products and experts are
only noted when it asks for them, so that the builder can fuse each into whatever takes its result.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

from warmfleet.core.arrays import Floats
from warmfleet.models.config import AttentionShape, DeltaNetShape
from warmfleet.models.matrix import Matrix

V = TypeVar("V")  # a builder's name for [tokens, width] activations


class Linear(NamedTuple):
    matrix: Matrix
    bias: Floats | None = None


@dataclass(frozen=True, slots=True)
class Activation:
    """Joins a gate and what it gates: `f(gate) * up`, for the function that is named.

    `gelu` is the exact one, with erf. `clamped` is `g * sigmoid(alpha * g) * (u + 1)`, where
    `g = min(gate, limit)` and `u = clip(up, -limit, limit)`.
    """

    name: Literal["silu", "gelu", "gelu_tanh", "relu", "clamped"] = "silu"
    alpha: float = 0.0
    limit: float = 0.0


SILU = Activation()


@dataclass(frozen=True, slots=True)
class Mlp:
    """`down(activation(gate(x), up(x)))`. Gate and up both have a bias, or neither has."""

    gate: Linear
    up: Linear
    down: Linear
    activation: Activation = SILU


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """Causal attention over one layer of the pool.

    Its input has the columns of the queries, the keys, the values, and then any gates. Where
    `shape.kv_layer` is set it has no keys or values, and stores none. In order:

    1. Each query and key head is normed, if there are `head_norms`, and then rotated. Each value
       head is normed with no weight, if `norms_values`.
    2. Keys and values are stored. An FP8 pool holds them clipped to ±448, with no scale.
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
    """`x / sqrt(mean(x**2) + eps) * weight`. Every norm takes the config's `norm_eps`."""

    x: V
    weight: Floats


@dataclass(frozen=True, slots=True)
class Gated(Generic[V]):
    """`activation(gate(x), up(x))`"""

    x: Normed[V]
    gate: Linear
    up: Linear
    activation: Activation


@dataclass(frozen=True, slots=True)
class GatedInput(Generic[V]):
    """`activation(gate(x), inputs[:, columns])`, with the result of `layer_inputs`."""

    x: V
    gate: Matrix
    inputs: V
    columns: range
    activation: Activation


@dataclass(frozen=True, slots=True)
class Product(Generic[V]):
    """`x @ matrix.T + bias`"""

    x: V | Normed[V] | Gated[V] | GatedInput[V]
    matrix: Matrix
    bias: Floats | None = None


@dataclass(frozen=True, slots=True)
class Routing(Generic[V]):
    """A token goes to the `per_token` experts that score highest. Their weights are the softmax of
    their scores alone if it `renormalizes`, and else their part of the softmax of all scores.
    Each weight is then multiplied by its expert's scale.
    """

    scores: Product[V]  # of a `Normed`, often the experts' own; every rank has the whole matrix
    per_token: int
    renormalizes: bool = True
    scales: Floats | None = None  # [experts]


@dataclass(frozen=True, slots=True)
class Mixture(Generic[V]):
    """The weighted sum of each token's experts, plus `sigmoid(shared_gate(x)) * shared(x)`."""

    x: Normed[V]
    routing: Routing[V]
    experts: Sequence[Mlp]  # alike in shape, format and activation
    shared: Mlp | None = None
    shared_gate: Matrix | None = None  # [1, hidden], where there is a `shared`


# Of a product or a mixture, a rank computes a part that is summed over the ranks. So on all but the
# first, a bias that would count twice is zeros. A norm is whole on every rank.
Term: TypeAlias = Product[V] | Mixture[V] | Normed[V]


class Builder(abc.ABC, Generic[V]):
    """The matrices are one rank's shards. A builder sums and gathers over the ranks by itself."""

    def norm(self, x: V, weight: Floats) -> Normed[V]:
        return Normed(x, weight)

    def linear(self, x: V | Normed[V] | GatedInput[V], linear: Linear) -> Product[V]:
        return Product(x, *linear)

    def gated_mlp(self, x: Normed[V], mlp: Mlp) -> Product[V]:
        return Product(Gated(x, mlp.gate, mlp.up, mlp.activation), *mlp.down)

    @abc.abstractmethod
    def embed(self, table: Matrix, scale: float = 1.0) -> V:
        """Starts the residual stream with `scale * table[token]`."""

    @abc.abstractmethod
    def layer_inputs(
        self, table: Matrix, scale: float, context: Product[V], norm: Floats, eps: float
    ) -> V:
        """`scale * table[token]`, plus `context` with each run of `len(norm)` columns normed.

        It is computed now, from the stream as it is, and kept to the end. A rank has the same rows
        of `table` as of the embedding, and the whole matrix of `context`.
        """

    @abc.abstractmethod
    def attention(self, qkv: Product[V], spec: AttentionSpec) -> V:
        """Past the last layer's attention or recurrence, only the wanted rows need go on."""

    @abc.abstractmethod
    def recurrent(self, qkvz: Product[V], ba: Product[V], spec: DeltaNetSpec) -> V:
        """Both products are of one `Normed`. Their matrices may differ in format."""

    @abc.abstractmethod
    def add(self, x: V, *terms: Term[V], scale: float = 1.0) -> V:
        """Makes the residual stream `(x + sum(terms)) * scale`, in place.

        Every term is of the stream as it was. Either all are norms, or none is.
        """

    @abc.abstractmethod
    def total(self, *terms: Term[V]) -> V:
        """`sum(terms)` beside the stream, for a norm to take. It lasts until the next `add`."""

    @abc.abstractmethod
    def logits(self, x: Normed[V], head: Matrix | None, soft_cap: float = 0.0) -> None:
        """Ends the model. With no `head`, the embedding table is used again, without its scale.

        With a cap, a logit becomes `soft_cap * tanh(logit / soft_cap)`.
        """

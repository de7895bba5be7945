"""The operations that a family of models is written in. A device is a builder of them.

A family's function runs once, when the model is loaded. A norm, a gate and a product are only
noted when it asks for them, so that the builder can fuse each into whatever takes its result.
"""

import abc
from dataclasses import dataclass
from typing import Generic, TypeVar

from warmfleet.core.arrays import Floats
from warmfleet.workers.models.matrix import Matrix

_V = TypeVar("_V")  # a builder's name for [tokens, width] activations


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """Causal attention over one layer of the pool, with rotated queries and keys."""

    layer: int
    head_norms: tuple[Floats, Floats] | None = None  # of each query and key, before the rotation


@dataclass(frozen=True, slots=True)
class Normed(Generic[_V]):
    x: _V
    weight: Floats


@dataclass(frozen=True, slots=True)
class Gated(Generic[_V]):
    """`silu(gate(x)) * up(x)`"""

    x: Normed[_V]
    gate: Matrix
    up: Matrix


@dataclass(frozen=True, slots=True)
class Product(Generic[_V]):
    x: _V | Normed[_V] | Gated[_V]
    matrix: Matrix
    bias: Floats | None = None


class Builder(abc.ABC, Generic[_V]):
    """The matrices are one rank's shards. A builder sums and gathers over the ranks by itself."""

    def norm(self, x: _V, weight: Floats) -> Normed[_V]:
        """RMS norm."""
        return Normed(x, weight)

    def linear(self, x: _V | Normed[_V], matrix: Matrix, bias: Floats | None = None) -> Product[_V]:
        return Product(x, matrix, bias)

    def gated_mlp(self, x: Normed[_V], gate: Matrix, up: Matrix, down: Matrix) -> Product[_V]:
        return Product(Gated(x, gate, up), down)

    @abc.abstractmethod
    def embed(self, table: Matrix) -> _V:
        """Starts the residual stream."""

    @abc.abstractmethod
    def attention(self, qkv: Product[_V], spec: AttentionSpec) -> _V:
        """Stores the keys and values. Past the last layer's, only the wanted rows need go on."""

    @abc.abstractmethod
    def add(self, x: _V, branch: Product[_V]) -> _V:
        """Adds to the residual stream, in place."""

    @abc.abstractmethod
    def logits(self, x: Normed[_V], head: Matrix | None) -> None:
        """Ends the model. With no `head`, the embedding table is used again."""

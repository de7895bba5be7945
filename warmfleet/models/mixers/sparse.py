"""The operations that sparse and compressed attention are written in.

In both, all heads of a token attend to the same keys, each of which is also its own value, and each
token may have another set of them. A layer is a short list of the five operations below, which pass
values to each other by name and keep rows in the tables of the pool. Each operation runs for all of
a step's tokens before the next begins. `indexed.py` and `compressed.py` write the lists, and each
device has a file `sparse.py` that runs them.

A table with a `rate` of 4 has a row for every fourth token, which covers the tokens up to it. So a
token at position `p` sees the first `(p + 1) // rate` rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from warmfleet.core.arrays import Floats
from warmfleet.models.config import Mixer, PoolTable, Rope
from warmfleet.models.matrix import Matrix


class SparseShape(Mixer):
    """The base of the mixers that are written in these operations."""

    __slots__ = ()
    first_key: int = 0  # as in `AttentionShape`; the same in all of a model's layers


class IndexerShape(NamedTuple):
    """An indexer: a cheap attention whose scores only choose the keys of the real one."""

    num_heads: int
    head_size: int

    def num_weights(self, hidden_size: int, query_rank: int) -> int:
        """Counts the weights that make its queries, and what each of its heads weighs."""
        return self.num_heads * (self.head_size * query_rank + hidden_size)

    def num_activations(self, num_selected: int) -> int:
        """Counts a token's queries, before and after their rotation, and its best scores."""
        return 2 * self.num_heads * self.head_size + 3 * num_selected


class HeadNorm(NamedTuple):
    """A norm over each head. A layer norm first takes the mean off."""

    kind: Literal["rms", "layer"]
    eps: float
    gains: Floats
    bias: Floats | None = None


class Rotation(NamedTuple):
    """Turns the pairs of a head that start at the column `first`, by the token's position."""

    rope: Rope
    first: int = 0
    is_interleaved: bool = False  # A pair is then two neighbours, and else as `Rope` says.
    sign: int = 1  # -1 turns back
    lag: int = 0  # is taken off the position

    @property
    def num_pairs(self) -> int:
        return len(self.rope.frequencies)


@dataclass(frozen=True, slots=True)
class FormHeads:
    """Takes `count` heads from the column `start` on, norms each, and then rotates it.

    If the `target` is a table, the one head becomes the token's row, if it has one.
    """

    source: str
    target: str | PoolTable
    size: int
    count: int = 1
    start: int = 0
    stride: int = 0  # from one head to the next, if that is not `size`
    norm: HeadNorm | None = None
    rotation: Rotation | None = None


@dataclass(frozen=True, slots=True)
class Compress:
    """Gives each token that ends a group of `rate` tokens a weighted mean over that group.

    `source` has the name of the input that was stored in it. A token's row has values and then as
    many gates. A column's weights are the softmax over the group of `gate + bias[place in it]`.

    If groups overlap, a token has twice `size` values. The second half goes into the mean of its
    own group, and the first half into that of the next, which is then a mean of `2 * rate` terms.
    """

    source: PoolTable
    target: str
    size: int
    bias: Floats  # [rate, values of a token]

    @property
    def rate(self) -> int:
        return len(self.bias)

    @property
    def overlaps(self) -> bool:
        return bool(self.bias.shape[1] > self.size)


@dataclass(frozen=True, slots=True)
class Select:
    """Chooses for each token the `count` best rows of `keys` that it sees, or all if it sees fewer.

    A row's score is `sum(weights[h] * relu(queries[h] @ row))` over the heads. Of equal scores the
    lowest position wins. The choice lasts until the next one, also into later layers.
    """

    queries: str
    weights: str
    keys: PoolTable
    num_heads: int
    count: int


@dataclass(frozen=True, slots=True)
class Attend:
    """Attends each head to the last `window` rows of `recent` and to rows of `distant`, at once.

    A row is both key and value. With `extra`, each key has more columns, which are no part of its
    value: the same row of that table, multiplied by `extra_queries`.
    """

    queries: str
    target: str
    num_heads: int
    size: int
    scale: float
    distant: PoolTable | None = None
    num_selected: int = 0  # The `count` of the `Select` that names the distant rows; 0 for all.
    recent: PoolTable | None = None
    window: int = 0
    extra: PoolTable | None = None
    extra_queries: str = ""
    sinks: Floats | None = None  # [heads]: one more score, not scaled, whose value is zero

    def __post_init__(self) -> None:
        assert not (self.extra and self.recent), "only distant keys have extra columns"


@dataclass(frozen=True, slots=True)
class MultiplyHeads:
    """Multiplies the first columns of each head by a matrix of its own."""

    source: str
    target: str
    matrices: Sequence[Matrix]  # of floats, and of one shape
    stride: int  # from one head to the next


Operation: TypeAlias = FormHeads | Compress | Select | Attend | MultiplyHeads


@dataclass(frozen=True, slots=True)
class SparseSpec:
    """One layer's mixer."""

    layer: int
    shape: SparseShape
    inputs: tuple[str, ...]  # names what `Builder.mixer` is given
    operations: tuple[Operation, ...]
    result: str

"""How tensor parallelism splits a model over ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from warmfleet.core.arrays import Floats
from warmfleet.core.errors import ModelError
from warmfleet.models.config import HeadCounts, LayerShape, ModelConfig


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank of `size`, and the arithmetic that finds its part of each tensor.

    A rank has a run of each mixer's heads, of each MLP's and each expert's inner width, and of the
    vocabulary.
    """

    rank: int = 0
    size: int = 1

    def part(self, count: int) -> range:
        """Returns this rank's run of `count` rows. Runs differ in length by one at most."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def heads(self, count: int, size: int = 1) -> range:
        """Returns this rank's rows of `count` heads that have `size` rows each.

        With more ranks than heads, several ranks hold the same head.
        """
        first = self.part(count).start
        num_own = max(1, count // self.size)
        return range(first * size, (first + num_own) * size)

    def runs(self, groups: Sequence[tuple[int, int]]) -> list[range]:
        """Returns this rank's rows of a matrix in which groups of heads follow one another.

        A group is a count and a size. For a fused QKV of `[(4, 8), (2, 8), (2, 8)]`, rank 1 of 2
        gets the rows 16 to 32, 40 to 48 and 56 to 64.
        """
        runs = []
        start = 0
        for count, size in groups:
            runs.append(shifted(self.heads(count, size), start))
            start += count * size
        return runs

    def of(self, config: ModelConfig) -> ModelConfig:
        """Returns the config with this rank's heads and widths. `vocab_size` stays whole."""
        return replace(config, layers=tuple(map(self._layer, config.layers)))

    def _layer(self, layer: LayerShape) -> LayerShape:
        whole = layer.mixer.heads
        own = HeadCounts(len(self.heads(whole.num_heads)), len(self.heads(whole.num_shared)))
        experts = layer.experts
        if experts is not None:
            experts = replace(experts, size=len(self.part(experts.size)))
        return LayerShape(layer.mixer.with_heads(own), len(self.part(layer.mlp_size)), experts)


WHOLE = Shard()


def shifted(rows: range, by: int) -> range:
    """Returns a run of rows moved `by` places on."""
    return range(rows.start + by, rows.stop + by)


class Peers(Protocol):
    """The other ranks of a worker, for a runner that computes in NumPy arrays."""

    def all_reduce(self, values: Floats) -> None:
        """Sums over the ranks, in place."""

    def gather_columns(self, logits: Floats) -> Floats | None:
        """Joins each rank's part of the vocabulary. Only rank 0 gets the result."""


def check_tensor_parallel(config: ModelConfig, size: int) -> None:
    """Raises `ModelError` unless the model's heads divide among `size` ranks."""
    mixers = {layer.mixer.heads: layer.mixer for layer in config.layers}
    for heads, mixer in mixers.items():
        if _divides(heads, size):
            continue
        candidates = range(1, heads.num_heads + 1)
        sizes = [n for n in candidates if all(_divides(each, n) for each in mixers)]
        raise ModelError(
            f"The model's {mixer.describe_heads()} do not divide among {size} ranks; "
            f"--tensor-parallel-size can be {', '.join(map(str, sizes))}."
        )


def _divides(heads: HeadCounts, num_ranks: int) -> bool:
    """Says whether ranks get equal parts. Shared heads may be split, or copied to several."""
    if heads.num_heads % num_ranks:
        return False
    return heads.num_shared % num_ranks == 0 or num_ranks % heads.num_shared == 0

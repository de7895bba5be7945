"""How tensor parallelism splits a model over ranks, and expert parallelism over workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

from warmfleet.core.arrays import Floats, Longs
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
        mixer = layer.mixer
        if mixer is not None:
            whole = mixer.heads
            own = HeadCounts(len(self.heads(whole.num_heads)), len(self.heads(whole.num_shared)))
            mixer = mixer.with_heads(own)
        experts = layer.experts
        if experts is not None:
            experts = replace(experts, size=len(self.part(experts.size)))
        return replace(layer, mixer=mixer, mlp_size=len(self.part(layer.mlp_size)), experts=experts)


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


# Gives a result for each row. The rows are grouped by expert, and come with each expert's count.
# Rows and results are torch tensors of one shape and type.
RunExperts: TypeAlias = Callable[[Any, Longs], Any]


@dataclass(frozen=True, slots=True)
class OwnExperts:
    """Describes the experts that one worker holds of a layer."""

    count: int  # of the whole layer
    per_token: int
    run: RunExperts  # takes as many rows as a full step has, and one more for each worker


class ExpertPeers(Protocol):
    """The workers that share a model's experts. Each holds `shard.part` of a layer's."""

    @property
    def shard(self) -> Shard: ...

    def add_layer(self, layer: OwnExperts) -> RunExperts:
        """Takes this worker's experts of a layer. Returns the function that runs all of them."""


def check_expert_parallel(config: ModelConfig, num_workers: int, num_ranks: int) -> None:
    """Raises `ModelError` unless each of so many workers can hold some of each layer's experts."""
    if num_ranks > 1:
        raise ModelError(
            "--enable-expert-parallel spreads experts over workers of one rank. In place of "
            "--tensor-parallel-size, give --data-parallel-size the number of all ranks."
        )
    counts = [layer.experts.count for layer in config.layers if layer.experts]
    if config.is_traced or not counts:
        raise ModelError("--enable-expert-parallel needs a native family that has experts.")
    if min(counts) < num_workers:
        raise ModelError(
            f"The model's {min(counts)} experts are too few for {num_workers} workers."
        )


def check_tensor_parallel(config: ModelConfig, size: int) -> None:
    """Raises `ModelError` unless the model's heads divide among `size` ranks."""
    mixers = {layer.mixer.heads: layer.mixer for layer in config.layers if layer.mixer}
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

"""How tensor parallelism splits a model over ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from warmfleet.core.arrays import Floats
from warmfleet.core.errors import ModelError
from warmfleet.models.config import AttentionShape, LayerShape, ModelConfig


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int = 0
    size: int = 1

    def part(self, count: int) -> range:
        """This rank's run of `count` rows. Runs differ in length by one at most."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def heads(self, count: int, size: int = 1) -> range:
        """This rank's rows of `count` heads. With more ranks than heads, several hold the same."""
        first = self.part(count).start
        return range(first * size, (first + max(1, count // self.size)) * size)

    def runs(self, groups: Sequence[tuple[int, int]]) -> list[range]:
        """This rank's rows of groups of heads that follow one another: a count and a size each."""
        runs, start = [], 0
        for count, size in groups:
            runs.append(shifted(self.heads(count, size), start))
            start += count * size
        return runs

    def of(self, config: ModelConfig) -> ModelConfig:
        """The shape of this rank's layers. The vocabulary's size stays whole."""
        return replace(config, layers=tuple(map(self._layer, config.layers)))

    def _layer(self, layer: LayerShape) -> LayerShape:
        """Every rank has a part of each expert."""
        mixer, experts = layer.mixer, layer.experts
        many, few = (len(self.heads(count)) for count in _head_counts(layer))
        if isinstance(mixer, AttentionShape):
            mixer = replace(mixer, num_heads=many, num_kv_heads=few)
        else:
            mixer = replace(mixer, num_value_heads=many, num_key_heads=few)
        experts = experts and replace(experts, size=len(self.part(experts.size)))
        return LayerShape(mixer, len(self.part(layer.mlp_size)), experts)


WHOLE = Shard()


def shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


class Peers(Protocol):
    """The other ranks of a worker, for a runner that computes in NumPy arrays."""

    def all_reduce(self, values: Floats) -> None:
        """Sums over the ranks, in place."""

    def gather_columns(self, logits: Floats) -> Floats | None:
        """Joins each rank's part of the vocabulary. Only rank 0 gets the result."""


def check_tensor_parallel(config: ModelConfig, size: int) -> None:
    """Raises `ModelError` unless the model's heads divide among `size` ranks."""

    counts = {_head_counts(layer): layer.mixer for layer in config.layers}

    def divides(ranks: int, many: int, few: int) -> bool:
        return many % ranks == 0 and (few % ranks == 0 or ranks % few == 0)

    for (many, few), mixer in counts.items():
        if not divides(size, many, few):
            sizes = [n for n in range(1, many + 1) if all(divides(n, *each) for each in counts)]
            heads = f"{many} attention heads and {few} key-value heads"
            if not isinstance(mixer, AttentionShape):
                heads = f"{many} value heads and {few} key heads of linear attention"
            raise ModelError(
                f"The model's {heads} do not divide among {size} ranks; "
                f"--tensor-parallel-size can be {', '.join(map(str, sizes))}."
            )


def _head_counts(layer: LayerShape) -> tuple[int, int]:
    """The heads, and the fewer ones that they share."""
    mixer = layer.mixer
    if isinstance(mixer, AttentionShape):
        return mixer.num_heads, mixer.num_kv_heads
    return mixer.num_value_heads, mixer.num_key_heads

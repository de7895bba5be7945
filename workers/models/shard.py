"""How tensor parallelism splits a model over ranks."""

from dataclasses import dataclass, replace
from typing import Protocol

from warmfleet.checkpoint.config import ModelConfig
from warmfleet.core.arrays import Floats
from warmfleet.core.errors import ModelError


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int = 0
    size: int = 1

    def part(self, count: int) -> range:
        """This rank's run of `count` rows. Runs differ in length by one at most."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def kv_heads(self, config: ModelConfig) -> range:
        """With more ranks than key heads, several ranks hold the same head."""
        first = self.part(config.num_kv_heads).start
        return range(first, first + max(1, config.num_kv_heads // self.size))

    def of(self, config: ModelConfig) -> ModelConfig:
        """The shape of this rank's layers. The vocabulary's size stays whole."""
        return replace(
            config,
            num_heads=config.num_heads // self.size,
            num_kv_heads=len(self.kv_heads(config)),
            intermediate_size=len(self.part(config.intermediate_size)),
        )


WHOLE = Shard()


class Peers(Protocol):
    """The other ranks of a worker, for a runner that computes in NumPy arrays."""

    def all_reduce(self, values: Floats) -> None:
        """Sums over the ranks, in place."""

    def gather_columns(self, logits: Floats) -> Floats | None:
        """Joins each rank's part of the vocabulary. Only rank 0 gets the result."""


def check_tensor_parallel(config: ModelConfig, size: int) -> None:
    """Raises `ModelError` unless the model's heads divide among `size` ranks."""

    def divides(ranks: int) -> bool:
        kv_heads = config.num_kv_heads
        return config.num_heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)

    if not divides(size):
        sizes = ", ".join(str(n) for n in range(1, config.num_heads + 1) if divides(n))
        raise ModelError(
            f"The model's {config.num_heads} attention heads and {config.num_kv_heads} key-value "
            f"heads do not divide among {size} ranks; --tensor-parallel-size can be {sizes}."
        )

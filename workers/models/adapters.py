"""Fits adapters to a model: which modules they may change, and a fused product's part of each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from warmfleet.checkpoint.adapter import Adapter
from warmfleet.checkpoint.config import AttentionShape, ModelConfig
from warmfleet.core.arrays import Floats, Ints
from warmfleet.core.errors import ModelError
from warmfleet.workers.models.matrix import Provenance

RANK_STEP = 16  # A slot has room for a multiple of this.


@dataclass(frozen=True, slots=True)
class AdapterRoom:
    """What a runner can hold. A step names each sequence's adapter by its slot."""

    num_slots: int
    max_rank: int
    # The whole [outputs, inputs] of each module that can be changed, once the model is built.
    targets: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def padded_rank(self) -> int:
        return -(-self.max_rank // RANK_STEP) * RANK_STEP

    def reaching(self, origins: Iterable[Provenance]) -> "AdapterRoom":
        modules = (module for origin in origins for module in origin.modules)
        return replace(self, targets={module.name: module.shape for module in modules})

    def check(self, adapter: Adapter) -> None:
        """Raises `ModelError` unless a slot can take it."""
        for module, (down, up, _) in adapter.modules.items():
            if module not in self.targets:
                raise ModelError(
                    f"The adapter changes {module}, which is no linear layer of this model that "
                    "warmfleet can adapt (experts, embeddings and the head are not)."
                )
            if (shape := (len(up), down.shape[1])) != self.targets[module]:
                raise ModelError(
                    f"The adapter is for another model: it gives {module} the shape "
                    f"{list(shape)}, but this model's is {list(self.targets[module])}."
                )
            if len(down) > self.max_rank:
                raise ModelError(
                    f"The adapter has the rank {len(down)} in {module}, "
                    f"but --max-lora-rank is {self.max_rank}."
                )

    def num_bytes(self, config: ModelConfig, item_bytes: int) -> int:
        """About what all slots take, for a rank's config."""
        hidden, width = config.hidden_size, 0
        for layer in config.layers:
            if isinstance(mixer := layer.mixer, AttentionShape):
                width += 4 * hidden + 2 * (mixer.num_heads + mixer.num_kv_heads) * mixer.head_size
            else:
                width += 5 * hidden + 2 * mixer.num_channels
            width += 3 * (hidden + layer.mlp_size) * bool(layer.mlp_size)
        return self.num_slots * self.padded_rank * width * item_bytes


class Cut(NamedTuple):
    """A product's output `o` gains `x @ downs[origin.owners[o]].T @ ups[:, o]`."""

    ranks: Ints  # [modules]; 0 for one that stays as it is
    downs: Floats  # [modules, rank, inputs], with zeros past a module's own rank
    ups: Floats  # [rank, outputs], with the scale


def cut(adapter: Adapter, origin: Provenance, rank_step: int) -> Cut:
    """Ranks are rounded up to `rank_step`.

    A rank of a worker has some outputs, or some inputs. The latter's sums add up over the ranks
    with the product's own.
    """
    found = [adapter.modules.get(module.name) for module in origin.modules]
    ranks = np.array([len(each.down) if each else 0 for each in found], np.int32)
    ranks += -ranks % rank_step
    downs = np.zeros((len(found), ranks.max(), origin.num_inputs), np.float32)
    ups = np.zeros((len(origin.rows), ranks.max()), np.float32)
    for index, (module, factors) in enumerate(zip(origin.modules, found, strict=True)):
        if factors is not None:
            (down, up, scale), columns = factors, module.columns
            downs[index, : len(down)] = down[:, columns.start : columns.stop]
            own = origin.owners == index
            ups[own, : len(down)] = up[origin.rows[own]].astype(np.float32) * np.float32(scale)
    return Cut(ranks, downs, ups.T)

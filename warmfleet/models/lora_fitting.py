"""Fits adapters to a model: which modules they may change, and a fused product's part of each."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import Floats, Ints
from warmfleet.core.errors import ModelError
from warmfleet.models.config import ModelConfig
from warmfleet.models.lora import Adapter
from warmfleet.models.lora_replacements import Replaceable, not_replaceable, other_shape
from warmfleet.models.matrix import Provenance

RANK_STEP = 16  # A LoRA slot has room for a rank that is a multiple of this.


@dataclass(frozen=True, slots=True)
class AdapterRoom:
    """Describes a runner's LoRA slots, and checks that an adapter fits into one.

    A step names each sequence's adapter by its LoRA slot.
    """

    num_slots: int
    max_rank: int
    # The whole [outputs, inputs] of each module that can be changed, once the model is built.
    targets: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    replaceable: Replaceable | None = None  # the tensors that an adapter may bring whole
    spare_bytes: float = math.inf  # that those may take in all slots together, on each rank
    added_tokens: Mapping[int, str] = field(default_factory=dict)  # of the served tokenizer

    @property
    def padded_rank(self) -> int:
        return -(-self.max_rank // RANK_STEP) * RANK_STEP

    def reaching(
        self, origins: Iterable[Provenance], replaceable: Replaceable | None
    ) -> "AdapterRoom":
        """Returns the room of a model that has been built with these products and tensors."""
        modules = (module for origin in origins for module in origin.modules)
        targets = {module.name: module.shape for module in modules}
        return replace(self, targets=targets, replaceable=replaceable)

    def check(self, adapter: Adapter) -> None:
        """Raises `ModelError` unless a LoRA slot can take the adapter."""
        if self.replaceable:
            self.replaceable.check(adapter)
        elif adapter.saved:
            raise not_replaceable(next(iter(adapter.saved)))
        self._check_tokens(adapter)
        tables = self.replaceable.table_modules if self.replaceable else ()
        for module, factors in adapter.modules.items():
            if module in tables:
                continue
            if module not in self.targets:
                raise ModelError(
                    f"The adapter changes {module}, which is no linear layer of this model that "
                    "warmfleet can adapt (routed experts are not)."
                )
            if factors.shape != self.targets[module]:
                raise other_shape(module, factors.shape, self.targets[module])
            if len(factors.down) > self.max_rank:
                raise ModelError(
                    f"The adapter has the rank {len(factors.down)} in {module}, "
                    f"but --max-lora-rank is {self.max_rank}."
                )

    def _check_tokens(self, adapter: Adapter) -> None:
        """Refuses tokens that the served tokenizer would split in prompts and drop from answers."""
        if not self.added_tokens:  # Its files do not list them, so nothing can be compared.
            return
        for token_id, text in sorted(adapter.added_tokens.items()):
            if self.added_tokens.get(token_id) != text:
                raise ModelError(
                    f"The tokenizer beside the adapter adds the token {text!r:.80} ({token_id}), "
                    "which the served one lacks. A fleet has one tokenizer, so serve a copy of the "
                    "model that has the adapter's."
                )

    def saved_bytes(self, adapter: Adapter) -> int:
        """Returns what the adapter's saved tensors take of `spare_bytes` while it is loaded."""
        return self.replaceable.num_bytes(adapter) if self.replaceable else 0

    def num_bytes(self, config: ModelConfig, item_bytes: int) -> int:
        """Estimates the memory of all LoRA slots, for a rank's config."""
        hidden = config.hidden_size
        width = 0  # the inputs plus the outputs of all modules, each of which has `rank` items
        for layer in config.layers:
            if layer.mixer:  # It has five modules at most, each with a side of the hidden size.
                width += 5 * hidden + layer.mixer.num_weights(hidden) // hidden
            if layer.mlp_size:
                width += 3 * (hidden + layer.mlp_size)
        return self.num_slots * self.padded_rank * width * item_bytes


class Cut(NamedTuple):
    """An adapter's factors for one fused product, such as QKV, which joins several modules.

    The product's output `o` gains `x @ downs[origin.owners[o]].T @ ups[:, o]`.
    """

    ranks: Ints  # [modules]; 0 for one that stays as it is
    downs: Floats  # [modules, rank, inputs], with zeros past a module's own rank
    ups: Floats  # [rank, outputs], with the scale


def cut(adapter: Adapter, origin: Provenance, rank_step: int) -> Cut:
    """Cuts out an adapter's factors for one product, with LoRA ranks rounded up to `rank_step`.

    Under tensor parallelism a product has only some outputs, or only some inputs. In the second
    case the adapter's partial sums are added up across the worker together with the product's own.
    """
    found = [adapter.modules.get(module.name) for module in origin.modules]
    ranks = np.array([len(each.down) if each else 0 for each in found], np.int32)
    ranks += -ranks % rank_step
    downs = np.zeros((len(found), ranks.max(), origin.num_inputs), np.float32)
    ups = np.zeros((len(origin.rows), ranks.max()), np.float32)
    for index, (module, factors) in enumerate(zip(origin.modules, found, strict=True)):
        if factors is None:
            continue
        rank = len(factors.down)
        downs[index, :rank] = factors.down[:, module.columns.start : module.columns.stop]
        is_own = origin.owners == index
        up = factors.up[origin.rows[is_own]].astype(np.float32)
        ups[is_own, :rank] = up * np.float32(factors.scale)
    return Cut(ranks, downs, ups.T)

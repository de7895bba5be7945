"""The whole tensors that adapters have saved, on a torch device.

They take memory only while a LoRA slot holds such an adapter. So their addresses change, and no
CUDA graph reads them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from ml_dtypes import bfloat16
from torch import Tensor

from warmfleet.core.arrays import Ints
from warmfleet.models.lora import Adapter
from warmfleet.models.lora_norms import NormOrigin
from warmfleet.models.lora_replacements import AdapterTable, Replaceable
from warmfleet.workers.torch.device import Device
from warmfleet.workers.torch.matrix import to_device

_NUMPY_TYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: bfloat16}


class _NormPlace(NamedTuple):
    dtype: torch.dtype
    is_in_head: bool  # It is applied to the wanted rows, after the layers have run.


@dataclass(frozen=True, slots=True)
class TorchReplacement:
    """One rank's part of one adapter's saved tensors. What it lacks stays the model's own."""

    embedding: Tensor | None
    layer_norms: Mapping[NormOrigin, Tensor]
    head: Tensor | None
    head_norms: Mapping[NormOrigin, Tensor]
    num_tokens: int | None  # that its head has rows for, on all ranks together

    @property
    def changes_layers(self) -> bool:
        return self.embedding is not None or bool(self.layer_norms)

    @property
    def changes_head(self) -> bool:
        return self.head is not None or bool(self.head_norms)


class RowGroup(NamedTuple):
    """The rows of a step that have one replacement."""

    replacement: TorchReplacement
    rows: Tensor


class HeadGroup(NamedTuple):
    """The wanted rows that need one head. With no replacement, that is the model's own."""

    replacement: TorchReplacement | None
    rows: Tensor


class TorchReplacements:
    """Learns what can be replaced as the model is built, then holds each adapter's tensors."""

    def __init__(self, where: torch.device, dtype: torch.dtype) -> None:
        self._where = where
        self._dtype = dtype
        self._tables: Replaceable | None = None
        self._token_ids = range(0)
        self._norms: dict[NormOrigin, _NormPlace] = {}
        self._by_slot: dict[int, TorchReplacement] = {}

    def offer_tables(self, tables: Replaceable, token_ids: range) -> None:
        """Lets adapters replace the embedding and the head, of which this rank has these rows."""
        self._tables = tables
        self._token_ids = token_ids

    def offer_norm(self, origin: NormOrigin, dtype: torch.dtype, is_in_head: bool) -> None:
        """Lets adapters replace a norm's weight."""
        self._norms[origin] = _NormPlace(dtype, is_in_head)

    @property
    def replaceable(self) -> Replaceable | None:
        """All that has been offered, or None if the model's tables were not."""
        if self._tables is None:
            return None
        return replace(self._tables, norms={each.name: each.shape for each in self._norms})

    @property
    def is_empty(self) -> bool:
        return not self._by_slot

    def load(self, lora_slot: int, adapter: Adapter) -> None:
        """Gives the LoRA slot the adapter's saved tensors, if it has any."""
        # The last ones go first, so that the two never take memory together. A step in flight may
        # still read them, but whatever reuses their memory is queued behind it.
        self._by_slot.pop(lora_slot, None)
        if not adapter.saved:
            return
        assert self._tables is not None
        tables = self._tables.tables_of(adapter)
        embedding = self._upload(tables.embedding)
        is_tied = tables.head is not None and tables.head.is_same(tables.embedding)
        self._by_slot[lora_slot] = TorchReplacement(
            embedding=embedding,
            layer_norms=self._upload_norms(adapter, in_head=False),
            head=embedding if is_tied else self._upload(tables.head),
            head_norms=self._upload_norms(adapter, in_head=True),
            num_tokens=None if tables.head is None else len(tables.head.values),
        )

    def layer_groups(self, lora_slots: Ints, device: Device) -> list[RowGroup]:
        """Groups the rows whose adapters replace the embedding or a norm of the layers."""
        return [
            RowGroup(replacement, *device.upload(np.flatnonzero(lora_slots == lora_slot)))
            for lora_slot, replacement in self._used(lora_slots).items()
            if replacement.changes_layers
        ]

    def head_groups(self, lora_slots: Ints, device: Device) -> list[HeadGroup]:
        """Groups all rows by the head that they need. Returns none if all need the model's."""
        own = {
            lora_slot: each
            for lora_slot, each in self._used(lora_slots).items()
            if each.changes_head
        }
        groups = [
            HeadGroup(replacement, *device.upload(np.flatnonzero(lora_slots == lora_slot)))
            for lora_slot, replacement in own.items()
        ]
        others = np.flatnonzero(~np.isin(lora_slots, list(own)))
        if groups and len(others):
            groups.append(HeadGroup(None, *device.upload(others)))
        return groups

    def _used(self, lora_slots: Ints) -> dict[int, TorchReplacement]:
        """Returns these LoRA slots' replacements, in order, since all ranks need one order."""
        used = np.unique(lora_slots).tolist()
        return {
            lora_slot: self._by_slot[lora_slot] for lora_slot in used if lora_slot in self._by_slot
        }

    def _upload(self, table: AdapterTable | None) -> Tensor | None:
        if table is None:
            return None
        return to_device(table.rows(self._token_ids, _NUMPY_TYPES[self._dtype]), self._where)

    def _upload_norms(self, adapter: Adapter, in_head: bool) -> dict[NormOrigin, Tensor]:
        weights = {}
        for origin, place in self._norms.items():
            if place.is_in_head == in_head and origin.name in adapter.saved:
                weight = origin.derive(adapter.saved[origin.name].values)
                weights[origin] = to_device(weight, self._where).to(place.dtype)
        return weights

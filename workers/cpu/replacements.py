"""The whole tensors that adapters have saved, on the CPU. They take memory only once loaded."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.models.lora import Adapter
from warmfleet.models.lora_norms import NormOrigin, norm_origin
from warmfleet.models.lora_replacements import AdapterTable, Replaceable
from warmfleet.models.matrix import Matrix
from warmfleet.workers.cpu.machine import Arena
from warmfleet.workers.cpu.packing import PackedMatrix, pack, pack_vector
from warmfleet.workers.cpu.program import Cell
from warmfleet.workers.cpu.rowwise import NO_WEIGHTS, NOT_REPLACED, ReplacedNorm


@dataclass(frozen=True, eq=False)
class CpuHead:
    """Holds what one adapter replaces after the layers. None stands for the model's own."""

    norm: Floats | None
    matrix: PackedMatrix | None
    num_tokens: int | None  # that `matrix` has rows for, on all ranks together


class CpuReplacements:
    """Learns what can be replaced while the model is built, and then holds each slot's tensors.

    A model that is built again with other weights finds the same slots here.
    """

    def __init__(self, num_slots: int, dtype: DTypeLike) -> None:
        self.embeddings: dict[int, PackedMatrix] = {}  # by slot
        self.heads: dict[int, CpuHead] = {}
        self._num_slots = num_slots
        self._dtype = np.dtype(dtype)
        self._tables: Replaceable | None = None
        self._token_ids = range(0)
        self._final_norm: NormOrigin | None = None
        # The last layer runs on other rows than the rest, so a norm's rows are part of its key.
        self._norms: dict[tuple[NormOrigin, int], Cell[ReplacedNorm]] = {}

    def offer_tables(self, tables: Replaceable, token_ids: range, final_norm: Floats) -> None:
        """Lets adapters replace both tables, of which this rank has these rows, and a last norm."""
        if self._tables is None:
            self._tables = tables
            self._token_ids = token_ids
            self._final_norm = norm_origin(final_norm)

    def offer_norm(self, weight: Floats, num_pairs: Longs, lora_slots: Ints) -> Cell[ReplacedNorm]:
        """Lets adapters replace a norm of the layers, and returns what its kernel reads."""
        origin = norm_origin(weight)
        if origin is None:
            return NOT_REPLACED
        key = origin, id(lora_slots)
        if key not in self._norms:
            is_replaced = np.zeros(self._num_slots, np.int32)
            self._norms[key] = Cell(
                ReplacedNorm(
                    num_pairs=num_pairs,
                    lora_slots=lora_slots,
                    is_replaced=is_replaced,
                    weights=NO_WEIGHTS,
                    stride=0,
                )
            )
        return self._norms[key]

    @property
    def replaceable(self) -> Replaceable | None:
        """What adapters may replace, or None until the model has been built."""
        if self._tables is None:
            return None
        origins = [self._final_norm, *(origin for origin, _ in self._norms)]
        return replace(self._tables, norms={each.name: each.shape for each in origins if each})

    def load(self, lora_slot: int, adapter: Adapter) -> None:
        """Gives the slot the adapter's saved tensors, if it has any."""
        # The last ones go first, so that the two never take memory together.
        self.embeddings.pop(lora_slot, None)
        self.heads.pop(lora_slot, None)
        for (origin, _), cell in self._norms.items():
            self._load_norm(lora_slot, cell, _saved_weight(adapter, origin))
        if not adapter.saved:
            return
        assert self._tables is not None
        embedding, head = self._tables.tables_of(adapter)
        if embedding is not None:
            self.embeddings[lora_slot] = self._pack(embedding)
        final_norm = _saved_weight(adapter, self._final_norm)
        if head is not None:
            matrix = self.embeddings[lora_slot] if head.is_same(embedding) else self._pack(head)
            self.heads[lora_slot] = CpuHead(final_norm, matrix, len(head.values))
        elif final_norm is not None:
            self.heads[lora_slot] = CpuHead(final_norm, None, None)

    def _load_norm(self, lora_slot: int, cell: Cell[ReplacedNorm], weight: Floats | None) -> None:
        """Gives a LoRA slot this weight for one norm, or the model's own if it is None."""
        cell[0].is_replaced[lora_slot] = weight is not None
        if weight is None:
            return
        if cell[0].weights is NO_WEIGHTS:
            weights = pack_vector(np.zeros((self._num_slots, len(weight)), np.float32))
            cell.set(cell[0]._replace(weights=weights, stride=weights.shape[1]))
        cell[0].weights[lora_slot, : len(weight)] = weight

    def _pack(self, table: AdapterTable) -> PackedMatrix:
        """Packs this rank's rows of an adapter's embedding or head."""
        # As with a model's own weights, 16 bits stay 16 bits even where sums are in float32.
        keeps_type = self._dtype == np.float32 and table.factors is None
        rows = table.rows(self._token_ids, table.values.dtype if keeps_type else self._dtype)
        return pack([Matrix(rows)], Arena(), self._dtype)


def _saved_weight(adapter: Adapter, origin: NormOrigin | None) -> Floats | None:
    """Returns the adapter's weight for a norm as the kernels take it, if it has saved one."""
    if origin is None or origin.name not in adapter.saved:
        return None
    return origin.derive(adapter.saved[origin.name].values)

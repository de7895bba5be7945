"""The slots for LoRA adapters on the CPU, laid out for the kernels of `low_rank`."""

from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import DTypeLike, NDArray

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.core.errors import ModelError
from warmfleet.core.jit import compiled
from warmfleet.models.lora import Adapter
from warmfleet.models.lora_fitting import AdapterRoom, cut
from warmfleet.models.matrix import Provenance
from warmfleet.workers.cpu.low_rank import RANKS_AT_ONCE, Changes, project_down
from warmfleet.workers.cpu.machine import LANES, PANEL, Arena, aligned_zeros, round_up
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.replaced_norms import SlotWeights
from warmfleet.workers.cpu.replacements import CpuReplacements
from warmfleet.workers.runner.plan import NO_ADAPTER


class AdapterRows:
    """The adapter of each of a step's rows, and pairs of rows that have the same."""

    def __init__(self, max_num_rows: int) -> None:
        self.slots = np.zeros(max_num_rows, np.int32)
        self.run_lens = np.zeros(max_num_rows, np.int32)
        self.pairs = np.zeros((max_num_rows, 2), np.int32)  # An odd row is paired with itself.
        self.num_pairs = np.zeros(1, np.int64)
        self.set(self.slots[:0])  # to compile it

    def set(self, slots: Ints | None) -> None:
        if slots is None:
            self.num_pairs[0] = 0
            return
        self.slots[: len(slots)] = slots
        self.num_pairs[0] = _pair_up(slots, np.argsort(slots, kind="stable"), self.pairs)
        _count_runs(slots, self.run_lens)


@compiled()
def _count_runs(slots: Ints, run_lens: Ints) -> None:
    for row in range(len(slots) - 1, -1, -1):
        goes_on = row + 1 < len(slots) and slots[row + 1] == slots[row]
        run_lens[row] = run_lens[row + 1] + 1 if goes_on else 1


@compiled()
def _pair_up(slots: Ints, order: Longs, pairs: Ints) -> int:
    count = place = 0
    while place < len(order):
        first, second = order[place], order[min(place + 1, len(order) - 1)]
        second = second if slots[first] == slots[second] else first
        if slots[first] != NO_ADAPTER:
            pairs[count, 0], pairs[count, 1] = first, second
            count += 1
        place += 1 + (first != second)
    return count


class _Site(NamedTuple):
    origin: Provenance
    changes: Changes
    part_outputs: Ints  # [parts, LANES]; past the last output for a lane that is not the part's


class CpuAdapters:
    """The slots. Products are over `rows`, which the model changes as it is built."""

    def __init__(self, room: AdapterRoom, max_num_rows: int, dtype: DTypeLike) -> None:
        self._room, self._max_num_rows, self._dtype = room, max_num_rows, np.dtype(dtype)
        self.rows = self.all_rows = AdapterRows(max_num_rows)
        self.wanted_rows = AdapterRows(max_num_rows)
        self.replacements = CpuReplacements(room.num_slots, dtype)
        self._arena = Arena()
        self._sites: list[_Site] = []
        self._unused: list[_Site] = []  # by a model that is being built again
        self._lows: dict[int, Floats] = {}

    @property
    def room(self) -> AdapterRoom:
        origins = [site.origin for site in self._sites]
        return self._room.reaching(origins, self.replacements.replaceable)

    def rewind(self) -> None:
        """For the same model with other weights, whose products then share the first's slots."""
        self.rows, self._unused = self.all_rows, self._sites[::-1]

    def add(self, origin: Provenance, x: NDArray[Any]) -> tuple[KernelCall, Cell[Changes]]:
        """For a product of `x`: the call that goes before it, and what it takes itself."""
        site = self._unused.pop() if self._unused else self._new_site(origin)
        if not np.array_equal(site.origin.owners, origin.owners):
            raise ModelError("The new weights are stored in another form than the served ones.")
        cell = Cell(site.changes)
        return project_down(cell, x), cell

    def offer_norm(self, weight: Floats) -> Cell[SlotWeights]:
        """Lets adapters replace a norm over the present `rows`. Its kernel takes the result."""
        return self.replacements.offer_norm(weight, self.rows.num_pairs, self.rows.slots)

    def _new_site(self, origin: Provenance) -> _Site:
        num_slots, rank, rows = self._room.num_slots, self._room.padded_rank, self.rows
        count, width = len(origin.modules), len(origin.rows)
        depth = round_up(origin.num_inputs, LANES)
        owners = np.pad(origin.owners, (0, -width % PANEL), constant_values=-1).reshape(-1, LANES)
        vectors, modules = np.nonzero((owners[..., None] == np.arange(count)).any(1))
        outputs = vectors[:, None] * LANES + np.arange(LANES)
        outputs = np.where(owners[vectors] == modules[:, None], outputs, width)
        if count not in self._lows:
            self._lows[count] = aligned_zeros((self._max_num_rows, count, rank))
        stored = np.uint16 if self._dtype == bfloat16 else self._dtype
        changes = Changes(
            num_pairs=rows.num_pairs,
            pairs=rows.pairs,
            slots=rows.slots,
            run_lens=rows.run_lens,
            num_modules=count,
            max_rank=rank,
            ranks=np.zeros((num_slots, count + 1), np.int32),
            depth=depth,
            downs=self._arena.zeros((num_slots, count, rank, depth), stored),
            lows=self._lows[count],
            first_parts=np.searchsorted(vectors, np.arange(len(owners) + 1)).astype(np.int32),
            part_modules=modules.astype(np.int32),
            ups=self._arena.zeros((num_slots, outputs.size * rank), stored),
            ups_stride=outputs.size * rank,
        )
        self._sites.append(_Site(origin, changes, outputs))
        return self._sites[-1]

    def load(self, slot: int, adapter: Adapter) -> None:
        self.replacements.load(slot, adapter)
        for origin, changes, outputs in self._sites:
            ranks, downs, ups = cut(adapter, origin, RANKS_AT_ONCE)
            changes.ranks[slot] = *ranks, len(ups)
            changes.downs.view(self._dtype)[slot, :, : len(ups), : origin.num_inputs] = downs
            parts = np.pad(ups.T, ((0, 1), (0, 0)))[outputs].transpose(0, 2, 1)
            changes.ups.view(self._dtype)[slot, : parts.size].reshape(parts.shape)[...] = parts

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
from warmfleet.workers.cpu.low_rank import RANKS_AT_ONCE, LoraOperands, project_down
from warmfleet.workers.cpu.machine import LANES, PANEL, Arena, aligned_zeros, round_up
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.replacements import CpuReplacements
from warmfleet.workers.cpu.rowwise import ReplacedNorm
from warmfleet.workers.runner.plan import NO_ADAPTER


class AdapterRows:
    """Holds the LoRA slot of each of a step's rows, and pairs of rows that have the same."""

    def __init__(self, max_num_rows: int) -> None:
        self.lora_slots = np.zeros(max_num_rows, np.int32)
        self.run_lens = np.zeros(max_num_rows, np.int32)
        self.pairs = np.zeros((max_num_rows, 2), np.int32)  # An odd row is paired with itself.
        self.num_pairs = np.zeros(1, np.int64)
        self.set(self.lora_slots[:0])  # to compile it

    def set(self, lora_slots: Ints | None) -> None:
        """Takes a step's LoRA slot for each row, or None if no row has an adapter."""
        if lora_slots is None:
            self.num_pairs[0] = 0
            return
        self.lora_slots[: len(lora_slots)] = lora_slots
        self.num_pairs[0] = _pair_up(lora_slots, np.argsort(lora_slots, kind="stable"), self.pairs)
        _count_runs(lora_slots, self.run_lens)


@compiled()
def _count_runs(lora_slots: Ints, run_lens: Ints) -> None:
    """Writes for each row how many rows from there on have the same LoRA slot."""
    for row in range(len(lora_slots) - 1, -1, -1):
        goes_on = row + 1 < len(lora_slots) and lora_slots[row + 1] == lora_slots[row]
        run_lens[row] = run_lens[row + 1] + 1 if goes_on else 1


@compiled()
def _pair_up(lora_slots: Ints, order: Longs, pairs: Ints) -> int:
    """Pairs the rows of each adapter, going through them in `order`. Returns how many pairs."""
    count = 0
    place = 0
    while place < len(order):
        first = order[place]
        second = order[min(place + 1, len(order) - 1)]
        second = second if lora_slots[first] == lora_slots[second] else first
        if lora_slots[first] != NO_ADAPTER:
            pairs[count, 0] = first
            pairs[count, 1] = second
            count += 1
        place += 1 if first == second else 2
    return count


class _Site(NamedTuple):
    """Describes one product of the model that adapters can add to."""

    origin: Provenance
    lora: LoraOperands
    part_outputs: Ints  # [parts, LANES]; past the last output for a lane that is not the part's


class CpuAdapters:
    """Holds the LoRA slots, and learns the model's products while the model is built.

    A product that is added runs over `rows`, which the model changes when it reaches the part that
    only the wanted rows go through.
    """

    def __init__(self, room: AdapterRoom, max_num_rows: int, dtype: DTypeLike) -> None:
        self._room = room
        self._max_num_rows = max_num_rows
        self._dtype = np.dtype(dtype)
        self.all_rows = AdapterRows(max_num_rows)
        self.rows = self.all_rows
        self.wanted_rows = AdapterRows(max_num_rows)
        self.replacements = CpuReplacements(room.num_slots, dtype)
        self._arena = Arena()
        self._sites: list[_Site] = []
        self._unused: list[_Site] = []  # by a model that is being built again
        self._lows: dict[int, Floats] = {}  # by the number of modules; products take turns with it

    @property
    def room(self) -> AdapterRoom:
        """What an adapter may consist of, given the products and norms that the model has."""
        origins = [site.origin for site in self._sites]
        return self._room.reaching(origins, self.replacements.replaceable)

    def rewind(self) -> None:
        """Prepares to build the model again with other weights, which will share these slots."""
        self.rows = self.all_rows
        self._unused = self._sites[::-1]

    def add(self, origin: Provenance, x: NDArray[Any]) -> tuple[KernelCall, Cell[LoraOperands]]:
        """Adds a product of `x`. Returns the call that goes before it, and its own operand."""
        site = self._unused.pop() if self._unused else self._new_site(origin)
        if not np.array_equal(site.origin.owners, origin.owners):
            raise ModelError("The new weights are stored in another form than the served ones.")
        cell = Cell(site.lora)
        return project_down(cell, x), cell

    def offer_norm(self, weight: Floats) -> Cell[ReplacedNorm]:
        """Lets adapters replace a norm over the present `rows`. Its kernel takes the result."""
        return self.replacements.offer_norm(weight, self.rows.num_pairs, self.rows.lora_slots)

    def _new_site(self, origin: Provenance) -> _Site:
        """Allocates one product's share of every LoRA slot."""
        num_slots = self._room.num_slots
        rank = self._room.padded_rank
        rows = self.rows
        count = len(origin.modules)
        width = len(origin.rows)
        depth = round_up(origin.num_inputs, LANES)
        # The module of each output, [vectors, LANES]. Each module in a vector makes one part.
        owners = np.pad(origin.owners, (0, -width % PANEL), constant_values=-1).reshape(-1, LANES)
        vectors, modules = np.nonzero((owners[..., None] == np.arange(count)).any(1))
        outputs = vectors[:, None] * LANES + np.arange(LANES)
        outputs = np.where(owners[vectors] == modules[:, None], outputs, width)
        if count not in self._lows:
            self._lows[count] = aligned_zeros((self._max_num_rows, count, rank))
        stored = np.uint16 if self._dtype == bfloat16 else self._dtype
        lora = LoraOperands(
            num_pairs=rows.num_pairs,
            pairs=rows.pairs,
            lora_slots=rows.lora_slots,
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
        self._sites.append(_Site(origin, lora, outputs))
        return self._sites[-1]

    def load(self, lora_slot: int, adapter: Adapter) -> None:
        """Copies an adapter's factors and saved tensors into a LoRA slot."""
        self.replacements.load(lora_slot, adapter)
        for origin, lora, outputs in self._sites:
            ranks, downs, ups = cut(adapter, origin, RANKS_AT_ONCE)
            lora.ranks[lora_slot] = *ranks, len(ups)
            lora.downs.view(self._dtype)[lora_slot, :, : len(ups), : origin.num_inputs] = downs
            # [parts, rank, LANES]. A lane that is not the part's reads the added row of zeros.
            parts = np.pad(ups.T, ((0, 1), (0, 0)))[outputs].transpose(0, 2, 1)
            lora.ups.view(self._dtype)[lora_slot, : parts.size].reshape(parts.shape)[...] = parts

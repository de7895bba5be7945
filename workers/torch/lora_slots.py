"""The slots for LoRA adapters on a torch device."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from warmfleet.models.lora import Adapter
from warmfleet.models.lora_fitting import RANK_STEP, AdapterRoom, cut
from warmfleet.models.matrix import Provenance
from warmfleet.workers.torch.device import Device
from warmfleet.workers.torch.lora_replacements import TorchReplacements

STRIP = 128  # the most outputs that one program of a GPU's kernel adds to


@dataclass(frozen=True, slots=True)
class AdapterSite:
    """One product's share of every LoRA slot: a `Cut` each, with zeros past its ranks.

    Graphs have these tensors' addresses built in, so a LoRA slot is only ever written in place.
    """

    origin: Provenance
    runs: list[tuple[int, int, int]]  # of outputs: start, stop, and their module
    strips: Tensor  # int32 [strips, 3]: the runs again, in pieces of at most STRIP
    ranks: Tensor  # int32 [slots, modules]
    downs: Tensor  # [slots, modules, rank, inputs]
    ups: Tensor  # [slots, rank, outputs]


class TorchAdapters:
    """Holds the LoRA slots of one model: a site for each product, and any saved tensors."""

    def __init__(self, room: AdapterRoom, where: torch.device, dtype: torch.dtype) -> None:
        self._room = room
        self._where = where
        self._dtype = dtype
        self.sites: list[AdapterSite] = []
        self.replacements = TorchReplacements(where, dtype)

    @property
    def room(self) -> AdapterRoom:
        """What adapters may change in the model, as far as it has been built."""
        origins = [site.origin for site in self.sites]
        return self._room.reaching(origins, self.replacements.replaceable)

    def add(self, origin: Provenance) -> AdapterSite:
        """Makes room in every LoRA slot for a product of these modules."""
        rank = self._room.padded_rank
        num_modules = len(origin.modules)
        edges = np.flatnonzero(np.diff(origin.owners, prepend=-1, append=-1)).tolist()
        runs = [(a, b, int(origin.owners[a])) for a, b in itertools.pairwise(edges)]
        strips = [
            (first, min(first + STRIP, stop), module)
            for start, stop, module in runs
            for first in range(start, stop, STRIP)
        ]

        def zeros(*shape: int, dtype: torch.dtype = self._dtype) -> Tensor:
            return torch.zeros((self._room.num_slots, *shape), dtype=dtype, device=self._where)

        site = AdapterSite(
            origin=origin,
            runs=runs,
            strips=torch.tensor(strips, dtype=torch.int32, device=self._where),
            ranks=zeros(num_modules, dtype=torch.int32),
            downs=zeros(num_modules, rank, origin.num_inputs),
            ups=zeros(rank, len(origin.rows)),
        )
        self.sites.append(site)
        return site

    def load(self, lora_slot: int, adapter: Adapter, device: Device) -> None:
        """Queues the copies into a LoRA slot, behind any step that still reads it."""
        self.replacements.load(lora_slot, adapter)
        for site in self.sites:
            ranks, downs, ups = device.upload(*cut(adapter, site.origin, RANK_STEP))
            site.ranks[lora_slot] = ranks
            site.downs[lora_slot].zero_()[:, : len(ups)] = downs
            site.ups[lora_slot].zero_()[: len(ups)] = ups

    def make_up(self) -> None:
        """Fills the first two LoRA slots at random, for start-up checks.

        Their changes are about half the size of their inputs.
        """
        generator = torch.Generator(self._where).manual_seed(0)
        for site in self.sites:
            rank, depth = site.downs.shape[2:]
            site.ranks[:2] = rank
            site.downs[:2].normal_(0, depth**-0.5, generator=generator)
            site.ups[:2].normal_(0, 0.5 * rank**-0.5, generator=generator)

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

STRIP = 128


@dataclass(frozen=True, slots=True)
class AdapterSite:
    """One product's share of every slot: a `Cut` each, with zeros past its ranks.

    Graphs have these tensors' addresses built in, so a slot is only ever written in place.
    """

    origin: Provenance
    runs: list[tuple[int, int, int]]  # of outputs: start, stop, and their module
    strips: Tensor  # int32 [strips, 3]: the runs again, in pieces of at most STRIP
    ranks: Tensor  # int32 [slots, modules]
    downs: Tensor  # [slots, modules, rank, inputs]
    ups: Tensor  # [slots, rank, outputs]


class TorchAdapters:
    def __init__(self, room: AdapterRoom, where: torch.device, dtype: torch.dtype) -> None:
        self._room, self._where, self._dtype = room, where, dtype
        self.sites: list[AdapterSite] = []
        self.replacements = TorchReplacements(where, dtype)

    @property
    def room(self) -> AdapterRoom:
        origins = [site.origin for site in self.sites]
        return self._room.reaching(origins, self.replacements.replaceable)

    def add(self, origin: Provenance) -> AdapterSite:
        num_slots, rank, count = self._room.num_slots, self._room.padded_rank, len(origin.modules)
        edges = np.flatnonzero(np.diff(origin.owners, prepend=-1, append=-1)).tolist()
        runs = [(a, b, int(origin.owners[a])) for a, b in itertools.pairwise(edges)]
        strips = [(at, min(at + STRIP, b), m) for a, b, m in runs for at in range(a, b, STRIP)]

        def zeros(*shape: int, dtype: torch.dtype = self._dtype) -> Tensor:
            return torch.zeros((num_slots, *shape), dtype=dtype, device=self._where)

        site = AdapterSite(
            origin,
            runs,
            torch.tensor(strips, dtype=torch.int32, device=self._where),
            zeros(count, dtype=torch.int32),
            zeros(count, rank, origin.num_inputs),
            zeros(rank, len(origin.rows)),
        )
        self.sites.append(site)
        return site

    def load(self, slot: int, adapter: Adapter, device: Device) -> None:
        """Queues the copies, behind any step that still reads the slot."""
        self.replacements.load(slot, adapter)
        for site in self.sites:
            ranks, downs, ups = device.upload(*cut(adapter, site.origin, RANK_STEP))
            site.ranks[slot] = ranks
            site.downs[slot].zero_()[:, : len(ups)] = downs
            site.ups[slot].zero_()[: len(ups)] = ups

    def make_up(self) -> None:
        """For start-up checks: in the first slots, changes of about half their inputs' size."""
        generator = torch.Generator(self._where).manual_seed(0)
        for site in self.sites:
            rank, depth = site.downs.shape[2:]
            site.ranks[:2] = rank
            site.downs[:2].normal_(0, depth**-0.5, generator=generator)
            site.ups[:2].normal_(0, 0.5 * rank**-0.5, generator=generator)

"""Knows which worker holds each pinned prompt, and where the next should go. It does no I/O."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from warmfleet.core.arrays import Hashes


@dataclass(slots=True, eq=False)
class PinPlace:
    """One prompt on one worker, which is computing it or holds it."""

    worker: int
    name: str  # by which the worker knows it; no other place ever has it
    hashes: Hashes
    is_warm: bool = False  # False again once it is released


@dataclass(slots=True)
class _WorkerPlaces:
    by_name: dict[str, PinPlace] = field(default_factory=dict)
    # How many warm prompts have each block. The first word of a hash is enough to rank by.
    block_uses: Counter[int] = field(default_factory=Counter)
    num_blocks: int = 0  # of the warm prompts; a shared block counts for each

    def count_shared(self, hashes: Hashes) -> int:
        """A hash covers all blocks before it, so the blocks that are here are leading ones."""
        return bisect.bisect(hashes, False, key=lambda each: int(each[0]) not in self.block_uses)


class PinPlaces:
    """What a call costs depends on its own prompt, and not on how many others are pinned."""

    def __init__(self) -> None:
        self._workers: defaultdict[int, _WorkerPlaces] = defaultdict(_WorkerPlaces)
        self._numbers = itertools.count()

    def rank(self, hashes: Hashes, workers: Iterable[int]) -> list[int]:
        """Workers that hold most of the prompt come first, and then those that hold least."""

        def cost(worker: int) -> tuple[int, int]:
            places = self._workers[worker]
            return -places.count_shared(hashes), places.num_blocks

        return sorted(workers, key=cost)

    def on(self, worker: int) -> list[PinPlace]:
        return list(self._workers[worker].by_name.values())

    def reserve(self, worker: int, hashes: Hashes) -> PinPlace:
        place = PinPlace(worker, str(next(self._numbers)), hashes)
        self._workers[worker].by_name[place.name] = place
        return place

    def mark_warm(self, place: PinPlace) -> None:
        """Does nothing if the place was released while its prompt was being computed."""
        places = self._workers[place.worker]
        if place.name in places.by_name:
            place.is_warm = True
            places.block_uses.update(place.hashes[:, 0].tolist())
            places.num_blocks += len(place.hashes)

    def release(self, place: PinPlace) -> None:
        places = self._workers[place.worker]
        places.by_name.pop(place.name, None)
        if not place.is_warm:
            return
        place.is_warm = False
        places.num_blocks -= len(place.hashes)
        for block in place.hashes[:, 0].tolist():
            places.block_uses[block] -= 1
            if not places.block_uses[block]:
                places.block_uses.pop(block)

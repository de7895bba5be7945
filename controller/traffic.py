"""Feeds the fleet's traffic to the capacity curve."""

from bisect import bisect_left

import numpy as np

from warmfleet.cache.capacity import CapacityCurve
from warmfleet.cache.events import DEVICE_STORED, CacheEvents
from warmfleet.cache.scales import SCALES
from warmfleet.core.arrays import Hashes
from warmfleet.messages.placement import NOBODY, Questions
from warmfleet.messages.reports import WorkerStats

_PROMPT = ["num_blocks", "num_tokens", "prefilled_on"]


class FleetCurve:
    """The hit tokens that the prompts placed so far would have had with less or more cache."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._curve = CapacityCurve()
        self._blocks_by_slot: dict[int, int] = {}
        self._capacity_blocks = 0
        self._earlier = (0,) * (1 + len(SCALES))  # the totals at the last reset

    @property
    def totals(self) -> tuple[int, ...]:
        """The prompt tokens, then the hit tokens at each of `SCALES`. None ever falls."""
        since = self._curve.prompt_tokens, *self._curve.hit_tokens
        return tuple(a + b for a, b in zip(self._earlier, since, strict=True))

    def add_worker(self, slot: int, stats: WorkerStats) -> None:
        device = stats.running_blocks + stats.cached_blocks + stats.free_blocks
        self._blocks_by_slot[slot] = device + stats.host_cached_blocks + stats.host_free_blocks
        self._capacity_blocks = sum(self._blocks_by_slot.values())

    def remove_worker(self, slot: int) -> None:
        self._capacity_blocks -= self._blocks_by_slot.pop(slot, 0)

    def note_prompts(self, questions: Questions) -> None:
        """Those that the curve samples nothing of count as one. In a large fleet that is most."""
        hashes, rows = questions.hashes, questions.rows
        sampled = self._curve.is_sampled(hashes).nonzero()[0].tolist()
        others, end, other_tokens = [], 0, 0
        for num_blocks, num_tokens, origin in rows[_PROMPT].tolist():
            start, end = end, end + num_blocks
            if origin != NOBODY:  # It was counted on its way to the prefill worker.
                continue
            if sampled and bisect_left(sampled, start) < bisect_left(sampled, end):
                self._record(hashes[start:end], num_tokens)
            else:
                others.append(hashes[start:end])
                other_tokens += num_tokens
        if others:
            self._record(np.concatenate(others), other_tokens)

    def note_events(self, events: CacheEvents) -> None:
        """Stored events are all that the controller sees of the blocks of answers."""
        places = (self._curve.is_sampled(events.hashes) & (events.kinds == DEVICE_STORED)).nonzero()
        if len(places[0]):
            self._record(events.hashes[places], 0)

    def reset(self) -> None:
        self._earlier, self._curve = self.totals, CapacityCurve()

    def _record(self, hashes: Hashes, num_tokens: int) -> None:
        self._curve.record(hashes, num_tokens, self._block_size, self._capacity_blocks)

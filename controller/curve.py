"""Feeds the fleet's traffic to the capacity curve."""

from bisect import bisect_left

import numpy as np

from warmfleet.cache.capacity import CapacityCurve
from warmfleet.cache.events import DEVICE_STORED, CacheEvents
from warmfleet.cache.scales import SCALES
from warmfleet.core.arrays import Hashes
from warmfleet.wire.placement import NOBODY, Questions
from warmfleet.wire.reports import WorkerStats

_PROMPT_FIELDS = ["num_blocks", "num_tokens", "prefilled_on", "is_idle", "keeps_nothing"]


class FleetCurve:
    """Counts the hit tokens that the prompts so far would have had with less or more cache."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._curve = CapacityCurve()
        self._blocks_by_worker: dict[int, int] = {}
        self._capacity_blocks = 0
        self._earlier = (0,) * (1 + len(SCALES))  # the totals at the last reset

    @property
    def totals(self) -> tuple[int, ...]:
        """The prompt tokens, then the hit tokens at each of `SCALES`. No total ever falls."""
        since_reset = (self._curve.prompt_tokens, *self._curve.hit_tokens)
        return tuple(old + new for old, new in zip(self._earlier, since_reset, strict=True))

    def add_worker(self, worker_id: int, stats: WorkerStats) -> None:
        """Counts a worker's pool and host memory as part of the fleet's cache."""
        device_blocks = stats.running_blocks + stats.cached_blocks + stats.free_blocks
        host_blocks = stats.host_cached_blocks + stats.host_free_blocks
        self._blocks_by_worker[worker_id] = device_blocks + host_blocks
        self._capacity_blocks = sum(self._blocks_by_worker.values())

    def remove_worker(self, worker_id: int) -> None:
        """Takes a worker's blocks out of the fleet's cache."""
        self._capacity_blocks -= self._blocks_by_worker.pop(worker_id, 0)

    def note_prompts(self, questions: Questions) -> None:
        """Records a batch of placed prompts.

        The curve follows only a sample of all blocks. The prompts that have none of those are
        recorded in one call, and in a large fleet that is most of them.
        """
        hashes = questions.hashes
        sampled = self._curve.is_sampled(hashes).nonzero()[0].tolist()
        unsampled = []
        unsampled_tokens = 0
        end = 0
        rows = questions.rows[_PROMPT_FIELDS].tolist()
        for num_blocks, num_tokens, prefilled_on, is_idle, keeps_nothing in rows:
            start = end
            end += num_blocks
            if prefilled_on != NOBODY:  # It was counted on its way to the prefill worker.
                continue
            if is_idle or keeps_nothing:
                continue
            if sampled and bisect_left(sampled, start) < bisect_left(sampled, end):
                self._record(hashes[start:end], num_tokens)
            else:
                unsampled.append(hashes[start:end])
                unsampled_tokens += num_tokens
        if unsampled:
            self._record(np.concatenate(unsampled), unsampled_tokens)

    def note_events(self, events: CacheEvents) -> None:
        """Records stored blocks, which is all that the controller sees of the blocks of answers."""
        is_wanted = self._curve.is_sampled(events.hashes) & (events.kinds == DEVICE_STORED)
        (places,) = is_wanted.nonzero()
        if len(places):
            self._record(events.hashes[places], 0)

    def reset(self) -> None:
        """Starts again with an empty cache, and keeps the totals."""
        self._earlier = self.totals
        self._curve = CapacityCurve()

    def _record(self, hashes: Hashes, num_tokens: int) -> None:
        self._curve.record(hashes, num_tokens, self._block_size, self._capacity_blocks)

"""Feeds the fleet's traffic to the capacity curve.

The curve follows only a sample of all blocks, and in a large fleet most prompts and reports have
none of those. So compiled loops look for them, and Python hears only of what they find.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfleet.cache.capacity import CapacityCurve
from warmfleet.cache.events import DEVICE_STORED, NO_EVENTS, CacheEvents
from warmfleet.cache.scales import SCALES
from warmfleet.controller.index import keys_of
from warmfleet.core.arrays import Bytes, Hashes, Longs
from warmfleet.core.jit import compiled
from warmfleet.wire.placement import NOBODY, Questions
from warmfleet.wire.reports import WorkerStats


class FleetCurve:
    """Counts the hit tokens that the prompts so far would have had with less or more cache."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._curve = CapacityCurve()
        self._blocks_by_worker: dict[int, int] = {}
        self._capacity_blocks = 0
        self._earlier = (0,) * (1 + len(SCALES))  # the totals at the last reset
        # The tokens and the full blocks of prompts with no sampled block, yet to be recorded.
        self._unsampled = np.zeros(2, np.int64)
        self.note_prompts(Questions.of([]))  # These load the compiled code.
        self.note_events(NO_EVENTS)

    @property
    def totals(self) -> tuple[int, ...]:
        """The prompt tokens, then the hit tokens at each of `SCALES`. No total ever falls."""
        self._record_unsampled()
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
        self._record_unsampled()
        self._capacity_blocks -= self._blocks_by_worker.pop(worker_id, 0)

    def note_prompts(self, questions: Questions) -> None:
        """Records a batch of placed prompts."""
        rows = questions.rows
        keys = keys_of(questions.hashes)
        number = 0
        while True:
            number, start = _find_prompt(rows, keys, self._curve.stride, number, self._unsampled)
            if number == len(rows):
                return
            _, num_blocks, num_tokens, *_ = rows.item(number)
            self._record(questions.hashes[start : start + num_blocks], num_tokens)
            number += 1

    def note_events(self, events: CacheEvents) -> None:
        """Records stored blocks, which is all that the controller sees of the blocks of answers."""
        keys = keys_of(events.hashes)
        places = np.empty(len(keys), np.int64)
        count = _list_stored(keys, np.array(events.kinds, np.uint8), self._curve.stride, places)
        if count:
            self._record(events.hashes[places[:count]], 0)

    def reset(self) -> None:
        """Starts again with an empty cache, and keeps the totals."""
        self._earlier = self.totals
        self._curve = CapacityCurve()

    def _record(self, hashes: Hashes, num_tokens: int) -> None:
        self._curve.record(hashes, num_tokens, self._block_size, self._capacity_blocks)
        # A sampled prompt's misses stand for those of the prompts around it, so these follow soon.
        if num_tokens:
            self._record_unsampled()

    def _record_unsampled(self) -> None:
        num_tokens, num_blocks = self._unsampled.tolist()
        if num_tokens:
            self._unsampled[:] = 0
            self._curve.record_sample(
                sample=NO_EVENTS.hashes,
                num_asked=0,
                num_tokens=num_tokens,
                reusable_tokens=num_blocks * self._block_size,
                block_size=self._block_size,
                capacity_blocks=self._capacity_blocks,
            )


@compiled(_nrt=False)
def _find_prompt(
    questions: NDArray[Any], keys: Longs, stride: int, first: int, unsampled: Longs
) -> tuple[int, int]:
    """Returns the number of the next prompt with a sampled block, and where its keys start.

    It looks from `first` on, and adds the prompts that it passes to `unsampled`.
    """
    end = 0
    for number in range(len(questions)):
        question = questions[number]
        start = end
        end += question.num_blocks
        # One that comes from a prefill worker was counted on its way there.
        is_counted = question.prefilled_on == NOBODY
        if number < first or not is_counted or question.is_idle or question.keeps_nothing:
            continue
        for i in range(start, end):
            if keys[i, 1] & (stride - 1) == 0:
                return number, start
        unsampled[0] += question.num_tokens
        unsampled[1] += question.num_blocks
    return len(questions), end


@compiled(_nrt=False)
def _list_stored(keys: Longs, kinds: Bytes, stride: int, into: Longs) -> int:
    """Writes the places of the sampled blocks that a device stored, and returns their count."""
    count = 0
    for i in range(min(len(keys), len(kinds))):
        if keys[i, 1] & (stride - 1) == 0 and kinds[i] == DEVICE_STORED:
            into[count] = i
            count += 1
    return count

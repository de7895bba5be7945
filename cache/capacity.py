"""Estimates the hit rate that the traffic would reach with less or more cache."""

import numpy as np

from warmfleet.cache import ops
from warmfleet.cache.layout import header_of
from warmfleet.cache.memory import BlockIdsOut, operation
from warmfleet.cache.pool import BlockPool
from warmfleet.cache.reuse_hints import UNCHANGED
from warmfleet.cache.scales import SCALES
from warmfleet.core.arrays import Bools, Hashes, Longs


class CapacityCurve:
    """Replays a sample of the hashes through a miniature LRU pool for each of `SCALES`.

    One hash in `stride` is followed, always the same ones, so a pool `stride` times smaller sees
    the same reuse distances. The miniatures hold at most `sum(SCALES) * max_sample` blocks.
    """

    def __init__(self, max_sample: int = 4096) -> None:
        self.prompt_tokens = 0
        self._max_sample = max_sample
        self._hit_tokens = [0] * len(SCALES)
        self._overcounted_tokens = [0] * len(SCALES)
        self._capacity_blocks = 0
        self._stride = 1
        self._pools: list[BlockPool] = []
        self._scratch = np.empty(int(max(SCALES) * max_sample), np.int32)

    @property
    def hit_tokens(self) -> tuple[int, ...]:
        """How many of `prompt_tokens` were reused at each of `SCALES`. Neither count ever falls."""
        return tuple(self._hit_tokens)

    @property
    def stride(self) -> int:
        """One hash in so many is followed."""
        return self._stride

    def record(
        self, hashes: Hashes, num_tokens: int, block_size: int, capacity_blocks: int
    ) -> None:
        """Counts a prompt of `num_tokens`. Hashes past its end, an answer's, are only cached.

        `capacity_blocks` is the cache at scale 1. While it is 0, nothing is counted.
        """
        if capacity_blocks <= 0:
            return
        self._fit(capacity_blocks)
        num_blocks = min(len(hashes), num_tokens // block_size)
        is_sampled = self.is_sampled(hashes)
        num_asked = int(np.count_nonzero(is_sampled[:num_blocks]))
        reusable_tokens = num_blocks * block_size
        self.record_sample(
            hashes[is_sampled], num_asked, num_tokens, reusable_tokens, block_size, capacity_blocks
        )

    def record_sample(
        self,
        sample: Hashes,
        num_asked: int,
        num_tokens: int,
        reusable_tokens: int,
        block_size: int,
        capacity_blocks: int,
    ) -> None:
        """Does `record`, given only the sampled hashes, of which `num_asked` are the prompt's."""
        if capacity_blocks <= 0:
            return
        self._fit(capacity_blocks)
        self.prompt_tokens += num_tokens
        for index, pool in enumerate(self._pools):
            num_missed = max(num_asked - _replay(pool.state, sample, self._scratch), 0)
            # Misses are what is scaled up: a few hot blocks make most hits, and a sample either
            # has one or not. An estimate above the prompt's length is charged to later prompts.
            missed = self._overcounted_tokens[index] + num_missed * self._stride * block_size
            self._overcounted_tokens[index] = max(missed - reusable_tokens, 0)
            self._hit_tokens[index] += max(min(reusable_tokens - missed, num_tokens - 1), 0)

    def is_sampled(self, hashes: Hashes) -> Bools:
        """Returns which of these hashes the miniature pools follow."""
        is_sampled: Bools = (hashes[:, 1] & (self._stride - 1)) == 0
        return is_sampled

    def _fit(self, capacity_blocks: int) -> None:
        """Builds new miniatures if the size has changed, with what the largest old one held."""
        if capacity_blocks == self._capacity_blocks:
            return
        self._capacity_blocks = capacity_blocks
        while capacity_blocks > self._stride * self._max_sample:
            self._stride *= 2
        # A denser sample starts half cold, so it waits until the cache has shrunk a lot.
        while self._stride > 1 and 8 * capacity_blocks < self._stride * self._max_sample:
            self._stride //= 2
        held = np.empty((0, 2), np.uint64)
        if self._pools:
            largest = self._pools[-1]
            held = largest.hashes_of(largest.nominate(largest.num_blocks, largest.num_blocks))
        held = held[self.is_sampled(held)]
        sizes = [max(round(scale * capacity_blocks / self._stride), 1) for scale in SCALES]
        self._pools = [BlockPool(size, "lru") for size in sizes]
        for pool in self._pools:
            _replay(pool.state, held, self._scratch)


@operation
def _replay(state: Longs, hashes: Hashes, scratch: BlockIdsOut) -> int:
    """Runs one request from start to end, as far as it fits. Returns how many blocks it reused."""
    count = min(len(hashes), header_of(state).num_blocks)
    num_hit = ops.lookup(state, hashes[:count], scratch)
    ops.touch(state, scratch[:num_hit], True)
    ops.allocate(state, scratch[num_hit:count], 0)
    ops.register(state, scratch[num_hit:count], hashes[num_hit:count], True)
    ops.free(state, scratch[:count], UNCHANGED)
    return num_hit

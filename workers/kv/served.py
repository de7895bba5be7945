"""Remembers the prefixes that a worker served last. A pool knows only single blocks."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from warmfleet.cache.pool import BlockPool
from warmfleet.cache.prefixes import longest_prefix
from warmfleet.core.arrays import Bools, Hashes
from warmfleet.workers.scheduler.requests import Limits
from warmfleet.workers.scheduler.transfers import Prefix

MAX_PREFIXES = 4096
MAX_BLOCKS = 2**19  # 8 MiB of hashes


class ServedPrefixes:
    """Past either bound, the oldest is forgotten."""

    def __init__(self) -> None:
        self._prefixes: OrderedDict[bytes, Prefix] = OrderedDict()  # by last hash, oldest first
        self.num_blocks = 0

    def add(self, prefix: Prefix) -> None:
        key = prefix.hashes[-1].tobytes()
        if (same := self._prefixes.pop(key, None)) is None:
            self.num_blocks += len(prefix.hashes)
        else:
            is_proven = prefix.is_proven or same.is_proven
            prefix = Prefix(prefix.hashes, prefix.ends | same.ends, is_proven)
        self._prefixes[key] = prefix
        while len(self._prefixes) > MAX_PREFIXES or self.num_blocks > MAX_BLOCKS:
            self.take_oldest(1)

    def take_oldest(self, num_blocks: int) -> list[Prefix]:
        """As many as it takes to have so many blocks."""
        taken, num_left = [], self.num_blocks - num_blocks
        while self._prefixes and self.num_blocks > num_left:
            taken.append(self._prefixes.popitem(last=False)[1])
            self.num_blocks -= len(taken[-1].hashes)
        return taken

    def rank(self, limits: Limits, pools: Sequence[BlockPool]) -> list[Hashes]:
        """What the pools still have of each: the proven ones first, then the newest."""

        def is_held(names: Hashes) -> Bools:
            return np.array([pool.find_written(names) >= 0 for pool in pools]).any(0).reshape(-1)

        ranked: dict[bytes, Hashes] = {}
        num_blocks = 0
        for prefix in sorted(self._prefixes.values(), key=lambda p: p.is_proven)[::-1]:
            ends = prefix.ends if limits.groups.num_lanes else {len(prefix.hashes)}
            for end in sorted(ends, reverse=True):
                hashes = prefix.hashes[:end]
                count, _ = longest_prefix(limits.groups, limits.block_size, hashes, is_held)
                if count and (key := hashes[count - 1].tobytes()) not in ranked:
                    if (num_blocks := num_blocks + count) > MAX_BLOCKS:
                        return list(ranked.values())
                    ranked[key] = hashes[:count]
        return list(ranked.values())

    def clear(self) -> None:
        self._prefixes.clear()
        self.num_blocks = 0

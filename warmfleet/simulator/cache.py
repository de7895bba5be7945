"""The tiers below a simulated worker's pool. Writing to them takes no time."""

import numpy as np

from warmfleet.cache.host_tier import HostTier
from warmfleet.cache.pool import BlockPool
from warmfleet.core.arrays import Hashes
from warmfleet.core.options import Eviction


class SimulatedHost:
    """One worker's real host tier, whose copies are done at once."""

    def __init__(self, device: BlockPool, num_blocks: int, eviction: Eviction) -> None:
        self._tier = HostTier(device, num_blocks, eviction)
        self.pool = self._tier.pool

    def offload(self, horizon: int) -> None:
        """Keeps what the device's next `horizon` allocations will evict."""
        if offload := self._tier.begin_offload(horizon):
            self._tier.end_offload(offload, copied=True)

    def restore(self, hashes: Hashes) -> None:
        slots = self.pool.find(hashes)
        self.pool.touch(slots[slots >= 0])
        self.pool.free(slots[slots >= 0])


class SimulatedDisk:
    """One store for the whole fleet, which drops what was used longest ago."""

    def __init__(self, num_blocks: int) -> None:
        self.pool = BlockPool(num_blocks, "lru")

    def write(self, hashes: Hashes) -> None:
        """Adds the blocks that it lacks, and renews the others."""
        pool, hashes = self.pool, hashes[: self.pool.num_blocks]
        places = pool.find(hashes)
        is_new = places < 0
        pool.touch(places[~is_new], reuse=False)
        places[is_new] = pool.allocate(int(np.count_nonzero(is_new)))
        pool.register(places[is_new], hashes[is_new], written=True)
        pool.free(places)

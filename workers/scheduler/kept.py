"""Holds the prefixes that clients ask to keep, for a time or until they are unpinned."""

import math

import numpy as np

from warmfleet.cache.pool import BlockPool
from warmfleet.core.arrays import BlockIds, Bools
from warmfleet.wire.generation import Keep
from warmfleet.workers.scheduler.slots import Hit

# Of a pool. Pins have these shares, and so has retention.
TENANT_SHARE = 1 / 4
TOTAL_SHARE = 1 / 3

_SWEEP_S = 1.0


class _Holdings:
    """One reference to each block, however many prefixes have it. Tenants share no block."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self.until_s = np.zeros(pool.num_blocks)  # 0 for a block that is not held
        self._depths = np.zeros(pool.num_blocks, np.int32)
        self._tenants = np.zeros(pool.num_blocks, np.int64)
        self._counts: dict[int, int] = {}  # by tenant

    def __len__(self) -> int:
        return sum(self._counts.values())

    def count_fitting(self, tenant: int, blocks: BlockIds) -> int:
        size = self._pool.num_blocks
        room = min(
            size * TENANT_SHARE - self._counts.get(tenant, 0), size * TOTAL_SHARE - len(self)
        )
        return int(np.count_nonzero((self.until_s[blocks] == 0).cumsum() <= room))

    def hold(self, tenant: int, blocks: BlockIds, until_s: float) -> None:
        if len(new := blocks[self.until_s[blocks] == 0]):
            self._pool.touch(new, reuse=False)
            self._tenants[new] = tenant
            self._counts[tenant] = self._counts.get(tenant, 0) + len(new)
        self._depths[blocks] = np.arange(len(blocks))
        self.until_s[blocks] = np.maximum(self.until_s[blocks], until_s)

    def release(self, chosen: Bools) -> None:
        blocks = np.flatnonzero(chosen & (self.until_s > 0)).astype(np.int32)
        self._pool.free(blocks[self._depths[blocks].argsort()])
        self.until_s[blocks] = 0
        tenants, counts = np.unique(self._tenants[blocks], return_counts=True)
        for tenant, count in zip(tenants.tolist(), counts.tolist(), strict=True):
            self._counts[tenant] -= count
            if not self._counts[tenant]:
                del self._counts[tenant]

    def first_end_s(self) -> float:
        return float(self.until_s.min(initial=math.inf, where=self.until_s > 0))


class KeptPrefixes:
    """Its blocks cannot be evicted. They give way only to a request that could not run at all."""

    def __init__(self, pool: BlockPool) -> None:
        self._retained, self._pinned = _Holdings(pool), _Holdings(pool)
        self.pins: dict[str, BlockIds] = {}  # oldest first
        self.now_s = 0.0
        self.next_sweep_s = math.inf

    def blocks(self) -> BlockIds:
        return np.flatnonzero(self._retained.until_s + self._pinned.until_s).astype(np.int32)

    def add(self, keep: Keep, hit: Hit) -> bool:
        """Whether all of it fits. Of a retained prefix that does not, the leading blocks stay."""
        blocks = np.append(hit.blocks, hit.lanes)
        holdings = self._pinned if keep.pin else self._retained
        count = holdings.count_fitting(keep.tenant, blocks)
        if keep.pin and count == len(blocks):
            self.pins[keep.pin] = blocks
            holdings.hold(keep.tenant, blocks, math.inf)
        elif not keep.pin and (count == len(blocks) or not len(hit.lanes)):
            holdings.hold(keep.tenant, blocks[:count], self.now_s + keep.seconds)
            self.next_sweep_s = min(self.next_sweep_s, self.now_s + keep.seconds)
        return count == len(blocks)

    def keep_pins(self, wanted: set[str]) -> set[str]:
        """Lets the others go, and returns those of them that are here."""
        if self.pins.keys() - wanted:
            self.pins = {name: blocks for name, blocks in self.pins.items() if name in wanted}
            is_unwanted = self._pinned.until_s > 0
            for blocks in self.pins.values():
                is_unwanted[blocks] = False
            self._pinned.release(is_unwanted)
        return set(self.pins)

    def expire(self, now_s: float) -> None:
        self.now_s = now_s
        if now_s >= self.next_sweep_s:
            self._retained.release(self._retained.until_s <= now_s)
            self.next_sweep_s = max(self._retained.first_end_s(), now_s + _SWEEP_S)

    def give_way(self) -> bool:
        """Lets go of what would end first, or else of the newest pin. False if nothing is held."""
        if len(self._retained):
            self._retained.release(self._retained.until_s <= self._retained.first_end_s())
        elif self.pins:
            self.keep_pins(set(list(self.pins)[:-1]))
        else:
            return False
        return True

    def clear(self) -> None:
        self._retained.release(self._retained.until_s > 0)
        self.keep_pins(set())

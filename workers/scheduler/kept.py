"""Holds the prefixes that clients ask to keep, for a time or until they are unpinned."""

import math

import numpy as np

from warmfleet.cache.pool import BlockPool
from warmfleet.core.arrays import BlockIds, Bools
from warmfleet.core.ownership import ForgetOrder
from warmfleet.wire.generation import Keep

# Pins may take these shares of a pool, and retained prefixes as much again.
TENANT_SHARE = 1 / 4
TOTAL_SHARE = 1 / 3

_SWEEP_S = 1.0  # the least time between two searches for expired blocks


class _Holdings:
    """Keeps one reference to each held block, however many prefixes have it.

    Tenants share no block, so each block counts against one tenant.
    """

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self.until_s = np.zeros(pool.num_blocks)  # 0 for a block that is not held
        self._depths = np.zeros(pool.num_blocks, np.int32)  # each block's place in its prefix
        self._tenants = np.zeros(pool.num_blocks, np.int64)
        self._counts: dict[int, int] = {}  # by tenant

    def __len__(self) -> int:
        return sum(self._counts.values())

    def count_fitting(self, tenant: int, blocks: BlockIds) -> int:
        """Returns how many leading blocks fit in the tenant's share and in the total."""
        size = self._pool.num_blocks
        tenant_room = size * TENANT_SHARE - self._counts.get(tenant, 0)
        total_room = size * TOTAL_SHARE - len(self)
        is_new = self.until_s[blocks] == 0
        return int(np.count_nonzero(is_new.cumsum() <= min(tenant_room, total_room)))

    def hold(self, tenant: int, blocks: BlockIds, until_s: float) -> None:
        """Holds a prefix's blocks until at least `until_s`."""
        new = blocks[self.until_s[blocks] == 0]
        if len(new):
            self._pool.touch(new, reuse=False)
            self._tenants[new] = tenant
            self._counts[tenant] = self._counts.get(tenant, 0) + len(new)
        self._depths[blocks] = np.arange(len(blocks))
        self.until_s[blocks] = np.maximum(self.until_s[blocks], until_s)

    def release(self, chosen: Bools) -> None:
        """Lets go of the held blocks among `chosen`, which is [blocks of the pool]."""
        blocks = np.flatnonzero(chosen & (self.until_s > 0)).astype(np.int32)
        # In prefix order, so that a prefix outlives its tail in the cache.
        self._pool.free(blocks[self._depths[blocks].argsort()])
        self.until_s[blocks] = 0
        tenants, counts = np.unique(self._tenants[blocks], return_counts=True)
        for tenant, count in zip(tenants.tolist(), counts.tolist(), strict=True):
            self._counts[tenant] -= count
            if not self._counts[tenant]:
                del self._counts[tenant]

    def first_end_s(self) -> float:
        """Returns when the first holding ends, or infinity."""
        return float(self.until_s.min(initial=math.inf, where=self.until_s > 0))


class KeptPrefixes:
    """Keeps pinned and retained prefixes from eviction.

    They give way only to a request that could not run at all otherwise.
    """

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._retained = _Holdings(pool)
        self._pinned = _Holdings(pool)
        self._pins: dict[str, BlockIds] = {}  # oldest first
        self._now_s = 0.0
        self.next_sweep_s = math.inf

    def blocks(self) -> BlockIds:
        """Returns every block that is held."""
        return np.flatnonzero(self._retained.until_s + self._pinned.until_s).astype(np.int32)

    def add(self, keep: Keep, blocks: BlockIds, may_cut: bool) -> bool:
        """Holds a prefix's blocks, and returns whether all of them fit.

        If they do not, a retained prefix keeps its leading blocks if `may_cut`, and a pin nothing.
        """
        holdings = self._pinned if keep.pin else self._retained
        count = holdings.count_fitting(keep.tenant, blocks)
        fits = count == len(blocks)
        if keep.pin and fits:
            self._pins[keep.pin] = blocks
            holdings.hold(keep.tenant, blocks, math.inf)
        elif not keep.pin and (fits or may_cut):
            until_s = self._now_s + keep.seconds
            holdings.hold(keep.tenant, blocks[:count], until_s)
            self.next_sweep_s = min(self.next_sweep_s, until_s)
        return fits

    def keep_pins(self, wanted: set[str]) -> set[str]:
        """Drops every pin that is not wanted, and returns the wanted ones that are held here."""
        if self._pins.keys() - wanted:
            self._pins = {name: blocks for name, blocks in self._pins.items() if name in wanted}
            is_unwanted = self._pinned.until_s > 0
            for blocks in self._pins.values():
                is_unwanted[blocks] = False
            self._pinned.release(is_unwanted)
        return set(self._pins)

    def expire(self, now_s: float) -> None:
        """Moves the clock on, and lets go of the retained blocks whose time is up."""
        self._now_s = now_s
        if now_s >= self.next_sweep_s:
            self._retained.release(self._retained.until_s <= now_s)
            self.next_sweep_s = max(self._retained.first_end_s(), now_s + _SWEEP_S)

    def give_way(self) -> bool:
        """Lets go of what would end first, or else of the newest pin.

        Returns False if nothing is held.
        """
        if len(self._retained):
            self._retained.release(self._retained.until_s <= self._retained.first_end_s())
        elif self._pins:
            self.keep_pins(set(list(self._pins)[:-1]))
        else:
            return False
        return True

    def forget(self, order: ForgetOrder) -> int:
        """Lets go of what an order's owners keep, and returns how many blocks that was."""
        is_covered = self._pool.owned_by(order)
        count = int(np.count_nonzero(is_covered[self.blocks()]))
        self._retained.release(is_covered)
        self.keep_pins({name for name, held in self._pins.items() if not is_covered[held].any()})
        return count

    def clear(self) -> None:
        """Lets go of everything."""
        self._retained.release(self._retained.until_s > 0)
        self.keep_pins(set())

"""Decides which device blocks are copied to which slots of host memory."""

from dataclasses import dataclass

from warmfleet.cache.events import HOST
from warmfleet.cache.pool import BlockPool
from warmfleet.core.arrays import BlockIds, Ints
from warmfleet.core.options import Eviction


@dataclass(frozen=True, slots=True)
class Offload:
    """A copy to make. Its blocks are pinned and its slots reserved until `end_offload`."""

    block_ids: BlockIds
    slots: Ints


class HostTier:
    """A second pool, whose blocks are host slots, filled ahead of a device pool's evictions.

    Use `pool` for the rest: events, counts, `set_time`, `reset`, pins, and `touch` then `free`
    around a restore. Slots with a copy under way are promised: `pool.lookup` finds them, and
    only the first `pool.count_written` can be read.
    """

    def __init__(self, device: BlockPool, num_slots: int, eviction: Eviction = "adaptive") -> None:
        self._device = device
        self.pool = BlockPool(num_slots, eviction, tier=HOST)

    def begin_offload(self, horizon: int) -> Offload | None:
        """Reserves a copy of what the device's next `horizon` allocations would evict."""
        block_ids = self._device.nominate(horizon, self.pool.num_available)
        if not len(block_ids):
            return None
        slots = self.pool.find(self._device.hashes_of(block_ids))
        is_held = slots >= 0
        # A copy from an earlier offload is as fresh as a new one, and must not make room for these.
        self.pool.touch(slots[is_held], reuse=False)
        block_ids = block_ids[~is_held]
        new_slots = self.pool.allocate(len(block_ids))
        self.pool.free(slots[is_held])
        if not len(block_ids):
            return None
        self._device.pin(block_ids)
        self.pool.register(new_slots, self._device.hashes_of(block_ids))
        return Offload(block_ids, new_slots)

    def end_offload(self, offload: Offload, copied: bool) -> None:
        """Publishes the slots if the copy succeeded and `pool` was not reset meanwhile."""
        if copied:
            self.pool.mark_written(offload.slots)
        else:
            self.pool.withdraw(offload.slots)
        self.pool.free(offload.slots)
        self._device.unpin(offload.block_ids)

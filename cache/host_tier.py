"""Decides which device blocks are copied to which host blocks."""

from dataclasses import dataclass

from warmfleet.cache.events import HOST
from warmfleet.cache.pool import BlockPool
from warmfleet.core.arrays import BlockIds, Ints
from warmfleet.core.options import Eviction


@dataclass(frozen=True, slots=True)
class Offload:
    """A copy to make. Its blocks are pinned and its host blocks reserved until `end_offload`."""

    block_ids: BlockIds
    host_blocks: Ints


class HostTier:
    """Keeps a second pool, of host blocks, and fills it ahead of a device pool's evictions.

    Use `pool` for the rest: events, counts, `set_time`, `reset`, pins, and `touch` then `free`
    around a restore. A host block with a copy under way is pending: `pool.lookup` finds it, but
    only the first `pool.count_written` can be read.
    """

    def __init__(self, device: BlockPool, num_blocks: int, eviction: Eviction = "adaptive") -> None:
        self._device = device
        self.pool = BlockPool(num_blocks, eviction, tier=HOST, owners=device.owners)

    def begin_offload(self, horizon: int, label: int | None = None) -> Offload | None:
        """Reserves a copy of what the device's next `horizon` allocations would evict.

        `label` is theirs, if it is known. Returns None if host memory has all of that already.
        """
        block_ids = self._device.nominate(horizon, self.pool.num_available, label)
        if not len(block_ids):
            return None
        host_blocks = self.pool.find(self._device.hashes_of(block_ids))
        is_held = host_blocks >= 0
        # A copy from an earlier offload is as fresh as a new one, and must not make room for these.
        self.pool.touch(host_blocks[is_held], reuse=False)
        block_ids = block_ids[~is_held]
        new_blocks = self.pool.allocate_each(self._device.labels_of(block_ids))
        self.pool.free(host_blocks[is_held])
        if not len(block_ids):
            return None
        self._device.pin(block_ids)
        self.pool.register(new_blocks, self._device.hashes_of(block_ids))
        return Offload(block_ids, new_blocks)

    def end_offload(self, offload: Offload, copied: bool) -> None:
        """Marks the host blocks as written, if the copy succeeded and `pool` was not reset
        meanwhile.
        """
        if copied:
            self.pool.mark_written(offload.host_blocks)
        else:
            self.pool.withdraw(offload.host_blocks)
        self.pool.free(offload.host_blocks)
        self._device.unpin(offload.block_ids)

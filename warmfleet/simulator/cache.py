"""Keeps a simulated worker's blocks in a real pool, a real host tier and a model of the disk.

No bytes are stored, and writing to host memory or to the disk takes no time.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from warmfleet.cache.events import DISK_STORED, CacheEvents
from warmfleet.cache.host_tier import HostTier
from warmfleet.cache.pool import BlockPool
from warmfleet.cache.prefixes import closing_hashes, longest_prefix
from warmfleet.cache.reuse_hints import AWAITED, LENT
from warmfleet.core.arrays import BlockIds, Bools, Hashes
from warmfleet.simulator.sizing import Machine

_Finder = Callable[[BlockPool, Hashes], BlockIds]  # `BlockPool.find` or `BlockPool.find_written`


class SimulatedDisk:
    """Models the one disk that a fleet shares, which drops what was used longest ago."""

    def __init__(self, num_blocks: int) -> None:
        self.pool = BlockPool(num_blocks, "lru")

    def write(self, hashes: Hashes) -> None:
        """Adds the blocks that the disk lacks, and marks the others as just used."""
        pool = self.pool
        hashes = hashes[: pool.num_blocks]
        blocks = pool.find(hashes)
        is_new = blocks < 0
        pool.touch(blocks[~is_new], reuse=False)
        blocks[is_new] = pool.allocate(int(np.count_nonzero(is_new)))
        pool.register(blocks[is_new], hashes[is_new], written=True)
        pool.free(blocks)

    def drain_events(self) -> CacheEvents:
        """Returns what was written and deleted since any worker last asked."""
        events = self.pool.drain_events()
        if events is None:  # More have piled up than the pool keeps.
            events = self.pool.snapshot()
        # The pool takes itself for a device, and the last bit of a kind says "removed".
        return CacheEvents(events.hashes, events.kinds + np.uint8(DISK_STORED))


class SimulatedCache:
    """Finds, allocates and frees one simulated worker's blocks, in every tier.

    Full attention has a block for each hash of a prefix. To go on from the prefix, a model with
    a tail group also needs its *closing blocks*: the window or the recurrent state at its
    end. A real worker registers those step by step. Here they are added in one call, afterwards.
    """

    def __init__(self, machine: Machine, disk: SimulatedDisk | None) -> None:
        self.device = BlockPool(machine.num_blocks, machine.eviction)
        self.pools = [self.device]  # the device's, then the host's if there is one
        self.host: HostTier | None = None
        if machine.host_blocks:
            self.host = HostTier(self.device, machine.host_blocks, machine.eviction)
            self.pools.append(self.host.pool)
        self._disk = disk
        self._groups = machine.groups
        self._block_size = machine.block_size

    @property
    def has_lower_tier(self) -> bool:
        """Tells whether a block that the device evicts is still kept somewhere."""
        return self.host is not None or self._disk is not None

    @property
    def needs_closing_blocks(self) -> bool:
        """Tells whether the model has a window or a recurrent state."""
        return self._groups.tail_width > 0

    def set_time(self, now_s: float) -> None:
        """Dates the calls that follow, which adaptive eviction learns from."""
        for pool in self.pools:
            pool.set_time(now_s)

    def full_attention_hashes(self, prefix: Hashes) -> Hashes:
        """Returns the hashes of a prefix's blocks of full attention: all of them, or none."""
        return prefix if self._groups.has_full else prefix[:0]

    def count_on_device(self, prefix: Hashes, written: bool = False) -> int:
        """Counts the leading blocks that a prompt could go on from without any copy."""
        return self._count_in([self.device], prefix, written)

    def count_in_memory(self, prefix: Hashes, written: bool = False) -> int:
        """Counts the leading blocks that the device and the host hold between them.

        With `written`, blocks whose prefill has not reached them yet do not count.
        """
        return self._count_in(self.pools, prefix, written)

    def count_with_disk(self, prefix: Hashes, num_held: int) -> int:
        """Counts the leading blocks that all tiers hold, given that the first `num_held` are."""
        if self._disk is None:
            return num_held
        pools = [*self.pools, self._disk.pool]
        return max(num_held, self._count_in(pools, prefix, start=num_held))

    def note_awaited(self, prefix: Hashes) -> None:
        """Tells eviction that a waiting request will reuse this prefix."""
        self.device.hint_reuse(self._find_on_device(prefix), AWAITED)

    def note_lent(self, prefix: Hashes, start: int) -> None:
        """Tells eviction that a peer has pulled this prefix, from block `start` on."""
        self.device.hint_reuse(self._find_on_device(prefix)[start:], LENT)

    def has_room(self, num_new: int, reused: BlockIds) -> bool:
        """Tells whether the device can allocate `num_new` blocks without evicting `reused`."""
        return num_new + self.device.count_idle(reused) <= self.device.num_available

    def allocate(self, count: int) -> BlockIds:
        """Takes device blocks, after copying to the host what that will evict."""
        if self.host is not None:
            offload = self.host.begin_offload(count)
            if offload is not None:
                self.host.end_offload(offload, copied=True)
        return self.device.allocate(count)

    def note_restored(self, prefix: Hashes, start: int) -> None:
        """Tells the host's eviction that a prefix was read from it, from block `start` on."""
        assert self.host is not None
        host_blocks = self.host.pool.find(self._hashes_to_resume(prefix, start))
        host_blocks = host_blocks[host_blocks >= 0]
        self.host.pool.touch(host_blocks)
        self.host.pool.free(host_blocks)

    def save_to_disk(self, prefix: Hashes) -> None:
        """Writes a prefix's blocks of full attention to the disk, if there is one."""
        if self._disk is not None:
            self._disk.write(self.full_attention_hashes(prefix))

    def add_closing_blocks(self, prefix: Hashes, reuse: bool = False, spare: bool = False) -> None:
        """Caches the window or the state at the end of a prefix, if the device has room for it.

        Blocks that are cached already are marked as just used, which counts as a hit if `reuse`.
        New `spare` blocks are the first to be evicted, and do not go to the disk.
        """
        if not self.needs_closing_blocks:
            return
        hashes = closing_hashes(self._groups, self._block_size, prefix)
        if self._disk is not None and not spare:
            self._disk.write(hashes)
        blocks = self.device.find(hashes)
        is_new = blocks < 0
        held = blocks[~is_new]
        num_new = len(blocks) - len(held)
        if not self.has_room(num_new, held):
            return
        self.device.touch(held, reuse)
        new = self.allocate(num_new)
        self.device.register(new, hashes[is_new], written=True)
        self.device.free(new, spare)
        self.device.free(held)

    def adopt(self, prefix: Hashes) -> int | None:
        """Caches a peer's prefix. Returns how many blocks were new, or None if it does not fit."""
        hashes = self._hashes_to_resume(prefix)
        blocks = self.device.find(hashes)
        is_new = blocks < 0
        held = blocks[~is_new]
        num_new = len(blocks) - len(held)
        if not self.has_room(num_new, held):
            return None
        # The part that is here must not be evicted to make room for the rest.
        self.device.pin(held)
        copies = self.allocate(num_new)
        self.device.register(copies, hashes[is_new], written=True)
        self.device.free(copies)
        self.device.unpin(held)
        return num_new

    def _count_in(
        self, pools: Sequence[BlockPool], prefix: Hashes, written: bool = False, start: int = 0
    ) -> int:
        """Counts the leading blocks that `pools` can serve between them, in every cache group."""
        if len(pools) == 1 and not self.needs_closing_blocks:  # The common case has a fast path.
            found = pools[0].lookup(prefix)
            return pools[0].count_written(found) if written else len(found)
        # Closing blocks are added when a prefill ends, so only then can its prefix be reused.
        must_be_written = written or self.needs_closing_blocks
        find = BlockPool.find_written if must_be_written else BlockPool.find
        is_held = partial(_is_held, pools, find)
        num_blocks, _ = longest_prefix(self._groups, self._block_size, prefix, is_held, start)
        return num_blocks

    def _find_on_device(self, prefix: Hashes) -> BlockIds:
        """Returns those of the blocks that it takes to go on from a prefix that the device has."""
        blocks = self.device.find(self._hashes_to_resume(prefix))
        return blocks[blocks >= 0]

    def _hashes_to_resume(self, prefix: Hashes, start: int = 0) -> Hashes:
        """Returns the hashes of full attention from block `start` on, then the closing blocks'."""
        full = self.full_attention_hashes(prefix)[start:]
        if not self.needs_closing_blocks:
            return full
        return np.concatenate([full, closing_hashes(self._groups, self._block_size, prefix)])


def _is_held(pools: Sequence[BlockPool], find: _Finder, hashes: Hashes) -> Bools:
    """Tells for each hash whether any of the pools has its block."""
    blocks = [find(pool, hashes) for pool in pools]  # [pools, hashes], with -1 for a miss
    is_held: Bools = np.max(blocks, axis=0) >= 0
    return is_held

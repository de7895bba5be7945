"""The block pool: who holds each KV block, which prefix it stores, and which goes next."""

from collections.abc import Sequence

import numpy as np

from warmfleet.cache import accounts, layout, learning, ops
from warmfleet.cache.events import DEVICE, NO_EVENTS, CacheEvents
from warmfleet.cache.invariants import check_invariants
from warmfleet.cache.owners import Owners
from warmfleet.cache.reuse_hints import NUM_WORTH_LEVELS, UNCHANGED, UNWANTED
from warmfleet.core.arrays import BlockIds, Bools, Floats, Hashes, Ints
from warmfleet.core.options import Eviction
from warmfleet.core.ownership import ForgetOrder

NO_BLOCKS: BlockIds = np.empty(0, np.int32)


class BlockPool:
    """Allocates blocks `0 .. num_blocks - 1`, and is the prefix cache over them.

    A block is *running* while it has a reference or a pin, *cached* while it has only a hash, and
    otherwise *free*. A registered block is *pending* until its step has run, and then *written*.
    Lookups find both kinds, so requests of one batch share a prefix. A prompt's blocks go through
    `allocate`, `register`, `mark_written` and `free`; a later prompt gets them with `lookup` and
    `touch`.

    Each block is allocated with a *label* from `owners`, which says whose it is. Eviction takes
    from the tenants that hold more than their quota, for as long as they have cached blocks.

    One thread changes a pool. No call waits, and none that a request makes scans. Block ids are
    int32 arrays in prefix order. Compiled callers pass `state` to the functions of
    `warmfleet.cache.ops`, which have the names of these methods. Misuse is an `AssertionError`.
    """

    def __init__(
        self,
        num_blocks: int,
        eviction: Eviction = "adaptive",
        *,
        tier: int = DEVICE,
        age_bounds_s: Sequence[float] = (),
        owners: Owners | None = None,
    ) -> None:
        """`tier` marks the events; `age_bounds_s` are the upper bounds of `eviction_ages`.

        Pools that share `owners` understand each other's labels.
        """
        assert eviction in ("adaptive", "lru")
        self.num_blocks = num_blocks
        self.state = layout.new_state(num_blocks, eviction == "adaptive", tier, age_bounds_s)
        self._views = layout.Views.of(self.state)
        self._header = self._views.header
        self._found = np.empty(num_blocks, np.int32)
        ops.initialise(self.state)
        self.owners = owners or Owners()
        self.owners.add_pool(self._views)

    def set_time(self, now_s: float) -> None:
        """Dates the calls that follow. Without time, eviction learns nothing and is LRU."""
        learning.set_time(self.state, now_s)

    def allocate(self, count: int, label: int = 0) -> BlockIds:
        """Takes `count <= num_available` blocks, with one reference each and no hash.

        Free blocks go first, then cached ones are evicted.
        """
        block_ids = np.empty(count, np.int32)
        ops.allocate(self.state, block_ids, label)
        return block_ids

    def allocate_each(self, labels: Ints) -> BlockIds:
        """Allocates one block for each label."""
        block_ids = np.empty(len(labels), np.int32)
        ops.allocate_each(self.state, block_ids, labels)
        return block_ids

    def free(self, block_ids: BlockIds, spare: bool = False, ending: int = UNCHANGED) -> None:
        """Drops a reference to each block, last first, so that a prefix outlives its tail.

        A written block stays cached, unless another written block has its hash. A pending block
        loses its hash with its last reference. A `spare` block is evicted first, and never
        nominated. A sequence that frees its blocks gives the reuse hint that says how it ended.
        """
        ops.free(self.state, block_ids, UNWANTED if spare else ending)

    def hint_reuse(self, block_ids: BlockIds, reuse_hint: int) -> None:
        """Tells eviction that a prefix is `AWAITED`, or has been `LENT`. Skips blocks in use."""
        ops.hint_reuse(self.state, block_ids, reuse_hint)

    def note_seen(self, hashes: Hashes) -> None:
        """Tells eviction that another worker has cached these, so that storing them is a reuse."""
        ops.note_seen(self.state, hashes)

    def touch(self, block_ids: BlockIds, reuse: bool = True) -> None:
        """Adds a reference to blocks that `lookup` found or that are running.

        With `reuse=False` eviction learns nothing from it: for a fork, or a resumed sequence.
        """
        ops.touch(self.state, block_ids, reuse)

    def lookup(self, hashes: Hashes) -> BlockIds:
        """Returns the blocks of the longest prefix held, preferring written ones."""
        count = ops.lookup(self.state, hashes, self._found)
        return self._found[:count].copy() if count else NO_BLOCKS

    def find(self, hashes: Hashes) -> BlockIds:
        """Returns the block of each hash, or -1. Unlike `lookup`, it goes on after a miss."""
        block_ids = np.empty(len(hashes), np.int32)
        ops.find(self.state, hashes, block_ids)
        return block_ids

    def find_written(self, hashes: Hashes) -> BlockIds:
        """Returns the written block of each hash, or -1."""
        block_ids = self.find(hashes)
        block_ids[self._views.blocks["status"][block_ids] != layout.WRITTEN] = -1
        return block_ids

    def register(self, block_ids: BlockIds, hashes: Hashes, written: bool = False) -> None:
        """Puts referenced blocks that have no hash yet into the prefix cache, as pending.

        `written=True` does `mark_written` in the same call.
        """
        ops.register(self.state, block_ids, hashes, written)

    def cache_prefetched(self, block_ids: BlockIds, hashes: Hashes) -> int:
        """Registers and frees newly allocated blocks that hold copies of evicted ones.

        This is no reuse: each gets back its class and age, as if it had never left. One that the
        pool has again, or no longer remembers, is only freed. It returns how many it kept.
        """
        return ops.cache_prefetched(self.state, block_ids, hashes)

    def mark_written(self, block_ids: BlockIds) -> None:
        """Marks the pending ones of these blocks as written, and skips the others."""
        ops.mark_written(self.state, block_ids)

    def withdraw(self, block_ids: BlockIds) -> None:
        """Takes the hash from each block that is only pending, and skips the others.

        References stay. Sequences that share such a block go back to `count_written` blocks.
        """
        ops.withdraw(self.state, block_ids)

    def pin(self, block_ids: BlockIds) -> None:
        """Keeps running or cached blocks for a copy. It is no reuse, and they keep their place."""
        ops.pin(self.state, block_ids)

    def unpin(self, block_ids: BlockIds) -> None:
        """Ends a `pin`."""
        ops.unpin(self.state, block_ids)

    def nominate(self, horizon: int, limit: int, label: int | None = None) -> BlockIds:
        """Returns at most `limit` blocks whose hashes `allocate(horizon, label)` would lose, to be
        offloaded. With no label, it takes that of the last allocation.

        The first to be evicted comes last. A block is nominated once, until it is used again. The
        order of eviction does not change.
        """
        found = self._found[:limit]
        count = ops.nominate(self.state, horizon, found, -1 if label is None else label)
        return self._found[:count][::-1].copy() if count else NO_BLOCKS

    def count_written(self, block_ids: BlockIds) -> int:
        """Counts the leading blocks that are written."""
        return ops.count_written(self.state, block_ids)

    def count_idle(self, block_ids: BlockIds) -> int:
        """Counts the cached ones of these, which stop being available if touched or pinned."""
        return ops.count_idle(self.state, block_ids)

    def count_evicted(self, hashes: Hashes) -> int:
        """Counts the leading hashes that were cached once, as far as the history remembers.

        Pass what follows the longest prefix held, before it is registered again.
        """
        return ops.count_evicted(self.state, hashes)

    def count_protected(self, tenant: int) -> int:
        """Counts the cached blocks that lie within the quotas of all other tenants."""
        return accounts.count_protected(self.state, self.owners.account_of(tenant))

    def worths_of_evicted(self, hashes: Hashes) -> Floats:
        """Returns what each evicted hash would be worth now if it had stayed, and 0 for others."""
        cells = np.empty(len(hashes), np.int32)
        ops.classify_evicted(self.state, hashes, cells)
        worths = self._header["worth"].reshape(-1)[cells]
        return np.where(cells < 0, 0, worths).astype(np.float32)

    def count_worth_less(self, worth: float) -> int:
        """Counts the blocks that are free, spare, or cached and worth less than this."""
        header = self._header
        num_cheap = header["unreferenced"].sum(where=header["worth"] < worth)
        return int(header["num_free"] + header["num_spare"] + num_cheap)

    def labels_of(self, block_ids: BlockIds) -> Ints:
        """Returns the labels of blocks that are not free."""
        return self._views.labels[block_ids]

    def hashes_of(self, block_ids: BlockIds) -> Hashes:
        """Returns the hashes of registered blocks."""
        return self._views.hashes[block_ids]

    def drain_events(self) -> CacheEvents | None:
        """Returns the events since the last call, or None if too many piled up and were lost.

        The caller then sends a `snapshot`.
        """
        count = int(self._header["num_events"])
        if not count:
            return NO_EVENTS
        self._header["num_events"] = 0
        if count > self._header["max_events"]:
            return None
        views = self._views
        return CacheEvents(views.event_hashes[:count].copy(), views.event_kinds[:count].copy())

    def snapshot(self) -> CacheEvents:
        """Returns a stored event for each written hash, the effect of undrained events included."""
        hashes = np.empty((self.num_blocks, 2), np.uint64)
        count = ops.list_written(self.state, hashes)
        return CacheEvents.of(hashes[:count], 2 * int(self._header["tier"]))

    def reset(self) -> None:
        """Forgets every hash, with removed events, and the history. References and pins stay."""
        ops.reset(self.state)

    def owned_by(self, order: ForgetOrder) -> Bools:
        """Returns which blocks are running or cached for owners that the order covers: [blocks]."""
        blocks = self._views.blocks
        is_free = (blocks["refs"] == 0) & (blocks["pins"] == 0) & (blocks["status"] == layout.BLANK)
        is_owned: Bools = self.owners.select(order, self._views.labels) & ~is_free
        return is_owned

    def forget(self, order: ForgetOrder) -> int:
        """Takes the hashes of all blocks that the order covers, and returns how many had one.

        References and pins stay. But such a block is never registered again before it is free, so
        a step or a copy that is under way leaves nothing.
        """
        block_ids = np.flatnonzero(self.owned_by(order)).astype(np.int32)
        count = np.count_nonzero(self._views.blocks["status"][block_ids] != layout.BLANK)
        self._views.labels[block_ids] |= layout.DISOWNED
        ops.erase(self.state, block_ids)
        return int(count)

    @property
    def num_available(self) -> int:
        """The most that `allocate` can take now."""
        return ops.num_available(self.state)

    @property
    def num_running(self) -> int:
        return self.num_blocks - self.num_available

    @property
    def num_cached(self) -> int:
        return int(self._header["num_cached"])

    @property
    def num_free(self) -> int:
        return int(self._header["num_free"])

    @property
    def blocks_by_worth(self) -> tuple[int, ...]:
        """Item `i` counts the cached blocks that are expected to give about `2 ** -i` hits a
        second.

        The others are worth less. Under `lru`, and before anything is learned, that is all of them.
        """
        counts = np.zeros(NUM_WORTH_LEVELS, np.int64)
        learning.count_by_worth(self.state, counts)
        return tuple(counts.tolist())

    @property
    def blocks_by_tenant(self) -> dict[int, int]:
        """Counts the running and cached blocks of each tenant that has any, by its number."""
        return self.owners.count_by_tenant(self._views)

    @property
    def num_prefetch_hits(self) -> int:
        """How many blocks of `cache_prefetched` have been reused."""
        return int(self._header["num_prefetch_hits"])

    @property
    def evictions(self) -> int:
        return sum(self.eviction_ages)

    @property
    def eviction_ages(self) -> tuple[int, ...]:
        """Evictions by time since last use: a count for each of `age_bounds_s`, then the rest."""
        return tuple(self._header["age_counts"][: self._header["num_age_bounds"] + 1].tolist())

    @property
    def eviction_age_sum_s(self) -> float:
        return float(self._header["age_sum_s"])

    @property
    def history_bytes(self) -> int:
        """The size of all that eviction remembers: evicted hashes, statistics and queues' heads."""
        return int(self._views.history.nbytes + layout.BLOCKS_AT_BYTES)

    @property
    def bookkeeping_bytes(self) -> int:
        """The size of all of this pool's memory, but for the history."""
        return self.state.nbytes + self._found.nbytes - self.history_bytes

    def check_invariants(self) -> None:
        """Reads the whole pool, and raises `AssertionError` if its parts disagree."""
        check_invariants(self.state)

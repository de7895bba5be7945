"""The fleet's prefix index: which worker holds which block, in which tier."""

from typing import NamedTuple

import numpy as np

from warmfleet.cache.events import DEVICE_STORED, HOST_STORED, CacheEvents, digest_of
from warmfleet.cache.prefixes import last_column_hashes
from warmfleet.controller import holders, index_ops, table
from warmfleet.controller.index_ops import DIGEST, NUM_ENTRIES, NUM_KEYS, NUM_PENDING, IndexArrays
from warmfleet.core.arrays import Hashes, Longs
from warmfleet.core.options import MAX_WORKERS
from warmfleet.core.spec import FULL_ONLY, CacheGroups
from warmfleet.wire.placement import NOBODY

MIN_EVICTED_HASHES = 2**20

_SAMPLED_BUCKETS = 2**17
_FEW_EVENTS = 512


class Match(NamedTuple):
    """Says, for each worker, how many of a prompt's leading blocks it can go on from."""

    on_device: Longs  # [workers]
    stored: Longs  # on the device or in host memory
    expected: Longs  # stored, or about to be written by a placed request
    num_seen: int  # cached anywhere, now or once, as far as the index remembers
    evicted_by: int | None  # the worker that last had them all, if nobody has them now
    num_matched: int = 0  # cached somewhere, though its state or window may not be


class PrefixIndex:
    """Maps each block's hash to its holders, so that a lookup's cost does not grow with the fleet.

    Evicted hashes are remembered as fingerprints, and newer ones overwrite older ones. There is
    room for `MIN_EVICTED_HASHES`, or for half of the most that the index has held at once.
    """

    def __init__(self, groups: CacheGroups = FULL_ONLY, block_size: int = 1) -> None:
        self.groups = groups
        self.num_workers = 0  # one more than the highest id so far
        self._span = groups.span(block_size)
        self._has_tails = bool(groups.tails)
        self.clear()
        self._warm_up()

    def clear(self) -> None:
        """Forgets every block, stored, pending or evicted."""
        self._table = table.new_table()
        self._counts = np.zeros(2, np.int64)
        self._bitmaps = holders.with_room(holders.new_bitmaps(), 0, self.num_workers)
        self._scratch = np.empty((3, *self._bitmaps.shape[1:]), np.int64)
        self._pending = table.new_table()
        self._evicted = np.zeros(MIN_EVICTED_HASHES, np.int64)
        self._totals = np.zeros((MAX_WORKERS, 2), np.int64)

    @property
    def arrays(self) -> IndexArrays:
        """The index for compiled code. Take it anew after a change, which may replace arrays."""
        # Every report and placement comes here, and keywords are slower.
        tables = (self._table, self._bitmaps, self._pending, self._evicted)
        groups = (self._span, self.groups.has_full, self._has_tails, self.groups.is_recurrent)
        return IndexArrays(*tables, self._counts, self._scratch, *groups)

    @property
    def num_bytes(self) -> int:
        """The memory that the index takes."""
        arrays = self._table, self._bitmaps, self._pending, self._evicted, self._totals
        return sum(array.nbytes for array in arrays)

    @property
    def num_pending(self) -> int:
        """How many blocks are pending, with a block counted once for each worker."""
        return int(self._counts[NUM_PENDING])

    def num_entries(self, worker_id: int | None = None) -> int:
        """Counts the entries of one worker, or of all. A block has one for each tier."""
        if worker_id is None:
            return int(self._totals[:, NUM_ENTRIES].sum())
        return int(self._totals[worker_id, NUM_ENTRIES])

    def digest(self, worker_id: int) -> int:
        """Returns `digest_of` a worker's blocks as the index has them, to compare with its own."""
        return int(self._totals[worker_id, DIGEST]) % 2**64

    def apply(self, worker_id: int, events: CacheEvents) -> None:
        """Applies a worker's events. Those that would change nothing are ignored."""
        keys = keys_of(events.hashes)
        kinds = np.array(events.kinds, np.uint8)
        if len(keys) != len(kinds):
            raise ValueError(f"{len(keys)} hashes came with {len(kinds)} kinds of event.")
        # Room for them all usually costs less than counting those that need it.
        num_stored = len(kinds)
        if num_stored > _FEW_EVENTS + self._counts.item(NUM_KEYS) // 256:
            num_stored = int(np.count_nonzero((kinds == DEVICE_STORED) | (kinds == HOST_STORED)))
        self._make_room(worker_id, num_stored)
        self._counts[NUM_KEYS] += index_ops.apply_events(
            self._table, self._bitmaps, self._evicted, self._totals, worker_id, keys, kinds
        )

    def blocks_of(self, worker_id: int) -> CacheEvents:
        """Returns a worker's entries as stored events. If it has any, this scans the index."""
        count = self.num_entries(worker_id)
        keys = np.empty((count, 2), np.int64)
        kinds = np.empty(count, np.uint8)
        if count:
            found = index_ops.list_blocks(self._table, self._bitmaps, worker_id, keys, kinds)
            assert found == count
        return CacheEvents(keys.view(np.uint64), kinds)

    def count_sole_blocks(self) -> Longs:
        """Counts each worker's blocks that no other has or expects. A large index is sampled."""
        stride = 1 + len(self._table) // _SAMPLED_BUCKETS
        sole = holders.sole_workers(self._table[::stride, table.VALUE])
        return np.bincount(sole, minlength=self.num_workers) * stride

    def drop(self, worker_id: int) -> None:
        """Removes a worker's entries, and remembers them as evicted. Its pending blocks stay."""
        stored = self.blocks_of(worker_id)
        removals = stored.kinds | np.uint8(1)
        self.apply(worker_id, CacheEvents(stored.hashes, removals))

    def add_pending(self, worker_id: int, hashes: Hashes, serial: int) -> None:
        """Counts blocks as expected on a worker. `serial` is their flight's, from 1 to 2**39."""
        self._make_room(worker_id, len(hashes))
        self._pending = table.with_room(self._pending, self.num_pending + len(hashes))
        index_ops.change_pending(self.arrays, worker_id, keys_of(hashes), serial, 1)

    def remove_pending(self, worker_id: int, hashes: Hashes) -> None:
        """Undoes one `add_pending`. A block stays expected while another flight covers it."""
        index_ops.change_pending(self.arrays, worker_id, keys_of(hashes), 0, -1)

    def match(self, hashes: Hashes) -> Match:
        """Matches a prompt's hashes against all workers at once."""
        runs = self.new_runs()
        seen = index_ops.look_up(self.arrays, keys_of(hashes), self.tail_keys_of(hashes), runs)
        on_device, stored, expected = runs[0]
        return Match(
            on_device=on_device,
            stored=stored,
            expected=expected,
            num_seen=seen.num_seen,
            evicted_by=None if seen.evicted_by == NOBODY else seen.evicted_by,
            num_matched=seen.num_matched,
        )

    def new_runs(self) -> Longs:
        """Returns room for `index_ops.look_up` to write to: [3, tiers, workers]."""
        return np.empty((3, holders.NUM_TIERS, self.num_workers), np.int64)

    def tail_keys_of(self, hashes: Hashes) -> Longs:
        """Returns the key that stands for each block's window or state, if the model has one."""
        if self._has_tails:
            return keys_of(last_column_hashes(self.groups, hashes))
        return keys_of(hashes)

    def check_invariants(self) -> None:
        """Asserts that every key can be found, and that the counts and digests are right."""
        num_keys = self._counts.item(NUM_KEYS)
        for buckets, count in (self._table, num_keys), (self._pending, self.num_pending):
            used = np.flatnonzero(buckets[:, table.VALUE])
            assert len(used) == count
            assert table.has_room(buckets, count)
            for bucket in used:
                assert table.find(buckets, buckets[bucket, 0], buckets[bucket, 1]) == bucket
        for worker_id in range(self.num_workers):
            assert digest_of(self.blocks_of(worker_id)) == self.digest(worker_id)

    def add_worker(self, worker_id: int) -> None:
        """Makes every later `Match` cover this worker."""
        self._make_room(worker_id, 0)

    def _make_room(self, worker_id: int, num_more: int) -> None:
        """Grows the arrays for a worker and `num_more` keys, since compiled code cannot."""
        if not 0 <= worker_id < MAX_WORKERS:
            raise ValueError(f"Worker id {worker_id} is not below {MAX_WORKERS}.")
        self.num_workers = max(self.num_workers, worker_id + 1)
        self._table = table.with_room(self._table, self._counts.item(NUM_KEYS) + num_more)
        self._bitmaps = holders.with_room(self._bitmaps, num_more, self.num_workers)
        if self._scratch.shape[1] != self._bitmaps.shape[1]:
            self._scratch = np.empty((3, *self._bitmaps.shape[1:]), np.int64)
        while 2 * len(self._evicted) < self._counts.item(NUM_KEYS):
            self._evicted = self._evicted.repeat(2)  # What was at i is looked for at 2i or 2i + 1.

    def _warm_up(self) -> None:
        """Calls each compiled function, so that no report waits for a compilation."""
        hashes = np.arange(2 * len(self._table), dtype=np.uint64).reshape(-1, 2)  # makes it grow
        self.apply(0, CacheEvents.of(hashes, DEVICE_STORED))
        self.add_pending(0, hashes, 1)
        self.match(hashes)
        self.drop(0)
        self.num_workers = 0
        self.clear()


def keys_of(hashes: Hashes) -> Longs:
    """Returns hashes as contiguous, writable int64. Numba would compile again for other layouts."""
    if hashes.flags.carray and hashes.ndim == 2:
        return hashes.view(np.int64)
    return np.array(hashes, np.uint64, order="C").view(np.int64).reshape(-1, 2)

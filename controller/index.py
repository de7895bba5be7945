"""The fleet's prefix index: which worker holds which block, in which tier."""

from typing import NamedTuple

import numpy as np

from warmfleet.cache.events import DEVICE_STORED, CacheEvents, digest_of
from warmfleet.cache.prefixes import last_column_hashes
from warmfleet.controller import holders, index_ops, table
from warmfleet.controller.index_ops import DIGEST, NUM_ENTRIES, NUM_KEYS, NUM_PROMISES, IndexArrays
from warmfleet.core.arrays import Hashes, Longs
from warmfleet.core.options import MAX_WORKERS
from warmfleet.core.spec import FULL_ONLY, CacheGroups

MIN_EVICTED_HASHES = 2**20

_SAMPLED_ROWS = 2**17
_FEW_EVENTS = 512  # Room for them all costs less than counting those that need it.


class Match(NamedTuple):
    """For each worker slot, how many of a prompt's leading blocks it can go on from."""

    on_device: Longs
    stored: Longs  # on the device or in host memory
    expected: Longs  # stored, or promised by a request in flight
    num_seen: int  # cached anywhere, now or once, as far as the index remembers
    evicted_by: int | None  # the worker that last had them all, if nobody has them now
    num_matched: int = 0  # cached somewhere, though its state or window may not be


class PrefixIndex:
    """One table from hash to holders, so that a lookup's cost does not grow with the fleet.

    Evicted hashes are remembered as fingerprints, newer ones overwriting older ones, in a table
    with room for `MIN_EVICTED_HASHES`, or for half of the most that the index has held at once.
    """

    def __init__(self, groups: CacheGroups = FULL_ONLY, block_size: int = 1) -> None:
        self.groups, span = groups, groups.span(block_size)
        self._shape = span, groups.has_full, bool(groups.tail_width), bool(groups.is_recurrent)
        self.num_slots = 0  # one more than the highest worker slot so far
        self.clear()
        self._warm_up()

    def clear(self) -> None:
        """Forgets every block, promise and eviction."""
        self._table = table.new_table()
        self._counts = np.zeros(2, np.int64)
        self._bitmaps = holders.with_room(holders.new_bitmaps(), 0, self.num_slots)
        self._scratch = np.empty((3, *self._bitmaps.shape[1:]), np.int64)
        self._promises = table.new_table()
        self._evicted = np.zeros(MIN_EVICTED_HASHES, np.int64)
        self._totals = np.zeros((MAX_WORKERS, 2), np.int64)

    @property
    def arrays(self) -> IndexArrays:
        tables = self._table, self._bitmaps, self._promises, self._evicted
        return IndexArrays(*tables, self._counts, self._scratch, *self._shape)

    @property
    def num_bytes(self) -> int:
        arrays = self._table, self._bitmaps, self._promises, self._evicted, self._totals
        return sum(array.nbytes for array in arrays)

    @property
    def num_promises(self) -> int:
        return int(self._counts[NUM_PROMISES])

    def num_entries(self, slot: int | None = None) -> int:
        """One for each hash, worker and tier; of one worker, or of all."""
        return int(self._totals[slice(None) if slot is None else slot, NUM_ENTRIES].sum())

    def digest(self, slot: int) -> int:
        """`digest_of` the worker's blocks as the index has them."""
        return int(self._totals[slot, DIGEST]) % 2**64

    def apply(self, slot: int, events: CacheEvents) -> None:
        """Storing what is there, or removing what is not, changes nothing."""
        keys, kinds = keys_of(events.hashes), np.array(events.kinds, np.uint8)
        if len(keys) != len(kinds):
            raise ValueError(f"{len(keys)} hashes came with {len(kinds)} kinds of event.")
        num_removals = int(np.count_nonzero(kinds & 1)) if len(kinds) > _FEW_EVENTS else 0
        self._make_room(slot, len(kinds) - num_removals)
        self._counts[NUM_KEYS] += index_ops.apply_events(
            self._table, self._bitmaps, self._evicted, self._totals, slot, keys, kinds
        )

    def blocks_of(self, slot: int) -> CacheEvents:
        """A worker's entries as stored events. Unless there are none, this scans the index."""
        count = self.num_entries(slot)
        keys, kinds = np.empty((count, 2), np.int64), np.empty(count, np.uint8)
        if count:
            found = index_ops.list_blocks(self._table, self._bitmaps, slot, keys, kinds)
            assert found == count
        return CacheEvents(keys.view(np.uint64), kinds)

    def count_sole_blocks(self) -> Longs:
        """For each slot, the blocks that no other has or expects. A large index is only sampled."""
        stride = 1 + len(self._table) // _SAMPLED_ROWS
        sole = holders.sole_workers(self._table[::stride, table.VALUE])
        return np.bincount(sole, minlength=self.num_slots) * stride

    def drop(self, slot: int) -> None:
        """Removes a worker's entries, and remembers them as evicted. Its promises stay."""
        stored = self.blocks_of(slot)
        self.apply(slot, CacheEvents(stored.hashes, stored.kinds | np.uint8(1)))

    def promise(self, slot: int, hashes: Hashes, ticket: int) -> None:
        """Counts blocks as expected on a worker. Tickets start at 1, rise, and stay under 2**39."""
        self._make_room(slot, len(hashes))
        self._promises = table.with_room(self._promises, self.num_promises + len(hashes))
        index_ops.change_promises(self.arrays, slot, keys_of(hashes), ticket, 1)

    def withdraw(self, slot: int, hashes: Hashes) -> None:
        """Undoes one `promise`. A block stays expected while another promise covers it."""
        index_ops.change_promises(self.arrays, slot, keys_of(hashes), 0, -1)

    def match(self, hashes: Hashes) -> Match:
        runs = self.new_runs()
        num_seen, slot, num_matched = index_ops.look_up(
            self.arrays, keys_of(hashes), self.lanes_of(hashes), runs
        )
        on_device, stored, expected = runs[0]
        return Match(
            on_device, stored, expected, num_seen, slot if slot >= 0 else None, num_matched
        )

    def new_runs(self) -> Longs:
        return np.empty((3, holders.NUM_TIERS, self.num_slots), np.int64)

    def lanes_of(self, hashes: Hashes) -> Longs:
        return keys_of(
            last_column_hashes(self.groups, hashes) if self.groups.tail_width else hashes
        )

    def check_invariants(self) -> None:
        for rows, count in (
            (self._table, self._counts.item(NUM_KEYS)),
            (self._promises, self.num_promises),
        ):
            used = np.flatnonzero(rows[:, table.VALUE])
            assert len(used) == count and table.has_room(rows, count)
            assert all(table.find(rows, rows[row, 0], rows[row, 1]) == row for row in used)
        for slot in range(self.num_slots):
            assert digest_of(self.blocks_of(slot)) == self.digest(slot)

    def add_slot(self, slot: int) -> None:
        """Makes every later `Match` cover `slot`."""
        self._make_room(slot, 0)

    def _make_room(self, slot: int, num_more: int) -> None:
        if not 0 <= slot < MAX_WORKERS:
            raise ValueError(f"Worker slot {slot} is not below {MAX_WORKERS}.")
        self.num_slots = max(self.num_slots, slot + 1)
        self._table = table.with_room(self._table, self._counts.item(NUM_KEYS) + num_more)
        self._bitmaps = holders.with_room(self._bitmaps, num_more, self.num_slots)
        if self._scratch.shape[1] != self._bitmaps.shape[1]:
            self._scratch = np.empty((3, *self._bitmaps.shape[1:]), np.int64)
        while 2 * len(self._evicted) < self._counts.item(NUM_KEYS):
            self._evicted = self._evicted.repeat(2)  # What was at i is looked for at 2i or 2i + 1.

    def _warm_up(self) -> None:
        hashes = np.arange(2 * len(self._table), dtype=np.uint64).reshape(-1, 2)  # makes it grow
        self.apply(0, CacheEvents.of(hashes, DEVICE_STORED))
        self.promise(0, hashes, 1)
        self.match(hashes)
        self.drop(0)
        self.num_slots = 0
        self.clear()


def keys_of(hashes: Hashes) -> Longs:
    """One type for the compiled loops, whatever the strides and flags of `hashes`."""
    if hashes.flags.carray and hashes.ndim == 2:
        return hashes.view(np.int64)
    return np.array(hashes, np.uint64, order="C").view(np.int64).reshape(-1, 2)

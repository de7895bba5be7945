"""The prefix index's compiled loops. Keys are block hashes as int64 [blocks, 2].

A large index is far bigger than the CPU's caches, and each key lands somewhere else in it. So every
loop asks for the memory of a later key while it works on this one.
"""

from typing import NamedTuple

from numba.cpython.unsafe.numbers import trailing_zeros

from warmfleet.cache.events import DEVICE, HOST
from warmfleet.cache.memory import prefetch
from warmfleet.controller import holders
from warmfleet.controller.table import MIXER, VALUE, find, home, inlined, internal, put
from warmfleet.core.arrays import Bytes, Longs
from warmfleet.core.jit import compiled
from warmfleet.wire.placement import NOBODY

PENDING = 2  # the tier of a block that a placed request is going to write

# The columns of `totals`, which is [workers, 2].
NUM_ENTRIES = 0
DIGEST = 1
# The items of `IndexArrays.counts`: how many keys its two hash tables have.
NUM_KEYS = 0
NUM_PENDING = 1

_AHEAD = 16  # how many keys ahead a loop prefetches
_NEAR_BLOCKS = 16  # after a stored prefix, in which an evicted block is looked for first
_WORKER_BITS = 12
_COUNT_BITS = 24
_COUNT_MASK = 2**_COUNT_BITS - 1


class IndexArrays(NamedTuple):
    """Holds an index as compiled code sees it, until it next grows."""

    table: Longs  # a hash table from a block to its set of holders
    bitmaps: Longs  # of the sets that are not inline
    # A hash table from a worker and a pending block to `serial << _COUNT_BITS | count`: the first
    # flight that was going to write it there, and how many are.
    pending: Longs
    evicted: Longs  # fingerprints of evicted blocks, each with its worker in the low bits
    counts: Longs
    scratch: Longs  # three bitmaps
    span: int  # these four are the model's `CacheGroups`
    has_full: bool
    has_tails: bool
    is_recurrent: bool


class Sighting(NamedTuple):
    """Holds the fields of a `Match` that are about the whole fleet."""

    num_seen: int
    evicted_by: int  # or NOBODY
    num_matched: int


@inlined
def prefetch_bucket(table: Longs, first: int, second: int) -> None:
    """Asks the CPU for the memory that a search for this key will read."""
    offset = 3 * home(first, second, len(table))
    prefetch(table, offset)
    prefetch(table, offset + 8)  # A probe, or a deletion, often runs on into the next cache lines.
    prefetch(table, offset + 16)


@inlined
def _fingerprint(second: int) -> int:
    """Returns a mark of an evicted block, which is never 0 and has its low bits clear."""
    return (second << 1 | 1) << _WORKER_BITS


@inlined
def _growth(before: int, after: int) -> int:
    """Returns by how many keys a table grows when one key's value changes."""
    if before == 0:
        return 0 if after == 0 else 1
    return -1 if after == 0 else 0


@inlined
def _salt_of(worker: int) -> int:
    """Returns what a block's first word is mixed with, to make its key in `pending`."""
    return (worker + 1) * MIXER


@compiled(_nrt=False)
def apply_events(
    table: Longs,
    bitmaps: Longs,
    evicted: Longs,
    totals: Longs,
    worker: int,
    keys: Longs,
    kinds: Bytes,
) -> int:
    """Applies a worker's events, and returns by how many keys the table grew."""
    growth = 0
    for i in range(-_AHEAD, len(keys)):
        later = i + _AHEAD
        if later < len(keys):
            prefetch_bucket(table, keys[later, 0], keys[later, 1])
            if kinds[later] & 1:
                prefetch(evicted, home(keys[later, 0], keys[later, 1], len(evicted)))
        if i < 0:
            continue
        tier = kinds[i] >> 1
        is_removal = kinds[i] & 1
        if tier > HOST:
            continue
        first = keys[i, 0]
        second = keys[i, 1]
        bucket = find(table, first, second)
        before = table[bucket, VALUE]
        if is_removal:
            after = holders.removed(before, bitmaps, worker, tier)
        else:
            after = holders.added(before, bitmaps, worker, tier)
        if after == before:
            continue
        put(table, bucket, first, second, after)
        growth += _growth(before, after)
        sign = -1 if is_removal else 1
        totals[worker, NUM_ENTRIES] += sign
        totals[worker, DIGEST] += sign * first * (2 * tier + 1)  # as in `events.digest_of`
        if is_removal:
            evicted[home(first, second, len(evicted))] = _fingerprint(second) | worker
    return growth


@compiled(_nrt=False)
def list_blocks(table: Longs, bitmaps: Longs, worker: int, keys: Longs, kinds: Bytes) -> int:
    """Scans for a worker's entries, writes as many as fit as stored events, and counts them all."""
    count = 0
    for bucket in range(len(table)):
        if not holders.may_involve(table[bucket, VALUE], worker):
            continue
        for tier in range(HOST + 1):
            if holders.contains(table[bucket, VALUE], bitmaps, worker, tier):
                if count < len(keys):
                    keys[count, 0] = table[bucket, 0]
                    keys[count, 1] = table[bucket, 1]
                    kinds[count] = 2 * tier
                count += 1
    return count


@compiled(_nrt=False)
def change_pending(index: IndexArrays, worker: int, keys: Longs, serial: int, sign: int) -> None:
    """Counts one flight more, or with a `sign` of -1 one less, for each block on a worker."""
    table = index.table
    bitmaps = index.bitmaps
    pending = index.pending
    salt = _salt_of(worker)
    for i in range(-_AHEAD, len(keys)):
        later = i + _AHEAD
        if later < len(keys):
            prefetch_bucket(table, keys[later, 0], keys[later, 1])
            prefetch_bucket(pending, keys[later, 0] ^ salt, keys[later, 1])
        if i < 0:
            continue
        first = keys[i, 0]
        second = keys[i, 1]
        bucket = find(pending, first ^ salt, second)
        entry = pending[bucket, VALUE]
        if entry != 0 and (entry + sign) & _COUNT_MASK:
            pending[bucket, VALUE] += sign
            continue
        # This is the block's first flight or its last, so its holders change too.
        is_first = entry == 0
        put(pending, bucket, first ^ salt, second, (serial << _COUNT_BITS) | 1 if is_first else 0)
        index.counts[NUM_PENDING] += sign
        bucket = find(table, first, second)
        before = table[bucket, VALUE]
        if is_first:
            after = holders.added(before, bitmaps, worker, PENDING)
        else:
            after = holders.removed(before, bitmaps, worker, PENDING)
        put(table, bucket, first, second, after)
        index.counts[NUM_KEYS] += _growth(before, after)


@internal
def first_serial(pending: Longs, worker: int, key: Longs) -> int:
    """Returns the serial number of the flight that made a block pending on a worker, or 0."""
    bucket = find(pending, key[0] ^ _salt_of(worker), key[1])
    return int(pending[bucket, VALUE] >> _COUNT_BITS)


@compiled(_nrt=False)
def look_up(index: IndexArrays, keys: Longs, tail_keys: Longs, runs: Longs) -> Sighting:
    """Matches a prompt against all workers, and writes a `Match`'s three lengths to `runs[0]`.

    `runs` is [3, tiers, workers], and the rest of it is room to work in. `tail_keys` names each
    block's entry in the tail groups, if the model has any.
    """
    table = index.table
    bitmaps = index.bitmaps
    scratch = index.scratch
    lengths = runs[0]
    for tier in range(holders.NUM_TIERS):
        for worker in range(lengths.shape[1]):
            lengths[tier, worker] = 0
    longest = _match(table, bitmaps, keys, scratch, lengths)

    # Full attention loses a prefix from its end, so its next blocks are the last to be forgotten.
    # If none of them is known, the rest is new too.
    near = keys[: longest + _NEAR_BLOCKS if index.has_full else len(keys)]
    num_seen, evicted_by = _last_seen(table, bitmaps, index.evicted, near, scratch, longest)
    if num_seen > longest and len(near) < len(keys):
        num_seen, evicted_by = _last_seen(table, bitmaps, index.evicted, keys, scratch, longest)
    if not index.has_tails:
        return Sighting(num_seen, evicted_by, 0)

    # With tail groups, what full attention holds is only a limit on the usable prefix.
    for tier in range(holders.NUM_TIERS):
        for worker in range(lengths.shape[1]):
            if index.is_recurrent:  # A prompt in flight leaves windows all along, but few states.
                longest = max(longest, lengths[tier, worker])
            runs[2, tier, worker] = lengths[tier, worker] if index.has_full else len(keys)
            runs[0, tier, worker] = 0
            runs[1, tier, worker] = 0
    _match_tails(table, bitmaps, keys, tail_keys, index.span, scratch, runs)
    return Sighting(num_seen, evicted_by, longest)


@internal
def _match(table: Longs, bitmaps: Longs, keys: Longs, scratch: Longs, lengths: Longs) -> int:
    """Sets `lengths[t, worker]`, zero so far, to the leading keys that it holds in tiers 0 to t.

    The workers still in the running are a bitmap, so a step costs the same for one as for all.
    Returns the longest prefix that a worker has stored.
    """
    # The bitmaps of `scratch`.
    block = 0  # who holds this block
    running = 1  # who has held all blocks so far
    longest = 0
    previous = 0
    # One step past the end, with no holders, ends the prefixes of those who hold everything.
    for i in range(-_AHEAD, len(keys) + 1):
        later = i + _AHEAD
        if later < len(keys):
            prefetch_bucket(table, keys[later, 0], keys[later, 1])
        if i < 0:
            continue
        value = table[find(table, keys[i, 0], keys[i, 1]), VALUE] if i < len(keys) else 0
        if i and holders.are_equal(value, previous, bitmaps):  # as nearly always
            continue
        previous = value
        holders.expand(value, bitmaps, scratch, block)
        anyone = 0
        for word in range(scratch.shape[1]):
            held = 0  # in this tier or an earlier one
            for tier in range(holders.NUM_TIERS):
                held |= scratch[block, word, tier]
                before = scratch[running, word, tier] if i else held
                scratch[running, word, tier] = before & held
                anyone |= before & held
                ended = before & ~held
                if ended and tier == HOST:
                    longest = i
                while ended:
                    lengths[tier, 64 * word + trailing_zeros(ended)] = i
                    ended &= ended - 1  # clears the lowest bit
        if not anyone:
            break
    return longest


@internal
def _match_tails(
    table: Longs,
    bitmaps: Longs,
    keys: Longs,
    tail_keys: Longs,
    span: int,
    scratch: Longs,
    runs: Longs,
) -> None:
    """Finds each worker's longest prefix whose last `span` blocks have their tail entries.

    It writes them to `runs[0]`, which is zero so far, and looks no further than `runs[2]`. A
    pending block counts as having its entry, since the request that writes it will leave one.
    """
    # The bitmaps of `scratch`.
    tail = 0  # who holds this block's tail entry
    key = 1  # who holds the block itself
    running = 2  # who held the tail entry before this one
    lengths = runs[0]
    starts = runs[1]  # where each worker's present run of entries began
    limits = runs[2]
    for i in range(-_AHEAD, len(keys) + 1):
        if i + _AHEAD < len(keys):
            prefetch_bucket(table, tail_keys[i + _AHEAD, 0], tail_keys[i + _AHEAD, 1])
        if i < 0:
            continue
        for number, names in ((tail, tail_keys), (key, keys)):
            value = table[find(table, names[i, 0], names[i, 1]), VALUE] if i < len(keys) else 0
            holders.expand(value, bitmaps, scratch, number)
        for word in range(scratch.shape[1]):
            held = 0
            for tier in range(holders.NUM_TIERS):
                held |= scratch[key if tier == PENDING else tail, word, tier]
                before = scratch[running, word, tier] if i else 0
                changed = held ^ before  # the workers whose run begins or ends here
                scratch[running, word, tier] = held
                while changed:
                    worker = 64 * word + trailing_zeros(changed)
                    end = min(i, limits[tier, worker])
                    if (held >> (worker & 63)) & 1:
                        starts[tier, worker] = i
                    elif end - starts[tier, worker] >= min(end, span):
                        lengths[tier, worker] = end
                    changed &= changed - 1


@internal
def _last_seen(
    table: Longs, bitmaps: Longs, evicted: Longs, keys: Longs, scratch: Longs, at_least: int
) -> tuple[int, int]:
    """Returns how many blocks lead up to the last that is stored or evicted, and who evicted it.

    A block was only ever stored after all that come before it. So the search goes backwards, and
    holes in the memory of evictions do no harm.
    """
    for i in range(len(keys) - 1 + _AHEAD, at_least - 1, -1):
        later = i - _AHEAD
        if later >= at_least:
            prefetch_bucket(table, keys[later, 0], keys[later, 1])
            prefetch(evicted, home(keys[later, 0], keys[later, 1], len(evicted)))
        if i >= len(keys):
            continue
        first = keys[i, 0]
        second = keys[i, 1]
        # If the fingerprints are equal, only the worker is left.
        worker = evicted[home(first, second, len(evicted))] ^ _fingerprint(second)
        if worker >> _WORKER_BITS == 0:
            return i + 1, worker
        value = table[find(table, first, second), VALUE]
        if value:
            holders.expand(value, bitmaps, scratch, 0)
            for word in range(scratch.shape[1]):
                if scratch[0, word, DEVICE] | scratch[0, word, HOST]:
                    return i + 1, NOBODY
    return at_least, NOBODY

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

PROMISED = 2  # the tier of a block that a placed request is going to write
NUM_ENTRIES, DIGEST = 0, 1  # columns of `totals`, which has a row for each worker
NUM_KEYS, NUM_PROMISES = 0, 1  # of `IndexArrays.counts`

_AHEAD = 16
_LAST_EVICTED = 16
_WORKER_BITS = 12
_COUNT_BITS = 24  # A promise's value is `ticket << _COUNT_BITS | count`.
_COUNT = 2**_COUNT_BITS - 1


class IndexArrays(NamedTuple):
    """An index as compiled code sees it, until it next grows."""

    table: Longs
    bitmaps: Longs
    promises: Longs
    evicted: Longs
    counts: Longs
    scratch: Longs  # three bitmaps
    span: int  # these four are the model's `CacheGroups`
    has_full: bool
    has_lanes: bool
    is_recurrent: bool


@inlined
def prefetch_row(table: Longs, first: int, second: int) -> None:
    offset = 3 * home(first, second, len(table))
    prefetch(table, offset)
    prefetch(table, offset + 8)  # A probe, or a deletion, often runs on into the next cache lines.
    prefetch(table, offset + 16)


@inlined
def _fingerprint(second: int) -> int:
    """Never 0, and with its low bits clear for the worker that evicted the block."""
    return (second << 1 | 1) << _WORKER_BITS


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
    """Returns by how many keys the table grew. An event that changes nothing is ignored."""
    growth = 0
    for i in range(-_AHEAD, len(keys)):
        later = i + _AHEAD
        if later < len(keys):
            prefetch_row(table, keys[later, 0], keys[later, 1])
            if kinds[later] & 1:
                prefetch(evicted, home(keys[later, 0], keys[later, 1], len(evicted)))
        if i < 0 or kinds[i] >> 1 > HOST:
            continue
        first, second, tier, is_removal = keys[i, 0], keys[i, 1], kinds[i] >> 1, kinds[i] & 1
        row = find(table, first, second)
        before = table[row, VALUE]
        if is_removal:
            after, sign = holders.removed(before, bitmaps, worker, tier), -1
        else:
            after, sign = holders.added(before, bitmaps, worker, tier), 1
        if after != before:
            put(table, row, first, second, after)
            growth += (before == 0) - (after == 0)
            totals[worker, NUM_ENTRIES] += sign
            totals[worker, DIGEST] += sign * first * (2 * tier + 1)
            if is_removal:
                evicted[home(first, second, len(evicted))] = _fingerprint(second) | worker
    return growth


@compiled(_nrt=False)
def list_blocks(table: Longs, bitmaps: Longs, worker: int, keys: Longs, kinds: Bytes) -> int:
    """Scans for a worker's entries, writes as many as fit as stored events, and counts them all."""
    count = 0
    for row in range(len(table)):
        if not holders.may_involve(table[row, VALUE], worker):
            continue
        for tier in range(HOST + 1):
            if holders.contains(table[row, VALUE], bitmaps, worker, tier):
                if count < len(keys):
                    keys[count, 0], keys[count, 1] = table[row, 0], table[row, 1]
                    kinds[count] = 2 * tier
                count += 1
    return count


@compiled(_nrt=False)
def change_promises(index: IndexArrays, worker: int, keys: Longs, ticket: int, sign: int) -> None:
    """Counts one promise more or less for each key."""
    table, bitmaps, promises, salt = (
        index.table,
        index.bitmaps,
        index.promises,
        (worker + 1) * MIXER,
    )
    for i in range(-_AHEAD, len(keys)):
        later = i + _AHEAD
        if later < len(keys):
            prefetch_row(table, keys[later, 0], keys[later, 1])
            prefetch_row(promises, keys[later, 0] ^ salt, keys[later, 1])
        if i < 0:
            continue
        first, second = keys[i, 0], keys[i, 1]
        row = find(promises, first ^ salt, second)
        promise = promises[row, VALUE]
        if promise != 0 and (promise + sign) & _COUNT:
            promises[row, VALUE] += sign
            continue
        put(promises, row, first ^ salt, second, 0 if promise else ticket << _COUNT_BITS | 1)
        index.counts[NUM_PROMISES] += sign
        row = find(table, first, second)
        before = table[row, VALUE]
        if promise:
            after = holders.removed(before, bitmaps, worker, PROMISED)
        else:
            after = holders.added(before, bitmaps, worker, PROMISED)
        put(table, row, first, second, after)
        index.counts[NUM_KEYS] += (before == 0) - (after == 0)


@internal
def ticket_of(promises: Longs, worker: int, key: Longs) -> int:
    """Under which a worker was first promised a key, or 0."""
    return int(
        promises[find(promises, key[0] ^ (worker + 1) * MIXER, key[1]), VALUE] >> _COUNT_BITS
    )


@compiled(_nrt=False)
def look_up(index: IndexArrays, keys: Longs, lanes: Longs, runs: Longs) -> tuple[int, int, int]:
    """Writes a `Match`'s lengths to `runs[0]`, and returns its other fields, with -1 for None.

    `runs` is [3, tiers, workers].
    """
    table, bitmaps, scratch, lengths = index.table, index.bitmaps, index.scratch, runs[0]
    for tier in range(holders.NUM_TIERS):
        for worker in range(lengths.shape[1]):
            lengths[tier, worker] = 0
    longest = _match(table, bitmaps, keys, scratch, lengths)
    # Full attention loses a prefix from its end, so its next blocks are the last to be forgotten.
    # If none of them is known, the rest is new too.
    near = keys[: longest + _LAST_EVICTED if index.has_full else len(keys)]
    num_seen, evicted_by = _last_seen(table, bitmaps, index.evicted, near, scratch, longest)
    if num_seen > longest and len(near) < len(keys):
        num_seen, evicted_by = _last_seen(table, bitmaps, index.evicted, keys, scratch, longest)
    if not index.has_lanes:
        return num_seen, evicted_by, 0
    for tier in range(holders.NUM_TIERS):
        for worker in range(lengths.shape[1]):
            if index.is_recurrent:  # A prompt in flight leaves windows all along, but few states.
                longest = max(longest, lengths[tier, worker])
            runs[2, tier, worker] = lengths[tier, worker] if index.has_full else len(keys)
            runs[0, tier, worker] = runs[1, tier, worker] = 0
    _match_lanes(table, bitmaps, keys, lanes, index.span, scratch, runs)
    return num_seen, evicted_by, longest


@internal
def _match(table: Longs, bitmaps: Longs, keys: Longs, scratch: Longs, lengths: Longs) -> int:
    """Sets `lengths[t, worker]`, zero so far, to the leading keys that it holds in tiers 0 to t.

    The workers still in the running are a bitmap, so a step costs the same for one as for all.
    Returns the longest prefix that a worker has stored.
    """
    block, running = 0, 1  # the two bitmaps of `scratch`
    longest = previous = 0
    for i in range(-_AHEAD, len(keys) + 1):
        later = i + _AHEAD
        if later < len(keys):
            prefetch_row(table, keys[later, 0], keys[later, 1])
        if i < 0:
            continue
        value = table[find(table, keys[i, 0], keys[i, 1]), VALUE] if i < len(keys) else 0
        if i and holders.are_equal(value, previous, bitmaps):  # as nearly always
            continue
        previous = value
        holders.expand(value, bitmaps, scratch, block)
        anyone = 0
        for word in range(scratch.shape[1]):
            held = 0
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
                    ended &= ended - 1
        if not anyone:
            break
    return longest


@internal
def _match_lanes(
    table: Longs, bitmaps: Longs, keys: Longs, lanes: Longs, span: int, scratch: Longs, runs: Longs
) -> None:
    """`runs` is [3, tiers, workers]: zeros that become the longest prefix whose last `span` blocks
    have their `lanes`, room to work in, and the longest to consider. A promised key will have them.
    """
    lane, key, running = 0, 1, 2  # the bitmaps of `scratch`
    lengths, starts, limits = runs[0], runs[1], runs[2]
    for i in range(-_AHEAD, len(keys) + 1):
        if i + _AHEAD < len(keys):
            prefetch_row(table, lanes[i + _AHEAD, 0], lanes[i + _AHEAD, 1])
        if i < 0:
            continue
        for number, names in ((lane, lanes), (key, keys)):
            value = table[find(table, names[i, 0], names[i, 1]), VALUE] if i < len(keys) else 0
            holders.expand(value, bitmaps, scratch, number)
        for word in range(scratch.shape[1]):
            held = 0
            for tier in range(holders.NUM_TIERS):
                held |= scratch[key if tier == PROMISED else lane, word, tier]
                changed = held ^ (scratch[running, word, tier] if i else 0)
                scratch[running, word, tier] = held
                while changed:
                    worker = 64 * word + trailing_zeros(changed)
                    end = min(i, limits[tier, worker])
                    if held >> (worker & 63) & 1:
                        starts[tier, worker] = i
                    elif end - starts[tier, worker] >= min(end, span):
                        lengths[tier, worker] = end
                    changed &= changed - 1


@internal
def _last_seen(
    table: Longs, bitmaps: Longs, evicted: Longs, keys: Longs, scratch: Longs, at_least: int
) -> tuple[int, int]:
    """Leading keys up to the last that is stored or remembered, and who evicted that, or -1.

    A block was only ever stored after all that come before it, so the memory may have holes.
    """
    for i in range(len(keys) - 1 + _AHEAD, at_least - 1, -1):
        later = i - _AHEAD
        if later >= at_least:
            prefetch_row(table, keys[later, 0], keys[later, 1])
            prefetch(evicted, home(keys[later, 0], keys[later, 1], len(evicted)))
        if i >= len(keys):
            continue
        first, second = keys[i, 0], keys[i, 1]
        worker = evicted[home(first, second, len(evicted))] ^ _fingerprint(second)
        if worker >> _WORKER_BITS == 0:
            return i + 1, worker
        value = table[find(table, first, second), VALUE]
        if value:
            holders.expand(value, bitmaps, scratch, 0)
            for word in range(scratch.shape[1]):
                if scratch[0, word, DEVICE] | scratch[0, word, HOST]:
                    return i + 1, -1
    return at_least, -1

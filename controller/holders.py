"""The set of (worker, tier) pairs that hold one block, packed into an integer.

A set has one of three forms:

    0           It is empty.
    positive    It is *inline*, as for most blocks: up to five codes of 12 bits, each of which is
                `4 * worker + tier + 1`. Worker 0 in tier 0 and worker 2 in tier 1 make 0x00A001.
    negative    It is `-(number << 16 | size)`, and has a bit for each pair in `bitmaps[number]`.

`bitmaps` is [sets, workers / 64, tiers]. Bitmap 0 holds no set. It keeps the count of bitmaps ever
taken, and the head of the list of free ones, which link through their first word.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from warmfleet.controller.table import inlined
from warmfleet.core.arrays import Longs
from warmfleet.core.options import MAX_WORKERS

NUM_TIERS = 3

_MAX_INLINE = 5
_CODE_BITS = 12
_CODE_MASK = 2**_CODE_BITS - 1
_SIZE_MASK = 0xFFFF
# The items of bitmap 0.
_NUM_TAKEN = 0
_FIRST_FREE = 1

assert 4 * (MAX_WORKERS - 1) + NUM_TIERS <= _CODE_MASK


def new_bitmaps() -> Longs:
    """Returns bitmaps with room for no set yet."""
    return np.zeros((1, 1, NUM_TIERS), np.int64)


def with_room(bitmaps: Longs, num_more: int, num_workers: int) -> Longs:
    """Returns `bitmaps`, or a larger copy, with room for `num_more` sets over `num_workers`."""
    length, width, _ = bitmaps.shape
    used = int(bitmaps[0, 0, _NUM_TAKEN]) + 1
    if used + num_more <= length and num_workers <= 64 * width:
        return bitmaps
    if used + num_more > length:
        length = max(used + num_more, length * 3 // 2)
    larger = np.zeros((length, max(width, -(-num_workers // 64)), NUM_TIERS), np.int64)
    larger[:used, :width] = bitmaps[:used]
    return larger


def sole_workers(sets: Longs) -> Longs:
    """Returns the worker of each set that has only one, in however many tiers."""
    shifts = np.arange(0, _MAX_INLINE * _CODE_BITS, _CODE_BITS)
    codes = (sets[sets > 0, None] >> shifts) & _CODE_MASK  # [inline sets, 5]; 0 where unused
    workers = (codes - 1) >> 2
    is_first_worker = (workers == workers[:, :1]) | (codes == 0)
    sole: Longs = workers[is_first_worker.all(1), 0]
    return sole


@inlined
def contains(holders: int, bitmaps: Longs, worker: int, tier: int) -> bool:
    """Says whether a worker holds the block in that tier."""
    if holders < 0:
        word = bitmaps[_number_of(holders), worker >> 6, tier]
        return bool((word >> (worker & 63)) & 1)
    return holders >> _shift_of(holders, worker, tier) != 0


@inlined
def are_equal(first: int, second: int, bitmaps: Longs) -> bool:
    """Says whether two sets are equal. It misses inline sets that differ only in their order."""
    if first >= 0 or second >= 0:
        return first == second
    first_number = _number_of(first)
    second_number = _number_of(second)
    differences = 0
    for word in range(bitmaps.shape[1]):
        for tier in range(NUM_TIERS):
            differences |= bitmaps[first_number, word, tier] ^ bitmaps[second_number, word, tier]
    return differences == 0


@inlined
def may_involve(holders: int, worker: int) -> bool:
    """Returns False only if `worker` is not in the set. It has no branch, so scans are fast."""
    found = holders < 0
    for shift in range(0, _MAX_INLINE * _CODE_BITS, _CODE_BITS):
        code = ((holders >> shift) - 1) & _CODE_MASK
        found |= (code >> 2) == worker
    return found


@inlined
def added(holders: int, bitmaps: Longs, worker: int, tier: int) -> int:
    """Returns the set with one more holder, or `holders` itself if that was in it."""
    if contains(holders, bitmaps, worker, tier):
        return holders
    if holders >= 0:
        shift = _shift_of(holders, worker, tier)
        if shift < _MAX_INLINE * _CODE_BITS:
            return holders | _code(worker, tier) << shift
        holders = _to_bitmap(holders, bitmaps)
    bitmaps[_number_of(holders), worker >> 6, tier] |= 1 << (worker & 63)
    return holders - 1  # The size is in the low bits of a negative number.


@inlined
def removed(holders: int, bitmaps: Longs, worker: int, tier: int) -> int:
    """Returns the set without one holder, or `holders` itself if that was not in it."""
    if not contains(holders, bitmaps, worker, tier):
        return holders
    if holders > 0:
        shift = _shift_of(holders, worker, tier)
        lower_codes = holders & ((1 << shift) - 1)
        higher_codes = holders >> (shift + _CODE_BITS)
        return lower_codes | (higher_codes << shift)
    number = _number_of(holders)
    size = (-holders & _SIZE_MASK) - 1
    bitmaps[number, worker >> 6, tier] ^= 1 << (worker & 63)
    return holders + 1 if size > _MAX_INLINE else _to_inline(number, bitmaps)


@inlined
def expand(holders: int, bitmaps: Longs, into: Longs, number: int) -> None:
    """Writes a set of any form as bitmap `number` of `into`."""
    for word in range(into.shape[1]):
        for tier in range(NUM_TIERS):
            bits = bitmaps[_number_of(holders), word, tier] if holders < 0 else 0
            into[number, word, tier] = bits
    while holders > 0:
        code = (holders & _CODE_MASK) - 1
        worker = code >> 2
        into[number, worker >> 6, code & 3] |= 1 << (worker & 63)
        holders >>= _CODE_BITS


@inlined
def _number_of(holders: int) -> int:
    """Returns which bitmap a set that is not inline has."""
    return -holders >> 16


@inlined
def _code(worker: int, tier: int) -> int:
    return 4 * worker + tier + 1


@inlined
def _shift_of(holders: int, worker: int, tier: int) -> int:
    """Returns the bit at which a holder's code is in an inline set, or else where the set ends."""
    shift = 0
    while holders >> shift and (holders >> shift) & _CODE_MASK != _code(worker, tier):
        shift += _CODE_BITS
    return shift


@inlined
def _to_bitmap(holders: int, bitmaps: Longs) -> int:
    """Moves a full inline set to a free bitmap, and returns it in that form."""
    number: int = bitmaps[0, 0, _FIRST_FREE]
    if number:
        bitmaps[0, 0, _FIRST_FREE] = bitmaps[number, 0, 0]
    else:
        bitmaps[0, 0, _NUM_TAKEN] += 1
        number = bitmaps[0, 0, _NUM_TAKEN]
    expand(holders, bitmaps, bitmaps, number)
    return -(number << 16 | _MAX_INLINE)


@inlined
def _to_inline(number: int, bitmaps: Longs) -> int:
    """Returns a bitmap's set in the inline form, and frees the bitmap."""
    holders = 0
    for word in range(bitmaps.shape[1]):
        for tier in range(NUM_TIERS):
            bits = bitmaps[number, word, tier]
            while bits:
                worker = 64 * word + trailing_zeros(bits)
                holders = (holders << _CODE_BITS) | _code(worker, tier)
                bits &= bits - 1  # clears the lowest bit
    bitmaps[number, 0, 0] = bitmaps[0, 0, _FIRST_FREE]
    bitmaps[0, 0, _FIRST_FREE] = number
    return holders

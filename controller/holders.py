"""The set of (worker, tier) pairs that hold one block, packed into an integer.

Most blocks have few holders: up to five codes of 12 bits sit in a positive integer, and 0 is the
empty set. A larger set is `-(number << 16 | size)`, where `number` names one of `bitmaps`
[number, worker // 64, tier]. Bitmap 0 holds no set: it keeps the count of bitmaps ever taken and
the head of the list of free ones, which link through their first word.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from warmfleet.controller.table import inlined
from warmfleet.core.arrays import Longs
from warmfleet.core.options import MAX_WORKERS

NUM_TIERS = 3

_MAX_INLINE = 5
_BITS = 12
_CODE = 2**_BITS - 1
_SIZE = 0xFFFF
_NUM_TAKEN, _FIRST_FREE = 0, 1

assert 4 * (MAX_WORKERS - 1) + NUM_TIERS <= _CODE


def new_bitmaps() -> Longs:
    return np.zeros((1, 1, NUM_TIERS), np.int64)


def with_room(bitmaps: Longs, num_more: int, num_workers: int) -> Longs:
    """`bitmaps`, or a larger copy, with room for `num_more` sets over `num_workers`."""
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
    """The worker of each set that has only one, in however many tiers."""
    codes = sets[sets > 0, None] >> np.arange(0, _MAX_INLINE * _BITS, _BITS) & _CODE
    workers = (codes - 1) >> 2
    sole: Longs = workers[((workers == workers[:, :1]) | (codes == 0)).all(1), 0]
    return sole


@inlined
def contains(holders: int, bitmaps: Longs, worker: int, tier: int) -> bool:
    if holders < 0:
        return bool(bitmaps[-holders >> 16, worker >> 6, tier] >> (worker & 63) & 1)
    return holders >> _shift_of(holders, worker, tier) != 0


@inlined
def are_equal(first: int, second: int, bitmaps: Longs) -> bool:
    """It may miss two small sets that differ only in their order."""
    if first >= 0 or second >= 0:
        return first == second
    differences = 0
    for word in range(bitmaps.shape[1]):
        for tier in range(NUM_TIERS):
            differences |= bitmaps[-first >> 16, word, tier] ^ bitmaps[-second >> 16, word, tier]
    return differences == 0


@inlined
def may_involve(holders: int, worker: int) -> bool:
    """False only if `worker` is not in the set. It has no branch, for scans."""
    found = holders < 0
    for shift in range(0, _MAX_INLINE * _BITS, _BITS):
        found |= ((holders >> shift) - 1 & _CODE) >> 2 == worker
    return found


@inlined
def added(holders: int, bitmaps: Longs, worker: int, tier: int) -> int:
    """The set with one more holder; `holders` itself if it was there."""
    if contains(holders, bitmaps, worker, tier):
        return holders
    if holders >= 0:
        shift = _shift_of(holders, worker, tier)
        if shift < _MAX_INLINE * _BITS:
            return holders | _code(worker, tier) << shift
        holders = _to_bitmap(holders, bitmaps)
    bitmaps[-holders >> 16, worker >> 6, tier] |= 1 << (worker & 63)
    return holders - 1


@inlined
def removed(holders: int, bitmaps: Longs, worker: int, tier: int) -> int:
    """The set without one holder; `holders` itself if it was not there."""
    if not contains(holders, bitmaps, worker, tier):
        return holders
    if holders > 0:
        shift = _shift_of(holders, worker, tier)
        return holders & ((1 << shift) - 1) | holders >> (shift + _BITS) << shift
    number, size = -holders >> 16, (-holders & _SIZE) - 1
    bitmaps[number, worker >> 6, tier] ^= 1 << (worker & 63)
    return holders + 1 if size > _MAX_INLINE else _to_inline(number, bitmaps)


@inlined
def expand(holders: int, bitmaps: Longs, into: Longs, number: int) -> None:
    """Writes the set as bitmap `number` of `into`."""
    for word in range(into.shape[1]):
        for tier in range(NUM_TIERS):
            into[number, word, tier] = bitmaps[-holders >> 16, word, tier] if holders < 0 else 0
    while holders > 0:
        code = (holders & _CODE) - 1
        into[number, code >> 8, code & 3] |= 1 << (code >> 2 & 63)
        holders >>= _BITS


@inlined
def _code(worker: int, tier: int) -> int:
    return 4 * worker + tier + 1


@inlined
def _shift_of(holders: int, worker: int, tier: int) -> int:
    """Where a holder's code is in a small set, or else where the set ends."""
    shift = 0
    while holders >> shift and (holders >> shift) & _CODE != _code(worker, tier):
        shift += _BITS
    return shift


@inlined
def _to_bitmap(holders: int, bitmaps: Longs) -> int:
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
    holders = 0
    for word in range(bitmaps.shape[1]):
        for tier in range(NUM_TIERS):
            bits = bitmaps[number, word, tier]
            while bits:
                holders = holders << _BITS | _code(64 * word + trailing_zeros(bits), tier)
                bits &= bits - 1
    bitmaps[number, 0, 0] = bitmaps[0, 0, _FIRST_FREE]
    bitmaps[0, 0, _FIRST_FREE] = number
    return holders

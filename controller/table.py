"""A hash table from 128-bit keys to non-zero integers, for compiled loops.

A table is an int64 array [buckets, 3]. A bucket has the `first` and `second` word of a key, and its
value, where 0 marks an empty bucket. Probing is linear. Deleting shifts later keys back, so there
are no tombstones and a table never needs cleaning.
"""

from collections.abc import Callable
from typing import cast

import numpy as np

from warmfleet.core.arrays import Longs
from warmfleet.core.jit import compiled

VALUE = 2  # the column of a bucket that holds its value
MIXER = 0x2545F4914F6CDD1D  # odd, so multiplying by it loses no bits

_MAX_LOAD = 0.7
_GROWTH = 1.5  # With doubling, a table that has just grown would take 69 bytes a key.

# These loops allocate nothing, so they can do without numba's reference counts.
inlined = compiled(_nrt=False, forceinline=True)
# For a function that only compiled code calls, and that divides by no zero.
internal = compiled(_nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# Wraps an argument that is a constant or unsigned, for which numba would compile the callee again.
as_long = cast(Callable[[int], int], np.int64)


def new_table(num_buckets: int = 1024) -> Longs:
    """Returns an empty table."""
    return np.zeros((num_buckets, 3), np.int64)


def has_room(table: Longs, num_keys: int) -> bool:
    """Says whether the table stays fast with so many keys in all."""
    return num_keys <= _MAX_LOAD * len(table)


def with_room(table: Longs, num_keys: int) -> Longs:
    """Returns `table`, or a larger copy of it, with room for `num_keys` in all."""
    if has_room(table, num_keys):
        return table
    larger = new_table(int(max(_GROWTH * len(table), num_keys / _MAX_LOAD + 1)))
    _copy_keys(table, larger)
    return larger


@inlined
def home(first: int, second: int, num_buckets: int) -> int:
    """Returns the bucket at which the search for a key starts.

    Keys keep one order at every size of table, so growing reads and writes memory in sequence.
    """
    mixed = (first ^ (second >> 7)) * MIXER
    fraction = (mixed >> 32) & 0xFFFFFFFF  # of the table, in units of 2**-32
    return (fraction * num_buckets) >> 32


@inlined
def find(table: Longs, first: int, second: int) -> int:
    """Returns the bucket of a key or, if the key is absent, the empty bucket where it belongs."""
    bucket = home(first, second, len(table))
    while table[bucket, VALUE] != 0 and (table[bucket, 0] != first or table[bucket, 1] != second):
        bucket = bucket + 1 if bucket + 1 < len(table) else 0
    return bucket


@inlined
def put(table: Longs, bucket: int, first: int, second: int, value: int) -> None:
    """Writes a key to the bucket that `find` gave for it. A value of 0 deletes the key."""
    if value != 0:
        table[bucket, 0] = first
        table[bucket, 1] = second
        table[bucket, VALUE] = value
        return
    # `bucket` is a hole, at which a search would stop too early. So a later key that has probed
    # past the hole moves into it, and leaves a hole in turn, up to the next empty bucket.
    num_buckets = len(table)
    later = bucket
    gap = 0  # from the hole to `later`
    while True:
        later = later + 1 if later + 1 < num_buckets else 0
        gap += 1
        if table[later, VALUE] == 0:
            break
        displacement = later - home(table[later, 0], table[later, 1], num_buckets)
        if displacement < 0:
            displacement += num_buckets
        if displacement >= gap:
            for column in range(3):
                table[bucket, column] = table[later, column]
            bucket = later
            gap = 0
    table[bucket, VALUE] = 0


@compiled(_nrt=False)
def _copy_keys(source: Longs, target: Longs) -> None:
    for bucket in range(len(source)):
        first = source[bucket, 0]
        second = source[bucket, 1]
        value = source[bucket, VALUE]
        if value != 0:
            put(target, find(target, first, second), first, second, value)

"""A hash table from 128-bit keys to non-zero integers, for compiled loops.

A table is an int64 array of rows (key, key, value), probed linearly; a value of 0 marks an empty
row. Deleting shifts later rows back, so there are no tombstones and a table never needs cleaning.
"""

from collections.abc import Callable
from typing import cast

import numpy as np

from warmfleet.core.arrays import Longs
from warmfleet.core.jit import compiled

VALUE = 2
MIXER = 0x2545F4914F6CDD1D

_MAX_LOAD = 0.7
_GROWTH = 1.5  # With doubling, a table that has just grown would take 69 bytes a key.

# These loops allocate nothing, so they can do without numba's reference counts.
inlined = compiled(_nrt=False, forceinline=True)
# For a function that only compiled code calls, and that divides by no zero.
internal = compiled(_nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# For an argument. Numba would compile the function again for a constant, or an unsigned value.
as_long = cast(Callable[[int], int], np.int64)


def new_table(num_rows: int = 1024) -> Longs:
    return np.zeros((num_rows, 3), np.int64)


def has_room(table: Longs, num_keys: int) -> bool:
    return num_keys <= _MAX_LOAD * len(table)


def with_room(table: Longs, num_keys: int) -> Longs:
    """`table`, or a larger copy of it, that can hold `num_keys` in all."""
    if has_room(table, num_keys):
        return table
    larger = new_table(int(max(_GROWTH * len(table), num_keys / _MAX_LOAD + 1)))
    _copy_rows(table, larger)
    return larger


@inlined
def home(first: int, second: int, num_rows: int) -> int:
    """Keeps keys in one order at every size, so that growing reads and writes in sequence."""
    return (((((first ^ (second >> 7)) * MIXER) >> 32) & 0xFFFFFFFF) * num_rows) >> 32


@inlined
def find(table: Longs, first: int, second: int) -> int:
    """The row of a key. If the key is absent, the empty row where it belongs."""
    row = home(first, second, len(table))
    while table[row, VALUE] != 0 and (table[row, 0] != first or table[row, 1] != second):
        row = row + 1 if row + 1 < len(table) else 0
    return row


@inlined
def put(table: Longs, row: int, first: int, second: int, value: int) -> None:
    """Sets the row that `find` gave. A value of 0 deletes the key."""
    if value != 0:
        table[row, 0], table[row, 1], table[row, VALUE] = first, second, value
        return
    num_rows, later, gap = len(table), row, 0
    while True:
        later = later + 1 if later + 1 < num_rows else 0
        gap += 1
        if table[later, VALUE] == 0:
            break
        displacement = later - home(table[later, 0], table[later, 1], num_rows)
        if (displacement if displacement >= 0 else displacement + num_rows) >= gap:
            for column in range(3):
                table[row, column] = table[later, column]
            row, gap = later, 0
    table[row, VALUE] = 0


@compiled(_nrt=False)
def _copy_rows(source: Longs, target: Longs) -> None:
    for row in range(len(source)):
        first, second, value = source[row, 0], source[row, 1], source[row, VALUE]
        if value != 0:
            put(target, find(target, first, second), first, second, value)

"""Remembers which blocks are on which disk, as far as workers have said.

A disk holds far more than the pools do, and other fleets may change it. So this is no exact copy,
but a table of fixed size in which a block's mark overwrites whatever was there. A prefix is written
whole and deleted from its end, so its last known block stands for all before it, and a lost mark
costs one block. A wrong mark costs a recomputation, since a worker looks for itself.
"""

from typing import NamedTuple

import numpy as np

from warmfleet.cache.events import DISK_REMOVED, DISK_STORED
from warmfleet.cache.memory import prefetch
from warmfleet.controller.table import home, inlined, internal
from warmfleet.core.arrays import Bytes, Longs
from warmfleet.core.jit import compiled

NUM_MARKS = 2**22  # 32 MiB, of which a fleet with no disk touches nothing
NO_DISK = 0

_TAG_BITS = 20
_TAG_MASK = 2**_TAG_BITS - 1
_AHEAD = 16  # how many keys ahead a loop prefetches


class DiskPrefix(NamedTuple):
    """Names the longest prefix of a prompt that some disk has."""

    num_blocks: int
    tag: int  # of the disk that it was last written to or seen on


def new_marks() -> Longs:
    """Returns a table that knows of no block."""
    return np.zeros(NUM_MARKS, np.int64)


def tag_of(disk_id: int) -> int:
    """Returns the short form of a worker's `disk_id`, which fits beside a block's fingerprint."""
    return 1 + disk_id % _TAG_MASK if disk_id else NO_DISK


@inlined
def _fingerprint(second: int) -> int:
    return second << _TAG_BITS


@compiled(_nrt=False)
def apply_events(marks: Longs, tag: int, keys: Longs, kinds: Bytes) -> None:
    """Applies those of a worker's events that are about its disk."""
    for i in range(min(len(keys), len(kinds))):
        place = home(keys[i, 0], keys[i, 1], len(marks))
        mark = _fingerprint(keys[i, 1]) | tag
        if kinds[i] == DISK_STORED:
            marks[place] = mark
        elif kinds[i] == DISK_REMOVED and marks[place] == mark:
            marks[place] = 0


@internal
def look_up(marks: Longs, keys: Longs) -> DiskPrefix:
    """Searches a prompt from its end for a block that is on a disk."""
    for i in range(len(keys) - 1 + _AHEAD, -1, -1):
        if i >= _AHEAD:
            prefetch(marks, home(keys[i - _AHEAD, 0], keys[i - _AHEAD, 1], len(marks)))
        if i >= len(keys):
            continue
        # If the fingerprints are equal, only the tag is left.
        tag = marks[home(keys[i, 0], keys[i, 1], len(marks))] ^ _fingerprint(keys[i, 1])
        if 0 < tag <= _TAG_MASK:
            return DiskPrefix(i + 1, tag)
    return DiskPrefix(0, NO_DISK)

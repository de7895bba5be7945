"""Tells a prefix that deserves a copy on many workers from one that should stay on one.

It counts the recent requests whose cached prefix ended at each block. For a system prompt these are
many. For a conversation it is one, since it grows at each turn. A prefix's *heat* is how many times
cheaper than usual placement takes a copy of it to be.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmfleet.controller.table import internal

MAX_PREFIXES = 2**14

_HALF_LIFE = 16  # of a count, in requests for each worker
_HOT = 2.0  # A prefix with so high a count keeps its bucket from one that collides with it.
_BUCKET = np.dtype(
    [
        ("word", "i8"),  # the first word of the prefix's last hash
        ("count", "f8"),
        ("half_lives", "f8"),  # how many had passed in all when `count` was written
    ]
)

Heat: TypeAlias = NDArray[Any]  # [MAX_PREFIXES + 1] of _BUCKET; the last counts all requests


def new_heat() -> Heat:
    """Returns a table in which every prefix is cold."""
    return np.zeros(MAX_PREFIXES + 1, _BUCKET)


@internal
def count(heat: Heat, word: int, share_of_pool: float, num_workers: int, weight: int) -> float:
    """Counts `weight` requests for the prefix whose last hash starts with `word`. Returns its heat.

    That is at most its share of the traffic over the share of a pool that it would take. So
    documents that just fit the fleet's pools are not copied, however often each is asked for.
    """
    total = heat[MAX_PREFIXES]
    elapsed = weight / (_HALF_LIFE * num_workers)
    total.half_lives += elapsed
    total["count"] = weight + total["count"] * 0.5**elapsed

    # A bucket's count fades only when it is read.
    bucket = heat[word % MAX_PREFIXES]
    recent: float = bucket["count"] * 0.5 ** (total.half_lives - bucket.half_lives)
    if not share_of_pool:
        return 1.0
    if bucket.word != word:
        if recent >= _HOT:
            return 1.0
        recent = 0.0
    recent += weight
    bucket.word = word
    bucket["count"] = recent
    bucket.half_lives = total.half_lives
    share_of_traffic: float = recent / max(1.0, total["count"])
    return max(1.0, min(recent * recent, share_of_traffic / share_of_pool))

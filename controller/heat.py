"""Tells a prefix that deserves a copy on many workers from one that should stay on one.

It counts the recent requests whose cached prefix ended at each block. For a system prompt these are
many. For a conversation it is one, since it grows at each turn.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmfleet.controller.table import internal

MAX_PREFIXES = 2**14

_HALF_LIFE = 16  # in requests for each worker
_HOT = 2.0  # A prefix with so high a count keeps its row from one that collides with it.
_ROW = np.dtype([("word", "i8"), ("count", "f8"), ("half_lives", "f8")])

Heat: TypeAlias = NDArray[Any]  # of _ROW: one for each prefix, and a last one for all requests


def new_heat() -> Heat:
    return np.zeros(MAX_PREFIXES + 1, _ROW)


@internal
def count(heat: Heat, word: int, share_of_pool: float, num_workers: int, weight: int) -> float:
    """Counts `weight` requests for the prefix whose last hash starts with `word`. Returns how many
    times cheaper than usual a copy of it is.

    That is at most its share of the traffic over the share of a pool that it would take. So
    documents that just fit the fleet's pools are not copied, however often each is asked for.
    """
    total, step = heat[MAX_PREFIXES], weight / (_HALF_LIFE * num_workers)
    total.half_lives += step
    total["count"] = weight + total["count"] * 0.5**step
    row = heat[word % MAX_PREFIXES]
    recent: float = row["count"] * 0.5 ** (total.half_lives - row.half_lives)
    if not share_of_pool or (row.word != word and recent >= _HOT):
        return 1.0
    recent = weight + recent * (row.word == word)
    row.word, row["count"], row.half_lives = word, recent, total.half_lives
    share_of_traffic: float = recent / max(1.0, total["count"])
    return max(1.0, min(recent * recent, share_of_traffic / share_of_pool))

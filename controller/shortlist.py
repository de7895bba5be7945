"""Picks the few workers of a large fleet whose costs are worth working out for one request.

They are those that hold most of its prompt, and a random sample. The best of a sample is nearly as
idle as the best of all.
"""

import numpy as np

from warmfleet.controller.table import internal
from warmfleet.core.arrays import Longs
from warmfleet.core.jit import compiled

MAX_COMPARED = 64  # Up to so many workers, all are on the list.
NUM_SAMPLED = 32
NUM_HOLDERS = 8  # of the longest prefix, and as many of shorter ones

_MULTIPLIER, _INCREMENT = 6364136223846793005, 1442695040888963407  # of Knuth's generator


@compiled(_nrt=False)
def draw(workers: Longs, held: Longs, favourite: int, seed: int, into: Longs) -> tuple[int, int]:
    """Lists some of `workers`, perhaps twice. Returns how many, and the one that holds the most.

    `held` is the prompt's leading blocks, by slot. `favourite` is listed if it is among `workers`.
    """
    count = len(workers)
    if count > MAX_COMPARED:
        count = _sample(workers, held, favourite, seed, into)
    else:
        for i in range(count):
            into[i] = workers[i]
    holder = -1
    for slot in into[:count]:
        if holder < 0 or held[slot] > held[holder]:
            holder = slot
    return count, holder


@internal
def _sample(workers: Longs, held: Longs, favourite: int, seed: int, into: Longs) -> int:
    state, start = seed * _MULTIPLIER, 0
    for i in range(NUM_SAMPLED):
        state = (state ^ state >> 29) * _MULTIPLIER + _INCREMENT
        start = ((state >> 32 & 0xFFFFFFFF) * len(workers)) >> 32
        into[i] = workers[start]
    count = NUM_SAMPLED
    common = longest = held[into[0]]
    for i in range(NUM_SAMPLED):
        common = min(common, held[into[i]])
    for slot in workers:
        longest = max(longest, held[np.uint64(slot)])
        if slot == favourite:
            into[count] = slot
            count += 1
    num_best = num_others = 0
    for i in range(start - len(workers), start if longest > common else -len(workers)):
        slot = workers[i]  # from a random start, so that many holders take turns
        if held[np.uint64(slot)] > common:
            is_best = held[slot] == longest
            if (num_best if is_best else num_others) < NUM_HOLDERS:
                into[count] = slot
                count += 1
                num_best += is_best
                num_others += not is_best
    return count

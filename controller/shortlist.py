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

# Knuth's linear congruential generator.
_MULTIPLIER = 6364136223846793005
_INCREMENT = 1442695040888963407


@compiled(_nrt=False)
def draw(workers: Longs, held: Longs, favourite: int, seed: int, into: Longs) -> tuple[int, int]:
    """Writes a shortlist of `workers` to `into`. Returns its length, and who on it holds the most.

    `held` has, by worker id, how many of the prompt's leading blocks each holds. `favourite` is
    listed if it is among `workers`. A worker may be listed twice.
    """
    count = len(workers)
    if count > MAX_COMPARED:
        count = _sample(workers, held, favourite, seed, into)
    else:
        for i in range(count):
            into[i] = workers[i]
    holder = -1
    for worker_id in into[:count]:
        if holder < 0 or held[worker_id] > held[holder]:
            holder = worker_id
    return count, holder


@internal
def _sample(workers: Longs, held: Longs, favourite: int, seed: int, into: Longs) -> int:
    """Lists a random sample, the favourite, and some who hold more than all of the sample does."""
    state = seed * _MULTIPLIER
    drawn = 0
    for i in range(NUM_SAMPLED):
        state = (state ^ state >> 29) * _MULTIPLIER + _INCREMENT
        drawn = ((state >> 32 & 0xFFFFFFFF) * len(workers)) >> 32
        into[i] = workers[drawn]
    count = NUM_SAMPLED

    # What the whole sample holds, such as a system prompt, is no reason to list a worker.
    common = held[into[0]]
    for i in range(NUM_SAMPLED):
        common = min(common, held[into[i]])
    longest = common
    for worker_id in workers:
        # An unsigned index spares numba its check for a negative one.
        longest = max(longest, held[np.uint64(worker_id)])
        if worker_id == favourite:
            into[count] = worker_id
            count += 1
    if longest == common:
        return count

    # Go once around the list from a random start, so that many holders take turns.
    num_best = 0
    num_others = 0
    for i in range(drawn - len(workers), drawn):
        worker_id = workers[i]
        num_held = held[np.uint64(worker_id)]
        if num_held == longest and num_best < NUM_HOLDERS:
            num_best += 1
        elif common < num_held < longest and num_others < NUM_HOLDERS:
            num_others += 1
        else:
            continue
        into[count] = worker_id
        count += 1
    return count

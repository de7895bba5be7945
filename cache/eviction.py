"""Sorts resting blocks by class and age, counts how many come back, and ranks them by worth."""

import numpy as np

from warmfleet.cache.layout import (
    EPOCH_S,
    MAX_EPOCH,
    NUM_AGE_BINS,
    NUM_COUNTS,
    SPARE,
    block_at,
    header_of,
)
from warmfleet.cache.memory import leading_zeros, leaf, operation
from warmfleet.cache.outlooks import AWAITED, NUM_ENDINGS, SHARED
from warmfleet.core.arrays import Longs


@leaf
def epoch_at(time_s: float) -> int:
    return int(min(time_s / EPOCH_S, MAX_EPOCH))


@leaf
def age_bin(epoch: int, now: int) -> int:
    """A bin for each of the last eight epochs, then four bins for each doubling of age.

    A bin holds an aligned range of epochs, so those who share a bin once share one for good.
    """
    shift = max(0, 61 - leading_zeros(now - epoch))
    shift += (now >> shift) - (epoch >> shift) >= 8
    return int(min(4 * shift + (now >> shift) - (epoch >> shift), NUM_AGE_BINS - 1))


@operation
def age_of(state: Longs, time_s: float) -> int:
    """The bin of what was last used then."""
    return age_bin(epoch_at(time_s), header_of(state).epoch)


@leaf
def first_class(outlook: int) -> int:
    """After an ending, each count of reuses is a class. Any other outlook is one class."""
    return outlook + (NUM_COUNTS - 1) * min(outlook, NUM_ENDINGS)


@leaf
def class_of(state: Longs, block_id: int) -> int:
    block = block_at(state, block_id)
    if block.sharing and block.outlook != AWAITED:
        return first_class(SHARED)
    return int(first_class(block.outlook) + block.reuses * (block.outlook < NUM_ENDINGS))


@leaf
def queue_of(state: Longs, block_class: int) -> int:
    return block_class if header_of(state).adaptive else 0


@leaf
def counts_alike(state: Longs, block_id: int, other_id: int) -> bool:
    """Whether two resting blocks are in the same statistics. Long runs are, and count as one."""
    block, other = block_at(state, block_id), block_at(state, other_id)
    return bool(
        (block.freed_s == other.freed_s)
        & (block.block_class == other.block_class)
        & (block.fate == other.fate)
    )


@leaf
def count_resting(state: Longs, block_id: int, change: int) -> None:
    header, block = header_of(state), block_at(state, block_id)
    if block.fate == SPARE:
        header.num_spare += change
    else:
        header.resting[age_bin(epoch_at(block.freed_s), header.epoch), block.block_class] += change


@leaf
def stop_waiting(state: Longs, block_class: int, epoch: int, count: int, reused: bool) -> None:
    """So many hashes, last used in `epoch`, were reused, or are no longer watched."""
    header = header_of(state)
    age = age_bin(epoch, header.epoch)
    header.waiting[age, block_class] -= count
    if reused:
        header.hits[age, block_class] += count
        header.exposure[age, block_class] += count / 2  # of the epoch that has begun


@leaf
def count_in(state: Longs, block_id: int, count: int) -> None:
    """So many blocks like this one have begun to rest."""
    if count:
        count_resting(state, block_id, count)
        header_of(state).waiting[0, block_at(state, block_id).block_class] += count


@leaf
def count_out(state: Longs, block_id: int, count: int, reused: bool) -> None:
    if count:
        block = block_at(state, block_id)
        count_resting(state, block_id, -count)
        stop_waiting(state, block.block_class, epoch_at(block.freed_s), count, reused)


@leaf
def worth_of(state: Longs, block_id: int) -> float:
    header, block = header_of(state), block_at(state, block_id)
    return float(header.worth[age_bin(epoch_at(block.freed_s), header.epoch), block.block_class])


@leaf
def is_older(state: Longs, block_id: int, other_id: int) -> bool:
    ticks = block_at(state, block_id).freed_tick - block_at(state, other_id).freed_tick
    return bool(np.int32(ticks) < 0)  # They wrap around.

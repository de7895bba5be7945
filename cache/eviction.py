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
from warmfleet.cache.memory import leading_zeros, leaf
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
def count_resting(state: Longs, block_id: int, change: int) -> None:
    header, block = header_of(state), block_at(state, block_id)
    if block.fate == SPARE:
        header.num_spare += change
    else:
        header.resting[age_bin(epoch_at(block.freed_s), header.epoch), block.block_class] += change


@leaf
def start_waiting(state: Longs, block_class: int) -> None:
    header_of(state).waiting[0, block_class] += 1


@leaf
def stop_waiting(state: Longs, block_class: int, epoch: int, reused: bool) -> None:
    """A hash last used in `epoch` was reused, or is no longer watched."""
    header = header_of(state)
    age = age_bin(epoch, header.epoch)
    header.waiting[age, block_class] -= 1
    if reused:
        header.hits[age, block_class] += 1
        header.exposure[age, block_class] += 0.5  # of the epoch that has begun


@leaf
def worth_of(state: Longs, block_id: int) -> float:
    header, block = header_of(state), block_at(state, block_id)
    return float(header.worth[age_bin(epoch_at(block.freed_s), header.epoch), block.block_class])


@leaf
def is_older(state: Longs, block_id: int, other_id: int) -> bool:
    ticks = block_at(state, block_id).freed_tick - block_at(state, other_id).freed_tick
    return bool(np.int32(ticks) < 0)  # They wrap around.

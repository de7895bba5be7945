"""Keeps the statistics that eviction learns from, and ranks blocks by what it has learned.

A written block that no sequence references is *unreferenced*. Its *class* is its reuse hint and how
often it has been reused, and its age is counted in *epochs* of half a second. Its hash *waits* from
then until it is reused, also after its eviction, for as long as the history remembers it. For each
class and age, the header counts how long hashes waited and how many were hit. `learning.py` turns
that into a *worth*: the hits to expect for each epoch that the block stays.
"""

import numpy as np

from warmfleet.cache import accounts, queues
from warmfleet.cache.layout import (
    EPOCH_S,
    MAX_EPOCH,
    NUM_AGE_BINS,
    NUM_CLASSES,
    NUM_COUNTS,
    SPARE,
    SPARE_QUEUE,
    block_at,
    header_of,
)
from warmfleet.cache.memory import leading_zeros, leaf, operation
from warmfleet.cache.reuse_hints import AWAITED, NUM_ENDINGS, SHARED
from warmfleet.core.arrays import Longs


@leaf
def epoch_at(time_s: float) -> int:
    """Returns the epoch that a time falls in."""
    return int(min(time_s / EPOCH_S, MAX_EPOCH))


@leaf
def age_bin(epoch: int, now: int) -> int:
    """Returns the bin of the age that something last used in `epoch` has now.

    There is a bin for each of the last eight epochs, then four bins for each doubling of age. A bin
    holds an aligned range of epochs, so those who share a bin once share one for good.
    """
    shift = max(0, 61 - leading_zeros(now - epoch))
    if (now >> shift) - (epoch >> shift) >= 8:
        shift += 1
    return int(min(4 * shift + (now >> shift) - (epoch >> shift), NUM_AGE_BINS - 1))


@operation
def age_of(state: Longs, time_s: float) -> int:
    """Returns the age bin of a block that was last used at `time_s`."""
    return age_bin(epoch_at(time_s), header_of(state).epoch)


@leaf
def first_class(reuse_hint: int) -> int:
    """Returns a reuse hint's first class.

    After an ending, each count of reuses is a class. Any other hint is one class.
    """
    return reuse_hint + (NUM_COUNTS - 1) * min(reuse_hint, NUM_ENDINGS)


@leaf
def class_of(state: Longs, block_id: int) -> int:
    """Returns the class that a block belongs in now."""
    block = block_at(state, block_id)
    if block.sharing and block.reuse_hint != AWAITED:
        return first_class(SHARED)
    reuses = block.reuses if block.reuse_hint < NUM_ENDINGS else 0
    return int(first_class(block.reuse_hint) + reuses)


@leaf
def queue_of(state: Longs, block_id: int) -> int:
    """Returns an unreferenced block's queue. Under LRU, all classes of an account share one."""
    block = block_at(state, block_id)
    if block.fate == SPARE:
        return SPARE_QUEUE
    first = accounts.account_of(state, block_id) * NUM_CLASSES
    return int(first + block.block_class if header_of(state).adaptive else first)


@leaf
def counts_alike(state: Longs, block_id: int, other_id: int) -> bool:
    """Returns whether two unreferenced blocks are in the same statistics.

    Long runs of blocks are, and are then counted in one go.
    """
    block = block_at(state, block_id)
    other = block_at(state, other_id)
    return bool(
        (block.freed_s == other.freed_s)
        & (block.block_class == other.block_class)
        & (block.fate == other.fate)
    )


@leaf
def count_unreferenced(state: Longs, block_id: int, change: int) -> None:
    """Adds `change` to the count of unreferenced blocks of this block's class and age."""
    header = header_of(state)
    block = block_at(state, block_id)
    if block.fate == SPARE:
        header.num_spare += change
    else:
        header.unreferenced[age_bin(epoch_at(block.freed_s), header.epoch), block.block_class] += (
            change
        )


@leaf
def stop_waiting(state: Longs, block_class: int, epoch: int, count: int, reused: bool) -> None:
    """Notes that `count` hashes, last used in `epoch`, were reused or are no longer watched."""
    header = header_of(state)
    age = age_bin(epoch, header.epoch)
    header.waiting[age, block_class] -= count
    if reused:
        header.hits[age, block_class] += count
        header.exposure[age, block_class] += count / 2  # of the epoch that has begun


@leaf
def count_in(state: Longs, block_id: int, count: int) -> None:
    """Notes that `count` blocks like this one have become unreferenced."""
    if count:
        count_unreferenced(state, block_id, count)
        header_of(state).waiting[0, block_at(state, block_id).block_class] += count


@leaf
def count_out(state: Longs, block_id: int, count: int, reused: bool) -> None:
    """Notes that `count` blocks like this one are no longer unreferenced."""
    if count:
        block = block_at(state, block_id)
        count_unreferenced(state, block_id, -count)
        stop_waiting(state, block.block_class, epoch_at(block.freed_s), count, reused)


@leaf
def worth_of(state: Longs, block_id: int) -> float:
    """Returns the learned worth of an unreferenced block's class and age."""
    header = header_of(state)
    block = block_at(state, block_id)
    return float(header.worth[age_bin(epoch_at(block.freed_s), header.epoch), block.block_class])


@leaf
def is_older(state: Longs, block_id: int, other_id: int) -> bool:
    """Returns whether a block was freed before another."""
    ticks = block_at(state, block_id).freed_tick - block_at(state, other_id).freed_tick
    return bool(np.int32(ticks) < 0)  # They wrap around.


@leaf
def _least_worth_of(state: Longs, at_cursors: bool, is_over_quota: bool) -> int:
    """Does `least_worth` for the accounts that are over their quotas, or for those that are not."""
    header = header_of(state)
    victim = -1
    least = np.inf
    for account in range(header.num_accounts):
        is_over = header.held[account] > header.quotas[account]
        if is_over != is_over_quota or not header.evictable[account]:
            continue
        first = account * NUM_CLASSES
        for queue in range(first, first + (NUM_CLASSES if header.adaptive else 1)):
            sentinel = block_at(state, -1 - queue)
            head = sentinel.next_twin if at_cursors else sentinel.newer
            if head < 0:
                continue
            worth = worth_of(state, head)
            if victim < 0 or worth < least or (worth == least and is_older(state, head, victim)):
                victim = head
                least = worth
    return victim


@leaf
def least_worth(state: Longs, at_cursors: bool) -> int:
    """Returns the least worth block at the classes' heads or cursors, or a negative number.

    An account within its quota loses a block only when those over their quotas have none to give.
    """
    victim = _least_worth_of(state, at_cursors, True)
    return victim if victim >= 0 else _least_worth_of(state, at_cursors, False)


@leaf
def ranks_alike(state: Longs, block_id: int, next_id: int) -> bool:
    """Returns whether the next block of a victim's queue goes with it.

    It does if it was freed in the same call, unless the account has just come down to its quota.
    """
    header = header_of(state)
    account = accounts.account_of(state, block_id)
    if next_id < 0 or header.held[account] == header.quotas[account]:
        return False
    return bool(block_at(state, block_id).freed_tick == block_at(state, next_id).freed_tick)


@leaf
def next_victim(state: Longs, last_id: int) -> int:
    """Returns the block to evict after `last_id`. A run that was freed together goes together."""
    if queues.oldest(state, SPARE_QUEUE) >= 0:
        return queues.oldest(state, SPARE_QUEUE)
    if last_id >= 0 and ranks_alike(state, last_id, block_at(state, last_id).newer):
        return int(block_at(state, last_id).newer)
    return least_worth(state, False)

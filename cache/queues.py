"""Keeps circular queues threaded through the blocks, each from its oldest block to its newest.

Queue `q` begins and ends at a sentinel, which is block `-1 - q`.
"""

from warmfleet.cache.layout import block_at
from warmfleet.cache.memory import leaf
from warmfleet.core.arrays import Longs


@leaf
def oldest(state: Longs, queue: int) -> int:
    """Returns the queue's head, or a negative number if it is empty."""
    return int(block_at(state, -1 - queue).newer)


@leaf
def _link(state: Longs, block_id: int, older: int, newer: int) -> None:
    block = block_at(state, block_id)
    block.older = older
    block.newer = newer
    block.queued = 1
    block_at(state, older).newer = block_id
    block_at(state, newer).older = block_id


@leaf
def push_oldest(state: Longs, queue: int, block_id: int) -> None:
    """Puts a block at the head, from where it is taken first."""
    _link(state, block_id, -1 - queue, block_at(state, -1 - queue).newer)


@leaf
def push_newest(state: Longs, queue: int, block_id: int) -> None:
    """Puts a block at the end."""
    _link(state, block_id, block_at(state, -1 - queue).older, -1 - queue)


@leaf
def insert_before(state: Longs, newer: int, block_id: int) -> None:
    """Puts a block just ahead of a queued one, or at the end if `newer` is the sentinel."""
    _link(state, block_id, block_at(state, newer).older, newer)


@leaf
def unlink(state: Longs, block_id: int) -> None:
    """Takes a block out of its queue. Its own links stay as they were."""
    block = block_at(state, block_id)
    block_at(state, block.older).newer = block.newer
    block_at(state, block.newer).older = block.older
    block.queued = 0

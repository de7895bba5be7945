"""Lays a pool's whole state out in one buffer, and gives compiled loops typed views of it.

numba charges for each argument of a call, which is most of what a one-block call costs. So the
buffer holds, in order: the header, a sentinel for each queue, the blocks, the hash table, the
history of evicted hashes, the undrained events, and the blocks' labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from warmfleet.cache.memory import aligned_zeros, first_record_reader, leaf, prefetch, record_reader
from warmfleet.cache.reuse_hints import NUM_ENDINGS, NUM_REUSE_HINTS
from warmfleet.core.arrays import Bytes, Hashes, Ints, Longs, Words

# A block's status.
BLANK = 0  # It has no hash.
PENDING = 1  # It is registered, and the step or copy that fills it has not ended.
WRITTEN = 2

NUM_COUNTS = 5  # reused 0, 1, 2, 3, or 4 and more times
NUM_CLASSES = NUM_REUSE_HINTS + NUM_ENDINGS * (NUM_COUNTS - 1)

# A label holds, from its lowest bits up: an account, an owner's number, and two flags.
ACCOUNT_BITS = 6
MAX_ACCOUNTS = 1 << ACCOUNT_BITS
ACCOUNT_MASK = MAX_ACCOUNTS - 1
MAX_OWNERS = 2**23
DISOWNED = MAX_ACCOUNTS * MAX_OWNERS  # Its owner was forgotten, so it is never registered.
PREFETCHED = 2 * DISOWNED  # It came back from a lower tier unasked, and has not been reused since.

# Class `c` of account `a` waits in queue `a * NUM_CLASSES + c`.
FREE_QUEUE = MAX_ACCOUNTS * NUM_CLASSES
SPARE_QUEUE = FREE_QUEUE + 1  # cached blocks that are evicted before those of any class
NUM_QUEUES = FREE_QUEUE + 2

# What becomes of a cached block when it is about to be evicted.
KEPT = 0  # It may be nominated for the host tier.
NOMINATED = 1  # It has been.
SPARE = 2  # It goes before all others, and is not worth a copy.

EPOCH_S = 0.5  # the least difference of age that eviction learns from
MAX_EPOCH = 2**32
NUM_AGE_BINS = 68  # The last starts at 32 hours.
MAX_AGE_BOUNDS = 15

BUCKETS_PER_BLOCK = 4
HISTORY_PER_BLOCK = 32
MIN_HISTORY = 2**18  # a small pool has turned over many times when a prefix comes back
HISTORY_WAYS = 8  # one cache line
MIN_EVENTS = 2048
MAX_BLOCKS = 2**28

BLOCK = np.dtype(
    [
        ("hash_low", "i8"),
        ("hash_high", "i8"),
        ("older", "i4"),  # neighbours in a queue
        ("newer", "i4"),
        ("next_twin", "i4"),  # neighbours in the ring of blocks with this hash
        ("previous_twin", "i4"),
        ("freed_s", "f8"),
        ("freed_tick", "i4"),  # orders the blocks of one instant
        ("last_holder", "i1"),  # the low bits of the tick at which a sequence last ended on it
        ("reuse_hint", "i1"),
        ("sharing", "i1"),  # it counts as shared for so many more reuses
        ("block_class", "i1"),  # while it is unreferenced
        ("refs", "i4"),
        ("pins", "i4"),
        ("ahead", "i4"),  # a guess at a block a few places newer in its queue, for prefetching
        ("status", "i1"),
        ("reuses", "i1"),
        ("queued", "i1"),
        ("fate", "i1"),
    ],
    align=True,
)
HEADER = np.dtype(
    [
        ("num_blocks", "i8"),
        ("num_free", "i8"),
        ("num_cached", "i8"),
        ("num_spare", "i8"),  # pinned ones included
        ("adaptive", "i8"),
        ("tier", "i8"),
        ("now_s", "f8"),
        ("epoch", "i8"),
        ("tick", "i8"),  # orders the calls of one instant
        ("num_new_blocks", "i8"),  # registered since eviction last learned
        ("num_new_sequences", "i8"),  # and ended
        ("runs", "f8"),  # the blocks of the sequences that ended
        ("squared_runs", "f8"),
        ("table_at", "i8"),  # offsets in words
        ("history_at", "i8"),
        ("events_at", "i8"),
        ("labels_at", "i8"),  # in labels
        ("num_table_buckets", "i8"),
        ("num_history_buckets", "i8"),
        ("max_events", "i8"),
        ("num_events", "i8"),  # goes past `max_events` when events are lost
        ("num_prefetch_hits", "i8"),
        ("num_accounts", "i8"),  # The others hold nothing.
        ("last_label", "i8"),  # of the last allocation
        ("held", "i8", MAX_ACCOUNTS),  # blocks that are not free
        ("evictable", "i8", MAX_ACCOUNTS),  # those that are written, and unreferenced
        ("quotas", "i8", MAX_ACCOUNTS),
        ("saved_held", "i8", MAX_ACCOUNTS),  # while `nominate` plays an allocation through
        ("num_age_bounds", "i8"),
        ("age_sum_s", "f8"),
        ("age_bounds_s", "f8", MAX_AGE_BOUNDS),
        ("age_counts", "i8", MAX_AGE_BOUNDS + 1),
        ("waiting", "i8", (NUM_AGE_BINS, NUM_CLASSES)),  # hashes that have not been reused yet
        ("unreferenced", "i8", (NUM_AGE_BINS, NUM_CLASSES)),  # those that are cached, and not spare
        ("hits", "f8", (NUM_AGE_BINS, NUM_CLASSES)),
        ("exposure", "f8", (NUM_AGE_BINS, NUM_CLASSES)),  # epochs that hashes waited
        ("worth", "f8", (NUM_AGE_BINS, NUM_CLASSES)),
        # The rest is where `learning` works.
        ("rates", "f8", (4, NUM_AGE_BINS)),  # hits for each epoch waited
        ("observed", "f8", NUM_AGE_BINS),
        ("expected", "f8", NUM_AGE_BINS),
        ("best_stays", "f8", NUM_AGE_BINS),
        ("best_ends", "i8", NUM_AGE_BINS),
    ],
    align=True,
)
assert BLOCK.itemsize == 64
BLOCKS_AT_BYTES = (-(-HEADER.itemsize // 64) + NUM_QUEUES) * 64

header_of = first_record_reader(HEADER)
block_at = record_reader(BLOCK, BLOCKS_AT_BYTES)  # queue `q`'s sentinel is block `-1 - q`
label_at = record_reader(np.dtype([("value", "i4")], align=True), 0)


@leaf
def prefetch_block(state: Longs, block_id: int) -> None:
    """Asks the CPU to load a block's record, which is one cache line."""
    prefetch(state, (BLOCKS_AT_BYTES + 64 * block_id) // 8)


def new_state(num_blocks: int, adaptive: bool, tier: int, age_bounds_s: Sequence[float]) -> Longs:
    """Returns a buffer with its header filled in. `ops.initialise` then links the blocks."""
    assert 0 < num_blocks <= MAX_BLOCKS and len(age_bounds_s) <= MAX_AGE_BOUNDS
    num_table_buckets = -(-num_blocks * BUCKETS_PER_BLOCK // 8) * 8
    num_history_buckets = max(num_blocks * HISTORY_PER_BLOCK, MIN_HISTORY) // HISTORY_WAYS
    max_events = max(num_blocks * 5 // 4, MIN_EVENTS)
    table_at = (BLOCKS_AT_BYTES + num_blocks * BLOCK.itemsize) // 8
    history_at = table_at + num_table_buckets
    events_at = history_at + num_history_buckets * HISTORY_WAYS
    labels_at = events_at + 2 * max_events + -(-max_events // 8)
    state = aligned_zeros(labels_at + -(-num_blocks // 2))

    header = _header_view(state)
    header["num_blocks"] = num_blocks
    header["adaptive"] = adaptive
    header["tier"] = tier
    header["table_at"] = table_at
    header["num_table_buckets"] = num_table_buckets
    header["history_at"] = history_at
    header["num_history_buckets"] = num_history_buckets
    header["events_at"] = events_at
    header["labels_at"] = 2 * labels_at
    header["max_events"] = max_events
    header["num_age_bounds"] = len(age_bounds_s)
    header["age_bounds_s"][: len(age_bounds_s)] = age_bounds_s
    return state


def _header_view(state: Longs) -> Any:
    return state.view(np.uint8)[: HEADER.itemsize].view(HEADER)[0]


@dataclass(frozen=True, slots=True)
class Views:
    """The parts of a state as NumPy arrays, for code that is not compiled."""

    header: Any
    sentinels: Any
    blocks: Any
    hashes: Hashes
    table: Words
    history: Words
    event_hashes: Hashes
    event_kinds: Bytes
    labels: Ints

    @staticmethod
    def of(state: Longs) -> "Views":
        """Returns views of a buffer that `new_state` has made."""
        header = _header_view(state)
        words = state.view(np.uint64)
        blocks = words[BLOCKS_AT_BYTES // 8 : header["table_at"]]
        sentinels = words[BLOCKS_AT_BYTES // 8 - 8 * NUM_QUEUES : BLOCKS_AT_BYTES // 8]
        kinds_at = header["events_at"] + 2 * header["max_events"]
        return Views(
            header=header,
            sentinels=sentinels.view(BLOCK)[::-1],
            blocks=blocks.view(BLOCK),
            hashes=blocks.reshape(-1, 8)[:, :2],
            table=words[header["table_at"] : header["history_at"]],
            history=words[header["history_at"] : header["events_at"]],
            event_hashes=words[header["events_at"] : kinds_at].reshape(-1, 2),
            event_kinds=words[kinds_at:].view(np.uint8)[: header["max_events"]],
            labels=words.view(np.int32)[header["labels_at"] :][: header["num_blocks"]],
        )

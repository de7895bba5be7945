"""Finds the blocks that hold a hash, and records when a hash comes and goes.

The table is open-addressed, at most a quarter full, and has one word for each distinct hash:
`tag << 32 | block id + 1`. A tag gives its home bucket, so that deleting can close the gap without
reading any block, and leaves no tombstone. Blocks with one hash are *twins*. They form a ring that
starts at the table's block, written ones first.
"""

from warmfleet.cache.layout import BLANK, PENDING, WRITTEN, block_at, header_of, prefetch_block
from warmfleet.cache.memory import byte_at, leaf, prefetch, word_at
from warmfleet.core.arrays import Longs

_LOW = 2**32 - 1
_ODD = 0x2545F4914F6CDD1D


@leaf
def mix(low: int, high: int) -> int:
    """Returns 64 well-mixed bits, also for hashes that are small counters, as a trace's are."""
    word = (low + high * _ODD) * _ODD
    return (word ^ (word >> 32 & _LOW)) * _ODD


@leaf
def _home(state: Longs, word: int) -> int:
    """Returns the bucket at which the search for a key, or for an entry's tag, begins."""
    header = header_of(state)
    home: int = header.table_at + ((word >> 32 & _LOW) * header.num_table_buckets >> 32)
    return home


@leaf
def _after(state: Longs, bucket: int) -> int:
    header = header_of(state)
    return bucket + 1 if bucket + 1 < header.history_at else int(header.table_at)


@leaf
def prefetch_home(state: Longs, low: int, high: int) -> None:
    """Asks the CPU to load a hash's home bucket."""
    prefetch(state, _home(state, mix(low, high)))


@leaf
def prefetch_holder(state: Longs, low: int, high: int) -> None:
    """Asks the CPU to load the block that `probe` will most likely read, with no branch."""
    key = mix(low, high)
    bucket = _home(state, key)
    first = word_at(state, bucket).value
    second = word_at(state, bucket + 1).value
    likely = first if first >> 32 == key >> 32 else second
    prefetch_block(state, (likely & _LOW) - 1)


@leaf
def probe(state: Longs, low: int, high: int) -> tuple[int, int]:
    """Returns the hash's bucket and first block, or the empty bucket where it would go and -1."""
    key = mix(low, high)
    bucket = _home(state, key)
    while word_at(state, bucket).value:
        entry = word_at(state, bucket).value
        if entry >> 32 == key >> 32:
            block_id = (entry & _LOW) - 1
            block = block_at(state, block_id)
            if block.hash_low == low and block.hash_high == high:
                return bucket, block_id
        bucket = _after(state, bucket)
    return bucket, -1


@leaf
def _point(state: Longs, bucket: int, block_id: int) -> None:
    """Makes a bucket name this block as the first of its hash."""
    block = block_at(state, block_id)
    tag = mix(block.hash_low, block.hash_high) & ~_LOW
    word_at(state, bucket).value = tag | (block_id + 1)


@leaf
def _close_gap(state: Longs, gap: int) -> None:
    """Empties a bucket, and moves later entries up so that every search still finds its own."""
    bucket = _after(state, gap)
    while word_at(state, bucket).value:
        entry = word_at(state, bucket).value
        home = _home(state, entry)
        # An entry stays if its home lies after the gap. The table wraps around at its end.
        stays = gap < home <= bucket if gap < bucket else home > gap or home <= bucket
        if not stays:
            word_at(state, gap).value = entry
            gap = bucket
        bucket = _after(state, bucket)
    word_at(state, gap).value = 0


@leaf
def _join_ring(state: Longs, block_id: int, first_id: int) -> None:
    """Puts a block into a ring of twins, just before `first_id`."""
    block = block_at(state, block_id)
    first = block_at(state, first_id)
    block.next_twin = first_id
    block.previous_twin = first.previous_twin
    block_at(state, first.previous_twin).next_twin = block_id
    first.previous_twin = block_id


@leaf
def _leave_ring(state: Longs, block_id: int) -> None:
    block = block_at(state, block_id)
    block_at(state, block.previous_twin).next_twin = block.next_twin
    block_at(state, block.next_twin).previous_twin = block.previous_twin


@leaf
def _record_event(state: Longs, block_id: int, removed: int) -> None:
    """Appends an event for a block's hash. Past `max_events`, it is only counted."""
    block = block_at(state, block_id)
    header = header_of(state)
    index = header.num_events
    header.num_events = index + 1
    if index < header.max_events:
        word_at(state, header.events_at + 2 * index).value = block.hash_low
        word_at(state, header.events_at + 2 * index + 1).value = block.hash_high
        kinds_at = 8 * (header.events_at + 2 * header.max_events)
        byte_at(state, kinds_at + index).value = 2 * header.tier + removed


@leaf
def written_twin(state: Longs, block_id: int) -> int:
    """Returns another written block with this written block's hash, or -1."""
    block = block_at(state, block_id)
    if block.next_twin == block_id:
        return -1
    if block_at(state, block.next_twin).status == WRITTEN:
        return int(block.next_twin)
    if block_at(state, block.previous_twin).status == WRITTEN:
        return int(block.previous_twin)
    return -1


@leaf
def set_pending(state: Longs, block_id: int, low: int, high: int) -> int:
    """Gives a blank block its hash. Returns the first block that already had it, or -1."""
    block = block_at(state, block_id)
    bucket, first_id = probe(state, low, high)
    block.hash_low = low
    block.hash_high = high
    block.status = PENDING
    if first_id < 0:
        block.next_twin = block.previous_twin = block_id
        _point(state, bucket, block_id)
    else:
        _join_ring(state, block_id, first_id)
    return first_id


@leaf
def set_written(state: Longs, block_id: int) -> None:
    """Marks a pending block as written, with an event unless a twin was written before."""
    block = block_at(state, block_id)
    is_news = True
    if block.next_twin != block_id:
        bucket, first_id = probe(state, block.hash_low, block.hash_high)
        if first_id != block_id:  # It moves to the front, so that lookups find a written block.
            is_news = block_at(state, first_id).status != WRITTEN
            _leave_ring(state, block_id)
            _join_ring(state, block_id, first_id)
            _point(state, bucket, block_id)
    block.status = WRITTEN
    if is_news:
        _record_event(state, block_id, 0)


@leaf
def forget(state: Longs, block_id: int) -> None:
    """Takes a pending or written block's hash away."""
    block = block_at(state, block_id)
    if block.status == WRITTEN and written_twin(state, block_id) < 0:
        _record_event(state, block_id, 1)
    bucket, first_id = probe(state, block.hash_low, block.hash_high)
    if block.next_twin == block_id:
        _close_gap(state, bucket)
    else:
        _leave_ring(state, block_id)
        if first_id == block_id:
            _point(state, bucket, block.next_twin)
    block.status = BLANK

"""Finds the blocks that hold a hash, and records when a hash comes and goes.

The table is open-addressed, at most a quarter full, and has one word for each distinct hash:
`tag << 32 | block id + 1`. A tag gives its home slot, so that deleting can close the gap without
reading any block, and leaves no tombstone. Blocks with one hash form a ring that starts at the
table's block, written ones first.
"""

from warmfleet.cache.layout import BLANK, PROMISED, WRITTEN, block_at, header_of, prefetch_block
from warmfleet.cache.memory import byte_at, leaf, prefetch, word_at
from warmfleet.core.arrays import Longs

_LOW = 2**32 - 1
_ODD = 0x2545F4914F6CDD1D


@leaf
def mix(low: int, high: int) -> int:
    """64 well-mixed bits, also for hashes that are small counters, as a trace's are."""
    word = (low + high * _ODD) * _ODD
    return (word ^ (word >> 32 & _LOW)) * _ODD


@leaf
def _home(state: Longs, word: int) -> int:
    header = header_of(state)
    home: int = header.table_at + ((word >> 32 & _LOW) * header.num_slots >> 32)
    return home


@leaf
def _after(state: Longs, slot: int) -> int:
    header = header_of(state)
    return slot + 1 if slot + 1 < header.history_at else int(header.table_at)


@leaf
def prefetch_slot(state: Longs, low: int, high: int) -> None:
    prefetch(state, _home(state, mix(low, high)))


@leaf
def prefetch_holder(state: Longs, low: int, high: int) -> None:
    """The block that `probe` will most likely read. It has no branch to mispredict."""
    key = mix(low, high)
    slot = _home(state, key)
    first, second = word_at(state, slot).value, word_at(state, slot + 1).value
    prefetch_block(state, ((first if first >> 32 == key >> 32 else second) & _LOW) - 1)


@leaf
def probe(state: Longs, low: int, high: int) -> tuple[int, int]:
    """The hash's slot and first block, or the empty slot where it would go and -1."""
    key = mix(low, high)
    slot = _home(state, key)
    while word_at(state, slot).value:
        entry = word_at(state, slot).value
        if entry >> 32 == key >> 32:
            block_id = (entry & _LOW) - 1
            block = block_at(state, block_id)
            if block.hash_low == low and block.hash_high == high:
                return slot, block_id
        slot = _after(state, slot)
    return slot, -1


@leaf
def _point(state: Longs, slot: int, block_id: int) -> None:
    block = block_at(state, block_id)
    word_at(state, slot).value = mix(block.hash_low, block.hash_high) & ~_LOW | block_id + 1


@leaf
def _close_gap(state: Longs, gap: int) -> None:
    slot = _after(state, gap)
    while word_at(state, slot).value:
        entry = word_at(state, slot).value
        home = _home(state, entry)
        if not (gap < home <= slot if gap < slot else home > gap or home <= slot):
            word_at(state, gap).value = entry
            gap = slot
        slot = _after(state, slot)
    word_at(state, gap).value = 0


@leaf
def _join_ring(state: Longs, block_id: int, first_id: int) -> None:
    block, first = block_at(state, block_id), block_at(state, first_id)
    block.next_twin, block.previous_twin = first_id, first.previous_twin
    block_at(state, first.previous_twin).next_twin = block_id
    first.previous_twin = block_id


@leaf
def _leave_ring(state: Longs, block_id: int) -> None:
    block = block_at(state, block_id)
    block_at(state, block.previous_twin).next_twin = block.next_twin
    block_at(state, block.next_twin).previous_twin = block.previous_twin


@leaf
def _record_event(state: Longs, block_id: int, removed: int) -> None:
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
    """Another written block with this written block's hash, or -1."""
    block = block_at(state, block_id)
    if block.next_twin == block_id:
        return -1
    if block_at(state, block.next_twin).status == WRITTEN:
        return int(block.next_twin)
    if block_at(state, block.previous_twin).status == WRITTEN:
        return int(block.previous_twin)
    return -1


@leaf
def promise(state: Longs, block_id: int, low: int, high: int) -> int:
    """Gives a blank block its hash. Returns the first block that already had it, or -1."""
    block = block_at(state, block_id)
    slot, first_id = probe(state, low, high)
    block.hash_low, block.hash_high, block.status = low, high, PROMISED
    if first_id < 0:
        block.next_twin = block.previous_twin = block_id
        _point(state, slot, block_id)
    else:
        _join_ring(state, block_id, first_id)
    return first_id


@leaf
def keep_promise(state: Longs, block_id: int) -> None:
    block = block_at(state, block_id)
    is_news = True
    if block.next_twin != block_id:
        slot, first_id = probe(state, block.hash_low, block.hash_high)
        if first_id != block_id:
            is_news = block_at(state, first_id).status != WRITTEN
            _leave_ring(state, block_id)
            _join_ring(state, block_id, first_id)
            _point(state, slot, block_id)
    block.status = WRITTEN
    if is_news:
        _record_event(state, block_id, 0)


@leaf
def forget(state: Longs, block_id: int) -> None:
    """Takes a promised or written block's hash away."""
    block = block_at(state, block_id)
    if block.status == WRITTEN and written_twin(state, block_id) < 0:
        _record_event(state, block_id, 1)
    slot, first_id = probe(state, block.hash_low, block.hash_high)
    if block.next_twin == block_id:
        _close_gap(state, slot)
    else:
        _leave_ring(state, block_id)
        if first_id == block_id:
            _point(state, slot, block.next_twin)
    block.status = BLANK

"""The pool's operations as compiled loops over its state. `BlockPool` documents each."""

import numpy as np

from warmfleet.cache import accounts, eviction, history, queues, table
from warmfleet.cache.layout import (
    BLANK,
    DISOWNED,
    EPOCH_S,
    FREE_QUEUE,
    KEPT,
    MAX_ACCOUNTS,
    NOMINATED,
    NUM_AGE_BINS,
    NUM_CLASSES,
    NUM_COUNTS,
    NUM_QUEUES,
    PENDING,
    PREFETCHED,
    SPARE,
    WRITTEN,
    block_at,
    header_of,
    prefetch_block,
)
from warmfleet.cache.memory import BlockIdsOut, HashesOut, leaf, operation, word_at
from warmfleet.cache.reuse_hints import AWAITED, NUM_ENDINGS, SHARED, UNFINISHED, UNWANTED
from warmfleet.core.arrays import BlockIds, Hashes, Longs

_AHEAD = 8  # blocks between a prefetch and its use
_SHARED_FOR = 4  # reuses in a row by one conversation, after which a block is its own
_LOOKUP_RUN = 64  # hashes whose cache misses overlap
_LONG_AGO_TICKS = 2**29
_STEPS_PER_PREFETCHED = 64  # along a queue, to find a block's place by its age


@leaf
def _id_at(state: Longs, block_ids: BlockIds, index: int) -> int:
    """Returns one of the ids, checked, since nothing else keeps it inside the buffer."""
    block_id = int(block_ids[index])
    assert 0 <= block_id < header_of(state).num_blocks, "no such block"
    return block_id


@leaf
def _hash(hashes: Hashes, index: int) -> tuple[int, int]:
    return int(np.int64(hashes[index, 0])), int(np.int64(hashes[index, 1]))


@leaf
def _is_cached(state: Longs, block_id: int) -> bool:
    block = block_at(state, block_id)
    return bool(block.refs == 0 and block.pins == 0 and block.status == WRITTEN)


@leaf
def _make_free(state: Longs, block_id: int) -> None:
    queues.push_oldest(state, FREE_QUEUE, block_id)
    header_of(state).num_free += 1
    header_of(state).held[accounts.account_of(state, block_id)] -= 1


@leaf
def _count_evictable(state: Longs, block_id: int, change: int) -> None:
    header_of(state).evictable[accounts.account_of(state, block_id)] += change


@leaf
def _enqueue(state: Longs, block_id: int, spare: bool) -> None:
    """Dates and classifies a block that has lost its last reference, and queues it for eviction."""
    header = header_of(state)
    block = block_at(state, block_id)
    block.freed_tick = header.tick
    block.freed_s = header.now_s
    block.fate = SPARE if spare else KEPT
    block.block_class = eviction.class_of(state, block_id)
    queues.push_newest(state, eviction.queue_of(state, block_id), block_id)
    _count_evictable(state, block_id, 1)


@leaf
def _make_unreferenced(state: Longs, block_id: int, spare: bool) -> None:
    """Queues one written block for eviction, and counts it in."""
    _enqueue(state, block_id, spare)
    eviction.count_in(state, block_id, 1)
    if block_at(state, block_id).pins == 0:
        header_of(state).num_cached += 1


@leaf
def _take_unreferenced(state: Longs, block_id: int, reused: bool) -> None:
    """Takes one unreferenced block out of its queue, and counts it out."""
    block = block_at(state, block_id)
    if block.queued:
        queues.unlink(state, block_id)
    eviction.count_out(state, block_id, 1, reused)
    _count_evictable(state, block_id, -1)
    if block.pins == 0:
        header_of(state).num_cached -= 1


@leaf
def _one_more(reuses: int) -> int:
    return min(reuses + 1, NUM_COUNTS - 1)


@leaf
def _close_entry(state: Longs, entry: int, reused: bool) -> None:
    """Updates the statistics for an entry that has left the history. 0 stands for none."""
    if entry and history.class_of(entry) != history.FOREIGN:
        eviction.stop_waiting(state, history.class_of(entry), history.epoch_of(entry), 1, reused)


@leaf
def _evict(state: Longs, block_id: int) -> None:
    """Takes a victim's hash away, and remembers it in the history unless a twin has it."""
    block = block_at(state, block_id)
    epoch = eviction.epoch_at(block.freed_s)
    has_twin = block.next_twin != block_id
    table.forget(state, block_id)
    if has_twin:
        eviction.stop_waiting(state, block.block_class, epoch, 1, False)
    else:
        dropped = history.remember(
            state, block.hash_low, block.hash_high, block.block_class, block.reuses, epoch
        )
        _close_entry(state, dropped, False)


@leaf
def _count_evicted(state: Longs, block_id: int, count: int) -> None:
    """Counts `count` evictions of blocks like this one, by their age."""
    header = header_of(state)
    eviction.count_unreferenced(state, block_id, -count)
    age_s = header.now_s - block_at(state, block_id).freed_s
    bucket = 0
    while bucket < header.num_age_bounds and age_s > header.age_bounds_s[bucket]:
        bucket += 1
    header.age_counts[bucket] += count
    header.age_sum_s += count * age_s


@leaf
def _free_unusual(state: Longs, block_id: int, ending: int) -> None:
    """Frees a block that has lost its last reference, and is not written or has a twin."""
    block = block_at(state, block_id)
    spare = ending == UNWANTED
    if block.status == WRITTEN:
        twin_id = table.written_twin(state, block_id)
        if twin_id < 0:
            _make_unreferenced(state, block_id, spare)
            return
        # One written copy is enough. The twin stays, and takes over what is known of this one.
        twin = block_at(state, twin_id)
        if twin.refs == 0:
            _take_unreferenced(state, twin_id, False)
        twin.reuses = max(twin.reuses, block.reuses)
        if ending >= 0:
            twin.reuse_hint = ending
            twin.last_holder = block.last_holder
        if twin.refs == 0:
            _make_unreferenced(state, twin_id, spare and twin.fate == SPARE)
    if block.status != BLANK:
        table.forget(state, block_id)
    if block.pins == 0:
        _make_free(state, block_id)


@operation
def initialise(state: Longs) -> None:
    """Empties every queue, and makes every block free."""
    for queue in range(NUM_QUEUES):
        sentinel = block_at(state, -1 - queue)
        sentinel.older = sentinel.newer = -1 - queue
    accounts.charge(state, 0, header_of(state).num_blocks)
    for block_id in range(header_of(state).num_blocks - 1, -1, -1):
        _make_free(state, block_id)


@operation
def num_available(state: Longs) -> int:
    header = header_of(state)
    return int(header.num_free + header.num_cached)


@operation
def _take_blocks(state: Longs, out: BlockIdsOut) -> None:
    """Fills `out` with available blocks, which have been charged to their new accounts."""
    header = header_of(state)
    count = len(out)
    num_free = min(count, header.num_free)
    header.num_free -= num_free
    header.num_cached -= count - num_free
    # First take the blocks: free ones, then victims.
    taken = 0
    block_id = -1
    while taken < count:
        if taken < num_free:
            block_id = queues.oldest(state, FREE_QUEUE)
        else:
            block_id = eviction.next_victim(state, block_id if taken > num_free else -1)
        block = block_at(state, block_id)
        prefetch_block(state, block.ahead)
        queues.unlink(state, block_id)
        if block.pins == 0:  # `unpin` puts a pinned one back at the head
            block.refs = 1
            if taken >= num_free:
                header.held[accounts.account_of(state, block_id)] -= 1
                _count_evictable(state, block_id, -1)
            out[taken] = block_id
            taken += 1
    # Then evict the victims' hashes, with the memory that this needs fetched a few blocks ahead.
    run_start = num_free
    for index in range(num_free - _AHEAD, count):
        if index + _AHEAD < count:
            block = block_at(state, out[index + _AHEAD])
            table.prefetch_home(state, block.hash_low, block.hash_high)
            history.prefetch_bucket(state, block.hash_low, block.hash_high)
        if index >= num_free:
            _evict(state, out[index])
            if index + 1 == count or not eviction.counts_alike(state, out[index], out[index + 1]):
                _count_evicted(state, out[index], index + 1 - run_start)
                run_start = index + 1


@operation
def allocate(state: Longs, out: BlockIdsOut, label: int) -> None:
    """Fills `out` with newly allocated blocks."""
    assert len(out) <= num_available(state), "too few blocks are available"
    accounts.charge(state, label, len(out))
    _take_blocks(state, out)
    for index in range(len(out)):
        accounts.set_label(state, out[index], label)


@operation
def allocate_each(state: Longs, out: BlockIdsOut, labels: BlockIds) -> None:
    assert len(labels) == len(out) <= num_available(state), "too few blocks are available"
    for index in range(len(out)):
        accounts.charge(state, labels[index], 1)
    _take_blocks(state, out)
    for index in range(len(out)):
        accounts.set_label(state, out[index], labels[index] & ~PREFETCHED)


@operation
def free(state: Longs, block_ids: BlockIds, ending: int) -> None:
    """Drops a reference to each block. `ending` may also be `UNCHANGED` or `UNWANTED`."""
    header = header_of(state)
    has_ended = ending >= 0
    spare = ending == UNWANTED
    header.tick += 1
    if has_ended:
        header.num_new_sequences += 1
        header.runs += len(block_ids)
        header.squared_runs += len(block_ids) ** 2
    tick = header.tick
    # Neighbouring blocks of one class form a run, which the statistics count in one go.
    run_id = 0
    run_class = -1
    run_length = 0
    num_cached = 0
    for index in range(len(block_ids) - 1, -1, -1):
        block_id = _id_at(state, block_ids, index)
        block = block_at(state, block_id)
        assert block.refs > 0, "the block has no reference"
        block.refs -= 1
        if has_ended:
            block.reuse_hint = ending
            block.last_holder = tick
        if block.refs:
            continue
        block.ahead = block_ids[max(index - _AHEAD, 0)]
        if block.status == WRITTEN and block.next_twin == block_id:
            _enqueue(state, block_id, spare)
            if block.pins == 0:
                num_cached += 1
            if block.block_class != run_class:
                eviction.count_in(state, run_id, run_length)
                run_id = block_id
                run_class = block.block_class
                run_length = 0
            run_length += 1
        else:
            _free_unusual(state, block_id, ending)
    eviction.count_in(state, run_id, run_length)
    header.num_cached += num_cached


@operation
def touch(state: Longs, block_ids: BlockIds, reuse: bool) -> None:
    if not len(block_ids):
        return
    # A block is shared if another sequence has ended on it since one did on the whole prefix.
    last = block_at(state, _id_at(state, block_ids, len(block_ids) - 1))
    shows_sharing = reuse and last.refs == 0
    holder = last.last_holder
    run_id = 0
    run_length = 0
    num_cached = 0
    for index in range(len(block_ids)):
        block_id = _id_at(state, block_ids, index)
        block = block_at(state, block_id)
        if block.refs == 0 and block.status == WRITTEN:
            if block.queued:
                queues.unlink(state, block_id)
            _count_evictable(state, block_id, -1)
            if reuse and accounts.has_flag(state, block_id, PREFETCHED):
                accounts.flip_flag(state, block_id, PREFETCHED)
                header_of(state).num_prefetch_hits += 1
            if block.pins == 0:
                num_cached += 1
            if not eviction.counts_alike(state, run_id, block_id):
                eviction.count_out(state, run_id, run_length, reuse)
                run_length = 0
            run_id = block_id
            run_length = run_length + 1
            if block.reuse_hint >= NUM_ENDINGS:  # The use that was hinted at has come.
                block.reuse_hint = UNFINISHED
        else:
            assert block.refs > 0 or block.pins > 0, "the block is free"
        block.refs += 1
        if reuse:
            block.reuses = _one_more(block.reuses)
        if shows_sharing:
            is_shared = block.last_holder != holder
            block.sharing = _SHARED_FOR if is_shared else max(0, block.sharing - 1)
    eviction.count_out(state, run_id, run_length, reuse)
    header_of(state).num_cached -= num_cached


@operation
def hint_reuse(state: Longs, block_ids: BlockIds, reuse_hint: int) -> None:
    if not header_of(state).adaptive:
        return
    header_of(state).tick += 1
    for index in range(len(block_ids) - 1, -1, -1):
        block_id = _id_at(state, block_ids, index)
        block = block_at(state, block_id)
        if block.refs == 0 and block.status == WRITTEN and block.reuse_hint != AWAITED:
            _take_unreferenced(state, block_id, True)
            block.reuse_hint = reuse_hint
            _make_unreferenced(state, block_id, False)


@operation
def note_seen(state: Longs, hashes: Hashes) -> None:
    header = header_of(state)
    if not header.adaptive:
        return
    for index in range(len(hashes)):
        low, high = _hash(hashes, index)
        if not history.recall(state, low, high, False) and table.probe(state, low, high)[1] < 0:
            dropped = history.remember(state, low, high, history.FOREIGN, 0, header.epoch)
            _close_entry(state, dropped, False)


@operation
def lookup(state: Longs, hashes: Hashes, out: BlockIdsOut) -> int:
    """Writes the blocks of the longest prefix held to `out`, and returns their number."""
    count = min(len(hashes), len(out))
    start = 0
    stop = min(count, 1)  # Many prompts miss at once.
    while start < count:
        # Three passes over a run, so that its cache misses overlap: buckets, blocks, answers.
        for index in range(start, stop):
            table.prefetch_home(state, *_hash(hashes, index))
        for index in range(start, stop):
            table.prefetch_holder(state, *_hash(hashes, index))
        for index in range(start, stop):
            block_id = table.probe(state, *_hash(hashes, index))[1]
            if block_id < 0:
                return index
            out[index] = block_id
        start = stop
        stop = min(count, stop + _LOOKUP_RUN)
    return count


@operation
def find(state: Longs, hashes: Hashes, out: BlockIdsOut) -> None:
    assert len(hashes) == len(out)
    for index in range(len(hashes)):
        out[index] = table.probe(state, *_hash(hashes, index))[1]


@operation
def register(state: Longs, block_ids: BlockIds, hashes: Hashes, written: bool) -> None:
    header = header_of(state)
    count = len(block_ids)
    assert len(hashes) == count, "each block needs one hash"
    for index in range(-_AHEAD, count):
        if index + _AHEAD < count:
            table.prefetch_home(state, *_hash(hashes, index + _AHEAD))
            history.prefetch_bucket(state, *_hash(hashes, index + _AHEAD))
        if index < 0:
            continue
        block_id = _id_at(state, block_ids, index)
        block = block_at(state, block_id)
        assert block.refs > 0 and block.status == BLANK, "the block is not held, or has a hash"
        if accounts.has_flag(state, block_id, DISOWNED):
            continue
        low, high = _hash(hashes, index)
        twin_id = table.set_pending(state, block_id, low, high)
        block.reuses = block.sharing = block.last_holder = 0
        block.reuse_hint = UNFINISHED
        # A hash that is cached already, or was once, has come again. That counts as a reuse.
        if twin_id >= 0:
            twin = block_at(state, twin_id)
            block.reuses = _one_more(twin.reuses)
            if twin.refs == 0:
                _take_unreferenced(state, twin_id, True)
                twin.reuses = block.reuses
                _make_unreferenced(state, twin_id, twin.fate == SPARE)
        else:
            entry = history.recall(state, low, high, True)
            if entry:
                _close_entry(state, entry, True)
                block.reuses = _one_more(history.reuses_of(entry))
        if written:
            table.set_written(state, block_id)
    header.num_new_blocks += count


@leaf
def _put_back(state: Longs, block_id: int, entry: int) -> None:
    """Makes a written block cached, in the class and at the age that the history had for it."""
    header = header_of(state)
    block = block_at(state, block_id)
    block.block_class = history.class_of(entry)
    block.reuses = history.reuses_of(entry)
    block.freed_s = history.epoch_of(entry) * EPOCH_S
    block.freed_tick = header.tick - _LONG_AGO_TICKS
    block.fate = KEPT
    block.reuse_hint = UNFINISHED
    block.last_holder = 0
    block.sharing = _SHARED_FOR if block.block_class == eviction.first_class(SHARED) else 0
    accounts.flip_flag(state, block_id, PREFETCHED)
    # Its hash has been waiting all along, so the statistics of reuse stay as they are.
    eviction.count_unreferenced(state, block_id, 1)
    _count_evictable(state, block_id, 1)
    header.num_cached += 1


@operation
def cache_prefetched(state: Longs, block_ids: BlockIds, hashes: Hashes) -> int:
    assert len(hashes) == len(block_ids), "each block needs one hash"
    header_of(state).tick += 1
    num_steps_left = _STEPS_PER_PREFETCHED * len(block_ids)
    count = 0
    last_id = -1
    for index in range(len(block_ids)):
        block_id = _id_at(state, block_ids, index)
        block = block_at(state, block_id)
        is_new = block.refs == 1 and block.pins == 0 and block.status == BLANK
        assert is_new, "the block is not newly allocated"
        block.refs = 0
        low, high = _hash(hashes, index)
        entry = history.recall(state, low, high, False)
        is_evicted = entry != 0 and history.class_of(entry) != history.FOREIGN
        is_held = table.probe(state, low, high)[1] >= 0
        if is_held or not is_evicted or accounts.has_flag(state, block_id, DISOWNED):
            _make_free(state, block_id)
            continue
        history.recall(state, low, high, True)
        table.set_pending(state, block_id, low, high)
        table.set_written(state, block_id)
        _put_back(state, block_id, entry)
        # It was evicted from the head of its queue, so only other prefetched blocks are older.
        newer_id = last_id
        if last_id < 0 or not eviction.counts_alike(state, last_id, block_id):
            newer_id = queues.oldest(state, eviction.queue_of(state, block_id))
            while num_steps_left and newer_id >= 0:
                if block_at(state, newer_id).freed_s >= block.freed_s:
                    break
                newer_id = block_at(state, newer_id).newer
                num_steps_left -= 1
        queues.insert_before(state, newer_id, block_id)
        last_id = block_id
        count += 1
    return count


@operation
def classify_evicted(state: Longs, hashes: Hashes, out: BlockIdsOut) -> None:
    """Writes `age bin * NUM_CLASSES + class` for each hash that was evicted, and -1 for others."""
    assert len(hashes) == len(out)
    now = header_of(state).epoch
    for index in range(len(hashes)):
        low, high = _hash(hashes, index)
        entry = history.recall(state, low, high, False)
        out[index] = -1
        if entry and history.class_of(entry) != history.FOREIGN:
            age = eviction.age_bin(history.epoch_of(entry), now)
            out[index] = age * NUM_CLASSES + history.class_of(entry)


@operation
def mark_written(state: Longs, block_ids: BlockIds) -> None:
    for index in range(len(block_ids)):
        if block_at(state, _id_at(state, block_ids, index)).status == PENDING:
            table.set_written(state, block_ids[index])


@operation
def withdraw(state: Longs, block_ids: BlockIds) -> None:
    for index in range(len(block_ids)):
        if block_at(state, _id_at(state, block_ids, index)).status == PENDING:
            table.forget(state, block_ids[index])


@operation
def pin(state: Longs, block_ids: BlockIds) -> None:
    for index in range(len(block_ids)):
        block_id = _id_at(state, block_ids, index)
        block = block_at(state, block_id)
        assert block.refs or block.pins or block.status == WRITTEN, "the block is free"
        if _is_cached(state, block_id):
            header_of(state).num_cached -= 1
        block.pins += 1


@operation
def unpin(state: Longs, block_ids: BlockIds) -> None:
    for index in range(len(block_ids)):
        block_id = _id_at(state, block_ids, index)
        block = block_at(state, block_id)
        assert block.pins > 0, "the block has no pin"
        block.pins -= 1
        if _is_cached(state, block_id):
            header_of(state).num_cached += 1
            if not block.queued:
                queues.push_oldest(state, eviction.queue_of(state, block_id), block_id)
        elif block.refs == 0 and block.pins == 0:
            _make_free(state, block_ids[index])


@operation
def nominate(state: Longs, horizon: int, out: BlockIdsOut, label: int) -> int:
    """Writes blocks to `out` in the order of eviction, and returns their number."""
    header = header_of(state)
    if horizon <= header.num_free + header.num_spare:
        return 0
    # A sentinel's `next_twin` is otherwise unused: it is the cursor of its queue.
    for queue in range(header.num_accounts * NUM_CLASSES):
        block_at(state, -1 - queue).next_twin = queues.oldest(state, queue)
    for account in range(MAX_ACCOUNTS):
        header.saved_held[account] = header.held[account]
    accounts.charge(state, header.last_label if label < 0 else label, horizon)
    count = 0
    victim = -1
    for _ in range(horizon - header.num_free - header.num_spare):
        if victim >= 0 and eviction.ranks_alike(state, victim, block_at(state, victim).newer):
            victim = block_at(state, victim).newer
        else:
            victim = eviction.least_worth(state, True)
        if victim < 0 or count == len(out):
            break
        block = block_at(state, victim)
        block_at(state, -1 - eviction.queue_of(state, victim)).next_twin = block.newer
        header.held[accounts.account_of(state, victim)] -= 1
        if block.fate == KEPT and table.written_twin(state, victim) < 0:
            block.fate = NOMINATED
            out[count] = victim
            count += 1
    for account in range(MAX_ACCOUNTS):
        header.held[account] = header.saved_held[account]
    return count


@operation
def count_written(state: Longs, block_ids: BlockIds) -> int:
    for index in range(len(block_ids)):
        if block_at(state, _id_at(state, block_ids, index)).status != WRITTEN:
            return index
    return len(block_ids)


@operation
def count_idle(state: Longs, block_ids: BlockIds) -> int:
    count = 0
    for index in range(len(block_ids)):
        if _is_cached(state, _id_at(state, block_ids, index)):
            count += 1
    return count


@operation
def count_evicted(state: Longs, hashes: Hashes) -> int:
    for index in range(len(hashes)):
        low, high = _hash(hashes, index)
        # A block may outlive its parent. It is then of no use, as if it had been evicted too.
        entry = history.recall(state, low, high, False)
        is_known = entry != 0 and history.class_of(entry) != history.FOREIGN
        if not is_known and table.probe(state, low, high)[1] < 0:
            return index
    return len(hashes)


@operation
def list_written(state: Longs, out: HashesOut) -> int:
    """Writes each written hash to `out` once, and returns their number."""
    header = header_of(state)
    count = 0
    assert len(out) >= header.num_blocks
    for block_id in range(header.num_blocks):
        block = block_at(state, block_id)
        if block.status == WRITTEN and (
            block.next_twin == block_id
            or table.probe(state, block.hash_low, block.hash_high)[1] == block_id
        ):
            out[count, 0] = block.hash_low
            out[count, 1] = block.hash_high
            count += 1
    return count


@leaf
def _erase(state: Longs, block_id: int) -> None:
    """Takes a block's hash away, if it has one, and leaves no trace of it in the history."""
    block = block_at(state, block_id)
    if block.status == BLANK:
        return
    table.forget(state, block_id)
    if block.refs == 0:
        _take_unreferenced(state, block_id, False)
        if block.pins == 0:
            _make_free(state, block_id)


@operation
def erase(state: Longs, block_ids: BlockIds) -> None:
    for index in range(len(block_ids)):
        _erase(state, _id_at(state, block_ids, index))


@operation
def reset(state: Longs) -> None:
    header = header_of(state)
    for block_id in range(header.num_blocks - 1, -1, -1):
        _erase(state, block_id)
    for word in range(header.history_at, header.events_at):
        word_at(state, word).value = 0
    for age in range(NUM_AGE_BINS):
        for block_class in range(NUM_CLASSES):
            header.waiting[age, block_class] = 0

"""The loops that touch every running sequence in every step."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import BlockIds, Floats, Hashes, Ints, Longs, Tokens, Words
from warmfleet.core.jit import compiled

NO_SLOT = -1
NO_LOGPROBS = -1
NO_DRAFT = -1

ROW = np.dtype(
    [
        ("key", np.int64),
        ("seed", np.uint64),
        ("choice", np.int32),
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("num_logprobs", np.int32),
        ("num_prompt_tokens", np.int32),
        ("num_tokens", np.int32),  # those that launched steps will sample included
        ("max_len", np.int32),
        ("num_hashed", np.int32),
        ("publishes", np.bool_),  # its full blocks enter the cache
        ("is_watched", np.bool_),  # Python has to see each of its tokens
        ("is_prefilling", np.bool_),  # has not caught up with its tokens since it got the slot
        ("next_fork", np.int32),  # a slot that samples from the same logits
        ("num_blocks", np.int32),
        ("num_sealed", np.int32),  # leading blocks that are full, and that it never writes again
        ("num_computed", np.int32),  # or being computed
        ("num_scheduled", np.int32),  # in the step being planned
        ("num_drafts", np.int32),  # of those, guesses that follow its last token
        ("query_start", np.int32),
        ("num_unseen", np.int32),  # last tokens, whose steps have not been collected
        ("sampled_row", np.int32),  # of its last token, in the step that samples it
        ("num_holds", np.int32),  # by steps that have not been collected
        ("is_over", np.bool_),  # has no sequence, and is vacant once no step holds it
    ],
    align=True,
)
Rows: TypeAlias = NDArray[Any]


@compiled()
def select_ready(rows: Rows, slots: Ints) -> Ints:
    """Those that have a token to compute. While its token is unseen, a sequence sits out if that
    is its last, or if its forks are yet to split off.
    """
    ready = np.empty(len(slots), np.int32)
    count = 0
    for slot in slots:
        row = rows[slot]
        sits_out = row.num_unseen and (row.num_tokens == row.max_len or row.next_fork != NO_SLOT)
        ready[count] = slot
        count += row.num_computed < row.num_tokens and not sits_out
    return ready[:count]


@compiled()
def count_missing_blocks(rows: Rows, slots: Ints, block_size: int) -> int:
    total = 0
    for slot in slots:
        row = rows[slot]
        total += row.num_blocks * block_size < row.num_tokens
    return total


@compiled()
def schedule(
    rows: Rows,
    tables: BlockIds,
    slots: Ints,
    new_blocks: BlockIds,
    block_size: int,
    budget: int,
    max_chunk_tokens: int,
) -> int:
    """Hands out blocks, then the token budget: a token each first, so that no prefill stalls a
    stream. No prefill gets more than `max_chunk_tokens`. Returns what is left.
    """
    taken = 0
    for slot in slots:
        row = rows[slot]
        if row.num_blocks * block_size < row.num_tokens:
            tables[slot, row.num_blocks] = new_blocks[taken]
            row.num_blocks += 1
            taken += 1
        row.num_scheduled = budget > 0 and row.num_tokens - row.num_computed == 1
        budget -= row.num_scheduled
    for slot in slots:
        row = rows[slot]
        if not row.num_scheduled:
            most = min(budget, max_chunk_tokens) if row.is_prefilling else budget
            row.num_scheduled = min(most, row.num_tokens - row.num_computed)
            budget -= row.num_scheduled
    return budget


@compiled()
def gather_unhashed(
    rows: Rows, tokens: Tokens, chains: Words, slots: Ints, block_size: int
) -> tuple[Hashes, Tokens]:
    """The parent and the tokens of each slot's first block without a hash."""
    parents = np.empty((len(slots), 2), np.uint64)
    blocks = np.empty((len(slots), block_size), np.int32)
    for i, slot in enumerate(slots):
        block = rows[slot].num_hashed
        parents[i, 0], parents[i, 1] = chains[slot, block, 0], chains[slot, block, 1]
        for offset in range(block_size):
            blocks[i, offset] = tokens[slot, block * block_size + offset]
    return parents, blocks


@compiled()
def append_hashes(
    rows: Rows, tables: BlockIds, chains: Words, slots: Ints, hashes: Hashes
) -> BlockIds:
    """Returns the blocks that they name."""
    block_ids = np.empty(len(slots), np.int32)
    for i, slot in enumerate(slots):
        row = rows[slot]
        block_ids[i] = tables[slot, row.num_hashed]
        row.num_hashed += 1
        chains[slot, row.num_hashed, 0] = hashes[i, 0]
        chains[slot, row.num_hashed, 1] = hashes[i, 1]
    return block_ids


@compiled()
def list_filled(
    rows: Rows, tables: BlockIds, chains: Words, slots: Ints, block_size: int, budget: int
) -> tuple[BlockIds, Hashes]:
    """The blocks that these slots' scheduled tokens fill and whose hashes are known, and those."""
    block_ids = np.empty(len(slots) + budget // block_size, np.int32)
    hashes = np.empty((len(block_ids), 2), np.uint64)
    count = 0
    for slot in slots:
        row = rows[slot]
        if row.publishes:
            end = (row.num_computed + row.num_scheduled) // block_size
            for block in range(row.num_sealed, min(end, row.num_hashed)):
                block_ids[count] = tables[slot, block]
                hashes[count, 0] = chains[slot, block + 1, 0]
                hashes[count, 1] = chains[slot, block + 1, 1]
                count += 1
    return block_ids[:count], hashes[:count]


@compiled()
def select_scheduled(rows: Rows, slots: Ints) -> tuple[Ints, int]:
    """The slots that got tokens, and how many of those belong to prompts."""
    chosen = np.empty(len(slots), np.int32)
    count = num_prompt_tokens = 0
    for slot in slots:
        row = rows[slot]
        if row.num_scheduled:
            chosen[count] = slot
            count += 1
            left = max(row.num_prompt_tokens - row.num_computed, 0)
            num_prompt_tokens += min(left, row.num_scheduled)
    return chosen[:count], num_prompt_tokens


@compiled()
def build_inputs(
    rows: Rows, tokens: Tokens, tables: BlockIds, slots: Ints, block_size: int
) -> tuple[tuple[Tokens, Ints, Longs, Ints, Ints, BlockIds], Ints]:
    """The first six fields of a `StepPlan`, and `carried`."""
    query_starts = np.zeros(len(slots) + 1, np.int32)
    context_lens = np.empty(len(slots), np.int32)
    longest = total = 0
    for i, slot in enumerate(slots):
        row = rows[slot]
        row.query_start = total
        total += row.num_scheduled
        query_starts[i + 1] = total
        context_lens[i] = row.num_computed + row.num_scheduled
        longest = max(longest, context_lens[i])
    token_ids = np.empty(total, np.int32)
    positions = np.empty(total, np.int32)
    kv_slots = np.empty(total, np.int64)
    block_tables = np.zeros((len(slots), -(-longest // block_size)), np.int32)
    carried = np.empty((len(slots), 2), np.int32)
    num_carried = 0
    for i, slot in enumerate(slots):
        row = rows[slot]
        for block in range(-(-context_lens[i] // block_size)):
            block_tables[i, block] = tables[slot, block]
        at = query_starts[i]
        for position in range(row.num_computed, context_lens[i]):
            token_ids[at] = tokens[slot, position]
            positions[at] = position
            # The last token of a wholly cached prompt runs only for its logits. Its block is
            # shared, so its keys and values go to the next one, where decoding overwrites them.
            block = max(position // block_size, row.num_sealed)
            kv_slots[at] = tables[slot, block] * block_size + position % block_size
            at += 1
        if row.num_unseen:
            last = at - 1 - row.num_drafts
            token_ids[last] = 0
            carried[num_carried, 0], carried[num_carried, 1] = last, row.sampled_row
            num_carried += 1
    inputs = token_ids, positions, kv_slots, query_starts, context_lens, block_tables
    return inputs, carried[:num_carried]


@compiled()
def list_sampled(
    rows: Rows, tokens: Tokens, slots: Ints
) -> tuple[Ints, Ints, Tokens, Ints, Ints, int, int]:
    """Who samples, from which token of the step, and which draft that checks. Then those rows that
    are watched, those that want log-probabilities, the most alternatives that any of them wants,
    and the count of drafts.
    """
    num_drafts = 0
    for slot in slots:
        num_drafts += rows[slot].num_drafts
    size = len(rows) + num_drafts
    sampled, token_rows = np.empty(size, np.int32), np.empty(size, np.int32)
    drafts, watched, scored = np.empty((3, size), np.int32)
    count = num_watched = num_scored = num_top = 0
    for slot in slots:
        row = rows[slot]
        end = row.num_computed + row.num_scheduled - row.num_drafts
        if not end == row.num_tokens < row.max_len:
            continue
        ahead = 0  # A sequence has drafts or forks, but never both.
        while slot != NO_SLOT:
            sampled[count] = slot
            token_rows[count] = row.query_start + row.num_scheduled - 1 - row.num_drafts + ahead
            watched[num_watched] = scored[num_scored] = count
            num_watched += row.is_watched
            num_scored += row.num_logprobs != NO_LOGPROBS
            num_top = max(num_top, row.num_logprobs)
            if ahead < row.num_drafts:
                drafts[count], ahead = tokens[slot, end + ahead], ahead + 1
            else:
                drafts[count], slot = NO_DRAFT, rows[slot].next_fork
            count += 1
    return (
        sampled[:count],
        token_rows[:count],
        drafts[:count],
        watched[:num_watched],
        scored[:num_scored],
        num_top,
        num_drafts,
    )


@compiled()
def build_sampling(
    rows: Rows, slots: Ints
) -> tuple[Longs, tuple[Floats, Ints, Floats, Floats, Words, Ints, Ints]]:
    """The sampled rows' request keys, and the arrays of a `SamplingPlan` that follow `rows`."""
    count = len(slots)
    keys, seeds = np.empty(count, np.int64), np.empty(count, np.uint64)
    temperatures, top_ks = np.empty(count, np.float32), np.empty(count, np.int32)
    top_ps, min_ps = np.empty(count, np.float32), np.empty(count, np.float32)
    choices, positions = np.empty(count, np.int32), np.empty(count, np.int32)
    for i, slot in enumerate(slots):
        row = rows[slot]
        keys[i], seeds[i], choices[i] = row.key, row.seed, row.choice
        positions[i] = positions[i - 1] + 1 if i and slots[i - 1] == slot else row.num_tokens
        temperatures[i], top_ks[i] = row.temperature, row.top_k
        top_ps[i], min_ps[i] = row.top_p, row.min_p
    return keys, (temperatures, top_ks, top_ps, min_ps, seeds, choices, positions)


@compiled()
def advance(
    rows: Rows, slots: Ints, sampled: Ints, block_size: int
) -> tuple[Ints, Ints, Ints, int]:
    """Moves on as if the step had run, and every draft were right. Returns what `rewind` needs,
    the slots whose prefill the step ends, those whose answer fills a block, and how many of the
    tokens are prefill.
    """
    before = np.empty((len(slots), 3), np.int32)
    caught_up, filling = np.empty(len(slots), np.int32), np.empty(len(slots), np.int32)
    num_caught_up = num_filling = num_prefill_tokens = 0
    for i, slot in enumerate(slots):
        row = rows[slot]
        before[i, 0], before[i, 1] = row.num_computed, row.num_sealed
        before[i, 2] = row.is_prefilling
        num_prefill_tokens += row.num_scheduled * row.is_prefilling
        row.num_computed += row.num_scheduled
        row.num_scheduled = row.num_drafts = 0
        num_full = row.num_computed // block_size
        row.num_sealed = max(row.num_sealed, num_full)
        caught_up[num_caught_up] = filling[num_filling] = slot
        num_filling += row.num_computed % block_size == 0 and num_full > row.num_hashed
        if row.is_prefilling and row.num_computed == row.num_tokens:
            row.is_prefilling = False
            num_caught_up += 1
    for i, slot in enumerate(sampled):
        row = rows[slot]
        row.num_tokens += 1
        row.num_unseen += 1
        row.sampled_row = i
    return before, caught_up[:num_caught_up], filling[:num_filling], num_prefill_tokens


@compiled()
def rewind(rows: Rows, slots: Ints, sampled: Ints, before: Ints) -> None:
    for i, slot in enumerate(slots):
        row = rows[slot]
        row.num_computed, row.num_sealed = before[i, 0], before[i, 1]
        row.is_prefilling = before[i, 2]
    for slot in sampled:
        rows[slot].num_tokens -= 1
        rows[slot].num_unseen -= 1


@compiled()
def reject(
    rows: Rows, sampled: Ints, drafts: Tokens, new: Tokens, block_size: int
) -> tuple[Ints, Ints]:
    """Takes back all that follows a wrong draft. Returns the rows kept, and the slots set back."""
    kept, set_back = np.empty((2, len(sampled)), np.int32)
    num_kept = num_set_back = 0
    is_right = True
    for i, slot in enumerate(sampled):
        was_right = is_right
        is_right = not i or sampled[i - 1] != slot or (is_right and new[i - 1] == drafts[i - 1])
        kept[num_kept], set_back[num_set_back] = i, slot
        num_kept += is_right
        num_set_back += was_right and not is_right
        if not is_right:
            row = rows[slot]
            row.num_tokens -= 1
            row.num_unseen -= 1
            row.num_computed -= 1
            row.num_sealed = row.num_computed // block_size
    return kept[:num_kept], set_back[:num_set_back]


@compiled()
def change_holds(rows: Rows, slots: Ints, change: int) -> Ints:
    """A slot may be named more than once. Returns those that are over, and no longer held."""
    vacant = np.empty(len(slots), np.int32)
    count = 0
    for slot in slots:
        row = rows[slot]
        row.num_holds += change
        vacant[count] = slot
        count += row.is_over and not row.num_holds
    return vacant[:count]


@compiled()
def append_tokens(
    rows: Rows, tokens: Tokens, slots: Ints, kept: Ints, positions: Ints, new: Tokens, stops: Ints
) -> tuple[Ints, Ints]:
    """Returns the `kept` rows whose sequences are still there, and those of them that may end.

    `stops` counts the requests that stop at each token.
    """
    live, notable = np.empty(len(slots), np.int32), np.empty(len(slots), np.int32)
    num_live = num_notable = 0
    for i in kept:
        row = rows[slots[i]]
        row.num_unseen -= 1
        if not row.is_over:
            tokens[slots[i], positions[i]] = new[i]
            live[num_live] = notable[num_notable] = i
            num_live += 1
            num_notable += row.is_watched or stops[new[i]] > 0 or positions[i] + 1 == row.max_len
    return live[:num_live], notable[:num_notable]


@compiled()
def count_prefill_left(rows: Rows, slots: Ints) -> int:
    total = 0
    for slot in slots:
        row = rows[slot]
        if row.is_prefilling:
            total += row.num_tokens - row.num_computed
    return total


@compiled()
def all_below(token_ids: Tokens, limit: int) -> bool:
    """Whether every id is in `0 .. limit - 1`."""
    outside = 0
    for token_id in token_ids:
        outside += token_id < 0 or token_id >= limit
    return not outside

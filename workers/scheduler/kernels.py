"""The batch table's arrays, and the compiled loops that visit every running sequence in a step.

A *row* is a sequence's index in these arrays. A *sample* is one token that a step samples: a
sequence has one, or more if it has drafts or forks. Loops return plain tuples, since numba takes
microseconds to build a named one; each is unpacked at the one place that calls it.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import BlockIds, Hashes, Ints, Longs, Tokens, Words
from warmfleet.core.jit import compiled

NO_ROW = -1
NO_LOGPROBS = -1
NO_DRAFT = -1

# The parameters that a runner samples by. Each is a field of `Sampling`, a column of the batch
# table, and, with an "s" at its end, a field of `SamplingPlan`.
SAMPLING_COLUMNS = {
    "seed": np.uint64,
    "temperature": np.float32,
    "top_k": np.int32,
    "top_p": np.float32,
    "min_p": np.float32,
}

RECORD = np.dtype(
    [
        ("key", np.int64),
        *SAMPLING_COLUMNS.items(),
        ("choice", np.int32),
        ("num_logprobs", np.int32),
        ("num_prompt_tokens", np.int32),
        ("num_tokens", np.int32),  # placeholders included
        ("max_len", np.int32),
        ("num_hashed", np.int32),  # leading blocks whose hashes are in `chains`
        ("is_cacheable", np.bool_),  # its full blocks are registered in the prefix cache
        ("label", np.int32),  # of its blocks in the pool, which says whose they are
        ("has_rules", np.bool_),  # logit edits or a constraint: Python has to see each token
        ("is_prefilling", np.bool_),  # has not caught up with its tokens since it got the row
        ("next_fork", np.int32),  # a row that samples from the same logits
        ("num_blocks", np.int32),  # in `block_tables`
        ("num_sealed", np.int32),  # leading blocks that are full, and that it never writes again
        ("num_computed", np.int32),  # tokens, those of steps in flight included
        ("num_scheduled", np.int32),  # tokens in the step being planned
        ("num_drafts", np.int32),  # of those, guesses that follow its last token
        ("query_start", np.int32),  # where its tokens begin in that step
        ("num_placeholders", np.int32),  # last tokens, which steps in flight have yet to return
        ("last_sample", np.int32),  # the index of its last token among its step's samples
        ("num_holds", np.int32),  # by steps in flight
        ("is_over", np.bool_),  # its sequence has left, and the row is free once no step holds it
    ],
    align=True,
)
Records: TypeAlias = NDArray[Any]


class BatchArrays(NamedTuple):
    """What the scheduler knows of each admitted sequence, by row."""

    records: Records  # [rows] of RECORD
    tokens: Tokens  # [rows, max_len]
    block_tables: BlockIds  # [rows, blocks], of full attention; all zeros if the model has none
    chains: Words  # [rows, 1 + blocks, 2]: the root of the hash chain, then each block's hash


class Decodes(NamedTuple):
    """What the decoding sequences take of a step."""

    num_tokens: int
    num_context_tokens: int  # that they attend to


@compiled()
def select_ready(records: Records, rows: Ints) -> Ints:
    """Returns the rows that have a token to compute.

    A sequence whose last token is a placeholder sits out if that token ends it, or if its forks
    have yet to split off.
    """
    ready = np.empty(len(rows), np.int32)
    count = 0
    for row in rows:
        record = records[row]
        if record.num_placeholders and (
            record.num_tokens == record.max_len or record.next_fork != NO_ROW
        ):
            continue
        if record.num_computed < record.num_tokens:
            ready[count] = row
            count += 1
    return ready[:count]


@compiled()
def count_missing_blocks(records: Records, rows: Ints, block_size: int) -> int:
    """Counts the rows whose block table has no room for their last token."""
    total = 0
    for row in rows:
        record = records[row]
        if record.num_blocks * block_size < record.num_tokens:
            total += 1
    return total


@compiled()
def append_blocks(
    records: Records, block_tables: BlockIds, rows: Ints, new_blocks: BlockIds, block_size: int
) -> None:
    """Gives one of `new_blocks` to each row that `count_missing_blocks` has counted."""
    taken = 0
    for row in rows:
        record = records[row]
        if record.num_blocks * block_size < record.num_tokens:
            block_tables[row, record.num_blocks] = new_blocks[taken]
            record.num_blocks += 1
            taken += 1


@compiled()
def schedule_decodes(records: Records, rows: Ints, budget: int) -> tuple[Ints, int, int]:
    """Schedules the rows that decode, before any prompt, so that no prefill stalls a stream.

    It returns the other rows, and the fields of `Decodes`.
    """
    prefilling = np.empty(len(rows), np.int32)
    num_prefilling = num_tokens = num_context_tokens = 0
    for row in rows:
        record = records[row]
        record.num_scheduled = 0
        if record.is_prefilling:
            prefilling[num_prefilling] = row
            num_prefilling += 1
        elif num_tokens < budget and record.num_tokens - record.num_computed == 1:
            record.num_scheduled = 1
            num_tokens += 1
            num_context_tokens += record.num_computed
    # After a rejected draft, a recurrent model has several tokens to compute again.
    for row in rows:
        record = records[row]
        if not record.is_prefilling and not record.num_scheduled:
            record.num_scheduled = min(budget - num_tokens, record.num_tokens - record.num_computed)
            num_tokens += record.num_scheduled
    return prefilling[:num_prefilling], num_tokens, num_context_tokens


@compiled()
def count_attention(query_starts: Ints, context_lens: Ints) -> tuple[float, int]:
    """Counts a plan's pairs of a chunk's token and an earlier one, and its tokens of context."""
    num_pairs = 0.0
    num_context_tokens = 0
    for i, length in enumerate(context_lens):
        count = query_starts[i + 1] - query_starts[i]
        num_context_tokens += length - count
        if count > 1:
            num_pairs += count * (length - count / 2)
    return num_pairs, num_context_tokens


@compiled()
def gather_unhashed(
    records: Records, tokens: Tokens, chains: Words, rows: Ints, block_size: int
) -> tuple[Hashes, Tokens]:
    """Returns the parent's hash and the tokens of each row's first block that has no hash."""
    parents = np.empty((len(rows), 2), np.uint64)
    blocks = np.empty((len(rows), block_size), np.int32)
    for i, row in enumerate(rows):
        block = records[row].num_hashed
        parents[i, 0] = chains[row, block, 0]
        parents[i, 1] = chains[row, block, 1]
        for offset in range(block_size):
            blocks[i, offset] = tokens[row, block * block_size + offset]
    return parents, blocks


@compiled()
def append_hashes(records: Records, chains: Words, rows: Ints, hashes: Hashes) -> None:
    """Adds one hash to each row's chain."""
    for i, row in enumerate(rows):
        record = records[row]
        record.num_hashed += 1
        chains[row, record.num_hashed, 0] = hashes[i, 0]
        chains[row, record.num_hashed, 1] = hashes[i, 1]


@compiled()
def list_last_hashed(records: Records, block_tables: BlockIds, rows: Ints) -> BlockIds:
    """Returns each row's last block that has a hash."""
    block_ids = np.empty(len(rows), np.int32)
    for i, row in enumerate(rows):
        block_ids[i] = block_tables[row, records[row].num_hashed - 1]
    return block_ids


@compiled()
def list_filled(
    records: Records,
    block_tables: BlockIds,
    chains: Words,
    rows: Ints,
    block_size: int,
    budget: int,
) -> tuple[BlockIds, Hashes]:
    """Returns the blocks that the scheduled tokens will fill, and their hashes.

    A block that holds generated tokens has no hash before its step has run, and is left out.
    """
    block_ids = np.empty(len(rows) + budget // block_size, np.int32)
    hashes = np.empty((len(block_ids), 2), np.uint64)
    count = 0
    for row in rows:
        record = records[row]
        if record.is_cacheable:
            end = (record.num_computed + record.num_scheduled) // block_size
            for block in range(record.num_sealed, min(end, record.num_hashed)):
                block_ids[count] = block_tables[row, block]
                hashes[count, 0] = chains[row, block + 1, 0]
                hashes[count, 1] = chains[row, block + 1, 1]
                count += 1
    return block_ids[:count], hashes[:count]


@compiled()
def select_scheduled(records: Records, rows: Ints) -> tuple[Ints, int]:
    """Returns the rows that got tokens, and how many of those tokens belong to prompts."""
    chosen = np.empty(len(rows), np.int32)
    count = 0
    num_prompt_tokens = 0
    for row in rows:
        record = records[row]
        if record.num_scheduled:
            chosen[count] = row
            count += 1
            num_left = max(record.num_prompt_tokens - record.num_computed, 0)
            num_prompt_tokens += min(num_left, record.num_scheduled)
    return chosen[:count], num_prompt_tokens


@compiled()
def build_inputs(
    records: Records, tokens: Tokens, block_tables: BlockIds, rows: Ints, block_size: int
) -> tuple[Tokens, Ints, Longs, Ints, Ints, BlockIds, Ints]:
    """Lays the scheduled tokens out as the arrays of a `StepPlan`."""
    query_starts = np.zeros(len(rows) + 1, np.int32)
    context_lens = np.empty(len(rows), np.int32)
    longest = 0
    total = 0
    for i, row in enumerate(rows):
        record = records[row]
        record.query_start = total
        total += record.num_scheduled
        query_starts[i + 1] = total
        context_lens[i] = record.num_computed + record.num_scheduled
        longest = max(longest, context_lens[i])

    token_ids = np.empty(total, np.int32)
    positions = np.empty(total, np.int32)
    kv_slots = np.empty(total, np.int64)
    tables = np.zeros((len(rows), -(-longest // block_size)), np.int32)
    carried = np.empty((len(rows), 2), np.int32)
    num_carried = 0
    for i, row in enumerate(rows):
        record = records[row]
        for block in range(-(-context_lens[i] // block_size)):
            tables[i, block] = block_tables[row, block]
        at = query_starts[i]
        for position in range(record.num_computed, context_lens[i]):
            token_ids[at] = tokens[row, position]
            positions[at] = position
            # The last token of a wholly cached prompt runs only for its logits. Its block is
            # shared, so its keys and values go to the next one, where decoding overwrites them.
            block = max(position // block_size, record.num_sealed)
            kv_slots[at] = block_tables[row, block] * block_size + position % block_size
            at += 1
        if record.num_placeholders:
            # The runner fills this token in from the samples of the step before.
            last = at - 1 - record.num_drafts
            token_ids[last] = 0
            carried[num_carried, 0] = last
            carried[num_carried, 1] = record.last_sample
            num_carried += 1
    return token_ids, positions, kv_slots, query_starts, context_lens, tables, carried[:num_carried]


@compiled()
def list_samples(
    records: Records, tokens: Tokens, rows: Ints
) -> tuple[Ints, Ints, Tokens, Ints, Ints, int, int]:
    """Lists the tokens that the step samples.

    It returns, for each sample, its row, the token of the step whose logits it uses, and the draft
    that it checks. Then the samples that have rules, those that want log-probabilities, the most
    alternatives that any of them wants, and the count of drafts.
    """
    num_drafts = 0
    for row in rows:
        num_drafts += records[row].num_drafts
    size = len(records) + num_drafts
    sampled_rows = np.empty(size, np.int32)
    logits_at = np.empty(size, np.int32)
    drafts, with_rules, with_logprobs = np.empty((3, size), np.int32)
    count = num_with_rules = num_with_logprobs = num_top = 0
    for row in rows:
        record = records[row]
        end = record.num_computed + record.num_scheduled - record.num_drafts
        if end != record.num_tokens or end >= record.max_len:
            continue  # Its prefill goes on, or nothing is left to sample.
        first_logits = record.query_start + record.num_scheduled - 1 - record.num_drafts
        # This walks the sequence's drafts or its forks. It never has both.
        ahead = 0
        while row != NO_ROW:
            sampled_rows[count] = row
            logits_at[count] = first_logits + ahead
            if record.has_rules:
                with_rules[num_with_rules] = count
                num_with_rules += 1
            if record.num_logprobs != NO_LOGPROBS:
                with_logprobs[num_with_logprobs] = count
                num_with_logprobs += 1
                num_top = max(num_top, record.num_logprobs)
            if ahead < record.num_drafts:
                drafts[count] = tokens[row, end + ahead]
                ahead += 1
            else:
                drafts[count] = NO_DRAFT
                row = records[row].next_fork
            count += 1
    return (
        sampled_rows[:count],
        logits_at[:count],
        drafts[:count],
        with_rules[:num_with_rules],
        with_logprobs[:num_with_logprobs],
        num_top,
        num_drafts,
    )


@compiled()
def identify_samples(records: Records, sampled_rows: Ints) -> tuple[Longs, Ints, Ints]:
    """Returns each sample's request key, its choice, and its position in the sequence."""
    keys = np.empty(len(sampled_rows), np.int64)
    choices = np.empty(len(sampled_rows), np.int32)
    positions = np.empty(len(sampled_rows), np.int32)
    for i, row in enumerate(sampled_rows):
        record = records[row]
        keys[i] = record.key
        choices[i] = record.choice
        follows_draft = i > 0 and sampled_rows[i - 1] == row
        positions[i] = positions[i - 1] + 1 if follows_draft else record.num_tokens
    return keys, choices, positions


@compiled()
def advance(
    records: Records, rows: Ints, sampled_rows: Ints, block_size: int
) -> tuple[Ints, Ints, Ints, int]:
    """Moves the rows on as if the step had run, and every draft were right.

    It returns what `rewind` needs, the rows whose prefill the step ends, those that fill a block
    with generated tokens, and how many of the step's tokens are prefill.
    """
    before = np.empty((len(rows), 3), np.int32)
    prefilled = np.empty(len(rows), np.int32)
    filling = np.empty(len(rows), np.int32)
    num_prefilled = num_filling = num_prefill_tokens = 0
    for i, row in enumerate(rows):
        record = records[row]
        before[i, 0] = record.num_computed
        before[i, 1] = record.num_sealed
        before[i, 2] = record.is_prefilling
        if record.is_prefilling:
            num_prefill_tokens += record.num_scheduled
        record.num_computed += record.num_scheduled
        record.num_scheduled = 0
        record.num_drafts = 0
        num_full = record.num_computed // block_size
        record.num_sealed = max(record.num_sealed, num_full)
        if record.num_computed % block_size == 0 and num_full > record.num_hashed:
            filling[num_filling] = row
            num_filling += 1
        if record.is_prefilling and record.num_computed == record.num_tokens:
            record.is_prefilling = False
            prefilled[num_prefilled] = row
            num_prefilled += 1
    for i, row in enumerate(sampled_rows):
        record = records[row]
        record.num_tokens += 1
        record.num_placeholders += 1
        record.last_sample = i
    return before, prefilled[:num_prefilled], filling[:num_filling], num_prefill_tokens


@compiled()
def rewind(records: Records, rows: Ints, sampled_rows: Ints, before: Ints) -> None:
    """Takes back what `advance` did for a step that will not be committed."""
    for i, row in enumerate(rows):
        record = records[row]
        record.num_computed = before[i, 0]
        record.num_sealed = before[i, 1]
        record.is_prefilling = before[i, 2]
    for row in sampled_rows:
        records[row].num_tokens -= 1
        records[row].num_placeholders -= 1


@compiled()
def reject(
    records: Records, sampled_rows: Ints, drafts: Tokens, new: Tokens, block_size: int
) -> tuple[Ints, Ints]:
    """Takes back all that follows a wrong draft. Returns the samples kept and the rows set back."""
    kept, set_back = np.empty((2, len(sampled_rows)), np.int32)
    num_kept = 0
    num_set_back = 0
    is_right = True
    for i, row in enumerate(sampled_rows):
        if i == 0 or sampled_rows[i - 1] != row:
            is_right = True  # A sequence's first sample rests on no draft.
        elif is_right and new[i - 1] != drafts[i - 1]:
            is_right = False
            set_back[num_set_back] = row
            num_set_back += 1
        if is_right:
            kept[num_kept] = i
            num_kept += 1
        else:
            record = records[row]
            record.num_tokens -= 1
            record.num_placeholders -= 1
            record.num_computed -= 1
            record.num_sealed = record.num_computed // block_size
    return kept[:num_kept], set_back[:num_set_back]


@compiled()
def change_holds(records: Records, rows: Ints, change: int) -> Ints:
    """Adds `change` to a row's holds each time it is named. Returns the rows that become free."""
    freed = np.empty(len(rows), np.int32)
    count = 0
    for row in rows:
        record = records[row]
        record.num_holds += change
        if record.is_over and not record.num_holds:
            freed[count] = row
            count += 1
    return freed[:count]


@compiled()
def append_tokens(
    records: Records,
    tokens: Tokens,
    sampled_rows: Ints,
    kept: Ints,
    positions: Ints,
    new: Tokens,
    stop_counts: Ints,
) -> tuple[Ints, Ints]:
    """Replaces placeholders with the `kept` samples' tokens.

    It returns the samples whose sequences are still there, and those of them that Python has to
    see: they have rules, or may end. `stop_counts` counts the requests that stop at each token.
    """
    live = np.empty(len(sampled_rows), np.int32)
    notable = np.empty(len(sampled_rows), np.int32)
    num_live = 0
    num_notable = 0
    for i in kept:
        record = records[sampled_rows[i]]
        record.num_placeholders -= 1
        if record.is_over:
            continue
        tokens[sampled_rows[i], positions[i]] = new[i]
        live[num_live] = i
        num_live += 1
        if record.has_rules or stop_counts[new[i]] > 0 or positions[i] + 1 == record.max_len:
            notable[num_notable] = i
            num_notable += 1
    return live[:num_live], notable[:num_notable]


@compiled()
def count_prefill_left(records: Records, rows: Ints) -> int:
    """Counts the prefill tokens of these rows that no step has taken yet."""
    total = 0
    for row in rows:
        record = records[row]
        if record.is_prefilling:
            total += record.num_tokens - record.num_computed
    return total


@compiled()
def all_below(token_ids: Tokens, limit: int) -> bool:
    """Returns whether every id is in `0 .. limit - 1`."""
    # A count with no early exit compiles to SIMD instructions.
    num_outside = 0
    for token_id in token_ids:
        num_outside += token_id < 0 or token_id >= limit
    return not num_outside

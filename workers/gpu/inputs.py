"""A step as one array of words for the GPU: its tokens, and its attention as lists of tasks.

A task is a few query tokens against a range of keys. A shared prefix, a part of a long context and
a tile of a prefill are all tasks, so one captured launch serves any mix of them. A token with
several tasks gets a partial result from each, and a merge joins those.

    header    where each of three lists starts, and its length: narrow tasks, wide tasks, merges;
              the tokens that are not padding; how far one column's blocks are from the next one's
    tokens    id (or `~row` of the last step's samples), position, slot in the pool (-1: padding),
              its position on each axis of M-RoPE; all of them once for each column
    task      where its members start, how many, where block 0 of its table would be, first key,
              end of the keys that every member sees, end of keys
    member    token, the last key that it sees, row of the output, the first key that it sees
    merge     token, row of its first partial result, how many

Window layers have an array of their own. Its columns share the tasks, in which positions count from
the start of a sequence's table.
"""

from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import BlockIds, Ints, Longs, Tokens
from warmfleet.core.jit import compiled
from warmfleet.models.config import AttentionShape
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.runner.prefixes import find_shared_spans
from warmfleet.workers.runner.visibility import VisibleKeys, visible_keys

NARROW, WIDE, MERGES = range(3)
NUM_TOKENS, COLUMN_BLOCKS = 6, 7
HEADER_WORDS, TOKEN_WORDS, TASK_WORDS, MEMBER_WORDS, MERGE_WORDS = 8, 6, 6, 4, 3
TOKEN_AXES = 3  # the first of a token's words for M-RoPE

MIN_SHARED_KEYS = 64
MIN_SPLIT_KEYS = 128  # A split's keys are also a multiple of this, and of any larger block.
_TASK_COST_KEYS = 128  # What a task costs beside its keys, as a number of keys.
_MAX_WAVES = 4
MAX_SHARING_QUERY_LEN = 32
_MAX_SHARING_TOKENS = 4096  # summed over a step's shared spans; it bounds the partial results


class Tiling(NamedTuple):
    """Of narrow tasks, and then of wide ones."""

    num_tokens: tuple[int, int]  # that a task holds
    num_at_once: tuple[int, int]  # tasks that fill the GPU


class UnmaskedTasks(NamedTuple):
    """Tasks in which every token sees every key, as flat arrays."""

    token_starts: Ints  # [tasks + 1], into the next two
    tokens: Ints
    targets: Ints  # rows of the output
    key_lens: Ints  # [tasks]
    block_tables: BlockIds  # [tasks, width], each from its task's first key


class InputBuilder:
    def __init__(
        self,
        tiling: Tiling,
        block_size: int,
        max_tokens: int,
        max_blocks: int,
        shape: AttentionShape,
        num_columns: int = 1,
    ) -> None:
        """`max_blocks` bounds the blocks that a step's sequences read, in one column."""
        self.tiling, self._block_size = tiling, block_size
        self._shape, self.num_columns = shape, num_columns
        self._split_unit = max(MIN_SPLIT_KEYS, block_size)
        self._max_sharing = min(_MAX_SHARING_TOKENS, 8 * max_tokens)
        split_rows = _MAX_WAVES * int(np.dot(*tiling))
        self.spare_row = max_tokens + 2 * self._max_sharing + split_rows  # No task writes it.
        self.max_output_rows = self.spare_row + 1
        row_words = TASK_WORDS + MEMBER_WORDS + MERGE_WORDS
        column_words = max_tokens * TOKEN_WORDS + max_blocks
        self.max_words = (
            HEADER_WORDS + self.max_output_rows * row_words + num_columns * column_words
        )

    def build(self, plan: StepPlan, size: int, skipped: range = range(0)) -> Ints:
        """Padded to `size` tokens. The sequences `skipped`, whose chunks are long, get no tasks."""
        seen, tables, slots = plan, plan.block_tables[None], plan.kv_slots[None]
        visible = visible_keys(plan, self._shape)
        if self._shape.window:
            assert plan.windows is not None
            visible = visible.in_window_table(plan, self._block_size)
            seen = plan.for_column(0, self._block_size)
            tables, slots = plan.windows.block_tables, plan.windows.kv_slots
        shared = find_shared_spans(
            seen,
            self._block_size,
            min_keys=MIN_SHARED_KEYS,
            # A longer chunk fills a task by itself, and would gain nothing.
            max_query_len=min(max(1, self.tiling.num_tokens[WIDE] // 2), MAX_SHARING_QUERY_LEN),
            max_tokens=self._max_sharing,
        )
        tiles, entries, blocks = _list_tiles(
            np.ascontiguousarray(tables),
            plan.query_starts,
            *visible,
            *shared,
            (skipped.start, skipped.stop),
            self.tiling.num_tokens,
            self._block_size,
        )
        tasks = _split(tiles, self.tiling.num_at_once, self._split_unit)
        return write_words(plan, size, tasks, entries, blocks, visible, slots)

    def take_unmasked(self, words: Ints, max_tasks: int, min_pairs: int) -> UnmaskedTasks | None:
        """Takes the longest wide tasks that need no mask out of `words`, for another kernel.

        Their merges stay. It takes none if they have fewer than `min_pairs` of a token and a key.
        """
        first_word, count = words[2 * WIDE : 2 * WIDE + 2]
        tasks = words[first_word : first_word + count * TASK_WORDS].reshape(-1, TASK_WORDS)
        members_at, num_members, tables_at, starts, seen_by_all, ends = tasks.T
        is_unmasked = (seen_by_all == ends) & (starts % self._block_size == 0)
        chosen = np.flatnonzero(is_unmasked)[:max_tasks]
        key_lens, counts = (ends - starts)[chosen], num_members[chosen]
        if not len(chosen) or np.dot(key_lens.astype(np.int64), counts) < min_pairs:
            return None

        token_starts = np.cumsum([0, *counts], dtype=np.int32)
        ranks = np.arange(token_starts[-1]) - np.repeat(token_starts[:-1], counts)
        members = np.repeat(members_at[chosen], counts) + ranks * MEMBER_WORDS
        # A shorter task's table repeats its last block, so that every id is one of the pool's.
        last_columns = (key_lens - 1) // self._block_size
        columns = np.minimum(np.arange(last_columns.max() + 1), last_columns[:, None])
        first_blocks = (tables_at + starts // self._block_size)[chosen]
        tables = words[first_blocks[:, None] + columns]
        taken = UnmaskedTasks(token_starts, words[members], words[members + 2], key_lens, tables)

        left = np.delete(tasks, chosen, 0)
        tasks[: len(left)] = left
        words[2 * WIDE + 1] = len(left)
        return taken


# A tile, or a task before it is written: its kind, first entry, number of entries, where block 0
# of its table would be among the blocks, first key and end of keys.
_KIND, _ENTRY, _COUNT, _TABLE, _START, _END = range(6)


def write_words(
    plan: StepPlan,
    size: int,
    tasks: Ints,
    entries: Ints,
    blocks: BlockIds,
    visible: VisibleKeys,
    slots: Longs,
) -> Ints:
    """Writes a step's tokens and its tasks, which have the fields above, as one array.

    `visible` counts as the tasks' keys do. `blocks` and `slots` have a row for each column.
    """
    words = _write(tasks, entries, np.ascontiguousarray(blocks), *visible, size)
    slots = np.ascontiguousarray(slots)
    _write_tokens(words, plan.token_ids, plan.positions, slots, plan.carried, size)
    if plan.rotary_positions is not None:
        tokens = words[HEADER_WORDS:][: len(slots) * size * TOKEN_WORDS]
        by_column = tokens.reshape(len(slots), size, TOKEN_WORDS)
        by_column[:, : len(plan.positions), TOKEN_AXES:] = plan.rotary_positions.T
    return words


@compiled()
def _list_tiles(
    tables: BlockIds,
    query_starts: Ints,
    first_seen: Ints,
    last_seen: Ints,
    order: Ints,
    spans: Ints,
    first_own_blocks: Ints,
    skipped: tuple[int, int],
    num_tokens: tuple[int, int],
    block_size: int,
) -> tuple[Ints, Ints, BlockIds]:
    """Returns the tiles, the tokens that their entries stand for, and each column's blocks."""
    # Members from start to stop in `order`, first block and end of blocks, as in `spans`.
    runs = np.empty((len(spans) + len(order), 4), np.int32)
    runs[: len(spans)], num_runs = spans, len(spans)
    for place, sequence in enumerate(order):
        if not skipped[0] <= sequence < skipped[1]:
            runs[num_runs, 0], runs[num_runs, 1] = place, place + 1
            runs[num_runs, 2] = first_own_blocks[sequence]
            runs[num_runs, 3] = last_seen[query_starts[sequence + 1] - 1] // block_size + 1
            num_runs += 1
    num_entries = num_blocks = 0
    for run in runs[:num_runs]:
        earliest = run[3]
        for sequence in order[run[0] : run[1]]:
            num_entries += query_starts[sequence + 1] - query_starts[sequence]
            earliest = min(earliest, first_seen[query_starts[sequence]] // block_size)
        run[2] = max(run[2], earliest)
        num_blocks += run[3] - run[2]

    entries, blocks = np.empty(num_entries, np.int32), np.empty((len(tables), num_blocks), np.int32)
    tiles = np.empty((num_runs + num_entries // num_tokens[WIDE], 6), np.int32)
    num_entries = num_blocks = num_tiles = 0
    for start, stop, first_block, end_block in runs[:num_runs]:
        first_entry, table = num_entries, num_blocks - first_block
        for column in range(len(tables)):
            for block in range(first_block, end_block):
                blocks[column, table + block] = tables[column, order[start], block]
        num_blocks += end_block - first_block
        for sequence in order[start:stop]:
            for token in range(query_starts[sequence], query_starts[sequence + 1]):
                entries[num_entries] = token
                num_entries += 1
        for entry in range(first_entry, num_entries, num_tokens[WIDE]):
            tile, count = tiles[num_tiles], min(num_tokens[WIDE], num_entries - entry)
            tile[_KIND] = NARROW if count <= num_tokens[NARROW] else WIDE
            tile[_ENTRY], tile[_COUNT], tile[_TABLE] = entry, count, table
            earliest = first_seen[entries[entry]]
            for token in entries[entry : entry + count]:
                earliest = min(earliest, first_seen[token])
            tile[_START] = max(first_block * block_size, earliest)
            tile[_END] = min(end_block * block_size, last_seen[entries[entry + count - 1]] + 1)
            num_tiles += tile[_START] < tile[_END]
    return tiles[:num_tiles], entries, blocks


@compiled()
def _count_parts(lengths: Longs, num_at_once: int, unit: int) -> Longs:
    """How many tasks to make of each tile: what ends soonest, over one wave of tasks or a few."""
    total, best, best_cost = lengths.sum(), lengths, np.inf
    for waves in range(1, _MAX_WAVES + 1):
        parts, longest = np.empty_like(lengths), 0
        for i, length in enumerate(lengths):
            parts[i] = max(1, min(length * waves * num_at_once // total, length // unit))
            longest = max(longest, length // parts[i])
        count = max(1, parts.sum())
        rounds = -(-count // num_at_once)
        cost = max(longest, rounds * total / count) + rounds * _TASK_COST_KEYS
        if cost < best_cost:
            best, best_cost = parts, cost
    return best


@compiled()
def _split(tiles: Ints, num_at_once: tuple[int, int], unit: int) -> Ints:
    """Cuts long tiles along their keys. Narrow tasks come first, and of each kind the longest."""
    tasks = np.empty((len(tiles) + _MAX_WAVES * (num_at_once[0] + num_at_once[1]), 6), np.int32)
    ranks, count = np.empty(len(tasks), np.int64), 0
    for kind in (NARROW, WIDE):
        chosen = np.flatnonzero(tiles[:, _KIND] == kind)
        lengths = np.array([tiles[i, _END] - tiles[i, _START] for i in chosen], np.int64)
        for i, parts in enumerate(_count_parts(lengths, num_at_once[kind], unit)):
            index, length, units = chosen[i], lengths[i], -(-lengths[i] // unit)
            for part in range(parts):
                task, start = tasks[count], tiles[index, _START]
                for field in range(_START):
                    task[field] = tiles[index, field]
                task[_START] = start + units * part // parts * unit
                task[_END] = start + min(length, units * (part + 1) // parts * unit)
                ranks[count] = (kind << 32) - (task[_END] - task[_START])
                count += 1
    ordered: Ints = tasks[np.argsort(ranks[:count], kind="mergesort")]
    return ordered


@compiled()
def _write(
    tasks: Ints, entries: Ints, blocks: BlockIds, first_seen: Ints, last_seen: Ints, size: int
) -> Ints:
    """All but the tokens. Partial results get the rows of the output from `size` on."""
    num_parts = np.zeros(len(last_seen), np.int32)
    num_narrow = num_members = num_merges = 0
    for task in tasks:
        num_narrow, num_members = num_narrow + (task[_KIND] == NARROW), num_members + task[_COUNT]
        for token in entries[task[_ENTRY] : task[_ENTRY] + task[_COUNT]]:
            num_parts[token] += 1
            num_merges += num_parts[token] == 2
    task_at = HEADER_WORDS + len(blocks) * size * TOKEN_WORDS
    merge_at = task_at + len(tasks) * TASK_WORDS
    member_at = merge_at + num_merges * MERGE_WORDS
    blocks_at = member_at + num_members * MEMBER_WORDS
    words = np.zeros(blocks_at + blocks.size, np.int32)
    words[2 * NARROW], words[2 * NARROW + 1] = task_at, num_narrow
    words[2 * WIDE], words[2 * WIDE + 1] = (
        task_at + num_narrow * TASK_WORDS,
        len(tasks) - num_narrow,
    )
    words[2 * MERGES], words[2 * MERGES + 1] = merge_at, num_merges
    words[NUM_TOKENS], words[COLUMN_BLOCKS] = len(last_seen), blocks.shape[1]
    for index, block in enumerate(blocks.ravel()):
        words[blocks_at + index] = block

    targets, free_row = np.empty(len(last_seen), np.int32), np.int64(size)
    for token, count in enumerate(num_parts):
        targets[token] = token if count < 2 else free_row
        if count > 1:
            words[merge_at], words[merge_at + 1], words[merge_at + 2] = token, free_row, count
            merge_at, free_row = merge_at + MERGE_WORDS, free_row + count
    for task in tasks:
        words[task_at], words[task_at + 1] = member_at, task[_COUNT]
        words[task_at + 2], words[task_at + 3] = blocks_at + task[_TABLE], task[_START]
        seen_by_all = task[_END]
        for token in entries[task[_ENTRY] : task[_ENTRY] + task[_COUNT]]:
            words[member_at], words[member_at + 1] = token, last_seen[token]
            words[member_at + 2] = targets[token]
            words[member_at + 3] = first_seen[token]
            targets[token] += 1
            member_at += MEMBER_WORDS
            seen_by_all = min(seen_by_all, last_seen[token] + 1)
        words[task_at + 4], words[task_at + 5] = max(seen_by_all, task[_START]), task[_END]
        task_at += TASK_WORDS
    return words


@compiled()
def _write_tokens(
    words: Ints, token_ids: Tokens, positions: Ints, slots: Longs, carried: Ints, size: int
) -> None:
    for column in range(len(slots)):
        for token in range(size):
            at = HEADER_WORDS + (column * size + token) * TOKEN_WORDS
            words[at + 2] = -1
            if token < len(token_ids):
                words[at], words[at + 1] = token_ids[token], positions[token]
                words[at + 2] = slots[column, token]
                for axis in range(TOKEN_AXES, TOKEN_WORDS):
                    words[at + axis] = positions[token]
    for token, row in carried:
        words[HEADER_WORDS + token * TOKEN_WORDS] = ~row


def only_tokens(plan: StepPlan, size: int) -> Ints:
    """Returns the words of a step with no tasks, for a model that has no ordinary attention."""
    no_tasks = np.zeros((0, _END + 1), np.int32)
    no_blocks = np.zeros((1, 0), np.int32)
    visible = VisibleKeys(plan.positions, plan.positions)
    return write_words(plan, size, no_tasks, no_blocks[0], no_blocks, visible, plan.kv_slots[None])


def counts_of(words: Ints) -> tuple[int, ...]:
    """The lengths of the three lists."""
    return tuple(words[1:6:2].tolist())


def padding(size: int, num_columns: int = 1) -> Ints:
    """A step of `size` tokens that reads and writes no block."""
    words = np.zeros(HEADER_WORDS + num_columns * size * TOKEN_WORDS, np.int32)
    words[HEADER_WORDS + 2 :: TOKEN_WORDS] = -1
    return words

"""Finds the runs of blocks that several of a step's sequences can attend to together."""

from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import BlockIds, Ints
from warmfleet.core.jit import compiled
from warmfleet.workers.runner.plan import StepPlan


class SharedSpans(NamedTuple):
    """The runs of blocks that several sequences share, for cascade attention.

    Prefixes nest, so a sequence may be in several spans, which together cover its blocks before its
    own. The tables [1, 2, 3], [1, 2, 4] and [1, 5] give block 1 as a span of all three sequences,
    and block 2 as a span of the first two.

    A span lies before all its members' queries, so it needs no causal mask.
    """

    order: Ints  # sequences, with the members of each span next to each other
    spans: Ints  # [spans, 4]: start and stop in `order`, first block, end of blocks
    first_own_blocks: Ints  # [sequences]


def find_shared_spans(
    plan: StepPlan, block_size: int, *, min_keys: int, max_query_len: int, max_tokens: int
) -> SharedSpans:
    """Finds a step's shared spans, the outer ones first.

    A span has at least `min_keys`, and its members at most `max_query_len` tokens in this step. The
    query tokens of all spans add up to at most `max_tokens`.
    """
    tables = np.ascontiguousarray(plan.block_tables)
    min_blocks = -(-min_keys // block_size)
    limits = (min_blocks, max_query_len, max_tokens)
    # Compiled code takes its arguments, and returns the fields, by position.
    return SharedSpans(*_find(tables, plan.context_lens, plan.query_starts, block_size, *limits))


@compiled()
def _find(
    tables: BlockIds,
    context_lens: Ints,
    query_starts: Ints,
    block_size: int,
    min_blocks: int,
    max_query_len: int,
    tokens_left: int,
) -> tuple[Ints, Ints, Ints]:
    """Walks the trie of the block tables breadth first."""
    count = len(context_lens)
    order = np.empty(count, np.int32)
    shareable = np.zeros(count, np.int32)  # how many of a sequence's blocks lie before its queries
    for sequence in range(count):
        order[sequence] = sequence
        query_len = query_starts[sequence + 1] - query_starts[sequence]
        if query_len <= max_query_len:
            shareable[sequence] = (context_lens[sequence] - query_len) // block_size
    first_own = np.zeros(count, np.int32)
    spans = np.empty((count, 4), np.int32)
    num_spans = 0
    # Members from start to stop in `order`, which are known to share `depth` blocks.
    branches = [(0, count, 0)]
    for start, stop, depth in branches:
        members = order[start:stop]
        depth = _common_depth(tables, shareable, members, depth)
        num_tokens = 0
        for sequence in members:
            num_tokens += query_starts[sequence + 1] - query_starts[sequence]
        first = first_own[members[0]]
        if len(members) > 1 and depth - first >= min_blocks and num_tokens <= tokens_left:
            spans[num_spans, 0] = start
            spans[num_spans, 1] = stop
            spans[num_spans, 2] = first
            spans[num_spans, 3] = depth
            num_spans += 1
            tokens_left -= num_tokens
            for sequence in members:
                first_own[sequence] = depth
        # The members part ways here. Each two or more with the same next block are a new branch.
        next_blocks = _sort_by_block(tables, shareable, members, depth)
        run = 0
        for end in range(1, len(members) + 1):
            if end == len(members) or next_blocks[end] != next_blocks[run]:
                if end - run > 1 and next_blocks[run] >= 0:
                    branches.append((start + run, start + end, depth + 1))
                run = end
    return order, spans[:num_spans], first_own


@compiled()
def _common_depth(tables: BlockIds, shareable: Ints, members: Ints, known: int) -> int:
    """Counts the first blocks that all `members` share, of which `known` need no look."""
    first = tables[members[0]]
    depth = int(shareable[members[0]])
    for sequence in members[1:]:
        limit = min(depth, shareable[sequence])
        depth = known
        while depth < limit and tables[sequence, depth] == first[depth]:
            depth += 1
    return depth


@compiled()
def _sort_by_block(tables: BlockIds, shareable: Ints, members: Ints, depth: int) -> Ints:
    """Sorts `members` by their block at `depth`, and returns those: negative where it has none."""
    # A block and its sequence share one number, so that a plain sort orders both.
    packed = np.empty(len(members), np.int64)
    for i, sequence in enumerate(members):
        block = tables[sequence, depth] if depth < shareable[sequence] else -1
        packed[i] = np.int64(block) << 32 | sequence
    packed.sort()
    blocks = np.empty(len(members), np.int32)
    for i, entry in enumerate(packed):
        blocks[i] = entry >> 32
        members[i] = entry & 0xFFFFFFFF
    return blocks

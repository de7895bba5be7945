"""Finds the sequences of a step that can attend to a shared prefix together."""

from dataclasses import dataclass

import numpy as np

from warmfleet.core.arrays import BlockIds, Ints


@dataclass(frozen=True, slots=True)
class PrefixGroup:
    """Sequences whose first `num_blocks` blocks are the same, and lie before all their queries.

    So the prefix needs no causal mask, and each member has at least one key of its own after it.
    """

    sequences: Ints  # two or more, ascending
    num_blocks: int


def find_prefix_groups(
    block_tables: BlockIds,
    context_lens: Ints,
    query_starts: Ints,
    block_size: int,
    *,
    min_saved_tokens: int,
    max_query_len: int | None = None,
) -> list[PrefixGroup]:
    """Disjoint groups that save the most reading: `(members - 1) * prefix tokens` for each.

    A group that would save less than `min_saved_tokens` is not formed. Sequences with more than
    `max_query_len` tokens in this step join none.
    """
    if len(context_lens) < 2:
        return []
    query_lens = np.diff(query_starts)
    shareable = (context_lens - query_lens) // block_size
    if max_query_len is not None:
        shareable[query_lens > max_query_len] = 0
    sequences = np.flatnonzero(shareable).astype(np.int32)
    if len(set(block_tables[sequences, 0].tolist())) == len(sequences):
        return []

    shareable = shareable[sequences]
    tables = block_tables[sequences, : shareable.max() + 1]
    # Past its shareable blocks a row holds a value of its own, so any two rows differ somewhere.
    own = np.arange(tables.shape[1]) >= shareable[:, None]
    tables = np.ascontiguousarray(np.where(own, ~sequences[:, None], tables))
    order = np.argsort(tables.view(f"S{tables[0].nbytes}")[:, 0])
    tables, sequences = tables[order], sequences[order]
    common = (tables[1:] != tables[:-1]).argmax(axis=1).tolist()
    runs = _best_runs(common, max(1, -(-min_saved_tokens // block_size)))
    return [PrefixGroup(np.sort(sequences[start:stop]), depth) for start, stop, depth in runs]


@dataclass(slots=True)
class _Branch:
    """Sorted rows from `start` on that share `depth` blocks, and the best groups within them."""

    start: int
    depth: int
    saved: int
    runs: list[tuple[int, int, int]]


def _best_runs(common: list[int], min_saved: int) -> list[tuple[int, int, int]]:
    """Walks the trie of sorted rows bottom up: a branch is one group, or its children's groups.

    `common[i]` is the number of blocks that rows `i` and `i + 1` share. Returns (start, stop,
    blocks) for each group.
    """
    stack = [_Branch(0, 0, 0, [])]
    for stop, depth in enumerate([*common, 0], start=1):
        if depth > stack[-1].depth:
            stack.append(_Branch(stop - 1, depth, 0, []))
        while depth < stack[-1].depth:
            branch = stack.pop()
            saved = (stop - branch.start - 1) * branch.depth
            if saved > branch.saved and saved >= min_saved:
                branch.saved, branch.runs = saved, [(branch.start, stop, branch.depth)]
            if depth > stack[-1].depth:
                stack.append(_Branch(branch.start, depth, 0, []))
            stack[-1].saved += branch.saved
            stack[-1].runs += branch.runs
    return stack[0].runs

"""The rule for a hit: which prefixes a model can continue from, and which blocks each one takes.

Every block of the pool is named after a block of tokens. The columns of all cache groups are
numbered in the order of the list. Column 0 takes the tokens' hash itself, and every other column a
variant of it. So pools, tiers, leases and the index treat a block of a window or of a recurrent
state like any other.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import Bools, Hashes
from warmfleet.core.spec import CacheGroups, TailGroup

# A chat template ends a prompt with at most so many tokens that the next turn may render otherwise.
GENERATION_PROMPT_TOKENS = 8

# Multiplying by an odd number is a bijection, so no two columns get the same variant.
_ODD = np.uint64(0x9E3779B97F4A7C15)


class PrefixMatch(NamedTuple):
    """How much of a prompt is cached, in blocks of tokens."""

    num_usable: int  # the longest prefix that every cache group can continue from
    num_matched: int  # if more: the further blocks lack only their window or state


def group_hashes(groups: CacheGroups, group: TailGroup, hashes: Hashes) -> Hashes:
    """Names one group's blocks for these blocks of tokens: [len(hashes) * group.width, 2]."""
    first = _first_column(groups, group)
    return _column_hashes(hashes, first, first + group.width)


def tail_hashes(groups: CacheGroups, hashes: Hashes) -> Hashes:
    """Names all tail groups' blocks for these blocks of tokens: [len(hashes) * tail_width, 2]."""
    first = int(groups.has_full)
    return _column_hashes(hashes, first, first + groups.tail_width)


def last_column_hashes(groups: CacheGroups, hashes: Hashes) -> Hashes:
    """Names only the last column's block for each block of tokens.

    An entry's last column is evicted first, so it stands for the whole entry.
    """
    end = int(groups.has_full) + groups.tail_width
    return _column_hashes(hashes, end - 1, end)


def closing_hashes(groups: CacheGroups, block_size: int, prefix: Hashes) -> Hashes:
    """Names the tail groups' blocks that it takes to continue from `prefix`, group by group."""
    parts = [
        group_hashes(groups, group, prefix[-group.span(block_size) :]) for group in groups.tails
    ]
    return np.concatenate([prefix[:0], *parts])


def longest_prefix(
    groups: CacheGroups,
    block_size: int,
    hashes: Hashes,
    is_held: Callable[[Hashes], Bools],
    start: int = 0,
) -> PrefixMatch:
    """Finds the longest prefix of `hashes` that satisfies the hit rule of every cache group.

    Full attention's first `start` blocks count as held.

    Say that full attention holds blocks 1 to 6, and a window with a span of 2 holds 1, 3, 4 and 6.
    The window can continue after block 1 or 4, so 4 blocks are usable and 6 are matched.
    """
    num_matched = len(hashes)
    if groups.has_full:
        # The False at the end stops a prompt that is held throughout.
        num_matched = start + int(np.argmin(np.append(is_held(hashes[start:]), False)))
    if not groups.tails:
        return PrefixMatch(num_matched, num_matched)

    lengths = np.arange(1, num_matched + 1)
    is_usable = np.ones(num_matched, np.bool_)
    last_seen = 0
    for group in groups.tails:
        first = _first_column(groups, group)
        end = first + group.width
        # The last column goes first, so the others are asked about only where it is still there.
        has_entry = is_held(_column_hashes(hashes[:num_matched], end - 1, end))
        candidates = np.flatnonzero(has_entry)
        has_column = is_held(_column_hashes(hashes[candidates], first, end))
        has_entry[candidates] = has_column.reshape(-1, group.width).all(1)
        # A length is usable if the unbroken run of entries that ends there covers the span.
        last_gaps = np.maximum.accumulate(np.where(has_entry, 0, lengths))
        is_usable &= lengths - last_gaps >= np.minimum(lengths, group.span(block_size))
        if not groups.has_full:
            last_seen = max(last_seen, int(candidates.max(initial=-1)) + 1)

    num_usable = int(lengths.max(initial=0, where=is_usable))
    return PrefixMatch(num_usable, num_matched if groups.has_full else last_seen)


def prompt_ends(num_tokens: int, block_size: int) -> set[int]:
    """Returns the counts of blocks that a repeat of a prompt, or its next turn, may resume from."""
    return {(num_tokens - back) // block_size for back in (GENERATION_PROMPT_TOKENS, 1, 0)}


def _first_column(groups: CacheGroups, group: TailGroup) -> int:
    earlier = groups.entries[: groups.entries.index(group)]
    return sum(each.width for each in earlier)


def _column_hashes(hashes: Hashes, first: int, end: int) -> Hashes:
    """Names columns `first` up to `end` of each block in turn. Only the second word varies."""
    columns = np.arange(first, end, dtype=np.uint64)
    named = np.repeat(hashes[:, None], len(columns), 1)  # [blocks, columns, 2]
    named[:, :, 1] ^= columns * _ODD
    return named.reshape(-1, 2)

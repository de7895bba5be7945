"""Which prefixes a model can go on from, and the names of the blocks that each takes.

A block of a window or a state is named after its block of tokens, so pools, tiers, leases and the
index treat it as any other.
"""

from collections.abc import Callable

import numpy as np

from warmfleet.core.arrays import Bools, Hashes
from warmfleet.core.spec import CacheGroups

# A chat template ends a prompt with at most so many tokens that the next turn may render otherwise.
GENERATION_PROMPT_TOKENS = 8

_ODD = np.uint64(0x9E3779B97F4A7C15)


def lane_hashes(groups: CacheGroups, hashes: Hashes, first_lane: int = 0) -> Hashes:
    """Each block's lanes in turn. Only a hash's second word changes, and where no full attention
    takes the hash itself, the first lane does.
    """
    lanes = np.arange(first_lane, groups.num_lanes, dtype=np.uint64) + np.uint64(groups.has_full)
    named = np.repeat(hashes[:, None], len(lanes), 1)
    named[:, :, 1] ^= lanes * _ODD
    return named.reshape(-1, 2)


def last_lane_hashes(groups: CacheGroups, hashes: Hashes) -> Hashes:
    """The last lane is evicted first, so it stands for them all."""
    return lane_hashes(groups, hashes, groups.num_lanes - 1)


def longest_prefix(
    groups: CacheGroups,
    block_size: int,
    hashes: Hashes,
    is_held: Callable[[Hashes], Bools],
    start: int = 0,
) -> tuple[int, int]:
    """The leading blocks that every group can serve, and those that are cached in any form.

    Full attention's first `start` blocks count as held.
    """
    num_matched = len(hashes)
    if groups.has_full:
        num_matched = start + int(np.argmin(np.append(is_held(hashes[start:]), False)))
    if not groups.num_lanes:
        return num_matched, num_matched
    is_whole = is_held(last_lane_hashes(groups, hashes[:num_matched]))
    found = np.flatnonzero(is_whole)
    lanes = is_held(lane_hashes(groups, hashes[found]))
    is_whole[found] = lanes.reshape(-1, groups.num_lanes).all(1)
    ends = np.arange(1, num_matched + 1)
    run_starts = np.maximum.accumulate(np.where(is_whole, 0, ends))
    can_go_on = ends - run_starts >= np.minimum(ends, groups.span(block_size))
    if not groups.has_full:
        num_matched = int(found.max(initial=-1)) + 1
    return int(ends.max(initial=0, where=can_go_on)), num_matched


def closing_hashes(groups: CacheGroups, block_size: int, prefix: Hashes) -> Hashes:
    """The lanes that it takes to go on from `prefix`."""
    return lane_hashes(groups, prefix[-groups.span(block_size) :])


def prompt_ends(num_tokens: int, block_size: int) -> set[int]:
    """The counts of blocks that a repeat of a prompt, or its next turn, may go on from."""
    return {(num_tokens - back) // block_size for back in (GENERATION_PROMPT_TOKENS, 1, 0)}

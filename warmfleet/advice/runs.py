"""Cuts tokens into runs by their content, and finds one prompt's runs in another.

A block's hash covers everything before it, so one changed token renames all later blocks. A run's
digest covers only the run, and where it ends depends only on the last few tokens. So the same text
gives the same runs wherever it stands.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Ints, Tokens
from warmfleet.wire.advice import Kind

_MIX = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_HALF = np.uint64(32)
_CUT_BELOW = np.uint64(2**62)  # A quarter of the places may end a run, which then averages 9.5.
_MIN_RUN = 4
_MAX_RUN = 64
_MIN_STRETCH = 12  # tokens in a row; fewer are often alike by chance
_MIN_MOVED = 16
_EDGES = 32  # tokens that a change spoils beside itself, at the most


class Runs(NamedTuple):
    digests: NDArray[np.uint32]
    ends: Ints  # the position after each; the last run ends with the tokens, wherever that is

    def start_of(self, index: int) -> int:
        return int(self.ends[index - 1]) if index else 0

    def continued(self, later: "Runs", start: int) -> "Runs":
        """With those of tokens that begin at `start`, a little before these end."""
        ends = later.ends + np.int32(start)
        is_new = ends > self.start_of(len(self.ends) - 1)
        return Runs(
            np.concatenate([self.digests[:-1], later.digests[is_new]]),
            np.concatenate([self.ends[:-1], ends[is_new]]),
        )


def cut(tokens: Tokens, root: bytes) -> Runs:
    """Prompts with different roots share no digest."""
    pairs = tokens.astype(np.uint64)
    pairs[1:] |= pairs[:-1] << _HALF
    pairs *= _MIX[0]
    pairs ^= pairs >> _HALF
    pairs *= _MIX[1]
    places = (pairs[:-1] < _CUT_BELOW).nonzero()[0] + 1
    starts = np.concatenate([[0], places[1:][places[1:] - places[:-1] >= _MIN_RUN]])
    ends = np.concatenate([starts[1:], [len(tokens)]])
    if len(long := (ends - starts > _MAX_RUN).nonzero()[0]):
        cuts = [starts[i] + _cuts_of_repeats(pairs[starts[i] : ends[i]]) for i in long]
        starts = np.unique(np.concatenate([starts, *cuts]))
        ends = np.concatenate([starts[1:], [len(tokens)]])
    sums = np.add.reduceat(pairs, starts) ^ np.uint64(int.from_bytes(root[:8]))
    digests = (sums * _MIX[0] >> _HALF).astype(np.uint32)
    return Runs(digests, ends.astype(np.int32))


def _cuts_of_repeats(pairs: NDArray[np.uint64]) -> NDArray[np.intp]:
    """A phrase that repeats may have no place to end a run. It gets one in each repeat."""
    quarter = len(pairs) // 4
    return np.flatnonzero(pairs == pairs[quarter:-quarter].min())


def num_shared(new: Runs, old: Runs) -> int:
    """How many runs both begin with."""
    size = min(len(new.digests), len(old.digests))
    differs = new.digests[:size] != old.digests[:size]
    first = int(differs.argmax())
    return first if differs[first] else size


@dataclass(frozen=True, slots=True)
class Overlap:
    """What follows the first difference between a new prompt and an old one, in both of them."""

    starts: Ints  # of each stretch of such tokens, in the new prompt
    ends: Ints
    kind: Kind
    shift: int  # how much later the first of them stands in the new prompt

    def num_between(self, start: int, end: int) -> int:
        sizes = np.minimum(self.ends, end) - np.maximum(self.starts, start)
        return int(np.maximum(sizes, 0).sum())


def overlap(new: Runs, old: Runs, first: int) -> Overlap | None:
    """`first` is their `num_shared`. Text that only repeats the shared part does not count."""
    ours, theirs = new.digests[first:], old.digests[first:]
    if not (len(ours) and len(theirs)):
        return None
    # A run that repeats is paired in order, and so is found no more often than it was there.
    our_order, their_order = ours.argsort(kind="stable"), theirs.argsort(kind="stable")
    ours, theirs = ours[our_order], theirs[their_order]
    repeat = np.arange(len(ours)) - ours.searchsorted(ours)
    at = theirs.searchsorted(ours) + repeat
    is_found = (at < len(theirs)) & (theirs.take(at, mode="clip") == ours)
    if not is_found.any():
        return None
    source = np.full(len(ours) + 2, -1)  # the old run of each new one, between two that have none
    source[our_order[is_found] + 1] = their_order[at[is_found]]

    bounds = np.concatenate([[new.start_of(first)], new.ends[first:]], dtype=np.int32)
    is_known = source >= 0
    edges = bounds[(is_known[1:] != is_known[:-1]).nonzero()[0]]
    starts, ends = edges[::2], edges[1::2]
    is_long = ends - starts >= _MIN_STRETCH
    if not is_long.any():
        return None

    # Only a run that each has once tells where its text came from.
    is_single = is_found & (theirs.searchsorted(ours, "right") - at + repeat == 1)
    is_single &= ours.searchsorted(ours, "right") - ours.searchsorted(ours) == 1
    single = np.sort(our_order[is_single])
    kind, shift = _movement(
        bounds[single + 1] - bounds[0],
        old.ends[first + source[single + 1]] - bounds[0],
        bounds[single + 1] - bounds[single],
    )
    return Overlap(starts[is_long], ends[is_long], kind, shift)


def _movement(new_ends: Ints, old_ends: Ints, sizes: Ints) -> tuple[Kind, int]:
    """From the runs that both have, with their ends counted from the first difference."""
    shifts = new_ends - old_ends
    together = (shifts[1:] == shifts[:-1]).nonzero()[0]
    if not len(together):
        return "changed", 0
    first = together[0]
    shift = int(shifts[first])
    added, skipped = (int(ends[first] - sizes[first]) for ends in (new_ends, old_ends))
    overtaken = int(sizes[first:][old_ends[first:] <= skipped].sum())
    if overtaken >= max(_MIN_MOVED, skipped // 4):
        return "reordered", shift
    if abs(shift) >= _MIN_MOVED and min(added, skipped) <= _EDGES:
        return "inserted" if shift > 0 else "removed", shift
    return "changed", shift

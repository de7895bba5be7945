"""Cuts tokens into runs by their content, and finds one prompt's runs in another.

A block's hash covers everything before it, so one changed token renames all later blocks. A run's
digest covers only the run, and where it ends depends only on the last few tokens. So the same text
gives the same runs wherever it stands.

If an old prompt is the runs `A B C D` and a new one `A X C D`, the cache gives only `A`. Their
overlap is `C D`: the tokens that the change from `B` to `X` has cost.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from warmfleet.core.arrays import Bools, Ints, Tokens
from warmfleet.core.memo import Memo
from warmfleet.wire.advice import Kind

_MIX = (np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93))  # odd multipliers
_HALF = np.uint64(32)
_CUT_BELOW = np.uint64(2**62)  # A quarter of the places may end a run, which then averages 9.5.
_MIN_RUN = 4  # tokens
_MAX_RUN = 64
_MIN_STRETCH = 12  # tokens in a row; fewer are often alike by chance
_MIN_MOVED = 16  # tokens; a smaller move counts as a change in place
_EDGES = 32  # tokens that a change spoils beside itself, at the most
_WINDOW_TOKENS = 4096  # whose runs are remembered together
_PACKED_RUN = np.dtype([("digest", "<u4"), ("end", "<i4")])


class Runs(NamedTuple):
    """Holds a prompt as runs of tokens. Both arrays are [runs]."""

    digests: NDArray[np.uint32]
    ends: Ints  # the position after each; the last run ends with the tokens, wherever that is

    def start_of(self, index: int) -> int:
        """Returns the position of a run's first token."""
        return int(self.ends[index - 1]) if index else 0

    def continued(self, later: "Runs", start: int) -> "Runs":
        """Appends the runs of later tokens that begin at `start`, a little before these end."""
        ends = later.ends + np.int32(start)
        # Our last run was cut short by the end of the tokens, so it is replaced.
        is_new = ends > self.start_of(len(self.ends) - 1)
        return Runs(
            np.concatenate([self.digests[:-1], later.digests[is_new]]),
            np.concatenate([self.ends[:-1], ends[is_new]]),
        )


def cut(tokens: Tokens, root: bytes, head: bytes = b"") -> Runs:
    """Cuts tokens into runs, and digests each. Prompts with different roots share no digest.

    With the `head` of a prompt, `tokens` are its rest, from `rest_start(head)` on.
    """
    if not head:
        return _cut_window(tokens, root, is_resumed=False).runs
    rest = _cut_window(tokens, root, is_resumed=True).runs
    known = np.frombuffer(head, _PACKED_RUN)
    return Runs(
        np.concatenate([known["digest"], rest.digests]),
        np.concatenate([known["end"], rest.ends + np.int32(rest_start(head))]),
    )


def cut_each(prompts: Sequence[Tokens], roots: Sequence[bytes]) -> list[Runs]:
    """Returns what `cut` gives for each prompt, in one pass over them all.

    For a short prompt, NumPy's calls cost far more than its tokens do.
    """
    sizes = np.array([len(prompt) for prompt in prompts])
    firsts = sizes.cumsum() - sizes  # [prompts]
    pairs = _hash_pairs(np.concatenate(prompts), firsts)

    # As in `_cut_window`. A prompt's start is a place too, and the next place starts no run.
    is_first = np.zeros(len(pairs), np.bool_)
    is_first[firsts] = True
    is_place = is_first.copy()
    is_place[1:] |= pairs[:-1] < _CUT_BELOW
    places = is_place.nonzero()[0]
    is_start = is_first[places]
    is_start[1:] |= (places[1:] - places[:-1] >= _MIN_RUN) & ~is_start[:-1]
    starts, ends = _with_short_runs(pairs, places[is_start])

    bounds = np.append(starts.searchsorted(firsts), len(starts))  # [prompts + 1], in runs
    num_runs = np.diff(bounds)
    seeds = np.array([_seed_of(root) for root in roots], np.uint64)
    digests = _digests(pairs, starts, seeds.repeat(num_runs))
    own_ends = (ends - firsts.repeat(num_runs)).astype(np.int32)
    # Copies let the table free one prompt's runs while it keeps another's.
    return [
        Runs(digests[start:end].copy(), own_ends[start:end].copy())
        for start, end in itertools.pairwise(bounds.tolist())
    ]


def cut_head(tokens: Tokens, root: bytes, memo: Memo) -> bytes:
    """Returns the packed runs of all but the last few thousand tokens of a prompt.

    It goes window by window, and the next turn of a chat finds those in the memo.
    """
    windows: list[bytes] = []
    start = 0
    while start + _WINDOW_TOKENS < len(tokens):
        window = tokens[start : start + _WINDOW_TOKENS]
        digest = xxh3_128_digest(b"%b%d:%b" % (root, start, window.tobytes()))
        packed = memo.get("advice_runs", digest)
        if packed is None:
            packed = _settled_runs(window, root, start)
            memo.put("advice_runs", digest, packed)
        if not packed:  # The window only repeats a phrase, and has no place to go on from.
            break
        windows.append(packed)
        start = rest_start(packed)
    return b"".join(windows)


def rest_start(head: bytes) -> int:
    """Returns where the tokens after a head begin. The first is the head's last, for its hash."""
    return int.from_bytes(head[-4:], "little") - 1 if head else 0


def _settled_runs(window: Tokens, root: bytes, start: int) -> bytes:
    """Packs those runs of the window at `start` that no later token can change."""
    runs, num_settled_tokens = _cut_window(window, root, is_resumed=start > 0)
    packed = np.empty(runs.ends.searchsorted(num_settled_tokens, "right"), _PACKED_RUN)
    packed["digest"] = runs.digests[: len(packed)]
    packed["end"] = runs.ends[: len(packed)] + start
    return packed.tobytes()


class _CutWindow(NamedTuple):
    runs: Runs
    num_settled_tokens: int  # up to the last start of a run that depends only on earlier tokens


def _cut_window(tokens: Tokens, root: bytes, is_resumed: bool) -> _CutWindow:
    """Cuts some tokens into runs. If `is_resumed`, the first token is the end of an earlier run."""
    pairs = _hash_pairs(tokens)
    # A run may start after any small hash, if the last such place is far enough behind.
    is_small = pairs[:-1] < _CUT_BELOW
    if is_resumed:
        is_small[0] = True  # as it was with the token before it
    places = is_small.nonzero()[0] + 1
    is_far_enough = places[1:] - places[:-1] >= _MIN_RUN
    starts = np.concatenate([[int(is_resumed)], places[1:][is_far_enough]])  # [runs]
    num_settled_tokens = int(starts[-1])
    starts, ends = _with_short_runs(pairs, starts)
    digests = _digests(pairs, starts, np.uint64(_seed_of(root)))
    return _CutWindow(Runs(digests, ends.astype(np.int32)), num_settled_tokens)


def _hash_pairs(tokens: Tokens, firsts: NDArray[np.intp] | None = None) -> NDArray[np.uint64]:
    """Hashes each token with the one before it. Those at `firsts` begin a prompt, and have none."""
    pairs = tokens.astype(np.uint64)  # [tokens]
    pairs[1:] |= pairs[:-1] << _HALF
    if firsts is not None:
        pairs[firsts] = tokens[firsts]
    pairs *= _MIX[0]
    pairs ^= pairs >> _HALF
    pairs *= _MIX[1]
    return pairs


def _with_short_runs(
    pairs: NDArray[np.uint64], starts: NDArray[np.intp]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Cuts the runs that are too long again, and returns the starts and the ends of all."""
    ends = np.concatenate([starts[1:], [len(pairs)]])
    too_long = (ends - starts > _MAX_RUN).nonzero()[0]
    if len(too_long):
        cuts = [starts[i] + _cuts_of_repeats(pairs[starts[i] : ends[i]]) for i in too_long]
        starts = np.unique(np.concatenate([starts, *cuts]))
        ends = np.concatenate([starts[1:], [len(pairs)]])
    return starts, ends


def _seed_of(root: bytes) -> int:
    return int.from_bytes(root[:8])


def _digests(
    pairs: NDArray[np.uint64], starts: NDArray[np.intp], seeds: np.uint64 | NDArray[np.uint64]
) -> NDArray[np.uint32]:
    sums = np.add.reduceat(pairs, starts) ^ seeds
    return (sums * _MIX[0] >> _HALF).astype(np.uint32)


def _cuts_of_repeats(pairs: NDArray[np.uint64]) -> NDArray[np.intp]:
    """Returns a cut in each repeat of a phrase that has no place to end a run of its own."""
    quarter = len(pairs) // 4
    return np.flatnonzero(pairs == pairs[quarter:-quarter].min())


def num_shared(new: Runs, old: Runs) -> int:
    """Counts the runs that both prompts begin with."""
    size = min(len(new.digests), len(old.digests))
    differs = new.digests[:size] != old.digests[:size]
    first = int(differs.argmax())
    return first if differs[first] else size


@dataclass(frozen=True, slots=True)
class Overlap:
    """Holds the text that a new prompt and an old one both have, after their first difference."""

    starts: Ints  # of each stretch of such tokens, in the new prompt
    ends: Ints
    kind: Kind
    shift: int  # how much later the first of them stands in the new prompt

    def num_between(self, start: int, end: int) -> int:
        """Counts the tokens of that text from position `start` up to `end` of the new prompt."""
        sizes = np.minimum(self.ends, end) - np.maximum(self.starts, start)
        return int(np.maximum(sizes, 0).sum())


def overlap(new: Runs, old: Runs, first: int) -> Overlap | None:
    """Finds the text that both prompts have after their first difference, if there is any.

    `first` is their `num_shared`. Text that only repeats the shared part does not count.
    """
    if first == len(new.digests) or first == len(old.digests):
        return None
    # From here on, runs are counted from `first`.
    sources, is_single = _pair_up(new.digests[first:], old.digests[first:])
    bounds = np.concatenate([[new.start_of(first)], new.ends[first:]], dtype=np.int32)  # [runs + 1]

    # A stretch starts or ends where a known run meets an unknown one, or the edge.
    is_known = np.concatenate([[False], sources >= 0, [False]])
    edges = bounds[is_known[1:] != is_known[:-1]]
    starts = edges[::2]
    ends = edges[1::2]
    is_long = ends - starts >= _MIN_STRETCH
    if not is_long.any():
        return None

    # Only a run that each prompt has once tells where its text came from.
    single = is_single.nonzero()[0]
    kind, shift = _movement(
        new_ends=bounds[single + 1] - bounds[0],
        old_ends=old.ends[first + sources[single]] - bounds[0],
        sizes=bounds[single + 1] - bounds[single],
    )
    return Overlap(starts[is_long], ends[is_long], kind, shift)


def _pair_up(new: NDArray[np.uint32], old: NDArray[np.uint32]) -> tuple[NDArray[np.intp], Bools]:
    """Returns for each new digest its position in `old` or -1, and whether both have it just once.

    A digest that repeats is paired in order, and so is found no more often than `old` has it.
    """
    new_order = new.argsort(kind="stable")
    old_order = old.argsort(kind="stable")
    new = new[new_order]
    old = old[old_order]
    # Each of these is [new runs], in sorted order.
    first_in_new = new.searchsorted(new)
    first_in_old = old.searchsorted(new)
    count_in_new = new.searchsorted(new, "right") - first_in_new
    count_in_old = old.searchsorted(new, "right") - first_in_old
    num_before = np.arange(len(new)) - first_in_new  # earlier runs with the same digest
    is_found = num_before < count_in_old

    sources = np.full(len(new), -1)
    sources[new_order[is_found]] = old_order[(first_in_old + num_before)[is_found]]
    is_single = np.empty(len(new), np.bool_)
    is_single[new_order] = (count_in_new == 1) & (count_in_old == 1)
    return sources, is_single


def _movement(new_ends: Ints, old_ends: Ints, sizes: Ints) -> tuple[Kind, int]:
    """Returns the kind of edit that moved the runs that both prompts have, and by how many tokens.

    The arrays are [runs] in the new prompt's order, with ends counted from the first difference.
    """
    shifts = new_ends - old_ends
    # One run alone may match by chance, so go by the first two that moved together.
    together = (shifts[1:] == shifts[:-1]).nonzero()[0]
    if not len(together):
        return "changed", 0
    first = together[0]
    shift = int(shifts[first])
    added = int(new_ends[first] - sizes[first])  # tokens ahead of that run, in the new prompt
    skipped = int(old_ends[first] - sizes[first])  # and in the old one
    # These were ahead of it in the old prompt, and come after it in the new.
    overtaken = int(sizes[first:][old_ends[first:] <= skipped].sum())
    if overtaken >= max(_MIN_MOVED, skipped // 4):
        return "reordered", shift
    if abs(shift) >= _MIN_MOVED and min(added, skipped) <= _EDGES:
        kind: Kind = "inserted" if shift > 0 else "removed"
        return kind, shift
    return "changed", shift

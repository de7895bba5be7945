"""Decides which worker the fleet misses least, and who gets a leaving worker's prefixes."""

import bisect
from collections import defaultdict

from warmfleet.controller.state import ControllerState
from warmfleet.core.arrays import Hashes
from warmfleet.wire.placement import Member
from warmfleet.wire.reports import WorkerStats

_HORIZON_S = 60.0
_LEAST_CHANCE = 0.05  # of a block of which nothing has been learned


def rank_leavers(state: ControllerState) -> list[int]:
    """By the blocks of its work and pins, and the hits that those only it has would get soon."""
    sole = state.index.count_sole_blocks()
    costs: dict[int, float] = {
        view.member.worker_id: sole[view.member.worker_id] * _chance_of_reuse(view.stats)
        + view.stats.running_blocks
        + view.stats.queued_tokens / state.block_size
        for view in state.workers()
    }
    return sorted(costs, key=lambda slot: (costs[slot], -slot))


class Heirs:
    """Each worker that stays takes what fits in its free blocks, and in one worker's share of its
    cached ones: as much as one pool for the whole fleet would keep of the leaver's.
    """

    def __init__(self, state: ControllerState, leaver: int) -> None:
        self._index = state.index
        groups = state.index.groups
        self._has_full, self._num_lanes = groups.has_full, groups.tail_width
        self._span = groups.span(state.block_size)
        views = [v for v in state.workers() if v.member.worker_id != leaver and not v.draining]
        self._members = {view.member.worker_id: view.member for view in views}
        self._room = {
            view.member.worker_id: view.stats.free_blocks
            + view.stats.cached_blocks // (len(views) + 1)
            for view in views
        }
        self._named: defaultdict[int, set[int]] = defaultdict(set)  # the blocks that each will get

    def name(self, prefix: Hashes) -> Member | None:
        """The worker that lacks least of it. None if one has it all, or if none has room."""
        stored, keys = self._index.match(prefix).stored, prefix[:, 0].tolist()
        num_lanes = min(len(keys), self._span) * self._num_lanes
        lacking = {}
        for slot in self._members:
            if stored[slot] == len(keys):
                return None
            held = _count_leading(keys, self._named[slot], int(stored[slot]))
            lacking[slot] = (len(keys) - held) * self._has_full + num_lanes
        fitting = [slot for slot, count in lacking.items() if count <= self._room[slot]]
        heir = min(fitting, key=lambda slot: (lacking[slot], -self._room[slot]), default=None)
        if heir is None or not lacking[heir]:
            return None
        self._room[heir] -= lacking[heir]
        self._named[heir].update(keys[stored[heir] :])
        return self._members[heir]


def _chance_of_reuse(stats: WorkerStats) -> float:
    """Of one of its cached blocks, within the horizon."""
    hits = sum(n / (1 + 2**level / _HORIZON_S) for level, n in enumerate(stats.blocks_by_worth))
    return max(_LEAST_CHANCE, float(hits) / max(1, stats.cached_blocks))


def _count_leading(keys: list[int], named: set[int], start: int) -> int:
    return bisect.bisect(keys, False, start, key=lambda key: key not in named)

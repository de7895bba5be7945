"""Decides which worker the fleet misses least, and who gets a leaving worker's prefixes."""

import bisect
from collections import defaultdict

from warmfleet.controller.state import ControllerState
from warmfleet.core.arrays import Hashes
from warmfleet.wire.placement import Member
from warmfleet.wire.reports import WorkerStats

_HORIZON_S = 60.0
_LEAST_CHANCE = 0.05  # of reuse, for a block of which eviction has learned nothing


def rank_leavers(state: ControllerState) -> list[int]:
    """Lists the workers by what their leaving would cost, the cheapest first.

    The cost is in blocks: those of a worker's requests and pins, and the hits that the blocks which
    only it has would soon get. Of equal workers, the one with the highest id comes first.
    """
    sole_blocks = state.index.count_sole_blocks()
    costs: dict[int, float] = {}
    for view in state.workers():
        worker_id = view.member.worker_id
        lost_hits = sole_blocks[worker_id] * _chance_of_reuse(view.stats)
        queued_blocks = view.stats.queued_tokens / state.block_size
        costs[worker_id] = lost_hits + view.stats.running_blocks + queued_blocks
    return sorted(costs, key=lambda worker_id: (costs[worker_id], -worker_id))


class HandoverPlanner:
    """Chooses a receiver for each prefix that a leaving worker hands over.

    Each worker that stays takes what fits in its free blocks, and in one worker's share of its
    cached ones. That is as much as one pool for the whole fleet would keep of the leaver's.
    """

    def __init__(self, state: ControllerState, leaver: int) -> None:
        self._index = state.index
        self._groups = state.index.groups
        self._span = self._groups.span(state.block_size)
        staying = [
            view
            for view in state.workers()
            if view.member.worker_id != leaver and not view.draining
        ]
        self._members: dict[int, Member] = {}
        self._room: dict[int, int] = {}  # in blocks
        for view in staying:
            cached_share = view.stats.cached_blocks // (len(staying) + 1)
            self._members[view.member.worker_id] = view.member
            self._room[view.member.worker_id] = view.stats.free_blocks + cached_share
        # The blocks that each worker is going to get, by the first word of their hashes.
        self._assigned: defaultdict[int, set[int]] = defaultdict(set)

    def name(self, prefix: Hashes) -> Member | None:
        """Returns the worker that lacks least of a prefix and has room for the rest.

        It returns None if some worker has the whole prefix, or if none has room.
        """
        stored = self._index.match(prefix).stored
        words = prefix[:, 0].tolist()
        num_tail_blocks = min(len(words), self._span) * self._groups.tail_width
        lacking = {}
        for worker_id in self._members:
            if stored[worker_id] == len(words):
                return None
            lacking[worker_id] = num_tail_blocks
            if self._groups.has_full:
                num_held = _count_leading(words, self._assigned[worker_id], int(stored[worker_id]))
                lacking[worker_id] += len(words) - num_held

        fitting = [each for each, count in lacking.items() if count <= self._room[each]]
        receiver = min(fitting, key=lambda each: (lacking[each], -self._room[each]), default=None)
        if receiver is None or not lacking[receiver]:
            return None
        self._room[receiver] -= lacking[receiver]
        self._assigned[receiver].update(words[stored[receiver] :])
        return self._members[receiver]


def _chance_of_reuse(stats: WorkerStats) -> float:
    """Returns the chance that one of a worker's cached blocks is hit within the horizon."""
    hits = sum(
        num_blocks / (1 + 2**level / _HORIZON_S)
        for level, num_blocks in enumerate(stats.blocks_by_worth)
    )
    return max(_LEAST_CHANCE, float(hits) / max(1, stats.cached_blocks))


def _count_leading(words: list[int], assigned: set[int], start: int) -> int:
    """Returns where the assigned blocks after `start` end. Chained hashes make them a run."""
    return bisect.bisect(words, False, start, key=lambda word: word not in assigned)

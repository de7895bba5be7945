"""Replays one trace at several pool sizes, under several policies."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from warmfleet.core.arrays import Longs
from warmfleet.core.jit import compiled
from warmfleet.core.options import Eviction, Routing
from warmfleet.simulator.options import SimulationOptions
from warmfleet.simulator.replay import Outcome, replay
from warmfleet.simulator.trace import Trace

# The hit rate of one pool that knows the future: a bound for any eviction and placement.


def clairvoyant_hit_rates(trace: Trace, capacities: Sequence[int]) -> list[float]:
    """For each number of blocks, by Belady's rule: drop the block whose next use is furthest.

    Requests run in their order of arrival and take no room while they run.
    """
    keys = np.concatenate([request.hashes[:, 0] for request in trace.requests])
    worth = np.zeros(len(keys), np.int64)  # the tokens that a hit saves; none in an output
    start = 0
    for request in trace.requests:
        num_full, tail = divmod(request.num_prompt_tokens, trace.block_size)
        worth[start : start + num_full] = trace.block_size
        if not tail:
            worth[start + num_full - 1] -= 1  # A prompt's last token is always computed.
        start += len(request.hashes)
    order = np.argsort(keys, kind="stable")
    is_reused = (keys[order[:-1]] == keys[order[1:]]) & (worth[order[1:]] > 0)
    next_use = np.zeros(len(keys), np.int64)  # 0 for never
    next_use[order[:-1][is_reused]] = order[1:][is_reused]
    total = trace.num_prompt_tokens
    return [_hit_tokens(next_use, worth, capacity) / total for capacity in capacities]


@compiled()
def _hit_tokens(next_use: Longs, worth: Longs, capacity: int) -> int:
    is_kept_for = np.zeros(len(next_use), np.bool_)
    furthest = [0]  # a heap of negated uses; those in the past sink, and never come up
    num_kept = hit_tokens = 0
    for use in range(len(next_use)):
        if is_kept_for[use]:
            hit_tokens += worth[use]
            num_kept -= 1
        if next_use[use]:
            is_kept_for[next_use[use]] = True
            heapq.heappush(furthest, -next_use[use])
            if num_kept == capacity:
                is_kept_for[-heapq.heappop(furthest)] = False
            else:
                num_kept += 1
    return hit_tokens


# Replays one trace at several pool sizes, under several policies.


@dataclass(frozen=True, slots=True)
class Run:
    routing: Routing
    eviction: Eviction
    outcome: Outcome

    @property
    def policy(self) -> str:
        return f"{self.routing}, {self.eviction}"


@dataclass(frozen=True, slots=True)
class Point:
    num_blocks: int  # of each worker
    clairvoyant_hit_rate: float
    runs: tuple[Run, ...]


def sweep(trace: Trace, options: SimulationOptions, sizes: Sequence[int]) -> Iterator[Point]:
    """Runs `options.routing` under both evictions, and a fleet under round robin with LRU too."""
    policies: list[tuple[Routing, Eviction]] = [
        (options.routing, "adaptive"),
        (options.routing, "lru"),
    ]
    if options.workers > 1 and options.routing != "round-robin":
        policies.append(("round-robin", "lru"))
    num_workers = options.max_workers or options.workers
    bounds = clairvoyant_hit_rates(trace, [num_workers * size for size in sizes])
    for size, bound in zip(sizes, bounds, strict=True):
        runs = []
        for routing, eviction in policies:
            changes = {"num_blocks": size, "routing": routing, "eviction": eviction}
            if routing != options.routing:  # Round robin makes no split.
                changes["prefill_workers"] = 0
            runs.append(Run(routing, eviction, replay(trace, options.model_copy(update=changes))))
        yield Point(size, bound, tuple(runs))

"""Replays one trace at several pool sizes, under several policies, beside the best possible."""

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


@dataclass(frozen=True, slots=True)
class Run:
    """Holds the outcome of one policy at one pool size."""

    routing: Routing
    eviction: Eviction
    outcome: Outcome

    @property
    def policy(self) -> str:
        """Returns the policy's name, for a table or a legend."""
        return f"{self.routing}, {self.eviction}"


@dataclass(frozen=True, slots=True)
class Point:
    """Holds the runs of every policy at one pool size, and their upper bound."""

    num_blocks: int  # of each worker
    clairvoyant_hit_rate: float
    runs: tuple[Run, ...]


def sweep(trace: Trace, options: SimulationOptions, sizes: Sequence[int]) -> Iterator[Point]:
    """Yields a point for each pool size, as soon as its runs have ended.

    It runs `options.routing` under both evictions. With several workers it adds round robin with
    LRU, as the baseline that knows nothing of the cache.
    """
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
            outcome = replay(trace, options.model_copy(update=changes))
            runs.append(Run(routing, eviction, outcome))
        yield Point(size, bound, tuple(runs))


def clairvoyant_hit_rates(trace: Trace, capacities: Sequence[int]) -> list[float]:
    """Returns the hit rate of one pool that knows the future, for each number of blocks.

    The pool follows Belady's rule, and drops the block whose next use is furthest away. Requests
    run in their order of arrival and take no room while they run. So this is an upper bound for
    any eviction and any placement.
    """
    # A *use* is one block of one request. All arrays here are [uses], in the order of the trace.
    keys = np.concatenate([request.hashes[:, 0] for request in trace.requests])
    tokens_saved = _tokens_saved_by_hits(trace, len(keys))

    # A stable sort puts the uses of each block side by side, in the order of time.
    order = np.argsort(keys, kind="stable")
    earlier = order[:-1]
    later = order[1:]
    is_reused = (keys[earlier] == keys[later]) & (tokens_saved[later] > 0)
    next_use = np.zeros(len(keys), np.int64)  # 0 for never, since use 0 follows no other
    next_use[earlier[is_reused]] = later[is_reused]

    total = trace.num_prompt_tokens
    return [_hit_tokens(next_use, tokens_saved, capacity) / total for capacity in capacities]


def _tokens_saved_by_hits(trace: Trace, num_uses: int) -> Longs:
    """Returns the tokens that a hit would save at each use of a block: none in an output."""
    tokens_saved = np.zeros(num_uses, np.int64)
    start = 0
    for request in trace.requests:
        num_full, num_left_over = divmod(request.num_prompt_tokens, trace.block_size)
        tokens_saved[start : start + num_full] = trace.block_size
        if not num_left_over:
            tokens_saved[start + num_full - 1] -= 1  # A prompt's last token is always computed.
        start += len(request.hashes)
    return tokens_saved


@compiled()
def _hit_tokens(next_use: Longs, tokens_saved: Longs, capacity: int) -> int:
    """Counts the tokens that Belady's rule saves with `capacity` blocks."""
    is_kept_for = np.zeros(len(next_use), np.bool_)  # whether a cached block waits for this use
    # A heap of negated uses. Those in the past sink, and never come up. The 0 gives numba its type.
    furthest = [0]
    num_kept = 0
    hit_tokens = 0
    for use in range(len(next_use)):
        if is_kept_for[use]:
            hit_tokens += tokens_saved[use]
            num_kept -= 1
        if next_use[use]:
            is_kept_for[next_use[use]] = True
            heapq.heappush(furthest, -next_use[use])
            if num_kept == capacity:
                is_kept_for[-heapq.heappop(furthest)] = False
            else:
                num_kept += 1
    return hit_tokens

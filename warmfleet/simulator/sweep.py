"""Replays one trace at several pool sizes, under several policies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from warmfleet.core.options import Eviction, Routing
from warmfleet.simulator.clairvoyant import clairvoyant_hit_rates
from warmfleet.simulator.options import SimulationOptions
from warmfleet.simulator.replay import Outcome, replay
from warmfleet.simulator.trace import Trace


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

"""The controller's index and placement on one core, with 256 workers and 10 million blocks.

python benchmarks/index.py
"""

import argparse
import itertools
import statistics
import time

import numpy as np
import psutil
import reporting

from warmfleet.cache.events import DEVICE_REMOVED, DEVICE_STORED, NO_EVENTS, CacheEvents
from warmfleet.controller.state import ControllerState
from warmfleet.wire.placement import Member, PlaceRequest
from warmfleet.wire.reports import EngineNews, WorkerReport, WorkerStats

BLOCK_SIZE = 16
PROMPT_BLOCKS = 512
ROUNDS = 300


class Fleet:
    """Feeds a controller the reports of workers whose hashes are random."""

    def __init__(self, num_workers: int, num_blocks: int) -> None:
        self.state = ControllerState("cache-aware", BLOCK_SIZE, hang_timeout_s=1e9)
        self.members = [Member(slot, 1, str(slot)) for slot in range(num_workers)]
        self.random = np.random.default_rng(0)
        self._stats = WorkerStats(
            cached_blocks=num_blocks, prefill_tokens_per_s=1e4, pull_tokens_per_s=1e5
        )
        self._sequence = [itertools.count() for _ in self.members]

    def hashes(self, count: int) -> np.ndarray:
        return self.random.integers(0, 2**64, (count, 2), dtype=np.uint64)

    def report(self, slot: int, events: CacheEvents = NO_EVENTS, **news) -> float:
        """Returns the seconds that the controller took."""
        news = EngineNews(self._stats, events, **news)
        report = WorkerReport(self.members[slot], next(self._sequence[slot]), news)
        start = time.perf_counter()
        wants_snapshot = self.state.apply(report, 0.0)
        elapsed = time.perf_counter() - start
        assert not wants_snapshot
        return elapsed


def events_per_s(fleet: Fleet, held: np.ndarray, batch: int) -> float:
    """Full pools: each report evicts as many blocks as it stores."""
    half, elapsed, num_reports = batch // 2, 0.0, min(4000, 2_000_000 // batch)
    for number in range(num_reports):
        slot = number % len(held)
        start = fleet.random.integers(held.shape[1] - half)
        old, new = held[slot, start : start + half], fleet.hashes(half)
        parts = CacheEvents.of(old, DEVICE_REMOVED), CacheEvents.of(new, DEVICE_STORED)
        elapsed += fleet.report(slot, CacheEvents.join(*parts))
        old[:] = new
    return num_reports * batch / elapsed


def placement_us(fleet: Fleet, prompts: list[np.ndarray]) -> tuple[float, float]:
    """The median and the 99th percentile. Each prompt is new to the CPU's caches."""
    times = []
    for key, hashes in enumerate(prompts):
        request = PlaceRequest(key, hashes, len(hashes) * BLOCK_SIZE + 5, 256)
        start = time.perf_counter()
        fleet.state.place(request, 0.0)
        times.append(1e6 * (time.perf_counter() - start))
    for key in range(len(prompts)):
        fleet.state.release(key)
    return statistics.median(times), float(np.quantile(times, 0.99))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=256)
    parser.add_argument("--blocks", type=int, default=10_000_000, help="in the whole fleet")
    arguments = parser.parse_args()
    num_workers, per_worker = arguments.workers, -(-arguments.blocks // arguments.workers)
    fleet = Fleet(num_workers, per_worker)
    held = fleet.hashes(num_workers * per_worker).reshape(num_workers, per_worker, 2)

    resident = psutil.Process().memory_info().rss
    fills = [
        fleet.report(slot, CacheEvents.of(held[slot], DEVICE_STORED), is_snapshot=True)
        for slot in range(num_workers)
    ]
    reporting.figure(
        f"rebuild from snapshots: {sum(fills):.2f} s; longest stall {max(fills):.2f} s"
    )
    for batch in 64, 256, 1024, 4096:
        rate = events_per_s(fleet, held, min(batch, per_worker))
        reporting.figure(f"events, {batch} in a report: {rate / 1e6:.1f} million a second")
    entries = fleet.state.index_stats().entries
    resident = psutil.Process().memory_info().rss - resident
    reporting.figure(
        f"{entries:,} entries: {fleet.state.index.num_bytes / entries:.1f} bytes each in arrays, "
        f"{resident / entries:.1f} resident"
    )

    shared = [fleet.hashes(PROMPT_BLOCKS) for _ in range(ROUNDS)]
    everywhere = CacheEvents.of(np.concatenate(shared), DEVICE_STORED)
    for slot in range(num_workers):
        fleet.report(slot, everywhere)
    cases = {
        "nobody holds": [fleet.hashes(PROMPT_BLOCKS) for _ in range(ROUNDS)],
        "one worker holds": [held[slot, :PROMPT_BLOCKS] for slot in range(num_workers)],
        "every worker holds": shared,
        "every worker holds half of": [
            np.concatenate([hashes[: PROMPT_BLOCKS // 2], fleet.hashes(PROMPT_BLOCKS // 2)])
            for hashes in shared
        ],
    }
    for name, prompts in cases.items():
        median, tail = placement_us(fleet, prompts)
        reporting.figure(
            f"place a prompt that {name}: median {median:.0f} us, 99th percentile {tail:.0f} us"
        )

    start = time.perf_counter()
    fleet.state.disconnect(fleet.members[0])
    reporting.figure(f"forget a worker: {1e3 * (time.perf_counter() - start):.0f} ms")


if __name__ == "__main__":
    main()

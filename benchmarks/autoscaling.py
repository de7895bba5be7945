"""An autoscaled fleet beside one sized for the peak, on a trace whose load swings fourfold.

    python benchmarks/autoscaling.py conversation_trace.jsonl --copies 2

The trace is repeated every hour, `--copies` times over, with new prefixes each time. A share of its
sessions is then kept, which follows a cosine from a quarter up to all and back. So the pauses
within a session are the recorded ones.
Times are simulated, so the figures are the same on every machine.
"""

import argparse
import functools
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import reporting

from warmfleet.simulator.options import SimulationOptions
from warmfleet.simulator.replay import Outcome, replay
from warmfleet.simulator.trace import Trace, read_trace

HOUR_S = 3600.0
SWING = 4
RAMP_S = 1200.0  # Sessions join over so long, or all would be cold at the first moment.
AMPLE_WORKERS = 32  # so many that, as a bound, it decides nothing
# A fleet is sized for the peak if its p99 in that hour is within this of an ample fleet's.
PEAK_SLACK = 1.25


def swinging(trace: Trace, copies: int, period_s: float, start_s: float, end_s: float) -> Trace:
    """The requests from `start_s` to `end_s` of a period that has its peak in the middle."""
    random, requests = np.random.default_rng(0), []
    first, last = -math.ceil(trace.duration_s / HOUR_S), math.ceil(period_s / HOUR_S)
    for shift_s in np.arange(first, last, 1 / copies) * HOUR_S:
        salt, lots = random.integers(2**64, size=2, dtype=np.uint64), {}
        for number, request in enumerate(trace.requests):
            # The first block may be a system prompt that all share.
            session = request.hashes[1].tobytes() if len(request.hashes) > 1 else number
            lot, time_s = lots.setdefault(session, random.random()), shift_s + request.arrival_s
            level = (1 + (SWING - 1) * math.sin(math.pi * time_s / period_s) ** 2) / SWING
            if time_s < end_s and lot < level * min(1, (time_s - start_s) / RAMP_S):
                hashes = request.hashes ^ salt
                requests.append(replace(request, arrival_s=float(time_s), hashes=hashes))
    return Trace.of(trace.block_size, requests)


def size_for(peak: Trace, guess: int) -> int:
    """The fewest workers that serve `peak` nearly as well as an ample fleet."""

    @functools.cache
    def p99_s(size: int) -> float:
        return replay(peak, SimulationOptions(workers=size)).p99_ttft_s

    size, limit_s = guess, PEAK_SLACK * p99_s(AMPLE_WORKERS)
    while size > 1 and p99_s(size - 1) <= limit_s:
        size -= 1
    while p99_s(size) > limit_s:
        size += 1
    return size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="an hour of arrivals, in Mooncake's format")
    parser.add_argument("--copies", type=int, default=2, help="of the trace, at the peak")
    parser.add_argument("--hours", type=float, default=6, help="from one trough to the next")
    parser.add_argument("--startup-time", type=float, default=180, help="of a worker, in seconds")
    arguments = parser.parse_args()
    trace, period_s = read_trace(arguments.trace), arguments.hours * HOUR_S

    day = swinging(trace, arguments.copies, period_s, 0, period_s)
    counts, _ = np.histogram([request.arrival_s for request in day.requests], 12)
    reporting.figure(
        f"{len(day.requests):,} requests; in each twelfth of the time: {counts.tolist()}"
    )
    table = reporting.Table("fleet", "worker-hours", "p99 TTFT", "mean TTFT", "hit rate")

    def run(name: str, **options) -> Outcome:
        outcome = replay(day, SimulationOptions(startup_time=arguments.startup_time, **options))
        table.row(
            name.format(outcome.peak_workers),
            f"{outcome.worker_hours:.1f}",
            f"{outcome.p99_ttft_s:.1f} s",
            f"{outcome.mean_ttft_s:.2f} s",
            outcome.hit_rate,
        )
        return outcome

    scaled = run("autoscaled, up to {}", workers=1, max_workers=AMPLE_WORKERS)
    busiest = (period_s - HOUR_S) / 2 - RAMP_S, (period_s + HOUR_S) / 2
    size = size_for(swinging(trace, arguments.copies, period_s, *busiest), scaled.peak_workers)
    fixed = run("{} workers, for the peak", workers=size)
    reporting.figure(
        f"Autoscaling takes {1 - scaled.worker_hours / fixed.worker_hours:.1%} fewer worker-hours"
        f" (target: 30%), at {scaled.p99_ttft_s / fixed.p99_ttft_s:.2f} times the 99th percentile"
        " (target: 1.5)."
    )


if __name__ == "__main__":
    main()

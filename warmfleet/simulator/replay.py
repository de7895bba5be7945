"""Replays a trace on a fleet of simulated workers under the real controller."""

import math
from dataclasses import dataclass

import numpy as np

from warmfleet.controller.costs import PRIOR_PULL_SPEEDUP
from warmfleet.controller.placement import Rule
from warmfleet.controller.scaling import Autoscaler, SizeLimits
from warmfleet.controller.state import ControllerState
from warmfleet.core.errors import ConfigError
from warmfleet.simulator.cache import SimulatedDisk
from warmfleet.simulator.fleet import SimulatedFleet
from warmfleet.simulator.options import SimulationOptions
from warmfleet.simulator.sizing import SLOWEST_PULL, Machine, cache_groups, pool_blocks, tier_blocks
from warmfleet.simulator.streams import Clock
from warmfleet.simulator.trace import Trace
from warmfleet.simulator.worker import SimulatedRequest

# How many times as fast as prefill each tier is read, unless its rate is given.
_HOST_SPEEDUP = 20
_DISK_SPEEDUP = 5
_MAX_READINGS = 2**17  # by the autoscaler, however long the trace


@dataclass(frozen=True, slots=True)
class Outcome:
    """Holds the results of one replay. `warmfleet simulate --json` prints these fields."""

    hit_rate: float  # reused tokens over all prompt tokens
    peer_hit_rate: float  # the part of it that was pulled
    mean_ttft_s: float
    p50_ttft_s: float
    p99_ttft_s: float
    load_imbalance: float  # tokens that the busiest worker computed, over the mean
    utilization: float  # the share of the fleet's time that went to prefill
    num_requests: int
    num_refused: int  # prompts that are larger than a pool; they count as misses
    host_hit_rate: float = 0.0  # further parts of `hit_rate`
    disk_hit_rate: float = 0.0
    p99_gap_s: float = 0.0  # between two tokens of a stream
    split_rate: float = 0.0  # the share of requests that went from a prefill worker to another
    worker_hours: float = 0.0  # until the last first token, with starting and draining
    peak_workers: int = 0


def replay(trace: Trace, options: SimulationOptions, rule: Rule | None = None) -> Outcome:
    """Runs a trace to its end on the fleet that `options` describe, and measures the run.

    A `rule` places the requests instead of `options.routing`.
    """
    limits = SizeLimits.of(options)
    block_size = trace.block_size
    host_blocks, disk_blocks = tier_blocks(options, block_size)
    machine = _machine(options, block_size, host_blocks)
    disk = SimulatedDisk(disk_blocks) if disk_blocks else None
    clock = Clock()
    routing = rule or options.routing
    state = ControllerState(routing, block_size, math.inf, machine.groups, limits.num_prefill)
    fleet = SimulatedFleet(
        state, limits, machine, clock=clock, disk=disk, startup_s=options.startup_time
    )
    if limits.is_automatic:
        _autoscale(fleet, Autoscaler(limits, math.inf, options.scale_down_delay), clock, trace)

    jobs = []
    for request in trace.requests:
        num_blocks = machine.groups.blocks_to_run(request.num_prompt_tokens, block_size)
        if num_blocks <= machine.num_blocks:
            clock.run_until(request.arrival_s)
            jobs.append(fleet.submit(request))
    if not jobs:
        raise ConfigError(f"No prompt of the trace fits in a pool of {machine.num_blocks} blocks.")
    fleet.close()
    return _outcome(trace, jobs, fleet, machine)


def _autoscale(fleet: SimulatedFleet, scaler: Autoscaler, clock: Clock, trace: Trace) -> None:
    """Lets the autoscaler resize the fleet at its interval, until the last request arrives."""
    interval_s = max(scaler.interval_s, trace.duration_s / _MAX_READINGS)

    def decide() -> None:
        if resize := scaler.decide(fleet.read(), fleet.size, clock.now_s):
            fleet.scale(resize.size)
        if clock.now_s + interval_s < trace.duration_s:
            clock.after(interval_s, decide)

    clock.after(0, decide)


def _machine(options: SimulationOptions, block_size: int, host_blocks: int) -> Machine:
    """Returns what each worker is like, with defaults for the rates that were not given."""
    pull_rate = options.pull_tokens_per_s
    if pull_rate is None:
        pull_rate = PRIOR_PULL_SPEEDUP * options.prefill_tokens_per_s
    return Machine(
        num_blocks=pool_blocks(options, block_size),
        block_size=block_size,
        eviction=options.eviction,
        prefill_tokens_per_s=options.prefill_tokens_per_s,
        decode_tokens_per_s=options.decode_tokens_per_s,
        step_tokens=options.max_num_batched_tokens if options.interference else None,
        pull_tokens_per_s=max(pull_rate, SLOWEST_PULL),
        groups=cache_groups(options, block_size),
        host_blocks=host_blocks,
        host_tokens_per_s=options.host_tokens_per_s or _HOST_SPEEDUP * options.prefill_tokens_per_s,
        disk_tokens_per_s=options.disk_tokens_per_s or _DISK_SPEEDUP * options.prefill_tokens_per_s,
    )


def _outcome(
    trace: Trace, jobs: list[SimulatedRequest], fleet: SimulatedFleet, machine: Machine
) -> Outcome:
    """Sums up a run that has ended. `jobs` are the requests that were not refused."""
    ttfts_s = np.array([job.ttft_s for job in jobs])
    assert not np.isnan(ttfts_s).any()
    num_prompt_tokens = trace.num_prompt_tokens

    # The run lasts until its last first token. Each worker was there for a share of that time.
    span_s = max(job.request.arrival_s + job.ttft_s for job in jobs)
    tenures = [each for each in fleet.tenures if each.asked_s < min(span_s, each.left_s)]
    computed = np.array([each.computed_tokens for each in tenures])
    shares = np.array([min(span_s, each.left_s) - each.asked_s for each in tenures]) / span_s
    mean_computed = float(computed.sum() / shares.sum())  # by a worker that was there throughout
    return Outcome(
        hit_rate=sum(job.reused_tokens for job in jobs) / num_prompt_tokens,
        peer_hit_rate=sum(job.peer_tokens for job in jobs) / num_prompt_tokens,
        mean_ttft_s=float(ttfts_s.mean()),
        p50_ttft_s=float(np.quantile(ttfts_s, 0.5)),
        p99_ttft_s=float(np.quantile(ttfts_s, 0.99)),
        load_imbalance=float(max(computed / shares)) / mean_computed,
        utilization=mean_computed / machine.prefill_tokens_per_s / span_s,
        num_requests=len(trace.requests),
        num_refused=len(trace.requests) - len(jobs),
        host_hit_rate=sum(job.host_tokens for job in jobs) / num_prompt_tokens,
        disk_hit_rate=sum(job.disk_tokens for job in jobs) / num_prompt_tokens,
        p99_gap_s=_quantile(fleet.gaps, 0.99),
        split_rate=fleet.num_split / len(trace.requests),
        worker_hours=float(shares.sum()) * span_s / 3600,
        peak_workers=fleet.largest,
    )


def _quantile(counts: dict[float, float], share: float) -> float:
    """Returns a quantile of values that are given with their counts, or 0 if there are none."""
    values = sorted(value for value, count in counts.items() if count)
    if not values:
        return 0.0
    totals = np.cumsum([counts[value] for value in values])
    return values[int(np.searchsorted(totals, share * totals[-1]))]

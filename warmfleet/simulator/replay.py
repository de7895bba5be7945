"""Replays a trace on a fleet of simulated workers under the real controller."""

import math
from dataclasses import dataclass

import numpy as np

from warmfleet.controller.costs import PRIOR_PULL_SPEEDUP
from warmfleet.controller.rules import Rule
from warmfleet.controller.state import ControllerState
from warmfleet.core.errors import ConfigError
from warmfleet.messages.placement import Member, PlaceRequest, WorkerSlot
from warmfleet.simulator.clock import Clock
from warmfleet.simulator.options import SimulationOptions
from warmfleet.simulator.sizing import cache_groups, pool_blocks, tier_blocks
from warmfleet.simulator.tiers import SimulatedDisk
from warmfleet.simulator.trace import Trace
from warmfleet.simulator.worker import Machine, SimulatedRequest, SimulatedWorker

_REPORT_INTERVAL_S = 0.02
_HOST_SPEEDUP = 20  # over prefill, unless a rate is given
_DISK_SPEEDUP = 5
_SLOWEST_PULL = 1e-9  # tokens a second: no placement will choose it


@dataclass(frozen=True, slots=True)
class Outcome:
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


def replay(trace: Trace, options: SimulationOptions, rule: Rule | None = None) -> Outcome:
    """`rule` places the requests instead of `options.routing`."""
    host_blocks, disk_blocks = tier_blocks(options, trace.block_size)
    machine = _machine(options, trace.block_size, host_blocks)
    disk = SimulatedDisk(disk_blocks) if disk_blocks else None
    clock = Clock()
    state = ControllerState(rule or options.routing, trace.block_size, math.inf, machine.groups)
    members = [Member(WorkerSlot(slot), 1, str(slot)) for slot in range(options.workers)]
    workers = {member.address: SimulatedWorker(member, machine, clock, disk) for member in members}
    jobs, reported_s = [], -math.inf
    for key, request in enumerate(trace.requests):
        num_tokens = request.num_prompt_tokens
        if machine.groups.blocks_to_run(num_tokens, trace.block_size) > machine.num_blocks:
            continue
        clock.run_until(request.arrival_s)
        if clock.now_s - reported_s >= _REPORT_INTERVAL_S:
            reported_s = clock.now_s
            for worker in workers.values():
                if worker.has_news:
                    state.apply(worker.report(), clock.now_s)
        jobs.append(
            SimulatedRequest(key, request, request.hashes[: num_tokens // trace.block_size])
        )
        question = PlaceRequest(key, jobs[-1].hashes, num_tokens, request.num_output_tokens)
        placement = state.place(question, clock.now_s)
        assert placement is not None
        jobs[-1].fork = max(placement.hint.num_blocks_seen, placement.hint.num_blocks_matched)
        source = placement.hint.source if machine.pull_tokens_per_s > _SLOWEST_PULL else None
        pull = (workers[source.address], source) if source else None
        workers[placement.member.address].submit(jobs[-1], pull)
    if not jobs:
        raise ConfigError(f"No prompt of the trace fits in a pool of {machine.num_blocks} blocks.")
    clock.run_until(math.inf)
    return _outcome(trace, jobs, [worker.computed_tokens for worker in workers.values()], machine)


def _machine(options: SimulationOptions, block_size: int, host_blocks: int) -> Machine:
    pull_rate = options.pull_tokens_per_s
    if pull_rate is None:
        pull_rate = PRIOR_PULL_SPEEDUP * options.prefill_tokens_per_s
    return Machine(
        num_blocks=pool_blocks(options, block_size),
        block_size=block_size,
        eviction=options.eviction,
        prefill_tokens_per_s=options.prefill_tokens_per_s,
        decode_tokens_per_s=options.decode_tokens_per_s,
        pull_tokens_per_s=max(pull_rate, _SLOWEST_PULL),
        groups=cache_groups(options, block_size),
        host_blocks=host_blocks,
        host_tokens_per_s=options.host_tokens_per_s or _HOST_SPEEDUP * options.prefill_tokens_per_s,
        disk_tokens_per_s=options.disk_tokens_per_s or _DISK_SPEEDUP * options.prefill_tokens_per_s,
    )


def _outcome(
    trace: Trace, jobs: list[SimulatedRequest], computed: list[int], machine: Machine
) -> Outcome:
    ttfts_s = np.array([job.ttft_s for job in jobs])
    assert not np.isnan(ttfts_s).any()
    peer_tokens = sum(job.peer_tokens for job in jobs)
    span_s = max(job.request.arrival_s + job.ttft_s for job in jobs)
    mean_computed = sum(computed) / len(computed)
    return Outcome(
        hit_rate=sum(job.reused_tokens for job in jobs) / trace.num_prompt_tokens,
        peer_hit_rate=peer_tokens / trace.num_prompt_tokens,
        mean_ttft_s=float(ttfts_s.mean()),
        p50_ttft_s=float(np.quantile(ttfts_s, 0.5)),
        p99_ttft_s=float(np.quantile(ttfts_s, 0.99)),
        load_imbalance=max(computed) / mean_computed,
        utilization=mean_computed / machine.prefill_tokens_per_s / span_s if span_s else 0.0,
        num_requests=len(trace.requests),
        num_refused=len(trace.requests) - len(jobs),
        host_hit_rate=sum(job.host_tokens for job in jobs) / trace.num_prompt_tokens,
        disk_hit_rate=sum(job.disk_tokens for job in jobs) / trace.num_prompt_tokens,
    )

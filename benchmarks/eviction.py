"""Hit rates of one pool under `lru` and `adaptive`, beside the clairvoyant bound.

    python benchmarks/eviction.py conversation_trace.jsonl
    python benchmarks/eviction.py agent_trace.jsonl --fleet 400,600,900
    python benchmarks/eviction.py agent_trace.jsonl --fleet 400,600 --vary halves,pace,shuffles

Each request runs whole at its arrival, so the figures are the same on every machine. `--simulated`
runs them on the simulator's clock instead, where running sequences hold their blocks. `--fleet`
simulates 8 workers with pools of these sizes, and `--vary` does so on other traffic made from the
trace, to show that nothing was fitted to it. Without a trace, the traffic is generated.
"""

import argparse
import itertools
from dataclasses import replace

import numpy as np
import reporting

from warmfleet.cache.capacity import CapacityCurve
from warmfleet.cache.pool import BlockPool
from warmfleet.cache.scales import SCALES
from warmfleet.simulator.options import SimulationOptions
from warmfleet.simulator.replay import replay
from warmfleet.simulator.sweep import clairvoyant_hit_rates
from warmfleet.simulator.trace import Trace, read_trace
from warmfleet.simulator.workloads import generate

SIZES = (500, 1000, 2000, 4000, 8000, 16_000, 32_000, 64_000)  # in blocks of 512 tokens
POLICIES = ("lru", "adaptive")
WORKLOADS = ("chat", "agent", "scan", "shifting")


def in_turn(trace, num_blocks, eviction):
    pool, hit_tokens = BlockPool(num_blocks, eviction), 0
    for request in trace.requests:
        hashes, num_tokens = request.hashes[:num_blocks], request.num_prompt_tokens
        pool.set_time(request.arrival_s)
        found = pool.lookup(hashes[: num_tokens // trace.block_size])
        hit_tokens += min(len(found) * trace.block_size, num_tokens - 1)
        pool.touch(found)
        new = pool.allocate(len(hashes) - len(found))
        pool.register(new, hashes[len(found) :], written=True)
        pool.free(np.concatenate([found, new]), ending=request.ending)
    return hit_tokens / trace.num_prompt_tokens


def simulated(trace, num_blocks, eviction):
    """On one worker that is fast enough for a whole fleet's traffic."""
    options = SimulationOptions(
        workers=1,
        num_blocks=num_blocks,
        eviction=eviction,
        prefill_tokens_per_s=1e6,
        decode_tokens_per_s=1e3,
        interference=False,
    )
    return replay(trace, options).hit_rate


def compare_policies(trace, hit_rate):
    """Prints a row for each size, and returns LRU's hit rates."""
    table = reporting.Table("blocks", *POLICIES, "ratio", "clairvoyant")
    lru_rates = {}
    for size, bound in zip(SIZES, clairvoyant_hit_rates(trace, SIZES), strict=True):
        lru, adaptive = (hit_rate(trace, size, policy) for policy in POLICIES)
        table.row(f"{size:,}", lru, adaptive, f"{adaptive / lru:.2f}" if lru else "", bound)
        lru_rates[size] = lru
    return lru_rates


def compare_curve(trace, lru_rates):
    table = reporting.Table("capacity curve", *(f"{scale}x, error" for scale in SCALES))
    for capacity, max_sample in ((2000, 4096), (8000, 4096), (8000, 512)):
        curve = CapacityCurve(max_sample)
        for request in trace.requests:
            curve.record(request.hashes, request.num_prompt_tokens, trace.block_size, capacity)
        errors = (
            f"{tokens / curve.prompt_tokens - lru_rates[int(scale * capacity)]:+.3f}"
            for scale, tokens in zip(SCALES, curve.hit_tokens, strict=True)
        )
        table.row(f"{capacity:,} blocks, a sample of at most {max_sample:,}", *errors)


def compare_on_generated(hit_rate, seed):
    sizes = SIZES[:6]
    table = reporting.Table(
        "lru, and adaptive's gain", *(f"{size * 512:,} tokens" for size in sizes)
    )
    for workload in WORKLOADS:
        for block_size in (512, 16):
            trace, cells = generate(workload, block_size=block_size, seed=seed), []
            for size in sizes:
                lru, adaptive = (hit_rate(trace, size * 512 // block_size, p) for p in POLICIES)
                cells.append(f"{lru:.3f} {adaptive - lru:+.3f}")
            table.row(f"{workload}, blocks of {block_size}", *cells)


def session_of(request):
    """Requests with the same first block are a session."""
    return request.hashes[:1].tobytes()


def starts_of(trace):
    return {session_of(each): each.arrival_s for each in reversed(trace.requests)}


def halves(trace, seed):
    """Half of the sessions on half of the workers."""
    sessions = list(starts_of(trace))
    order = np.random.default_rng(seed).permutation(len(sessions))
    for half in 0, 1:
        chosen = {sessions[index] for index in order[half::2]}
        requests = (each for each in trace.requests if session_of(each) in chosen)
        yield f"half {half + 1}", Trace.of(trace.block_size, requests), {"workers": 4}


def pace(trace, seed):
    """Users, tools and workers that are all faster, or all slower."""
    usual = SimulationOptions()
    for factor in 0.2, 5:
        rates = {
            "prefill_tokens_per_s": factor * usual.prefill_tokens_per_s,
            "decode_tokens_per_s": factor * usual.decode_tokens_per_s,
        }
        yield f"{factor} times as fast", trace.sped_up(factor), rates


def shuffles(trace, seed):
    """Sessions trade their starting times."""
    starts, random = starts_of(trace), np.random.default_rng(seed)
    old = np.array(list(starts.values()))
    for number in 1, 2:
        shifts = dict(zip(starts, (random.permutation(old) - old).tolist(), strict=True))
        requests = (
            replace(each, arrival_s=each.arrival_s + shifts[session_of(each)])
            for each in trace.requests
        )
        yield f"shuffle {number}", Trace.of(trace.block_size, requests), {}


VARIATIONS = {each.__name__: each for each in (halves, pace, shuffles)}


def compare_in_fleet(cases, sizes):
    table = reporting.Table(
        "hit rate, mean time to first token", *(f"{size:,} blocks" for size in sizes)
    )
    for name, trace, changes in cases:
        for policy in POLICIES:
            fleet = {"eviction": policy, "interference": False, **changes}
            fleets = (SimulationOptions(num_blocks=n, **fleet) for n in sizes)
            outcomes = (replay(trace, options) for options in fleets)
            cells = (f"{o.hit_rate:.3f}, {o.mean_ttft_s:.2f} s" for o in outcomes)
            table.row(f"{name}, {policy}", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", nargs="?", help="without one, generated workloads are compared")
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="of generated and varied traffic")
    parser.add_argument("--fleet", type=lambda text: [int(size) for size in text.split(",")])
    parser.add_argument("--vary", type=lambda text: text.split(","), help=",".join(VARIATIONS))
    arguments = parser.parse_args()
    hit_rate = simulated if arguments.simulated else in_turn
    if arguments.vary:
        if not (arguments.fleet and arguments.trace and VARIATIONS.keys() >= set(arguments.vary)):
            parser.error(f"--vary needs a trace, --fleet, and names among {', '.join(VARIATIONS)}")
        trace = read_trace(arguments.trace)
        varied = (VARIATIONS[name](trace, arguments.seed) for name in arguments.vary)
        compare_in_fleet(itertools.chain(*varied), arguments.fleet)
    elif arguments.fleet and arguments.trace:
        compare_in_fleet([("the trace", read_trace(arguments.trace), {})], arguments.fleet)
    elif arguments.fleet:
        cases = ((name, generate(name, 4000, seed=arguments.seed), {}) for name in WORKLOADS)
        compare_in_fleet(cases, arguments.fleet)
    elif arguments.trace:
        trace = read_trace(arguments.trace)
        compare_curve(trace, compare_policies(trace, hit_rate))
    else:
        compare_on_generated(hit_rate, arguments.seed)


if __name__ == "__main__":
    main()

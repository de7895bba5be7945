"""Hit rates of one pool under `lru` and `adaptive`, beside the clairvoyant bound.

    python benchmarks/eviction.py conversation_trace.jsonl
    python benchmarks/eviction.py agent_trace.jsonl --fleet 400,600,900 --shuffles 2

Each request runs whole at its arrival, so the figures are the same on every machine. `--simulated`
runs them on the simulator's clock instead, where running sequences hold their blocks. `--fleet`
simulates 8 workers with pools of these sizes.
"""

import argparse
from dataclasses import replace

import numpy as np

from warmfleet.cache.capacity import CapacityCurve
from warmfleet.cache.pool import BlockPool
from warmfleet.cache.scales import SCALES
from warmfleet.simulator.clairvoyant import clairvoyant_hit_rates
from warmfleet.simulator.options import SimulationOptions
from warmfleet.simulator.replay import replay
from warmfleet.simulator.trace import Trace, read_trace
from warmfleet.simulator.workloads import generate

SIZES = (500, 1000, 2000, 4000, 8000, 16_000, 32_000, 64_000)  # in blocks of 512 tokens
POLICIES = ("lru", "adaptive")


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
    )
    return replay(trace, options).hit_rate


def print_row(*cells):
    print("| " + " | ".join(f"{c:.3f}" if isinstance(c, float) else c for c in cells) + " |")


def print_head(*cells):
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|", flush=True)


def compare_policies(trace, hit_rate):
    """Prints a row for each size, and returns LRU's hit rates."""
    print_head("blocks", *POLICIES, "ratio", "clairvoyant")
    lru_rates = {}
    for size, bound in zip(SIZES, clairvoyant_hit_rates(trace, SIZES), strict=True):
        lru, adaptive = (hit_rate(trace, size, policy) for policy in POLICIES)
        print_row(f"{size:,}", lru, adaptive, f"{adaptive / lru:.2f}" if lru else "", bound)
        lru_rates[size] = lru
    return lru_rates


def compare_curve(trace, lru_rates):
    print_head("capacity curve", *(f"{scale}x, error" for scale in SCALES))
    for capacity, max_sample in ((2000, 4096), (8000, 4096), (8000, 512)):
        curve = CapacityCurve(max_sample)
        for request in trace.requests:
            curve.record(request.hashes, request.num_prompt_tokens, trace.block_size, capacity)
        errors = (
            f"{tokens / curve.prompt_tokens - lru_rates[int(scale * capacity)]:+.3f}"
            for scale, tokens in zip(SCALES, curve.hit_tokens, strict=True)
        )
        print_row(f"{capacity:,} blocks, a sample of at most {max_sample:,}", *errors)


def compare_on_generated(hit_rate, seed):
    sizes = SIZES[:6]
    print_head("lru, and adaptive's gain", *(f"{size * 512:,} tokens" for size in sizes))
    for workload in ("chat", "agent", "scan", "shifting"):
        for block_size in (512, 16):
            trace, cells = generate(workload, block_size=block_size, seed=seed), []
            for size in sizes:
                lru, adaptive = (hit_rate(trace, size * 512 // block_size, p) for p in POLICIES)
                cells.append(f"{lru:.3f} {adaptive - lru:+.3f}")
            print_row(f"{workload}, blocks of {block_size}", *cells)


def shuffled(trace, seed):
    """Requests with the same first block are a session. Sessions trade their starting times."""
    starts = {}
    for request in trace.requests:
        starts.setdefault(request.hashes[:1].tobytes(), request.arrival_s)
    old = np.array(list(starts.values()))
    shifts = dict(zip(starts, np.random.default_rng(seed).permutation(old) - old, strict=True))
    return Trace.of(
        trace.block_size,
        (
            replace(each, arrival_s=each.arrival_s + float(shifts[each.hashes[:1].tobytes()]))
            for each in trace.requests
        ),
    )


def compare_in_fleet(trace, sizes, num_shuffles):
    print_head("hit rate, mean time to first token", *(f"{size:,} blocks" for size in sizes))
    for seed in range(1 + num_shuffles):
        name, requests = (f", shuffle {seed}", shuffled(trace, seed)) if seed else ("", trace)
        for policy in POLICIES:
            fleets = (SimulationOptions(num_blocks=size, eviction=policy) for size in sizes)
            outcomes = (replay(requests, options) for options in fleets)
            print_row(
                policy + name, *(f"{o.hit_rate:.3f}, {o.mean_ttft_s:.2f} s" for o in outcomes)
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", nargs="?", help="without one, generated workloads are compared")
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="of the generated workloads")
    parser.add_argument("--fleet", type=lambda text: [int(size) for size in text.split(",")])
    parser.add_argument("--shuffles", type=int, default=0, help="of the sessions, with --fleet")
    arguments = parser.parse_args()
    hit_rate = simulated if arguments.simulated else in_turn
    if arguments.fleet:
        if not arguments.trace:
            parser.error("--fleet needs a trace")
        compare_in_fleet(read_trace(arguments.trace), arguments.fleet, arguments.shuffles)
    elif arguments.trace:
        trace = read_trace(arguments.trace)
        compare_curve(trace, compare_policies(trace, hit_rate))
    else:
        compare_on_generated(hit_rate, arguments.seed)


if __name__ == "__main__":
    main()

"""Placement on a simulated fleet, beside one large pool and the published rules of other routers.

    python benchmarks/placement.py conversation_trace.jsonl

Times are simulated, so the figures are the same on every machine.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import reporting

from warmfleet.controller.placement import Rule
from warmfleet.simulator.options import SimulationOptions
from warmfleet.simulator.replay import Outcome, replay
from warmfleet.simulator.trace import Trace, read_trace
from warmfleet.simulator.workloads import generate

WORKERS = 8
PREFILL_TOKENS_PER_S = 10_000


def dynamo(block_size: int) -> Rule:
    """The least sum of uncached prompt blocks, queued blocks and blocks in use."""

    def rule(request, slots, loads, match):
        loads = loads[slots]
        uncached = request.num_tokens / block_size - match.stored[slots]
        # What a pool does not have available is what its running and waiting requests take.
        in_use = loads["pool_tokens"] / block_size - loads["available_blocks"]
        return int(slots[np.argmin(uncached + in_use)])

    return rule


def sglang(block_size: int) -> Rule:
    """The best match if it is over 0.3 of the prompt, unless the fleet is far out of balance.

    Its router guesses the caches from what it has sent. Here it gets our exact index.
    """

    def rule(request, slots, loads, match):
        running, matched = loads["num_sequences"][slots], match.expected[slots]
        is_uneven = running.max() - running.min() > 64 and running.max() > 1.5 * running.min()
        if is_uneven or matched.max() * block_size <= 0.3 * request.num_tokens:
            return int(slots[np.argmin(running)])
        return int(slots[np.lexsort((running, -matched))[0]])

    return rule


def run_all(trace: Trace, num_blocks: int) -> Iterator[tuple[str, Outcome]]:
    def run(rule=None, **changes):
        fleet = {
            "workers": WORKERS,
            "num_blocks": num_blocks,
            "prefill_tokens_per_s": PREFILL_TOKENS_PER_S,
            "interference": False,  # One pool would decode all the fleet's sequences in each step.
        }
        return replay(trace, SimulationOptions.parse(fleet | changes), rule)

    yield "round robin, LRU", run(routing="round-robin", eviction="lru")
    yield "least loaded, LRU", run(routing="least-loaded", eviction="lru")
    yield "Dynamo's rule, LRU", run(dynamo(trace.block_size), eviction="lru")
    yield "SGLang's rule, LRU", run(sglang(trace.block_size), eviction="lru")
    for eviction in "lru", "adaptive":
        yield f"warmfleet, {eviction}, no pulls", run(eviction=eviction, pull_tokens_per_s=0)
        yield f"warmfleet, {eviction}", run(eviction=eviction)
        one_pool = run(
            eviction=eviction,
            workers=1,
            num_blocks=WORKERS * num_blocks,
            prefill_tokens_per_s=WORKERS * PREFILL_TOKENS_PER_S,
        )
        yield f"one pool, {eviction}", one_pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="a Mooncake trace, or chat, agent, scan or shifting")
    parser.add_argument("--num-blocks", type=int, nargs="+", default=[2000, 500])
    arguments = parser.parse_args()
    is_generated = arguments.trace in ("chat", "agent", "scan", "shifting")
    trace = generate(arguments.trace) if is_generated else read_trace(arguments.trace)
    for num_blocks in arguments.num_blocks:
        reporting.heading(f"{WORKERS} workers of {num_blocks:,} blocks")
        table = reporting.Table("policy", "hit rate", "mean TTFT", "p99 TTFT", "busiest / mean")
        for name, outcome in run_all(trace, num_blocks):
            table.row(
                name,
                f"{outcome.hit_rate:.4f}",
                f"{outcome.mean_ttft_s:.3f} s",
                f"{outcome.p99_ttft_s:.1f} s",
                outcome.load_imbalance,
            )


if __name__ == "__main__":
    main()

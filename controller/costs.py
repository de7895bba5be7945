"""The predicted cost, in seconds, of running a request on each worker.

Every weight is a multiple of a measured time, so that one set fits a CPU and a GPU.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmfleet.cache.outlooks import NUM_WORTH_LEVELS
from warmfleet.controller.table import internal
from warmfleet.core.arrays import Longs
from warmfleet.core.jit import compiled

# Until a worker has measured them. Only their ratio decides a placement; the rate itself sets how
# long a pull may wait for a peer, so it is a slow machine's.
PRIOR_PREFILL_TOKENS_PER_S = 250.0
PRIOR_PULL_SPEEDUP = 10.0
PULL_SETUP_S = 0.002

# Computing a token delays its own request, and those that come to wait behind it.
COMPUTE_WEIGHT = 2.0
# A second copy of a token pushes out another, which somebody may then have to compute.
DUPLICATE_WEIGHT = 2.0
# Eviction learns from the blocks that come back to the worker that evicted them. Another worker
# knows only that they were seen before.
STRANGER_WEIGHT = 1.0
# For each token that a request evicts and that would have been reused within so much of one
# turnover of the pools. Whoever computes it again evicts others in turn, and so on. The weight is
# that of a prompt as large as a pool: small ones even out by intake, which is the steadier measure.
DISPLACED_WEIGHT = 100.0
DISPLACED_HORIZON = 0.15
# A sequence's share of one decode step, in prompt tokens.
DECODE_WEIGHT = 0.5
# For each token that a pool has lately taken in beyond the fleet's least. Pools that turn over at
# the same pace evict like one large pool.
INTAKE_WEIGHT = 0.075
# The most that intake can cost, for each prompt token: alone, it moves no conversation.
MAX_INTAKE_COST = 0.3

LOAD = np.dtype(
    [
        ("queued_tokens", "f8"),  # these three count requests that are placed and not yet reported
        ("num_sequences", "f8"),
        ("available_blocks", "f8"),
        ("num_accepted", "i8"),  # flights that a report has counted
        ("pool_tokens", "f8"),
        ("prefill_tokens_per_s", "f8"),  # 0 until measured
        ("pull_tokens_per_s", "f8"),
        ("decode_step_s", "f8"),
        ("pulling_until_s", "f8"),
        ("intake_tokens", "f8"),  # written to the pool, fading over one turnover of the fleet's
        ("blocks_by_worth", "f8", NUM_WORTH_LEVELS),
    ]
)
Loads: TypeAlias = NDArray[Any]  # of LOAD, by worker slot


class Demand(NamedTuple):
    """A request, and what the fleet can do for it."""

    now_s: float
    block_size: int
    num_tokens: int
    num_output_tokens: int  # a guess
    token_s: float  # to compute one token
    pull_token_s: float  # to pull one
    heat: float  # divides the cost of copying its prefix
    held_blocks: int  # the longest prefix on a worker that could take the request
    holder: int
    evicted_blocks: int  # that follow it, and that were once cached
    evicted_by: int  # the worker that had them, or -1
    stored_blocks: int  # the longest prefix that a peer can lend now
    expected_blocks: int  # and the longest that one can lend after `expected_wait_s`
    expected_wait_s: float
    turnover_s: float  # how long the fleet takes to write as much as its pools hold


@compiled(_nrt=False)
def sum_up(loads: Loads) -> tuple[float, float, float, int]:
    """Seconds to compute a token and to pull one, from the mean of the measured rates; the tokens
    that all pools hold; and the count of workers.
    """
    prefill, num_prefill, pull, num_pull, fleet_tokens, count = 0.0, 0, 0.0, 0, 0.0, 0
    for load in loads:
        fleet_tokens += load.pool_tokens
        count += load.pool_tokens > 0
        prefill += load.prefill_tokens_per_s
        num_prefill += load.prefill_tokens_per_s > 0
        pull += load.pull_tokens_per_s
        num_pull += load.pull_tokens_per_s > 0
    token_s = num_prefill / prefill if num_prefill else 1 / PRIOR_PREFILL_TOKENS_PER_S
    pull_token_s = num_pull / pull if num_pull else token_s / PRIOR_PULL_SPEEDUP
    return token_s, pull_token_s, fleet_tokens, count


@internal
def queue_time(loads: Loads, slot: int, token_s: float) -> float:
    rate: float = loads[slot].prefill_tokens_per_s
    queued: float = loads[slot].queued_tokens
    return queued / rate if rate > 0 else queued * token_s


@internal
def cheapest(
    loads: Loads,
    slots: Longs,
    extra_s: NDArray[np.float64],
    on_device: Longs,
    stored: Longs,
    expected: Longs,
    demand: Demand,
) -> tuple[int, int, float]:
    """The best of `slots`, the prefix it should pull (0 for none), and the wait until it computes.

    `extra_s` is added to the costs. Like the lengths, it is by slot.
    """
    block_s = demand.block_size * demand.token_s
    least_intake = np.inf
    for slot in slots:
        least_intake = min(least_intake, _intake(loads, slot))
    best, least_cost = (0, 0, 0.0), np.inf
    for slot in slots:
        load, own = loads[slot], expected[slot]
        free_s = queue_time(loads, slot, demand.token_s)
        if own > stored[slot]:
            free_s += max(0.0, load.pulling_until_s - demand.now_s)
        cost, pulled, wait_s = _prefill_cost(demand, own, free_s)
        cost += (stored[slot] - on_device[slot]) * demand.block_size * demand.pull_token_s
        # Room is cheaper in a pool that lags the holder's, and free in a new worker's.
        lag = min(1.0, max(0.0, _intake(loads, demand.holder) - _intake(loads, slot)))
        cost += DUPLICATE_WEIGHT * (1 - lag) * (demand.held_blocks - own) * block_s / demand.heat
        cost += extra_s[slot]
        if slot != demand.evicted_by:
            cost += STRANGER_WEIGHT * demand.evicted_blocks * block_s
        cost += DECODE_WEIGHT * load.num_sequences * demand.num_output_tokens * demand.token_s
        new_blocks = demand.num_tokens / demand.block_size - own
        cost += COMPUTE_WEIGHT * max(0.0, new_blocks - load.available_blocks) * block_s
        if cost >= least_cost:
            continue
        lost_blocks = _displaced(loads, slot, new_blocks, DISPLACED_HORIZON * demand.turnover_s)
        cost += DISPLACED_WEIGHT * demand.num_tokens / load.pool_tokens * lost_blocks * block_s
        surplus = load.intake_tokens - least_intake * load.pool_tokens
        cost += min(INTAKE_WEIGHT * surplus, MAX_INTAKE_COST * demand.num_tokens) * demand.token_s
        if cost < least_cost:
            best, least_cost = (slot, pulled, wait_s), cost
    return best


@internal
def _displaced(loads: Loads, slot: int, new_blocks: float, horizon_s: float) -> float:
    """The hits, in blocks, that are lost when the worker makes room for so many more."""
    load = loads[slot]
    # From the most valuable down, the pool keeps `left` blocks, and would have kept `right`.
    left, right = load.available_blocks - new_blocks, load.available_blocks
    lost, start = min(new_blocks, max(0.0, -left)), 0.0
    for level in range(NUM_WORTH_LEVELS):
        end = start + load.blocks_by_worth[level]
        if end > left and start < right:
            odds = horizon_s / (1 << level)
            lost += max(0.0, min(end, right) - max(start, left)) * odds / (1 + odds)
        start = end
    return float(lost)


@internal
def _intake(loads: Loads, slot: int) -> float:
    """In pools: about 1 for each worker of an even fleet whose cache is full."""
    return float(loads[slot].intake_tokens / max(1.0, loads[slot].pool_tokens))


@internal
def _prefill_cost(demand: Demand, own_blocks: int, free_s: float) -> tuple[float, int, float]:
    """The cheapest of computing, pulling what is stored, and waiting to pull what is expected."""
    token_cost = COMPUTE_WEIGHT * demand.token_s
    best = free_s + (demand.num_tokens - own_blocks * demand.block_size) * token_cost, 0, free_s
    for blocks, ready_s in (
        (demand.stored_blocks, 0.0),
        (demand.expected_blocks, demand.expected_wait_s),
    ):
        num_pulled = (blocks - own_blocks) * demand.block_size
        pull_s = PULL_SETUP_S + num_pulled * demand.pull_token_s
        if num_pulled > 0 and pull_s < num_pulled * demand.token_s:
            cost = max(free_s, ready_s + pull_s / demand.heat)
            cost += (demand.num_tokens - blocks * demand.block_size) * token_cost
            if cost < best[0]:
                best = cost, blocks, max(free_s, ready_s + pull_s)
    return best


@internal
def take_in(loads: Loads, slot: int, num_tokens: int, fleet_tokens: float) -> float:
    """Counts tokens that a worker's pool is about to get. Returns how earlier ones fade."""
    kept = max(0.0, 1 - num_tokens / fleet_tokens)
    for load in loads:
        load.intake_tokens *= kept
    loads[slot].intake_tokens += num_tokens
    return kept

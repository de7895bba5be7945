"""Predicts the cost, in seconds, of running a request on each worker, and picks the cheapest.

Every weight is a multiple of a measured time, so that one set fits a CPU and a GPU.

The rule is a compiled loop. It looks at 64 workers at most, and on arrays that short NumPy's cost
for each call adds up to more than the whole placement.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmfleet.cache.reuse_hints import NUM_WORTH_LEVELS
from warmfleet.controller import queues
from warmfleet.controller.disk_index import NO_DISK, DiskPrefix
from warmfleet.controller.table import internal
from warmfleet.core.arrays import Longs
from warmfleet.core.jit import compiled

# These stand in until a worker has measured its rates. Only their ratio decides a placement. The
# rate itself sets how long a pull may wait for a peer, so it is a slow machine's.
PRIOR_PREFILL_TOKENS_PER_S = 250.0
PRIOR_PULL_SPEEDUP = 10.0
PRIOR_DISK_SPEEDUP = 5.0
PULL_SETUP_S = 0.002
# A prompt that passes others still waits for the step under way, for about so many decode steps.
STEP_UNDER_WAY = 4.0

# Computing a token delays its own request, and those that come to wait behind it.
COMPUTE_WEIGHT = 2.0
# A second copy of a token pushes out another, which somebody may then have to compute.
DUPLICATE_WEIGHT = 2.0
# Eviction learns from the blocks that come back to the worker that evicted them. Another worker
# knows only that they were seen before.
HISTORY_WEIGHT = 1.0
# For each token that a request evicts and that would have been reused within the horizon, which is
# a share of one turnover of the pools. Whoever computes it again evicts others in turn, and so on.
# The weight is that of a prompt as large as a pool: small ones even out by intake, which is the
# steadier measure.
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
        # These three also count the requests that are placed and not yet reported.
        ("queued_tokens", "f8"),
        ("num_sequences", "f8"),
        ("available_blocks", "f8"),
        ("num_accepted", "i8"),  # flights that the worker's reports already count
        ("flight_tokens", "i8"),  # that all its flights had to compute, when they began
        ("num_lines", "i8"),  # None of its later lines is in use.
        ("pool_tokens", "f8"),  # 0 where there is no worker
        ("prefill_tokens_per_s", "f8"),  # 0 until measured
        ("pull_tokens_per_s", "f8"),
        ("disk_tokens_per_s", "f8"),
        ("disk_tag", "i8"),  # equal for workers that share a disk
        ("decode_step_s", "f8"),
        ("pulling_until_s", "f8"),
        # Cached blocks, by when they are expected back: in about 2**level seconds.
        ("blocks_by_worth", "f8", NUM_WORTH_LEVELS),
    ]
)
Loads: TypeAlias = NDArray[Any]  # [workers] of LOAD


class WorkerArrays(NamedTuple):
    """Holds all that placement knows of each worker, by its id."""

    loads: Loads
    lines: queues.Lines
    # Tokens written to its pool, fading over one turnover of the fleet's. Each placement changes
    # them all, so they lie side by side.
    intakes: NDArray[np.float64]
    extra_s: NDArray[np.float64]  # added to its cost


class FleetTotals(NamedTuple):
    """Holds what all workers' loads come to together."""

    token_s: float  # to compute one token, at the mean of the measured rates
    pull_token_s: float  # to pull one
    pool_tokens: float
    num_workers: int
    has_disks: bool


class Demand(NamedTuple):
    """Describes a request, and what the fleet's caches can do for it."""

    now_s: float
    block_size: int
    num_tokens: int
    num_output_tokens: int  # a guess
    sender: queues.Sender
    is_strict: bool  # Workers take a tenant's prompts in order, and not the shortest first.
    token_s: float  # to compute one token
    pull_token_s: float  # to pull one
    heat: float  # divides the cost of copying its prefix
    held_blocks: int  # the longest prefix on a worker that could take the request
    holder: int  # that worker
    evicted_blocks: int  # that follow that prefix, and that were once cached
    evicted_by: int  # the worker that had them, or NOBODY
    stored_blocks: int  # the longest prefix that a peer can lend now
    expected_blocks: int  # and the longest that one can lend after `expected_wait_s`
    expected_wait_s: float
    on_disk: DiskPrefix
    turnover_s: float  # how long the fleet takes to write as much as its pools hold


class Bid(NamedTuple):
    """Says how one worker would best serve a request, and at what cost."""

    worker_id: int
    cost_s: float
    num_pulled: int  # the length of the prefix that it would pull, in blocks; 0 for no pull
    num_reused: int  # leading blocks that it would not compute: its own, pulled or from its disk
    wait_s: float  # what its first token takes, beyond computing the rest of the prompt
    queueing: queues.Queueing


class _Delay(NamedTuple):
    """Says what a request waits for on a worker, however short it is."""

    copy_s: float  # for blocks from a peer or the disk
    pending_tokens: int  # of its prefix, that are in the worker's queue


@compiled(_nrt=False)
def sum_up(loads: Loads) -> FleetTotals:
    """Returns the fleet's size and mean rates, with priors for rates that nobody has measured."""
    num_workers = 0
    pool_tokens = 0.0
    prefill_rate_sum = 0.0
    num_prefill_rates = 0
    pull_rate_sum = 0.0
    num_pull_rates = 0
    has_disks = False
    for load in loads:
        has_disks |= load.disk_tag != NO_DISK
        if load.pool_tokens > 0:
            num_workers += 1
            pool_tokens += load.pool_tokens
        if load.prefill_tokens_per_s > 0:
            num_prefill_rates += 1
            prefill_rate_sum += load.prefill_tokens_per_s
        if load.pull_tokens_per_s > 0:
            num_pull_rates += 1
            pull_rate_sum += load.pull_tokens_per_s

    token_s = 1 / PRIOR_PREFILL_TOKENS_PER_S
    if num_prefill_rates:
        token_s = num_prefill_rates / prefill_rate_sum
    pull_token_s = token_s / PRIOR_PULL_SPEEDUP
    if num_pull_rates:
        pull_token_s = num_pull_rates / pull_rate_sum
    return FleetTotals(token_s, pull_token_s, pool_tokens, num_workers, has_disks)


@internal
def queue_time(loads: Loads, worker_id: int, token_s: float) -> float:
    """Returns how long a worker needs for its queued prompts, at its own rate if it has one."""
    load = loads[worker_id]
    return float(load.queued_tokens * _token_s(load, token_s))


@internal
def cheapest(
    workers: WorkerArrays,
    candidates: Longs,
    on_device: Longs,
    stored: Longs,
    expected: Longs,
    demand: Demand,
) -> Bid:
    """Returns the bid of the candidate with the least cost. Of equal ones, the first wins.

    The three lengths are a `Match`'s. The comments name the terms as the manual does.
    """
    loads = workers.loads
    block_s = demand.block_size * demand.token_s
    least_intake = np.inf
    for worker_id in candidates:
        least_intake = min(least_intake, _intake(workers, worker_id))
    holder_intake = _intake(workers, demand.holder)

    best = Bid(0, np.inf, 0, 0, 0.0, queues.Queueing(0.0, 0.0, 0.0))
    for worker_id in candidates:
        load = loads[worker_id]
        own_blocks = expected[worker_id]
        new_blocks = demand.num_tokens / demand.block_size - own_blocks

        # Waiting and computing. Blocks that it only expects may still be on their way from a peer.
        # If not, an earlier prompt computes them, and this one cannot pass that.
        delay = _Delay(0.0, (own_blocks - stored[worker_id]) * demand.block_size)
        if delay.pending_tokens and load.pulling_until_s > demand.now_s:
            delay = _Delay(load.pulling_until_s - demand.now_s, 0)
        prefill = _prefill_bid(workers, demand, worker_id, own_blocks, delay)
        cost_s = prefill.cost_s
        # Blocks come up from host memory at about the rate of a pull.
        host_blocks = stored[worker_id] - on_device[worker_id]
        cost_s += host_blocks * demand.block_size * demand.pull_token_s

        # Copying. Room is cheaper in a pool that lags the holder's, and free in a new worker's.
        lag = min(1.0, max(0.0, holder_intake - _intake(workers, worker_id)))
        copied_blocks = demand.held_blocks - own_blocks
        cost_s += DUPLICATE_WEIGHT * (1 - lag) * copied_blocks * block_s / demand.heat
        cost_s += workers.extra_s[worker_id]

        # History. A block that the disk has is lost only for the time that it takes to read.
        if worker_id != demand.evicted_by:
            lost_token_s = demand.token_s
            if _has_on_disk(load, demand) and demand.on_disk.num_blocks > demand.held_blocks:
                lost_token_s = min(lost_token_s, _disk_token_s(load, demand.token_s))
            cost_s += HISTORY_WEIGHT * demand.evicted_blocks * demand.block_size * lost_token_s

        # Decoding and room. The prompts that it passes take neither before it does.
        num_sequences = max(0.0, load.num_sequences - prefill.queueing.num_passed)
        cost_s += DECODE_WEIGHT * num_sequences * demand.num_output_tokens * demand.token_s
        passed_tokens = max(0.0, load.queued_tokens - prefill.queueing.ahead_tokens)
        available_blocks = load.available_blocks + passed_tokens / demand.block_size
        cost_s += COMPUTE_WEIGHT * max(0.0, new_blocks - available_blocks) * block_s

        # The last two terms only add, and displacing is the dearest to work out.
        if cost_s >= best.cost_s:
            continue

        # Displacing.
        horizon_s = DISPLACED_HORIZON * demand.turnover_s
        lost_blocks = _displaced(loads, worker_id, new_blocks, horizon_s)
        cost_s += DISPLACED_WEIGHT * demand.num_tokens / load.pool_tokens * lost_blocks * block_s

        # Intake.
        surplus_tokens = workers.intakes[worker_id] - least_intake * load.pool_tokens
        intake_cost = min(INTAKE_WEIGHT * surplus_tokens, MAX_INTAKE_COST * demand.num_tokens)
        cost_s += intake_cost * demand.token_s

        if cost_s < best.cost_s:
            best = Bid(
                worker_id=worker_id,
                cost_s=cost_s,
                num_pulled=prefill.num_pulled,
                num_reused=prefill.num_reused,
                wait_s=prefill.wait_s,
                queueing=prefill.queueing,
            )
    return best


@internal
def take_in(workers: WorkerArrays, worker_id: int, num_tokens: int, fleet_tokens: float) -> float:
    """Counts tokens that a pool is about to get. Returns the factor by which earlier ones fade."""
    intakes = workers.intakes
    kept = max(0.0, 1 - num_tokens / fleet_tokens)
    for each in range(len(intakes)):
        intakes[each] *= kept
    intakes[worker_id] += num_tokens
    return kept


@internal
def _prefill_bid(
    workers: WorkerArrays, demand: Demand, worker_id: int, own_blocks: int, delay: _Delay
) -> Bid:
    """Returns the cheapest way to the prompt's KV.

    The worker may compute it, pull some now, wait and pull more, or read some from its disk.
    """
    best = _computing_bid(workers, demand, worker_id, own_blocks, delay)
    offers = ((demand.stored_blocks, 0.0), (demand.expected_blocks, demand.expected_wait_s))
    for num_blocks, ready_s in offers:
        pulled_tokens = (num_blocks - own_blocks) * demand.block_size
        pull_s = PULL_SETUP_S + pulled_tokens * demand.pull_token_s
        if pulled_tokens > 0 and pull_s < pulled_tokens * demand.token_s:
            # A pull runs beside the queue, and later requests for a hot prefix share its cost.
            rest = _computing_bid(workers, demand, worker_id, num_blocks, delay)
            cost_s = rest.cost_s + max(0.0, ready_s + pull_s / demand.heat - rest.wait_s)
            if cost_s < best.cost_s:
                wait_s = max(rest.wait_s, ready_s + pull_s)
                best = Bid(worker_id, cost_s, num_blocks, num_blocks, wait_s, rest.queueing)

    load = workers.loads[worker_id]
    num_blocks = demand.on_disk.num_blocks
    if num_blocks > own_blocks and _has_on_disk(load, demand):
        read_s = (num_blocks - own_blocks) * demand.block_size * _disk_token_s(load, demand.token_s)
        with_read = _Delay(delay.copy_s + read_s, delay.pending_tokens)
        rest = _computing_bid(workers, demand, worker_id, num_blocks, with_read)
        if rest.cost_s < best.cost_s:
            best = rest
    return best


@internal
def _computing_bid(
    workers: WorkerArrays, demand: Demand, worker_id: int, num_reused: int, delay: _Delay
) -> Bid:
    """Returns the cost of queueing and computing the rest, once `num_reused` blocks are there."""
    load = workers.loads[worker_id]
    num_tokens = float(demand.num_tokens - num_reused * demand.block_size)
    queueing = queues.predict(
        workers.lines, load, worker_id, demand.sender, max(1.0, num_tokens), demand.is_strict
    )
    own_token_s = _token_s(load, demand.token_s)
    passed_s = max(0.0, load.queued_tokens - queueing.ahead_tokens) * own_token_s
    unavoidable_s = max(STEP_UNDER_WAY * load.decode_step_s, delay.pending_tokens * own_token_s)
    wait_s = delay.copy_s + queueing.ahead_tokens * own_token_s + min(passed_s, unavoidable_s)
    cost_s = wait_s + queueing.delayed_tokens * own_token_s
    cost_s += COMPUTE_WEIGHT * num_tokens * demand.token_s
    return Bid(worker_id, cost_s, 0, num_reused, wait_s, queueing)


@internal
def _token_s(load: Any, mean_token_s: float) -> float:
    """Returns a worker's time to compute a token, or the fleet's if it has not measured that."""
    rate: float = load.prefill_tokens_per_s
    return 1 / rate if rate > 0 else mean_token_s


@internal
def _has_on_disk(load: Any, demand: Demand) -> bool:
    return bool(load.disk_tag != NO_DISK and load.disk_tag == demand.on_disk.tag)


@internal
def _disk_token_s(load: Any, token_s: float) -> float:
    rate: float = load.disk_tokens_per_s
    return 1 / rate if rate > 0 else token_s / PRIOR_DISK_SPEEDUP


@internal
def _displaced(loads: Loads, worker_id: int, new_blocks: float, horizon_s: float) -> float:
    """Returns the hits, in blocks, that a worker loses within the horizon by making room.

    Line its cached blocks up from the most valuable down. Without the request it would keep the
    first 100, say, and with 30 new blocks only the first 70. Each of blocks 70 to 100 then counts
    with its chance of coming back within the horizon.
    """
    load = loads[worker_id]
    kept_without = load.available_blocks
    kept_with = kept_without - new_blocks
    # Room that it lacks even then is taken from other requests, and counts in full.
    lost = min(new_blocks, max(0.0, -kept_with))
    start = 0.0
    for level in range(NUM_WORTH_LEVELS):
        end = start + load.blocks_by_worth[level]
        if end > kept_with and start < kept_without:
            num_evicted = max(0.0, min(end, kept_without) - max(start, kept_with))
            odds = horizon_s / (1 << level)
            lost += num_evicted * odds / (1 + odds)
        start = end
    return float(lost)


@internal
def _intake(workers: WorkerArrays, worker_id: int) -> float:
    """Returns a worker's recent intake in pools: about 1 in an even fleet whose cache is full."""
    return float(workers.intakes[worker_id] / max(1.0, workers.loads[worker_id].pool_tokens))

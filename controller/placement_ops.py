"""Placement's compiled loop: it finds each request a worker, and a peer to pull its prefix from.

For each request, `place_all` looks the prompt up in the index, plans by the costs, writes the
answer, and records a flight. So the next request of a batch already sees this one's load and
blocks.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.controller import (
    costs,
    disk_index,
    flights,
    heat,
    index_ops,
    queues,
    shortlist,
    split,
)
from warmfleet.controller.flights import FlightLog
from warmfleet.controller.index_ops import IndexArrays
from warmfleet.controller.table import as_long, internal
from warmfleet.core.arrays import Longs
from warmfleet.core.jit import compiled
from warmfleet.wire.placement import NOBODY, PlacementReason

MAX_PULL_WAIT_S = 60.0

HISTORY = np.dtype(
    [
        ("num_placed", "i8"),
        ("placed_s", "f8"),  # when the last request was placed
        ("turnover_s", "f8"),  # the mean age, at that time, of what the pools took in
    ]
)

_TYPICAL_OUTPUT_TOKENS = 256  # `max_tokens` is often the whole context


class PlacerArrays(NamedTuple):
    """Holds a `Placer` as compiled code sees it, for one batch of questions."""

    now_s: float
    block_size: int
    decoders: Longs  # the workers that can take a whole request; there is at least one
    prefillers: Longs  # and those that only compute prompts
    excluded: Longs
    is_decided: bool  # A rule has chosen the first decoder, and nothing is pulled.
    is_strict: bool  # Workers take a tenant's prompts in order, and not the shortest first.
    workers: costs.WorkerArrays
    disk_marks: Longs
    heat: heat.Heat
    history: NDArray[Any]  # [1] of HISTORY
    runs: Longs  # [3, tiers, workers], for `index_ops.look_up` to write to
    listed: Longs  # [MAX_WORKERS], for a shortlist or a list of lenders


class _Lookup(NamedTuple):
    """Holds one request, what the index has of its prompt, and the fleet's rates."""

    question: Any
    keys: Longs  # [blocks, 2]
    on_device: Longs  # [workers]; these five are as in `Match`
    stored: Longs
    expected: Longs
    num_seen: int
    evicted_by: int
    stored_blocks: int  # the most in `stored`
    expected_blocks: int  # and in `expected`
    on_disk: disk_index.DiskPrefix
    token_s: float
    pull_token_s: float


class _Offer(NamedTuple):
    """Names a prefix that a peer can lend."""

    lender: int
    num_blocks: int  # 0 for no offer
    wait_s: float  # until the peer has it


class _Plan(NamedTuple):
    """Says where a request goes, and what it pulls."""

    worker_id: int
    pull: _Offer
    num_reused: int  # leading blocks that the worker will not compute
    wait_s: float  # what the first token takes, beyond computing the rest of the prompt


@compiled(_nrt=False, error_model="numpy")
def place_all(
    placer: PlacerArrays,
    index: IndexArrays,
    log: FlightLog,
    questions: NDArray[Any],
    all_keys: Longs,
    all_tail_keys: Longs,
    answers: NDArray[Any],
    first: int,
) -> tuple[int, int]:
    """Answers the questions from `first` on. Returns where it stopped, and a serial number or 0.

    It stops early at a prompt that shares blocks with a flight which is not indexed yet. Indexing
    may have to grow the index, which only Python can do. So the caller indexes the flight with
    that serial number, and calls again.
    """
    totals = costs.sum_up(placer.workers.loads)
    on_device = placer.runs[0, 0]
    stored = placer.runs[0, 1]
    expected = placer.runs[0, 2]
    end = 0
    for number in range(len(questions)):
        question = questions[number]
        answer = answers[number]
        start = end
        end += question.num_blocks
        if number < first:
            continue
        keys = all_keys[start:end]
        # A key that comes again replaces its flight.
        flights.end(log, index, as_long(question.key))
        serial = flights.find_unindexed(log.unindexed, keys)
        if serial:
            return number, serial

        # The last token is always computed, and only full attention can go back for it.
        num_usable = len(keys)
        if index.has_tails:
            num_usable = (question.num_tokens - 1) // placer.block_size
        tail_keys = all_tail_keys[start:end]
        seen = index_ops.look_up(index, keys[:num_usable], tail_keys, placer.runs)
        answer.num_blocks_matched = seen.num_matched
        if question.is_idle:
            answer.worker_id = _idlest_holder(placer, expected)
            answer.reason = PlacementReason.PREFIX.value
            continue
        origin = _correct_lengths(placer, stored, expected, question.prefilled_on, len(keys))
        num_searched = num_usable if totals.has_disks else 0
        prompt = _Lookup(
            question=question,
            keys=keys,
            on_device=on_device,
            stored=stored,
            expected=expected,
            num_seen=seen.num_seen,
            evicted_by=seen.evicted_by,
            stored_blocks=_most(stored),
            expected_blocks=_most(expected),
            on_disk=disk_index.look_up(placer.disk_marks, tail_keys[:num_searched]),
            token_s=totals.token_s,
            pull_token_s=totals.pull_token_s,
        )

        plan = _Plan(placer.decoders[0], _Offer(0, 0, 0.0), expected[placer.decoders[0]], 0.0)
        is_apart = False
        if not placer.is_decided:
            plan, is_apart = _plan(placer, index, log, prompt, origin, totals.num_workers)
        answer.is_prefill_only = is_apart and question.max_tokens > 1
        answer.reason = _reason(placer, prompt, plan, is_apart)
        _write_answer(answer, placer.workers.loads, prompt, plan)

        num_new_tokens = _begin_flight(placer, index, log, prompt, plan) + _guess_output(question)
        if question.keeps_nothing:
            num_new_tokens = 0
        kept = costs.take_in(placer.workers, plan.worker_id, num_new_tokens, totals.pool_tokens)
        history = placer.history[0]
        elapsed_s = max(0.0, placer.now_s - history.placed_s)
        history.turnover_s = kept * (history.turnover_s + elapsed_s)
        history.placed_s = placer.now_s
        history.num_placed += 1
    return len(questions), 0


@internal
def _idlest_holder(placer: PlacerArrays, expected: Longs) -> int:
    """Returns the least busy decoder with the longest prefix, or NOBODY if no decoder has that."""
    longest = _most(expected)
    chosen = NOBODY
    fewest = np.inf
    for worker_id in placer.decoders:
        if (
            expected[worker_id] == longest
            and placer.workers.loads[worker_id].num_sequences < fewest
        ):
            chosen = worker_id
            fewest = placer.workers.loads[worker_id].num_sequences
    return chosen


@internal
def _correct_lengths(
    placer: PlacerArrays, stored: Longs, expected: Longs, prefilled_on: int, num_blocks: int
) -> int:
    """Adds what the gateway knows and the index does not.

    Returns the prefill worker that the request comes from, or NOBODY if there is none any more.
    """
    for worker_id in placer.excluded:  # It may be dead, so it is no lender either.
        stored[worker_id] = 0
        expected[worker_id] = 0
    if not (0 <= prefilled_on < len(stored) and placer.workers.loads[prefilled_on].pool_tokens):
        return NOBODY
    # It has the whole prompt, though its report may not be in yet.
    stored[prefilled_on] = num_blocks
    expected[prefilled_on] = num_blocks
    return prefilled_on


@internal
def _plan(
    placer: PlacerArrays,
    index: IndexArrays,
    log: FlightLog,
    prompt: _Lookup,
    origin: int,
    num_workers: int,
) -> tuple[_Plan, bool]:
    """Returns the best plan for a request, and whether its worker is a prefill worker.

    `origin` is the prefill worker that the request comes from, or NOBODY.
    """
    keys = prompt.keys
    seed = placer.history[0].num_placed
    is_new = prompt.question.prefilled_on < 0
    coming = _expected_offer(placer, index, log, prompt)

    count, holder = shortlist.draw(
        placer.decoders, prompt.expected, prompt.evicted_by, seed, placer.listed
    )
    num_held = prompt.expected[holder]
    share_of_pool = num_held * placer.block_size / placer.workers.loads[holder].pool_tokens
    word = keys[num_held - 1, 0] if num_held else 0
    if prompt.question.keeps_nothing:  # The table of heat would keep a hash of its prefix.
        share_of_pool = 0.0
    # A request that comes from a prefill worker has been counted on its way there.
    weight = as_long(1 if is_new else 0)
    prefix_heat = heat.count(placer.heat, word, share_of_pool, num_workers, weight)
    num_output_tokens = _guess_output(prompt.question)
    plan = _cheapest(placer, prompt, count, holder, coming, prefix_heat, num_output_tokens)

    is_apart = False
    # A prefill worker has to keep the blocks until they are pulled.
    if is_new and len(placer.prefillers) and not prompt.question.keeps_nothing:
        count, holder = shortlist.draw(
            placer.prefillers, prompt.expected, prompt.evicted_by, seed, placer.listed
        )
        apart = _cheapest(placer, prompt, count, holder, coming, prefix_heat, as_long(0))
        is_apart = split.pays(_forecast(placer, prompt, plan, apart))
        if is_apart:
            plan = apart
    elif origin != NOBODY and prompt.stored[plan.worker_id] < len(keys):
        # The prompt was computed apart to spare this worker, so it pulls whatever the costs say.
        plan = _Plan(plan.worker_id, _Offer(origin, len(keys), 0.0), len(keys), plan.wait_s)

    if plan.pull.num_blocks:
        placer.workers.loads[plan.worker_id].pulling_until_s = placer.now_s + plan.wait_s
    elif prompt.expected[plan.worker_id] > prompt.stored[plan.worker_id]:
        pull = _shared_pull(index, log, prompt, plan.worker_id)
        plan = _Plan(plan.worker_id, pull, plan.num_reused, plan.wait_s)
    return plan, is_apart


@internal
def _cheapest(
    placer: PlacerArrays,
    prompt: _Lookup,
    count: int,
    holder: int,
    coming: _Offer,
    prefix_heat: float,
    num_output_tokens: int,
) -> _Plan:
    """Returns the cheapest plan among the shortlist, the first `count` of `placer.listed`."""
    demand = costs.Demand(
        now_s=placer.now_s,
        block_size=placer.block_size,
        num_tokens=prompt.question.num_tokens,
        num_output_tokens=num_output_tokens,
        sender=queues.sender_of(prompt.question),
        is_strict=placer.is_strict,
        token_s=prompt.token_s,
        pull_token_s=prompt.pull_token_s,
        heat=prefix_heat,
        held_blocks=prompt.expected[holder],
        holder=holder,
        evicted_blocks=max(0, prompt.num_seen - prompt.expected[holder]),
        evicted_by=prompt.evicted_by,
        stored_blocks=prompt.stored_blocks,
        expected_blocks=coming.num_blocks,
        expected_wait_s=coming.wait_s,
        on_disk=prompt.on_disk,
        turnover_s=placer.history[0].turnover_s,
    )
    bid = costs.cheapest(
        placer.workers,
        placer.listed[:count],
        prompt.on_device,
        prompt.stored,
        prompt.expected,
        demand,
    )
    if not bid.num_pulled:
        return _Plan(bid.worker_id, _Offer(0, 0, 0.0), bid.num_reused, bid.wait_s)
    if bid.num_pulled != prompt.stored_blocks:
        return _Plan(bid.worker_id, coming, bid.num_reused, bid.wait_s)
    # The peers that have the prefix take turns to lend it.
    num_lenders = _list_having(prompt.stored, bid.num_pulled, placer.listed)
    lender = placer.listed[placer.history[0].num_placed % num_lenders]
    return _Plan(bid.worker_id, _Offer(lender, bid.num_pulled, 0.0), bid.num_reused, bid.wait_s)


@internal
def _expected_offer(
    placer: PlacerArrays, index: IndexArrays, log: FlightLog, prompt: _Lookup
) -> _Offer:
    """Returns a longer prefix than any that is stored, from the worker that will compute it."""
    longest = prompt.expected_blocks
    # A recurrent model is not known to leave a snapshot at any given block.
    if longest <= prompt.stored_blocks or index.is_recurrent:
        return _Offer(0, 0, 0.0)

    # Of the workers that expect it, the one with the earliest flight computes it. The others pull.
    num_lenders = _list_having(prompt.expected, longest, placer.listed)
    earliest = 0
    for worker_id in placer.listed[:num_lenders]:
        serial = index_ops.first_serial(index.pending, worker_id, prompt.keys[longest - 1])
        if serial and (not earliest or serial < earliest):
            earliest = serial
    flight = log.rows[earliest % len(log.rows)]
    is_under_way = earliest != 0 and flight.serial == earliest

    lender = flight.worker_id if is_under_way else placer.listed[0]
    wait_s = costs.queue_time(placer.workers.loads, lender, prompt.token_s)
    if is_under_way:
        compute_s = max(0, longest - flight.reused_blocks) * placer.block_size * prompt.token_s
        wait_s = min(wait_s, max(0.0, flight.starts_s + compute_s - placer.now_s))
    return _Offer(lender, longest if wait_s < MAX_PULL_WAIT_S / 2 else 0, wait_s)


@internal
def _shared_pull(index: IndexArrays, log: FlightLog, prompt: _Lookup, worker_id: int) -> _Offer:
    """Returns the pull of an earlier request to the same worker, whose blocks this one counts on.

    Without that hint the worker would compute the blocks while they are on their way.
    """
    num_stored = prompt.stored[worker_id]
    serial = index_ops.first_serial(index.pending, worker_id, prompt.keys[num_stored])
    flight = log.rows[serial % len(log.rows)]
    num_blocks = min(flight.pulled_blocks, prompt.expected[flight.lender])
    is_shared = serial != 0 and flight.serial == serial and num_blocks > num_stored
    return _Offer(flight.lender, num_blocks if is_shared else 0, 0.0)


@internal
def _forecast(
    placer: PlacerArrays, prompt: _Lookup, together: _Plan, apart: _Plan
) -> split.Forecast:
    """Compares the best plan on a decode worker with the best on a prefill worker."""
    block_size = placer.block_size
    num_tokens = prompt.question.num_tokens
    token_s = prompt.token_s
    load = placer.workers.loads[together.worker_id]
    own_blocks = prompt.expected[together.worker_id]
    left_together = num_tokens - together.num_reused * block_size
    left_apart = num_tokens - apart.num_reused * block_size
    tail = num_tokens % block_size  # Only full blocks are pulled, so these are computed again.
    pulled_tokens = num_tokens - tail - own_blocks * block_size

    # A prompt that passes longer ones on a prefill worker delays them instead. If that did not
    # count, short prompts would flock there and keep the long ones waiting for minutes.
    queue_s = costs.queue_time(placer.workers.loads, apart.worker_id, token_s)

    step_s = load.decode_step_s
    if not step_s:
        step_s = split.PRIOR_STEP_TOKENS * token_s
    return split.Forecast(
        num_streams=load.num_sequences,
        step_s=step_s,
        stall_s=(left_together - tail) * token_s,
        together_s=together.wait_s + left_together * token_s,
        apart_s=max(apart.wait_s, queue_s) + left_apart * token_s,
        pull_s=costs.PULL_SETUP_S + pulled_tokens * prompt.pull_token_s,
    )


@internal
def _reason(placer: PlacerArrays, prompt: _Lookup, plan: _Plan, is_apart: bool) -> int:
    """Returns the `PlacementReason` that best explains a plan."""
    num_held = prompt.expected[plan.worker_id]
    if placer.is_decided:
        return PlacementReason.RULE.value
    if is_apart:
        return PlacementReason.PREFILL.value
    if plan.pull.num_blocks:
        return PlacementReason.PULL.value
    if plan.num_reused > num_held:
        return PlacementReason.DISK.value
    if num_held < prompt.expected_blocks:
        return PlacementReason.BUSY.value
    return PlacementReason.PREFIX.value if num_held else PlacementReason.NEW.value


@internal
def _write_answer(answer: Any, loads: costs.Loads, prompt: _Lookup, plan: _Plan) -> None:
    """Fills in the worker and its hint."""
    stored = prompt.stored
    pull = plan.pull
    on_others = prompt.stored_blocks
    if stored[plan.worker_id] == on_others:
        on_others = max(_most(stored[: plan.worker_id]), _most(stored[plan.worker_id + 1 :]))
    elsewhere = max(on_others, pull.num_blocks)
    answer.worker_id = plan.worker_id
    answer.lender = pull.lender if pull.num_blocks else NOBODY
    answer.num_blocks_pulled = pull.num_blocks
    answer.num_blocks_elsewhere = elsewhere
    answer.num_blocks_seen = max(elsewhere, prompt.num_seen)
    if pull.num_blocks > stored[pull.lender]:
        # The wait is generous, since giving up early means both waiting and computing.
        queue_s = costs.queue_time(loads, pull.lender, prompt.token_s)
        answer.wait_s = min(MAX_PULL_WAIT_S, 2 + 4 * queue_s)


@internal
def _begin_flight(
    placer: PlacerArrays, index: IndexArrays, log: FlightLog, prompt: _Lookup, plan: _Plan
) -> int:
    """Records a placed request. Returns how many of its prompt's tokens are new to its worker."""
    question = prompt.question
    block_size = placer.block_size
    own_blocks = prompt.expected[plan.worker_id]
    num_new_tokens: int = max(1, question.num_tokens - own_blocks * block_size)
    # No other request can count on blocks that will not be cached.
    first_pending = len(prompt.keys) if question.keeps_nothing else prompt.stored[plan.worker_id]
    pending = prompt.keys[first_pending:]

    flight = log.rows[flights.begin(log, index, as_long(question.key), pending)]
    flight.worker_id = plan.worker_id
    flight.placed_s = placer.now_s
    flight.starts_s = placer.now_s + plan.wait_s
    flight.lender = plan.pull.lender
    flight.pulled_blocks = plan.pull.num_blocks
    flight.reused_blocks = plan.num_reused
    flight.num_tokens = max(1, question.num_tokens - flight.reused_blocks * block_size)
    flight.num_sequences = question.num_choices
    flight.num_blocks = -(-num_new_tokens // block_size)
    flights.take_off(log, flight, queues.sender_of(question))
    return num_new_tokens


@internal
def _guess_output(question: Any) -> int:
    return int(question.num_choices * min(question.max_tokens, _TYPICAL_OUTPUT_TOKENS))


@internal
def _most(lengths: Longs) -> int:
    """Returns the largest of `lengths`, or 0 if there are none."""
    most = 0
    for worker_id in range(len(lengths)):
        most = max(most, lengths[worker_id])
    return most


@internal
def _list_having(lengths: Longs, length: int, into: Longs) -> int:
    """Writes the ids of the workers with that length to `into`, and returns how many there are."""
    count = 0
    for worker_id in range(len(lengths)):
        if lengths[worker_id] == length:
            into[count] = worker_id
            count += 1
    return count

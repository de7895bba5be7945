"""Placement's compiled loop: for each request, a worker and the peer that it pulls from."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.controller import costs, flights, heat, index_ops, shortlist, split
from warmfleet.controller.flights import FlightLog
from warmfleet.controller.index_ops import IndexArrays
from warmfleet.controller.table import as_long, internal
from warmfleet.core.arrays import Longs
from warmfleet.core.jit import compiled

MAX_PULL_WAIT_S = 60.0

HISTORY = np.dtype(
    [
        ("num_placed", "i8"),
        ("placed_s", "f8"),  # when the last was
        ("turnover_s", "f8"),  # the mean age, at that time, of what the pools took in
    ]
)

_TYPICAL_OUTPUT_TOKENS = 256  # `max_tokens` is often the whole context


class Board(NamedTuple):
    """What some requests are placed by, beside the index and the flights."""

    now_s: float
    block_size: int
    decoders: Longs  # the slots that can take them; not none
    prefillers: Longs
    excluded: Longs
    is_decided: bool  # They go to the first decoder, and pull nothing.
    extra_s: NDArray[np.float64]  # added to each slot's cost
    loads: costs.Loads
    heat: heat.Heat
    history: NDArray[Any]  # one HISTORY
    runs: Longs  # room for `index_ops.look_up`
    slots: Longs  # and for a list of all workers


class _Lookup(NamedTuple):
    """A request, what the index has of it by slot, and the fleet's rates."""

    question: Any
    keys: Longs
    on_device: Longs
    stored: Longs
    expected: Longs
    stored_blocks: int  # the most
    num_seen: int
    evicted_by: int
    token_s: float
    pull_token_s: float


class _Offer(NamedTuple):
    """A prefix that a peer can lend."""

    lender: int
    num_blocks: int  # 0 for no offer
    wait_s: float


class _Plan(NamedTuple):
    slot: int
    pull: _Offer
    wait_s: float  # until the worker starts to compute


@compiled(_nrt=False, error_model="numpy")
def place_all(
    board: Board,
    index: IndexArrays,
    log: FlightLog,
    questions: NDArray[Any],
    all_keys: Longs,
    all_lanes: Longs,
    answers: NDArray[Any],
    first: int,
) -> tuple[int, int]:
    """Answers the questions from `first` on. Returns where it stopped and, if that is not the end,
    the ticket of a flight whose promises must be indexed before it can go on.
    """
    token_s, pull_token_s, fleet_tokens, num_workers = costs.sum_up(board.loads)
    history, end = board.history[0], 0
    on_device, stored, expected = board.runs[0, 0], board.runs[0, 1], board.runs[0, 2]
    for number in range(len(questions)):
        question, answer = questions[number], answers[number]
        start, end = end, end + question.num_blocks
        if number < first:
            continue
        keys = all_keys[start:end]
        flights.end(log, index, as_long(question.key))
        ticket = flights.find_unindexed(log.unindexed, keys)
        if ticket:
            return number, ticket
        # The last token is computed. Only full attention can go back for it.
        usable = (question.num_tokens - 1) // board.block_size if index.has_lanes else len(keys)
        num_seen, evicted_by, answer.num_blocks_matched = index_ops.look_up(
            index, keys[:usable], all_lanes[start:end], board.runs
        )
        for slot in board.excluded:  # It may be dead, so it is no lender either.
            stored[slot] = expected[slot] = 0
        origin = question.prefilled_on
        if 0 <= origin < len(stored) and board.loads[origin].pool_tokens:
            stored[origin] = expected[origin] = len(keys)  # Its report may not be in yet.
        else:
            origin = -1
        prompt = _Lookup(
            question, keys, on_device, stored, expected, _most(stored), num_seen, evicted_by,
            token_s, pull_token_s,
        )  # fmt: skip
        plan, is_apart = _Plan(board.decoders[0], _Offer(0, 0, 0.0), 0.0), False
        if not board.is_decided:
            plan, is_apart = _plan(board, index, log, prompt, origin, num_workers)
        answer.is_prefill_only = is_apart and question.max_tokens > 1
        _write_answer(answer, board.loads, prompt, plan)
        num_new_tokens = _launch(board, index, log, prompt, plan) + _guess_output(question)
        kept = costs.take_in(board.loads, plan.slot, num_new_tokens, fleet_tokens)
        history.turnover_s = kept * (history.turnover_s + max(0.0, board.now_s - history.placed_s))
        history.placed_s = board.now_s
        history.num_placed += 1
    return len(questions), 0


@internal
def _plan(
    board: Board, index: IndexArrays, log: FlightLog, prompt: _Lookup, origin: int, num_workers: int
) -> tuple[_Plan, bool]:
    """With whether it is on a prefill worker. `origin` is the one that it comes from, or -1."""
    keys, seed = prompt.keys, board.history[0].num_placed
    is_new = prompt.question.prefilled_on < 0
    coming = _expected_offer(board, index, log, prompt)
    count, holder = shortlist.draw(
        board.decoders, prompt.expected, prompt.evicted_by, seed, board.slots
    )
    held = prompt.expected[holder]
    share_of_pool = held * board.block_size / board.loads[holder].pool_tokens
    word = keys[held - 1, 0] if held else 0
    warmth = heat.count(board.heat, word, share_of_pool, num_workers, int(is_new))
    plan = _cheapest(board, prompt, count, holder, coming, warmth, _guess_output(prompt.question))
    is_apart = False
    if is_new and len(board.prefillers):
        count, holder = shortlist.draw(
            board.prefillers, prompt.expected, prompt.evicted_by, seed, board.slots
        )
        apart = _cheapest(board, prompt, count, holder, coming, warmth, as_long(0))
        is_apart = split.pays(_forecast(board, prompt, plan, apart))
        if is_apart:
            plan = apart
    elif origin >= 0 and prompt.stored[plan.slot] < len(keys):
        plan = _Plan(plan.slot, _Offer(origin, len(keys), 0.0), plan.wait_s)
    if plan.pull.num_blocks:
        board.loads[plan.slot].pulling_until_s = board.now_s + plan.wait_s
    elif prompt.expected[plan.slot] > prompt.stored[plan.slot]:
        plan = _Plan(plan.slot, _shared_pull(index, log, prompt, plan.slot), plan.wait_s)
    return plan, is_apart


@internal
def _cheapest(
    board: Board,
    prompt: _Lookup,
    count: int,
    holder: int,
    coming: _Offer,
    warmth: float,
    num_output_tokens: int,
) -> _Plan:
    """Of the first `count` of `board.slots`."""
    slots = board.slots[:count]
    demand = costs.Demand(
        now_s=board.now_s,
        block_size=board.block_size,
        num_tokens=prompt.question.num_tokens,
        num_output_tokens=num_output_tokens,
        token_s=prompt.token_s,
        pull_token_s=prompt.pull_token_s,
        heat=warmth,
        held_blocks=prompt.expected[holder],
        holder=holder,
        evicted_blocks=max(0, prompt.num_seen - prompt.expected[holder]),
        evicted_by=prompt.evicted_by,
        stored_blocks=prompt.stored_blocks,
        expected_blocks=coming.num_blocks,
        expected_wait_s=coming.wait_s,
        turnover_s=board.history[0].turnover_s,
    )
    slot, num_pulled, wait_s = costs.cheapest(
        board.loads, slots, board.extra_s, prompt.on_device, prompt.stored, prompt.expected, demand
    )
    if not num_pulled:
        return _Plan(slot, _Offer(0, 0, 0.0), wait_s)
    if num_pulled != prompt.stored_blocks:
        return _Plan(slot, coming, wait_s)
    lenders = board.slots[: _having(prompt.stored, num_pulled, board.slots)]
    lender = lenders[board.history[0].num_placed % len(lenders)]  # in turn
    return _Plan(slot, _Offer(lender, num_pulled, 0.0), wait_s)


@internal
def _expected_offer(board: Board, index: IndexArrays, log: FlightLog, prompt: _Lookup) -> _Offer:
    """A longer prefix than any stored, from the worker that is going to compute it."""
    longest = _most(prompt.expected)
    # No snapshot is known to come at any given block.
    if longest <= prompt.stored_blocks or index.is_recurrent:
        return _Offer(0, 0, 0.0)
    lenders, ticket = board.slots[: _having(prompt.expected, longest, board.slots)], 0
    for slot in lenders:
        own = index_ops.ticket_of(index.promises, slot, prompt.keys[longest - 1])
        ticket = own if own and (not ticket or own < ticket) else ticket
    first = log.rows[ticket % len(log.rows)]
    is_under_way = ticket and first.ticket == ticket
    lender = first.slot if is_under_way else lenders[0]
    wait_s = costs.queue_time(board.loads, lender, prompt.token_s)
    if is_under_way:
        compute_s = max(0, longest - first.reused_blocks) * board.block_size * prompt.token_s
        wait_s = min(wait_s, max(0.0, first.starts_s + compute_s - board.now_s))
    return _Offer(lender, longest if wait_s < MAX_PULL_WAIT_S / 2 else 0, wait_s)


@internal
def _shared_pull(index: IndexArrays, log: FlightLog, prompt: _Lookup, slot: int) -> _Offer:
    """The pull of an earlier request that this one counts on, so that it does not compute."""
    num_stored = prompt.stored[slot]
    ticket = index_ops.ticket_of(index.promises, slot, prompt.keys[num_stored])
    first = log.rows[ticket % len(log.rows)]
    num_blocks = min(first.pulled_blocks, prompt.expected[first.lender])
    is_shared = ticket and first.ticket == ticket and num_blocks > num_stored
    return _Offer(first.lender, num_blocks if is_shared else 0, 0.0)


@internal
def _forecast(board: Board, prompt: _Lookup, together: _Plan, apart: _Plan) -> split.Forecast:
    size, num_tokens, token_s = board.block_size, prompt.question.num_tokens, prompt.token_s
    load, own_blocks = board.loads[together.slot], prompt.expected[together.slot]
    left_together = num_tokens - max(own_blocks, together.pull.num_blocks) * size
    left_apart = num_tokens - max(prompt.expected[apart.slot], apart.pull.num_blocks) * size
    tail = num_tokens % size  # The decode worker computes it again.
    return split.Forecast(
        num_streams=load.num_sequences,
        step_s=load.decode_step_s or split.PRIOR_STEP_TOKENS * token_s,
        stall_s=(left_together - tail) * token_s,
        together_s=together.wait_s + left_together * token_s,
        apart_s=apart.wait_s + left_apart * token_s,
        pull_s=costs.PULL_SETUP_S + (num_tokens - tail - own_blocks * size) * prompt.pull_token_s,
    )


@internal
def _write_answer(answer: Any, loads: costs.Loads, prompt: _Lookup, plan: _Plan) -> None:
    stored, pull = prompt.stored, plan.pull
    elsewhere = max(_most(stored[: plan.slot]), _most(stored[plan.slot + 1 :]), pull.num_blocks)
    answer.slot, answer.lender, answer.num_blocks_pulled = plan.slot, pull.lender, pull.num_blocks
    answer.num_blocks_elsewhere, answer.num_blocks_seen = elsewhere, max(elsewhere, prompt.num_seen)
    if pull.num_blocks > stored[pull.lender]:
        # Generous, since giving up early means both waiting and computing.
        queue_s = costs.queue_time(loads, pull.lender, prompt.token_s)
        answer.wait_s = min(MAX_PULL_WAIT_S, 2 + 4 * queue_s)


@internal
def _launch(board: Board, index: IndexArrays, log: FlightLog, prompt: _Lookup, plan: _Plan) -> int:
    """Returns the tokens of the prompt that are new to its worker."""
    question, size, own_blocks = prompt.question, board.block_size, prompt.expected[plan.slot]
    num_new_tokens: int = max(1, question.num_tokens - own_blocks * size)
    promised = prompt.keys[prompt.stored[plan.slot] :]
    flight = log.rows[flights.begin(log, index, as_long(question.key), promised)]
    flight.slot, flight.placed_s, flight.starts_s = (
        plan.slot,
        board.now_s,
        board.now_s + plan.wait_s,
    )
    flight.lender, flight.pulled_blocks = plan.pull.lender, plan.pull.num_blocks
    flight.reused_blocks = max(own_blocks, plan.pull.num_blocks)
    flight.num_tokens = max(1, question.num_tokens - flight.reused_blocks * size)
    flight.num_sequences, flight.num_blocks = question.num_choices, -(-num_new_tokens // size)
    flights.count_load(board.loads, flight, 1)
    return num_new_tokens


@internal
def _guess_output(question: Any) -> int:
    return int(question.num_choices * min(question.max_tokens, _TYPICAL_OUTPUT_TOKENS))


@internal
def _most(lengths: Longs) -> int:
    most = 0
    for slot in range(len(lengths)):
        most = max(most, lengths[slot])
    return most


@internal
def _having(lengths: Longs, length: int, into: Longs) -> int:
    """Lists the slots with that length, and counts them."""
    count = 0
    for slot in range(len(lengths)):
        if lengths[slot] == length:
            into[count] = slot
            count += 1
    return count

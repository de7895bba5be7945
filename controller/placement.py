"""Keeps the workers' loads, and has the compiled loop place requests by them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmfleet.controller import costs, flights, heat, placement_ops, shortlist
from warmfleet.controller.adapter_costs import AdapterCosts
from warmfleet.controller.costs import Loads
from warmfleet.controller.index import Match, PrefixIndex, keys_of
from warmfleet.core.arrays import Hashes, Longs
from warmfleet.core.options import MAX_WORKERS, Routing
from warmfleet.wire.placement import ANSWER, NOBODY, Answers, Member, PlaceRequest, Questions
from warmfleet.wire.reports import WorkerStats

# Placement rules that only pick a worker, and make no pulls: the cache-blind baselines.

# Gets the slots that can take the request, in the order of their next turns, and returns one.
Rule: TypeAlias = Callable[[PlaceRequest, Longs, Loads, Match], int]


def round_robin(request: PlaceRequest, slots: Longs, loads: Loads, match: Match) -> int:
    return int(slots[0])


def least_loaded(request: PlaceRequest, slots: Longs, loads: Loads, match: Match) -> int:
    """The fewest prompt tokens to compute, then the fewest sequences."""
    order = np.lexsort((loads["num_sequences"][slots], loads["queued_tokens"][slots]))
    return int(slots[order[0]])


RULES: dict[str, Rule] = {"round-robin": round_robin, "least-loaded": least_loaded}


# Keeps the workers' loads, and has the compiled loop place requests by them.

_MAX_CANDIDATE_LISTS = 64
_MAX_ADAPTER_HOMES = 2**14


class _Candidates(NamedTuple):
    """The slots that can take a gateway's requests, and those that it cannot reach."""

    decoders: Longs
    prefillers: Longs
    excluded: Longs


class Placer:
    def __init__(
        self,
        routing: Routing | Rule,
        block_size: int,
        index: PrefixIndex,
        num_prefill_workers: int = 0,
    ) -> None:
        self._rule = routing if callable(routing) else RULES.get(routing)
        self._num_prefill_workers = 0 if self._rule else num_prefill_workers
        self._block_size = block_size
        self._index = index
        self._loads = np.zeros(MAX_WORKERS, costs.LOAD)
        self._columns = {name: self._loads[name] for name in costs.LOAD.names or ()}  # for speed
        self._workers: dict[int, tuple[Member, WorkerStats]] = {}
        self._accepts = np.zeros(MAX_WORKERS, np.bool_)
        self._candidates: dict[tuple[int, ...], _Candidates] = {}  # by the slots excluded
        self._heat = heat.new_heat()
        self._history = np.array([(0, math.inf, 0.0)], placement_ops.HISTORY)
        self._slots = np.empty(MAX_WORKERS, np.int64)
        self._adapters = AdapterCosts()
        self._adapter_homes: dict[str, int] = {}  # where each was last placed
        self._extra_s = np.zeros(MAX_WORKERS)
        self._last_slot = -1
        self.flights = flights.Flights(index, self._loads)
        self._warm_up()

    def update(self, member: Member, stats: WorkerStats, accepts: bool) -> None:
        """Adds a worker, or takes its latest figures."""
        slot, load = member.worker_id, self._columns
        num_used = stats.running_blocks + stats.cached_blocks
        if slot not in self._workers:
            self._index.add_slot(slot)
            load["intake_tokens"][slot] = num_used * self._block_size
        if slot not in self._workers or accepts != self._accepts[slot]:
            self._candidates.clear()
        before = self._workers[slot][1] if slot in self._workers else WorkerStats()
        self._workers[slot] = member, stats
        self._accepts[slot] = accepts
        # By differences, because the flights that the worker has not seen are in these sums.
        load["queued_tokens"][slot] += stats.queued_tokens - before.queued_tokens
        load["num_sequences"][slot] += _num_sequences(stats) - _num_sequences(before)
        load["available_blocks"][slot] += self._num_available(stats) - self._num_available(before)
        load["pool_tokens"][slot] = max(1, num_used + stats.free_blocks) * self._block_size
        load["prefill_tokens_per_s"][slot] = stats.prefill_tokens_per_s
        load["pull_tokens_per_s"][slot] = stats.pull_tokens_per_s
        if stats.decode_tokens_per_s:
            load["decode_step_s"][slot] = max(1, stats.num_running) / stats.decode_tokens_per_s
        load["blocks_by_worth"][slot] = stats.blocks_by_worth or 0
        if not _num_sequences(stats):  # The report that settled them was lost.
            self.flights.end_on(slot, only_accepted=True)

    def remove(self, slot: int) -> None:
        self.flights.end_on(slot)
        self._workers.pop(slot, None)
        self._adapters.forget(slot)
        self._candidates.clear()
        self._accepts[slot] = False
        self._loads[slot] = 0

    def reset(self) -> None:
        self.flights.withdraw_promises()
        self._heat = heat.new_heat()
        self._loads["intake_tokens"] = 0

    def place(self, questions: Questions, now_s: float) -> Answers:
        rows, workers = np.zeros(len(questions.rows), ANSWER), self._list(questions.excluded)
        rows["key"], rows["slot"] = questions.rows["key"], NOBODY
        if not len(workers.decoders):
            self.flights.note((), tuple(rows["key"].tolist()))
            return Answers(rows, {})
        if self._rule or questions.adapter:
            for number, request in enumerate(questions.requests()):
                self._place_alone(request, workers, rows[number : number + 1], now_s)
        else:
            self._run(questions, workers, rows, now_s)
        named = {*rows["slot"].tolist(), *rows["lender"][rows["num_blocks_pulled"] > 0].tolist()}
        return Answers(rows, {slot: self._workers[slot][0] for slot in named})

    def match(self, hashes: Hashes, end: int | None = None) -> Match:
        """As the index gives it, with all that flights have promised."""
        while ticket := flights.find_unindexed(self.flights.log.unindexed, keys_of(hashes)):
            self.flights.index_promises(ticket)
        return self._index.match(hashes[:end])

    def _list(self, excluded: tuple[int, ...]) -> _Candidates:
        if excluded not in self._candidates:
            if len(self._candidates) >= _MAX_CANDIDATE_LISTS:
                self._candidates.clear()
            left_out = np.array([s for s in excluded if 0 <= s < self._index.num_slots], np.int64)
            slots = np.setdiff1d(np.flatnonzero(self._accepts), left_out)
            first = int(np.searchsorted(slots, self._num_prefill_workers))
            first *= first < len(slots)  # With nobody to decode, they take whole requests.
            self._candidates[excluded] = _Candidates(slots[first:], slots[:first], left_out)
        return self._candidates[excluded]

    def _place_alone(
        self, request: PlaceRequest, workers: _Candidates, answer: NDArray[Any], now_s: float
    ) -> None:
        """Rules and the costs of adapters are not compiled. They narrow the loop's choice."""
        end = (
            (request.num_tokens - 1) // self._block_size if self._index.groups.tail_width else None
        )
        match, loads = self.match(request.hashes, end), self._loads[: self._index.num_slots]
        match.stored[workers.excluded] = match.expected[workers.excluded] = 0
        if self._rule:
            slots = workers.decoders
            slots = np.roll(slots, -np.count_nonzero(slots <= self._last_slot))
            self._last_slot = self._rule(request, slots, loads, match)
            workers = workers._replace(decoders=np.array([self._last_slot]))
        else:
            home = self._adapter_homes.get(request.adapter, NOBODY)
            seed = self._history["num_placed"].item(0)
            decoders, prefillers = (
                self._slots[
                    : shortlist.draw(slots, match.expected, home, seed, self._slots)[0]
                ].copy()
                for slots in (workers.decoders, workers.prefillers)
            )
            workers = _Candidates(decoders, prefillers, workers.excluded)
            stats = {s: self._workers[s][1] for s in (*decoders.tolist(), *prefillers.tolist())}
            token_s = costs.sum_up(loads)[0]
            self._extra_s[list(stats)] = self._adapters.of(request.adapter, stats, token_s, now_s)
        self._run(Questions.of([request]), workers, answer, now_s)
        if not self._rule:
            self._extra_s[:] = 0
            if len(self._adapter_homes) >= _MAX_ADAPTER_HOMES:
                self._adapter_homes.clear()
            slot = self._adapter_homes[request.adapter] = answer["slot"].item(0)
            self._adapters.note_placed(request.adapter, slot, self._workers[slot][1], now_s)

    def _run(
        self, questions: Questions, workers: _Candidates, answers: NDArray[Any], now_s: float
    ) -> None:
        index = self._index
        board = placement_ops.Board(
            float(now_s),
            self._block_size,
            *workers,
            self._rule is not None,
            self._extra_s,
            self._loads[: index.num_slots],
            self._heat,
            self._history,
            index.new_runs(),
            self._slots,
        )
        prompts = questions.rows, keys_of(questions.hashes), index.lanes_of(questions.hashes)
        number = 0
        while True:
            number, ticket = placement_ops.place_all(
                board, index.arrays, self.flights.log, *prompts, answers, number
            )
            if not ticket:
                return
            self.flights.index_promises(ticket)

    def _num_available(self, stats: WorkerStats) -> int:
        """Blocks left for a new request once those before it have theirs."""
        return stats.cached_blocks + stats.free_blocks - stats.queued_tokens // self._block_size

    def _warm_up(self) -> None:
        nothing, nobody = Questions.of([]), self._list(())
        self._run(nothing, nobody, np.zeros(0, ANSWER), 0.0)
        self.match(nothing.hashes)
        shortlist.draw(nobody.decoders, nobody.decoders, 0, 0, self._slots)
        costs.sum_up(self._loads)


def _num_sequences(stats: WorkerStats) -> int:
    return stats.num_waiting + stats.num_running

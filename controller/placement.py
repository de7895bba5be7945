"""Keeps the workers' loads, and has the compiled loop place requests by them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmfleet.cache.events import NO_EVENTS, CacheEvents
from warmfleet.controller import costs, disk_index, heat, placement_ops, shortlist
from warmfleet.controller.costs import Loads
from warmfleet.controller.flights import Flights
from warmfleet.controller.index import Match, PrefixIndex, keys_of
from warmfleet.controller.lora_costs import AdapterCosts
from warmfleet.core.arrays import Hashes, Longs
from warmfleet.core.jit import compiled
from warmfleet.core.options import MAX_WORKERS, Routing
from warmfleet.wire.placement import ANSWER, NOBODY, Answers, Member, PlaceRequest, Questions
from warmfleet.wire.reports import WorkerStats

_MAX_CANDIDATE_LISTS = 64
_MAX_ADAPTER_HOMES = 2**14
_UNANSWERED = np.zeros(1, ANSWER)
_UNANSWERED[["worker_id", "lender"]] = (NOBODY, NOBODY)

# A rule takes the place of the costs, as a baseline to compare them with. It gets the workers that
# can take the request, in the order of their next turns, and returns one. It makes no pulls.
Rule: TypeAlias = Callable[[PlaceRequest, Longs, Loads, Match], int]


def round_robin(request: PlaceRequest, workers: Longs, loads: Loads, match: Match) -> int:
    """Returns the worker whose turn it is."""
    return int(workers[0])


def least_loaded(request: PlaceRequest, workers: Longs, loads: Loads, match: Match) -> int:
    """Returns the worker with the fewest prompt tokens to compute, then the fewest sequences."""
    order = np.lexsort((loads["num_sequences"][workers], loads["queued_tokens"][workers]))
    return int(workers[order[0]])


RULES: dict[str, Rule] = {"round-robin": round_robin, "least-loaded": least_loaded}


class _Candidates(NamedTuple):
    """Lists the workers that can take a gateway's requests, and those that it cannot reach."""

    decoders: Longs
    prefillers: Longs
    excluded: Longs


class Placer:
    """Chooses a worker for each request, from the index and the workers' loads."""

    def __init__(
        self,
        routing: Routing | Rule,
        block_size: int,
        index: PrefixIndex,
        num_prefill_workers: int = 0,
        is_strict: bool = False,
    ) -> None:
        self._is_strict = is_strict
        self._rule = routing if callable(routing) else RULES.get(routing)
        self._num_prefill_workers = 0 if self._rule else num_prefill_workers
        self._block_size = block_size
        self._index = index

        self._workers: dict[int, tuple[Member, WorkerStats]] = {}
        self._accepts = np.zeros(MAX_WORKERS, np.bool_)
        self._candidates: dict[tuple[int, ...], _Candidates] = {}  # by the workers excluded
        self._loads = np.zeros(MAX_WORKERS, costs.LOAD)
        self._blocks_by_worth = self._loads["blocks_by_worth"]  # Making this view is slow.
        self._intakes = np.zeros(MAX_WORKERS)
        self._disk_marks = disk_index.new_marks()
        self.flights = Flights(index, self._loads)

        self._heat = heat.new_heat()
        self._history = np.array([(0, math.inf, 0.0)], placement_ops.HISTORY)
        self._listed = np.empty(MAX_WORKERS, np.int64)
        self._extra_s = np.zeros(MAX_WORKERS)
        self._adapters = AdapterCosts()
        self._adapter_homes: dict[str, int] = {}  # where each was last placed
        self._last_chosen = NOBODY  # by the rule
        self._warm_up()

    def update(self, member: Member, stats: WorkerStats, accepts: bool) -> None:
        """Adds a worker, or takes its latest figures. One that drains `accepts` no requests."""
        worker_id = member.worker_id
        if worker_id in self._workers:
            member, before = self._workers[worker_id]  # A new epoch is removed first.
            if accepts != self._accepts[worker_id]:
                self._candidates.clear()
        else:
            before = WorkerStats()
            self._index.add_worker(worker_id)
            self._candidates.clear()
            num_used = stats.running_blocks + stats.cached_blocks
            self._intakes[worker_id] = num_used * self._block_size
        self._workers[worker_id] = member, stats
        self._accepts[worker_id] = accepts

        self._set_load(worker_id, before, stats)
        # An idle worker has flights left only if the report that ended them was lost.
        if not _num_sequences(stats):
            self.flights.end_on(worker_id, only_accepted=True)

    def note_disk_events(self, disk_id: int, events: CacheEvents) -> None:
        """Learns from a worker's events what is on its disk."""
        kinds = np.array(events.kinds, np.uint8)
        tag = disk_index.tag_of(disk_id)
        disk_index.apply_events(self._disk_marks, tag, keys_of(events.hashes), kinds)

    def remove(self, worker_id: int) -> None:
        """Forgets a worker and its flights."""
        self.flights.end_on(worker_id)
        self._workers.pop(worker_id, None)
        self._adapters.forget(worker_id)
        self._candidates.clear()
        self._accepts[worker_id] = False
        self._loads[worker_id] = 0
        self._intakes[worker_id] = 0

    def reset(self) -> None:
        """Forgets all that it knows about the caches, once they have been emptied."""
        self.flights.forget_pending()
        self._heat = heat.new_heat()
        self._disk_marks = disk_index.new_marks()
        self._intakes[:] = 0

    def place(self, questions: Questions, now_s: float) -> Answers:
        """Places a batch of requests in order, and begins a flight for each."""
        candidates = self._list_candidates(questions.excluded)
        answers = _UNANSWERED.repeat(len(questions.rows))
        answers["key"] = questions.rows["key"]
        if not len(candidates.decoders):
            self.flights.note(accepted=(), ended=tuple(answers["key"].tolist()))
            return Answers(answers, {})

        # Rules and the costs of adapters are not compiled, so such requests go one by one.
        if self._rule or questions.adapter:
            place_one = self._place_by_rule if self._rule else self._place_with_adapter
            for number, request in enumerate(questions.requests()):
                answer = answers[number : number + 1]
                if request.is_idle:  # Only its prefix decides where it goes.
                    self._run(Questions.of([request]), candidates, answer, now_s)
                else:
                    place_one(request, candidates, answer, now_s)
        else:
            self._run(questions, candidates, answers, now_s)

        named = {*answers["worker_id"].tolist(), *answers["lender"].tolist()} - {NOBODY}
        return Answers(answers, {worker_id: self._workers[worker_id][0] for worker_id in named})

    def match(self, hashes: Hashes, end: int | None = None) -> Match:
        """Matches a prompt's first `end` blocks against the index, with all pending blocks."""
        self.flights.index_overlapping(keys_of(hashes))
        return self._index.match(hashes[:end])

    def _list_candidates(self, excluded: tuple[int, ...]) -> _Candidates:
        if excluded in self._candidates:
            return self._candidates[excluded]
        known = [each for each in excluded if 0 <= each < self._index.num_workers]
        left_out = np.array(known, np.int64)
        workers = np.setdiff1d(np.flatnonzero(self._accepts), left_out)
        num_prefillers = int(np.searchsorted(workers, self._num_prefill_workers))
        if num_prefillers == len(workers):  # With nobody to decode, they take whole requests.
            num_prefillers = 0
        candidates = _Candidates(workers[num_prefillers:], workers[:num_prefillers], left_out)
        if len(self._candidates) >= _MAX_CANDIDATE_LISTS:
            self._candidates.clear()
        self._candidates[excluded] = candidates
        return candidates

    def _place_by_rule(
        self, request: PlaceRequest, candidates: _Candidates, answer: NDArray[Any], now_s: float
    ) -> None:
        """Has the rule choose the worker. The compiled loop still writes the hint and a flight."""
        assert self._rule is not None
        match = self._match_reachable(request, candidates)
        workers = candidates.decoders
        in_turn = np.roll(workers, -np.count_nonzero(workers <= self._last_chosen))
        loads = self._loads[: self._index.num_workers]
        self._last_chosen = self._rule(request, in_turn, loads, match)
        chosen = candidates._replace(decoders=np.array([self._last_chosen]))
        self._run(Questions.of([request]), chosen, answer, now_s)

    def _place_with_adapter(
        self, request: PlaceRequest, candidates: _Candidates, answer: NDArray[Any], now_s: float
    ) -> None:
        """Prices the adapter on a shortlist of workers, and has the compiled loop choose one."""
        match = self._match_reachable(request, candidates)
        home = self._adapter_homes.get(request.adapter, NOBODY)
        decoders = self._shortlist(candidates.decoders, match, home)
        prefillers = self._shortlist(candidates.prefillers, match, home)
        stats = {
            worker_id: self._workers[worker_id][1]
            for worker_id in (*decoders.tolist(), *prefillers.tolist())
        }
        token_s = costs.sum_up(self._loads[: self._index.num_workers]).token_s
        self._extra_s[list(stats)] = self._adapters.of(request.adapter, stats, token_s, now_s)
        shortlisted = _Candidates(decoders, prefillers, candidates.excluded)
        self._run(Questions.of([request]), shortlisted, answer, now_s)
        self._extra_s[:] = 0

        chosen = answer["worker_id"].item(0)
        if len(self._adapter_homes) >= _MAX_ADAPTER_HOMES:
            self._adapter_homes.clear()
        self._adapter_homes[request.adapter] = chosen
        self._adapters.note_placed(request.adapter, chosen, stats[chosen], now_s)

    def _match_reachable(self, request: PlaceRequest, candidates: _Candidates) -> Match:
        """Matches a request as the compiled loop will, with nothing on the excluded workers."""
        end = None
        if self._index.groups.tails:
            end = (request.num_tokens - 1) // self._block_size
        match = self.match(request.hashes, end)
        match.stored[candidates.excluded] = 0
        match.expected[candidates.excluded] = 0
        return match

    def _shortlist(self, workers: Longs, match: Match, favourite: int) -> Longs:
        seed = self._history["num_placed"].item(0)
        count, _ = shortlist.draw(workers, match.expected, favourite, seed, self._listed)
        return self._listed[:count].copy()

    def _run(
        self, questions: Questions, candidates: _Candidates, answers: NDArray[Any], now_s: float
    ) -> None:
        """Has the compiled loop write `answers`, and indexes the flights that it stops for."""
        index = self._index
        arrays = placement_ops.PlacerArrays(
            now_s=float(now_s),
            block_size=self._block_size,
            decoders=candidates.decoders,
            prefillers=candidates.prefillers,
            excluded=candidates.excluded,
            is_decided=self._rule is not None,
            is_strict=self._is_strict,
            workers=costs.WorkerArrays(
                loads=self._loads[: index.num_workers],
                lines=self.flights.log.lines,
                intakes=self._intakes[: index.num_workers],
                extra_s=self._extra_s,
            ),
            disk_marks=self._disk_marks,
            heat=self._heat,
            history=self._history,
            runs=index.new_runs(),
            listed=self._listed,
        )
        keys = keys_of(questions.hashes)
        tail_keys = index.tail_keys_of(questions.hashes)
        log = self.flights.log
        number = 0
        while True:
            number, serial = placement_ops.place_all(
                arrays, index.arrays, log, questions.rows, keys, tail_keys, answers, number
            )
            if not serial:
                return
            self.flights.index_pending(serial)

    def _set_load(self, worker_id: int, before: WorkerStats, stats: WorkerStats) -> None:
        num_blocks = stats.running_blocks + stats.cached_blocks + stats.free_blocks
        decode_step_s = 0.0
        if stats.decode_tokens_per_s:
            decode_step_s = max(1, stats.num_running) / stats.decode_tokens_per_s
        _write_load(
            self._loads,
            worker_id,
            float(stats.queued_tokens - before.queued_tokens),
            float(_num_sequences(stats) - _num_sequences(before)),
            float(self._available(stats) - self._available(before)),
            float(max(1, num_blocks) * self._block_size),
            float(stats.prefill_tokens_per_s),
            float(stats.pull_tokens_per_s),
            float(stats.disk_tokens_per_s),
            disk_index.tag_of(stats.disk_id),
            decode_step_s,
        )
        self._blocks_by_worth[worker_id] = stats.blocks_by_worth or 0

    def _available(self, stats: WorkerStats) -> int:
        """Returns the blocks that are left for a new request once the queued ones have theirs."""
        return stats.cached_blocks + stats.free_blocks - stats.queued_tokens // self._block_size

    def _warm_up(self) -> None:
        """Calls each compiled function, so that no request waits for a compilation."""
        nothing = Questions.of([])
        nobody = self._list_candidates(())
        self._run(nothing, nobody, np.zeros(0, ANSWER), 0.0)
        self._shortlist(nobody.decoders, self.match(nothing.hashes), NOBODY)
        costs.sum_up(self._loads)
        self.note_disk_events(0, NO_EVENTS)
        self._set_load(0, WorkerStats(), WorkerStats())
        self._loads[0] = 0


def _num_sequences(stats: WorkerStats) -> int:
    return stats.num_waiting + stats.num_running


@compiled(_nrt=False)
def _write_load(
    loads: Loads,
    worker_id: int,
    more_queued_tokens: float,
    more_sequences: float,
    more_available_blocks: float,
    pool_tokens: float,
    prefill_tokens_per_s: float,
    pull_tokens_per_s: float,
    disk_tokens_per_s: float,
    disk_tag: int,
    decode_step_s: float,
) -> None:
    """Writes a report's figures. Through NumPy, each field would cost as much as this call."""
    load = loads[worker_id]
    # These change by differences, because they also count flights that the worker has not seen.
    load.queued_tokens += more_queued_tokens
    load.num_sequences += more_sequences
    load.available_blocks += more_available_blocks
    load.pool_tokens = pool_tokens
    load.prefill_tokens_per_s = prefill_tokens_per_s
    load.pull_tokens_per_s = pull_tokens_per_s
    load.disk_tokens_per_s = disk_tokens_per_s
    load.disk_tag = disk_tag
    if decode_step_s:
        load.decode_step_s = decode_step_s

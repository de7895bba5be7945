"""Chooses a request's worker, and the peer that it pulls its prefix from."""

import math
from typing import NamedTuple

import numpy as np

from warmfleet.controller import costs, split
from warmfleet.controller.adapters import AdapterCosts
from warmfleet.controller.flights import Flight, Flights
from warmfleet.controller.heat import Heat
from warmfleet.controller.index import Match, PrefixIndex
from warmfleet.controller.rules import RULES, Rule
from warmfleet.core.arrays import Bools, Hashes
from warmfleet.core.options import MAX_WORKERS, Routing
from warmfleet.messages.placement import CacheHint, Member, Placement, PlaceRequest, PullSource
from warmfleet.messages.reports import WorkerStats

MAX_PULL_WAIT_S = 60.0

_TYPICAL_OUTPUT_TOKENS = 256  # `max_tokens` is often the whole context


class _Offer(NamedTuple):
    """A prefix that a peer can lend."""

    lender: int = 0
    num_blocks: int = 0
    wait_s: float = 0.0


class _Plan(NamedTuple):
    slot: int
    pull: _Offer = _Offer()
    wait_s: float = 0.0  # until the worker starts to compute
    is_prefill_only: bool = False


class Placer:
    def __init__(
        self,
        routing: Routing | Rule,
        block_size: int,
        index: PrefixIndex,
        num_prefill_workers: int = 0,
    ) -> None:
        self._num_prefill_workers = num_prefill_workers
        self._rule = routing if callable(routing) else RULES.get(routing)
        self._block_size = block_size
        self._index = index
        self._loads = np.zeros(MAX_WORKERS, costs.LOAD)
        self._columns = {name: self._loads[name] for name in costs.LOAD.names or ()}  # for speed
        self._workers: dict[int, tuple[Member, WorkerStats]] = {}
        self._accepts = np.zeros(MAX_WORKERS, np.bool_)
        self._heat = Heat()
        self._adapters = AdapterCosts()
        self._num_placed = 0
        self._last_slot = -1
        # The mean age of what the pools took in, as of the last placement.
        self._turnover_s, self._placed_s = 0.0, math.inf
        self.flights = Flights(index, self._loads)
        self._warm_up()

    def update(self, member: Member, stats: WorkerStats, accepts: bool) -> None:
        """Adds a worker, or takes its latest figures."""
        slot, load = member.slot, self._columns
        num_used = stats.running_blocks + stats.cached_blocks
        if slot not in self._workers:
            self._index.add_slot(slot)
            load["intake_tokens"][slot] = num_used * self._block_size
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
        load["blocks_by_worth"][slot] = stats.blocks_by_worth or 0
        if not _num_sequences(stats):  # The report that settled them was lost.
            self.flights.end_on(slot, only_accepted=True)

    def remove(self, slot: int) -> None:
        self.flights.end_on(slot)
        self._workers.pop(slot, None)
        self._adapters.forget(slot)
        self._accepts[slot] = False
        self._loads[slot] = 0

    def reset(self) -> None:
        self.flights.withdraw_promises()
        self._heat = Heat()
        self._loads["intake_tokens"] = 0

    def place(self, request: PlaceRequest, now_s: float) -> Placement | None:
        self.flights.end(request.key)
        num_slots = self._index.num_slots
        loads, candidates = self._loads[:num_slots], self._accepts[:num_slots].copy()
        # The last token is computed. Only full attention can go back for it.
        end = (request.num_tokens - 1) // self._block_size if self._index.groups.num_lanes else None
        match = self._index.match(request.hashes[:end])
        for slot in request.excluded:
            if 0 <= slot < num_slots:  # It may be dead, so it is no lender either.
                candidates[slot] = match.stored[slot] = match.expected[slot] = 0
        if (origin := request.prefilled_on) in self._workers:  # Its report may not be in yet.
            match.stored[origin] = match.expected[origin] = len(request.hashes)
        if not np.count_nonzero(candidates):
            return None
        if self._rule:
            slots = np.flatnonzero(candidates)
            slots = np.concatenate(
                [slots[slots > self._last_slot], slots[slots <= self._last_slot]]
            )
            plan = _Plan(self._rule(request, slots, loads, match))
        else:
            plan = self._plan(request, loads, candidates, match, now_s)
        hint = self._hint(plan, loads, match)
        self._launch(request, plan, loads, match, now_s)
        return Placement(self._workers[plan.slot][0], hint, plan.is_prefill_only)

    def _plan(
        self,
        request: PlaceRequest,
        loads: costs.Loads,
        candidates: Bools,
        match: Match,
        now_s: float,
    ) -> _Plan:
        token_s, pull_token_s = costs.token_times(loads)
        stored = self._stored_offer(match)
        expected = self._expected_offer(request.hashes, stored, loads, match, token_s, now_s)
        prefillers = candidates[: self._num_prefill_workers].copy()
        if candidates[len(prefillers) :].any():
            candidates[: len(prefillers)] = False
        else:
            prefillers[:] = False
        held = match.expected * candidates
        holder = int(held.argmax())
        held_blocks = int(held[holder])
        pool_tokens = max(1.0, self._columns["pool_tokens"].item(holder))
        share_of_pool = held_blocks * self._block_size / pool_tokens
        origin, prefix = request.prefilled_on, request.hashes[:held_blocks]
        demand = costs.Demand(
            now_s=float(now_s),
            block_size=self._block_size,
            num_tokens=request.num_tokens,
            num_output_tokens=_guess_output(request),
            token_s=token_s,
            pull_token_s=pull_token_s,
            heat=self._heat.count(prefix, share_of_pool, len(self._workers), origin is None),
            held_blocks=held_blocks,
            holder=holder,
            evicted_blocks=max(0, match.num_seen - held_blocks),
            evicted_by=-1 if match.evicted_by is None else match.evicted_by,
            stored_blocks=stored.num_blocks,
            expected_blocks=expected.num_blocks,
            expected_wait_s=expected.wait_s,
            turnover_s=self._turnover_s,
        )

        def cheapest(among: Bools, demand: costs.Demand) -> _Plan:
            slot, num_pulled, wait_s = costs.cheapest(
                loads[: len(among)], among, match.on_device, match.stored, match.expected, demand
            )
            offer = stored if num_pulled == stored.num_blocks else expected
            return _Plan(slot, offer if num_pulled else _Offer(), wait_s)

        loads["adapter_s"] = 0
        if request.adapter:
            workers = {slot: stats for slot, (_, stats) in self._workers.items()}
            costs_s = self._adapters.of(request.adapter, workers, token_s, now_s)
            loads["adapter_s"][list(workers)] = costs_s
        plan = cheapest(candidates, demand)
        if origin is None and prefillers.any():
            held = match.expected[: len(prefillers)] * prefillers
            holder = int(held.argmax())
            demand = demand._replace(
                num_output_tokens=0, held_blocks=int(held[holder]), holder=holder
            )
            apart = cheapest(prefillers, demand)
            if split.pays(self._forecast(demand, match, plan, apart)):
                plan = apart._replace(is_prefill_only=request.max_tokens > 1)
        elif origin in self._workers and match.stored[plan.slot] < len(request.hashes):
            plan = plan._replace(pull=_Offer(origin, len(request.hashes)))
        if not plan.pull.num_blocks:
            return plan._replace(pull=self._shared_pull(request.hashes, plan.slot, match))
        self._columns["pulling_until_s"][plan.slot] = now_s + plan.wait_s
        return plan

    def _forecast(
        self, demand: costs.Demand, match: Match, together: _Plan, apart: _Plan
    ) -> split.Forecast:
        def count_left(plan: _Plan) -> int:
            reused = max(int(match.expected[plan.slot]), plan.pull.num_blocks)
            return demand.num_tokens - reused * self._block_size

        stats, token_s = self._workers[together.slot][1], demand.token_s
        step_s = split.PRIOR_STEP_TOKENS * token_s
        if stats.decode_tokens_per_s:
            step_s = max(1, stats.num_running) / stats.decode_tokens_per_s
        tail = demand.num_tokens % self._block_size  # The decode worker computes it again.
        num_pulled = demand.num_tokens - tail - match.expected[together.slot] * self._block_size
        return split.Forecast(
            num_streams=self._columns["num_sequences"][together.slot],
            step_s=step_s,
            stall_s=(count_left(together) - tail) * token_s,
            together_s=together.wait_s + count_left(together) * token_s,
            apart_s=apart.wait_s + count_left(apart) * token_s,
            pull_s=costs.PULL_SETUP_S + num_pulled * demand.pull_token_s,
        )

    def _stored_offer(self, match: Match) -> _Offer:
        """The longest stored prefix. Its holders lend it in turn."""
        longest = match.stored[match.stored.argmax()]
        lenders = (match.stored == longest).nonzero()[0]
        return _Offer(int(lenders[self._num_placed % len(lenders)]), int(longest))

    def _expected_offer(
        self,
        hashes: Hashes,
        stored: _Offer,
        loads: costs.Loads,
        match: Match,
        token_s: float,
        now_s: float,
    ) -> _Offer:
        """A longer prefix that is on its way, from the worker that computes it."""
        lender = int(match.expected.argmax())
        longest = int(match.expected[lender])
        # No snapshot is known to come at any given block.
        if longest <= stored.num_blocks or self._index.groups.is_recurrent:
            return _Offer()
        lenders = (match.expected == longest).nonzero()[0]
        if first := self.flights.first_to_promise(lenders, hashes[longest - 1]):
            lender = first.slot
        wait_s = costs.queue_time(loads, lender, token_s)
        if first:
            compute_s = max(0, longest - first.reused_blocks) * self._block_size * token_s
            wait_s = min(wait_s, max(0.0, first.starts_s + compute_s - now_s))
        return _Offer(lender, longest, wait_s) if wait_s < MAX_PULL_WAIT_S / 2 else _Offer()

    def _shared_pull(self, hashes: Hashes, slot: int, match: Match) -> _Offer:
        """The pull of an earlier request that this one counts on, so that it does not compute."""
        num_stored = match.stored[slot]
        if match.expected[slot] > num_stored:
            first = self.flights.first_to_promise(np.array([slot]), hashes[num_stored])
            if first and first.lender is not None:
                num_blocks = min(first.pulled_blocks, int(match.expected[first.lender]))
                if num_blocks > num_stored:
                    return _Offer(first.lender, num_blocks)
        return _Offer()

    def _hint(self, plan: _Plan, loads: costs.Loads, match: Match) -> CacheHint:
        others = match.stored.copy()
        others[plan.slot] = 0
        elsewhere = max(int(others[others.argmax()]), plan.pull.num_blocks)
        seen = max(elsewhere, match.num_seen)
        lender, num_blocks, _ = plan.pull
        if not num_blocks:
            return CacheHint(elsewhere, seen, None, match.num_matched)
        patience_s = 0.0
        if num_blocks > match.stored[lender]:
            # Generous, since giving up early means both waiting and computing.
            queue_s = costs.queue_time(loads, lender, costs.token_times(loads)[0])
            patience_s = min(MAX_PULL_WAIT_S, 2 + 4 * queue_s)
        source = PullSource(self._workers[lender][0].address, num_blocks, patience_s)
        return CacheHint(elsewhere, seen, source, match.num_matched)

    def _launch(
        self, request: PlaceRequest, plan: _Plan, loads: costs.Loads, match: Match, now_s: float
    ) -> None:
        own_blocks = int(match.expected[plan.slot])
        reused_blocks = max(own_blocks, plan.pull.num_blocks)
        num_new_tokens = max(1, request.num_tokens - own_blocks * self._block_size)
        flight = Flight(
            key=request.key,
            slot=plan.slot,
            placed_s=now_s,
            promised=request.hashes[match.stored[plan.slot] :].copy(),
            lender=plan.pull.lender if plan.pull.num_blocks else None,
            pulled_blocks=plan.pull.num_blocks,
            reused_blocks=reused_blocks,
            starts_s=now_s + plan.wait_s,
            num_tokens=max(1, request.num_tokens - reused_blocks * self._block_size),
            num_sequences=request.num_choices,
            num_blocks=-(-num_new_tokens // self._block_size),
        )
        self.flights.add(flight)
        if request.adapter:
            stats = self._workers[plan.slot][1]
            self._adapters.note_placed(request.adapter, plan.slot, stats, now_s)
        kept = costs.take_in(loads, plan.slot, num_new_tokens + _guess_output(request))
        self._turnover_s = kept * (self._turnover_s + max(0.0, now_s - self._placed_s))
        self._placed_s = now_s
        self._num_placed += 1
        self._last_slot = plan.slot

    def _num_available(self, stats: WorkerStats) -> int:
        """Blocks left for a new request once those before it have theirs."""
        return stats.cached_blocks + stats.free_blocks - stats.queued_tokens // self._block_size

    def _warm_up(self) -> None:
        loads, blocks = np.ones(1, costs.LOAD), np.zeros(1, np.int64)
        demand = costs.Demand(0.0, 1, 1, 1, *costs.token_times(loads), 1.0, 0, 0, 0, 0, 0, 0, 0.0)
        costs.cheapest(loads, np.ones(1, np.bool_), blocks, blocks, blocks, demand)
        costs.queue_time(loads, 0, 1.0)
        costs.take_in(loads, 0, 1)


def _num_sequences(stats: WorkerStats) -> int:
    return stats.num_waiting + stats.num_running


def _guess_output(request: PlaceRequest) -> int:
    return request.num_choices * min(request.max_tokens, _TYPICAL_OUTPUT_TOKENS)

"""Requests that are placed and whose prompts are not yet written."""

from collections import OrderedDict
from dataclasses import dataclass

from warmfleet.controller.costs import Loads
from warmfleet.controller.index import PrefixIndex
from warmfleet.core.arrays import Hashes, Longs

MAX_FLIGHTS = 2**16
MAX_PROMISED_BLOCKS = 2**22
MAX_FLIGHT_S = 600.0


@dataclass(slots=True)
class Flight:
    key: int
    slot: int
    placed_s: float
    promised: Hashes  # the blocks that its worker did not have stored
    lender: int | None  # the peer that its first `pulled_blocks` come from
    pulled_blocks: int
    reused_blocks: int  # leading blocks that it will not compute
    starts_s: float  # when it should begin on the rest
    num_tokens: int  # to compute
    num_sequences: int
    num_blocks: int  # that it will take from the pool
    is_accepted: bool = False  # the worker's own figures count it
    ticket: int = 0


class Flights:
    """Keeps each flight's promises in the index, and its load in `loads` until a report has it."""

    def __init__(self, index: PrefixIndex, loads: Loads) -> None:
        self._index = index
        self._queued_tokens = loads["queued_tokens"]
        self._num_sequences = loads["num_sequences"]
        self._available_blocks = loads["available_blocks"]
        self._by_key: dict[int, Flight] = {}
        self._by_ticket: OrderedDict[int, Flight] = OrderedDict()  # the oldest first
        self._by_slot: dict[int, dict[int, Flight]] = {}
        self._num_blocks = 0
        self._last_ticket = 0

    def __len__(self) -> int:
        return len(self._by_key)

    def add(self, flight: Flight) -> None:
        self.end(flight.key)
        flight.ticket = self._last_ticket = self._last_ticket + 1
        self._by_key[flight.key] = self._by_ticket[flight.ticket] = flight
        self._by_slot.setdefault(flight.slot, {})[flight.key] = flight
        self._count(flight, 1)
        if len(flight.promised):
            self._num_blocks += len(flight.promised)
            self._index.promise(flight.slot, flight.promised, flight.ticket)
        while len(self) > MAX_FLIGHTS or self._num_blocks > MAX_PROMISED_BLOCKS:
            self.end(next(iter(self._by_ticket.values())).key)

    def accept(self, key: int) -> None:
        if (flight := self._by_key.get(key)) and not flight.is_accepted:
            flight.is_accepted = True
            self._count(flight, -1)

    def end(self, key: int) -> None:
        self.accept(key)
        if flight := self._by_key.pop(key, None):
            del self._by_ticket[flight.ticket], self._by_slot[flight.slot][key]
            if len(flight.promised):
                self._num_blocks -= len(flight.promised)
                self._index.withdraw(flight.slot, flight.promised)

    def end_on(self, slot: int, only_accepted: bool = False) -> None:
        for flight in list(self._by_slot.get(slot, {}).values()):
            if flight.is_accepted or not only_accepted:
                self.end(flight.key)

    def expire(self, now_s: float, delivery_timeout_s: float) -> None:
        """Ends the flights that never reached their worker, or whose end was never heard."""
        for flight in list(self._by_key.values()):
            limit_s = MAX_FLIGHT_S if flight.is_accepted else delivery_timeout_s
            if now_s - flight.placed_s > limit_s:
                self.end(flight.key)

    def withdraw_promises(self) -> None:
        """The requests still count as load, but their blocks are no longer expected."""
        for flight in self._by_key.values():
            self._index.withdraw(flight.slot, flight.promised)
            flight.promised = flight.promised[:0]
        self._num_blocks = 0

    def first_to_promise(self, slots: Longs, block: Hashes) -> Flight | None:
        """The earliest flight on `slots` that was to write one block, if it is still under way."""
        return self._by_ticket.get(self._index.first_ticket(slots, block))

    def check_invariants(self) -> None:
        flights = self._by_key.values()
        assert len(self) == len(self._by_ticket) == sum(map(len, self._by_slot.values()))
        assert self._num_blocks == sum(len(flight.promised) for flight in flights)
        promised = {(f.slot, block.tobytes()) for f in flights for block in f.promised}
        assert len(promised) == self._index.num_promises

    def _count(self, flight: Flight, sign: int) -> None:
        self._queued_tokens[flight.slot] += sign * flight.num_tokens
        self._num_sequences[flight.slot] += sign * flight.num_sequences
        self._available_blocks[flight.slot] -= sign * flight.num_blocks

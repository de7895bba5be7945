"""Requests that are placed and whose prompts are not yet written.

A flight's load is in `loads` until a report has it. It promises the blocks that it will write, but
few promises ever matter. So they enter the index only when a prompt comes that has the first of
them: hashes are chained, and no other prompt can have any.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.controller import index_ops, table
from warmfleet.controller.costs import Loads
from warmfleet.controller.index import PrefixIndex
from warmfleet.controller.index_ops import IndexArrays
from warmfleet.controller.table import VALUE, as_long, find, internal, put
from warmfleet.core.arrays import Longs
from warmfleet.core.jit import compiled

# A flight is forgotten once so many later ones have begun, or have promised so many blocks.
MAX_FLIGHTS = 2**16
MAX_PROMISED_BLOCKS = 2**21
MAX_FLIGHT_S = 600.0

FLIGHT = np.dtype(
    [
        ("ticket", "i8"),  # rises from 1; 0 once it has ended
        ("key", "i8"),
        ("slot", "i8"),
        ("placed_s", "f8"),
        ("start", "i8"),  # of its promises, among all that were ever made
        ("num_promised", "i8"),  # the blocks that its worker did not have stored
        ("lender", "i8"),  # the peer that its first `pulled_blocks` come from
        ("pulled_blocks", "i8"),
        ("reused_blocks", "i8"),  # leading blocks that it will not compute
        ("starts_s", "f8"),  # when it should begin on the rest
        ("num_tokens", "i8"),  # to compute
        ("num_sequences", "i8"),
        ("num_blocks", "i8"),  # that it will take from the pool
        ("is_accepted", "?"),  # The worker's own figures count it.
        ("is_indexed", "?"),
    ],
    align=True,
)
_OLDEST, _NEXT, _NEXT_START = 0, 1, 2


class FlightLog(NamedTuple):
    rows: NDArray[Any]  # of FLIGHT: a ring, by ticket
    promised: Longs  # a ring of keys
    ends: Longs  # of the rings, at _OLDEST, _NEXT and _NEXT_START
    by_key: Longs  # tables of tickets
    unindexed: Longs  # by first promise
    loads: Loads


class Flights:
    def __init__(self, index: PrefixIndex, loads: Loads) -> None:
        self._index = index
        rows, promised = np.zeros(MAX_FLIGHTS, FLIGHT), np.zeros((MAX_PROMISED_BLOCKS, 2), np.int64)
        by_key, unindexed = table.new_table(2 * MAX_FLIGHTS), table.new_table(2 * MAX_FLIGHTS)
        self.log = FlightLog(rows, promised, np.array([1, 1, 0]), by_key, unindexed, loads)
        self.note((), (0,))

    def note(self, accepted: tuple[int, ...], ended: tuple[int, ...]) -> None:
        if accepted or ended:
            keys = np.array(accepted + ended, np.uint64).view(np.int64)
            _note(self.log, self._index.arrays, keys, len(accepted))

    def index_promises(self, ticket: int) -> None:
        flight = self.log.rows[ticket % len(self.log.rows)]
        promised = self._promises_of(flight)
        _file(self.log.unindexed, promised, 0)
        flight["is_indexed"] = True
        self._index.promise(int(flight["slot"]), promised.view(np.uint64), ticket)

    def end_on(self, slot: int, only_accepted: bool = False) -> None:
        if not only_accepted or self.log.loads["num_accepted"][slot]:
            flights = self._live()
            self._end(
                flights[(flights["slot"] == slot) & (flights["is_accepted"] >= only_accepted)]
            )

    def expire(self, now_s: float, delivery_timeout_s: float) -> None:
        """Ends the flights that never reached their worker, or whose end was never heard."""
        flights = self._live()
        limits_s = np.where(flights["is_accepted"], MAX_FLIGHT_S, delivery_timeout_s)
        self._end(flights[now_s - flights["placed_s"] > limits_s])

    def withdraw_promises(self) -> None:
        """The requests still count as load, but their blocks are no longer expected."""
        flights = self._live()
        for flight in flights[flights["is_indexed"]]:
            self._index.withdraw(int(flight["slot"]), self._promises_of(flight).view(np.uint64))
        self.log.rows["num_promised"] = self.log.unindexed[:] = 0

    def check_invariants(self) -> None:
        log, flights = self.log, self._live()
        waiting = flights[(flights["num_promised"] > 0) & ~flights["is_indexed"]]
        for tickets, listed in (log.by_key[:, VALUE], flights), (log.unindexed[:, VALUE], waiting):
            assert sorted(tickets[tickets != 0]) == sorted(listed["ticket"])
        indexed = flights[flights["is_indexed"]]
        promised = {(f["slot"], key.tobytes()) for f in indexed for key in self._promises_of(f)}
        assert len(promised) == self._index.num_promises
        assert log.loads["num_accepted"].sum() == flights["is_accepted"].sum()

    def _live(self) -> NDArray[Any]:
        rows = self.log.rows
        places = np.arange(self.log.ends[_OLDEST], self.log.ends[_NEXT]) % len(rows)
        live: NDArray[Any] = rows.take(places[rows["ticket"][places] != 0])
        return live

    def _end(self, flights: NDArray[Any]) -> None:
        _note(self.log, self._index.arrays, flights["key"].copy(), 0)

    def _promises_of(self, flight: Any) -> Longs:
        promised = self.log.promised
        return promised[flight["start"] % len(promised) :][: flight["num_promised"]]


@internal
def begin(log: FlightLog, index: IndexArrays, key: int, promised: Longs) -> int:
    """A new flight's row, to fill in and to `count_load`. `find_unindexed` must find nothing."""
    rows, ends, size = log.rows, log.ends, len(log.promised)
    count, start = min(len(promised), size), ends[_NEXT_START]
    if start % size + count > size:
        start += size - start % size
    while ends[_OLDEST] < ends[_NEXT]:
        oldest = rows[ends[_OLDEST] % len(rows)]
        if oldest.ticket:
            if ends[_NEXT] - ends[_OLDEST] < len(rows) and start + count <= oldest.start + size:
                break
            end(log, index, oldest.key)
        ends[_OLDEST] += 1
    ticket = ends[_NEXT]
    ends[_NEXT], ends[_NEXT_START] = ticket + 1, start + count
    flight, room = rows[ticket % len(rows)], log.promised[start % size :]
    flight.ticket, flight.key, flight.start, flight.num_promised = ticket, key, start, count
    flight.is_accepted = flight.is_indexed = False
    for i in range(count):
        room[i, 0], room[i, 1] = promised[i, 0], promised[i, 1]
    put(log.by_key, find(log.by_key, key, 0), key, 0, ticket)
    if count:
        _file(log.unindexed, promised, ticket)
    return int(ticket % len(rows))


@internal
def count_load(loads: Loads, flight: Any, sign: int) -> None:
    load = loads[flight.slot]
    load.queued_tokens += sign * flight.num_tokens
    load.num_sequences += sign * flight.num_sequences
    load.available_blocks -= sign * flight.num_blocks


@internal
def end(log: FlightLog, index: IndexArrays, key: int) -> None:
    row = find(log.by_key, key, 0)
    if not log.by_key[row, VALUE]:
        return
    flight = log.rows[log.by_key[row, VALUE] % len(log.rows)]
    put(log.by_key, row, key, 0, 0)
    flight.ticket = 0
    if flight.is_accepted:
        log.loads[flight.slot].num_accepted -= 1
    else:
        count_load(log.loads, flight, -1)
    promised = log.promised[flight.start % len(log.promised) :][: flight.num_promised]
    if flight.is_indexed:
        index_ops.change_promises(index, flight.slot, promised, as_long(0), as_long(-1))
    elif len(promised):
        _file(log.unindexed, promised, as_long(0))


@compiled(_nrt=False)
def find_unindexed(unindexed: Longs, keys: Longs) -> int:
    """The ticket of a flight whose promises must be indexed before a prompt is matched, or 0."""
    for i in range(len(keys)):
        index_ops.prefetch_row(unindexed, keys[i, 0], keys[i, 1])
    for i in range(len(keys)):
        ticket = unindexed[find(unindexed, keys[i, 0], keys[i, 1]), VALUE]
        if ticket:
            return int(ticket)
    return 0


@compiled(_nrt=False)
def _file(unindexed: Longs, promised: Longs, ticket: int) -> None:
    first, second = promised[0, 0], promised[0, 1]
    put(unindexed, find(unindexed, first, second), first, second, ticket)


@compiled(_nrt=False)
def _note(log: FlightLog, index: IndexArrays, keys: Longs, num_accepted: int) -> None:
    """Accepts the first keys, and ends the others."""
    for i in range(num_accepted):
        ticket = log.by_key[find(log.by_key, keys[i], 0), VALUE]
        flight = log.rows[ticket % len(log.rows)]
        if ticket and not flight.is_accepted:
            flight.is_accepted = True
            log.loads[flight.slot].num_accepted += 1
            count_load(log.loads, flight, -1)
    for i in range(num_accepted, len(keys)):
        end(log, index, keys[i])

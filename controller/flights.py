"""Remembers the *flights*: requests that are placed, and whose prompts are not yet written.

Reports lag, so a burst would otherwise all go to the worker that last looked idle, or compute one
prefix on every worker. A flight therefore counts in three ways:

- Its load is added to its worker's, until a report says that the worker has accepted it.
- Its prompt stands in its tenant's line on that worker (`queues.py`), until it has ended.
- The blocks that it will write are *pending* on its worker, until a report says that it has ended.

Few pending blocks ever matter, and indexing them costs more than a placement. So they enter the
index only when a prompt comes that has the first of them. Hashes are chained, so no other prompt
can have any.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.controller import index_ops, queues, table
from warmfleet.controller.costs import Loads
from warmfleet.controller.index import PrefixIndex
from warmfleet.controller.index_ops import IndexArrays
from warmfleet.controller.table import VALUE, as_long, find, internal, put
from warmfleet.core.arrays import Longs
from warmfleet.core.jit import compiled

# A flight is forgotten once so many later ones have begun, or have so many pending blocks.
MAX_FLIGHTS = 2**16
MAX_PENDING_BLOCKS = 2**21
MAX_FLIGHT_S = 600.0

FLIGHT = np.dtype(
    [
        ("serial", "i8"),  # rises from 1; 0 once it has ended
        ("key", "i8"),  # the request's
        ("worker_id", "i8"),
        ("placed_s", "f8"),
        ("start", "i8"),  # of its pending blocks, among all that there have ever been
        ("num_pending", "i8"),  # the blocks that its worker did not have stored
        ("lender", "i8"),  # the peer that its first `pulled_blocks` come from
        ("pulled_blocks", "i8"),
        ("reused_blocks", "i8"),  # leading blocks that it will not compute
        ("starts_s", "f8"),  # when it should begin on the rest
        ("num_tokens", "i8"),  # to compute
        ("line", "i8"),  # that those are counted in
        ("num_sequences", "i8"),
        ("num_blocks", "i8"),  # that it will take from the pool
        ("is_accepted", "?"),  # The worker's own figures count it.
        ("is_indexed", "?"),  # Its pending blocks are in the index.
    ],
    align=True,
)

# The items of `FlightLog.cursors`.
_OLDEST = 0  # No flight with a lower serial number is live.
_NEXT = 1  # the next flight's serial number
_NEXT_START = 2  # and its `start`


class FlightLog(NamedTuple):
    """Holds the flights as compiled code sees them."""

    rows: NDArray[Any]  # [MAX_FLIGHTS] of FLIGHT: a ring, by serial number
    pending: Longs  # [MAX_PENDING_BLOCKS, 2]: a ring of block keys
    cursors: Longs
    by_key: Longs  # a hash table from a request's key to its serial number
    unindexed: Longs  # and one from the first pending block of a flight that is not indexed
    loads: Loads
    lines: queues.Lines


class Flights:
    """Accepts and ends flights. The compiled loop of placement begins them, through `log`."""

    def __init__(self, index: PrefixIndex, loads: Loads) -> None:
        self._index = index
        self.log = FlightLog(
            rows=np.zeros(MAX_FLIGHTS, FLIGHT),
            pending=np.zeros((MAX_PENDING_BLOCKS, 2), np.int64),
            cursors=np.array([1, 1, 0]),
            by_key=table.new_table(2 * MAX_FLIGHTS),
            unindexed=table.new_table(2 * MAX_FLIGHTS),
            loads=loads,
            lines=queues.new_lines(),
        )
        self.note(accepted=(), ended=(0,))  # Loads the compiled code before a report needs it.

    def note(self, accepted: tuple[int, ...], ended: tuple[int, ...]) -> None:
        """Accepts and ends flights by their requests' keys. Unknown keys are ignored."""
        if accepted or ended:
            keys = np.array(accepted + ended, np.uint64).view(np.int64)
            _note(self.log, self._index.arrays, keys, len(accepted))

    def index_overlapping(self, keys: Longs) -> None:
        """Indexes the pending blocks of every flight that shares some with this prompt."""
        while serial := find_unindexed(self.log.unindexed, keys):
            self.index_pending(serial)

    def index_pending(self, serial: int) -> None:
        """Puts one flight's pending blocks into the index."""
        flight = self.log.rows[serial % len(self.log.rows)]
        pending = self._pending_of(flight)
        _set_unindexed(self.log.unindexed, pending, 0)
        flight["is_indexed"] = True
        self._index.add_pending(int(flight["worker_id"]), pending.view(np.uint64), serial)

    def end_on(self, worker_id: int, only_accepted: bool = False) -> None:
        """Ends a worker's flights, or only those that it has accepted."""
        if only_accepted and not self.log.loads["num_accepted"][worker_id]:
            return  # as for nearly every report of an idle worker
        flights = self._live()
        is_ending = flights["worker_id"] == worker_id
        if only_accepted:
            is_ending &= flights["is_accepted"]
        self._end(flights[is_ending])

    def expire(self, now_s: float, delivery_timeout_s: float) -> None:
        """Ends the flights that never reached their worker, or whose end was never heard."""
        flights = self._live()
        limits_s = np.where(flights["is_accepted"], MAX_FLIGHT_S, delivery_timeout_s)
        self._end(flights[now_s - flights["placed_s"] > limits_s])

    def forget_pending(self) -> None:
        """Stops expecting any flight's blocks. The flights still count as load."""
        flights = self._live()
        for flight in flights[flights["is_indexed"]]:
            hashes = self._pending_of(flight).view(np.uint64)
            self._index.remove_pending(int(flight["worker_id"]), hashes)
        self.log.rows["num_pending"] = 0
        self.log.unindexed[:] = 0

    def check_invariants(self) -> None:
        """Asserts that the tables, the index and the loads agree with the live flights."""
        log = self.log
        flights = self._live()
        unindexed = flights[(flights["num_pending"] > 0) & ~flights["is_indexed"]]
        for buckets, listed in (log.by_key, flights), (log.unindexed, unindexed):
            serials = buckets[:, VALUE]
            assert sorted(serials[serials != 0]) == sorted(listed["serial"])
        indexed_blocks = {
            (flight["worker_id"], key.tobytes())
            for flight in flights[flights["is_indexed"]]
            for key in self._pending_of(flight)
        }
        assert len(indexed_blocks) == self._index.num_pending
        assert log.loads["num_accepted"].sum() == flights["is_accepted"].sum()
        assert log.loads["flight_tokens"].sum() == flights["num_tokens"].sum()
        assert log.lines["num_tokens"].sum() == flights["num_tokens"].sum()
        assert np.array_equal(log.lines["name"] != 0, log.lines["num_prompts"].any(axis=2))

    def _live(self) -> NDArray[Any]:
        """Returns copies of the flights that have not ended."""
        rows = self.log.rows
        places = np.arange(self.log.cursors[_OLDEST], self.log.cursors[_NEXT]) % len(rows)
        live: NDArray[Any] = rows.take(places[rows["serial"][places] != 0])
        return live

    def _end(self, flights: NDArray[Any]) -> None:
        _note(self.log, self._index.arrays, flights["key"].copy(), 0)

    def _pending_of(self, flight: Any) -> Longs:
        start = flight["start"] % len(self.log.pending)
        return self.log.pending[start : start + flight["num_pending"]]


@internal
def begin(log: FlightLog, index: IndexArrays, key: int, pending: Longs) -> int:
    """Begins a flight, and returns its row, which the caller fills in and gives to `take_off`.

    `find_unindexed` must find nothing for these pending blocks.
    """
    rows = log.rows
    cursors = log.cursors
    capacity = len(log.pending)
    count = min(len(pending), capacity)
    # A flight's blocks are one slice of the ring, so they skip its end if they do not fit there.
    start = cursors[_NEXT_START]
    if start % capacity + count > capacity:
        start += capacity - start % capacity

    # End the oldest flights, until neither ring would overwrite a live one.
    while cursors[_OLDEST] < cursors[_NEXT]:
        oldest = rows[cursors[_OLDEST] % len(rows)]
        if oldest.serial:
            has_free_row = cursors[_NEXT] - cursors[_OLDEST] < len(rows)
            if has_free_row and start + count <= oldest.start + capacity:
                break
            end(log, index, oldest.key)
        cursors[_OLDEST] += 1

    serial = cursors[_NEXT]
    cursors[_NEXT] = serial + 1
    cursors[_NEXT_START] = start + count
    flight = rows[serial % len(rows)]
    flight.serial = serial
    flight.key = key
    flight.start = start
    flight.num_pending = count
    flight.is_accepted = False
    flight.is_indexed = False
    room = log.pending[start % capacity :]
    for i in range(count):
        room[i, 0] = pending[i, 0]
        room[i, 1] = pending[i, 1]
    put(log.by_key, find(log.by_key, key, 0), key, 0, serial)
    if count:
        _set_unindexed(log.unindexed, pending, serial)
    return int(serial % len(rows))


@internal
def take_off(log: FlightLog, flight: Any, sender: queues.Sender) -> None:
    """Counts a flight that has been filled in, in its worker's load and its sender's line."""
    _count_load(log.loads, flight, 1)
    load = log.loads[flight.worker_id]
    flight.line = queues.join(log.lines, load, flight.worker_id, sender, flight.num_tokens)


@internal
def _count_load(loads: Loads, flight: Any, sign: int) -> None:
    """Adds a flight to its worker's load, or with a `sign` of -1 takes it off."""
    load = loads[flight.worker_id]
    load.queued_tokens += sign * flight.num_tokens
    load.num_sequences += sign * flight.num_sequences
    load.available_blocks -= sign * flight.num_blocks


@internal
def end(log: FlightLog, index: IndexArrays, key: int) -> None:
    """Ends the flight of the request with that key, if it has one."""
    bucket = find(log.by_key, key, 0)
    serial = log.by_key[bucket, VALUE]
    if not serial:
        return
    flight = log.rows[serial % len(log.rows)]
    put(log.by_key, bucket, key, 0, 0)
    flight.serial = 0
    if flight.is_accepted:
        log.loads[flight.worker_id].num_accepted -= 1
    else:
        _count_load(log.loads, flight, -1)
    load = log.loads[flight.worker_id]
    queues.leave(log.lines, load, flight.worker_id, flight.line, flight.num_tokens)
    start = flight.start % len(log.pending)
    pending = log.pending[start : start + flight.num_pending]
    if flight.is_indexed:
        index_ops.change_pending(index, flight.worker_id, pending, as_long(0), as_long(-1))
    elif len(pending):
        _set_unindexed(log.unindexed, pending, as_long(0))


@compiled(_nrt=False)
def find_unindexed(unindexed: Longs, keys: Longs) -> int:
    """Returns the serial number of a flight to index before this prompt is matched, or 0."""
    for i in range(len(keys)):
        index_ops.prefetch_bucket(unindexed, keys[i, 0], keys[i, 1])
    for i in range(len(keys)):
        serial = unindexed[find(unindexed, keys[i, 0], keys[i, 1]), VALUE]
        if serial:
            return int(serial)
    return 0


@compiled(_nrt=False)
def _set_unindexed(unindexed: Longs, pending: Longs, serial: int) -> None:
    """Lists a flight under its first pending block, or with a `serial` of 0 takes it off."""
    first = pending[0, 0]
    second = pending[0, 1]
    put(unindexed, find(unindexed, first, second), first, second, serial)


@compiled(_nrt=False)
def _note(log: FlightLog, index: IndexArrays, keys: Longs, num_accepted: int) -> None:
    """Accepts the flights of the first keys, and ends those of the others."""
    for i in range(num_accepted):
        serial = log.by_key[find(log.by_key, keys[i], 0), VALUE]
        flight = log.rows[serial % len(log.rows)]
        if serial and not flight.is_accepted:
            flight.is_accepted = True
            log.loads[flight.worker_id].num_accepted += 1
            _count_load(log.loads, flight, -1)
    for i in range(num_accepted, len(keys)):
        end(log, index, keys[i])

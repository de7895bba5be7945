"""Decides the order in which waiting sequences are admitted, in a worker and in the simulator."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from warmfleet.cache.hashing import HASH_BYTES
from warmfleet.cache.pool import BlockPool
from warmfleet.core.options import SchedulingPolicy
from warmfleet.wire.generation import Priority
from warmfleet.workers.scheduler.requests import Sequence, State

# A sequence is passed over at most this often, and twice more for each that waits with it.
PASSES_ALLOWED = 64
# While both kinds wait, a batch sequence is admitted after this many online ones.
ONLINE_TURNS = 32
# An uncached prompt waits for room at most so many times as long as it takes to compute.
PATIENCE = 3

_T = TypeVar("_T", bound=Hashable)


def should_hold_back(
    pool: BlockPool, num_held: int, num_new: int, block_s: float, waited_s: float
) -> bool:
    """Returns whether a prompt that fits should still wait, while others run, for cheaper room.

    It should if it is mostly uncached, and would mostly evict blocks that are due back meanwhile.
    Their conversations would each evict another in turn. `block_s` is the time to compute a block.
    """
    limit_s = PATIENCE * num_new * block_s
    if num_new <= num_held or waited_s >= limit_s:
        return False
    # A block at a level of worth is expected back after about `2**level` seconds.
    num_due = sum(
        count * limit_s / (limit_s + 2**level / PATIENCE)
        for level, count in enumerate(pool.blocks_by_worth)
    )
    return pool.num_available - num_due < num_new / 2


class _StrictPlace(NamedTuple):
    """A place in a strict line. The lowest goes first."""

    priority_value: int
    arrival: int  # negative for one that was put at the front
    serial: int


class _Neighbour(NamedTuple):
    """The waiting sequence that shares the longest prefix with some hash chain."""

    num_shared: int  # blocks
    serial: int


_NO_NEIGHBOUR = _Neighbour(0, 0)


@dataclass(slots=True)
class _Entry:
    """What a line knows of a waiting sequence."""

    chain: bytes  # the hashes that it may reuse
    serial: int
    num_tokens: int  # that it is expected to compute
    is_cached: bool  # for the most part
    turn: _StrictPlace
    due: int = 0  # the count of passes at which nothing may pass it any more


class WaitingLine(Generic[_T]):
    """Orders the waiting sequences of one priority so that they reuse the most.

    Whoever shares most with the last admitted goes next, then the cached prompt with the least left
    to compute, then the first to come. Sorted by their hash chains, sequences stand next to those
    that they share the longest prefix with.

    A line that `is_strict` ignores the cache: the lowest priority value goes next, and of equal
    ones the first to come.
    """

    def __init__(self, block_size: int, is_strict: bool = False) -> None:
        self._is_strict = is_strict
        self._block_size = block_size
        self.entries: OrderedDict[_T, _Entry] = OrderedDict()  # in order of arrival
        self.num_tokens = 0  # that all of them are expected to compute
        self._serials = itertools.count()
        self._by_serial: dict[int, _T] = {}
        # These three are kept sorted.
        self._by_chain: list[tuple[bytes, int]] = []  # with serial numbers
        self._cached: list[tuple[int, int]] = []  # tokens to compute, and serial numbers
        self._turns: list[_StrictPlace] = []  # empty unless the line is strict
        self._without_due: list[_Entry] = []
        self._last_chain = b""  # of the last admitted
        self._passes = 0  # how often the head has been passed over
        self._last_due = 0

    def __len__(self) -> int:
        return len(self.entries)

    def push(
        self,
        sequence: _T,
        chain: bytes,
        length: int,
        num_blocks_held: int,
        front: bool = False,
        priority_value: int = 0,
    ) -> None:
        """Adds a sequence of `length` tokens. `chain` is the hashes that it may reuse."""
        # What it shares with one that waits already will be cached by the time that it runs.
        num_blocks = max(num_blocks_held, self.nearest(chain).num_shared)
        serial = next(self._serials)
        entry = _Entry(
            chain=chain,
            serial=serial,
            num_tokens=max(1, length - num_blocks * self._block_size),
            is_cached=2 * num_blocks_held * self._block_size > length,
            turn=_StrictPlace(priority_value, -serial if front else serial, serial),
        )
        self.entries[sequence] = entry
        self.num_tokens += entry.num_tokens
        self._by_serial[serial] = sequence
        bisect.insort(self._by_chain, (chain, serial))
        if self._is_strict:
            bisect.insort(self._turns, entry.turn)
        if entry.is_cached:
            bisect.insort(self._cached, (entry.num_tokens, serial))
        if front:
            self.entries.move_to_end(sequence, last=False)
        else:
            self._without_due.append(entry)

    def peek(self) -> _T:
        """Returns the sequence to admit next. The line must not be empty."""
        if self._is_strict:
            return self._by_serial[self._turns[0].serial]
        self._set_dues()
        head, entry = next(iter(self.entries.items()))
        if self._passes >= entry.due or len(self.entries) == 1:
            return head
        nearest = self.nearest(self._last_chain)
        if nearest.num_shared > _count_shared(self._last_chain, entry.chain):
            return self._by_serial[nearest.serial]
        if self._cached:
            _, serial = self._cached[0]
            return self._by_serial[serial]
        return head

    def pop(self, sequence: _T) -> None:
        """Takes out a sequence that is being admitted."""
        if sequence is not next(iter(self.entries)):
            self._passes += 1
        self._last_chain = self.entries[sequence].chain
        self.remove(sequence)

    def remove(self, sequence: _T) -> None:
        """Takes out a sequence, with no effect on who goes next."""
        self._set_dues()
        entry = self.entries.pop(sequence)
        self.num_tokens -= entry.num_tokens
        del self._by_serial[entry.serial]
        del self._by_chain[bisect.bisect_left(self._by_chain, (entry.chain, entry.serial))]
        if self._is_strict:
            del self._turns[bisect.bisect_left(self._turns, entry.turn)]
        if entry.is_cached:
            del self._cached[bisect.bisect_left(self._cached, (entry.num_tokens, entry.serial))]

    def nearest(self, chain: bytes) -> _Neighbour:
        """Finds the entry that shares the most leading blocks with `chain`."""
        at = bisect.bisect_left(self._by_chain, (chain, 0))
        best = _NO_NEIGHBOUR
        for other, serial in self._by_chain[max(at - 1, 0) : at + 1]:
            num_shared = _count_shared(chain, other)
            if num_shared > best.num_shared:
                best = _Neighbour(num_shared, serial)
        return best

    def _set_dues(self) -> None:
        """Gives the entries that came in one burst the same limit on being passed over.

        Limits never fall, so the head is always the first that is due.
        """
        if self._without_due:
            due = self._passes + PASSES_ALLOWED + 2 * len(self.entries)
            self._last_due = max(self._last_due, due)
            for entry in self._without_due:
                entry.due = self._last_due
            self._without_due.clear()


def _count_shared(first: bytes, second: bytes) -> int:
    """Counts the leading hashes that two chains share.

    Equal hashes have equal ancestors, so bisection finds where they part.
    """
    if first[:HASH_BYTES] != second[:HASH_BYTES]:
        return 0
    low = 0
    high = min(len(first), len(second)) // HASH_BYTES
    while low < high:
        middle = (low + high) // 2
        at = middle * HASH_BYTES
        if first[at : at + HASH_BYTES] == second[at : at + HASH_BYTES]:
            low = middle + 1
        else:
            high = middle
    return low


class WaitingQueue:
    """Keeps a line for each priority. Online sequences go first, but batch ones still get turns."""

    def __init__(self, block_size: int, policy: SchedulingPolicy = "cache-aware") -> None:
        self._heeds_values = policy == "priority"
        is_strict = policy != "cache-aware"
        self._online = WaitingLine[Sequence](block_size, is_strict)
        self._batch = WaitingLine[Sequence](block_size, is_strict)
        self._lines = {Priority.ONLINE: self._online, Priority.BATCH: self._batch}
        self._online_turns = 0  # that were taken while a batch sequence waited

    def __len__(self) -> int:
        return len(self._online.entries) + len(self._batch.entries)

    @property
    def num_tokens(self) -> int:
        """An estimate of the tokens to compute, in which a shared prefix counts once."""
        return self._online.num_tokens + self._batch.num_tokens

    @property
    def has_online(self) -> bool:
        return bool(self._online.entries)

    def online(self) -> Iterator[tuple[Sequence, int]]:
        """Yields the online sequences by arrival, each with the tokens that it will compute."""
        return ((sequence, entry.num_tokens) for sequence, entry in self._online.entries.items())

    def urgency_key(self, sequence: Sequence) -> tuple[Priority, int]:
        """Returns a key that sorts the most urgent sequence first. It is preempted last."""
        return sequence.priority, self._value_of(sequence)

    def _value_of(self, sequence: Sequence) -> int:
        return sequence.request.submission.priority_value if self._heeds_values else 0

    def count_shared(self, sequence: Sequence) -> int:
        """Returns the most leading blocks that a waiting sequence shares with this admitted one."""
        chain = sequence.hashes.tobytes()
        return max(line.nearest(chain).num_shared for line in self._lines.values())

    def push(self, sequence: Sequence, num_blocks_held: int, front: bool = False) -> None:
        """Makes a sequence wait in its priority's line."""
        sequence.state = State.WAITING
        chain = sequence.hashes.tobytes() if sequence.request.may_reuse else b""
        line = self._lines[sequence.priority]
        line.push(
            sequence, chain, len(sequence.tokens), num_blocks_held, front, self._value_of(sequence)
        )

    def peek(self) -> Sequence:
        """Returns the sequence to admit next. The queue must not be empty."""
        is_batch_turn = bool(self._batch) and self._online_turns >= ONLINE_TURNS
        line = self._batch if is_batch_turn or not self._online else self._online
        return line.peek()

    def pop(self, sequence: Sequence) -> None:
        """Takes the sequence that `peek` gave."""
        self._lines[sequence.priority].pop(sequence)
        if sequence.priority is Priority.ONLINE:
            if self._batch:
                self._online_turns += 1
        elif self._online_turns >= ONLINE_TURNS:
            # Its turn would be worth nothing if the next online sequence could push it out.
            self._online_turns = 0
            for member in (sequence, *sequence.forks):
                member.priority = Priority.ONLINE

    def remove(self, sequence: Sequence) -> None:
        """Takes out a sequence that will not be admitted."""
        self._lines[sequence.priority].remove(sequence)

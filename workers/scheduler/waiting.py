"""The order in which waiting sequences are admitted, by a worker and by the simulator."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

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
    """Whether a prompt that fits should still wait, while others run, for cheaper room.

    It does if it is mostly uncached, and would mostly evict blocks that are due back meanwhile.
    Their conversations would each evict another in turn. `block_s` is the time to compute a block.
    """
    limit_s = PATIENCE * num_new * block_s
    if num_new <= num_held or waited_s >= limit_s:
        return False
    by_worth = enumerate(pool.blocks_by_worth)
    num_due = sum(count * limit_s / (limit_s + 2**level / PATIENCE) for level, count in by_worth)
    return pool.num_available - num_due < num_new / 2


@dataclass(slots=True)
class _Entry:
    sort_key: tuple[bytes, int]  # the hashes, then a serial number
    num_tokens: int  # that it is expected to compute
    is_cached: bool  # for the most part
    turn: tuple[int, int, int]  # in a strict line: priority value, place and serial number
    due: int = 0  # the count of passes at which nothing may pass it any more


class WaitingLine(Generic[_T]):
    """Whoever shares most with the last admitted goes next, then the cached prompt with the least
    left to compute, then the first to come.

    Sorted by their hash chains, sequences stand next to those they share the longest prefix with.

    A line that `is_strict` ignores the cache: the lowest priority value goes next, and of equal
    ones the first to come.
    """

    def __init__(self, block_size: int, is_strict: bool = False) -> None:
        self._is_strict = is_strict
        self._turns: list[tuple[int, int, int]] = []  # sorted; empty unless it is strict
        self.entries: OrderedDict[_T, _Entry] = OrderedDict()
        self.num_tokens = 0
        self._block_size = block_size
        self._sorted: list[tuple[bytes, int]] = []
        self._by_serial: dict[int, _T] = {}
        self._cached: list[tuple[int, int]] = []  # sorted: tokens to compute, and serial number
        self._serials = itertools.count()
        self._undated: list[_Entry] = []
        self._last = b""
        self._passes = self._last_due = 0

    def push(
        self,
        sequence: _T,
        chain: bytes,
        length: int,
        num_blocks_held: int,
        front: bool = False,
        priority_value: int = 0,
    ) -> None:
        """`chain` is the hashes that it may reuse, and `length` is in tokens."""
        num_blocks = max(num_blocks_held, self.nearest(chain)[0])
        num_tokens = max(1, length - num_blocks * self._block_size)
        is_cached = 2 * num_blocks_held * self._block_size > length
        serial = next(self._serials)
        turn = (priority_value, -serial if front else serial, serial)
        entry = self.entries[sequence] = _Entry((chain, serial), num_tokens, is_cached, turn)
        if self._is_strict:
            bisect.insort(self._turns, turn)
        if is_cached:
            bisect.insort(self._cached, (num_tokens, entry.sort_key[1]))
        self.num_tokens += num_tokens
        self._by_serial[entry.sort_key[1]] = sequence
        bisect.insort(self._sorted, entry.sort_key)
        if front:
            self.entries.move_to_end(sequence, last=False)
        else:
            self._undated.append(entry)

    def peek(self) -> _T:
        if self._is_strict:
            return self._by_serial[self._turns[0][2]]
        self._date()
        head, entry = next(iter(self.entries.items()))
        if self._passes < entry.due and len(self.entries) > 1:
            num_shared, serial = self.nearest(self._last)
            if num_shared and num_shared > _count_shared(self._last, entry.sort_key[0]):
                return self._by_serial[serial]
            if self._cached:
                return self._by_serial[self._cached[0][1]]
        return head

    def pop(self, sequence: _T) -> None:
        self._passes += sequence is not next(iter(self.entries))
        self._last = self.remove(sequence)

    def remove(self, sequence: _T) -> bytes:
        self._date()
        entry = self.entries.pop(sequence)
        self.num_tokens -= entry.num_tokens
        del self._sorted[bisect.bisect_left(self._sorted, entry.sort_key)]
        if self._is_strict:
            del self._turns[bisect.bisect_left(self._turns, entry.turn)]
        if entry.is_cached:
            del self._cached[
                bisect.bisect_left(self._cached, (entry.num_tokens, entry.sort_key[1]))
            ]
        del self._by_serial[entry.sort_key[1]]
        return entry.sort_key[0]

    def _date(self) -> None:
        """Dates a burst as one. Dates never fall, so the head is always the first that is due."""
        if self._undated:
            due = self._passes + PASSES_ALLOWED + 2 * len(self.entries)
            self._last_due = max(self._last_due, due)
            for entry in self._undated:
                entry.due = self._last_due
            self._undated.clear()

    def nearest(self, chain: bytes) -> tuple[int, int]:
        """The most blocks that an entry shares with `chain`, and its serial number."""
        at = bisect.bisect_left(self._sorted, (chain, 0))
        best = (0, 0)
        for other, serial in self._sorted[max(at - 1, 0) : at + 1]:
            if (num_shared := _count_shared(chain, other)) > best[0]:
                best = (num_shared, serial)
        return best


def _count_shared(first: bytes, second: bytes) -> int:
    """Equal hashes have equal ancestors, so bisection finds where two chains part."""
    if first[:HASH_BYTES] != second[:HASH_BYTES]:
        return 0
    low, high = 0, min(len(first), len(second)) // HASH_BYTES
    while low < high:
        middle = (low + high) // 2
        at = middle * HASH_BYTES
        if first[at : at + HASH_BYTES] == second[at : at + HASH_BYTES]:
            low = middle + 1
        else:
            high = middle
    return low


class WaitingQueue:
    """Online sequences go before batch ones, which still get a turn now and then."""

    def __init__(self, block_size: int, policy: SchedulingPolicy = "cache-aware") -> None:
        self._heeds_values = policy == "priority"
        is_strict = policy != "cache-aware"
        self._online, self._batch = self._lines = (
            WaitingLine[Sequence](block_size, is_strict),
            WaitingLine[Sequence](block_size, is_strict),
        )
        self._online_turns = 0

    def __len__(self) -> int:
        return len(self._online.entries) + len(self._batch.entries)

    @property
    def num_tokens(self) -> int:
        """An estimate of the tokens to compute, in which a shared prefix counts once."""
        return self._online.num_tokens + self._batch.num_tokens

    def online(self) -> Iterator[tuple[Sequence, int]]:
        """Online sequences by arrival, each with the tokens it is expected to compute."""
        return ((sequence, entry.num_tokens) for sequence, entry in self._online.entries.items())

    def urgency_key(self, sequence: Sequence) -> tuple[Priority, int]:
        """Sorts the most urgent sequence first, and so the one to preempt last."""
        return sequence.priority, self._value_of(sequence)

    def _value_of(self, sequence: Sequence) -> int:
        return sequence.request.submission.priority_value if self._heeds_values else 0

    def count_shared(self, sequence: Sequence) -> int:
        """The most leading blocks that one who waits shares with a sequence that does not."""
        return max(line.nearest(sequence.hashes.tobytes())[0] for line in self._lines)

    def push(self, sequence: Sequence, num_blocks_held: int, front: bool = False) -> None:
        sequence.state = State.WAITING
        chain = sequence.hashes.tobytes() if sequence.request.may_reuse else b""
        line = self._lines[sequence.priority]
        line.push(
            sequence, chain, len(sequence.tokens), num_blocks_held, front, self._value_of(sequence)
        )

    def peek(self) -> Sequence:
        is_batch_turn = self._batch.entries and self._online_turns >= ONLINE_TURNS
        return (self._batch if is_batch_turn or not self._online.entries else self._online).peek()

    def pop(self, sequence: Sequence) -> None:
        """Takes the sequence that `peek` gave."""
        self._lines[sequence.priority].pop(sequence)
        if sequence.priority is Priority.ONLINE:
            self._online_turns += bool(self._batch.entries)
        elif self._online_turns >= ONLINE_TURNS:
            # Its turn would be worth nothing if the next online sequence could push it out.
            self._online_turns = 0
            for member in (sequence, *sequence.forks):
                member.priority = Priority.ONLINE

    def remove(self, sequence: Sequence) -> None:
        self._lines[sequence.priority].remove(sequence)

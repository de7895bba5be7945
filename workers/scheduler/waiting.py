"""Decides the order in which waiting sequences are admitted, in a worker and in the simulator."""

import bisect
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from warmfleet.cache.hashing import HASH_BYTES
from warmfleet.cache.pool import BlockPool
from warmfleet.core.options import SchedulingPolicy
from warmfleet.wire.generation import Priority
from warmfleet.workers.scheduler.prompt_order import Prompt
from warmfleet.workers.scheduler.requests import Sequence, State

# A sequence is passed over at most this often, and twice more for each that waits with it.
PASSES_ALLOWED = 64
# While both kinds wait, a batch sequence is admitted after this many online ones.
ONLINE_TURNS = 32
# An uncached prompt waits for room at most so many times as long as it takes to compute.
PATIENCE = 3
# A prompt that goes on from the last admitted passes one that is up to so many times shorter.
_NEIGHBOUR_BONUS = 4
_HASHES_COMPARED_AT_ONCE = 48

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


@dataclass(slots=True)
class _Entry:
    """What a line knows of a waiting sequence."""

    chain: bytes  # the hashes that it may reuse, and then its serial number to make that unique
    serial: int
    length: int
    num_left: int  # tokens that it would compute if it went next
    num_tokens: int  # fewer, if it shares a prefix with another that waits
    turn: _StrictPlace | None = None
    due: int = 0  # the count of passes at which nothing may pass it any more


class WaitingLine(Generic[_T]):
    """Orders the waiting sequences of one tenant and priority: short ones first, with most reuse.

    Whoever has the least left to compute goes next, and of equal ones the first to come. But one
    that shares more with the last admitted may pass it, while their prefix is still cached. Sorted
    by their hash chains, sequences stand next to those that they share the longest prefix with.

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
        self._by_key: dict[bytes, _T] = {}  # by its entry's chain
        # These three are kept sorted.
        self._by_chain: list[bytes] = []
        self._by_left: list[tuple[int, int]] = []  # tokens to compute, and serial numbers
        self._turns: list[_StrictPlace] = []  # empty unless the line is strict
        self._without_due: list[_Entry] = []
        self._last_chain = b""  # of the last admitted
        self._interrupter: _Entry | None = None  # was chosen over a neighbour of that chain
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
        serial = next(self._serials)
        chain += serial.to_bytes(HASH_BYTES // 2)
        at = bisect.bisect_left(self._by_chain, chain)
        # What it shares with one that waits already will be cached by the time that it runs.
        num_shared, _ = self._nearest_around(at, chain)
        num_left = max(1, length - num_blocks_held * self._block_size)
        num_tokens = max(1, min(num_left, length - num_shared * self._block_size))
        entry = _Entry(chain, serial, length, num_left, num_tokens)
        self.entries[sequence] = entry
        self.num_tokens += num_tokens
        self._by_serial[serial] = self._by_key[chain] = sequence
        self._by_chain.insert(at, chain)
        if self._is_strict:
            entry.turn = _StrictPlace(priority_value, -serial if front else serial, serial)
            bisect.insort(self._turns, entry.turn)
        bisect.insort(self._by_left, (entry.num_left, serial))
        if front:
            self.entries.move_to_end(sequence, last=False)
        else:
            self._without_due.append(entry)

    def peek(self) -> _T:
        """Returns the sequence to admit next. The line must not be empty."""
        return self.choose()[0]

    def choose(self) -> tuple[_T, int]:
        """Returns the sequence to admit next, and the tokens that it is expected to compute.

        That count is 0 for one that nothing may pass any more.
        """
        if self._is_strict:
            first = self._by_serial[self._turns[0].serial]
            return first, self.entries[first].num_left
        if self._without_due:
            self._set_dues()
        head = next(iter(self.entries))
        if self._passes >= self.entries[head].due:
            return head, 0
        shortest = self._by_serial[self._by_left[0][1]]
        entry = self.entries[shortest]
        self._interrupter = None
        num_shared = _count_shared(self._last_chain, entry.chain)
        num_left = self._count_left(entry, num_shared)
        at = bisect.bisect_left(self._by_chain, self._last_chain)
        num_most_shared, chain = self._nearest_around(at, self._last_chain)
        if num_most_shared > num_shared:
            neighbour = self._by_key[chain]
            num_its_left = self._count_left(self.entries[neighbour], num_most_shared)
            if num_its_left <= _NEIGHBOUR_BONUS * num_left:
                return neighbour, min(num_its_left, num_left)
            self._interrupter = entry
        return shortest, num_left

    def note_held(self, sequence: _T, num_blocks_held: int) -> None:
        """Moves a sequence forward, if more of it has turned out to be cached."""
        entry = self.entries[sequence]
        del self._by_left[bisect.bisect_left(self._by_left, (entry.num_left, entry.serial))]
        entry.num_left = self._count_left(entry, num_blocks_held)
        bisect.insort(self._by_left, (entry.num_left, entry.serial))
        num_saved = max(0, entry.num_tokens - entry.num_left)
        entry.num_tokens -= num_saved
        self.num_tokens -= num_saved

    def pop(self, sequence: _T) -> None:
        """Takes out a sequence that is being admitted."""
        if sequence is not next(iter(self.entries)):
            self._passes += 1
        entry = self.entries[sequence]
        if entry is not self._interrupter:
            self._last_chain = entry.chain
        self.remove(sequence)

    def remove(self, sequence: _T) -> None:
        """Takes out a sequence, with no effect on who goes next."""
        if self._without_due:
            self._set_dues()
        entry = self.entries.pop(sequence)
        self.num_tokens -= entry.num_tokens
        del self._by_serial[entry.serial]
        del self._by_key[entry.chain]
        del self._by_chain[bisect.bisect_left(self._by_chain, entry.chain)]
        if entry.turn is not None:
            del self._turns[bisect.bisect_left(self._turns, entry.turn)]
        del self._by_left[bisect.bisect_left(self._by_left, (entry.num_left, entry.serial))]

    def count_shared(self, chain: bytes) -> int:
        """Returns the most leading blocks that a waiting sequence shares with `chain`."""
        num_shared, _ = self._nearest_around(bisect.bisect_left(self._by_chain, chain), chain)
        return num_shared

    def _nearest_around(self, at: int, chain: bytes) -> tuple[int, bytes]:
        """Returns the blocks shared with `chain`, and the chain, of its better neighbour.

        `at` is where it would stand among the sorted chains.
        """
        num_most = 0
        nearest = b""
        for other in self._by_chain[at - 1 if at else 0 : at + 1]:
            num_shared = _count_shared(chain, other)
            if num_shared > num_most:
                num_most = num_shared
                nearest = other
        return num_most, nearest

    def _count_left(self, entry: _Entry, num_blocks_held: int) -> int:
        return max(1, min(entry.num_left, entry.length - num_blocks_held * self._block_size))

    def _set_dues(self) -> None:
        """Gives the entries that came in one burst the same limit on being passed over.

        Limits never fall, so the head is always the first that is due.
        """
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
    while high - low > _HASHES_COMPARED_AT_ONCE:
        middle = (low + high) // 2
        at = middle * HASH_BYTES
        if first[at : at + HASH_BYTES] == second[at : at + HASH_BYTES]:
            low = middle + 1
        else:
            high = middle
    # The highest bit in which the rest differs lies in the first hash that does.
    rest = slice(low * HASH_BYTES, high * HASH_BYTES)
    difference = int.from_bytes(first[rest]) ^ int.from_bytes(second[rest])
    return high - math.ceil(difference.bit_length() / (8 * HASH_BYTES))


class WaitingQueue:
    """Keeps a line for each tenant and priority.

    Online sequences go first, but batch ones still get turns. Idle work only waits here: it is in
    no line, and in none of the counts.
    """

    def __init__(self, block_size: int, policy: SchedulingPolicy = "cache-aware") -> None:
        self._block_size = block_size
        self._heeds_values = policy == "priority"
        self._is_strict = policy != "cache-aware"
        # By tenant. A line goes when it is empty.
        self._online: dict[int, WaitingLine[Sequence]] = {}
        self._batch: dict[int, WaitingLine[Sequence]] = {}
        self.idle: dict[Sequence, None] = {}
        self._online_turns = 0  # that were taken while a batch sequence waited

    def __len__(self) -> int:
        return sum(map(len, self._lines()))

    def __bool__(self) -> bool:
        return bool(self._online or self._batch)

    @property
    def num_tokens(self) -> int:
        """An estimate of the tokens to compute, in which a shared prefix counts once."""
        return sum(line.num_tokens for line in self._lines())

    @property
    def has_online(self) -> bool:
        return bool(self._online)

    def online(self) -> Iterator[tuple[Sequence, int]]:
        """Yields each tenant's online sequences by arrival, with the tokens that each computes."""
        for line in self._online.values():
            yield from ((sequence, entry.num_tokens) for sequence, entry in line.entries.items())

    def value_of(self, sequence: Sequence) -> int:
        """Returns the `priority` that its caller gave, if the policy heeds it. Lower is sooner."""
        return sequence.request.submission.priority_value if self._heeds_values else 0

    def count_shared(self, sequence: Sequence) -> int:
        """Returns the most leading blocks that a waiting sequence shares with this admitted one."""
        chain = sequence.hashes.tobytes()
        lines = [each.get(sequence.tenant) for each in (self._online, self._batch)]
        return max((line.count_shared(chain) for line in lines if line), default=0)

    def push(self, sequence: Sequence, num_blocks_held: int, front: bool = False) -> None:
        """Makes a sequence wait in its line."""
        sequence.state = State.WAITING
        if sequence.priority is Priority.IDLE:
            self.idle[sequence] = None
            return
        lines = self._lines_of(sequence)
        line = lines.get(sequence.tenant)
        if line is None:
            line = lines[sequence.tenant] = WaitingLine(self._block_size, self._is_strict)
        chain = sequence.hashes.tobytes() if sequence.request.is_cacheable else b""
        line.push(
            sequence, chain, len(sequence.tokens), num_blocks_held, front, self.value_of(sequence)
        )

    def note_held(self, sequence: Sequence, num_blocks_held: int) -> None:
        """Moves a waiting sequence forward, if more of it has turned out to be cached."""
        if sequence.priority is not Priority.IDLE:
            self._lines_of(sequence)[sequence.tenant].note_held(sequence, num_blocks_held)

    def heads(self, without: Container[int] = ()) -> list[Prompt[Sequence]]:
        """Returns the sequence that each tenant would admit next, `without` some tenants."""
        is_batch_turn = bool(self._batch) and self._online_turns >= ONLINE_TURNS
        lines = self._batch if is_batch_turn or not self._online else self._online
        heads = []
        for tenant, line in lines.items():
            if tenant not in without:
                sequence, num_left = line.choose()
                priority = Priority.ONLINE if is_batch_turn else sequence.priority
                heads.append(Prompt(sequence, tenant, sequence.weight, num_left, priority))
        return heads

    def pop(self, sequence: Sequence) -> None:
        """Takes out a sequence that is being admitted."""
        if sequence.priority is Priority.IDLE:
            del self.idle[sequence]
            return
        self._take_out(sequence, WaitingLine.pop)
        if sequence.priority is Priority.ONLINE:
            if self._batch:
                self._online_turns += 1
        elif self._online_turns >= ONLINE_TURNS:
            # Its turn would be worth nothing if the next online sequence could push it out.
            self._online_turns = 0
            sequence.promote()

    def remove(self, sequence: Sequence) -> None:
        """Takes out a sequence that will not be admitted."""
        if sequence.priority is Priority.IDLE:
            del self.idle[sequence]
        else:
            self._take_out(sequence, WaitingLine.remove)

    def _take_out(
        self, sequence: Sequence, take: Callable[[WaitingLine[Sequence], Sequence], None]
    ) -> None:
        lines = self._lines_of(sequence)
        line = lines[sequence.tenant]
        take(line, sequence)
        if not line.entries:
            del lines[sequence.tenant]

    def _lines(self) -> list[WaitingLine[Sequence]]:
        return [*self._online.values(), *self._batch.values()]

    def _lines_of(self, sequence: Sequence) -> dict[int, WaitingLine[Sequence]]:
        return self._online if sequence.priority is Priority.ONLINE else self._batch

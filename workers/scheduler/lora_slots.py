"""Decides which adapter each of a runner's LoRA slots holds, and who has to wait for one."""

from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import Ints
from warmfleet.wire.generation import Priority
from warmfleet.workers.runner.plan import NO_ADAPTER
from warmfleet.workers.scheduler.requests import Sequence, State

# After so long a wait, a LoRA slot is closed to new sequences of no higher priority, and empties.
PATIENCE_S = {Priority.ONLINE: 1.0, Priority.BATCH: 30.0}
_QUEUED = (State.WAITING, State.FOLLOWING)


class _Claim(NamedTuple):
    """How urgently an adapter needs a LoRA slot. The most urgent sorts first."""

    priority: Priority
    arrived_s: float


def _digest(sequence: Sequence) -> str:
    """Returns the digest of a sequence's adapter, which is empty if it has none."""
    return sequence.request.submission.adapter


class LoraSlotTable:
    """Shares a runner's LoRA slots among adapters.

    A LoRA slot keeps its adapter for as long as a row uses it, and then until another needs it. A
    sequence whose adapter can have none is *blocked*: it leaves the queue, so that it holds nobody
    else up. When it is unblocked, a LoRA slot is reserved for it until it is admitted.
    """

    def __init__(self, num_lora_slots: int, num_rows: int) -> None:
        self.digests = [""] * num_lora_slots
        self._by_row = np.full(num_rows, NO_ADAPTER, np.int32)
        self._num_users = [0] * num_lora_slots
        self._by_age = dict.fromkeys(range(num_lora_slots))  # the longest unused first
        self._reserved_for: list[set[Sequence]] = [set() for _ in range(num_lora_slots)]
        self._blocked: dict[str, dict[Sequence, None]] = {}  # by digest, in their order
        self._claims: dict[str, _Claim] = {}  # the best of each digest's blocked sequences
        self._closed: int | None = None  # the LoRA slot that is being emptied
        self._closed_for = Priority.ONLINE

    @property
    def num_idle(self) -> int:
        return self._num_users.count(0)

    @property
    def num_blocked(self) -> int:
        return sum(map(len, self._blocked.values()))

    @property
    def are_contested(self) -> bool:
        """Whether `unblock` has anything to do."""
        return bool(self._blocked) or self._closed is not None

    def count_blocked_tokens(self) -> int:
        """Counts the tokens of the blocked sequences."""
        return sum(len(each.tokens) for blocked in self._blocked.values() for each in blocked)

    def of_step(self, rows: Ints) -> Ints | None:
        """Returns each row's LoRA slot or NO_ADAPTER, or None if no row has an adapter."""
        if not any(self._num_users):
            return None
        lora_slots = self._by_row[rows]
        return lora_slots if lora_slots.max() != NO_ADAPTER else None

    def has_room(self, sequence: Sequence) -> bool:
        """Returns whether a sequence's adapter, if it has one, lets it be admitted now."""
        digest = _digest(sequence)
        if not digest:
            return True
        if digest not in self.digests:
            return self._find_idle() is not None
        lora_slot = self.digests.index(digest)
        is_open = lora_slot != self._closed or sequence.priority < self._closed_for
        return is_open or sequence in self._reserved_for[lora_slot]

    def assign(self, sequence: Sequence) -> None:
        """Gives its adapter's LoRA slot to the row of a sequence that `has_room`, or of a fork."""
        digest = _digest(sequence)
        if not digest:
            return
        lora_slot = self._find_or_take(digest)
        assert lora_slot is not None
        self._by_row[sequence.row] = lora_slot
        self._num_users[lora_slot] += 1
        self._reserved_for[lora_slot].discard(sequence)

    def free_row(self, row: int) -> None:
        """Ends a row's use of its LoRA slot."""
        lora_slot = int(self._by_row[row])
        if lora_slot != NO_ADAPTER:
            self._by_row[row] = NO_ADAPTER
            self._num_users[lora_slot] -= 1
            self._by_age[lora_slot] = self._by_age.pop(lora_slot)  # moves it to the end

    def block(self, sequence: Sequence) -> None:
        """Keeps a sequence until its adapter can have a LoRA slot."""
        sequence.state = State.BLOCKED
        self._claims.pop(_digest(sequence), None)
        self._blocked.setdefault(_digest(sequence), {})[sequence] = None

    def forget(self, sequence: Sequence) -> None:
        """Drops any sequence from the blocked ones, and from the reservations."""
        digest = _digest(sequence)
        if not digest:
            return
        blocked = self._blocked.get(digest, {})
        if sequence in blocked:
            del blocked[sequence]
            self._claims.pop(digest, None)
            if not blocked:
                del self._blocked[digest]
        if digest in self.digests:
            self._reserved_for[self.digests.index(digest)].discard(sequence)

    def unblock(self, now_s: float) -> list[Sequence]:
        """Returns the blocked sequences whose adapters can have a LoRA slot, and reserves those.

        If another has waited too long, it closes the least used LoRA slot.
        """
        unblocked: list[Sequence] = []
        overdue: Priority | None = None  # of the first that has waited too long, and still must
        for digest in sorted(self._blocked, key=self._claim_of):
            claim = self._claim_of(digest)
            lora_slot = self._find_or_take(digest)
            if lora_slot is None:
                if overdue is None and now_s - claim.arrived_s >= PATIENCE_S[claim.priority]:
                    overdue = claim.priority
            elif lora_slot != self._closed or overdue is None:
                sequences = self._blocked.pop(digest)
                del self._claims[digest]
                self._reserved_for[lora_slot].update(sequences)
                unblocked += sequences
        if overdue is None:
            self._closed = None
        else:
            self._closed_for = overdue
            if self._closed is None:
                self._closed = min(self._by_age, key=self._load_of)
        return unblocked

    def in_the_way(self, running: dict[int, Sequence]) -> list[Sequence]:
        """Returns the batch sequences whose preemption would give a LoRA slot to an online one."""
        not_loaded = self._blocked.keys() - self.digests
        if all(self._claim_of(digest).priority is Priority.BATCH for digest in not_loaded):
            return []
        for lora_slot in sorted(self._by_age, key=self._load_of):
            users = [running.get(row) for row in np.flatnonzero(self._by_row == lora_slot).tolist()]
            batch = [each for each in users if each and each.priority is Priority.BATCH]
            has_only_batch = sum(each.num_rows for each in batch) == len(users)
            reserved_for = self._reserved_for[lora_slot]
            if has_only_batch and all(each.priority is Priority.BATCH for each in reserved_for):
                reserved_for.clear()
                return batch
        return []

    def check_invariants(self, sequences: dict[int, Sequence], taken_rows: set[int]) -> None:
        """Asserts that each row has its sequence's adapter, and that the counts agree."""
        used = np.flatnonzero(self._by_row != NO_ADAPTER)
        assert taken_rows.issuperset(used.tolist())
        counts = np.bincount(self._by_row[used], minlength=len(self.digests))
        assert counts.tolist() == self._num_users
        for row, sequence in sequences.items():
            lora_slot = self._by_row[row]
            assert _digest(sequence) == ("" if lora_slot == NO_ADAPTER else self.digests[lora_slot])
        for digest, reserved_for in zip(self.digests, self._reserved_for, strict=True):
            assert all(_digest(each) == digest and each.state in _QUEUED for each in reserved_for)

    def _claim_of(self, digest: str) -> _Claim:
        if digest not in self._claims:
            blocked = self._blocked[digest]
            self._claims[digest] = min(_Claim(s.priority, s.request.arrived_s) for s in blocked)
        return self._claims[digest]

    def _load_of(self, lora_slot: int) -> int:
        return self._num_users[lora_slot] + len(self._reserved_for[lora_slot])

    def _find_idle(self) -> int | None:
        return next((each for each in self._by_age if not self._load_of(each)), None)

    def _find_or_take(self, digest: str) -> int | None:
        """Returns the LoRA slot that has the adapter, or gives it the one that is longest idle."""
        if digest in self.digests:
            return self.digests.index(digest)
        lora_slot = self._find_idle()
        if lora_slot is not None:
            self.digests[lora_slot] = digest
            if lora_slot == self._closed:
                self._closed = None
        return lora_slot

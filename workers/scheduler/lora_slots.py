"""Which adapter each of a runner's slots holds, and the sequences that wait for a slot."""

import numpy as np

from warmfleet.core.arrays import Ints
from warmfleet.wire.generation import Priority
from warmfleet.workers.runner.plan import NO_ADAPTER
from warmfleet.workers.scheduler.requests import Sequence, State

# After so long a wait, a slot is closed to new sequences of no higher priority, so that it empties.
PATIENCE_S = {Priority.ONLINE: 1.0, Priority.BATCH: 30.0}
_QUEUED = (State.WAITING, State.FOLLOWING)


def _digest(sequence: Sequence) -> str:
    return sequence.request.submission.adapter


class AdapterSlots:
    """A slot keeps its adapter for as long as a seat uses it, and then until another needs it.

    A sequence whose adapter can have no slot is set aside, so that it holds nobody else up.
    """

    def __init__(self, num_slots: int, num_seats: int) -> None:
        self.digests = [""] * num_slots
        self.of_seats = np.full(num_seats, NO_ADAPTER, np.int32)
        self.aside: dict[str, dict[Sequence, None]] = {}  # by digest, in their order
        self._num_users = [0] * num_slots
        self._by_age = dict.fromkeys(range(num_slots))  # the longest unused first
        self._called: list[set[Sequence]] = [set() for _ in range(num_slots)]  # back to the queue
        self._claims: dict[str, tuple[Priority, float]] = {}  # the best of each in `aside`
        self._closed: int | None = None
        self._closed_for = Priority.ONLINE

    @property
    def num_idle(self) -> int:
        return self._num_users.count(0)

    @property
    def are_contested(self) -> bool:
        return bool(self.aside) or self._closed is not None

    def of_step(self, seats: Ints) -> Ints | None:
        if not any(self._num_users):
            return None
        slots = self.of_seats[seats]
        return slots if slots.max() != NO_ADAPTER else None

    def has_room(self, sequence: Sequence) -> bool:
        if not (digest := _digest(sequence)):
            return True
        if digest not in self.digests:
            return self._idle_slot() is not None
        slot = self.digests.index(digest)
        is_open = slot != self._closed or sequence.priority < self._closed_for
        return is_open or sequence in self._called[slot]

    def seat(self, sequence: Sequence) -> None:
        """For one that `has_room`, or a fork of it."""
        if digest := _digest(sequence):
            slot = self._slot_for(digest)
            assert slot is not None
            self.of_seats[sequence.slot] = slot
            self._num_users[slot] += 1
            self._called[slot].discard(sequence)

    def vacate(self, seat: int) -> None:
        if (slot := int(self.of_seats[seat])) != NO_ADAPTER:
            self.of_seats[seat] = NO_ADAPTER
            self._num_users[slot] -= 1
            self._by_age[slot] = self._by_age.pop(slot)

    def set_aside(self, sequence: Sequence) -> None:
        sequence.state = State.ASIDE
        self._claims.pop(_digest(sequence), None)
        self.aside.setdefault(_digest(sequence), {})[sequence] = None

    def forget(self, sequence: Sequence) -> None:
        """For any sequence that ends."""
        if sequence in (others := self.aside.get(digest := _digest(sequence), {})):
            del others[sequence]
            self._claims.pop(digest, None)
            if not others:
                del self.aside[digest]
        if digest in self.digests:
            self._called[self.digests.index(digest)].discard(sequence)

    def call_back(self, now_s: float) -> list[Sequence]:
        """Those whose adapter can have a slot now, which is kept for them."""
        called: list[Sequence] = []
        overdue: Priority | None = None  # of the first that has waited too long, and still must
        for digest in sorted(self.aside, key=self._claim):
            priority, arrived_s = self._claim(digest)
            if (slot := self._slot_for(digest)) is None:
                if overdue is None and now_s - arrived_s >= PATIENCE_S[priority]:
                    overdue = priority
            elif slot != self._closed or overdue is None:
                self._called[slot].update(waiting := self.aside.pop(digest))
                del self._claims[digest]
                called += waiting
        if overdue is None:
            self._closed = None
        else:
            self._closed_for = overdue
            if self._closed is None:
                self._closed = min(self._by_age, key=self._load_of)
        return called

    def in_the_way(self, running: dict[int, Sequence]) -> list[Sequence]:
        """Batch sequences whose preemption would give a slot to an online one."""
        homeless = self.aside.keys() - self.digests
        if all(self._claim(digest)[0] is Priority.BATCH for digest in homeless):
            return []
        for slot in sorted(self._by_age, key=self._load_of):
            users = [running.get(seat) for seat in np.flatnonzero(self.of_seats == slot).tolist()]
            batch = [each for each in users if each and each.priority is Priority.BATCH]
            is_called = any(each.priority is Priority.ONLINE for each in self._called[slot])
            if sum(each.num_seats for each in batch) == len(users) and not is_called:
                self._called[slot].clear()
                return batch
        return []

    def check_invariants(self, seated: dict[int, Sequence], taken_seats: set[int]) -> None:
        used = np.flatnonzero(self.of_seats != NO_ADAPTER)
        assert taken_seats.issuperset(used.tolist())
        counts = np.bincount(self.of_seats[used], minlength=len(self.digests))
        assert counts.tolist() == self._num_users
        for seat, sequence in seated.items():
            assert [*self.digests, ""][self.of_seats[seat]] == _digest(sequence)
        for digest, called in zip(self.digests, self._called, strict=True):
            assert all(_digest(each) == digest and each.state in _QUEUED for each in called)

    def _claim(self, digest: str) -> tuple[Priority, float]:
        if digest not in self._claims:
            self._claims[digest] = min(
                (s.priority, s.request.arrived_s) for s in self.aside[digest]
            )
        return self._claims[digest]

    def _load_of(self, slot: int) -> int:
        return self._num_users[slot] + len(self._called[slot])

    def _idle_slot(self) -> int | None:
        return next((slot for slot in self._by_age if not self._load_of(slot)), None)

    def _slot_for(self, digest: str) -> int | None:
        if digest in self.digests:
            return self.digests.index(digest)
        if (slot := self._idle_slot()) is not None:
            self.digests[slot] = digest
            self._closed = None if slot == self._closed else self._closed
        return slot

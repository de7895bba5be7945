"""Pins cached blocks for peers to copy, within a bound and for a limited time."""

import itertools
import math
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warmfleet.cache.events import DEVICE, HOST
from warmfleet.cache.pool import NO_BLOCKS, BlockPool
from warmfleet.cache.reuse_hints import LENT
from warmfleet.core.arrays import Bools, Bytes, Hashes, Ints
from warmfleet.core.ownership import ForgetOrder
from warmfleet.wire.generation import RequestKey, Submission

LEASE_S = 30.0
MAX_WAIT_S = 30.0
ARRIVAL_GRACE_S = 0.3  # for a submission that was placed here, and is still on its way
MAX_WAITING = 256


@dataclass(frozen=True, slots=True)
class Lease:
    """Leading blocks of a prefix, pinned for a peer until it gives them back or they expire."""

    id: int
    tiers: Bytes  # DEVICE or HOST, for each block
    places: Ints  # its block id, or its host block


class _Active(NamedTuple):
    """A lease that has not been given back."""

    lease: Lease
    expires_s: float


@dataclass(slots=True)
class _Ask:
    """A peer's request for blocks, which may wait for them to be computed."""

    hashes: Hashes
    grace_ends_s: float  # until which it waits even if no submission here has its next block
    deadline_s: float
    answer: Future[Lease]
    producer: RequestKey | None = None  # a submission that has the next block in its prompt


class Leases:
    """Lends written blocks to peers. A pending block is not lent until its step has run."""

    def __init__(
        self, device: BlockPool, host: BlockPool | None, unwritten: Mapping[RequestKey, Submission]
    ) -> None:
        """`unwritten` is a live view of the submissions whose prompts are yet to be computed."""
        self._unwritten = unwritten
        self._pools = {DEVICE: device} if host is None else {DEVICE: device, HOST: host}
        self._ids = itertools.count(1)
        self._asks: list[_Ask] = []
        # By tier: how many leases have each block.
        self._lent = {tier: np.zeros(p.num_blocks, np.int32) for tier, p in self._pools.items()}
        self._num_lent = dict.fromkeys(self._pools, 0)  # distinct blocks
        self._active: dict[int, _Active] = {}  # by id, the soonest to expire first

    @property
    def next_deadline_s(self) -> float:
        """When the next lease expires or the next ask stops waiting, or infinity."""
        deadlines = [a.grace_ends_s if a.producer is None else a.deadline_s for a in self._asks]
        deadlines += [each.expires_s for each in itertools.islice(self._active.values(), 1)]
        return min(deadlines, default=math.inf)

    def is_active(self, lease_id: int) -> bool:
        """Returns whether a lease still pins its blocks. Any thread may call it."""
        return lease_id in self._active

    def lent(self, tier: int) -> Ints:
        """Returns the blocks of one tier that leases pin."""
        leases = (each.lease for each in self._active.values())
        return np.concatenate([NO_BLOCKS, *(each.places[each.tiers == tier] for each in leases)])

    def lend(self, hashes: Hashes, wait_s: float, now_s: float, answer: Future[Lease]) -> None:
        """Resolves `answer` with a lease, once all the blocks are here.

        It settles for the leading ones that are here after `wait_s`, or as soon as it is clear that
        nothing here will compute the next.
        """
        wait_s = min(wait_s, MAX_WAIT_S) if len(self._asks) < MAX_WAITING else 0.0
        ask = _Ask(hashes, now_s + min(wait_s, ARRIVAL_GRACE_S), now_s + wait_s, answer)
        if not self._try_to_answer(ask, now_s):
            self._asks.append(ask)

    def give_back(self, lease_id: int) -> bool:
        """Ends a lease, and returns whether its blocks were pinned all along.

        If they were not, a copy of them is worthless.
        """
        if lease_id not in self._active:
            return False
        lease = self._active.pop(lease_id).lease
        for tier, pool in self._pools.items():
            places = lease.places[lease.tiers == tier]
            pool.unpin(places)
            self._count(tier, places, -1)
        return True

    def tend(self, now_s: float) -> None:
        """Ends the leases that have expired, and answers the asks that can wait no more."""
        while self._active:
            oldest = next(iter(self._active.values()))
            if oldest.expires_s > now_s:
                break
            self.give_back(oldest.lease.id)
        if self._asks:
            self._asks = [ask for ask in self._asks if not self._try_to_answer(ask, now_s)]

    def revoke(self, order: ForgetOrder) -> int:
        """Ends the leases of an order's owners' blocks, and returns how many there were."""
        is_covered = {tier: pool.owned_by(order) for tier, pool in self._pools.items()}
        # A lease is of one prefix, and so of one owner.
        revoked = [
            lease.id
            for lease, _ in self._active.values()
            if is_covered[int(lease.tiers[0])][lease.places[0]]
        ]
        for lease_id in revoked:
            self.give_back(lease_id)
        return len(revoked)

    def revoke_all(self) -> None:
        """Ends every lease, and answers every ask with no blocks."""
        for lease_id in list(self._active):
            self.give_back(lease_id)
        asks = self._asks
        self._asks = []
        for ask in asks:
            self.lend(ask.hashes[:0], 0.0, 0.0, ask.answer)

    def _try_to_answer(self, ask: _Ask, now_s: float) -> bool:
        """Answers an ask unless it should wait on. Returns whether it is over."""
        if ask.answer.cancelled():
            return True
        tiers, places = self._find(ask.hashes)
        if len(places) < len(ask.hashes) and self._is_worth_waiting(ask, len(places), now_s):
            return False
        if ask.answer.set_running_or_notify_cancel():
            count = self._count_allowed(tiers, places)
            ask.answer.set_result(self._pin(tiers[:count], places[:count], now_s))
        return True

    def _is_worth_waiting(self, ask: _Ask, num_found: int, now_s: float) -> bool:
        if now_s < ask.grace_ends_s:
            return True
        if now_s >= ask.deadline_s:
            return False
        unwritten = self._unwritten
        if ask.producer not in unwritten:
            # A hash's first word is the same in every cache group.
            wanted = ask.hashes[num_found, 0].tobytes()
            keys = (key for key, each in unwritten.items() if wanted in each.hashes.tobytes())
            ask.producer = next(keys, None)
        return ask.producer is not None

    def _find(self, hashes: Hashes) -> tuple[Bytes, Ints]:
        """Returns the tier and the place of each leading block that is written."""
        places = self._pools[DEVICE].find_written(hashes)
        tiers = np.where(places < 0, HOST, DEVICE).astype(np.uint8)
        host = self._pools.get(HOST)
        if host is not None:
            places[tiers == HOST] = host.find_written(hashes[tiers == HOST])
        count = count_leading(places >= 0)
        return tiers[:count], places[:count]

    def _count_allowed(self, tiers: Bytes, places: Ints) -> int:
        """Returns how many leading blocks may be pinned.

        Leases together pin at most half of a pool. One alone may pin all that it asks for.
        """
        if not self._active:
            return len(places)
        fits = np.ones(len(places), np.bool_)
        for tier, pool in self._pools.items():
            is_new = tiers == tier
            is_new[is_new] = self._lent[tier][places[is_new]] == 0
            fits &= ~is_new | (self._num_lent[tier] + is_new.cumsum() <= pool.num_blocks // 2)
        return count_leading(fits)

    def _pin(self, tiers: Bytes, places: Ints, now_s: float) -> Lease:
        lease = Lease(next(self._ids), tiers, places)
        if len(places):
            self._active[lease.id] = _Active(lease, now_s + LEASE_S)
            self._pools[DEVICE].hint_reuse(places[tiers == DEVICE], LENT)
            for tier, pool in self._pools.items():
                pool.pin(places[tiers == tier])
                self._count(tier, places[tiers == tier], 1)
        return lease

    def _count(self, tier: int, places: Ints, change: int) -> None:
        """Adds `change` to the count of leases of each of these blocks."""
        lent = self._lent[tier]
        distinct = np.unique(places)
        self._num_lent[tier] -= int(np.count_nonzero(lent[distinct]))
        lent[distinct] += change
        self._num_lent[tier] += int(np.count_nonzero(lent[distinct]))


def count_leading(flags: Bools) -> int:
    """Counts the flags before the first that is False."""
    return int(np.argmin(np.append(flags, False)))

"""Pins cached blocks for peers to copy, within a bound and for a limited time."""

import itertools
import math
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from warmfleet.cache.events import DEVICE, HOST
from warmfleet.cache.outlooks import LENT
from warmfleet.cache.pool import BlockPool
from warmfleet.core.arrays import Bytes, Hashes, Ints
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
    places: Ints  # its block id, or its host slot


@dataclass(slots=True)
class _Ask:
    hashes: Hashes
    grace_ends_s: float
    deadline_s: float
    answer: Future[Lease]
    producer: RequestKey | None = (
        None  # the key of a submission that has the next block in its prompt
    )


class Leases:
    """Lends only what has been written: not what a step in flight has promised."""

    def __init__(
        self, device: BlockPool, host: BlockPool | None, unwritten: Mapping[RequestKey, Submission]
    ) -> None:
        """`unwritten` is a live view of the submissions whose prompts are yet to be computed."""
        self._unwritten = unwritten
        self._pools = {DEVICE: device} if host is None else {DEVICE: device, HOST: host}
        self._ids = itertools.count(1)
        self._asks: list[_Ask] = []
        self._lent = {tier: np.zeros(p.num_blocks, np.int32) for tier, p in self._pools.items()}
        self._num_lent = dict.fromkeys(self._pools, 0)  # distinct blocks
        self.active: dict[int, tuple[Lease, float]] = {}  # with their expiry, soonest first

    @property
    def next_deadline_s(self) -> float:
        deadlines = [a.grace_ends_s if a.producer is None else a.deadline_s for a in self._asks]
        deadlines += [expiry_s for _, expiry_s in itertools.islice(self.active.values(), 1)]
        return min(deadlines, default=math.inf)

    def lend(self, hashes: Hashes, wait_s: float, now_s: float, answer: Future[Lease]) -> None:
        """Answers once all the blocks are here, or with the leading ones that are: after `wait_s`,
        or as soon as it is clear that nothing here will compute the next.
        """
        wait_s = min(wait_s, MAX_WAIT_S) if len(self._asks) < MAX_WAITING else 0.0
        ask = _Ask(hashes, now_s + min(wait_s, ARRIVAL_GRACE_S), now_s + wait_s, answer)
        if not self._try_to_answer(ask, now_s):
            self._asks.append(ask)

    def give_back(self, lease_id: int) -> bool:
        """Returns whether the blocks were pinned all along. If not, a copy of them is worthless."""
        if lease_id not in self.active:
            return False
        lease, _ = self.active.pop(lease_id)
        for tier, pool in self._pools.items():
            places = lease.places[lease.tiers == tier]
            pool.unpin(places)
            self._count(tier, places, -1)
        return True

    def tend(self, now_s: float) -> None:
        """Ends the leases that have expired, and answers the asks that can wait no more."""
        while self.active and (oldest := next(iter(self.active.values())))[1] <= now_s:
            self.give_back(oldest[0].id)
        if self._asks:
            self._asks = [ask for ask in self._asks if not self._try_to_answer(ask, now_s)]

    def revoke_all(self) -> None:
        """Ends every lease, and answers every ask with no blocks."""
        for lease_id in list(self.active):
            self.give_back(lease_id)
        asks, self._asks = self._asks, []
        for ask in asks:
            self.lend(ask.hashes[:0], 0.0, 0.0, ask.answer)

    def _try_to_answer(self, ask: _Ask, now_s: float) -> bool:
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
        if not ask.grace_ends_s <= now_s < ask.deadline_s:
            return now_s < ask.grace_ends_s
        unwritten = self._unwritten
        if ask.producer not in unwritten:
            wanted = ask.hashes[num_found, 0].tobytes()  # which its lanes have too
            keys = (key for key, each in unwritten.items() if wanted in each.hashes.tobytes())
            ask.producer = next(keys, None)
        return ask.producer is not None

    def _find(self, hashes: Hashes) -> tuple[Bytes, Ints]:
        places = self._pools[DEVICE].find_written(hashes)
        tiers = np.where(places < 0, HOST, DEVICE).astype(np.uint8)
        if (host := self._pools.get(HOST)) is not None:
            places[tiers == HOST] = host.find_written(hashes[tiers == HOST])
        count = int(np.argmin(np.append(places >= 0, False)))
        return tiers[:count], places[:count]

    def _count_allowed(self, tiers: Bytes, places: Ints) -> int:
        """Leases together pin at most half of a pool. One alone may pin all that it asks for."""
        if not self.active:
            return len(places)
        fits = np.ones(len(places), np.bool_)
        for tier, pool in self._pools.items():
            is_new = tiers == tier
            is_new[is_new] = self._lent[tier][places[is_new]] == 0
            fits &= ~is_new | (self._num_lent[tier] + is_new.cumsum() <= pool.num_blocks // 2)
        return int(np.argmin(np.append(fits, False)))

    def _pin(self, tiers: Bytes, places: Ints, now_s: float) -> Lease:
        lease = Lease(next(self._ids), tiers, places)
        if len(places):
            self.active[lease.id] = (lease, now_s + LEASE_S)
            self._pools[DEVICE].foresee(places[tiers == DEVICE], LENT)
            for tier, pool in self._pools.items():
                pool.pin(places[tiers == tier])
                self._count(tier, places[tiers == tier], 1)
        return lease

    def _count(self, tier: int, places: Ints, change: int) -> None:
        lent, distinct = self._lent[tier], np.unique(places)
        self._num_lent[tier] -= int(np.count_nonzero(lent[distinct]))
        lent[distinct] += change
        self._num_lent[tier] += int(np.count_nonzero(lent[distinct]))

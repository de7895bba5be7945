"""Carries an order to forget to every process of a fleet, also to those that are down.

The order is written to the desired state first. Then it goes the way that a request's data goes:
gateways, pins, workers, and last the store. So no place is filled again from one that comes later.

A worker that is down has lost its memory, but not its disk. It gets the past orders as it starts,
before its first request.
"""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Protocol

from warmfleet.controller.supervisor.pins import PinKeeper
from warmfleet.controller.supervisor.plan import Forgotten
from warmfleet.controller.supervisor.shared import Shared
from warmfleet.core.errors import UnavailableError
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts, PastForget, add_counts
from warmfleet.core.tasks import wait_until

MAX_PAST_FORGETS = 1024

# Workers do not all forget at one instant, so one that is done may still pull a block from one
# that is not. A second pass finds such blocks.
_WORKER_PASSES = 2


class ForgettingWorker(Protocol):
    """Is a worker as an order to forget sees it, in whatever state."""

    async def forget(self, past: PastForget) -> ForgottenCounts | None:
        """Deletes the order's blocks in every tier. A worker that is down returns None."""


class FleetForgetter:
    """Carries out one order at a time. `workers` and `gateways` list those there are now."""

    def __init__(
        self,
        shared: Shared,
        workers: Callable[[], Collection[ForgettingWorker]],
        gateways: Callable[[], Collection[Hashable]],
        pins: PinKeeper,
        forget_in_store: Callable[[ForgetOrder], Awaitable[ForgottenCounts]],
    ) -> None:
        self._shared = shared
        self._workers = workers
        self._gateways = gateways
        self._pins = pins
        self._forget_in_store = forget_in_store
        self._one_at_a_time = asyncio.Lock()
        self._gateway_counts: dict[Hashable, ForgottenCounts] = {}  # for the latest order

    @property
    def last_number(self) -> int:
        """The number of the latest order, or 0 before the first."""
        past = self._shared.desired.record.forgets
        return past[-1].number if past else 0

    def orders_after(self, number: int) -> list[PastForget]:
        """Returns the orders that a gateway has yet to hear, if the last one it heard is given."""
        return [each for each in self._shared.desired.record.forgets if each.number > number]

    def note_forgotten(self, gateway: Hashable, forgotten: Forgotten) -> None:
        """Records how far a gateway has got."""
        if forgotten.number == self.last_number:
            self._gateway_counts[gateway] = forgotten.counts

    async def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Deletes all that the fleet holds of the order's owners, and counts it by place.

        An `UnavailableError` means that something may be left. The call can be repeated.
        """
        async with self._one_at_a_time:
            desired = self._shared.desired
            past = PastForget(self.last_number + 1, order, time.time())
            await desired.write(forgets=remember(desired.record.forgets, past))
            in_gateways = await self._forget_in_gateways()
            in_pins = {"pinned_prompts": await self._pins.forget(order)}
            in_workers = await self._forget_in_workers(past)
            in_store = await self._forget_in_store(order)
        has_disk = self._shared.plan.options.disk_cache_dir is not None
        if in_workers is None and has_disk:
            raise UnavailableError(
                "No worker is up to delete the files on disk. The next to start deletes them; "
                "all else is forgotten."
            )
        return add_counts([in_gateways, in_pins, in_workers or {}, in_store])

    async def _forget_in_gateways(self) -> ForgottenCounts:
        """Waits for every gateway. A silent one drops off the list, and catches up later."""
        self._gateway_counts = {}
        self._shared.announce()
        await wait_until(lambda: self._gateway_counts.keys() >= set(self._gateways()))
        return add_counts(self._gateway_counts.values())

    async def _forget_in_workers(self, past: PastForget) -> ForgottenCounts | None:
        """Returns the workers' counts, or None if no worker was up."""
        answers: list[ForgottenCounts] = []
        for _ in range(_WORKER_PASSES):
            # A request that ended after the order was given may have written files since.
            until_now = replace(past, at_unix_s=time.time())
            asking = (worker.forget(until_now) for worker in self._workers())
            answers += [each for each in await asyncio.gather(*asking) if each is not None]
        return add_counts(answers) if answers else None


def remember(earlier: Sequence[PastForget], new: PastForget) -> tuple[PastForget, ...]:
    """Adds an order to the past ones, and keeps them within `MAX_PAST_FORGETS`.

    None is ever just dropped, since some disk may not have heard of it. Instead two old orders
    become one that covers both, which costs cached files that are older than they are. The two
    are of the tenant with the most orders, so that one tenant's orders cost no other its files.
    """
    past = [each for each in earlier if _widen(each.order, new.order) != new.order]
    if len(past) >= MAX_PAST_FORGETS:
        [(busiest, num_orders)] = Counter(each.order.tenant for each in past).most_common(1)
        candidates = (each for each in past if num_orders == 1 or each.order.tenant == busiest)
        oldest, second = itertools.islice(candidates, 2)
        past[past.index(second)] = replace(second, order=_widen(oldest.order, second.order))
        past.remove(oldest)
    return (*past, new)


def _widen(first: ForgetOrder, second: ForgetOrder) -> ForgetOrder:
    """Returns the narrowest order that covers both."""
    return ForgetOrder(
        tenant=first.tenant if first.tenant == second.tenant else None,
        salt=first.salt if first.salt == second.salt else None,
    )

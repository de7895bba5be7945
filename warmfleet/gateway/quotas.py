"""Holds each tenant to its rates, over all gateways together.

The buckets are in the fleet's store. A gateway draws a second's worth ahead, spends that with no
round trip, and gives back what stays unused. So a tenant never gets more than its buckets held, and
a gateway asks about once a second for a tenant that is within its rates.

A gateway also keeps a copy of each bucket as it last saw it. By that copy it refuses a flood
without asking, and goes on by itself while the store does not answer.
"""

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, Protocol

from warmfleet.controller.store.rates_table import Grant, RateDemand, RateTable
from warmfleet.core.errors import RateLimitedError
from warmfleet.core.ownership import DEFAULT_SHARE, TenantShare
from warmfleet.core.tenants import TenantOptions
from warmfleet.gateway.access import Keyring

_REQUESTS = "requests"
_TOKENS = "tokens"
_AHEAD_MINUTES = 1 / 60
_UNUSED_S = 10.0  # after which what was drawn ahead goes back
_SETTLE_S = 0.25


class SharedRates(Protocol):
    """Reaches the buckets that all gateways share. See `RatesLink`."""

    async def draw(self, tenant: str, demands: Sequence[RateDemand]) -> list[Grant] | None: ...


@dataclass(slots=True)
class _Allowance:
    """Holds what this gateway has drawn for a tenant and not spent. A debt is negative."""

    amounts: dict[str, float] = field(default_factory=lambda: {_REQUESTS: 0.0, _TOKENS: 0.0})
    used_at_s: float = 0.0
    num_waiting: int = 0  # calls that have asked, or wait for their turn to
    drawing: asyncio.Lock = field(default_factory=asyncio.Lock)


class TenantQuotas:
    """Is the `Quotas` of all of a gateway's frontends, so one rate covers all models.

    `find_shared` gives the store that counts the rates, or None while there is none.
    """

    def __init__(
        self,
        keyring: Keyring,
        find_shared: Callable[[], SharedRates | None] = lambda: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._keyring = keyring
        self._find_shared = find_shared
        self._clock = clock
        self._copy = RateTable()
        self._allowances: dict[str, _Allowance] = {}  # only of tenants that have a rate
        self._is_store_silent = False

    def share_of(self, tenant: str) -> TenantShare:
        """Returns the tenant's weight and its share of the cache."""
        options = self._keyring.tenants.get(tenant)
        return DEFAULT_SHARE if options is None else options.share

    async def admit(self, tenant: str, num_prompt_tokens: int) -> None:
        """Counts a request and its prompt, or raises `RateLimitedError` and counts nothing."""
        rates = self._rates_of(tenant)
        if not rates:
            return
        needs = {_REQUESTS: 1, _TOKENS: num_prompt_tokens}
        allowance = self._allowance_of(tenant)
        if self._try_to_spend(allowance, rates, needs):
            return
        # Shielded, or a client that hangs up could make its debts get lost on their way.
        refusal = await asyncio.shield(self._draw_and_spend(tenant, rates, needs))
        if refusal is not None:
            raise refusal

    def check(self, tenant: str) -> None:
        """Raises `RateLimitedError` if even the smallest request would, before one is read."""
        rates = self._rates_of(tenant)
        if rates:
            refusal = self._known_refusal(tenant, rates, dict.fromkeys(rates, 1))
            if refusal is not None:
                raise refusal

    def charge(self, tenant: str, num_tokens: int) -> None:
        """Counts the tokens of an answer. They may leave a debt, which later requests wait for."""
        if _TOKENS in self._rates_of(tenant):
            self._allowance_of(tenant).amounts[_TOKENS] -= num_tokens

    async def run(self) -> NoReturn:
        """Settles with the store again and again, until it is cancelled."""
        while True:
            await asyncio.sleep(_SETTLE_S)
            await self.settle()

    async def settle(self) -> None:
        """Reports debts, gives back what stays unused, and looks for a store that was silent."""
        shared = self._find_shared()
        if self._is_store_silent and shared is not None:
            self._is_store_silent = await shared.draw("", []) is None
        for tenant, allowance in list(self._allowances.items()):
            is_unused = self._clock() - allowance.used_at_s > _UNUSED_S
            if allowance.num_waiting or not (is_unused or min(allowance.amounts.values()) < 0):
                continue
            await self._draw_and_spend(tenant, self._rates_of(tenant), needs=None)
            if not allowance.num_waiting and not any(allowance.amounts.values()):
                del self._allowances[tenant]

    def _rates_of(self, tenant: str) -> dict[str, int]:
        """Returns the rates that the tenant has, by unit."""
        options: TenantOptions | None = self._keyring.tenants.get(tenant)
        if options is None:
            return {}
        rates = {_REQUESTS: options.requests_per_minute, _TOKENS: options.tokens_per_minute}
        return {unit: rate for unit, rate in rates.items() if rate is not None}

    def _allowance_of(self, tenant: str) -> _Allowance:
        allowance = self._allowances.get(tenant)
        if allowance is None:
            allowance = self._allowances[tenant] = _Allowance(used_at_s=self._clock())
        return allowance

    def _try_to_spend(
        self, allowance: _Allowance, rates: Mapping[str, int], needs: Mapping[str, int]
    ) -> bool:
        if any(allowance.amounts[unit] < needs[unit] for unit in rates):
            return False
        for unit in rates:
            allowance.amounts[unit] -= needs[unit]
        allowance.used_at_s = self._clock()
        return True

    def _known_refusal(
        self, tenant: str, rates: Mapping[str, int], needs: Mapping[str, int]
    ) -> RateLimitedError | None:
        """Returns the refusal that the copy foretells. The store's buckets are seldom fuller."""
        demands = _demands(self._allowance_of(tenant), rates, needs)
        now_s = self._clock()
        return _refusal(demands, [self._copy.wait_s(tenant, each, now_s) for each in demands])

    async def _draw_and_spend(
        self, tenant: str, rates: Mapping[str, int], needs: Mapping[str, int] | None
    ) -> RateLimitedError | None:
        """Trades the allowance for one that covers `needs`, or with None for an empty one."""
        allowance = self._allowance_of(tenant)
        allowance.num_waiting += 1
        try:
            async with allowance.drawing:
                if needs is not None:
                    # The call before this one may have drawn enough for both, or found nothing.
                    if self._try_to_spend(allowance, rates, needs):
                        return None
                    if refusal := self._known_refusal(tenant, rates, needs):
                        return refusal
                    allowance.used_at_s = self._clock()
                demands = _demands(allowance, rates, needs)
                allowance.amounts = dict.fromkeys(allowance.amounts, 0.0)
                grants = await self._draw(tenant, demands)
                refusal = _refusal(demands, [grant.wait_s for grant in grants])
                if refusal is None:
                    for demand, grant in zip(demands, grants, strict=True):
                        allowance.amounts[demand.unit] += grant.amount - demand.needed
                return refusal
        finally:
            allowance.num_waiting -= 1

    async def _draw(self, tenant: str, demands: Sequence[RateDemand]) -> list[Grant]:
        """Draws on the store, or on the copy if the store does not answer."""
        shared = None if self._is_store_silent else self._find_shared()
        if shared is not None:
            grants = await shared.draw(tenant, demands)
            if grants is not None:
                for demand, grant in zip(demands, grants, strict=True):
                    self._copy.copy_level(tenant, demand, grant, self._clock())
                return grants
            self._is_store_silent = True
        return self._copy.draw(tenant, demands, self._clock())


def _demands(
    allowance: _Allowance, rates: Mapping[str, int], needs: Mapping[str, int] | None
) -> list[RateDemand]:
    """Returns the demands that hand in all of `allowance`, and ask for `needs` and some more."""
    return [
        RateDemand(
            unit=unit,
            per_minute=rate,
            owed=-allowance.amounts[unit],
            needed=0 if needs is None else needs[unit],
            wanted=0 if needs is None else rate * _AHEAD_MINUTES,
        )
        for unit, rate in rates.items()
    ]


def _refusal(demands: Sequence[RateDemand], waits_s: Sequence[float]) -> RateLimitedError | None:
    """Returns the error for the bucket that takes longest to fill, or None if all have enough."""
    if not any(waits_s):
        return None
    wait_s = max(waits_s)
    demand = demands[waits_s.index(wait_s)]
    limit = f"{demand.per_minute:,.0f} {demand.unit} a minute"
    problem = f"This tenant is past its rate of {limit}; try again in {math.ceil(wait_s)} s."
    return RateLimitedError(problem, wait_s)

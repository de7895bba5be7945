"""Counts what tenants have spent of their rates, in token buckets. Time is passed in.

A bucket holds one minute's worth, and fills evenly. With 600 requests a minute, a tenant that was
idle may send 600 at once, and then 10 a second.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from warmfleet.core.tenants import MAX_TENANTS

_MINUTE_S = 60.0
# A gateway gets at most this part of a bucket ahead of need, so that others find the rest.
_MAX_ADVANCE = 1 / 8
# Gateways may know different tenants, as they do in the middle of a reload.
_MAX_BUCKETS = 8 * MAX_TENANTS


@dataclass(frozen=True, slots=True)
class RateDemand:
    """Says what a gateway wants of one bucket: a tenant's requests, or its tokens."""

    unit: str
    per_minute: float
    owed: float = 0.0  # spent already; negative for an allowance that is given back
    needed: float = 0.0  # for the request that waits
    wanted: float = 0.0  # in addition, for later requests


@dataclass(frozen=True, slots=True)
class Grant:
    """Answers a `RateDemand`."""

    amount: float
    level: float  # what is left in the bucket; negative while the tenant is in debt
    wait_s: float  # until the bucket has what was needed; 0 if it has


@dataclass(slots=True)
class _Bucket:
    per_minute: float
    spent: float
    at_s: float

    def advance(self, per_minute: float, now_s: float) -> None:
        """Refills the bucket up to `now_s`, at the rate `per_minute`, which may be new."""
        if per_minute < self.per_minute:
            # What was fair at the old rate could take days to pay back at the new one.
            self.spent = min(self.spent, per_minute)
        self.per_minute = per_minute
        refill = (now_s - self.at_s) * per_minute / _MINUTE_S
        self.spent = max(self.spent - refill, 0.0)
        self.at_s = now_s


class RateTable:
    """Keeps a bucket for each tenant and unit. One that it has not heard of is full."""

    def __init__(self) -> None:
        self._buckets: OrderedDict[tuple[str, str], _Bucket] = OrderedDict()  # the oldest first

    def wait_s(self, tenant: str, demand: RateDemand, now_s: float) -> float:
        """Returns how long it takes until the bucket can meet `demand`. It takes nothing."""
        bucket = self._bucket(tenant, demand, now_s)
        # A prompt that is larger than the bucket waits for a full one, and leaves a debt.
        needed = min(demand.needed, demand.per_minute)
        lacking = bucket.spent + demand.owed + needed - demand.per_minute
        if not needed or lacking <= 0:
            return 0.0
        return lacking * _MINUTE_S / demand.per_minute

    def draw(self, tenant: str, demands: Sequence[RateDemand], now_s: float) -> list[Grant]:
        """Books what is owed, and then meets either all of the demands or none."""
        waits_s = [self.wait_s(tenant, demand, now_s) for demand in demands]
        grants = []
        for demand, wait_s in zip(demands, waits_s, strict=True):
            bucket = self._bucket(tenant, demand, now_s)
            bucket.spent = max(bucket.spent + demand.owed, 0.0)
            amount = 0.0
            if not any(waits_s):
                spare = max(demand.per_minute - bucket.spent - demand.needed, 0.0)
                amount = demand.needed + math.floor(min(demand.wanted, spare * _MAX_ADVANCE))
            bucket.spent += amount
            grants.append(Grant(amount, demand.per_minute - bucket.spent, wait_s))
        return grants

    def copy_level(self, tenant: str, demand: RateDemand, grant: Grant, now_s: float) -> None:
        """Sets a bucket to the level at which another table has left its own."""
        self._bucket(tenant, demand, now_s).spent = demand.per_minute - grant.level

    def _bucket(self, tenant: str, demand: RateDemand, now_s: float) -> _Bucket:
        key = (tenant, demand.unit)
        bucket = self._buckets.setdefault(key, _Bucket(demand.per_minute, 0.0, now_s))
        self._buckets.move_to_end(key)
        if len(self._buckets) > _MAX_BUCKETS:
            self._buckets.popitem(last=False)
        bucket.advance(demand.per_minute, now_s)
        return bucket

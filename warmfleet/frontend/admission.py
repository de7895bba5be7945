"""Decides whether a gateway takes another request: by its queue, and by the tenant's quotas."""

from typing import Protocol

from warmfleet.core.errors import OverloadedError
from warmfleet.core.ownership import DEFAULT_SHARE, TenantShare
from warmfleet.wire.generation import Priority


class Quotas(Protocol):
    """Knows each tenant's share of the fleet, and holds it to its rates."""

    def share_of(self, tenant: str) -> TenantShare:
        """Returns a tenant's weight and its share of the cache. Any thread may call it."""

    async def admit(self, tenant: str, num_prompt_tokens: int) -> None:
        """Counts a call and its prompts, or raises `OverloadedError`. It seldom has to wait."""

    def charge(self, tenant: str, num_tokens: int) -> None:
        """Counts the tokens that a request has generated."""


class NoQuotas:
    """Gives every tenant the same share, and no rates."""

    def share_of(self, tenant: str) -> TenantShare:
        return DEFAULT_SHARE

    async def admit(self, tenant: str, num_prompt_tokens: int) -> None:
        pass

    def charge(self, tenant: str, num_tokens: int) -> None:
        pass


class RequestQueue:
    """Counts the requests that have no token yet, and refuses those past `limit`.

    A lone tenant may fill the whole queue. Another one still gets its part of `limit`, by weight,
    on top of that. So a flood shuts nobody else out, and the queue holds twice `limit` at most.
    """

    def __init__(self, limit: int | None, quotas: Quotas) -> None:
        self.num_queued = 0
        self._limit = limit
        self._quotas = quotas
        self._counts: dict[str, int] = {}  # of the tenants that have any

    def add(self, tenant: str) -> None:
        """Counts one more request of the tenant."""
        self.num_queued += 1
        self._counts[tenant] = self._counts.get(tenant, 0) + 1

    def remove(self, tenant: str) -> None:
        """Counts one request of the tenant fewer."""
        self.num_queued -= 1
        self._counts[tenant] -= 1
        if not self._counts[tenant]:
            del self._counts[tenant]

    def check_room(self, tenant: str, priority: Priority) -> None:
        """Raises `OverloadedError` unless there is room for another request of the tenant."""
        if self._limit is None:
            return
        # Batch work gets half of the queue, so that it cannot shut online requests out.
        limit = self._limit if priority is Priority.ONLINE else (self._limit + 1) // 2
        if self.num_queued < limit:
            return
        is_within_part = self._counts.get(tenant, 0) < limit * self._part_of(tenant)
        if not (is_within_part and self.num_queued < 2 * limit):
            raise OverloadedError(f"The queue is full: {limit} requests are waiting already.")

    def is_half_full(self, tenant: str) -> bool:
        """Says whether the tenant's own requests fill half of the queue."""
        return self._limit is not None and 2 * self._counts.get(tenant, 0) >= self._limit

    def _part_of(self, tenant: str) -> float:
        """Returns the tenant's weight, as a part of that of all who have requests waiting."""
        weights = {each: self._quotas.share_of(each).weight for each in (tenant, *self._counts)}
        return weights[tenant] / sum(weights.values())

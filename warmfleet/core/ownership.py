"""Says whose a block or a record is, what its tenant's share is, and what to forget.

Workers and files never hold a tenant's name or a salt, only a number that is its digest.
"""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

# How much was forgotten in each place, such as {"device_blocks": 12, "stored_responses": 1}.
ForgottenCounts: TypeAlias = dict[str, int]


def number_of(name: str) -> int:
    """Returns the number that stands for a tenant's name or a salt. It fits a signed 64 bits.

    The disk tier stores these numbers, so they must stay the same in every release.
    """
    return int.from_bytes(hashlib.sha256(name.encode("utf-8", "surrogatepass")).digest()[:7])


@dataclass(frozen=True, slots=True)
class Owner:
    """Names the tenant and the salt of the request that something was kept for."""

    tenant: int
    salt: int

    @staticmethod
    @functools.lru_cache(1024)
    def of(tenant: str, salt: str = "") -> "Owner":
        """Returns the owner with this tenant's name and this salt."""
        return Owner(number_of(tenant), number_of(salt))


NO_KEY_OWNER = Owner.of("")  # of a request with neither a key nor a salt


@dataclass(frozen=True, slots=True)
class ForgetOrder:
    """Picks the owners to forget: all of a tenant, one salt of a tenant, or one salt of any."""

    tenant: int | None = None
    salt: int | None = None

    @staticmethod
    def of(tenant: str | None = None, salt: str | None = None) -> "ForgetOrder":
        """Returns the order for a tenant's name and a salt. None stands for any."""
        return ForgetOrder(
            tenant=None if tenant is None else number_of(tenant),
            salt=None if salt is None else number_of(salt),
        )

    def covers(self, owner: Owner) -> bool:
        """Says whether what belongs to `owner` has to go."""
        return self.tenant in (None, owner.tenant) and self.salt in (None, owner.salt)


@dataclass(frozen=True, slots=True)
class PastForget:
    """Records an order, for a gateway or a disk that could not be reached when it was given."""

    number: int  # A fleet's orders are numbered from 1.
    order: ForgetOrder
    at_unix_s: float


class Forgetter(Protocol):
    """Holds something of tenants' requests in this process."""

    def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Deletes what it holds of the order's owners, and counts that by place."""


def add_counts(parts: Iterable[ForgottenCounts]) -> ForgottenCounts:
    """Sums counts by place. A place that held nothing stays listed, with 0."""
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)


@dataclass(frozen=True, slots=True)
class TenantShare:
    """Says how much of a busy worker a tenant gets. What it leaves unused goes to the others."""

    weight: float = 1.0  # of computed tokens, relative to the other tenants
    cache_share: float | None = None  # of the cache, from 0 to 1; None goes by `weight`


DEFAULT_SHARE = TenantShare()

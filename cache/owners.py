"""Remembers whose each block is, and divides the pools among tenants."""

import math
from dataclasses import dataclass

import numpy as np

from warmfleet.cache.layout import ACCOUNT_BITS, MAX_ACCOUNTS, MAX_OWNERS, Views
from warmfleet.core.arrays import Bools, Ints
from warmfleet.core.ownership import DEFAULT_SHARE, NO_KEY_OWNER, ForgetOrder, Owner, TenantShare

IDLE_AFTER_S = 300.0  # A tenant that has sent nothing for so long lends all of its share.
OTHER_TENANTS = 0  # stands for the tenants that share the last account

_COMMON_ACCOUNT = MAX_ACCOUNTS - 1
_MAX_TENANTS = 4096  # Further ones use the common account, and add nothing to its quota.
_REVIEW_S = 10.0
_MIN_OWNERS_PER_SWEEP = 1024


@dataclass(slots=True)
class _Tenant:
    """What is known of a tenant that has blocks here, or has sent a request lately."""

    account: int
    share: TenantShare = DEFAULT_SHARE
    idle_at_s: float = -math.inf


class Owners:
    """Gives out the labels of blocks, and sets each tenant's quota, for all pools of a worker.

    A tenant's quota is its `cache_share` of a pool. Tenants that state none divide the rest by
    weight. Say that A states 0.5, and that B and C have the weights 3 and 1. Their quotas in a pool
    of 800 are then 400, 300 and 100. A quota reserves nothing: it only puts the blocks within it
    last in the order of eviction. An idle tenant's quota is 0.

    Label 0 is that of `NO_KEY_OWNER`.
    """

    def __init__(self) -> None:
        self._pools: list[Views] = []
        self._tenants = {NO_KEY_OWNER.tenant: _Tenant(account=0)}
        self._free_accounts = list(range(_COMMON_ACCOUNT - 1, 0, -1))
        self._numbers = {NO_KEY_OWNER: 0}
        self._free_numbers: list[int] = []
        self._names: list[int] = []  # of the tenants, by account
        self._sweep_at = _MIN_OWNERS_PER_SWEEP  # the count of owners
        self._now_s = 0.0
        self._next_review_s = 0.0

    def add_pool(self, pool: Views) -> None:
        """Takes a new pool under its care."""
        self._pools.append(pool)
        self._set_quotas()

    def label_of(self, owner: Owner) -> int:
        """Returns the label for an owner's new blocks. It lasts while the owner has a block."""
        number = self._numbers.get(owner)
        if number is None:
            number = self._add_owner(owner)
        return number << ACCOUNT_BITS | self._find_or_add(owner.tenant).account

    def account_of(self, tenant: int) -> int:
        """Returns the account that a tenant's new blocks count against."""
        return self._find_or_add(tenant).account

    def note_request(self, tenant: int, share: TenantShare, now_s: float) -> None:
        """Notes that a tenant is in use, and what its share is now."""
        self._now_s = now_s
        known = self._find_or_add(tenant)
        has_changed = known.idle_at_s <= now_s or known.share != share
        known.share = share
        known.idle_at_s = now_s + IDLE_AFTER_S
        if has_changed:
            self._set_quotas()

    def review(self, now_s: float) -> None:
        """Takes the quotas of tenants that have gone idle, and the accounts of those that left."""
        self._now_s = now_s
        if now_s < self._next_review_s:
            return
        self._next_review_s = now_s + _REVIEW_S
        for number, tenant in list(self._tenants.items()):
            if tenant.idle_at_s > now_s or number == NO_KEY_OWNER.tenant:
                continue
            if tenant.account == _COMMON_ACCOUNT:
                del self._tenants[number]
            elif not self._has_blocks(tenant.account):
                del self._tenants[number]
                self._free_accounts.append(tenant.account)
        self._set_quotas()

    def select(self, order: ForgetOrder, labels: Ints) -> Bools:
        """Returns which of these labels are of owners that the order covers."""
        numbers = [number for owner, number in self._numbers.items() if order.covers(owner)]
        return np.isin(_numbers_in(labels), numbers)

    def count_by_tenant(self, pool: Views) -> dict[int, int]:
        """Returns how many running and cached blocks each tenant has in a pool."""
        held = pool.header["held"][: len(self._names)].tolist()
        return {tenant: count for tenant, count in zip(self._names, held, strict=True) if count}

    def _find_or_add(self, number: int) -> _Tenant:
        tenant = self._tenants.get(number)
        if tenant is None:
            tenant = _Tenant(self._free_accounts.pop() if self._free_accounts else _COMMON_ACCOUNT)
            if len(self._tenants) < _MAX_TENANTS:
                self._tenants[number] = tenant
                self._set_quotas()
        return tenant

    def _has_blocks(self, account: int) -> bool:
        return any(pool.header["held"][account] for pool in self._pools)

    def _set_quotas(self) -> None:
        """Works out every account's quota, and writes it to each pool."""
        # An idle tenant's weight still counts while it has blocks. So the others are over their
        # quotas when they need its room, and eviction then weighs their blocks against its own.
        present = [
            tenant
            for tenant in self._tenants.values()
            if tenant.idle_at_s > self._now_s or self._has_blocks(tenant.account)
        ]
        stated = sum(tenant.share.cache_share or 0.0 for tenant in present)
        weights = sum(each.share.weight for each in present if each.share.cache_share is None)
        fractions = np.zeros(MAX_ACCOUNTS)
        for tenant in present:
            if tenant.idle_at_s <= self._now_s:
                continue
            if tenant.share.cache_share is None:
                fractions[tenant.account] += max(0.0, 1 - stated) * tenant.share.weight / weights
            else:
                fractions[tenant.account] += tenant.share.cache_share / max(1.0, stated)

        names = {tenant.account: number for number, tenant in self._tenants.items()}
        # A running sequence goes on allocating from the common account after its tenant is idle.
        if self._has_blocks(_COMMON_ACCOUNT) or _COMMON_ACCOUNT in names:
            names[_COMMON_ACCOUNT] = OTHER_TENANTS
        self._names = [names.get(account, OTHER_TENANTS) for account in range(max(names) + 1)]
        for pool in self._pools:
            pool.header["num_accounts"] = len(self._names)
            pool.header["quotas"] = fractions * pool.header["num_blocks"]

    def _add_owner(self, owner: Owner) -> int:
        if len(self._numbers) >= self._sweep_at:
            self._sweep()
        number = self._free_numbers.pop() if self._free_numbers else len(self._numbers)
        assert number < MAX_OWNERS
        self._numbers[owner] = number
        return number

    def _sweep(self) -> None:
        """Drops the owners that no block is labelled with, so that salts cannot fill the table."""
        labels = np.concatenate([pool.labels for pool in self._pools])
        is_used = np.bincount(_numbers_in(labels), minlength=self._sweep_at) > 0
        for owner, number in list(self._numbers.items()):
            if number and not (number < len(is_used) and is_used[number]):
                del self._numbers[owner]
                self._free_numbers.append(number)
        # It reads every label, so it waits until that costs little for each new owner.
        num_more = max(_MIN_OWNERS_PER_SWEEP, len(self._numbers), len(labels) // 64)
        self._sweep_at = min(len(self._numbers) + num_more, MAX_OWNERS)


def _numbers_in(labels: Ints) -> Ints:
    """Returns the owners' numbers that these labels hold."""
    return (labels >> ACCOUNT_BITS) & (MAX_OWNERS - 1)

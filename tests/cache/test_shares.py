"""Tenants' quotas in a pool, and the table of owners."""

import numpy as np
import pytest

from support.engines import Driver, tokens
from support.pools import prefix
from warmfleet.cache import owners
from warmfleet.cache.host_tier import HostTier
from warmfleet.cache.layout import MAX_ACCOUNTS
from warmfleet.cache.owners import IDLE_AFTER_S, OTHER_TENANTS
from warmfleet.cache.pool import BlockPool
from warmfleet.core.ownership import DEFAULT_SHARE, ForgetOrder, Owner, TenantShare, number_of

both_policies = pytest.mark.parametrize("eviction", ["lru", "adaptive"])


def serve(pool, tenant, hashes, share=DEFAULT_SHARE, now_s=0.0, salt=0):
    """Runs a tenant's request from start to end, and returns how many blocks it reused."""
    pool.set_time(now_s)
    pool.owners.review(now_s)
    pool.owners.note_request(tenant, share, now_s)
    found = pool.lookup(hashes)
    pool.touch(found)
    new = pool.allocate(len(hashes) - len(found), pool.owners.label_of(Owner(tenant, salt)))
    pool.register(new, hashes[len(found) :], written=True)
    pool.free(np.concatenate([found, new]))
    return len(found)


@both_policies
@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ([DEFAULT_SHARE], [240]),
        ([TenantShare(cache_share=0.1)], [240]),
        ([DEFAULT_SHARE, DEFAULT_SHARE], [120, 120]),
        ([TenantShare(cache_share=0.5), TenantShare(3), TenantShare(1)], [120, 90, 30]),
        ([TenantShare(cache_share=1.0), TenantShare(cache_share=0.5)], [160, 80]),
    ],
)
def test_tenants_that_all_want_more_get_their_shares_at_any_rates(eviction, shares, expected):
    pool, names = BlockPool(240, eviction), iter(range(10**6))
    for turn in range(40):
        for tenant, share in enumerate(shares, 1):
            for _ in range(tenant**2):
                serve(pool, tenant, prefix(next(names), 7), share, now_s=turn)
    pool.check_invariants()
    assert pool.blocks_by_tenant == dict(enumerate(expected, 1))


@both_policies
def test_a_share_is_lent_while_it_is_unused_and_once_its_tenant_is_idle(eviction):
    pool = BlockPool(100, eviction)
    serve(pool, 1, prefix(0, 20))
    for name in range(1, 30):
        serve(pool, 2, prefix(name, 10), now_s=name)
    assert pool.blocks_by_tenant == {1: 20, 2: 80} and pool.count_protected(2) == 20
    for name in range(30, 60):
        serve(pool, 2, prefix(name, 10), now_s=IDLE_AFTER_S + name)
    assert pool.blocks_by_tenant == {2: 100}


@both_policies
def test_the_nominated_blocks_are_those_that_the_tenants_allocation_evicts(eviction):
    rng, pool = np.random.default_rng(0), BlockPool(60, eviction)
    for name in range(200):
        tenant, length = int(rng.integers(1, 4)), int(rng.integers(1, 25))
        share = TenantShare(tenant)
        pool.set_time(name)
        pool.owners.note_request(tenant, share, name)
        state = pool.state.copy()
        nominated = pool.nominate(length, 60, pool.owners.label_of(Owner(tenant, 0)))
        pool.state[:] = state  # A block is nominated only once.
        serve(pool, tenant, prefix(name, length), share, now_s=name)
        assert set(nominated) == set(pool.lookup(prefix(name, length))[length - len(nominated) :])
        assert len(nominated) == length or name < 10
        pool.check_invariants()


def test_tenants_beyond_the_accounts_share_one_and_get_their_own_when_others_leave():
    pool, count = BlockPool(200), 2 * MAX_ACCOUNTS
    for tenant in range(1, count + 1):
        serve(pool, tenant, prefix(tenant, 1))
    assert len(pool.blocks_by_tenant) == MAX_ACCOUNTS - 1
    assert pool.blocks_by_tenant[OTHER_TENANTS] == count - (MAX_ACCOUNTS - 2)
    assert pool.forget(ForgetOrder(tenant=count)) == pool.forget(ForgetOrder(tenant=1)) == 1
    serve(pool, count - 1, prefix(0, 3), now_s=2 * IDLE_AFTER_S)
    assert pool.blocks_by_tenant[count - 1] == 3
    assert pool.forget(ForgetOrder(tenant=count - 1)) == 4
    pool.check_invariants()


def test_endless_salts_do_not_fill_the_table_and_each_block_keeps_its_owner(monkeypatch):
    monkeypatch.setattr(owners, "_MIN_OWNERS_PER_SWEEP", 4)
    pool = BlockPool(4, "lru")
    host = HostTier(pool, 8, "lru")
    for salt in range(100):
        if offload := host.begin_offload(1):
            host.end_offload(offload, copied=True)
        serve(pool, 1, prefix(salt, 1), salt=salt)
    assert len(pool.owners._numbers) <= 2 * 13
    for salt in range(100):
        order, hashes = ForgetOrder(salt=salt), prefix(salt, 1)
        for each in (pool, host.pool):
            num_held = len(each.lookup(hashes))
            assert each.forget(order) == num_held and not len(each.lookup(hashes))
    assert (pool.num_free, host.pool.num_free) == (4, 8)


@pytest.mark.parametrize("host_blocks", [0, 64])
@pytest.mark.parametrize("share", [DEFAULT_SHARE, TenantShare(cache_share=0.4)])
def test_a_tenant_within_its_share_keeps_its_hits_beside_a_flood(share, host_blocks):
    """With host memory, its prompts fit only in its shares of both tiers together."""

    def count_hits(flooder):
        driver = Driver(num_blocks=48, host_blocks=host_blocks, speculation="off")
        prompts = [tokens(65, seed) for seed in range(6 if host_blocks else 3)]
        for prompt in prompts:
            driver.generate(prompt, 1, tenant="steady", share=share)
        for seed in range(100, 110):
            driver.submit(tokens(16 * 12, seed), 2, tenant=flooder, share=flooders[flooder])
        driver.run()
        assert number_of("steady") in driver.stats.blocks_by_tenant
        answers = [driver.generate(each, 1, tenant="steady", share=share) for each in prompts]
        return sum(answer.report.num_cached_tokens for answer in answers) / (64 * len(prompts))

    flooders = {"flood": DEFAULT_SHARE, "steady": share}
    assert count_hits("flood") == 1
    assert count_hits("steady") < 0.5

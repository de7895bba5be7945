"""A tenant's rates hold over all gateways together, and past them every interface says so."""

import asyncio
import random

import httpx
import pytest

from support.http_gateway import Site
from support.scripted import ScriptedBackend
from warmfleet import Client, OverloadedError, SamplingParams
from warmfleet.controller.store.rates_table import RateTable
from warmfleet.core.errors import RateLimitedError
from warmfleet.core.options import GatewayOptions
from warmfleet.core.ownership import DEFAULT_SHARE, Owner, TenantShare
from warmfleet.gateway.access import Keyring
from warmfleet.gateway.quotas import TenantQuotas


class Store:
    """The real table behind a call that takes a turn of the loop each way, on a clock of ours."""

    def __init__(self, **limits):
        self.now_s = 0.0
        self.num_calls = 0
        self.is_up = True
        self.keyring = self.keyring_with(**limits)
        self._table = RateTable()

    @staticmethod
    def keyring_with(**limits):
        return Keyring(GatewayOptions.parse({"tenants": {"a": {"api_keys": "key", **limits}}}))

    def gateway(self):
        return TenantQuotas(self.keyring, lambda: self, lambda: self.now_s)

    async def draw(self, tenant, demands):
        self.num_calls += 1
        await asyncio.sleep(0)
        grants = self._table.draw(tenant, demands, self.now_s) if self.is_up else None
        await asyncio.sleep(0)
        return grants


async def is_admitted(gateway, num_tokens=1):
    try:
        await gateway.admit("a", num_tokens)
    except RateLimitedError:
        return False
    return True


@pytest.mark.parametrize("seed", range(4))
async def test_gateways_together_admit_what_one_bucket_would_and_never_more(seed):
    rng = random.Random(seed)
    unit = ["requests", "tokens"][seed % 2]
    rate = rng.choice([30, 240]) * (1 if unit == "requests" else 50)
    store = Store(**{f"{unit}_per_minute": rate})
    gateways = [store.gateway() for _ in range(rng.randint(2, 5))]
    spent = 0
    while store.now_s < 90:
        burst = [(rng.choice(gateways), rng.randint(1, 99)) for _ in range(rng.randint(0, 30))]
        admitted = await asyncio.gather(*(is_admitted(*each) for each in burst))
        sizes = [size for (_, size), is_in in zip(burst, admitted, strict=True) if is_in]
        spent += len(sizes) if unit == "requests" else sum(sizes)
        allowed = rate * (1 + store.now_s / 60)
        assert spent <= allowed + 1e-6
        store.now_s += rng.random()
        await rng.choice(gateways).settle()
    assert spent > 0.95 * allowed


async def test_the_store_is_asked_about_once_a_second_within_the_rate_and_not_for_a_flood():
    store = Store(requests_per_minute=6000)
    gateway = store.gateway()
    for _ in range(1000):
        store.now_s += 0.01
        assert await is_admitted(gateway)
    assert store.num_calls <= 11
    while await is_admitted(gateway):
        pass
    before = store.num_calls
    assert not any([await is_admitted(gateway) for _ in range(100)])
    assert store.num_calls == before


async def test_an_answer_leaves_a_debt_that_other_gateways_wait_for_as_long_as_they_say():
    store = Store(tokens_per_minute=600)
    first, second = store.gateway(), store.gateway()
    await first.admit("a", 100)
    first.charge("a", 700)
    await first.settle()
    with pytest.raises(RateLimitedError, match="600 tokens a minute") as caught:
        await second.admit("a", 50)
    assert caught.value.retry_after_s == pytest.approx((200 + 50) / 10)
    store.now_s += 24.9
    assert not await is_admitted(second, 50)
    store.now_s += 0.2
    assert await is_admitted(second, 50)


async def test_a_prompt_larger_than_the_bucket_runs_once_that_is_full():
    store = Store(tokens_per_minute=600)
    gateway = store.gateway()
    assert [await is_admitted(gateway, 900) for _ in range(2)] == [True, False]
    store.now_s += 90
    assert await is_admitted(gateway, 900)


async def test_a_refusal_for_one_rate_takes_nothing_from_the_other():
    store = Store(requests_per_minute=3, tokens_per_minute=100)
    sizes = [90, 50, 50, 4, 4]
    admitted = [await is_admitted(store.gateway(), size) for size in sizes]
    assert admitted == [True, False, False, True, True]


async def test_without_its_store_a_gateway_goes_on_from_the_last_level_and_waits_only_once():
    store = Store(requests_per_minute=10)
    gateway = store.gateway()
    assert all([await is_admitted(gateway) for _ in range(4)])
    store.is_up = False
    before = store.num_calls
    assert sum([await is_admitted(gateway) for _ in range(20)]) == 6
    assert store.num_calls == before + 1
    store.is_up = True
    store.now_s += 60
    await gateway.settle()
    assert sum([await is_admitted(each) for each in [gateway, store.gateway()] * 10]) == 10


async def test_a_lowered_rate_holds_at_once_but_leaves_no_debt_from_the_old_one():
    store = Store(tokens_per_minute=600_000)
    gateway = store.gateway()
    await gateway.admit("a", 600_000)
    store.keyring.take_keys_of(store.keyring_with(tokens_per_minute=60))
    assert not await is_admitted(gateway, 30)
    store.now_s += 30
    assert await is_admitted(gateway, 30)


@pytest.fixture
def site(tiny_model):
    site = Site(tiny_model, ScriptedBackend(lambda submission: [65]))
    yield site
    site.close()


CHAT = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 1, "stream": True},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/messages": {"model": "tiny", "messages": CHAT, "max_tokens": 1},
}


def post(gateway, path, key):
    headers = {"authorization": f"Bearer {key}"}
    return httpx.post(gateway.url + path, json=BODIES[path], headers=headers, timeout=60)


def test_past_its_rate_a_tenant_is_told_when_to_return_on_every_route_of_every_gateway(site):
    tenants = {
        "search": {"api-keys": ["one", "two"], "requests-per-minute": 1},
        "support": {"api-keys": ["other"]},
    }
    with site.gateway(tenants=tenants) as first, site.gateway(tenants=tenants) as second:
        site.call(site.locate_store())
        assert post(first, "/v1/completions", "one").status_code == 200
        for path in BODIES:
            refused = post(second, path, "two")
            assert refused.status_code == 429
            assert 1 <= int(refused.headers["retry-after"]) <= 60
            assert refused.json()["error"]["type"] == "rate_limit_error"
            assert post(second, path, "other").status_code == 200
        with Client(first.address, api_key="two") as client:
            with pytest.raises(OverloadedError, match="1 requests a minute") as caught:
                client.generate("Hi", SamplingParams(max_tokens=1))
            assert 0 < caught.value.retry_after_s <= 60
            assert client.tokenize("Hi")


def test_the_cache_follows_a_tenants_name_and_workers_hear_its_share(site):
    def submitted(key, **options):
        with site.gateway(**options) as gateway:
            assert post(gateway, "/v1/completions", key).status_code == 200
        return site.backend.calls[-1].submission

    old = submitted("old", tenants={"a": {"api-keys": "old", "weight": 3, "cache-share": 0.5}})
    new = submitted("new", tenants={"a": {"api-keys": "new"}})
    renamed = submitted("old", tenants={"b": {"api-keys": "old"}})
    bare = submitted("old", api_key=["old"])
    assert old.root == new.root and old.owner == Owner.of("a")
    assert len({old.root, renamed.root, bare.root}) == 3
    assert (old.share, bare.share) == (TenantShare(3, 0.5), DEFAULT_SHARE)

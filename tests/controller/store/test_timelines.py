import asyncio
import contextlib
import random
import time
from types import SimpleNamespace

import pytest

from support.timelines import ended_request
from warmfleet.cache.hashing import hash_blocks
from warmfleet.controller.store import timeline_history, timeline_table, timelines
from warmfleet.controller.store.link import StoreLink
from warmfleet.controller.store.service import StoreService
from warmfleet.controller.store.table import RecordTable
from warmfleet.controller.store.timeline_prefixes import PromptPath, path_of, shared_prefixes
from warmfleet.controller.store.timeline_table import TimelineTable
from warmfleet.core.errors import InvalidRequestError, UnavailableError
from warmfleet.core.ownership import ForgetOrder
from warmfleet.core.tasks import wait_until
from warmfleet.wire.advice import CacheAdvice, MissCause
from warmfleet.wire.channels import Credentials
from warmfleet.wire.timeline import RequestQuery, SharedPrefix

NOW = 1_000_000.0
BLOCK_SIZE = 4


@pytest.fixture
def world():
    """A table, with the time and the advice that it sees."""
    world = SimpleNamespace(now=NOW, causes=())
    world.table = TimelineTable(lambda: world.causes, lambda: world.now)
    return world


def ids(table, **query):
    return [row.request_id for row in table.find(RequestQuery(**query))]


def tenants_of(activity):
    return {each.tenant: each.traffic.requests for each in activity.tenants}


def test_a_query_picks_by_id_trace_and_tenant_and_orders_by_age_or_by_wait(world):
    world.table.add(
        [
            ended_request("b", "search", ttft_s=9, arrived_unix_s=NOW - 2),
            ended_request("c", "coder", ttft_s=1, arrived_unix_s=NOW - 1, trace_id="f00"),
            ended_request("a", "search", ttft_s=5, arrived_unix_s=NOW - 3),
        ]
    )
    assert ids(world.table) == ["c", "b", "a"]
    assert ids(world.table, slowest=True, limit=2) == ["b", "a"]
    assert ids(world.table, tenant="search") == ["b", "a"]
    assert ids(world.table, request_id="a") == ["a"]
    assert ids(world.table, request_id="f00") == ["c"]
    with pytest.raises(InvalidRequestError, match="limit"):
        RequestQuery(limit=1001)


def test_rows_and_tenants_are_bounded_and_the_sums_stay_whole(monkeypatch):
    monkeypatch.setattr(timeline_table, "MAX_TIMELINES", 3)
    monkeypatch.setattr(timeline_history, "MAX_PERIOD_TENANTS", 2)
    table = TimelineTable(clock=lambda: NOW)
    table.add(ended_request(name, name) for name in "abcde")
    assert sorted(ids(table)) == ["c", "d", "e"]
    assert tenants_of(table.activity(300, BLOCK_SIZE)) == {"(other)": 3, "a": 1, "b": 1}


def test_a_request_that_keeps_nothing_is_counted_but_not_listed(world):
    world.table.add([ended_request(keeps_nothing=True)])
    assert ids(world.table) == []
    assert world.table.activity(300, BLOCK_SIZE).periods[-1].prompt_tokens.hit_peer == 64


def test_forgetting_takes_a_scopes_rows_and_those_that_were_still_running(world):
    table = world.table
    table.add([ended_request("a", salt="ann"), ended_request("b", salt="bob")])
    table.add([ended_request("c", "coder", salt="ann")])
    world.now += 1
    assert table.forget(ForgetOrder.of("search", "ann")) == {"request_timelines": 1}
    table.add([ended_request("running", salt="ann")])
    table.add([ended_request("later", salt="ann", arrived_unix_s=NOW + 2)])
    assert sorted(ids(table)) == ["b", "c", "later"]

    assert table.forget(ForgetOrder.of("search")) == {"request_timelines": 2}
    for window_s in (300, 3600, 86400):
        assert tenants_of(table.activity(window_s, BLOCK_SIZE)) == {"(other)": 3, "coder": 1}


def test_a_window_has_only_its_own_requests_and_what_changes_cost_in_it(world):
    def lose(total):
        advice = CacheAdvice("messages[0]", "changed", 3, 90, "Move the time.")
        world.causes = (MissCause("changed", "messages[0]", 1, total, advice),)

    lose(90)
    world.table.add([ended_request(ttft_s=8)])
    world.now += 600
    assert world.table.activity(300, BLOCK_SIZE).lost_tokens == {}
    lose(100)
    world.table.add([ended_request(outcome="failed", arrived_unix_s=world.now)])
    world.now += 10

    short, long = (world.table.activity(window_s, BLOCK_SIZE) for window_s in (300, 3600))
    assert [period.requests for period in short.periods] == [0] * 57 + [1, 0, 0]
    assert short.start_unix_s + 57 * short.step_s == NOW + 600
    assert (short.periods[57].failed, short.p90_ttft_s, long.p90_ttft_s) == (1, 0.5, 8)
    assert short.lost_tokens == {"changed messages[0]": 10}
    assert long.lost_tokens == {"changed messages[0]": 100}


def prompt_path(tokens, num_cached_tokens=0):
    hashes = hash_blocks(bytes(16), tokens, BLOCK_SIZE)
    return PromptPath(path_of(hashes), "search", num_cached_tokens)


def test_prompts_that_branch_make_a_tree_with_the_hit_rate_of_each_stretch():
    system, manual = [1] * 16, [2] * 24
    prompts = [
        prompt_path(system + [7] * 9),
        prompt_path(system + manual + [8] * 9, num_cached_tokens=16),
        prompt_path(system + manual + [9] * 9, num_cached_tokens=40),
        prompt_path([3] * 40),
        prompt_path([4]),
        prompt_path([4]),
    ]
    assert shared_prefixes(prompts, BLOCK_SIZE) == (
        SharedPrefix(level=0, tenant="search", num_tokens=16, num_requests=3, hit_rate=2 / 3),
        SharedPrefix(level=1, tenant="search", num_tokens=40, num_requests=2, hit_rate=0.5),
    )


def test_a_shared_prefix_is_never_overstated_and_at_most_a_tenth_short():
    rng = random.Random(0)
    for num_blocks in [*range(1, 80), *rng.sample(range(80, 2000), 10)]:
        shared = [5] * (num_blocks * BLOCK_SIZE)
        pair = [prompt_path(shared + [end] * len(shared)) for end in (1, 2)]
        [prefix] = shared_prefixes(pair, BLOCK_SIZE)
        assert prefix.num_tokens <= len(shared) <= 1.1 * prefix.num_tokens


class Store:
    """A real store on loopback, which starts when a link looks for it."""

    def __init__(self):
        self.credentials = Credentials.create()
        self.service = None
        self.may_start = True

    async def locate(self):
        if self.service is None and self.may_start:
            self.service = StoreService(RecordTable(), self.credentials, "127.0.0.1")
            await self.service.start()
        return self.service and self.service.address

    async def stop(self):
        if self.service is not None:
            await self.service.stop()
        self.service = None


@pytest.fixture
async def linked(monkeypatch):
    """A store, and the links of two gateways to it."""
    monkeypatch.setattr(timelines, "GATHER_S", 0.01)
    store = Store()
    await store.locate()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(store.stop)
        links = [StoreLink(store.credentials, store.locate) for _ in range(2)]
        for link in links:
            stack.push_async_callback(link.close)
        yield store, *(link.timelines for link in links)


async def test_one_gateway_reads_what_another_has_sent(linked):
    store, sender, reader = linked
    sent = [ended_request(f"r{number}", arrived_unix_s=time.time()) for number in range(600)]
    for request in sent:
        sender.add(request)
    sender.add_refusal("search", is_rate_limited=True)
    assert await wait_until(lambda: ids(store.service.timelines, request_id="r599"), 30)
    assert await reader.find(RequestQuery("r7")) == (sent[7].timeline(),)
    [tenant] = (await reader.activity(300, BLOCK_SIZE)).tenants
    assert (tenant.traffic.requests, tenant.traffic.rate_limited) == (600, 1)


async def test_requests_wait_for_a_store_that_is_away_and_can_be_forgotten_meanwhile(
    linked, monkeypatch
):
    store, link, _ = linked
    await link.find(RequestQuery())
    store.may_start = False
    await store.stop()
    with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="store"):
        patch.setattr(timelines, "CALL_TIMEOUT_S", 0.1)
        await link.find(RequestQuery())
    link.add(ended_request("kept"))
    link.add(ended_request("gone", "coder"))
    await asyncio.sleep(0.05)
    assert link.forget(ForgetOrder.of("coder")) == {"request_timelines": 1}
    store.may_start = True
    assert [each.request_id for each in await link.find(RequestQuery())] == ["kept"]


async def test_the_first_request_after_the_store_was_replaced_is_not_lost(linked):
    store, link, _ = linked
    await link.find(RequestQuery())
    await store.stop()
    link.add(ended_request("first"))
    assert [each.request_id for each in await link.find(RequestQuery())] == ["first"]

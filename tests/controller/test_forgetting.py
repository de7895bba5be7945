"""An order to forget reaches every process of a fleet, also one that is down or restarts."""

import asyncio
import random

import pytest

from support.fake_cluster import FakeCluster
from support.key_values import DictKeyValues
from support.pin_holders import submission, until
from warmfleet.controller.store.link import StoreLink
from warmfleet.controller.store.service import StoreService
from warmfleet.controller.store.table import RecordTable
from warmfleet.controller.supervisor import forgetting
from warmfleet.controller.supervisor import supervisor as supervisor_module
from warmfleet.controller.supervisor.plan import Addresses, Forgotten
from warmfleet.core.errors import UnavailableError
from warmfleet.core.ownership import ForgetOrder, Owner, PastForget
from warmfleet.wire.channels import Credentials

GATEWAY = Addresses("grpc", "http", "node")
ALICE = ForgetOrder.of("alice")


@pytest.fixture
async def cluster(monkeypatch):
    monkeypatch.setattr(supervisor_module, "RECONCILE_S", 0.01)
    monkeypatch.setattr(supervisor_module, "GATEWAY_SILENCE_S", 600)
    cluster = FakeCluster()
    yield cluster
    await cluster.crash()


async def test_workers_forget_only_after_every_gateway_and_the_store_comes_last(cluster):
    supervisor = await cluster.start()
    before = await cluster.whole()
    attending = asyncio.create_task(supervisor.attend(GATEWAY, before.news))
    await asyncio.sleep(0)
    asked = asyncio.create_task(supervisor.forget(ALICE))
    assert (await attending).last_forget == 1
    assert [past.order for past in await supervisor.forgets_after(0)] == [ALICE]
    await supervisor.attend(GATEWAY, forgotten=Forgotten(0, {"requests": 9}))  # an old answer
    await asyncio.sleep(0.1)
    assert not cluster.forgotten
    await supervisor.attend(GATEWAY, forgotten=Forgotten(1, {"requests": 2}))
    counts = {"requests": 2, "pinned_prompts": 0, "device_blocks": 10, "stored_responses": 1}
    assert await asked == counts
    assert cluster.forgotten == ["worker"] * 4 + ["store"]


async def test_a_worker_that_was_down_gets_the_order_even_from_a_later_supervisor(cluster):
    supervisor = await cluster.start()
    await cluster.whole()
    cluster.has_room.clear()
    cluster.ranks[1][0].dead.set()
    await cluster.view_when(lambda view: view.status.workers[1].state == "pending")
    assert (await supervisor.forget(ALICE))["device_blocks"] == 5
    await cluster.crash()
    cluster.has_room.set()
    await cluster.start()
    assert (await cluster.whole()).last_forget == 1
    assert [ranks[0].past_orders for ranks in cluster.ranks.values()] == [[ALICE], [ALICE]]


async def test_with_no_worker_up_the_caller_hears_that_files_are_left(cluster, tmp_path):
    cluster.has_room.clear()
    supervisor = await cluster.start(disk_cache_dir=tmp_path)
    with pytest.raises(UnavailableError, match="files on disk"):
        await supervisor.forget(ALICE)
    assert cluster.forgotten == ["store"]


async def test_a_pin_loses_only_the_prompts_of_the_forgotten_salt(cluster):
    supervisor = await cluster.start(workers=1)
    spec = (await cluster.whole()).spec
    secret, other = [1_000_001] * 40, [7] * 40
    mixed = [submission(spec, secret, "alice", "gone"), submission(spec, other, "alice", "stays")]
    pin = await supervisor.pin("alice", mixed, ())
    await supervisor.pin("bob", [submission(spec, other, "bob", "gone")], ())
    assert cluster.stored.holds(mixed[0].prompt.tobytes())

    counts = await supervisor.forget(ForgetOrder.of("alice", "gone"))
    assert counts["pinned_prompts"] == 1
    assert not cluster.stored.holds(mixed[0].prompt.tobytes())
    pins = await supervisor.pins(None)
    assert [(each.tenant, each.num_warm_prompts) for each in pins] == [("alice", 1), ("bob", 1)]
    assert pins[0].id == pin.id
    await until(lambda: mixed[0].root not in cluster.ranks[0][0].roots())
    assert (await supervisor.pin("alice", mixed, ())).num_warm_prompts == 2

    assert (await supervisor.forget(ALICE))["pinned_prompts"] == 2
    assert [each.tenant for each in await supervisor.pins(None)] == ["bob"]


@pytest.mark.parametrize("seed", range(5))
def test_the_bounded_list_still_covers_every_order_that_was_ever_given(monkeypatch, seed):
    monkeypatch.setattr(forgetting, "MAX_PAST_FORGETS", 6)
    rng = random.Random(seed)
    owners = [Owner(tenant, salt) for tenant in range(8) for salt in range(5)]
    past, last_forgotten = (), {}
    for number in range(1, 100):
        order = ForgetOrder(rng.choice([None, *range(8)]), rng.choice([None, *range(5)]))
        past = forgetting.remember(past, PastForget(number, order, at_unix_s=number))
        last_forgotten |= {owner: number for owner in owners if order.covers(owner)}
        assert len(past) <= 6 and past[-1].order == order
        for owner, time_s in last_forgotten.items():
            assert any(each.order.covers(owner) and each.at_unix_s >= time_s for each in past)


def test_one_tenants_many_orders_never_widen_to_another_tenant(monkeypatch):
    monkeypatch.setattr(forgetting, "MAX_PAST_FORGETS", 4)
    past = (PastForget(0, ForgetOrder(2, 0), 0),)
    for salt in range(1, 50):
        past = forgetting.remember(past, PastForget(salt, ForgetOrder(1, salt), salt))
    assert not any(each.order.covers(Owner(2, 1)) for each in past)


async def test_the_store_forgets_by_salt_in_its_archive_too_and_takes_no_late_record():
    stored, credentials = DictKeyValues(), Credentials.create()

    async def start_store():
        service = StoreService(RecordTable(), credentials, "127.0.0.1", stored.archive())
        await service.start()
        return service

    async def locate():
        return store.address

    store, link = await start_store(), StoreLink(credentials, locate)
    await link.put("alice", "1", [b"common", b"secret"], "gone")
    await link.put("alice", "2", [b"common"], "stays")
    await link.put("bob", "3", [b"common"], "gone")
    await store.stop()
    store = await start_store()  # The archive has to know each record's salt.

    order = ForgetOrder.of("alice", "gone")
    link.forget(order)
    assert (await store.forget(order))["stored_responses"] == 1
    assert not await link.put("alice", "late", [b"secret"], "gone", begun_s=0)
    assert not stored.holds(b"secret")
    assert await link.put("alice", "new", [b"later"], "gone")
    assert await link.get("alice", "2") == await link.get("bob", "3") == [b"common"]
    await link.close()
    await store.stop()

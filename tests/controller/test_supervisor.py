"""The supervisor's decisions, with actors that fail on demand and no Ray cluster."""

import asyncio

import numpy as np
import pytest

from support.fake_cluster import MODEL_FILES, FakeCluster
from support.pin_holders import submission, until
from warmfleet.cache.scales import SCALES
from warmfleet.controller.supervisor import supervisor as supervisor_module
from warmfleet.controller.supervisor.monitor import MAX_BACKOFF_S, backoff_s
from warmfleet.controller.supervisor.plan import Addresses
from warmfleet.controller.supervisor.reconcile import ReconcileLoop
from warmfleet.core.errors import InvalidRequestError, ModelError, UnavailableError
from warmfleet.models.lora import Adapter, Factors, pack_adapter
from warmfleet.wire.lora import AdapterInfo
from warmfleet.wire.placement import Member
from warmfleet.wire.reports import WorkerStats

GATEWAY = Addresses("grpc", "http", "node")
ONES = np.ones((1, 8), np.float32)
PACKED = pack_adapter(Adapter("1", {"module": Factors(ONES, ONES.T, 1.0)}))


@pytest.fixture
async def cluster(monkeypatch):
    monkeypatch.setattr(supervisor_module, "RECONCILE_S", 0.01)
    monkeypatch.setattr(supervisor_module, "GATEWAY_SILENCE_S", 600)
    cluster = FakeCluster()
    yield cluster
    await cluster.crash()


def states(view):
    return {worker.id: worker.state for worker in view.status.workers}


def models(cluster):
    return [ranks[0].model for ranks in cluster.ranks.values()]


async def test_a_fleet_waits_for_room_and_says_what_it_lacks(cluster):
    cluster.has_room.clear()
    supervisor = await cluster.start(tensor_parallel_size=2)
    view = await supervisor.view()
    assert states(view) == {0: "pending", 1: "pending"} and view.controller_address is None
    assert view.status.workers[0].detail == "waiting for 2 GPU (the cluster has 0 free)"
    cluster.has_room.set()
    view = await cluster.whole()
    assert view.startup_failure is None
    assert cluster.controller.served_with == (view.spec.block_size, view.spec.groups)
    assert cluster.ranks[0][0].num_neighbours == [4, 4]


@pytest.mark.parametrize(
    ("fault", "words"),
    [({"folders": {}}, "base is gone"), ({"version": "0.0"}, "has warmfleet 0.0, not")],
)
async def test_the_first_failure_of_a_start_is_kept_for_the_command(cluster, fault, words):
    vars(cluster).update(fault)
    await cluster.start(workers=1)
    view = await cluster.view_when(lambda view: view.startup_failure)
    assert view.startup_failure.startswith("Worker 0") and words in view.startup_failure


@pytest.mark.parametrize("cause", ["its process died", "it was silent for 1 s", "a stuck step"])
async def test_one_failed_rank_restarts_its_whole_worker_and_no_other(cluster, cause):
    await cluster.start(tensor_parallel_size=2, hang_timeout=1 if "silent" in cause else 600)
    before = await cluster.whole()
    old = cluster.ranks[1]
    if "died" in cause:
        old[1].dead.set()
    elif "silent" in cause:
        old[1].awake.clear()
    else:
        old[1].problem = cause
    view = await cluster.whole(restarts=[0, 1])
    assert not set(old) & set(cluster.living())
    assert view.status.workers[1].detail == cause and view.startup_failure is None
    assert view.status.workers[1].epoch > max(worker.epoch for worker in before.status.workers)


async def test_workers_that_share_experts_hear_of_a_loss_and_of_when_all_are_up(cluster):
    await cluster.start(enable_expert_parallel=True)
    await cluster.whole()
    (survivor,) = cluster.ranks[0]
    await until(lambda: survivor.meeting.is_whole)
    cluster.has_room.clear()
    cluster.ranks[1][0].dead.set()
    await until(lambda: survivor.meeting.num_lost == 1)
    assert not survivor.meeting.is_whole
    cluster.has_room.set()
    await until(lambda: survivor.meeting.is_whole and cluster.ranks[1][0].meeting.is_whole)


async def test_a_replacement_brings_its_experts_to_a_step_that_holds_up_an_adapter(cluster):
    supervisor = await cluster.start(enable_expert_parallel=True, enable_lora=True)
    await cluster.whole()
    cluster.has_room.clear()
    (lost,) = cluster.ranks[1]
    lost.dead.set()
    await until(lambda: cluster.ranks[1] != [lost])
    (replacement,) = cluster.ranks[1]
    is_asked = asyncio.Event()

    async def add_after_the_step(packed):
        is_asked.set()
        await until(lambda: replacement.meeting)

    cluster.ranks[0][0].add_adapter = add_after_the_step
    adding = asyncio.ensure_future(supervisor.add_adapter(AdapterInfo("sql", "1"), PACKED, False))
    await is_asked.wait()
    cluster.has_room.set()
    await adding
    await cluster.whole(restarts=[0, 1])
    assert replacement.adapters_when_listed == {PACKED}


async def test_a_worker_that_finds_other_weights_in_the_folder_cannot_join(cluster):
    await cluster.start()
    await cluster.whole()
    cluster.folders["base"] = "overwritten"
    cluster.ranks[1][0].dead.set()
    view = await cluster.view_when(
        lambda view: states(view)[1] == "restarting" and view.status.workers[1].restarts > 1
    )
    assert "does not match the fleet" in view.status.workers[1].detail


def test_the_back_off_begins_with_the_second_failure_and_doubles_up_to_a_bound():
    assert [backoff_s(count) for count in (1, 2, 3, 4, 10**6)] == [0, 0.5, 1, 2, MAX_BACKOFF_S]


async def test_workers_and_gateways_hear_of_a_new_controller(cluster):
    supervisor = await cluster.start()
    before = await cluster.whole()
    attending = asyncio.create_task(supervisor.attend(GATEWAY, before.news))
    await asyncio.sleep(0)
    assert not attending.done()
    cluster.controller.dead.set()
    assert (await attending).controller_address != before.controller_address
    view = await cluster.whole(restarts=[0, 0])
    assert view.status.controller.restarts == 1 and view.gateways == (GATEWAY,)


async def test_the_store_starts_when_it_is_first_asked_for_and_is_replaced(cluster):
    supervisor = await cluster.start()
    await cluster.whole()
    assert len(cluster.living()) == 3 and await supervisor.locate_store() is None
    for count in 4, 5:
        await until(lambda count=count: len(cluster.actors) == count)
        while await supervisor.locate_store() != f"address-{cluster.store.pid}":
            await asyncio.sleep(0.005)
        assert cluster.store.served_with == (cluster.stored.archive().id,)
        cluster.store.dead.set()


async def test_the_cheapest_worker_drains_and_is_replaced_only_once_it_has_gone(cluster):
    supervisor = await cluster.start(workers=3)
    await cluster.whole()
    cluster.cheapest_first = [1, 0, 2]
    (leaver,) = cluster.ranks[1]
    leaver.drained.clear()
    await supervisor.scale(2)
    await supervisor.scale(3)
    await asyncio.sleep(0.05)
    assert states(await supervisor.view()) == {0: "ready", 1: "draining", 2: "ready"}
    assert leaver in cluster.living()
    leaver.drained.set()
    assert list(states(await cluster.whole())) == [0, 1, 2]
    assert leaver not in cluster.living()


async def test_a_size_that_cannot_be_had_or_stored_changes_nothing(cluster):
    supervisor = await cluster.start(max_gpus=3)
    await cluster.whole()
    for size, words in (0, "must be from 1"), (4, "needs 4 GPUs"):
        with pytest.raises(InvalidRequestError, match=words):
            await supervisor.scale(size)
    cluster.stored.changes_left = 0
    with pytest.raises(UnavailableError):
        await supervisor.scale(3)
    assert len((await cluster.whole()).status.workers) == 2


async def test_load_adds_a_worker_and_calm_removes_it(cluster):
    cluster.no_hits = (0,) * len(SCALES)
    member = Member(0, 1, "")
    cluster.load = {member: WorkerStats(num_waiting=10_000, free_blocks=10)}
    await cluster.start(workers=1, max_workers=2, scale_down_delay=1)
    await cluster.view_when(lambda view: states(view) == {0: "ready", 1: "ready"})
    cluster.load = {member: WorkerStats(free_blocks=10)}
    await cluster.view_when(lambda view: states(view) == {0: "ready"})


async def test_an_update_waits_for_a_gateway_and_replaces_a_worker_that_cannot_swap(cluster):
    supervisor = await cluster.start()
    await cluster.whole()
    await cluster.has_stored_model_files()
    await supervisor.attend(GATEWAY)
    cluster.ranks[1][0].can_swap = False
    updating = asyncio.create_task(supervisor.update_weights("next", None))
    view = await cluster.view_when(lambda view: view.hold)
    assert models(cluster) == ["base", "base"]
    await supervisor.attend(GATEWAY, drained=view.hold)
    assert (await updating).weights_version == "1-next"
    assert not (await cluster.whole(restarts=[0, 1])).hold
    assert models(cluster) == ["next", "next"]
    assert cluster.ranks[1][0].model_files == MODEL_FILES


async def test_an_update_that_is_called_off_frees_what_was_staged(cluster):
    supervisor = await cluster.start()
    await cluster.whole()
    cluster.stored.changes_left = 0
    with pytest.raises(UnavailableError):
        await supervisor.update_weights("next", None)
    await cluster.whole(restarts=[0, 0])
    assert [(rank.model, rank.staged) for (rank,) in cluster.ranks.values()] == [("base", None)] * 2


async def test_an_update_rescues_a_fleet_whose_weights_were_deleted(cluster):
    supervisor = await cluster.start()
    await cluster.whole()
    del cluster.folders["base"]
    for (rank,) in cluster.ranks.values():
        rank.dead.set()
    await cluster.view_when(lambda view: all("is gone" in w.detail for w in view.status.workers))
    with pytest.raises(ModelError, match="damaged is gone"):
        await supervisor.update_weights("damaged", None)
    assert (await supervisor.update_weights("next", None)).weights_version == "1-next"
    await cluster.whole()
    assert models(cluster) == ["next", "next"]


async def test_a_worker_that_does_not_answer_about_pins_delays_no_other_work(cluster):
    supervisor = await cluster.start()
    view = await cluster.whole()
    await supervisor.pin("", [submission(view.spec, range(40))], [""])
    (holder,) = cluster.ranks[0]
    holder.between_steps.clear()
    num_checks = holder.num_checks
    await until(lambda: holder.num_checks > num_checks)
    cluster.ranks[1][0].dead.set()
    await cluster.whole(restarts=[0, 1])
    await supervisor.scale(1)
    await supervisor.scale(2)
    await cluster.whole(restarts=[0, 0])
    assert holder.num_checks == num_checks + 1  # That one check has been open all along.


async def test_a_restarted_supervisor_brings_back_size_weights_adapters_and_pins(cluster):
    old = await cluster.start(workers=1, enable_lora=True)
    await cluster.whole()
    await cluster.has_stored_model_files()
    await old.scale(3)
    await cluster.whole()
    spec = await old.update_weights("next", None)
    await old.add_adapter(AdapterInfo("sql", "1"), PACKED, False)
    prompt = submission(spec, range(40), "tenant", adapter="1")
    pin = await old.pin("tenant", [prompt], ["sql"])
    await cluster.crash()
    del cluster.folders["base"]

    new = await cluster.start(workers=1, enable_lora=True)
    assert (await new.describe())[1] == (await old.describe())[1]
    assert (await new.view()).adapters == (AdapterInfo("sql", "1"),)
    assert (await cluster.whole()).spec == spec
    leaders = [rank for (rank,) in cluster.ranks.values()]
    assert [
        (rank.model, rank.num_updates, rank.model_files, rank.adapters_when_listed)
        for rank in leaders
    ] == [("next", 1, MODEL_FILES, {PACKED})] * 3
    await until(lambda: any(rank.roots() == {prompt.root} for rank in leaders))
    # The worker holds it a moment before the supervisor has heard so.
    await until(lambda: new._pins.pins("tenant") == (pin,))
    assert await new.pins("tenant") == (pin,)
    await new.remove_adapter("sql")
    assert await new.pins("tenant") == ()


async def test_a_stop_waits_for_gateways_refuses_changes_and_leaves_nothing(cluster, tmp_path):
    supervisor = await cluster.start(disk_cache_dir=tmp_path)
    await cluster.whole()
    await supervisor.attend(GATEWAY)
    stopping = asyncio.create_task(supervisor.stop())
    await cluster.view_when(lambda view: view.stopping)
    for change in supervisor.scale(3), supervisor.update_weights("next", None):
        with pytest.raises(UnavailableError, match="stopping"):
            await change
    assert len(cluster.living()) == 3 and cluster.stored.entries
    await supervisor.leave(GATEWAY)
    await stopping
    assert all(rank.has_flushed for (rank,) in cluster.ranks.values())
    assert not cluster.living() and not cluster.stored.entries


async def test_a_duty_that_fails_runs_again_and_one_that_hangs_is_not_started_twice():
    calls = []

    async def fail():
        calls.append("fail")
        raise UnavailableError("Not now.")

    async def hang():
        calls.append("hang")
        await asyncio.Future()

    loop = ReconcileLoop(each_pass=lambda: None)
    loop.add_duty(hang, 0.001)
    loop.add_duty(fail, 0.001)
    running = asyncio.create_task(loop.run())
    await until(lambda: calls.count("fail") >= 3)
    running.cancel()
    await asyncio.wait([running])
    assert calls.count("hang") == 1

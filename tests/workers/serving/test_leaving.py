"""What a worker leaves to its peers and to the disk, over real sockets."""

import asyncio
import dataclasses
import time

import pytest

from support.engines import Driver, make_submission
from support.fake_runner import expected_tokens
from support.wired import Wired, prompt_of, submission_of, submit_to, until
from warmfleet.core.ownership import ForgetOrder, Owner
from warmfleet.core.spec import (
    FULL_ONLY,
    CacheGroups,
    FullAttentionGroup,
    RecurrentGroup,
    WindowGroup,
)
from warmfleet.wire.generation import Keep, Sampling
from warmfleet.workers.kv import saver
from warmfleet.workers.kv.disk import RankDisk
from warmfleet.workers.serving import peers, server
from warmfleet.workers.serving.service import WorkerService

FOUR = Sampling(max_tokens=4)
PROMPTS = [prompt_of(16 * 6 + 1, seed) for seed in range(4)]


@pytest.fixture(autouse=True)
def short_notice(monkeypatch):
    monkeypatch.setattr(server, "DRAIN_NOTICE_S", 0.05)


async def run_on(fleet, slot, prompt):
    heard = await submit_to(fleet.router, slot, submission_of(fleet.spec, prompt, FOUR))
    assert heard.tokens == [expected_tokens(prompt, FOUR)]
    return heard.report


async def retire(fleet, slot):
    await fleet.workers[slot].drain()
    await fleet.stop_worker(slot)


def test_a_legacy_has_reused_and_kept_prefixes_first_then_the_newest_and_is_bounded(monkeypatch):
    monkeypatch.setattr(saver, "MAX_PREFIXES", 4)
    driver = Driver()
    submissions = [make_submission(driver.spec, prompt) for prompt in PROMPTS]
    driver.generate(prompt_of(50, 9))
    driver.generate(PROMPTS[0])
    driver.send(submissions[0])
    driver.send(dataclasses.replace(submissions[1], keep=Keep(1, seconds=60)))
    for submission in submissions[2:]:
        driver.run()
        driver.send(submission)
    driver.run()
    order = [each.hashes.tolist() for each in submissions]
    first, second, *rest = [
        order.index(each.hashes.tolist()) for each in driver.engine.list_handover_prefixes()
    ]
    assert ({first, second}, rest) == ({0, 1}, [3, 2])
    driver.engine.reset_cache()
    assert not driver.engine.list_handover_prefixes()


@pytest.mark.parametrize(
    "groups",
    [
        FULL_ONLY,
        CacheGroups.of(FullAttentionGroup(), WindowGroup(40, 2)),
        CacheGroups.of(WindowGroup(40, 1)),
        CacheGroups.of(FullAttentionGroup(), RecurrentGroup(3)),
    ],
)
async def test_a_leavers_prefixes_are_local_hits_on_the_workers_that_stay(groups):
    async with Wired(workers=3, runner={"groups": groups}) as fleet:
        for prompt in PROMPTS:
            await run_on(fleet, 0, prompt)
        await fleet.settle()
        await retire(fleet, 0)
        await fleet.settle()
        stats = await fleet.stats()
        assert all(each.adopted_blocks and not each.computed_prompt_tokens for each in stats)
        for prompt in PROMPTS:
            heard = await fleet.submit(prompt)
            assert heard.tokens == [expected_tokens(prompt, FOUR)]
            assert heard.report.hit_local == 96


async def test_a_handed_over_prefix_keeps_its_owner():
    async with Wired() as fleet:
        owner = Owner.of("alice", "pepper")
        await submit_to(fleet.router, 0, submission_of(fleet.spec, PROMPTS[0], FOUR, owner=owner))
        await fleet.settle()
        await retire(fleet, 0)
        counts = await fleet.workers[1].forget(ForgetOrder.of("alice", "pepper"), time.time())
        assert counts["device_blocks"] == 6


async def test_what_only_the_leavers_host_memory_has_is_handed_over_too():
    async with Wired(runner={"num_blocks": 16}, host_cache_gb=1e-4) as fleet:
        for prompt in (PROMPTS[0], PROMPTS[0], prompt_of(250, 9)):
            await run_on(fleet, 0, prompt)
        await fleet.settle()
        await retire(fleet, 0)
        assert (await run_on(fleet, 1, PROMPTS[0])).hit_local == 96


@pytest.mark.parametrize("fault", ["the heir hangs", "the controller is gone"])
async def test_a_worker_leaves_even_if_it_cannot_hand_over(monkeypatch, fault):
    async def hang(self, request, context):
        await asyncio.Event().wait()

    monkeypatch.setattr(peers, "FAREWELL_S", 0.2)
    monkeypatch.setattr(server, "FAREWELL_S", 0.2)
    monkeypatch.setattr(WorkerService, "Adopt", hang)
    async with Wired() as fleet:
        await run_on(fleet, 0, PROMPTS[0])
        await fleet.settle()
        if fault == "the controller is gone":
            await fleet.controller.stop()
        await asyncio.wait_for(retire(fleet, 0), 30)
        assert (await run_on(fleet, 1, PROMPTS[0])).num_cached_tokens == 0


async def test_the_last_worker_waits_for_a_slow_disk_and_the_next_fleet_is_warm(
    tmp_path, monkeypatch
):
    write = RankDisk._write
    monkeypatch.setattr(RankDisk, "_write", lambda *given: time.sleep(0.2) or write(*given))
    for num_read in (0, 96):
        async with Wired(workers=1, disk_cache_dir=tmp_path) as fleet:
            reports = [await run_on(fleet, 0, prompt) for prompt in PROMPTS]
            assert [report.hit_disk for report in reports] == [num_read] * 4
            await retire(fleet, 0)


async def test_workers_share_the_disk_and_a_reset_of_the_fleet_empties_it(tmp_path):
    async with Wired(disk_cache_dir=tmp_path) as fleet:
        await run_on(fleet, 0, PROMPTS[0])
        await until(lambda: list(tmp_path.glob("*/*.kv")))
        assert (await run_on(fleet, 1, PROMPTS[0])).hit_disk == 96
        await run_on(fleet, 1, PROMPTS[1])
        await fleet.router.reset_cache()
        assert not list(tmp_path.glob("*/*"))
        assert (await run_on(fleet, 0, PROMPTS[1])).num_cached_tokens == 0

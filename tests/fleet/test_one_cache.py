"""Workers, controller and gateway over real sockets act as one cache."""

import asyncio
import time

import pytest

from support.fake_runner import expected_tokens
from support.wired import Wired, prompt_of, until
from warmfleet.core.errors import InvalidRequestError
from warmfleet.core.spec import CacheGroups, FullAttentionGroup, RecurrentGroup, WindowGroup
from warmfleet.wire.generation import Sampling
from warmfleet.workers.serving import reporter

FOUR = Sampling(max_tokens=4)
SLOW = {"before_run": lambda plan: time.sleep(len(plan.token_ids) / 4000)}


@pytest.mark.parametrize("tls", [False, True])
async def test_the_second_request_with_a_prefix_lands_where_it_is_cached(tls):
    async with Wired(workers=3, internal_tls=tls) as fleet:
        prefixes = [prompt_of(160, seed) for seed in range(3)]
        await asyncio.gather(*(fleet.submit([*prefix, 1]) for prefix in prefixes))
        for prefix in reversed(prefixes):
            heard = await fleet.submit([*prefix, 2, 3])
            assert heard.tokens == [expected_tokens([*prefix, 2, 3], FOUR)]
            assert (heard.report.hit_local, heard.report.miss_tail) == (160, 2)


async def test_a_cold_burst_computes_its_prefix_once_in_the_whole_fleet():
    async with Wired(runner=SLOW) as fleet:
        prompts = [prompt_of(1024) + prompt_of(8, seed + 1) for seed in range(32)]
        answers = await asyncio.gather(*(fleet.submit(prompt) for prompt in prompts))
        assert [a.tokens[0] for a in answers] == [expected_tokens(p, FOUR) for p in prompts]
        assert sum(stats.computed_prompt_tokens for stats in await fleet.stats()) == 1024 + 32 * 8
        assert sum(a.report.num_cached_tokens for a in answers) == 31 * 1024


async def test_a_new_worker_warms_up_by_pulling():
    async with Wired(workers=1, runner=SLOW) as fleet:
        await fleet.submit([*prompt_of(1024), 1])
        await fleet.start_worker(1)
        await until(lambda: fleet.router.num_usable_workers == 2)
        prompts = [prompt_of(1024) + prompt_of(200, seed + 1) for seed in range(8)]
        answers = await asyncio.gather(*(fleet.submit(prompt) for prompt in prompts))
        assert [a.tokens[0] for a in answers] == [expected_tokens(p, FOUR) for p in prompts]
        assert all(a.report.num_cached_tokens == 1024 for a in answers)
        assert (await fleet.stats())[1].pulled_blocks == 64
        await fleet.settle()


@pytest.mark.parametrize(
    "groups",
    [
        CacheGroups.of(FullAttentionGroup(), WindowGroup(40, 2)),
        CacheGroups.of(FullAttentionGroup(), RecurrentGroup(3)),
    ],
)
async def test_a_window_or_a_state_is_found_and_pulled_with_its_prefix(groups):
    async with Wired(workers=1, runner=SLOW | {"groups": groups, "num_blocks": 512}) as fleet:
        prompts = [prompt_of(1024) + prompt_of(200, seed + 1) for seed in range(10)]
        for prompt in prompts[:2]:
            await fleet.submit(prompt)
        await fleet.start_worker(1)
        await until(lambda: fleet.router.num_usable_workers == 2)
        await fleet.settle()
        answers = await asyncio.gather(*(fleet.submit(prompt) for prompt in prompts[2:]))
        assert [a.tokens[0] for a in answers] == [expected_tokens(p, FOUR) for p in prompts[2:]]
        assert all(a.report.num_cached_tokens == 1024 for a in answers)
        assert (await fleet.stats())[1].pulled_blocks == 64 + groups.span(16) * groups.tail_width


async def test_the_cache_blind_baseline_reports_what_was_elsewhere_and_pulls_nothing():
    async with Wired(routing="round-robin") as fleet:
        await fleet.submit(prompt_of(65))
        await fleet.settle()
        assert (await fleet.submit(prompt_of(65))).report.miss_elsewhere == 64
        assert [stats.pulls for stats in await fleet.stats()] == [0, 0]


async def test_nothing_is_reused_across_salts_from_any_worker():
    async with Wired(host_cache_gb=0.001) as fleet:
        await fleet.submit(prompt_of(257), salt="a")
        answers = await asyncio.gather(*(fleet.submit(prompt_of(257), salt=s) for s in "bcd"))
        assert [answer.report.miss_new for answer in answers] == [256] * 3


async def test_a_reset_empties_every_tier_and_the_index_without_traffic():
    async with Wired(runner={"num_blocks": 24}, host_cache_gb=0.001) as fleet:
        for seed in range(12):
            await fleet.submit(prompt_of(129, seed))
        assert sum(stats.host_cached_blocks for stats in await fleet.stats()) > 0
        await fleet.router.reset_cache()
        assert (await fleet.router.read_index()).index.entries == 0
        assert [(s.cached_blocks, s.host_cached_blocks) for s in await fleet.stats()] == [
            (0, 0)
        ] * 2
        assert (await fleet.submit(prompt_of(129, 11))).report.miss_new == 128


async def test_a_worker_that_restarts_empty_has_no_entries_when_it_gets_requests():
    async with Wired(workers=1) as fleet:
        await fleet.submit(prompt_of(65))
        await fleet.stop_worker(0)
        await fleet.start_worker(0)
        await until(lambda: [member.epoch for member in fleet.state.members()] == [2])
        assert fleet.state.index_stats().entries == 0
        assert (await fleet.submit(prompt_of(65))).report.num_cached_tokens == 0


async def test_a_digest_finds_drift_mends_it_and_counts_it(monkeypatch):
    monkeypatch.setattr(reporter, "DIGEST_INTERVAL_S", 0.1)
    async with Wired(workers=1) as fleet:
        await fleet.submit(prompt_of(65))
        await until(lambda: fleet.state.index_stats().entries == 4)
        assert fleet.state.index_stats().drift_repairs == 0
        fleet.state.index.drop(0)
        await until(lambda: fleet.state.index_stats().entries == 4)
        assert fleet.state.index_stats().drift_repairs == 1


async def test_heavy_eviction_needs_no_repair_of_the_index(monkeypatch):
    monkeypatch.setattr(reporter, "DIGEST_INTERVAL_S", 0.03)
    async with Wired(runner={"num_blocks": 32}, host_cache_gb=0.00001) as fleet:
        for batch in range(10):
            prompts = [prompt_of(64, i % 7) + prompt_of(40, batch * 10 + i) for i in range(10)]
            await asyncio.gather(*(fleet.submit(prompt) for prompt in prompts))
        await fleet.settle()
        stats = fleet.state.index_stats()
        assert stats.events > 200
        assert (stats.gap_repairs, stats.drift_repairs) == (0, 0)


async def test_two_gateways_each_get_only_their_own_tokens():
    async with Wired(workers=1, runner=SLOW) as fleet:
        routers = [fleet.router, await fleet.add_router()]
        prompts = [prompt_of(20, seed) for seed in range(8)]
        answers = await asyncio.gather(
            *(
                fleet.submit(prompt, router=routers[i % 2], max_tokens=30, logprobs=i % 3 or None)
                for i, prompt in enumerate(prompts)
            )
        )
        thirty = Sampling(max_tokens=30)
        assert [a.tokens[0] for a in answers] == [expected_tokens(p, thirty) for p in prompts]


async def test_a_prompt_too_large_for_the_pool_is_refused_and_not_retried():
    async with Wired(runner={"num_blocks": 8}) as fleet:
        large, small = fleet.submit(prompt_of(500)), fleet.submit(prompt_of(20))
        with pytest.raises(InvalidRequestError, match=r"prompt: .*500.*128"):
            await large
        assert (await small).tokens == [expected_tokens(prompt_of(20), FOUR)]


@pytest.mark.parametrize("how", ["cancel", "disconnect"])
async def test_a_caller_that_goes_away_frees_every_block(how):
    async with Wired(runner={"before_run": lambda plan: time.sleep(0.05)}) as fleet:
        heard = fleet.submit(prompt_of(100), n=2, max_tokens=3000)
        await until(lambda: heard.tokens[1])
        if how == "cancel":
            heard.ticket.cancel()
        else:
            await fleet.router.close()
            assert heard.done.exception()
        await fleet.settle()
        assert sum(len(runner.step_sizes) for runner in fleet.runners.values()) < 1000

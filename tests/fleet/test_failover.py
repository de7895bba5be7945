"""Requests outlive workers and controllers, over real sockets."""

import asyncio
import time

import pytest

from support.fake_runner import expected_tokens
from support.wired import Wired, prompt_of, until
from warmfleet.core.errors import RunnerBrokenError, UnavailableError
from warmfleet.wire.generation import Sampling

PACED = {"before_run": lambda plan: time.sleep(0.01)}
SAMPLED = {
    "max_tokens": 60,
    "temperature": 0.8,
    "seed": 2**64 - 1,
    "frequency_penalty": 0.5,
    "repetition_penalty": 1.2,
    "logit_bias": ((3, 1.5),),
    "min_tokens": 50,
    "stop_token_ids": (3,),
}


def break_down(plan):
    raise RunnerBrokenError("The device is gone.")


def expected(prompt, n=1):
    return [expected_tokens(prompt, Sampling(**SAMPLED), choice) for choice in range(n)]


async def test_streams_of_a_lost_worker_go_on_with_the_same_tokens():
    async with Wired(runner=PACED) as fleet:
        prompts = [prompt_of(40, seed) for seed in range(6)]
        answers = [fleet.submit(prompt, n=2, **SAMPLED) for prompt in prompts]
        await until(lambda: all(len(answer.tokens[1]) > 3 for answer in answers))
        assert (await fleet.stats())[0].num_running > 0
        await fleet.stop_worker(0)
        for prompt, answer in zip(prompts, answers, strict=True):
            assert (await answer).tokens == expected(prompt, 2)
            assert answer.report.miss_new + answer.report.miss_tail == 40
        await fleet.settle()


async def test_with_a_single_worker_requests_wait_for_its_restart():
    async with Wired(workers=1, runner=PACED) as fleet:
        running = fleet.submit(prompt_of(40), **SAMPLED)
        await until(lambda: running.tokens[0])
        await fleet.stop_worker(0)
        late = fleet.submit(prompt_of(40, 1), **SAMPLED)
        await asyncio.sleep(0.3)
        assert not running.done.done()
        await fleet.start_worker(0)
        assert (await running).tokens == expected(prompt_of(40))
        assert (await late).tokens == expected(prompt_of(40, 1))


async def test_requests_do_not_wait_for_a_worker_for_ever():
    async with Wired(workers=1, placement_timeout=0.1) as fleet:
        await fleet.stop_worker(0)
        with pytest.raises(UnavailableError, match="No worker"):
            await fleet.submit(prompt_of(5))


async def test_without_a_controller_streams_go_on_and_its_successor_rebuilds_the_index():
    async with Wired(runner=PACED) as fleet:
        running = fleet.submit(prompt_of(65), **SAMPLED)
        await until(lambda: running.tokens[0])
        await fleet.controller.stop()
        new = [fleet.submit(prompt_of(65, seed), **SAMPLED) for seed in (1, 2, 3)]
        for seed, answer in enumerate([running, *new]):
            assert (await answer).tokens == expected(prompt_of(65, seed))

        await fleet.start_controller()
        await fleet.settle()
        await until(lambda: fleet.router.dispatcher.controller.up)
        for seed in range(4):
            assert (await fleet.submit(prompt_of(65, seed))).report.hit_local == 64


async def test_a_draining_worker_finishes_its_streams_and_takes_no_more():
    async with Wired(runner=PACED) as fleet:
        moves = []
        fleet.router.dispatcher.on_failover = lambda: moves.append(1)
        answers = [fleet.submit(prompt_of(40, seed), max_tokens=150) for seed in range(4)]
        await until(lambda: all(answer.tokens[0] for answer in answers))
        await fleet.workers[1].drain()
        computed = (await fleet.stats())[1].computed_prompt_tokens
        await asyncio.gather(*(fleet.submit(prompt_of(40, seed)) for seed in range(8)))
        assert (await fleet.stats())[1].computed_prompt_tokens == computed > 0
        await fleet.stop_worker(1)
        assert [len((await answer).tokens[0]) for answer in answers] == [150] * 4
        assert not moves


async def test_news_of_draining_does_not_wait_for_a_heartbeat():
    async with Wired(hang_timeout=3600) as fleet:
        await fleet.workers[1].drain()
        await until(lambda: fleet.router.num_usable_workers == len(fleet.state.members()) == 1)


async def test_an_engines_death_ends_a_held_heartbeat():
    async with Wired(workers=1, runner={"before_run": break_down}) as fleet:
        assert await fleet.workers[0].await_problem(0.01) is None
        held = asyncio.ensure_future(fleet.workers[0].await_problem(600))
        fleet.submit(prompt_of(5)).done.add_done_callback(asyncio.Future.exception)
        assert "its engine stopped" in await asyncio.wait_for(held, 60)


async def test_a_long_step_is_no_hang_but_a_stuck_one_is_a_problem():
    slow = {"before_run": lambda plan: time.sleep(3)}
    async with Wired(workers=1, runner=slow, hang_timeout=1, step_timeout=1.5) as fleet:
        answer = fleet.submit(prompt_of(5), max_tokens=1)
        await until(lambda: fleet.workers[0].engine.step_age_s > 0.1)
        assert fleet.workers[0].problem() is None
        assert await asyncio.wait_for(fleet.workers[0].await_problem(600), 60)
        assert fleet.workers[0].problem() == "a step ran for more than 1.5 s"
        await answer
        assert fleet.runners[0].step_sizes == [5]

"""A prompt on one worker and its answer on another, over real sockets. Slot 0 prefills."""

import asyncio
import json
import threading
import time
from dataclasses import replace

import httpx
import numpy as np
import pytest

from support.fake_runner import expected_logprobs, expected_tokens
from support.http_gateway import Site
from support.wired import Wired, prompt_of, until
from warmfleet.controller.placement import Placer
from warmfleet.core.spec import (
    FULL_ONLY,
    CacheGroups,
    FullAttentionGroup,
    RecurrentGroup,
    WindowGroup,
)
from warmfleet.models import open_checkpoint
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import Sampling
from warmfleet.workers.serving.server import WorkerServer

PROMPT = prompt_of(200)
SAMPLED = {"max_tokens": 20, "temperature": 0.8, "seed": 7, "frequency_penalty": 0.5}


@pytest.fixture(autouse=True)
def busy_fleet(monkeypatch):
    """To the controller each worker has streams, and rates that no busy machine can upset."""
    update = Placer.update
    rates = {"prefill_tokens_per_s": 300.0, "pull_tokens_per_s": 1e5, "decode_tokens_per_s": 0.0}

    def update_as_busy(placer, member, stats, accepts):
        update(placer, member, replace(stats, num_running=8, **rates), accepts)

    monkeypatch.setattr(Placer, "update", update_as_busy)


def expected(prompt=PROMPT, n=1, **sampling):
    return [expected_tokens(prompt, Sampling(**SAMPLED | sampling), choice) for choice in range(n)]


def count_failovers(fleet):
    moves = []
    fleet.router.dispatcher.on_failover = lambda: moves.append(1)
    return moves


class Gate:
    """Holds a runner's steps."""

    def __init__(self, runner):
        self.reached, self.opened = threading.Event(), threading.Event()
        runner.before_run = lambda plan: (self.reached.set(), self.opened.wait(60))


@pytest.mark.parametrize("length", [200, 208])
@pytest.mark.parametrize(
    ("groups", "finishes_late"),
    [
        (FULL_ONLY, True),
        (CacheGroups.of(FullAttentionGroup(), WindowGroup(40, 2)), False),
        (CacheGroups.of(FullAttentionGroup(), RecurrentGroup(3)), False),
        (CacheGroups.of(FullAttentionGroup(), RecurrentGroup(3)), True),
    ],
)
async def test_the_decode_worker_pulls_the_prompt_and_gives_the_same_tokens(
    groups, finishes_late, length
):
    runner, prompt = {"groups": groups, "finishes_late": finishes_late}, prompt_of(length)
    async with Wired(prefill_workers=1, runner=runner) as fleet:
        moves = count_failovers(fleet)
        answer = await fleet.submit(prompt, n=3, **SAMPLED)
        assert answer.tokens == expected(prompt, 3)
        assert answer.report == CacheReport(miss_new=192, miss_tail=length - 192)
        await fleet.settle()
        prefill, decode = await fleet.stats()
        assert (prefill.generated_tokens, decode.generated_tokens) == (3, 3 * 19)
        assert decode.computed_prompt_tokens == 3 * (length % 16)
        assert (prefill.prompt_tokens, decode.prompt_tokens) == (answer.report, CacheReport())
        assert not moves


async def test_answers_that_end_at_once_and_choices_that_have_had_no_turn():
    async with Wired(prefill_workers=1, max_num_seqs=2) as fleet:
        for seed, sampling in enumerate([{"max_tokens": 0}, {"max_tokens": 1}, {"max_tokens": 2}]):
            answer = await fleet.submit(prompt_of(200, seed + 1), n=5, **SAMPLED | sampling)
            assert answer.tokens == expected(prompt_of(200, seed + 1), 5, **sampling)
        stop = {"stop_token_ids": (expected(n=2)[1][0],)}
        answer = await fleet.submit(PROMPT, n=5, **SAMPLED | stop)
        assert answer.tokens == expected(n=5, **stop)
        assert len(answer.tokens[1]) == 1
        await fleet.settle()


async def test_a_scored_prompt_is_computed_once():
    async with Wired(prefill_workers=1) as fleet:
        answer = await fleet.submit(PROMPT, prompt_logprobs=1, **SAMPLED)
        assert (answer.tokens, answer.report) == (expected(), CacheReport(miss_bypassed=200))
        scores = answer.starts[0].prompt_logprobs.chosen
        np.testing.assert_allclose(scores, expected_logprobs(PROMPT, 1, 1).chosen, 1e-5)
        assert [each.computed_prompt_tokens for each in await fleet.stats()] == [200, 8]


async def test_a_stream_does_not_wait_for_the_prefill_workers_next_step():
    async with Wired(prefill_workers=1, runner={"max_num_batched_tokens": 200}) as fleet:
        decode = Gate(fleet.runners[1])
        fleet.submit(prompt_of(5), max_tokens=1)
        await until(decode.reached.is_set)
        answer = fleet.submit(PROMPT, **SAMPLED)
        await until(lambda: answer.tokens[0])
        prefill = Gate(fleet.runners[0])
        later = fleet.submit(prompt_of(200, 1), **SAMPLED)
        await until(prefill.reached.is_set)
        decode.opened.set()
        await until(answer.done.done, 30)
        assert (await fleet.ask_engine(1, lambda engine: engine.stats())).pulled_blocks == 12
        prefill.opened.set()
        assert ((await answer).tokens, (await later).tokens) == (
            expected(),
            expected(prompt_of(200, 1)),
        )
        await fleet.settle()


@pytest.mark.parametrize(
    ("dying", "held", "num_moves"),
    [(0, 0, 1), (0, 1, 0), (1, 1, 1)],
    ids=["prefill worker in the prompt", "prefill worker before the pull", "decode worker"],
)
async def test_either_worker_may_die(dying, held, num_moves):
    async with Wired(prefill_workers=1) as fleet:
        moves, gate = count_failovers(fleet), Gate(fleet.runners[held])
        fleet.submit(prompt_of(5), max_tokens=1)
        if held:
            await until(gate.reached.is_set)
        answer = fleet.submit(PROMPT, n=2, **SAMPLED)
        await until(lambda: gate.reached.is_set() and answer.ticket.worker == held)
        stopping = asyncio.ensure_future(fleet.stop_worker(dying))
        await until(lambda: fleet.router.num_usable_workers == 1)
        gate.opened.set()
        await stopping
        assert (await answer).tokens == expected(n=2)
        assert answer.report == CacheReport(miss_new=192, miss_tail=8)
        assert answer.ticket.attempt == num_moves <= len(moves)
        await fleet.settle()


async def test_without_a_controller_a_prefill_is_still_pulled_and_requests_are_served():
    async with Wired(prefill_workers=1) as fleet:
        gate = Gate(fleet.runners[0])
        answer = fleet.submit(PROMPT, **SAMPLED)
        await until(gate.reached.is_set)
        await fleet.controller.stop()
        await until(lambda: not fleet.router.dispatcher.controller.up)
        gate.opened.set()
        assert (await answer).tokens == expected()
        await fleet.submit(prompt_of(200, 1))
        assert [each.computed_prompt_tokens for each in await fleet.stats()] == [200, 208]
        await fleet.stop_worker(1)
        assert (await fleet.submit(PROMPT, **SAMPLED)).tokens == expected()


def test_a_client_sees_no_difference(tiny_model, monkeypatch):
    """With logprobs, a grammar and stop strings, which take a tokenizer and a gateway."""
    start, checkpoint = WorkerServer.start, open_checkpoint(tiny_model)
    monkeypatch.setattr(WorkerServer, "start", lambda *given: start(*given, checkpoint=checkpoint))
    paced = {"vocab_size": 49152, "before_run": lambda plan: time.sleep(0.001)}
    fleet, site = Wired(prefill_workers=1, runner=paced), Site(tiny_model, None)
    site.call(fleet.__aenter__())

    def complete(salt, **more):
        body = {"prompt": PROMPT, "max_tokens": 12, "seed": 3, "n": 2, "logprobs": 2} | more
        reply = httpx.post(
            f"{gateway.url}/v1/completions", json=body | {"cache_salt": salt}, timeout=60
        )
        return reply.raise_for_status().json()["choices"]

    try:
        with site.gateway(fleet.router) as gateway:
            pieces = complete("first")[0]["logprobs"]["tokens"]
            cases = [
                {"stop": pieces[0]},
                {"stop": pieces[0][-1] + pieces[1][0]},
                {"structured_outputs": {"regex": "[a-f]{30}[0-9]{9}"}},
            ]
            apart = [complete(json.dumps(case), **case) for case in cases]
            assert site.call(fleet.stats())[1].pulls == 1 + len(cases)
            site.call(fleet.stop_worker(0))
            assert apart == [complete("together", **case) for case in cases]
            assert [choices[0]["finish_reason"] for choices in apart[:2]] == ["stop", "stop"]
    finally:
        site.call(fleet.aclose())
        site.close()

"""Pins and retention, from a client to real workers."""

import asyncio
import contextlib
import dataclasses
import json
import threading

import pytest
from typer.testing import CliRunner

from support.grpc_gateway import grpc_gateway
from support.pin_holders import keep_warm
from support.wired import Wired, prompt_of, submission_of, until
from warmfleet import Client, ConfigError, InvalidRequestError, SamplingParams
from warmfleet.cli.main import app
from warmfleet.controller.supervisor import pins
from warmfleet.core.errors import UnavailableError
from warmfleet.core.tasks import Tasks
from warmfleet.dialects.retention import cache_parameters
from warmfleet.wire.generation import Keep, Sampling

PROMPTS = [prompt_of(320) + prompt_of(20, seed) for seed in (1, 2)]
ONE = SamplingParams(max_tokens=1, detokenize=False)


@contextlib.asynccontextmanager
async def pinning(tiny_model, tmp_path):
    async with (
        Wired() as fleet,
        grpc_gateway(fleet.router, tiny_model, api_key=["alice", "bob"]) as gateway,
    ):
        keeper, tasks = pins.PinKeeper(lambda: dict(fleet.workers)), Tasks()
        fleet.push_async_callback(tasks.close)
        tasks.start(keep_warm(keeper))

        async def listed(tenant):
            return keeper.pins(tenant)

        gateway.fleet.pin, gateway.fleet.unpin, gateway.fleet.pins = (
            keeper.pin,
            keeper.unpin,
            listed,
        )

        async def command(*words, key="alice", prompts=None):
            if prompts is not None:
                lines = [json.dumps({"prompt": prompt}) for prompt in prompts]
                (tmp_path / "in").write_text("\r\n\r\n".join(lines), "utf-8-sig")
                words += (str(tmp_path / "in"),)
            words += ("--address", gateway.address, "--api-key", key)
            done = await asyncio.to_thread(CliRunner().invoke, app, words, catch_exceptions=False)
            return done.output.strip()

        async def generate(prompt, params=ONE):
            with Client(gateway.address, api_key="alice") as client:
                return (await asyncio.to_thread(client.generate, None, params, [prompt]))[0]

        yield fleet, command, generate


async def held(fleet):
    return [stats.running_blocks for stats in await fleet.stats()]


async def test_a_pin_outlives_its_worker_and_a_reset_until_it_is_removed(tiny_model, tmp_path):
    async with pinning(tiny_model, tmp_path) as (fleet, command, generate):
        pin_id = await command("pin", prompts=PROMPTS)
        assert await command("pin", prompts=PROMPTS[::-1]) == pin_id
        assert await command("pins") == f"{pin_id}  2 of 2 prompts warm, 680 tokens"
        assert await held(fleet) == [22, 0]
        await fleet.stop_worker(0)
        for _ in "death", "reset":
            await until(lambda: fleet.workers[1].engine._engine.pool.num_running == 22)
            assert (await generate(PROMPTS[1])).num_cached_tokens == 336
            await fleet.router.reset_cache()
        await command("unpin", pin_id)
        assert await command("pins") == "Nothing is pinned."
        await until(lambda: not fleet.workers[1].engine._engine.pool.num_running)


async def test_a_tenant_has_only_its_own_pins_and_share(tiny_model, tmp_path):
    async with pinning(tiny_model, tmp_path) as (fleet, command, _):
        pin_id = await command("pin", prompts=PROMPTS)
        assert await command("pins", "--json", key="bob") == "[]"
        with pytest.raises(InvalidRequestError, match="there is no pin"):
            await command("unpin", pin_id, key="bob")
        with pytest.raises(InvalidRequestError, match="a tenant's pins may take 64"):
            await command("pin", prompts=[prompt_of(641, seed) for seed in (3, 4, 5)])
        assert await held(fleet) == [22, 0]
        assert [each["id"] for each in json.loads(await command("pins", "--json"))] == [pin_id]
        with pytest.raises(ConfigError, match="line 3: prompt"):
            await command("pin", prompts=["Hi", 5])


async def test_a_pin_that_is_removed_while_it_is_computed_leaves_its_worker():
    may_step = threading.Event()
    runner = {"before_run": lambda _: may_step.wait(60)}
    async with Wired(1, runner=runner) as fleet:
        fleet.callback(may_step.set)
        worker = fleet.workers[0]
        prompt = submission_of(fleet.spec, prompt_of(900), Sampling(0), keep=Keep(1, pin="a"))
        pinning = asyncio.create_task(worker.pin(prompt))
        await until(lambda: worker.engine.step_age_s)
        keeping = asyncio.create_task(worker.keep_pins(set()))
        await asyncio.sleep(0)
        may_step.set()
        assert await keeping == set()
        (stats,) = await fleet.stats()
        assert (stats.num_running, stats.running_blocks) == (0, 0)
        assert 0 < stats.computed_prompt_tokens < 900
        with pytest.raises(UnavailableError, match="no longer wanted"):
            await pinning


async def test_a_reset_while_a_pin_is_computed_does_not_refuse_it():
    may_step = threading.Event()
    async with Wired(1, runner={"before_run": lambda _: may_step.wait(60)}) as fleet:
        fleet.callback(may_step.set)
        worker = fleet.workers[0]
        prompt = submission_of(fleet.spec, prompt_of(900), Sampling(0), keep=Keep(1, pin="a"))
        pinning = asyncio.create_task(worker.pin(prompt))
        await until(lambda: worker.engine.step_age_s)
        reset = worker.engine.reset_cache()
        may_step.set()
        await asyncio.wrap_future(reset)
        assert await pinning is None
        assert await held(fleet) == [900 // 16]


async def test_a_request_that_waits_for_a_worker_is_told_when_the_weights_change():
    async with Wired(1) as fleet:
        await fleet.stop_worker(0)
        await until(lambda: not fleet.router.num_usable_workers)
        waiting = fleet.submit(PROMPTS[0])
        fleet.router.use_spec(fleet.spec)
        assert not waiting.done.done()
        fleet.router.use_spec(dataclasses.replace(fleet.spec, num_updates=1))
        with pytest.raises(UnavailableError, match="send it again"):
            await waiting


async def test_a_response_says_what_retention_it_got(tiny_model, tmp_path):
    async with pinning(tiny_model, tmp_path) as (_, _, generate):
        week = SamplingParams(max_tokens=1, detokenize=False, cache_retention_s=7 * 86400)
        assert (await generate(PROMPTS[0], week)).usage.cache_retention_s == 86400
        assert (await generate(prompt_of(1100, 9), week)).usage.cache_retention_s == 0
        assert (await generate(PROMPTS[0])).usage.cache_retention_s is None


@pytest.mark.parametrize(
    ("body", "seconds"),
    [
        ({"prompt_cache_retention": "24h"}, 86400),
        ({"prompt_cache_retention": "in_memory"}, None),
        ({"prompt_cache_retention": [5], "cache_control": "x", "messages": 3}, None),
        ({"cache_control": {"type": "ephemeral"}}, 300),
        ({"system": [{"cache_control": {"ttl": "1h"}}], "tools": [{"cache_control": {}}]}, 3600),
        ({"messages": ["x", {"content": [{"cache_control": {"type": "ephemeral"}}]}]}, 300),
    ],
)
def test_a_body_asks_for_retention_in_either_apis_words(body, seconds):
    assert cache_parameters(body).get("cache_retention_s") == seconds

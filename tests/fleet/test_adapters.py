"""The keeper, real workers and the controller over gRPC, with the fake model."""

import time

import numpy as np
import pytest

from support.fake_runner import expected_tokens
from support.placement import ScriptedFleet, prompt
from support.wired import Wired, prompt_of, until
from warmfleet.core.errors import (
    InvalidRequestError,
    NoRoomError,
    UnavailableError,
    UnknownModelError,
)
from warmfleet.models.lora import Adapter, Factors, pack_adapter
from warmfleet.models.lora_fitting import AdapterRoom
from warmfleet.wire.generation import Sampling
from warmfleet.wire.lora import AdapterInfo
from warmfleet.workers.engine import lora_keeper
from warmfleet.workers.engine.lora_keeper import GRACE_S, AdapterKeeper

PROMPT = prompt_of(40)
WIDTH = 4000
ROOM = AdapterRoom(1, 8, {"module": (WIDTH, WIDTH)})


class Shelved(Wired):
    """With room for two adapters."""

    def __init__(self, workers):
        super().__init__(workers, runner={"max_loras": 1, "before_run": lambda _: self.on_step()})
        self.now_s, self.holders, self.on_step = 0.0, {}, lambda: None
        self.keeper = AdapterKeeper(ROOM, 20 * WIDTH / 2**30, clock=lambda: self.now_s)

    async def before_requests(self, slot):
        self.holders[slot] = self.workers[slot].engine
        await self.keeper.join(self.holders[slot])

    async def add(self, name, digest, replaces=False):
        values = np.zeros((1, WIDTH), np.float32)
        packed = pack_adapter(Adapter(digest, {"module": Factors(values, values.T, 1.0)}))
        await self.keeper.add(AdapterInfo(name, digest), packed, replaces)

    async def sweep_after(self, seconds):
        self.now_s += seconds
        await self.keeper.sweep()


def expected(digest, max_tokens=4):
    return [expected_tokens(PROMPT, Sampling(max_tokens), adapter=digest)]


async def test_a_stream_outlives_its_adapters_name_and_moves_to_a_worker_that_started_since():
    async with Shelved(1) as fleet:
        await fleet.add("sql", "1")
        fleet.on_step = lambda: time.sleep(0.02)
        heard = fleet.submit(PROMPT, adapter="1", max_tokens=400)
        await until(lambda: heard.tokens[0])
        await fleet.keeper.remove("sql")
        await fleet.sweep_after(GRACE_S)
        await fleet.stop_worker(0)
        fleet.keeper.leave(fleet.holders[0])
        await fleet.sweep_after(10 * GRACE_S)
        assert not heard.ends and not fleet.keeper.listed
        fleet.on_step = lambda: None
        await fleet.start_worker(1)
        assert (await heard).tokens == expected("1", 400)

        await fleet.sweep_after(GRACE_S - 1)
        assert (await fleet.submit(PROMPT, adapter="1")).tokens == expected("1")
        await fleet.sweep_after(1)
        with pytest.raises(InvalidRequestError, match=r"^model: .*unloaded"):
            await fleet.submit(PROMPT, adapter="1")


async def test_names_memory_and_silent_workers_refuse_a_load_and_change_nothing(monkeypatch):
    async with Shelved(2) as fleet:
        await fleet.add("a", "1")
        await fleet.add("b", "2")
        await fleet.add("twin", "2")
        with pytest.raises(InvalidRequestError, match="load_inplace"):
            await fleet.add("a", "3")
        with pytest.raises(NoRoomError, match="--lora-memory-gb"):
            await fleet.add("c", "3")
        with pytest.raises(UnknownModelError):
            await fleet.keeper.remove("c")
        await fleet.add("a", "2", replaces=True)
        await fleet.add("c", "3")  # What "a" was has made way.
        heard = [await fleet.submit(PROMPT, adapter=digest) for digest in "2323"]
        assert [each.tokens for each in heard] == [expected("2"), expected("3")] * 2

        monkeypatch.setattr(lora_keeper, "_LEAVING_S", 0.01)
        await fleet.stop_worker(1)
        with pytest.raises(UnavailableError, match="try again"):
            await fleet.add("d", "3")
        assert list(fleet.keeper.listed) == ["a", "b", "twin", "c"]


def test_placement_weighs_filling_a_slot_and_waiting_for_one_against_a_queue():
    rates = {"prefill_tokens_per_s": 1000, "decode_tokens_per_s": 100, "adapter_load_s": 0.5}

    def chosen(adapter="1", **stats):
        fleet = ScriptedFleet(2, idle_adapter_slots=1, **rates)
        fleet.report(0, stats={"idle_adapter_slots": stats.pop("idle", 1)})
        fleet.report(1, stats={"adapters": ("1",)} | stats)
        return fleet.place(prompt(text=2), adapter=adapter).member.worker_id

    assert (chosen(queued_tokens=400), chosen("", queued_tokens=400)) == (1, 0)
    assert (chosen(queued_tokens=600), chosen(queued_tokens=600, idle=0)) == (0, 1)


def test_a_burst_for_one_adapter_fills_one_slot():
    fleet = ScriptedFleet(4, idle_adapter_slots=1, prefill_tokens_per_s=1000, adapter_load_s=0.5)
    slots = [fleet.place(prompt(**{name: 1}), adapter="1").member.worker_id for name in "abcd"]
    assert len(set(slots)) == 1
    assert fleet.place(prompt(e=1), adapter="2").member.worker_id != slots[0]


def test_an_adapter_goes_where_it_is_least_likely_to_push_another_out():
    fleet = ScriptedFleet(2, idle_adapter_slots=1, prefill_tokens_per_s=1000)
    fleet.report(0, stats={"adapters": ("1",), "adapter_load_s": 0.001})
    assert fleet.place(prompt(text=2), adapter="2").member.worker_id == 1

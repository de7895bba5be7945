"""What a restarted supervisor finds, wherever the earlier one was cut short."""

import asyncio
import contextlib
import itertools
import math

import numpy as np
import pytest

from support.key_values import DictKeyValues
from warmfleet.controller.supervisor import desired as desired_module
from warmfleet.controller.supervisor.desired import DesiredState, FleetRecord
from warmfleet.controller.supervisor.lora_registry import FleetAdapters
from warmfleet.core.errors import InvalidRequestError, UnavailableError, UnknownModelError
from warmfleet.core.options import EngineOptions
from warmfleet.core.spec import (
    CacheGroups,
    FleetSpec,
    FullAttentionGroup,
    WindowGroup,
)
from warmfleet.models.lora import Adapter, Factors, pack_adapter
from warmfleet.models.lora_fitting import AdapterRoom
from warmfleet.wire.channels import Credentials
from warmfleet.wire.lora import AdapterInfo

ROOM = AdapterRoom(1, 8, {"module": (8, 8)})
OPTIONS = EngineOptions(enable_lora=True, lora_modules=["sql=./sql"])


def packed(digest):
    values = np.full((1, 8), int(digest), np.float32)
    return pack_adapter(Adapter(digest, {"module": Factors(values, values.T, 1.0)}))


class Worker:
    def __init__(self):
        self.contents = set()

    async def add_adapter(self, packed):
        await asyncio.sleep(0)
        self.contents.add(packed)

    async def keep_adapters(self, digests):
        return set()


async def start(stored):
    desired = DesiredState(FleetRecord(Credentials.create(), 1), stored.archive())
    resumed = await desired.resume()
    return FleetAdapters(desired, OPTIONS, resumed.adapter_contents if resumed else {}), desired


def add(adapters, name, digest, replaces=False):
    return adapters.add(AdapterInfo(name, digest), packed(digest), replaces)


async def test_the_record_and_the_first_models_files_come_back_whole():
    stored = DictKeyValues()
    first = DesiredState(FleetRecord(Credentials.create(tls=True), 2), stored.archive())
    assert await first.resume() is None
    spec = FleetSpec(
        "model",
        "float32",
        "none",
        16,
        1,
        64,
        CacheGroups.of(FullAttentionGroup(), WindowGroup(8, 2)),
        num_updates=3,
    )
    updated = OPTIONS.model_copy(update={"model": "next", "revision": "commit", "num_blocks": 9})
    await asyncio.gather(first.write(size=5), first.write(spec=spec, updated=updated))
    await first.write_model_files({"config.json": b"{}", "a/b.jinja": b"\xff"})

    second = DesiredState(FleetRecord(Credentials.create(), 1), stored.archive())
    await second.resume()
    assert second.record == first.record and second.record.size == 5
    assert second.model_files == {"config.json": b"{}", "a/b.jinja": b"\xff"}


async def test_the_first_workers_spec_does_not_replace_that_of_an_update():
    desired = DesiredState(FleetRecord(Credentials.create(), 1), DictKeyValues().archive())
    first = FleetSpec("model", "float32", "none", 16, 1, 64)
    updated = FleetSpec("next", "float32", "none", 16, 1, 64, num_updates=1)
    await asyncio.gather(desired.write(spec=updated), desired.write_first_spec(first))
    assert desired.record.spec == updated


async def test_adapters_are_as_their_callers_were_told_after_a_crash_at_any_write(monkeypatch):
    monkeypatch.setattr(desired_module, "CHUNK_BYTES", 50)
    for num_changes in itertools.count():
        stored = DictKeyValues()
        old, _ = await start(stored)
        await old.join(Worker(), ROOM)
        stored.changes_left, told = num_changes, {}
        with contextlib.suppress(UnavailableError):
            for name, digest in [("sql", "1"), ("twin", "1"), ("sql", "2"), ("twin", None)]:
                await (add(old, name, digest, True) if digest else old.remove(name))
                told = {key: value for key, value in (told | {name: digest}).items() if value}
        has_crashed, stored.changes_left = stored.changes_left < 0, math.inf

        new, desired = await start(stored)
        for adapters in (old, new):
            assert {name: info.digest for name, info in adapters.listed.items()} == told
        await new.join(worker := Worker(), ROOM)
        assert worker.contents == set(map(packed, told.values()))
        assert {key.split("/")[-2] for key in stored.entries if "/adapters/" in key} == {
            *told.values()
        }
        assert desired.record.added_modules == ({"sql"} if told else set())
        if not has_crashed:
            break
    assert told == {"sql": "2"} and num_changes > 10


async def test_a_load_that_could_not_be_stored_can_be_repeated():
    adapters, _ = await start(stored := DictKeyValues())
    await adapters.join(Worker(), ROOM)
    stored.changes_left = 0
    with pytest.raises(UnavailableError):
        await add(adapters, "sql", "1")
    stored.changes_left = math.inf
    await add(adapters, "sql", "1")
    assert list(adapters.listed) == ["sql"]


async def test_calls_on_one_name_at_once_take_effect_in_their_order():
    adapters, _ = await start(stored := DictKeyValues())
    await adapters.join(Worker(), ROOM)
    calls = [add(adapters, "a", "1"), add(adapters, "a", "2"), adapters.remove("a")]
    calls += [adapters.remove("a"), add(adapters, "a", "3"), add(adapters, "a", "4", True)]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    kinds = [each and type(each) for each in outcomes]
    assert kinds == [None, InvalidRequestError, None, UnknownModelError, None, None]
    assert adapters.listed == (await start(stored))[0].listed == {"a": AdapterInfo("a", "4")}

"""A fleet's archive, and the stored responses in it."""

import asyncio
import contextlib
import itertools
import math

import pytest

from support.key_values import DictKeyValues
from warmfleet.controller.store.link import StoreLink
from warmfleet.controller.store.mirror import RecordMirror
from warmfleet.controller.store.service import StoreService
from warmfleet.controller.store.table import RecordTable
from warmfleet.core.errors import StartupError, UnavailableError
from warmfleet.core.ownership import NO_KEY_OWNER
from warmfleet.wire.channels import Credentials


async def test_erasing_leaves_nothing_and_a_new_fleet_erases_what_a_killed_one_left():
    stored = DictKeyValues()
    neighbour = stored.archive("other", "fleet-2")
    await neighbour.open()
    await neighbour.write({"key": b"neighbour"})
    only_neighbour = dict(stored.entries)
    killed, new = stored.archive("killed"), stored.archive("new")
    await killed.open()
    await killed.write({"key": b"secret"})
    await stored.archive("killed").open()
    assert stored.holds(b"secret")
    await new.open()
    assert not stored.holds(b"secret")
    await new.write({"key": b"text"})
    await new.erase()
    with pytest.raises(UnavailableError, match="stopping"):
        await new.write({"key": b"late"})
    assert stored.entries == only_neighbour


async def test_an_archive_of_another_format_is_refused_and_left_alone():
    stored = DictKeyValues()
    stored.entries = {"fleets/fleet/first": b"99", "archives/first/key": b"value"}
    with pytest.raises(StartupError, match="in format 99"):
        await stored.archive().open()
    assert len(stored.entries) == 2


class Mirrored:
    async def start(self, stored, now_s=0.0, **limits):
        self.table = RecordTable(**limits)
        self.mirror = RecordMirror(self.table, stored.archive())
        await self.mirror.restore(now_s)
        return self

    async def put(self, tenant, key, parts, now_s=0.0):
        assert self.table.put(tenant, key, parts, now_s)
        self.mirror.note_put(tenant, key, parts, now_s, NO_KEY_OWNER.salt)
        await self.mirror.flush_all()


async def test_a_turn_writes_only_what_is_new_and_records_keep_their_age():
    old = await Mirrored().start(stored := DictKeyValues(), lifetime_s=100)
    history = b"h" * 10_000
    await old.put("a", "first", [history, b"early"], now_s=0)
    await old.put("a", "second", [history, b"late", b"late"], now_s=50)
    assert stored.num_written_bytes < 11_000

    new = await Mirrored().start(stored, now_s=120, lifetime_s=100)
    assert new.table.get("a", "second", 120) == [history, b"late", b"late"]
    assert new.table.get("b", "second", 120) is None
    assert not stored.holds(b"early")
    new.table.expire(150)
    await new.mirror.flush_all()
    assert not stored.entries


async def test_the_archive_is_bounded_by_the_table():
    store = await Mirrored().start(stored := DictKeyValues(), max_bytes=20_000)
    for number in range(100):
        await store.put("ab"[number % 2], str(number), [bytes([number]) * 1000])
        assert sum(map(len, stored.entries.values())) <= 20_000


async def test_a_crash_at_any_write_loses_no_answered_record_and_leaves_no_stray_text():
    for num_changes in itertools.count():
        old = await Mirrored().start(stored := DictKeyValues())
        await old.put("a", "kept", [b"shared", b"one"])
        stored.changes_left = num_changes
        with contextlib.suppress(UnavailableError):
            await old.put("a", "brief", [b"shared", b"two", b"three"])
            old.table.delete("a", "brief")
            await old.mirror.flush("a")
        has_crashed, stored.changes_left = stored.changes_left < 0, math.inf

        (after := DictKeyValues()).entries = dict(stored.entries)
        new = await Mirrored().start(after)
        assert new.table.get("a", "kept", 0) == [b"shared", b"one"]
        brief = new.table.get("a", "brief", 0)
        assert brief in (None, [b"shared", b"two", b"three"])
        assert after.holds(b"two") == (brief is not None)

        # If it was only the key-value store that failed, the next flush catches up.
        await old.mirror.flush_all()
        caught_up = await Mirrored().start(stored)
        assert caught_up.table.get("a", "brief", 0) == old.table.get("a", "brief", 0)
        if not has_crashed:
            break
    assert num_changes == 6


async def test_what_a_gateway_stored_or_deleted_holds_for_the_next_store():
    stored, credentials, services = DictKeyValues(), Credentials.create(), []

    async def replace_store():
        if services:
            await services[-1].stop()
        services.append(StoreService(RecordTable(), credentials, "127.0.0.1", stored.archive()))
        await services[-1].start()

    async def locate():
        return services[-1].address

    await replace_store()
    link = StoreLink(credentials, locate)
    assert all(await asyncio.gather(*(link.put("a", key, [b"x", key.encode()]) for key in "123")))
    assert await link.delete("a", "2")
    await replace_store()
    assert [await link.get("a", key) for key in "123"] == [[b"x", b"1"], None, [b"x", b"3"]]
    await link.close()
    await services[-1].stop()

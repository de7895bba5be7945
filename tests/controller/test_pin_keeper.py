"""The supervisor's decisions about pins, with scripted workers."""

import asyncio
import dataclasses
import sys

import pytest

from support.key_values import DictKeyValues
from support.pin_holders import Holder, keep_warm, submission, until
from warmfleet.controller.supervisor import pin_prompts, pins
from warmfleet.controller.supervisor.desired import DesiredState, FleetRecord
from warmfleet.core.errors import InvalidRequestError, UnavailableError
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import Tasks
from warmfleet.wire.channels import Credentials
from warmfleet.wire.lora import AdapterInfo

SPEC = FleetSpec("model", "float32", "none", 16, 1, 4096)


class Pinning:
    """A keeper, and all that it looks at."""

    def __init__(self, *holders, storage=None):
        self.workers, self.spec, self.adapters = dict(enumerate(holders)), SPEC, {}
        self.keeper = pins.PinKeeper(
            lambda: dict(self.workers), lambda: self.spec, lambda: self.adapters, storage
        )

    def load(self, name, digest):
        self.adapters[name] = AdapterInfo(name, digest)

    def request(self, seed, name="", tenant="", salt=""):
        """Prompts share their first block."""
        digest = self.adapters[name].digest if name else ""
        return submission(self.spec, [7] * 16 + [seed] * 17, tenant, salt, digest)

    def pin(self, seeds, names=None, tenant="", salt=""):
        names = names or [""] * len(seeds)
        prompts = [self.request(*each, tenant, salt) for each in zip(seeds, names, strict=True)]
        return asyncio.create_task(self.keeper.pin(tenant, prompts, names))

    def warm(self, tenant=""):
        return [each.num_warm_prompts for each in self.keeper.pins(tenant)]


@pytest.fixture
async def run():
    """Starts a keeper's loop."""
    tasks = Tasks()
    yield lambda fleet: tasks.start(keep_warm(fleet.keeper))
    await tasks.close()


@pytest.mark.parametrize("room", [3, 61])
async def test_two_callers_of_one_pin_get_one_outcome(room):
    fleet = Pinning(holder := Holder(room))
    holder.computing.clear()
    first = fleet.pin(range(61))
    await until(lambda: holder.offered)
    second = fleet.pin(range(61)[::-1])
    await asyncio.sleep(0.01)
    assert not second.done()
    holder.computing.set()
    outcomes = await asyncio.gather(first, second, return_exceptions=True)
    if room == 3:
        assert [str(each) for each in outcomes] == ["prompts: no room."] * 2
        assert not fleet.warm() and not holder.held
    else:
        assert [each.num_warm_prompts for each in outcomes] == [61, 61]
        assert len(holder.offered) == 61


async def test_a_caller_who_leaves_does_not_take_the_pin_from_another():
    fleet = Pinning(holder := Holder())
    holder.computing.clear()
    first, second = fleet.pin([1]), fleet.pin([1])
    await until(lambda: holder.offered)
    first.cancel()
    holder.computing.set()
    assert (await second).num_warm_prompts == 1


async def test_unpinning_tells_those_who_wait_and_succeeds_once():
    fleet = Pinning(holder := Holder())
    holder.computing.clear()
    callers = [fleet.pin([1, 2]), fleet.pin([1, 2])]
    await until(lambda: holder.offered)
    (listed,) = fleet.keeper.pins("")
    removals = [fleet.keeper.unpin("", listed.id) for _ in range(2)]
    outcomes = await asyncio.gather(*removals, *callers, return_exceptions=True)
    kinds = [type(None), InvalidRequestError, UnavailableError, UnavailableError]
    assert list(map(type, outcomes)) == kinds
    holder.computing.set()
    assert (await fleet.pin([2, 1])).num_warm_prompts == len(holder.held) == 2


async def test_pinning_again_waits_for_what_was_lost_and_a_refusal_keeps_the_pin():
    fleet = Pinning(holder := Holder())
    await fleet.pin([1, 2])
    holder.held.clear()
    assert (await fleet.pin([1, 2])).num_warm_prompts == len(holder.held) == 2
    holder.held, holder.room = {}, 1
    with pytest.raises(InvalidRequestError, match="no room"):
        await fleet.pin([1, 2])
    assert fleet.warm() == [1]


@pytest.mark.parametrize("change", ["adapter", "weights", "worker"])
async def test_a_prompt_is_cold_at_once_when_it_is_outdated_and_then_computed_again(change, run):
    fleet = Pinning(holder := Holder(room=1))
    fleet.load("twin", "1")
    fleet.load("sql", "1")
    pin = await fleet.pin([1], ["sql"], salt="salt")
    if change == "adapter":
        fleet.load("sql", "2")
    elif change == "weights":
        fleet.spec = dataclasses.replace(SPEC, num_updates=1)
    else:
        fleet.workers = {1: (holder := Holder())}
    assert fleet.warm() == [0]
    run(fleet)
    await until(lambda: fleet.warm() == [1])
    (held,) = holder.held.values()
    assert held.hashes.tolist() == fleet.request(1, "sql", salt="salt").hashes.tolist()
    assert await fleet.pin([1], ["sql"], salt="salt") == pin


async def test_an_adapter_that_is_replaced_while_its_prompt_is_computed():
    fleet = Pinning(holder := Holder())
    fleet.load("sql", "1")
    holder.computing.clear()
    pinning = fleet.pin([1], ["sql"])
    await until(lambda: holder.offered)
    fleet.load("sql", "2")
    holder.computing.set()
    assert (await pinning).num_warm_prompts == 1
    assert holder.roots() == {fleet.request(1, "sql").root}


async def test_unloading_ends_an_adapters_own_pins_and_leaves_the_rest_of_a_mixed_one(run):
    fleet = Pinning(holder := Holder())
    fleet.load("sql", "1")
    await fleet.pin([1], ["sql"])
    mixed = await fleet.pin([2, 3], ["sql", ""])
    del fleet.adapters["sql"]
    assert fleet.warm() == [0, 1]
    run(fleet)
    await until(lambda: len(holder.held) == 1)
    assert fleet.keeper.pins("") == (dataclasses.replace(mixed, num_warm_prompts=1),)
    fleet.load("sql", "2")
    await until(lambda: fleet.warm() == [2])


async def test_prompts_go_where_their_prefix_is_and_else_where_least_is():
    fleet = Pinning(*(holders := [Holder(), Holder()]))
    await fleet.pin([1, 2, 3])
    await fleet.pin([1], salt="other")
    await fleet.keeper.pin("", [submission(SPEC, [1])])  # less than a block
    assert [len(each.held) for each in holders] == [3, 2]


async def test_a_tenant_with_many_pins_takes_turns_with_another():
    fleet = Pinning(holder := Holder())
    await asyncio.gather(*(fleet.pin([seed]) for seed in range(20)), fleet.pin([1], tenant="b"))
    assert holder.offered[1].root == fleet.request(1, tenant="b").root


async def test_the_fleets_bound_covers_all_tenants_and_is_freed_by_unpinning(monkeypatch):
    monkeypatch.setattr(pin_prompts, "MAX_FLEET_PINNED_TOKENS", 70)
    fleet = Pinning(Holder())
    pin = await fleet.pin([1, 2])
    with pytest.raises(InvalidRequestError, match="which all tenants share"):
        await fleet.pin([1], tenant="b")
    await fleet.keeper.unpin("", pin.id)
    await fleet.pin([1], tenant="b")


async def count_lines(work):
    """The lines of Python that run until `work` is done."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        await work
    finally:
        sys.settrace(earlier)
    return count


@pytest.mark.parametrize("shape", ["one pin", "a full worker", "many pins"])
async def test_ten_times_the_prompts_are_ten_times_the_work(shape):
    async def work_for(count):
        fleet = Pinning(Holder(count // 2) if shape == "a full worker" else Holder(), Holder())
        groups = [[seed] for seed in range(count)] if shape == "many pins" else [range(count)]
        return await count_lines(asyncio.gather(*map(fleet.pin, groups)))

    assert await work_for(400) < 11 * await work_for(40)


async def test_a_new_supervisor_has_the_pins_that_were_granted_and_no_others(run):
    stored = DictKeyValues()

    async def start(holder):
        desired = DesiredState(FleetRecord(Credentials.create(), 1), stored.archive())
        resumed = await desired.resume()
        fleet = Pinning(holder, storage=desired)
        fleet.keeper.restore(resumed.pins if resumed else [])
        fleet.load("sql", "1")
        return fleet

    old = await start(old_holder := Holder(room=4))
    granted = [await old.pin([1, 2], ["", "sql"], "a", "salt\n"), await old.pin([3], tenant="a")]
    await old.keeper.unpin("a", (await old.pin([4], tenant="a")).id)
    with pytest.raises(InvalidRequestError, match="no room"):
        await old.pin([5, 6], tenant="a")
    stored.changes_left = 0
    with pytest.raises(UnavailableError):
        await old.pin([7], tenant="a")
    with pytest.raises(UnavailableError):
        await old.keeper.unpin("a", granted[0].id)
    assert list(old.keeper.pins("a")) == granted

    new = await start(new_holder := Holder())
    assert new.warm("a") == [0, 0]
    run(new)
    await until(lambda: list(new.keeper.pins("a")) == granted)
    hashes = [
        sorted(each.hashes.tolist() for each in holder.held.values())
        for holder in (old_holder, new_holder)
    ]
    assert hashes[0] == hashes[1]

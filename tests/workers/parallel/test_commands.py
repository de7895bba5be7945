"""Rank 0's commands, between three ranks in one process."""

import asyncio
import json
import socket
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from warmfleet.core.errors import InvalidRequestError, ModelError
from warmfleet.core.spec import CacheGroups, FleetSpec, FullAttentionGroup, WindowGroup
from warmfleet.workers.parallel.commands import RankCommandError, RankCommands
from warmfleet.workers.parallel.encoding import decode_message, encode_message
from warmfleet.workers.parallel.links import Links, RankGroup, RankLostError

HOST = "127.0.0.1"


class Target:
    def __init__(self, rank):
        self.rank = rank
        self.error = None
        self.may_end = asyncio.Event()
        self.step_began, self.step_may_end = threading.Event(), threading.Event()
        self.steps = []

    async def add_rank(self, values):
        return values + self.rank

    async def wait(self):
        if self.error:
            raise self.error
        await self.may_end.wait()
        return self.rank

    def step(self, number):
        self.step_began.set()
        self.step_may_end.wait(30)
        self.steps.append(number)


@pytest.fixture
async def ranks():
    with socket.create_server((HOST, 0)) as probe:
        groups = [RankGroup(rank, 3, HOST, probe.getsockname()[1]) for rank in range(3)]
    all_links = await asyncio.gather(*(asyncio.to_thread(Links, group) for group in groups))
    ranks = [
        SimpleNamespace(links=links, commands=RankCommands(links), target=Target(links.rank))
        for links in all_links
    ]
    for rank in ranks:
        await rank.commands.serve(rank.target)
    yield ranks
    for rank in ranks:
        await rank.commands.close()
        rank.links.close()


def start_waiting(ranks):
    return asyncio.create_task(ranks[0].commands.run_on_all(ranks[0].target.wait))


async def assert_all_answer(ranks):
    results = await ranks[0].commands.run_on_all(ranks[0].target.add_rank, np.array([10, 20]))
    assert [each.tolist() for each in results] == [[10, 20], [11, 21], [12, 22]]


async def test_a_slow_command_holds_up_no_other_and_results_come_in_rank_order(ranks):
    waiting = start_waiting(ranks)
    await assert_all_answer(ranks)
    assert not waiting.done()
    for rank in reversed(ranks):
        rank.target.may_end.set()
    assert await waiting == [0, 1, 2]


async def test_commands_run_during_a_step_and_steps_run_in_order(ranks):
    leader, *others = ranks
    following = asyncio.gather(
        *(asyncio.to_thread(rank.commands.run_posted, rank.target) for rank in others)
    )
    for number in range(3):
        leader.commands.post(Target.step, number)
    for rank in others:
        assert await asyncio.to_thread(rank.target.step_began.wait, 30)
    await assert_all_answer(ranks)
    for rank in others:
        assert not rank.target.steps
        rank.target.step_may_end.set()
    leader.commands.dismiss()
    await following
    assert [rank.target.steps for rank in others] == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("raised", "expected", "message"),
    [
        (ModelError("No such weights."), ModelError, "^No such weights.$"),
        (InvalidRequestError("model", "is odd."), InvalidRequestError, "^model: is odd.$"),
        (KeyError(7), RankCommandError, "wait failed on rank 1: KeyError"),
    ],
)
async def test_an_error_is_raised_only_once_every_rank_has_ended(ranks, raised, expected, message):
    ranks[0].target.may_end.set()
    ranks[1].target.error = raised
    waiting = start_waiting(ranks)
    for _ in range(2):  # Rank 1 replies to the first command before it does to these.
        await assert_all_answer(ranks)
    assert not waiting.done()
    ranks[2].target.may_end.set()
    with pytest.raises(expected, match=message):
        await waiting


async def test_a_lost_rank_fails_the_command_under_way_and_later_ones(ranks):
    ranks[0].target.may_end.set()
    waiting = start_waiting(ranks)
    await assert_all_answer(ranks)
    ranks[2].links.close()
    with pytest.raises(RankLostError):
        await waiting
    with pytest.raises(RankLostError):
        await start_waiting(ranks)


async def test_the_reply_to_a_cancelled_command_is_dropped(ranks):
    waiting = start_waiting(ranks)
    for _ in range(2):
        await assert_all_answer(ranks)
    waiting.cancel()
    for rank in ranks:
        rank.target.may_end.set()
    for _ in range(2):
        await assert_all_answer(ranks)


def test_values_keep_their_types():
    groups = CacheGroups.of(FullAttentionGroup(), WindowGroup(40, 2))
    spec = FleetSpec("model", "float32", "layout", 16, 2, 4096, groups)
    value = [(spec, None), {"config.json": b"{}"}, frozenset({3, 5}), 0.5, True]
    assert decode_message(bytearray(encode_message(value))) == value


@pytest.mark.parametrize("kind", ["record", "error"])
@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("pathlib", "Path"),
        ("warmfleet.workers.parallel.links", "Links"),
        ("warmfleet.workers.parallel.links", "listen"),
    ],
)
def test_a_message_can_name_only_our_own_records_and_errors(kind, module, name):
    outline = json.dumps([kind, module, name, []]).encode()
    with pytest.raises(TypeError, match="cannot be sent"):
        decode_message(bytearray(outline + len(outline).to_bytes(4, "little")))

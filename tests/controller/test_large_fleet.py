"""What lets one controller carry a large fleet: batches, shortlists, fewer reports, and changes."""

import asyncio
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from support.placement import ScriptedFleet, prompt
from support.wired import Wired, prompt_of, until
from warmfleet.controller import service, shortlist
from warmfleet.core.spec import (
    FULL_ONLY,
    CacheGroups,
    FullAttentionGroup,
    WindowGroup,
)
from warmfleet.proto import internal_pb2 as pb
from warmfleet.wire.codec import decode, encode
from warmfleet.wire.placement import Answers, PlaceRequest, Questions
from warmfleet.wire.reports import (
    MIN_REPORT_INTERVAL_S,
    report_interval_s,
)

NUM_WORKERS = 300


@pytest.mark.parametrize(
    "groups", [FULL_ONLY, CacheGroups.of(FullAttentionGroup(), WindowGroup(40, 2))]
)
@pytest.mark.parametrize("num_workers", [4, 100])
def test_a_batch_is_placed_as_its_requests_would_be_one_by_one(num_workers, groups):
    rng, keys = random.Random(0), iter(range(2**64 - 999, 2**64))
    fleets = [
        ScriptedFleet(num_workers, groups=groups, prefill_workers=1, num_running=2) for _ in "ab"
    ]
    for turn in range(30):
        requests = []
        for _ in range(rng.randrange(1, 12)):
            parts = {f"{name}{rng.randrange(3)}": rng.choice([0, 2, 40]) for name in "abc"}
            hashes, origin = prompt(**parts), rng.choice([None, None, None, 0])
            request = PlaceRequest(next(keys), hashes, 16 * len(hashes) + 3, 50)
            requests.append(replace(request, excluded=(2,), prefilled_on=origin))
        questions = decode(Questions, encode(pb.Questions, Questions.of(requests)))
        answers = encode(pb.Answers, fleets[0].state.place_all(questions, turn))
        alone = [(request.key, fleets[1].state.place(request, turn)) for request in requests]
        assert list(decode(Answers, answers).placements()) == alone
        for request, (key, placement) in list(zip(requests, alone, strict=True))[::2]:
            for fleet in fleets:
                fleet.store(
                    placement.member.worker_id, request.hashes, accepted=(key,), settled=(key,)
                )
        fleets[0].state.check_invariants()
    assert fleets[0].state.index_stats() == fleets[1].state.index_stats()


def test_questions_whose_hashes_do_not_add_up_are_refused():
    questions = Questions.of([PlaceRequest(1, prompt(text=4), 70, 1)])
    with pytest.raises(ValueError, match="3 hashes"):
        replace(questions, hashes=questions.hashes[:3])


def test_a_shortlist_has_the_holders_and_the_favourite_and_only_workers():
    workers, held, into = np.arange(0, 1000, 2), np.full(1000, 4), np.empty(1000, np.int64)
    held[[10, 500]], held[998], held[7] = 9, 6, 50
    seen = Counter()
    for seed in range(400):
        count, holder = shortlist.draw(workers, held, 124, seed, into)
        assert count <= shortlist.MAX_COMPARED and holder in (10, 500)
        assert {10, 500, 998, 124} <= set(into[:count]) <= set(workers)
        seen.update(into[:count].tolist())
    assert len(seen) == len(workers)


def test_a_large_fleet_keeps_conversations_in_place_and_load_even():
    fleet = ScriptedFleet(NUM_WORKERS)
    for worker_id in range(NUM_WORKERS):
        fleet.store(worker_id, prompt(system=8))
    chats = [{"system": 8, f"user{n}": 20} for n in range(3 * NUM_WORKERS)]
    worker_ids = [fleet.serve(prompt(**chat)).member.worker_id for chat in chats]
    assert len(set(worker_ids)) == NUM_WORKERS and max(Counter(worker_ids).values()) <= 4
    assert [fleet.serve(prompt(**chat, more=2)).member.worker_id for chat in chats] == worker_ids


def test_an_adapter_is_found_again_in_a_large_fleet():
    fleet = ScriptedFleet(NUM_WORKERS)
    first = fleet.serve(prompt(), adapter="a").member
    assert fleet.place(prompt(), adapter="a", max_tokens=1).member == first


def test_no_fleet_sends_more_than_a_thousand_reports_a_second():
    assert report_interval_s(1) == report_interval_s(20) == MIN_REPORT_INTERVAL_S
    assert max(count / report_interval_s(count) for count in range(1025)) == pytest.approx(1000)


async def test_workers_report_as_seldom_as_they_are_told_but_are_not_taken_for_hung(monkeypatch):
    monkeypatch.setattr(service, "report_interval_s", lambda count: 3600.0)
    async with Wired(workers=1, hang_timeout=5) as fleet:
        reporter = fleet.workers[0]._reporter
        await until(lambda: reporter._interval_s > MIN_REPORT_INTERVAL_S)
        first, began = reporter._sequence, asyncio.get_running_loop().time()
        for seed in range(20):
            await fleet.submit(prompt_of(40, seed))
        await until(lambda: fleet.state.index_stats().entries == 40)
        assert reporter._sequence - first <= 3 + 2 * (asyncio.get_running_loop().time() - began)


async def test_a_gateway_follows_changes_of_membership():
    async with Wired(workers=3) as fleet:
        await fleet.stop_worker(1)
        await fleet.stop_worker(2)
        await fleet.start_worker(2)
        await until(lambda: sorted(m.epoch for m in fleet.router.dispatcher.workers) == [1, 4])

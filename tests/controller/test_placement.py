from collections import Counter

import pytest

from support.placement import ScriptedFleet, prompt
from warmfleet.cache.events import DEVICE_REMOVED, HOST_STORED
from warmfleet.cache.reuse_hints import NUM_WORTH_LEVELS
from warmfleet.controller import flights, index_ops, placement_ops
from warmfleet.controller.state import PULL_RATE_LIFE_S
from warmfleet.wire.placement import CacheHint, PullSource

MACHINES = {
    "unmeasured": {"block_size": 16},
    "cpu": {"block_size": 16, "prefill_tokens_per_s": 250.0, "pull_tokens_per_s": 10_000.0},
    "gpu": {"block_size": 512, "prefill_tokens_per_s": 10_000.0, "pull_tokens_per_s": 60_000.0},
}
LONG = prompt(document=64)


@pytest.fixture(params=MACHINES)
def new_fleet(request):
    return lambda *arguments, **stats: ScriptedFleet(*arguments, **MACHINES[request.param] | stats)


def busy(fleet, num_blocks=2000):
    return {"queued_tokens": num_blocks * fleet.block_size, "num_waiting": 8, "num_running": 8}


def test_a_prefix_goes_to_the_worker_that_holds_it(new_fleet):
    fleet = new_fleet(3)
    first = fleet.serve(prompt(document=16, a=1))
    second = fleet.serve(prompt(document=16, b=1))
    assert second.member == first.member
    assert (first.hint, second.hint) == (CacheHint(), CacheHint(0, 16))


@pytest.mark.parametrize("at_once", [False, True], ids=["one by one", "at once"])
def test_load_stays_even_when_every_request_has_one_system_prompt(new_fleet, at_once):
    fleet = new_fleet(4)
    send = fleet.place if at_once else fleet.serve
    worker_ids = [send(prompt(system=32, **{f"user{n}": 4})).member.worker_id for n in range(200)]
    assert max(Counter(worker_ids).values()) <= 1.1 * 200 / 4


def test_one_busy_worker_does_not_scatter_the_prefixes_of_idle_ones(new_fleet):
    fleet = new_fleet(4)
    fleet.report(0, stats=busy(fleet))
    for worker_id in 1, 2, 3:
        fleet.store(worker_id, prompt(**{f"chat{worker_id}": 8}))
    for worker_id in 3, 1, 1, 2, 3:
        assert fleet.serve(prompt(**{f"chat{worker_id}": 10})).member.worker_id == worker_id


@pytest.mark.parametrize("num_workers", [2, 8])
@pytest.mark.parametrize("tail_blocks", [0, 2, 30])
def test_a_cold_burst_computes_its_prefix_once(new_fleet, num_workers, tail_blocks):
    fleet = new_fleet(num_workers)
    prompts = [prompt(document=64, **{f"user{n}": tail_blocks}) for n in range(32)]
    first, *others = (fleet.place(hashes, max_tokens=256) for hashes in prompts)
    assert first.hint.source is None
    for placement in others:
        source = placement.hint.source
        if placement.member == first.member:
            assert source is None
        else:
            assert (source.address, source.num_blocks) == (first.member.address, 64)
            assert source.wait_s > 64 * fleet.block_size / 10_000
    if tail_blocks:
        assert any(placement.member != first.member for placement in others)


def test_a_prefix_that_is_half_written_is_awaited_whole(new_fleet):
    fleet = new_fleet(2)
    fleet.place(LONG)
    half = {"queued_tokens": 32 * fleet.block_size, "num_running": 1}
    fleet.store(0, LONG[:32], accepted=(fleet.key,), stats=half, draining=True)
    source = fleet.place(LONG).hint.source
    assert source.num_blocks == 64 and source.wait_s > 0


def test_a_prefix_behind_a_long_queue_is_not_awaited(new_fleet):
    fleet = new_fleet(2)
    fleet.report(0, stats=busy(fleet))
    fleet.place(LONG, excluded=(1,))
    placement = fleet.place(LONG)
    assert (placement.member.worker_id, placement.hint) == (1, CacheHint())


def test_a_busy_holder_lends_its_prefix(new_fleet):
    fleet = new_fleet(2)
    fleet.store(0, LONG, stats=busy(fleet))
    placement = fleet.place(prompt(document=70))
    assert (placement.member.worker_id, placement.hint) == (
        1,
        CacheHint(64, 64, PullSource("0", 64)),
    )


def test_a_draining_worker_lends_but_an_unreachable_one_does_not(new_fleet):
    fleet = new_fleet(2)
    fleet.store(0, LONG, draining=True)
    assert fleet.place(LONG).hint.source == PullSource("0", 64)
    fleet.state.release(fleet.key)
    assert fleet.place(LONG, excluded=(0, 99)).hint.source is None
    assert fleet.place(LONG, excluded=(1,)) is None


def test_a_new_worker_warms_up_by_pulling(new_fleet):
    fleet = new_fleet(1)
    for n in range(20):
        fleet.serve(prompt(system=64, **{f"user{n}": 2}))
    fleet.start(1)
    placement = fleet.serve(prompt(system=64, newcomer=2))
    assert (placement.member.worker_id, placement.hint.source) == (1, PullSource("0", 64))


def test_a_pull_that_is_slower_than_computing_is_not_made_until_its_rate_is_old():
    fleet = ScriptedFleet(2, prefill_tokens_per_s=1000.0, pull_tokens_per_s=900.0)
    fleet.store(0, LONG, stats=busy(fleet))
    assert fleet.place(LONG).hint == CacheHint(64, 64)
    fleet.state.release(fleet.key)
    fleet.now += PULL_RATE_LIFE_S + 1
    fleet.report(0, stats=busy(fleet))
    fleet.report(1)
    assert fleet.place(LONG).hint.source == PullSource("0", 64)


def test_conversations_share_the_pools_evenly_and_stay_where_they_are(new_fleet):
    fleet, homes = new_fleet(2), {}
    for turn in range(12):
        for n in range(10):
            worker_id = fleet.serve(prompt(**{f"user{n}": 10 + 3 * turn})).member.worker_id
            assert homes.setdefault(n, worker_id) == worker_id
    assert Counter(homes.values()) == {0: 5, 1: 5}


def test_documents_that_just_fit_the_pools_are_not_copied_however_popular(new_fleet):
    fleet, homes = new_fleet(2, free_blocks=300), {}
    for turn in range(12):
        for n in range(8):
            hashes = prompt(**{f"document{n}": 64, f"question{turn}": 1})
            worker_id = fleet.serve(hashes).member.worker_id
            assert homes.setdefault(n, worker_id) == worker_id
            fleet.report(1 - worker_id)
            fleet.report(worker_id, stats=busy(fleet, num_blocks=20))


def test_a_conversation_waits_a_little_rather_than_be_copied(new_fleet):
    fleet = new_fleet(2)
    fleet.store(0, LONG, stats={"queued_tokens": 32 * fleet.block_size, "num_running": 1})
    assert fleet.place(prompt(document=66)).member.worker_id == 0


def test_an_evicted_conversation_returns_to_the_worker_that_knows_it(new_fleet):
    fleet = new_fleet(3)
    fleet.store(1, LONG)
    fleet.store(1, LONG, DEVICE_REMOVED)
    placement = fleet.place(prompt(document=70))
    assert (placement.member.worker_id, placement.hint) == (1, CacheHint(0, 64))


def test_the_device_beats_the_host_tier_which_beats_nothing(new_fleet):
    fleet = new_fleet(3)
    fleet.store(1, LONG, HOST_STORED)
    fleet.store(2, LONG)
    assert fleet.place(LONG).member.worker_id == 2
    assert fleet.place(LONG, excluded=(2,)).member.worker_id == 1


@pytest.mark.parametrize(
    "load",
    [{"queued_tokens": 500}, {"num_running": 20}, {"free_blocks": 10, "running_blocks": 9990}],
    ids=["queue", "decoding", "no room"],
)
def test_a_new_prompt_avoids_a_loaded_worker(new_fleet, load):
    fleet = new_fleet(2)
    fleet.report(0, stats=load)
    assert fleet.place(LONG).member.worker_id == 1


def test_an_accepted_request_counts_once():
    fleet = ScriptedFleet(2, "least-loaded")
    fleet.report(1, stats={"queued_tokens": 1500, "num_waiting": 1})
    fleet.place(LONG)
    fleet.report(0, accepted=(fleet.key,), stats={"queued_tokens": 1029, "num_waiting": 1})
    assert [fleet.place(prompt(**{name: 64})).member.worker_id for name in "ab"] == [0, 1]


ENDINGS = {
    "settled": lambda fleet: fleet.report(0, settled=(fleet.key,), stats={"num_running": 1}),
    "released": lambda fleet: fleet.state.release(fleet.key),
    "accepted by a worker that is now idle": lambda fleet: fleet.report(0, accepted=(fleet.key,)),
    "never delivered": lambda fleet: fleet.state.expire(fleet.now + 1),
    "its worker gone": lambda fleet: fleet.state.disconnect(fleet.members[0]),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_prefix_in_flight_is_forgotten_when_its_request_ends_without_it(ending):
    fleet = ScriptedFleet(1)
    fleet.place(LONG)
    fleet.now = 10
    fleet.report(0)
    assert fleet.state.match(LONG).expected[0] == 64
    ENDINGS[ending](fleet)
    match = fleet.state.match(LONG)
    assert (match.expected[0], match.num_seen) == (0, 0)
    fleet.state.check_invariants()


def test_a_prefix_stays_in_flight_while_another_request_needs_it():
    fleet = ScriptedFleet(2)
    first = fleet.place(LONG)
    fleet.place(LONG)
    fleet.state.release(1)
    assert fleet.place(LONG).member == first.member


def test_flights_are_bounded(monkeypatch):
    monkeypatch.setattr(flights, "MAX_FLIGHTS", 10)
    monkeypatch.setattr(flights, "MAX_PENDING_BLOCKS", 100)
    fleet = ScriptedFleet(2)
    for size, bound in (1, 10), (50, 100):
        prompts = [prompt(**{f"user{size}_{n}": size}) for n in range(30)]
        for hashes in prompts:
            fleet.place(hashes)
        expected = [fleet.state.match(hashes).expected.max() for hashes in prompts]
        assert sum(expected) == sum(expected[-bound // size :]) == bound
    fleet.state.check_invariants()


def test_requests_that_bypass_the_cache_are_spread(new_fleet):
    fleet = new_fleet(3)
    assert {fleet.place(prompt(), tail=100).member.worker_id for _ in range(3)} == {0, 1, 2}


def test_round_robin_takes_turns_among_those_that_can():
    fleet = ScriptedFleet(4, "round-robin")
    fleet.report(2, draining=True)
    assert [fleet.place(LONG).member.worker_id for _ in range(5)] == [0, 1, 3, 0, 1]


@pytest.mark.parametrize("routing", ["round-robin", "least-loaded"])
def test_a_baseline_ignores_the_cache_and_makes_no_pull_but_gives_a_hint(routing):
    fleet = ScriptedFleet(2, routing)
    fleet.store(1, LONG)
    fleet.store(1, LONG[40:], DEVICE_REMOVED)
    placement = fleet.place(LONG)
    assert (placement.member.worker_id, placement.hint) == (0, CacheHint(40, 64))


def test_no_placement_waits_for_a_compilation(new_fleet):
    fleet = new_fleet(2)
    fleet.now = 3
    for _ in range(40):
        fleet.place(LONG, max_tokens=10**6, num_choices=4)
    kernels = (
        placement_ops.place_all,
        flights._note,
        flights._set_unindexed,
        index_ops.change_pending,
    )
    assert [len(kernel.signatures) for kernel in kernels] == [1] * 4


def test_a_new_prompt_goes_where_it_evicts_the_least_worth(new_fleet):
    def full(level):
        by_worth = tuple(300 * (each == level) for each in range(NUM_WORTH_LEVELS))
        return {"free_blocks": 0, "cached_blocks": 300, "blocks_by_worth": by_worth}

    fleet = new_fleet(2, free_blocks=300)
    for n in range(10):
        fleet.now += 10
        fleet.serve(prompt(**{f"user{n}": 64}))
    for due_soon in 0, 1, 1, 0:
        fleet.report(due_soon, stats=full(3))
        fleet.report(1 - due_soon, stats=full(12) | busy(fleet, num_blocks=20))
        assert fleet.place(prompt(newcomer=64)).member.worker_id == 1 - due_soon
        fleet.state.release(fleet.key)

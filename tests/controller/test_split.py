"""Which prompts go to a prefill worker, and where their streams go on."""

import pytest

from support.placement import ScriptedFleet, prompt
from warmfleet.controller.split import MAX_STREAMS_SPARED
from warmfleet.wire.placement import PullSource

MACHINES = {
    "unmeasured": {},
    "cpu": {"prefill_tokens_per_s": 300.0, "decode_tokens_per_s": 60.0, "pull_tokens_per_s": 1e4},
    "gpu": {"prefill_tokens_per_s": 2e4, "decode_tokens_per_s": 400.0, "pull_tokens_per_s": 2e5},
}
LONG = prompt(document=256)
STREAMS = {"num_running": 4}


@pytest.fixture(params=MACHINES)
def fleet(request):
    """Slot 0 is the prefill worker. The two others have streams."""
    fleet = ScriptedFleet(3, prefill_workers=1, **MACHINES[request.param])
    for worker_id in 1, 2:
        fleet.report(worker_id, stats=STREAMS)
    return fleet


def is_split(placement):
    assert placement.is_prefill_only == (placement.member.worker_id == 0)
    return placement.is_prefill_only


def test_a_long_prompt_is_computed_apart_and_pulled_before_the_index_has_it(fleet):
    assert is_split(fleet.place(LONG))
    curve_tokens = fleet.state.index_stats().curve_prompt_tokens
    rest = fleet.place(LONG, tail=6, prefilled_on=0)
    assert not is_split(rest)
    assert rest.hint.source == PullSource("0", len(LONG), 0.0)
    assert fleet.state.index_stats().curve_prompt_tokens == curve_tokens > 0
    fleet.state.check_invariants()


def test_a_short_prompt_and_a_cached_one_stay_together(fleet):
    assert not is_split(fleet.place(prompt(question=2)))
    fleet.store(2, LONG, stats=STREAMS)
    assert not is_split(fleet.place(prompt(document=256, question=1)))


def test_a_prompt_that_the_prefill_worker_has_is_only_pulled(fleet):
    fleet.store(0, LONG)
    placement = fleet.place(LONG)
    assert not is_split(placement)
    assert placement.hint.source.address == "0"


def test_a_conversation_that_grows_a_lot_comes_back_to_its_worker(fleet):
    fleet.store(2, LONG, stats=STREAMS)
    longer = prompt(document=256, result=256)
    first = fleet.place(longer)
    assert is_split(first)
    assert first.hint.source == PullSource("2", len(LONG))
    assert fleet.place(longer, prefilled_on=0).member.worker_id == 2


def test_an_idle_decode_worker_computes_a_long_prompt_itself(fleet):
    fleet.report(2)
    assert fleet.place(LONG).member.worker_id == 2


def test_prompts_overflow_from_a_prefill_worker_whose_queue_is_too_long(fleet):
    for worker_id in 1, 2:
        fleet.report(worker_id, stats={"num_running": 100, "decode_tokens_per_s": 1e4})
    splits = [is_split(fleet.place(prompt(**{f"text{n}": 256}))) for n in range(20)]
    assert splits.index(False) == MAX_STREAMS_SPARED


def test_nothing_is_split_if_pulling_is_slower_than_computing():
    fleet = ScriptedFleet(
        2, prefill_workers=1, prefill_tokens_per_s=1e4, pull_tokens_per_s=5e3, **STREAMS
    )
    assert not is_split(fleet.place(LONG))


def test_a_request_for_one_token_ends_on_the_prefill_worker(fleet):
    placement = fleet.place(LONG, max_tokens=1)
    assert (placement.member.worker_id, placement.is_prefill_only) == (0, False)


def test_either_kind_of_worker_serves_alone(fleet):
    assert not is_split(fleet.place(LONG, excluded=(0,)))
    for hashes, fields in (prompt(other=256), {}), (prompt(hi=1), {}), (LONG, {"prefilled_on": 0}):
        placement = fleet.place(hashes, excluded=(1, 2), **fields)
        assert (placement.member.worker_id, placement.is_prefill_only) == (0, False)


def test_a_prefill_worker_that_is_gone_is_not_pulled_from(fleet):
    assert is_split(fleet.place(LONG))
    fleet.state.disconnect(fleet.members[0])
    assert fleet.place(LONG, prefilled_on=0).hint.source is None

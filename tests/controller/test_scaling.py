from dataclasses import replace

import pytest

from support.placement import ScriptedFleet, prompt
from warmfleet.controller.scaling import Autoscaler, Reading, SizeLimits
from warmfleet.core.errors import ConfigError
from warmfleet.core.options import FleetOptions
from warmfleet.wire.placement import Member
from warmfleet.wire.reports import WorkerStats
from warmfleet.wire.status import IndexStats

RATE = 1000  # prompt tokens that a worker computes in a second
DELAY_S = 300


def limits(**options):
    return SizeLimits.of(FleetOptions(**options))


class Loaded:
    """A fleet under an autoscaler, which has at most `room` of the workers that it asks for."""

    def __init__(self, workers, room=99, **options):
        self.size, self.room, self.now_s, self.resizes = workers, room, 0.0, []
        self.scaler = Autoscaler(limits(workers=workers, max_workers=20, **options), 8, DELAY_S)
        self.computed, self.index = [0] * 20, IndexStats(curve_hit_tokens=(0,) * 5)

    def run(self, seconds, work=0.0, work_at_half=None, is_heard=True, worker_ids=None, **stats):
        """`work` keeps so many workers computing, and `work_at_half` would with half the cache."""
        idle = WorkerStats(free_blocks=100, prefill_tokens_per_s=RATE)
        prompt_tokens = 100 * 5 * RATE
        hits = [prompt_tokens - 5 * RATE * each for each in (work_at_half or work, *[work] * 4)]
        for _ in range(seconds // 5):
            self.now_s += 5
            up = range(min(self.size, self.room))
            for worker_id in worker_ids or up:
                self.computed[worker_id] += 5 * RATE * work / len(worker_ids or up)
            self.index = IndexStats(
                curve_prompt_tokens=self.index.curve_prompt_tokens + prompt_tokens,
                curve_hit_tokens=tuple(map(sum, zip(hits, self.index.curve_hit_tokens))),  # noqa: B905
            )
            workers = {
                Member(worker_id, 1, ""): replace(
                    idle, computed_prompt_tokens=self.computed[worker_id], **stats
                )
                for worker_id in up
            }
            reading = Reading(workers, self.index) if is_heard else None
            if resize := self.scaler.decide(reading, self.size, self.now_s):
                self.size = resize.size
                self.resizes.append(resize)
        return self.size


def test_it_grows_to_the_load_stays_there_and_shrinks_only_after_the_delay():
    fleet = Loaded(2)
    assert fleet.run(300, work=6) == 8
    assert "with 2, a prompt would wait" in fleet.resizes[0].reason
    count = len(fleet.resizes)
    assert (fleet.run(3000, work=6), len(fleet.resizes)) == (8, count)
    assert fleet.run(DELAY_S - 5, work=0) == 8
    assert fleet.run(4 * DELAY_S, work=0) == 1
    assert "no more than 1 were needed for 300 s" in fleet.resizes[-1].reason


def test_it_keeps_workers_whose_cache_spares_more_than_the_others_could_compute():
    assert Loaded(8).run(3000, work=1) == 2
    assert Loaded(8).run(3000, work=1, work_at_half=7.5) == 8


def test_a_backlog_counts_before_any_of_it_is_computed():
    fleet = Loaded(1)
    assert fleet.run(10, queued_tokens=300 * RATE) > 5
    assert "faster than they are computed" in fleet.resizes[0].reason


@pytest.mark.parametrize(
    "stats", [{"num_running": 8}, {"num_running": 1, "running_blocks": 99, "free_blocks": 1}]
)
def test_it_grows_when_sequences_lack_rows_or_blocks(stats):
    fleet = Loaded(2, room=2)
    assert fleet.run(300, **stats) == 3
    assert "short of room" in fleet.resizes[0].reason


def test_blocks_that_only_pins_hold_keep_no_worker():
    assert Loaded(4).run(1000, running_blocks=99, free_blocks=1) == 1


def test_workers_that_never_come_are_asked_for_once_and_given_up_with_the_load():
    fleet = Loaded(2, room=2)
    assert fleet.run(300, work=2) == fleet.run(3000, work=2) == 3
    assert fleet.run(1000, work=0.1) == 1


def test_with_no_controller_the_size_stays_and_the_delay_starts_again():
    fleet = Loaded(4)
    fleet.run(DELAY_S - 20)
    assert fleet.run(1000, is_heard=False) == fleet.run(DELAY_S - 20) == 4
    assert fleet.run(30) < 4


def test_a_controller_whose_totals_start_again_changes_nothing():
    fleet = Loaded(8)
    fleet.run(1000, work=1, work_at_half=7.5)
    fleet.index = IndexStats(curve_hit_tokens=(0,) * 5)
    assert (fleet.run(1000, work=1, work_at_half=7.5), fleet.resizes) == (8, [])


def test_idle_prefill_workers_neither_hide_the_others_load_nor_leave():
    fleet = Loaded(5, prefill_workers=4)
    assert fleet.run(600, work=1, worker_ids=[4]) == 6
    assert fleet.run(2000) == 5
    assert limits(workers=4, prefill_workers=2).order_leavers(range(4), {1, 2, 3}, [1, 2]) == [3, 2]


def test_a_new_worker_is_told_to_pull_a_hot_prefix():
    fleet = ScriptedFleet(1)
    fleet.store(0, prompt(system=64))
    fleet.start(1)
    placements = [fleet.place(prompt(system=64, **{f"user{n}": 8})) for n in range(8)]
    first = next(each for each in placements if each.member.worker_id == 1)
    assert (first.hint.source.address, first.hint.source.num_blocks) == ("0", 64)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"min_workers": 2, "max_workers": 5}, (2, 2, 5)),
        ({"workers": 9, "max_workers": 5}, (5, 1, 5)),
        ({"workers": 4, "min_workers": 2}, (4, 2, 4)),
        ({"prefill_workers": 2, "max_workers": 5}, (3, 3, 5)),
    ],
)
def test_a_fleet_starts_within_its_bounds(options, sizes):
    found = limits(**options)
    assert (found.first, found.least, found.most) == sizes
    assert found.refusal(found.least) is found.refusal(found.most) is None
    assert "--max-workers" in found.refusal(found.most + 1)


def test_scaling_by_hand_leaves_a_worker_that_decodes():
    found = limits(workers=4, prefill_workers=2)
    assert found.refusal(3) is None and "only prefill" in found.refusal(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_workers": 3, "max_workers": 2}, "more than --max-workers 2"),
        ({"min_workers": 2}, "needs --max-workers"),
        ({"workers": 2, "prefill_workers": 2}, "with --workers 2"),
        ({"workers": 4, "min_workers": 2, "prefill_workers": 2}, "with --min-workers 2"),
        ({"max_workers": 2, "prefill_workers": 2}, "with --max-workers 2"),
        ({"workers": 2, "prefill_workers": 1, "routing": "round-robin"}, "cache-aware"),
    ],
)
def test_sizes_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        limits(**options)

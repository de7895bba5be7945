"""Which worker leaves, and who gets its prefixes."""

import numpy as np
import pytest

from support.placement import ScriptedFleet, prompt
from warmfleet.cache.events import HOST_STORED, CacheEvents
from warmfleet.controller import index
from warmfleet.controller.index import PrefixIndex
from warmfleet.controller.leaving import HandoverPlanner, rank_leavers
from warmfleet.controller.scaling import SizeLimits
from warmfleet.core.options import FleetOptions


def test_sole_blocks_are_those_that_plain_sets_give_and_a_sample_is_close(monkeypatch):
    random = np.random.default_rng(0)
    hashes = random.integers(0, 2**64, (20_000, 2), dtype=np.uint64)
    table, held = PrefixIndex(), np.zeros((7, 2, len(hashes)), bool)
    for kind, share in [(0, 0.3), (2, 0.2), (1, 0.6), (3, 0.6)]:
        for worker_id in range(7):
            chosen = random.random(len(hashes)) < share + 0.04 * worker_id
            table.apply(worker_id, CacheEvents.of(hashes[chosen], kind))
            held[worker_id, kind // 2, chosen] = kind % 2 == 0
    table.add_pending(0, hashes[:500], 1)
    has = held.any(1)
    has[0, :500] = True
    expected = (has & (has.sum(0) == 1)).sum(1)
    assert table.count_sole_blocks().tolist() == expected.tolist()
    monkeypatch.setattr(index, "_SAMPLED_BUCKETS", 2**14)
    assert table.count_sole_blocks() == pytest.approx(expected, rel=0.25)


def test_the_worker_whose_blocks_others_have_too_leaves_first():
    fleet = ScriptedFleet(4)
    assert rank_leavers(fleet.state) == [3, 2, 1, 0]
    fleet.store(0, prompt(system=50))
    fleet.store(1, prompt(system=50, alice=4), HOST_STORED)
    fleet.store(2, prompt(bob=30))
    fleet.store(3, prompt(carol=10))
    assert rank_leavers(fleet.state) == [0, 1, 3, 2]


def test_blocks_that_will_be_reused_and_work_count_for_more_than_one_offs():
    fleet, by_worth = ScriptedFleet(4), (0, 0, 20) + (0,) * 13
    fleet.store(0, prompt(scan=100), stats={"cached_blocks": 100})
    fleet.store(1, prompt(chat=20), stats={"cached_blocks": 20, "blocks_by_worth": by_worth})
    fleet.report(2, stats={"running_blocks": 30})
    fleet.report(3, stats={"queued_tokens": 16 * 40})
    assert rank_leavers(fleet.state) == [0, 1, 2, 3]


def test_workers_that_are_not_up_leave_before_any_and_a_silent_controller_means_the_highest():
    order_leavers = SizeLimits.of(FleetOptions()).order_leavers
    assert order_leavers(range(4), {0, 1, 3}, [1, 3, 0]) == [2, 1, 3, 0]
    assert order_leavers(range(4), {0, 1, 3}, []) == [2, 3, 1, 0]


def name_heirs(fleet, *prefixes):
    heirs = HandoverPlanner(fleet.state, 0)
    return [heir and heir.worker_id for heir in map(heirs.name, prefixes)]


def test_a_prefix_goes_where_most_of_it_is_or_will_be_and_nowhere_if_it_is_whole():
    fleet = ScriptedFleet(4)
    fleet.store(2, prompt(system=8))
    fleet.report(3, draining=True)
    chats = [prompt(system=8, a=2), prompt(tools=9, b=2), prompt(tools=9, c=2), prompt(other=3)]
    assert name_heirs(fleet, *chats, prompt(system=8), prompt(tools=9)) == [2, 1, 1, 2, None, None]


def test_a_full_heir_gives_up_only_the_leavers_share_of_its_cache():
    fleet = ScriptedFleet(2, free_blocks=2, cached_blocks=20)
    prefixes = prompt(a=8), prompt(b=5), prompt(c=4), prompt(d=1)
    assert name_heirs(fleet, *prefixes) == [1, None, 1, None]
    assert name_heirs(ScriptedFleet(1), prompt(a=8)) == [None]

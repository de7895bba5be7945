"""Placement's reasons, and how it treats idle work and requests that keep nothing."""

import numpy as np
import pytest

from support.placement import ScriptedFleet, prompt
from warmfleet.wire.placement import CacheHint, PlacementReason

SESSION = prompt(system=4, alice=60)


def memory_of(fleet):
    """Every array in which placement could keep something of a prompt, and the curve's totals."""
    placer, index = fleet.state._placer, fleet.state.index.arrays
    arrays = [placer._heat[:-1], placer.flights.log.pending[:4096], index.table, index.pending]
    return [array.tobytes() for array in arrays], fleet.state.index_stats().curve_prompt_tokens


def test_a_placement_says_why():
    fleet = ScriptedFleet(prefill_tokens_per_s=1000)
    first = fleet.serve(SESSION)
    assert first.reason is PlacementReason.NEW
    assert fleet.serve(SESSION).reason is PlacementReason.PREFIX
    holder = first.member.worker_id
    fleet.report(holder, stats={"queued_tokens": 10**6, "num_waiting": 9})
    assert fleet.serve(SESSION).reason is PlacementReason.PULL

    slow_link = ScriptedFleet(prefill_tokens_per_s=1000, pull_tokens_per_s=1)
    slow_link.store(0, SESSION, stats={"queued_tokens": 10**6, "num_waiting": 9})
    assert slow_link.place(SESSION).reason is PlacementReason.BUSY
    assert ScriptedFleet(routing="round-robin").place(SESSION).reason is PlacementReason.RULE


@pytest.mark.parametrize("routing", ["cache-aware", "round-robin"])
def test_idle_work_goes_to_its_prefix_however_busy_and_changes_nothing(routing):
    fleet = ScriptedFleet(3, routing, prefill_workers=1)
    fleet.store(2, SESSION[:40], stats={"queued_tokens": 10**6, "num_running": 50})
    fleet.store(1, SESSION[:4])
    before, loads = memory_of(fleet), fleet.state._placer._loads.copy()
    placement = fleet.place(SESSION, is_idle=True)
    assert placement.member.worker_id == 2
    assert placement.hint == CacheHint() and not placement.is_prefill_only
    assert memory_of(fleet) == before
    assert np.array_equal(fleet.state._placer._loads, loads)
    assert fleet.place(SESSION, is_idle=True, excluded=(2,)) is None


def test_a_request_that_keeps_nothing_finds_its_prefix_and_leaves_no_hash():
    fleet = ScriptedFleet(3, prefill_workers=1, num_running=8)
    fleet.store(2, SESSION[:40])
    before = memory_of(fleet)
    placement = fleet.place(SESSION, keeps_nothing=True)
    assert placement.member.worker_id == 2 and not placement.is_prefill_only
    assert fleet.state.match(SESSION).expected.max() == 40
    assert memory_of(fleet) == before
    fleet.place(SESSION)
    assert memory_of(fleet) != before

"""Placement knows which disk has a prefix, and which workers can read that disk."""

from support.placement import ScriptedFleet, prompt
from warmfleet.cache.events import DEVICE_REMOVED, DISK_REMOVED, DISK_STORED
from warmfleet.wire.placement import PlacementReason

SESSION = prompt(alice=200)
TURN = prompt(alice=200, more=3)


def fleet_with_disks(*disk_ids):
    fleet = ScriptedFleet(len(disk_ids), prefill_tokens_per_s=1000, disk_tokens_per_s=20_000)
    for worker_id, disk_id in enumerate(disk_ids):
        fleet.report(worker_id, stats={"disk_id": disk_id})
    return fleet


def test_a_session_goes_to_a_worker_that_can_read_the_disk_that_has_it():
    fleet = fleet_with_disks(11, 22, 22)
    fleet.store(1, SESSION, DISK_STORED, stats={"disk_id": 22, "queued_tokens": 500})
    placement = fleet.place(TURN)
    assert (placement.member.worker_id, placement.reason) == (2, PlacementReason.DISK)
    assert fleet.state._placer._loads["queued_tokens"][2] == 3 * 16 + 5
    assert fleet.state.index_stats().entries == 0
    fleet.state.check_invariants()


def test_a_disk_that_is_slow_or_has_lost_the_prefix_draws_nobody():
    slow = fleet_with_disks(11, 22)
    slow.store(1, SESSION, DISK_STORED, stats={"disk_id": 22, "disk_tokens_per_s": 100})
    assert slow.place(TURN).reason is PlacementReason.NEW

    emptied = fleet_with_disks(11, 22)
    emptied.store(1, SESSION, DISK_STORED, stats={"disk_id": 22})
    emptied.store(0, SESSION, DISK_REMOVED, stats={"disk_id": 11})
    assert emptied.place(TURN, keeps_nothing=True).reason is PlacementReason.DISK
    emptied.store(1, SESSION, DISK_REMOVED, stats={"disk_id": 22})
    assert emptied.place(TURN).reason is PlacementReason.NEW


def test_a_reset_forgets_the_disks():
    fleet = fleet_with_disks(11, 22)
    fleet.store(1, SESSION, DISK_STORED, stats={"disk_id": 22})
    fleet.state.reset()
    assert fleet.place(TURN).reason is PlacementReason.NEW


def test_a_session_on_a_shared_disk_does_not_queue_for_the_worker_that_evicted_it():
    def worker_of_turn(is_on_disk):
        fleet = fleet_with_disks(11, 11)
        busy = {"disk_id": 11, "queued_tokens": 1500}
        fleet.store(0, SESSION, stats=busy)
        fleet.store(0, SESSION, DEVICE_REMOVED, stats=busy)
        if is_on_disk:
            fleet.store(0, SESSION, DISK_STORED, stats=busy)
        return fleet.place(TURN).member.worker_id

    assert (worker_of_turn(False), worker_of_turn(True)) == (0, 1)


def test_a_session_stays_where_it_is_on_the_device():
    fleet = fleet_with_disks(11, 11)
    fleet.store(1, SESSION, DISK_STORED, stats={"disk_id": 11})
    fleet.store(1, SESSION, stats={"disk_id": 11, "queued_tokens": 500})
    assert fleet.place(TURN).reason is PlacementReason.PREFIX

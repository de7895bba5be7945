from dataclasses import replace

import numpy as np
import pytest

from support.placement import ScriptedFleet, entries, prompt
from warmfleet.cache.events import DEVICE_REMOVED, DEVICE_STORED, CacheEvents, digest_of
from warmfleet.cache.pool import BlockPool
from warmfleet.controller.state import ASK_AGAIN_S, ControllerState
from warmfleet.wire.placement import CacheHint, Member, PlaceRequest
from warmfleet.wire.reports import EngineNews, WorkerReport, WorkerStats

CHAT = prompt(chat=8)
STORED = CacheEvents.of(CHAT, DEVICE_STORED)


def test_a_worker_gets_no_request_until_its_snapshot_is_in():
    fleet = ScriptedFleet(0)
    assert fleet.start(0, is_snapshot=False)
    assert not fleet.store(0, CHAT)
    assert fleet.place(CHAT) is None
    assert fleet.state.members() == fleet.state.workers() == ()
    assert not fleet.report(0, STORED, is_snapshot=True)
    assert fleet.place(CHAT).member == fleet.members[0]
    assert fleet.state.workers()[0].indexed_blocks == 8
    assert fleet.state.index_stats().gap_repairs == 0


def test_a_gap_asks_for_one_snapshot_and_again_only_if_none_comes():
    fleet = ScriptedFleet(1)
    fleet.write_report(0, STORED)
    assert [fleet.report(0) for _ in range(3)] == [True, False, False]
    assert fleet.place(CHAT) is not None
    fleet.now += ASK_AGAIN_S
    assert fleet.report(0)
    assert not fleet.report(0, STORED, is_snapshot=True)
    stats = fleet.state.index_stats()
    assert (stats.entries, stats.gap_repairs, stats.drift_repairs) == (8, 1, 0)


def test_a_repeated_report_changes_nothing():
    fleet = ScriptedFleet(1)
    report = fleet.write_report(0, STORED)
    fleet.state.apply(report, 0)
    fleet.store(0, CHAT, DEVICE_REMOVED)
    assert not fleet.state.apply(report, 0)
    assert (fleet.state.index_stats().entries, fleet.state.index_stats().events) == (0, 16)


def test_a_digest_finds_drift_which_is_mended_and_counted():
    fleet = ScriptedFleet(1)
    assert not fleet.report(0, STORED, digest=digest_of(STORED))
    truth = CacheEvents.of(CHAT[:3], DEVICE_STORED)
    assert fleet.report(0, digest=digest_of(truth))
    assert not fleet.report(0, truth, is_snapshot=True, digest=digest_of(truth))
    assert (fleet.state.index_stats().entries, fleet.state.index_stats().drift_repairs) == (3, 1)


def test_a_restarted_workers_old_entries_are_gone_before_it_gets_a_request():
    fleet = ScriptedFleet(1)
    fleet.store(0, CHAT)
    fleet.place(prompt(chat=20))
    late, old = fleet.write_report(0, STORED, is_snapshot=True), fleet.members[0]
    fleet.start(0, epoch=2, is_snapshot=False)
    assert fleet.place(CHAT) is None
    fleet.report(0, is_snapshot=True)
    assert not fleet.state.apply(late, 0)
    fleet.state.disconnect(old)
    assert fleet.state.index.match(CHAT).expected[0] == 0
    assert fleet.place(CHAT).member.epoch == 2


def test_a_reset_empties_the_index_without_traffic_and_remembers_nothing():
    fleet = ScriptedFleet(2)
    fleet.store(0, CHAT)
    fleet.store(0, CHAT[4:], DEVICE_REMOVED)
    fleet.place(prompt(chat=20))
    fleet.state.reset()
    assert fleet.state.index_stats().entries == 0
    assert fleet.store(0, CHAT[:4], DEVICE_REMOVED)
    assert fleet.place(prompt(chat=20), excluded=(0,)).hint == CacheHint()
    fleet.state.check_invariants()


def test_a_silent_worker_leaves_and_can_join_again():
    fleet = ScriptedFleet(2)
    fleet.store(0, CHAT)
    fleet.now = 9
    fleet.report(1)
    assert fleet.state.expire(10) == []
    assert fleet.state.expire(11) == [fleet.members[0]]
    assert (fleet.state.members(), fleet.state.index_stats().entries) == ((fleet.members[1],), 0)
    assert fleet.report(0)
    fleet.report(0, STORED, is_snapshot=True)
    assert fleet.place(CHAT).member.worker_id == 0


def test_a_draining_worker_is_listed_but_is_no_member():
    fleet = ScriptedFleet(2)
    fleet.state.apply(replace(fleet.write_report(0, draining=True), age_s=0.25), 0)
    assert fleet.state.members() == (fleet.members[1],)
    assert [worker.draining for worker in fleet.state.workers()] == [True, False]
    assert fleet.state.index_stats().lag_s == 0.25


def test_the_capacity_curve_counts_prompts_and_answers_and_survives_a_reset():
    fleet = ScriptedFleet(2, free_blocks=5, host_free_blocks=5)
    fleet.place(prompt(chat=4))
    fleet.store(0, CHAT)
    fleet.place(prompt(other=8))
    fleet.place(CHAT)
    fleet.state.reset()
    fleet.place(CHAT)
    stats = fleet.state.index_stats()
    assert stats.curve_prompt_tokens == 28 * 16 + 4 * 5
    assert stats.curve_hit_tokens == (2 * 16, *[8 * 16] * 4)


class Worker:
    """A real pool in each tier, and the numbering of its reports."""

    def __init__(self, worker_id, epoch):
        self.member = Member(worker_id, epoch, str(worker_id))
        self.pools = [BlockPool(40, tier=tier) for tier in (0, 1)]
        self.sequence = 0
        self.owes_snapshot = False
        self.settled = []

    def serve(self, key, hashes, tier):
        pool = self.pools[tier]
        found = pool.lookup(hashes)
        pool.touch(found)
        new = pool.allocate(len(hashes) - len(found))
        pool.register(new, hashes[len(found) :], written=True)
        pool.free(np.concatenate([found, new]))
        self.settled.append(key)

    def blocks(self):
        return CacheEvents.join(*(pool.snapshot() for pool in self.pools))

    def report(self, with_digest):
        parts = [pool.drain_events() for pool in self.pools]
        is_snapshot = self.owes_snapshot or not self.sequence or any(p is None for p in parts)
        news = EngineNews(
            WorkerStats(free_blocks=40),
            self.blocks() if is_snapshot else CacheEvents.join(*parts),
            is_snapshot,
            digest_of(self.blocks()) if with_digest else None,
            settled=tuple(self.settled),
        )
        self.sequence, self.owes_snapshot, self.settled = self.sequence + 1, False, []
        return WorkerReport(self.member, self.sequence, news)


@pytest.mark.parametrize("seed", range(6))
def test_after_lost_repeated_and_late_reports_and_restarts_the_index_equals_the_pools(seed):
    random = np.random.default_rng(seed)
    state = ControllerState("cache-aware", 16, hang_timeout_s=10)
    workers, wire, now = [Worker(worker_id, 1) for worker_id in range(7)], [], 0.0

    def deliver(report):
        if state.apply(report, now):
            workers[report.member.worker_id].owes_snapshot = True

    for key in range(700):
        now += 0.05
        hashes = prompt(system=2, **{f"user{random.integers(30)}": random.integers(1, 20)})
        if placement := state.place(PlaceRequest(key, hashes, 16 * len(hashes) + 1, 8), now):
            workers[placement.member.worker_id].serve(key, hashes, tier=random.integers(2))
        worker_id = int(random.integers(len(workers)))
        report = workers[worker_id].report(with_digest=random.random() < 0.2)
        if random.random() < 0.05:  # A bug that no sequence number shows.
            report = replace(report, news=replace(report.news, events=STORED))
        num_copies = random.choice([0, 1, 2], p=[0.1, 0.8, 0.1])
        wire += [(now + random.choice([0, 0, 0, 0.3, 2]), report) for _ in range(num_copies)]
        for _, report in sorted((w for w in wire if w[0] <= now), key=lambda w: w[0]):
            deliver(report)
        wire = [w for w in wire if w[0] > now]
        match random.integers(100):
            case 0:
                workers[worker_id] = Worker(worker_id, workers[worker_id].member.epoch + 1)
            case 1:
                state.disconnect(workers[worker_id].member)
            case 2 if key < 300:
                state = ControllerState("cache-aware", 16, hang_timeout_s=10)
        state.expire(now)
        if key % 10 == 0:
            state.check_invariants()

    for _ in range(12):  # The faults stop. There is no traffic, but idle workers still report.
        now += 1
        for report in [worker.report(with_digest=True) for worker in workers] + [
            report for _, report in wire
        ]:
            deliver(report)
        state.expire(now)
    assert state.members() == tuple(worker.member for worker in workers)
    for worker_id, worker in enumerate(workers):
        assert entries(state.index.blocks_of(worker_id)) == entries(worker.blocks())
    stats = state.index_stats()
    assert stats.entries and stats.gap_repairs and stats.drift_repairs
    assert state.index.num_pending == 0

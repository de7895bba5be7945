"""Bringing conversations back to the device. The fake runner checks every read."""

import numpy as np
import pytest

from support.engines import Driver, tokens, with_window
from support.pools import prefix, serve
from warmfleet.cache.layout import Views
from warmfleet.cache.pool import BlockPool
from warmfleet.core.ownership import ForgetOrder
from warmfleet.core.spec import FULL_ONLY
from warmfleet.workers.kv import conversations, prefetcher
from warmfleet.workers.kv.conversations import Conversations
from warmfleet.workers.scheduler.transfers import Prefix

AGENT = tokens(16 * 4 + 1)


@pytest.fixture(autouse=True)
def slices_of_two_blocks(monkeypatch):
    monkeypatch.setattr(prefetcher, "SLICE_BYTES", 2 * 16 * 16)
    monkeypatch.setattr(prefetcher, "SLICES_PER_POOL", 1)


def displaced(groups=FULL_ONLY, **options):
    """An engine whose pool has had an agent's blocks pushed out by a request that left nothing."""
    size = groups.blocks_to_run(16 * 11, 16)
    driver = Driver(num_blocks=size, groups=groups, max_num_seqs=1, speculation="off", **options)
    for _ in range(2):
        driver.generate(AGENT, 1, tenant="agent")
        driver.now_s += 1
    driver.submit(tokens(16 * 11, 1), 1, tenant="agent", keeps_nothing=True)
    while driver.stats.num_waiting or driver.stats.num_running:
        driver.mover.finish_all()
        driver.step()
    assert driver.stats.evictions >= 4 and not driver.stats.prefetched_blocks
    return driver


@pytest.mark.parametrize("groups", [FULL_ONLY, with_window(20, width=1)])
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_an_evicted_conversation_is_back_before_its_next_turn(tier, groups, tmp_path):
    lower = {"host_blocks": 32} if tier == "host" else {"disk_cache_dir": tmp_path}
    driver = displaced(groups, **lower)
    driver.now_s += 1
    driver.run()
    num_prefetched = driver.stats.prefetched_blocks
    assert num_prefetched >= 4 and not driver.stats.prefetch_hit_blocks
    answer = driver.generate(AGENT, tenant="agent")
    assert answer.is_right and answer.report.hit_local == 64 and not answer.start.fetch_s
    assert driver.stats.prefetch_hit_blocks == num_prefetched


def test_under_lru_the_next_turn_waits_for_its_blocks():
    driver = displaced(host_blocks=32, eviction="lru")
    driver.now_s += 1
    driver.run()
    answer = driver.generate(AGENT, tenant="agent")
    assert answer.report.hit_host == 64 and list(answer.start.fetch_s) == ["host"]


def test_nothing_is_copied_while_requests_run_and_none_waits_for_a_copy_that_hangs():
    driver = displaced(host_blocks=32)
    driver.now_s += 1
    driver.step()
    assert len(driver.mover.jobs) == 1
    first, second = (driver.submit(tokens(40, seed), tenant="agent") for seed in (2, 3))
    for _ in range(8):
        driver.step()
    assert first.is_right and second.is_right

    driver.mover.finish_all()
    third = driver.submit(tokens(20, 4), 8, tenant="agent")
    while third.open:
        driver.now_s += 1
        driver.step()
        driver.mover.finish_all()
        assert driver.stats.prefetched_blocks == 2


@pytest.mark.parametrize("fault", ["fails", "is forgotten", "is reset"])
def test_a_copy_that_comes_to_nothing_leaves_no_block_and_is_not_repeated(fault):
    driver = displaced(host_blocks=32)
    driver.now_s += 1
    driver.step()
    if fault == "is forgotten":
        driver.forget(ForgetOrder.of("agent"))
    elif fault == "is reset":
        driver.engine.reset_cache()
    driver.mover.finish(fail=fault == "fails")
    driver.now_s += 1
    driver.run()
    assert driver.stats.free_blocks == driver.runner.info.num_blocks
    assert not driver.stats.prefetched_blocks and driver.engine.idle_timeout_s is None


def test_a_prefetch_teaches_eviction_nothing_and_the_blocks_keep_their_age():
    pool = BlockPool(6)
    for name in range(3):
        pool.set_time(10.0 * name)
        serve(pool, prefix(name, 2))
    pool.free(pool.allocate(4))
    header = Views.of(pool.state).header
    before = header["hits"].copy(), header["waiting"].copy()
    for name, num_kept in [(0, 2), (2, 0), (9, 0), (1, 2)]:
        assert pool.cache_prefetched(pool.allocate(2), prefix(name, 2)) == num_kept
    pool.check_invariants()
    assert (header["hits"] == before[0]).all() and (header["waiting"] == before[1]).all()
    evicted = pool.hashes_of(pool.nominate(6, 6))
    assert (evicted == np.concatenate([prefix(name, 2) for name in (2, 1, 0)])).all()


def test_a_turn_replaces_its_conversations_earlier_one_and_the_oldest_make_room(monkeypatch):
    def add(hashes, num_stable_blocks):
        table.add(Prefix(hashes, num_stable_blocks=num_stable_blocks), hashes)
        taken = np.flatnonzero(table.probes.any((1, 2)))
        return sorted(len(table[index].prefix.hashes) for index in taken)

    monkeypatch.setattr(conversations, "MAX_BLOCKS", 20)
    table, system = Conversations(), prefix(0, 2)
    assert add(np.concatenate([system, prefix(1, 2), prefix(7, 1)]), 4) == [5]
    assert add(np.concatenate([system, prefix(2, 4)]), 6) == [5, 6]
    assert add(np.concatenate([system, prefix(1, 6)]), 8) == [6, 8]
    assert add(prefix(3, 9), 9) == [8, 9]

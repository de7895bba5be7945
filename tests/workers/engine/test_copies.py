"""The host tier, pulls from a peer, and lending to one."""

import numpy as np
import pytest

from support.engines import Driver, make_submission, tokens
from support.fake_runner import FakeRunner
from support.pools import reuse_hints_of
from warmfleet.cache.events import DEVICE, HOST
from warmfleet.cache.reuse_hints import LENT, UNFINISHED
from warmfleet.core.errors import ConfigError
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.placement import CacheHint, PullSource
from warmfleet.workers.kv.leases import ARRIVAL_GRACE_S, LEASE_S
from warmfleet.workers.kv.tiers import BlockStore

PREFIX = tokens(96)
HINT = CacheHint(6, 6, PullSource("peer", 6))


def puller(held=PREFIX, **options):
    driver, peer = Driver(**options), Driver()
    peer.generate(held, 0)
    driver.mover.peers["peer"] = peer
    return driver


def hashes_of(driver, prompt):
    return make_submission(driver.spec, prompt).hashes


@pytest.mark.parametrize("size", [16, 256])
@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
def test_nothing_evicted_is_lost_while_the_host_has_room(size, eviction):
    driver = Driver(block_size=size, num_blocks=8, host_blocks=40, eviction=eviction)
    prompts = [tokens(7 * size + 1, seed) for seed in range(4)]
    for _ in range(2):
        answers = [driver.submit(prompt) for prompt in prompts]
        driver.run()
    assert all(answer.is_right for answer in answers)
    assert all(answer.report.num_cached_tokens == 7 * size for answer in answers)
    assert answers[1].report == CacheReport(hit_host=7 * size, miss_tail=1)


def test_a_failed_restore_falls_back_to_computing():
    driver = Driver(num_blocks=7, host_blocks=40)
    driver.generate([*PREFIX, 1])
    driver.generate(tokens(97, seed=1))
    answer = driver.submit([*PREFIX, 1])
    for _ in range(10):
        driver.step()
        driver.mover.finish_all(fail=True)
    assert answer.is_right and answer.report == CacheReport(miss_evicted=96, miss_tail=1)


def test_steps_go_on_during_a_pull_and_a_burst_pulls_once():
    driver = puller()
    stream = driver.submit(tokens(5, seed=1), 10)
    burst = [driver.submit([*PREFIX, i], hint=HINT) for i in range(5)]
    for _ in range(3):
        driver.now_s += 1
        driver.step()
    assert len(stream.tokens[0]) == 3 and not any(answer.start for answer in burst)
    driver.run()
    assert all(answer.is_right for answer in burst)
    assert burst[0].report == CacheReport(hit_peer=96, miss_tail=1)
    assert burst[1].report == CacheReport(hit_local=96, miss_tail=1)
    stats = driver.stats
    assert (stats.pulls, stats.pulled_blocks, stats.computed_prompt_tokens) == (1, 6, 10)
    assert stats.pull_tokens_per_s == 96 / 2


def test_a_prefix_comes_from_the_device_then_the_host_then_a_peer():
    driver = puller(num_blocks=8, host_blocks=16, eviction="lru")
    driver.generate(PREFIX[:64], 0)
    driver.generate(tokens(96, seed=1), 0)
    answer = driver.generate([*PREFIX, 1], hint=HINT)
    assert answer.is_right
    assert answer.report == CacheReport(hit_local=32, hit_host=32, hit_peer=32, miss_tail=1)


def test_what_the_peer_no_longer_has_is_computed():
    answer = puller(held=PREFIX[:40]).generate([*PREFIX, 1], hint=HINT)
    assert answer.is_right
    assert answer.report == CacheReport(hit_peer=32, miss_elsewhere=64, miss_tail=1)


@pytest.mark.parametrize("mover_raises", [False, True])
def test_after_a_failed_pull_a_burst_computes_its_prefix_once(mover_raises):
    driver = puller()
    if mover_raises:
        driver.mover.pull = lambda *arguments: 1 / 0
    burst = [driver.submit([*PREFIX, i], hint=HINT) for i in range(3)]
    driver.step()
    if not mover_raises:
        driver.mover.finish(fail=True)
    driver.run()
    assert all(answer.is_right for answer in burst)
    stats = driver.stats
    assert (stats.pulls, stats.failed_pulls, stats.computed_prompt_tokens) == (1, 1, 99)


def test_cancelling_aborts_a_pull_whose_blocks_are_freed_only_when_it_has_ended():
    driver = puller()
    answer = driver.submit([*PREFIX, 1], hint=HINT)
    driver.step()
    driver.cancel(answer)
    assert driver.mover.num_aborts == 1 and driver.stats.running_blocks == 6
    driver.run()
    assert driver.stats.free_blocks == 64


def test_a_reset_discards_a_pull_in_flight():
    driver = puller()
    burst = [driver.submit([*PREFIX, i], hint=HINT) for i in range(2)]
    driver.step()
    driver.engine.reset_cache()
    driver.run()
    assert all(answer.is_right for answer in burst) and driver.mover.num_aborts == 1
    assert burst[0].report == CacheReport(miss_new=96, miss_tail=1)


def test_a_lease_spans_both_tiers_and_may_start_mid_prefix():
    driver = Driver(num_blocks=8, host_blocks=16, eviction="lru")
    driver.generate(PREFIX, 0)
    driver.generate(tokens(64, seed=1), 0)
    hashes = hashes_of(driver, PREFIX + tokens(32))
    lease = driver.engine.lend(hashes[2:]).result()
    assert lease.tiers.tolist() == [DEVICE, DEVICE, HOST, HOST]
    stored = driver.store.read(lease.tiers, lease.places).view(np.uint64)
    assert stored.ravel()[::2].tolist() == PREFIX[32:]
    assert driver.engine.give_back(lease.id) and not driver.engine.give_back(lease.id)


def test_a_lender_waits_for_a_request_that_has_yet_to_arrive():
    driver = Driver(max_num_batched_tokens=64)
    asked = driver.engine.lend(hashes_of(driver, PREFIX), wait_s=5)
    driver.submit(PREFIX)
    driver.now_s += 1
    driver.step()
    assert not asked.done()
    driver.step()
    assert len(asked.result(0).places) == 6


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_lender_stops_waiting_when_the_request_goes_or_takes_too_long(is_cancelled):
    driver = Driver(max_num_batched_tokens=16)
    producer, asked = driver.submit(PREFIX), driver.engine.lend(hashes_of(driver, PREFIX), wait_s=5)
    driver.now_s += 1
    driver.step()
    assert not asked.done() and driver.engine.idle_timeout_s == 4
    if is_cancelled:
        driver.cancel(producer)
    else:
        driver.now_s += 4
    driver.step()
    assert len(asked.result(0).places) == 1


def test_a_lender_that_has_waited_in_vain_lends_what_it_has():
    driver = Driver()
    driver.generate(PREFIX[:40])
    asked, dropped = (driver.engine.lend(hashes_of(driver, PREFIX), wait_s=5) for _ in range(2))
    dropped.cancel()
    assert driver.engine.idle_timeout_s == ARRIVAL_GRACE_S
    driver.now_s += ARRIVAL_GRACE_S
    driver.step()
    assert len(asked.result(0).places) == 2
    assert driver.engine.give_back(asked.result().id) and driver.stats.running_blocks == 0


def test_a_lease_that_is_never_given_back_expires():
    driver = Driver(num_blocks=8)
    driver.generate(PREFIX, 0)
    lease = driver.engine.lend(hashes_of(driver, PREFIX)).result()
    blocked = driver.submit(tokens(100, seed=1))
    driver.step()
    assert not driver.engine.is_busy and driver.engine.idle_timeout_s == LEASE_S
    driver.now_s += LEASE_S
    driver.run()
    assert blocked.is_right and not driver.engine.give_back(lease.id)


def test_leases_pin_at_most_half_the_pool_and_end_with_a_reset():
    driver, other = Driver(num_blocks=16), tokens(96, seed=1)
    for prompt in (PREFIX, other):
        driver.generate(prompt, 0)
    leases = [driver.engine.lend(hashes_of(driver, p)).result() for p in (PREFIX, other, PREFIX)]
    assert [len(lease.places) for lease in leases] == [6, 2, 6]
    driver.engine.reset_cache()
    assert driver.stats.free_blocks == 16 and not driver.engine.give_back(leases[0].id)


def test_the_host_cache_is_shared_among_ranks_and_checked_against_the_nodes_memory():
    runner = FakeRunner(block_bytes=1 << 20)
    assert BlockStore(runner, 0.25, tensor_parallel_size=2).num_host_blocks == 128
    with pytest.raises(ConfigError, match=r"host_cache_gb: 100000 GiB is more than the \d"):
        BlockStore(runner, 100_000)
    with pytest.raises(ConfigError, match="holds no KV block"):
        BlockStore(runner, 1e-6)


def test_eviction_is_told_which_blocks_were_lent():
    driver = Driver()
    hashes = driver.generate(tokens(65), 1).submission.hashes
    driver.engine.give_back(driver.engine.lend(hashes[2:]).result().id)
    assert reuse_hints_of(driver.engine.pool, hashes[:2]) == {UNFINISHED}
    assert reuse_hints_of(driver.engine.pool, hashes[2:]) == {LENT}


@pytest.mark.parametrize("eviction", ["adaptive", "lru"])
def test_the_host_tier_learns_to_keep_a_prefix_through_a_scan(eviction):
    driver, num_hits = Driver(num_blocks=5, host_blocks=16, eviction=eviction), 0
    for turn in range(120):
        driver.now_s += 1
        answer = driver.generate(tokens(65, seed=turn if turn % 8 else 0), 1)
        num_hits += turn >= 80 and answer.report.hit_host == 64
    assert num_hits == (5 if eviction == "adaptive" else 0)

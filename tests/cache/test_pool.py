from collections import OrderedDict

import numpy as np
import pytest

from support.pools import keys, mean_probes, prefix, records_changed, serve, store
from warmfleet.cache.pool import BlockPool


def serve_plainly(cached, capacity, chain):
    """LRU as a dictionary. Returns how many blocks were reused."""
    num_found = [*(key in cached for key in chain), False].index(False)
    for key in chain[:num_found]:
        del cached[key]
    while len(cached) + len(chain) > capacity:
        cached.popitem(last=False)
    cached.update(dict.fromkeys(reversed(chain)))
    return num_found


@pytest.mark.parametrize("capacity", [12, 61, 400])
def test_lru_evicts_as_an_ordered_dictionary_does(capacity):
    rng, pool, cached = np.random.default_rng(capacity), BlockPool(capacity, "lru"), OrderedDict()
    for _ in range(1500):
        hashes = prefix(rng.zipf(1.2) % 200, rng.integers(1, 13))
        assert serve(pool, hashes) == serve_plainly(cached, capacity, keys(hashes))
    assert set(keys(pool.snapshot().hashes)) == set(cached)


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
def test_a_tail_is_evicted_before_its_prefix(eviction):
    pool = BlockPool(6, eviction)
    serve(pool, prefix(1, 6))
    pool.allocate(2)
    assert len(pool.lookup(prefix(1, 6))) == 4
    assert pool.count_evicted(prefix(1, 8)[4:]) == 2


def test_a_hash_is_still_a_hit_when_one_of_its_two_blocks_is_evicted():
    pool = BlockPool(2)
    serve(pool, prefix(1, 1))
    second = store(pool, prefix(1, 1))
    assert len(pool.drain_events()) == 1
    pool.allocate(1)
    assert pool.lookup(prefix(1, 1)).tolist() == second.tolist()
    assert len(pool.drain_events()) == 0


def test_a_pending_block_is_shared_at_once_and_announced_when_written():
    pool = BlockPool(4)
    block_ids = pool.allocate(2)
    pool.register(block_ids, prefix(1, 2))
    assert pool.lookup(prefix(1, 3)).tolist() == block_ids.tolist()
    assert (pool.count_written(block_ids), len(pool.drain_events())) == (0, 0)
    pool.mark_written(block_ids)
    assert keys(pool.drain_events().hashes) == keys(prefix(1, 2))


def test_hashes_that_differ_in_one_word_are_told_apart():
    pool, counter = BlockPool(512), np.arange(128, dtype=np.uint64)
    hashes = np.concatenate([np.c_[counter, counter * 0], np.c_[counter * 0, counter + 1]])
    assert store(pool, hashes).tolist() == pool.lookup(hashes).tolist()
    assert (pool.find(hashes + np.uint64(2**63)) == -1).all()


def test_events_that_nobody_drains_are_bounded_and_ask_for_a_snapshot():
    pool = BlockPool(100)
    for name in range(30):
        serve(pool, prefix(name, 100))
    assert pool.drain_events() is None
    assert set(keys(pool.snapshot().hashes)) == set(keys(prefix(29, 100)))
    assert len(pool.drain_events()) == 0


def test_evictions_are_counted_by_time_since_last_use():
    pool = BlockPool(5, "lru", age_bounds_s=(1, 10))
    for now_s, name, length in ((0, 1, 2), (15, 2, 2), (19.5, 3, 1)):
        pool.set_time(now_s)
        serve(pool, prefix(name, length))
    pool.set_time(20)
    pool.allocate(5)
    assert (pool.eviction_ages, pool.eviction_age_sum_s) == ((1, 2, 2), 50.5)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda pool, held: pool.allocate(3), "too few"),
        (lambda pool, held: pool.free(held + 4), "no such block"),
        (lambda pool, held: pool.free(held + 2), "no reference"),
        (lambda pool, held: pool.touch(held + 2), "is free"),
        (lambda pool, held: pool.unpin(held), "no pin"),
        (lambda pool, held: pool.register(held, prefix(2, 2)), "has a hash"),
        (lambda pool, held: pool.register(held, prefix(2, 1)), "one hash"),
    ],
)
def test_misuse_is_caught_before_it_spoils_memory(misuse, message):
    pool = BlockPool(4)
    with pytest.raises(AssertionError, match=message):
        misuse(pool, store(pool, prefix(1, 2)))
    pool.check_invariants()


def test_the_work_for_a_block_does_not_grow_with_the_pool():
    def work(num_blocks):
        pool = BlockPool(num_blocks)
        for name in range(2 * num_blocks // 1000):
            serve(pool, prefix(name, 1000))
        before = pool.state.copy()
        serve(pool, prefix(10**6, 1000))
        return *mean_probes(pool.state), records_changed(before, pool.state) / 1000

    small, large = work(10_000), work(200_000)
    assert large == pytest.approx(small, rel=0.1)
    assert max(large[:2]) < 1.5

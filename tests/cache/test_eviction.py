import itertools

import numpy as np
import pytest

from support.pools import hit_rate, prefix, serve
from warmfleet.cache.layout import MIN_HISTORY
from warmfleet.cache.pool import BlockPool


def hot_among_scans(first_name, num_requests):
    """Ten prefixes come back, each after more one-off blocks than a pool of 200 holds."""
    strangers, rng = itertools.count(first_name + 10), np.random.default_rng(0)
    names = (
        next(strangers) if i % 4 else first_name + rng.integers(10) for i in range(num_requests)
    )
    return [prefix(name, 10) for name in names]


def only_twice(first_name, num_requests):
    """Each prompt comes back once, soon: a block that was reused is worth nothing."""
    names = ((i // 2 - 6 * (i % 2)) + first_name + 6 for i in range(num_requests))
    return [prefix(name, 10) for name in names]


def test_adaptive_keeps_what_comes_back_through_a_scan():
    prompts = hot_among_scans(0, 3000)
    assert hit_rate(BlockPool(200, "lru"), prompts) < 0.12
    assert hit_rate(BlockPool(200, "adaptive"), prompts) > 0.22  # of at most 0.25


def test_adaptive_does_not_cling_to_blocks_for_having_been_reused():
    prompts = only_twice(0, 3000)
    assert hit_rate(BlockPool(200, "adaptive"), prompts) > 0.48  # of at most 0.5


def test_adaptive_follows_a_workload_that_changes():
    pool = BlockPool(200)
    phases = [(hot_among_scans, 0.22), (only_twice, 0.48), (hot_among_scans, 0.22)]
    for number, (workload, least) in enumerate(phases):
        prompts = workload(number * 10**6, 3000)
        hit_rate(pool, prompts[:1500])
        assert hit_rate(pool, prompts[1500:]) > least
    pool.check_invariants()


def test_the_history_forgets_the_oldest_evictions():
    pool = BlockPool(100)
    for name in range(3 * MIN_HISTORY // 100):
        pool.set_time(name)
        serve(pool, prefix(name, 100))
    assert pool.count_evicted(prefix(0, 100)) == 0
    assert pool.count_evicted(prefix(name - 2, 100)) == 100


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
def test_the_nominated_blocks_are_those_that_are_evicted_next(eviction):
    pool = BlockPool(200, eviction)
    hit_rate(pool, hot_among_scans(0, 1000))
    nominated = pool.nominate(150, 200)
    assert len(pool.nominate(150, 200)) == 0
    assert pool.allocate(150).tolist() == nominated[::-1].tolist()

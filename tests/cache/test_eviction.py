import itertools

import numpy as np
import pytest

from support.pools import hit_rate, prefix, reuse_hints_of, serve
from warmfleet.cache.layout import MIN_HISTORY, Views
from warmfleet.cache.pool import BlockPool
from warmfleet.cache.reuse_hints import (
    AWAITED,
    END_TURN,
    LENT,
    NUM_ENDINGS,
    NUM_WORTH_LEVELS,
    SHARED,
    TOOL_USE,
    UNFINISHED,
)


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


def agents(seed, pauses_s):
    """Turns by time. After each, a session pauses for about as long as its ending says."""
    rng, turns = np.random.default_rng(seed), []
    for name in range(40):
        now_s = 0.0
        while now_s < 15 * max(pauses_s.values()):
            ending = list(pauses_s)[rng.random() < 0.3]
            turns.append((now_s, name, ending))
            now_s += pauses_s[ending] * rng.lognormal(0, 0.5)
    return sorted(turns)


def agent_hit_rate(turns, eviction, is_told=True):
    pool, num_reused = BlockPool(60, eviction), 0
    for now_s, name, ending in turns:
        pool.set_time(now_s)
        num_reused += serve(pool, prefix(name, 10), ending if is_told else UNFINISHED)
    pool.check_invariants()
    return num_reused / 10 / len(turns)


@pytest.mark.parametrize("soon_s", [2, 30, 600])
@pytest.mark.parametrize(("soon", "late"), [(TOOL_USE, END_TURN), (END_TURN, TOOL_USE)])
def test_adaptive_learns_which_ending_comes_back_soon_at_any_pace(soon, late, soon_s):
    turns = agents(soon_s, {soon: soon_s, late: 20 * soon_s})
    blind = max(agent_hit_rate(turns, "lru"), agent_hit_rate(turns, "adaptive", is_told=False))
    assert agent_hit_rate(turns, "adaptive") > blind + 0.1


def test_a_pool_that_has_learned_nothing_evicts_as_lru_does():
    pool = BlockPool(30)
    for name, ending in enumerate([TOOL_USE, END_TURN, UNFINISHED]):
        serve(pool, prefix(name, 10), ending)
    assert not any(pool.blocks_by_worth)
    pool.allocate(15)
    assert [len(pool.lookup(prefix(name, 10))) for name in range(3)] == [0, 5, 10]


def test_the_end_of_one_conversation_says_nothing_of_a_prefix_that_others_share():
    pool, system = BlockPool(100), prefix(0, 4)
    for user, length, ending in (1, 2, END_TURN), (2, 2, END_TURN), (1, 3, END_TURN):
        serve(pool, np.concatenate([system, prefix(user, length)]), ending)
    assert reuse_hints_of(pool, system) == {SHARED}
    assert reuse_hints_of(pool, prefix(1, 3)) == {END_TURN}


@pytest.mark.parametrize("reuse_hint", [AWAITED, LENT])
def test_what_was_foreseen_of_a_block_ends_with_its_next_use(reuse_hint):
    pool = BlockPool(4)
    serve(pool, prefix(1, 4), TOOL_USE)
    pool.hint_reuse(block_ids := pool.lookup(prefix(1, 4)), reuse_hint)
    assert reuse_hints_of(pool, prefix(1, 4)) == {reuse_hint}
    pool.touch(block_ids)
    pool.free(block_ids)  # as a window or a state is freed, with no ending
    assert reuse_hints_of(pool, prefix(1, 4)) == {UNFINISHED}


def test_blocks_lose_worth_as_their_time_to_come_back_passes():
    def mean_level():
        return np.average(np.arange(NUM_WORTH_LEVELS), weights=pool.blocks_by_worth)

    pool = BlockPool(200)
    hit_rate(pool, only_twice(0, 1000))
    fresh = mean_level()
    pool.set_time(1100)
    assert mean_level() > fresh + 2


def test_counts_by_age_stay_right_through_any_gap_of_time():
    rng, pool, now_s = np.random.default_rng(0), BlockPool(50), 0.0
    for _ in range(300):
        now_s += 10 ** rng.uniform(-2, 7)
        pool.set_time(now_s)
        serve(pool, prefix(rng.integers(12), rng.integers(1, 10)), rng.integers(NUM_ENDINGS))
        pool.check_invariants()


def test_what_was_only_seen_elsewhere_is_no_eviction_and_no_hit():
    pool = BlockPool(4)
    pool.note_seen(prefix(1, 4))
    assert pool.count_evicted(prefix(1, 4)) == 0
    serve(pool, prefix(1, 4))
    assert not Views.of(pool.state).header["hits"].any()
    pool.allocate(4)
    pool.note_seen(prefix(1, 4))
    assert pool.count_evicted(prefix(1, 4)) == 4

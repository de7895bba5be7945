"""Work that prepares a next turn takes only what no request wants."""

from dataclasses import replace

import pytest

from support.engines import Driver, make_submission, tokens, with_state
from support.pools import reuse_hints_of
from warmfleet.cache.layout import Views
from warmfleet.cache.reuse_hints import END_TURN
from warmfleet.core.spec import FULL_ONLY
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import Keep, Priority
from warmfleet.workers.scheduler.idle import MAX_IDLE_REQUESTS, MAX_IDLE_WAIT_S


def prepare(driver, prompt, max_tokens=0):
    plain = make_submission(driver.spec, prompt, max_tokens)
    return driver.send(replace(plain, priority=Priority.IDLE))


@pytest.mark.parametrize("groups", [FULL_ONLY, with_state(width=2)])
def test_it_fills_the_cache_and_is_counted_apart(groups):
    driver = Driver(groups=groups, max_num_batched_tokens=32)
    idle = prepare(driver, tokens(100))
    for _ in range(2):
        stats = driver.stats
        assert (stats.num_waiting, stats.num_running, stats.queued_tokens) == (0, 0, 0)
        driver.step()
    driver.run()
    stats = driver.stats
    assert idle.ends and (stats.prepared_tokens, stats.computed_prompt_tokens) == (100, 0)
    assert stats.prompt_tokens == CacheReport()
    assert driver.generate(tokens(100) + tokens(9, seed=1)).report.hit_local == 96


def test_it_is_no_return_of_a_session():
    driver = Driver()
    turn = driver.generate(tokens(65), 1, stop_token_ids=(8,), logit_bias=((8, 100.0),))
    prepare(driver, tokens(100))
    driver.run()
    pool, hashes = driver.engine.pool, turn.submission.hashes
    assert not Views.of(pool.state).blocks["reuses"][pool.lookup(hashes)].any()
    assert reuse_hints_of(pool, hashes) == {END_TURN}


@pytest.mark.parametrize("finishes_late", [False, True])
@pytest.mark.parametrize("scarce", [{}, {"max_num_seqs": 1}, {"num_blocks": 13}])
def test_it_gives_way_to_a_request_at_once_and_goes_on_afterwards(scarce, finishes_late):
    driver = Driver(max_num_batched_tokens=32, finishes_late=finishes_late, **scarce)
    idle = prepare(driver, tokens(200))
    driver.step()
    request = driver.submit(tokens(20, seed=1), 5, batch=True)
    while not request.ends:
        driver.step()
    assert driver.runner.step_sizes[:6] == [32, 20, 1, 1, 1, 1]
    driver.run()
    assert request.is_right and idle.ends
    assert (driver.stats.prepared_tokens, driver.stats.preemptions) == (200, 0)


def test_it_takes_no_step_once_its_turn_has_overtaken_it():
    driver = Driver()
    turn = driver.submit(tokens(100) + tokens(9, seed=1), 3)
    idle = prepare(driver, tokens(100))
    driver.run()
    assert turn.is_right and idle.failure
    assert (driver.stats.dropped_preparations, driver.stats.prepared_tokens) == (1, 0)


def test_under_load_it_is_bounded_and_then_dropped():
    driver = Driver()
    stream = driver.submit(tokens(5), 10)
    idle = [prepare(driver, tokens(20, seed)) for seed in range(MAX_IDLE_REQUESTS + 3)]
    driver.step()
    assert [answer for answer in idle if answer.failure] == idle[:3]
    driver.now_s += MAX_IDLE_WAIT_S + 1
    driver.run()
    assert stream.is_right and {answer.failure.invalid_field for answer in idle} == {"priority"}
    assert (driver.stats.dropped_preparations, driver.stats.prepared_tokens) == (len(idle), 0)


def test_it_takes_no_pinned_block_and_may_have_no_answer():
    driver = Driver(num_blocks=16)
    driver.send(replace(make_submission(driver.spec, tokens(64), 0), keep=Keep(0, pin="pin")))
    driver.run()
    large, talkative = prepare(driver, tokens(250, seed=1)), prepare(driver, tokens(9), 1)
    driver.run()
    assert large.failure and "no answer" in talkative.failure.message
    assert driver.engine.keep_pins({"pin"}) == {"pin"}

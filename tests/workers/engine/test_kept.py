"""Prefixes that a worker is asked to keep."""

import dataclasses

import pytest

from support.engines import Driver, make_submission, tokens, with_state, with_window
from warmfleet.core.spec import FULL_ONLY
from warmfleet.wire.generation import Keep


def keep(driver, prompt, tenant=1, **how):
    submission = make_submission(driver.spec, prompt, salt=str(tenant))
    answer = driver.send(dataclasses.replace(submission, keep=Keep(tenant, **how)))
    driver.run()
    assert answer.is_right
    return answer.start.is_kept


def reused_after_a_scan(driver, prompt, tenant=1):
    for seed in range(100, 104):
        driver.generate(tokens(400, seed + int(driver.now_s)), 1)
    return driver.generate(prompt, salt=str(tenant)).report.hit_local


@pytest.mark.parametrize("groups", [FULL_ONLY, with_window(20, width=2), with_state(width=3)])
def test_a_prefix_is_kept_for_as_long_as_was_asked(groups):
    driver, prompt = Driver(groups=groups, eviction="lru"), tokens(100)
    assert keep(driver, prompt, seconds=300) and keep(driver, prompt, seconds=5)
    driver.now_s = 299
    assert reused_after_a_scan(driver, prompt) == 96
    assert driver.engine.idle_timeout_s == 1
    driver.now_s = 300
    assert reused_after_a_scan(driver, prompt) == 0
    assert driver.stats.running_blocks == 0 and driver.engine.idle_timeout_s is None


def test_shares_count_a_shared_block_once_and_bound_a_tenant_and_all():
    driver, system = Driver(num_blocks=64), tokens(160)
    assert all(keep(driver, system + tokens(32, seed), seconds=60) for seed in (1, 2, 3))
    assert not keep(driver, system + tokens(32, 4), seconds=60)
    assert keep(driver, tokens(80), tenant=2, seconds=60)
    assert not keep(driver, tokens(16), tenant=3, seconds=60)
    assert keep(driver, tokens(80), tenant=3, pin="its own share")


def test_pins_that_share_a_prefix_go_one_at_a_time():
    driver, system = Driver(eviction="lru"), tokens(64)
    assert keep(driver, system + tokens(32, 1), pin="a") and keep(driver, system, pin="b")
    assert not keep(driver, tokens(300), pin="c")
    assert driver.engine.keep_pins({"b", "c"}) == {"b"}
    assert reused_after_a_scan(driver, system + tokens(40, 1)) == 64
    driver.engine.reset_cache()
    assert not driver.engine.keep_pins({"b"}) and driver.stats.free_blocks == 64


@pytest.mark.parametrize("finishes_late", [False, True])
def test_requests_wait_their_turn_beside_kept_blocks_but_none_starves(finishes_late):
    driver = Driver(num_blocks=64, finishes_late=finishes_late)
    assert keep(driver, tokens(128, 1), seconds=60) and keep(driver, tokens(128, 2), pin="a")
    crowd = [driver.submit(tokens(300, seed), 100) for seed in range(3, 8)]
    driver.run()
    assert all(answer.is_right for answer in crowd) and driver.stats.running_blocks == 16
    assert driver.generate(tokens(700), 150).is_right
    assert driver.engine.keep_pins({"a"}) == {"a"} and driver.stats.running_blocks == 8
    assert driver.generate(tokens(1000), 20).is_right and not driver.engine.keep_pins({"a"})

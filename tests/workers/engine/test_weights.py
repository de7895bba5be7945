"""Tenants share a worker's tokens, rows and blocks by weight."""

from dataclasses import replace

import pytest

from support.engines import Driver, make_submission, tokens
from warmfleet.core.ownership import Owner, TenantShare


def submit(driver, tenant, prompt, max_tokens=1, weight=1.0):
    plain = make_submission(driver.spec, prompt, max_tokens, salt=tenant)
    return driver.send(replace(plain, owner=Owner.of(tenant), share=TenantShare(weight)))


def count_steps_to_start(driver, answer):
    for count in range(1, 300):
        driver.step()
        if answer.start is not None:
            return count
    raise AssertionError("it does not start")


def test_tenants_get_tokens_by_weight_whatever_the_length_of_their_prompts():
    driver = Driver(max_num_batched_tokens=32)
    light = [submit(driver, "light", tokens(16, seed)) for seed in range(100)]
    heavy = [submit(driver, "heavy", tokens(96, seed), weight=3.0) for seed in range(40)]
    for _ in range(100):
        driver.step()
    num_light = 16 * sum(answer.is_right for answer in light)
    num_heavy = 96 * sum(answer.is_right for answer in heavy)
    assert num_heavy / num_light == pytest.approx(3, rel=0.2)


def test_a_lone_tenant_gets_whole_steps_however_small_its_weight():
    driver = Driver(max_num_batched_tokens=32)
    assert count_steps_to_start(driver, submit(driver, "a", tokens(320), weight=0.01)) == 10


def test_a_flood_of_shorter_prompts_does_not_slow_a_tenant_within_its_share():
    driver = Driver(max_num_batched_tokens=32)
    for seed in range(100):
        submit(driver, "flood", tokens(40, seed))
    for seed in range(3):
        for _ in range(8):
            driver.step()
        assert count_steps_to_start(driver, submit(driver, "modest", tokens(96, seed))) == 3


@pytest.mark.parametrize("finishes_late", [False, True])
@pytest.mark.parametrize("scarce", [{"max_num_seqs": 3}, {"num_blocks": 21}])
def test_a_flood_gives_up_a_row_or_blocks_and_still_ends(scarce, finishes_late):
    driver = Driver(finishes_late=finishes_late, speculation="off", **scarce)
    flood = [submit(driver, "flood", tokens(97, seed), 14) for seed in range(5)]
    for _ in range(3):
        driver.step()
    modest = submit(driver, "modest", tokens(40), 3)
    assert count_steps_to_start(driver, modest) <= 1 + 2 * finishes_late
    ends = []
    take_output = driver.engine.take_output
    driver.engine.take_output = lambda: (out := take_output(), ends.extend(out.ends))[0]
    driver.run()
    assert all(answer.is_right for answer in (modest, *flood))
    assert driver.stats.preemptions == sum(end.num_preemptions for end in ends) == 1


def test_a_prompt_that_needs_the_whole_pool_is_not_starved_by_another_tenants_stream_of_small():
    driver = Driver(num_blocks=20)
    submit(driver, "small", tokens(20), 4)
    driver.step()
    large = submit(driver, "large", tokens(310))
    for seed in range(20):
        submit(driver, "small", tokens(20, seed), 4)
        driver.step()
    assert large.is_right
    driver.run()

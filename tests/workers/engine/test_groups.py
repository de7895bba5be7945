"""The cache with window layers and with recurrent ones."""

import pytest

from support.engines import Driver, only_window, tokens, with_state, with_window
from warmfleet.core.errors import ConfigError
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.placement import CacheHint, PullSource

WINDOW = with_window(40, width=5)
ONLY_WINDOW = only_window(40, width=1)
RECURRENT = with_state(width=7)
SYSTEM = tokens(200)

every_kind = pytest.mark.parametrize("groups", [WINDOW, ONLY_WINDOW, RECURRENT])
both_modes = pytest.mark.parametrize("finishes_late", [False, True])


def driver_for(groups, **options):
    return Driver(groups=groups, **{"num_blocks": 512} | options)


def crowd_out_spare_blocks(driver):
    """As a long prompt does, before it evicts anything else."""
    pool = driver.engine.pool
    pool.free(pool.allocate(pool.num_free + int(pool._header["num_spare"])))


@every_kind
@both_modes
def test_a_next_turn_reuses_every_whole_block_of_the_last(groups, finishes_late):
    driver, prompt = driver_for(groups, finishes_late=finishes_late), SYSTEM
    num_computed = 0
    for turn, length in enumerate([1, 7, 8, 9, 16, 17, 40]):
        answer = driver.generate(prompt, length)
        assert answer.is_right and answer.report.hit_local == num_computed // 16 * 16
        num_computed = len(prompt) + length - 1
        prompt = prompt + answer.tokens[0] + tokens(3 + turn, turn)
        crowd_out_spare_blocks(driver)


@every_kind
@pytest.mark.parametrize("length", [192, 194, 199, 201, 208])
def test_a_turn_that_renders_the_last_answer_otherwise_reuses_the_prompt(groups, length):
    driver, generation_prompt = driver_for(groups), [1, 2, 3, 4]
    prompt = tokens(length - 4)
    driver.generate(prompt + generation_prompt, 120)
    crowd_out_spare_blocks(driver)
    answer = driver.generate(prompt + tokens(30, seed=1))
    assert answer.is_right and answer.report.hit_local == len(prompt) // 16 * 16


@every_kind
@both_modes
def test_an_answer_that_a_stop_string_cut_short_is_reused(groups, finishes_late):
    driver = driver_for(groups, finishes_late=finishes_late)
    first = driver.submit(SYSTEM, 100)
    while len(first.tokens[0]) < 43:
        driver.step()
    driver.cancel(first)
    driver.run()
    answer = driver.generate(SYSTEM + first.tokens[0][:38] + tokens(9, seed=1))
    assert answer.is_right and answer.report.hit_local == 224


@every_kind
def test_a_system_prompt_is_reused_from_the_third_request(groups):
    driver, reports = driver_for(groups), []
    for seed in range(1, 5):
        answer = driver.generate(SYSTEM + tokens(150, seed))
        assert answer.is_right
        reports.append(answer.report)
        crowd_out_spare_blocks(driver)
    lost = {"miss_state" if groups.has_full else "miss_evicted": 192}
    assert reports[1] == CacheReport(**lost, miss_new=144, miss_tail=14)
    assert reports[2] == reports[3] == CacheReport(hit_local=192, miss_new=144, miss_tail=14)


@every_kind
@both_modes
def test_a_burst_computes_its_system_prompt_once(groups, finishes_late):
    driver = driver_for(groups, finishes_late=finishes_late)
    answers = [driver.submit(SYSTEM + tokens(20, seed)) for seed in range(1, 7)]
    driver.run()
    assert all(answer.is_right for answer in answers)
    assert driver.stats.computed_prompt_tokens == 192 + 6 * 28


@every_kind
def test_the_fleet_tells_a_worker_where_prompts_part(groups):
    driver = driver_for(groups)
    first = driver.generate(SYSTEM + tokens(150, 1), hint=CacheHint(num_blocks_matched=12))
    crowd_out_spare_blocks(driver)
    assert first.report.miss_state == 192
    assert driver.generate(SYSTEM + tokens(150, 2)).report.hit_local == 192


@pytest.mark.parametrize("groups", [WINDOW, ONLY_WINDOW])
def test_a_window_layer_holds_only_its_window(groups):
    num_blocks = 64 * groups.has_full + 5 * groups.tail_width
    driver = driver_for(groups, num_blocks=num_blocks)
    answer = driver.generate(tokens(900), 124)
    assert answer.is_right and not driver.stats.preemptions


def test_a_long_prompts_passing_windows_do_not_push_out_the_cache():
    driver = driver_for(WINDOW, num_blocks=280, max_num_batched_tokens=64, eviction="lru")
    driver.generate(SYSTEM)
    driver.generate(tokens(2000, seed=1))  # It writes 750 blocks.
    assert driver.generate(SYSTEM).report.hit_local == 192


@every_kind
def test_a_prefix_comes_from_a_peer_with_only_its_last_window_or_state(groups):
    driver, peer = driver_for(groups), driver_for(groups)
    peer.generate(SYSTEM)
    driver.mover.peers["peer"] = peer
    answer = driver.generate([*SYSTEM, 1], hint=CacheHint(12, 12, PullSource("peer", 12)))
    assert answer.is_right and answer.report == CacheReport(hit_peer=192, miss_tail=9)
    assert driver.stats.pulled_blocks == 12 * groups.has_full + groups.span(16) * groups.tail_width


def test_a_peer_that_lacks_the_state_lends_nothing():
    driver, peer = driver_for(RECURRENT), driver_for(RECURRENT)
    peer.generate(SYSTEM)
    driver.mover.peers["peer"] = peer
    answer = driver.generate(SYSTEM[:90], hint=CacheHint(5, 5, PullSource("peer", 5)))
    assert answer.is_right and not answer.report.hit_peer and not driver.stats.pulled_blocks


@every_kind
def test_a_prefix_comes_back_from_the_host(groups):
    driver = driver_for(groups, num_blocks=3 * groups.blocks_to_run(210, 16), host_blocks=2000)
    for seed in range(12):
        driver.generate(tokens(200, seed))
    answer = driver.generate(SYSTEM)
    assert answer.is_right and answer.report.hit_host == 192


@both_modes
def test_a_recurrent_sequence_that_keeps_failing_ends_alone(finishes_late):
    driver = driver_for(RECURRENT, finishes_late=finishes_late)

    def fail(plan):
        if (plan.token_ids == 999).any():
            raise RuntimeError("poison")

    driver.runner.before_run = fail
    bad, good = driver.submit([1] * 40 + [999, 1]), driver.submit([2] * 50, 9)
    driver.run()
    assert "poison" in bad.failure.message and good.is_right


def test_a_pool_too_small_for_one_state_is_refused():
    with pytest.raises(ConfigError, match="one sequence of this model takes 15"):
        Driver(groups=RECURRENT, num_blocks=14)

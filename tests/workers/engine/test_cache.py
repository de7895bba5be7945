"""What an engine reuses, and what it says about it."""

import dataclasses

import numpy as np
import pytest

from support.engines import Driver, tokens
from support.fake_runner import expected_logprobs
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import Choice, EndReason
from warmfleet.wire.placement import CacheHint

block_sizes = pytest.mark.parametrize("size", [16, 256])


@block_sizes
def test_a_prompt_gets_the_same_tokens_cold_warm_and_with_caching_off(size):
    prompt, driver = tokens(3 * size + 5), Driver(block_size=size)
    cold, warm = driver.generate(prompt), driver.generate(prompt)
    uncached = Driver(block_size=size, enable_prefix_caching=False)
    off = [uncached.generate(prompt) for _ in range(2)]
    assert all(answer.is_right for answer in (cold, warm, *off))
    assert cold.report == CacheReport(miss_new=3 * size, miss_tail=5)
    assert warm.report == CacheReport(hit_local=3 * size, miss_tail=5)
    assert off[1].report == CacheReport(miss_bypassed=len(prompt))
    assert not uncached.index


@pytest.mark.parametrize(
    ("length", "reused"), [(1, 0), (15, 0), (16, 15), (17, 16), (31, 16), (32, 31), (33, 32)]
)
def test_a_prompt_near_a_block_boundary_is_reused_but_for_its_last_token(length, reused):
    driver = Driver()
    answers = [driver.generate(tokens(length), 20) for _ in range(3)]
    assert all(answer.is_right for answer in answers)
    assert answers[1].report == CacheReport(hit_local=reused, miss_tail=length - reused)
    assert driver.stats.computed_prompt_tokens == length + 2 * (length - reused)


def test_a_cached_prompt_that_fills_the_pool_runs_again():
    driver = Driver(num_blocks=2)
    answers = [driver.generate(tokens(32), 1) for _ in range(2)]
    assert answers[1].is_right and answers[1].report.hit_local == 16


@block_sizes
@pytest.mark.parametrize("splits_the_first", [False, True])
def test_equal_prompts_in_one_step_compute_their_shared_blocks_once(size, splits_the_first):
    budget = size + 7 if splits_the_first else 8 * size
    driver = Driver(block_size=size, max_num_batched_tokens=budget)
    answers = [driver.submit(tokens(4 * size + 3)) for _ in range(8)]
    driver.run()
    assert all(answer.is_right for answer in answers)
    assert driver.stats.computed_prompt_tokens == 4 * size + 8 * 3


@pytest.mark.parametrize("num_steps", [0, 1, 2])
def test_equal_prompts_outlive_the_first_of_them(num_steps):
    driver = Driver(max_num_batched_tokens=32)
    first, *others = [driver.submit(tokens(83)) for _ in range(8)]
    for _ in range(num_steps):
        driver.step()
    driver.cancel(first)
    driver.run()
    assert all(answer.is_right for answer in others) and first.start is None
    assert driver.stats.computed_prompt_tokens == 80 + 7 * 3


@pytest.mark.parametrize(("size", "length"), [(16, 640), (16, 645), (256, 640)])
def test_a_cold_batch_computes_its_prefix_once_and_no_step_waits(size, length):
    driver = Driver(block_size=size, num_blocks=128, max_num_batched_tokens=8192)
    answers = [driver.submit(tokens(length), 20) for _ in range(32)]
    driver.run()
    tail = length % size or 1
    assert driver.runner.step_sizes == [length + 31 * tail] + [32] * 19
    assert all(answer.is_right for answer in answers)


def test_a_prompt_cancelled_mid_prefill_keeps_only_its_whole_blocks():
    driver = Driver(max_num_batched_tokens=40)
    first = driver.submit(tokens(200))
    driver.step()
    driver.cancel(first)
    assert driver.stats.running_blocks == 0
    again = driver.generate(tokens(200))
    assert again.is_right and again.report.hit_local == 32


@block_sizes
@pytest.mark.parametrize("caching", [True, False])
def test_preempted_sequences_get_the_same_tokens_and_one_report(size, caching):
    driver = Driver(block_size=size, num_blocks=6, enable_prefix_caching=caching)
    prompts = [tokens(2 * size - 3 - i, i) for i in range(3)]
    answers = [driver.submit(prompt, 30, temperature=1.0) for prompt in prompts]
    driver.run()
    assert driver.stats.preemptions > 0
    assert all(answer.is_right and not answer.report.num_cached_tokens for answer in answers)
    counted = dataclasses.astuple(driver.stats.prompt_tokens)
    assert sum(counted) == sum(map(len, prompts)) and driver.stats.generated_tokens == 90


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("length", [1, 70])
def test_a_cached_prompt_gets_a_logprob_for_every_token_but_the_first(max_tokens, length):
    driver, prompt = Driver(max_num_batched_tokens=32), tokens(length)
    driver.generate(prompt)
    answer = driver.generate(prompt, max_tokens, n=2, prompt_logprobs=2)
    ours, expected = answer.start.prompt_logprobs, expected_logprobs(prompt, 1, 2)
    np.testing.assert_allclose(ours.chosen, expected.chosen, 1e-6)
    np.testing.assert_array_equal(ours.top_ids, expected.top_ids)
    assert answer.is_right and answer.ends == {0: EndReason.LENGTH, 1: EndReason.LENGTH}
    assert answer.report == CacheReport(miss_bypassed=length)


@pytest.mark.parametrize("length", [37, 48])
@pytest.mark.parametrize("caching", [True, False])
def test_three_choices_share_one_computation_of_the_prompt(length, caching):
    driver = Driver(enable_prefix_caching=caching)
    answer = driver.generate(tokens(length), 20, n=3, temperature=1.0, seed=5)
    assert answer.is_right and len({tuple(each) for each in answer.tokens.values()}) == 3
    assert driver.runner.step_sizes == [length] + [3] * 19


def test_salts_share_nothing():
    driver = Driver(num_blocks=8, host_blocks=32)
    answers = [driver.generate(tokens(100), salt=salt) for salt in ("a", "b", "c", "a")]
    assert [answer.report.num_cached_tokens for answer in answers] == [0, 0, 0, 96]


def test_a_hash_stays_cached_when_one_of_its_two_blocks_goes():
    driver, prompt = Driver(num_blocks=6), tokens(33)
    keeper = driver.submit(prompt, 12)
    duplicate = driver.submit(prompt, 1, prompt_logprobs=0)  # computes blocks of its own
    driver.step()
    assert duplicate.ends and driver.stats.computed_prompt_tokens == 66
    driver.generate(tokens(40, seed=1), 1)  # takes the duplicate's blocks
    assert {(each.tobytes(), 0) for each in keeper.submission.hashes} <= driver.index
    assert driver.generate(prompt).report.hit_local == 32


def test_a_prompt_larger_than_the_pool_is_refused_at_once_with_both_numbers():
    driver = Driver(num_blocks=4)
    large, small = driver.submit(tokens(65)), driver.submit(tokens(20))
    driver.step()
    assert large.failure.invalid_field == "prompt"
    assert "65" in large.failure.message and "64" in large.failure.message
    assert small.start is not None


def test_an_output_that_outgrows_the_pool_ends_by_length():
    answer = Driver(num_blocks=4).generate(tokens(50), 1000)
    assert answer.tokens[0] == answer.expected()[:15] and answer.ends[0] is EndReason.LENGTH


@block_sizes
def test_the_next_turn_reuses_the_blocks_of_the_answer(size):
    driver, question = Driver(block_size=size), tokens(size - 10)
    answer = driver.generate(question, 11).tokens[0]
    turn = driver.generate(question + answer + tokens(5))
    assert turn.is_right and turn.report.hit_local == size


def test_a_resumed_choice_continues_as_if_undisturbed():
    settings = {"temperature": 1.0, "frequency_penalty": 1.0, "repetition_penalty": 1.5}
    driver, prompt = Driver(), tokens(20)
    whole = driver.generate(prompt, 40, n=3, **settings).tokens
    choices = [Choice(0, tuple(whole[0][:30])), Choice(1), Choice(2, tuple(whole[2]))]
    for engine, num_cached in ((driver, 20), (Driver(), 0)):
        resumed = engine.generate(prompt, 40, choices=choices, **settings)
        assert resumed.is_right and resumed.report.num_cached_tokens == num_cached


def test_the_report_tells_evicted_tokens_from_new_ones():
    driver = Driver(num_blocks=8)
    driver.generate(tokens(65), 1)
    driver.generate(tokens(128, seed=1), 1)
    report = driver.generate(tokens(65) + tokens(35, seed=2)).report
    assert report == CacheReport(miss_evicted=64, miss_new=32, miss_tail=4)


def test_the_report_uses_what_the_fleet_knows():
    driver = Driver()
    driver.generate(tokens(100)[:20], 1)
    report = driver.generate(tokens(100), hint=CacheHint(3, 5)).report
    assert report == CacheReport(
        hit_local=16, miss_elsewhere=32, miss_evicted=32, miss_new=16, miss_tail=4
    )


def test_a_reset_empties_both_tiers_and_running_sequences_leave_nothing():
    driver = Driver(num_blocks=10, host_blocks=16)
    for seed in range(3):
        driver.generate(tokens(90, seed))
    running = driver.submit(tokens(60, seed=3), 40)
    while running.start is None:
        driver.step()
        driver.mover.finish_all()
    assert {tier for _, tier in driver.index} == {0, 1}
    driver.engine.reset_cache()
    driver.run()
    assert running.is_right and not driver.index
    assert driver.generate(tokens(90)).report == CacheReport(miss_new=80, miss_tail=10)

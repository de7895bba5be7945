"""Prompt scores come from the cache, and equal those that are computed again."""

import random
from dataclasses import replace

import numpy as np
import pytest

from support.engines import Driver, make_submission, tokens, with_state, with_window
from support.fake_runner import expected_logprobs
from warmfleet.cache.hashing import hash_blocks
from warmfleet.cache.pool import BlockPool
from warmfleet.core.options import EngineOptions
from warmfleet.core.ownership import ForgetOrder, Owner
from warmfleet.core.spec import FULL_ONLY
from warmfleet.workers.scheduler.scores import ScoreCache
from warmfleet.workers.start.build import build_runner


def assert_same_bits(scores, expected):
    for name in ("chosen", "top_ids", "top"):
        np.testing.assert_array_equal(getattr(scores, name), getattr(expected, name), strict=True)


def score(driver, prompt, num_top=1, **fields):
    plain = make_submission(driver.spec, prompt, 1, prompt_logprobs=num_top)
    answer = driver.send(replace(plain, **fields))
    driver.run()
    assert_same_bits(answer.start.prompt_logprobs, expected_logprobs(prompt, 1, num_top))
    return answer.report


@pytest.mark.parametrize("finishes_late", [False, True])
@pytest.mark.parametrize("groups", [FULL_ONLY, with_window(7, width=2), with_state(width=2)])
def test_scores_of_random_overlapping_prompts_are_exact(groups, finishes_late):
    rng = random.Random(0)
    driver = Driver(
        groups=groups,
        finishes_late=finishes_late,
        block_size=4,
        num_blocks=90,
        max_num_batched_tokens=14,
    )
    answers = []
    for _ in range(24):
        prompt = tokens(rng.choice([1, 4, 23, 32]), rng.randrange(2))
        prompt += tokens(rng.randrange(10), rng.randrange(2))
        num_top = rng.choice([None, 0, 1, 1, 3])
        answers.append(driver.submit(prompt, rng.randrange(3), prompt_logprobs=num_top))
        for _ in range(rng.randrange(4)):
            driver.step()
    driver.run()
    scoring = [each for each in answers if each.start.prompt_logprobs is not None]
    for answer in scoring:
        asked = answer.submission
        expected = expected_logprobs(asked.prompt, 1, asked.sampling.prompt_logprobs)
        assert_same_bits(answer.start.prompt_logprobs, expected)
    assert all(answer.is_right for answer in answers)
    assert any(answer.report.hit_local for answer in scoring)


@pytest.mark.parametrize("finishes_late", [False, True])
def test_one_batch_of_choices_computes_each_shared_prefix_once(finishes_late):
    driver = Driver(num_blocks=200, finishes_late=finishes_late)
    for choice in range(4):
        for question in range(3):
            driver.submit(tokens(160) + tokens(48, 1 + question) + [choice], 1, prompt_logprobs=1)
    driver.run()
    # All but the first compute the last block of their hit again, for its last logits.
    assert driver.stats.computed_prompt_tokens == 160 + 3 * 48 + 12 + 11 * 16


def test_on_a_cpu_cached_scores_have_the_bits_of_computed_ones(tiny_model):
    runner = build_runner(EngineOptions(model=str(tiny_model), num_blocks=64))
    prompts = [tokens(90) + tokens(n, seed=n) for n in (3, 20, 37)]
    results = []
    for is_cached in (False, True):
        driver = Driver(runner, enable_prefix_caching=is_cached)
        results.append([driver.submit(prompt, 1, prompt_logprobs=2) for prompt in prompts])
        driver.run()
    for computed, cached in zip(*results, strict=True):
        assert_same_bits(cached.start.prompt_logprobs, computed.start.prompt_logprobs)
    assert [answer.report.hit_local for answer in results[1]] == [0, 64, 64]


def test_blocks_without_enough_scores_are_computed_again_once():
    driver, prompt = Driver(), tokens(70)
    driver.generate(prompt)
    hits = [score(driver, prompt, num_top).hit_local for num_top in (1, 1, 2, 0, 2)]
    assert hits == [0, 48, 0, 48, 48]
    assert score(driver, prompt).miss_bypassed == 22


def test_a_request_that_keeps_nothing_reads_scores_but_leaves_none():
    driver, prompt = Driver(), tokens(70)
    driver.generate(prompt)
    assert [score(driver, prompt, keeps_nothing=True).hit_local for _ in range(2)] == [0, 0]
    score(driver, prompt)
    assert score(driver, prompt, keeps_nothing=True).hit_local == 48


def test_forgetting_an_owner_drops_its_scores_and_no_others():
    driver, ours, theirs = Driver(), tokens(70), tokens(40, seed=1)
    score(driver, ours, owner=Owner.of("ours"))
    score(driver, theirs, owner=Owner.of("theirs"))
    assert driver.engine._scheduler.forget(ForgetOrder.of("ours"))["cached_scores"] == 4
    driver.generate(ours)  # Its blocks are back, but not its scores.
    assert score(driver, ours).hit_local == 0
    assert score(driver, theirs, owner=Owner.of("theirs")).hit_local == 16


@pytest.mark.parametrize(("num_blocks", "max_bytes"), [(4, 10**6), (200, 3000)])
def test_scores_go_with_their_blocks_and_keep_within_their_bytes(num_blocks, max_bytes):
    pool = BlockPool(num_blocks)
    cache = ScoreCache(pool, 4, max_bytes)
    for seed in range(30):
        prompt = tokens(8, seed)
        hashes = hash_blocks(bytes(16), prompt, 4)
        blocks = pool.allocate(2)
        pool.register(blocks, hashes, written=True)
        pool.free(blocks)
        cache.store(hashes, expected_logprobs(prompt, 1, 1), slice(0, 7))
        assert cache.count(hashes, 1) == 2 and cache.num_bytes <= 3000

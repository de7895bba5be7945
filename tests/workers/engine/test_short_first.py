"""Short work goes first, in steps that are bounded by their predicted time."""

import random

import numpy as np
import pytest

from support.engines import Driver, tokens, with_state, with_window
from warmfleet.core.spec import FULL_ONLY
from warmfleet.workers.scheduler.pacing import SHARED_STEP_RATIO, StepCost, StepCostFit
from warmfleet.workers.scheduler.prompt_order import OLDEST_SHARE
from warmfleet.workers.scheduler.waiting import ONLINE_TURNS, WaitingLine

# A token at a depth of 500 costs twice as much as the first.
COST = StepCost(fixed_s=0.03, token_s=0.002, pair_s=0.002 / 500, context_s=1e-6)


def timed_driver(**options):
    """Returns a driver whose steps take the time that `COST` gives, and a list of those times."""
    driver, steps_s = Driver(**{"num_blocks": 400, "speculation": "off"} | options), []

    def take_time(plan):
        counts = np.diff(plan.query_starts)
        chunks = zip(plan.context_lens - counts, counts, strict=True)
        steps_s.append(COST.fixed_s + sum(COST.chunk_s(*chunk) for chunk in chunks))
        driver.now_s += steps_s[-1]

    driver.runner.before_run = take_time
    return driver, steps_s


def time_to_start(driver, answer):
    began_s = driver.now_s
    while answer.start is None:
        driver.step()
    return driver.now_s - began_s


def test_a_cached_turn_waits_for_one_short_step_of_a_cold_prompt_which_is_hardly_slower():
    driver, steps_s = timed_driver(max_num_batched_tokens=1024)
    driver.generate(tokens(320), 3)
    steps_s.clear()
    cold = driver.submit(tokens(3000, seed=1), 1)
    driver.step()
    turn = driver.submit(tokens(320) + tokens(40, seed=2), 1)
    turn_s = steps_s[0] + time_to_start(driver, turn)
    assert driver.runner.step_sizes[-1] == 40, "its step has no part of the long prompt"
    driver.run()
    assert cold.is_right and turn.is_right
    in_full_steps_s = 3 * COST.fixed_s + COST.chunk_s(0, 3000)
    assert turn_s < 0.1 * in_full_steps_s
    assert sum(steps_s) - steps_s[1] < 1.04 * in_full_steps_s


def test_beside_a_stream_a_prompts_chunks_shrink_with_its_depth():
    driver, steps_s = timed_driver()
    driver.generate(tokens(700, seed=3), 3)
    stream = driver.submit(tokens(5), 200)
    driver.step()
    steps_s.clear()
    driver.runner.step_sizes.clear()
    time_to_start(driver, driver.submit(tokens(600, seed=1), 1))
    sizes = driver.runner.step_sizes
    assert not stream.ends and sizes[-2] < 0.8 * sizes[0]
    assert max(steps_s) < 1.3 * (1 + SHARED_STEP_RATIO) * COST.decode_s(1, 0)


def test_prompts_that_come_together_keep_long_steps_while_the_first_ones_decode():
    driver, _ = timed_driver()
    driver.generate(tokens(100, seed=99), 3)
    driver.runner.step_sizes.clear()
    for seed in range(6):
        driver.submit(tokens(100, seed), 8)
    driver.run()
    assert driver.runner.step_sizes[:2] == [256, 256]


@pytest.mark.parametrize("is_batch", [False, True])
def test_a_long_prompt_ends_under_endless_short_ones(is_batch):
    driver = Driver(num_blocks=200, max_num_batched_tokens=32)
    long = driver.submit(tokens(320), 1, batch=is_batch)
    driver.step()
    num_steps = 0
    while long.start is None and num_steps < 200:
        num_steps += 1
        driver.submit(tokens(32, seed=num_steps), 1)
        driver.step()
    num_steps -= ONLINE_TURNS * is_batch
    assert 20 < num_steps <= (320 - 32) / 32 / OLDEST_SHARE


@pytest.mark.parametrize("finishes_late", [False, True])
@pytest.mark.parametrize("groups", [FULL_ONLY, with_window(7, width=2)])
def test_a_shorter_prompt_does_not_compute_what_a_started_one_is_about_to(groups, finishes_late):
    driver = Driver(
        groups=groups, finishes_late=finishes_late, num_blocks=200, max_num_batched_tokens=32
    )
    long = driver.submit(tokens(400), 1)
    driver.step()
    short = driver.submit(tokens(160) + tokens(5, seed=1), 1)
    time_to_start(driver, short)
    assert long.start is None
    driver.run()
    assert long.is_right and short.is_right
    assert driver.stats.computed_prompt_tokens == 400 + 5


def test_a_burst_computes_its_prefix_once_when_time_cuts_the_chunks():
    driver, _ = timed_driver(max_num_batched_tokens=1024)
    driver.generate(tokens(300, seed=99), 3)
    stream = driver.submit(tokens(5, seed=98), 60)
    driver.step()
    num_before = driver.stats.computed_prompt_tokens
    answers = [driver.submit(tokens(1024) + tokens(8, seed), 1) for seed in range(1, 13)]
    driver.run()
    assert all(answer.is_right for answer in (stream, *answers))
    assert driver.stats.computed_prompt_tokens - num_before == 1024 + 12 * 8


@pytest.mark.parametrize("groups", [FULL_ONLY, with_state(width=2)])
def test_a_session_in_host_memory_counts_as_short(groups):
    driver = Driver(groups=groups, num_blocks=30, host_blocks=100, max_num_seqs=1)
    for seed in range(4):
        driver.generate(tokens(200, seed), 1)
    cold, session = driver.submit(tokens(100, seed=9), 1), driver.submit(tokens(200), 1)
    while session.start is None:
        driver.step()
        driver.mover.finish_all()
    assert session.report.hit_host > 100 and cold.start is None


def test_a_line_counts_the_blocks_that_two_chains_share():
    rng = random.Random(0)
    for _ in range(200):
        num_shared = rng.choice([0, 1, 47, 48, 49, 300])
        prefix = rng.randbytes(16 * num_shared)
        ours, theirs = (prefix + rng.randbytes(16 * rng.choice([0, 1, 200])) for _ in range(2))
        line = WaitingLine(block_size=16)
        line.push("waiting", theirs, len(theirs) + 1, num_blocks_held=0)
        assert line.count_shared(ours) == num_shared


def test_the_fit_finds_what_steps_cost_in_spite_of_noise_and_a_pause():
    rng, fit = random.Random(0), StepCostFit(1024)
    assert fit.cost is None
    for number in range(200):
        depth, count = rng.randrange(4000), rng.choice([1, 30, 100, 400])
        seconds = (COST.fixed_s + COST.chunk_s(depth, count)) * rng.uniform(0.9, 1.1)
        num_pairs = count * (depth + count / 2) if count > 1 else 0
        fit.add(count, num_pairs, depth, 60 if number == 190 else seconds)
    for depth, count in [(0, 1), (0, 500), (8000, 50)]:
        expected = COST.fixed_s + COST.chunk_s(depth, count)
        assert fit.cost.fixed_s + fit.cost.chunk_s(depth, count) == pytest.approx(expected, 0.2)
        assert abs(COST.tokens_within(depth, COST.chunk_s(depth, count)) - count) <= 1

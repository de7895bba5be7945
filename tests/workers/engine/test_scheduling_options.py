"""vLLM's options for the scheduler. The fake runner raises on any read of a wrong block."""

from dataclasses import replace

import pytest

from support.engines import Driver, Oracle, make_submission, tokens, with_state, with_window
from warmfleet.core.spec import FULL_ONLY

GROUPS = [FULL_ONLY, with_window(7, width=2), with_state(width=3)]


@pytest.mark.parametrize(("threshold", "is_overtaken"), [(0, False), (32, True)])
def test_under_fcfs_a_threshold_lets_a_short_prompt_pass_a_long_one(threshold, is_overtaken):
    driver = Driver(
        max_num_batched_tokens=64, long_prefill_token_threshold=threshold, scheduling_policy="fcfs"
    )
    long, short = driver.submit(tokens(400, seed=1)), driver.submit(tokens(20, seed=2))
    for _ in range(3):
        driver.step()
    assert long.start is None
    assert (short.start is not None) == is_overtaken
    driver.run()
    assert long.is_right and short.is_right
    assert max(driver.runner.step_sizes) == (32 + 20 if threshold else 64)


@pytest.mark.parametrize("finishes_late", [False, True])
@pytest.mark.parametrize("groups", GROUPS)
def test_prompts_with_one_prefix_are_right_when_computed_side_by_side(groups, finishes_late):
    driver = Driver(
        groups=groups,
        finishes_late=finishes_late,
        block_size=4,
        num_blocks=120,
        max_num_batched_tokens=16,
        long_prefill_token_threshold=5,
    )
    prompts = [tokens(40) + tokens(count, seed=count) for count in range(8)]
    answers = [driver.submit(prompt, 6, n=2) for prompt in prompts]
    driver.run()
    assert all(answer.is_right for answer in answers)


@pytest.mark.parametrize(
    ("policy", "first"), [("cache-aware", "cached"), ("priority", "older"), ("fcfs", "older")]
)
def test_only_by_default_may_a_cached_prompt_pass_an_older_one(policy, first):
    driver = Driver(max_num_seqs=1, scheduling_policy=policy)
    driver.generate(tokens(100))
    answers = {"older": driver.submit(tokens(100, seed=1)), "cached": driver.submit(tokens(100))}
    while not (started := [name for name, answer in answers.items() if answer.start]):
        driver.step()
    assert started == [first]


def submit_with_values(driver, values, num_tokens, max_tokens):
    prompts = [tokens(num_tokens, seed) for seed in range(len(values))]
    plain = [make_submission(driver.spec, prompt, max_tokens) for prompt in prompts]
    pairs = zip(plain, values, strict=True)
    return [driver.send(replace(each, priority_value=value)) for each, value in pairs]


def order_of_ending(driver, answers):
    ended = []
    while len(ended) < len(answers):
        driver.step()
        ended += [i for i, answer in enumerate(answers) if answer.ends and i not in ended]
    assert all(answer.is_right for answer in answers)
    return ended


@pytest.mark.parametrize(("policy", "order"), [("priority", [3, 1, 2, 0]), ("fcfs", [0, 1, 2, 3])])
def test_only_the_priority_policy_admits_the_lowest_value_first(policy, order):
    driver = Driver(max_num_seqs=1, scheduling_policy=policy)
    assert order_of_ending(driver, submit_with_values(driver, [0, -1, -1, -7], 20, 2)) == order


@pytest.mark.parametrize(("policy", "order"), [("priority", [1, 0]), ("fcfs", [0, 1])])
def test_only_the_priority_policy_preempts_an_older_sequence_for_a_lower_value(policy, order):
    driver = Driver(num_blocks=5, scheduling_policy=policy, speculation="off")
    older = driver.submit(tokens(20, seed=9), 40)
    driver.step()
    answers = [older, *submit_with_values(driver, [-1], 20, 40)]
    assert order_of_ending(driver, answers) == order
    assert driver.stats.preemptions


def test_no_draft_is_longer_than_num_speculative_tokens():
    def longest_draft(**options):
        oracle = Oracle(wrong=0)
        driver = Driver(drafter=oracle, **options)
        answer = driver.submit(tokens(16), 64)
        oracle.texts.append(tokens(16) + answer.expected())
        driver.run()
        assert answer.is_right
        return max(driver.runner.step_sizes[1:]) - 1

    assert longest_draft() > 3
    assert longest_draft(speculative_config={"method": "ngram", "num_speculative_tokens": 3}) == 3

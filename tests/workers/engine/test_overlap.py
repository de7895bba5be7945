"""Steps that overlap, with a runner that touches its blocks only when a step is collected."""

import pytest

from support.engines import Driver, tokens
from warmfleet.wire.generation import EndReason


@pytest.fixture
def driver():
    return Driver(finishes_late=True, block_size=4)


def fail_once(driver):
    outcomes = iter([True])

    def maybe_fail(plan):
        if next(outcomes, False):
            raise RuntimeError("injected")

    driver.runner.before_run = maybe_fail


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 2.0, "frequency_penalty": 1.0}])
def test_the_runner_always_has_a_next_step_while_sequences_come_and_go(driver, settings):
    answers = [driver.submit(tokens(9), 30, temperature=1.0, **settings)]
    for index in range(25):
        driver.step()
        answers.append(driver.submit(tokens(6, index), 3, n=1 + index % 2, temperature=1.0))
        if index % 5 == 4:
            driver.cancel(answers.pop(-2))
    driver.run()
    assert all(answer.is_right for answer in answers)
    assert driver.runner.num_overlapped == len(driver.runner.step_sizes) - 1


def test_a_known_end_wastes_no_row(driver):
    assert driver.generate(tokens(9), 3).is_right
    assert driver.runner.step_sizes == [9, 1, 1]


def test_a_sequence_that_stops_keeps_its_blocks_until_its_wasted_row_is_collected(driver):
    stop = driver.generate(tokens(9), 2, salt="other").tokens[0][-1]
    driver.runner.step_sizes.clear()
    answer = driver.submit(tokens(9), 30, stop_token_ids=(stop,))
    while answer.open:
        driver.step()
    assert answer.ends == {0: EndReason.STOP} and driver.stats.running_blocks == 3
    driver.step()
    assert driver.runner.step_sizes == [9, 1, 1] and driver.stats.running_blocks == 0
    assert answer.is_right and driver.stats.generated_tokens == 4


def test_blocks_filled_by_unseen_tokens_are_reused_by_the_next_turn(driver):
    first = driver.generate(tokens(6), 11)
    second = driver.generate([*tokens(6), *first.tokens[0], 5])
    assert second.report.hit_local == 16 and second.is_right


def test_a_prompt_reuses_blocks_that_the_step_in_flight_is_writing(driver):
    driver.submit(tokens(13))
    driver.step()
    second = driver.generate(tokens(13))
    assert second.report.hit_local == 12 and second.is_right
    assert driver.runner.step_sizes[:2] == [13, 2]


def test_only_collected_blocks_are_lent_or_announced(driver):
    hashes = driver.submit(tokens(13)).submission.hashes
    driver.step()
    assert len(driver.engine.lend(hashes).result().places) == 0
    assert not driver.index and driver.stats.queued_tokens == 13
    driver.step()
    assert len(driver.engine.lend(hashes).result().places) == len(driver.index) == 3


def test_a_step_that_fails_withdraws_its_successors_blocks_too(driver):
    fail_once(driver)
    first = driver.submit(tokens(13))
    driver.step()
    second = driver.submit([*tokens(13), *tokens(8, 1)])
    driver.step()
    assert not driver.runner.unfinished and not driver.index
    assert len(driver.engine.pool.lookup(second.submission.hashes)) == 0
    driver.run()
    assert first.is_right and second.is_right


def test_a_launch_that_fails_costs_the_step_before_it_nothing(driver):
    answer = driver.submit(tokens(9))
    driver.step()
    driver.runner.before_call = lambda: 1 / 0
    driver.step()
    assert len(answer.tokens[0]) == 1
    driver.runner.before_call = lambda: None
    driver.run()
    assert answer.is_right and driver.runner.step_sizes == [9, 1, 1, 1]


@pytest.mark.parametrize("cancelled", range(3))
def test_the_other_choices_keep_their_own_first_tokens_when_one_is_cancelled_in_flight(
    driver, cancelled
):
    answer = driver.submit(tokens(9), n=3, temperature=1.0, logprobs=1)
    driver.step()
    driver.cancel(answer, cancelled)
    driver.run()
    kept = {0, 1, 2} - {cancelled}
    assert answer.tokens == {choice: answer.expected(choice) for choice in kept}
    assert {len(answer.logprobs[choice]) for choice in kept} == {4}


def test_preemption_waits_for_the_tokens_in_flight():
    driver = Driver(finishes_late=True, block_size=4, num_blocks=8)
    answers = [driver.submit(tokens(6, seed), 20) for seed in range(3)]
    driver.run()
    assert driver.stats.preemptions and all(answer.is_right for answer in answers)

"""Who runs when, and what a bad request or a bad step does to the others."""

import dataclasses

import numpy as np
import pytest

from support.engines import Driver, make_submission, tokens
from support.pools import reuse_hints_of
from warmfleet.cache.layout import Views
from warmfleet.cache.reuse_hints import AWAITED, END_TURN, TOOL_USE, UNFINISHED
from warmfleet.wire.generation import Choice, EndReason
from warmfleet.wire.placement import CacheHint
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.waiting import ONLINE_TURNS, PASSES_ALLOWED, PATIENCE


def test_a_long_prefill_is_chunked_and_stalls_no_stream():
    driver = Driver(max_num_batched_tokens=32)
    stream = driver.submit(tokens(5), 10)
    driver.step()
    long = driver.submit(tokens(100, seed=1), 1)
    driver.run()
    assert driver.runner.step_sizes[:5] == [5, 32, 32, 32, 8]
    assert stream.is_right and long.is_right


def test_shuffled_prompts_compute_each_prefix_once_in_a_pool_that_holds_one():
    driver, system = Driver(num_blocks=10, max_num_seqs=4), tokens(32, seed=99)
    answers = [driver.submit(system + tokens(64, i % 8) + [i], 1) for i in range(160)]
    assert driver.stats.queued_tokens == 32 + 8 * 64 + 160
    driver.run()
    assert all(answer.is_right for answer in answers)
    assert driver.stats.computed_prompt_tokens == 32 + 8 * 64 + 160


def test_a_hot_prefix_passes_a_waiting_request_a_bounded_number_of_times():
    driver = Driver(max_num_seqs=1)
    driver.generate(tokens(40), 1)
    lone, num_passes = driver.submit(tokens(40, seed=1), 1), -1
    while lone.start is None and num_passes < 1000:
        driver.submit(tokens(40), 1)
        driver.step()
        num_passes += 1
    assert num_passes == PASSES_ALLOWED + 2 * 2


def test_cached_sessions_go_first_but_pass_a_new_one_a_bounded_number_of_times():
    driver, sessions = Driver(max_num_seqs=1), [tokens(40, seed) for seed in range(3)]
    for prompt in sessions:
        driver.generate(prompt, 1)
    new, num_passes = driver.submit(tokens(40, seed=9), 1), -1
    while new.start is None and num_passes < 1000:
        num_passes += 1
        driver.submit(sessions[num_passes % 3], 1)  # It shares nothing with the last one.
        driver.step()
    assert num_passes == PASSES_ALLOWED + 2 * 2


def test_the_cached_session_with_the_least_to_compute_goes_first():
    driver, sessions = Driver(max_num_seqs=1), [tokens(65, seed) for seed in range(3)]
    for prompt in sessions:
        driver.generate(prompt, 1)
    long, short = driver.submit(sessions[0] + tokens(30), 1), driver.submit(sessions[1], 1)
    assert reuse_hints_of(driver.engine.pool, short.submission.hashes) == {AWAITED}
    driver.step()
    assert short.start is not None and long.start is None


def take_turn(driver, prompt, ending):
    """An answer of one token, which opens a tool call, ends the turn, or does neither."""
    token_id = {TOOL_USE: 7, END_TURN: 8, UNFINISHED: 9}[ending]
    plain = make_submission(
        driver.spec, prompt, 1, stop_token_ids=(7, 8), logit_bias=((token_id, 100.0),)
    )
    answer = driver.send(dataclasses.replace(plain, call_token_ids=(7,)))
    driver.run()
    return answer


@pytest.mark.parametrize("finishes_late", [False, True])
@pytest.mark.parametrize("ending", [TOOL_USE, END_TURN, UNFINISHED])
def test_the_pool_is_told_how_a_turn_ended(ending, finishes_late):
    driver = Driver(finishes_late=finishes_late)
    answer = take_turn(driver, [7, *tokens(40)], ending)  # An earlier turn's call does not count.
    assert reuse_hints_of(driver.engine.pool, answer.submission.hashes) == {ending}


@pytest.mark.parametrize(("soon", "late"), [(TOOL_USE, END_TURN), (END_TURN, TOOL_USE)])
@pytest.mark.parametrize("eviction", ["adaptive", "lru"])
def test_a_worker_learns_to_keep_the_turns_that_go_on(eviction, soon, late):
    """Between a session's two turns come three that never go on. The pool holds three turns."""
    driver, num_hits = Driver(num_blocks=10, eviction=eviction), 0
    for session in range(12):
        for seed, ending in enumerate([soon, late, late, late, late]):
            driver.now_s += 1
            answer = take_turn(driver, tokens(49, 4 * session + seed % 4), ending)
        num_hits += session >= 6 and answer.report.hit_local == 48
    assert num_hits == (6 if eviction == "adaptive" else 0)


def test_a_prefix_that_another_worker_has_had_counts_as_reused():
    driver = Driver()
    answer = driver.generate(tokens(65), 1, hint=CacheHint(num_blocks_seen=3))
    block_ids = driver.engine.pool.lookup(answer.submission.hashes)
    assert Views.of(driver.engine.pool.state).blocks["reuses"][block_ids].tolist() == [1, 1, 1, 0]


def crowded(**options):
    """A worker that computes 100 tokens a second, has a stream running, and whose pool is full of
    sessions that come back every few seconds.
    """

    def take_time(plan):
        driver.now_s += max(0.1, len(plan.token_ids) / 100)

    driver = Driver(num_blocks=24, **options)
    driver.runner.before_run = take_time
    for turn in range(40):
        take_turn(driver, tokens(81, turn % 4), TOOL_USE)
    stream = driver.submit(tokens(1, seed=8), 60)
    driver.step()
    return driver, stream


def test_a_prompt_that_would_evict_sessions_about_to_return_waits_but_not_for_long():
    driver, stream = crowded()
    new = driver.submit(tokens(160, seed=9), 1)
    sent_s = driver.now_s
    limit_s, turn = PATIENCE * 160 / 100, 0
    while new.start is None:
        turn += 1
        session = driver.submit(tokens(81, turn % 4), 1)
        driver.step()
        assert turn > 8 or session.report.hit_local == 80
        assert not stream.ends or driver.now_s > sent_s + limit_s + 0.4
    assert limit_s <= new.start.queued_s <= limit_s + 0.4  # It is seen to at the next step.


@pytest.mark.parametrize("reason", ["nothing runs", "host tier", "disk tier", "lru"])
def test_no_prompt_is_held_back_for_nothing(reason, tmp_path):
    options = {
        "host tier": {"host_blocks": 64},
        "disk tier": {"disk_cache_dir": tmp_path / "disk"},
        "lru": {"eviction": "lru"},
    }
    driver, stream = crowded(**options.get(reason, {}))
    if reason == "nothing runs":
        driver.cancel(stream)
    new = driver.submit(tokens(160, seed=9), 1)
    driver.run()
    assert new.start.queued_s < 0.5


@pytest.mark.parametrize(
    "scarce", [{"max_num_seqs": 2}, {"num_blocks": 8}, {"max_num_batched_tokens": 16}]
)
def test_an_online_request_does_not_wait_for_batch_work(scarce):
    driver = Driver(**scarce)
    batch = [driver.submit(tokens(50, seed), 12, batch=True) for seed in range(4)]
    driver.step()
    online = driver.submit(tokens(10, seed=9))
    driver.step()
    assert online.start is not None
    driver.run()
    assert all(answer.is_right for answer in (online, *batch))


def test_batch_work_ends_under_endless_online_work():
    driver = Driver(max_num_seqs=1)
    batch = driver.submit(tokens(20), 5, batch=True)
    for seed in range(ONLINE_TURNS + 5):
        assert not batch.ends
        driver.submit(tokens(5, seed), 1)
        driver.step()
    assert batch.is_right


def test_more_choices_than_slots_all_run():
    answer = Driver(max_num_seqs=2).generate(tokens(40), 6, n=5, temperature=1.0)
    assert answer.is_right and not answer.report.num_cached_tokens


@pytest.mark.parametrize("cancelled", [0, 1, 2])
@pytest.mark.parametrize("num_steps", [0, 1, 2, 3])
def test_cancelling_one_choice_leaves_the_others(cancelled, num_steps):
    driver = Driver(max_num_batched_tokens=32)
    answer = driver.submit(tokens(40), 6, n=3, temperature=1.0)
    for _ in range(num_steps):
        driver.step()
    driver.cancel(answer, cancelled)
    driver.run()
    assert set(answer.ends) == {0, 1, 2} - {cancelled}
    assert all(answer.tokens[choice] == answer.expected(choice) for choice in answer.ends)


def test_a_stop_token_ends_a_choice_but_not_before_min_tokens():
    driver, prompt = Driver(), tokens(10)
    free = driver.generate(prompt, 8).tokens[0]
    stopped = driver.submit(prompt, 8, stop_token_ids=(free[2],))
    forced = driver.submit(prompt, 8, stop_token_ids=(7,), logit_bias=((7, 100.0),), min_tokens=3)
    bystander = driver.generate(prompt, 8)
    assert stopped.tokens[0] == free[:3] and stopped.ends[0] is EndReason.STOP
    assert forced.tokens[0] == [*free[:3], 7]
    assert bystander.tokens[0] == free


@pytest.mark.parametrize(
    ("field", "prompt", "settings"),
    [
        ("prompt", [], {}),
        ("prompt", [1, -1], {}),
        ("prompt", [1, 1000], {}),
        ("prompt", [1] * 101, {}),
        ("prompt", [1], {"choices": [Choice(0, (1000,))]}),
        ("stop_token_ids", [1], {"stop_token_ids": (5, 1000)}),
        ("logit_bias", [1], {"logit_bias": ((-1, 1.0),)}),
        ("n", [1], {"n": 0}),
    ],
)
def test_an_invalid_submission_fails_alone(field, prompt, settings):
    driver = Driver(max_model_len=100)
    bad = driver.submit(prompt, **settings)
    assert driver.generate(tokens(20)).is_right
    assert bad.failure.invalid_field == field


def test_a_failed_step_is_retried_and_its_pending_blocks_are_not_believed():
    def fail_once(plan):
        driver.runner.before_run = None
        raise RuntimeError("out of memory")

    driver = Driver()
    driver.runner.before_run = fail_once
    answers = [driver.submit(tokens(70)) for _ in range(4)]
    driver.step()
    assert not driver.index
    driver.run()
    assert all(answer.is_right for answer in answers)
    assert [answer.report.hit_local for answer in answers] == [0, 64, 64, 64]


@pytest.mark.parametrize("caching", [True, False])
def test_a_request_that_breaks_every_step_it_is_in_fails_alone(caching):
    failures = []

    def fail_on_poison(plan):
        if (plan.positions[plan.token_ids == 999] == 70).any():
            failures.append(plan)
            raise RuntimeError("poison")

    driver = Driver(max_num_batched_tokens=32, enable_prefix_caching=caching)
    driver.runner.before_run = fail_on_poison
    good = [driver.submit(tokens(10, seed), 12) for seed in range(3)]
    bad = driver.submit([*tokens(70), 999, 1, 2])
    good.append(driver.generate(tokens(64) + tokens(13)))
    assert all(answer.is_right for answer in good)
    assert "poison" in bad.failure.message and bad.failure.invalid_field is None
    assert len(failures) == 3 and driver.stats.running_blocks == 0


def test_a_sampled_token_outside_the_vocabulary_never_becomes_an_input():
    driver = Driver()
    sample = driver.runner._sample
    driver.runner._sample = lambda *step: dataclasses.replace(
        sample(*step), token_ids=np.array([-1], np.int32)
    )
    answer = driver.generate(tokens(10))
    assert "outside the vocabulary" in answer.failure.message and not answer.tokens


def test_rates_and_waits_are_measured_on_the_engines_clock():
    def take_time(plan):
        driver.now_s += len(plan.token_ids) / (100 if len(plan.token_ids) > 1 else 10)

    driver = Driver()
    driver.runner.before_run = take_time
    driver.generate(tokens(100))
    assert driver.stats.prefill_tokens_per_s == pytest.approx(100)
    assert driver.stats.decode_tokens_per_s == pytest.approx(10)
    warm = driver.submit(tokens(100))
    driver.now_s += 2
    driver.run()
    assert (warm.start.queued_s, warm.start.saved_s) == pytest.approx((2, 0.96))


def test_no_request_waits_for_a_compilation():
    driver = Driver(max_num_batched_tokens=16)
    compiled = [each for each in vars(kernels).values() if hasattr(each, "signatures")]
    assert compiled and all(len(each.signatures) == 1 for each in compiled)
    plain = make_submission(driver.spec, tokens(40), 20, n=2, logprobs=1, presence_penalty=1.0)
    from_the_wire = dataclasses.replace(
        plain,
        prompt=np.frombuffer(plain.prompt.tobytes(), np.int32),
        hashes=np.frombuffer(plain.hashes.tobytes(), np.uint64).reshape(-1, 2),
    )
    answer = driver.send(from_the_wire)
    driver.run()
    assert answer.is_right and all(len(each.signatures) == 1 for each in compiled)

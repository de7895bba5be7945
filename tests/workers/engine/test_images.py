"""Images in the engine, with a tower and a model that are fakes: what is encoded, and when."""

import logging
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from support.engines import (
    Driver,
    Oracle,
    make_submission,
    tokens,
    with_images,
    with_state,
    with_window,
)
from support.fake_runner import (
    PLACEHOLDER,
    BadRead,
    FakeTower,
    as_seen,
    expected_tokens,
    fake_adapter,
    fake_image,
)
from warmfleet.core.ownership import ForgetOrder
from warmfleet.core.spec import FULL_ONLY
from warmfleet.wire.generation import Choice, Priority
from warmfleet.wire.placement import CacheHint, PullSource
from warmfleet.workers.runner.tower import KEPT_OUTPUT_BYTES
from warmfleet.workers.scheduler.images import FILE_PATIENCE_S


class Seeing(Driver):
    """A part of a prompt is a list of tokens, or an image's length and seed."""

    def __init__(self, is_two_way=False, max_rows=10**6, **options):
        self.tower = FakeTower(is_two_way, KEPT_OUTPUT_BYTES // max_rows)
        super().__init__(tower=self.tower, **options)

    def submission(self, *parts, **settings):
        prompt, images = [], []
        for part in parts:
            if isinstance(part, tuple):
                images.append(fake_image(len(prompt), *part))
                part = [PLACEHOLDER] * part[0]
            prompt += part
        plain = make_submission(self.spec, prompt, **settings)
        return with_images(plain, images, self.spec, settings.get("tenant", ""))

    def ask(self, *parts, **settings):
        return self.send(self.submission(*parts, **settings))

    def answer(self, *parts, **settings):
        answer = self.ask(*parts, **settings)
        self.run()
        assert answer.is_right
        return answer


CAT, DOG = (40, 1), (40, 2)


def test_a_second_turn_needs_neither_the_file_nor_the_tower():
    driver = Seeing()
    first = driver.answer([1, 2], CAT, [3], max_tokens=20)
    driver.engine._scheduler._images.forget(ForgetOrder())  # The blocks alone must do.
    second = driver.answer([1, 2], CAT, [3], first.tokens[0], [4])
    assert second.report.hit_local == 48
    assert len(driver.sent_files) == driver.stats.encoded_images == 1


@pytest.mark.parametrize("start", [0, 20])
def test_two_images_in_a_prompts_open_block_share_no_block_of_their_answers(start):
    driver = Seeing()
    forced = {"max_tokens": 30, "logit_bias": ((5, 99.0),)}
    for seed in (1, 2):
        driver.answer(tokens(start), (4, seed), **forced)
    assert driver.answer(tokens(start), (4, 3), [5] * 30).report.hit_local == start // 16 * 16
    assert driver.answer(tokens(start), (4, 2), [5] * 30).report.hit_local >= 32


def test_requests_that_come_together_have_their_image_encoded_and_prefilled_once():
    driver = Seeing(max_num_batched_tokens=32)
    answers = [driver.ask([1], (95, 1), [each]) for each in range(5)]
    driver.run()
    assert all(answer.is_right for answer in answers) and len(driver.tower.encoded) == 1
    assert sorted(answer.report.hit_local for answer in answers) == [0, 96, 96, 96, 96]
    assert driver.stats.computed_prompt_tokens < 96 + 16


def test_other_requests_run_while_an_image_is_encoded():
    driver = Seeing()
    seeing, reading = driver.ask(tokens(20), CAT), driver.submit(tokens(50, 1), 8)
    for _ in range(12):
        driver.step()
    assert reading.is_right and seeing.start is None and not driver.engine.is_busy
    driver.run()
    assert seeing.is_right


def test_an_images_last_rows_outlast_the_rest_and_all_stay_within_the_bound():
    driver = Seeing(max_rows=100)
    for seed in range(4):
        driver.answer((40, seed), [1])
        outputs = driver.engine._scheduler._images._outputs.values()
        assert sum(output.shape[1] for output in outputs) <= 100
    assert driver.answer((40, 0), [2, 3]).report.hit_local == 32
    assert len(driver.tower.encoded) == 4


def test_a_prompt_with_more_images_than_fit_in_memory_takes_them_in_turn():
    driver = Seeing(max_rows=30)
    driver.answer(*[(40, seed) for seed in range(6)])
    assert len(driver.tower.encoded) == 6


def test_tenants_share_no_output_and_forgetting_reaches_theirs():
    driver = Seeing()
    for tenant in "ab":
        driver.answer(CAT, tenant=tenant)
    assert driver.forget(ForgetOrder.of("a"))["image_embeddings"] == 1
    for tenant in "ab":
        driver.answer([7], CAT, tenant=tenant)
    assert len(driver.tower.encoded) == 3


def test_strangers_share_an_output_only_behind_the_same_prefix():
    driver = Seeing()
    for parts in ([1], CAT, [2]), ([1], CAT, [3]), ([4], CAT, [2]):
        driver.answer(*parts)
    assert len(driver.tower.encoded) == 2


@pytest.mark.parametrize("peer", ["has it", "has dropped it", "fails"])
def test_a_pull_that_ends_inside_an_image_brings_its_last_rows_or_else_the_tower_runs(peer):
    first, second = Seeing(), Seeing()
    second.mover.peers["peer"] = first
    first.answer([1, 2], CAT, [3])
    if peer == "has dropped it":
        first.engine._scheduler._images.forget(ForgetOrder())
    elif peer == "fails":
        first.engine.last_image_rows = mock.Mock(side_effect=PermissionError)
    answer = second.answer([1, 2], CAT, [4], hint=CacheHint(source=PullSource("peer", 2)))
    assert answer.report.hit_peer == 32
    assert len(second.sent_files) == second.stats.encoded_images == (peer != "has it")


def test_rows_that_come_from_a_peer_after_their_owner_is_forgotten_are_not_kept():
    first, second = Seeing(), Seeing()
    second.mover.peers["peer"] = first
    first.answer(CAT, [3])
    second.ask(CAT, [4], hint=CacheHint(source=PullSource("peer", 2)))
    planner = second.engine._scheduler._images
    while not planner._under_way:
        second.mover.finish_all()
        second.step()
    second.forget(ForgetOrder())
    second.run()
    assert not planner._outputs


def test_an_adapter_that_changes_the_tower_is_refused_for_images_alone():
    driver = Seeing(max_loras=2)
    driver.engine.add_adapter(fake_adapter(1))
    driver.engine.add_adapter(replace(fake_adapter(2), changes_tower=True))
    driver.answer(CAT, adapter="1")
    driver.answer([1, 2], adapter="2")
    refused = driver.ask(CAT, adapter="2")
    driver.run()
    assert "changes the vision tower" in refused.failure.message


def test_a_request_that_keeps_nothing_leaves_no_output():
    driver = Seeing()
    driver.answer(CAT, keeps_nothing=True)
    assert driver.forget(ForgetOrder())["image_embeddings"] == 0


def test_new_weights_get_no_output_of_the_old_even_if_it_ends_later():
    driver = Seeing()
    driver.answer(CAT)
    driver.ask(DOG)
    driver.step()
    driver.mover.finish()  # The file comes.
    driver.step()
    driver.engine.expect_weights(1)
    driver.run()
    driver.tower.encoded.clear()
    driver.send(replace(driver.submission(CAT, DOG), num_updates=1))
    driver.run()
    assert len(driver.tower.encoded) == 2


def test_a_cancelled_request_stops_its_encoding_and_another_is_asked_for_the_file():
    driver = Seeing()
    first, second = driver.ask(CAT, [1]), driver.ask(CAT, [2])
    driver.step()
    driver.cancel(first)
    driver.mover.jobs.clear()  # Its gateway will never answer.
    driver.run()
    assert second.is_right

    third, verdicts = driver.ask(DOG), []
    driver.tower.before_encode = lambda is_wanted: verdicts.append(is_wanted())
    driver.step()
    driver.mover.finish()
    driver.step()
    driver.cancel(third)
    driver.run()
    assert verdicts == [False]


def test_a_file_that_never_comes_fails_its_request_alone():
    driver = Seeing()
    answer = driver.ask(CAT)
    driver.step()
    driver.mover.jobs.clear()
    assert driver.engine.idle_timeout_s == FILE_PATIENCE_S
    driver.now_s += FILE_PATIENCE_S
    driver.run()
    assert "did not send an image" in answer.failure.message and not answer.failure.invalid_field


def test_idle_work_never_starts_the_tower():
    driver = Seeing()
    answer = driver.send(replace(driver.submission(CAT, max_tokens=0), priority=Priority.IDLE))
    driver.run()
    assert answer.failure.invalid_field == "priority" and not driver.sent_files


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"file": b"odd"}, "is damaged"),
        ({"file": bytes(8)}, "has 40 placeholder tokens, but the model's vision tower makes 2"),
        ({"start": 0}, "does not lie where the prompt has placeholders"),
        ({"length": 99}, "does not lie where the prompt has placeholders"),
    ],
)
def test_a_bad_image_is_refused_and_harms_no_other(changes, problem):
    driver = Seeing()
    bad = driver.submission([1], CAT)
    answer = driver.send(replace(bad, images=(replace(bad.images[0], **changes),)))
    driver.answer([1], DOG)
    assert answer.failure.invalid_field == "image" and problem in answer.failure.message


def test_an_image_is_refused_without_a_tower_or_if_no_step_can_take_it_whole():
    for driver, problem in [
        (Driver(), "has no vision tower"),
        (Seeing(True, max_num_batched_tokens=32), "--max-num-batched-tokens is 32"),
        (Seeing(True, groups=with_window(8, 2), num_blocks=10), "KV pool has no room"),
    ]:
        answer = driver.send(Seeing().submission(CAT))
        driver.run()
        assert problem in answer.failure.message


def test_an_image_that_needs_one_step_gets_its_blocks_by_preemption_if_nothing_else_can_run():
    groups = with_window(8, 1)
    driver = Seeing(True, groups=groups, block_size=8, num_blocks=15)
    answers = [driver.ask(image, max_tokens=1) for image in (CAT, DOG)]
    driver.run()
    assert all(answer.is_right for answer in answers) and driver.stats.preemptions


def test_a_step_that_failed_over_an_image_runs_again_in_the_blocks_that_it_took(caplog):
    caplog.set_level(logging.CRITICAL)
    driver = Seeing(True, groups=with_window(8, 1), block_size=8, num_blocks=14)
    faults = [RuntimeError("injected")]

    def fail_once(plan):
        if faults:
            raise faults.pop()

    driver.runner.before_run = fail_once
    driver.answer(CAT, max_tokens=1)
    assert not faults


class Chaos:
    """Two cramped engines that lend each other blocks, and get prompts of few different parts."""

    def __init__(self, seed, groups, is_two_way, directory):
        self.rng = rng = random.Random(seed)
        self.is_two_way = is_two_way
        self.oracle = Oracle(seed=seed)
        self.num_steps = 0
        self.drivers = [
            Seeing(
                is_two_way,
                max_rows=rng.choice([10, 40, 1000]),
                groups=groups,
                block_size=8,
                num_blocks=groups.blocks_to_run(90, 8) + 3 * groups.tail_width + rng.choice([0, 9]),
                max_num_batched_tokens=rng.choice([21, 64]),
                max_num_seqs=rng.choice([2, 8]),
                host_blocks=host_blocks,
                finishes_late=seed % 2 == 1,
                drafter=self.oracle,
                disk_cache_dir=directory if seed % 4 == 2 else None,
            )
            for host_blocks in (0, 60)
        ]
        for driver, peer in zip(self.drivers, self.drivers[::-1], strict=True):
            driver.mover.peers["peer"] = peer
            driver.runner.before_run = self.before_run
            driver.read_news = lambda: None  # It is slow, and images change nothing in it.

    def before_run(self, plan):
        if self.is_two_way and plan.images is not None:
            ends = np.repeat(plan.context_lens, np.diff(plan.query_starts))
            if (plan.last_seen < plan.positions).any() or (plan.last_seen >= ends).any():
                raise BadRead("a placeholder does not see its whole image")
        self.num_steps += 1
        if self.num_steps % 37 == 0:
            raise RuntimeError("injected")

    def ask(self):
        rng = self.rng
        driver = rng.choice(self.drivers)
        parts = [[1] * 3, (20, rng.randrange(3))]
        for _ in range(rng.randrange(3)):
            parts += [tokens(rng.choice([0, 3])), (rng.choice([3, 20]), rng.randrange(2))]
        hint = CacheHint(source=PullSource("peer", rng.choice([2, 8])))
        submission = driver.submission(*parts, [1], max_tokens=20, hint=hint, n=rng.choice([1, 2]))
        expected = expected_tokens(as_seen(submission), submission.sampling)
        self.oracle.texts.append(submission.prompt.tolist() + expected)
        if rng.random() < 0.2:  # It comes from a worker that was lost.
            submission = replace(submission, choices=(Choice(0, tuple(expected[:9])),))
        answer = driver.send(submission)
        for _ in range(rng.choice([0, 2, 12])):
            driver.step()
            if driver.mover.jobs:
                driver.mover.finish()
        return answer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("groups", "is_two_way"),
    [(with_window(9, 2), True), (FULL_ONLY, False), (FULL_ONLY, True), (with_state(2), False)],
)
def test_answers_are_right_through_preemption_pulls_tiers_drafts_and_failed_steps(
    groups, is_two_way, tmp_path, caplog
):
    caplog.set_level(logging.CRITICAL)
    all_stats = []
    for seed in range(4):
        chaos = Chaos(seed, groups, is_two_way, tmp_path)
        answers = [chaos.ask() for _ in range(16)]
        for driver in chaos.drivers:
            driver.run()
            all_stats.append(driver.stats)
        assert all(answer.is_right for answer in answers), seed
    for name in ("preemptions", "pulled_blocks", "accepted_tokens", "disk_read_blocks"):
        assert any(getattr(stats, name) for stats in all_stats), name
    assert any(stats.prompt_tokens.hit_host for stats in all_stats)

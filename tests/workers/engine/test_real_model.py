"""Greedy tokens equal those of transformers, however the engine schedules them."""

import dataclasses

import pytest
from tokenizers import Tokenizer

from support.engines import Driver, assert_drafts_change_nothing
from support.reference import PROMPTS, assert_greedy
from warmfleet.core.options import EngineOptions
from warmfleet.wire.placement import CacheHint, PullSource
from warmfleet.workers.start.build import build_runner

pytestmark = pytest.mark.slow

NUM_TOKENS = 32


class Narrowed:
    """A runner that owns up to less than it has, so that one loaded model serves every test."""

    def __init__(self, runner, **limits):
        self.info = dataclasses.replace(runner.info, **limits)
        self.launch, self.blocks = runner.launch, runner.blocks


@pytest.fixture(scope="module")
def runner(real_model):
    return build_runner(EngineOptions(model=real_model, dtype="float32", num_blocks=160))


@pytest.fixture(scope="module")
def prompts(real_model):
    tokenizer = Tokenizer.from_file(f"{real_model}/tokenizer.json")
    return [tokenizer.encode(text).ids for text in PROMPTS]


def run_batch(driver, model, prompts, num_tokens=NUM_TOKENS, **settings):
    answers = [driver.submit(prompt, num_tokens, **settings) for prompt in prompts]
    driver.run()
    for prompt, answer in zip(prompts, answers, strict=True):
        for choice in answer.submission.choices:
            assert len(answer.tokens[choice.index]) == num_tokens
            assert_greedy(model, prompt, answer.tokens[choice.index])
    return [answer.report for answer in answers]


def test_one_at_a_time_and_cold(runner, real_model, prompts):
    driver = Driver(runner, max_num_seqs=1, enable_prefix_caching=False)
    run_batch(driver, real_model, prompts)


def test_batched_cold_then_warm(runner, real_model, prompts):
    driver = Driver(runner)
    run_batch(driver, real_model, prompts)
    for prompt, report in zip(prompts, run_batch(driver, real_model, prompts), strict=True):
        assert report.hit_local >= (len(prompt) - 1) // 16 * 16


def test_drafted(runner, prompts):
    long = (prompts[18] * 3)[:300]  # whose keys are split between threads
    assert_drafts_change_nothing(runner, [long, long[:290], prompts[0]], 16)


def test_chunked(runner, real_model, prompts):
    run_batch(Driver(Narrowed(runner, max_num_batched_tokens=23)), real_model, prompts)


def test_preempted(runner, real_model, prompts):
    driver = Driver(Narrowed(runner, num_blocks=30))
    run_batch(driver, real_model, prompts)
    assert driver.stats.preemptions >= 5


def test_wholly_cached_prompts_and_forks(runner, real_model, prompts):
    whole, open_ended = prompts[18][:96], prompts[18][:101]
    reports = run_batch(Driver(runner), real_model, [whole] * 8 + [open_ended], 8, n=2)
    assert [report.hit_local for report in reports] == [0] + [95] * 7 + [96]


@pytest.mark.parametrize("size", [16, 256])
def test_restored_and_pulled_blocks_give_the_same_tokens(tiny_model, prompts, size):
    options = EngineOptions(model=tiny_model, dtype="float32", block_size=size, num_blocks=4)
    first, second = (Driver(build_runner(options), host_blocks=16) for _ in range(2))
    second.mover.peers["first"] = first
    prompt, other = ((each * 20)[: 3 * size + 2] for each in prompts[-3:-1])
    other[0] += 1
    reports = [run_batch(first, tiny_model, [each], 8)[0] for each in (prompt, other, prompt)]
    hint = CacheHint(source=PullSource("first", 3))
    reports += run_batch(second, tiny_model, [other], 8, hint=hint)
    assert reports[2].hit_host == reports[3].hit_peer == 3 * size

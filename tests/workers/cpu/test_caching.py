"""Each kind of cache gives transformers' tokens, wherever a sequence's prefix comes from."""

import dataclasses

import pytest

from support.engines import Driver, assert_drafts_change_nothing
from support.families import family_folder
from support.reference import assert_greedy
from support.stepping import random_prompts, small_options
from warmfleet.wire.generation import Choice
from warmfleet.wire.placement import CacheHint, PullSource
from warmfleet.workers.start.build import build_runner

PROMPTS = random_prompts(3, 12, 29, shared=40)
# `test_sparse.py` has the sparse families, and `engine/test_exact.py` the hybrid Granite.
QUICK = ["mixtral", "mistral-window", "gemma-4", "gpt-oss", "qwen3.5-moe", "nemotron-3"]
SLOW = ["glm-4.5", "minimax-m2", "qwen3-next", "llama-4", "deepseek-v3", "lfm2"]


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_drafted_cold_warm_forked_pulled_restored_preempted_and_failed_over(name, tmp_path):
    folder = family_folder(name)
    options = small_options(folder, device="cpu", num_blocks=512, max_num_batched_tokens=37)
    first, second = build_runner(options), build_runner(options)

    def run(driver, prompts=PROMPTS, **settings):
        answers = [driver.submit(prompt, 20, **settings) for prompt in prompts]
        driver.run()
        for prompt, answer in zip(prompts, answers, strict=True):
            for choice in answer.submission.choices:
                whole = [*choice.generated, *answer.tokens[choice.index]]
                assert len(whole) == 20
                assert_greedy(folder, prompt, whole)
        return answers[-1]

    assert_drafts_change_nothing(first, PROMPTS)
    driver = Driver(first, disk_cache_dir=tmp_path)
    cold = run(driver)
    assert run(driver).report.hit_local == 64
    assert run(driver, n=3).report.hit_local == 64
    assert run(driver, [PROMPTS[-1] + cold.tokens[0] + [5]]).report.hit_local == 80

    restarted = Driver(build_runner(options), disk_cache_dir=tmp_path)
    assert run(restarted, PROMPTS[-1:]).report.hit_disk == 64

    other, hint = Driver(second), CacheHint(4, 4, PullSource("peer", 4))
    other.mover.peers["peer"] = driver
    resumed = [Choice(0, tuple(cold.tokens[0][:13]))]
    assert run(other, PROMPTS[-1:], choices=resumed, hint=hint).report.hit_peer == 64

    least = second.info.spec.groups.blocks_to_run(90, 16)
    second._info = dataclasses.replace(second.info, num_blocks=2 * least)
    tight = Driver(second, host_blocks=4096, eviction="lru")
    run(tight, PROMPTS[-1:])
    for token in range(6):
        tight.generate([token] * 80, 1)
    assert run(tight, PROMPTS[-1:]).report.hit_host
    run(tight, [[token] * 15 for token in range(12)])
    assert tight.stats.preemptions

"""Sparse and compressed attention in the compiled kernels, and with the whole cache."""

import dataclasses

import numpy as np
import pytest
import torch

from support.engines import Driver, assert_drafts_change_nothing
from support.families import family_folder
from support.sparse_models import (
    NAMES,
    TIED_PROMPTS,
    assert_a_cached_last_token_stores_nothing,
    assert_hides_the_first_token,
    write_with_ties,
)
from support.stepping import assert_scores_like_transformers, random_prompts, score, small_options
from support.sweeps import sweep
from support.torch_runners import plain_runner
from warmfleet.wire.generation import Choice
from warmfleet.wire.placement import CacheHint, PullSource
from warmfleet.workers.start.build import build_runner


def start(folder, **changes):
    return build_runner(small_options(folder, **{"device": "cpu", "num_blocks": 1024} | changes))


@sweep("name", NAMES)
def test_of_many_keys_with_equal_scores_the_lowest_win(name, tmp_path, monkeypatch):
    folder = write_with_ties(tmp_path, name, monkeypatch)
    runner = start(folder)
    runner.set_num_threads(2)  # so that a lone token's keys are ranked in parts
    assert_scores_like_transformers(runner, folder, TIED_PROMPTS, (130, 1, 1, 57))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm-5", "deepseek-v4"])
def test_an_fp8_pool_rounds_as_plain_torch_does(name):
    folder, (prompt,) = family_folder(name), random_prompts(40)
    runners = (
        start(folder, kv_cache_dtype="fp8"),
        plain_runner(folder, kv_dtype=torch.float8_e4m3fn),
    )
    found, expected, wide = (score(each, prompt).chosen for each in (*runners, start(folder)))
    # A key that lies halfway between two values may round either way.
    assert np.median(np.abs(found - expected)) < np.median(np.abs(wide - expected)) / 10


@sweep("name", NAMES, quick=2)
def test_every_way_to_a_prefix_gives_the_bits_of_computing_it(name, tmp_path):
    """V4's hits end inside an entry, which must be finished from what came with the blocks."""
    folder, (prompt,) = family_folder(name), random_prompts(69)

    def new_runner():
        return start(folder, dtype="bfloat16", max_num_batched_tokens=37)

    def bits_of(driver, hit, num_known=0, **settings):
        answer = driver.generate(prompt, 24, logprobs=3, **settings)
        assert hit is None or getattr(answer.report, hit) == 64
        found = [[each.top.tobytes() for each in choice] for choice in answer.logprobs.values()]
        return answer.tokens[0], [[None] * num_known + each for each in found]

    first = Driver(new_runner(), speculation="off", disk_cache_dir=tmp_path)
    tokens, (cold,) = bits_of(first, None)
    assert bits_of(first, "hit_local", n=2) == (tokens, [cold, cold])
    assert bits_of(Driver(new_runner(), disk_cache_dir=tmp_path), "hit_disk") == (tokens, [cold])

    # As after a failover: another worker pulls the prompt, and goes on from the tokens so far.
    other = Driver(new_runner())
    other.mover.peers["peer"] = first
    resumed = {
        "choices": [Choice(0, tuple(tokens[:9]))],
        "hint": CacheHint(4, 4, PullSource("peer", 4)),
    }
    rest, (bits,) = bits_of(other, "hit_peer", 9, **resumed)
    assert (rest, bits[9:]) == (tokens[9:], cold[9:])

    runner = new_runner()
    assert_drafts_change_nothing(runner, [prompt, prompt[:30]])
    least = runner.info.spec.groups.blocks_to_run(100, 16)
    runner._info = dataclasses.replace(runner.info, num_blocks=2 * least)
    tight = Driver(runner, host_blocks=4096, eviction="lru")
    bits_of(tight, None)
    for token in range(6):
        tight.generate([token] * 80, 1)
    assert bits_of(tight, "hit_host") == (tokens, [cold])


def test_the_last_token_of_a_wholly_cached_prompt_runs_again_with_the_same_bits():
    """It reads its own rows from the shared block. (V4 computes that block again.)"""
    driver = Driver(start(family_folder("glm-5")), speculation="off")
    (prompt,) = random_prompts(48)
    answers = [driver.generate(prompt, 3, logprobs=3) for _ in range(3)]
    cold, *warm = ([each.top.tobytes() for each in answer.logprobs[0]] for answer in answers)
    assert answers[-1].report.hit_local >= 47 and warm == [cold, cold]


def test_a_prediction_heads_layer_sees_nothing_of_position_0(monkeypatch):
    assert_hides_the_first_token(start, monkeypatch)


def test_the_last_token_of_a_wholly_cached_prompt_leaves_its_block_as_it_is():
    assert_a_cached_last_token_stores_nothing(start(family_folder("glm-5")))

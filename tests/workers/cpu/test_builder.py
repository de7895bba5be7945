"""Every family in the compiled kernels, against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support.configs_experts import CONFIGS as ROUTED
from support.families import FAMILIES, LLAMAS, family_folder
from support.stepping import (
    assert_scores_like_transformers,
    random_prompts,
    score,
    small_options,
)
from support.torch_runners import ThreadRanks, plain_runner
from warmfleet.models import open_checkpoint
from warmfleet.models.weights import Weights
from warmfleet.workers.cpu.runner import CpuRunner
from warmfleet.workers.cpu.sizing import pool_layout
from warmfleet.workers.parallel.collectives import ArrayPeers
from warmfleet.workers.start.build import build_runner

PROMPTS = random_prompts(3, 40, 75)
SPARSE = ["glm-5", "deepseek-v4"]


def start(folder, **changes):
    return build_runner(small_options(folder, device="cpu", num_blocks=256, **changes))


def on_two_ranks(folder):
    def start_rank(folder, shard, peers):
        weights = Weights(open_checkpoint(folder), shard)
        groups = pool_layout(weights.config, 16, "float32").groups
        its_info = replace(info, spec=replace(info.spec, groups=groups))
        return CpuRunner(weights, info=its_info, num_threads=1, peers=ArrayPeers(peers))

    info = start(folder).info
    return ThreadRanks(folder, 2, start_rank)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in LLAMAS])
def test_a_family_matches_transformers_across_chunks_and_past_its_window(name):
    folder = family_folder(name)
    runner = start(folder)
    runner.set_num_threads(3)
    assert_scores_like_transformers(runner, folder, PROMPTS)


@pytest.mark.parametrize(
    "name", ["gemma-4", "gemma-4-moe", "gpt-oss", "qwen3.5-moe", *ROUTED, *SPARSE]
)
def test_a_family_splits_over_ranks(name):
    folder = family_folder(name)
    assert_scores_like_transformers(on_two_ranks(folder), folder, PROMPTS[:2])


@pytest.mark.parametrize("name", ["gemma-4", "qwen3.5"])
def test_an_fp8_pool_is_half_a_16_bit_one_and_rounds_as_plain_torch_does(name):
    folder = family_folder(name)
    runner = start(folder, kv_cache_dtype="fp8")
    config = open_checkpoint(folder).config
    assert 2 * runner.info.block_bytes == pool_layout(config, 16, "bfloat16").block_bytes
    twin = plain_runner(folder, kv_dtype=torch.float8_e4m3fn)
    found, expected, wide = (score(r, PROMPTS[1]).chosen for r in (runner, twin, start(folder)))
    # A key that lies halfway between two values may round either way.
    assert np.abs(found - expected).mean() < np.abs(wide - expected).mean() / 10


@pytest.mark.parametrize("name", ["gemma-4", "gpt-oss", "qwen3.5-moe", "llama-4"])
def test_inputs_rounded_to_bfloat16_stay_close(name, monkeypatch):
    monkeypatch.setattr("warmfleet.workers.cpu.model.has_fast_products", lambda: True)
    folder = family_folder(name)
    narrow, wide = (score(start(folder, dtype=t), PROMPTS[2]) for t in ("bfloat16", "float32"))
    # The median, since a token whose experts nearly tie may get another.
    assert 0 < np.median(np.abs(narrow.chosen - wide.chosen)) < 0.05

"""Mamba-2 and the short convolution in the compiled kernels, beyond what every family is asked."""

from dataclasses import replace

import pytest

from support.families import family_folder, write_family
from support.stepping import assert_scores_like_transformers, random_prompts, small_options
from support.torch_runners import ThreadRanks
from warmfleet.models import open_checkpoint
from warmfleet.models.weights import Weights
from warmfleet.workers.cpu.runner import CpuRunner
from warmfleet.workers.cpu.sizing import pool_layout
from warmfleet.workers.parallel.collectives import ArrayPeers
from warmfleet.workers.start.build import build_runner

PROMPTS = random_prompts(3, 24)


def start(folder):
    return build_runner(small_options(folder, device="cpu", num_blocks=512))


# Four ranks share Nemotron's two groups in pairs, and two share Granite's one.
@pytest.mark.parametrize(("name", "size"), [("nemotron-3", 4), ("granite-4-h", 2), ("lfm2", 2)])
def test_heads_groups_and_channels_split_over_ranks(name, size):
    def start_rank(folder, shard, peers):
        weights = Weights(open_checkpoint(folder), shard)
        groups = pool_layout(weights.config, 16, "float32").groups
        its_info = replace(info, spec=replace(info.spec, groups=groups))
        return CpuRunner(weights, info=its_info, num_threads=1, peers=ArrayPeers(peers))

    folder = family_folder(name)
    info = start(folder).info
    assert_scores_like_transformers(ThreadRanks(folder, size, start_rank), folder, PROMPTS)


def test_limited_steps_and_heads_of_several_strips(tmp_path):
    keys = {"hybrid_override_pattern": "MM*", "num_hidden_layers": 3, "mamba_head_dim": 40}
    keys |= {"time_step_limit": [0.4, 0.9], "conv_kernel": 2, "use_conv_bias": False}
    folder = write_family(tmp_path, "nemotron-3", **keys)
    assert_scores_like_transformers(start(folder), folder, PROMPTS)

"""Each family's vision tower and text model together, on the CPU's kernels and in plain torch."""

import shutil
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch

from support.families import edit_tensors
from support.pictures import picture, saved
from support.stepping import small_options
from support.torch_runners import plain_runner
from support.towers import (
    TOWERS,
    ask_about_images,
    assert_sees_like_transformers,
    load_tower,
    logprobs_of,
    tower_folder,
)
from warmfleet.workers.start.build import ALONE, build_runner, start_runner

# One of each way that images enter a text model.
QUICK = ("smolvlm", "qwen3-vl", "gemma-3")
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in TOWERS]


def cpu_runner(folder):
    return build_runner(small_options(folder, num_blocks=256, limit_mm_per_prompt={"image": 0}))


@pytest.mark.parametrize("name", NAMES)
def test_the_cpu_sees_like_transformers_with_the_same_bits_whatever_is_cached(name):
    folder = tower_folder(name)
    runner = cpu_runner(folder)
    cached = assert_sees_like_transformers(runner, folder)
    tower = load_tower(folder, num_threads=3)
    _, plain = ask_about_images(runner, folder, tower, 0, enable_prefix_caching=False)
    for (*_, ours), (*_, theirs) in zip(cached, plain, strict=True):
        np.testing.assert_array_equal(logprobs_of(ours), logprobs_of(theirs))


@pytest.mark.parametrize("name", NAMES)
def test_plain_torch_sees_like_transformers(name):
    assert_sees_like_transformers(plain_runner(tower_folder(name)), tower_folder(name))

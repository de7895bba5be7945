"""Every family and format against transformers, through both the CPU runner and the torch one."""

import numpy as np
import pytest

from support.families import FAMILIES, FP8_FORMATS, write_family, write_fp8
from support.gpu_doubles import pretend_gpu
from support.stepping import (
    assert_like_transformers,
    random_prompts,
    reference_logprobs,
    score,
    small_options,
)
from warmfleet.workers.runner.build import build_runner

PROMPTS = random_prompts(1, 17, 100)


@pytest.fixture(params=["cpu", "cuda"])
def start(request, monkeypatch):
    if request.param == "cuda":
        pretend_gpu(monkeypatch)
    changes = {"device": request.param, "max_model_len": 128, "max_num_seqs": 4}
    return lambda folder: build_runner(small_options(folder, **changes))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_transformers(start, tmp_path, name):
    folder = write_family(tmp_path, name)
    assert_like_transformers(start(folder), folder, PROMPTS)


def test_sharded_files_match_transformers(start, tmp_path):
    folder = write_family(tmp_path, "qwen2", max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_like_transformers(start(folder), folder, PROMPTS)


@pytest.mark.parametrize("kind", FP8_FORMATS)
def test_widened_fp8_matches_transformers_on_the_same_values(start, tmp_path, kind):
    narrow, wide = write_fp8(tmp_path, kind)
    assert_like_transformers(start(narrow), wide, PROMPTS)


def test_prompt_scores_match_transformers(start, tmp_path, monkeypatch):
    monkeypatch.setattr("warmfleet.workers.runner.torch_runner.ROWS_AT_ONCE", 32)
    folder, prompt = write_family(tmp_path, "llama-3"), PROMPTS[-1]
    scores, expected = score(start(folder), prompt), reference_logprobs(folder, prompt)[:-1]
    np.testing.assert_allclose(scores.chosen, expected[range(99), prompt[1:]], atol=1e-3)
    np.testing.assert_array_equal(scores.top_ids, np.argsort(-expected)[:, :2])

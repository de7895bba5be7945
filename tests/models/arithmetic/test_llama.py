"""Llama and its formats against transformers, on the CPU, in plain torch and in Triton."""

import numpy as np
import pytest

from support.families import (
    FP8_FORMATS,
    LLAMAS,
    edit_tensors,
    family_folder,
    write_family,
    write_fp8,
)
from support.stepping import (
    assert_like_transformers,
    random_prompts,
    reference_logprobs,
    score,
    small_options,
)
from support.torch_runners import plain_runner
from warmfleet.models import open_checkpoint
from warmfleet.models.weights import Weights
from warmfleet.workers.start.build import build_runner

PROMPTS = random_prompts(1, 17, 100)


@pytest.fixture(params=["cpu", "plain"])
def start(request):
    if request.param == "plain":
        return plain_runner
    return lambda folder: build_runner(small_options(folder, device="cpu", max_model_len=128))


@pytest.mark.parametrize("name", LLAMAS)
def test_each_family_matches_transformers(start, name):
    folder = family_folder(name)
    assert_like_transformers(start(folder), folder, PROMPTS)


@pytest.mark.parametrize("head", ["equal", "different", "alone"])
def test_a_head_that_is_stored_though_tied_is_used_as_transformers_does(start, tmp_path, head):
    def store_head(tensors):
        table = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = table.flip(0) if head == "different" else table.clone()
        if head == "alone":
            del tensors["model.embed_tokens.weight"]

    folder = write_family(tmp_path, "tied")
    edit_tensors(tmp_path, store_head)
    assert (Weights(open_checkpoint(folder)).head() is None) == (head != "different")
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
    monkeypatch.setattr("warmfleet.workers.torch.runner.LOGIT_ROWS", 32)
    folder, prompt = write_family(tmp_path, "llama-3"), PROMPTS[-1]
    scores, expected = score(start(folder), prompt), reference_logprobs(folder, prompt)[:-1]
    np.testing.assert_allclose(scores.chosen, expected[range(99), prompt[1:]], atol=1e-3)
    np.testing.assert_array_equal(scores.top_ids, np.argsort(-expected)[:, :2])

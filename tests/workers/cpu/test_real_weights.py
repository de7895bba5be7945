"""Published models beyond the default one give transformers' greedy tokens in float32."""

import os

import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from support import reference
from support.engines import Driver
from warmfleet.core.options import EngineOptions
from warmfleet.workers.start.build import build_runner

LARGE = pytest.mark.skipif(
    not os.environ.get("TEST_LARGE_MODELS"),
    reason="downloads 2.7 GB and takes 9 GB of memory; set TEST_LARGE_MODELS=1",
)


@pytest.mark.slow  # Each case loads a further published model, twice.
@pytest.mark.parametrize(
    ("name", "prompts", "num_tokens"),
    [
        pytest.param("ibm-granite/granite-4.0-350m", reference.PROMPTS[1:18:8], 12, id="dense"),
        pytest.param(
            "ibm-granite/granite-3.1-1b-a400m-instruct",
            reference.PROMPTS,
            32,
            marks=LARGE,
            id="experts",
        ),
    ],
)
def test_greedy_tokens_are_those_of_transformers(name, prompts, num_tokens, request):
    request.addfinalizer(reference._model.cache_clear)
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    options = EngineOptions(
        model=folder, dtype="float32", num_blocks=128, max_num_batched_tokens=48
    )
    driver, tokenizer = (
        Driver(build_runner(options)),
        Tokenizer.from_file(f"{folder}/tokenizer.json"),
    )
    prompts = [tokenizer.encode(text).ids for text in prompts]
    answers = [driver.submit(prompt, num_tokens) for prompt in prompts]
    driver.run()
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer.tokens[0]) == num_tokens
        reference.assert_greedy(folder, prompt, answer.tokens[0])

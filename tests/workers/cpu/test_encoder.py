"""The CPU's encoder equals transformers, and a text's bits do not depend on its batch."""

import numpy as np
import pytest

from support.pooling import (
    ENCODERS,
    assert_encodes_like_transformers,
    pool_in_one_step,
    write_encoder,
)
from warmfleet.core.options import EngineOptions
from warmfleet.workers.start.build import build_runner


def runner_of(folder):
    return build_runner(EngineOptions(model=str(folder), device="cpu"))


@pytest.mark.parametrize(("architecture", "keys"), ENCODERS)
def test_it_equals_transformers(tmp_path, architecture, keys):
    model = write_encoder(tmp_path, architecture, with_tokenizer=False, **keys)
    assert_encodes_like_transformers(runner_of(tmp_path), model, tolerance=1e-5)


@pytest.mark.parametrize("architecture", ["BertModel", "BertForSequenceClassification"])
def test_a_text_has_the_same_bits_in_any_batch_on_any_threads(tmp_path, architecture):
    write_encoder(tmp_path, architecture, with_tokenizer=False)
    runner = runner_of(tmp_path)
    assert runner.info.spec.is_exact
    rng = np.random.default_rng(0)
    prompts = [rng.integers(0, 100, length) for length in (1, 2, 130, *rng.integers(3, 90, 12))]

    def run(chosen):
        pair_starts = None if architecture == "BertModel" else [1] * len(chosen)
        return pool_in_one_step(runner, [prompts[index] for index in chosen], pair_starts)

    alone = np.concatenate([run([index]) for index in range(len(prompts))])
    for num_threads in (1, 2, 2, 1):
        runner.set_num_threads(num_threads)
        chosen = rng.permutation(len(prompts))[: rng.integers(2, len(prompts))]
        assert run(chosen).tobytes() == alone[chosen].tobytes()

"""Models that embed or score equal transformers on a GPU, or without one on its doubles."""

import numpy as np
import pytest
import torch

from support.gpu_doubles import HAS_GPU, pass_start_checks, pretend_gpu
from support.pooling import ENCODERS, assert_encodes_like_transformers, write_encoder, write_qwen3
from support.stepping import small_options
from support.wired import Heard, submission_of
from warmfleet.core.errors import ConfigError
from warmfleet.core.options import EngineOptions
from warmfleet.wire.generation import Pooling, Sampling
from warmfleet.workers.engine.local import LocalBackend
from warmfleet.workers.start.build import build_runner


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    return None if HAS_GPU else pretend_gpu(monkeypatch)


def start_decoder(folder, pretended, monkeypatch):
    """Without a GPU it skips the start's own launches, which take minutes in the interpreter."""
    options = small_options(str(folder), device="cuda", dtype="float32")
    if pretended is None:
        return LocalBackend.start(options)
    pass_start_checks(monkeypatch)
    pretended.runs_kernels = False
    backend = LocalBackend.start(options)
    pretended.runs_kernels = True
    return backend


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("auto", 2e-2)])
@pytest.mark.parametrize(("architecture", "keys"), ENCODERS)
def test_an_encoder_equals_transformers(tmp_path, architecture, keys, dtype, tolerance):
    model = write_encoder(tmp_path, architecture, with_tokenizer=False, **keys)
    runner = build_runner(EngineOptions(model=str(tmp_path), device="cuda", dtype=dtype))
    assert runner.info.description.endswith("torch") and not runner.info.spec.is_exact
    assert_encodes_like_transformers(runner, model, tolerance)


def test_an_encoder_refuses_to_promise_exact_results(tmp_path):
    write_encoder(tmp_path, with_tokenizer=False)
    with pytest.raises(ConfigError, match="--exact has no GPU kernels for an encoder"):
        build_runner(EngineOptions(model=str(tmp_path), device="cuda", exact=True))


@pytest.mark.slow
async def test_a_decoder_embeds_also_when_only_its_last_token_runs(tmp_path, gpu, monkeypatch):
    model = write_qwen3(tmp_path, "Qwen3Model", with_tokenizer=False)
    backend = start_decoder(tmp_path, gpu, monkeypatch)
    pooling = Pooling(dimensions=64, use_activation=False)
    prompts = [list(range(32)), list(range(37)), [5]]
    try:
        for _ in range(2):  # The second time, the first prompt is all cached.
            heard = [Heard() for _ in prompts]
            for prompt, sink in zip(prompts, heard, strict=True):
                backend.submit(
                    submission_of(backend.spec, prompt, Sampling(0), pooling=pooling), sink
                )
            for prompt, sink in zip(prompts, heard, strict=True):
                [start] = (await sink).starts
                expected = model(torch.tensor([prompt]))[0][0, -1].detach()
                np.testing.assert_allclose(start.pooled, expected, atol=5e-3)
        assert heard[0].report.num_cached_tokens == 31
    finally:
        backend.close()

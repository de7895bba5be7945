"""An encoder on a GPU, or without one on its doubles, equals transformers."""

import pytest

from support.gpu_doubles import HAS_GPU, pretend_gpu
from support.pooling import ENCODERS, assert_encodes_like_transformers, write_encoder
from warmfleet.core.errors import ConfigError
from warmfleet.core.options import EngineOptions
from warmfleet.workers.start.build import build_runner


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    if not HAS_GPU:
        pretend_gpu(monkeypatch)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("auto", 2e-2)])
@pytest.mark.parametrize(("architecture", "keys"), ENCODERS)
def test_it_equals_transformers(tmp_path, architecture, keys, dtype, tolerance):
    model = write_encoder(tmp_path, architecture, with_tokenizer=False, **keys)
    runner = build_runner(EngineOptions(model=str(tmp_path), device="cuda", dtype=dtype))
    assert runner.info.description.endswith("torch") and not runner.info.spec.is_exact
    assert_encodes_like_transformers(runner, model, tolerance)


def test_it_refuses_to_promise_exact_results(tmp_path):
    write_encoder(tmp_path, with_tokenizer=False)
    with pytest.raises(ConfigError, match="--exact has no GPU kernels for an encoder"):
        build_runner(EngineOptions(model=str(tmp_path), device="cuda", exact=True))

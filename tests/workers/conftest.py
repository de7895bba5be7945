"""Tests that take `gpu` run on a real one where there is one, and else in Triton's interpreter."""

import importlib.metadata
import sys
from pathlib import Path

import pytest

_FLA_FOLDER = Path(__file__).parents[2] / ".tools" / "fla"


@pytest.fixture
def gpu(monkeypatch):
    from support.gpu_doubles import HAS_GPU, pretend_gpu
    from warmfleet.workers.gpu import device

    if not HAS_GPU:
        pretend_gpu(monkeypatch)
    with (gpu := device.Gpu(0)).stepping():
        yield gpu


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def torch_dtype(request):
    import torch

    return getattr(torch, request.param)


@pytest.fixture
def real_fla(monkeypatch):
    """flash-linear-attention, for one test. transformers would use it too, where it cannot run."""
    from support.families import family_folder
    from support.gpu_doubles import HAS_GPU
    from support.interpreter import tensor_range

    family_folder("qwen3.5")  # Its modules choose their kernels as they are imported.
    monkeypatch.syspath_prepend(_FLA_FOLDER)
    if not any(importlib.metadata.distributions(name="fla-core")):
        pytest.skip("fla-core is neither installed nor in .tools/fla")
    states = importlib.import_module("fla.ops.common.chunk_delta_h")
    if not HAS_GPU:
        monkeypatch.setattr(states, "range", tensor_range, raising=False)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "fla"]:
        del sys.modules[name]

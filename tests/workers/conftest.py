"""Tests that take `gpu` run on a real one where there is one, and else in Triton's interpreter."""

import pytest

from warmfleet.workers.gpu.driver import count_gpus


@pytest.fixture
def gpu(monkeypatch):
    from support.gpu_doubles import HAS_GPU, pretend_gpu
    from warmfleet.workers.gpu import device

    if not HAS_GPU:
        pretend_gpu(monkeypatch)
    with (gpu := device.Gpu(0)).stepping():
        yield gpu


@pytest.fixture(params=["float32", "float16", "bfloat16"][: 3 if count_gpus() else 2])
def torch_dtype(request):
    """The interpreter has no arithmetic in bfloat16."""
    import torch

    return getattr(torch, request.param)

"""Torch runners with the kernels that a test names, and no start-up checks."""

import dataclasses

import torch

from warmfleet.checkpoint import open_checkpoint
from warmfleet.core.spec import FleetSpec
from warmfleet.workers.gpu.kernels import GpuKernels, StepBounds, Tuning
from warmfleet.workers.models.shard import WHOLE
from warmfleet.workers.models.weights import Weights
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.device import Device
from warmfleet.workers.runner.reference import PlainKernels
from warmfleet.workers.runner.torch_model import TorchModel
from warmfleet.workers.runner.torch_runner import KV_LAYOUT, TorchRunner

BOUNDS = StepBounds(block_size=16, max_tokens=512, max_num_seqs=8, max_len=512)


def _runner(kernels, block_size=16):
    model, layout = kernels.model, kernels.model.layout(block_size)
    spec = FleetSpec("", str(model.dtype), KV_LAYOUT, block_size, 1, BOUNDS.max_len, layout.groups)
    num_blocks = 96 * (1 + layout.groups.num_lanes)
    info = RunnerInfo(
        spec, model.config.vocab_size, num_blocks, layout.block_bytes, BOUNDS.max_tokens, "", True
    )
    return TorchRunner(kernels, info, BOUNDS.max_num_seqs)


def _model(folder, where, dtype, shard=WHOLE, kv_dtype=None):
    return TorchModel(
        Weights(open_checkpoint(folder), shard), where, dtype, BOUNDS.max_len, kv_dtype
    )


def plain_runner(folder, shard=WHOLE, kv_dtype=None):
    model = _model(folder, Device().where, torch.float32, shard, kv_dtype)
    return _runner(PlainKernels(model, Device()))


def fused_runner(gpu, folder, dtype=torch.float32, graphs=(), block_size=16, **tuning):
    bounds = dataclasses.replace(BOUNDS, block_size=block_size)
    kernels = GpuKernels(_model(folder, gpu.where, dtype), gpu, bounds)
    kernels.tuning = Tuning(**{"thin_products": True} | tuning)
    runner = _runner(kernels, block_size)
    if graphs:
        kernels.capture(graphs, runner.state)
    return runner

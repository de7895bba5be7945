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
    config, dtype = kernels.model.config, kernels.model.dtype
    token_bytes = 2 * config.num_layers * config.num_kv_heads * config.head_size * dtype.itemsize
    spec = FleetSpec("", str(dtype), KV_LAYOUT, block_size, 1, BOUNDS.max_len)
    info = RunnerInfo(
        spec, config.vocab_size, 96, block_size * token_bytes, BOUNDS.max_tokens, "", True
    )
    return TorchRunner(kernels, info, BOUNDS.max_num_seqs)


def _model(folder, where, dtype, shard=WHOLE):
    return TorchModel(Weights(open_checkpoint(folder), shard), where, dtype, BOUNDS.max_len)


def plain_runner(folder, shard=WHOLE):
    return _runner(PlainKernels(_model(folder, Device().where, torch.float32, shard), Device()))


def fused_runner(gpu, folder, dtype=torch.float32, graphs=(), block_size=16, **tuning):
    bounds = dataclasses.replace(BOUNDS, block_size=block_size)
    kernels = GpuKernels(_model(folder, gpu.where, dtype), gpu, bounds)
    kernels.tuning = Tuning(**{"thin_products": True} | tuning)
    runner = _runner(kernels, block_size)
    if graphs:
        kernels.capture(graphs, runner.state)
    return runner

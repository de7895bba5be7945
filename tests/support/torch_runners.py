"""Torch runners with the kernels that a test names, and no start-up checks."""

import dataclasses
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import torch

from warmfleet.core.spec import FleetSpec
from warmfleet.models import open_checkpoint
from warmfleet.models.shard import WHOLE, Shard
from warmfleet.models.weights import Weights
from warmfleet.workers.gpu.kernels import GpuKernels, StepBounds, Tuning
from warmfleet.workers.runner.base import RunnerInfo, run_step
from warmfleet.workers.torch.device import Device
from warmfleet.workers.torch.model import TorchModel
from warmfleet.workers.torch.reference import PlainKernels
from warmfleet.workers.torch.runner import KV_LAYOUT, TorchRunner

BOUNDS = StepBounds(block_size=16, max_tokens=512, max_num_seqs=8, max_len=512)


def _runner(kernels, block_size=16):
    model, layout = kernels.model, kernels.model.layout(block_size)
    spec = FleetSpec("", str(model.dtype), KV_LAYOUT, block_size, 1, BOUNDS.max_len, layout.groups)
    num_blocks = 96 * (1 + layout.groups.tail_width)
    info = RunnerInfo(
        spec,
        model.config.vocab_size,
        num_blocks,
        layout.block_bytes,
        BOUNDS.max_tokens,
        "",
        True,
        model.adapter_room,
    )
    return TorchRunner(kernels, info, BOUNDS.max_num_seqs)


def _model(folder, where, dtype, shard=WHOLE, kv_dtype=None, adapters=None):
    return TorchModel(
        Weights(open_checkpoint(folder), shard), where, dtype, BOUNDS.max_len, kv_dtype, adapters
    )


def plain_runner(folder, shard=WHOLE, kv_dtype=None, adapters=None):
    model = _model(folder, Device().where, torch.float32, shard, kv_dtype, adapters)
    return _runner(PlainKernels(model, Device()))


class _ThreadPeers:
    def __init__(self, rank, parts, barrier):
        self._rank, self._parts, self._barrier = rank, parts, barrier

    def all_reduce(self, values):
        values.copy_(sum(self._exchange(values.clone())))

    def gather_columns(self, logits):
        parts = self._exchange(logits)
        return None if self._rank else torch.cat(parts, 1)

    def _exchange(self, part):
        self._parts[self._rank] = part
        self._barrier.wait()
        parts = list(self._parts)
        self._barrier.wait()
        return parts


def _plain_rank(folder, shard, peers, adapters=None):
    runner = plain_runner(folder, shard, adapters=adapters)
    runner.kernels.model.peers = peers
    return runner


class ThreadRanks:
    """Runners as the ranks of one worker, each in a thread. It answers as its first rank."""

    def __init__(self, folder, size, start_rank=_plain_rank, **more):
        self._barrier, parts = threading.Barrier(size), [None] * size
        self._runners = [
            start_rank(folder, Shard(rank, size), _ThreadPeers(rank, parts, self._barrier), **more)
            for rank in range(size)
        ]
        self.info = self._runners[0].info

    def load_adapter(self, slot, adapter):
        for runner in self._runners:
            runner.load_adapter(slot, adapter)

    def launch(self, plan):
        def step(runner):
            try:
                return run_step(runner, plan)
            except threading.BrokenBarrierError:
                return None  # Another rank has the cause.
            except BaseException:
                self._barrier.abort()
                raise

        with ThreadPoolExecutor(len(self._runners)) as threads:
            first, *_ = threads.map(step, self._runners)
        return types.SimpleNamespace(sample=lambda rules: None, result=lambda: first)


def fused_runner(
    gpu, folder, dtype=torch.float32, graphs=(), block_size=16, adapters=None, exact=False, **tuning
):
    """`tuning` has fields of `Tuning`."""
    bounds = dataclasses.replace(BOUNDS, block_size=block_size)
    kernels = GpuKernels(_model(folder, gpu.where, dtype, adapters=adapters), gpu, bounds, exact)
    kernels.tuning = Tuning(**{"thin_products": not exact} | tuning)
    runner = _runner(kernels, block_size)
    if graphs:
        kernels.capture(graphs, runner.state)
    return runner

"""Starts a worker as `serve` would, and finds out whether it computes the right thing."""

import contextlib
import logging
import multiprocessing
import secrets
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from warmfleet.checkpoint import checkpoint_of
from warmfleet.core.errors import ModelError, WarmfleetError
from warmfleet.core.options import EngineOptions
from warmfleet.workers.gpu.driver import count_gpus
from warmfleet.workers.models.weights import Weights
from warmfleet.workers.parallel.links import RankGroup, listen
from warmfleet.workers.parallel.ranks import Follower, Leader
from warmfleet.workers.runner.base import Runner, run_step
from warmfleet.workers.runner.build import build_runner, check_model, start_runner
from warmfleet.workers.runner.device import Device
from warmfleet.workers.runner.machine import MachineShare, host_memory
from warmfleet.workers.runner.probes import probe_step
from warmfleet.workers.runner.reference import PlainKernels
from warmfleet.workers.runner.startup import Check, Started
from warmfleet.workers.runner.torch_model import TorchModel
from warmfleet.workers.runner.torch_runner import TorchRunner

_log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_NAME = "whole model"
_TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.05}
_FP8_TOLERANCE = 0.1  # A GPU rounds the activations to FP8 too.
# The reference runs on the CPU in float32: beyond this it takes minutes.
_MAX_REFERENCE_BYTES = 8 << 30


def diagnose(options: EngineOptions) -> Started:
    """The start-up checks, and the whole model against plain torch on the CPU in float32."""
    checkpoint = checkpoint_of(options)
    check_model(options, checkpoint)
    with _worker(options.model_copy(update={"revision": checkpoint.revision})) as started:
        if checkpoint.config.is_traced:  # Its start has compared it with transformers.
            return started
        check = _compare(started.runner, Weights(checkpoint))
    return replace(started, checks=(*started.checks, check))


def _compare(runner: Runner, weights: Weights) -> Check:
    info, device = runner.info, Device()
    if weights.num_bytes(4) > min(_MAX_REFERENCE_BYTES, host_memory().available // 2):
        return Check(_NAME, None, "it is too large for a reference in float32")
    block_size, groups = info.spec.block_size, info.spec.groups
    # A probe keeps every block of a window, and one state.
    spare = info.num_blocks - groups.num_lanes * groups.is_recurrent
    room = spare // (1 + groups.num_lanes * bool(groups.window)) * block_size
    length = min(40, info.spec.max_model_len, room, info.max_num_batched_tokens + 1)
    if length < 1:
        return Check(_NAME, None, "the pool is too small")
    tables = np.arange(-(-length // block_size), dtype=np.int32)[None, ::-1].copy()
    dtype, _, pool_dtype = info.spec.kv_dtype.partition("+")
    kv_dtype = torch.float8_e4m3fn if pool_dtype else None
    model = TorchModel(weights, device.where, torch.float32, length, kv_dtype)
    layout = model.layout(block_size)
    own = replace(
        info,
        spec=replace(info.spec, groups=layout.groups),
        num_blocks=tables.size * (1 + layout.groups.num_lanes),
    )
    runners = runner, TorchRunner(PlainKernels(model, device), own, 1)
    errors = []
    for query_len, context_len in ((max(1, length - 1),) * 2, (1, length)):
        found, expected = (
            run_step(each, probe_step(each.info, [query_len], [context_len], tables)).logprobs
            for each in runners
        )
        assert found is not None and expected is not None
        errors.append(np.linalg.norm(found.top - expected.top) / np.linalg.norm(expected.top))
    tolerance = _FP8_TOLERANCE if weights.is_fp8 or pool_dtype else _TOLERANCES[dtype]
    return Check.of(_NAME, float(np.max(errors)), tolerance)


@contextlib.contextmanager
def _worker(options: EngineOptions) -> Iterator[Started]:
    """Rank 0 runs here, and any others in processes of their own on this machine."""
    size = options.tensor_parallel_size
    if size == 1:
        yield start_runner(options, MachineShare(), None)
        return
    if 0 < (num_gpus := count_gpus(options.device)) < size:
        raise ModelError(f"{size} ranks need {size} GPUs, but this machine has {num_gpus}.")
    with listen(_LOOPBACK, 0) as probe:
        group = RankGroup(0, size, _LOOPBACK, probe.getsockname()[1], secret=secrets.token_hex())
    with contextlib.ExitStack() as stack:
        for rank in range(1, size):
            process = multiprocessing.get_context("spawn").Process(
                target=_follow, args=(options, replace(group, rank=rank))
            )
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        started = start_runner(options, MachineShare(size), group)
        assert isinstance(started.runner, Leader)
        stack.callback(started.runner.close)
        yield started


def _follow(options: EngineOptions, group: RankGroup) -> None:
    try:
        runner = build_runner(options, MachineShare(group.size), group)
        assert isinstance(runner, Follower)
        runner.follow()
    except WarmfleetError as error:
        _log.error("Rank %d: %s", group.rank, error)

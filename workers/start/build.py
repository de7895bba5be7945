"""Turns options into a runner that is ready to serve, on the device that they choose."""

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from warmfleet.core.errors import ConfigError
from warmfleet.core.options import EngineOptions
from warmfleet.models import Checkpoint, checkpoint_of
from warmfleet.models.heads.choice import head_of
from warmfleet.models.loading import identified
from warmfleet.models.lora_fitting import AdapterRoom
from warmfleet.models.shard import ExpertPeers, check_tensor_parallel
from warmfleet.workers.gpu.driver import count_gpus
from warmfleet.workers.kv.disk_directory import claim_directory
from warmfleet.workers.parallel.links import Links, RankGroup, RankLostError
from warmfleet.workers.runner.base import Runner, run_step
from warmfleet.workers.runner.machine import MachineShare
from warmfleet.workers.runner.probes import probe_step
from warmfleet.workers.runner.ranks import Follower, Leader
from warmfleet.workers.runner.startup import RankSetup, Started
from warmfleet.workers.runner.tower import plan_tower
from warmfleet.workers.start.pooling import start_pooling

if TYPE_CHECKING:
    from warmfleet.workers.parallel.experts import ExpertExchange

__all__ = [
    "Follower",
    "Leader",
    "MachineShare",
    "RankGroup",
    "RankLostError",
    "build_runner",
    "check_model",
    "start_runner",
]


ALONE = MachineShare()


class _ExpertsRunner(Leader):
    """Runs a worker of one rank whose steps take part in the rounds of an `ExpertExchange`."""

    def __init__(self, local: Runner, experts: "ExpertExchange") -> None:
        super().__init__(local, Links())
        self._experts = experts
        # The last probe is of the kernels that start-up has settled on, so they serve the others.
        run_step(local, probe_step(local.info, [1], [1], np.zeros((1, 1), np.int32)))
        experts.end_rehearsal(local.info.max_num_batched_tokens)

    def _in_step(self) -> contextlib.AbstractContextManager[None]:
        return self._experts.in_step()


def build_runner(
    options: EngineOptions,
    share: MachineShare = ALONE,
    ranks: RankGroup | None = None,
    experts: "ExpertExchange | None" = None,
) -> Runner:
    """Loads the model and warms it up.

    All `ranks` call this at once. Rank 0 gets a `Leader`, and each of the others a `Follower`.
    With `experts`, it loads only this worker's part of them.
    """
    return start_runner(options, share, ranks, experts).runner


def start_runner(
    options: EngineOptions,
    share: MachineShare,
    ranks: RankGroup | None,
    experts: "ExpertExchange | None" = None,
) -> Started:
    """Does what `build_runner` does, and also returns the memory plan and the checks' results."""
    assert options.tensor_parallel_size == (ranks.size if ranks else 1)
    links = Links(ranks)
    try:
        started = _start_rank(options, share, links, experts)
        links.share("ready")
    except BaseException:
        links.close()  # so that the other ranks stop waiting
        raise
    if experts is not None:
        return replace(started, runner=_ExpertsRunner(started.runner, experts))
    if links.size == 1:
        return started
    role = Follower if links.rank else Leader
    return replace(started, runner=role(started.runner, links))


def check_model(options: EngineOptions, checkpoint: Checkpoint) -> int:
    """Checks what needs neither weights nor a device. Returns the longest sequence to serve."""
    config = checkpoint.config
    wanted = options.max_model_len
    check_tensor_parallel(config, options.tensor_parallel_size)
    if wanted and wanted > config.max_positions:
        raise ConfigError(
            f"--max-model-len is {wanted}, but {checkpoint.name} has only "
            f"{config.max_positions} positions."
        )
    if options.exact and config.is_traced:
        raise ConfigError(
            f"--exact needs a native family, but {checkpoint.name} runs through transformers' "
            "modules, whose results depend on the batch."
        )
    if options.disk_cache_gb is not None and options.disk_cache_dir is None:
        raise ConfigError("Option disk_cache_gb needs disk_cache_dir.")
    return wanted or config.max_positions


def _start_rank(
    options: EngineOptions, share: MachineShare, links: Links, experts: ExpertPeers | None
) -> Started:
    """Checks the options, names the model, and loads this rank's part of it."""
    checkpoint = checkpoint_of(options)
    max_model_len = check_model(options, checkpoint)
    num_gpus = count_gpus(options.device)
    adapters = None
    if options.enable_lora:
        adapters = AdapterRoom(options.max_loras, options.max_lora_rank)
    if options.disk_cache_dir is not None:
        claim_directory(options.disk_cache_dir.expanduser())
    with identified(checkpoint, links) as model:
        setup = RankSetup(
            options=options,
            model=model,
            max_model_len=max_model_len,
            share=share,
            links=links,
            adapters=adapters,
            expert_peers=experts,
            head=head_of(options, model.checkpoint),
            tower=None if links.rank else plan_tower(options, model.checkpoint),
        )
        if checkpoint.pooling is not None:
            return start_pooling(setup, num_gpus, _start_on_device)
        return _with_tower(_start_on_device(setup, num_gpus), setup, num_gpus)


def _with_tower(started: Started, setup: RankSetup, num_gpus: int) -> Started:
    """Loads the vision tower, if one is planned, into the memory that was left for it."""
    if setup.tower is None:
        return started
    from warmfleet.workers.torch.tower import start_tower

    gpu_dtype = started.runner.info.spec.kv_dtype.partition("+")[0] if num_gpus else None
    return replace(started, tower=start_tower(setup.tower, gpu_dtype, setup.share.threads()))


def _start_on_device(setup: RankSetup, num_gpus: int) -> Started:
    # Each device's libraries take seconds to import, so only those of the chosen one are.
    if num_gpus:
        from warmfleet.workers.gpu.device import Gpu
        from warmfleet.workers.gpu.start import start_gpu

        return start_gpu(setup, Gpu(setup.links.rank % num_gpus))
    if setup.checkpoint.config.is_traced:
        from warmfleet.workers.cpu.traced import start_traced

        return start_traced(setup)
    from warmfleet.workers.cpu.start import start_cpu

    return start_cpu(setup)

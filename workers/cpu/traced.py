"""Starts a rank on the CPU for a model that transformers' modules run."""

from dataclasses import replace

import torch

from warmfleet.models.layout import block_layout
from warmfleet.workers.cpu.start import agree_on_pool, agree_on_settings
from warmfleet.workers.parallel.collectives import Collectives
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.memory import MemoryNeeds
from warmfleet.workers.runner.numerics import traced_cpu_numerics
from warmfleet.workers.runner.startup import (
    RankSetup,
    Started,
    with_adapter_limits,
)
from warmfleet.workers.torch.device import Device
from warmfleet.workers.torch.reference import TILE_ELEMENTS, PlainKernels
from warmfleet.workers.torch.runner import KV_LAYOUT, LOGIT_ROWS, TorchRunner
from warmfleet.workers.torch.transformers_model import TransformersModel, check_in_steps

_HIDDEN_STATES = 32  # a guess at the widths that a layer has alive at once


def start_traced(setup: RankSetup) -> Started:
    """Plans the rank's memory, loads the model's modules and checks them in a few steps."""
    options = setup.options
    links = setup.links
    config = setup.shard.of(setup.checkpoint.config)
    settings = agree_on_settings(setup)
    block_size = settings.block_size
    num_tokens = settings.num_tokens
    dtype: torch.dtype = getattr(torch, settings.dtype)
    kv_dtype = torch.float8_e4m3fn if options.kv_cache_dtype == "fp8" else dtype
    layout = block_layout(config, block_size, kv_dtype.itemsize)
    num_floats = num_tokens * _HIDDEN_STATES * config.hidden_size + LOGIT_ROWS * config.vocab_size
    needs = MemoryNeeds(
        weight_bytes=config.num_parameters * dtype.itemsize // links.size,
        working_bytes=4 * (num_floats + TILE_ELEMENTS),
        host_cache_bytes=setup.host_cache_bytes,
        block_bytes=layout.block_bytes,
        block_size=block_size,
        max_model_len=setup.max_model_len,
        num_blocks=options.num_blocks,
        groups=layout.groups,
        adapter_bytes=setup.adapter_bytes(dtype.itemsize),
    )
    numerics = traced_cpu_numerics()
    spec = setup.agreed_spec(settings.kv_dtype, KV_LAYOUT, block_size, layout.groups, numerics)
    pool = agree_on_pool(setup, needs)
    info = RunnerInfo(
        spec=spec,
        vocab_size=config.vocab_size,
        num_blocks=pool.num_blocks,
        block_bytes=layout.block_bytes,
        max_num_batched_tokens=num_tokens,
        description=f"cpu, {settings.dtype}, transformers",
    )
    torch.set_num_threads(setup.share.threads())
    device = Device()
    model = TransformersModel(
        setup.checkpoint,
        setup.shard,
        device.where,
        dtype,
        setup.max_model_len,
        kv_dtype,
        setup.adapters,
    )
    info = with_adapter_limits(replace(info, adapters=model.adapter_room), setup, pool.spare_bytes)
    if links.size > 1:
        model.peers = Collectives(links, device.where, config.vocab_size)
    kernels = PlainKernels(model, device)
    check = check_in_steps(setup, kernels, info)
    return Started(TorchRunner(kernels, info, options.max_num_seqs), needs, (check,))

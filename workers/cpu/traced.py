"""Starts a rank on the CPU for a model that transformers' modules run."""

from dataclasses import replace

import torch

from warmfleet.models.layout import block_layout
from warmfleet.workers.cpu import sizing
from warmfleet.workers.parallel.collectives import Collectives
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.machine import host_memory
from warmfleet.workers.runner.memory import MemoryNeeds, cpu_adapter_bytes, cpu_blocks
from warmfleet.workers.runner.startup import (
    DEFAULT_BLOCK_SIZE,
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
    options, links, config = setup.options, setup.links, setup.shard.of(setup.checkpoint.config)
    name = links.share(sizing.preferred_dtype())[0] if options.dtype == "auto" else options.dtype
    dtype: torch.dtype = getattr(torch, name)
    is_fp8 = options.kv_cache_dtype == "fp8"
    kv_dtype = torch.float8_e4m3fn if is_fp8 else dtype
    block_size = options.block_size or DEFAULT_BLOCK_SIZE
    num_tokens = options.max_num_batched_tokens or sizing.DEFAULT_BATCHED_TOKENS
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
    memory, num_processes = host_memory(), setup.share.num_processes
    info = RunnerInfo(
        spec=setup.agreed_spec(name + "+fp8" * is_fp8, KV_LAYOUT, block_size, layout.groups),
        vocab_size=config.vocab_size,
        num_blocks=min(links.share(cpu_blocks(needs, memory, num_processes))),
        block_bytes=layout.block_bytes,
        max_num_batched_tokens=num_tokens,
        description=f"cpu, {name}, transformers",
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
    spare_bytes = cpu_adapter_bytes(needs, memory.available // num_processes, info.num_blocks)
    info = with_adapter_limits(replace(info, adapters=model.adapter_room), setup, spare_bytes)
    if links.size > 1:
        model.peers = Collectives(links, device.where, config.vocab_size)
    kernels = PlainKernels(model, device)
    check = check_in_steps(setup, kernels, info)
    return Started(TorchRunner(kernels, info, options.max_num_seqs), needs, (check,))

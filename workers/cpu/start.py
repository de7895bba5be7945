"""Starts a rank on the CPU. Only a tensor-parallel one imports torch, for its collectives."""

from warmfleet.models.weights import Weights
from warmfleet.workers.cpu import sizing
from warmfleet.workers.cpu.runner import CpuRunner
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.machine import host_memory
from warmfleet.workers.runner.memory import MemoryNeeds, cpu_adapter_bytes, cpu_blocks
from warmfleet.workers.runner.startup import (
    DEFAULT_BLOCK_SIZE,
    RankSetup,
    Started,
    with_adapter_limits,
)


def start_cpu(setup: RankSetup) -> Started:
    options, num_threads = setup.options, setup.share.threads()
    dtype: str = options.dtype
    if dtype == "auto":
        dtype = setup.links.share(sizing.preferred_dtype())[0]  # The ranks' CPUs may differ.
    block_size = options.block_size or DEFAULT_BLOCK_SIZE
    num_tokens = options.max_num_batched_tokens or sizing.DEFAULT_BATCHED_TOKENS
    kv_dtype = f"{dtype}+fp8" if options.kv_cache_dtype == "fp8" else dtype
    weights = Weights(setup.checkpoint, setup.shard)
    layout = sizing.pool_layout(weights.config, block_size, kv_dtype)
    needs = MemoryNeeds(
        weight_bytes=weights.num_bytes(None if dtype == "float32" else 2),
        working_bytes=sizing.working_bytes(weights.config, num_tokens, num_threads),
        host_cache_bytes=setup.host_cache_bytes,
        block_bytes=layout.block_bytes,
        block_size=block_size,
        max_model_len=setup.max_model_len,
        num_blocks=options.num_blocks,
        groups=layout.groups,
        adapter_bytes=setup.adapter_bytes(4 if dtype == "float32" else 2),
    )
    memory, num_processes = host_memory(), setup.share.num_processes
    info = RunnerInfo(
        spec=setup.agreed_spec(kv_dtype, sizing.KV_LAYOUT, block_size, layout.groups),
        vocab_size=weights.config.vocab_size,
        num_blocks=min(setup.links.share(cpu_blocks(needs, memory, num_processes))),
        block_bytes=needs.block_bytes,
        max_num_batched_tokens=num_tokens,
        description=sizing.describe(kv_dtype, num_threads),
        adapters=setup.adapters,
    )
    spare_bytes = cpu_adapter_bytes(needs, memory.available // num_processes, info.num_blocks)
    info = with_adapter_limits(info, setup, spare_bytes)
    if setup.links.size == 1:
        return Started(CpuRunner(weights, info=info, num_threads=num_threads), needs)

    import torch

    from warmfleet.workers.parallel.collectives import ArrayPeers, Collectives

    torch.set_num_threads(1)  # It only pads and joins logits, and must not take others' cores.
    collectives = Collectives(setup.links, torch.device("cpu"), info.vocab_size)
    runner = CpuRunner(weights, info=info, num_threads=num_threads, peers=ArrayPeers(collectives))
    return Started(runner, needs)

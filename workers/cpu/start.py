"""Starts a rank on the CPU. Only a tensor-parallel one imports torch, for its collectives."""

from warmfleet.workers.cpu import sizing
from warmfleet.workers.cpu.runner import CpuRunner
from warmfleet.workers.models.quantized import Fp8Target
from warmfleet.workers.models.weights import Weights
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.machine import host_memory
from warmfleet.workers.runner.memory import MemoryNeeds, cpu_blocks
from warmfleet.workers.runner.startup import DEFAULT_BLOCK_SIZE, RankSetup, Started


def start_cpu(setup: RankSetup) -> Started:
    options, num_threads = setup.options, setup.share.threads()
    dtype: str = options.dtype
    if dtype == "auto":
        dtype = setup.links.share(sizing.preferred_dtype())[0]  # The ranks' CPUs may differ.
    block_size = options.block_size or DEFAULT_BLOCK_SIZE
    num_tokens = options.max_num_batched_tokens or sizing.DEFAULT_BATCHED_TOKENS
    # FP8 takes four times its size in float32, so only a user's own choice widens it that far.
    fp8_target: Fp8Target = "float32" if options.dtype == "float32" else "bfloat16"
    weights = Weights(setup.checkpoint, setup.shard, fp8_target)
    needs = MemoryNeeds(
        weight_bytes=weights.num_bytes(None if dtype == "float32" else 2),
        working_bytes=sizing.working_bytes(weights.config, num_tokens, num_threads),
        host_cache_bytes=setup.host_cache_bytes,
        block_bytes=sizing.block_bytes(weights.config, block_size, dtype),
        block_size=block_size,
        max_model_len=setup.max_model_len,
        num_blocks=options.num_blocks,
    )
    info = RunnerInfo(
        spec=setup.agreed_spec(dtype, sizing.KV_LAYOUT, block_size),
        vocab_size=weights.config.vocab_size,
        num_blocks=min(
            setup.links.share(cpu_blocks(needs, host_memory(), setup.share.num_processes))
        ),
        block_bytes=needs.block_bytes,
        max_num_batched_tokens=num_tokens,
        description=sizing.describe(dtype, num_threads),
    )
    if setup.links.size == 1:
        return Started(CpuRunner(weights, info=info, num_threads=num_threads), needs)

    import torch

    from warmfleet.workers.parallel.collectives import ArrayPeers, Collectives

    torch.set_num_threads(1)  # It only pads and joins logits, and must not take others' cores.
    collectives = Collectives(setup.links, torch.device("cpu"), info.vocab_size)
    runner = CpuRunner(weights, info=info, num_threads=num_threads, peers=ArrayPeers(collectives))
    return Started(runner, needs)

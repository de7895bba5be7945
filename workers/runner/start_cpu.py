"""Starts a rank on the CPU."""

from warmfleet.workers.models.weights import Weights
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.machine import host_memory
from warmfleet.workers.runner.memory import MemoryNeeds, cpu_blocks
from warmfleet.workers.runner.startup import Job, Started


def start_cpu(job: Job) -> Started:
    import torch

    from warmfleet.workers.attention.plain import PlainAttention
    from warmfleet.workers.models.llama import Llama
    from warmfleet.workers.runner.collectives import Collectives
    from warmfleet.workers.runner.device import Device
    from warmfleet.workers.runner.torch_runner import KV_LAYOUT, TorchRunner

    options = job.options
    name = "float32" if options.dtype == "auto" else options.dtype
    dtype, block_size = getattr(torch, name), options.block_size or 16
    weights = Weights(job.checkpoint, job.shard)
    c = weights.config
    block_bytes = 2 * c.num_layers * c.num_kv_heads * c.head_size * block_size * dtype.itemsize
    needs = MemoryNeeds(
        weights.num_bytes(dtype.itemsize),
        1 << 29,
        job.host_cache_bytes,
        block_bytes,
        block_size,
        job.max_model_len,
        options.num_blocks,
    )
    num_blocks = cpu_blocks(needs, host_memory(), job.share.num_processes)
    num_blocks = min(
        job.links.share(options.num_blocks or min(num_blocks, (1 << 28) // block_bytes))
    )
    spec = job.agreed_spec(name, KV_LAYOUT, block_size)
    info = RunnerInfo(
        spec,
        c.vocab_size,
        num_blocks,
        block_bytes,
        options.max_num_batched_tokens or 1024,
        f"CPU, {name}, plain torch",
    )
    torch.set_num_threads(job.share.threads())
    device = Device()
    peers = Collectives(job.links, device.where, c.vocab_size) if job.links.size > 1 else None
    runner = TorchRunner(Llama(weights, device.where, dtype, peers), PlainAttention(), device, info)
    return Started(runner, needs, (), peers.close if peers else lambda: None)

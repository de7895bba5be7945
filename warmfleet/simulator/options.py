"""Declares the options of a simulation."""

from typing import Literal

from warmfleet.core.options import (
    MAX_WORKERS,
    SCALE_DOWN_DELAY_S,
    Eviction,
    Options,
    Routing,
    option,
)

Workload = Literal["chat", "agent", "scan", "shifting"]
TimeUnit = Literal["s", "ms", "us", "ns"]

MAX_TOKENS = 2**24  # of a prompt, an output or a block
DEFAULT_POOL_TOKENS = 1_024_000
MAX_FLEET_BLOCKS = 2**26  # about 12 GiB of pools and index


class SimulationOptions(Options):
    """Describes the fleet that a simulation runs, and how to read its trace."""

    workers: int = option(8, "Number of workers.", ge=1, le=MAX_WORKERS)
    min_workers: int | None = option(
        None, "The fewest workers; turns autoscaling on.", ge=1, le=MAX_WORKERS
    )
    max_workers: int | None = option(
        None, "The most workers; turns autoscaling on.", ge=1, le=MAX_WORKERS
    )
    scale_down_delay: float = option(
        SCALE_DOWN_DELAY_S, "Seconds for which a worker must be spare before it goes.", ge=1
    )
    startup_time: float = option(
        180.0, "Seconds from asking for a worker until it serves.", ge=0, le=1e9
    )
    prefill_workers: int = option(
        0, "Of the workers, how many only compute prompts.", ge=0, lt=MAX_WORKERS
    )
    num_blocks: int | None = option(
        None,
        "KV blocks in each worker's pool. Unset: by `--gpu-memory-gb`, or for 1,024,000 tokens.",
        ge=1,
    )
    block_size: int | None = option(
        None,
        "Tokens in a block of the trace. Unset: what it states, else 512.",
        ge=1,
        le=MAX_TOKENS,
    )
    timestamp_unit: TimeUnit | None = option(
        None, "What the trace's timestamps count. Unset: ms, unless that is in doubt."
    )
    prefill_tokens_per_s: float = option(
        10_000.0, "Prompt tokens that a worker computes in a second.", ge=0.001
    )
    decode_tokens_per_s: float = option(
        50.0, "Tokens that a sequence generates in a second, when it runs alone.", ge=0.001
    )
    interference: bool = option(True, "Prompts and running sequences slow each other.")
    max_num_batched_tokens: int = option(
        8192, "Prompt tokens in one step, which running sequences wait for.", ge=16, le=2**20
    )
    pull_tokens_per_s: float | None = option(
        None, "Tokens that a pull moves in a second; 0 for no pulls. Unset: 10 times prefill.", ge=0
    )
    host_cache_gb: float = option(
        0.0, "GiB of host memory in each worker; needs `--model`.", ge=0, le=1e9
    )
    host_blocks: int | None = option(None, "The same in blocks, in place of GiB.", ge=0)
    host_tokens_per_s: float | None = option(
        None, "Tokens that come back from the host in a second. Unset: 20 times prefill.", ge=0.001
    )
    disk_cache_gb: float = option(
        0.0, "GiB of the disk that all workers share; needs `--model`.", ge=0, le=1e9
    )
    disk_blocks: int | None = option(None, "The same in blocks, in place of GiB.", ge=0)
    disk_tokens_per_s: float | None = option(
        None, "Tokens that a worker reads from disk in a second. Unset: 5 times prefill.", ge=0.001
    )
    eviction: Eviction = option("adaptive", "Which cached block makes room for a new one.")
    routing: Routing = option("cache-aware", "How the controller places requests.")
    model: str | None = option(None, "A model to size the pools for; no weights are read.")
    gpu_memory_gb: float | None = option(None, "GiB of one GPU, to size the pools.", gt=0, le=1e6)
    gpu_memory_utilization: float = option(
        0.9, "Share of a GPU's memory for weights, activations and the pool.", gt=0, le=1
    )
    kv_cache_dtype: Literal["auto", "fp8"] = option("auto", "Type of cached keys and values.")
    tensor_parallel_size: int = option(1, "GPUs in each worker.", ge=1, le=64)

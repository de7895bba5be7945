"""Works out how many KV blocks a worker has, from a model's shape and a GPU's memory."""

from warmfleet.checkpoint import ModelConfig, open_checkpoint
from warmfleet.core.errors import ConfigError
from warmfleet.simulator.options import DEFAULT_POOL_TOKENS, MAX_FLEET_BLOCKS, SimulationOptions
from warmfleet.workers.models.shard import Shard, check_tensor_parallel

GIB = 2**30
WORKING_BYTES = 2 * GIB  # a guess at what a real worker measures: activations, logits and graphs

_ITEM_BYTES = 2  # A GPU computes and caches in 16 bits.


def pool_blocks(options: SimulationOptions, block_size: int) -> int:
    if (options.model is None) != (options.gpu_memory_gb is None):
        raise ConfigError("--model and --gpu-memory-gb size the pools together; give both.")
    num_blocks = options.num_blocks
    if num_blocks is None and options.model and options.gpu_memory_gb:
        num_blocks = blocks_that_fit(
            open_checkpoint(options.model).config,
            int(options.gpu_memory_gb * options.gpu_memory_utilization * GIB),
            options.tensor_parallel_size,
            block_size,
        )
    num_blocks = num_blocks or max(1, DEFAULT_POOL_TOKENS // block_size)
    if options.workers * num_blocks > MAX_FLEET_BLOCKS:
        raise ConfigError(
            f"{options.workers} workers of {num_blocks:,} blocks are more than the "
            f"{MAX_FLEET_BLOCKS:,} blocks that a simulation can hold."
        )
    return num_blocks


def blocks_that_fit(config: ModelConfig, budget_bytes: int, num_ranks: int, block_size: int) -> int:
    """`budget_bytes` is of one GPU, which holds a rank's weights and its part of every block."""
    check_tensor_parallel(config, num_ranks)
    rank = Shard(0, num_ranks).of(config)
    attention = 2 * (rank.num_heads + rank.num_kv_heads) * rank.head_size
    layers = rank.num_layers * rank.hidden_size * (attention + 3 * rank.intermediate_size)
    tables = (1 if rank.tied_embeddings else 2) * rank.vocab_size * rank.hidden_size // num_ranks
    weight_bytes = (
        layers * (1 if config.quantization and config.quantization.block else _ITEM_BYTES)
        + tables * _ITEM_BYTES
    )
    token_bytes = 2 * rank.num_layers * rank.num_kv_heads * rank.head_size * _ITEM_BYTES
    num_blocks = (budget_bytes - weight_bytes - WORKING_BYTES) // (token_bytes * block_size)
    if num_blocks < 1:
        raise ConfigError(
            f"No KV block fits: each GPU needs {weight_bytes / GIB:.1f} GiB for weights and "
            f"{WORKING_BYTES / GIB:.0f} GiB to work in, and may use {budget_bytes / GIB:.1f} GiB; "
            "raise --gpu-memory-gb or --tensor-parallel-size."
        )
    return num_blocks

"""Works out how many KV blocks a worker has, from a model's shape and a GPU's memory."""

from warmfleet.core.errors import ConfigError
from warmfleet.core.spec import FULL_ONLY, CacheGroups
from warmfleet.models import ModelConfig, open_checkpoint
from warmfleet.models.config import AttentionShape, LayerShape
from warmfleet.models.layout import BlockLayout, block_layout
from warmfleet.models.shard import Shard, check_tensor_parallel
from warmfleet.simulator.options import DEFAULT_POOL_TOKENS, MAX_FLEET_BLOCKS, SimulationOptions

GIB = 2**30
WORKING_BYTES = 2 * GIB  # a guess at what a real worker measures: activations, logits and graphs

_ITEM_BYTES = 2  # A GPU computes and caches in 16 bits.


def pool_blocks(options: SimulationOptions, block_size: int) -> int:
    sizes_tiers = options.model and (options.host_cache_gb or options.disk_cache_gb)
    if (options.model is None) != (options.gpu_memory_gb is None) and not sizes_tiers:
        raise ConfigError("--model and --gpu-memory-gb size the pools together; give both.")
    num_blocks = options.num_blocks
    if num_blocks is None and options.model and options.gpu_memory_gb:
        num_blocks = blocks_that_fit(
            open_checkpoint(options.model).config,
            int(options.gpu_memory_gb * options.gpu_memory_utilization * GIB),
            options.tensor_parallel_size,
            block_size,
            options.kv_cache_dtype,
        )
    num_blocks = num_blocks or max(1, DEFAULT_POOL_TOKENS // block_size)
    num_workers = _most_workers(options)
    if num_workers * num_blocks > MAX_FLEET_BLOCKS:
        raise ConfigError(
            f"{num_workers} workers of {num_blocks:,} blocks are more than the "
            f"{MAX_FLEET_BLOCKS:,} blocks that a simulation can hold."
        )
    return num_blocks


def tier_blocks(options: SimulationOptions, block_size: int) -> tuple[int, int]:
    """The blocks of each worker's host tier, and of the fleet's disk."""
    host = _blocks_of(options, "host", options.host_blocks, options.host_cache_gb, block_size)
    disk = _blocks_of(options, "disk", options.disk_blocks, options.disk_cache_gb, block_size)
    if (total := _most_workers(options) * host + disk) > MAX_FLEET_BLOCKS:
        raise ConfigError(
            f"The host and disk tiers have {total:,} blocks, more than the "
            f"{MAX_FLEET_BLOCKS:,} that a simulation can hold."
        )
    return host, disk


def _most_workers(options: SimulationOptions) -> int:
    return options.max_workers or options.workers


def _blocks_of(
    options: SimulationOptions, tier: str, num_blocks: int | None, gb: float, block_size: int
) -> int:
    if not gb:
        return num_blocks or 0
    if num_blocks is not None:
        raise ConfigError(f"Give --{tier}-cache-gb or --{tier}-blocks, not both.")
    if options.model is None:
        raise ConfigError(
            f"--{tier}-cache-gb needs --model, for the size of a block; or give --{tier}-blocks."
        )
    config, num_ranks = open_checkpoint(options.model).config, options.tensor_parallel_size
    layout = _layout(config, num_ranks, block_size, options.kv_cache_dtype)
    if (block_bytes := num_ranks * layout.block_bytes) > gb * GIB:
        raise ConfigError(f"--{tier}-cache-gb holds no block: one takes {block_bytes:,} bytes.")
    return int(gb * GIB) // block_bytes


def cache_groups(options: SimulationOptions, block_size: int) -> CacheGroups:
    if options.model is None:
        return FULL_ONLY
    config, num_ranks = open_checkpoint(options.model).config, options.tensor_parallel_size
    return _layout(config, num_ranks, block_size, options.kv_cache_dtype).groups


def blocks_that_fit(
    config: ModelConfig, budget_bytes: int, num_ranks: int, block_size: int, kv_dtype: str = "auto"
) -> int:
    """`budget_bytes` is of one GPU, which holds a rank's weights and its part of every block."""
    block_bytes = _layout(config, num_ranks, block_size, kv_dtype).block_bytes
    weight_bytes = count_weight_bytes(config, num_ranks)
    num_blocks = (budget_bytes - weight_bytes - WORKING_BYTES) // block_bytes
    if num_blocks < 1:
        raise ConfigError(
            f"No KV block fits: each GPU needs {weight_bytes / GIB:.1f} GiB for weights and "
            f"{WORKING_BYTES / GIB:.0f} GiB to work in, and may use {budget_bytes / GIB:.1f} GiB; "
            "raise --gpu-memory-gb or --tensor-parallel-size."
        )
    return num_blocks


def count_weight_bytes(config: ModelConfig, num_ranks: int) -> int:
    """Of one rank's matrices."""
    if config.num_parameters:
        return config.num_parameters * _ITEM_BYTES // num_ranks
    rank, quantization = Shard(0, num_ranks).of(config), config.quantization
    narrow_bytes: float = _ITEM_BYTES
    if quantization:  # A group of 4-bit weights has a scale and a zero.
        narrow_bytes = (
            1 if quantization.method == "fp8" else 0.5 + 2.5 / (quantization.group or 4096)
        )
    only_experts = quantization and quantization.method == "mxfp4"
    # In rows of the hidden size.
    experts = [layer.experts for layer in rank.layers if layer.experts]
    expert_rows = sum(3 * each.count * each.size for each in experts)
    layer_rows = sum(_count_rows(layer, bool(rank.delta_nets)) for layer in rank.layers)
    wide_rows = (1 if rank.tied_embeddings else 2) * rank.vocab_size / num_ranks
    wide_rows += sum(each.count for each in experts) + 3 * rank.num_layers * rank.layer_input_size
    row_bytes = expert_rows * narrow_bytes + wide_rows * _ITEM_BYTES
    row_bytes += layer_rows * (_ITEM_BYTES if only_experts else narrow_bytes)
    layer_tables = rank.vocab_size * rank.num_layers * rank.layer_input_size // num_ranks
    return int(row_bytes * rank.hidden_size) + layer_tables * _ITEM_BYTES


def _count_rows(layer: LayerShape, has_gates: bool) -> int:
    mixer = layer.mixer
    if isinstance(mixer, AttentionShape):
        num_heads = (2 + has_gates) * mixer.num_heads + 2 * mixer.num_kv_heads * (
            mixer.kv_layer is None
        )
        return num_heads * mixer.head_size + 3 * layer.mlp_size
    return (
        mixer.num_channels + 2 * mixer.num_value_heads * (mixer.value_size + 1) + 3 * layer.mlp_size
    )


def _layout(config: ModelConfig, num_ranks: int, block_size: int, kv_dtype: str) -> BlockLayout:
    check_tensor_parallel(config, num_ranks)
    item_bytes = 1 if kv_dtype == "fp8" else _ITEM_BYTES
    return block_layout(Shard(0, num_ranks).of(config), block_size, item_bytes)

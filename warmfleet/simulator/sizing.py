"""Describes a simulated worker's hardware, and works out its KV blocks from a model's shape."""

from dataclasses import dataclass

from warmfleet.core.errors import ConfigError
from warmfleet.core.options import Eviction
from warmfleet.core.spec import FULL_ONLY, CacheGroups
from warmfleet.models import open_checkpoint
from warmfleet.models.heads.mtp import planned_mtp_head
from warmfleet.models.sizes import WORKING_BYTES, GpuEstimate, estimate_rank
from warmfleet.simulator.options import DEFAULT_POOL_TOKENS, MAX_FLEET_BLOCKS, SimulationOptions

GIB = 2**30
SLOWEST_PULL = 1e-9  # tokens a second, in place of 0: no placement will choose it


@dataclass(frozen=True, slots=True)
class Machine:
    """Holds the sizes and speeds that every worker of a simulated fleet has."""

    num_blocks: int
    block_size: int
    eviction: Eviction
    prefill_tokens_per_s: float
    decode_tokens_per_s: float  # of a sequence that runs alone
    step_tokens: int | None  # prompt tokens in a step; None if prefill and decode do not interfere
    pull_tokens_per_s: float
    groups: CacheGroups
    host_blocks: int
    host_tokens_per_s: float
    disk_tokens_per_s: float

    @property
    def pulls(self) -> bool:
        """Tells whether workers copy prefixes from each other for their requests."""
        return self.pull_tokens_per_s > SLOWEST_PULL


def pool_blocks(options: SimulationOptions, block_size: int) -> int:
    """Returns the blocks of each worker's pool: as given, as fit on its GPUs, or the default."""
    has_only_one = (options.model is None) != (options.gpu_memory_gb is None)
    # A model alone is of use if it sizes the host tier or the disk.
    has_tier_in_gb = options.host_cache_gb > 0 or options.disk_cache_gb > 0
    if has_only_one and not (options.model and has_tier_in_gb):
        raise ConfigError("--model and --gpu-memory-gb size the pools together; give both.")
    num_blocks = options.num_blocks
    if num_blocks is None and options.model and options.gpu_memory_gb:
        budget_bytes = int(options.gpu_memory_gb * options.gpu_memory_utilization * GIB)
        num_blocks = blocks_that_fit(_estimate(options.model, options, block_size), budget_bytes)
    num_blocks = num_blocks or max(1, DEFAULT_POOL_TOKENS // block_size)
    num_workers = _most_workers(options)
    if num_workers * num_blocks > MAX_FLEET_BLOCKS:
        raise ConfigError(
            f"{num_workers} workers of {num_blocks:,} blocks are more than the "
            f"{MAX_FLEET_BLOCKS:,} blocks that a simulation can hold."
        )
    return num_blocks


def tier_blocks(options: SimulationOptions, block_size: int) -> tuple[int, int]:
    """Returns the blocks of each worker's host tier, and those of the fleet's disk."""
    host = _blocks_of(options, "host", options.host_blocks, options.host_cache_gb, block_size)
    disk = _blocks_of(options, "disk", options.disk_blocks, options.disk_cache_gb, block_size)
    total = _most_workers(options) * host + disk
    if total > MAX_FLEET_BLOCKS:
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
    """Returns the size of a tier that is given either in blocks or in GiB."""
    if not gb:
        return num_blocks or 0
    if num_blocks is not None:
        raise ConfigError(f"Give --{tier}-cache-gb or --{tier}-blocks, not both.")
    if options.model is None:
        raise ConfigError(
            f"--{tier}-cache-gb needs --model, for the size of a block; or give --{tier}-blocks."
        )
    layout = _estimate(options.model, options, block_size).layout
    # A tier holds every rank's part of a block.
    block_bytes = options.tensor_parallel_size * layout.block_bytes
    if block_bytes > gb * GIB:
        raise ConfigError(f"--{tier}-cache-gb holds no block: one takes {block_bytes:,} bytes.")
    return int(gb * GIB) // block_bytes


def cache_groups(options: SimulationOptions, block_size: int) -> CacheGroups:
    """Returns the model's cache groups, or full attention alone if no model is named."""
    if options.model is None:
        return FULL_ONLY
    return _estimate(options.model, options, block_size).layout.groups


def _estimate(model: str, options: SimulationOptions, block_size: int) -> GpuEstimate:
    """Sizes one rank, with the checkpoint's own prediction head, which a worker loads unasked."""
    checkpoint = open_checkpoint(model)
    return estimate_rank(
        checkpoint.config,
        options.tensor_parallel_size,
        block_size,
        options.kv_cache_dtype,
        head=planned_mtp_head(checkpoint),
    )


def blocks_that_fit(rank: GpuEstimate, budget_bytes: int) -> int:
    """Returns how many KV blocks fit beside the weights, or raises `ConfigError` if none does.

    `budget_bytes` is of one GPU, which holds a rank's weights and its part of every block.
    """
    num_blocks = rank.blocks_that_fit(budget_bytes)
    if num_blocks < 1:
        raise ConfigError(
            f"No KV block fits: each GPU needs {rank.weight_bytes / GIB:.1f} GiB for weights and "
            f"{WORKING_BYTES / GIB:.0f} GiB to work in, and may use {budget_bytes / GIB:.1f} GiB; "
            "raise --gpu-memory-gb or --tensor-parallel-size."
        )
    return num_blocks

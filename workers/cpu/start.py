"""Starts a rank on the CPU. Only a tensor-parallel one imports torch, for its collectives."""

import functools
from typing import NamedTuple

from warmfleet.models.shard import Peers
from warmfleet.models.weights import Weights
from warmfleet.workers.cpu import sizing
from warmfleet.workers.cpu.arithmetic import arithmetic_name
from warmfleet.workers.cpu.runner import CpuRunner
from warmfleet.workers.parallel.links import Links
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.head import with_head
from warmfleet.workers.runner.machine import host_memory
from warmfleet.workers.runner.memory import MemoryNeeds, cpu_adapter_bytes, cpu_blocks
from warmfleet.workers.runner.numerics import cpu_numerics
from warmfleet.workers.runner.startup import (
    DEFAULT_BLOCK_SIZE,
    RankSetup,
    Started,
    with_adapter_limits,
)


class CpuSettings(NamedTuple):
    """Holds the options that have a default of the CPU's own, with that filled in."""

    dtype: str
    kv_dtype: str  # as a spec names it
    block_size: int
    num_tokens: int  # the most in one step


class CpuPoolSize(NamedTuple):
    """Says how a rank's share of the machine's memory is spent."""

    num_blocks: int
    spare_bytes: int  # for adapters' saved tensors


def start_cpu(setup: RankSetup) -> Started:
    """Plans the rank's memory, loads its weights and compiles its kernels."""
    num_threads = setup.share.threads()
    settings = agree_on_settings(setup)
    is_float32 = settings.dtype == "float32"
    weights = Weights(setup.checkpoint, setup.shard, setup.expert_peers)
    head = setup.head_weights()
    layout_of = functools.partial(
        sizing.pool_layout, block_size=settings.block_size, kv_dtype=settings.kv_dtype
    )
    layout = layout_of(weights.config)
    weight_item_bytes = None if is_float32 else 2
    working_bytes = sizing.working_bytes(weights.config, settings.num_tokens, num_threads)
    if head is not None:
        working_bytes += sizing.head_working_bytes(head, settings.num_tokens, num_threads)
    needs = MemoryNeeds(
        weight_bytes=weights.num_bytes(weight_item_bytes),
        working_bytes=working_bytes,
        host_cache_bytes=setup.host_cache_bytes,
        block_bytes=layout.block_bytes,
        block_size=settings.block_size,
        max_model_len=setup.max_model_len,
        num_blocks=setup.options.num_blocks,
        groups=layout.groups,
        adapter_bytes=setup.adapter_bytes(4 if is_float32 else 2),
        tower_bytes=setup.tower.cpu_bytes() if setup.tower else 0,
    )
    max_num_seqs = setup.options.max_num_seqs
    needs = with_head(needs, head, layout_of, weight_item_bytes, 4, max_num_seqs)
    if head is not None and head.is_missing:
        head = None
    has_tower = setup.checkpoint.config.vision is not None
    numerics = cpu_numerics(arithmetic_name(settings.dtype), has_tower)
    spec = setup.agreed_spec(
        settings.kv_dtype,
        sizing.KV_LAYOUT,
        settings.block_size,
        layout.groups,
        numerics,
        head_bytes=needs.block_bytes - layout.block_bytes,
    )
    pool = agree_on_pool(setup, needs)
    description = sizing.describe(settings.kv_dtype, num_threads)
    if head is not None:
        description += ", prediction head"
    info = RunnerInfo(
        spec=spec,
        vocab_size=weights.config.vocab_size,
        num_blocks=pool.num_blocks,
        block_bytes=needs.block_bytes,
        max_num_batched_tokens=settings.num_tokens,
        description=description,
        adapters=setup.adapters,
        has_head=head is not None,
    )
    info = with_adapter_limits(info, setup, pool.spare_bytes)
    peers = _join_peers(setup.links, info.vocab_size)
    runner = CpuRunner(
        weights,
        info=info,
        num_threads=num_threads,
        peers=peers,
        head=head,
        max_num_seqs=max_num_seqs,
    )
    return Started(runner, needs)


def agree_on_settings(setup: RankSetup) -> CpuSettings:
    """Fills in the defaults. All ranks must call it."""
    options = setup.options
    dtype: str = options.dtype
    if dtype == "auto":
        dtype = setup.links.share(sizing.preferred_dtype())[0]  # The ranks' CPUs may differ.
    return CpuSettings(
        dtype=dtype,
        kv_dtype=f"{dtype}+fp8" if options.kv_cache_dtype == "fp8" else dtype,
        block_size=options.block_size or DEFAULT_BLOCK_SIZE,
        num_tokens=options.max_num_batched_tokens or sizing.DEFAULT_BATCHED_TOKENS,
    )


def agree_on_pool(setup: RankSetup, needs: MemoryNeeds) -> CpuPoolSize:
    """Sizes the pool to what every rank has room for. All ranks must call it."""
    memory = host_memory()
    num_processes = setup.share.num_processes
    num_blocks = min(setup.links.share(cpu_blocks(needs, memory, num_processes)))
    spare_bytes = cpu_adapter_bytes(needs, memory.available // num_processes, num_blocks)
    return CpuPoolSize(num_blocks, spare_bytes)


def _join_peers(links: Links, vocab_size: int) -> Peers | None:
    """Returns the collectives with the worker's other ranks, or None if it has none."""
    if links.size == 1:
        return None

    import torch

    from warmfleet.workers.parallel.collectives import ArrayPeers, Collectives

    torch.set_num_threads(1)  # It only pads and joins logits, and must not take others' cores.
    return ArrayPeers(Collectives(links, torch.device("cpu"), vocab_size))

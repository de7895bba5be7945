"""Starts a rank on a GPU: picks its kernels, measures the largest step and sizes the pool."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from warmfleet.core.errors import ModelError
from warmfleet.workers.attention.base import AttentionBackend, AttentionShape
from warmfleet.workers.models.linear import FP8_TOLERANCE, fp8_error
from warmfleet.workers.models.llama import Llama
from warmfleet.workers.models.weights import Weights
from warmfleet.workers.parallel.collectives import Collectives
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.device import Gpu
from warmfleet.workers.runner.graphs import DecodeGraphs
from warmfleet.workers.runner.machine import host_memory
from warmfleet.workers.runner.memory import MemoryNeeds, gpu_blocks, size_text
from warmfleet.workers.runner.probes import largest_step, probe_step
from warmfleet.workers.runner.selfcheck import GRAPH_TOLERANCE, SelfCheck, graph_error
from warmfleet.workers.runner.startup import RankSetup, Started
from warmfleet.workers.runner.torch_runner import COPY_BYTES, KV_LAYOUT, TorchRunner

DEFAULT_BATCHED_TOKENS = 8192
GRAPH_BYTES = 512 << 20  # set aside for the graphs, which can be captured only once the pool exists


def start_gpu(setup: RankSetup, gpu: Gpu) -> Started:
    _check_host_cache(setup)
    with _explaining_out_of_memory(gpu):
        return _start(setup, gpu)


def _start(setup: RankSetup, gpu: Gpu) -> Started:
    options, check = setup.options, SelfCheck(setup.links)
    config, dtype_name = setup.shard.of(setup.checkpoint.config), _dtype(setup, gpu)
    dtype: torch.dtype = getattr(torch, dtype_name)
    free_at_start, total = gpu.memory()
    budget = min(free_at_start, int(total * options.gpu_memory_utilization))

    shape = AttentionShape(config.num_heads, config.num_kv_heads, config.head_size, 0, dtype)
    backend, block_size = check.pick_backend(shape, options.block_size, gpu)
    weights = _weights(setup, gpu, dtype, check)
    token_bytes = 2 * config.num_layers * config.num_kv_heads * config.head_size * dtype.itemsize
    use_graphs = backend.capturable and not options.enforce_eager
    needs = MemoryNeeds(
        weight_bytes=weights.num_bytes(dtype.itemsize),
        working_bytes=2 * COPY_BYTES + GRAPH_BYTES * use_graphs + token_bytes * block_size,
        host_cache_bytes=0,
        block_bytes=token_bytes * block_size,
        block_size=block_size,
        max_model_len=setup.max_model_len,
        num_blocks=options.num_blocks,
    )
    gpu_blocks(needs, budget)  # Refuses what cannot fit before it is loaded.
    info = RunnerInfo(
        spec=setup.agreed_spec(dtype_name, KV_LAYOUT, block_size),
        vocab_size=config.vocab_size,
        num_blocks=1,
        block_bytes=needs.block_bytes,
        max_num_batched_tokens=options.max_num_batched_tokens or DEFAULT_BATCHED_TOKENS,
        description=f"{gpu.name}, {dtype_name}, {backend.name}",
    )
    peers = Collectives(setup.links, gpu.where, config.vocab_size) if setup.links.size > 1 else None
    model = Llama(weights, gpu.where, dtype, peers)

    step_bytes = _profile(TorchRunner(model, backend, gpu, info), gpu, options.max_num_seqs)
    # What libraries such as NCCL and cuBLAS took for themselves shows only in the free memory.
    other_bytes = max(0, free_at_start - gpu.memory()[0] - needs.weight_bytes)
    needs = replace(needs, working_bytes=needs.working_bytes + step_bytes + other_bytes)
    num_blocks = min(setup.links.share(gpu_blocks(needs, budget)))
    runner = TorchRunner(model, backend, gpu, replace(info, num_blocks=num_blocks))
    if use_graphs:
        _add_graphs(setup, gpu, runner, model, backend, check)
    return Started(runner, needs, tuple(check.checks), peers.close if peers else lambda: None)


def _dtype(setup: RankSetup, gpu: Gpu) -> str:
    has_bfloat16 = (gpu.capability or (0, 0)) >= (8, 0)
    if setup.options.dtype == "bfloat16" and not has_bfloat16:
        raise ModelError(f"{gpu.name} has no bfloat16; use --dtype float16.")
    if setup.options.dtype != "auto":
        return setup.options.dtype
    return "bfloat16" if has_bfloat16 and setup.checkpoint.config.dtype != "float16" else "float16"


def _weights(setup: RankSetup, gpu: Gpu, dtype: torch.dtype, check: SelfCheck) -> Weights:
    widened = Weights(setup.checkpoint, setup.shard, "float32")  # and rounded once, on the device
    multiplies_fp8 = all(setup.links.share((gpu.capability or (0, 0)) >= (8, 9)))
    if not (widened.is_fp8 and multiplies_fp8) or dtype == torch.float32:
        return widened
    if setup.checkpoint.config.fp8_block is None and check.passes(
        "FP8 multiplication",
        lambda: fp8_error(gpu.where, dtype),
        FP8_TOLERANCE,
        "the weights are widened to 16 bits",
    ):
        return Weights(setup.checkpoint, setup.shard, "fp8")
    return widened


def _profile(runner: TorchRunner, gpu: Gpu, max_num_seqs: int) -> int:
    """Returns the memory that the largest step takes."""
    info = runner.info
    longest = info.spec.max_model_len
    tables = np.zeros((1, -(-longest // info.spec.block_size)), np.int32)

    def steps() -> None:
        # flash-attn-4 compiles a kernel for each tiling that it meets, so let it meet them now.
        for length in (1, 4, 16, 64, 256, 1024, info.max_num_batched_tokens):
            length = min(length, longest, info.max_num_batched_tokens)
            for context_len in (length, longest):
                runner.run(probe_step(info, [length], [context_len], tables))
        runner.run(largest_step(info, max_num_seqs))

    return gpu.peak_bytes(steps)


def _add_graphs(
    setup: RankSetup,
    gpu: Gpu,
    runner: TorchRunner,
    model: Llama,
    backend: AttentionBackend,
    check: SelfCheck,
) -> None:
    def capture_and_compare() -> float:
        max_num_seqs = min(setup.options.max_num_seqs, runner.info.max_num_batched_tokens)
        with torch.inference_mode():
            graphs = DecodeGraphs(
                gpu, model, backend, runner.pool, max_num_seqs, setup.max_model_len
            )
        return graph_error(runner, graphs)

    if check.passes("CUDA graphs", capture_and_compare, GRAPH_TOLERANCE, "they are not used"):
        runner.info = replace(runner.info, description=f"{runner.info.description}, CUDA graphs")
    else:
        runner.graphs = None
    with gpu.stepping():
        runner.pool.zero_()


def _check_host_cache(setup: RankSetup) -> None:
    memory, each = host_memory(), setup.host_cache_bytes
    if each > min(memory.available, memory.total // setup.share.num_processes):
        raise ModelError(
            f"Too little memory: --host-cache-gb takes {size_text(each)} for each of "
            f"{setup.share.num_processes} ranks, but this machine has "
            f"{size_text(memory.available)} available."
        )


@contextlib.contextmanager
def _explaining_out_of_memory(gpu: Gpu) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"Too little memory on {gpu.name}: lower --max-num-batched-tokens, --max-num-seqs or "
            "--gpu-memory-utilization, or raise --tensor-parallel-size."
        ) from error

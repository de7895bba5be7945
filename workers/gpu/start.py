"""Starts a rank on a GPU: picks its kernels, measures the largest step and sizes the pool."""

import importlib.util
import logging
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from ml_dtypes import float8_e4m3fn

from warmfleet.core.errors import ModelError
from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.models.layout import block_layout
from warmfleet.workers.models.matrix import Matrix
from warmfleet.workers.models.weights import Weights
from warmfleet.workers.parallel.collectives import Collectives
from warmfleet.workers.runner.base import RunnerBrokenError, RunnerInfo, run_step
from warmfleet.workers.runner.machine import host_memory
from warmfleet.workers.runner.memory import MemoryNeeds, gpu_blocks, size_text
from warmfleet.workers.runner.probes import PROBED_POSITIONS, largest_step, probe_step
from warmfleet.workers.runner.reference import PlainKernels, multiply_fp8
from warmfleet.workers.runner.startup import DEFAULT_BLOCK_SIZE, RankSetup, SelfCheck, Started
from warmfleet.workers.runner.torch_blocks import COPY_BYTES
from warmfleet.workers.runner.torch_matrix import TorchMatrix
from warmfleet.workers.runner.torch_model import TorchModel
from warmfleet.workers.runner.torch_runner import KV_LAYOUT, TorchRunner

if TYPE_CHECKING:
    from warmfleet.workers.gpu.tuning import Tuner

_log = logging.getLogger(__name__)

DEFAULT_BATCHED_TOKENS = 8192
GRAPH_BYTES = 768 << 20  # set aside for the graphs, which can be captured only once the pool exists
FP8_TOLERANCE = 0.06  # Activations keep 3 bits of mantissa, which alone costs about 0.03.
SWITCH_INTERVAL_S = 1e-4


def start_gpu(setup: RankSetup, gpu: Gpu) -> Started:
    _check_host_cache(setup)
    if gpu.capability < (oldest := gpu.oldest_capability()):
        raise ModelError(
            f"{gpu.name} is too old: it has compute capability {_text(gpu.capability)}, and this "
            f"build of torch needs {_text(oldest)} or more."
        )
    # Each launch gives up the GIL. A busy event loop would otherwise keep it for 5 ms every time.
    sys.setswitchinterval(min(sys.getswitchinterval(), SWITCH_INTERVAL_S))
    try:
        return _start(setup, gpu)
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"Too little memory on {gpu.name}: lower --max-num-batched-tokens, --max-num-seqs or "
            "--gpu-memory-utilization, or raise --tensor-parallel-size."
        ) from error
    except RunnerBrokenError as error:
        raise ModelError(f"{gpu.name} could not start: {error}") from error


def _start(setup: RankSetup, gpu: Gpu) -> Started:
    options, check = setup.options, SelfCheck(setup.links, fatal=(torch.OutOfMemoryError,))
    config, dtype_name = setup.shard.of(setup.checkpoint.config), _dtype(setup, gpu)
    dtype: torch.dtype = getattr(torch, dtype_name)
    free_at_start, total = gpu.memory()
    budget = min(free_at_start, int(total * options.gpu_memory_utilization))

    weights = None if config.is_traced else Weights(setup.checkpoint, setup.shard)
    gpu.multiplies_fp8 = weights is not None and _multiplies_fp8(weights, gpu, dtype, check)
    traced_bytes = config.num_parameters * dtype.itemsize // setup.links.size
    block_size = options.block_size or DEFAULT_BLOCK_SIZE
    kv_dtype = torch.float8_e4m3fn if options.kv_cache_dtype == "fp8" else dtype
    kv_name = f"{dtype_name}+fp8" if options.kv_cache_dtype == "fp8" else dtype_name
    layout = block_layout(config, block_size, kv_dtype.itemsize)
    num_graph_sets = 0 if options.enforce_eager else 2 if setup.adapters else 1
    needs = MemoryNeeds(
        weight_bytes=weights.num_bytes(dtype.itemsize) if weights else traced_bytes,
        working_bytes=4 * COPY_BYTES + GRAPH_BYTES * num_graph_sets,
        host_cache_bytes=0,
        block_bytes=layout.block_bytes,
        block_size=block_size,
        max_model_len=setup.max_model_len,
        num_blocks=options.num_blocks,
        groups=layout.groups,
        adapter_bytes=setup.adapter_bytes(dtype.itemsize),
    )
    gpu_blocks(needs, budget)  # Refuses what cannot fit before it is loaded.
    info = RunnerInfo(
        spec=setup.agreed_spec(kv_name, KV_LAYOUT, block_size, layout.groups),
        vocab_size=config.vocab_size,
        num_blocks=1,
        block_bytes=needs.block_bytes,
        max_num_batched_tokens=options.max_num_batched_tokens or DEFAULT_BATCHED_TOKENS,
        description="",
        finishes_late=True,
    )
    placing = gpu.where, dtype, max(setup.max_model_len, PROBED_POSITIONS), kv_dtype
    if weights is None:
        from warmfleet.workers.runner import transformers_model

        model: TorchModel = transformers_model.TransformersModel(
            setup.checkpoint, setup.shard, *placing, setup.adapters
        )
    else:
        model = TorchModel(weights, *placing, setup.adapters)
    info = replace(info, adapters=model.adapter_room)
    tuner = _tune(setup, check, gpu, model, info)
    kernels = tuner.kernels if tuner else PlainKernels(model, gpu)
    if setup.links.size > 1:
        model.peers = Collectives(setup.links, gpu.where, config.vocab_size)
    if weights is None:
        check.checks.append(transformers_model.check_in_steps(setup, kernels, info))

    step_bytes = _profile(
        TorchRunner(kernels, info, options.max_num_seqs), gpu, options.max_num_seqs
    )
    # The kernels' buffers, and what NCCL and cuBLAS took for themselves, show in the free memory.
    other_bytes = max(0, free_at_start - gpu.memory()[0] - needs.weight_bytes - needs.adapter_bytes)
    needs = replace(needs, working_bytes=needs.working_bytes + step_bytes + other_bytes)
    num_blocks = min(setup.links.share(gpu_blocks(needs, budget)))
    held = replace(info, num_blocks=max(num_blocks, tuner.least_blocks if tuner else 0))
    runner = TorchRunner(kernels, held, options.max_num_seqs)
    parts = [gpu.name, dtype_name, *(tuner.kernels.tuning.names() if tuner else ["plain torch"])]
    if tuner and tuner.add_graphs(runner.state):
        parts.append("CUDA graphs")
    runner.info = replace(info, num_blocks=num_blocks, description=", ".join(parts))
    return Started(runner, needs, tuple(check.checks))


def _tune(
    setup: RankSetup, check: SelfCheck, gpu: Gpu, model: TorchModel, info: RunnerInfo
) -> "Tuner | None":
    refusal = None
    if gpu.capability < (8, 0):
        refusal = f"{gpu.name} is too old for them: they need compute capability 8.0 or more"
    elif importlib.util.find_spec("triton") is None:
        refusal = "the package triton is not installed"
    elif not model.attention_layers:
        refusal = "they need a model with a layer of attention"
    if not check.allows("Triton kernels", refusal):
        _log.warning(
            "The model runs in plain torch, which is many times slower than our kernels (%s).",
            check.checks[-1].detail,
        )
        return None
    from warmfleet.workers.gpu.tuning import Tuner

    tuner = Tuner(setup, check, gpu, model, info)
    return tuner if tuner.choose() else None


def _text(capability: tuple[int, int]) -> str:
    return ".".join(map(str, capability))


def _dtype(setup: RankSetup, gpu: Gpu) -> str:
    has_bfloat16 = gpu.capability >= (8, 0)
    if setup.options.dtype == "bfloat16" and not has_bfloat16:
        raise ModelError(f"{gpu.name} has no bfloat16; use --dtype float16.")
    may_overflow = setup.checkpoint.config.may_overflow_float16
    if setup.options.dtype == "float16" and may_overflow:
        _log.warning("This model's activations may overflow float16; --dtype auto avoids it.")
    if setup.options.dtype != "auto":
        return setup.options.dtype
    if may_overflow:
        return "bfloat16" if has_bfloat16 else "float32"
    return "bfloat16" if has_bfloat16 and setup.checkpoint.config.dtype != "float16" else "float16"


def _multiplies_fp8(weights: Weights, gpu: Gpu, dtype: torch.dtype, check: SelfCheck) -> bool:
    """With activations in FP8 too, which takes a scale for each row of the weights."""
    quantization = weights.config.quantization
    has_row_scales = weights.is_fp8 and not (quantization and quantization.block)
    if not (check.agree(gpu.capability >= (8, 9)) and has_row_scales) or dtype == torch.float32:
        return False
    return check.passes(
        "FP8 multiplication",
        lambda: _fp8_error(gpu.where, dtype),
        FP8_TOLERANCE,
        "the weights are widened as they are multiplied",
    )


def _fp8_error(where: torch.device, dtype: torch.dtype) -> float:
    """The relative error of a product in FP8, against the same weights widened."""
    rng = np.random.default_rng(0)
    values = rng.normal(0, 50, (96, 256)).astype(float8_e4m3fn)
    matrix = Matrix(values, rng.uniform(1e-4, 1e-2, 96).astype(np.float32))
    x = torch.from_numpy(rng.normal(size=(5, 256)) * rng.uniform(0.1, 10, (5, 1))).to(where, dtype)
    expected = x.float() @ torch.from_numpy(matrix.float32()).to(where).T
    error = multiply_fp8(x, TorchMatrix.of(matrix, where, dtype)) - expected
    return float((error.norm(dim=1) / expected.norm(dim=1)).max())


def _profile(runner: TorchRunner, gpu: Gpu, max_num_seqs: int) -> int:
    """Returns the memory that the largest step takes."""
    # With peers, the smallest step has kernels of its own, which must compile now.
    run_step(runner, probe_step(runner.info, [1], [1], np.zeros((1, 1), np.int32)))
    return gpu.peak_bytes(lambda: run_step(runner, *largest_step(runner.info, max_num_seqs)))


def _check_host_cache(setup: RankSetup) -> None:
    memory, each = host_memory(), setup.host_cache_bytes
    if each > min(memory.available, memory.total // setup.share.num_processes):
        raise ModelError(
            f"Too little memory: --host-cache-gb takes {size_text(each)} for each of "
            f"{setup.share.num_processes} ranks, but this machine has "
            f"{size_text(memory.available)} available."
        )

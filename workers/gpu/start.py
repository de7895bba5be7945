"""Starts a rank on a GPU: picks its kernels, measures the largest step and sizes the pool."""

import functools
import importlib.util
import logging
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from warmfleet.core.errors import ModelError, RunnerBrokenError
from warmfleet.core.options import EngineOptions
from warmfleet.models.layout import block_layout
from warmfleet.models.weights import Weights
from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.parallel.collectives import Collectives
from warmfleet.workers.runner.base import RunnerInfo, run_step
from warmfleet.workers.runner.head import with_head
from warmfleet.workers.runner.machine import host_memory
from warmfleet.workers.runner.memory import MemoryNeeds, gpu_blocks, size_text
from warmfleet.workers.runner.numerics import gpu_numerics
from warmfleet.workers.runner.probes import PROBED_POSITIONS, draft_pass, largest_step, probe_step
from warmfleet.workers.runner.startup import (
    DEFAULT_BLOCK_SIZE,
    RankSetup,
    SelfCheck,
    Started,
    with_adapter_limits,
)
from warmfleet.workers.torch.blocks import COPY_BYTES
from warmfleet.workers.torch.head import TorchHeadModel
from warmfleet.workers.torch.model import TorchModel
from warmfleet.workers.torch.reference import PlainKernels
from warmfleet.workers.torch.runner import KV_LAYOUT, TorchRunner

if TYPE_CHECKING:
    from warmfleet.workers.gpu.head import HeadKernels
    from warmfleet.workers.gpu.tuning import Tuner

_log = logging.getLogger(__name__)

DEFAULT_BATCHED_TOKENS = 8192
SWITCH_INTERVAL_S = 1e-4
# What adapters' saved tensors leave free, for the temporaries of the steps that use them.
_ADAPTER_STEP_BYTES = 512 << 20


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

    weights = (
        None if config.is_traced else Weights(setup.checkpoint, setup.shard, setup.expert_peers)
    )
    traced_bytes = config.num_parameters * dtype.itemsize // setup.links.size
    block_size = options.block_size or DEFAULT_BLOCK_SIZE
    kv_dtype = torch.float8_e4m3fn if options.kv_cache_dtype == "fp8" else dtype
    kv_name = f"{dtype_name}+fp8" if options.kv_cache_dtype == "fp8" else dtype_name
    layout_of = functools.partial(block_layout, block_size=block_size, item_bytes=kv_dtype.itemsize)
    layout = layout_of(config)
    needs = MemoryNeeds(
        weight_bytes=weights.num_bytes(dtype.itemsize) if weights else traced_bytes,
        working_bytes=4 * COPY_BYTES,
        host_cache_bytes=0,
        block_bytes=layout.block_bytes,
        block_size=block_size,
        max_model_len=setup.max_model_len,
        num_blocks=options.num_blocks,
        groups=layout.groups,
        adapter_bytes=setup.adapter_bytes(dtype.itemsize),
        tower_bytes=setup.tower.gpu_bytes(dtype.itemsize, setup.max_model_len)
        if setup.tower
        else 0,
    )
    head = setup.head_weights()
    needs = with_head(needs, head, layout_of, dtype.itemsize, dtype.itemsize, options.max_num_seqs)
    if head is not None and head.is_missing:
        head = None
    head_bytes = needs.block_bytes - layout.block_bytes
    gpu_blocks(needs, budget)  # Refuses what cannot fit before it is loaded.
    numerics = gpu_numerics(gpu.name, config.is_traced, options.exact, config.vision is not None)
    info = RunnerInfo(
        spec=setup.agreed_spec(kv_name, KV_LAYOUT, block_size, layout.groups, numerics, head_bytes),
        vocab_size=config.vocab_size,
        num_blocks=2,  # to measure with. A pool of one has other strides, and so other kernels.
        block_bytes=needs.block_bytes,
        max_num_batched_tokens=options.max_num_batched_tokens or DEFAULT_BATCHED_TOKENS,
        description="",
        finishes_late=True,
        has_head=head is not None,
    )
    placing = gpu.where, dtype, max(setup.max_model_len, PROBED_POSITIONS), kv_dtype
    if weights is None:
        from warmfleet.workers.torch import transformers_model

        model: TorchModel = transformers_model.TransformersModel(
            setup.checkpoint, setup.shard, *placing, setup.adapters
        )
    else:
        model = TorchModel(weights, *placing, setup.adapters)
    head_model = None if head is None else TorchHeadModel(head, model, gpu.where)
    info = replace(info, adapters=model.adapter_room)
    tuner = _tune(setup, check, gpu, model, info)
    if setup.links.size > 1:
        model.peers = Collectives(setup.links, gpu.where, config.vocab_size, options.exact)

    def with_pool(tuner: "Tuner | None") -> tuple[TorchRunner, MemoryNeeds]:
        """Measures what the kernels take, and gives the pool the rest of the budget."""
        kernels = tuner.kernels if tuner else PlainKernels(model, gpu)
        of_head = None if head_model is None else _head_kernels(head_model, tuner, gpu)
        working_bytes = needs.working_bytes + _profile(kernels, of_head, tuner, gpu, info, options)
        # The kernels' buffers, and what NCCL and cuBLAS took, show in the free memory.
        taken_bytes = free_at_start - gpu.memory()[0]
        working_bytes += max(0, taken_bytes - needs.weight_bytes - needs.adapter_bytes)
        measured = replace(needs, working_bytes=working_bytes)
        num_blocks = min(setup.links.share(gpu_blocks(measured, budget)))
        held = replace(info, num_blocks=tuner.fit_to(num_blocks) if tuner else num_blocks)
        runner = TorchRunner(kernels, held, options.max_num_seqs, of_head)
        runner.info = replace(info, num_blocks=num_blocks)
        return runner, measured

    runner, measured = with_pool(tuner)
    if tuner and not tuner.check_full_pool(runner.state):
        del runner  # Plain torch needs more working memory, so the pool is sized again.
        tuner = None
        runner, measured = with_pool(tuner)
    if weights is None:
        check.checks.append(transformers_model.check_in_steps(setup, runner.kernels, info))
    parts = [gpu.name, dtype_name, *(tuner.kernels.names() if tuner else ["plain torch"])]
    if tuner and tuner.add_graphs(runner.state):
        parts.append("CUDA graphs")
    if info.has_head:
        parts.append("prediction head")
    runner.info = replace(runner.info, description=", ".join(parts))
    spare_bytes = measured.spare_bytes(free_at_start, runner.info.num_blocks) - _ADAPTER_STEP_BYTES
    runner.info = with_adapter_limits(runner.info, setup, spare_bytes)
    return Started(runner, measured, tuple(check.checks))


def _tune(
    setup: RankSetup, check: SelfCheck, gpu: Gpu, model: TorchModel, info: RunnerInfo
) -> "Tuner | None":
    refusal = None
    if gpu.capability < (8, 0):
        refusal = f"{gpu.name} is too old for them: they need compute capability 8.0 or more"
    elif importlib.util.find_spec("triton") is None:
        refusal = "the package triton is not installed"
    elif not model.attention_layers and not model.mixer_layers:
        refusal = "they need a model with a layer of attention"
    if not check.allows("Triton kernels", refusal):
        if setup.options.exact:
            raise ModelError(f"--exact needs our Triton kernels, but {check.checks[-1].detail}.")
        _log.warning(
            "The model runs in plain torch, which is many times slower than our kernels (%s).",
            check.checks[-1].detail,
        )
        return None
    from warmfleet.workers.gpu.tuning import ExactTuner, Tuner

    tuner_type = ExactTuner if setup.options.exact else Tuner
    tuner = tuner_type(setup, check, gpu, model, info)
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


def _head_kernels(head: TorchHeadModel, tuner: "Tuner | None", gpu: Gpu) -> PlainKernels:
    """Gives a prediction head the same kind of kernels as its model has."""
    if tuner is None:
        return PlainKernels(head, gpu)
    from warmfleet.workers.gpu.head import HeadKernels

    return HeadKernels(head, tuner.kernels)


def _profile(
    kernels: PlainKernels,
    head: PlainKernels | None,
    tuner: "Tuner | None",
    gpu: Gpu,
    info: RunnerInfo,
    options: EngineOptions,
) -> int:
    """Returns the memory that the largest step takes, and that the graphs will."""
    runner = TorchRunner(kernels, info, options.max_num_seqs, head)
    # With peers, the smallest step has kernels of its own, which must compile now.
    run_step(runner, probe_step(info, [1], [1], np.zeros((1, 1), np.int32)))
    plan, rules = largest_step(info, options.max_num_seqs)
    step_bytes = gpu.peak_bytes(lambda: run_step(runner, plan, rules))
    if head is not None:
        if tuner:
            cast("HeadKernels", head).compile(runner, options.max_num_seqs)
        widest = draft_pass(info, min(options.max_num_seqs, info.max_num_batched_tokens))
        step_bytes = max(step_bytes, gpu.peak_bytes(lambda: run_step(runner, widest)))
    return step_bytes + (tuner.graph_bytes(runner.state) if tuner else 0)


def _check_host_cache(setup: RankSetup) -> None:
    memory, each = host_memory(), setup.host_cache_bytes
    if each > min(memory.available, memory.total // setup.share.num_processes):
        raise ModelError(
            f"Too little memory: --host-cache-gb takes {size_text(each)} for each of "
            f"{setup.share.num_processes} ranks, but this machine has "
            f"{size_text(memory.available)} available."
        )

"""Starts a rank of a model that embeds or scores."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from warmfleet.core.errors import ConfigError, ModelError
from warmfleet.core.spec import CacheGroups, Numerics
from warmfleet.models import Checkpoint, fetch_weights
from warmfleet.models.encoder import Encoder, encoder_tensors
from warmfleet.models.tensors import Tensors
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.machine import host_memory
from warmfleet.workers.runner.memory import MemoryNeeds
from warmfleet.workers.runner.numerics import cpu_numerics, gpu_numerics
from warmfleet.workers.runner.pooling import (
    EncoderModel,
    EncoderRunner,
    PoolingDecoderRunner,
    backbone_of,
    reads_first_only,
)
from warmfleet.workers.runner.startup import RankSetup, Started

if TYPE_CHECKING:
    from warmfleet.workers.gpu.device import Gpu

_CPU_BATCHED_TOKENS = 1024
_GPU_BATCHED_TOKENS = 16384


def start_pooling(
    setup: RankSetup, num_gpus: int, start_decoder: Callable[[RankSetup, int], Started]
) -> Started:
    """Starts an encoder, or wraps what `start_decoder` makes of a decoder's backbone."""
    checkpoint = setup.checkpoint
    encoder = checkpoint.config.family
    if not isinstance(encoder, Encoder):
        backbone = replace(setup.model, checkpoint=backbone_of(checkpoint))
        started = start_decoder(replace(setup, model=backbone), num_gpus)
        return replace(started, runner=PoolingDecoderRunner(started.runner, checkpoint))
    if not num_gpus:
        return _start_encoder_on_cpu(setup, encoder)
    from warmfleet.workers.gpu.device import Gpu

    return start_encoder_on_gpu(setup, encoder, Gpu(0))


def _start_encoder_on_cpu(setup: RankSetup, encoder: Encoder) -> Started:
    """Computes in float32, whatever `--dtype` says: an encoder's weights are few to read."""
    from warmfleet.workers.cpu.arithmetic import arithmetic_name
    from warmfleet.workers.cpu.encoder import CpuEncoder
    from warmfleet.workers.cpu.program import Threads
    from warmfleet.workers.cpu.sizing import describe

    threads = Threads(setup.share.threads())
    numerics = cpu_numerics(arithmetic_name("float32"))
    info = _encoder_info(setup, "float32", numerics, _CPU_BATCHED_TOKENS)
    info = replace(info, description=describe("float32", threads.num_threads))
    needs = _encoder_needs(setup, encoder, info, item_bytes=4)
    needs.require(host_memory().available, "this machine has available only")

    def load(checkpoint: Checkpoint) -> EncoderModel:
        return CpuEncoder(
            encoder,
            _tensors_of(checkpoint),
            max_num_rows=info.max_num_batched_tokens,
            max_text_len=setup.max_model_len,
            first_only=reads_first_only(checkpoint),
            threads=threads,
        )

    def set_num_threads(num_threads: int) -> None:
        threads.num_threads = num_threads

    return Started(EncoderRunner(setup.checkpoint, info, load, set_num_threads), needs)


def start_encoder_on_gpu(setup: RankSetup, encoder: Encoder, gpu: "Gpu") -> Started:
    """Computes in float16 unless told otherwise, as vLLM does. It takes no memory for a pool."""
    import torch

    from warmfleet.workers.torch.encoder import TorchEncoder

    if setup.options.exact:
        raise ConfigError(
            f"--exact has no GPU kernels for an encoder, as {setup.checkpoint.name} is."
        )
    dtype_name = "float16" if setup.options.dtype == "auto" else setup.options.dtype
    dtype: torch.dtype = getattr(torch, dtype_name)
    numerics = gpu_numerics(gpu.name, is_traced=False, is_exact=False)
    info = _encoder_info(setup, dtype_name, numerics, _GPU_BATCHED_TOKENS)
    info = replace(info, description=f"{gpu.name}, {dtype_name}, torch")
    needs = _encoder_needs(setup, encoder, info, dtype.itemsize)
    needs.require(gpu.memory()[0], "other users of the GPU leave only")

    def load(checkpoint: Checkpoint) -> EncoderModel:
        first_only = reads_first_only(checkpoint)
        tensors = _tensors_of(checkpoint)
        try:
            return TorchEncoder(encoder, tensors, first_only=first_only, device=gpu, dtype=dtype)
        except torch.OutOfMemoryError as error:
            raise ModelError(f"Too little memory on {gpu.name} for {checkpoint.name}.") from error

    return Started(EncoderRunner(setup.checkpoint, info, load), needs)


def _tensors_of(checkpoint: Checkpoint) -> Tensors:
    return encoder_tensors(checkpoint.name, fetch_weights(checkpoint))


def _encoder_info(setup: RankSetup, dtype: str, numerics: Numerics, num_tokens: int) -> RunnerInfo:
    """Describes a runner that has no cache groups, and so never takes a block.

    Placement counts a worker's room in blocks. So it is given an empty one for each text that it
    can run at once.
    """
    options = setup.options
    max_len = setup.max_model_len
    return RunnerInfo(
        spec=setup.agreed_spec(dtype, "none", max_len, CacheGroups.of(), numerics),
        vocab_size=setup.checkpoint.config.vocab_size,
        num_blocks=options.max_num_seqs,
        block_bytes=1,
        # A text is never cut, so a step must have room for the longest.
        max_num_batched_tokens=max(options.max_num_batched_tokens or num_tokens, max_len),
        description="",
    )


def _encoder_needs(
    setup: RankSetup, encoder: Encoder, info: RunnerInfo, item_bytes: int
) -> MemoryNeeds:
    tensors = fetch_weights(setup.checkpoint).values()
    token_items = 12 * encoder.hidden_size + 2 * encoder.intermediate_size  # at most
    return MemoryNeeds(
        weight_bytes=item_bytes * sum(math.prod(tensor.shape) for tensor in tensors),
        working_bytes=item_bytes * token_items * info.max_num_batched_tokens,
        host_cache_bytes=0,
        block_bytes=info.block_bytes,
        block_size=info.spec.block_size,
        max_model_len=setup.max_model_len,
        num_blocks=None,
        groups=info.spec.groups,
    )

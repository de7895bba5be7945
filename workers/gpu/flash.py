"""flash-attn-4 and flash-attn 2 over the paged pool, for long chunks of prompts."""

import abc
import importlib.metadata
import itertools
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.arrays import BlockIds, Ints
from warmfleet.core.jit import cache_root
from warmfleet.workers.gpu.inputs import MAX_SHARING_QUERY_LEN
from warmfleet.workers.runner.device import Device
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.runner.torch_model import TorchModel

MIN_CHUNK_TOKENS = 2 * MAX_SHARING_QUERY_LEN
MIN_TOKENS = 1024  # It does not split keys, so fewer queries would leave the GPU idle.
_MAX_CHUNKS = 256  # For more, flash-attn-4 compiles another kernel.

# Takes a layer's queries, keys and values, the output to write its rows of, and the scores' scale.
FlashCall: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor, float], None]


def long_chunks(plan: StepPlan) -> range:
    """The run of sequences with long chunks that has the most tokens, if it has enough."""
    best, most, first = range(0), MIN_TOKENS - 1, 0
    for is_long, run in itertools.groupby(
        (np.diff(plan.query_starts) >= MIN_CHUNK_TOKENS).tolist()
    ):
        count = len(list(run))
        stop = first + min(count, _MAX_CHUNKS)
        if is_long and (num_tokens := plan.query_starts[stop] - plan.query_starts[first]) > most:
            best, most = range(first, stop), num_tokens
        first += count
    return best


def model_refusal(model: TorchModel) -> str | None:
    """It is given only layers of full attention, and only if it computes them as we call it."""
    full = [layer for layer in model.attention_layers if not layer.shape.window]
    if not full:
        return "every layer has a window"
    if any(layer.sinks is not None or layer.shape.soft_cap for layer in full):
        return "the model's attention has sinks or a soft cap"
    if model.kv_dtype != model.dtype:
        return "the pool is in FP8"
    if model.config.delta_nets:  # It multiplies the unused end of a block by 0.
        return "a block may have held a recurrent state, whose bits need not be finite as keys"
    return None


class FlashLibrary(abc.ABC):
    name: str
    _distribution: str
    _module: str
    _varlen: Callable[..., Any]

    def __init__(self, max_query_len: int, max_key_len: int) -> None:
        self._bounds = {"max_seqlen_q": max_query_len, "max_seqlen_k": max_key_len}

    def load(self, head_size: int, block_size: int, dtype: torch.dtype, major: int) -> str | None:
        """Imports the library, or says why it is of no use on this major compute capability."""
        # The two share one package, and flash-attn 2 ships an early `cute` in it, so that an
        # import alone does not tell which is installed.
        if not any(importlib.metadata.distributions(name=self._distribution)):
            return "it is not installed"
        if dtype not in (torch.float16, torch.bfloat16):
            return "it needs --dtype bfloat16 or float16"
        if refusal := self._refusal(head_size, block_size, major):
            return refusal
        os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
        os.environ.setdefault(
            "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", str(cache_root() / "flash-attn")
        )
        try:
            self._varlen = importlib.import_module(self._module).flash_attn_varlen_func
        except Exception as error:  # A build for another torch or CUDA fails in many ways.
            return f"it fails to import ({type(error).__name__}: {error})"
        return None

    def prepare(self, plan: StepPlan, chunks: range, device: Device) -> FlashCall:
        starts = plan.query_starts[chunks.start : chunks.stop + 1]
        rows, chosen = slice(starts[0], starts[-1]), slice(chunks.start, chunks.stop)
        arguments = self._arguments(
            starts - starts[0], plan.context_lens[chosen], plan.block_tables[chosen], device
        )

        def attend(
            queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, scale: float
        ) -> None:
            found = self._varlen(
                queries[rows], keys, values, softmax_scale=scale, causal=True, **arguments
            )
            out[rows] = found[0] if isinstance(found, tuple) else found

        return attend

    @abc.abstractmethod
    def _refusal(self, head_size: int, block_size: int, major: int) -> str | None: ...

    @abc.abstractmethod
    def _arguments(
        self, starts: Ints, key_lens: Ints, tables: BlockIds, device: Device
    ) -> dict[str, Any]: ...


class FlashAttention4(FlashLibrary):
    name = _distribution = "flash-attn-4"
    _module = "flash_attn.cute"

    def _refusal(self, head_size: int, block_size: int, major: int) -> str | None:
        if major > 12:
            return "it does not know this GPU"
        largest = 128 if major in (10, 11) else 256
        if head_size % 16 or (head_size > largest and head_size != 256):
            return f"it does not take heads of size {head_size} with small blocks"
        return None

    def _arguments(
        self, starts: Ints, key_lens: Ints, tables: BlockIds, device: Device
    ) -> dict[str, Any]:
        # It picks its tiling by the bounds. With the same ones for every step, it compiles once.
        names = ("cu_seqlens_q", "seqused_k", "page_table")
        return dict(
            zip(names, device.upload(starts, key_lens, tables), strict=True), **self._bounds
        )


class FlashAttention2(FlashLibrary):
    name, _distribution, _module = "flash-attn 2", "flash-attn", "flash_attn"

    def _refusal(self, head_size: int, block_size: int, major: int) -> str | None:
        if block_size % 256:
            return "it needs a --block-size that is a multiple of 256"
        if head_size % 8 or head_size > 256:
            return f"it does not take heads of size {head_size}"
        return None

    def _arguments(
        self, starts: Ints, key_lens: Ints, tables: BlockIds, device: Device
    ) -> dict[str, Any]:
        names, key_starts = (
            ("cu_seqlens_q", "cu_seqlens_k", "block_table"),
            np.cumsum([0, *key_lens], dtype=np.int32),
        )
        bounds = {"max_seqlen_q": int(np.diff(starts).max()), "max_seqlen_k": int(key_lens.max())}
        return dict(zip(names, device.upload(starts, key_starts, tables), strict=True), **bounds)

"""flash-attn-4 and flash-attn 2, behind one call over the paged pool.

`flash_calls` decides what of a step they get.
"""

import abc
import importlib.metadata
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warmfleet.core.jit import cache_root
from warmfleet.workers.torch.model import TorchModel


class Sequences(NamedTuple):
    """The sequences of one call, on the device. Some may have no queries."""

    query_starts: Tensor  # [sequences + 1]
    key_starts: Tensor  # [sequences + 1]: the running sum of `key_lens`
    key_lens: Tensor  # [sequences]
    block_tables: Tensor  # [sequences, width]
    max_query_len: int


def model_refusal(model: TorchModel) -> str | None:
    """It is given only layers of full attention, and only if it computes them as we call it."""
    full = [layer for layer in model.attention_layers if not layer.shape.window]
    if not full:
        return "every layer has a window"
    if any(layer.sinks is not None or layer.shape.soft_cap for layer in full):
        return "the model's attention has sinks or a soft cap"
    if any(layer.latent or layer.shape.first_key for layer in full):
        return "the model's attention is latent, or skips its first keys"
    if model.kv_dtype != model.dtype:
        return "the pool is in FP8"
    if model.config.recurrents:  # It multiplies the unused end of a block by 0.
        return "a block may have held a recurrent state, whose bits need not be finite as keys"
    return None


class FlashLibrary(abc.ABC):
    name: str
    _distribution: str
    _module: str
    _varlen: Callable[..., Any]

    def __init__(self, max_query_len: int, max_key_len: int) -> None:
        self._max_query_len = max_query_len
        self._max_key_len = max_key_len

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

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        sequences: Sequences,
        scale: float,
        is_causal: bool,
    ) -> tuple[Tensor, Tensor]:
        """Returns the result, and the natural log of each row's sum of weights, [heads, rows].

        Rows that belong to no sequence are left unwritten in both.
        """
        found = self._varlen(
            queries,
            keys,
            values,
            cu_seqlens_q=sequences.query_starts,
            max_seqlen_k=self._max_key_len,
            softmax_scale=scale,
            causal=is_causal,
            **self._arguments(sequences),
        )
        return found[0], found[1]

    @abc.abstractmethod
    def _refusal(self, head_size: int, block_size: int, major: int) -> str | None: ...

    @abc.abstractmethod
    def _arguments(self, sequences: Sequences) -> dict[str, Any]:
        """Returns the arguments that the two libraries name differently."""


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

    def _arguments(self, sequences: Sequences) -> dict[str, Any]:
        return {
            "seqused_k": sequences.key_lens,
            "page_table": sequences.block_tables,
            # It picks its tiling by the bounds. With the same for every step, it compiles once.
            "max_seqlen_q": self._max_query_len,
            "return_lse": True,
        }


class FlashAttention2(FlashLibrary):
    name, _distribution, _module = "flash-attn 2", "flash-attn", "flash_attn"

    def _refusal(self, head_size: int, block_size: int, major: int) -> str | None:
        if block_size % 256:
            return "it needs a --block-size that is a multiple of 256"
        if head_size % 8 or head_size > 256:
            return f"it does not take heads of size {head_size}"
        return None

    def _arguments(self, sequences: Sequences) -> dict[str, Any]:
        return {
            "cu_seqlens_k": sequences.key_starts,
            "block_table": sequences.block_tables,
            "max_seqlen_q": sequences.max_query_len,
            "return_attn_probs": True,
        }

"""flash-attn-4 and flash-attn 2 over the paged pool. Each is an optional extra."""

import importlib.metadata
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warmfleet.workers.attention.base import AttentionShape, Batch


class _Flash:
    capturable = True
    _distribution: str
    _module: str
    _varlen: Callable[..., Any]

    def _load(self, shape: AttentionShape, capability: tuple[int, int] | None) -> str | None:
        """Imports the library, or says why it is of no use."""
        if capability is None or capability < (8, 0):
            return "it needs a GPU of compute capability 8.0 or more"
        if shape.dtype not in (torch.float16, torch.bfloat16):
            return "it needs --dtype bfloat16 or float16"
        # The two share one package, and flash-attn 2 ships an early `cute` in it, so that an
        # import alone does not tell which is installed.
        if not any(importlib.metadata.distributions(name=self._distribution)):
            return "it is not installed"
        try:
            self._varlen = importlib.import_module(self._module).flash_attn_varlen_func
        except Exception as error:  # A build for another torch or CUDA fails in many ways.
            return f"it fails to import ({type(error).__name__}: {error})"
        return None


class FlashAttention4(_Flash):
    name = "flash-attn-4"
    default_block_size = 16
    _distribution = "flash-attn-4"
    _module = "flash_attn.cute"

    def refusal(self, shape: AttentionShape, capability: tuple[int, int] | None) -> str | None:
        major = capability[0] if capability else 0
        if major > 12:
            return "it does not know this GPU"
        largest = 128 if major in (10, 11) else 256
        if shape.head_size % 16 or (shape.head_size > largest and shape.head_size != 256):
            return f"it does not take heads of size {shape.head_size} with small blocks"
        return self._load(shape, capability)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
        num_splits = 0 if batch.max_query_len == 1 else 1  # 0 lets it split long keys over cores
        return self._call(queries, keys, values, batch, causal=True, num_splits=num_splits)[0]

    def attend_part(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, causal: bool
    ) -> tuple[Tensor, Tensor]:
        out, lse = self._call(queries, keys, values, batch, causal=causal, return_lse=True)
        return out, lse.T

    def _call(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, **flags: int
    ) -> tuple[Tensor, Tensor]:
        out, lse = self._varlen(
            queries,
            keys,
            values,
            cu_seqlens_q=batch.query_starts,
            seqused_k=batch.key_lens,
            page_table=batch.block_tables,
            max_seqlen_q=batch.max_query_len,
            max_seqlen_k=batch.max_key_len,
            **flags,
        )
        return out, lse


class FlashAttention2(_Flash):
    name = "flash-attn 2"
    default_block_size = 256
    _distribution = "flash-attn"
    _module = "flash_attn"

    def refusal(self, shape: AttentionShape, capability: tuple[int, int] | None) -> str | None:
        if shape.block_size % 256:
            return "it needs a --block-size that is a multiple of 256"
        if shape.head_size % 8 or shape.head_size > 256:
            return f"it does not take heads of size {shape.head_size}"
        return self._load(shape, capability)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
        out: Tensor = self._varlen(
            queries, keys, values, **self._lengths(batch, batch.max_query_len), causal=True
        )
        return out

    def attend_part(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, causal: bool
    ) -> tuple[Tensor, Tensor]:
        # With a bound of 1 the library regroups the heads, and the order of its log-sum-exp then
        # depends on whether it splits the keys.
        lengths = self._lengths(batch, max(2, batch.max_query_len))
        out, lse, _ = self._varlen(
            queries, keys, values, **lengths, causal=causal, return_attn_probs=True
        )
        return out, lse.T

    @staticmethod
    def _lengths(batch: Batch, max_query_len: int) -> dict[str, Tensor | int]:
        return {
            "cu_seqlens_q": batch.query_starts,
            "cu_seqlens_k": batch.key_starts,
            "block_table": batch.block_tables,
            "max_seqlen_q": max_query_len,
            "max_seqlen_k": batch.max_key_len,
        }

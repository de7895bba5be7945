"""What an attention back end is given, and what it must do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmfleet.core.arrays import BlockIds, Ints

# Gives an array's twin on the device. Its values may arrive later, with the rest of the step's.
Put: TypeAlias = Callable[[NDArray[Any]], Tensor]


@dataclass(frozen=True, slots=True)
class AttentionShape:
    num_heads: int
    num_kv_heads: int
    head_size: int
    block_size: int
    dtype: torch.dtype


@dataclass(frozen=True, slots=True)
class Batch:
    """The sequences of one variable-length call. Each has a query and a key at least."""

    query_starts: Tensor  # int32 [sequences + 1]
    key_starts: Tensor  # int32 [sequences + 1]: the running sum of `key_lens`
    key_lens: Tensor  # int32 [sequences]
    block_tables: Tensor  # int32 [sequences, width]
    max_query_len: int  # bounds, which need not be tight
    max_key_len: int
    host_query_starts: Ints  # A back end that reads these cannot be part of a CUDA graph.
    host_key_lens: Ints

    @classmethod
    def of(cls, query_starts: Ints, key_lens: Ints, block_tables: BlockIds, put: Put) -> "Batch":
        key_starts = np.zeros(len(key_lens) + 1, np.int32)
        np.cumsum(key_lens, out=key_starts[1:])
        return cls(
            query_starts=put(query_starts),
            key_starts=put(key_starts),
            key_lens=put(key_lens),
            block_tables=put(block_tables),
            max_query_len=int(np.diff(query_starts).max()),
            max_key_len=int(key_lens.max()),
            host_query_starts=query_starts,
            host_key_lens=key_lens,
        )


class AttentionBackend(Protocol):
    """Queries are [tokens, heads, size]; keys and values [blocks, block size, kv heads, size].

    A causal mask is aligned to the end: a sequence's last query sees all its keys.
    """

    name: str
    default_block_size: int
    capturable: bool  # in a CUDA graph

    def refusal(self, shape: AttentionShape, capability: tuple[int, int] | None) -> str | None:
        """Why it cannot run this shape on a GPU of this compute capability, if it cannot."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
        """Causal attention."""

    def attend_part(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """Also returns the scores' log-sum-exp, float32 [tokens, heads], to merge parts by."""

"""Attention in plain torch, for any device: gathers the blocks, in tiles of bounded size."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.workers.attention.base import AttentionShape, Batch


class PlainAttention:
    name = "plain torch"
    default_block_size = 16
    capturable = False

    def __init__(self, tile_elements: int = 1 << 26) -> None:
        self._tile_elements = tile_elements

    def refusal(self, shape: AttentionShape, capability: tuple[int, int] | None) -> str | None:
        return None

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
        return self._run(queries, keys, values, batch, True, None)

    def attend_part(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, causal: bool
    ) -> tuple[Tensor, Tensor]:
        lse = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        return self._run(queries, keys, values, batch, causal, lse), lse

    def _run(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: Batch,
        causal: bool,
        lse: Tensor | None,
    ) -> Tensor:
        _, block_size, kv_heads, size = keys.shape
        heads, device = queries.shape[1], queries.device
        out = queries.new_empty(queries.shape)
        for first, stop, query_len, key_len in self._tiles(batch, heads, 2 * kv_heads * size):
            tables = batch.block_tables[first:stop, : -(-key_len // block_size)]
            k, v = (
                pool[tables].flatten(1, 2)[:, :key_len].transpose(1, 2) for pool in (keys, values)
            )
            rows = slice(batch.host_query_starts[first], batch.host_query_starts[stop])
            tile = (stop - first, query_len, kv_heads, heads // kv_heads)
            step = max(1, self._tile_elements // ((stop - first) * heads * key_len))
            for start in range(0, query_len, step):
                part = slice(start, min(start + step, query_len))
                hidden_keys = query_len - 1 - torch.arange(part.start, part.stop, device=device)
                limits = batch.key_lens[first:stop, None] - hidden_keys * causal
                visible = torch.arange(key_len, device=device) < limits[:, :, None]
                q = queries[rows].view(*tile, size)[:, part]
                result, sums = _attend_tile(q, k, v, visible, lse is not None)
                out[rows].view(*tile, size)[:, part] = result
                if lse is not None and sums is not None:
                    lse[rows].view(tile)[:, part] = sums
        return out

    def _tiles(
        self, batch: Batch, heads: int, kv_width: int
    ) -> Iterator[tuple[int, int, int, int]]:
        """Runs of sequences with one query length: first, stop, query length, longest context."""
        query_lens = np.diff(batch.host_query_starts).tolist()
        first, longest = 0, 0
        for index, key_len in enumerate(batch.host_key_lens.tolist()):
            query_len = query_lens[first]
            cost = (index + 1 - first) * max(longest, key_len) * max(heads * query_len, kv_width)
            if index > first and (query_lens[index] != query_len or cost > self._tile_elements):
                yield first, index, query_len, longest
                first, longest = index, 0
            longest = max(longest, key_len)
        yield first, len(query_lens), query_lens[first], longest


def _attend_tile(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """q: [n, queries, kv heads, group, size]. k, v: [n, kv heads, keys, size]."""
    # The heads of a group count as more queries, so that no key is repeated for them.
    rows = (q.shape[1], q.shape[3])
    q = q.transpose(1, 2).flatten(2, 3)
    visible = visible.repeat_interleave(rows[1], dim=1)[:, None]
    if not with_lse:
        out = functional.scaled_dot_product_attention(q, k, v, visible)
        return out.unflatten(2, rows).transpose(1, 2), None
    scores = (q.float() * q.shape[-1] ** -0.5) @ k.float().mT
    lse = scores.masked_fill_(~visible, -torch.inf).logsumexp(-1)
    out = scores.sub_(lse[..., None]).exp_() @ v.float()
    return out.unflatten(2, rows).transpose(1, 2), lse.unflatten(2, rows).transpose(1, 2)

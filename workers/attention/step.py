"""One step's attention: each shared prefix once for its group, merged by log-sum-exp."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.arrays import BlockIds, Ints
from warmfleet.workers.attention.base import AttentionBackend, Batch, Put
from warmfleet.workers.runner.prefix_groups import PrefixGroup


@dataclass(frozen=True, slots=True)
class SharedPrefixes:
    batch: Batch  # one sequence for each group: all its members' queries, against the prefix
    rows: Tensor  # where those queries are among the step's tokens


@dataclass(frozen=True, slots=True)
class StepAttention:
    backend: AttentionBackend
    own: Batch  # each sequence against its keys after any shared prefix
    shared: SharedPrefixes | None = None

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.shared is None:
            return self.backend.attend(queries, keys, values, self.own)
        rows = self.shared.rows
        out, lse = self.backend.attend_part(queries, keys, values, self.own, causal=True)
        prefix, prefix_lse = self.backend.attend_part(
            queries[rows], keys, values, self.shared.batch, causal=False
        )
        weight = torch.sigmoid(prefix_lse - lse[rows])[..., None]
        out[rows] = torch.lerp(out[rows].float(), prefix.float(), weight).to(out.dtype)
        return out


def plan_attention(
    backend: AttentionBackend,
    query_starts: Ints,
    context_lens: Ints,
    block_tables: BlockIds,
    block_size: int,
    groups: Sequence[PrefixGroup],
    put: Put,
) -> StepAttention:
    tables = block_tables[:, : -(-int(context_lens.max()) // block_size)]
    if not groups:
        return StepAttention(backend, Batch.of(query_starts, context_lens, tables, put))

    query_lens = np.diff(query_starts)
    own_tables, own_lens = tables.copy(), context_lens.copy()
    for group in groups:
        own_tables[group.sequences, : -group.num_blocks] = tables[
            group.sequences, group.num_blocks :
        ]
        own_lens[group.sequences] -= group.num_blocks * block_size

    members = np.concatenate([group.sequences for group in groups])
    counts = query_lens[members]
    rows = np.repeat(query_starts[members + 1] - np.cumsum(counts), counts) + np.arange(
        counts.sum()
    )
    sizes = [query_lens[group.sequences].sum() for group in groups]
    prefixes = Batch.of(
        np.cumsum([0, *sizes], dtype=np.int32),
        np.array([group.num_blocks * block_size for group in groups], np.int32),
        tables[[group.sequences[0] for group in groups]],
        put,
    )
    own = Batch.of(query_starts, own_lens, own_tables, put)
    return StepAttention(backend, own, SharedPrefixes(prefixes, put(rows)))

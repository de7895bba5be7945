"""Compares a back end with attention written out in float32."""

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.arrays import BlockIds, Ints
from warmfleet.workers.attention.base import AttentionBackend, AttentionShape
from warmfleet.workers.attention.step import plan_attention
from warmfleet.workers.runner.prefix_groups import PrefixGroup

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def reference_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_starts: Ints,
    context_lens: Ints,
    block_tables: BlockIds,
) -> Tensor:
    outs = []
    group = queries.shape[1] // keys.shape[2]
    for index, length in enumerate(context_lens.tolist()):
        q = queries[query_starts[index] : query_starts[index + 1]].float()
        k, v = (
            pool[block_tables[index].tolist()].flatten(0, 1)[:length].repeat_interleave(group, 1)
            for pool in (keys, values)
        )
        scores = torch.einsum("qhd,khd->hqk", q, k.float()) * q.shape[-1] ** -0.5
        future = torch.ones_like(scores[0], dtype=torch.bool).triu(length - len(q) + 1)
        weights = scores.masked_fill(future, -torch.inf).softmax(-1)
        outs.append(torch.einsum("hqk,khd->qhd", weights, v.float()))
    return torch.cat(outs)


@torch.inference_mode()
def attention_error(
    backend: AttentionBackend, shape: AttentionShape, device: torch.device
) -> float:
    """The largest error over decoding and mixed steps, with and without shared prefixes.

    Values are about 1 in size. NaN means that an output was NaN.
    """
    size = shape.block_size
    shared = -(-64 // size)
    own_lens = np.array([1, size, 3, 2 * size + 1, 150, 40, 7], np.int32)
    groups = [PrefixGroup(np.array(members, np.int32), shared) for members in ([0, 2, 4], [1, 5])]
    width = shared + -(-int(own_lens.max()) // size)
    tables = np.random.default_rng(0).permutation(len(own_lens) * width).astype(np.int32)
    tables = tables.reshape(-1, width)
    context_lens = own_lens.copy()
    for group in groups:
        tables[group.sequences, :shared] = tables[group.sequences[0], :shared]
        context_lens[group.sequences] += shared * size

    generator = torch.Generator().manual_seed(0)

    def random(*dimensions: int) -> Tensor:
        return torch.randn(*dimensions, shape.head_size, generator=generator).to(
            device, shape.dtype
        )

    keys, values = random(2, tables.size, size, shape.num_kv_heads)
    errors = []
    for query_lens in ([1] * len(own_lens), [1, 1, 3, 2, 140, 17, 7]):
        starts = np.cumsum([0, *query_lens], dtype=np.int32)
        # As in the model, the queries are a slice of something wider.
        queries = random(sum(query_lens), shape.num_heads + 1)[:, :-1]
        step = (starts, context_lens, tables)
        expected = reference_attention(queries, keys, values, *step)
        for used in ([], groups):
            attention = plan_attention(
                backend, *step, size, used, lambda array: torch.tensor(array, device=device)
            )
            errors.append((attention(queries, keys, values) - expected).abs().max())
    return torch.stack(errors).max().item()

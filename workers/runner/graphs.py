"""CUDA graphs for steps in which every sequence decodes one token."""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmfleet.core.arrays import BlockIds, Ints, Longs, Tokens
from warmfleet.workers.attention.base import AttentionBackend, Batch, Put
from warmfleet.workers.attention.step import StepAttention
from warmfleet.workers.models.llama import Llama, ModelInputs
from warmfleet.workers.runner.device import Gpu
from warmfleet.workers.runner.plan import StepPlan

_MAX_SIZE = 512


def graph_sizes(max_num_seqs: int) -> list[int]:
    largest = min(max_num_seqs, _MAX_SIZE)
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, largest, 32)]
    return [size for size in sizes if size < largest] + [largest]


class DecodeGraphs:
    """A graph for each of a few batch sizes. A step is padded up to the next one.

    A padding row is a sequence of one token in the pool's last block, which no plan names.
    """

    def __init__(
        self,
        gpu: Gpu,
        model: Llama,
        backend: AttentionBackend,
        pool: Tensor,
        max_num_seqs: int,
        max_model_len: int,
    ) -> None:
        self.sizes = graph_sizes(max_num_seqs)
        self._spare_block, self._block_size = pool.shape[2] - 1, pool.shape[3]
        largest, width = self.sizes[-1], -(-max_model_len // self._block_size)
        empty = np.zeros(0, np.int32)
        arrays = self._padded(
            largest, empty, empty, np.zeros(0, np.int64), empty, np.zeros((0, width), np.int32)
        )
        # Every graph reads the first rows of these, and writes the first rows of `_hidden`.
        self._inputs = [torch.from_numpy(array).to(gpu.where) for array in arrays]
        self._query_starts = torch.arange(largest + 1, dtype=torch.int32, device=gpu.where)
        self._hidden = pool.new_zeros((largest, model.config.hidden_size))
        self._replays: dict[int, Callable[[], None]] = {}
        for size in reversed(self.sizes):  # The smaller ones fit in the memory of the first.
            inputs = self._static_inputs(size, backend, max_model_len)

            def work(inputs: ModelInputs = inputs, size: int = size) -> None:
                self._hidden[:size].copy_(model.forward(inputs, pool))

            self._replays[size] = gpu.capture(work)

    def fits(self, plan: StepPlan) -> bool:
        return len(plan.token_ids) == len(plan.context_lens) <= self.sizes[-1]

    def stage(self, plan: StepPlan, put: Put) -> Callable[[Tensor], Tensor]:
        """Returns what runs the step, once its inputs have arrived, for some rows' hidden state."""
        size = self.sizes[bisect.bisect_left(self.sizes, len(plan.token_ids))]
        tables = plan.block_tables[:, : -(-int(plan.context_lens.max()) // self._block_size)]
        arrays = self._padded(
            size, plan.token_ids, plan.positions, plan.kv_slots, plan.context_lens, tables
        )
        staged = [put(array) for array in arrays]

        def run(rows: Tensor) -> Tensor:
            for static, new in zip(self._inputs, staged, strict=True):
                static[tuple(map(slice, new.shape))].copy_(new)
            self._replays[size]()
            return self._hidden[rows]

        return run

    def _padded(
        self,
        size: int,
        token_ids: Tokens,
        positions: Ints,
        kv_slots: Longs,
        key_lens: Ints,
        tables: BlockIds,
    ) -> list[Ints | Longs]:
        fills = (0, 0, self._spare_block * self._block_size, 1, self._spare_block)
        arrays: list[Ints | Longs] = [token_ids, positions, kv_slots, key_lens, tables]
        padded: list[NDArray[Any]] = []
        for array, fill in zip(arrays, fills, strict=True):
            padded.append(np.full((size, *array.shape[1:]), fill, array.dtype))
            padded[-1][: len(array)] = array
        key_starts = np.zeros(size + 1, np.int32)
        np.cumsum(padded[3], out=key_starts[1:])
        return [*padded, key_starts]

    def _static_inputs(self, size: int, backend: AttentionBackend, max_len: int) -> ModelInputs:
        token_ids, positions, kv_slots, key_lens, tables = (t[:size] for t in self._inputs[:-1])
        unknown = np.zeros(0, np.int32)
        batch = Batch(
            query_starts=self._query_starts[: size + 1],
            key_starts=self._inputs[-1][: size + 1],
            key_lens=key_lens,
            block_tables=tables,
            max_query_len=1,
            max_key_len=max_len,
            host_query_starts=unknown,
            host_key_lens=unknown,
        )
        return ModelInputs(token_ids, positions, kv_slots, StepAttention(backend, batch))

"""Joins the CPU's kernels to the workers that share a model's experts."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.arrays import Floats, Longs
from warmfleet.models.builder import Mixture
from warmfleet.models.shard import ExpertPeers, OwnExperts
from warmfleet.workers.cpu.bfloat16 import Input
from warmfleet.workers.cpu.linear import ExpertRows, block_rows
from warmfleet.workers.cpu.products import Products
from warmfleet.workers.cpu.program import Stage, Threads


class CpuSpreadExperts:
    """Builds a program for this worker's experts of each layer, which any worker's rows go through.

    Those programs have buffers of their own, since they also run in the middle of a step.
    """

    def __init__(
        self, peers: ExpertPeers, threads: Threads, new_products: Callable[[Longs], Products]
    ) -> None:
        """`new_products` makes a `Products` for the row count that it is given."""
        torch.set_num_threads(1)  # It only copies rows, and must not take the kernels' cores.
        self._peers = peers
        self._threads = threads
        self._products = new_products(np.zeros(1, np.int64))

    def stage(self, mixture: Mixture[Input], x: Floats, groups: ExpertRows, out: Floats) -> Stage:
        """Returns the stage that fills `out` with a result for each of the grouped rows of `x`."""
        count = len(mixture.experts)
        width = mixture.experts[0].down.matrix.shape[0]
        run_all = self._peers.add_layer(self._own_experts(mixture, max_rows=len(out)))
        sources = groups.sources
        assert sources is not None

        def exchange_rows() -> None:
            experts, _, sizes = groups.blocks[: groups.num_blocks[0]].T
            counts = np.bincount(experts, sizes, count).astype(np.int64)
            if not counts.any():  # A prediction head that only stores its keys needs no round.
                return
            rows = x[sources[: counts.sum()], :width]
            out[: len(rows), :width] = run_all(torch.from_numpy(rows), counts).numpy()

        return exchange_rows

    def _own_experts(self, mixture: Mixture[Input], max_rows: int) -> OwnExperts:
        """Packs this worker's experts, and builds the program that runs them."""
        products = self._products
        shard = self._peers.shard
        own = [mixture.experts[index] for index in shard.part(len(mixture.experts))]
        width, inner_size = own[0].down.matrix.shape
        max_rows += shard.size
        task_rows = block_rows(max(width, inner_size))
        blocks = np.zeros((len(own) + max_rows // task_rows, 3), np.int32)
        groups = ExpertRows(np.zeros(1, np.int64), blocks)
        x = products.buffer("received", width, max_rows)
        results = products.run_experts(own, x, groups, max_rows)
        program = self._threads.program(products.take_stages())

        def run(rows: Tensor, counts: Longs) -> Tensor:
            products.rows[0] = len(rows)
            x.floats[: len(rows), :width] = rows.numpy()
            _fill_blocks(groups, counts, task_rows)
            program()
            return torch.from_numpy(results[: len(rows), :width])

        return OwnExperts(len(mixture.experts), mixture.routing.per_token, run)


def _fill_blocks(groups: ExpertRows, counts: Longs, task_rows: int) -> None:
    """Cuts each expert's `counts` rows into blocks of at most `task_rows`."""
    blocks = []
    start = 0
    for expert, stop in enumerate(counts.cumsum().tolist()):
        for first in range(start, stop, task_rows):
            blocks.append((expert, first, min(task_rows, stop - first)))
        start = stop
    groups.blocks[: len(blocks)] = blocks
    groups.num_blocks[0] = len(blocks)

"""Joins a torch device to the workers that share a model's experts."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from warmfleet.core.arrays import Longs
from warmfleet.models.shard import ExpertPeers, OwnExperts
from warmfleet.workers.torch.ops import ExpertsKernels, ExpertsLayer


class TorchSpreadExperts:
    """Runs this worker's experts for any worker's rows, with the kernels of its latest step."""

    _kernels: ExpertsKernels

    def __init__(self, peers: ExpertPeers) -> None:
        self.shard = peers.shard
        self._peers = peers

    def spread(self, own: ExpertsLayer, count: int) -> ExpertsLayer:
        """Takes a layer that has only this worker's part of `count` experts, and joins it up."""

        def run_own(rows: Tensor, counts: Longs) -> Tensor:
            return self._kernels(own, rows, counts.tolist())

        run_all = self._peers.add_layer(OwnExperts(count, own.per_token, run_own))

        def run_everywhere(kernels: ExpertsKernels, rows: Tensor, counts: list[int]) -> Tensor:
            self._kernels = kernels
            results: Tensor = run_all(rows, np.array(counts, np.int64))
            return results

        return replace(own, run_everywhere=run_everywhere)

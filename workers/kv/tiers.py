"""One rank's host memory for KV blocks, and copies between it, the device and the caller."""

from collections.abc import Sequence

import numpy as np

from warmfleet.cache.events import DEVICE
from warmfleet.core.arrays import BlockIds, Bytes, Ints
from warmfleet.core.errors import ConfigError
from warmfleet.workers.runner.base import Runner
from warmfleet.workers.runner.machine import host_memory

_GIB = 2**30


class BlockStore:
    """Every call blocks, and may come from any thread. The engine keeps them off each other."""

    def __init__(
        self, runner: Runner, host_cache_gb: float = 0.0, tensor_parallel_size: int = 1
    ) -> None:
        """`host_cache_gb` is for the whole worker; this rank takes its share."""
        self.runner = runner
        self.block_bytes = runner.info.block_bytes
        num_bytes = int(host_cache_gb * _GIB) // tensor_parallel_size
        self.num_host_slots = min(num_bytes // self.block_bytes, 2**31 - 1)
        if host_cache_gb:
            self._check_size(host_cache_gb, num_bytes * tensor_parallel_size)
        self._host: Bytes = np.empty((0, self.block_bytes), np.uint8)
        if self.num_host_slots:
            self._host = runner.blocks.allocate(self.num_host_slots)

    def offload(self, block_ids: BlockIds, slots: Ints) -> None:
        self.runner.blocks.read(block_ids, self._host, slots)

    def restore(self, slots: Ints, block_ids: BlockIds) -> None:
        self.runner.blocks.write(block_ids, self._host, slots)

    def read(self, tiers: Bytes, places: Ints, out: Bytes | None = None) -> Bytes:
        """[blocks, block_bytes], from a lease or a slice of one."""
        data = np.empty((len(places), self.block_bytes), np.uint8) if out is None else out
        if len(rows := np.flatnonzero(tiers == DEVICE).astype(np.int32)):
            self.runner.blocks.read(places[rows], data, rows)
        for row in np.flatnonzero(tiers != DEVICE).tolist():
            data[row] = self._host[places[row]]
        return data

    def write(self, block_ids: BlockIds, data: Bytes) -> None:
        rows = np.arange(len(block_ids), dtype=np.int32)
        self.runner.blocks.write(block_ids, data.reshape(len(rows), self.block_bytes), rows)

    def holds(self, tiers: Bytes, places: Ints) -> bool:
        """Whether there are such places."""
        sizes = np.where(tiers == DEVICE, self.runner.info.num_blocks, self.num_host_slots)
        return bool(((places >= 0) & (places < sizes)).all())

    def views(self, tiers: Sequence[int], places: Sequence[int]) -> list[Bytes] | None:
        """The blocks' own memory in their order, or None if some are not in host memory.

        Plain Python: between two large copies no code is in the CPU's cache, and NumPy has much.
        """
        pool = self.runner.blocks.in_host
        runs: list[tuple[Bytes, int, int]] = []
        for tier, place in zip(tiers, places, strict=True):
            if (memory := pool if tier == DEVICE else self._host) is None:
                return None
            goes_on = runs and runs[-1][0] is memory and runs[-1][2] == place
            runs.append((memory, runs.pop()[1] if goes_on else place, place + 1))
        return [memory[start:stop] for memory, start, stop in runs]

    def _check_size(self, host_cache_gb: float, num_bytes: int) -> None:
        if not self.num_host_slots:
            raise ConfigError(f"Option host_cache_gb: {host_cache_gb:g} GiB holds no KV block.")
        if num_bytes > (available := host_memory().available):
            raise ConfigError(
                f"Option host_cache_gb: {host_cache_gb:g} GiB is more than the "
                f"{available / _GIB:.1f} GiB of memory that this node has available."
            )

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
    """Holds one rank's host blocks, and copies bytes in and out of its pool.

    Every call blocks, and may come from any thread. The engine sees to it that no two of them
    conflict over a block.
    """

    def __init__(
        self, runner: Runner, host_cache_gb: float = 0.0, tensor_parallel_size: int = 1
    ) -> None:
        """`host_cache_gb` is for the whole worker; this rank takes its share."""
        self.runner = runner
        self.block_bytes = runner.info.block_bytes
        num_bytes = int(host_cache_gb * _GIB) // tensor_parallel_size
        self.num_host_blocks = min(num_bytes // self.block_bytes, 2**31 - 1)
        if host_cache_gb:
            self._check_size(host_cache_gb, num_bytes * tensor_parallel_size)
        self._host: Bytes = np.empty((0, self.block_bytes), np.uint8)
        if self.num_host_blocks:
            self._host = runner.blocks.allocate(self.num_host_blocks)

    def offload(self, block_ids: BlockIds, host_blocks: Ints) -> None:
        """Copies blocks from the device to host memory."""
        self.runner.blocks.read(block_ids, self._host, host_blocks)

    def restore(self, host_blocks: Ints, block_ids: BlockIds) -> None:
        """Copies blocks from host memory to the device."""
        self.runner.blocks.write(block_ids, self._host, host_blocks)

    def read(self, tiers: Bytes, places: Ints, out: Bytes | None = None) -> Bytes:
        """Returns a copy of a lease's blocks, or of a slice of them: [blocks, block_bytes]."""
        data = np.empty((len(places), self.block_bytes), np.uint8) if out is None else out
        rows = np.flatnonzero(tiers == DEVICE).astype(np.int32)
        if len(rows):
            self.runner.blocks.read(places[rows], data, rows)
        for row in np.flatnonzero(tiers != DEVICE).tolist():
            data[row] = self._host[places[row]]
        return data

    def write(self, block_ids: BlockIds, data: Bytes) -> None:
        """Overwrites the device's blocks with `data`."""
        rows = np.arange(len(block_ids), dtype=np.int32)
        self.runner.blocks.write(block_ids, data.reshape(len(rows), self.block_bytes), rows)

    def holds(self, tiers: Bytes, places: Ints) -> bool:
        """Returns whether every place is within its tier."""
        sizes = np.where(tiers == DEVICE, self.runner.info.num_blocks, self.num_host_blocks)
        return bool(((places >= 0) & (places < sizes)).all())

    def views(self, tiers: Sequence[int], places: Sequence[int]) -> list[Bytes] | None:
        """Returns the blocks' own memory in their order, or None if some are not in host memory.

        Neighbouring blocks share a view. This is plain Python: between two large copies no code is
        left in the CPU's cache, and NumPy runs much of it.
        """
        pool = self.runner.blocks.in_host
        views: list[Bytes] = []
        run_memory: Bytes | None = None  # The open run is `run_memory[start:stop]`.
        start = stop = 0
        for tier, place in zip(tiers, places, strict=True):
            memory = pool if tier == DEVICE else self._host
            if memory is None:
                return None
            if memory is not run_memory or place != stop:
                if run_memory is not None:
                    views.append(run_memory[start:stop])
                run_memory = memory
                start = place
            stop = place + 1
        if run_memory is not None:
            views.append(run_memory[start:stop])
        return views

    def _check_size(self, host_cache_gb: float, num_bytes: int) -> None:
        if not self.num_host_blocks:
            raise ConfigError(f"Option host_cache_gb: {host_cache_gb:g} GiB holds no KV block.")
        available = host_memory().available
        if num_bytes > available:
            raise ConfigError(
                f"Option host_cache_gb: {host_cache_gb:g} GiB is more than the "
                f"{available / _GIB:.1f} GiB of memory that this node has available."
            )

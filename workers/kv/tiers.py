"""One rank's host memory for KV blocks, and copies between it, the device and the caller."""

from collections.abc import Iterator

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
        self._host: Bytes = np.empty((self.num_host_slots, self.block_bytes), np.uint8)

    def offload(self, block_ids: BlockIds, slots: Ints) -> None:
        for rows, run in _runs(slots):
            self.runner.read_blocks(block_ids[rows], self._host[run])

    def restore(self, slots: Ints, block_ids: BlockIds) -> None:
        for rows, run in _runs(slots):
            self.runner.write_blocks(block_ids[rows], self._host[run])

    def read(self, tiers: Bytes, places: Ints, out: Bytes | None = None) -> Bytes:
        """[blocks, block_bytes], from a lease or a slice of one."""
        data = np.empty((len(places), self.block_bytes), np.uint8) if out is None else out
        for rows in _split(np.diff(tiers) != 0, len(tiers)):
            if tiers[rows.start] == DEVICE:
                self.runner.read_blocks(np.array(places[rows], np.int32), data[rows])
            else:
                for row in range(rows.start, rows.stop):
                    data[row] = self._host[places[row]]
        return data

    def write(self, block_ids: BlockIds, data: Bytes) -> None:
        self.runner.write_blocks(block_ids, data.reshape(len(block_ids), self.block_bytes))

    def _check_size(self, host_cache_gb: float, num_bytes: int) -> None:
        if not self.num_host_slots:
            raise ConfigError(f"Option host_cache_gb: {host_cache_gb:g} GiB holds no KV block.")
        if num_bytes > (available := host_memory().available):
            raise ConfigError(
                f"Option host_cache_gb: {host_cache_gb:g} GiB is more than the "
                f"{available / _GIB:.1f} GiB of memory that this node has available."
            )


def _runs(slots: Ints) -> Iterator[tuple[slice, slice]]:
    """Consecutive slots are copied in one call, with no buffer in between."""
    for rows in _split(np.diff(slots) != 1, len(slots)):
        yield rows, slice(int(slots[rows.start]), int(slots[rows.stop - 1]) + 1)


def _split(is_break: np.typing.NDArray[np.bool_], length: int) -> Iterator[slice]:
    starts = [0, *(np.flatnonzero(is_break) + 1).tolist()] if length else []
    return map(slice, starts, [*starts[1:], length])

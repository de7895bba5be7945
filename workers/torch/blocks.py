"""Copies blocks between a torch device's pool and host memory, beside the steps."""

import threading

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.arrays import BlockIds, Bytes, Ints
from warmfleet.workers.runner.base import runs_of
from warmfleet.workers.torch.device import Device

COPY_BYTES = 32 << 20  # of blocks that are gathered at a time, or one block


class DeviceBlocks:
    """The `BlockMemory` of a pool on a torch device.

    With pinned memory, the host only queues work and waits once: a gather or a scatter for each
    part, and a copy for each run of consecutive rows. Other memory takes a detour through a pinned
    buffer.
    """

    in_host = None

    def __init__(self, pool: Tensor, device: Device) -> None:
        self._device = device
        self._block_bytes = pool[0].nbytes
        # An indexing kernel works out an address for each element, so wide ones are faster.
        self._pool = pool.view(torch.int32 if self._block_bytes % 8 else torch.int64)
        self._part_blocks = max(1, COPY_BYTES // self._block_bytes)
        # So that each direction has one part in the device's memory.
        self._reading = threading.Lock()
        self._writing = threading.Lock()

    def allocate(self, num_blocks: int) -> Bytes:
        memory = self._device.pinned_array(num_blocks * self._block_bytes)
        return memory.reshape(num_blocks, self._block_bytes)

    def read(self, block_ids: BlockIds, out: Bytes, rows: Ints) -> None:
        if self._device.is_pinned(out):
            self._read(block_ids, torch.from_numpy(out), rows)
            return
        for part in self._parts(len(block_ids)):
            buffer = self._buffer()
            self._read(block_ids[part], buffer, np.arange(len(rows[part]), dtype=np.int32))
            for ours, theirs in runs_of(rows[part]):
                out[theirs] = buffer.numpy()[ours]

    def write(self, block_ids: BlockIds, data: Bytes, rows: Ints) -> None:
        if self._device.is_pinned(data):
            self._write(block_ids, torch.from_numpy(data), rows)
            return
        for part in self._parts(len(block_ids)):
            buffer = self._buffer()
            for ours, theirs in runs_of(rows[part]):
                buffer.numpy()[ours] = data[theirs]
            self._write(block_ids[part], buffer, np.arange(len(rows[part]), dtype=np.int32))

    def copy_within(self, pairs: Ints) -> None:
        """Queues copies inside the pool, given as [source, target] pairs, as part of a step."""
        for part in self._parts(len(pairs)):
            (index,) = self._device.upload(pairs[part])
            self._pool[index[:, 1]] = self._pool[index[:, 0]]

    def clear(self, block_ids: BlockIds) -> None:
        """Queues the zeroing of blocks, as part of a step."""
        (index,) = self._device.upload(block_ids.astype(np.int64))
        self._pool.index_fill_(0, index, 0)

    def _read(self, block_ids: BlockIds, host: Tensor, rows: Ints) -> None:
        """Copies blocks to pinned memory, in the order of its rows, which makes the runs long."""
        order = np.argsort(rows)
        with self._reading, self._device.copying(to_host=True):
            (index,) = self._device.upload(block_ids[order])
            for part in self._parts(len(order)):
                gathered = self._pool[index[part]].view(torch.uint8)
                for ours, theirs in runs_of(rows[order[part]]):
                    host[theirs].copy_(gathered[ours], non_blocking=True)
                del gathered  # The next part takes its memory, which the stream's order allows.

    def _write(self, block_ids: BlockIds, host: Tensor, rows: Ints) -> None:
        """Copies blocks from pinned memory, in the order of its rows."""
        order = np.argsort(rows)
        with self._writing, self._device.copying(to_host=False):
            (index,) = self._device.upload(block_ids[order])
            arrived = self._pool.new_empty(min(self._part_blocks, len(order)), self._pool.shape[1])
            as_bytes = arrived.view(torch.uint8)
            for part in self._parts(len(order)):
                for ours, theirs in runs_of(rows[order[part]]):
                    as_bytes[ours].copy_(host[theirs], non_blocking=True)
                self._pool[index[part]] = arrived[: len(order[part])]

    def _buffer(self) -> Tensor:
        """Returns pinned memory for a part. It has one size, so that torch reuses a few."""
        memory = self._device.host_buffer(self._part_blocks * self._block_bytes)
        return memory.view(self._part_blocks, self._block_bytes)

    def _parts(self, num_blocks: int) -> list[slice]:
        step = self._part_blocks
        return [slice(start, start + step) for start in range(0, num_blocks, step)]

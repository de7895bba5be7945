"""Moves all of a step's arrays to the device in one copy from pinned memory."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmfleet.workers.runner.device import Device

_ALIGNMENT = 256
_TYPES: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(np.int32): torch.int32,
    np.dtype(np.int64): torch.int64,
    np.dtype(np.uint64): torch.int64,  # the same bits: torch has little unsigned arithmetic
    np.dtype(np.float32): torch.float32,
}


class Stager:
    """`put` each array, then `flush`. The tensors are valid from then until the next `put`."""

    def __init__(self, device: Device, num_bytes: int = 1 << 20) -> None:
        self._device = device
        self._used = 0
        self._allocate(num_bytes)

    def put(self, array: NDArray[Any]) -> Tensor:
        if self._used + array.nbytes > len(self._bytes):
            self.flush()  # What was put so far keeps the old buffer alive for this step.
            self._allocate(2 * (len(self._bytes) + array.nbytes))
        start, stop = self._used, self._used + array.nbytes
        self._used = -(-stop // _ALIGNMENT) * _ALIGNMENT
        self._bytes[start:stop].view(array.dtype).reshape(array.shape)[...] = array
        return self._remote[start:stop].view(_TYPES[array.dtype]).view(array.shape)

    def flush(self) -> None:
        self._remote[: self._used].copy_(self._pinned[: self._used], non_blocking=True)
        self._used = 0

    def _allocate(self, num_bytes: int) -> None:
        num_bytes = -(-num_bytes // _ALIGNMENT) * _ALIGNMENT
        self._pinned = self._device.host_buffer(num_bytes)
        self._bytes = self._pinned.numpy()
        self._remote = torch.zeros(num_bytes, dtype=torch.uint8, device=self._device.where)

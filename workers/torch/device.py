"""What the torch runner asks of its device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmfleet.core.arrays import Bytes

_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that has less.
_TYPES: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(np.int32): torch.int32,
    np.dtype(np.int64): torch.int64,
    np.dtype(np.float32): torch.float32,
}


class Device:
    """Moves arrays between the host and a torch device, and waits for its work.

    This class is the CPU, where work is done by the time a call returns. A GPU overrides it, and
    only queues the work.
    """

    def __init__(self) -> None:
        self.where = torch.device("cpu")

    def host_buffer(self, num_bytes: int) -> Tensor:
        """Returns host memory for one transfer. It may be dropped while a copy of it is queued."""
        return torch.empty(num_bytes, dtype=torch.uint8)

    def pinned_array(self, num_bytes: int) -> Bytes:
        """Returns host memory to keep, pinned if the device can do that."""
        return np.empty(num_bytes, np.uint8)

    def is_pinned(self, array: Bytes) -> bool:
        """Says whether the device can read and write this memory by itself."""
        return False

    def upload(self, *arrays: NDArray[Any], into: Tensor | None = None) -> list[Tensor]:
        """Queues one copy for all the arrays, to new memory or to the start of the bytes `into`."""
        places = []
        end = 0
        for array in arrays:
            places.append(slice(end, end + array.nbytes))
            end += array.nbytes + -array.nbytes % _ALIGNMENT
        host = self.host_buffer(end)
        host_bytes = host.numpy()
        for array, place in zip(arrays, places, strict=True):
            host_bytes[place].view(array.dtype).reshape(array.shape)[...] = array
        remote = torch.empty_like(host, device=self.where) if into is None else into[:end]
        remote.copy_(host, non_blocking=True)
        return [
            remote[place].view(_TYPES[array.dtype]).view(array.shape)
            for array, place in zip(arrays, places, strict=True)
        ]

    def download(self, tensor: Tensor) -> NDArray[Any]:
        """Queues a copy. The array has its values once a later `mark` has been waited for."""
        host = self.host_buffer(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
        array: NDArray[Any] = host.copy_(tensor, non_blocking=True).numpy()
        return array

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for the work that has been queued so far."""
        return lambda: None

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Surrounds a step's work, from any thread. An error leaves none of it running."""
        with torch.inference_mode():
            yield

    @contextlib.contextmanager
    def copying(self, to_host: bool) -> Iterator[None]:
        """Surrounds copies, which neither wait for a step nor hold one up, and waits for them."""
        with torch.inference_mode():
            yield

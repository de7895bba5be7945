"""What the torch runner asks of its device. Every call into `torch.cuda` is here."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from warmfleet.workers.runner.base import RunnerBrokenError


class Device:
    """The CPU, where work is done by the time a call returns."""

    def __init__(self) -> None:
        self.where = torch.device("cpu")
        self.name = "CPU"
        self.capability: tuple[int, int] | None = None

    def host_buffer(self, num_bytes: int) -> Tensor:
        return torch.empty(num_bytes, dtype=torch.uint8)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Work launched inside is done on leaving."""
        yield

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """As `stepping`, but it neither waits for a step nor holds one up."""
        yield


class Gpu(Device):
    def __init__(self, index: int) -> None:
        self.where = torch.device("cuda", index)
        self.name = torch.cuda.get_device_name(index)
        self.capability = torch.cuda.get_device_capability(index)
        self._index = index
        torch.cuda.set_device(index)
        self._copy_stream = torch.cuda.Stream(index)
        self._graph_memory = torch.cuda.graph_pool_handle()

    def host_buffer(self, num_bytes: int) -> Tensor:
        return torch.empty(num_bytes, dtype=torch.uint8, pin_memory=True)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        with torch.cuda.device(self._index):  # Each thread has a current device of its own.
            try:
                yield
                torch.cuda.current_stream().synchronize()
            except torch.AcceleratorError as error:  # After a fault, CUDA fails every later call.
                raise RunnerBrokenError(f"The GPU failed: {error}") from error

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        with torch.cuda.stream(self._copy_stream):
            yield
            self._copy_stream.synchronize()

    def memory(self) -> tuple[int, int]:
        """Free and total bytes, once torch has given back what it does not use."""
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._index)

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """How much more memory torch held at the peak of `work` than it does afterwards."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._index)
        work()
        torch.cuda.empty_cache()
        return torch.cuda.max_memory_reserved(self._index) - torch.cuda.memory_reserved(self._index)

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Records `work` as a CUDA graph, and returns what replays it."""
        work()  # Libraries compile and allocate on a first call, which a capture does not allow.
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog makes CUDA calls from its own thread.
        with torch.cuda.graph(graph, pool=self._graph_memory, capture_error_mode="thread_local"):
            work()
        return graph.replay

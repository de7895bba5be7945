"""One GPU: its streams, memory and graphs."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from warmfleet.workers.runner.base import RunnerBrokenError
from warmfleet.workers.runner.device import Device

_TIMED_RUNS = 5


class Gpu(Device):
    def __init__(self, index: int) -> None:
        self.where = torch.device("cuda", index)
        self._index = index
        properties: Any = torch.cuda.get_device_properties(index)
        self.name: str = properties.name
        self.capability: tuple[int, int] = properties.major, properties.minor
        self.num_processors: int = properties.multi_processor_count
        self.shared_memory_bytes: int = properties.shared_memory_per_block_optin
        torch.cuda.set_device(index)
        self._copy_stream = torch.cuda.Stream(index)

    def oldest_capability(self) -> tuple[int, int]:
        """That this build of torch has code for."""
        names = [name.partition("_")[2].rstrip("af") for name in torch.cuda.get_arch_list()]
        return min((divmod(int(name), 10) for name in names if name.isdigit()), default=(0, 0))

    def host_buffer(self, num_bytes: int) -> Tensor:
        """torch keeps pinned memory for reuse, and holds it back until its queued copies end."""
        return torch.empty(num_bytes, dtype=torch.uint8, pin_memory=True)

    def mark(self) -> Callable[[], None]:
        event = torch.cuda.Event(blocking=True)  # The next step is queued, so waking is no hurry.
        event.record()
        return event.synchronize

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        with torch.inference_mode(), torch.cuda.device(self._index):  # Each thread has its own.
            try:
                yield
            except Exception:
                try:
                    torch.cuda.current_stream().synchronize()
                except torch.AcceleratorError as fault:  # After one, CUDA fails every later call.
                    raise RunnerBrokenError(f"The GPU failed: {fault}") from fault
                raise

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        with (
            torch.inference_mode(),
            torch.cuda.device(self._index),
            torch.cuda.stream(self._copy_stream),
        ):
            try:
                yield
            finally:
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

    def seconds(self, work: Callable[[], object]) -> float:
        """The median time that the GPU takes for what `work` queues."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_RUNS + 1)]
        for event in events:  # The first run only warms up.
            work()
            event.record()
        events[-1].synchronize()
        return (
            float(statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))) / 1000
        )

    def capture(self, works: Sequence[Callable[[], object]]) -> list[torch.cuda.CUDAGraph]:
        """A graph of each. They share their temporaries, so put the largest first."""
        memory, graphs = torch.cuda.graph_pool_handle(), []
        with torch.cuda.stream(torch.cuda.current_stream()):  # A failed capture leaves its own set.
            for work in works:
                work()  # Libraries compile and allocate on a first call, which a capture forbids.
                graphs.append(torch.cuda.CUDAGraph())
                # NCCL's watchdog makes CUDA calls from its own thread.
                with torch.cuda.graph(graphs[-1], pool=memory, capture_error_mode="thread_local"):
                    work()
        return graphs

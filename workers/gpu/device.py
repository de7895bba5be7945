"""One GPU: its streams, memory and graphs."""

import contextlib
import logging
import mmap
import statistics
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.arrays import Bytes
from warmfleet.core.errors import RunnerBrokenError
from warmfleet.core.tasks import in_daemon_thread
from warmfleet.workers.torch.device import Device

_TIMED_RUNS = 5
_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable

_log = logging.getLogger(__name__)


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
        # The bus carries both ways at once. A gather goes before the waiting part of a step's
        # kernel, or the bus would be idle until that has ended.
        self._copy_streams = [torch.cuda.Stream(index, priority=-1) for _ in range(2)]

    def oldest_capability(self) -> tuple[int, int]:
        """That this build of torch has code for."""
        names = [name.partition("_")[2].rstrip("af") for name in torch.cuda.get_arch_list()]
        return min((divmod(int(name), 10) for name in names if name.isdigit()), default=(0, 0))

    def host_buffer(self, num_bytes: int) -> Tensor:
        """torch keeps pinned memory for reuse, and holds it back until its queued copies end."""
        return torch.empty(num_bytes, dtype=torch.uint8, pin_memory=True)

    def pinned_array(self, num_bytes: int) -> Bytes:
        """Not from torch, which rounds a size up to a power of two and never gives it back."""
        pages = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels have them.
            pages.madvise(mmap.MADV_HUGEPAGE)
        array = np.frombuffer(pages, np.uint8)
        cuda: Any = torch.cuda.cudart()

        def pin() -> int:
            with torch.cuda.device(self._index):
                return int(cuda.cudaHostRegister(array.ctypes.data, num_bytes, _FOR_ALL_DEVICES))

        # CUDA keeps a thread's last error, and torch would raise it at that thread's next launch.
        if error := in_daemon_thread(pin).result():
            facts = {"bytes": num_bytes, "cuda_error": error}
            _log.warning("Cannot pin host memory, so copies of blocks are slower.", extra=facts)
        else:
            weakref.finalize(array, cuda.cudaHostUnregister, array.ctypes.data).atexit = False
        return array

    def is_pinned(self, array: Bytes) -> bool:
        return array.flags.writeable and torch.from_numpy(array).is_pinned()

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
    def copying(self, to_host: bool) -> Iterator[None]:
        stream = self._copy_streams[to_host]
        with torch.inference_mode(), torch.cuda.device(self._index), torch.cuda.stream(stream):
            try:
                yield
            finally:
                stream.synchronize()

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

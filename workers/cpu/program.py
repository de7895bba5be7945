"""Binds kernels to their arguments, and runs a list of them on threads in one call without the GIL.

A kernel is `kernel(arguments, thread) -> number of tasks`. Every thread calls it, and it takes
tasks with `take_task` until none is left. `arguments[0]` is a named tuple whose arrays have become
bare pointers, so a kernel is compiled once for each combination of their dtypes.
"""

import contextlib
import ctypes
import ctypes.util
import functools
import importlib.util
import itertools
import logging
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import numba
import numpy as np
from numba import types

from warmfleet.core.arrays import Floats
from warmfleet.workers.cpu.machine import aligned_zeros, round_up
from warmfleet.workers.cpu.simd import FLOAT16
from warmfleet.workers.cpu.tasks import HEADER_FLOATS, LINE, Schedule, work

_log = logging.getLogger(__name__)

_T = TypeVar("_T", bound=tuple[Any, ...])
_THREAD = types.CPointer(types.float32)


def _kind(field: Any) -> Any:
    """Returns what must stay the same about a field for its compiled code to stay valid."""
    if isinstance(field, np.ndarray):
        return field.dtype
    if isinstance(field, Cell):
        return Cell
    return float if isinstance(field, float) else int


def _numba_type(field: Any) -> Any:
    """Returns the type as which compiled code sees a field."""
    if isinstance(field, np.ndarray):
        element = FLOAT16 if field.dtype == np.float16 else numba.from_dtype(field.dtype)
        return types.CPointer(element)
    if isinstance(field, Cell):
        return field.numba_type
    return types.float64 if isinstance(field, float) else types.int64


def _word(field: Any) -> Any:
    """Returns the eight bytes' worth that stands for a field: a number or an address."""
    if isinstance(field, np.ndarray):
        assert field.flags.c_contiguous
        return field.ctypes.data
    return field.address if isinstance(field, Cell) else field


class Cell(Generic[_T]):
    """Lays a named tuple out for compiled code, which reads it as `cell[0]`.

    It keeps its arrays alive. A cell inside a kernel's arguments holds what changes at each step.
    """

    def __init__(self, value: _T) -> None:
        fields = [_numba_type(field) for field in value]
        self.numba_type = types.CPointer(types.NamedTuple(fields, type(value)))
        self._kinds = [_kind(field) for field in value]
        self._format = "".join("d" if kind is float else "q" for kind in self._kinds)
        self._words = np.zeros(len(value), np.int64)
        self.address = self._words.ctypes.data
        self.set(value)

    def set(self, value: _T) -> None:
        """Replaces the tuple with one of the same types. No kernel may be reading it."""
        assert [_kind(field) for field in value] == self._kinds
        struct.pack_into(self._format, self._words.data, 0, *map(_word, value))
        self._value = value

    def __getitem__(self, index: int) -> _T:
        return self._value


@functools.cache
def _compile(function: Callable[..., int], *parameters: Any) -> Any:
    return numba.cfunc(types.int64(*parameters), cache=True, error_model="numpy")(function)


class KernelCall:
    """Binds a kernel to its arguments, compiles it for them, and notes a thread's scratch."""

    def __init__(
        self,
        kernel: Callable[[Cell[_T], Floats], int],
        arguments: _T | Cell[_T],
        scratch_floats: int = 0,
    ) -> None:
        self.scratch_floats = scratch_floats
        self._cell = arguments if isinstance(arguments, Cell) else Cell(arguments)
        code = _compile(kernel, self._cell.numba_type, _THREAD)
        self.addresses = (code.address, self._cell.address)


def _openmp_libraries() -> Iterator[str]:
    """Yields OpenMP libraries to try. torch's is first, so that a process has one thread pool."""
    torch = importlib.util.find_spec("torch")
    if torch is not None and torch.origin is not None:
        for pattern in ("torch/lib/lib*omp[.-]*", "torch.libs/libgomp*"):
            yield from map(str, sorted(Path(torch.origin).parents[1].glob(pattern)))
    yield from filter(None, map(ctypes.util.find_library, ("gomp", "omp")))


@functools.cache
def _openmp_parallel() -> Any:
    """Returns OpenMP's call that runs a function on several threads, or None if there is none."""
    for library in _openmp_libraries():
        with contextlib.suppress(OSError, AttributeError):
            parallel = ctypes.CDLL(library).GOMP_parallel
            parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
            parallel.restype = None
            return parallel
    _log.warning("No OpenMP library was found, so the model runs on one thread. Install libgomp.")
    return None


Stage = KernelCall | Callable[[], None]


class Threads:
    """Runs one program at a time on several threads. `num_threads` may change in between."""

    def __init__(self, num_threads: int) -> None:
        self.max_threads = max(num_threads, os.cpu_count() or 1)
        self.num_threads = num_threads

    def program(self, stages: Sequence[Stage]) -> Callable[[], None]:
        """Returns a function that runs `stages` in order, the Python ones in its own thread."""
        needs = (stage.scratch_floats for stage in stages if isinstance(stage, KernelCall))
        scratch_floats = max(needs, default=0)
        memory = aligned_zeros((self.max_threads, round_up(HEADER_FLOATS + scratch_floats, 16)))
        steps: list[Any] = []
        for is_call, run in itertools.groupby(stages, lambda stage: isinstance(stage, KernelCall)):
            group: list[Any] = list(run)
            if is_call:
                steps.append(_KernelBatch(self, group, memory))
            else:
                steps += group

        def run_all() -> None:
            for step in steps:
                step()

        return run_all


class _KernelBatch:
    """Runs consecutive kernel calls on all threads, without returning to Python in between."""

    def __init__(self, threads: Threads, calls: list[KernelCall], memory: Floats) -> None:
        self._threads = threads
        self._calls = calls
        self._counters = aligned_zeros((1 + len(calls) * (1 + len(memory)), LINE), np.int64)
        table = np.array([call.addresses for call in calls], np.int64)
        schedule = Schedule(
            calls=table,
            num_calls=len(calls),
            counters=self._counters,
            memory=memory,
            memory_stride=memory.shape[1],
            num_threads=1,
        )
        self._schedule = Cell(schedule)
        self._work = _compile(work, self._schedule.numba_type).address
        self._work_alone = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._work)

    def __call__(self) -> None:
        num_threads = min(self._threads.num_threads, self._threads.max_threads)
        if num_threads != self._schedule[0].num_threads:
            self._schedule.set(self._schedule[0]._replace(num_threads=num_threads))
        self._counters[: 1 + len(self._calls) * (1 + num_threads)] = 0
        # With fewer threads than the schedule names, those that do come take all the tasks.
        if num_threads > 1 and _openmp_parallel():
            _openmp_parallel()(self._work, self._schedule.address, num_threads, 0)
        else:
            self._work_alone(self._schedule.address)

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
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import numba
import numpy as np
from numba import types
from numpy.typing import DTypeLike, NDArray

from warmfleet.core.arrays import Floats
from warmfleet.workers.cpu.machine import round_up
from warmfleet.workers.cpu.simd import FLOAT16
from warmfleet.workers.cpu.tasks import HEADER_FLOATS, LINE, Job, work

logger = logging.getLogger(__name__)

_T = TypeVar("_T", bound=tuple[Any, ...])
_THREAD = types.CPointer(types.float32)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Starts on a cache line. A large array takes memory only as it is written."""
    num_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(num_bytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + num_bytes].view(dtype).reshape(shape)


def _kind(field: Any) -> Any:
    if isinstance(field, np.ndarray):
        return field.dtype
    return Cell if isinstance(field, Cell) else float if isinstance(field, float) else int


def _numba_type(field: Any) -> Any:
    if isinstance(field, np.ndarray):
        return types.CPointer(
            FLOAT16 if field.dtype == np.float16 else numba.from_dtype(field.dtype)
        )
    if isinstance(field, Cell):
        return field.numba_type
    return types.float64 if isinstance(field, float) else types.int64


def _word(field: Any) -> Any:
    if isinstance(field, np.ndarray):
        assert field.flags.c_contiguous
        return field.ctypes.data
    return field.address if isinstance(field, Cell) else field


class Cell(Generic[_T]):
    """A named tuple laid out for compiled code, which reads it as `cell[0]`.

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
        assert [_kind(field) for field in value] == self._kinds
        struct.pack_into(self._format, self._words.data, 0, *map(_word, value))
        self._value = value

    def __getitem__(self, index: int) -> _T:
        return self._value


@functools.cache
def _compile(function: Callable[..., int], *parameters: Any) -> Any:
    return numba.cfunc(types.int64(*parameters), cache=True, error_model="numpy")(function)


class Call:
    """A kernel, compiled for and bound to its arguments."""

    def __init__(self, kernel: Callable[[Cell[_T], Floats], int], arguments: _T | Cell[_T]) -> None:
        self._cell = arguments if isinstance(arguments, Cell) else Cell(arguments)
        code = _compile(kernel, self._cell.numba_type, _THREAD)
        self.addresses = (code.address, self._cell.address)


def _openmp_libraries() -> Iterator[str]:
    """torch's own comes first, so that a process that also uses torch has one thread pool."""
    torch = importlib.util.find_spec("torch")
    if torch is not None and torch.origin is not None:
        for pattern in ("torch/lib/lib*omp[.-]*", "torch.libs/libgomp*"):
            yield from map(str, sorted(Path(torch.origin).parents[1].glob(pattern)))
    yield from filter(None, map(ctypes.util.find_library, ("gomp", "omp")))


@functools.cache
def _openmp_parallel() -> Any:
    for library in _openmp_libraries():
        with contextlib.suppress(OSError, AttributeError):
            parallel = ctypes.CDLL(library).GOMP_parallel
            parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
            parallel.restype = None
            return parallel
    logger.warning("No OpenMP library was found, so the model runs on one thread. Install libgomp.")
    return None


Stage = Call | Callable[[], None]


class Team:
    """A number of threads, each with scratch space. It runs one program at a time."""

    def __init__(self, num_threads: int) -> None:
        self.num_threads = num_threads if num_threads == 1 or _openmp_parallel() else 1

    def program(self, stages: Iterable[Stage], scratch_floats: int = 0) -> Callable[[], None]:
        """Runs `stages` in order. Python functions among them run in the caller's thread."""
        memory = aligned_zeros((self.num_threads, round_up(HEADER_FLOATS + scratch_floats, 16)))
        steps: list[Any] = []
        for is_call, run in itertools.groupby(stages, lambda stage: isinstance(stage, Call)):
            group: list[Any] = list(run)
            steps += [_Launch(group, memory)] if is_call else group

        def run_all() -> None:
            for step in steps:
                step()

        return run_all


class _Launch:
    def __init__(self, calls: list[Call], memory: Floats) -> None:
        self._calls = calls
        self._num_threads, stride = memory.shape
        num_lines = 1 + len(calls) * (1 + self._num_threads)
        self._counters = aligned_zeros((num_lines, LINE), np.int64)
        table = np.array([call.addresses for call in calls], np.int64)
        self._job = Cell(Job(table, len(calls), self._counters, memory, stride, self._num_threads))
        self._work = _compile(work, self._job.numba_type).address
        self._work_alone = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._work)

    def __call__(self) -> None:
        self._counters.fill(0)
        if self._num_threads == 1:
            self._work_alone(self._job.address)
        else:
            _openmp_parallel()(self._work, self._job.address, self._num_threads, 0)

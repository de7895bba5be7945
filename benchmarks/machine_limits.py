"""Measures what this machine can do at most: multiply-adds in vectors, and reading memory."""

import time
from typing import NamedTuple

import numpy as np

from warmfleet.workers.cpu.machine import HAS_BFLOAT16_DOT, LANES, PANEL, TILE_ROWS, aligned_zeros
from warmfleet.workers.cpu.program import KernelCall, Threads
from warmfleet.workers.cpu.simd import at, load, store
from warmfleet.workers.cpu.tasks import scratch_of, take_task, task_of
from warmfleet.workers.cpu.tiles import multiply

NUM_TASKS, TURNS, DEPTH = 256, 500, 192
STREAMS, STREAM_FLOATS = 4, 2**17  # 512 MiB over all tasks


class Data(NamedTuple):
    values: np.ndarray


def _multiply(arguments, thread):
    """The matrix kernel's own inner loop, on operands that stay in the first-level cache."""
    x = arguments[0].values
    while take_task(thread, NUM_TASKS):
        for _ in range(TURNS):
            multiply(scratch_of(thread), PANEL, x, DEPTH, x, TILE_ROWS, DEPTH, False)
    return NUM_TASKS


def _read(arguments, thread):
    while take_task(thread, NUM_TASKS):
        x = at(arguments[0].values, task_of(thread) * STREAMS * STREAM_FLOATS)
        total = load(x, 0)
        for index in range(0, STREAM_FLOATS, 16):  # one load for each cache line
            for stream in range(STREAMS):
                total = total + load(x, stream * STREAM_FLOATS + index)
        store(scratch_of(thread), 0, total)
    return NUM_TASKS


class Limits:
    def __init__(self, num_threads):
        self._data = Data(aligned_zeros((NUM_TASKS * STREAMS * STREAM_FLOATS,)))
        self._data.values.fill(0.5)
        threads = Threads(num_threads)
        dtype = np.uint16 if HAS_BFLOAT16_DOT else np.float32
        operands = aligned_zeros((DEPTH * PANEL,), dtype)
        operands[:] = np.random.default_rng(0).integers(0x3F00, 0x4000, len(operands))  # near 1
        self._multiply = threads.program([KernelCall(_multiply, Data(operands), TILE_ROWS * PANEL)])
        self._read = threads.program([KernelCall(_read, self._data, LANES)])

    def measure(self):
        """FLOPs a second and bytes a second, each the best of a few short runs."""
        flops = NUM_TASKS * TURNS * TILE_ROWS * PANEL * DEPTH * 2
        return flops / _least_time(self._multiply), self._data.values.nbytes / _least_time(
            self._read
        )


def _least_time(function):
    times = []
    for _ in range(5):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return min(times)

"""Measures what this machine can do at most: float32 multiply-adds, and reading memory."""

import time
from typing import NamedTuple

import numpy as np

from warmfleet.workers.cpu.machine import LANES
from warmfleet.workers.cpu.memory import aligned_zeros
from warmfleet.workers.cpu.simd import at, fma, load, store
from warmfleet.workers.cpu.tasks import scratch_of, take_task, task_of
from warmfleet.workers.cpu.team import Call, Team

NUM_TASKS, TURNS, CHAINS = 256, 100_000, 12
STREAMS, STREAM_FLOATS = 4, 2**17  # 512 MiB over all tasks


class Data(NamedTuple):
    values: np.ndarray


def _multiply(arguments, thread):
    x = arguments[0].values
    while take_task(thread, NUM_TASKS):
        a, b, c, d, e, f = load(x, 0), load(x, 1), load(x, 2), load(x, 3), load(x, 4), load(x, 5)
        g, h, i, j, k, m = load(x, 6), load(x, 7), load(x, 8), load(x, 9), load(x, 10), load(x, 11)
        y = load(x, 12)
        for _ in range(TURNS):
            a, b, c, d = fma(a, y, y), fma(b, y, y), fma(c, y, y), fma(d, y, y)
            e, f, g, h = fma(e, y, y), fma(f, y, y), fma(g, y, y), fma(h, y, y)
            i, j, k, m = fma(i, y, y), fma(j, y, y), fma(k, y, y), fma(m, y, y)
        store(scratch_of(thread), 0, a + b + c + d + e + f + g + h + i + j + k + m)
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
        team = Team(num_threads)
        self._multiply = team.program([Call(_multiply, self._data)], LANES)
        self._read = team.program([Call(_read, self._data)], LANES)

    def measure(self):
        """FLOPs a second and bytes a second, each the best of a few short runs."""
        flops = NUM_TASKS * TURNS * CHAINS * LANES * 2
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

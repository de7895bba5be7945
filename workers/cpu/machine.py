"""What the CPU that numba compiles for can do, and the sizes and arrays that suit it."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numba.core import codegen, config
from numpy.typing import DTypeLike, NDArray

from warmfleet.core.arrays import Bytes, Floats

_FLAGS = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = frozenset(flag[1:] for flag in _FLAGS.split(",") if flag.startswith("+"))

IS_X86 = "sse2" in FEATURES
HAS_BFLOAT16_DOT = "avx512bf16" in FEATURES
HAS_FMA = "fma" in FEATURES or "neon" in FEATURES
HAS_FLOAT16 = "f16c" in FEATURES or "neon" in FEATURES

# Floats in a vector. On Arm one such vector is two of the 32 registers, which makes it AVX2's twin.
LANES = 16 if "avx512f" in FEATURES else 8
# A matrix product keeps TILE_ROWS x PANEL sums in registers, and adds DEPTH_STEP terms to each
# in one iteration of its loop. A panel is the PANEL outputs of a matrix that it computes together.
PANEL = 2 * LANES
TILE_ROWS = 8 if LANES == 16 else 6
DEPTH_STEP = 4

_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2**21
_ARENA_BYTES = 2**26


def round_up(value: int, multiple: int) -> int:
    """Returns the least multiple of `multiple` that is `value` or more."""
    return -(-value // multiple) * multiple


def _zero_bytes(num_bytes: int) -> Bytes:
    """Allocates zeros on a cache line, or if there are many, on huge pages where there are any."""
    if num_bytes < _HUGE_PAGE_BYTES // 2:
        raw = np.zeros(num_bytes + _LINE_BYTES, np.uint8)
        alignment = _LINE_BYTES
    else:
        size = round_up(num_bytes, _HUGE_PAGE_BYTES) + _HUGE_PAGE_BYTES
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels have them.
            pages.madvise(mmap.MADV_HUGEPAGE)
        raw = np.frombuffer(pages, np.uint8)
        alignment = _HUGE_PAGE_BYTES
    start = -raw.ctypes.data % alignment
    return raw[start : start + num_bytes]


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Allocates an aligned array of zeros. A large one takes memory only as it is written."""
    return _zero_bytes(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def activations(num_rows: int, width: int) -> Floats:
    """Allocates [num_rows, width or more] zeros, so that a kernel can write whole panels.

    Each row has one more cache line, or else a column would fall into a single set of the cache.
    """
    return aligned_zeros((num_rows, round_up(width, 32) + 16))


class Arena:
    """Puts arrays one after the other, so that small ones share huge pages and waste none."""

    def __init__(self) -> None:
        self._rest: Bytes = np.zeros(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Allocates an array of zeros that starts on a cache line."""
        num_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if num_bytes > len(self._rest):
            self._rest = _zero_bytes(max(num_bytes, _ARENA_BYTES))
        taken = self._rest[:num_bytes]
        self._rest = self._rest[round_up(num_bytes, _LINE_BYTES) :]
        return taken.view(dtype).reshape(shape)

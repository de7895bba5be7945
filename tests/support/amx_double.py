"""Interprets the AMX assembly that the kernels emit, as Intel's manual defines it."""

import ctypes
import re

import numpy as np
from llvmlite import ir
from ml_dtypes import bfloat16

from warmfleet.workers.cpu.simd import I64


def _memory(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Unit:
    """For one thread. What the CPU would raise a fault for ends up in `faults`."""

    def __init__(self):
        self.faults, self.num_products = [], 0
        self._lines, self._tiles = [], None
        self._callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(self._execute)

    def emit(self, builder, assembly, *operands):
        """In place of `amx.emit`."""
        self._lines.append(assembly)
        values = [each if each.type == I64 else builder.ptrtoint(each, I64) for each in operands]
        address = I64(ctypes.cast(self._callback, ctypes.c_void_p).value)
        function = builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer())
        builder.call(function, [I64(len(self._lines) - 1), *values, I64(0), I64(0)][:3])

    def _execute(self, number, address, stride):
        line = self._lines[number]
        try:
            tiles = [self._tiles[int(n)] for n in re.findall(r"%tmm(\d)", line)]
            getattr(self, f"_{line.split()[0]}")(address, stride, *tiles)
        except Exception as error:
            self.faults.append(f"{line}: {error!r}")

    def _ldtilecfg(self, address, _):
        config = _memory(address, 64)
        widths, heights = config[16:48].view("<u2"), config[48:]
        assert config[0] == 1 and not (config[1:16].any() or widths[8:].any() or heights[8:].any())
        assert widths.max() <= 64 and heights.max() <= 16
        self._tiles = [np.zeros(shape, np.uint8) for shape in zip(heights, widths, strict=True)]

    def _tilerelease(self, *_):
        self._tiles = None

    def _tilezero(self, _address, _stride, tile):
        tile[:] = 0

    def _tileloadd(self, address, stride, tile):
        for number, row in enumerate(tile):
            row[:] = _memory(address + number * stride, len(row))

    def _tilestored(self, address, stride, tile):
        for number, row in enumerate(tile):
            _memory(address + number * stride, len(row))[:] = row

    def _tdpbf16ps(self, _address, _stride, b, a, c):
        left, right = (
            each.view(bfloat16).astype(np.float32).reshape(len(each), -1, 2) for each in (a, b)
        )
        c.view(np.float32)[:] += np.einsum("mkp,knp->mn", left, right)
        self.num_products += 1

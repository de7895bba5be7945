"""The innermost loop of a bfloat16 product on Intel's matrix unit, AMX.

Each of its eight registers is 16 rows of 64 bytes. Four hold a 32 x 32 square of sums, two the rows
of `a`, and two the halves of a panel, whose interleaved pairs are already as the unit wants them.
"""

import ctypes
import itertools
import sys
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from warmfleet.workers.cpu.machine import PANEL
from warmfleet.workers.cpu.simd import I8, I64, Pointer

ROWS = DEPTH = 32  # of one turn

_SIDE = 16
# Palette 1; then each register's bytes in a row, in 16 bits; then its rows.
_SHAPES = bytes([1]).ljust(16, b"\0") + bytes([64, 0] * 8 + [0] * 16 + [_SIDE] * 8 + [0] * 8)
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def ask_permission() -> bool:
    """Linux lets a process use the unit only after it has asked."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)


def emit(builder: Any, assembly: str, *operands: Any) -> None:
    binding.initialize_native_asmparser()  # numba does not, and LLVM aborts without it
    signature = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.asm(signature, assembly, "r," * len(operands) + "~{memory}", operands, side_effect=True)


def product(
    builder: Any,
    c: Pointer,
    a: Pointer,
    stride: Any,
    b: Pointer,
    num_rows: Any,
    depth: Any,
    accumulate: Any,
) -> None:
    """As `multiply_weights`. `depth` is a multiple of DEPTH, and rows are rounded up to ROWS."""
    shapes = cgutils.alloca_once_value(builder, ir.ArrayType(I8, 64)(bytearray(_SHAPES)))
    emit(builder, "ldtilecfg ($0)", shapes)
    a_bytes, panel_bytes = builder.mul(stride, I64(2)), I64(4 * PANEL)
    corners = list(itertools.product((0, 1), repeat=2))
    with cgutils.for_range_slice(builder, I64(0), num_rows, I64(ROWS)) as (row, _):
        square = c + builder.mul(row, I64(PANEL))
        sums = [(square + (down * PANEL + right) * _SIDE).value for down, right in corners]
        with builder.if_else(accumulate) as (go_on, begin):
            with go_on:
                for number, address in enumerate(sums):
                    emit(builder, f"tileloadd ($0,$1), %tmm{number}", address, panel_bytes)
            with begin:
                for number in range(len(sums)):
                    emit(builder, f"tilezero %tmm{number}")
        with cgutils.for_range_slice(builder, I64(0), depth, I64(DEPTH)) as (k, _):
            for half in (0, 1):
                left = a + builder.mul(builder.add(row, I64(half * _SIDE)), stride) + k
                above = b + builder.mul(k, I64(PANEL)) + half * 2 * _SIDE
                emit(builder, f"tileloadd ($0,$1), %tmm{4 + half}", left.value, a_bytes)
                emit(builder, f"tileloadd ($0,$1), %tmm{6 + half}", above.value, panel_bytes)
            for number, (down, right) in enumerate(corners):
                emit(builder, f"tdpbf16ps %tmm{6 + right}, %tmm{4 + down}, %tmm{number}")
        for number, address in enumerate(sums):
            emit(builder, f"tilestored %tmm{number}, ($0,$1)", address, panel_bytes)
    emit(builder, "tilerelease")

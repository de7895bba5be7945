"""The innermost loops over FP8 and 4-bit weights, which are widened only as they are multiplied.

Such a panel is a run of groups, each for `group` columns of the matrix. A group starts with a scale
for each of the panel's outputs. Then come rows of PANEL words, each word with one output's next
codes, the first in its lowest bits.
"""

import itertools
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from warmfleet.workers.cpu.machine import LANES, PANEL
from warmfleet.workers.cpu.simd import (
    BFLOAT16,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    Pointer,
    broadcast,
    each_case,
    multiply_add,
    pair_up,
    widen_small,
)

WORDS = types.uint32  # what such panels are made of
_HALVES = (0, LANES)
_PREFETCH_WORDS = 512


class Code(IntEnum):
    """Names the format of a quantized matrix's weights and scales."""

    FP8 = 1  # e4m3, with float32 scales
    INT4 = 2  # `code - zero`, with float32 scales whose last four bits are the zero
    MXFP4 = 3  # e2m1, with a byte for each scale: its exponent

    @property
    def bits(self) -> int:
        """The size of one weight."""
        return 8 if self is Code.FP8 else 4

    @property
    def scale_words(self) -> int:
        """The number of words that the scales take at the start of a group."""
        return PANEL // 4 if self is Code.MXFP4 else PANEL


class Coding(NamedTuple):
    """Holds a matrix's `Code` and group size, as values of the program that is being emitted."""

    code: Any
    group: Any


def _scale_and_offset(builder: Any, code: Code, group: Pointer, half: int) -> tuple[Any, Any]:
    """Emits the loads of half a group's scales. Only INT4 has an offset, for its zero point."""
    if code is Code.MXFP4:
        exponents = builder.zext((group + half // 4).read(ir.VectorType(I8, LANES)), INTS)
        return builder.bitcast(builder.shl(exponents, INTS(23)), FLOATS), None
    if code is Code.FP8:
        return (group + half).read(FLOATS), None
    words = (group + half).read(INTS)
    scale = builder.bitcast(builder.and_(words, INTS(~15)), FLOATS)
    zero = builder.sitofp(builder.and_(words, INTS(15)), FLOATS)
    return scale, builder.fneg(builder.fmul(zero, scale))


def _weights(builder: Any, code: Code, words: Any, place: int, scale: Any, offset: Any) -> Any:
    """Emits the weights, as float32, that are at `place` in each of a vector's words."""
    if code is Code.INT4:
        codes = builder.and_(builder.lshr(words, INTS(4 * place)), INTS(15))
        return multiply_add(builder, builder.sitofp(codes, FLOATS), scale, offset)
    top = builder.shl(words, INTS(32 - code.bits * (place + 1)))
    shape = (4, 3) if code is Code.FP8 else (2, 1)  # bits of the exponent and of the mantissa
    return builder.fmul(widen_small(builder, top, *shape), scale)


def _each_pair(
    builder: Any, coding: Coding, b: Pointer, depth: Any
) -> Iterator[tuple[Any, int, list[Any]]]:
    """Emits a loop over a panel, in which the caller emits what it does with two rows of weights.

    It yields the even row's number, which half of the panel, and that half of both rows.
    """
    for code in each_case(builder, coding.code, Code):
        per_word = 32 // code.bits
        size = builder.mul(coding.group, I64(PANEL // per_word))
        size = builder.add(size, I64(code.scale_words))
        with cgutils.for_range_slice(builder, I64(0), depth, coding.group) as (first, number):
            group = b + builder.mul(number, size)
            (group + _PREFETCH_WORDS).prefetch(is_near=True)
            factors = {half: _scale_and_offset(builder, code, group, half) for half in _HALVES}
            with cgutils.for_range_slice(builder, I64(0), coding.group, I64(per_word)) as (k, turn):
                row = group + code.scale_words + builder.mul(turn, I64(PANEL))
                for line in range(0, PANEL, 16):
                    (row + (_PREFETCH_WORDS + line)).prefetch(is_near=True)
                words = {half: (row + half).read(INTS) for half in _HALVES}
                for place, half in itertools.product(range(0, per_word, 2), _HALVES):
                    pair = [
                        _weights(builder, code, words[half], place + odd, *factors[half])
                        for odd in (0, 1)
                    ]
                    yield builder.add(builder.add(first, k), I64(place)), half, pair


def widen(builder: Any, out: Pointer, b: Pointer, depth: Any, coding: Coding) -> None:
    """Emits a loop that writes `depth` rows of a panel as a panel of float32 or bfloat16."""
    for k, half, (even, odd) in _each_pair(builder, coding, b, depth):
        row = out + builder.mul(k, I64(PANEL))
        if out.dtype == BFLOAT16:
            (row + 2 * half).write(pair_up(builder, even, odd))
        else:
            (row + half).write(even)
            (row + (PANEL + half)).write(odd)


def thin_product(
    builder: Any, c: Pointer, rows: list[Pointer], b: Pointer, depth: Any, coding: Coding
) -> None:
    """Emits c[rows, PANEL] = rows @ b, with the weights never leaving the registers."""
    places = list(itertools.product(range(len(rows)), _HALVES))
    # Even and odd terms have a sum each, so that one addition need not wait for the last.
    sums = {at: [cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in (0, 1)] for at in places}
    for k, half, pair in _each_pair(builder, coding, b, depth):
        for row, odd in itertools.product(range(len(rows)), (0, 1)):
            left = broadcast(builder, _one(rows[row] + k + odd))
            total = sums[row, half][odd]
            builder.store(multiply_add(builder, left, pair[odd], builder.load(total)), total)
    for (row, half), totals in sums.items():
        (c + (row * PANEL + half)).store(builder.fadd(*map(builder.load, totals)))


def _one(pointer: Pointer) -> Any:
    """Emits a load of one element, as float32."""
    if pointer.dtype != BFLOAT16:
        return pointer.read(ir.FloatType())
    builder = pointer.builder
    bits = builder.shl(builder.zext(pointer.read(I16), I32), I32(16))
    return builder.bitcast(bits, ir.FloatType())

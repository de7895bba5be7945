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

from warmfleet.models.matrix import E2M1
from warmfleet.workers.cpu.machine import LANES, PANEL
from warmfleet.workers.cpu.simd import (
    BFLOAT16,
    FLOAT8,
    FLOATS,
    I8,
    I32,
    I64,
    INTS,
    Pointer,
    broadcast,
    call,
    dot_pairs,
    each_case,
    multiply_add,
    pair_up,
    widen_small,
)

WORDS = types.uint32  # what such panels are made of
_HALVES = (0, LANES)
_PREFETCH_WORDS = 512
_LINE_WORDS = 16


class Code(IntEnum):
    """Names the format of a quantized matrix's weights and scales."""

    FP8 = 1  # e4m3, with float32 scales
    INT4 = 2  # `code - zero`, with float32 scales whose last four bits are the zero
    MXFP4 = 3  # e2m1, with a byte for each scale: its exponent
    NVFP4 = 4  # e2m1, with e4m3 scales. Each output's second scale is applied to its sum.

    @property
    def bits(self) -> int:
        """The size of one weight."""
        return 8 if self is Code.FP8 else 4

    @property
    def scale_words(self) -> int:
        """The number of words that the scales take at the start of a group."""
        return PANEL // 4 if self in (Code.MXFP4, Code.NVFP4) else PANEL


class Coding(NamedTuple):
    """Holds a matrix's `Code` and group size, as values of the program that is being emitted."""

    code: Any
    group: Any


def _scale_and_offset(builder: Any, code: Code, group: Pointer, half: int) -> tuple[Any, Any]:
    """Emits the loads of half a group's scales. Only INT4 has an offset, for its zero point."""
    if code is Code.MXFP4:
        exponents = builder.zext((group + half // 4).read(ir.VectorType(I8, LANES)), INTS)
        return builder.bitcast(builder.shl(exponents, INTS(23)), FLOATS), None
    if code is Code.NVFP4:
        return Pointer(builder, (group + half // 4).value, FLOAT8).load(), None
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
    if code.bits == 4 and len(E2M1) == LANES:
        # One instruction looks all lanes up in a table, and reads only their last four bits.
        table = ir.Constant(FLOATS, E2M1.tolist())
        codes = builder.lshr(words, INTS(4 * place))
        values = call(builder, "llvm.x86.avx512.permvar.sf.512", FLOATS, table, codes)
        return builder.fmul(values, scale)
    top = builder.shl(words, INTS(32 - code.bits * (place + 1)))
    shape = (4, 3) if code is Code.FP8 else (2, 1)  # bits of the exponent and of the mantissa
    return builder.fmul(widen_small(builder, top, *shape), scale)


class _Pair(NamedTuple):
    """Holds half of two consecutive rows of a panel, as float32."""

    panel: int
    half: int
    k: Any  # the number of the even row
    even: Any
    odd: Any


def _each_pair(builder: Any, coding: Coding, panels: list[Pointer], depth: Any) -> Iterator[_Pair]:
    """Emits a loop down the panels, in which the caller emits what it does with each `_Pair`."""
    places = list(itertools.product(range(len(panels)), _HALVES))
    for code in each_case(builder, coding.code, Code):
        per_word = 32 // code.bits
        size = builder.mul(coding.group, I64(PANEL // per_word))
        size = builder.add(size, I64(code.scale_words))
        with cgutils.for_range_slice(builder, I64(0), depth, coding.group) as (first, number):
            groups = [panel + builder.mul(number, size) for panel in panels]
            for group in groups:
                (group + _PREFETCH_WORDS).prefetch(is_near=True)
            factors = [_scale_and_offset(builder, code, groups[p], half) for p, half in places]
            with cgutils.for_range_slice(builder, I64(0), coding.group, I64(per_word)) as (k, turn):
                for (panel, half), factor in zip(places, factors, strict=True):
                    row = groups[panel] + code.scale_words + builder.mul(turn, I64(PANEL)) + half
                    if half % _LINE_WORDS == 0:
                        (row + _PREFETCH_WORDS).prefetch(is_near=True)
                    words = row.read(INTS)
                    for place in range(0, per_word, 2):
                        even = _weights(builder, code, words, place, *factor)
                        odd = _weights(builder, code, words, place + 1, *factor)
                        term = builder.add(builder.add(first, k), I64(place))
                        yield _Pair(panel, half, term, even, odd)


def widen(builder: Any, out: Pointer, b: Pointer, depth: Any, coding: Coding) -> None:
    """Emits a loop that writes `depth` rows of a panel as a panel of float32 or bfloat16."""
    for pair in _each_pair(builder, coding, [b], depth):
        row = out + builder.mul(pair.k, I64(PANEL))
        if out.dtype == BFLOAT16:
            (row + 2 * pair.half).write(pair_up(builder, pair.even, pair.odd))
        else:
            (row + pair.half).write(pair.even)
            (row + (PANEL + pair.half)).write(pair.odd)


def thin_product(
    builder: Any, c: Pointer, rows: list[Pointer], panels: list[Pointer], depth: Any, coding: Coding
) -> None:
    """Emits c[panels, rows, PANEL] = rows @ panels, with the weights never leaving the registers.

    It rounds the weights as `widen` does, and adds the terms in the order that a tile does.
    """
    places = itertools.product(range(len(panels)), range(len(rows)), _HALVES)
    sums = {place: cgutils.alloca_once_value(builder, FLOATS(0.0)) for place in places}
    for pair in _each_pair(builder, coding, panels, depth):
        for number, row in enumerate(rows):
            place = sums[pair.panel, number, pair.half]
            total = builder.load(place)
            if row.dtype == BFLOAT16:
                left = broadcast(builder, (row + pair.k).read(I32))
                total = dot_pairs(builder, left, pair_up(builder, pair.even, pair.odd), total)
            else:
                for step, right in enumerate((pair.even, pair.odd)):
                    left = broadcast(builder, (row + pair.k + step).read(ir.FloatType()))
                    total = multiply_add(builder, left, right, total)
            builder.store(total, place)
    for index, total in enumerate(sums.values()):
        (c + index * LANES).store(builder.load(total))

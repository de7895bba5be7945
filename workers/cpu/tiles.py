"""The innermost loops of matrix products, `c = a @ b`, whose sums stay in vector registers.

`b` is one panel, [depth, PANEL], where the depth is the number of terms in each sum. A tile is a
few rows of `c`. For each term it loads two vectors of `b` and one number from each row of `a`, so
every load of `b` serves the whole tile.

Each element of `c` is one chain of multiply-adds, from the first term to the last, in every kernel
here. So its bits do not depend on the number of rows, or on how they are tiled.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from warmfleet.workers.cpu import quantized
from warmfleet.workers.cpu.machine import DEPTH_STEP, LANES, PANEL, TILE_ROWS
from warmfleet.workers.cpu.simd import (
    BFLOAT16,
    FLOATS,
    I32,
    I64,
    INTS,
    Pointer,
    broadcast,
    dot_pairs,
    each_case,
    instruction,
    multiply_add,
    widen_pair,
)

# So few rows wait on memory, which gives more to several streams than to one.
THIN_ROWS = 2
THIN_PANELS = 3
_THIN_PREFETCH_BYTES = 512
_TALL_TILE_ROWS = 12 if LANES == 16 else TILE_ROWS  # Only AVX-512 has the registers.

_LONG = types.int64
_HALVES = (0, LANES)  # where a panel's two vectors start


def _fence(builder: Any) -> None:
    """Keeps LLVM from loading ahead, for which a full tile leaves it no registers."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _pinned(builder: Any, value: Any) -> Any:
    """Hides where a value came from, or LLVM works it out again at every turn of a loop."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], False)


def _settled(builder: Any, vector: Any) -> Any:
    """Makes LLVM compute an AVX-512 vector here. If it puts that off, it runs out of registers."""
    return builder.asm(ir.FunctionType(FLOATS, [FLOATS]), "", "=v,0", [vector], side_effect=True)


class _Ahead(NamedTuple):
    """Says what a tile prefetches: at each turn of its loop a line of each of a few streams.

    Spread evenly, prefetches overlap with the arithmetic. In bursts they would stall.
    """

    start: Pointer
    pace: Any  # elements from turn to turn
    gap: Any  # elements from stream to stream
    is_near: bool


def _lines_per_turn(b: Pointer) -> int:
    """Returns how many cache lines of a panel one turn of a tile's loop reads."""
    lines: int = DEPTH_STEP * PANEL * b.dtype.bitwidth // 512
    return lines


def _panel_row(builder: Any, b: Pointer, k: int, half: int, paired: bool) -> Any:
    """Emits a load of half of the panel's row `k`.

    A bfloat16 panel interleaves its rows in pairs, as the dot instruction wants them.
    """
    if b.dtype != BFLOAT16:
        return (b + (k * PANEL + half)).load()
    pairs = (b + (k // 2 * 2 * PANEL + 2 * half)).read(INTS)
    return pairs if paired else widen_pair(builder, pairs, k % 2)


def _tile(
    builder: Any,
    num_rows: int,
    c: Pointer,
    a: Pointer,
    strides: tuple[Any, Any],
    panels: list[Pointer],
    depth: Any,
    accumulate: Any,
    ahead: list[_Ahead],
) -> None:
    """Emits the product of `num_rows` rows of `a` and some panels, into `c` [panels, rows, PANEL].

    `strides` go from row to row, in `c` and in `a`.
    """
    paired = a.dtype == BFLOAT16
    add = dot_pairs if paired else multiply_add
    terms_at_once = 2 if paired else 1
    places = list(itertools.product(range(len(panels)), range(num_rows), _HALVES))
    # LLVM turns these variables into registers, one for each vector of `c`.
    sums = {place: cgutils.alloca_once_value(builder, FLOATS(0.0)) for place in places}
    c_stride, a_stride = strides
    targets = {
        (panel, row, half): c + builder.mul(c_stride, I64(panel * num_rows + row)) + half
        for panel, row, half in places
    }
    with builder.if_then(accumulate):
        for place, total in sums.items():
            builder.store(targets[place].load(), total)

    # x86 has too few registers for a pointer to each row of a tall tile, so its lower rows use the
    # upper rows' pointers, with an index of their own.
    is_tall = num_rows > TILE_ROWS
    num_upper = (num_rows + 1) // 2 if is_tall else num_rows
    rows = [a + builder.mul(a_stride, I64(row)) for row in range(num_upper)]
    rows = [Pointer(builder, _pinned(builder, row.value), a.dtype) for row in rows]
    to_lower = builder.mul(a_stride, I64(num_upper))
    cursors = [cgutils.alloca_once_value(builder, each.start.value) for each in ahead]
    with cgutils.for_range_slice(builder, I64(0), depth, I64(DEPTH_STEP)) as (start, _):
        for each, cursor in zip(ahead, cursors, strict=True):
            line = Pointer(builder, builder.load(cursor), each.start.dtype)
            for stream in range(_lines_per_turn(line)):
                (line + builder.mul(each.gap, I64(stream))).prefetch(each.is_near)
            builder.store(_pinned(builder, (line + each.pace).value), cursor)
        starts = (start, _pinned(builder, builder.add(start, to_lower)))
        for k, panel in itertools.product(range(0, DEPTH_STEP, terms_at_once), range(len(panels))):
            _fence(builder)
            b = panels[panel] + builder.mul(start, I64(PANEL))
            right = {half: _panel_row(builder, b, k, half, paired) for half in _HALVES}
            for row in range(num_rows):
                term = rows[row % num_upper] + starts[row // num_upper] + k
                left = broadcast(builder, term.read(I32 if paired else ir.FloatType()))
                for half in _HALVES:
                    total = sums[panel, row, half]
                    value = add(builder, left, right[half], builder.load(total))
                    builder.store(_settled(builder, value) if is_tall else value, total)

    for place, total in sums.items():
        targets[place].store(builder.load(total))


def each_height(builder: Any, height: Any, most: int) -> Iterator[int]:
    """Emits a copy of the caller's code for each number of rows from 1 to `most`."""
    return each_case(builder, height, range(1, most + 1))


def _product(
    builder: Any,
    c: Pointer,
    a: Pointer,
    strides: tuple[Any, Any],
    b: Pointer,
    num_rows: Any,
    depth: Any,
    accumulate: Any,
    upcoming: Pointer | None = None,
) -> None:
    """Emits a product in tiles of nearly equal height. Each prefetches its share of `upcoming`."""
    # Widening 16-bit weights takes the units that multiply, so taller tiles then share its cost.
    most = _TALL_TILE_ROWS if b.dtype.bitwidth < a.dtype.bitwidth else TILE_ROWS
    num_tiles = builder.udiv(builder.add(num_rows, I64(most - 1)), I64(most))
    least = builder.udiv(num_rows, num_tiles)
    num_taller = builder.urem(num_rows, num_tiles)
    # Memory gives more to several streams than to one, so the next panel is fetched as a few.
    gap = builder.udiv(builder.mul(depth, I64(PANEL)), I64(_lines_per_turn(b)))
    share = builder.udiv(gap, num_tiles)
    pace = builder.udiv(builder.add(num_tiles, I64(512 // b.dtype.bitwidth - 1)), num_tiles)
    with cgutils.for_range(builder, num_tiles) as loop:
        taller = builder.icmp_unsigned("<", loop.index, num_taller)
        first = builder.mul(loop.index, least)
        first = builder.add(first, builder.select(taller, loop.index, num_taller))
        tile_c = c + builder.mul(first, strides[0])
        tile_a = a + builder.mul(first, strides[1])
        ahead = []
        if upcoming is not None:
            ahead.append(_Ahead(upcoming + builder.mul(loop.index, share), pace, gap, False))
        tile_rows = builder.add(least, builder.zext(taller, I64))
        for height in each_height(builder, tile_rows, most):
            _tile(builder, height, tile_c, tile_a, strides, [b], depth, accumulate, ahead)


@instruction(types.void, None, None, _LONG, None, *[_LONG] * 3, types.boolean, _LONG, _LONG, None)
def multiply_weights(builder: Any, c: Pointer, a: Pointer, stride: Any, *rest: Any) -> None:
    """Computes c = a @ b, or adds that to `c` if it is to `accumulate`.

        multiply_weights(c, a, stride, b, size, rows, depth, accumulate, code, group, room)

    `c` is [rows, PANEL], `a` is [rows, depth] with rows `stride` apart, and `b` is [depth, PANEL].
    `depth` is a multiple of DEPTH_STEP. The next panel is `size` further on, and is prefetched. A
    quantized panel is first widened into `room`, which has the type of `a`.
    """
    b, size, num_rows, depth, accumulate, code, group, room = rest
    upcoming = b + size
    if b.dtype == quantized.WORDS:
        quantized.widen(builder, room, b, depth, quantized.Coding(code, group))
        b = room
        upcoming = None
    _product(builder, c, a, (I64(PANEL), stride), b, num_rows, depth, accumulate, upcoming)


@instruction(types.void, None, None, _LONG, None, *[_LONG] * 5)
def multiply_thin(builder: Any, c: Pointer, a: Pointer, stride: Any, *rest: Any) -> None:
    """Computes c[p] = a @ b[p] for THIN_PANELS panels at once, and at most THIN_ROWS rows.

    multiply_thin(c, a, stride, b, size, rows, depth, code, group)
    """
    b, size, num_rows, depth, code, group = rest
    panels = [b + builder.mul(size, I64(panel)) for panel in range(THIN_PANELS)]
    if b.dtype == quantized.WORDS:  # For so few rows, widening a whole panel would not pay.
        for height in each_height(builder, num_rows, THIN_ROWS):
            rows = [a + builder.mul(stride, I64(row)) for row in range(height)]
            quantized.thin_product(builder, c, rows, panels, depth, quantized.Coding(code, group))
        return
    line = 512 // b.dtype.bitwidth
    lead = _THIN_PREFETCH_BYTES // 64 * line
    ahead = [_Ahead(panel + lead, I64(DEPTH_STEP * PANEL), I64(line), True) for panel in panels]
    for height in each_height(builder, num_rows, THIN_ROWS):
        _tile(builder, height, c, a, (I64(PANEL), stride), panels, depth, cgutils.false_bit, ahead)


@instruction(types.void, None, _LONG, None, _LONG, None, _LONG, _LONG, types.boolean)
def multiply(builder: Any, c: Pointer, c_stride: Any, a: Pointer, *rest: Any) -> None:
    """Computes c = a @ b as `multiply_weights` does, for a panel that is in the cache.

    multiply(c, c_stride, a, a_stride, b, rows, depth, accumulate)
    """
    a_stride, b, num_rows, depth, accumulate = rest
    _product(builder, c, a, (c_stride, a_stride), b, num_rows, depth, accumulate)

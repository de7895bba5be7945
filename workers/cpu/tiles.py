"""The innermost loops of matrix products, `c = a @ b`, whose sums stay in vector registers.

`b` is one panel, [depth, PANEL], where the depth is the number of terms in each sum. A tile is up
to TILE_ROWS rows of `c`. For each term it loads two vectors of `b` and one number from each row of
`a`, so every load of `b` serves the whole tile.

Each element of `c` is one chain of multiply-adds, from the first term to the last, in every kernel
here. So its bits do not depend on the number of rows, or on how they are tiled.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from warmfleet.workers.cpu import quantized
from warmfleet.workers.cpu.machine import (
    DEPTH_STEP,
    LANES,
    PANEL,
    TILE_ROWS,
)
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

_LONG = types.int64
_HALVES = (0, LANES)  # where a panel's two vectors start


def _fence(builder: Any) -> None:
    """Keeps LLVM from loading ahead, for which a full tile leaves it no registers."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _pinned(builder: Any, pointer: Pointer) -> Pointer:
    """Hides where a pointer came from, or LLVM works it out again at every turn of a loop."""
    signature = ir.FunctionType(pointer.value.type, [pointer.value.type])
    value = builder.asm(signature, "", "=r,0", [pointer.value], side_effect=False)
    return Pointer(builder, value, pointer.dtype)


def _prefetch_turn(
    builder: Any, start: Pointer, pace: Any, turn: Any, per_turn: int, is_near: bool
) -> None:
    """Emits one turn's share of prefetches. Spread evenly they overlap; in bursts they stall."""
    for line in range(per_turn):
        count = builder.add(builder.mul(turn, I64(per_turn)), I64(line))
        (start + builder.mul(count, pace)).prefetch(is_near)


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
    ahead: list[tuple[Pointer, Any]],
) -> None:
    """Emits the product of `num_rows` rows of `a` and some panels, into `c` [panels, rows, PANEL].

    `strides` go from row to row, in `c` and in `a`. `ahead` has where to prefetch, and how far to
    go each time.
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

    rows = [_pinned(builder, a + builder.mul(a_stride, I64(row))) for row in range(num_rows)]
    num_lines = DEPTH_STEP * PANEL * panels[0].dtype.bitwidth // 512
    with cgutils.for_range_slice(builder, I64(0), depth, I64(DEPTH_STEP)) as (start, turn):
        for upcoming, pace in ahead:
            _prefetch_turn(builder, upcoming, pace, turn, num_lines, is_near=len(panels) > 1)
        for k, panel in itertools.product(range(0, DEPTH_STEP, terms_at_once), range(len(panels))):
            _fence(builder)
            b = panels[panel] + builder.mul(start, I64(PANEL))
            right = {half: _panel_row(builder, b, k, half, paired) for half in _HALVES}
            column = builder.add(start, I64(k))
            for row in range(num_rows):
                left = (rows[row] + column).read(I32 if paired else ir.FloatType())
                left = broadcast(builder, left)
                for half in _HALVES:
                    total = sums[panel, row, half]
                    builder.store(add(builder, left, right[half], builder.load(total)), total)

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
    num_tiles = builder.udiv(builder.add(num_rows, I64(TILE_ROWS - 1)), I64(TILE_ROWS))
    least = builder.udiv(num_rows, num_tiles)
    num_taller = builder.urem(num_rows, num_tiles)
    share = builder.udiv(builder.mul(depth, I64(PANEL)), num_tiles)
    pace = builder.udiv(builder.add(num_tiles, I64(512 // b.dtype.bitwidth - 1)), num_tiles)
    with cgutils.for_range(builder, num_tiles) as loop:
        taller = builder.icmp_unsigned("<", loop.index, num_taller)
        first = builder.mul(loop.index, least)
        first = builder.add(first, builder.select(taller, loop.index, num_taller))
        tile_c = c + builder.mul(first, strides[0])
        tile_a = a + builder.mul(first, strides[1])
        ahead = [] if upcoming is None else [(upcoming + builder.mul(loop.index, share), pace)]
        tile_rows = builder.add(least, builder.zext(taller, I64))
        for height in each_height(builder, tile_rows, TILE_ROWS):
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
    ahead = [(panel + _THIN_PREFETCH_BYTES // 64 * line, I64(line)) for panel in panels]
    for height in each_height(builder, num_rows, THIN_ROWS):
        _tile(builder, height, c, a, (I64(PANEL), stride), panels, depth, cgutils.false_bit, ahead)


@instruction(types.void, None, _LONG, None, _LONG, None, _LONG, _LONG, types.boolean)
def multiply(builder: Any, c: Pointer, c_stride: Any, a: Pointer, *rest: Any) -> None:
    """Computes c = a @ b as `multiply_weights` does, for a panel that is in the cache.

    multiply(c, c_stride, a, a_stride, b, rows, depth, accumulate)
    """
    a_stride, b, num_rows, depth, accumulate = rest
    _product(builder, c, a, (c_stride, a_stride), b, num_rows, depth, accumulate)

"""The innermost loops of matrix products, `c = a @ b`, whose sums stay in vector registers.

`b` is one panel, [depth, PANEL], where the depth is the number of terms in each sum. A tile is up
to TILE_ROWS rows of `c`. For each term it loads two vectors of `b` and one number from each row of
`a`, so every load of `b` serves the whole tile.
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
    HAS_BFLOAT16_DOT,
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
    BFloat,
    Pointer,
    broadcast,
    call,
    each_case,
    instruction,
    multiply_add,
)

# So few rows wait on memory, which gives more to several streams than to one.
THIN_ROWS = 2
THIN_PANELS = 3
_THIN_PREFETCH_BYTES = 512

_LONG = types.int64
_HALVES = (0, LANES)  # where a panel's two vectors start
_BFLOATS = ir.VectorType(BFloat(), 2 * LANES)


def fence(builder: Any) -> None:
    """Keeps LLVM from loading ahead, for which a full tile leaves it no registers."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _pinned(builder: Any, pointer: Pointer) -> Pointer:
    """Hides where a pointer came from, or LLVM works it out again at every turn of a loop."""
    signature = ir.FunctionType(pointer.value.type, [pointer.value.type])
    value = builder.asm(signature, "", "=r,0", [pointer.value], side_effect=False)
    return Pointer(builder, value, pointer.dtype)


def prefetch_turn(
    builder: Any, start: Pointer, pace: Any, turn: Any, per_turn: int, is_near: bool
) -> None:
    """Emits one turn's share of prefetches. Spread evenly they overlap; in bursts they stall."""
    for line in range(per_turn):
        count = builder.add(builder.mul(turn, I64(per_turn)), I64(line))
        (start + builder.mul(count, pace)).prefetch(is_near)


def _widen(builder: Any, pairs: Any, which: int) -> Any:
    """Emits float32 from the first or the second bfloat16 of each 32-bit lane."""
    bits = builder.and_(pairs, INTS(-1 << 16)) if which else builder.shl(pairs, INTS(16))
    return builder.bitcast(bits, FLOATS)


def _dot_pairs(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Emits sums + the dot product of the two bfloat16 pairs in each lane."""
    if HAS_BFLOAT16_DOT:
        a = builder.bitcast(a, _BFLOATS)
        b = builder.bitcast(b, _BFLOATS)
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, a, b)
    for which in (1, 0):  # in the instruction's own order
        sums = multiply_add(builder, _widen(builder, a, which), _widen(builder, b, which), sums)
    return sums


def _panel_row(builder: Any, b: Pointer, k: int, half: int, paired: bool) -> Any:
    """Emits a load of half of the panel's row `k`.

    A bfloat16 panel interleaves its rows in pairs, as the dot instruction wants them.
    """
    if b.dtype != BFLOAT16:
        return (b + (k * PANEL + half)).load()
    pairs = (b + (k // 2 * 2 * PANEL + 2 * half)).read(INTS)
    return pairs if paired else _widen(builder, pairs, k % 2)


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

    `strides` are those of `a`, from row to row and from term to term. `ahead` has where to
    prefetch, and how far to go each time.
    """
    paired = a.dtype == BFLOAT16
    add = _dot_pairs if paired else multiply_add
    terms_at_once = 2 if paired else 1
    places = list(itertools.product(range(len(panels)), range(num_rows), _HALVES))
    # LLVM turns these variables into registers, one for each vector of `c`.
    sums = {place: cgutils.alloca_once_value(builder, FLOATS(0.0)) for place in places}
    with builder.if_then(accumulate):
        for index, total in enumerate(sums.values()):
            builder.store((c + index * LANES).load(), total)

    rows = [a + builder.mul(strides[0], I64(row)) for row in range(num_rows)]
    if not isinstance(strides[0], ir.Constant):
        rows = [_pinned(builder, row) for row in rows]
    num_lines = DEPTH_STEP * PANEL * panels[0].dtype.bitwidth // 512
    with cgutils.for_range_slice(builder, I64(0), depth, I64(DEPTH_STEP)) as (start, turn):
        for upcoming, pace in ahead:
            prefetch_turn(builder, upcoming, pace, turn, num_lines, is_near=len(panels) > 1)
        for k, panel in itertools.product(range(0, DEPTH_STEP, terms_at_once), range(len(panels))):
            fence(builder)
            b = panels[panel] + builder.mul(start, I64(PANEL))
            right = {half: _panel_row(builder, b, k, half, paired) for half in _HALVES}
            column = builder.mul(builder.add(start, I64(k)), strides[1])
            for row in range(num_rows):
                left = (rows[row] + column).read(I32 if paired else ir.FloatType())
                left = broadcast(builder, left)
                for half in _HALVES:
                    total = sums[panel, row, half]
                    builder.store(add(builder, left, right[half], builder.load(total)), total)

    for index, total in enumerate(sums.values()):
        (c + index * LANES).store(builder.load(total))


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
        tile_c = c + builder.mul(first, I64(PANEL))
        tile_a = a + builder.mul(first, strides[0])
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
    _product(builder, c, a, (stride, I64(1)), b, num_rows, depth, accumulate, upcoming)


@instruction(types.void, None, None, _LONG, None, *[_LONG] * 5)
def multiply_thin(builder: Any, c: Pointer, a: Pointer, stride: Any, *rest: Any) -> None:
    """Computes c[p] = a @ b[p] for THIN_PANELS panels at once, and at most THIN_ROWS rows.

    multiply_thin(c, a, stride, b, size, rows, depth, code, group)
    """
    b, size, num_rows, depth, code, group = rest
    if b.dtype == quantized.WORDS:  # For so few rows, widening a whole panel would not pay.
        coding = quantized.Coding(code, group)
        for height in each_height(builder, num_rows, THIN_ROWS):
            rows = [a + builder.mul(stride, I64(row)) for row in range(height)]
            with cgutils.for_range(builder, I64(THIN_PANELS)) as loop:
                sums = c + builder.mul(loop.index, I64(height * PANEL))
                panel = b + builder.mul(loop.index, size)
                quantized.thin_product(builder, sums, rows, panel, depth, coding)
        return
    panels = [b + builder.mul(size, I64(panel)) for panel in range(THIN_PANELS)]
    line = 512 // b.dtype.bitwidth
    ahead = [(panel + _THIN_PREFETCH_BYTES // 64 * line, I64(line)) for panel in panels]
    for height in each_height(builder, num_rows, THIN_ROWS):
        _tile(builder, height, c, a, (stride, I64(1)), panels, depth, cgutils.false_bit, ahead)


@instruction(types.void, None, None, _LONG, None, _LONG, _LONG)
def multiply(builder: Any, c: Pointer, a: Pointer, stride: Any, *rest: Any) -> None:
    """Computes c = a @ b, with the shapes of `multiply_weights`.

    multiply(c, a, stride, b, rows, depth)
    """
    b, num_rows, depth = rest
    _product(builder, c, a, (stride, I64(1)), b, num_rows, depth, cgutils.false_bit)


@instruction(types.void, None, None, _LONG, None, _LONG, _LONG)
def add_transposed(builder: Any, c: Pointer, a: Pointer, stride: Any, *rest: Any) -> None:
    """Computes c += a.T @ b, where `a` is [depth, rows].

        add_transposed(c, a, stride, b, rows, depth)

    A bfloat16 `a` interleaves its rows in pairs, as a panel does.
    """
    b, num_rows, depth = rest
    row_stride = I64(2 if a.dtype == BFLOAT16 else 1)
    _product(builder, c, a, (row_stride, stride), b, num_rows, depth, cgutils.true_bit)

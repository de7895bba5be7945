"""The innermost loops: products whose sums stay in vector registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from warmfleet.workers.cpu.machine import DEPTH_STEP, HAS_BFLOAT16_DOT, LANES, PANEL, TILE_ROWS
from warmfleet.workers.cpu.simd import (
    BFLOAT16,
    FLOATS,
    I32,
    I64,
    INTS,
    VECTOR,
    Pointer,
    broadcast,
    call,
    instruction,
    multiply_add,
    shuffle,
)

_LONG = types.int64
_HALVES = (0, LANES)  # where a panel's two vectors start


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_BFloat(), 2 * LANES)


def _widen(builder: Any, pairs: Any, which: int) -> Any:
    """The first or the second bfloat16 of each 32-bit lane."""
    bits = builder.and_(pairs, INTS(-1 << 16)) if which else builder.shl(pairs, INTS(16))
    return builder.bitcast(bits, FLOATS)


def _dot_pairs(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    if HAS_BFLOAT16_DOT:
        a, b = builder.bitcast(a, _BFLOATS), builder.bitcast(b, _BFLOATS)
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, a, b)
    for which in (1, 0):
        sums = multiply_add(builder, _widen(builder, a, which), _widen(builder, b, which), sums)
    return sums


def _panel_row(builder: Any, b: Pointer, k: int, half: int, paired: bool) -> Any:
    """Half of row `k`. A bfloat16 panel interleaves rows in pairs, as the dot instruction wants."""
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
    b: Pointer,
    depth: Any,
    accumulate: Any,
    ahead: tuple[Pointer, Any] | None,
) -> None:
    paired = a.dtype == BFLOAT16
    # With few rows, one sum for each output would wait on the latency of its own additions.
    num_copies = 2 if num_rows <= 2 else 1
    places = [(row, half) for row in range(num_rows) for half in _HALVES]
    sums = {
        (copy, *place): cgutils.alloca_once_value(builder, FLOATS(0.0))
        for copy in range(num_copies)
        for place in places
    }
    with builder.if_then(accumulate):
        for row, half in places:
            builder.store((c + (row * PANEL + half)).load(), sums[0, row, half])

    rows = [a + builder.mul(strides[0], I64(row)) for row in range(num_rows)]
    with cgutils.for_range_slice(builder, I64(0), depth, I64(DEPTH_STEP)) as (start, turn):
        if ahead is not None:
            num_lines = DEPTH_STEP * PANEL * b.dtype.bitwidth // 512
            for line in range(num_lines):
                count = builder.add(builder.mul(turn, I64(num_lines)), I64(line))
                (ahead[0] + builder.mul(count, ahead[1])).prefetch()
        panel = b + builder.mul(start, I64(PANEL))
        for term, k in enumerate(range(0, DEPTH_STEP, 2 if paired else 1)):
            right = {half: _panel_row(builder, panel, k, half, paired) for half in _HALVES}
            column = builder.mul(builder.add(start, I64(k)), strides[1])
            for row in range(num_rows):
                left = (rows[row] + column).read(I32 if paired else ir.FloatType())
                left = broadcast(builder, left)
                for half in _HALVES:
                    total = sums[term % num_copies, row, half]
                    add = _dot_pairs if paired else multiply_add
                    builder.store(add(builder, left, right[half], builder.load(total)), total)

    for row, half in places:
        total = builder.load(sums[0, row, half])
        for copy in range(1, num_copies):
            total = builder.fadd(total, builder.load(sums[copy, row, half]))
        (c + (row * PANEL + half)).store(total)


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
    """Cuts the rows into tiles of nearly equal height. Each prefetches its share of `upcoming`."""
    num_tiles = builder.udiv(builder.add(num_rows, I64(TILE_ROWS - 1)), I64(TILE_ROWS))
    least, num_taller = builder.udiv(num_rows, num_tiles), builder.urem(num_rows, num_tiles)
    share = builder.udiv(builder.mul(depth, I64(PANEL)), num_tiles)
    pace = builder.udiv(builder.add(num_tiles, I64(512 // b.dtype.bitwidth - 1)), num_tiles)
    with cgutils.for_range(builder, num_tiles) as loop:
        taller = builder.icmp_unsigned("<", loop.index, num_taller)
        first = builder.mul(loop.index, least)
        first = builder.add(first, builder.select(taller, loop.index, num_taller))
        tile_c, tile_a = c + builder.mul(first, I64(PANEL)), a + builder.mul(first, strides[0])
        ahead = None if upcoming is None else (upcoming + builder.mul(loop.index, share), pace)
        done = builder.append_basic_block()
        switch = builder.switch(builder.add(least, builder.zext(taller, I64)), done)
        for height in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block()
            switch.add_case(height, case)
            builder.position_at_end(case)
            _tile(builder, height, tile_c, tile_a, strides, b, depth, accumulate, ahead)
            builder.branch(done)
        builder.position_at_end(done)


@instruction(types.void, None, None, _LONG, None, _LONG, _LONG, types.boolean, None)
def multiply_weights(builder: Any, c: Pointer, a: Pointer, stride: Any, *rest: Any) -> None:
    """`(c, a, stride, b, rows, depth, accumulate, upcoming)`: c[rows, PANEL] (+)= a @ b.

    `a` is [rows, depth] with rows `stride` apart, and `b` is [depth, PANEL]. `depth` is a multiple
    of DEPTH_STEP. As much memory as `b` takes is prefetched from `upcoming`.
    """
    _product(builder, c, a, (stride, I64(1)), *rest)


@instruction(types.void, None, None, _LONG, None, _LONG, _LONG)
def multiply(builder: Any, c: Pointer, a: Pointer, stride: Any, *rest: Any) -> None:
    """`(c, a, stride, b, rows, depth)`: c = a @ b, with the shapes of `multiply_weights`."""
    b, num_rows, depth = rest
    _product(builder, c, a, (stride, I64(1)), b, num_rows, depth, cgutils.false_bit)


@instruction(types.void, None, None, _LONG, None, _LONG, _LONG)
def add_transposed(builder: Any, c: Pointer, a: Pointer, stride: Any, *rest: Any) -> None:
    """`(c, a, stride, b, rows, depth)`: c += a.T @ b, where `a` is [depth, rows]."""
    b, num_rows, depth = rest
    _product(builder, c, a, (I64(1), stride), b, num_rows, depth, cgutils.true_bit)


def _scattered_rows(base: Pointer, offsets: Pointer) -> list[Pointer]:
    return [base + (offsets + lane).read(I64) for lane in range(LANES)]


@instruction(VECTOR, None, None, None, _LONG)
def dot_rows(builder: Any, x: Pointer, base: Pointer, offsets: Pointer, size: Any) -> Any:
    """The dot products of `x` with the LANES rows at `base + offsets[i]`."""
    rows = _scattered_rows(base, offsets)
    sums = [cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in rows]
    with cgutils.for_range_slice(builder, I64(0), size, I64(LANES)) as (index, _):
        left = (x + index).load()
        for row, total in zip(rows, sums, strict=True):
            product = multiply_add(builder, left, (row + index).load(), builder.load(total))
            builder.store(product, total)
    vectors = [builder.load(total) for total in sums]
    while len(vectors) > 1:
        # Round r adds lanes that differ in bit r, which then tells the two vectors apart.
        bit = LANES // len(vectors)
        kept = [lane + LANES * bool(lane & bit) for lane in range(LANES)]
        swapped = [lane ^ bit for lane in kept]
        vectors = [
            builder.fadd(shuffle(builder, a, b, kept), shuffle(builder, a, b, swapped))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


@instruction(types.void, None, None, None, None, _LONG)
def add_rows(
    builder: Any, out: Pointer, weights: Pointer, base: Pointer, offsets: Pointer, size: Any
) -> None:
    """Adds to `out` the LANES rows at `base + offsets[i]`, each times its weight."""
    rows = _scattered_rows(base, offsets)
    factors = [broadcast(builder, (weights + lane).read(ir.FloatType())) for lane in range(LANES)]
    with cgutils.for_range_slice(builder, I64(0), size, I64(LANES)) as (index, _):
        sums = [(out + index).load(), FLOATS(0.0)]
        for lane, (row, factor) in enumerate(zip(rows, factors, strict=True)):
            sums[lane % 2] = multiply_add(builder, factor, (row + index).load(), sums[lane % 2])
        (out + index).store(builder.fadd(*sums))

"""Loads a round's keys and values from the pool, as panels for the matrix kernel.

    keys    [ROUND_KEYS / PANEL, size, PANEL]     vectors run across the keys
    values  [width / PANEL, ROUND_KEYS, PANEL]    vectors run along a head

Both are float32, or else bfloat16 with their rows interleaved in pairs, as in any panel.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from warmfleet.core.arrays import Ints, Longs
from warmfleet.workers.cpu.attention_plan import ROUND_KEYS
from warmfleet.workers.cpu.machine import LANES, PANEL
from warmfleet.workers.cpu.simd import (
    BFLOAT16,
    I16,
    I64,
    INTS,
    Pointer,
    at,
    instruction,
    per_line,
    prefetch,
    shuffle,
)
from warmfleet.workers.cpu.tasks import inlined

_QUAD = 4  # lanes; shuffles within 128 bits are the cheapest, and those of whole 128 bits the next
_RUN_KEYS = 16
_PACE_SHIFT = 16


class Heads(NamedTuple):
    """Says where a layer's [key heads, 2, block size, size] lie in each block.

    Latent attention has only [block size, size], where a key starts with its value.
    """

    pool: NDArray[Any]  # [blocks, items]
    block_stride: int
    start: int
    block_size: int
    size: int  # of a stored head
    to_value: int  # from the start of a key to that of its value
    value_size: int  # padded to whole vectors


class Upcoming(NamedTuple):
    """Holds the next round's keys, which are prefetched bit by bit while this one is computed."""

    offsets: Longs  # from `find_keys`
    pace: int  # steps for each call of `prefetch_some`, in fixed point
    state: Longs  # steps that are due, in fixed point; then the next step's key and item


@inlined
def find_keys(
    heads: Heads, table: Ints, kv_head: int, first_key: int, end_key: int, offsets: Longs
) -> None:
    """Writes where each key of the round that has `first_key` lies in the pool.

    The pool may hold anything before `first_key` and from `end_key` on, even NaN, which a weight of
    0 would not hide. So those places repeat the nearest key.
    """
    head = heads.start + kv_head * 2 * heads.block_size * heads.size
    first = first_key % ROUND_KEYS
    end = min(first + end_key - first_key, ROUND_KEYS)
    block, in_block = divmod(first_key, heads.block_size)
    place = first
    while place < end:
        count = min(heads.block_size - in_block, end - place)
        start = table[block] * heads.block_stride + head + in_block * heads.size
        for key in range(count):
            offsets[place + key] = start + key * heads.size
        place += count
        block += 1
        in_block = 0
    for place in range(first):
        offsets[place] = offsets[first]
    for place in range(end, ROUND_KEYS):
        offsets[place] = offsets[end - 1]


@inlined
def start_prefetching(heads: Heads, offsets: Longs, num_calls: int, state: Longs) -> Upcoming:
    """Spreads a round's prefetches over so many calls, since in one burst they would stall."""
    num_steps = _RUN_KEYS * ((heads.size + per_line(heads.pool) - 1) // per_line(heads.pool))
    for index in range(3):
        state[index] = 0
    return Upcoming(offsets, (num_steps << _PACE_SHIFT) // num_calls + 1, state)


@inlined
def prefetch_some(heads: Heads, upcoming: Upcoming) -> None:
    """Prefetches a little more of the next round's keys and values.

    Memory gives more to several streams than to one. So a step takes one line of keys and one of
    values from each run of _RUN_KEYS, which is a block of the usual size.
    """
    due = upcoming.state[0] + upcoming.pace
    key = upcoming.state[1]
    item = upcoming.state[2]
    while due >> _PACE_SHIFT and key < _RUN_KEYS:
        for run in range(0, ROUND_KEYS, _RUN_KEYS):
            line = at(heads.pool, upcoming.offsets[run + key] + item)
            prefetch(line)
            prefetch(at(line, heads.to_value))
        due -= 1 << _PACE_SHIFT
        item += per_line(heads.pool)
        if item >= heads.size:
            key += 1
            item = 0
    upcoming.state[0] = due
    upcoming.state[1] = key
    upcoming.state[2] = item


def _transposed(builder: Any, rows: list[Any], unit: int) -> list[Any]:
    """Emits the transpose of each square of len(rows) items, where an item is `unit` lanes.

    Taking the even items of two rows and then the odd ones, log2(len(rows)) times, transposes them.
    """
    side = len(rows) * unit
    picks = [
        [
            source + square + item + lane
            for square in range(0, LANES, side)
            for source in (0, LANES)
            for item in range(odd * unit, side, 2 * unit)
            for lane in range(unit)
        ]
        for odd in (0, 1)
    ]
    for _ in range(len(rows).bit_length() - 1):
        pairs = list(zip(rows[::2], rows[1::2], strict=True))
        rows = [shuffle(builder, *pair, lanes) for lanes in picks for pair in pairs]
    return rows


@instruction(types.void, None, None, None, types.int64)
def load_keys(builder: Any, target: Pointer, pool: Pointer, offsets: Pointer, size: Any) -> None:
    """Transposes LANES keys into half of a panel, which starts at `target`."""
    is_paired = target.dtype == BFLOAT16
    per_word = 2 if is_paired else 1
    keys = [pool + (offsets + key).read(I64) for key in range(LANES)]
    with cgutils.for_range_slice(builder, I64(0), size, I64(LANES * per_word)) as (index, _):
        rows = [(key + index).read(INTS) if is_paired else (key + index).load() for key in keys]
        quads = [_transposed(builder, rows[i : i + _QUAD], 1) for i in range(0, LANES, _QUAD)]
        out = target + builder.mul(index, I64(PANEL))
        for lane in range(_QUAD):
            for quad, row in enumerate(_transposed(builder, [each[lane] for each in quads], _QUAD)):
                (out + (quad * _QUAD + lane) * PANEL * per_word).write(row)


@instruction(types.void, None, None, None, types.int64)
def load_values(builder: Any, target: Pointer, pool: Pointer, offsets: Pointer, size: Any) -> None:
    """Copies LANES values into the rows of each panel from `target` on.

    Where a head ends in the middle of a panel, the rest repeats its last vector.
    """
    values = [pool + (offsets + key).read(I64) for key in range(LANES)]
    last = builder.sub(size, I64(LANES))
    with cgutils.for_range_slice(builder, I64(0), size, I64(PANEL)) as (low, _):
        out = target + builder.mul(low, I64(ROUND_KEYS))
        high = builder.add(low, I64(LANES))
        high = builder.select(builder.icmp_signed("<", high, size), high, last)
        for key in range(0, LANES, 2):
            for half, index in ((0, low), (LANES, high)):
                even = values[key] + index
                odd = values[key + 1] + index
                if target.dtype == BFLOAT16:
                    (out + (key * PANEL + 2 * half)).write(_interleaved(builder, even, odd))
                else:
                    (out + (key * PANEL + half)).write(even.load())
                    (out + ((key + 1) * PANEL + half)).write(odd.load())


def _interleaved(builder: Any, even: Pointer, odd: Pointer) -> Any:
    """Emits a vector whose lanes have one bfloat16 from each of two rows."""
    low, high = (builder.zext(row.read(ir.VectorType(I16, LANES)), INTS) for row in (even, odd))
    return builder.or_(low, builder.shl(high, INTS(16)))

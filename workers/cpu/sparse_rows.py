"""The kernels of sparse attention that make rows, `FormHeads` and `Compress`, and finding a row."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints
from warmfleet.workers.cpu.machine import LANES
from warmfleet.workers.cpu.program import Cell
from warmfleet.workers.cpu.rowwise import normalize
from warmfleet.workers.cpu.simd import at, exp, fma, load, maximum, store
from warmfleet.workers.cpu.softmax import NO_PEAK
from warmfleet.workers.cpu.tasks import (
    inlined,
    num_row_tasks,
    rows_of_task,
    scratch_of,
    subroutine,
    take_task,
)
from warmfleet.workers.runner.row_tables import (
    COLUMN_STRIDE,
    FULL_TABLE,
    HEADER_WORDS,
    NUM_SKIPPED,
    POSITION,
    STORES,
    TOKEN_WORDS,
    WINDOW_TABLE,
)

NO_COLUMN = -1
NO_NORM, RMS_NORM, LAYER_NORM = range(3)


class SparseTokens(NamedTuple):
    """Holds what changes at each step."""

    words: Ints  # as `row_tables` lays them out
    num_tokens: int
    num_parts: int  # that a token's work is cut into, so that few tokens still fill all threads


class PoolRows(NamedTuple):
    """Says where one layer's `PoolTable` lies."""

    pool: NDArray[Any]  # [blocks, items]
    block_stride: int
    start: int  # within a block
    block_size: int
    width: int  # of a row, padded to whole vectors with zeros
    rate: int
    column: int  # of the window group, or NO_COLUMN


@inlined
def position_of(step: SparseTokens, token: int) -> int:
    """Returns a token's position in its sequence."""
    return int(step.words[HEADER_WORDS + token * TOKEN_WORDS + POSITION])


@subroutine
def find_row(step: SparseTokens, table: PoolRows, token: int, row: int) -> int:
    """Returns where in the pool a row of the token's sequence starts."""
    fields = at(step.words, HEADER_WORDS + token * TOKEN_WORDS)
    blocks = int(fields[FULL_TABLE])
    if table.column != NO_COLUMN:
        blocks = fields[WINDOW_TABLE] + table.column * step.words[COLUMN_STRIDE]
    block, in_block = divmod(fields[NUM_SKIPPED] + (row + 1) * table.rate - 1, table.block_size)
    start: int = step.words[blocks + block] * table.block_stride + table.start
    return start + int(in_block) // table.rate * table.width


@inlined
def copy_floats(source: Floats, target: Floats, size: int) -> None:
    """Copies exactly `size` floats."""
    whole = size // LANES * LANES
    for index in range(0, whole, LANES):
        store(target, index, load(source, index))
    for index in range(whole, size):
        target[index] = source[index]


@inlined
def copy_padded(source: Floats, target: Floats, size: int, width: int) -> None:
    """Copies `size` floats, and fills up to `width` with zeros."""
    copy_floats(source, target, size)
    for index in range(size, width):
        target[index] = 0


class Forming(NamedTuple):
    """Holds the arguments of `form_heads`."""

    step: Cell[SparseTokens]
    x: Floats  # from the first head's column on
    x_stride: int
    head_stride: int
    num_heads: int
    size: int
    width: int  # of a padded head
    norm: int
    eps: float
    gains: Floats
    bias: Floats
    angles: Floats  # [tokens, 2 * pairs]: cosines, and then sines
    num_pairs: int
    first_pair: int
    is_interleaved: int
    is_stored: int  # in `table`, and not in `out`
    table: Cell[PoolRows]
    out: Floats
    out_stride: int


@inlined
def _form_head(op: Forming, token: int, head: int, x: Floats) -> None:
    """Writes one head to `x`: padded, normed and rotated."""
    copy_padded(at(op.x, token * op.x_stride + head * op.head_stride), x, op.size, op.width)
    if op.norm == LAYER_NORM:
        total = 0.0
        for index in range(op.size):
            total += x[index]
        for index in range(op.size):
            x[index] -= total / op.size
    if op.norm != NO_NORM:
        normalize(x, op.gains, x, op.size, op.eps)
        for index in range(0, op.size, LANES):
            store(x, index, load(x, index) + load(op.bias, index))

    cosines = at(op.angles, 2 * token * op.num_pairs)
    sines = at(cosines, op.num_pairs)
    for pair in range(op.num_pairs):
        first = op.first_pair + (2 * pair if op.is_interleaved else pair)
        second = first + (1 if op.is_interleaved else op.num_pairs)
        low = x[first]
        high = x[second]
        x[first] = low * cosines[pair] - high * sines[pair]
        x[second] = high * cosines[pair] + low * sines[pair]


def form_heads(arguments: Cell[Forming], thread: Floats) -> int:
    """Carries out a `FormHeads`. Its scratch holds one head."""
    op = arguments[0]
    step = op.step[0]
    table = op.table[0]
    x = scratch_of(thread)
    num_tasks = num_row_tasks(step.num_tokens)
    while take_task(thread, num_tasks):
        for token in rows_of_task(thread, step.num_tokens):
            num_rows, num_left_over = divmod(position_of(step, token) + 1, table.rate)
            stores = step.words[HEADER_WORDS + token * TOKEN_WORDS + STORES]
            if op.is_stored and (num_left_over or not stores):
                continue
            for head in range(op.num_heads):
                _form_head(op, token, head, x)
                if op.is_stored:
                    target = at(table.pool, find_row(step, table, token, num_rows - 1))
                    for index in range(0, table.width, LANES):
                        store(target, index, load(x, index))
                else:
                    copy_floats(x, at(op.out, token * op.out_stride + head * op.size), op.size)
    return num_tasks


class Compressing(NamedTuple):
    """Holds the arguments of `compress`."""

    step: Cell[SparseTokens]
    source: Cell[PoolRows]
    size: int
    width: int  # `size`, padded
    rate: int
    num_values: int  # of a token: `size`, or twice that if groups overlap
    bias: Floats  # [rate, values], and a vector's worth more
    out: Floats
    out_stride: int


def compressing_scratch_floats(op: Compressing) -> int:
    """Counts a row of the source, a vector of slack, and a peak, mass and sum for each column."""
    return op.source[0].width + LANES + 3 * op.width


@inlined
def _compress_group(op: Compressing, token: int, scratch: Floats) -> None:
    """Takes the mean of the group that a token ends, with a running softmax in each column."""
    step = op.step[0]
    source = op.source[0]
    peaks = at(scratch, source.width + LANES)
    masses = at(peaks, op.width)
    sums = at(masses, op.width)
    for index in range(op.width):
        peaks[index] = NO_PEAK
        masses[index] = 0
        sums[index] = 0

    end = position_of(step, token) + 1
    for position in range(max(0, end - op.num_values // op.size * op.rate), end):
        # The row is widened first, since its halves need not start on whole vectors.
        row = at(source.pool, find_row(step, source, token, position))
        for index in range(0, source.width, LANES):
            store(scratch, index, load(row, index))
        half = op.num_values - op.size if position >= end - op.rate else 0
        values = at(scratch, half)
        gates = at(values, op.num_values)
        bias = at(op.bias, position % op.rate * op.num_values + half)
        for index in range(0, op.size, LANES):
            gate = load(gates, index) + load(bias, index)
            peak = maximum(gate, load(peaks, index))
            fade = exp(load(peaks, index) - peak)
            weight = exp(gate - peak)
            store(peaks, index, peak)
            store(masses, index, fma(load(masses, index), fade, weight))
            store(sums, index, fma(load(sums, index), fade, weight * load(values, index)))
    for index in range(op.size):
        op.out[token * op.out_stride + index] = sums[index] / masses[index]


def compress(arguments: Cell[Compressing], thread: Floats) -> int:
    """Carries out a `Compress`. It leaves the rows of the tokens that end no group as they were."""
    op = arguments[0]
    step = op.step[0]
    num_tasks = num_row_tasks(step.num_tokens)
    while take_task(thread, num_tasks):
        for token in rows_of_task(thread, step.num_tokens):
            if (position_of(step, token) + 1) % op.rate == 0:
                _compress_group(op, token, scratch_of(thread))
    return num_tasks

"""What the attention kernels are given: a layer, and one piece of a step for one key head."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.workers.cpu.attention_plan import Pieces
from warmfleet.workers.cpu.program import Cell
from warmfleet.workers.cpu.simd import at, per_line, prefetch
from warmfleet.workers.cpu.tasks import subroutine

MASKED = -1e30  # the score of a masked key; finite, so that differences are never NaN


class Heads(NamedTuple):
    """Says where a layer's [key heads, 2, block size, stored head size] lie in each block."""

    pool: NDArray[Any]  # [blocks, items]
    start: int
    block_size: int


class Layer(NamedTuple):
    """Describes one attention layer to the kernels."""

    step: Cell[Pieces]
    queries: Floats  # [rows, heads * size], rotated and scaled
    query_stride: int
    pool: NDArray[Any]
    layer_start: int
    block_stride: int
    block_size: int
    num_kv_heads: int
    group: int  # query heads for each key head
    head_size: int
    size: int  # of a stored head
    in_pairs: int  # whether wide tasks multiply bfloat16
    window: int  # the most keys that a query sees
    cap: float  # of scores; 0 for none
    sinks: Floats  # [heads]: the score of a key with no value


class Task(NamedTuple):
    """Holds one piece's work for one key head, with the state of its running softmax.

    A column is one query head of one row. A column's result is its `sums` over its mass.
    """

    rows: Ints  # of the piece's queries
    table: Ints  # its sequence's block table
    kv_head: int
    first_key: int
    end_key: int
    num_columns: int
    # Scratch. `queries` and `sums` start and end as [columns, size].
    queries: Floats
    sums: Floats
    peaks: Floats  # the highest score so far
    masses: Floats  # the sum of exp(score - peak)
    floors: Floats  # a column sees the keys from its floor to its limit, counted from `first_key`
    limits: Floats
    offsets: Longs  # from `find_keys`
    rest: Floats  # for the wide or the narrow kernel to use as it likes


@subroutine
def find_keys(op: Layer, task: Task, start: int, count: int, padded: int) -> None:
    """Fills `task.offsets` with where `count` keys lie in the pool, and repeats the last."""
    head = op.layer_start + task.kv_head * 2 * op.block_size * op.size
    block, offset = divmod(start, op.block_size)
    for key in range(count):
        task.offsets[key] = task.table[block] * op.block_stride + head + offset * op.size
        offset += 1
        if offset == op.block_size:
            block = block + 1
            offset = 0
    for key in range(count, padded):
        task.offsets[key] = task.offsets[count - 1]


@subroutine
def prefetch_token(op: Layer, offset: int) -> None:
    """Prefetches the key that `find_keys` found at `offset`, and its value."""
    for index in range(offset, offset + op.size, per_line(op.pool)):
        prefetch(at(op.pool, index))
        prefetch(at(op.pool, index + op.block_size * op.size))

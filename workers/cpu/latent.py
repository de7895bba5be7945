"""The calls before and after latent attention, which make it attention with one shared head.

A head's key would be `latent @ K`, and its value `latent @ V`. Neither is ever computed. The query
is multiplied by `K` instead, which *folds* it, and the attended latent by `V`:

    projected   [heads, key size + rotated]       [latent + rotated]
    folded      [heads, latent + rotated]         [normed latent + rotated]
    attended    [heads, latent]
    result      [heads, value size]
"""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Longs
from warmfleet.models.builder import LatentWeights
from warmfleet.models.config import AttentionShape
from warmfleet.workers.cpu.machine import LANES, PANEL, round_up
from warmfleet.workers.cpu.packing import PackedMatrix, pack_vector
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.rowwise import normalize
from warmfleet.workers.cpu.simd import at, load, splat, store
from warmfleet.workers.cpu.tasks import (
    inlined,
    num_row_tasks,
    rows_of_task,
    scratch_of,
    take_task,
    task_of,
)
from warmfleet.workers.cpu.tiles import THIN_PANELS, THIN_ROWS, multiply_thin, multiply_weights

_BLOCK_ROWS = 48


class HeadColumns(NamedTuple):
    """Says where in each row of an array its heads are."""

    rows: Floats
    size: int  # the columns of a head that are read or written, from its start
    stride: int  # from one head to the next


class _HeadProducts(NamedTuple):
    """Holds the arguments of `_multiply_heads`."""

    num_rows: Longs
    num_heads: int
    x: Floats
    x_stride: int
    x_head_stride: int
    panels: NDArray[Any]  # [heads, num_panels, panel_size]
    num_panels: int
    panel_size: int
    depth: int
    out: Floats
    out_stride: int
    out_head_stride: int
    width: int  # of a head's result


def multiply_heads(
    num_rows: Longs, x: HeadColumns, matrices: PackedMatrix, out: HeadColumns
) -> KernelCall:
    """Returns the call that multiplies each head of `x` by its own matrix of floats."""
    assert matrices.code is None
    arguments = _HeadProducts(
        num_rows=num_rows,
        num_heads=len(matrices.panels),
        x=x.rows,
        x_stride=x.rows.shape[1],
        x_head_stride=x.stride,
        panels=matrices.panels,
        num_panels=matrices.panels.shape[1],
        panel_size=matrices.panels[0, 0].size,
        depth=matrices.depth,
        out=out.rows,
        out_stride=out.rows.shape[1],
        out_head_stride=out.stride,
        width=out.size,
    )
    return KernelCall(_multiply_heads, arguments, _BLOCK_ROWS * PANEL)


class _Unfolded(NamedTuple):
    """Holds the arguments of `_copy_unfolded`."""

    num_rows: Longs
    queries: Floats
    query_stride: int
    latents: Floats
    latent_stride: int
    norm: Floats
    eps: float
    num_heads: int
    key_size: int
    latent_size: int
    num_rotated: int
    out: Floats
    out_stride: int


def fold(
    num_rows: Longs,
    shape: AttentionShape,
    weights: LatentWeights,
    packed_keys: PackedMatrix,
    queries: Floats,
    latents: Floats,
    out: Floats,
) -> list[KernelCall]:
    """Returns the calls that write each row's folded queries, and then its key, to `out`."""
    latent = shape.latent
    assert latent is not None
    num_rotated = shape.head_size - latent.size
    source = HeadColumns(queries, latent.key_size, stride=latent.key_size + num_rotated)
    target = HeadColumns(out, latent.size, stride=shape.head_size)
    rest = _Unfolded(
        num_rows=num_rows,
        queries=queries,
        query_stride=queries.shape[1],
        latents=latents,
        latent_stride=latents.shape[1],
        norm=pack_vector(weights.norm),
        eps=float(weights.eps),
        num_heads=shape.num_heads,
        key_size=latent.key_size,
        latent_size=latent.size,
        num_rotated=num_rotated,
        out=out,
        out_stride=out.shape[1],
    )
    return [
        multiply_heads(num_rows, source, packed_keys, target),
        KernelCall(_copy_unfolded, rest, round_up(latent.size, LANES)),
    ]


@inlined
def _copy(target: Floats, source: Floats, count: int) -> None:
    """Copies exactly `count` floats, since what follows them may be another thread's."""
    whole = count // LANES * LANES
    for index in range(0, whole, LANES):
        store(target, index, load(source, index))
    for index in range(whole, count):
        target[index] = source[index]


@inlined
def _write_panel(op: _HeadProducts, out: Floats, sums: Floats, count: int, panel: int) -> None:
    """Writes one panel's `sums`, [count, PANEL], to its columns of a head."""
    num_columns = min(PANEL, op.width - panel * PANEL)
    for row in range(count):
        _copy(at(out, row * op.out_stride + panel * PANEL), at(sums, row * PANEL), num_columns)


def _multiply_heads(arguments: Cell[_HeadProducts], thread: Floats) -> int:
    """Runs the heads' products. A task is one head and one block of rows."""
    op = arguments[0]
    sums = scratch_of(thread)
    num_blocks = (op.num_rows[0] + _BLOCK_ROWS - 1) // _BLOCK_ROWS
    num_tasks: int = op.num_heads * num_blocks
    while take_task(thread, num_tasks):
        head, block = divmod(task_of(thread), num_blocks)
        first_row = block * _BLOCK_ROWS
        count = min(_BLOCK_ROWS, op.num_rows[0] - first_row)
        x = at(op.x, first_row * op.x_stride + head * op.x_head_stride)
        out = at(op.out, first_row * op.out_stride + head * op.out_head_stride)
        size = op.panel_size
        first = 0
        # A row or two wait on memory, so they read several panels at once.
        while count <= THIN_ROWS and first + THIN_PANELS <= op.num_panels:
            b = at(op.panels, (head * op.num_panels + first) * size)
            multiply_thin(sums, x, op.x_stride, b, size, count, op.depth, 0, 0)
            for index in range(THIN_PANELS):
                _write_panel(op, out, at(sums, index * count * PANEL), count, first + index)
            first += THIN_PANELS
        for panel in range(first, op.num_panels):
            b = at(op.panels, (head * op.num_panels + panel) * size)
            multiply_weights(sums, x, op.x_stride, b, size, count, op.depth, False, 0, 0, sums)
            _write_panel(op, out, sums, count, panel)
    return num_tasks


def _copy_unfolded(arguments: Cell[_Unfolded], thread: Floats) -> int:
    """Writes what no product does: the normed latent, and the parts that will be rotated."""
    op = arguments[0]
    size = op.latent_size
    head_size = size + op.num_rotated
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            out = at(op.out, row * op.out_stride)
            for head in range(op.num_heads):
                query = at(
                    op.queries, row * op.query_stride + head * (op.key_size + op.num_rotated)
                )
                _copy(at(out, head * head_size + size), at(query, op.key_size), op.num_rotated)

            # A norm takes whole vectors, so it gets a copy that ends in zeros.
            source = at(op.latents, row * op.latent_stride)
            latent = scratch_of(thread)
            store(latent, (size - 1) // LANES * LANES, splat(0))
            _copy(latent, source, size)
            normalize(latent, op.norm, latent, size, op.eps)
            key = at(out, op.num_heads * head_size)
            _copy(key, latent, size)
            _copy(at(key, size), at(source, size), op.num_rotated)
    return num_tasks

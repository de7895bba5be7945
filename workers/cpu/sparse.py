"""Turns the operations of sparse attention into kernel calls."""

from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import Floats, Ints
from warmfleet.models.config import PoolTable, Rope
from warmfleet.models.mixers.sparse import (
    Attend,
    Compress,
    FormHeads,
    MultiplyHeads,
    Operation,
    Select,
    SparseShape,
    SparseSpec,
)
from warmfleet.workers.cpu import sparse_attention, sparse_rows
from warmfleet.workers.cpu.bfloat16 import Input
from warmfleet.workers.cpu.latent import HeadColumns, multiply_heads
from warmfleet.workers.cpu.machine import LANES, PANEL, round_up
from warmfleet.workers.cpu.mixer import MixerContext
from warmfleet.workers.cpu.packing import pack_vector
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.softmax import NO_PEAK, TO_BASE_2
from warmfleet.workers.cpu.sparse_rows import NO_COLUMN, PoolRows, SparseTokens
from warmfleet.workers.runner import row_tables
from warmfleet.workers.runner.plan import StepPlan

_TASKS_PER_THREAD = 2  # in a step of few tokens
_NORMS = {"rms": sparse_rows.RMS_NORM, "layer": sparse_rows.LAYER_NORM}
_NO_FLOATS: Floats = np.zeros((0, 0), np.float32)


class _Angles(NamedTuple):
    """Names the cosines and sines that some rotations share."""

    rope: Rope
    sign: int
    lag: int


class SparseCalls:
    """The `CpuMixer` of sparse attention."""

    def __init__(self, shape: SparseShape, context: MixerContext) -> None:
        self._context = context
        self._products = context.products
        self._step = Cell(SparseTokens(row_tables.padding(0), num_tokens=0, num_parts=1))
        self._angles: dict[_Angles, Floats] = {}
        self._layer = 0  # whose calls are being added
        self._values: dict[str, Input] = {}  # of that layer

    def prepare(self, plan: StepPlan, wanted: Ints) -> None:
        """Gives the calls the step's tables, and its cosines and sines."""
        context = self._context
        num_tokens = len(plan.positions)
        num_threads = min(context.threads.num_threads, context.threads.max_threads)
        num_parts = -(-_TASKS_PER_THREAD * num_threads // num_tokens) if num_threads > 1 else 1
        words = row_tables.list_tables(plan, context.config, context.pool.layout)
        positions = row_tables.tokens_of(words, num_tokens)[:, row_tables.POSITION]
        self._step.set(SparseTokens(words, num_tokens, num_parts))
        for (rope, sign, lag), table in self._angles.items():
            # The product is rounded to float32 as in transformers, which shows at far positions.
            frequencies = np.array(rope.frequencies, np.float32)
            angles = (positions - lag).astype(np.float32)[:, None] * frequencies
            table[:num_tokens, 0] = np.cos(angles) * np.float32(rope.factor)
            table[:num_tokens, 1] = np.sin(angles) * np.float32(sign * rope.factor)

    def add_layer(self, spec: SparseSpec, *inputs: Input) -> Input:
        """Appends the calls of each operation."""
        self._layer = spec.layer
        self._values = dict(zip(spec.inputs, inputs, strict=True))
        for op in spec.operations:
            self._products.stages += self._calls_of(op)
        return self._values[spec.result]

    def _calls_of(self, op: Operation) -> list[KernelCall]:
        match op:
            case FormHeads():
                return [self._form_heads(op)]
            case Compress():
                return [self._compress(op)]
            case Select():
                return self._select(op)
            case Attend():
                return [self._attend(op)]
            case MultiplyHeads():
                return [self._multiply_heads(op)]

    def _form_heads(self, op: FormHeads) -> KernelCall:
        x = self._values[op.source].floats
        table = op.target if isinstance(op.target, PoolTable) else None
        out = _NO_FLOATS if table else self._new_value(str(op.target), op.count * op.size)
        norm = op.norm
        bias = np.zeros(op.size, np.float32) if norm is None or norm.bias is None else norm.bias
        rotation = op.rotation
        angles = _NO_FLOATS
        if rotation:
            size = (self._context.max_num_rows, 2, rotation.num_pairs)
            key = _Angles(rotation.rope, rotation.sign, rotation.lag)
            angles = self._angles.setdefault(key, np.zeros(size, np.float32))
        arguments = sparse_rows.Forming(
            step=self._step,
            x=x[:1, op.start :],  # One row is contiguous, as a cell requires.
            x_stride=x.shape[1],
            head_stride=op.stride or op.size,
            num_heads=op.count,
            size=op.size,
            width=table.padded_width if table else round_up(op.size, LANES),
            norm=_NORMS[norm.kind] if norm else sparse_rows.NO_NORM,
            eps=float(norm.eps if norm else 0),
            gains=pack_vector(norm.gains) if norm else _NO_FLOATS,
            bias=pack_vector(bias),
            angles=angles,
            num_pairs=rotation.num_pairs if rotation else 0,
            first_pair=rotation.first if rotation else 0,
            is_interleaved=bool(rotation and rotation.is_interleaved),
            is_stored=table is not None,
            table=self._rows_of(table),
            out=out,
            out_stride=out.shape[1],
        )
        return KernelCall(sparse_rows.form_heads, arguments, arguments.width)

    def _compress(self, op: Compress) -> KernelCall:
        out = self._new_value(op.target, op.size)
        arguments = sparse_rows.Compressing(
            step=self._step,
            source=self._rows_of(op.source),
            size=op.size,
            width=round_up(op.size, LANES),
            rate=op.rate,
            num_values=op.bias.shape[1],
            bias=np.pad(op.bias.ravel(), (0, LANES)),
            out=out,
            out_stride=out.shape[1],
        )
        scratch_floats = sparse_rows.compressing_scratch_floats(arguments)
        return KernelCall(sparse_rows.compress, arguments, scratch_floats)

    def _select(self, op: Select) -> list[KernelCall]:
        context = self._context
        queries = self._values[op.queries].floats
        weights = self._values[op.weights].floats
        chosen = self._selection(op.count)
        max_parts = context.max_num_rows + _TASKS_PER_THREAD * context.threads.max_threads
        heaps = self._products.buffer("indexer's heaps", 2 * op.count, max_parts).floats
        arguments = sparse_attention.Selecting(
            step=self._step,
            keys=self._rows_of(op.keys),
            queries=queries,
            query_stride=queries.shape[1],
            weights=weights,
            weight_stride=weights.shape[1],
            num_heads=op.num_heads,
            size=op.keys.width,
            num_chosen=op.count,
            heaps=heaps.view(np.int64),
            chosen=chosen,
            chosen_stride=chosen.shape[1],
        )
        scratch_floats = sparse_attention.selecting_scratch_floats(arguments)
        return [
            KernelCall(sparse_attention.rank_rows, arguments, scratch_floats),
            KernelCall(sparse_attention.pick_rows, arguments, 2 * op.count),
        ]

    def _attend(self, op: Attend) -> KernelCall:
        queries = self._values[op.queries].floats
        extra_queries = self._values[op.extra_queries].floats if op.extra else _NO_FLOATS
        chosen = self._selection(op.num_selected)
        out = self._new_value(op.target, op.num_heads * op.size)
        sinks = np.full(op.num_heads, NO_PEAK) if op.sinks is None else op.sinks * TO_BASE_2
        arguments = sparse_attention.Attending(
            step=self._step,
            recent=self._rows_of(op.recent),
            window=op.window,
            distant=self._rows_of(op.distant),
            num_selected=op.num_selected,
            chosen=chosen,
            chosen_stride=chosen.shape[1],
            extra=self._rows_of(op.extra),
            queries=queries,
            query_stride=queries.shape[1],
            extra_queries=extra_queries,
            extra_stride=extra_queries.shape[1],
            num_heads=op.num_heads,
            size=op.size,
            extra_size=op.extra.width if op.extra else 0,
            width=round_up(op.size, PANEL),
            scale=float(op.scale * TO_BASE_2),
            sinks=sinks.astype(np.float32),
            out=out,
            out_stride=out.shape[1],
        )
        scratch_floats = sparse_attention.attending_scratch_floats(arguments)
        return KernelCall(sparse_attention.attend_rows, arguments, scratch_floats)

    def _multiply_heads(self, op: MultiplyHeads) -> KernelCall:
        height, depth = op.matrices[0].shape
        source = HeadColumns(self._values[op.source].floats, depth, op.stride)
        out = self._new_value(op.target, len(op.matrices) * height)
        matrices = self._products.pack(*op.matrices)
        return multiply_heads(
            self._products.rows, source, matrices, HeadColumns(out, height, height)
        )

    def _new_value(self, name: str, width: int) -> Floats:
        self._values[name] = self._products.buffer(f"sparse {name}", width)
        return self._values[name].floats

    def _selection(self, count: int) -> Ints:
        """Returns the buffer of the chosen rows, which layers of all shapes share."""
        return self._products.buffer("selection", count).floats.view(np.int32)

    def _rows_of(self, table: PoolTable | None) -> Cell[PoolRows]:
        """Returns where the layer's table lies. One that is absent has a width of 0."""
        pool = self._context.pool
        blocks = pool.blocks
        if table is None:
            return Cell(PoolRows(blocks, 0, 0, pool.block_size, width=0, rate=1, column=NO_COLUMN))
        if table.is_precise and blocks.itemsize == 1:
            blocks = blocks.view(np.uint16)
        place = pool.layout.table_places[self._layer, table.name]
        rows = PoolRows(
            pool=blocks,
            block_stride=blocks.shape[1],
            start=place.offset // blocks.itemsize,
            block_size=pool.block_size,
            width=table.padded_width,
            rate=table.rate,
            column=NO_COLUMN if place.column is None else place.column,
        )
        return Cell(rows)

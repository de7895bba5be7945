"""Makes the calls of attention over the paged pool, and gives them each step's plan.

`attention_plan` cuts a step into pieces, and `attention_task` has the kernels that run them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.models.builder import AttentionSpec
from warmfleet.models.config import AttentionShape
from warmfleet.models.layout import KvPlace
from warmfleet.models.shard import Peers
from warmfleet.workers.cpu.attention_keys import Heads
from warmfleet.workers.cpu.attention_plan import NO_PIECES, Pieces, Planner
from warmfleet.workers.cpu.attention_task import Layer, attend, merge_partials, scratch_floats
from warmfleet.workers.cpu.latent import HeadColumns, fold, multiply_heads
from warmfleet.workers.cpu.machine import LANES, PANEL, activations, aligned_zeros, round_up
from warmfleet.workers.cpu.packing import PackedMatrix
from warmfleet.workers.cpu.program import Cell, KernelCall, Stage, Threads
from warmfleet.workers.cpu.rotary import Rotary
from warmfleet.workers.cpu.rowwise import Elementwise, ReplacedNorm, elementwise
from warmfleet.workers.cpu.sizing import stored_head_size
from warmfleet.workers.cpu.softmax import NO_PEAK, SUMS, TO_BASE_2
from warmfleet.workers.runner.plan import StepPlan


class Attention:
    """Makes the calls of the attention layers of one shape. `pool` is [blocks, items].

    Latent attention needs `pack` for its matrices, and a norm over all heads needs any `peers`.
    """

    def __init__(
        self,
        shape: AttentionShape,
        eps: float,
        pool: NDArray[Any],
        block_size: int,
        max_num_rows: int,
        threads: Threads,
        in_bfloat16: bool,
        pack: Callable[..., PackedMatrix] | None = None,
        peers: Peers | None = None,
        num_ranks: int = 1,
    ) -> None:
        self._shape = shape
        self._eps = eps
        self._pack = pack
        self._peers = peers
        self._num_ranks = num_ranks
        self._pool = pool
        self._block_size = block_size
        self._max_num_rows = max_num_rows
        is_whole_lines = stored_head_size(shape) % 32 == 0
        # In bfloat16, queries and weights are rounded before their products, as in transformers.
        rounds = in_bfloat16 and pool.dtype == np.uint16 and is_whole_lines
        self._operands = np.zeros(0, np.uint16 if rounds else np.float32)
        self._rotary = Rotary(shape, eps, max_num_rows)
        self._planner = Planner(shape, block_size, max_num_rows, threads)
        self._width = round_up(shape.value_size, PANEL)
        self.output = activations(max_num_rows, shape.num_heads * shape.output_size)
        self._attended = self.output
        if shape.latent:
            self._folded = activations(max_num_rows, (shape.num_heads + 1) * shape.head_size)
            self._attended = activations(max_num_rows, shape.num_heads * shape.value_size)
        num_records = self._planner.max_partials * shape.num_heads
        self._partials = aligned_zeros((num_records, SUMS + self._width))
        # What changes at each step. Layers differ in their block table (`KvPlace.column`), and the
        # last one also in that only the wanted rows attend.
        self._kv_slots: dict[int | None, Longs] = {}  # by table
        self._pieces: dict[bool, dict[int | None, Cell[Pieces]]] = {}  # by `only_wanted`, table

    def prepare(self, plan: StepPlan, wanted: Ints) -> None:
        """Gives the calls of all layers the step's positions, slots and pieces."""
        self._rotary.prepare(plan)
        views = {}
        for table, kv_slots in self._kv_slots.items():
            views[table] = plan if table is None else plan.for_column(table, self._block_size)
            kv_slots[: len(plan.positions)] = views[table].kv_slots

        # The views differ only in their blocks, so one plan serves all.
        shared = self._planner.find_shared(plan)
        planned: dict[int, Pieces] = {}  # by the number of rows; in a decode, all rows are wanted
        for only_wanted, cells in self._pieces.items():
            rows = wanted if only_wanted else np.arange(len(plan.positions), dtype=np.int32)
            if len(rows) not in planned:
                planned[len(rows)] = self._planner.plan(plan, rows, shared)
            for table, cell in cells.items():
                block_tables = np.ascontiguousarray(views[table].block_tables, np.int32)
                cell.set(planned[len(rows)]._replace(block_tables=block_tables))

    def calls(
        self,
        spec: AttentionSpec,
        place: KvPlace,
        num_rows: Longs,
        qkv: Floats,
        only_wanted: bool,
        replaced_norms: Sequence[Cell[ReplacedNorm]] = (),
        kv: Floats | None = None,
    ) -> list[Stage]:
        """Returns one layer's calls, which store its keys and values and fill `output`.

        `replaced_norms` go with the spec's `head_norms`. Latent attention has only its queries in
        `qkv`, and its latents in `kv`.
        """
        shape = self._shape
        calls: list[Stage] = []
        if spec.wide_norms:
            calls.append(self._wide_norms(spec.wide_norms, num_rows, qkv))
        if spec.latent:
            assert self._pack is not None
            assert kv is not None
            keys = self._pack(*spec.latent.keys)
            calls += fold(num_rows, shape, spec.latent, keys, qkv, kv, self._folded)
            qkv = self._folded

        heads = self._heads_at(place)
        kv_slots = self._kv_slots.setdefault(place.column, np.zeros(self._max_num_rows, np.int64))
        step = self._pieces.setdefault(only_wanted, {}).setdefault(place.column, Cell(NO_PIECES))
        kv_scales = self._kv_scales(spec)
        layer = self._describe_layer(spec, heads, step, value_scale=kv_scales[1])
        max_columns = self._planner.max_piece_rows * layer.group
        calls += [
            self._rotary.call(spec, num_rows, qkv, heads, kv_slots, kv_scales, replaced_norms),
            KernelCall(attend, layer, scratch_floats(layer, max_columns)),
            KernelCall(merge_partials, layer),
        ]

        if spec.latent:
            assert self._pack is not None
            attended = HeadColumns(self._attended, shape.value_size, stride=shape.value_size)
            results = HeadColumns(self.output, shape.output_size, stride=shape.output_size)
            values = self._pack(*spec.latent.values)
            calls.append(multiply_heads(num_rows, attended, values, results))
        if spec.is_gated:
            width = shape.num_heads * shape.head_size
            gates = qkv[:, width + 2 * spec.shape.num_stored_heads * shape.head_size :]
            calls.append(elementwise(num_rows, Elementwise.GATE, self.output, width, gates))
        return calls

    def _heads_at(self, place: KvPlace) -> Heads:
        size = stored_head_size(self._shape)
        return Heads(
            pool=self._pool,
            block_stride=self._pool.shape[1],
            start=place.offset // self._pool.itemsize,
            block_size=self._block_size,
            size=size,
            to_value=0 if self._shape.latent else self._block_size * size,
            value_size=round_up(self._shape.value_size, LANES),
        )

    def _kv_scales(self, spec: AttentionSpec) -> tuple[float, float]:
        """Returns what keys and values are divided by in the pool."""
        if spec.kv_scales is None or self._pool.itemsize > 1:
            return 1.0, 1.0
        key_scale, value_scale = spec.kv_scales
        return key_scale, key_scale if spec.latent else value_scale

    def _wide_norms(self, norms: tuple[Floats, Floats], num_rows: Longs, qkv: Floats) -> Stage:
        """Returns a stage that norms all queries of a row together, and all its keys, in place."""
        num_queries, num_keys = map(len, norms)

        def normalize() -> None:
            rows = qkv[: num_rows[0]]
            parts = rows[:, :num_queries], rows[:, num_queries : num_queries + num_keys]
            squares = np.stack([np.square(part).mean(1) for part in parts], 1)  # [rows, 2]
            # Each rank has as many heads, so the mean of their means is that of all.
            if self._peers is not None:
                self._peers.all_reduce(squares)
                squares /= self._num_ranks
            factors = 1 / np.sqrt(squares + np.float32(self._eps))
            for index, part in enumerate(parts):
                part *= factors[:, index, None]
                part *= norms[index]

        return normalize

    def _describe_layer(
        self, spec: AttentionSpec, heads: Heads, step: Cell[Pieces], value_scale: float
    ) -> Layer:
        shape = self._shape
        queries = self._rotary.queries
        sinks = np.full(shape.num_heads, NO_PEAK) if spec.sinks is None else spec.sinks * TO_BASE_2
        return Layer(
            step=step,
            heads=Cell(heads),
            queries=queries,
            query_stride=queries.shape[1],
            operands=self._operands,
            num_kv_heads=shape.num_kv_heads,
            group=shape.num_heads // shape.num_kv_heads,
            value_size=shape.value_size,
            key_width=round_up(heads.size, PANEL),
            width=self._width,
            cap=float(shape.soft_cap * TO_BASE_2),
            sinks=sinks.astype(np.float32),
            partials=self._partials,
            out=self._attended,
            out_stride=self._attended.shape[1],
            value_scale=float(value_scale),
        )

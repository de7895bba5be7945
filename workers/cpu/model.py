"""Builds a model as lists of kernel calls over buffers that are made once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Tokens
from warmfleet.models.builder import AttentionSpec, Builder, DeltaNetSpec, Normed, Product, Term
from warmfleet.models.config import AttentionShape
from warmfleet.models.layout import BlockLayout
from warmfleet.models.matrix import Matrix
from warmfleet.models.replacements import ABSENT_TOKEN_LOGIT, Replaceable
from warmfleet.models.shard import Peers
from warmfleet.models.weights import Weights
from warmfleet.workers.cpu.attention import Attention
from warmfleet.workers.cpu.bfloat16 import Input, has_fast_products
from warmfleet.workers.cpu.delta_net import DeltaStates
from warmfleet.workers.cpu.linear import Finish, linear
from warmfleet.workers.cpu.lora_slots import CpuAdapters
from warmfleet.workers.cpu.machine import activations
from warmfleet.workers.cpu.packing import PackedMatrix
from warmfleet.workers.cpu.products import Products
from warmfleet.workers.cpu.program import Threads
from warmfleet.workers.cpu.replacements import CpuHead
from warmfleet.workers.cpu.rowwise import Change, change
from warmfleet.workers.cpu.sizing import COMPUTE_TYPES, LOGIT_ROWS
from warmfleet.workers.runner.plan import NO_ADAPTER, StepPlan


class PoolMemory(NamedTuple):
    blocks: NDArray[Any]  # [blocks, items], in the type of the keys and values
    block_size: int
    layout: BlockLayout


class _Table(NamedTuple):
    matrix: PackedMatrix
    scale: float
    out: Floats


class CpuModel(Builder[Input]):
    def __init__(
        self,
        weights: Weights,
        dtype: str,
        pool: PoolMemory,
        max_num_rows: int,
        threads: Threads,
        peers: Peers | None,
        adapters: CpuAdapters | None = None,
    ) -> None:
        self._config = config = weights.config
        self._pool, self._max_num_rows = pool, max_num_rows
        self._threads, self._peers, self._vocab_rows = threads, peers, weights.vocab_rows
        self._adapters, self._item_bytes = adapters, np.dtype(COMPUTE_TYPES[dtype]).itemsize
        self._slots: Ints | None = None  # of the step's tokens, if any has an adapter
        # A program goes when its adapter leaves the slot, and the head's memory with it.
        self._adapter_heads: WeakKeyDictionary[CpuHead, Callable[[], None]] = WeakKeyDictionary()
        self._rounds = dtype == "bfloat16" and has_fast_products()

        # What changes at each step. Past its cache write, the last layer has only the wanted rows.
        self._num_rows, self._num_wanted, self._num_logits = np.zeros((3, 1), np.int64)
        self._wanted = np.zeros(max_num_rows, np.int32)

        num_rows = max(max_num_rows, LOGIT_ROWS)
        self._products = Products(
            self._num_rows, num_rows, config.norm_eps, COMPUTE_TYPES[dtype], self._rounds, adapters
        )
        self._stream = self._products.buffer("stream", config.hidden_size)
        self._last_states = self._products.buffer("last states", config.hidden_size, LOGIT_ROWS)
        self._logits = activations(LOGIT_ROWS, len(self._vocab_rows))
        self._tables: list[_Table] = []  # the embedding first
        self._attentions: dict[AttentionShape, tuple[Attention, Input]] = {}
        self._delta_net: DeltaStates | None = None
        self._num_totals = 0
        weights.build(self)

    def forward(self, plan: StepPlan, wanted: Ints) -> None:
        """Writes the step's keys and values, and keeps the last states of the rows `wanted`."""
        self._num_rows[0], self._num_wanted[0] = len(plan.token_ids), len(wanted)
        self._wanted[: len(wanted)] = wanted
        if self._adapters:
            self._slots = slots = plan.token_adapters()
            self._adapters.all_rows.set(slots)
            self._adapters.wanted_rows.set(None if slots is None else slots[wanted])
        self._embed_tokens(plan.token_ids)
        for attention, _ in self._attentions.values():
            attention.prepare(plan, wanted)
        if self._delta_net is not None:
            self._delta_net.prepare(plan)
        self._run_layers()

    def compute_logits(self, rows: Ints) -> Floats | None:
        """For at most LOGIT_ROWS of the wanted rows; None on all ranks but the first.

        The result may be padded, and is valid until the next call.
        """
        heads = self._adapters.replacements.heads if self._adapters else {}
        if not heads or self._slots is None:
            return self._logits_of(rows, self._run_head)
        slots = self._slots[rows]
        slots[~np.isin(slots, list(heads))] = NO_ADAPTER

        # Each head runs on its own rows, and in the same order on all ranks.
        logits = None
        for slot in np.unique(slots).tolist():
            head, is_own = heads.get(slot), slots == slot
            part = self._logits_of(rows[is_own], self._program_of(head) if head else self._run_head)
            if part is None:
                continue
            if logits is None:
                logits = np.empty((len(rows), part.shape[1]), np.float32)
            logits[is_own] = part
            if head and head.num_tokens is not None:
                logits[is_own, head.num_tokens : self._config.vocab_size] = ABSENT_TOKEN_LOGIT
        return logits

    def _program_of(self, head: CpuHead) -> Callable[[], None]:
        if head not in self._adapter_heads:
            norm = self._final_norm if head.norm is None else head.norm
            self._adapter_heads[head] = self._head_program(norm, head.matrix or self._head_matrix)
        return self._adapter_heads[head]

    def _logits_of(self, rows: Ints, run_head: Callable[[], None]) -> Floats | None:
        self._num_logits[0] = len(rows)
        places = np.searchsorted(self._wanted[: self._num_wanted[0]], rows)
        self._last_states.floats[: len(rows)] = self._stream.floats[places]
        run_head()
        logits = self._logits[: len(rows)]
        if self._peers is None:
            return logits
        return self._peers.gather_columns(np.ascontiguousarray(logits[:, : len(self._vocab_rows)]))

    def _embed_tokens(self, token_ids: Tokens) -> None:
        for table in self._tables:
            self._look_up(table, token_ids, table.out[: len(token_ids)])
        if self._adapters is None or self._slots is None:
            return
        embedding = self._tables[0]
        for slot, matrix in sorted(self._adapters.replacements.embeddings.items()):
            if len(rows := np.flatnonzero(self._slots == slot)):
                own = np.zeros((len(rows), embedding.out.shape[1]), np.float32)
                self._look_up(embedding._replace(matrix=matrix), token_ids[rows], own)
                embedding.out[rows] = own

    def _look_up(self, table: _Table, token_ids: Tokens, out: Floats) -> None:
        size, scale = table.matrix.depth, np.float32(table.scale)
        if self._peers is None:
            np.multiply(table.matrix.rows(token_ids), scale, out=out[:, :size])
            return
        rows = token_ids - self._vocab_rows.start
        ours = (rows >= 0) & (rows < len(self._vocab_rows))
        out.fill(0)
        out[ours, :size] = table.matrix.rows(rows[ours]) * scale
        self._peers.all_reduce(out)

    def embed(self, table: Matrix, scale: float = 1.0) -> Input:
        self._add_table(table, scale, self._stream)
        return self._stream

    def layer_inputs(
        self, table: Matrix, scale: float, context: Product[Input], norm: Floats, eps: float
    ) -> Input:
        width, count = table.shape[1], self._num_rows
        inputs = self._products.buffer("layer inputs", width)
        self._add_table(table, scale, inputs)
        projected = self._products.into("context", context)

        def add_normed_context() -> None:
            runs = projected[: count[0], :width].reshape(count[0], -1, len(norm))
            runs = runs / np.sqrt(np.square(runs).mean(2, keepdims=True) + np.float32(eps)) * norm
            inputs.floats[: count[0], :width] += runs.reshape(count[0], width)

        self._products.stages.append(add_normed_context)
        return inputs

    def attention(self, qkv: Product[Input], spec: AttentionSpec) -> Input:
        shape, products, pool = replace(spec.shape, kv_layer=None), self._products, self._pool
        if shape not in self._attentions:
            sizes = (pool.blocks, pool.block_size, self._max_num_rows)
            made = Attention(shape, self._config.norm_eps, *sizes, self._threads, self._rounds)
            self._attentions[shape] = made, Input(made.output, self._rounds)
        (attention, out), place = self._attentions[shape], pool.layout.places[spec.layer]
        is_last = spec.layer == self._config.num_layers - 1
        projected = products.into("projected", qkv)
        norms = [products.offer_norm(weight) for weight in spec.head_norms or ()]
        products.stages += attention.calls(spec, place, products.rows, projected, is_last, norms)
        if is_last:
            self._keep_wanted_rows(out)
        return out

    def recurrent(self, qkvz: Product[Input], ba: Product[Input], spec: DeltaNetSpec) -> Input:
        config, products, pool = self._config, self._products, self._pool
        if self._delta_net is None:
            floats = pool.blocks.view(np.float32)
            self._delta_net = DeltaStates(floats, pool.layout.rows_per_block, config.norm_eps)
        inputs = products.into("projected", qkvz), products.into("rates", ba)
        out = products.buffer("recalled", spec.shape.num_value_heads * spec.shape.value_size)
        first_row = config.first_state_row(spec.layer)
        norm = products.offer_norm(spec.norm)
        products.stages.append(self._delta_net.call(spec, first_row, *inputs, out.floats, norm))
        if spec.layer == config.num_layers - 1:
            self._keep_wanted_rows(out)
        return out

    def add(self, x: Input, *terms: Term[Input], scale: float = 1.0) -> Input:
        products, first = self._products, terms[0]
        if len(terms) == 1 and scale == 1 and self._peers is None and not isinstance(first, Normed):
            products.write(first, x.floats, Finish.ADD)
        else:
            self._add_to(x.floats, self.total(*terms).floats, scale)
        self._num_totals = 0
        products.forget_norm()
        return x

    def total(self, *terms: Term[Input]) -> Input:
        products, size = self._products, self._config.hidden_size
        self._num_totals += 1
        total = products.buffer(f"total {self._num_totals}", size)
        parts = [term for term in terms if not isinstance(term, Normed)]
        for index, part in enumerate(parts):
            products.write(part, total.floats, Finish.ADD if index else Finish.SET)
        if parts and self._peers is not None:
            self._sum_over_ranks(self._peers, total.floats)
        norms = [term for term in terms if isinstance(term, Normed)]
        if not parts:
            products.norm(norms.pop(0), total.floats)
        for normed in norms:
            products.norm(normed, term := products.buffer("term", size).floats)
            self._add_to(total.floats, term)
        return total

    def logits(self, x: Normed[Input], head: Matrix | None, soft_cap: float = 0.0) -> None:
        self._run_layers = self._threads.program(self._products.stages)
        self._head_matrix = self._tables[0].matrix if head is None else self._products.pack(head)
        # A plain array has no origin. An adapter's final norm is part of its head's program.
        self._final_norm, self._soft_cap = np.asarray(x.weight), soft_cap
        self._run_head = self._head_program(self._final_norm, self._head_matrix)
        if self._adapters:
            rows, is_tied = self._vocab_rows, head is None
            tables = Replaceable.of_family(self._config, rows, is_tied, self._item_bytes)
            self._adapters.replacements.offer_tables(tables, rows, x.weight)

    def _head_program(self, norm: Floats, matrix: PackedMatrix) -> Callable[[], None]:
        """Returns a program of its own, over the rows that `_logits_of` has gathered."""
        products, out, soft_cap = self._products, self._logits, self._soft_cap
        products.stages, products.rows = [], self._num_logits
        normed = products.feed(Normed(self._last_states, norm), matrix)
        products.stages.append(linear(products.rows, normed, matrix, out))
        if soft_cap:
            width = len(self._vocab_rows)
            products.stages.append(change(products.rows, Change.CAP, out, width, out, soft_cap))
        stages, products.stages = products.stages, []
        return self._threads.program(stages)

    def _add_table(self, table: Matrix, scale: float, out: Input) -> None:
        floats = table if table.scales is None else Matrix(table.float32())
        self._tables.append(_Table(self._products.pack(floats), scale, out.floats))

    def _add_to(self, x: Floats, other: Floats, scale: float = 1.0) -> None:
        products, size = self._products, self._config.hidden_size
        products.stages.append(change(products.rows, Change.ADD, x, size, other, scale))

    def _sum_over_ranks(self, peers: Peers, part: Floats) -> None:
        count = self._products.rows

        def sum_over_ranks() -> None:
            if count[0]:
                peers.all_reduce(part[: count[0]])

        self._products.stages.append(sum_over_ranks)

    def _keep_wanted_rows(self, mixed: Input) -> None:
        buffers = [mixed.floats, *(table.out for table in self._tables)]
        wanted, count = self._wanted, self._num_wanted

        def move_wanted_rows_to_the_top() -> None:
            for buffer in buffers:
                buffer[: count[0]] = buffer[wanted[: count[0]]]

        self._products.stages.append(move_wanted_rows_to_the_top)
        self._products.rows = count
        if self._adapters:
            self._adapters.rows = self._adapters.wanted_rows
        self._products.forget_norm()

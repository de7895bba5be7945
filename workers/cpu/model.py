"""Builds a model as lists of kernel calls over buffers that are made once."""

from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Longs, Tokens
from warmfleet.core.errors import ModelError
from warmfleet.workers.cpu.attention import Attention
from warmfleet.workers.cpu.attention_plan import NO_PIECES, Planner
from warmfleet.workers.cpu.bfloat16 import Input, has_fast_products
from warmfleet.workers.cpu.linear import SCRATCH_FLOATS, Finish, linear
from warmfleet.workers.cpu.memory import Arena, activations
from warmfleet.workers.cpu.packing import PackedMatrix, interleave, pack, pack_vector
from warmfleet.workers.cpu.program import Cell, Stage, Threads
from warmfleet.workers.cpu.rowwise import Rotary, rms_norm
from warmfleet.workers.cpu.sizing import LOGIT_ROWS
from warmfleet.workers.models.builder import (
    SILU,
    AttentionSpec,
    Builder,
    DeltaNetSpec,
    Gated,
    GatedInput,
    Normed,
    Product,
    Term,
)
from warmfleet.workers.models.matrix import Matrix
from warmfleet.workers.models.shard import Peers
from warmfleet.workers.models.weights import Weights
from warmfleet.workers.runner.plan import StepPlan


class CpuModel(Builder[Input]):
    """`pool` is [blocks, layers, key heads, 2, block size, stored head size]."""

    def __init__(
        self,
        weights: Weights,
        pool: NDArray[Any],
        max_num_rows: int,
        threads: Threads,
        peers: Peers | None,
    ) -> None:
        self._config = config = weights.config
        self._dtype, self._threads, self._peers = pool.dtype, threads, peers
        self._vocab_rows = weights.vocab_rows
        self._arena = Arena()
        self._planner = Planner(config, pool.shape[-2], max_num_rows, threads)
        self._rotary = Rotary(config, pool, max_num_rows)
        rounds = pool.dtype == np.uint16 and has_fast_products()
        self._attention = Attention(config, pool, self._planner, rounds)
        num_rows = max(max_num_rows, LOGIT_ROWS)
        self._hidden = activations(num_rows, config.hidden_size)
        self._residual = Input(self._hidden, may_round=False)
        self._branch = activations(num_rows, config.hidden_size)  # enters or leaves a sublayer
        num_heads = config.num_heads + 2 * config.num_kv_heads
        self._qkv = activations(num_rows, num_heads * config.head_size)
        self._queries = activations(num_rows, config.num_heads * pool.shape[-1])
        self._logits = activations(LOGIT_ROWS, len(self._vocab_rows))
        self._normed = Input(self._branch, rounds)
        self._attended = Input(self._attention.output, rounds)
        self._inner = Input(activations(num_rows, config.intermediate_size), rounds)

        # What changes at each step. Past its cache write, the last layer has only the wanted rows.
        self._num_rows, self._num_wanted, self._num_logits = np.zeros((3, 1), np.int64)
        self._pieces, self._wanted_pieces = Cell(NO_PIECES), Cell(NO_PIECES)
        self._wanted = np.zeros(max_num_rows, np.int32)

        self._stages: list[Stage] = []
        self._rows = self._num_rows  # the count that the next stages go by
        weights.build(self)

    def forward(self, plan: StepPlan, wanted: Ints) -> None:
        """Writes the step's keys and values, and keeps the last states of the rows `wanted`."""
        num_rows = len(plan.token_ids)
        self._num_rows[0], self._num_wanted[0] = num_rows, len(wanted)
        self._wanted[: len(wanted)] = wanted
        self._look_up(plan.token_ids)
        self._rotary.prepare(plan.positions, plan.kv_slots)
        shared = self._planner.find_shared(plan)
        pieces = self._planner.plan(plan, np.arange(num_rows, dtype=np.int32), shared)
        self._pieces.set(pieces)
        if len(wanted) < num_rows:
            pieces = self._planner.plan(plan, wanted, shared)
        self._wanted_pieces.set(pieces)
        self._run_layers()

    def compute_logits(self, rows: Ints) -> Floats | None:
        """For at most LOGIT_ROWS of the wanted rows; None on all ranks but the first.

        The result may be padded, and is valid until the next call.
        """
        self._num_logits[0] = len(rows)
        places = np.searchsorted(self._wanted[: self._num_wanted[0]], rows)
        self._branch[: len(rows)] = self._hidden[places]
        self._run_head()
        logits = self._logits[: len(rows)]
        if self._peers is None:
            return logits
        return self._peers.gather_columns(np.ascontiguousarray(logits[:, : len(self._vocab_rows)]))

    def _look_up(self, token_ids: Tokens) -> None:
        hidden, size = self._hidden[: len(token_ids)], self._embedding.depth
        if self._peers is None:
            hidden[:, :size] = self._embedding.rows(token_ids) * self._embed_scale
            return
        rows = token_ids - self._vocab_rows.start
        ours = (rows >= 0) & (rows < len(self._vocab_rows))
        hidden.fill(0)
        hidden[ours, :size] = self._embedding.rows(rows[ours]) * self._embed_scale
        self._peers.all_reduce(hidden)

    def embed(self, table: Matrix, scale: float = 1.0) -> Input:
        self._embed_scale = np.float32(scale)
        self._embedding = self._pack(table.values)
        return self._residual

    def attention(self, qkv: Product[Input], spec: AttentionSpec) -> Input:
        shape = spec.shape
        if shape.window or shape.soft_cap or spec.sinks is not None or spec.is_gated:
            raise _missing("this kind of attention")
        if shape.rope.factor != 1 or 2 * len(shape.rope.frequencies) != shape.head_size:
            raise _missing("this rotary embedding")
        is_last = spec.layer == self._config.num_layers - 1
        self._multiply(qkv, self._qkv)
        norms = spec.head_norms and (
            pack_vector(spec.head_norms[0]),
            pack_vector(spec.head_norms[1]),
        )
        pieces = self._wanted_pieces if is_last else self._pieces
        self._stages += [
            self._rotary.call(spec.layer, self._rows, self._qkv, self._queries, norms),
            *self._attention.calls(spec.layer, pieces, self._queries),
        ]
        if is_last:
            self._rows, buffers = self._num_wanted, [self._hidden, self._attended.floats]
            self._stages.append(_mover(self._wanted, self._num_wanted, buffers))
        return self._attended

    def layer_inputs(
        self, table: Matrix, scale: float, context: Product[Input], norm: Floats, eps: float
    ) -> Input:
        raise _missing("a layer's own embedding")

    def recurrent(self, qkvz: Product[Input], ba: Product[Input], spec: DeltaNetSpec) -> Input:
        raise _missing("recurrent layers")

    def total(self, *terms: Term[Input]) -> Input:
        raise _missing("a norm after a branch")

    def add(self, x: Input, *terms: Term[Input], scale: float = 1.0) -> Input:
        branch = terms[0]
        if not isinstance(branch, Product) or branch.bias is not None:
            raise _missing("experts, or a bias on a branch")
        rows, part, peers = self._rows, self._branch, self._peers
        if peers is None:
            self._multiply(branch, x.floats, Finish.ADD)
            return x

        def sum_over_ranks() -> None:
            if rows[0]:
                peers.all_reduce(part[: rows[0]])
                x.floats[: rows[0]] += part[: rows[0]]

        self._multiply(branch, part)
        self._stages.append(sum_over_ranks)
        return x

    def logits(self, x: Normed[Input], head: Matrix | None, soft_cap: float = 0.0) -> None:
        parts = (self._rotary, self._attention)
        scratch_floats = max(SCRATCH_FLOATS, *(part.scratch_floats for part in parts))
        self._run_layers = self._threads.program(self._stages, scratch_floats)
        # The head is a program of its own, over the rows that `compute_logits` has gathered.
        self._stages, self._rows = [], self._num_logits
        matrix = self._embedding if head is None else self._pack(head.values)
        normed = self._feed(Normed(Input(self._branch, may_round=False), x.weight), matrix)
        self._stages.append(linear(self._rows, normed, matrix, self._logits))
        self._run_head = self._threads.program(self._stages, SCRATCH_FLOATS)

    def _multiply(self, product: Product[Input], out: Floats, finish: Finish = Finish.SET) -> None:
        matrix = self._pack(product.matrix.values)
        bias = None if product.bias is None else pack_vector(product.bias)
        x = self._feed(product.x, matrix)
        self._stages.append(linear(self._rows, x, matrix, out, finish, bias))

    def _feed(
        self, x: Input | Normed[Input] | Gated[Input] | GatedInput[Input], matrix: PackedMatrix
    ) -> NDArray[Any]:
        """Has `x` written in the type that `matrix` multiplies fastest, and returns where."""
        rows = self._rows
        if isinstance(x, Normed):
            out, size, eps = (
                self._normed.to(matrix),
                self._config.hidden_size,
                self._config.norm_eps,
            )
            self._stages.append(rms_norm(rows, x.x.floats, pack_vector(x.weight), out, size, eps))
        elif isinstance(x, GatedInput) or (isinstance(x, Gated) and x.activation != SILU):
            raise _missing("this activation")
        elif isinstance(x, Gated):
            out, gated = (
                self._inner.to(matrix),
                self._pack(interleave(x.gate.matrix.values, x.up.matrix.values)),
            )
            normed = self._feed(x.x, gated)
            self._stages.append(linear(rows, normed, gated, out, Finish.SWIGLU))
        else:
            out = x.to(matrix)
            self._stages += x.round_for(matrix, rows)
        return out

    def _pack(self, values: NDArray[Any]) -> PackedMatrix:
        """A 16-bit dtype narrows float32 weights. 16-bit weights stay as they are."""
        if values.dtype == np.float32 and self._dtype != np.float32:
            values = values.astype(bfloat16 if self._dtype == np.uint16 else np.float16)
        return pack(values, self._arena)


def _missing(what: str) -> ModelError:
    return ModelError(f"The CPU has no kernel for {what}.")


def _mover(wanted: Ints, count: Longs, buffers: list[Floats]) -> Stage:
    def move_wanted_rows_to_the_top() -> None:
        for buffer in buffers:
            buffer[: count[0]] = buffer[wanted[: count[0]]]

    return move_wanted_rows_to_the_top

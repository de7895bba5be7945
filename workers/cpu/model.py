"""The Llama family as lists of kernel calls over buffers that are made once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats, Ints, Longs, Tokens
from warmfleet.workers.cpu.attention import Attention
from warmfleet.workers.cpu.attention_plan import NO_PIECES, Planner
from warmfleet.workers.cpu.bfloat16 import Input, has_fast_products
from warmfleet.workers.cpu.linear import SCRATCH_FLOATS, Finish, linear
from warmfleet.workers.cpu.memory import Arena, activations
from warmfleet.workers.cpu.packing import PackedMatrix, interleave, pack, pack_vector
from warmfleet.workers.cpu.program import Cell, KernelCall, Stage, Threads
from warmfleet.workers.cpu.rowwise import Rotary, rms_norm
from warmfleet.workers.cpu.sizing import LOGIT_ROWS
from warmfleet.workers.models.matrix import Matrix, bfloat16_bits
from warmfleet.workers.models.shard import Peers
from warmfleet.workers.models.weights import LayerWeights, Weights
from warmfleet.workers.runner.plan import StepPlan


class Model:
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
        # The largest matrices come first, while their unpacked copies still have room.
        self._embedding = self._pack(weights.embedding())
        head = self._embedding if config.tied_embeddings else self._pack(weights.head())

        self._planner = Planner(config, pool.shape[-2], max_num_rows, threads)
        self._rotary = Rotary(config, pool, max_num_rows)
        rounds = pool.dtype == np.uint16 and has_fast_products()
        self._attention = Attention(config, pool, self._planner, rounds)
        num_rows = max(max_num_rows, LOGIT_ROWS)
        self._hidden = activations(num_rows, config.hidden_size)
        self._branch = activations(num_rows, config.hidden_size)  # enters or leaves a sublayer
        num_heads = config.num_heads + 2 * config.num_kv_heads
        self._qkv = activations(num_rows, num_heads * config.head_size)
        self._queries = activations(num_rows, config.num_heads * pool.shape[-1])
        self._logits = activations(LOGIT_ROWS, head.width)
        self._normed = Input(self._branch, rounds)
        self._attended = Input(self._attention.output, rounds)
        self._inner = Input(activations(num_rows, config.intermediate_size), rounds)

        # What changes at each step. Past its cache write, the last layer has only the wanted rows.
        self._num_rows, self._num_wanted, self._num_logits = np.zeros((3, 1), np.int64)
        self._pieces, self._wanted_pieces = Cell(NO_PIECES), Cell(NO_PIECES)
        self._wanted = np.zeros(max_num_rows, np.int32)

        parts = (self._rotary, self._attention)
        scratch_floats = max(SCRATCH_FLOATS, *(part.scratch_floats for part in parts))
        layers = (self._layer(index, weights.layer(index)) for index in range(config.num_layers))
        self._run_layers = threads.program((s for layer in layers for s in layer), scratch_floats)
        normed = self._normed.to(head)
        final_norm = self._norm(self._num_logits, self._branch, weights.final_norm(), normed)
        project = linear(self._num_logits, normed, head, self._logits)
        self._run_head = threads.program([final_norm, project], SCRATCH_FLOATS)

    def forward(self, plan: StepPlan, wanted: Ints) -> None:
        """Writes the step's keys and values, and keeps the last states of the rows `wanted`."""
        num_rows = len(plan.token_ids)
        self._num_rows[0], self._num_wanted[0] = num_rows, len(wanted)
        self._wanted[: len(wanted)] = wanted
        self._embed(plan.token_ids)
        self._rotary.prepare(plan.positions, plan.kv_slots)
        groups = self._planner.find_groups(plan)
        pieces = self._planner.plan(plan, np.arange(num_rows, dtype=np.int32), groups)
        self._pieces.set(pieces)
        if len(wanted) < num_rows:
            pieces = self._planner.plan(plan, wanted, groups)
        self._wanted_pieces.set(pieces)
        self._run_layers()

    def logits(self, rows: Ints) -> Floats | None:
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

    def _embed(self, token_ids: Tokens) -> None:
        hidden, size = self._hidden[: len(token_ids)], self._embedding.depth
        if self._peers is None:
            hidden[:, :size] = self._embedding.rows(token_ids)
            return
        rows = token_ids - self._vocab_rows.start
        ours = (rows >= 0) & (rows < len(self._vocab_rows))
        hidden.fill(0)
        hidden[ours, :size] = self._embedding.rows(rows[ours])
        self._peers.all_reduce(hidden)

    def _layer(self, index: int, layer: LayerWeights) -> Iterator[Stage]:
        is_last = index == self._config.num_layers - 1
        rows = self._num_rows
        bias = None if layer.qkv_bias is None else pack_vector(layer.qkv_bias)
        norms = None
        if layer.q_norm is not None and layer.k_norm is not None:
            norms = (pack_vector(layer.q_norm), pack_vector(layer.k_norm))

        qkv, out, down = map(self._pack, (layer.qkv, layer.out, layer.down))
        gated = self._pack(Matrix(interleave(layer.gate.values, layer.up.values)))

        yield self._norm(rows, self._hidden, layer.attention_norm, self._normed.to(qkv))
        yield linear(rows, self._normed.to(qkv), qkv, self._qkv, bias=bias)
        yield self._rotary.call(index, rows, self._qkv, self._queries, norms)
        pieces = self._wanted_pieces if is_last else self._pieces
        yield from self._attention.calls(index, pieces, self._queries)
        if is_last:
            yield _mover(self._wanted, self._num_wanted, [self._hidden, self._attended.floats])
            rows = self._num_wanted
        yield from self._attended.round_for(out, rows)
        yield from self._add_to_hidden(rows, self._attended.to(out), out)
        yield self._norm(rows, self._hidden, layer.mlp_norm, self._normed.to(gated))
        yield linear(rows, self._normed.to(gated), gated, self._inner.to(down), Finish.SWIGLU)
        yield from self._add_to_hidden(rows, self._inner.to(down), down)

    def _add_to_hidden(self, rows: Longs, x: NDArray[Any], matrix: PackedMatrix) -> list[Stage]:
        hidden, branch, peers = self._hidden, self._branch, self._peers
        if peers is None:
            return [linear(rows, x, matrix, hidden, Finish.ADD)]

        def sum_over_ranks() -> None:
            if rows[0]:
                peers.all_reduce(branch[: rows[0]])
                hidden[: rows[0]] += branch[: rows[0]]

        return [linear(rows, x, matrix, branch), sum_over_ranks]

    def _norm(self, rows: Longs, x: Floats, weight: Floats, out: NDArray[Any]) -> KernelCall:
        size, eps = self._config.hidden_size, self._config.norm_eps
        return rms_norm(rows, x, pack_vector(weight), out, size, eps)

    def _pack(self, matrix: Matrix) -> PackedMatrix:
        """A 16-bit dtype narrows float32 weights. 16-bit weights stay as they are."""
        values = matrix.values
        if values.dtype == np.float32 and self._dtype != np.float32:
            values = (
                bfloat16_bits(values) if self._dtype == np.uint16 else values.astype(np.float16)
            )
        return pack(values, self._arena)


def _mover(wanted: Ints, count: Longs, buffers: list[Floats]) -> Stage:
    def move_wanted_rows_to_the_top() -> None:
        for buffer in buffers:
            buffer[: count[0]] = buffer[wanted[: count[0]]]

    return move_wanted_rows_to_the_top

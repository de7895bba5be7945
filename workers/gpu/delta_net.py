"""Gated DeltaNet over states in the pool: its convolution, and then the delta rule.

`states.py` describes the lists that its kernels work from.
"""

import torch
import triton.language as tl
from torch import Tensor

from warmfleet.models.config import DeltaNetShape
from warmfleet.workers.gpu.elements import sigmoid
from warmfleet.workers.gpu.launch import Launcher, follow, kernel, next_power_of_2
from warmfleet.workers.gpu.states import (
    CHUNK,
    RUN,
    RUNS,
    SINGLES,
    TILES,
    StateRuns,
    fades_between,
    softplus,
    state_row,
)
from warmfleet.workers.torch.ops import DeltaNetLayer

__all__ = ["TILES", "DeltaRule"]

_CHUNK_LEVELS = tl.constexpr(4)  # A chunk has 2**4 tokens.


class DeltaRule(StateRuns):
    """Launches the kernels of a model's DeltaNet layers."""

    _shape: DeltaNetShape

    def convolve(
        self,
        launch: Launcher,
        words: Tensor,
        count: int,
        layer: DeltaNetLayer,
        qkvz: Tensor,
        rows: Tensor,
    ) -> Tensor:
        """Returns the channels q, k and v. `rows` are the pool's, [blocks, rows, row size]."""
        return self.launch_convolution(
            launch, words, count, qkvz, layer.conv, None, rows, layer.first_row
        )

    def recur(
        self,
        launch: Launcher,
        words: Tensor,
        counts: tuple[int, ...],
        layer: DeltaNetLayer,
        qkv: Tensor,
        ba: Tensor,
        rows: Tensor,
    ) -> Tensor:
        """Returns [tokens, value heads * value size], before the norm."""
        shape = self._shape
        out = qkv.new_empty((len(qkv), shape.num_value_heads * shape.value_size))
        columns = max(16, min(32, next_power_of_2(shape.value_size)))
        per_run = shape.num_value_heads * -(-shape.value_size // columns)
        for kind in (SINGLES,) if self._is_exact else (RUNS, SINGLES):
            if counts[kind]:
                launch(
                    _recur,
                    (min(counts[kind] * per_run, self._max_programs),),
                    *(words, qkv, ba, layer.decay, layer.decay_bias, rows, out, layer.first_row),
                    KIND=kind,
                    HAS_RUNS=kind == RUNS or self._is_exact,
                    KEY_HEADS=shape.num_key_heads,
                    HEADS=shape.num_value_heads,
                    KEY_SIZE=shape.key_size,
                    VALUE_SIZE=shape.value_size,
                    PADDED=max(16, next_power_of_2(shape.key_size)),
                    COLUMNS=columns,
                    POOL=self._pool_form(rows),
                    PRECISION="ieee" if qkv.dtype == torch.float32 else "tf32",
                    num_stages=2,
                )
        return out


@kernel
def _unit_rows(source: tl.tensor, held: tl.tensor) -> tl.tensor:
    x = tl.load(source, held, 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


@kernel
def _solve_chunk(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    rates: tl.tensor,
    log_kept: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Returns the state after some tokens, and their results.

    A token adds `outer(k, u)` to the state. Its `u` depends on those before it, and so together
    they solve `(1 + overlaps) @ u = rates * (v - k @ state, faded)`.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    sums, whole = tl.cumsum(log_kept, 0), tl.sum(log_kept, 0)
    fades = fades_between(sums)
    overlaps = rates[:, None] * fades * tl.dot(k, k.T, input_precision=PRECISION)
    # The triangle's inverse, from that of its diagonal blocks of 2, and then of 4, and so on.
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -overlaps, 0.0))
    for level in tl.static_range(1, _CHUNK_LEVELS):
        corners = tl.where((i ^ j) >> level == 1, overlaps, 0.0)
        corners = tl.dot(corners, inverse, input_precision="ieee")
        inverse -= tl.dot(inverse, corners, input_precision="ieee")
    kept = tl.exp(sums)[:, None]
    errors = rates[:, None] * (v - kept * tl.dot(k, state, input_precision=PRECISION))
    u = tl.dot(inverse, errors, input_precision="ieee")
    scores = fades * tl.dot(q, k.T, input_precision=PRECISION)
    found = tl.dot(
        scores, u, kept * tl.dot(q, state, input_precision=PRECISION), input_precision=PRECISION
    )
    u *= tl.exp(whole - sums)[:, None]
    return tl.dot(k.T, u, state * tl.exp(whole), input_precision=PRECISION), found


@kernel
def _recur(
    words: tl.tensor,
    qkv: tl.tensor,
    ba: tl.tensor,
    decays: tl.tensor,
    decay_biases: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    first_row: int,
    KIND: tl.constexpr,
    HAS_RUNS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
    POOL: tl.constexpr,
    PRECISION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program keeps some columns of one head's state in registers, for the whole of a run."""
    follow(EARLY)
    TOKENS: tl.constexpr = CHUNK if KIND else 1
    PARTS: tl.constexpr = (VALUE_SIZE + COLUMNS - 1) // COLUMNS
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    runs, num_runs = words + tl.load(words + 2 * KIND), tl.load(words + 2 * KIND + 1)
    dims = tl.arange(0, PADDED)
    for item in range(tl.program_id(0), num_runs * HEADS * PARTS, tl.num_programs(0)):
        run, head = runs + item // (HEADS * PARTS) * RUN, item // PARTS % HEADS
        start, count, blocks = tl.load(run).to(tl.int64), tl.load(run + 1), words + tl.load(run + 3)
        columns = item % PARTS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        at = dims[:, None] * VALUE_SIZE + columns
        inside = (dims[:, None] < KEY_SIZE) & (columns < VALUE_SIZE)
        source = state_row(pool, blocks, first_row + head, count > 0, POOL)
        state = tl.load(source + at, inside & (tl.load(run + 2) != 0), 0.0)
        decay, decay_bias = tl.load(decays + head), tl.load(decay_biases + head)
        for first in range(0, count if HAS_RUNS else 1, TOKENS):
            live = first + tl.arange(0, TOKENS) < count
            tokens = start + first + tl.arange(0, TOKENS)
            channels = qkv + tokens[:, None] * (2 * KEY_WIDTH + HEADS * VALUE_SIZE)
            queries = channels + head // (HEADS // KEY_HEADS) * KEY_SIZE + dims[None, :]
            is_key, is_value = (
                live[:, None] & (dims[None, :] < KEY_SIZE),
                live[:, None] & (columns < VALUE_SIZE),
            )
            q, k = _unit_rows(queries, is_key), _unit_rows(queries + KEY_WIDTH, is_key)
            v = tl.load(channels + 2 * KEY_WIDTH + head * VALUE_SIZE + columns, is_value, 0.0).to(
                tl.float32
            )
            gates = ba + tokens * (2 * HEADS) + head
            rates = tl.where(live, sigmoid(tl.load(gates, live, 0.0).to(tl.float32)), 0.0)
            a = tl.load(gates + HEADS, live, 0.0).to(tl.float32) + decay_bias
            log_kept = tl.where(live, -decay * softplus(a), 0.0)
            if KIND:
                state, found = _solve_chunk(state, q, k, v, rates, log_kept, PRECISION)
            else:
                state *= tl.exp(log_kept)[:, None]
                state += k.T * (rates[:, None] * (v - tl.sum(k.T * state, 0)[None, :]))
                found = tl.sum(q.T * state, 0)[None, :]
            targets = out + (tokens[:, None] * HEADS + head) * VALUE_SIZE + columns
            tl.store(targets, found * KEY_SIZE**-0.5, is_value)
        tl.store(
            state_row(pool, blocks + POOL[3], first_row + head, count > 0, POOL) + at, state, inside
        )

"""Gated DeltaNet over states in the pool: its convolution, and then the delta rule.

Like attention, it works from lists in device memory, so that one captured launch serves any step.

    header    where each of the three lists starts, and its length: single tokens, runs, tiles
    run       first token, how many, whether it has a state to start from, where its blocks are
    tile      where its run is, and its first token in that; for the convolution
    blocks    of each sequence: those of its state before the step, and those of it afterwards

A run is solved for in chunks of 16 tokens, which rounds otherwise than single tokens do. So with
`--exact` every sequence is in the first list, whose kernel takes its tokens one after the other.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from warmfleet.core.arrays import Ints
from warmfleet.models.config import DeltaNetShape
from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.elements import sigmoid
from warmfleet.workers.gpu.inputs import HEADER_WORDS
from warmfleet.workers.gpu.launch import Launcher, follow, kernel, next_power_of_2
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.torch.ops import DeltaNetLayer

SINGLES, RUNS, TILES = range(3)
_RUN_WORDS, _TILE_WORDS = 4, 2
_RUN, _TILE, _TILES = tl.constexpr(_RUN_WORDS), tl.constexpr(_TILE_WORDS), tl.constexpr(TILES)
_CHUNK_LEVELS = tl.constexpr(4)
_CHUNK = tl.constexpr(16)  # tokens of a run that are solved for together
_PROGRAMS_PER_PROCESSOR = 16


class DeltaRule:
    def __init__(
        self,
        shape: DeltaNetShape,
        num_columns: int,
        gpu: Gpu,
        max_tokens: int,
        max_num_seqs: int,
        is_exact: bool = False,
    ) -> None:
        self._is_exact = is_exact
        self._shape, self._num_columns = shape, num_columns
        self._max_programs = _PROGRAMS_PER_PROCESSOR * gpu.num_processors
        # Only a run's first tile reads the convolution's state, and so it may also write that.
        self._tile_tokens = next_power_of_2(max(4, shape.conv_size - 1))
        self._max_num_seqs = max_num_seqs
        sequence_words = _RUN_WORDS + 2 * num_columns
        self.max_words = HEADER_WORDS + max_num_seqs * sequence_words + max_tokens * _TILE_WORDS

    def build(self, plan: StepPlan, skipped: Sequence[int] = ()) -> Ints:
        """The sequences `skipped`, whose runs are long, get only their convolution."""
        assert plan.states is not None
        lengths = np.diff(plan.query_starts)
        kinds = np.where((lengths == 1) | self._is_exact, SINGLES, RUNS)
        kinds[list(skipped)] = TILES
        order, num_runs = np.argsort(kinds, kind="stable"), len(lengths)
        starts, lengths = plan.query_starts[order], lengths[order]
        counts = -(-lengths // self._tile_tokens)
        owners = np.repeat(np.arange(num_runs), counts)
        firsts = (np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]) * self._tile_tokens
        tiles_at = HEADER_WORDS + num_runs * _RUN_WORDS
        blocks_at = (
            tiles_at + len(owners) * _TILE_WORDS + np.arange(num_runs) * 2 * self._num_columns
        )
        singles, runs, _ = np.bincount(kinds, minlength=3)
        runs_at = HEADER_WORDS + singles * _RUN_WORDS
        parts = [
            np.array([HEADER_WORDS, singles, runs_at, runs, tiles_at, len(owners), 0, 0]),
            np.stack([starts, lengths, plan.positions[starts] > 0, blocks_at], 1),
            np.stack([HEADER_WORDS + owners * _RUN_WORDS, firsts], 1),
            np.concatenate([plan.states.sources, plan.states.targets], 1)[order],
        ]
        return np.concatenate(parts, None, dtype=np.int32)

    def counts_for_graph(self, size: int) -> tuple[int, ...]:
        """What to launch programs for, where any step of `size` tokens may come."""
        most = min(size, self._max_num_seqs)
        return most, min(size // 2, 8), max(most, size // self._tile_tokens)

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
        channels = self._shape.num_channels
        out, width = qkvz.new_empty((len(qkvz), channels)), min(512, next_power_of_2(channels))
        launch(
            _convolve,
            (count, -(-channels // width)),
            *(words, qkvz, layer.conv, rows, out, layer.first_row + self._shape.num_value_heads),
            STRIDE=qkvz.shape[1],
            CHANNELS=channels,
            TAPS=self._shape.conv_size,
            TOKENS=self._tile_tokens,
            COLUMNS=width,
            POOL=self._pool_form(rows),
        )
        return out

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

    def _pool_form(self, rows: Tensor) -> tuple[int, ...]:
        return rows.stride(0), rows.shape[1], rows.shape[2], self._num_columns


@kernel
def _row(
    pool: tl.tensor, blocks: tl.tensor, row: tl.tensor, held: tl.tensor, POOL: tl.constexpr
) -> tl.tensor:
    """Where a row of a state starts. `POOL` is the floats and rows in a block, and a row's size."""
    block = tl.load(blocks + row // POOL[1], held, 0).to(tl.int64)
    return pool + block * POOL[0] + row % POOL[1] * POOL[2]


@kernel
def _inputs_at(
    tokens: tl.tensor,
    held: tl.tensor,
    place: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    POOL: tl.constexpr,
) -> tl.tensor:
    """The convolution's inputs at some tokens of a run. Those before it are in its state."""
    source, channels, has_state, pool, blocks, first_row = place
    found = tl.load(source + tokens * STRIDE + channels, held & (tokens >= 0), 0.0).to(tl.float32)
    at, is_old = (tokens + TAPS - 1) * CHANNELS + channels, held & (tokens < 0) & has_state
    starts = _row(pool, blocks, first_row + at // POOL[2], is_old, POOL)
    return found + tl.load(starts + at % POOL[2], is_old, 0.0)


@kernel
def _convolve(
    words: tl.tensor,
    qkvz: tl.tensor,
    weight: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    first_row: int,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    POOL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    tiles, num_tiles = words + tl.load(words + 2 * _TILES), tl.load(words + 2 * _TILES + 1)
    lanes = tl.arange(0, TOKENS)[:, None]
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = channels < CHANNELS
    for item in range(tl.program_id(0), num_tiles, tl.num_programs(0)):
        run, first = words + tl.load(tiles + item * _TILE), tl.load(tiles + item * _TILE + 1)
        start, count, blocks = tl.load(run).to(tl.int64), tl.load(run + 1), words + tl.load(run + 3)
        place = qkvz + start * STRIDE, channels, tl.load(run + 2) != 0, pool, blocks, first_row
        tokens = first + lanes
        live, total = inside & (tokens < count), tl.zeros((TOKENS, COLUMNS), tl.float32)
        for tap in tl.static_range(TAPS):
            found = _inputs_at(tokens + (tap + 1 - TAPS), live, place, STRIDE, CHANNELS, TAPS, POOL)
            total += found * tl.load(weight + channels * TAPS + tap, inside, 0.0)
        tl.store(out + (start + tokens) * CHANNELS + channels, total * sigmoid(total), live)
        if first == 0:
            at, is_kept = lanes * CHANNELS + channels, inside & (lanes < TAPS - 1)
            last = _inputs_at(
                count + lanes + (1 - TAPS), is_kept, place, STRIDE, CHANNELS, TAPS, POOL
            )
            tl.debug_barrier()  # Another thread may have yet to read what this one overwrites.
            starts = _row(pool, blocks + POOL[3], first_row + at // POOL[2], is_kept, POOL)
            tl.store(starts + at % POOL[2], last, is_kept)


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
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    sums, whole = tl.cumsum(log_kept, 0), tl.sum(log_kept, 0)
    fades = tl.where(i >= j, tl.exp(tl.minimum(sums[:, None] - sums[None, :], 0.0)), 0.0)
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
    TOKENS: tl.constexpr = _CHUNK if KIND else 1
    PARTS: tl.constexpr = (VALUE_SIZE + COLUMNS - 1) // COLUMNS
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    runs, num_runs = words + tl.load(words + 2 * KIND), tl.load(words + 2 * KIND + 1)
    dims = tl.arange(0, PADDED)
    for item in range(tl.program_id(0), num_runs * HEADS * PARTS, tl.num_programs(0)):
        run, head = runs + item // (HEADS * PARTS) * _RUN, item // PARTS % HEADS
        start, count, blocks = tl.load(run).to(tl.int64), tl.load(run + 1), words + tl.load(run + 3)
        columns = item % PARTS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        at = dims[:, None] * VALUE_SIZE + columns
        inside = (dims[:, None] < KEY_SIZE) & (columns < VALUE_SIZE)
        source = _row(pool, blocks, first_row + head, count > 0, POOL)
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
            softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
            log_kept = tl.where(live, -decay * softplus, 0.0)
            if KIND:
                state, found = _solve_chunk(state, q, k, v, rates, log_kept, PRECISION)
            else:
                state *= tl.exp(log_kept)[:, None]
                state += k.T * (rates[:, None] * (v - tl.sum(k.T * state, 0)[None, :]))
                found = tl.sum(q.T * state, 0)[None, :]
            targets = out + (tokens[:, None] * HEADS + head) * VALUE_SIZE + columns
            tl.store(targets, found * KEY_SIZE**-0.5, is_value)
        tl.store(
            _row(pool, blocks + POOL[3], first_row + head, count > 0, POOL) + at, state, inside
        )

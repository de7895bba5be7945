"""Mamba-2 and the gated short convolution, over states in the pool.

`states.py` describes the lists that the kernels work from, and has the convolution.
"""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from warmfleet.workers.gpu.elements import sigmoid
from warmfleet.workers.gpu.inputs import HEADER_WORDS
from warmfleet.workers.gpu.launch import Launcher, follow, kernel, next_power_of_2
from warmfleet.workers.gpu.mixers import KindContext, KindStep
from warmfleet.workers.gpu.rowwise import place, tile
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
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.torch.mamba import Mamba2Layer, ShortConvLayer

_MAX_STATE_ITEMS = 4096  # that a program of four warps keeps in its registers


class _RecurrentKind(StateRuns):
    """Keeps a step's lists on the GPU. Its launches are those of a graph, for any step."""

    def __init__(self, context: KindContext) -> None:
        model = context.model
        shape: Any = next(iter(model.config.recurrents.values()))
        num_columns = model.layout(context.block_size).groups.tail_width
        bounds = context.max_tokens, context.max_num_seqs
        super().__init__(shape, num_columns, context.gpu, *bounds, context.is_exact)
        self._gpu = context.gpu
        # An upload is padded by up to four words.
        self._words = torch.zeros(self.max_words + 4, dtype=torch.int32, device=context.gpu.where)

    def upload(self, plan: StepPlan, size: int) -> None:
        self._gpu.upload(self.build(plan), into=self._words.view(torch.uint8))

    def upload_padding(self, size: int) -> None:
        self._gpu.upload(np.zeros(HEADER_WORDS, np.int32), into=self._words.view(torch.uint8))

    def _convolve(self, step: KindStep, layer: Mamba2Layer | ShortConvLayer, x: Tensor) -> Tensor:
        return self.launch_convolution(
            step.launch,
            self._words,
            self.counts_for_graph(len(x))[TILES],
            x,
            layer.conv,
            layer.conv_bias,
            step.state.state_rows,
            layer.first_row,
            is_gated=isinstance(layer, ShortConvLayer),
        )


class ShortConvKind(_RecurrentKind):
    """Runs a model's gated short convolutions."""

    def run(self, step: KindStep, layer: ShortConvLayer, *inputs: Tensor) -> Tensor:
        return self._convolve(step, layer, inputs[0])


class Mamba2Kind(_RecurrentKind):
    """Runs a model's Mamba-2 layers."""

    def run(self, step: KindStep, layer: Mamba2Layer, *inputs: Tensor) -> Tensor:
        (projected,) = inputs
        channels = self._convolve(step, layer, projected[:, layer.shape.inner_size :])
        gated = self._scan(step, layer, projected, channels)
        return _normalized(step.launch, layer, gated, projected.dtype)

    def _scan(
        self, step: KindStep, layer: Mamba2Layer, projected: Tensor, channels: Tensor
    ) -> Tensor:
        """Returns the gated result in float32, since before the norm it may overflow float16."""
        shape = layer.shape
        rows = step.state.state_rows
        out = channels.new_empty((len(channels), shape.inner_size), dtype=torch.float32)
        padded = max(16, next_power_of_2(shape.state_size))
        columns = max(16, min(_MAX_STATE_ITEMS // padded, 32, next_power_of_2(shape.head_size)))
        per_run = shape.num_heads * -(-shape.head_size // columns)
        counts = self.counts_for_graph(len(channels))
        for kind in (SINGLES,) if self._is_exact else (RUNS, SINGLES):
            step.launch(
                _scan,
                (min(max(1, counts[kind]) * per_run, self._max_programs),),
                *(self._words, projected, channels, layer.decay, layer.step_bias, layer.skip),
                *(rows, out, layer.first_row, *map(float, layer.step_limits)),
                KIND=kind,
                HAS_RUNS=kind == RUNS or self._is_exact,
                HEADS=shape.num_heads,
                HEAD_SIZE=shape.head_size,
                GROUPS=shape.num_groups,
                STATE_SIZE=shape.state_size,
                PADDED=padded,
                COLUMNS=columns,
                POOL=self._pool_form(rows),
                PRECISION="ieee" if channels.dtype == torch.float32 else "tf32",
                num_stages=2,
            )
        return out


def _normalized(launch: Launcher, layer: Mamba2Layer, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Applies the norm. That of a group which ranks share takes two launches, around their sum."""
    norm = layer.norm
    num_groups = layer.shape.num_groups
    num_rows = len(x) * num_groups
    grid, options = tile(num_rows, x.shape[1] // num_groups, whole_rows=True)
    squares = None
    if norm.is_split:
        table = x.new_zeros((norm.num_groups, len(x)))
        squares = table[norm.first_group]
        launch(_sum_squares, grid, x, squares, num_rows, **options)
        layer.sum_over_ranks(table)
    out = torch.empty_like(x, dtype=dtype)
    arguments = x, squares, layer.gains, out, num_rows, float(norm.eps)
    launch(_normalize, grid, *arguments, GROUPS=num_groups, WHOLE=norm.group_size, **options)
    return out


@kernel
def _scan_chunk(
    state: tl.tensor,
    written: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    log_kept: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Returns the state after some tokens, and what each of them reads from it.

    A token reads the old state, and what the chunk's tokens up to it have `written`, each faded
    since. The second part is attention with C for queries and B for keys.
    """
    sums = tl.cumsum(log_kept, 0)
    whole = tl.sum(log_kept, 0)
    scores = fades_between(sums) * tl.dot(c, b.T, input_precision=PRECISION)
    from_before = tl.exp(sums)[:, None] * tl.dot(c, state, input_precision=PRECISION)
    found = tl.dot(scores, written, from_before, input_precision=PRECISION)
    left_at_the_end = written * tl.exp(whole - sums)[:, None]
    return tl.dot(b.T, left_at_the_end, state * tl.exp(whole), input_precision=PRECISION), found


@kernel
def _scan(
    words: tl.tensor,
    projected: tl.tensor,
    channels: tl.tensor,
    decays: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    first_row: int,
    least_step: tl.tensor,
    most_step: tl.tensor,
    KIND: tl.constexpr,
    HAS_RUNS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
    POOL: tl.constexpr,
    PRECISION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program keeps some columns of one head's state in registers, for the whole of a run."""
    follow(EARLY)
    TOKENS: tl.constexpr = CHUNK if KIND else 1
    PARTS: tl.constexpr = (HEAD_SIZE + COLUMNS - 1) // COLUMNS
    INNER: tl.constexpr = HEADS * HEAD_SIZE
    SHARED: tl.constexpr = GROUPS * STATE_SIZE
    CHANNELS: tl.constexpr = INNER + 2 * SHARED
    runs = words + tl.load(words + 2 * KIND)
    num_runs = tl.load(words + 2 * KIND + 1)
    dims = tl.arange(0, PADDED)
    for item in range(tl.program_id(0), num_runs * HEADS * PARTS, tl.num_programs(0)):
        run = runs + item // (HEADS * PARTS) * RUN
        start = tl.load(run).to(tl.int64)
        count = tl.load(run + 1)
        blocks = words + tl.load(run + 3)
        head = item // PARTS % HEADS
        columns = item % PARTS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        at = dims[:, None] * HEAD_SIZE + columns
        inside = (dims[:, None] < STATE_SIZE) & (columns < HEAD_SIZE)
        source = state_row(pool, blocks, first_row + head, count > 0, POOL)
        state = tl.load(source + at, inside & (tl.load(run + 2) != 0), 0.0)
        decay = tl.load(decays + head)
        step_bias = tl.load(step_biases + head)
        skip = tl.load(skips + head)
        inner = head * HEAD_SIZE + columns
        shared = INNER + head // (HEADS // GROUPS) * STATE_SIZE + dims[None, :]
        for first in range(0, count if HAS_RUNS else 1, TOKENS):
            live = first + tl.arange(0, TOKENS) < count
            tokens = start + first + tl.arange(0, TOKENS)
            is_inner = live[:, None] & (columns < HEAD_SIZE)
            is_shared = live[:, None] & (dims[None, :] < STATE_SIZE)
            convolved = channels + tokens[:, None] * CHANNELS
            x = tl.load(convolved + inner, is_inner, 0.0).to(tl.float32)
            b = tl.load(convolved + shared, is_shared, 0.0).to(tl.float32)
            c = tl.load(convolved + shared + SHARED, is_shared, 0.0).to(tl.float32)
            inputs = projected + tokens * (INNER + CHANNELS + HEADS)
            dt = tl.load(inputs + INNER + CHANNELS + head, live, 0.0).to(tl.float32)
            steps = tl.minimum(tl.maximum(softplus(dt + step_bias), least_step), most_step)
            steps = tl.where(live, steps, 0.0)
            written = x * steps[:, None]
            if KIND:
                state, found = _scan_chunk(state, written, b, c, -decay * steps, PRECISION)
            else:
                state = state * tl.exp(-decay * steps)[:, None] + b.T * written
                found = tl.sum(c.T * state, 0)[None, :]
            z = tl.load(inputs[:, None] + inner, is_inner, 0.0).to(tl.float32)
            gated = (found + skip * x) * z * sigmoid(z)
            tl.store(out + tokens[:, None] * INNER + inner, gated, is_inner)
        target = state_row(pool, blocks + POOL[3], first_row + head, count > 0, POOL)
        tl.store(target + at, state, inside)


@kernel
def _sum_squares(
    x: tl.tensor,
    squares: tl.tensor,
    num_rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    rows, columns, live = place(num_rows, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + rows * WIDTH + columns, live, 0.0)
    tl.store(squares + rows, tl.sum(values * values, 1)[:, None], rows < num_rows)


@kernel
def _normalize(
    x: tl.tensor,
    squares: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    WHOLE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A row is one group of one token: all of its `WHOLE` size, unless `squares` are given."""
    follow(EARLY)
    rows, columns, live = place(num_rows, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + rows * WIDTH + columns, live, 0.0)
    if squares is None:
        total = tl.sum(values * values, 1)[:, None]
    else:
        total = tl.load(squares + rows, rows < num_rows, 0.0)
    weights = tl.load(gains + rows % GROUPS * WIDTH + columns, live, 0.0)
    tl.store(out + rows * WIDTH + columns, values * tl.rsqrt(total / WHOLE + eps) * weights, live)

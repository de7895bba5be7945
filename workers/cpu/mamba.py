"""Mamba-2 over states that lie in the pool's blocks: a convolution, the scan, and a norm.

The scan takes a prompt's tokens one after the other, as it does in decoding, so a token's bits
never depend on its chunk. That costs little: a head's matrix stays in the first-level cache, and
takes three vector operations an element. It is updated where it lies, so decoding passes over it
once. For that a matrix is kept as strips of columns, [strips, state size, STRIP].
"""

import math
from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import Floats, Longs
from warmfleet.models.mixers.recurrent import STRIP, Mamba2Shape, Mamba2Spec
from warmfleet.workers.cpu.bfloat16 import Input
from warmfleet.workers.cpu.machine import LANES
from warmfleet.workers.cpu.mixer import MixerContext
from warmfleet.workers.cpu.packing import pack_vector
from warmfleet.workers.cpu.program import Cell, KernelCall, Stage
from warmfleet.workers.cpu.simd import at, fma, lane_sum, load, splat, store, times_sigmoid
from warmfleet.workers.cpu.states import LayerState, StatePool, convolution, copy_floats, state_row
from warmfleet.workers.cpu.tasks import (
    inlined,
    num_row_tasks,
    rows_of_task,
    scratch_of,
    subroutine,
    take_task,
    task_of,
)


class _Scan(NamedTuple):
    """Holds the arguments of `_scan`."""

    state: Cell[LayerState]
    num_heads: int
    head_size: int
    num_groups: int
    state_size: int
    decay: Floats
    step_bias: Floats
    skip: Floats
    least_step: float
    most_step: float
    projected: Floats  # z, then the convolution's inputs, then dt
    projected_stride: int
    channels: Floats  # x, B and C, convolved
    channels_stride: int
    out: Floats
    out_stride: int


class _Groups(NamedTuple):
    """Holds the arguments of `_sum_squares` and of `_normalize`."""

    num_rows: Longs
    x: Floats
    stride: int
    num_groups: int  # on this rank, as is the next
    size: int
    squares: Floats  # [rows, the model's groups]
    squares_stride: int
    first_group: int
    whole_size: int
    eps: float
    gains: Floats


class MambaStates(StatePool):
    """Makes the calls of a model's Mamba-2 layers."""

    def __init__(self, shape: Mamba2Shape, context: MixerContext) -> None:
        super().__init__(context.pool.blocks.view(np.float32), context.pool.layout.rows_per_block)
        self._context = context

    def add_layer(self, spec: Mamba2Spec, *inputs: Input) -> Input:
        """Appends one layer's calls, and returns the buffer that they write."""
        shape = spec.shape
        products = self._context.products
        projected = inputs[0].floats
        channels = products.buffer("convolved", shape.num_channels).floats
        out = products.buffer("scanned", shape.inner_size)
        state = self.of_layer(shape, self._context.config.first_state_row(spec.layer))
        scan = _Scan(
            state=state,
            num_heads=shape.num_heads,
            head_size=shape.head_size,
            num_groups=shape.num_groups,
            state_size=shape.state_size,
            decay=pack_vector(spec.decay),
            step_bias=pack_vector(spec.step_bias),
            skip=pack_vector(spec.skip),
            least_step=float(spec.step_limits[0]),
            most_step=float(spec.step_limits[1]),
            projected=projected,
            projected_stride=projected.shape[1],
            channels=channels,
            channels_stride=channels.shape[1],
            out=out.floats,
            out_stride=out.floats.shape[1],
        )
        products.stages += [
            convolution(state, spec.conv, spec.conv_bias, projected, shape.inner_size, channels),
            KernelCall(_scan, scan, shape.head_size + LANES),
            *self._norm(spec, out.floats),
        ]
        return out

    def _norm(self, spec: Mamba2Spec, x: Floats) -> list[Stage]:
        """Returns the stages that norm each group of `x` in place."""
        products = self._context.products
        peers = self._context.peers
        norm = spec.norm
        count = products.rows
        squares = products.buffer("squares", norm.num_groups).floats
        groups = _Groups(
            num_rows=count,
            x=x,
            stride=x.shape[1],
            num_groups=spec.shape.num_groups,
            size=spec.shape.inner_size // spec.shape.num_groups,
            squares=squares,
            squares_stride=squares.shape[1],
            first_group=norm.first_group,
            whole_size=norm.group_size,
            eps=float(norm.eps),
            gains=pack_vector(spec.gains),
        )
        stages: list[Stage] = [KernelCall(_sum_squares, groups)]
        if norm.is_split and peers is not None:
            stages.append(lambda: peers.all_reduce(squares[: count[0]]))
        return [*stages, KernelCall(_normalize, groups)]


class _Token(NamedTuple):
    """Holds what one token does to one head's matrix."""

    x: Floats
    b: Floats
    c: Floats
    step: float
    fade: float


@inlined
def _token_of(op: _Scan, row: int, head: int) -> _Token:
    inner_size = op.num_heads * op.head_size
    shared_size = op.num_groups * op.state_size
    channels = at(op.channels, row * op.channels_stride)
    b = at(channels, inner_size + head * op.num_groups // op.num_heads * op.state_size)
    dt = op.projected[row * op.projected_stride + 2 * (inner_size + shared_size) + head]
    dt += op.step_bias[head]
    softplus = max(dt, 0) + math.log1p(math.exp(-abs(dt)))  # This form cannot overflow.
    step = min(max(softplus, op.least_step), op.most_step)
    power = np.float32(-op.decay[head] * step)
    fade = math.exp(power) if power > -60 else 0.0  # Subnormal numbers are slow.
    return _Token(at(channels, head * op.head_size), b, at(b, shared_size), step, fade)


@inlined
def _advance(op: _Scan, token: _Token, column: int, source: Floats, target: Floats) -> Floats:
    """Takes a vector of a matrix's columns past one token, and returns what C reads from them."""
    start = column // STRIP * STRIP * op.state_size + column % STRIP
    old = at(source, start)
    new = at(target, start)
    fade = splat(token.fade)
    x = load(token.x, column) * splat(token.step)
    # Four sums, so that none waits for the addition before it.
    first = second = third = fourth = splat(0)
    whole = op.state_size // 4 * 4
    for key in range(0, whole, 4):
        first = _advance_row(token, key, old, new, fade, x, first)
        second = _advance_row(token, key + 1, old, new, fade, x, second)
        third = _advance_row(token, key + 2, old, new, fade, x, third)
        fourth = _advance_row(token, key + 3, old, new, fade, x, fourth)
    for key in range(whole, op.state_size):
        first = _advance_row(token, key, old, new, fade, x, first)
    total: Floats = (first + second) + (third + fourth)
    return total


@inlined
def _advance_row(
    token: _Token, key: int, old: Floats, new: Floats, fade: Floats, x: Floats, total: Floats
) -> Floats:
    """Updates a vector in one row of a matrix, and adds its part of the result to `total`."""
    values = fma(splat(token.b[key]), x, load(old, key * STRIP) * fade)
    store(new, key * STRIP, values)
    found: Floats = fma(splat(token.c[key]), values, total)
    return found


@subroutine
def _take_token(op: _Scan, row: int, head: int, source: Floats, target: Floats, y: Floats) -> None:
    """Takes one head past one token, and writes its gated output by way of the scratch `y`."""
    token = _token_of(op, row, head)
    gates = at(op.projected, row * op.projected_stride + head * op.head_size)
    for column in range(0, op.head_size, LANES):
        recalled = _advance(op, token, column, source, target)
        total = fma(load(token.x, column), splat(op.skip[head]), recalled)
        gate = load(gates, column)
        store(y, column, times_sigmoid(total * gate, gate))
    copy_floats(at(op.out, row * op.out_stride + head * op.head_size), y, op.head_size)


def _scan(arguments: Cell[_Scan], thread: Floats) -> int:
    """Runs the selective scan. A task is one sequence and one head."""
    op = arguments[0]
    step = op.state[0].step[0]
    num_tasks = step.num_sequences * op.num_heads
    while take_task(thread, num_tasks):
        sequence, head = divmod(task_of(thread), op.num_heads)
        start = step.query_starts[sequence]
        source = state_row(op.state, at(step.sources, sequence * step.blocks_per_state), head)
        target = state_row(op.state, at(step.targets, sequence * step.blocks_per_state), head)
        if step.positions[start] == 0:
            for index in range(0, op.state[0].row_size, LANES):
                store(target, index, splat(0))
            source = target
        for row in range(start, step.query_starts[sequence + 1]):
            _take_token(op, row, head, source, target, scratch_of(thread))
            source = target
    return num_tasks


def _sum_squares(arguments: Cell[_Groups], thread: Floats) -> int:
    """Writes each group's sum of squares, and zeros for the groups of other ranks."""
    op = arguments[0]
    num_tasks = num_row_tasks(op.num_rows[0])
    whole = op.size // LANES * LANES
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            squares = at(op.squares, row * op.squares_stride)
            for index in range(op.squares_stride):
                squares[index] = 0
            for group in range(op.num_groups):
                x = at(op.x, row * op.stride + group * op.size)
                sums = splat(0)
                for index in range(0, whole, LANES):
                    sums = fma(load(x, index), load(x, index), sums)
                total = lane_sum(sums)
                for index in range(whole, op.size):
                    total += x[index] * x[index]
                squares[op.first_group + group] = total
    return num_tasks


def _normalize(arguments: Cell[_Groups], thread: Floats) -> int:
    """Divides each group by its root mean square, and applies the gains."""
    op = arguments[0]
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            for group in range(op.num_groups):
                x = at(op.x, row * op.stride + group * op.size)
                gains = at(op.gains, group * op.size)
                total = op.squares[row * op.squares_stride + op.first_group + group]
                scale = np.float32(1 / math.sqrt(total / op.whole_size + op.eps))
                for index in range(op.size):
                    x[index] = x[index] * scale * gains[index]
    return num_tasks

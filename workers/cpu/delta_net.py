"""The gated delta rule with its convolution, over states that lie in the pool's blocks.

A task is one sequence and one key head, with the value heads that share it. It copies their state
to its scratch, where heads are padded to whole panels, takes the step's tokens in turn, and copies
the state to its target.
"""

import math
from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import BlockIds, Floats, Ints
from warmfleet.models.builder import DeltaNetSpec
from warmfleet.models.config import DeltaNetShape
from warmfleet.workers.cpu.machine import LANES, PANEL, round_up
from warmfleet.workers.cpu.packing import pack_vector
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.rowwise import NOT_REPLACED, ReplacedNorm, normalize, weight_of_row
from warmfleet.workers.cpu.simd import at, fma, lane_sum, load, splat, store, times_sigmoid
from warmfleet.workers.cpu.states import LayerState, StatePool, copy_floats, move_recent, state_row
from warmfleet.workers.cpu.tasks import scratch_of, subroutine, take_task, task_of


class _Layer(NamedTuple):
    """Holds the arguments of `_recur`."""

    state: Cell[LayerState]
    num_key_heads: int
    group: int  # value heads for each key head
    key_size: int
    value_size: int
    key_room: int  # the sizes, padded
    value_room: int
    # A task's channels are q, k and each v. [key heads, 2 + group, 3]: the first channel of such a
    # run, its length, and where it starts among the task's `width` padded ones.
    runs: Ints
    width: int
    num_channels: int
    conv_size: int
    conv: Floats  # [key heads, conv size, width]
    decay: Floats
    decay_bias: Floats
    norm: Floats
    replaced_norm: Cell[ReplacedNorm]
    eps: float
    qkvz: Floats
    qkvz_stride: int
    ba: Floats
    ba_stride: int
    out: Floats
    out_stride: int


class DeltaStates(StatePool):
    """Makes the calls of a model's DeltaNet layers."""

    def __init__(self, pool: Floats, rows_per_block: int, eps: float) -> None:
        super().__init__(pool, rows_per_block)
        self._eps = eps

    def call(
        self,
        spec: DeltaNetSpec,
        first_row: int,
        qkvz: Floats,
        ba: Floats,
        out: Floats,
        replaced_norm: Cell[ReplacedNorm] = NOT_REPLACED,
    ) -> KernelCall:
        """Returns the call of one layer, whose part of the state begins at `first_row`."""
        shape = spec.shape
        num_heads = shape.num_key_heads
        group = shape.num_value_heads // shape.num_key_heads
        key_room = round_up(shape.key_size, PANEL)
        value_room = round_up(shape.value_size, PANEL)
        width = 2 * key_room + group * value_room
        runs = _channel_runs(shape, key_room, value_room)
        conv = np.zeros((num_heads, shape.conv_size, width), np.float32)
        for of_head, its_runs in zip(conv, runs, strict=True):
            for first, length, place in its_runs:
                of_head[:, place : place + length] = spec.conv[first : first + length].T
        arguments = _Layer(
            state=self.of_layer(shape, first_row),
            num_key_heads=num_heads,
            group=group,
            key_size=shape.key_size,
            value_size=shape.value_size,
            key_room=key_room,
            value_room=value_room,
            runs=runs,
            width=width,
            num_channels=shape.num_channels,
            conv_size=shape.conv_size,
            conv=conv,
            decay=pack_vector(spec.decay),
            decay_bias=pack_vector(spec.decay_bias),
            norm=pack_vector(spec.norm),
            replaced_norm=replaced_norm,
            eps=float(self._eps),
            qkvz=qkvz,
            qkvz_stride=qkvz.shape[1],
            ba=ba,
            ba_stride=ba.shape[1],
            out=out,
            out_stride=out.shape[1],
        )
        state_floats = group * shape.key_size * (value_room + PANEL)
        return KernelCall(_recur, arguments, (shape.conv_size + 1) * width + state_floats)


def _channel_runs(shape: DeltaNetShape, key_room: int, value_room: int) -> Ints:
    """Returns `_Layer.runs`, which says where each key head finds its q, its k and each v."""
    group = shape.num_value_heads // shape.num_key_heads
    key_width = shape.num_key_heads * shape.key_size
    heads = np.arange(shape.num_key_heads)[:, None]
    runs = np.zeros((shape.num_key_heads, 2 + group, 3), np.int32)
    runs[:, :2, 0] = heads * shape.key_size + (0, key_width)
    runs[:, 2:, 0] = 2 * key_width + (heads * group + np.arange(group)) * shape.value_size
    runs[:, :, 1] = [shape.key_size] * 2 + [shape.value_size] * group
    runs[:, :2, 2] = (0, key_room)
    runs[:, 2:, 2] = 2 * key_room + np.arange(group) * value_room
    return runs


@subroutine
def _move_state(op: _Layer, blocks: BlockIds, head: int, scratch: Floats, saves: bool) -> None:
    """Copies a key head's state from the pool to the scratch, or back if it `saves`."""
    matrices = at(scratch, (op.conv_size + 1) * op.width)
    for member in range(op.group):
        row = state_row(op.state, blocks, head * op.group + member)
        for key in range(op.key_size):
            in_pool = at(row, key * op.value_size)
            in_scratch = at(matrices, (member * op.key_size + key) * (op.value_room + PANEL))
            copy_floats(
                in_pool if saves else in_scratch, in_scratch if saves else in_pool, op.value_size
            )
    for number in range(2 + op.group):
        run = at(op.runs, 3 * (head * (2 + op.group) + number))
        move_recent(op.state, blocks, run[0], run[1], at(scratch, run[2]), op.width, saves)


@subroutine
def _convolve(op: _Layer, row: int, head: int, inputs: Floats) -> Floats:
    """Convolves one token's channels with those before, and returns their SiLU.

    `inputs` is [conv size + 1, width]: the last inputs, room for this one, and the result. The
    inputs move up by one as they are read.
    """
    last = op.conv_size - 1
    conv = at(op.conv, head * op.conv_size * op.width)
    for number in range(2 + op.group):
        run = at(op.runs, 3 * (head * (2 + op.group) + number))
        source = at(op.qkvz, row * op.qkvz_stride + run[0])
        copy_floats(at(inputs, last * op.width + run[2]), source, run[1])
    out: Floats = at(inputs, op.conv_size * op.width)
    for index in range(0, op.width, LANES):
        total = load(inputs, index) * load(conv, index)
        for place in range(index + op.width, op.conv_size * op.width, op.width):
            total = fma(load(inputs, place), load(conv, place), total)
            store(inputs, place - op.width, load(inputs, place))
        store(out, index, times_sigmoid(total, total))
    return out


@subroutine
def _dot(a: Floats, b: Floats, count: int) -> float:
    total = splat(0)
    for index in range(0, count, LANES):
        total = fma(load(a, index), load(b, index), total)
    found: float = lane_sum(total)
    return found


@subroutine
def _update(op: _Layer, q: Floats, v: Floats, state: Floats, fade: float, beta: float) -> None:
    """Applies the delta rule for one token and one value head.

    The key follows `q` in memory, and the result takes the place of `v`.
    """
    k = at(q, op.key_room)
    stride = op.value_room + PANEL
    kept = splat(fade)
    key_scale = splat(1 / math.sqrt(_dot(k, k, op.key_room) + 1e-6))
    query_scale = splat(1 / math.sqrt((_dot(q, q, op.key_room) + 1e-6) * op.key_size))
    for column in range(0, op.value_room, PANEL):
        # First pass: k @ S, what the state recalls for this key.
        low = splat(0)
        high = splat(0)
        for key in range(op.key_size):
            row = at(state, key * stride + column)
            weight = splat(k[key])
            low = fma(weight, load(row, 0), low)
            high = fma(weight, load(row, LANES), high)
        rate = splat(beta) * key_scale
        new_low = (load(v, column) - low * kept * key_scale) * rate
        new_high = (load(v, column + LANES) - high * kept * key_scale) * rate
        # Second pass: decay the state, add the correction, and read it with the query.
        low = splat(0)
        high = splat(0)
        for key in range(op.key_size):
            row = at(state, key * stride + column)
            weight = splat(k[key])
            left = fma(weight, new_low, load(row, 0) * kept)
            right = fma(weight, new_high, load(row, LANES) * kept)
            store(row, 0, left)
            store(row, LANES, right)
            low = fma(splat(q[key]), left, low)
            high = fma(splat(q[key]), right, high)
        store(v, column, low * query_scale)
        store(v, column + LANES, high * query_scale)


@subroutine
def _take_token(op: _Layer, row: int, key_head: int, scratch: Floats) -> None:
    """Updates the states of a key head's value heads with one token, and writes its output."""
    q = _convolve(op, row, key_head, scratch)
    ba = at(op.ba, row * op.ba_stride)
    for member in range(op.group):
        head = key_head * op.group + member
        v = at(q, 2 * op.key_room + member * op.value_room)
        a = ba[op.num_key_heads * op.group + head] + op.decay_bias[head]
        # This form of softplus(a) cannot overflow.
        power = -op.decay[head] * (max(a, 0) + math.log1p(math.exp(-abs(a))))
        fade = math.exp(power) if power > -60 else 0.0  # Subnormal numbers are slow.
        state = at(q, op.width + member * op.key_size * (op.value_room + PANEL))
        _update(op, q, v, state, fade, 1 / (1 + math.exp(-ba[head])))
        normalize(v, weight_of_row(op.replaced_norm, row, op.norm), v, op.value_size, op.eps)
        gates = at(op.qkvz, row * op.qkvz_stride + op.num_channels + head * op.value_size)
        for index in range(0, op.value_size, LANES):
            store(v, index, times_sigmoid(load(v, index) * load(gates, index), load(gates, index)))
        copy_floats(at(op.out, row * op.out_stride + head * op.value_size), v, op.value_size)


def _recur(arguments: Cell[_Layer], thread: Floats) -> int:
    """Runs a recurrent layer. A task is one sequence and one key head."""
    op = arguments[0]
    scratch = scratch_of(thread)
    step = op.state[0].step[0]
    num_floats = (op.conv_size + 1) * op.width + op.group * op.key_size * (op.value_room + PANEL)
    num_tasks = step.num_sequences * op.num_key_heads
    while take_task(thread, num_tasks):
        sequence, head = divmod(task_of(thread), op.num_key_heads)
        first = step.query_starts[sequence]
        stop = step.query_starts[sequence + 1]
        for index in range(0, num_floats, LANES):
            store(scratch, index, splat(0))
        if step.positions[first] > 0:
            _move_state(
                op, at(step.sources, sequence * step.blocks_per_state), head, scratch, False
            )
        for row in range(first, stop):
            _take_token(op, row, head, scratch)
        _move_state(op, at(step.targets, sequence * step.blocks_per_state), head, scratch, True)
    return num_tasks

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
from warmfleet.workers.cpu.machine import LANES, PANEL, round_up
from warmfleet.workers.cpu.packing import pack_vector
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.replaced_norms import NOT_REPLACED, SlotWeights, weight_of_row
from warmfleet.workers.cpu.rowwise import normalize
from warmfleet.workers.cpu.simd import at, fma, lane_sum, load, splat, store, times_sigmoid
from warmfleet.workers.cpu.tasks import scratch_of, subroutine, take_task, task_of
from warmfleet.workers.runner.plan import StepPlan


class _Sequences(NamedTuple):
    num_sequences: int
    query_starts: Ints
    positions: Ints
    sources: BlockIds
    targets: BlockIds
    num_lanes: int


class _Layer(NamedTuple):
    step: Cell[_Sequences]
    pool: Floats
    block_stride: int
    rows_per_block: int
    first_row: int  # of the state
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
    replaced_norm: Cell[SlotWeights]
    eps: float
    qkvz: Floats
    qkvz_stride: int
    ba: Floats
    ba_stride: int
    out: Floats
    out_stride: int


class DeltaStates:
    """The recurrent layers of a model. `pool` is [blocks, floats]."""

    def __init__(self, pool: Floats, rows_per_block: int, eps: float) -> None:
        self._pool, self._rows_per_block, self._eps = pool, rows_per_block, eps
        none = np.zeros(0, np.int32)
        self._step = Cell(_Sequences(0, none, none, none, none, 0))

    def prepare(self, plan: StepPlan) -> None:
        assert plan.states is not None
        arrays = (plan.query_starts, plan.positions, plan.states.sources, plan.states.targets)
        starts, positions, sources, targets = (np.ascontiguousarray(a, np.int32) for a in arrays)
        count, num_lanes = sources.shape
        self._step.set(_Sequences(count, starts, positions, sources, targets, num_lanes))

    def call(
        self,
        spec: DeltaNetSpec,
        first_row: int,
        qkvz: Floats,
        ba: Floats,
        out: Floats,
        replaced_norm: Cell[SlotWeights] = NOT_REPLACED,
    ) -> KernelCall:
        shape = spec.shape
        num_heads, group = shape.num_key_heads, shape.num_value_heads // shape.num_key_heads
        key_room, value_room = round_up(shape.key_size, PANEL), round_up(shape.value_size, PANEL)
        width, keys = 2 * key_room + group * value_room, num_heads * shape.key_size
        runs = np.zeros((num_heads, 2 + group, 3), np.int32)
        heads = np.arange(num_heads)[:, None]
        runs[:, :2, 0] = heads * shape.key_size + (0, keys)
        runs[:, 2:, 0] = 2 * keys + (heads * group + np.arange(group)) * shape.value_size
        runs[:, :, 1] = [shape.key_size] * 2 + [shape.value_size] * group
        runs[:, :, 2] = [0, key_room, *range(2 * key_room, width, value_room)]
        conv = np.zeros((num_heads, shape.conv_size, width), np.float32)
        for of_head, its_runs in zip(conv, runs, strict=True):
            for first, length, place in its_runs:
                of_head[:, place : place + length] = spec.conv[first : first + length].T
        arguments = _Layer(
            step=self._step,
            pool=self._pool,
            block_stride=self._pool.shape[1],
            rows_per_block=self._rows_per_block,
            first_row=first_row,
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


@subroutine
def _copy(target: Floats, source: Floats, count: int) -> None:
    whole = count // LANES * LANES
    for index in range(0, whole, LANES):
        store(target, index, load(source, index))
    for index in range(whole, count):
        target[index] = source[index]


@subroutine
def _state_row(op: _Layer, blocks: BlockIds, row: int) -> Floats:
    lane, place = divmod(op.first_row + row, op.rows_per_block)
    found: Floats = at(
        op.pool, blocks[lane] * op.block_stride + place * op.key_size * op.value_size
    )
    return found


@subroutine
def _move_state(op: _Layer, blocks: BlockIds, head: int, scratch: Floats, saves: bool) -> None:
    """Between the pool and the scratch."""
    matrices, row_size = at(scratch, (op.conv_size + 1) * op.width), op.key_size * op.value_size
    for member in range(op.group):
        row = _state_row(op, blocks, head * op.group + member)
        for key in range(op.key_size):
            far = at(row, key * op.value_size)
            near = at(matrices, (member * op.key_size + key) * (op.value_room + PANEL))
            _copy(far if saves else near, near if saves else far, op.value_size)
    for age in range(op.conv_size - 1):
        for number in range(2 + op.group):
            run, done = at(op.runs, 3 * (head * (2 + op.group) + number)), 0
            while done < run[1]:  # A run may go on in the state's next row.
                index, offset = divmod(age * op.num_channels + run[0] + done, row_size)
                far = at(_state_row(op, blocks, op.num_key_heads * op.group + index), offset)
                near = at(scratch, age * op.width + run[2] + done)
                count = min(run[1] - done, row_size - offset)
                _copy(far if saves else near, near if saves else far, count)
                done += count


@subroutine
def _convolve(op: _Layer, row: int, head: int, inputs: Floats) -> Floats:
    """`inputs` is [conv size + 1, width]: the last inputs, room for this one, and the result."""
    last, conv = op.conv_size - 1, at(op.conv, head * op.conv_size * op.width)
    for number in range(2 + op.group):
        run = at(op.runs, 3 * (head * (2 + op.group) + number))
        source = at(op.qkvz, row * op.qkvz_stride + run[0])
        _copy(at(inputs, last * op.width + run[2]), source, run[1])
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
    """One token of one value head. The key follows `q`, and the result takes the place of `v`."""
    k, stride, kept = at(q, op.key_room), op.value_room + PANEL, splat(fade)
    key_scale = splat(1 / math.sqrt(_dot(k, k, op.key_room) + 1e-6))
    query_scale = splat(1 / math.sqrt((_dot(q, q, op.key_room) + 1e-6) * op.key_size))
    for column in range(0, op.value_room, PANEL):
        low, high = splat(0), splat(0)
        for key in range(op.key_size):
            row, weight = at(state, key * stride + column), splat(k[key])
            low, high = fma(weight, load(row, 0), low), fma(weight, load(row, LANES), high)
        rate = splat(beta) * key_scale
        new_low = (load(v, column) - low * kept * key_scale) * rate
        new_high = (load(v, column + LANES) - high * kept * key_scale) * rate
        low, high = splat(0), splat(0)
        for key in range(op.key_size):
            row, weight = at(state, key * stride + column), splat(k[key])
            left = fma(weight, new_low, load(row, 0) * kept)
            right = fma(weight, new_high, load(row, LANES) * kept)
            store(row, 0, left)
            store(row, LANES, right)
            low, high = fma(splat(q[key]), left, low), fma(splat(q[key]), right, high)
        store(v, column, low * query_scale)
        store(v, column + LANES, high * query_scale)


@subroutine
def _take_token(op: _Layer, row: int, key_head: int, scratch: Floats) -> None:
    q, ba = _convolve(op, row, key_head, scratch), at(op.ba, row * op.ba_stride)
    for member in range(op.group):
        head, v = key_head * op.group + member, at(q, 2 * op.key_room + member * op.value_room)
        a = ba[op.num_key_heads * op.group + head] + op.decay_bias[head]
        power = -op.decay[head] * (max(a, 0) + math.log1p(math.exp(-abs(a))))
        fade = math.exp(power) if power > -60 else 0.0  # Subnormal numbers are slow.
        state = at(q, op.width + member * op.key_size * (op.value_room + PANEL))
        _update(op, q, v, state, fade, 1 / (1 + math.exp(-ba[head])))
        normalize(v, weight_of_row(op.replaced_norm, row, op.norm), v, op.value_size, op.eps)
        gates = at(op.qkvz, row * op.qkvz_stride + op.num_channels + head * op.value_size)
        for index in range(0, op.value_size, LANES):
            store(v, index, times_sigmoid(load(v, index) * load(gates, index), load(gates, index)))
        _copy(at(op.out, row * op.out_stride + head * op.value_size), v, op.value_size)


def _recur(arguments: Cell[_Layer], thread: Floats) -> int:
    op, scratch = arguments[0], scratch_of(thread)
    step = op.step[0]
    num_floats = (op.conv_size + 1) * op.width + op.group * op.key_size * (op.value_room + PANEL)
    num_tasks = step.num_sequences * op.num_key_heads
    while take_task(thread, num_tasks):
        sequence, head = divmod(task_of(thread), op.num_key_heads)
        first, stop = step.query_starts[sequence], step.query_starts[sequence + 1]
        for index in range(0, num_floats, LANES):
            store(scratch, index, splat(0))
        if step.positions[first] > 0:
            _move_state(op, at(step.sources, sequence * step.num_lanes), head, scratch, False)
        for row in range(first, stop):
            _take_token(op, row, head, scratch)
        _move_state(op, at(step.targets, sequence * step.num_lanes), head, scratch, True)
    return num_tasks

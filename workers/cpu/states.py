"""What the recurrent mixers share: finding a state in the pool's blocks, and the convolution."""

from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import BlockIds, Floats, Ints
from warmfleet.models.mixers.recurrent import ConvolvingShape, ShortConvShape, ShortConvSpec
from warmfleet.workers.cpu.bfloat16 import Input
from warmfleet.workers.cpu.machine import LANES
from warmfleet.workers.cpu.mixer import MixerContext
from warmfleet.workers.cpu.packing import pack_vector
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.simd import at, fma, load, splat, store, times_sigmoid
from warmfleet.workers.cpu.tasks import scratch_of, subroutine, take_task, task_of
from warmfleet.workers.runner.plan import StepPlan

_TASK_CHANNELS = 128


class _Sequences(NamedTuple):
    """Holds what changes at each step: the sequences, and the blocks of their states."""

    num_sequences: int
    query_starts: Ints
    positions: Ints
    sources: BlockIds  # [sequences, blocks_per_state], as is the next
    targets: BlockIds
    blocks_per_state: int


class LayerState(NamedTuple):
    """Says where one layer's part of each sequence's state is."""

    step: Cell[_Sequences]
    pool: Floats
    block_stride: int
    rows_per_block: int
    row_size: int
    first_row: int  # in the whole state
    num_matrices: int
    num_channels: int
    conv_size: int


class StatePool:
    """Shows each step's states to a model's recurrent layers. `pool` is [blocks, floats]."""

    def __init__(self, pool: Floats, rows_per_block: int) -> None:
        self._pool = pool
        self._rows_per_block = rows_per_block
        none = np.zeros(0, np.int32)
        self._step = Cell(_Sequences(0, none, none, none, none, 0))

    def prepare(self, plan: StepPlan, wanted: Ints) -> None:
        """Gives the calls of all layers the step's sequences. A state needs every row."""
        assert plan.states is not None
        num_sequences, num_blocks = plan.states.sources.shape
        sequences = _Sequences(
            num_sequences=num_sequences,
            query_starts=np.ascontiguousarray(plan.query_starts, np.int32),
            positions=np.ascontiguousarray(plan.positions, np.int32),
            sources=np.ascontiguousarray(plan.states.sources, np.int32),
            targets=np.ascontiguousarray(plan.states.targets, np.int32),
            blocks_per_state=num_blocks,
        )
        self._step.set(sequences)

    def of_layer(self, shape: ConvolvingShape, first_row: int) -> Cell[LayerState]:
        """Returns what the kernels need of the layer whose rows begin at `first_row`."""
        state = LayerState(
            step=self._step,
            pool=self._pool,
            block_stride=self._pool.shape[1],
            rows_per_block=self._rows_per_block,
            row_size=shape.row_size,
            first_row=first_row,
            num_matrices=shape.num_matrices,
            num_channels=shape.num_channels,
            conv_size=shape.conv_size,
        )
        return Cell(state)


class ShortConvolutions(StatePool):
    """Makes the calls of a model's gated short convolutions."""

    def __init__(self, shape: ShortConvShape, context: MixerContext) -> None:
        super().__init__(context.pool.blocks.view(np.float32), context.pool.layout.rows_per_block)
        self._context = context

    def add_layer(self, spec: ShortConvSpec, *inputs: Input) -> Input:
        """Appends one layer's call, and returns the buffer that it writes."""
        (projected,) = inputs
        products = self._context.products
        width = spec.shape.num_channels
        state = self.of_layer(spec.shape, self._context.config.first_state_row(spec.layer))
        out = products.buffer("convolved", width)
        x = projected.floats
        call = convolution(
            state, spec.conv, spec.conv_bias, x, 2 * width, out.floats, is_gated=True
        )
        products.stages.append(call)
        return out


class _Convolution(NamedTuple):
    """Holds the arguments of `_convolve`."""

    state: Cell[LayerState]
    weights: Floats  # [conv size, weights_stride]
    weights_stride: int
    bias: Floats
    x: Floats
    x_stride: int
    first_column: int
    is_gated: int
    out: Floats
    out_stride: int


def convolution(
    state: Cell[LayerState],
    weights: Floats,
    bias: Floats,
    x: Floats,
    first_column: int,
    out: Floats,
    is_gated: bool = False,
) -> KernelCall:
    """Returns the call that convolves the columns of `x` from `first_column`, and takes the SiLU.

    If it `is_gated`, the two gates of a `ShortConvSpec` take the place of the SiLU.
    """
    by_age = pack_vector(weights.T)
    arguments = _Convolution(
        state=state,
        weights=by_age,
        weights_stride=by_age.shape[1],
        bias=pack_vector(bias),
        x=x,
        x_stride=x.shape[1],
        first_column=first_column,
        is_gated=is_gated,
        out=out,
        out_stride=out.shape[1],
    )
    return KernelCall(_convolve, arguments, len(by_age) * _TASK_CHANNELS)


@subroutine
def copy_floats(target: Floats, source: Floats, count: int) -> None:
    """Copies exactly `count` floats, since what follows them may be another task's."""
    whole = count // LANES * LANES
    for index in range(0, whole, LANES):
        store(target, index, load(source, index))
    for index in range(whole, count):
        target[index] = source[index]


@subroutine
def state_row(state: Cell[LayerState], blocks: BlockIds, row: int) -> Floats:
    """Returns where a row of the layer's state lies in the pool, given the state's blocks."""
    layer = state[0]
    block, place = divmod(layer.first_row + row, layer.rows_per_block)
    found: Floats = at(layer.pool, blocks[block] * layer.block_stride + place * layer.row_size)
    return found


@subroutine
def move_recent(
    state: Cell[LayerState],
    blocks: BlockIds,
    first: int,
    count: int,
    recent: Floats,
    stride: int,
    saves: bool,
) -> None:
    """Copies `count` channels of the convolution's last inputs to `recent`, or back if it `saves`.

    They begin at the channel `first`. The rows of `recent` are `stride` apart, the oldest first.
    """
    layer = state[0]
    for age in range(layer.conv_size - 1):
        done = 0
        while done < count:  # They may go on in the state's next row.
            row, offset = divmod(age * layer.num_channels + first + done, layer.row_size)
            in_pool = at(state_row(state, blocks, layer.num_matrices + row), offset)
            own = at(recent, age * stride + done)
            length = min(count - done, layer.row_size - offset)
            copy_floats(in_pool if saves else own, own if saves else in_pool, length)
            done += length


@subroutine
def _convolve_token(op: _Convolution, row: int, first: int, count: int, recent: Floats) -> None:
    """Convolves some channels of one token, whose inputs then join the `recent` ones."""
    layer = op.state[0]
    x = at(op.x, row * op.x_stride + first)
    for index in range(0, count, LANES):
        newest = load(x, op.first_column + index)
        if op.is_gated:
            newest = newest * load(x, index)
        store(recent, (layer.conv_size - 1) * _TASK_CHANNELS + index, newest)
        weights = at(op.weights, first + index)
        total = fma(load(recent, index), load(weights, 0), load(op.bias, first + index))
        for age in range(1, layer.conv_size):  # The inputs move up by one as they are read.
            value = load(recent, age * _TASK_CHANNELS + index)
            total = fma(value, load(weights, age * op.weights_stride), total)
            store(recent, (age - 1) * _TASK_CHANNELS + index, value)
        if op.is_gated:
            total = total * load(x, layer.num_channels + index)
        else:
            total = times_sigmoid(total, total)
        store(op.out, row * op.out_stride + first + index, total)


def _convolve(arguments: Cell[_Convolution], thread: Floats) -> int:
    """Runs a causal convolution. A task is one sequence and a run of channels."""
    op = arguments[0]
    layer = op.state[0]
    step = layer.step[0]
    recent = scratch_of(thread)
    num_runs = -(-layer.num_channels // _TASK_CHANNELS)
    num_tasks = step.num_sequences * num_runs
    while take_task(thread, num_tasks):
        sequence, run = divmod(task_of(thread), num_runs)
        first = run * _TASK_CHANNELS
        count = min(_TASK_CHANNELS, layer.num_channels - first)
        start = step.query_starts[sequence]
        for index in range(0, layer.conv_size * _TASK_CHANNELS, LANES):
            store(recent, index, splat(0))
        if step.positions[start] > 0:
            sources = at(step.sources, sequence * step.blocks_per_state)
            move_recent(op.state, sources, first, count, recent, _TASK_CHANNELS, False)
        for row in range(start, step.query_starts[sequence + 1]):
            _convolve_token(op, row, first, count, recent)
        targets = at(step.targets, sequence * step.blocks_per_state)
        move_recent(op.state, targets, first, count, recent, _TASK_CHANNELS, True)
    return num_tasks

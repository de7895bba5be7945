"""Builds an encoder as a list of kernel calls, over texts that lie end to end with no padding.

The products are those of every other model. Attention takes one head of one text at a time, and
the norm one row. So a text's result has the same bits in any batch, on any number of threads.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import Floats, Ints, Longs
from warmfleet.models.builder import Activation
from warmfleet.models.encoder import Affine, Encoder
from warmfleet.models.matrix import Matrix
from warmfleet.models.tensors import Tensors
from warmfleet.workers.cpu.linear import Finish, linear
from warmfleet.workers.cpu.machine import DEPTH_STEP, LANES, PANEL, Arena, activations, round_up
from warmfleet.workers.cpu.packing import pack, pack_vector
from warmfleet.workers.cpu.program import Cell, KernelCall, Stage, Threads
from warmfleet.workers.cpu.simd import at, exp, fma, lane_max, lane_sum, load, maximum, splat, store
from warmfleet.workers.cpu.tasks import (
    num_row_tasks,
    rows_of_task,
    scratch_of,
    subroutine,
    take_task,
    task_of,
)
from warmfleet.workers.cpu.tiles import multiply

_QUERY_ROWS = 24  # whose scores exist at a time; that is whole tiles on every CPU
_MASKED = -1e30  # the score of a key past the text's end


class CpuEncoder:
    """Is an `EncoderBuilder` that emits kernel calls, and then the model that runs them."""

    def __init__(
        self,
        encoder: Encoder,
        weights: Tensors,
        *,
        max_num_rows: int,
        max_text_len: int,
        first_only: bool,
        threads: Threads,
    ) -> None:
        self._encoder = encoder
        self._max_text_len = max_text_len
        self._first_only = first_only
        self._arena = Arena()
        self._head_size = round_up(encoder.head_size, PANEL)  # with zeros, to whole panels
        heads_width = encoder.num_attention_heads * self._head_size

        # What changes at each step.
        self._num_tokens = np.zeros(1, np.int64)
        self._num_texts = np.zeros(1, np.int64)
        self._starts = np.zeros(max_num_rows + 1, np.int32)

        self._stream = activations(max_num_rows, encoder.hidden_size)
        self._qkv = activations(max_num_rows, 3 * heads_width)
        self._heads = activations(max_num_rows, heads_width)
        self._inner = activations(max_num_rows, encoder.intermediate_size)
        self._rows = self._num_tokens  # that the next call is to run on
        self._stages: list[Stage] = []
        encoder.build(self, weights)
        self._run: Callable[[], None] = threads.program(self._stages)

    def forward(self, table_rows: list[Ints], starts: Ints) -> Floats:
        """Runs the layers, and returns a view of the final states."""
        self._num_tokens[0] = starts[-1]
        self._num_texts[0] = len(starts) - 1
        self._starts[: len(starts)] = starts
        size = self._encoder.hidden_size
        words, types, positions = map(np.take, self._tables, table_rows, [0] * 3)
        words += types
        np.add(words, positions, out=self._stream[: starts[-1], :size])
        # A text that overflowed has left NaN in its rows' padding, which the norm would read.
        self._stream[: starts[-1], size:] = 0
        self._run()
        return self._stream[: self._rows[0], :size]

    def embed(self, tables: list[Floats], norm: Affine) -> None:
        """Keeps the tables, which `forward` reads, and adds the norm of their sum."""
        self._tables = tables
        self._add_norm(norm)

    def attention(self, qkv: Affine, out: Affine, norm: Affine, is_last: bool) -> None:
        """Adds the calls of a layer's first half."""
        padded = Affine(self._with_padded_heads(qkv.weight), self._with_padded_heads(qkv.bias))
        self._add_linear(self._stream, padded, self._qkv, Finish.SET)
        arguments = _EncoderAttention(
            num_texts=self._num_texts,
            starts=self._starts,
            qkv=self._qkv,
            qkv_stride=self._qkv.shape[1],
            out=self._heads,
            out_stride=self._heads.shape[1],
            num_heads=self._encoder.num_attention_heads,
            head_size=self._head_size,
            scale=self._encoder.head_size**-0.5,
            first_only=is_last and self._first_only,
        )
        num_keys = round_up(self._max_text_len, PANEL)
        scratch_floats = 2 * num_keys * self._head_size + _QUERY_ROWS * (num_keys + LANES)
        self._stages.append(KernelCall(_attend, arguments, scratch_floats))
        if arguments.first_only:
            self._keep_first_rows()
        padded = Affine(self._with_padded_heads(out.weight.T).T, out.bias)
        self._add_linear(self._heads, padded, self._stream, Finish.ADD)
        self._add_norm(norm)

    def mlp(self, up: Affine, activation: Activation, down: Affine, norm: Affine) -> None:
        """Adds the calls of a layer's second half."""
        self._add_linear(self._stream, up, self._inner, Finish.GATE, activation)
        self._add_linear(self._inner, down, self._stream, Finish.ADD)
        self._add_norm(norm)

    def _with_padded_heads(self, values: Floats) -> Floats:
        """Adds zeros after each head along the first axis."""
        size = self._encoder.head_size
        heads = values.reshape(-1, size, *values.shape[1:])
        padded = np.zeros((len(heads), self._head_size, *values.shape[1:]), np.float32)
        padded[:, :size] = heads
        return padded.reshape(-1, *values.shape[1:])

    def _add_linear(
        self,
        x: Floats,
        layer: Affine,
        out: Floats,
        finish: Finish,
        activation: Activation = Activation("gelu"),  # noqa: B008 (It is frozen.)
    ) -> None:
        matrix = pack([Matrix(layer.weight)], self._arena)
        # The kernel's activation gates another product. Here it gates ones, the same for each row.
        ones = np.broadcast_to(np.ones(matrix.width, np.float32), (len(x), matrix.width))
        bias = pack_vector(layer.bias)
        call = linear(self._rows, x, matrix, out, finish, bias, activation=activation, ups=ones)
        self._stages.append(call)

    def _add_norm(self, norm: Affine) -> None:
        arguments = _LayerNorm(
            num_rows=self._rows,
            x=self._stream,
            stride=self._stream.shape[1],
            size=self._encoder.hidden_size,
            weight=pack_vector(norm.weight),
            bias=pack_vector(norm.bias),
            eps=self._encoder.layer_norm_eps,
        )
        self._stages.append(KernelCall(_layer_norm, arguments))

    def _keep_first_rows(self) -> None:
        """Makes all later calls run on each text's first row alone, which a stage moves up."""
        buffers = (self._stream, self._heads)
        starts = self._starts
        count = self._num_texts

        def move_first_rows_to_the_top() -> None:
            for buffer in buffers:
                buffer[: count[0]] = buffer[starts[: count[0]]]

        self._stages.append(move_first_rows_to_the_top)
        self._rows = count


class _LayerNorm(NamedTuple):
    """Holds the arguments of `_layer_norm`. The padding of each array is zero."""

    num_rows: Longs
    x: Floats
    stride: int
    size: int
    weight: Floats
    bias: Floats
    eps: float


def _layer_norm(arguments: Cell[_LayerNorm], thread: Floats) -> int:
    """Gives each row the mean 0 and the variance 1, and then its weight and bias, in place."""
    op = arguments[0]
    num_tasks = num_row_tasks(op.num_rows[0])
    while take_task(thread, num_tasks):
        for row in rows_of_task(thread, op.num_rows[0]):
            x = at(op.x, row * op.stride)
            total = splat(0)
            for column in range(0, op.size, LANES):
                total = total + load(x, column)
            mean = np.float32(lane_sum(total) / op.size)
            # Padding must add nothing to the variance. Its weight of 0 then clears it again.
            for column in range(op.size, op.size + -op.size % LANES):
                x[column] = mean
            squares = splat(0)
            for column in range(0, op.size, LANES):
                centered = load(x, column) - splat(mean)
                squares = fma(centered, centered, squares)
            factor = splat(1 / math.sqrt(lane_sum(squares) / op.size + op.eps))
            for column in range(0, op.size, LANES):
                normed = (load(x, column) - splat(mean)) * factor
                store(x, column, fma(normed, load(op.weight, column), load(op.bias, column)))
    return num_tasks


class _EncoderAttention(NamedTuple):
    """Holds the arguments of `_attend`."""

    num_texts: Longs
    starts: Ints  # [texts + 1]
    qkv: Floats  # [tokens, 3, heads, head_size]
    qkv_stride: int
    out: Floats  # [tokens, heads, head_size]
    out_stride: int
    num_heads: int
    head_size: int  # a multiple of PANEL
    scale: float
    first_only: int  # whether only each text's first query is wanted


@subroutine
def _pack_head(
    op: _EncoderAttention, head: Floats, length: int, keys: Floats, values: Floats
) -> None:
    """Lays one head of a text out as the panels of its two products, padded with zeros.

    `keys` are [tokens / PANEL, head_size, PANEL], and `values` [head_size / PANEL, tokens, PANEL].
    """
    size = op.head_size
    padded_length = length + -length % PANEL
    scale = np.float32(op.scale)
    for token in range(padded_length):
        is_padding = token >= length
        key = at(head, token * op.qkv_stride + op.num_heads * size)
        value = at(key, op.num_heads * size)
        column = at(keys, token // PANEL * size * PANEL + token % PANEL)
        for index in range(size):
            column[index * PANEL] = np.float32(0) if is_padding else key[index] * scale
        for index in range(0, size, LANES):
            place = (index // PANEL * padded_length + token) * PANEL + index % PANEL
            store(values, place, splat(0) if is_padding else load(value, index))


@subroutine
def _softmax(scores: Floats, length: int) -> None:
    """Turns a row's first `length` scores into weights, and the rest of their vector into zeros."""
    for index in range(length, length + -length % LANES):
        scores[index] = _MASKED
    greatest = splat(_MASKED)
    for index in range(0, length, LANES):
        greatest = maximum(load(scores, index), greatest)
    greatest = splat(lane_max(greatest))
    total = splat(0)
    for index in range(0, length, LANES):
        weights = exp(load(scores, index) - greatest)
        store(scores, index, weights)
        total = total + weights
    factor = splat(1 / lane_sum(total))
    for index in range(0, length, LANES):
        store(scores, index, load(scores, index) * factor)


def _attend(arguments: Cell[_EncoderAttention], thread: Floats) -> int:
    """Lets each token attend to all of its text. A task is one head of one text."""
    op = arguments[0]
    size = op.head_size
    num_tasks: int = op.num_texts[0] * op.num_heads
    while take_task(thread, num_tasks):
        text = task_of(thread) // op.num_heads
        offset = task_of(thread) % op.num_heads * size
        start = int(op.starts[text])
        length = op.starts[text + 1] - start
        padded_length = length + -length % PANEL
        head = at(op.qkv, start * op.qkv_stride + offset)
        keys = scratch_of(thread)
        values = at(keys, padded_length * size)
        scores = at(values, padded_length * size)  # [_QUERY_ROWS, stride]
        stride = padded_length + LANES
        _pack_head(op, head, length, keys, values)

        num_queries = 1 if op.first_only else length
        for first in range(0, num_queries, _QUERY_ROWS):
            count = min(_QUERY_ROWS, num_queries - first)
            queries = at(head, first * op.qkv_stride)
            for key in range(0, length, PANEL):
                panel = at(keys, key * size)
                multiply(at(scores, key), stride, queries, op.qkv_stride, panel, count, size, False)
            for row in range(count):
                _softmax(at(scores, row * stride), length)
            out = at(op.out, (start + first) * op.out_stride + offset)
            depth = length + -length % DEPTH_STEP
            for index in range(0, size, PANEL):
                panel = at(values, index * padded_length)
                multiply(at(out, index), op.out_stride, scores, stride, panel, count, depth, False)
    return num_tasks

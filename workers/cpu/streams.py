"""The kernel of a hyper-connection. A token's row has its streams, each padded, and its gates."""

import math
from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import Floats, Longs
from warmfleet.models.streams import Connection, adding_gates
from warmfleet.workers.cpu.machine import LANES, round_up
from warmfleet.workers.cpu.products import Products
from warmfleet.workers.cpu.program import Cell, KernelCall
from warmfleet.workers.cpu.simd import at, fma, lane_sum, load, splat, store
from warmfleet.workers.cpu.tasks import scratch_of, subroutine, take_task, task_of


class _Connect(NamedTuple):
    """Holds the arguments of `_connect`."""

    num_rows: Longs
    x: Floats
    branch: Floats
    x_stride: int  # of both
    has_branch: int
    rows: Floats
    row_stride: int
    num_streams: int
    hidden_size: int
    width: int  # of a padded stream
    weights: Floats  # [gates, streams, width]
    scales: Floats
    biases: Floats
    eps: float
    norm_eps: float
    num_rounds: int


def add_connection(
    products: Products, connection: Connection, x: Floats, branch: Floats | None, norm_eps: float
) -> Floats:
    """Appends the call that overwrites `x`, and returns the buffer of the streams and gates."""
    count = connection.num_streams
    by_stream = connection.weights.reshape(len(connection.weights), count, -1)
    num_gates, _, hidden_size = by_stream.shape
    width = round_up(hidden_size, LANES)
    rows = products.buffer("streams", count * width + num_gates).floats
    arguments = _Connect(
        num_rows=products.rows,
        x=x,
        branch=x if branch is None else branch,
        x_stride=x.shape[1],
        has_branch=branch is not None,
        rows=rows,
        row_stride=rows.shape[1],
        num_streams=count,
        hidden_size=hidden_size,
        width=width,
        weights=np.pad(by_stream, ((0, 0), (0, 0), (0, width - hidden_size))),
        scales=np.array(connection.scales),
        biases=np.array(connection.biases),
        eps=float(connection.eps),
        norm_eps=float(norm_eps),
        num_rounds=connection.num_rounds,
    )
    products.stages.append(KernelCall(_connect, arguments, count * LANES))
    return rows


def streams_in(rows: Floats, num_streams: int, hidden_size: int) -> Floats:
    """Returns a view, [tokens, streams, hidden], of rows of `add_connection`'s buffer."""
    width = round_up(hidden_size, LANES)
    padded = rows[:, : num_streams * width].reshape(len(rows), num_streams, width)
    return padded[:, :, :hidden_size]


def start_streams(rows: Floats, streams: Floats) -> None:
    """Fills the buffer's first rows, so that a connection adds its branch to each of `streams`."""
    num_tokens, count, hidden_size = streams.shape
    rows = rows[:num_tokens]
    streams_in(rows, count, hidden_size)[:] = streams
    post = count * round_up(hidden_size, LANES) + count  # past the streams and `pre`
    rows[:, post : post + count * (1 + count)] = adding_gates(count)


@subroutine
def _add_branch(op: _Connect, streams: Floats, branch: Floats, old: Floats) -> None:
    """Mixes a token's streams and adds the branch, by the gates that the last connection left."""
    count = op.num_streams
    post = at(streams, count * op.width + count)
    comb = at(post, count)
    for index in range(0, op.width, LANES):
        for source in range(count):
            store(old, source * LANES, load(streams, source * op.width + index))
        for target in range(count):
            total = splat(post[target]) * load(branch, index)
            for source in range(count):
                total = fma(splat(comb[source * count + target]), load(old, source * LANES), total)
            store(streams, target * op.width + index, total)


@subroutine
def _dot(a: Floats, b: Floats, size: int) -> float:
    total = splat(0)
    for index in range(0, size, LANES):
        total = fma(load(a, index), load(b, index), total)
    result: float = lane_sum(total)
    return result


@subroutine
def _divide_by_sums(comb: Floats, count: int, across: int, along: int, eps: float) -> None:
    """Divides each line of a square by its sum. Lines lie `across` apart, their items `along`."""
    for line in range(count):
        total = eps
        for item in range(count):
            total += comb[line * across + item * along]
        for item in range(count):
            comb[line * across + item * along] /= total


@subroutine
def _compute_gates(op: _Connect, streams: Floats) -> None:
    """Writes a token's gates behind its streams."""
    count = op.num_streams
    size = count * op.width
    gates = at(streams, size)
    scale = 1 / math.sqrt(_dot(streams, streams, size) / (count * op.hidden_size) + op.norm_eps)
    for gate in range(count * (count + 2)):
        logit = _dot(streams, at(op.weights, gate * size), size) * scale
        gates[gate] = logit * op.scales[gate] + op.biases[gate]
    for stream in range(count):
        gates[stream] = 1 / (1 + math.exp(-gates[stream])) + op.eps
        gates[count + stream] = 2 / (1 + math.exp(-gates[count + stream]))

    comb = at(gates, 2 * count)
    for first in range(0, count * count, count):
        peak = comb[first]
        for index in range(first, first + count):
            peak = max(peak, comb[index])
        for index in range(first, first + count):
            comb[index] = math.exp(comb[index] - peak)
    _divide_by_sums(comb, count, count, 1, 0.0)
    for index in range(count * count):
        comb[index] += op.eps
    for turn in range(op.num_rounds):
        if turn:
            _divide_by_sums(comb, count, count, 1, op.eps)
        _divide_by_sums(comb, count, 1, count, op.eps)


def _connect(arguments: Cell[_Connect], thread: Floats) -> int:
    """Runs a connection. A task is one token."""
    op = arguments[0]
    num_tasks: int = op.num_rows[0]
    while take_task(thread, num_tasks):
        row = task_of(thread)
        x = at(op.x, row * op.x_stride)
        streams = at(op.rows, row * op.row_stride)
        if op.has_branch:
            _add_branch(op, streams, at(op.branch, row * op.x_stride), scratch_of(thread))
        else:
            for index in range(0, op.num_streams * op.width, LANES):
                store(streams, index, load(x, index % op.width))
        _compute_gates(op, streams)
        pre = at(streams, op.num_streams * op.width)
        for index in range(0, op.width, LANES):
            total = splat(0)
            for stream in range(op.num_streams):
                total = fma(splat(pre[stream]), load(streams, stream * op.width + index), total)
            store(x, index, total)
    return num_tasks

"""What the kernels of the recurrent mixers share: a step's lists, and the convolution.

Like attention, they work from lists in device memory, so that one captured launch serves any step.

    header    where each of the three lists starts, and its length: single tokens, runs, tiles
    run       first token, how many, whether it has a state to start from, where its blocks are
    tile      where its run is, and its first token in that; for the convolution
    blocks    of each sequence: those of its state before the step, and those of it afterwards

A run is solved for in chunks of 16 tokens, which rounds otherwise than single tokens do. So with
`--exact` every sequence is in the first list, whose kernel takes its tokens one after the other.
"""

from collections.abc import Sequence

import numpy as np
import triton.language as tl
from torch import Tensor

from warmfleet.core.arrays import Ints
from warmfleet.models.mixers.recurrent import ConvolvingShape
from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.elements import sigmoid
from warmfleet.workers.gpu.inputs import HEADER_WORDS
from warmfleet.workers.gpu.launch import Launcher, follow, kernel, next_power_of_2
from warmfleet.workers.runner.plan import StepPlan

SINGLES, RUNS, TILES = range(3)
_RUN_WORDS, _TILE_WORDS = 4, 2
RUN, _TILE, _TILES = tl.constexpr(_RUN_WORDS), tl.constexpr(_TILE_WORDS), tl.constexpr(TILES)
CHUNK = tl.constexpr(16)  # tokens of a run that are solved for together
_PROGRAMS_PER_PROCESSOR = 16


class StateRuns:
    """Lists a step's sequences for the recurrent layers, and launches their convolution."""

    def __init__(
        self,
        shape: ConvolvingShape,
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

    def launch_convolution(
        self,
        launch: Launcher,
        words: Tensor,
        count: int,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        rows: Tensor,
        first_row: int,
        is_gated: bool = False,
    ) -> Tensor:
        """Returns the SiLU of the convolution of the first columns of `x`.

        If it `is_gated`, it computes a `ShortConvSpec` instead. `rows` are the pool's,
        [blocks, rows, row size], and `count` is of the tiles to launch programs for.
        """
        channels = self._shape.num_channels
        out = x.new_empty((len(x), channels))
        width = min(512, next_power_of_2(channels))
        launch(
            _convolve,
            (count, -(-channels // width)),
            *(words, x, weights, bias, rows, out, first_row + self._shape.num_matrices),
            STRIDE=x.stride(0),
            CHANNELS=channels,
            TAPS=self._shape.conv_size,
            IS_GATED=is_gated,
            TOKENS=self._tile_tokens,
            COLUMNS=width,
            POOL=self._pool_form(rows),
        )
        return out

    def _pool_form(self, rows: Tensor) -> tuple[int, ...]:
        return rows.stride(0), rows.shape[1], rows.shape[2], self._num_columns


@kernel
def state_row(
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
    IS_GATED: tl.constexpr,
    POOL: tl.constexpr,
) -> tl.tensor:
    """The convolution's inputs at some tokens of a run. Those before it are in its state."""
    source, channels, has_state, pool, blocks, first_row = place
    source += tokens * STRIDE + channels
    found = tl.load(source, held & (tokens >= 0), 0.0).to(tl.float32)
    if IS_GATED:
        found *= tl.load(source + 2 * CHANNELS, held & (tokens >= 0), 0.0).to(tl.float32)
    at, is_old = (tokens + TAPS - 1) * CHANNELS + channels, held & (tokens < 0) & has_state
    starts = state_row(pool, blocks, first_row + at // POOL[2], is_old, POOL)
    return found + tl.load(starts + at % POOL[2], is_old, 0.0)


@kernel
def _convolve(
    words: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    first_row: int,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    IS_GATED: tl.constexpr,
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
        place = x + start * STRIDE, channels, tl.load(run + 2) != 0, pool, blocks, first_row
        tokens = first + lanes
        live, total = inside & (tokens < count), tl.zeros((TOKENS, COLUMNS), tl.float32)
        for tap in tl.static_range(TAPS):
            found = _inputs_at(
                tokens + (tap + 1 - TAPS), live, place, STRIDE, CHANNELS, TAPS, IS_GATED, POOL
            )
            total += found * tl.load(weight + channels * TAPS + tap, inside, 0.0)
        if bias is not None:
            total += tl.load(bias + channels, inside, 0.0)
        if IS_GATED:
            gates = x + (start + tokens) * STRIDE + CHANNELS + channels
            total *= tl.load(gates, live, 0.0).to(tl.float32)
        else:
            total *= sigmoid(total)
        tl.store(out + (start + tokens) * CHANNELS + channels, total, live)
        if first == 0:
            at, is_kept = lanes * CHANNELS + channels, inside & (lanes < TAPS - 1)
            last = _inputs_at(
                count + lanes + (1 - TAPS), is_kept, place, STRIDE, CHANNELS, TAPS, IS_GATED, POOL
            )
            tl.debug_barrier()  # Another thread may have yet to read what this one overwrites.
            starts = state_row(pool, blocks + POOL[3], first_row + at // POOL[2], is_kept, POOL)
            tl.store(starts + at % POOL[2], last, is_kept)


@kernel
def softplus(x: tl.tensor) -> tl.tensor:
    """`log(1 + exp(x))`, in a form that cannot overflow."""
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@kernel
def fades_between(sums: tl.tensor) -> tl.tensor:
    """How much of what token `j` of a chunk wrote is left at token `i`, as [i, j].

    `sums` is the running sum of the logarithms of what each token keeps of the state.
    """
    is_earlier = tl.arange(0, CHUNK)[:, None] >= tl.arange(0, CHUNK)[None, :]
    return tl.where(is_earlier, tl.exp(tl.minimum(sums[:, None] - sums[None, :], 0.0)), 0.0)

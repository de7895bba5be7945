"""Many LoRA adapters in one step: two kernels beside a product, whatever the mix.

The host sorts the step's rows into tiles that have one adapter each. The kernels read the tiles
when they run, so one graph serves every mix, and every content of the slots.

    header    the number of tiles
    tile      its slot, then its rows (-1: none)
"""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from warmfleet.core.arrays import Ints
from warmfleet.models.lora_fitting import RANK_STEP
from warmfleet.workers.gpu.launch import Launcher, follow, kernel, next_power_of_2
from warmfleet.workers.runner.plan import NO_ADAPTER
from warmfleet.workers.torch.lora_slots import STRIP, AdapterSite

TILE_ROWS = 16
_ROWS, _RANKS, _STRIP = tl.constexpr(TILE_ROWS), tl.constexpr(RANK_STEP), tl.constexpr(STRIP)
_TURN_BYTES = 512
# With few tiles, the inputs are split among several programs so that they fill the GPU.
_MAX_SPLITS, _MAX_SPLIT_ROWS = 8, 512


def max_tiles(num_rows: int, num_slots: int) -> int:
    return min(num_rows, num_slots + num_rows // TILE_ROWS)


def max_words(num_rows: int, num_slots: int) -> int:
    return 1 + max_tiles(num_rows, num_slots) * (1 + TILE_ROWS)


def list_tiles(slots: Ints) -> Ints:
    """The words for rows that have these slots."""
    rows = np.argsort(slots, kind="stable")[np.count_nonzero(slots == NO_ADAPTER) :]
    ordered = slots[rows]
    places = (np.arange(len(rows)) - np.searchsorted(ordered, ordered)) % TILE_ROWS
    firsts = places == 0
    words = np.full(1 + firsts.sum() * (1 + TILE_ROWS), -1, np.int32)
    words[0], tiles = firsts.sum(), words[1:].reshape(-1, 1 + TILE_ROWS)
    tiles[:, 0], tiles[np.cumsum(firsts) - 1, 1 + places] = ordered[firsts], rows
    return words


def adapt(launch: Launcher, words: Tensor, site: AdapterSite, x: Tensor, out: Tensor) -> None:
    (num_slots, num_modules, rank, depth), num_rows = site.downs.shape, len(x)
    turn = max(16, min(_TURN_BYTES // x.element_size(), next_power_of_2(depth)))
    # The splits decide the order of a sum, so an exact step has them whatever its size.
    has_splits = launch.is_exact or num_rows <= _MAX_SPLIT_ROWS
    num_splits = min(_MAX_SPLITS, -(-depth // turn)) if has_splits else 1
    lows = x.new_empty((num_splits, num_rows, num_modules, rank), dtype=torch.float32)
    num_tiles, sizes = max_tiles(num_rows, num_slots), {"MODULES": num_modules, "RANK": rank}
    shared = words, site.ranks, lows, num_rows, num_splits
    grid = num_tiles, num_modules * rank // RANK_STEP, num_splits
    launch(_project_down, grid, *shared, x, site.downs, DEPTH=depth, TURN=turn, **sizes)
    launch(
        _project_up,
        (num_tiles, len(site.strips)),
        *shared,
        site.strips,
        site.ups,
        out,
        WIDTH=out.shape[1],
        SPLITS=_MAX_SPLITS,
        **sizes,
    )


@kernel
def _tile(words: tl.tensor) -> tl.tensor:
    entry = words + 1 + tl.program_id(0) * (1 + _ROWS)
    return tl.load(entry).to(tl.int64), tl.load(entry + 1 + tl.arange(0, _ROWS)).to(tl.int64)


@kernel
def _project_down(
    words: tl.tensor,
    ranks: tl.tensor,
    lows: tl.tensor,
    num_rows: int,
    num_splits: int,
    x: tl.tensor,
    downs: tl.tensor,
    MODULES: tl.constexpr,
    RANK: tl.constexpr,
    DEPTH: tl.constexpr,
    TURN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes a tile, 16 ranks of one module, and every `num_splits`th turn of inputs."""
    follow(EARLY)
    if tl.program_id(0) >= tl.load(words):
        return
    slot, rows = _tile(words)
    first, split = tl.program_id(1) * _RANKS, tl.program_id(2)
    if first % RANK >= tl.load(ranks + slot * MODULES + first // RANK):
        return
    own, ks, live = first + tl.arange(0, _RANKS), tl.arange(0, TURN)[None, :], rows[:, None] >= 0
    sources = x + rows[:, None] * DEPTH + ks
    factors = downs + (slot * (MODULES * RANK) + own[:, None]) * DEPTH + ks
    total = tl.zeros((_ROWS, _RANKS), tl.float32)
    for turn in range(split, (DEPTH + TURN - 1) // TURN, num_splits):
        inside = ks < (TURN if DEPTH % TURN == 0 else DEPTH - turn * TURN)
        a = tl.load(sources + turn * TURN, live & inside, 0.0)
        b = tl.load(factors + turn * TURN, inside, 0.0)
        total = tl.dot(a, b.T, total, input_precision="ieee")
    places = (split * num_rows + rows[:, None]) * (MODULES * RANK) + own[None, :]
    tl.store(lows + places, total, live)


@kernel
def _project_up(
    words: tl.tensor,
    ranks: tl.tensor,
    lows: tl.tensor,
    num_rows: int,
    num_splits: int,
    strips: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    MODULES: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program adds to a tile's part of one strip of the outputs."""
    follow(EARLY)
    if tl.program_id(0) >= tl.load(words):
        return
    slot, rows = _tile(words)
    strip = strips + 3 * tl.program_id(1)
    module = tl.load(strip + 2)
    rank = tl.load(ranks + slot * MODULES + module)
    if rank == 0:
        return
    columns, live = tl.load(strip) + tl.arange(0, _STRIP)[None, :], rows[:, None] >= 0
    inside = columns < tl.load(strip + 1)
    targets = out + rows[:, None] * WIDTH + columns
    total = tl.load(targets, live & inside, 0.0).to(tl.float32)
    for first in range(0, rank, _RANKS):
        own = first + tl.arange(0, _RANKS)
        parts = lows + (rows[:, None] * MODULES + module) * RANK + own[None, :]
        low = tl.zeros((_ROWS, _RANKS), tl.float32)
        for split in tl.static_range(SPLITS):
            at = split * num_rows * (MODULES * RANK)
            low += tl.load(parts + at, live & (split < num_splits), 0.0)
        b = tl.load(ups + (slot * RANK + own[:, None]) * WIDTH + columns, inside, 0.0)
        total = tl.dot(low.to(b.dtype), b, total, input_precision="ieee")
    tl.store(targets, total, live & inside)

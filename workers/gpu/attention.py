"""Paged attention over the tasks that `inputs` lists, and the merge of their partial results.

A program takes one task for one key head. Its rows are the task's tokens times the query heads
that share that key head, so each key is read once for all of them.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from warmfleet.checkpoint.config import ModelConfig
from warmfleet.core.arrays import Ints
from warmfleet.workers.gpu import inputs
from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.inputs import MERGES, NARROW, WIDE, Tiling
from warmfleet.workers.gpu.launch import Launcher, follow, kernel, next_power_of_2

_TASK, _MEMBER = tl.constexpr(inputs.TASK_WORDS), tl.constexpr(inputs.MEMBER_WORDS)
_MERGE, _MERGES = tl.constexpr(inputs.MERGE_WORDS), tl.constexpr(MERGES)
_NOTHING = tl.constexpr(-1e30)  # the peak before any key; finite, so that no difference is NaN
_FEW_TOKENS = 16  # have many partial results each, where more tokens have few


class Tile(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    per_processor: int  # programs that run at once
    # A block's id is loaded before its keys, and each load gets half the stages. With 3, Triton
    # starts a turn's copy only as the turn before it ends; with 5, a whole turn earlier.
    num_stages: int = 5


def default_tiles(
    group: int, head_size: int, item_bytes: int, shared_memory_bytes: int
) -> tuple[Tile, Tile]:
    """Narrow tasks are bound by memory, and wide ones by the matrix units."""
    head_bytes = head_size * item_bytes

    def fitted(tile: Tile, num_buffers: int) -> Tile:
        def count(keys: int) -> int:
            return shared_memory_bytes // ((tile.rows + 2 * num_buffers * keys) * head_bytes + 5120)

        keys = next(
            (n for n in (64, 32) if n <= tile.keys and count(n) >= min(2, tile.per_processor)), 16
        )
        return tile._replace(keys=keys, per_processor=max(1, min(tile.per_processor, count(keys))))

    rows = max(16, next_power_of_2(group))
    if item_bytes == 4:  # The matrix units would round float32, and without them registers run out.
        wide = Tile(2 * rows, 32, 8, 1)
    elif head_size > 128:
        wide = Tile(max(rows, 64), 32, 4, 1)
    else:
        wide = Tile(max(rows, 128), 64, 8, 1)
    return fitted(Tile(rows, 64, 4, 3), 2), fitted(wide, 3)


class PagedAttention:
    def __init__(
        self,
        config: ModelConfig,
        dtype: torch.dtype,
        gpu: Gpu,
        tiles: tuple[Tile, Tile] | None = None,
    ) -> None:
        self._heads, self._kv_heads, size = config.num_heads, config.num_kv_heads, config.head_size
        group, padded = self._heads // self._kv_heads, max(16, next_power_of_2(size))
        self._shape = {"HEADS": self._heads, "SIZE": size, "PADDED": padded}
        self._scale = math.log2(math.e) * next(iter(config.attentions.values())).scale
        self._tiles = narrow, wide = tiles or default_tiles(
            group, padded, dtype.itemsize, gpu.shared_memory_bytes
        )
        at_once = [
            max(1, t.per_processor * gpu.num_processors // self._kv_heads) for t in self._tiles
        ]
        self.tiling = Tiling((narrow.rows // group, wide.rows // group), (at_once[0], at_once[1]))

    def counts_for_graph(self, size: int, max_num_seqs: int) -> tuple[int, ...]:
        """How many tasks and merges to launch programs for, where any step of `size` may come.

        A program that finds no task ends at once, and each takes more if the step has more.
        """
        narrow, wide = self.tiling.num_at_once
        has_wide = size > self.tiling.num_tokens[NARROW]
        return max(min(size, max_num_seqs), narrow), wide * has_wide, min(size, max_num_seqs)

    @staticmethod
    def counts_of(words: Ints) -> tuple[int, ...]:
        return int(words[2 * NARROW + 1]), int(words[2 * WIDE + 1]), int(words[2 * MERGES + 1])

    def __call__(
        self,
        launch: Launcher,
        words: Tensor,
        counts: tuple[int, ...],
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        log_sums: Tensor,
    ) -> None:
        """`out` is [rows, heads, size] and `log_sums` [rows, heads], partial results included."""
        for kind in (WIDE, NARROW):
            if counts[kind]:
                tile = self._tiles[kind]
                launch(
                    _attend,
                    (counts[kind] * self._kv_heads,),
                    words,
                    queries,
                    keys,
                    values,
                    out,
                    log_sums,
                    self._scale,
                    KIND=kind,
                    KV_HEADS=self._kv_heads,
                    BLOCK=keys.shape[1],
                    BLOCK_STRIDE=keys.stride(0),
                    ROWS=tile.rows,
                    KEYS=tile.keys,
                    num_warps=tile.num_warps,
                    num_stages=tile.num_stages,
                    **self._shape,
                )
        if counts[MERGES]:
            heads, parts = (
                (1, 32)
                if len(queries) <= _FEW_TOKENS
                else (min(8, next_power_of_2(self._heads)), 4)
            )
            grid = (counts[MERGES], -(-self._heads // heads))
            launch(_merge, grid, words, out, log_sums, SOME_HEADS=heads, PARTS=parts, **self._shape)


@kernel
def _attend_range(
    state: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    last_seen: tl.tensor,
    scale: tl.tensor,
    IS_MASKED: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Carries the running softmax on over some keys: whole turns that every row sees, or any."""
    total, peak, mass = state
    lanes, dims = tl.arange(0, KEYS), tl.arange(0, PADDED)[None, :]
    for first in range(start, end, KEYS):
        at = first + lanes
        inside = at < end if IS_MASKED else lanes < KEYS
        blocks = tl.load(table + at // BLOCK, inside, 0).to(tl.int64)
        starts = blocks * BLOCK_STRIDE + at % BLOCK * TOKEN_STRIDE
        # What lies past a sequence's end is anyone's, and may not even be finite.
        places, held = starts[:, None] + dims, inside[:, None] & (dims < SIZE)
        scores = tl.dot(queries, tl.load(keys + places, held, 0.0).T, input_precision="ieee")
        if IS_MASKED:
            scores = tl.where(at[None, :] <= last_seen[:, None], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        peak, mass = higher, mass * fade + tl.sum(shares, 1)
        found = tl.load(values + places, held, 0.0)
        total = tl.dot(shares.to(found.dtype), found, total * fade[:, None], input_precision="ieee")
    return total, peak, mass


@kernel
def _attend(
    words: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    KIND: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`scale` includes log2(e), and `log_sums` are to the base 2."""
    follow(EARLY)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tasks, num_tasks = words + tl.load(words + 2 * KIND), tl.load(words + 2 * KIND + 1)
    lanes, dims = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    for item in range(tl.program_id(0), num_tasks * KV_HEADS, tl.num_programs(0)):
        task, kv_head = tasks + item // KV_HEADS * _TASK, item % KV_HEADS
        members, live = (
            words + tl.load(task) + lanes // GROUP * _MEMBER,
            lanes // GROUP < tl.load(task + 1),
        )
        table, start, end = words + tl.load(task + 2), tl.load(task + 3), tl.load(task + 5)
        middle = start + (tl.load(task + 4) - start) // KEYS * KEYS
        heads = kv_head * GROUP + lanes % GROUP
        held = live[:, None] & (dims < SIZE)
        sources = tl.load(members, live, 0).to(tl.int64) * HEADS + heads
        rows = tl.load(queries + sources[:, None] * SIZE + dims, held, 0.0)
        last_seen = tl.minimum(tl.load(members + 1, live, 0), end - 1)
        state = (
            tl.zeros((ROWS, PADDED), tl.float32),
            tl.full((ROWS,), _NOTHING, tl.float32),
            tl.zeros((ROWS,), tl.float32),
        )
        head_keys, head_values = keys + kv_head * SIZE, values + kv_head * SIZE
        if ROWS > 16:  # A narrow task's masks cost nothing beside its reads.
            state = _attend_range(
                state,
                rows,
                head_keys,
                head_values,
                table,
                start,
                middle,
                last_seen,
                scale,
                False,
                KV_HEADS * SIZE,
                SIZE,
                PADDED,
                BLOCK,
                BLOCK_STRIDE,
                KEYS,
            )
            start = middle
        total, peak, mass = _attend_range(
            state,
            rows,
            head_keys,
            head_values,
            table,
            start,
            end,
            last_seen,
            scale,
            True,
            KV_HEADS * SIZE,
            SIZE,
            PADDED,
            BLOCK,
            BLOCK_STRIDE,
            KEYS,
        )
        mass = tl.maximum(mass, 1e-30)  # An early token of a chunk may see no key of a late part.
        targets = tl.load(members + 2, live, 0).to(tl.int64) * HEADS + heads
        tl.store(out + targets[:, None] * SIZE + dims, total * (1 / mass)[:, None], held)
        tl.store(log_sums + targets, peak + tl.log2(mass), live)


@kernel
def _merge(
    words: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SOME_HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Tiles are [partial results, heads, size]."""
    follow(EARLY)
    merges, num_merges = words + tl.load(words + 2 * _MERGES), tl.load(words + 2 * _MERGES + 1)
    heads = tl.program_id(1) * SOME_HEADS + tl.arange(0, SOME_HEADS)[:, None]
    dims = tl.arange(0, PADDED)[None, :]
    for item in range(tl.program_id(0), num_merges, tl.num_programs(0)):
        merge = merges + item * _MERGE
        first, count = tl.load(merge + 1).to(tl.int64), tl.load(merge + 2)
        total = tl.zeros((SOME_HEADS, PADDED), tl.float32)
        peak, mass = (
            tl.full((SOME_HEADS, 1), _NOTHING, tl.float32),
            tl.zeros((SOME_HEADS, 1), tl.float32),
        )
        for start in range(0, count, PARTS):
            parts = start + tl.arange(0, PARTS)[:, None, None]
            rows, live = (
                (first + parts) * HEADS + heads[None],
                (parts < count) & (heads[None] < HEADS),
            )
            sums = tl.load(log_sums + rows, live, -float("inf"))
            found = tl.load(out + rows * SIZE + dims[None], live & (dims[None] < SIZE), 0.0)
            higher = tl.maximum(peak, tl.max(sums, 0))
            shares, fade = tl.exp2(sums - higher[None]), tl.exp2(peak - higher)
            total = total * fade + tl.sum(found.to(tl.float32) * shares, 0)
            peak, mass = higher, mass * fade + tl.sum(shares, 0)
        target = out + (tl.load(merge).to(tl.int64) * HEADS + heads) * SIZE + dims
        tl.store(target, total / tl.maximum(mass, 1e-30), (heads < HEADS) & (dims < SIZE))

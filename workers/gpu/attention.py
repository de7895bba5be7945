"""Paged attention over the tasks that `inputs` lists, and the merge of their partial results.

A program takes one task for one key head. Its rows are the task's tokens times the query heads
that share that key head, so each key is read once for all of them.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from warmfleet.checkpoint.config import AttentionShape
from warmfleet.workers.gpu import inputs
from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.elements import from_fp8, tanh
from warmfleet.workers.gpu.inputs import MERGES, NARROW, WIDE, Tiling
from warmfleet.workers.gpu.launch import Launcher, as_bits, follow, kernel, next_power_of_2

_TASK, _MEMBER = tl.constexpr(inputs.TASK_WORDS), tl.constexpr(inputs.MEMBER_WORDS)
_MERGE, _MERGES = tl.constexpr(inputs.MERGE_WORDS), tl.constexpr(MERGES)
_LANE_BLOCKS, _LOG2_E = tl.constexpr(inputs.LANE_BLOCKS), tl.constexpr(math.log2(math.e))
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
        if not count(keys):  # There is no room to load ahead.
            tile = tile._replace(num_stages=1)
        return tile._replace(keys=keys, per_processor=max(1, min(tile.per_processor, count(keys))))

    rows = max(16, next_power_of_2(group))
    if item_bytes == 4:  # The matrix units would round float32, and without them registers run out.
        wide = Tile(rows if head_size > 256 else 2 * rows, 32, 8, 1)
    elif head_size > 256:
        wide = Tile(max(rows, 32), 32, 8, 1)
    elif head_size > 128:
        wide = Tile(max(rows, 64), 32, 4, 1)
    else:
        wide = Tile(max(rows, 128), 64, 8, 1)
    return fitted(Tile(rows, 64, 4 if head_size <= 256 else 8, 3), 2), fitted(wide, 3)


class PagedAttention:
    def __init__(
        self,
        shape: AttentionShape,
        dtype: torch.dtype,
        gpu: Gpu,
        tiles: tuple[Tile, Tile] | None = None,
    ) -> None:
        self._heads, self._kv_heads, size = shape.num_heads, shape.num_kv_heads, shape.head_size
        group, padded = self._heads // self._kv_heads, max(16, next_power_of_2(size))
        self._shape = {"HEADS": self._heads, "SIZE": size, "PADDED": padded}
        cap = float(shape.soft_cap)
        self._scale = math.log2(math.e) * (cap or shape.scale)
        self._scoring = {"WINDOW": shape.window, "TO_CAP": shape.scale / cap if cap else None}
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
        sinks: Tensor | None = None,
        lane: int = 0,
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
                    as_bits(keys),
                    as_bits(values),
                    out,
                    log_sums,
                    sinks,
                    lane,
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
                    **self._scoring,
                )
        if counts[MERGES]:
            heads, parts = (
                (1, 32)
                if len(queries) <= _FEW_TOKENS
                else (min(8, next_power_of_2(self._heads)), 4)
            )
            grid = (counts[MERGES], -(-self._heads // heads))
            launch(
                _merge,
                grid,
                words,
                out,
                log_sums,
                sinks,
                SOME_HEADS=heads,
                PARTS=parts,
                **self._shape,
            )


@kernel
def _load_heads(places: tl.tensor, held: tl.tensor, like: tl.tensor) -> tl.tensor:
    found = tl.load(places, held, 0)
    if found.dtype == tl.uint8:
        found = from_fp8(found).to(like.dtype)
    return found


@kernel
def _attend_range(
    state: tl.tensor,
    operands: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    IS_MASKED: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    TO_CAP: tl.constexpr,
) -> tl.tensor:
    """Carries the running softmax on over some keys: whole turns that every row sees, or any."""
    total, peak, mass = state
    queries, keys, values, table, positions, scale = operands
    lanes, dims = tl.arange(0, KEYS), tl.arange(0, queries.shape[1])[None, :]
    last_seen = tl.minimum(positions, end - 1)
    for first in range(start, end, KEYS):
        at = first + lanes
        inside = at < end if IS_MASKED else lanes < KEYS
        blocks = tl.load(table + at // BLOCK, inside, 0).to(tl.int64)
        # What lies past a sequence's end is anyone's, and may not even be finite.
        places = (blocks * BLOCK_STRIDE + at % BLOCK * TOKEN_STRIDE)[:, None] + dims
        held = inside[:, None] & (dims < SIZE)
        scores = tl.dot(
            queries, _load_heads(keys + places, held, queries).T, input_precision="ieee"
        )
        if TO_CAP is not None:
            scores = tanh(scores * TO_CAP)
        if IS_MASKED:
            is_seen = at[None, :] <= last_seen[:, None]
            if WINDOW:
                is_seen &= at[None, :] > positions[:, None] - WINDOW
            scores = tl.where(is_seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        peak, mass = higher, mass * fade + tl.sum(shares, 1)
        found = _load_heads(values + places, held, queries)
        total = tl.dot(shares.to(found.dtype), found, total * fade[:, None], input_precision="ieee")
    return total, peak, mass


@kernel
def _sink_mass(sinks: tl.tensor, is_counted: tl.tensor, peak: tl.tensor) -> tl.tensor:
    scores = tl.load(sinks, is_counted, -float("inf")).to(tl.float32) * _LOG2_E
    return tl.exp2(tl.minimum(scores - peak, 100.0))


@kernel
def _attend(
    words: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    lane: int,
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
    WINDOW: tl.constexpr,
    TO_CAP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A product, or its `tanh(product * TO_CAP)`, times `scale` is a score to the base 2."""
    follow(EARLY)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    STRIDE: tl.constexpr = KV_HEADS * SIZE
    tasks, num_tasks = words + tl.load(words + 2 * KIND), tl.load(words + 2 * KIND + 1)
    tables = words + lane * tl.load(words + _LANE_BLOCKS) if WINDOW else words
    lanes, dims = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    for item in range(tl.program_id(0), num_tasks * KV_HEADS, tl.num_programs(0)):
        task, kv_head = tasks + item // KV_HEADS * _TASK, item % KV_HEADS
        members = words + tl.load(task) + lanes // GROUP * _MEMBER
        live = lanes // GROUP < tl.load(task + 1)
        table, start, end = tables + tl.load(task + 2), tl.load(task + 3), tl.load(task + 5)
        heads = kv_head * GROUP + lanes % GROUP
        held = live[:, None] & (dims < SIZE)
        sources = tl.load(members, live, 0).to(tl.int64) * HEADS + heads
        rows = tl.load(queries + sources[:, None] * SIZE + dims, held, 0.0)
        positions = tl.load(members + 1, live, 0)
        operands = rows, keys + kv_head * SIZE, values + kv_head * SIZE, table, positions, scale
        state = (
            tl.zeros((ROWS, PADDED), tl.float32),
            tl.full((ROWS,), _NOTHING, tl.float32),
            tl.zeros((ROWS,), tl.float32),
        )
        if ROWS > 16 and WINDOW == 0:  # A narrow task's masks cost nothing beside its reads.
            middle = start + (tl.load(task + 4) - start) // KEYS * KEYS
            state = _attend_range(
                state,
                operands,
                start,
                middle,
                False,
                STRIDE,
                SIZE,
                BLOCK,
                BLOCK_STRIDE,
                KEYS,
                0,
                TO_CAP,
            )
            start = middle
        total, peak, mass = _attend_range(
            state,
            operands,
            start,
            end,
            True,
            STRIDE,
            SIZE,
            BLOCK,
            BLOCK_STRIDE,
            KEYS,
            WINDOW,
            TO_CAP,
        )
        targets = tl.load(members + 2, live, 0).to(tl.int64) * HEADS + heads
        if sinks is not None:  # For a token with several tasks, the merge counts it.
            mass += _sink_mass(sinks + heads, live & (targets == sources), peak)
        mass = tl.maximum(mass, 1e-30)  # An early token of a chunk may see no key of a late part.
        tl.store(out + targets[:, None] * SIZE + dims, total * (1 / mass)[:, None], held)
        tl.store(log_sums + targets, peak + tl.log2(mass), live)


@kernel
def _merge(
    words: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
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
        if sinks is not None:
            mass += _sink_mass(sinks + heads, heads < HEADS, peak)
        target = out + (tl.load(merge).to(tl.int64) * HEADS + heads) * SIZE + dims
        tl.store(target, total / tl.maximum(mass, 1e-30), (heads < HEADS) & (dims < SIZE))

"""Paged attention over the tasks that `inputs` lists, and the merge of their partial results.

A program takes one task for one key head. Its rows are the task's tokens times the query heads
that share that key head, so each key is read once for all of them. It goes through the task's
keys in turns, and keeps a running softmax.

Latent attention has one key head, whose keys start with their values. So a turn loads the latents
once for both products, and multiplies the rest of the keys, their *tails*, apart.

Keys are copied with `cp.async`, not TMA. A TMA copy takes one box of memory, and a turn of 64 keys
lies in four blocks that can be anywhere in the pool.
"""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from warmfleet.models.config import AttentionShape
from warmfleet.workers.gpu import inputs
from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.elements import from_fp8, tanh
from warmfleet.workers.gpu.inputs import MERGES, NARROW, WIDE, Tiling
from warmfleet.workers.gpu.launch import Launcher, as_bits, follow, kernel, next_power_of_2
from warmfleet.workers.gpu.rotary import LayerPool
from warmfleet.workers.runner.visibility import hides_early_keys

_TASK, _MEMBER = tl.constexpr(inputs.TASK_WORDS), tl.constexpr(inputs.MEMBER_WORDS)
_MERGE, _MERGES = tl.constexpr(inputs.MERGE_WORDS), tl.constexpr(MERGES)
_COLUMN_BLOCKS, _LOG2_E = tl.constexpr(inputs.COLUMN_BLOCKS), tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-1e30)  # the peak before any key; finite, so that no difference is NaN
_FEW_TOKENS = 16  # have many partial results each, where more tokens have few
_MAX_LATENT_GROUP_BYTES = 64  # heads times the bytes of an item: their sums fill the registers
_WGMMA_ROWS = 64  # From here up, Hopper's products run beside other instructions.


class Tile(NamedTuple):
    rows: int
    keys: int  # in a turn
    num_warps: int
    per_processor: int  # programs that run at once
    num_stages: int = 3  # Keys are copied two turns before they are used.


def fitted_tile(tile: Tile, num_buffers: int, head_bytes: int, shared_memory_bytes: int) -> Tile:
    """Shortens a tile's turns until `num_buffers` of keys or values fit in shared memory."""

    def count(keys: int) -> int:
        return shared_memory_bytes // ((tile.rows + num_buffers * keys) * head_bytes + 5120)

    keys = next(
        (n for n in (64, 32) if n <= tile.keys and count(n) >= min(2, tile.per_processor)), 16
    )
    if not count(keys):  # There is no room to load ahead.
        tile = tile._replace(num_stages=1)
    return tile._replace(keys=keys, per_processor=max(1, min(tile.per_processor, count(keys))))


def score_constants(shape: AttentionShape) -> tuple[float, dict[str, Any]]:
    """Returns the `scale` of `attend_keys`, and the constants that say how it masks and caps."""
    cap = float(shape.soft_cap)
    scale = math.log2(math.e) * (cap or shape.scale)
    to_cap = shape.scale / cap if cap else None
    return scale, {"HIDES_EARLY": hides_early_keys(shape), "TO_CAP": to_cap}


class HeadGroups(NamedTuple):
    """Says how programs divide a task's heads. Each takes a group, which reads one key head."""

    num_groups: int
    size: int

    @staticmethod
    def of(shape: AttentionShape, item_bytes: int) -> "HeadGroups":
        """Returns a group for each key head, or several where the latent has too many heads."""
        size = shape.num_heads // shape.num_kv_heads
        if shape.latent:
            most = _MAX_LATENT_GROUP_BYTES // item_bytes
            size = max(each for each in range(1, most + 1) if shape.num_heads % each == 0)
        return HeadGroups(shape.num_heads // size, size)


def padded_size(size: int) -> int:
    """Returns the width of a tile that holds so many elements of a head."""
    return max(16, next_power_of_2(size))


def key_bytes(shape: AttentionShape, item_bytes: int) -> int:
    """Returns the room that a tile has for one key."""
    tail = padded_size(shape.head_size - shape.value_size) if shape.latent else 0
    return (padded_size(shape.value_size) + tail) * item_bytes


def pool_constants(shape: AttentionShape, keys: Tensor) -> dict[str, tuple[int, ...]]:
    """Returns the constants `POOL` and `TAIL` of `attend_keys`."""
    tail = shape.head_size - shape.value_size
    head_stride = 0 if shape.latent else shape.head_size
    return {
        "POOL": (keys.shape[1], keys.stride(0), shape.num_kv_heads * shape.head_size, head_stride),
        "TAIL": (tail, padded_size(tail)),
    }


def default_tiles(
    group: int, head_size: int, item_bytes: int, shared_memory_bytes: int
) -> tuple[Tile, Tile]:
    """Returns the tiles of narrow tasks, which memory bounds, and of wide ones."""
    rows = max(16, next_power_of_2(group))
    if item_bytes == 4:  # The matrix units would round float32, and without them registers run out.
        wide = Tile(rows if head_size > 256 else 2 * rows, 32, 8, 1)
    elif head_size > 256:
        wide = Tile(max(rows, 32), 32, 8, 1)
    elif head_size > 128:
        is_roomy = shared_memory_bytes >= 200 << 10
        wide = Tile(max(rows, 128), 32, 8, 1) if is_roomy else Tile(max(rows, 64), 32, 4, 1)
    else:  # It fills a processor's shared memory, so it may as well take all the registers.
        wide = Tile(max(rows, 128), 64, 8, 1)
    narrow = Tile(rows, 64, 4 if head_size <= 256 else 8, 3)
    room = head_size * item_bytes, shared_memory_bytes
    return fitted_tile(narrow, 4, *room), fitted_tile(wide, 6, *room)


def latent_tiles(
    group: int, key_bytes: int, item_bytes: int, shared_memory_bytes: int
) -> tuple[Tile, Tile]:
    """Does what `default_tiles` does for latent attention, which needs no buffers for values."""
    rows = max(16, next_power_of_2(group))
    narrow = Tile(rows, 32, 8, 1)
    wide = Tile(2 * _MAX_LATENT_GROUP_BYTES // item_bytes, 32, 8, 1)
    room = key_bytes, shared_memory_bytes
    return fitted_tile(narrow, 3, *room), fitted_tile(wide, 3, *room)


class PagedAttention:
    """Launches the attention of the layers that have one shape."""

    def __init__(
        self,
        shape: AttentionShape,
        dtype: torch.dtype,
        gpu: Gpu,
        tiles: tuple[Tile, Tile] | None = None,
    ) -> None:
        self._shape = shape
        self._heads = shape.num_heads
        self._num_groups, group = HeadGroups.of(shape, dtype.itemsize)
        padded = padded_size(shape.value_size)
        self._sizes = {"HEADS": self._heads, "SIZE": shape.value_size, "PADDED": padded}
        self._scale, self._scoring = score_constants(shape)
        # Larger heads leave no registers for a second turn's weights.
        self._may_lag = gpu.capability[0] == 9 and padded <= 128 and not shape.latent
        room = dtype.itemsize, gpu.shared_memory_bytes
        if shape.latent:
            usual = latent_tiles(group, key_bytes(shape, dtype.itemsize), *room)
        else:
            usual = default_tiles(group, padded, *room)
        self._tiles = narrow, wide = tiles or usual
        at_once = [
            max(1, t.per_processor * gpu.num_processors // self._num_groups) for t in self._tiles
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
        pool: LayerPool,
        out: Tensor,
        log_sums: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        """`out` is [rows, heads, size] and `log_sums` [rows, heads], partial results included."""
        keys = pool.keys
        for kind in (WIDE, NARROW):
            if not counts[kind]:
                continue
            tile = self._tiles[kind]
            launch(
                _attend,
                (counts[kind] * self._num_groups,),
                words,
                queries,
                as_bits(keys),
                as_bits(pool.values),
                pool.scales,
                out,
                log_sums,
                sinks,
                pool.column,
                self._scale,
                KIND=kind,
                NUM_GROUPS=self._num_groups,
                ROWS=tile.rows,
                KEYS=tile.keys,
                VALUES_LAG=self._may_lag and tile.rows >= _WGMMA_ROWS and keys.itemsize == 2,
                num_warps=tile.num_warps,
                num_stages=tile.num_stages,
                **self._sizes,
                **self._scoring,
                **pool_constants(self._shape, keys),
            )
        if not counts[MERGES]:
            return
        if len(queries) <= _FEW_TOKENS:
            heads_at_once, parts_at_once = 1, 32
        else:
            heads_at_once, parts_at_once = min(8, next_power_of_2(self._heads)), 2
        launch(
            _merge,
            (counts[MERGES], -(-self._heads // heads_at_once)),
            words,
            out,
            log_sums,
            sinks,
            SOME_HEADS=heads_at_once,
            PARTS=parts_at_once,
            **self._sizes,
        )


@kernel
def _load_heads(places: tl.tensor, held: tl.tensor, like: tl.tensor) -> tl.tensor:
    found = tl.load(places, held, 0)
    if found.dtype == tl.uint8:
        found = from_fp8(found).to(like.dtype)
    return found


@kernel
def _keys_of_turn(
    first: tl.tensor, earliest: tl.tensor, end: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """Returns a turn's positions as a column. Past the task's end, its last key is repeated.

    So no load needs a mask, and none reads past a sequence, where values need not even be finite.
    Likewise any `earliest` key stands in for those before it, whose blocks may have been freed.
    """
    keys = tl.minimum(first + tl.arange(0, KEYS)[:, None], end - 1)
    if earliest is not None:
        keys = tl.maximum(keys, earliest)
    return keys.to(tl.uint32)


@kernel
def _offsets(blocks: tl.tensor, keys: tl.tensor, POOL: tl.constexpr) -> tl.tensor:
    """`POOL` is the tokens in a block, and the strides of blocks, of tokens and of groups."""
    return blocks.to(tl.int64) * POOL[1] + keys % POOL[0] * POOL[2]


@kernel
def load_queries(
    queries: tl.tensor,
    sources: tl.tensor,
    live: tl.tensor,
    FIRST: tl.constexpr,
    PART: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Loads a part of the heads `sources`. `PART` is its size, and its tile's."""
    dims = tl.arange(0, PART[1])[None, :]
    held = live[:, None] & (dims < PART[0])
    return tl.load(queries + sources[:, None] * STRIDE + FIRST + dims, held, 0.0)


@kernel
def attend_keys(
    queries: tl.tensor,
    tails: tl.tensor,
    first_seen: tl.tensor,
    last_seen: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kv_scales: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    seen_by_all: tl.tensor,
    end: tl.tensor,
    earliest: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    TAIL: tl.constexpr,
    POOL: tl.constexpr,
    KEYS: tl.constexpr,
    TO_CAP: tl.constexpr,
    VALUES_LAG: tl.constexpr,
) -> tl.tensor:
    """Returns each row's weighted sum of values, its highest score, and the sum of its weights.

    `tails` are the rest of latent attention's queries, and `TAIL` is their size and their tile's.
    `first_seen` is None where every row sees the first key.

    With `VALUES_LAG`, a turn multiplies the values of the turn before. That product does not
    depend on this turn's softmax, so the matrix units run it meanwhile, where they would
    otherwise wait. It takes one turn more, whose keys are all masked.
    """
    ROWS: tl.constexpr = queries.shape[0]
    lanes = tl.arange(0, KEYS)[None, :]
    dims = tl.arange(0, queries.shape[1])[None, :]
    last_seen = tl.minimum(last_seen, end - 1)

    total = tl.zeros(queries.shape, tl.float32)
    peak = tl.full((ROWS,), NO_PEAK, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    shares = tl.zeros((ROWS, KEYS), tl.float32)
    fade = tl.zeros((ROWS,), tl.float32)
    blocks = tl.load(table + _keys_of_turn(start, earliest, end, KEYS) // POOL[0])
    earlier_offsets = _offsets(blocks, _keys_of_turn(start, earliest, end, KEYS), POOL)
    for first in range(start, end + KEYS * VALUES_LAG, KEYS):
        offsets = _offsets(blocks, _keys_of_turn(first, earliest, end, KEYS), POOL)
        # Block ids are read a turn early, so that the copies of keys never wait for them.
        blocks = tl.load(table + _keys_of_turn(first + KEYS, earliest, end, KEYS) // POOL[0])
        found = _load_heads(keys + offsets + dims, dims < SIZE, queries)
        scores = tl.dot(queries, found.T, input_precision="ieee")
        if tails is not None:
            others = tl.arange(0, TAIL[1])[None, :]
            key_tails = _load_heads(keys + offsets + SIZE + others, others < TAIL[0], queries)
            scores = tl.dot(tails, key_tails.T, scores, input_precision="ieee")
        if VALUES_LAG:
            found = _load_heads(values + earlier_offsets + dims, dims < SIZE, queries)
            total *= fade[:, None]
            total = tl.dot(shares.to(found.dtype), found, total, input_precision="ieee")
            earlier_offsets = offsets

        if kv_scales is not None:
            scores *= tl.load(kv_scales)
        if TO_CAP is not None:
            scores = tanh(scores * TO_CAP)
        if first_seen is not None:
            scores = tl.where(lanes >= (first_seen - first)[:, None], scores, -float("inf"))
        if first + KEYS > seen_by_all:
            scores = tl.where(lanes <= (last_seen - first)[:, None], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares = tl.exp2(scores * scale - higher[:, None])
        fade = tl.exp2(peak - higher)
        peak = higher
        mass = mass * fade + tl.sum(shares, 1)

        if not VALUES_LAG:
            if tails is None:
                found = _load_heads(values + offsets + dims, dims < SIZE, queries)
            total *= fade[:, None]
            total = tl.dot(shares.to(found.dtype), found, total, input_precision="ieee")
    if kv_scales is not None:
        total *= tl.load(kv_scales + 1)
    return total, peak, mass


@kernel
def sink_mass(sinks: tl.tensor, is_counted: tl.tensor, peak: tl.tensor) -> tl.tensor:
    scores = tl.load(sinks, is_counted, -float("inf")).to(tl.float32) * _LOG2_E
    return tl.exp2(tl.minimum(scores - peak, 100.0))


@kernel
def _attend(
    words: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kv_scales: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    column: int,
    scale: tl.tensor,
    KIND: tl.constexpr,
    HEADS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TAIL: tl.constexpr,
    POOL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HIDES_EARLY: tl.constexpr,
    TO_CAP: tl.constexpr,
    VALUES_LAG: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A product, or its `tanh(product * TO_CAP)`, times `scale` is a score to the base 2."""
    follow(EARLY)
    GROUP: tl.constexpr = HEADS // NUM_GROUPS
    STRIDE: tl.constexpr = SIZE + TAIL[0]
    tasks, num_tasks = words + tl.load(words + 2 * KIND), tl.load(words + 2 * KIND + 1)
    tables = words + column * tl.load(words + _COLUMN_BLOCKS) if HIDES_EARLY else words
    lanes, dims = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    for item in range(tl.program_id(0), num_tasks * NUM_GROUPS, tl.num_programs(0)):
        task, group = tasks + item // NUM_GROUPS * _TASK, item % NUM_GROUPS
        members = words + tl.load(task) + lanes // GROUP * _MEMBER
        live = lanes // GROUP < tl.load(task + 1)
        heads = group * GROUP + lanes % GROUP
        held = live[:, None] & (dims < SIZE)
        sources = tl.load(members, live, 0).to(tl.int64) * HEADS + heads
        total, peak, mass = attend_keys(
            load_queries(queries, sources, live, 0, (SIZE, PADDED), STRIDE),
            load_queries(queries, sources, live, SIZE, TAIL, STRIDE) if TAIL[0] else None,
            tl.load(members + 3, live, 0) if HIDES_EARLY else None,
            tl.load(members + 1, live, 0),
            keys + group * POOL[3],
            values + group * POOL[3],
            kv_scales,
            tables + tl.load(task + 2),
            tl.load(task + 3),
            tl.load(task + 4),
            tl.load(task + 5),
            None,
            scale,
            SIZE,
            TAIL,
            POOL,
            KEYS,
            TO_CAP,
            VALUES_LAG,
        )
        targets = tl.load(members + 2, live, 0).to(tl.int64) * HEADS + heads
        if sinks is not None:  # For a token with several tasks, the merge counts it.
            mass += sink_mass(sinks + heads, live & (targets == sources), peak)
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
    """Joins each token's partial results. Tiles are [partial results, heads, size]."""
    follow(EARLY)
    merges, num_merges = words + tl.load(words + 2 * _MERGES), tl.load(words + 2 * _MERGES + 1)
    heads = tl.program_id(1) * SOME_HEADS + tl.arange(0, SOME_HEADS)[:, None]
    dims = tl.arange(0, PADDED)[None, :]
    for item in range(tl.program_id(0), num_merges, tl.num_programs(0)):
        merge = merges + item * _MERGE
        first, count = tl.load(merge + 1).to(tl.int64), tl.load(merge + 2)
        total = tl.zeros((SOME_HEADS, PADDED), tl.float32)
        peak = tl.full((SOME_HEADS, 1), NO_PEAK, tl.float32)
        mass = tl.zeros((SOME_HEADS, 1), tl.float32)
        for start in range(0, count, PARTS):
            parts = start + tl.arange(0, PARTS)[:, None, None]
            rows = (first + parts) * HEADS + heads[None]
            live = (parts < count) & (heads[None] < HEADS)
            sums = tl.load(log_sums + rows, live, -float("inf"))
            found = tl.load(out + rows * SIZE + dims[None], live & (dims[None] < SIZE), 0.0)
            higher = tl.maximum(peak, tl.max(sums, 0))
            shares, fade = tl.exp2(sums - higher[None]), tl.exp2(peak - higher)
            total = total * fade + tl.sum(found.to(tl.float32) * shares, 0)
            peak, mass = higher, mass * fade + tl.sum(shares, 0)
        if sinks is not None:
            mass += sink_mass(sinks + heads, heads < HEADS, peak)
        target = out + (tl.load(merge).to(tl.int64) * HEADS + heads) * SIZE + dims
        tl.store(target, total / tl.maximum(mass, 1e-30), (heads < HEADS) & (dims < SIZE))

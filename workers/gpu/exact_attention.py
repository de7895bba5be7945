"""Paged attention whose bits depend on a token's own sequence, and on nothing else in the step.

`exact_inputs` says how keys are cut into parts. Three things make a token's bits the same:

- Prefill, decoding and shared prefixes all run in one compiled kernel with one tile, since another
  tile would add up a row in another order. Decoding is bound by memory even at 64 rows.
- Turns start at fixed positions, and a turn whose keys a token does not see changes nothing.
- Partial results stay in float32, and `_fold` joins them, in a task and in the merge alike.
"""

import torch
import triton.language as tl
from torch import Tensor

from warmfleet.models.config import AttentionShape
from warmfleet.workers.gpu import exact_inputs, inputs
from warmfleet.workers.gpu.attention import (
    NO_PEAK,
    HeadGroups,
    Tile,
    attend_keys,
    fitted_tile,
    key_bytes,
    load_queries,
    padded_size,
    pool_constants,
    score_constants,
    sink_mass,
)
from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.inputs import MERGES, NARROW, Tiling
from warmfleet.workers.gpu.launch import Launcher, as_bits, follow, kernel, next_power_of_2
from warmfleet.workers.gpu.rotary import LayerPool

_TASK = tl.constexpr(inputs.TASK_WORDS)
_MEMBER = tl.constexpr(inputs.MEMBER_WORDS)
_MERGE = tl.constexpr(inputs.MERGE_WORDS)
_TASKS = tl.constexpr(NARROW)
_MERGES = tl.constexpr(MERGES)
_COLUMN_BLOCKS = tl.constexpr(inputs.COLUMN_BLOCKS)
_MIN_PART_KEYS = tl.constexpr(exact_inputs.MIN_PART_KEYS)
_PARTS_PER_DOUBLING = tl.constexpr(exact_inputs.PARTS_PER_DOUBLING)
_MERGED_HEADS = 4  # that one program of the merge takes


def _tile_for(shape: AttentionShape, group: int, item_bytes: int, shared_memory_bytes: int) -> Tile:
    """Returns the largest tile that leaves registers for two sums: a part's, and the folded one."""
    head_size = padded_size(shape.value_size)
    if head_size > 256:
        tile = Tile(rows=16, keys=32, num_warps=8, per_processor=1)
    elif head_size > 128 or item_bytes == 4:
        tile = Tile(rows=32, keys=32, num_warps=8, per_processor=1)
    else:
        tile = Tile(rows=64, keys=64, num_warps=4, per_processor=2)
    tile = tile._replace(rows=max(tile.rows, next_power_of_2(group)))
    return fitted_tile(
        tile, 3 * shape.num_kv_parts, key_bytes(shape, item_bytes), shared_memory_bytes
    )


class ExactAttention:
    """Launches the exact attention of the layers that have one shape."""

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, gpu: Gpu) -> None:
        self._shape = shape
        self._gpu = gpu
        self._num_groups, group = HeadGroups.of(shape, dtype.itemsize)
        padded = padded_size(shape.value_size)
        self._sizes = {"HEADS": shape.num_heads, "SIZE": shape.value_size, "PADDED": padded}
        self._scale, self._scoring = score_constants(shape)
        self._tile = _tile_for(shape, group, dtype.itemsize, gpu.shared_memory_bytes)
        num_tokens = self._tile.rows // group
        num_at_once = max(1, self._tile.per_processor * gpu.num_processors // self._num_groups)
        self.tiling = Tiling((num_tokens, num_tokens), (num_at_once, num_at_once))

    def new_partials(self, count: int) -> tuple[Tensor, Tensor]:
        """Allocates partial results: their sums of values, and their peaks and masses."""
        heads = self._shape.num_heads
        where = self._gpu.where
        totals = torch.zeros(
            count, heads, self._shape.value_size, dtype=torch.float32, device=where
        )
        return totals, totals.new_zeros((count, heads, 2))

    def counts_for_graph(self, size: int, max_num_seqs: int) -> tuple[int, ...]:
        """Returns how many tasks and merges to launch programs for, for any step of `size`."""
        num_seqs = min(size, max_num_seqs)
        num_tiles = num_seqs + size // self.tiling.num_tokens[NARROW]
        return max(num_tiles, self.tiling.num_at_once[NARROW]), 0, num_seqs

    def __call__(
        self,
        launch: Launcher,
        words: Tensor,
        counts: tuple[int, ...],
        queries: Tensor,
        pool: LayerPool,
        out: Tensor,
        partials: tuple[Tensor, Tensor],
        sinks: Tensor | None = None,
    ) -> None:
        """Fills `out`. `queries` has as many rows as the words were padded to."""
        assert launch.is_exact
        if not counts[NARROW]:  # A prediction head only stores its keys and values.
            return
        tile = self._tile
        outputs = out, *partials, sinks, len(queries)
        launch(
            _attend_parts,
            (counts[NARROW] * self._num_groups,),
            words,
            queries,
            as_bits(pool.keys),
            as_bits(pool.values),
            pool.scales,
            *outputs,
            pool.column,
            self._scale,
            NUM_GROUPS=self._num_groups,
            IS_WINDOW=bool(self._shape.window),
            ROWS=tile.rows,
            KEYS=tile.keys,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            **self._sizes,
            **self._scoring,
            **pool_constants(self._shape, pool.keys),
        )
        if counts[MERGES]:
            grid = counts[MERGES], -(-self._shape.num_heads // _MERGED_HEADS)
            launch(_merge_parts, grid, words, *outputs, SOME_HEADS=_MERGED_HEADS, **self._sizes)


@kernel
def _part_end(key: tl.tensor) -> tl.tensor:
    """Returns the first of `exact_inputs.PART_STARTS` that lies after `key`."""
    share = tl.maximum(key // _PARTS_PER_DOUBLING, _MIN_PART_KEYS)
    # A float's exponent says which power of two it is rounded down to.
    size = 1 << ((share.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127)
    return (key // size + 1) * size


@kernel
def _fold(
    total: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    next_total: tl.tensor,
    next_peak: tl.tensor,
    next_mass: tl.tensor,
) -> tl.tensor:
    """Joins a running softmax and the next part's. If one has no keys, it returns the other."""
    higher = tl.maximum(peak, next_peak)
    fade = tl.exp2(peak - higher)
    next_fade = tl.exp2(next_peak - higher)
    total = total * fade[:, None] + next_total * next_fade[:, None]
    return total, higher, mass * fade + next_mass * next_fade


@kernel
def _finish(
    total: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    sinks: tl.tensor,
    heads: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """Turns the fold of all of a token's parts into its result."""
    if sinks is not None:
        mass += sink_mass(sinks + heads, live, peak)
    return total * (1 / tl.maximum(mass, 1e-30))[:, None]


@kernel
def _attend_parts(
    words: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kv_scales: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    stats: tl.tensor,
    sinks: tl.tensor,
    num_rows: int,
    column: int,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TAIL: tl.constexpr,
    POOL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    IS_WINDOW: tl.constexpr,
    HIDES_EARLY: tl.constexpr,
    TO_CAP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes one task for one group. Rows from `num_rows` on are partial results."""
    follow(EARLY)
    GROUP: tl.constexpr = HEADS // NUM_GROUPS
    STRIDE: tl.constexpr = SIZE + TAIL[0]
    tasks = words + tl.load(words + 2 * _TASKS)
    num_tasks = tl.load(words + 2 * _TASKS + 1)
    tables = words + column * tl.load(words + _COLUMN_BLOCKS) if IS_WINDOW else words
    lanes = tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED)[None, :]
    for item in range(tl.program_id(0), num_tasks * NUM_GROUPS, tl.num_programs(0)):
        task = tasks + item // NUM_GROUPS * _TASK
        group = item % NUM_GROUPS
        members = words + tl.load(task) + lanes // GROUP * _MEMBER
        live = lanes // GROUP < tl.load(task + 1)
        heads = group * GROUP + lanes % GROUP
        sources = tl.load(members, live, 0).to(tl.int64) * HEADS + heads
        rows = load_queries(queries, sources, live, 0, (SIZE, PADDED), STRIDE)
        tails = load_queries(queries, sources, live, SIZE, TAIL, STRIDE) if TAIL[0] else None
        first_seen = tl.load(members + 3, live, 0) if HIDES_EARLY else None
        last_seen = tl.load(members + 1, live, 0)

        total = tl.zeros((ROWS, PADDED), tl.float32)
        peak = tl.full((ROWS,), NO_PEAK, tl.float32)
        mass = tl.zeros((ROWS,), tl.float32)
        start = tl.load(task + 3)
        end = tl.load(task + 5)
        # A window may start anywhere, but a turn must not.
        first = start // KEYS * KEYS
        while first < end:
            stop = tl.minimum(_part_end(first), end)
            part_total, part_peak, part_mass = attend_keys(
                rows,
                tails,
                first_seen,
                last_seen,
                keys + group * POOL[3],
                values + group * POOL[3],
                kv_scales,
                tables + tl.load(task + 2),
                first,
                tl.load(task + 4),
                stop,
                start if IS_WINDOW else None,
                scale,
                SIZE,
                TAIL,
                POOL,
                KEYS,
                TO_CAP,
                False,
            )
            total, peak, mass = _fold(total, peak, mass, part_total, part_peak, part_mass)
            first = stop

        # Read again, since keeping these addresses through the loop would spill registers.
        members = words + tl.load(task, volatile=True) + lanes // GROUP * _MEMBER
        targets = tl.load(members + 2, live, 0)
        is_partial = live & (targets >= num_rows)
        at = (targets - num_rows).to(tl.int64) * HEADS + heads
        tl.store(totals + at[:, None] * SIZE + dims, total, is_partial[:, None] & (dims < SIZE))
        tl.store(stats + 2 * at, peak, is_partial)
        tl.store(stats + 2 * at + 1, mass, is_partial)
        is_whole = live & (targets < num_rows)
        at = targets.to(tl.int64) * HEADS + heads
        result = _finish(total, peak, mass, sinks, heads, is_whole)
        tl.store(out + at[:, None] * SIZE + dims, result, is_whole[:, None] & (dims < SIZE))


@kernel
def _merge_parts(
    words: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    stats: tl.tensor,
    sinks: tl.tensor,
    num_rows: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SOME_HEADS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program folds some heads of one token's partial results, one result after the other."""
    follow(EARLY)
    merges = words + tl.load(words + 2 * _MERGES)
    num_merges = tl.load(words + 2 * _MERGES + 1)
    heads = tl.program_id(1) * SOME_HEADS + tl.arange(0, SOME_HEADS)
    dims = tl.arange(0, PADDED)[None, :]
    live = heads < HEADS
    held = live[:, None] & (dims < SIZE)
    for item in range(tl.program_id(0), num_merges, tl.num_programs(0)):
        merge = merges + item * _MERGE
        first = (tl.load(merge + 1) - num_rows).to(tl.int64)
        total = tl.zeros((SOME_HEADS, PADDED), tl.float32)
        peak = tl.full((SOME_HEADS,), NO_PEAK, tl.float32)
        mass = tl.zeros((SOME_HEADS,), tl.float32)
        for index in tl.range(0, tl.load(merge + 2), num_stages=4):
            at = (first + index) * HEADS + heads
            total, peak, mass = _fold(
                total,
                peak,
                mass,
                tl.load(totals + at[:, None] * SIZE + dims, held, 0.0),
                tl.load(stats + 2 * at, live, NO_PEAK),
                tl.load(stats + 2 * at + 1, live, 0.0),
            )
        targets = tl.load(merge).to(tl.int64) * HEADS + heads
        result = _finish(total, peak, mass, sinks, heads, live)
        tl.store(out + targets[:, None] * SIZE + dims, result, held)

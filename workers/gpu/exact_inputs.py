"""Lists the tasks of exact attention, in the words that `inputs` describes.

A sequence's keys are cut into *parts* at fixed positions. A token's result is its parts' results
folded together from the left, so any schedule gives the same bits if it keeps to one rule: a
token's first task may have any number of parts, which it folds itself, and each later task has one.

With parts that start at 0, 256, 512 and 768, a token at position 800 may so be one task, or the
tasks [0, 512), [512, 768) and [768, 801), of which the first is shared with other sequences.
"""

from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import Ints, Longs
from warmfleet.models.config import AttentionShape
from warmfleet.workers.gpu import inputs
from warmfleet.workers.gpu.inputs import NARROW
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.runner.prefixes import find_shared_spans
from warmfleet.workers.runner.visibility import VisibleKeys, visible_keys

# A part has 256 keys up to position 4,096. From there parts double in size with each doubling of
# the position, so a context of 128 thousand tokens has 56 partial results, and not 512.
MIN_PART_KEYS = 256
PARTS_PER_DOUBLING = 8

_MAX_PARTIALS = 16384  # Each is a token's attention in float32: 16 KiB for Llama-3.1-8B.
_PARTIALS_PER_TOKEN = 32  # of the largest step


def _part_starts() -> Longs:
    starts = [0]
    while starts[-1] < 2**31:
        share = max(MIN_PART_KEYS, starts[-1] // PARTS_PER_DOUBLING)
        starts.append(starts[-1] + (1 << share.bit_length() - 1))
    return np.array(starts)


PART_STARTS = _part_starts()


class _KeyRuns(NamedTuple):
    """Ranges of keys, each with the query tokens that read it. Arrays have an item for each."""

    first_entries: Longs  # into the step's tokens, once those are sorted as `SharedSpans.order`
    num_entries: Longs
    owners: Longs  # a sequence whose table has the blocks; later, where that table is in the words
    starts: Longs
    ends: Longs

    def take(self, indices: Longs) -> "_KeyRuns":
        """Returns a copy of the ranges with these indices, which may repeat."""
        return _KeyRuns(*(field[indices] for field in self))


class ExactInputBuilder:
    """Does what `InputBuilder` does, for `ExactAttention`. All its tasks are in the narrow list.

    Positions count from the start of the sequence, in window layers too, as parts are cut by them.
    """

    def __init__(
        self,
        tiling: inputs.Tiling,
        block_size: int,
        max_tokens: int,
        max_blocks: int,
        shape: AttentionShape,
        num_columns: int = 1,
    ) -> None:
        """`max_blocks` bounds the blocks that a step's sequences read, in one column."""
        self.num_columns = num_columns
        self._tile_tokens = tiling.num_tokens[NARROW]
        self._num_at_once = tiling.num_at_once[NARROW]
        self._block_size = block_size
        self._shape = shape
        self._window = shape.window
        # Window layers share no prefix, and so need few.
        most = _MAX_PARTIALS // 8 if shape.window else _MAX_PARTIALS
        self.max_partials = min(most, _PARTIALS_PER_TOKEN * max_tokens)
        row_words = inputs.TASK_WORDS + inputs.MEMBER_WORDS + inputs.MERGE_WORDS
        # A part may start inside a block, which the runs on both sides of it then list.
        column_words = max_tokens * (inputs.TOKEN_WORDS + 2) + max_blocks
        self.max_words = (
            inputs.HEADER_WORDS
            + (max_tokens + self.max_partials) * row_words
            + num_columns * column_words
        )

    def build(self, plan: StepPlan, size: int) -> Ints:
        """Returns the words of a step that is padded to `size` tokens."""
        tables = plan.block_tables[None]  # [columns, sequences, width]
        slots = plan.kv_slots[None]
        first_blocks = np.zeros(len(plan.context_lens), np.int32)
        if self._window:
            assert plan.windows is not None
            tables = plan.windows.block_tables
            slots = plan.windows.kv_slots
            first_blocks = plan.windows.first_blocks

        visible = visible_keys(plan, self._shape)
        entries, runs = self._list_runs(plan, visible)
        # Each run gets a copy of the part of a table that it reads.
        firsts = runs.starts // self._block_size
        counts = -(-runs.ends // self._block_size) - firsts
        run_of_block, ranks = _ragged(counts)
        sequences = runs.owners[run_of_block]
        blocks = tables[:, sequences, firsts[run_of_block] + ranks - first_blocks[sequences]]
        runs = runs._replace(owners=np.cumsum(counts) - counts - firsts)

        tiles = self._cut_into_tiles(runs, visible.first[entries], visible.last[entries])
        tasks = self._cut_into_tasks(tiles, may_split=True)
        # A token that has partial results has at least two.
        if 2 * (tasks.num_entries.sum() - len(entries)) > self.max_partials:
            tasks = self._cut_into_tasks(tiles, may_split=False)
        # Partial results get their rows in the order of the tasks, and are folded in that order.
        tasks = tasks.take(np.lexsort((-tasks.ends, tasks.starts)))
        rows = np.stack([np.full_like(tasks.starts, NARROW), *tasks], 1).astype(np.int32)
        return inputs.write_words(plan, size, rows, entries, blocks, visible, slots)

    def _list_runs(self, plan: StepPlan, visible: VisibleKeys) -> tuple[Ints, _KeyRuns]:
        """Returns the step's tokens with sharers side by side, and the shared and the own runs."""
        num_parts = int(_part_of(plan.context_lens.max() - 1)) + 1
        order, spans, first_own_blocks = find_shared_spans(
            plan,
            self._block_size,
            min_keys=MIN_PART_KEYS,
            max_query_len=max(1, self._tile_tokens // 2),
            # A sharing token may need a partial result for each part.
            max_tokens=0 if self._window else self.max_partials // num_parts,
        )
        query_lens = np.diff(plan.query_starts)[order]
        places, ranks = _ragged(query_lens)
        entries = (plan.query_starts[order[places]] + ranks).astype(np.int32)
        entry_starts = np.cumsum([0, *query_lens])

        # Only whole parts are read together. The rest of a span is left to each of its members.
        own_starts = self._part_start(first_own_blocks[order])
        if self._window:
            own_starts = visible.first[plan.query_starts[order]].astype(np.int64)
        own_places = np.arange(len(order))
        first_places = np.concatenate([spans[:, 0], own_places])
        stop_places = np.concatenate([spans[:, 1], own_places + 1])
        runs = _KeyRuns(
            first_entries=entry_starts[first_places],
            num_entries=entry_starts[stop_places] - entry_starts[first_places],
            owners=order[first_places].astype(np.int64),
            starts=np.concatenate([self._part_start(spans[:, 2]), own_starts]),
            ends=np.concatenate([self._part_start(spans[:, 3]), plan.context_lens[order]]),
        )
        return entries, runs.take(np.flatnonzero(runs.starts < runs.ends))

    def _cut_into_tiles(self, runs: _KeyRuns, first_seen: Ints, last_seen: Ints) -> _KeyRuns:
        """Cuts each run's tokens into tiles, with only the keys that a tile's tokens see."""
        run_of_tile, ranks = _ragged(-(-runs.num_entries // self._tile_tokens))
        tiles = runs.take(run_of_tile)
        first_entries = tiles.first_entries + ranks * self._tile_tokens
        num_entries = np.minimum(tiles.num_entries - ranks * self._tile_tokens, self._tile_tokens)
        starts = tiles.starts
        if self._window:
            starts = np.maximum(starts, first_seen[first_entries])
        ends = np.minimum(tiles.ends, last_seen[first_entries + num_entries - 1] + 1)
        return _KeyRuns(first_entries, num_entries, tiles.owners, starts, ends)

    def _cut_into_tasks(self, tiles: _KeyRuns, may_split: bool) -> _KeyRuns:
        """Cuts tiles along their keys, where the rule demands it or the GPU would be left idle."""
        first_parts = _part_of(tiles.starts)
        end_parts = _part_of(tiles.ends - 1) + 1
        # The part at which a tile's first task ends. Each part from there on is a task of its own.
        lead_ends = end_parts
        if may_split:
            lengths = tiles.ends - tiles.starts
            fair_share = lengths.sum() // self._num_at_once
            shortened = np.maximum(_part_of(tiles.starts + fair_share), first_parts + 1)
            lead_ends = np.where(lengths > 2 * fair_share, shortened, end_parts)
        if not self._window:  # Such a tile follows a shared span, and so is no token's first.
            lead_ends = np.where(tiles.starts > 0, first_parts + 1, lead_ends)

        tile_of_task, ranks = _ragged(1 + end_parts - lead_ends)
        tasks = tiles.take(tile_of_task)
        stops = lead_ends[tile_of_task] + ranks
        return tasks._replace(
            starts=np.where(ranks > 0, PART_STARTS[stops - 1], tasks.starts),
            ends=np.minimum(PART_STARTS[stops], tasks.ends),
        )

    def _part_start(self, blocks: Ints) -> Longs:
        """Returns the start of the part in which each of these blocks of a sequence starts."""
        starts: Longs = PART_STARTS[_part_of(blocks * self._block_size)]
        return starts


def _part_of(positions: Ints | Longs) -> Longs:
    return np.searchsorted(PART_STARTS, positions, side="right") - 1


def _ragged(counts: Ints | Longs) -> tuple[Longs, Longs]:
    """Numbers the items of lists with these lengths: [2, 1] gives [0, 0, 1] and [0, 1, 0]."""
    lists = np.repeat(np.arange(len(counts)), counts)
    firsts: Longs = np.cumsum(counts, dtype=np.int64) - counts
    return lists, np.arange(len(lists)) - firsts[lists]

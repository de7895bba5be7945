"""The blocks that admitted sequences hold for their sliding-window layers."""

from dataclasses import replace

import numpy as np

from warmfleet.cache.pool import BlockPool
from warmfleet.core.arrays import BlockIds, Hashes, Ints
from warmfleet.core.spec import WindowGroup
from warmfleet.workers.runner.plan import StepPlan, WindowPlan
from warmfleet.workers.scheduler.group_blocks import Registration, TailBlocks, join_blocks
from warmfleet.workers.scheduler.kernels import BatchArrays
from warmfleet.workers.scheduler.requests import Limits


class WindowBlocks(TailBlocks):
    """Allocates blocks for one step at a time, and frees them as the window moves on.

    A block that the window has left stays cached. But it is evicted before all others, unless it
    is needed to continue from a resume point.
    """

    def __init__(
        self, group: WindowGroup, limits: Limits, pool: BlockPool, arrays: BatchArrays
    ) -> None:
        super().__init__(group, limits, pool, arrays)
        self._window = group.window
        num_rows, num_blocks = arrays.block_tables.shape
        self._tables = np.zeros((num_rows, num_blocks, group.width), np.int32)
        # A row holds the entries from its first up to its end, counted in blocks of tokens.
        self._firsts = np.zeros(num_rows, np.int32)
        self._ends = np.zeros(num_rows, np.int32)
        self._resume_points: dict[int, set[int]] = {}

    def count_to_admit(self, num_shared: int, num_fresh: int) -> int:
        most_held = (self._span + 2) * self._width  # as in `WindowGroup.blocks_to_run`
        return min(num_fresh * self._width, most_held - num_shared)

    def count_to_prefill(self, num_fresh: int) -> int:
        two_steps = 2 * self._limits.blocks_for(self._limits.max_num_batched_tokens)
        return min(num_fresh, two_steps) * self._width

    def add(self, row: int, shared: BlockIds, resume_points: set[int]) -> None:
        end = int(self._records["num_sealed"][row])
        self._ends[row] = end
        self._firsts[row] = end - len(shared) // self._width
        self._held(row)[:] = shared
        self._resume_points[row] = resume_points | {end}
        self._extend(row, 1)

    def count_missing(self, rows: Ints) -> int:
        return len(self._select_full(rows)) * self._width

    def grow(self, rows: Ints, count: int) -> None:
        full = self._select_full(rows)
        blocks = self._pool.allocate_each(self._labels[full].repeat(self._width))
        self._tables[full, self._ends[full]] = blocks.reshape(-1, self._width)
        self._ends[full] += 1

    def prepare(self, rows: Ints) -> Registration:
        size = self._block_size
        num_deferred = 0
        pending = []
        for row in rows[self._records["is_prefilling"][rows]].tolist():
            record = self._records[row]
            # Nobody is preempted for a prefill's chunk. It shrinks to the blocks that there are.
            wanted = int(record["num_computed"] + record["num_scheduled"])
            num_missing = -(-wanted // size) - int(self._ends[row])
            self._extend(row, min(num_missing, self._pool.num_available // self._width))
            end = min(wanted, int(self._ends[row]) * size)
            record["num_scheduled"] -= wanted - end
            num_deferred += wanted - end

            first = int(record["num_sealed"])
            last = min(end // size, int(record["num_hashed"]))
            if record["is_cacheable"] and first < last:
                blocks = self._tables[row, first:last].ravel()
                self._pool.register(blocks, self._names(self._chains[row, first + 1 : last + 1]))
                pending.append(blocks.copy())
        return Registration(num_deferred, join_blocks(pending))

    def add_to_plan(self, plan: StepPlan, rows: Ints) -> StepPlan:
        size = self._block_size
        positions = plan.positions
        # Each table runs from the oldest key that the sequence's first query sees, to its last key.
        firsts = np.maximum(positions[plan.query_starts[:-1]] - self._window + 1, 0) // size
        lasts = (plan.context_lens - 1) // size
        offsets = np.arange((lasts - firsts).max() + 1)
        blocks = np.minimum(firsts[:, None] + offsets, lasts[:, None])  # [sequences, blocks]
        tables = self._tables[rows[:, None], blocks]  # [sequences, blocks, columns]

        token_rows = np.repeat(rows, np.diff(plan.query_starts))
        written = self._tables[token_rows, positions // size]  # [tokens, columns]
        windows = WindowPlan(
            first_blocks=firsts,
            block_tables=tables.transpose(2, 0, 1).copy(),
            kv_slots=written.T.astype(np.int64, order="C") * size + positions % size,
        )
        return replace(plan, windows=windows)

    def register_generated(self, rows: Ints, hashes: Hashes) -> None:
        blocks = self._tables[rows, self._records["num_hashed"][rows] - 1].ravel()
        self._pool.register(blocks, self._names(hashes), written=True)

    def commit(self, rows: Ints, context_lens: Ints) -> None:
        # One block more than the window stays, for an answer that turns out to have ended earlier.
        firsts = context_lens // self._block_size - 1 - self._span
        has_moved = firsts > self._firsts[rows]
        for row, first in zip(rows[has_moved].tolist(), firsts[has_moved].tolist(), strict=True):
            self._free_before(row, first)

    def count_to_fork(self, leader: int) -> int:
        return len(self.writable(leader))

    def fork(self, leader: int, fork: int) -> BlockIds:
        self._firsts[fork] = self._firsts[leader]
        self._ends[fork] = self._ends[leader]
        self._held(fork)[:] = self._held(leader)
        self._pool.touch(self._held(fork), reuse=False)
        self._resume_points[fork] = self._resume_points[leader]
        return self.writable(fork)

    def sealed(self, row: int) -> BlockIds:
        return self._tables[row, self._firsts[row] : self._records["num_sealed"][row]].ravel()

    def writable(self, row: int) -> BlockIds:
        return self._tables[row, self._records["num_sealed"][row] : self._ends[row]].ravel()

    def _release(self, row: int) -> set[int]:
        self._pool.free(self._held(row))
        self._firsts[row] = 0
        self._ends[row] = 0
        return self._resume_points.pop(row, set())

    def _free_before(self, row: int, first: int) -> None:
        """Frees the entries that the window has left. Those of no resume point are spare."""
        start = int(self._firsts[row])
        self._firsts[row] = first
        left = self._tables[row, start:first]
        is_useful = np.zeros(first - start, np.bool_)
        for point in self._resume_points[row]:
            is_useful[max(0, point - self._span - start) : max(0, point - start)] = True
        self._pool.free(left[~is_useful].ravel(), spare=True)
        self._pool.free(left[is_useful].ravel())

    def _held(self, row: int) -> BlockIds:
        """Returns a view of all the blocks that a row holds."""
        return self._tables[row, self._firsts[row] : self._ends[row]].ravel()

    def _select_full(self, rows: Ints) -> Ints:
        """Returns the rows that have no room for another token."""
        capacities = self._ends[rows] * self._block_size
        return rows.compress(self._records["num_computed"][rows] == capacities)

    def _extend(self, row: int, num_entries: int) -> None:
        if num_entries > 0:
            blocks = self._allocate(row, num_entries * self._width)
            end = self._ends[row]
            self._tables[row, end : end + num_entries] = blocks.reshape(num_entries, -1)
            self._ends[row] += num_entries

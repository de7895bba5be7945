"""The blocks that admitted sequences hold in one cache group: the interface, and full attention.

The batch table keeps one `GroupBlocks` for each entry of the model's list of cache groups, and
walks them at each event in a sequence's life. A new kind of group implements this interface.

A block is given up only when the last step that reads it is committed, since a copy from a peer
could otherwise be written to it meanwhile.
"""

# ruff: noqa: B027 (a hook that one kind of group has no use for does nothing)

import abc
from typing import NamedTuple

import numpy as np

from warmfleet.cache.pool import NO_BLOCKS, BlockPool
from warmfleet.cache.prefixes import group_hashes
from warmfleet.core.arrays import BlockIds, Hashes, Ints
from warmfleet.core.spec import TailGroup
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.kernels import BatchArrays
from warmfleet.workers.scheduler.requests import Limits


class Registration(NamedTuple):
    """What came of readying a step's blocks."""

    num_deferred: int  # scheduled tokens that have to wait for a later step after all
    pending: BlockIds  # now in the prefix cache, and written once the step has run


class GroupBlocks(abc.ABC):
    """Allocates, registers and frees one cache group's blocks for every row of the batch table.

    A row's *resume points* are the lengths, in blocks, that later prompts will likely continue
    from. A group that keeps only the end of a sequence takes care to leave those in the cache.
    """

    def __init__(self, limits: Limits, pool: BlockPool, arrays: BatchArrays) -> None:
        self._limits = limits
        self._block_size = limits.block_size
        self._pool = pool
        self._records = arrays.records
        self._chains = arrays.chains
        self._labels = arrays.records["label"]

    # Admission

    @abc.abstractmethod
    def find(self, prefix: Hashes) -> BlockIds:
        """Returns the cached blocks that the group needs to continue from a prefix that hit."""

    @abc.abstractmethod
    def count_to_admit(self, num_shared: int, num_fresh: int) -> int:
        """Returns the room that it needs beside `num_shared` of its own blocks from a hit, to
        compute `num_fresh` more blocks of tokens.
        """

    def count_to_prefill(self, num_fresh: int) -> int:
        """Estimates how many more blocks a prefill allocates as it goes, before it frees any."""
        return 0

    def will_soon_have(self, hashes: Hashes) -> bool:
        """Returns whether a running sequence is about to make one of these prefixes a hit."""
        return False

    @abc.abstractmethod
    def add(self, row: int, shared: BlockIds, resume_points: set[int]) -> None:
        """Starts a row from `shared`, the blocks that `find` gave, whose references it takes."""

    @abc.abstractmethod
    def begin_skip(self, row: int, shared: BlockIds) -> None:
        """References a longer prefix's blocks for a row that has not run, and frees its own."""

    def end_skip(self, row: int, shared: BlockIds) -> None:
        """Finishes `begin_skip`, once the row's counts stand at the end of the longer prefix."""

    # A step

    def count_missing(self, rows: Ints) -> int:
        """Returns how many blocks these rows lack for one more token each."""
        return 0

    def grow(self, rows: Ints, count: int) -> None:
        """Allocates the `count` blocks that `count_missing` has asked for."""

    def shed(self) -> None:
        """Leaves to the cache whatever no sequence needs in order to run."""

    @abc.abstractmethod
    def prepare(self, rows: Ints) -> Registration:
        """Readies the blocks for the scheduled tokens. It may cut a row's chunk short."""

    def prepare_draft(self, row: int) -> bool:
        """Returns whether a draft could be taken back after its step, and so may run."""
        return True

    def add_to_plan(self, plan: StepPlan, rows: Ints) -> StepPlan:
        """Returns the plan with this group's block tables in it."""
        return plan

    def set_back(self, rows: Ints) -> None:
        """Takes in that the step about to be committed has rejected drafts of these rows."""

    def register_generated(self, rows: Ints, hashes: Hashes) -> None:
        """Registers each row's last hashed block, which generated tokens have just filled."""

    def commit(self, rows: Ints, context_lens: Ints) -> None:
        """Takes in that the oldest step in flight has brought these rows to these lengths."""

    def undo(self, rows: Ints) -> set[int]:
        """Drops every step in flight. Returns those of their rows that have to start over."""
        return set()

    # Forks and endings

    @abc.abstractmethod
    def count_to_fork(self, leader: int) -> int:
        """Returns how many blocks it takes to split one fork off a row."""

    @abc.abstractmethod
    def fork(self, leader: int, fork: int) -> BlockIds:
        """Shares the leader's blocks with a fork, and returns those that the fork will write to.

        The result is a view of the fork's table, which the caller fills with copies.
        """

    @abc.abstractmethod
    def free(self, row: int, ending: int) -> None:
        """Frees a row's blocks. `ending` tells eviction how its sequence ended."""

    def forget_cache(self) -> None:
        """Makes sure that nothing which is held now enters the cache."""

    @abc.abstractmethod
    def sealed(self, row: int) -> BlockIds:
        """Returns the blocks that a row holds and only reads."""

    @abc.abstractmethod
    def writable(self, row: int) -> BlockIds:
        """Returns the blocks that a row may still write to."""

    def _allocate(self, row: int, count: int) -> BlockIds:
        """Allocates blocks in the name of a row's owner."""
        return self._pool.allocate(count, self._labels.item(row))


class FullAttentionBlocks(GroupBlocks):
    """Keeps vLLM's block table. A sequence is admitted with blocks for all its known tokens."""

    def __init__(self, limits: Limits, pool: BlockPool, arrays: BatchArrays) -> None:
        super().__init__(limits, pool, arrays)
        self._tables = arrays.block_tables
        self._num_blocks = arrays.records["num_blocks"]
        self._num_tokens = arrays.records["num_tokens"]
        self._num_sealed = arrays.records["num_sealed"]
        self._num_computed = arrays.records["num_computed"]

    def find(self, prefix: Hashes) -> BlockIds:
        return self._pool.find(prefix)

    def count_to_admit(self, num_shared: int, num_fresh: int) -> int:
        return num_fresh

    def add(self, row: int, shared: BlockIds, resume_points: set[int]) -> None:
        table = self._held(row)
        table[: len(shared)] = shared
        table[len(shared) :] = self._allocate(row, len(table) - len(shared))

    def begin_skip(self, row: int, shared: BlockIds) -> None:
        start = self._num_sealed[row]
        own = self._tables[row, start : len(shared)]
        self._pool.touch(shared[start:], reuse=False)
        self._pool.free(own)
        own[:] = shared[start:]

    def count_missing(self, rows: Ints) -> int:
        return kernels.count_missing_blocks(self._records, rows, self._block_size)

    def grow(self, rows: Ints, count: int) -> None:
        is_full = self._num_blocks[rows] * self._block_size < self._num_tokens[rows]
        new_blocks = self._pool.allocate_each(self._labels[rows[is_full]])
        kernels.append_blocks(self._records, self._tables, rows, new_blocks, self._block_size)

    def prepare(self, rows: Ints) -> Registration:
        budget = self._limits.max_num_batched_tokens
        block_ids, hashes = kernels.list_filled(
            self._records, self._tables, self._chains, rows, self._block_size, budget
        )
        if len(block_ids):
            self._pool.register(block_ids, hashes)
        return Registration(0, block_ids)

    def register_generated(self, rows: Ints, hashes: Hashes) -> None:
        block_ids = kernels.list_last_hashed(self._records, self._tables, rows)
        self._pool.register(block_ids, hashes, written=True)

    def count_to_fork(self, leader: int) -> int:
        has_open_block = self._num_computed[leader] % self._block_size != 0
        return 1 if has_open_block else 0

    def fork(self, leader: int, fork: int) -> BlockIds:
        table = self._held(fork)
        table[:] = self._tables[leader, : len(table)]
        self._pool.touch(table, reuse=False)
        return self.writable(fork)

    def free(self, row: int, ending: int) -> None:
        self._pool.free(self._held(row), ending=ending)

    def sealed(self, row: int) -> BlockIds:
        return self._held(row)[: self._num_sealed[row]]

    def writable(self, row: int) -> BlockIds:
        return self._held(row)[self._num_sealed[row] :]

    def _held(self, row: int) -> BlockIds:
        return self._tables[row, : self._num_blocks[row]]


class TailBlocks(GroupBlocks):
    """What the groups that keep only the end of a sequence have in common."""

    def __init__(
        self, group: TailGroup, limits: Limits, pool: BlockPool, arrays: BatchArrays
    ) -> None:
        super().__init__(limits, pool, arrays)
        self._group = group
        self._width = group.width
        self._span = group.span(limits.block_size)
        self._skipping: dict[int, set[int]] = {}  # resume points, between the halves of a skip

    def find(self, prefix: Hashes) -> BlockIds:
        if not len(prefix):
            return NO_BLOCKS
        return self._pool.find(self._names(prefix[-self._span :]))

    def begin_skip(self, row: int, shared: BlockIds) -> None:
        self._pool.touch(shared, reuse=False)
        self._skipping[row] = self._release(row)

    def end_skip(self, row: int, shared: BlockIds) -> None:
        self.add(row, shared, self._skipping.pop(row))

    def free(self, row: int, ending: int) -> None:
        self._release(row)

    @abc.abstractmethod
    def _release(self, row: int) -> set[int]:
        """Frees a row's blocks, and returns its resume points."""

    def _names(self, hashes: Hashes) -> Hashes:
        """Returns the hashes of this group's blocks for these blocks of tokens."""
        return group_hashes(self._limits.groups, self._group, hashes)


def join_blocks(parts: list[BlockIds]) -> BlockIds:
    """Concatenates block ids, with no copy if there is only one part."""
    return parts[0] if len(parts) == 1 else np.concatenate([NO_BLOCKS, *parts])

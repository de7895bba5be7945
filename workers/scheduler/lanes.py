"""The blocks that seated sequences hold for their window layers, or for their recurrent states.

A block is given up only when the last step that reads it is collected, since a copy from a peer
could otherwise be written to it meanwhile.
"""

# ruff: noqa: B027 (what one kind has no use for does nothing)

import abc
from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from warmfleet.cache.pool import BlockPool
from warmfleet.cache.prefixes import lane_hashes
from warmfleet.core.arrays import BlockIds, Hashes, Ints, Words
from warmfleet.workers.runner.plan import StatePlan, StepPlan, WindowPlan
from warmfleet.workers.scheduler.kernels import Rows
from warmfleet.workers.scheduler.requests import Limits

NO_BLOCKS: BlockIds = np.empty(0, np.int32)

# A stop string ends an answer a few tokens before the worker hears of it.
_RECENT_SNAPSHOTS = 2


class LaneHolder(abc.ABC):
    """A slot's *marks* are the counts of blocks that later prompts will likely go on from."""

    def __init__(self, limits: Limits, pool: BlockPool, rows: Rows, chains: Words) -> None:
        self._groups, self._block_size = limits.groups, limits.block_size
        self._width = limits.groups.num_lanes
        self._pool, self._rows, self._chains = pool, rows, chains

    @abc.abstractmethod
    def count_to_start(self, num_shared: int, num_new_blocks: int) -> int:
        """The room that a sequence needs beside `num_shared` blocks, to compute so many more."""

    @abc.abstractmethod
    def seat(self, slot: int, shared: BlockIds, marks: set[int]) -> None:
        """Takes over a reference to the lanes that close the slot's sealed blocks."""

    @abc.abstractmethod
    def prepare(self, slots: Ints) -> tuple[int, BlockIds]:
        """Readies the scheduled tokens. Returns how many it put off, and the blocks promised."""

    @abc.abstractmethod
    def add_to(self, plan: StepPlan, slots: Ints) -> StepPlan: ...

    @abc.abstractmethod
    def commit(self, slots: Ints, ends: Ints) -> None:
        """The oldest launched step has taken these slots to so many tokens."""

    @abc.abstractmethod
    def count_to_branch(self, leader: int) -> int: ...

    @abc.abstractmethod
    def branch(self, leader: int, fork: int) -> BlockIds:
        """Returns the blocks of the fork's that it shares but will write to, as a view."""

    @abc.abstractmethod
    def vacate(self, slot: int) -> set[int]:
        """Returns its marks."""

    @abc.abstractmethod
    def sealed(self, slot: int) -> BlockIds: ...

    @abc.abstractmethod
    def writable(self, slot: int) -> BlockIds: ...

    def count_missing(self, slots: Ints) -> int:
        """For one more token each."""
        return 0

    def grow(self, slots: Ints) -> None:
        """Allocates what `count_missing` counts."""

    def prepare_draft(self, slot: int) -> bool:
        """Returns whether it can be taken back, and so may run."""
        return True

    def set_back(self, slots: Ints) -> None:
        """The step that is about to be committed has rejected drafts of theirs."""

    def publish_answers(self, slots: Ints, hashes: Hashes) -> None:
        """Each slot's last block with a hash has just got it."""

    def is_coming(self, hashes: Hashes) -> bool:
        """Whether a sequence will soon leave a state after one of these blocks."""
        return False

    def shed(self) -> None:
        """Leaves to the cache what no sequence needs in order to run."""

    def undo(self, slots: Ints) -> set[int]:
        """No launched step will be committed. Returns those of their slots that cannot go on."""
        return set()

    def forget_cache(self) -> None:
        """What is held now must not enter the cache."""


class Windows(LaneHolder):
    """Blocks are allocated for a step at a time. Those that the window leaves stay cached, but go
    before all others unless they close a mark.
    """

    def __init__(self, limits: Limits, pool: BlockPool, rows: Rows, chains: Words) -> None:
        super().__init__(limits, pool, rows, chains)
        self._span = limits.groups.span(limits.block_size)
        self._tables = np.zeros((*chains.shape[:2], self._width), np.int32)
        self._firsts, self._ends = np.zeros((2, len(rows)), np.int32)  # of the blocks held
        self._marks: dict[int, set[int]] = {}

    def count_to_start(self, num_shared: int, num_new_blocks: int) -> int:
        return min(num_new_blocks * self._width, (self._span + 2) * self._width - num_shared)

    def seat(self, slot: int, shared: BlockIds, marks: set[int]) -> None:
        end = self._ends[slot] = self._rows["num_sealed"][slot]
        self._firsts[slot] = end - len(shared) // self._width
        self._held(slot)[:] = shared
        self._marks[slot] = marks | {int(end)}
        self._extend(slot, 1)

    def count_missing(self, slots: Ints) -> int:
        return len(self._full(slots)) * self._width

    def grow(self, slots: Ints) -> None:
        if len(full := self._full(slots)):
            blocks = self._pool.allocate(len(full) * self._width)
            self._tables[full, self._ends[full]] = blocks.reshape(-1, self._width)
            self._ends[full] += 1

    def prepare(self, slots: Ints) -> tuple[int, BlockIds]:
        size, num_put_off, promised = self._block_size, 0, [NO_BLOCKS]
        rows = self._rows
        for slot in slots[rows["is_prefilling"][slots]].tolist():
            row = rows[slot]
            wanted = int(row["num_computed"] + row["num_scheduled"])
            num_missing = -(-wanted // size) - int(self._ends[slot])
            self._extend(slot, min(num_missing, self._pool.num_available // self._width))
            end = min(wanted, int(self._ends[slot]) * size)
            row["num_scheduled"] -= wanted - end
            num_put_off += wanted - end
            first, last = int(row["num_sealed"]), min(end // size, int(row["num_hashed"]))
            if row["publishes"] and first < last:
                promised.append(self._tables[slot, first:last].ravel())
                hashes = self._chains[slot, first + 1 : last + 1]
                self._pool.register(promised[-1], lane_hashes(self._groups, hashes))
        return num_put_off, np.concatenate(promised)

    def add_to(self, plan: StepPlan, slots: Ints) -> StepPlan:
        size, positions = self._block_size, plan.positions
        firsts = np.maximum(positions[plan.query_starts[:-1]] - self._groups.window + 1, 0) // size
        lasts = (plan.context_lens - 1) // size
        blocks = np.minimum(firsts[:, None] + np.arange((lasts - firsts).max() + 1), lasts[:, None])
        tables = self._tables[slots[:, None], blocks].transpose(2, 0, 1).copy()
        owners = np.repeat(slots, np.diff(plan.query_starts))
        written = self._tables[owners, positions // size].T.astype(np.int64, order="C")
        return replace(plan, windows=WindowPlan(firsts, tables, written * size + positions % size))

    def publish_answers(self, slots: Ints, hashes: Hashes) -> None:
        blocks = self._tables[slots, self._rows["num_hashed"][slots] - 1].ravel()
        self._pool.register(blocks, lane_hashes(self._groups, hashes), written=True)

    def commit(self, slots: Ints, ends: Ints) -> None:
        # One block more than the window, for an answer that turns out to have ended before.
        firsts = ends // self._block_size - 1 - self._span
        has_moved = firsts > self._firsts[slots]
        for slot, first in zip(slots[has_moved].tolist(), firsts[has_moved].tolist(), strict=True):
            start, self._firsts[slot] = int(self._firsts[slot]), first
            left, is_marked = self._tables[slot, start:first], np.zeros(first - start, np.bool_)
            for mark in self._marks[slot]:
                is_marked[max(0, mark - self._span - start) : max(0, mark - start)] = True
            self._pool.free(left[~is_marked].ravel(), spare=True)
            self._pool.free(left[is_marked].ravel())

    def count_to_branch(self, leader: int) -> int:
        return len(self.writable(leader))

    def branch(self, leader: int, fork: int) -> BlockIds:
        self._firsts[fork], self._ends[fork] = self._firsts[leader], self._ends[leader]
        self._held(fork)[:] = self._held(leader)
        self._pool.touch(self._held(fork), reuse=False)
        self._marks[fork] = self._marks[leader]
        return self.writable(fork)

    def vacate(self, slot: int) -> set[int]:
        self._pool.free(self._held(slot))
        self._firsts[slot] = self._ends[slot] = 0
        return self._marks.pop(slot, set())

    def sealed(self, slot: int) -> BlockIds:
        return self._tables[slot, self._firsts[slot] : self._rows["num_sealed"][slot]].ravel()

    def writable(self, slot: int) -> BlockIds:
        return self._tables[slot, self._rows["num_sealed"][slot] : self._ends[slot]].ravel()

    def _held(self, slot: int) -> BlockIds:
        return self._tables[slot, self._firsts[slot] : self._ends[slot]].ravel()

    def _full(self, slots: Ints) -> Ints:
        return slots.compress(
            self._rows["num_computed"][slots] == self._ends[slots] * self._block_size
        )

    def _extend(self, slot: int, count: int) -> None:
        if count > 0:
            blocks = self._pool.allocate(count * self._width).reshape(count, -1)
            self._tables[slot, self._ends[slot] :][:count] = blocks
            self._ends[slot] += count


class _Snapshot(NamedTuple):
    blocks: BlockIds
    num_blocks: int = 0  # of tokens before it; 0 if it is not this sequence's to publish


@dataclass(slots=True)
class _Run:
    marks: set[int]
    may_publish: bool
    is_torn: bool = False  # a step failed while it changed the state
    recent: list[_Snapshot] = field(default_factory=list)  # of the answer, not yet published


class States(LaneHolder):
    """A snapshot costs no copy: the next step reads the old blocks, and writes to new ones. So a
    prefill ends a chunk at each mark. A step with drafts does the same, and if one is rejected the
    next step starts from the old state again.
    """

    def __init__(self, limits: Limits, pool: BlockPool, rows: Rows, chains: Words) -> None:
        super().__init__(limits, pool, rows, chains)
        self._targets = np.zeros((len(rows), self._width), np.int32)
        self._runs: dict[int, _Run] = {}
        self._sources: dict[int, _Snapshot] = {}  # for a slot's next step, if not its target
        self._being_read: deque[dict[int, _Snapshot]] = deque()  # by each launched step
        self._drafted_from = np.zeros(len(rows), np.int32)  # counts of tokens
        self._coming: dict[bytes, int] = {}  # a mark's hash, and the slot that will reach it

    def count_to_start(self, num_shared: int, num_new_blocks: int) -> int:
        return self._width

    def seat(self, slot: int, shared: BlockIds, marks: set[int]) -> None:
        row = self._rows[slot]
        marks = {mark for mark in marks if mark > row["num_sealed"] and row["publishes"]}
        self._begin(slot, _Run(marks, bool(row["publishes"])), shared)
        self._coming |= {self._chains[slot, mark].tobytes(): slot for mark in marks}

    def is_coming(self, hashes: Hashes) -> bool:
        return bool(self._coming) and not self._coming.keys().isdisjoint(
            np.frombuffer(hashes.tobytes(), "V16").tolist()
        )

    def prepare(self, slots: Ints) -> tuple[int, BlockIds]:
        rows, size, num_put_off = self._rows, self._block_size, 0
        counts = rows["num_scheduled"][slots]
        for slot in slots[(counts > 0) & (rows["num_computed"][slots] % size == 0)].tolist():
            self._take_snapshot(slot)
        for slot in slots[counts > 1].tolist():
            row = rows[slot]
            start = int(row["num_computed"])
            wanted = start + int(row["num_scheduled"])
            ends = [mark * size for mark in self._runs[slot].marks]
            # Stopped at a boundary, a preempted prefill can leave its state in the cache.
            ends.append(wanted // size * size if wanted < row["num_tokens"] else wanted)
            end = min([wanted, *(end for end in ends if end > start)])
            row["num_scheduled"] = end - start
            num_put_off += wanted - end
        return num_put_off, NO_BLOCKS

    def prepare_draft(self, slot: int) -> bool:
        if slot not in self._sources and self._pool.num_available >= self._width:
            self._set_aside(slot)
        self._drafted_from[slot] = self._rows["num_computed"][slot]
        return slot in self._sources

    def set_back(self, slots: Ints) -> None:
        self._rows["num_computed"][slots] = self._drafted_from[slots]
        for slot in slots.tolist():
            self._sources[slot] = self._being_read[0].pop(slot)

    def add_to(self, plan: StepPlan, slots: Ints) -> StepPlan:
        sources, targets, read = self._targets[slots], self._targets[slots], {}
        for index, slot in enumerate(slots.tolist() if self._sources else ()):
            if slot in self._sources:
                read[slot] = self._sources.pop(slot)
                sources[index] = read[slot].blocks
        self._being_read.append(read)
        return replace(plan, states=StatePlan(sources, targets))

    def commit(self, slots: Ints, ends: Ints) -> None:
        for slot, snapshot in self._being_read.popleft().items():
            run = self._runs[slot]
            if not snapshot.num_blocks or snapshot.num_blocks in run.marks:
                self._publish(slot, snapshot)
                continue
            run.recent.append(snapshot)
            if len(run.recent) > _RECENT_SNAPSHOTS:
                self._pool.free(run.recent.pop(0).blocks)

    def undo(self, slots: Ints) -> set[int]:
        while self._being_read:
            for snapshot in self._being_read.pop().values():
                self._pool.free(snapshot.blocks)
        for slot in slots.tolist():
            self._runs[slot].is_torn = True
        return set(slots.tolist())

    def count_to_branch(self, leader: int) -> int:
        return self._width * (1 if leader in self._sources else 2)

    def branch(self, leader: int, fork: int) -> BlockIds:
        if leader not in self._sources:
            self._set_aside(leader)
        shared = self._sources[leader].blocks
        self._pool.touch(shared, reuse=False)
        self._begin(fork, _Run(set(), self._runs[leader].may_publish), shared)
        return NO_BLOCKS

    def shed(self) -> None:
        for slot in self._runs:
            self._publish_recent(slot)

    def forget_cache(self) -> None:
        self._coming.clear()
        for run in self._runs.values():
            run.may_publish = False

    def vacate(self, slot: int) -> set[int]:
        if (run := self._runs.get(slot)) is None:  # a fork that never split off
            return set()
        last = self._sources.pop(slot, None)
        if last is None and not run.is_torn:
            last = self._current(slot)
        else:
            self._pool.free(self._targets[slot])
        if last is not None and self._is_named(slot, last):
            run.recent.append(last)
        elif last is not None:
            self._pool.free(last.blocks)
        self._publish_recent(slot)
        for mark in run.marks:
            self._call_off(slot, mark)
        return self._runs.pop(slot).marks

    def sealed(self, slot: int) -> BlockIds:
        held = [each[slot] for each in (self._sources, *self._being_read) if slot in each]
        held += self._runs[slot].recent if slot in self._runs else []
        return np.concatenate([NO_BLOCKS, *(snapshot.blocks for snapshot in held)])

    def writable(self, slot: int) -> BlockIds:
        return self._targets[slot] if slot in self._runs else NO_BLOCKS

    def _begin(self, slot: int, run: _Run, shared: BlockIds) -> None:
        self._runs[slot], self._targets[slot] = run, self._pool.allocate(self._width)
        if len(shared):
            self._sources[slot] = _Snapshot(shared)

    def _current(self, slot: int) -> _Snapshot:
        num_blocks, rest = divmod(int(self._rows["num_computed"][slot]), self._block_size)
        return _Snapshot(self._targets[slot].copy(), 0 if rest else num_blocks)

    def _set_aside(self, slot: int) -> None:
        self._sources[slot] = self._current(slot)
        self._targets[slot] = self._pool.allocate(self._width)

    def _take_snapshot(self, slot: int) -> None:
        """At a mark, and at each boundary of an answer. No sequence is preempted for one."""
        row, run = self._rows[slot], self._runs[slot]
        num_blocks = int(row["num_computed"]) // self._block_size
        is_wanted = num_blocks in run.marks or row["num_computed"] >= row["num_prompt_tokens"]
        if is_wanted and run.may_publish and slot not in self._sources:
            if self._pool.num_available < self._width and run.recent:
                self._pool.free(run.recent.pop(0).blocks)
            if self._pool.num_available >= self._width:
                self._set_aside(slot)
            else:
                self._call_off(slot, num_blocks)

    def _is_named(self, slot: int, snapshot: _Snapshot) -> bool:
        has_hash = 0 < snapshot.num_blocks <= self._rows["num_hashed"][slot]
        return bool(has_hash and self._runs[slot].may_publish)

    def _publish_recent(self, slot: int) -> None:
        recent = self._runs[slot].recent
        while recent:
            self._publish(slot, recent.pop(0), spare=bool(recent))

    def _publish(self, slot: int, snapshot: _Snapshot, spare: bool = False) -> None:
        if self._is_named(slot, snapshot):
            hashes = lane_hashes(self._groups, self._chains[slot, snapshot.num_blocks][None])
            self._pool.register(snapshot.blocks, hashes, written=True)
            self._call_off(slot, snapshot.num_blocks)
        self._pool.free(snapshot.blocks, spare)

    def _call_off(self, slot: int, mark: int) -> None:
        if self._coming.get(name := self._chains[slot, mark].tobytes()) == slot:
            del self._coming[name]

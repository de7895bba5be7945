"""The blocks that admitted sequences hold for their recurrent states, and snapshots of those."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from warmfleet.cache.pool import NO_BLOCKS, BlockPool
from warmfleet.core.arrays import BlockIds, Hashes, Ints
from warmfleet.core.spec import RecurrentGroup
from warmfleet.workers.runner.plan import StatePlan, StepPlan
from warmfleet.workers.scheduler.group_blocks import Registration, TailBlocks, join_blocks
from warmfleet.workers.scheduler.kernels import BatchArrays
from warmfleet.workers.scheduler.requests import Limits

# A stop string ends an answer a few tokens before the worker hears of it. So the snapshot that the
# next turn needs may not be the last one.
_RECENT_SNAPSHOTS = 2
_SNAPSHOTS_OF_A_PROMPT = 4  # about as many as it has resume points


class _Snapshot(NamedTuple):
    """A state that no step writes any more."""

    blocks: BlockIds
    num_blocks: int = 0  # of tokens before it; 0 if it is not this sequence's to register


@dataclass(slots=True)
class _RowState:
    """What a row needs to remember about its snapshots."""

    resume_points: set[int]
    may_register: bool
    is_lost: bool = False  # a step failed while it changed the state
    recent: list[_Snapshot] = field(default_factory=list)  # of the answer, not yet registered


class StateBlocks(TailBlocks):
    """Keeps one state for each row, and takes snapshots of it for the prefix cache.

    A step usually updates a row's *target* blocks in place. A snapshot costs no copy: the old
    blocks become the next step's *source*, and that step writes to new ones. So a snapshot can be
    taken only between steps, and a prefill ends a chunk at each resume point. With blocks of 16
    tokens and a resume point at 4, a prompt of 70 tokens runs as chunks of 64 and 6.

    A step with drafts reads from a source too. If a draft is rejected, the next step starts from
    that source again.
    """

    def __init__(
        self, group: RecurrentGroup, limits: Limits, pool: BlockPool, arrays: BatchArrays
    ) -> None:
        super().__init__(group, limits, pool, arrays)
        num_rows = len(arrays.records)
        self._targets = np.zeros((num_rows, group.width), np.int32)
        self._states: dict[int, _RowState] = {}
        self._sources: dict[int, _Snapshot] = {}  # for a row's next step, if not its target
        self._being_read: deque[dict[int, _Snapshot]] = deque()  # by each step in flight
        self._drafted_from = np.zeros(num_rows, np.int32)  # counts of tokens
        self._coming: dict[bytes, int] = {}  # a resume point's hash, and the row that will reach it

    def count_to_admit(self, num_shared: int, num_fresh: int) -> int:
        return self._width

    def count_to_prefill(self, num_fresh: int) -> int:
        return min(num_fresh, _SNAPSHOTS_OF_A_PROMPT) * self._width

    def will_soon_have(self, hashes: Hashes) -> bool:
        if not self._coming:
            return False
        names = np.frombuffer(hashes.tobytes(), "V16").tolist()
        return not self._coming.keys().isdisjoint(names)

    def add(self, row: int, shared: BlockIds, resume_points: set[int]) -> None:
        record = self._records[row]
        may_register = bool(record["is_cacheable"])
        ahead = {point for point in resume_points if may_register and point > record["num_sealed"]}
        self._start(row, _RowState(ahead, may_register), shared)
        for point in ahead:
            self._coming[self._chains[row, point].tobytes()] = row

    def shed(self) -> None:
        for row in self._states:
            self._cache_recent(row)

    def prepare(self, rows: Ints) -> Registration:
        counts = self._records["num_scheduled"][rows]
        is_at_boundary = self._records["num_computed"][rows] % self._block_size == 0
        for row in rows[(counts > 0) & is_at_boundary].tolist():
            self._take_snapshot(row)
        num_deferred = sum(self._cut_chunk(row) for row in rows[counts > 1].tolist())
        # A snapshot is registered only once it is written, so nothing is pending.
        return Registration(num_deferred, NO_BLOCKS)

    def prepare_draft(self, row: int) -> bool:
        if row not in self._sources and self._pool.num_available >= self._width:
            self._freeze_target(row)
        self._drafted_from[row] = self._records["num_computed"][row]
        return row in self._sources

    def add_to_plan(self, plan: StepPlan, rows: Ints) -> StepPlan:
        targets = self._targets[rows]  # [sequences, columns]
        sources = targets.copy()
        read = {}
        if self._sources:
            for index, row in enumerate(rows.tolist()):
                if row in self._sources:
                    read[row] = self._sources.pop(row)
                    sources[index] = read[row].blocks
        self._being_read.append(read)
        return replace(plan, states=StatePlan(sources, targets))

    def set_back(self, rows: Ints) -> None:
        self._records["num_computed"][rows] = self._drafted_from[rows]
        for row in rows.tolist():
            self._sources[row] = self._being_read[0].pop(row)

    def commit(self, rows: Ints, context_lens: Ints) -> None:
        for row, snapshot in self._being_read.popleft().items():
            state = self._states[row]
            if not snapshot.num_blocks or snapshot.num_blocks in state.resume_points:
                self._cache(row, snapshot)
                continue
            # Of an answer's snapshots, only the last few can be where the next turn starts.
            state.recent.append(snapshot)
            if len(state.recent) > _RECENT_SNAPSHOTS:
                self._pool.free(state.recent.pop(0).blocks)

    def undo(self, rows: Ints) -> set[int]:
        while self._being_read:
            for snapshot in self._being_read.pop().values():
                self._pool.free(snapshot.blocks)
        lost = set(rows.tolist())
        for row in lost:
            self._states[row].is_lost = True
        return lost

    def count_to_fork(self, leader: int) -> int:
        # The fork needs a target. So does the leader, if its own has yet to become their source.
        return self._width if leader in self._sources else 2 * self._width

    def fork(self, leader: int, fork: int) -> BlockIds:
        if leader not in self._sources:
            self._freeze_target(leader)
        shared = self._sources[leader].blocks
        self._pool.touch(shared, reuse=False)
        self._start(fork, _RowState(set(), self._states[leader].may_register), shared)
        return NO_BLOCKS

    def forget_cache(self) -> None:
        self._coming.clear()
        for state in self._states.values():
            state.may_register = False

    def sealed(self, row: int) -> BlockIds:
        held = [each[row] for each in (self._sources, *self._being_read) if row in each]
        if row in self._states:
            held += self._states[row].recent
        return join_blocks([snapshot.blocks for snapshot in held])

    def writable(self, row: int) -> BlockIds:
        return self._targets[row] if row in self._states else NO_BLOCKS

    def _release(self, row: int) -> set[int]:
        state = self._states.get(row)
        if state is None:  # a fork that never split off
            return set()
        # The latest whole state is the source if there is one, and otherwise the target.
        last = self._sources.pop(row, None)
        if last is None and not state.is_lost:
            last = self._target_as_snapshot(row)
        else:
            self._pool.free(self._targets[row])
        if last is not None and self._may_register(row, last):
            state.recent.append(last)
        elif last is not None:
            self._pool.free(last.blocks)
        self._cache_recent(row)
        for point in state.resume_points:
            self._stop_expecting(row, point)
        del self._states[row]
        return state.resume_points

    def _start(self, row: int, state: _RowState, shared: BlockIds) -> None:
        self._states[row] = state
        self._targets[row] = self._allocate(row, self._width)
        if len(shared):
            self._sources[row] = _Snapshot(shared)

    def _cut_chunk(self, row: int) -> int:
        """Ends a row's chunk where the next snapshot is due. Returns how many tokens that cuts."""
        record = self._records[row]
        size = self._block_size
        start = int(record["num_computed"])
        wanted = start + int(record["num_scheduled"])
        stops = [point * size for point in self._states[row].resume_points]
        if wanted < record["num_tokens"]:
            # Stopped at a boundary, a preempted prefill can leave its state in the cache.
            stops.append(wanted // size * size)
        end = min((stop for stop in stops if start < stop < wanted), default=wanted)
        record["num_scheduled"] = end - start
        return wanted - end

    def _target_as_snapshot(self, row: int) -> _Snapshot:
        num_blocks, rest = divmod(int(self._records["num_computed"][row]), self._block_size)
        return _Snapshot(self._targets[row].copy(), 0 if rest else num_blocks)

    def _freeze_target(self, row: int) -> None:
        """Makes the row's state its next step's source, and allocates a new target."""
        self._sources[row] = self._target_as_snapshot(row)
        self._targets[row] = self._allocate(row, self._width)

    def _take_snapshot(self, row: int) -> None:
        """Takes one at a resume point or within an answer, if it needs no preemption."""
        record = self._records[row]
        state = self._states[row]
        num_blocks = int(record["num_computed"]) // self._block_size
        is_in_answer = record["num_computed"] >= record["num_prompt_tokens"]
        is_wanted = num_blocks in state.resume_points or is_in_answer
        if not is_wanted or not state.may_register or row in self._sources:
            return
        if self._pool.num_available < self._width and state.recent:
            self._pool.free(state.recent.pop(0).blocks)
        if self._pool.num_available >= self._width:
            self._freeze_target(row)
        else:
            self._stop_expecting(row, num_blocks)

    def _may_register(self, row: int, snapshot: _Snapshot) -> bool:
        has_hash = 0 < snapshot.num_blocks <= self._records["num_hashed"][row]
        return bool(has_hash) and self._states[row].may_register

    def _cache_recent(self, row: int) -> None:
        """Leaves the answer's snapshots to the cache. All but the newest are spare."""
        recent = self._states[row].recent
        while recent:
            oldest = recent.pop(0)
            self._cache(row, oldest, spare=bool(recent))

    def _cache(self, row: int, snapshot: _Snapshot, spare: bool = False) -> None:
        """Frees a snapshot, after registering it if it has a hash."""
        if self._may_register(row, snapshot):
            hashes = self._names(self._chains[row, snapshot.num_blocks][None])
            self._pool.register(snapshot.blocks, hashes, written=True)
            self._stop_expecting(row, snapshot.num_blocks)
        self._pool.free(snapshot.blocks, spare)

    def _stop_expecting(self, row: int, point: int) -> None:
        name = self._chains[row, point].tobytes()
        if self._coming.get(name) == row:
            del self._coming[name]

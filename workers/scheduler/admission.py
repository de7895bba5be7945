"""Moves sequences between waiting, fetching and running, with the slots and blocks they need."""

import numpy as np

from warmfleet.cache.host_tier import HostTier
from warmfleet.cache.outlooks import AWAITED
from warmfleet.cache.pool import BlockPool
from warmfleet.cache.prefixes import prompt_ends
from warmfleet.core.arrays import BlockIds, Ints
from warmfleet.wire.generation import Priority, Submission
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.kept import KeptPrefixes
from warmfleet.workers.scheduler.kernels import NO_SLOT
from warmfleet.workers.scheduler.lanes import NO_BLOCKS
from warmfleet.workers.scheduler.requests import Limits, LiveRequest, Reuse, Sequence, State
from warmfleet.workers.scheduler.slots import Hit, Slots
from warmfleet.workers.scheduler.transfers import Fetch, TransferPlanner
from warmfleet.workers.scheduler.waiting import WaitingQueue, should_hold_back


class Admission:
    """A sequence is admitted with blocks for all its tokens, so only decoding, and a window that
    is yet to fill, ever run short.
    """

    def __init__(self, limits: Limits, pool: BlockPool, host: HostTier | None) -> None:
        self._limits = limits
        self._pool = pool
        self._has_host = host is not None
        self.slots = Slots(limits, pool)
        self.transfers = TransferPlanner(limits, pool, host, self.slots)
        self.kept = KeptPrefixes(pool)
        self.waiting = WaitingQueue(limits.block_size, limits.scheduling_policy)
        self.running: dict[int, Sequence] = {}  # by slot, oldest first
        self.num_preemptions = 0
        self.prefill_tokens_per_s = 0.0  # until it is measured
        self.resting: dict[LiveRequest, float] = {}  # each gives way to others until then

    def running_slots(self) -> Ints:
        return np.fromiter(self.running, np.int32, len(self.running))

    def ready_slots(self) -> Ints:
        return kernels.select_ready(self.slots.rows, self.running_slots())

    def enqueue(self, sequence: Sequence, front: bool = False) -> None:
        source = sequence.request.source
        hit = self._lookup(sequence)
        if hit.num_blocks and sequence.request.reuse is None:
            self._pool.foresee(np.append(hit.blocks, hit.lanes), AWAITED)
        self.transfers.look_up(sequence, hit.num_blocks)
        num_blocks_held = max(hit.num_blocks, source.num_blocks if source else 0)
        self.waiting.push(sequence, num_blocks_held, front)

    def admit(self, sequence: Sequence, now_s: float) -> bool:
        """Makes the next waiting sequence run, fetch, follow or step aside. False if it has to
        wait on.
        """
        pool, request = self._pool, sequence.request
        if not self.slots.adapters.has_room(sequence):
            self.remove(sequence)
            self.slots.adapters.set_aside(sequence)
            return True
        if sequence.num_seats > self.slots.num_vacant:
            return False
        hit, num_fresh = self._find_blocks(sequence)
        if self.transfers.follow(sequence, hit.num_blocks):
            self.waiting.pop(sequence)
            return True
        lanes = self.slots.lanes
        if lanes and lanes.is_coming(self._limits.reusable(sequence)[hit.num_blocks :]):
            return False
        if self.slots.num_vacant == self._limits.max_num_seqs:  # No other will make room.
            while not self._fits(self._count_taken(hit, num_fresh)) and self.kept.give_way():
                pass
        num_taken = self._count_taken(hit, num_fresh)
        if self.transfers.waits_for_disk(sequence, num_taken, now_s):
            return False
        if self._is_held_back(sequence, hit, now_s):
            return False
        if not self._has_room(sequence, num_taken, num_fresh):
            return False
        self.waiting.pop(sequence)
        pool.touch(hit.blocks, reuse=request.reuse is None)
        num_seen = hit.num_blocks + pool.count_evicted(sequence.hashes[hit.num_blocks :])
        marks = set()
        if lanes:
            pool.touch(hit.lanes, reuse=request.reuse is None)
            marks = self._marks(sequence, max(num_seen, hit.num_matched))
        if request.reuse is None:
            num_reused = min(hit.num_blocks * self._limits.block_size, len(sequence.tokens) - 1)
            request.reuse = sequence.reuse = Reuse(num_reused, num_seen, hit.num_matched)
            pool.note_seen(sequence.hashes[hit.num_blocks : request.hint.num_blocks_seen])
            request.queued_s = now_s - request.arrived_s
        self.slots.seat(sequence, hit, num_fresh, marks)
        sequence.marks = frozenset(marks)
        self._fetch_or_run(sequence)
        return True

    def keep(self, submission: Submission) -> bool:
        """Holds a prompt that has just been written, if it asks for that and has the room."""
        if submission.keep is None:
            return False
        hashes = submission.hashes
        if self.slots.lanes:
            hashes = hashes[: (len(submission.prompt) - 1) // self._limits.block_size]
        hit = self.slots.find(hashes)
        return self.kept.add(submission.keep, hit) and hit.num_blocks == len(hashes)

    def end_fetch(self, fetch: Fetch, num_blocks: int) -> None:
        self.transfers.end_fetch(fetch, num_blocks)
        if (sequence := fetch.sequence) is not None:
            self._stop_fetching(sequence)
            self._fetch_or_run(sequence)

    def grow(self, only: Sequence | None, may_preempt: bool) -> tuple[Ints, BlockIds] | None:
        """The slots that can run, or just one, and a block for each that is full, by preemption
        if need be. None if the blocks have to be waited for, or an offload is about to free some.
        """
        while True:
            slots = self.ready_slots()
            if only is not None:
                slots = slots[slots == only.slot]
            elif self.resting:
                others = slots[
                    np.array(
                        [self.running[slot].request not in self.resting for slot in slots], bool
                    )
                ]
                slots = others if len(others) else slots
            count = kernels.count_missing_blocks(self.slots.rows, slots, self._limits.block_size)
            lanes, num_taken = self.slots.lanes, count * self._limits.groups.has_full
            if self._fits(num_taken + (lanes.count_missing(slots) if lanes else 0)):
                if lanes:
                    lanes.grow(slots)
                return slots, self.slots.allocate(count) if count else NO_BLOCKS
            if self.transfers.num_offloading or not may_preempt:
                return None
            newest_first = reversed(self.running.values())
            self.preempt(max(newest_first, key=self.waiting.urgency_key))

    def make_way_for_online(self, may_preempt: bool) -> bool:
        """Preempts the batch sequences that would keep online ones out of the next step. Returns
        False if there is one, and it may not.
        """
        if next(self.waiting.online(), None) is None:
            return True
        victims = [each for each in self.running.values() if each.priority is Priority.BATCH]
        if not victims:
            return True
        slots, budget = self.slots, self._limits.max_num_batched_tokens
        num_seats, num_blocks = self._online_demand()
        for victim in reversed(victims):
            is_short = num_seats > slots.num_vacant or not self._fits(num_blocks)
            # What a long prefill has done so far stays in the cache.
            num_left = slots.num_tokens[victim.slot] - slots.num_computed[victim.slot]
            if is_short or (num_left > budget and victim.request.may_reuse):
                if not may_preempt:
                    return False
                self.preempt(victim)
        return True

    def share_adapter_slots(self, now_s: float, may_preempt: bool) -> bool:
        """Calls back those whose adapter can have a slot. Returns False if batch sequences would
        have to be preempted for that, and may not.
        """
        adapters = self.slots.adapters
        while adapters.are_contested:
            for sequence in reversed(adapters.call_back(now_s)):
                self.enqueue(sequence, front=True)
            if not (victims := adapters.in_the_way(self.running)):
                break
            if not may_preempt:
                return False
            for victim in reversed(victims):
                self.preempt(victim)
        return True

    def split(self, leader: Sequence) -> None:
        """Lets a leader's forks run by themselves, now that each has a token of its own."""
        forks, leader.forks = leader.forks, []
        for fork in forks:
            self.slots.relink(fork)
            fork.state, self.running[fork.slot] = State.RUNNING, fork
            if not self.slots.branch(leader.slot, fork.slot):
                self.preempt(fork)
        self.slots.relink(leader)

    def preempt(self, sequence: Sequence) -> None:
        self.num_preemptions += 1
        self.send_back(sequence)

    def send_back(self, sequence: Sequence) -> None:
        """Puts a sequence that has a slot, and is in no launched step, at the queue's front."""
        self.slots.save(sequence)
        self.remove(sequence)
        sequence.reuse, sequence.has_offloaded = None, False
        self.enqueue(sequence, front=True)

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence from wherever it is, and frees all that it and its forks hold."""
        self.transfers.call_off_lookup(sequence)
        self.slots.adapters.forget(sequence)
        if sequence.state is State.RUNNING:
            del self.running[sequence.slot]
            self.transfers.note_served(sequence)
        elif sequence.state is State.WAITING:
            self.waiting.remove(sequence)
        elif sequence.state in (State.FETCHING, State.FOLLOWING):
            self._stop_fetching(sequence)
        sequence.state = State.ENDED
        if sequence.slot != NO_SLOT:
            for member in (sequence, *sequence.forks):
                self.slots.release(member)

    def _lookup(self, sequence: Sequence) -> Hit:
        if self.slots.lanes:
            return self.slots.find(self._limits.reusable(sequence))
        return self.slots.find(sequence.hashes) if sequence.request.may_reuse else Hit()

    def _find_blocks(self, sequence: Sequence) -> tuple[Hit, int]:
        """What it can share, and for how many blocks of tokens it needs its own."""
        hit = self._lookup(sequence)
        num_blocks = self._limits.blocks_for(len(sequence.tokens))
        if hit.num_blocks < num_blocks:
            return hit, num_blocks - hit.num_blocks
        # The last token runs again, and needs a block to write to even if that is thrown away.
        blocks = hit.blocks[: self._limits.num_blocks - 1]
        return Hit(len(blocks), blocks), 1

    def _count_taken(self, hit: Hit, num_fresh: int) -> int:
        count = self._pool.count_idle(hit.blocks) + num_fresh * self._limits.groups.has_full
        if lanes := self.slots.lanes:
            count += self._pool.count_idle(hit.lanes)
            count += lanes.count_to_start(len(hit.lanes), num_fresh)
        return count

    def _marks(self, sequence: Sequence, num_blocks_seen: int) -> set[int]:
        """Where it parts from earlier prompts and from waiting ones, and where its prompt ends."""
        hint, size = sequence.request.hint, self._limits.block_size
        marks = prompt_ends(len(sequence.request.submission.prompt), size)
        marks.add((len(sequence.tokens) - 1) // size)
        marks.add(max(num_blocks_seen, hint.num_blocks_seen, hint.num_blocks_matched))
        marks.add(self.waiting.count_shared(sequence))
        return {mark for mark in marks if 0 < mark <= len(sequence.hashes)}

    def _fits(self, num_blocks: int) -> bool:
        if num_blocks > self._pool.num_available and self.slots.lanes:
            self.slots.lanes.shed()
        return num_blocks <= self._pool.num_available

    def _is_held_back(self, sequence: Sequence, hit: Hit, now_s: float) -> bool:
        request, limits = sequence.request, self._limits
        if not self.running or not self.prefill_tokens_per_s or request.reuse is not None:
            return False
        if self._has_host or self.transfers.has_disk:  # What it evicts is not lost.
            return False
        if sequence.priority is Priority.BATCH and next(self.waiting.online(), None):
            return False  # It has the turn of an online sequence, which would wait with it.
        num_held = max(hit.num_blocks, request.source.num_blocks if request.source else 0)
        num_new = limits.blocks_for(len(sequence.tokens)) - num_held
        block_s = limits.block_size / self.prefill_tokens_per_s
        return should_hold_back(self._pool, num_held, num_new, block_s, now_s - request.arrived_s)

    def _has_room(self, sequence: Sequence, num_blocks: int, num_fresh: int) -> bool:
        """Whether it can take so many blocks now, and evict nothing that the host should keep."""
        if not self._fits(num_blocks):
            return False
        if not sequence.has_offloaded:
            horizon = num_blocks + self._limits.count_lanes_to_prefill(num_fresh)
            sequence.has_offloaded = self.transfers.begin_offload(horizon)
        return not (sequence.has_offloaded and self.transfers.num_offloading)

    def _online_demand(self) -> tuple[int, int]:
        """The slots and blocks of the online sequences that one step could admit."""
        num_seats = num_blocks = 0
        budget = self._limits.max_num_batched_tokens
        for sequence, num_tokens in self.waiting.online():
            hit, num_fresh = self._find_blocks(sequence)
            num_seats += sequence.num_seats
            num_fresh = min(num_fresh, self._limits.blocks_for(num_tokens) + 1)
            num_blocks += self._count_taken(hit, num_fresh)
            budget -= num_tokens
            if budget <= 0 or num_seats >= self._limits.max_num_seqs:
                break
        return num_seats, num_blocks

    def _fetch_or_run(self, sequence: Sequence) -> None:
        if not self.transfers.begin_fetch(sequence):
            sequence.state, self.running[sequence.slot] = State.RUNNING, sequence

    def _stop_fetching(self, sequence: Sequence) -> None:
        for follower in reversed(self.transfers.leave(sequence)):
            self.enqueue(follower, front=True)

"""Moves sequences between waiting, fetching and running, with the rows and blocks they need."""

from typing import NamedTuple

import numpy as np

from warmfleet.cache.pool import BlockPool
from warmfleet.cache.prefixes import prompt_ends
from warmfleet.cache.reuse_hints import AWAITED
from warmfleet.core.arrays import Ints
from warmfleet.wire.generation import Priority, Submission
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.batch_table import BatchTable, Hit
from warmfleet.workers.scheduler.kept import KeptPrefixes
from warmfleet.workers.scheduler.kernels import NO_ROW
from warmfleet.workers.scheduler.requests import Limits, LiveRequest, Reuse, Sequence, State
from warmfleet.workers.scheduler.scores import ScoreCache
from warmfleet.workers.scheduler.tenancy import TenantHolding, find_excess
from warmfleet.workers.scheduler.transfers import TransferPlanner
from warmfleet.workers.scheduler.waiting import WaitingQueue, should_hold_back


class Need(NamedTuple):
    """What a waiting sequence needs in order to be admitted."""

    hit: Hit  # what it can share
    num_fresh: int  # blocks of tokens for which it needs blocks of its own

    @property
    def num_held(self) -> int:
        """The leading blocks of tokens that it can share."""
        return self.hit.num_blocks


class Admission:
    """Admits waiting sequences, and preempts running ones when blocks run out.

    A sequence is admitted with blocks for all its known tokens. So only decoding, and a window that
    has yet to fill, ever run short.
    """

    def __init__(
        self,
        limits: Limits,
        pool: BlockPool,
        table: BatchTable,
        transfers: TransferPlanner,
        kept: KeptPrefixes,
        scores: ScoreCache,
    ) -> None:
        self._limits = limits
        self._pool = pool
        self._table = table
        self._lora_slots = table.lora_slots
        self._transfers = transfers
        self._kept = kept
        self._scores = scores
        self._has_tails = bool(limits.groups.tails)
        self.waiting = WaitingQueue(limits.block_size, limits.scheduling_policy)
        self.running: dict[int, Sequence] = {}  # by row, oldest first
        self.tenants: dict[int, TenantHolding] = {}  # those that have sequences running
        self.num_preemptions = 0
        self.prefill_tokens_per_s = 0.0  # until it is measured
        self.throttled: dict[LiveRequest, float] = {}  # each gives way to others until that time
        transfers.on_fetched = self._go_on_after_fetch
        transfers.on_looked_up = self._note_looked_up

    @property
    def num_available_blocks(self) -> int:
        return self._pool.num_available

    def running_rows(self) -> Ints:
        """Returns the rows of the running sequences, oldest first."""
        return np.fromiter(self.running, np.int32, len(self.running))

    def ready_rows(self) -> Ints:
        """Returns the rows of the running sequences that have a token to compute."""
        return kernels.select_ready(self._table.records, self.running_rows())

    def enqueue(self, sequence: Sequence, front: bool = False) -> None:
        """Makes a sequence wait, and tells eviction and the disk which prefix it will want."""
        hit = self._look_up(sequence)
        if hit.num_blocks and sequence.request.reuse is None and sequence.priority != Priority.IDLE:
            self._pool.hint_reuse(hit.blocks, AWAITED)
        num_held = hit.num_blocks
        if self._has_tier_for(sequence):
            self._transfers.disk.look_up(sequence, num_held)
            num_held = self._transfers.count_held(sequence, num_held)
        self.waiting.push(sequence, num_held, front)

    def find_need(self, sequence: Sequence) -> Need:
        """Looks up what a waiting sequence can share, and how much room it needs beside that."""
        hit = self._look_up(sequence)
        num_blocks = self._limits.blocks_for(len(sequence.tokens))
        if hit.num_blocks < num_blocks:
            return Need(hit, num_blocks - hit.num_blocks)
        # The last token runs again, and needs a block to write to even if that is thrown away.
        num_shared = min(hit.num_blocks, self._limits.num_blocks - 1)
        return Need(Hit(num_shared, [blocks[:num_shared] for blocks in hit.by_group]), 1)

    def find_scorer(self, sequence: Sequence) -> Sequence | None:
        """Returns a running sequence that is about to cache the next scores that this one wants."""
        request = sequence.request
        assert request.scores is not None
        block = slice(request.num_scored_blocks, request.num_scored_blocks + 1)
        wanted = request.submission.hashes[block].tobytes()
        if not wanted or not request.is_cacheable:
            return None
        for other in self.running.values():
            theirs = other.request
            if (
                theirs.scores is not None
                and theirs.scores.num_alternatives >= request.scores.num_alternatives
                and theirs.leaves_blocks
                and theirs.submission.hashes[block].tobytes() == wanted
            ):
                return other
        return None

    def fits(self, sequence: Sequence) -> bool:
        """Returns whether a waiting sequence's blocks and LoRA slot are there for the taking."""
        need = self.find_need(sequence)
        num_taken = self._table.count_to_admit(need.hit, need.num_fresh)
        return self._table.has_room_for(num_taken) and self._lora_slots.has_room(sequence)

    def admit(self, sequence: Sequence, now_s: float, need: Need | None = None) -> bool:
        """Takes a sequence from the queue, or returns False if it has to go on waiting.

        It then runs, fetches blocks, follows another's fetch, or waits for a LoRA slot. `need`
        saves a lookup, if the caller has just made it.
        """
        table = self._table
        if not self._lora_slots.has_room(sequence):
            self.remove(sequence)
            self._lora_slots.block(sequence)
            return True
        if sequence.num_rows > table.num_free_rows:
            return False
        need = need or self.find_need(sequence)
        if self._transfers.follow(sequence, need.num_held):
            self.waiting.pop(sequence)
            return True
        # A state cannot be shared before it is written. Waiting for it beats computing it twice.
        if self._has_tails and table.will_soon_have(
            self._limits.reusable(sequence)[need.num_held :]
        ):
            return False
        if table.num_free_rows == self._limits.max_num_seqs:
            self._give_up_kept_blocks(need)
        num_taken = table.count_to_admit(need.hit, need.num_fresh)
        if self._transfers.waits_for_disk(sequence, num_taken, now_s):
            return False
        if self._is_held_back(sequence, need.hit, now_s):
            return False
        if self._transfers.takes_others_share(sequence, num_taken):
            return False
        if not self._has_room(sequence, num_taken, need.num_fresh):
            return False
        self.waiting.pop(sequence)
        self._add_to_table(sequence, need, now_s)
        self._fetch_or_run(sequence)
        return True

    def keep(self, submission: Submission) -> bool:
        """Holds a prompt that has just been written, if it asks. Returns whether all is held."""
        if submission.keep is None:
            return False
        hashes = submission.hashes
        if self._has_tails:
            # A repeat of the prompt runs its last token again, from the window or state before it.
            hashes = hashes[: (len(submission.prompt) - 1) // self._limits.block_size]
        hit = self._table.find(hashes)
        fits = self._kept.add(submission.keep, hit.blocks, may_cut=not self._has_tails)
        return fits and hit.num_blocks == len(hashes)

    def grow(self, only: Sequence | None, may_preempt: bool) -> Ints | None:
        """Gives room for a token to every sequence that can run, or to `only`. Returns the rows.

        It preempts if it must. It returns None if it may not, or a copy is about to free blocks.
        """
        while True:
            rows = self.ready_rows()
            if only is not None:
                rows = rows[rows == only.row]
            elif self.throttled:
                rows = self._without_throttled(rows)
            if self._table.grow(rows):
                return rows
            if self._transfers.num_copying_out or not may_preempt:
                return None
            self.preempt(self._least_urgent())

    def free_blocks(self) -> bool:
        """Preempts a sequence for the others' sake, or lets go of a kept prefix for the only one.

        Returns False if it can do neither, or a copy is about to free blocks.
        """
        if self._transfers.num_copying_out:
            return False
        if len(self.running) <= 1:
            return self._kept.give_way()
        self.preempt(self._least_urgent())
        return True

    def make_way_for_online(self, may_preempt: bool) -> bool:
        """Preempts the batch sequences that would keep online ones out of the next step.

        Returns False if there is such a sequence, and it may not preempt.
        """
        if not self.waiting.has_online:
            return True
        victims = [each for each in self.running.values() if each.priority is Priority.BATCH]
        if not victims:
            return True
        table = self._table
        num_rows, num_blocks = self._online_demand()
        for victim in reversed(victims):
            if num_rows <= table.num_free_rows and table.has_room_for(num_blocks):
                break
            if not may_preempt:
                return False
            self.preempt(victim)
        return True

    def make_way_for_tenants(self, now_s: float, may_preempt: bool) -> bool:
        """Preempts for each tenant that is under its share of rows or blocks, and finds none.

        Returns False if it would have to preempt, and may not.
        """
        if not self.running or not self.waiting.has_online:
            return True
        for head in self.waiting.heads(without=self.tenants if len(self.tenants) == 1 else ()):
            victim = self._in_the_way_of(head.item)
            if victim is None:
                continue
            if not may_preempt:
                return False
            while victim is not None:
                self.preempt(victim)
                victim = self._in_the_way_of(head.item)
            # At once, since the preempted are now at the front of their line.
            self.admit(head.item, now_s)
        return True

    def share_lora_slots(self, now_s: float, may_preempt: bool) -> bool:
        """Queues the blocked sequences again whose adapters can have a LoRA slot.

        Returns False if batch sequences would have to be preempted for that, and may not be.
        """
        while self._lora_slots.are_contested:
            for sequence in reversed(self._lora_slots.unblock(now_s)):
                self.enqueue(sequence, front=True)
            victims = self._lora_slots.in_the_way(self.running)
            if not victims:
                break
            if not may_preempt:
                return False
            for victim in reversed(victims):
                self.preempt(victim)
        return True

    def split(self, leader: Sequence) -> None:
        """Lets a leader's forks run by themselves, now that each has a token of its own."""
        forks = leader.forks
        leader.forks = []
        for fork in forks:
            self._table.relink(fork)
            self._run(fork)
            if not self._table.fork(leader.row, fork.row):
                self.preempt(fork)
        self._table.relink(leader)

    def preempt(self, sequence: Sequence) -> None:
        """Frees a running sequence's blocks for others. It will reuse or recompute them later."""
        self.num_preemptions += 1
        sequence.num_preemptions += 1
        self.send_back(sequence)

    def send_back(self, sequence: Sequence) -> None:
        """Puts a sequence that has a row, and is in no step in flight, at the queue's front."""
        self._table.save(sequence)
        self.remove(sequence)
        sequence.reuse = None
        sequence.has_offloaded = False
        self.enqueue(sequence, front=True)

    def start_over(self, sequence: Sequence) -> None:
        """Sends back a sequence that was admitted on blocks that will never be written."""
        if sequence.reuse is not None:
            sequence.request.reuse = None  # Its next admission counts its hits afresh.
        self.send_back(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence from wherever it is, and frees all that it and its forks hold."""
        self._transfers.disk.cancel_lookup(sequence)
        self._lora_slots.forget(sequence)
        if sequence.state is State.RUNNING:
            self._stop_running(sequence)
            self._transfers.note_served(sequence)
        elif sequence.state is State.WAITING:
            self.waiting.remove(sequence)
        elif sequence.state in (State.FETCHING, State.FOLLOWING):
            self._stop_fetching(sequence)
        sequence.state = State.ENDED
        if sequence.row != NO_ROW:
            for member in (sequence, *sequence.forks):
                self._table.remove(member)

    def _has_tier_for(self, sequence: Sequence) -> bool:
        """Returns whether there is host memory, a disk or a peer to ask for its blocks."""
        return sequence.request.source is not None or self._transfers.keeps_evicted_blocks

    def _note_looked_up(self, sequence: Sequence) -> None:
        if sequence.state is State.WAITING:
            num_held = self._transfers.count_held(sequence, self._look_up(sequence).num_blocks)
            self.waiting.note_held(sequence, num_held)

    def _look_up(self, sequence: Sequence) -> Hit:
        request = sequence.request
        if request.scores is not None:
            if request.is_cacheable:
                hashes = request.submission.hashes
                num_top = request.scores.num_alternatives
                request.num_scored_blocks = self._scores.count(hashes, num_top)
        elif not self._has_tails:
            # With full attention alone, even the block of the last token can be shared.
            return self._table.find(sequence.hashes)
        return self._table.find(self._limits.reusable(sequence))

    def _in_the_way_of(self, sequence: Sequence) -> Sequence | None:
        """Returns another tenant's sequence that has to give its room to this waiting one."""
        table = self._table
        if sequence.priority is not Priority.ONLINE or not self._lora_slots.has_room(sequence):
            return None
        if sequence.num_rows > table.num_free_rows:
            return find_excess(self.tenants, sequence, sequence.num_rows, self._count_rows)
        if self._transfers.num_copying_out or self.fits(sequence):
            return None
        return find_excess(self.tenants, sequence, len(sequence.tokens), self._count_tokens)

    def _count_rows(self, holding: TenantHolding) -> int:
        return sum(sequence.num_rows for sequence in holding.sequences)

    def _count_tokens(self, holding: TenantHolding) -> int:
        return int(self._table.num_tokens[holding.rows()].sum())

    def _least_urgent(self) -> Sequence:
        """Returns the sequence to preempt when blocks run out.

        It has the lowest priority, belongs to the tenant that holds the most for its weight, and
        came last.
        """
        loads = {
            tenant: self._count_tokens(holding) / holding.weight
            for tenant, holding in self.tenants.items()
        }

        def key(sequence: Sequence) -> tuple[Priority, float, int]:
            return sequence.priority, loads[sequence.tenant], self.waiting.value_of(sequence)

        return max(reversed(self.running.values()), key=key)

    def _give_up_kept_blocks(self, need: Need) -> None:
        """Makes room for a sequence on an idle worker, where no other will ever make it."""
        while not self._table.has_room_for(self._table.count_to_admit(need.hit, need.num_fresh)):
            if not self._kept.give_way():
                return

    def _add_to_table(self, sequence: Sequence, need: Need, now_s: float) -> None:
        """References the hit, records what the request reused, and gives the sequence a row."""
        pool = self._pool
        request = sequence.request
        hit = need.hit
        is_first_admission = request.reuse is None
        # Idle work is no sign that a session has come back, so eviction learns nothing from it.
        is_return = is_first_admission and sequence.priority is not Priority.IDLE
        for blocks in hit.by_group:
            pool.touch(blocks, reuse=is_return)
        if request.scores is not None:
            self._scores.read(sequence.hashes[: request.num_scored_blocks], request.scores)
        num_seen = hit.num_blocks + pool.count_evicted(sequence.hashes[hit.num_blocks :])
        resume_points: set[int] = set()
        if self._has_tails:
            resume_points = self._resume_points(sequence, max(num_seen, hit.num_matched))
        if is_first_admission:
            num_reused = min(hit.num_blocks * self._limits.block_size, len(sequence.tokens) - 1)
            request.reuse = sequence.reuse = Reuse(num_reused, num_seen, hit.num_matched)
            request.queued_s = now_s - request.arrived_s
        if is_return and request.hint.num_blocks_seen > hit.num_blocks:
            pool.note_seen(sequence.hashes[hit.num_blocks : request.hint.num_blocks_seen])
        self._table.add(sequence, hit, need.num_fresh, resume_points)
        sequence.resume_points = frozenset(resume_points)

    def _resume_points(self, sequence: Sequence, num_blocks_seen: int) -> set[int]:
        """Returns the lengths, in blocks, that later prompts will likely continue from.

        Those are where its prompt ends, and where it parts from earlier prompts and waiting ones.
        """
        hint = sequence.request.hint
        block_size = self._limits.block_size
        points = prompt_ends(len(sequence.request.submission.prompt), block_size)
        points.add((len(sequence.tokens) - 1) // block_size)
        points.add(max(num_blocks_seen, hint.num_blocks_seen, hint.num_blocks_matched))
        points.add(self.waiting.count_shared(sequence))
        if sequence.request.scores is not None:  # Those that score resume one block earlier.
            points.add(sequence.request.num_scored_blocks)
            points |= {point - 1 for point in points}
        return {point for point in points if 0 < point <= len(sequence.hashes)}

    def _without_throttled(self, rows: Ints) -> Ints:
        """Leaves out the rows of throttled requests, unless nothing else would run."""
        may_run = [self.running[row].request not in self.throttled for row in rows]
        others = rows[np.array(may_run, bool)]
        return others if len(others) else rows

    def _is_held_back(self, sequence: Sequence, hit: Hit, now_s: float) -> bool:
        """Returns whether a new prompt should wait, so as not to evict blocks that are due back."""
        request = sequence.request
        if not self.running or not self.prefill_tokens_per_s or request.reuse is not None:
            return False
        if self._transfers.keeps_evicted_blocks:
            return False
        if sequence.priority is Priority.BATCH and self.waiting.has_online:
            return False  # It has the turn of an online sequence, which would wait with it.
        num_held = max(hit.num_blocks, request.num_blocks_at_peer)
        num_new = self._limits.blocks_for(len(sequence.tokens)) - num_held
        block_s = self._limits.block_size / self.prefill_tokens_per_s
        return should_hold_back(self._pool, num_held, num_new, block_s, now_s - request.arrived_s)

    def _has_room(self, sequence: Sequence, num_blocks: int, num_fresh: int) -> bool:
        """Returns whether it can take so many blocks now, and evict none that the host should get.

        The first time that they fit, it orders an offload of what it would evict, and waits for it.
        """
        if not self._table.has_room_for(num_blocks):
            return False
        if not sequence.has_offloaded and self._transfers.keeps_evicted_blocks:
            horizon = num_blocks + self._table.count_to_prefill(num_fresh)
            sequence.has_offloaded = self._transfers.begin_offload(horizon, sequence)
        return not (sequence.has_offloaded and self._transfers.num_copying_out)

    def _online_demand(self) -> tuple[int, int]:
        """Returns the rows and the blocks of the online sequences that one step could admit."""
        num_rows = 0
        num_blocks = 0
        budget = self._limits.max_num_batched_tokens
        for sequence, num_tokens in self.waiting.online():
            need = self.find_need(sequence)
            # Earlier ones in the queue may compute the rest of its blocks.
            num_fresh = min(need.num_fresh, self._limits.blocks_for(num_tokens) + 1)
            num_rows += sequence.num_rows
            num_blocks += self._table.count_to_admit(need.hit, num_fresh)
            budget -= num_tokens
            if budget <= 0 or num_rows >= self._limits.max_num_seqs:
                break
        return num_rows, num_blocks

    def _run(self, sequence: Sequence) -> None:
        sequence.state = State.RUNNING
        self.running[sequence.row] = sequence
        holding = self.tenants.get(sequence.tenant)
        if holding is None:
            holding = self.tenants[sequence.tenant] = TenantHolding(sequence.weight)
        holding.weight = sequence.weight  # A reload may have changed it.
        holding.sequences[sequence] = None

    def _stop_running(self, sequence: Sequence) -> None:
        del self.running[sequence.row]
        sequences = self.tenants[sequence.tenant].sequences
        del sequences[sequence]
        if not sequences:
            del self.tenants[sequence.tenant]

    def _fetch_or_run(self, sequence: Sequence) -> None:
        if not (self._has_tier_for(sequence) and self._transfers.begin_fetch(sequence)):
            self._run(sequence)

    def _go_on_after_fetch(self, sequence: Sequence) -> None:
        self._stop_fetching(sequence)
        self._fetch_or_run(sequence)

    def _stop_fetching(self, sequence: Sequence) -> None:
        for follower in reversed(self._transfers.stop_waiting(sequence)):
            self.enqueue(follower, front=True)

"""The arrays that hold admitted sequences, and the blocks that each of them references."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warmfleet.cache.hashing import hash_next_blocks
from warmfleet.cache.outlooks import END_TURN, TOOL_USE, UNFINISHED
from warmfleet.cache.pool import BlockPool
from warmfleet.cache.prefixes import closing_hashes, longest_prefix
from warmfleet.core.arrays import BlockIds, Hashes, Ints, Tokens
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.kernels import NO_LOGPROBS, NO_SLOT, ROW
from warmfleet.workers.scheduler.lanes import NO_BLOCKS, LaneHolder, States, Windows
from warmfleet.workers.scheduler.lora_slots import AdapterSlots
from warmfleet.workers.scheduler.requests import Limits, Sequence, extend_hashes


class Hit(NamedTuple):
    """The longest cached prefix that every group of layers can go on from."""

    num_blocks: int = 0
    blocks: BlockIds = NO_BLOCKS  # of full attention
    lanes: BlockIds = NO_BLOCKS
    num_matched: int = 0  # if longer: blocks that lack only their state or window


class Slots:
    """A slot and its blocks outlive their sequence for as long as a launched step holds them."""

    def __init__(self, limits: Limits, pool: BlockPool) -> None:
        count, width = limits.max_num_seqs, limits.blocks_for(limits.max_len) + 1
        self._limits = limits
        self._pool = pool
        self.rows = np.zeros(count, ROW)
        # Pages that no sequence reaches are never touched, so a long context costs no memory.
        self.tokens = np.zeros((count, limits.max_len), np.int32)
        self.tables = np.zeros((count, width), np.int32)
        self.chains = np.zeros((count, width, 2), np.uint64)  # the root, then each block's hash
        self.num_tokens = self.rows["num_tokens"]
        self.num_computed = self.rows["num_computed"]
        self.num_scheduled = self.rows["num_scheduled"]
        self.num_unseen = self.rows["num_unseen"]
        self._num_drafts = self.rows["num_drafts"]
        self.num_blocks = self.rows["num_blocks"]
        self.num_sealed = self.rows["num_sealed"]
        self.publishes = self.rows["publishes"]
        self._is_over, self._num_holds = self.rows["is_over"], self.rows["num_holds"]
        self.occupants: dict[int, Sequence] = {}
        self.adapters = AdapterSlots(limits.num_adapter_slots, count)
        self._vacant = list(reversed(range(count)))
        self._endings: dict[int, int] = {}  # by slot, from a stop until its blocks are freed
        self._has_full = limits.groups.has_full  # If not, `tables` stays all zeros.
        self.lanes: LaneHolder | None = None
        if limits.groups.num_lanes:
            kind = Windows if limits.groups.window else States
            self.lanes = kind(limits, pool, self.rows, self.chains)
        # For the next step to make, by slot: [2, copies], from blocks that are referenced.
        self.copies: dict[int, BlockIds] = {}
        self.sampled: Ints = np.empty(0, np.int32)  # the newest step's `sampled_slots`
        self.on_seat: Callable[[Sequence], None] = lambda _: None
        self.on_release: Callable[[Sequence], None] = lambda _: None

    @property
    def num_vacant(self) -> int:
        return len(self._vacant)

    def blocks_of(self, slot: int) -> BlockIds:
        """Of full attention."""
        return self.tables[slot, : self.num_blocks[slot] * self._has_full]

    def sealed(self, slot: int) -> BlockIds:
        blocks = self.blocks_of(slot)[: self.num_sealed[slot]]
        return np.append(blocks, self.lanes.sealed(slot)) if self.lanes else blocks

    def find(self, hashes: Hashes) -> Hit:
        pool, groups, block_size = self._pool, self._limits.groups, self._limits.block_size
        if not self.lanes:
            return Hit(len(blocks := pool.lookup(hashes)), blocks)
        count, num_matched = longest_prefix(groups, block_size, hashes, lambda h: pool.find(h) >= 0)
        lanes = pool.find(closing_hashes(groups, block_size, hashes[:count]))
        return Hit(count, pool.find(hashes[: count * self._has_full]), lanes, num_matched)

    def allocate(self, count: int) -> BlockIds:
        """Of full attention."""
        return self._pool.allocate(count) if self._has_full else np.zeros(count, np.int32)

    def seat(self, leader: Sequence, hit: Hit, num_fresh: int, marks: set[int]) -> None:
        """Gives slots to a sequence and its forks. It takes over the references of `hit`."""
        num_blocks = hit.num_blocks + num_fresh
        num_computed = min(hit.num_blocks * self._limits.block_size, len(leader.tokens) - 1)
        next_fork = NO_SLOT
        for fork in reversed(leader.forks):
            next_fork = self._write(fork, False, next_fork, (0, 0, 0))
        slot = self._write(leader, True, next_fork, (num_blocks, hit.num_blocks, num_computed))
        self.tables[slot, : len(hit.blocks)] = hit.blocks
        self.tables[slot, hit.num_blocks : num_blocks] = self.allocate(num_fresh)
        if self.lanes:
            self.lanes.seat(slot, hit.lanes, marks)

    def skip_to(self, slot: int, hit: Hit) -> None:
        """Moves a slot that has not run yet past a longer prefix than it was seated with."""
        own, shared = self.blocks_of(slot), hit.blocks[self.num_sealed[slot] :]
        own = own[self.num_sealed[slot] : hit.num_blocks]
        self._pool.touch(np.append(shared, hit.lanes), reuse=False)
        self._pool.free(own)
        own[:] = shared
        marks = self.lanes.vacate(slot) if self.lanes else set()
        self.num_sealed[slot] = hit.num_blocks
        self.num_computed[slot] = hit.num_blocks * self._limits.block_size
        if self.lanes:
            self.lanes.seat(slot, hit.lanes, marks)

    def relink(self, leader: Sequence) -> None:
        """Brings a seated leader's rows up to date after it lost a fork."""
        self.rows["choice"][leader.slot] = leader.choice
        slots = [leader.slot, *(fork.slot for fork in leader.forks), NO_SLOT]
        for slot, next_fork in itertools.pairwise(slots):
            self.rows["next_fork"][slot] = next_fork

    def trade_tokens(self, leader: Sequence, fork: Sequence) -> None:
        """Gives each the first token that a launched step samples for the other, if one does."""
        if leader.slot != NO_SLOT and self.num_unseen[leader.slot]:
            pair, sampled_rows = [leader.slot, fork.slot], self.rows["sampled_row"]
            sampled_rows[pair] = sampled_rows[pair[::-1]]
            self.sampled[sampled_rows[pair]] = pair

    def branch(self, leader: int, fork: int) -> bool:
        """Shares the leader's prompt with a fork. False if no block is left for its open end."""
        num_computed = int(self.num_computed[leader])
        num_full, rest = divmod(num_computed, self._limits.block_size)
        num_lanes = self.lanes.count_to_branch(leader) if self.lanes else 0
        if bool(rest and self._has_full) + num_lanes > self._pool.num_available:
            return False
        self.num_blocks[fork], self.num_sealed[fork] = num_full + bool(rest), num_full
        self.num_computed[fork] = num_computed
        table = self.blocks_of(fork)
        table[:] = self.tables[leader, : len(table)]
        self._pool.touch(table, reuse=False)
        open_ends = table[num_full:], self.lanes.branch(leader, fork) if self.lanes else NO_BLOCKS
        if len(shared := np.concatenate(open_ends)):
            for blocks in filter(len, open_ends):
                blocks[:] = self._pool.allocate(len(blocks))
            self.copies[fork] = np.stack([shared, np.concatenate(open_ends)])
        return True

    def add_draft(self, slot: int, draft: Tokens) -> None:
        """To the token that it is scheduled with."""
        self.tokens[slot, self.num_tokens[slot] :][: len(draft)] = draft
        self.num_scheduled[slot], self._num_drafts[slot] = 1 + len(draft), len(draft)

    def save(self, sequence: Sequence) -> None:
        """Moves a sequence's tokens and hashes out of its slot."""
        slot, block_size = sequence.slot, self._limits.block_size
        sequence.tokens = self.tokens[slot, : self.num_tokens[slot]].copy()
        hashes = self.chains[slot, 1 : 1 + self.rows["num_hashed"][slot]].copy()
        sequence.hashes = extend_hashes(sequence.request, hashes, sequence.tokens, block_size)

    def note_stop(self, sequence: Sequence) -> None:
        """A sequence has ended its turn. Eviction will be told whether it called a tool."""
        slot, submission = sequence.slot, sequence.request.submission
        answer = self.tokens[slot, len(submission.prompt) : self.num_tokens[slot]]
        has_called = any(token_id in answer for token_id in submission.call_token_ids)
        self._endings[slot] = TOOL_USE if has_called else END_TURN

    def release(self, sequence: Sequence) -> None:
        self.on_release(sequence)
        slot, sequence.slot = sequence.slot, NO_SLOT
        del self.occupants[slot]
        self._is_over[slot], self.publishes[slot] = True, False
        if not self._num_holds[slot]:
            self._vacate(slot)

    def hold(self, slots: Ints) -> None:
        kernels.change_holds(self.rows, slots, 1)

    def let_go(self, slots: Ints) -> None:
        for slot in kernels.change_holds(self.rows, slots, -1).tolist():
            self._vacate(slot)

    def publish_answers(self, slots: Ints) -> None:
        """Hashes the block that each has just filled with tokens of its answer."""
        slots = slots[self.publishes[slots]]
        if len(slots):
            parents, blocks = kernels.gather_unhashed(
                self.rows, self.tokens, self.chains, slots, self._limits.block_size
            )
            hashes = hash_next_blocks(parents, blocks)
            block_ids = kernels.append_hashes(self.rows, self.tables, self.chains, slots, hashes)
            if self._has_full:
                self._pool.register(block_ids, hashes, written=True)
            if self.lanes:
                self.lanes.publish_answers(slots, hashes)

    def _vacate(self, slot: int) -> None:
        if self.lanes:
            self.lanes.vacate(slot)
        self._pool.free(self.blocks_of(slot), ending=self._endings.pop(slot, UNFINISHED))
        if (copy := self.copies.pop(slot, None)) is not None:
            self._pool.free(copy[0])
        self.adapters.vacate(slot)
        self._vacant.append(slot)

    def _write(
        self, sequence: Sequence, leads: bool, next_fork: int, progress: tuple[int, int, int]
    ) -> int:
        """`progress` is the counts of blocks, sealed blocks and computed tokens."""
        slot = sequence.slot = self._vacant.pop()
        self.occupants[slot] = sequence
        submission, vocab_size = sequence.request.submission, self._limits.vocab_size
        sampling = submission.sampling
        self.rows[slot] = (
            submission.key,
            sampling.seed,
            sequence.choice,
            sampling.temperature,
            min(sampling.top_k, vocab_size),
            sampling.top_p,
            sampling.min_p,
            NO_LOGPROBS if sampling.logprobs is None else min(sampling.logprobs, vocab_size),
            len(submission.prompt),
            len(sequence.tokens),
            sequence.max_len,
            len(sequence.hashes),
            sequence.request.is_cacheable,
            sequence.edits is not None or sequence.constraint is not None,
            leads,
            next_fork,
            *progress,
            *(0,) * 7,
        )
        self.tokens[slot, : len(sequence.tokens)] = sequence.tokens
        if sequence.request.is_cacheable:
            self.chains[slot, 0] = np.frombuffer(submission.root, "<u8")
            self.chains[slot, 1 : 1 + len(sequence.hashes)] = sequence.hashes
        self.adapters.seat(sequence)
        self.on_seat(sequence)
        return slot

"""Drives the pool beside a plain model of it, through any order of operations."""

from dataclasses import dataclass

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from support.pools import keys, prefix
from warmfleet.cache.events import DEVICE_REMOVED, DEVICE_STORED
from warmfleet.cache.pool import BlockPool
from warmfleet.cache.reuse_hints import AWAITED, LENT, NUM_ENDINGS, UNWANTED

NUM_BLOCKS = 10
CHAINS = [prefix(name, 5) for name in range(4)]
chains = st.sampled_from(CHAINS)


@dataclass
class Block:
    refs: int = 0
    pins: int = 0
    key: tuple | None = None
    is_written: bool = False

    @property
    def is_idle(self):
        return not (self.refs or self.pins)

    def forget(self):
        self.key, self.is_written = None, False


class PoolMachine(RuleBasedStateMachine):
    @initialize(eviction=st.sampled_from(["lru", "adaptive"]))
    def start(self, eviction):
        self.pool = BlockPool(NUM_BLOCKS, eviction)
        self.now_s = 0.0
        self.blocks = [Block() for _ in range(NUM_BLOCKS)]
        self.sequences, self.pinned, self.replayed = [], [], set()

    def of(self, block_ids):
        return [self.blocks[block_id] for block_id in block_ids]

    def written_keys(self):
        return {block.key for block in self.blocks if block.is_written}

    def take(self, count):
        free = {i for i, block in enumerate(self.blocks) if block.is_idle and block.key is None}
        block_ids = self.pool.allocate(count)
        assert len(free & set(block_ids.tolist())) == min(count, len(free)), "evicted needlessly"
        for block in self.of(block_ids):
            assert block.is_idle, "handed out twice"
            block.forget()
            block.refs = 1
        return block_ids

    @rule(chain=chains, length=st.integers(1, 5), shares=st.booleans(), written=st.booleans())
    def admit(self, chain, length, shares, written):
        """A sequence that shares nothing makes duplicates."""
        found = self.pool.lookup(chain[: length * shares])
        num_idle = sum(block.is_idle for block in self.of(found))
        assert self.pool.count_idle(found) == num_idle
        if length - len(found) + num_idle > self.pool.num_available:
            return
        self.pool.touch(found)
        for block in self.of(found):
            block.refs += 1
        new, hashes = self.take(length - len(found)), chain[len(found) : length]
        self.pool.register(new, hashes, written)
        for block, key in zip(self.of(new), keys(hashes), strict=True):
            block.key, block.is_written = key, written
        self.sequences.append(np.concatenate([found, new]))

    @rule(count=st.integers(0, NUM_BLOCKS))
    def take_blank_blocks(self, count):
        self.sequences.append(self.take(min(count, self.pool.num_available)))

    @rule(number=st.integers(0, 9), succeeds=st.booleans())
    def end_step(self, number, succeeds):
        if not self.sequences:
            return
        block_ids = self.sequences[number % len(self.sequences)]
        (self.pool.mark_written if succeeds else self.pool.withdraw)(block_ids)
        for block in self.of(block_ids):
            if succeeds:
                block.is_written = block.key is not None
            elif not block.is_written:
                block.forget()

    @rule(gap_s=st.sampled_from([0.3, 5, 1e4]))
    def wait(self, gap_s):
        self.now_s += gap_s
        self.pool.set_time(self.now_s)

    @rule(chain=chains)
    def note_seen(self, chain):
        self.pool.note_seen(chain)

    @rule(chain=chains, reuse_hint=st.sampled_from([AWAITED, LENT]))
    def hint_reuse(self, chain, reuse_hint):
        self.pool.hint_reuse(self.pool.lookup(chain), reuse_hint)

    @rule(number=st.integers(0, 9), ending=st.integers(UNWANTED, NUM_ENDINGS - 1))
    def finish(self, number, ending):
        if not self.sequences:
            return
        block_ids = self.sequences.pop(number % len(self.sequences))
        self.pool.free(block_ids, ending == UNWANTED, ending)
        for block in self.of(block_ids):
            block.refs -= 1
            copies = sum(other.is_written and other.key == block.key for other in self.blocks)
            if not block.refs and (not block.is_written or copies > 1):
                block.forget()

    @rule(chain=chains)
    def pin(self, chain):
        self.pinned.append(self.pool.lookup(chain))
        self.pool.pin(self.pinned[-1])
        for block in self.of(self.pinned[-1]):
            block.pins += 1

    @rule()
    def unpin(self):
        if self.pinned:
            self.pool.unpin(block_ids := self.pinned.pop(0))
            for block in self.of(block_ids):
                block.pins -= 1

    @rule(really=st.integers(0, 3))
    def reset(self, really):
        if really == 3:
            self.pool.reset()
            for block in self.blocks:
                block.forget()

    @invariant()
    def no_block_is_lost(self):
        self.pool.check_invariants()
        idle = [block for block in self.blocks if block.is_idle]
        assert self.pool.num_available == len(idle)
        assert self.pool.num_cached == sum(block.is_written for block in idle)

    @invariant()
    def lookups_find_what_is_held_and_nothing_else(self):
        held, written = {block.key for block in self.blocks}, self.written_keys()
        for chain in CHAINS:
            is_held = [key in held for key in keys(chain)]
            assert (self.pool.find(chain) >= 0).tolist() == is_held
            found = self.of(self.pool.lookup(chain))
            assert [block.key for block in found] == keys(chain)[: [*is_held, False].index(False)]
            assert all(block.is_written == (block.key in written) for block in found)

    @invariant()
    def the_events_replay_to_the_written_hashes(self):
        events = self.pool.drain_events()
        for key, kind in zip(keys(events.hashes), events.kinds, strict=True):
            assert kind == (DEVICE_REMOVED if key in self.replayed else DEVICE_STORED)
            self.replayed ^= {key}
        assert self.replayed == self.written_keys()
        assert sorted(keys(self.pool.snapshot().hashes)) == sorted(self.replayed)


TestPool = PoolMachine.TestCase
TestPool.settings = settings(max_examples=150, stateful_step_count=60)

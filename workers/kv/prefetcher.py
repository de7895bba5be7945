"""Brings conversations up from host memory or the disk, ahead of their next turn."""

import itertools
import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from warmfleet.cache.layout import EPOCH_S
from warmfleet.cache.pool import NO_BLOCKS, BlockPool
from warmfleet.cache.prefixes import closing_hashes
from warmfleet.core.arrays import BlockIds, Hashes, Ints
from warmfleet.core.ownership import ForgetOrder
from warmfleet.workers.kv.conversations import Conversations, ExpectedTurn
from warmfleet.workers.kv.leases import count_leading
from warmfleet.workers.scheduler.requests import Limits
from warmfleet.workers.scheduler.tiers import Copier, CopyOutcome, DiskSource, Order
from warmfleet.workers.scheduler.transfers import Prefix

SLICE_BYTES = 256 * 2**20
SLICES_PER_POOL = 32
MIN_GAIN = 1.5  # times the worth of what it evicts, so that two never keep trading places
DUE_WITHIN_S = 300.0  # One that is expected back later than this is not worth a copy.
MAX_TRIES = 3  # for one absence of a conversation

_MAX_CANDIDATES = 8  # that one review looks into


@dataclass(eq=False)
class Prefetch(Order):
    """A copy of some of a conversation's evicted blocks, from host memory or else from the disk."""

    hashes: Hashes
    block_ids: BlockIds
    host_blocks: Ints  # pinned; empty if the disk is read
    source: DiskSource
    on_end: Callable[["Prefetch", int], None]  # is told how many leading blocks arrived

    def begin(self, copier: Copier) -> Future[Any]:
        if len(self.host_blocks):
            return copier.restore(self.host_blocks, self.block_ids)
        return copier.load(self.source, self.hashes, self.block_ids)

    def end(self, outcome: CopyOutcome) -> None:
        num_arrived = 0
        if outcome.succeeded:
            num_arrived = len(self.host_blocks) or outcome.value
        self.on_end(self, num_arrived)

    def held_blocks(self) -> BlockIds:
        return self.block_ids

    def held_host_blocks(self) -> Ints:
        return self.host_blocks


class Prefetcher:
    """Decides which evicted conversation to bring back to the device. It does no I/O.

    Eviction goes on learning about the hashes that it has evicted, so it knows what each would be
    worth by now. A conversation is *due* when that is clearly more than the worth of the blocks
    that it would displace. Say that a long prompt has pushed out an agent that waits for a tool.
    Once that prompt has been answered its blocks are worth less, and the agent's come back.

    It copies one small slice at a time, so a request that arrives meanwhile finds nearly the whole
    pool available, and no more is copied until there is spare time again.
    """

    def __init__(
        self,
        limits: Limits,
        block_bytes: int,
        pool: BlockPool,
        host: BlockPool | None,
        has_disk: bool,
        begin_offload: Callable[[int, int], bool],
    ) -> None:
        """`begin_offload(count, label)` saves what an allocation would evict, if there is any."""
        self._limits = limits
        self._pool = pool
        self._host = host
        self._has_disk = has_disk
        self._begin_offload = begin_offload
        self._slice_blocks = max(
            1, min(SLICE_BYTES // block_bytes, pool.num_blocks // SLICES_PER_POOL)
        )
        self._conversations = Conversations()
        self._due: ExpectedTurn | None = None  # that is being brought up
        self._last_step_s = 0.0
        self._reviewed_s = -math.inf
        self._next_review_s = math.inf
        self.num_prefetched_blocks = 0

    @property
    def next_deadline_s(self) -> float:
        """When `plan` may have something to do, or infinity."""
        return self._next_review_s if self._due is None else -math.inf

    def add(self, prefix: Prefix) -> None:
        """Notes a prefix that a sequence has left, which takes the place of its earlier turns."""
        self._conversations.add(prefix, self._list_blocks(prefix.hashes))

    def note_step(self, now_s: float) -> None:
        """Notes that the model is running, so that blocks may have been evicted or freed."""
        self._last_step_s = now_s
        self._next_review_s = min(self._next_review_s, max(now_s, self._reviewed_s + EPOCH_S))

    def forget(self, order: ForgetOrder) -> None:
        """Drops the conversations of an order's owners."""
        self._conversations.forget(order)
        self._due = None

    def plan(self, now_s: float) -> Prefetch | None:
        """Returns the next copy to begin, if one is due.

        Call it only when there is spare time, and no other copy is under way.
        """
        if self._due is None and now_s >= self._next_review_s:
            self._review(now_s)
        if self._due is None:
            return None
        return self._next_slice(self._due)

    def _review(self, now_s: float) -> None:
        """Looks for the evicted conversation that is worth most, and is due."""
        self._reviewed_s = now_s
        probes = self._conversations.probes
        worths = self._pool.worths_of_evicted(probes.reshape(-1, 2)).reshape(len(probes), -1).max(1)
        indices = np.flatnonzero(worths)
        evicted = (self._conversations[index] for index in indices[np.argsort(-worths[indices])])
        hopeful = (each for each in evicted if each.num_tries < MAX_TRIES)
        candidates = list(itertools.islice(hopeful, _MAX_CANDIDATES))
        # Worths change ever more slowly with age, so a quiet worker wakes ever less often.
        wait_s = max(EPOCH_S, (now_s - self._last_step_s) / 8)
        self._next_review_s = now_s + wait_s if candidates else math.inf
        for conversation in candidates:
            if len(self._list_due_blocks(conversation)):
                conversation.num_tries += 1
                self._due = conversation
                return

    def _list_blocks(self, prefix: Hashes) -> Hashes:
        """Names all blocks that it takes to go on from a prefix. The last is evicted first."""
        groups = self._limits.groups
        closing = closing_hashes(groups, self._limits.block_size, prefix)
        return np.concatenate([prefix, closing]) if groups.has_full else closing

    def _list_due_blocks(self, conversation: ExpectedTurn) -> Hashes:
        """Returns the next slice of what the device lacks of it, as far as that is worth a copy."""
        pool = self._pool
        hashes = self._list_blocks(conversation.prefix.hashes)
        missing = hashes[pool.find(hashes) < 0][: self._slice_blocks]
        if not self._has_disk:
            missing = missing[: count_leading(self._find_on_host(missing) >= 0)]
        # Later turns' blocks have been reused less often, and may be worth less than earlier ones.
        worths = pool.worths_of_evicted(missing)
        count = count_leading(worths >= worths[:1])
        if not count:
            conversation.num_tries = MAX_TRIES  # Its next block is in no tier any more.
            return missing[:0]
        worth = float(worths[0])  # in hits for each epoch
        if worth < EPOCH_S / DUE_WITHIN_S:
            return missing[:0]
        num_cheap = min(pool.count_worth_less(worth / MIN_GAIN), pool.num_available)
        room = num_cheap - pool.count_protected(conversation.prefix.owner.tenant)
        if pool.num_running:  # Running sequences must be able to grow meanwhile.
            num_to_grow = self._limits.max_num_seqs * (1 + self._limits.groups.tail_width)
            room = min(room, pool.num_available - num_to_grow)
        return missing[:count] if count <= room else missing[:0]

    def _next_slice(self, conversation: ExpectedTurn) -> Prefetch | None:
        prefix = conversation.prefix
        hashes = self._list_due_blocks(conversation)
        if not len(hashes):
            self._due = None
            self._next_review_s = -math.inf  # Another may be due too.
            return None
        label = self._pool.owners.label_of(prefix.owner)
        if self._begin_offload(len(hashes), label):
            return None

        # The slice ends where its blocks stop being in one tier.
        host_blocks = self._find_on_host(hashes)
        is_on_host = host_blocks >= 0
        count = count_leading(is_on_host == is_on_host[0])
        host_blocks = host_blocks[:count] if is_on_host[0] else NO_BLOCKS
        if self._host is not None:
            self._host.pin(host_blocks)
        return Prefetch(
            hashes=hashes[:count],
            block_ids=self._pool.allocate(count, label),
            host_blocks=host_blocks,
            source=DiskSource(prefix.hashes, len(self._pool.lookup(prefix.hashes))),
            on_end=self._end_slice,
        )

    def _end_slice(self, prefetch: Prefetch, num_arrived: int) -> None:
        if self._host is not None:
            self._host.unpin(prefetch.host_blocks)
        arrived = prefetch.block_ids[:num_arrived]
        num_kept = self._pool.cache_prefetched(arrived, prefetch.hashes[:num_arrived])
        self._pool.free(prefetch.block_ids[num_arrived:])
        self.num_prefetched_blocks += num_kept
        if num_kept < len(prefetch.hashes) and self._due is not None:
            self._due.num_tries = MAX_TRIES
            self._due = None

    def _find_on_host(self, hashes: Hashes) -> Ints:
        if self._host is None:
            return np.full(len(hashes), -1, np.int32)
        return self._host.find_written(hashes)

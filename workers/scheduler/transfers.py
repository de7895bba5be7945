"""Decides which blocks are copied in from the tiers beyond the device, and which go out."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warmfleet.cache.host_tier import HostTier, Offload
from warmfleet.cache.pool import NO_BLOCKS, BlockPool
from warmfleet.cache.prefixes import GENERATION_PROMPT_TOKENS, closing_hashes
from warmfleet.core.arrays import Hashes
from warmfleet.core.ownership import NO_KEY_OWNER, ForgetOrder, Owner
from warmfleet.core.rate import Rate
from warmfleet.wire.placement import PullSource
from warmfleet.workers.scheduler.batch_table import BatchTable
from warmfleet.workers.scheduler.requests import Limits, Sequence, State
from warmfleet.workers.scheduler.tiers import (
    DiskTier,
    Fetch,
    HostMemoryTier,
    Offer,
    OffloadOrder,
    Order,
    PeerTier,
    Tier,
)

_MAX_SERVED = 2**15  # prefixes of one step


class Prefix(NamedTuple):
    """The written blocks of a sequence, which may go to the disk or be handed over to a peer."""

    hashes: Hashes
    ends: frozenset[int] = frozenset()  # lengths, in blocks, whose window or state is worth keeping
    is_proven: bool = False  # it reused an earlier prefix, or its client asked to have it kept
    owner: Owner = NO_KEY_OWNER
    arrived_s: float = 0.0  # when its request did, by the engine's clock
    num_stable_blocks: int = 0  # of its prompt, that the conversation's next prompt will have too


class TransferPlanner:
    """Orders copies between the device and the tiers, and takes in how each one ended.

    An admitted sequence *fetches* from each tier that has more of its prompt, and computes the
    rest. A waiting sequence that needs the same blocks *follows* that fetch, so they come once.
    """

    def __init__(
        self,
        limits: Limits,
        pool: BlockPool,
        host: HostTier | None,
        table: BatchTable,
        prefill_rate: Rate,
    ) -> None:
        self._limits = limits
        self._pool = pool
        self._host = host
        self._table = table
        self.peer = PeerTier()
        self.disk = DiskTier(limits, prefill_rate, lambda sequence: self.on_looked_up(sequence))
        # Of tiers that cost the same, or that are not measured yet, the earlier is asked first.
        self._tiers: list[Tier] = [self.peer, self.disk]
        if host is not None:
            self._tiers.insert(0, HostMemoryTier(limits, pool, host))
        self.orders: list[Order] = []  # for the engine to take
        self.served: deque[Prefix] = deque(maxlen=_MAX_SERVED)  # likewise
        self.num_copying_out = 0  # copies whose end makes pinned blocks available again
        self.on_fetched: Callable[[Sequence], None] = lambda _: None  # its own fetch has ended
        self.on_looked_up: Callable[[Sequence], None] = lambda _: None  # the disk has answered
        self._by_first_hash: dict[bytes, Fetch] = {}
        self._awaited: dict[Sequence, Fetch] = {}  # by its owner, and by each follower
        self._adoptions: set[Fetch] = set()
        # Offloads keep ahead of what two full steps can evict. More would only fill the host with
        # blocks that the device still has.
        per_step = limits.blocks_for(limits.max_num_batched_tokens) + limits.max_num_seqs
        per_step *= 1 + limits.groups.tail_width
        self._horizon = max(1, min(2 * per_step, limits.num_blocks // 4))

    @property
    def keeps_evicted_blocks(self) -> bool:
        """Whether what the device evicts can be found again in host memory or on the disk."""
        return self._host is not None or self.disk.is_usable

    def take_orders(self) -> list[Order]:
        """Returns the orders since the last call, with an offload if none is under way."""
        if not self.num_copying_out:
            self.begin_offload(self._horizon)
        orders = self.orders
        self.orders = []
        return orders

    def begin_lookup(self, now_s: float) -> None:
        """Orders a lookup on the disk for the sequences that have begun to wait."""
        lookup = self.disk.next_lookup(now_s)
        if lookup is not None:
            self.orders.append(lookup)

    def count_held(self, sequence: Sequence, num_on_device: int) -> int:
        """Returns how many leading blocks a sequence need not compute, as far as is known."""
        if num_on_device >= len(self._limits.reusable(sequence)):
            return num_on_device
        counts = (tier.count_held(sequence, num_on_device) for tier in self._tiers)
        return max(num_on_device, *counts)

    def takes_others_share(self, sequence: Sequence, num_blocks_taken: int) -> bool:
        """Returns whether an admission should wait, so as to spare other tenants' cached blocks.

        Running blocks cannot be evicted, so without this a tenant could take the whole pool by
        running enough prompts at once. It waits only for its own tenant's sequences of the same or
        a higher priority, so each tenant can always run one.
        """
        tenant = sequence.request.submission.owner.tenant
        num_protected = self._pool.count_protected(tenant)
        if not num_protected or num_blocks_taken <= self._pool.num_available - num_protected:
            return False
        return any(
            each.request.submission.owner.tenant == tenant and each.priority <= sequence.priority
            for each in self._table.sequences.values()
        )

    def waits_for_disk(self, sequence: Sequence, num_blocks_taken: int, now_s: float) -> bool:
        """Returns whether an admission that takes so many blocks should wait for the disk."""
        if not self.disk.is_usable:
            return False
        # Only an idle worker waits for blocks to be saved.
        is_busy = bool(self._table.sequences)
        num_left = math.inf if is_busy else self._pool.num_available - num_blocks_taken
        return self.disk.holds_up(sequence, num_left, now_s)

    def note_served(self, sequence: Sequence) -> None:
        """Records a running sequence's prefix, when its prompt is written and when it leaves."""
        hashes = self._table.cached_hashes(sequence.row)
        count = len(hashes)
        if not count:
            return
        request = sequence.request
        num_stable_tokens = len(request.submission.prompt) - GENERATION_PROMPT_TOKENS
        prefix = Prefix(
            hashes=hashes,
            ends=frozenset(end for end in (*sequence.resume_points, count) if end <= count),
            is_proven=request.is_proven,
            owner=request.submission.owner,
            arrived_s=request.arrived_s,
            num_stable_blocks=num_stable_tokens // self._limits.block_size,
        )
        self.served.append(prefix)

    def adopt(
        self,
        peer: PullSource,
        prefix: Hashes,
        on_adopted: Callable[[int], None],
        owner: Owner = NO_KEY_OWNER,
    ) -> None:
        """Orders a leaving peer's prefix into the cache, if that leaves room for what runs."""
        room = self._pool.num_available
        if self._table.sequences:
            room //= 2
        fetch = self._prepare(self.peer, Offer(prefix, 0, peer), owner, None, room)
        if fetch is None:
            on_adopted(0)
            return
        fetch.on_adopted = on_adopted
        self._adoptions.add(fetch)
        self.orders.append(fetch)

    def forget_cache(self) -> None:
        """Drops the served prefixes, the lookups and the adoptions."""
        self.served.clear()
        self.disk.forget_cache()
        for fetch in list(self._adoptions):
            self._end_adoption(fetch, 0)

    def forget(self, order: ForgetOrder) -> None:
        """Drops the served prefixes and the adoptions of an order's owners."""
        others = [prefix for prefix in self.served if not order.covers(prefix.owner)]
        self.served.clear()
        self.served.extend(others)
        for fetch in list(self._adoptions):
            if order.covers(fetch.owner):
                self._end_adoption(fetch, 0)

    def follow(self, sequence: Sequence, num_blocks_held: int) -> bool:
        """Makes the sequence wait for a fetch of its next block. Returns False if there is none."""
        if not self._by_first_hash:
            return False
        fetch = self._by_first_hash.get(self._first_missing(sequence, num_blocks_held))
        if fetch is None:
            return False
        fetch.followers[sequence] = None
        self._awaited[sequence] = fetch
        sequence.state = State.FOLLOWING
        return True

    def begin_fetch(self, sequence: Sequence) -> bool:
        """Orders an admitted sequence's next blocks from the cheapest tier that has any.

        Returns False if none has, so that the rest has to be computed.
        """
        self.disk.cancel_lookup(sequence)
        start = int(self._table.num_sealed[sequence.row])
        tiers = [tier for tier in self._tiers if tier.may_have(sequence, start)]
        if not tiers:
            return False
        first_hash = self._first_missing(sequence, start)
        if not first_hash or first_hash in self._by_first_hash:
            return False
        hashes = self._limits.reusable(sequence)
        owner = sequence.request.submission.owner
        for tier in sorted(tiers, key=lambda tier: tier.cost_s(sequence)):
            offer = tier.offer(sequence, hashes, start)
            fetch = None if offer is None else self._prepare(tier, offer, owner, sequence)
            if fetch is not None:
                self._by_first_hash[first_hash] = fetch
                self._awaited[sequence] = fetch
                self.orders.append(fetch)
                sequence.state = State.FETCHING
                return True
        return False

    def stop_waiting(self, sequence: Sequence) -> list[Sequence]:
        """Ends a sequence's wait for a fetch.

        If it owned the fetch, its followers stop waiting too, and are returned to be queued again.
        """
        fetch = self._awaited.pop(sequence)
        if fetch.sequence is not sequence:
            del fetch.followers[sequence]
            return []
        fetch.sequence = None
        del self._by_first_hash[fetch.first_hash]
        for follower in fetch.followers:
            del self._awaited[follower]
        return list(fetch.followers)

    def begin_offload(self, horizon: int, sequence: Sequence | None = None) -> bool:
        """Orders a copy to host memory of what the next `horizon` allocations would evict.

        Which blocks those are depends on the `sequence` that they are for. Returns False if there
        is nothing to copy.
        """
        if self._host is None:
            return False
        label = None
        if sequence is not None:
            label = self._pool.owners.label_of(sequence.request.submission.owner)
        return self.begin_labelled_offload(horizon, label)

    def begin_labelled_offload(self, horizon: int, label: int | None) -> bool:
        """Does `begin_offload` for allocations with this label."""
        if self._host is None:
            return False
        offload = self._host.begin_offload(horizon or self._horizon, label)
        if offload is None:
            return False
        self.orders.append(OffloadOrder(offload, self._end_offload))
        self.num_copying_out += 1
        return True

    def _end_offload(self, offload: Offload, copied: bool) -> None:
        assert self._host is not None
        self._host.end_offload(offload, copied)
        self.num_copying_out -= 1

    def _end_fetch(self, fetch: Fetch, num_blocks: int) -> None:
        """Registers the leading blocks that arrived, and moves the fetch's owner past them."""
        if self._limits.groups.tails and num_blocks < len(fetch.hashes):
            num_blocks = 0  # A shorter prefix would need another window or state.
        if fetch.is_wanted and num_blocks:
            arrived = fetch.block_ids[:num_blocks]
            self._pool.register(arrived, fetch.hashes[:num_blocks], written=True)
        self._end_adoption(fetch, num_blocks)
        sequence = fetch.sequence
        if sequence is not None and num_blocks:
            hit = self._table.find(sequence.hashes[: len(fetch.offer.prefix)])
            self._table.skip_to(sequence.row, hit)
            if sequence.reuse is not None:
                num_gained = hit.num_blocks - fetch.offer.start
                fetch.tier.credit(sequence.reuse, num_gained * self._limits.block_size)
        self._pool.free(fetch.held_blocks())
        if sequence is not None:
            self.on_fetched(sequence)

    def _end_adoption(self, fetch: Fetch, num_blocks: int) -> None:
        on_adopted = fetch.on_adopted
        if on_adopted is not None:
            fetch.on_adopted = None
            self._adoptions.remove(fetch)
            on_adopted(num_blocks)

    def _first_missing(self, sequence: Sequence, num_blocks_held: int) -> bytes:
        """Returns the hash of the next block that the sequence could reuse, or no bytes."""
        return self._limits.reusable(sequence)[num_blocks_held : num_blocks_held + 1].tobytes()

    def _prepare(
        self,
        tier: Tier,
        offer: Offer,
        owner: Owner,
        sequence: Sequence | None,
        room: float = math.inf,
    ) -> Fetch | None:
        """Takes the blocks that a fetch needs. Returns None for nothing to copy, or no room."""
        pool = self._pool
        limits = self._limits
        prefix = offer.prefix
        if len(prefix) <= offer.start:
            return None
        # The tail groups' blocks come first, so that a peer that lacks them lends nothing.
        hashes = closing_hashes(limits.groups, limits.block_size, prefix)
        if limits.groups.has_full:
            hashes = np.concatenate([hashes, prefix[offer.start :]])
        # Full attention's blocks go straight into those that the sequence was admitted with.
        own = NO_BLOCKS
        if sequence is not None:
            own = self._table.full_attention_blocks(sequence.row)[offer.start : len(prefix)]
        first_own = len(hashes) - len(own)

        on_device = pool.find_written(hashes)
        is_missing = on_device < 0
        found = on_device[~is_missing]
        num_new = int(is_missing[:first_own].sum())
        if not is_missing.any() or num_new + pool.count_idle(found) > min(room, pool.num_available):
            return None

        own = own[is_missing[first_own:]]
        hashes = hashes[is_missing]
        pool.touch(np.append(found, own), reuse=False)
        return Fetch(
            tier=tier,
            offer=offer,
            owner=owner,
            sequence=sequence,
            num_tokens=(len(prefix) - offer.start) * limits.block_size,
            hashes=hashes,
            block_ids=np.append(pool.allocate(num_new, pool.owners.label_of(owner)), own),
            found=found,
            host_blocks=tier.reserve(hashes),
            on_end=self._end_fetch,
        )

"""Decides which blocks are copied in from host memory or a peer, and which out to host memory."""

from dataclasses import dataclass, field

import numpy as np

from warmfleet.cache.host_tier import HostTier, Offload
from warmfleet.cache.pool import BlockPool
from warmfleet.cache.prefixes import closing_hashes, longest_prefix
from warmfleet.core.arrays import BlockIds, Bools, Hashes, Ints
from warmfleet.messages.placement import PullSource
from warmfleet.workers.scheduler.requests import Limits, Sequence, State
from warmfleet.workers.scheduler.slots import Slots


@dataclass(eq=False, slots=True)
class Fetch:
    """A copy of what the device lacks of a sequence's longer prefix. It references all of that
    prefix's blocks, so it can outlive the sequence.
    """

    sequence: Sequence | None  # None once nobody wants the blocks
    first_hash: bytes  # of the first block of tokens that the sequence lacks
    num_tokens: int  # that it saves
    hashes: Hashes
    block_ids: BlockIds
    source: PullSource | Ints  # a peer, or host slots
    found: BlockIds  # the rest, which the device has
    followers: dict[Sequence, None] = field(default_factory=dict)


class TransferPlanner:
    """Whoever makes the copies takes them from `orders`, and reports how each ended."""

    def __init__(self, limits: Limits, pool: BlockPool, host: HostTier | None, slots: Slots):
        self._limits = limits
        self._pool = pool
        self._host = host
        self._slots = slots
        self._by_first_hash: dict[bytes, Fetch] = {}
        self._awaited: dict[Sequence, Fetch] = {}  # by its owner, and by each follower
        # What two full steps can evict. More would only fill the host with the device's blocks.
        per_step = limits.blocks_for(limits.max_num_batched_tokens) + limits.max_num_seqs
        per_step *= 1 + limits.groups.num_lanes
        self._horizon = max(1, min(2 * per_step, limits.num_blocks // 4))
        self.orders: list[Fetch | Offload] = []
        self.num_offloading = 0

    def follow(self, sequence: Sequence, num_blocks_held: int) -> bool:
        """Makes the sequence wait for a fetch of its next block, if one is under way."""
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
        """Orders a seated sequence's next blocks from the host, or else from its peer, once."""
        request = sequence.request
        if self._host is None and request.source is None:
            return False
        start = int(self._slots.num_sealed[sequence.slot])
        first_hash = self._first_missing(sequence, start)
        if not first_hash or first_hash in self._by_first_hash:
            return False
        hashes, fetch = self._limits.reusable(sequence), None
        if self._host is not None and sequence.may_restore:
            fetch = self._prepare(sequence, self._on_host(hashes, start, self._host), self._host)
        if fetch is None and (peer := request.source) is not None:
            fetch, request.source = self._prepare(sequence, hashes[: peer.num_blocks], peer), None
        if fetch is None:
            return False
        self._by_first_hash[first_hash] = self._awaited[sequence] = fetch
        self.orders.append(fetch)
        sequence.state = State.FETCHING
        return True

    def leave(self, sequence: Sequence) -> list[Sequence]:
        """Ends a sequence's wait. If it owned the fetch, also that of the followers it returns."""
        fetch = self._awaited.pop(sequence)
        if fetch.sequence is not sequence:
            del fetch.followers[sequence]
            return []
        fetch.sequence = None
        del self._by_first_hash[fetch.first_hash]
        for follower in fetch.followers:
            del self._awaited[follower]
        return list(fetch.followers)

    def end_fetch(self, fetch: Fetch, num_blocks: int) -> None:
        """Publishes the leading blocks that arrived, and moves the owner past them."""
        slots, block_size = self._slots, self._limits.block_size
        if slots.lanes and num_blocks < len(fetch.hashes):
            num_blocks = 0  # A shorter prefix would need other lanes.
        if (sequence := fetch.sequence) is not None and num_blocks:
            self._pool.register(fetch.block_ids[:num_blocks], fetch.hashes[:num_blocks], True)
            start = int(slots.num_sealed[sequence.slot])
            hit = slots.find(sequence.hashes[: start + fetch.num_tokens // block_size])
            slots.skip_to(sequence.slot, hit)
            if sequence.reuse is not None and isinstance(fetch.source, PullSource):
                sequence.reuse.peer += (hit.num_blocks - start) * block_size
            elif sequence.reuse is not None:
                sequence.reuse.host += (hit.num_blocks - start) * block_size
        self._pool.free(np.append(fetch.block_ids, fetch.found))
        if self._host is not None and not isinstance(fetch.source, PullSource):
            self._host.pool.free(fetch.source)
            if sequence is not None and not num_blocks:
                sequence.may_restore = False

    def begin_offload(self, horizon: int | None = None) -> bool:
        """Orders a copy of what the next `horizon` allocations would evict, if there is any."""
        if self._host is None:
            return False
        offload = self._host.begin_offload(horizon or self._horizon)
        if offload is not None:
            self.orders.append(offload)
            self.num_offloading += 1
        return offload is not None

    def end_offload(self, offload: Offload, copied: bool) -> None:
        assert self._host is not None
        self._host.end_offload(offload, copied)
        self.num_offloading -= 1

    def _first_missing(self, sequence: Sequence, num_blocks_held: int) -> bytes:
        return self._limits.reusable(sequence)[num_blocks_held : num_blocks_held + 1].tobytes()

    def _on_host(self, hashes: Hashes, start: int, host: HostTier) -> Hashes:
        """The longest prefix that the host and the device have between them."""

        def is_held(names: Hashes) -> Bools:
            return (self._pool.find_written(names) >= 0) | (host.pool.find_written(names) >= 0)

        limits = self._limits
        return hashes[: longest_prefix(limits.groups, limits.block_size, hashes, is_held, start)[0]]

    def _prepare(
        self, sequence: Sequence, prefix: Hashes, source: PullSource | HostTier
    ) -> Fetch | None:
        """None if there is nothing to copy, or no room for it."""
        pool, limits = self._pool, self._limits
        start = int(self._slots.num_sealed[sequence.slot])
        if len(prefix) <= start:
            return None
        # Lanes come first, so that a peer that lacks them lends nothing.
        lanes = closing_hashes(limits.groups, limits.block_size, prefix)
        own = self._slots.blocks_of(sequence.slot)[start : len(prefix)]
        hashes = np.concatenate([lanes, prefix[start : start + len(own)]])
        places = pool.find_written(hashes)
        found, is_missing = places[places >= 0], places < 0
        num_new = int(is_missing[: len(lanes)].sum())
        if not is_missing.any() or num_new + pool.count_idle(found) > pool.num_available:
            return None
        own, hashes = own[is_missing[len(lanes) :]], hashes[is_missing]
        pool.touch(np.append(found, own), reuse=False)
        block_ids = np.append(pool.allocate(num_new), own)
        origin: PullSource | Ints
        if isinstance(source, HostTier):
            source.pool.touch(origin := source.pool.find_written(hashes))
        else:
            origin = source
        num_tokens = (len(prefix) - start) * limits.block_size
        return Fetch(
            sequence, prefix[start].tobytes(), num_tokens, hashes, block_ids, origin, found
        )

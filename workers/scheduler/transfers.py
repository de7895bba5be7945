"""Decides which blocks are copied in from host memory or a peer, and which out to host memory."""

from dataclasses import dataclass, field

from warmfleet.cache.host_tier import HostTier, Offload
from warmfleet.cache.pool import BlockPool
from warmfleet.core.arrays import BlockIds, Hashes, Ints
from warmfleet.messages.placement import PullSource
from warmfleet.workers.scheduler.requests import Limits, Sequence, State
from warmfleet.workers.scheduler.slots import Slots


@dataclass(eq=False, slots=True)
class Fetch:
    """A copy into a sequence's next blocks. It references them too, so it can outlive it."""

    sequence: Sequence | None  # None once nobody wants the blocks
    hashes: Hashes
    block_ids: BlockIds
    source: PullSource | Ints  # a peer, or host slots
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
        self._horizon = max(1, min(2 * per_step, limits.num_blocks // 4))
        self.orders: list[Fetch | Offload] = []
        self.num_offloading = 0

    def follow(self, sequence: Sequence, num_blocks_held: int) -> bool:
        """Makes the sequence wait for a fetch of its next block, if one is under way."""
        if not self._by_first_hash:
            return False
        fetch = self._by_first_hash.get(self._missing(sequence, num_blocks_held)[:1].tobytes())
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
        hashes = self._missing(sequence, start)
        if not len(hashes) or hashes[0].tobytes() in self._by_first_hash:
            return False
        source: PullSource | Ints
        if sequence.may_restore and (host_slots := self._hold_host_slots(hashes)) is not None:
            source, hashes = host_slots, hashes[: len(host_slots)]
        elif request.source is not None and request.source.num_blocks > start:
            source, hashes = request.source, hashes[: request.source.num_blocks - start]
            request.source = None
        else:
            return False
        block_ids = self._slots.blocks_of(sequence)[start : start + len(hashes)].copy()
        self._pool.touch(block_ids, reuse=False)
        fetch = Fetch(sequence, hashes, block_ids, source)
        self._by_first_hash[hashes[0].tobytes()] = self._awaited[sequence] = fetch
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
        del self._by_first_hash[fetch.hashes[0].tobytes()]
        for follower in fetch.followers:
            del self._awaited[follower]
        return list(fetch.followers)

    def end_fetch(self, fetch: Fetch, num_blocks: int) -> None:
        """Publishes the leading blocks that arrived, and moves the owner past them."""
        if (sequence := fetch.sequence) is not None and num_blocks:
            num_tokens = num_blocks * self._limits.block_size
            self._pool.register(fetch.block_ids[:num_blocks], fetch.hashes[:num_blocks], True)
            self._slots.num_sealed[sequence.slot] += num_blocks
            self._slots.num_computed[sequence.slot] += num_tokens
            if sequence.reuse is not None and isinstance(fetch.source, PullSource):
                sequence.reuse.peer += num_tokens
            elif sequence.reuse is not None:
                sequence.reuse.host += num_tokens
        self._pool.free(fetch.block_ids)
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

    def _missing(self, sequence: Sequence, num_blocks_held: int) -> Hashes:
        """The blocks worth fetching. The one with the last token is computed, for its logits."""
        end = (len(sequence.tokens) - 1) // self._limits.block_size
        return sequence.hashes[num_blocks_held : end if sequence.request.may_reuse else 0]

    def _hold_host_slots(self, hashes: Hashes) -> Ints | None:
        if self._host is None:
            return None
        host_slots = self._host.pool.lookup(hashes)
        host_slots = host_slots[: self._host.pool.count_written(host_slots)]
        if not len(host_slots):
            return None
        self._host.pool.touch(host_slots)
        return host_slots

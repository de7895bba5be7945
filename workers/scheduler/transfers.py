"""Decides which blocks are copied in from host memory, a peer or the disk, and which go out."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from warmfleet.cache.host_tier import HostTier, Offload
from warmfleet.cache.pool import BlockPool
from warmfleet.cache.prefixes import closing_hashes, longest_prefix
from warmfleet.core.arrays import BlockIds, Bools, Hashes, Ints
from warmfleet.core.rate import Rate
from warmfleet.wire.placement import PullSource
from warmfleet.workers.scheduler.lanes import NO_BLOCKS
from warmfleet.workers.scheduler.requests import Limits, Sequence, State
from warmfleet.workers.scheduler.slots import Slots

DISK_PATIENCE_S = 1.0  # the longest that an admission waits for a lookup, or for blocks to be saved
# A read runs beside the steps, whereas a computation delays everyone. And a short one is always
# made, as is one after so many were not, since only reads measure the disk.
_COMPUTE_WEIGHT, _SHORT_READ_S, _MAX_PASSED_OVER = 2.0, 0.05, 32
_MAX_SERVED = 2**15  # of one step


class Prefix(NamedTuple):
    """The written blocks of a sequence."""

    hashes: Hashes
    ends: frozenset[int] = frozenset()  # counts of blocks whose window or state is worth keeping
    is_proven: bool = False  # it reused an earlier prefix, or its client asked to have it kept


class DiskSource(NamedTuple):
    prefix: Hashes
    start: int  # leading blocks that the sequence has


@dataclass(eq=False, slots=True)
class Lookup:
    """How much the disk has of some prompts, beyond the blocks that the device had."""

    starts: dict[Sequence, int]
    questions: list[tuple[Hashes, int]]
    deadline_s: float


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
    source: PullSource | DiskSource | Ints  # or host slots
    found: BlockIds  # the rest, which the device has
    followers: dict[Sequence, None] = field(default_factory=dict)
    on_adopted: Callable[[int], None] | None = None  # set if it is for the cache, and no sequence

    @property
    def is_wanted(self) -> bool:
        return self.sequence is not None or self.on_adopted is not None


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
        self.orders: list[Fetch | Offload | Lookup] = []
        self.num_offloading = 0
        self.served: deque[Prefix] = deque(maxlen=_MAX_SERVED)  # for the engine to take
        self.prefill_rate, self.pull_rate, self.disk_rate = Rate(), Rate(), Rate()
        self.has_disk = False
        self.num_unsaved = 0  # at most so many blocks are yet to be copied for the disk
        self.deadline_s = math.inf  # until which the last plan's first in line waits for the disk
        self._unasked: dict[Sequence, int] = {}
        self._lookup: Lookup | None = None
        self._adoptions: set[Fetch] = set()
        self._num_passed_over = 0
        self._saving_since_s = math.inf  # since an admission first waited for the present backlog

    def look_up(self, sequence: Sequence, num_blocks_held: int) -> None:
        """Has the disk asked about a waiting sequence, once for its request. What the device has
        of it counts as stored too, in case that is evicted during the wait.
        """
        if not self.has_disk:
            return
        known = sequence.request.num_blocks_on_disk
        sequence.request.num_blocks_on_disk = max(known or 0, num_blocks_held)
        if known is None and num_blocks_held < len(self._limits.reusable(sequence)):
            self._unasked[sequence] = num_blocks_held

    def begin_lookup(self, now_s: float) -> None:
        """Before each plan. One is under way at a time, so a disk that hangs holds up only that."""
        self.deadline_s = math.inf
        if self._unasked and self._lookup is None:
            starts, self._unasked = self._unasked, {}
            questions = [(self._limits.reusable(each), start) for each, start in starts.items()]
            self._lookup = Lookup(starts, questions, now_s + DISK_PATIENCE_S)
            self.orders.append(self._lookup)

    def end_lookup(self, lookup: Lookup, counts: list[int]) -> None:
        self._lookup = None
        for (sequence, start), count in zip(lookup.starts.items(), counts, strict=False):
            sequence.request.num_blocks_on_disk = max(start, count)

    def call_off_lookup(self, sequence: Sequence) -> None:
        self._unasked.pop(sequence, None)

    def waits_for_disk(self, sequence: Sequence, num_blocks_taken: int, now_s: float) -> bool:
        """For its lookup; or, on an idle worker, so as not to evict what is about to be saved."""
        if not self.has_disk:
            return False
        lookup, deadline_s = self._lookup, -math.inf
        if sequence in self._unasked or (lookup is not None and sequence in lookup.starts):
            deadline_s = lookup.deadline_s if lookup else now_s + DISK_PATIENCE_S
        elif (
            not self._slots.occupants
            and self.num_unsaved
            and num_blocks_taken + self.num_unsaved > self._pool.num_available
        ):
            self._saving_since_s = min(self._saving_since_s, now_s)
            deadline_s = self._saving_since_s + DISK_PATIENCE_S
        if now_s < deadline_s:
            self.deadline_s = deadline_s
        return now_s < deadline_s

    def note_unsaved(self, num_blocks: int) -> None:
        self.num_unsaved = num_blocks
        if not num_blocks:
            self._saving_since_s = math.inf

    def note_served(self, sequence: Sequence) -> None:
        """Of a running sequence: when its prompt is written, and when it leaves its slot."""
        slots, slot = self._slots, sequence.slot
        num_filled = int(slots.num_computed[slot]) // self._limits.block_size
        count = min(num_filled, int(slots.rows["num_hashed"][slot]))
        if count and slots.publishes[slot]:
            ends = frozenset(end for end in (*sequence.marks, count) if end <= count)
            request = sequence.request
            reuse, keep = None if request.is_resumed else request.reuse, request.submission.keep
            is_proven = bool(keep or (reuse and reuse.local + reuse.host + reuse.peer + reuse.disk))
            self.served.append(Prefix(slots.chains[slot, 1 : 1 + count].copy(), ends, is_proven))

    def adopt(self, peer: PullSource, prefix: Hashes, on_adopted: Callable[[int], None]) -> None:
        """Orders a leaving peer's prefix into the cache, if that leaves room for what runs."""
        room = self._pool.num_available // (2 if self._slots.occupants else 1)
        if (fetch := self._prepare(None, prefix, peer, room)) is None:
            on_adopted(0)
            return
        fetch.on_adopted = on_adopted
        self._adoptions.add(fetch)
        self.orders.append(fetch)

    def forget_cache(self) -> None:
        self.served.clear()
        self._unasked.clear()
        if self._lookup is not None:
            self._lookup.starts.clear()
        for fetch in list(self._adoptions):
            self._end_adoption(fetch, 0)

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
        """Orders a seated sequence's next blocks from the cheapest source that has any. Each is
        tried once, and what none brings is computed.
        """
        request = sequence.request
        self.call_off_lookup(sequence)
        start = int(self._slots.num_sealed[sequence.slot])
        if request.num_blocks_on_disk and request.num_blocks_on_disk <= start:
            request.num_blocks_on_disk = 0
        if self._host is None and request.source is None and not request.num_blocks_on_disk:
            return False
        first_hash = self._first_missing(sequence, start)
        if not first_hash or first_hash in self._by_first_hash:
            return False
        hashes, fetch = self._limits.reusable(sequence), None
        if self._host is not None and sequence.may_restore:
            fetch = self._prepare(sequence, self._on_host(hashes, start, self._host), self._host)
        while fetch is None and (request.source or request.num_blocks_on_disk):
            peer = request.source
            if peer and not (request.num_blocks_on_disk and self._disk_beats(peer)):
                request.source = None
                fetch = self._prepare(sequence, hashes[: peer.num_blocks], peer)
            else:
                fetch = self._prepare_read(sequence, hashes[: request.num_blocks_on_disk], start)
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
        if fetch.is_wanted and num_blocks:
            self._pool.register(fetch.block_ids[:num_blocks], fetch.hashes[:num_blocks], True)
        self._end_adoption(fetch, num_blocks)
        if (sequence := fetch.sequence) is not None and num_blocks:
            start = int(slots.num_sealed[sequence.slot])
            hit = slots.find(sequence.hashes[: start + fetch.num_tokens // block_size])
            slots.skip_to(sequence.slot, hit)
            if sequence.reuse is not None and isinstance(fetch.source, PullSource):
                sequence.reuse.peer += (hit.num_blocks - start) * block_size
            elif sequence.reuse is not None and isinstance(fetch.source, DiskSource):
                sequence.reuse.disk += (hit.num_blocks - start) * block_size
            elif sequence.reuse is not None:
                sequence.reuse.host += (hit.num_blocks - start) * block_size
        self._pool.free(np.append(fetch.found, fetch.block_ids))
        if self._host is not None and isinstance(fetch.source, np.ndarray):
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

    def _end_adoption(self, fetch: Fetch, num_blocks: int) -> None:
        if (tell := fetch.on_adopted) is not None:
            fetch.on_adopted = None
            self._adoptions.remove(fetch)
            tell(num_blocks)

    def _disk_beats(self, peer: PullSource) -> bool:
        """Each is tried before it has been measured, the peer first."""
        pull, disk = self.pull_rate.tokens_per_s, self.disk_rate.tokens_per_s
        return bool(peer.wait_s or (pull and (not disk or disk > pull)))

    def _prepare_read(self, sequence: Sequence, prefix: Hashes, start: int) -> Fetch | None:
        """None, too, if computing is cheaper."""
        sequence.request.num_blocks_on_disk = 0
        if (reuse := sequence.reuse) is not None:
            reuse.num_blocks_seen = max(reuse.num_blocks_seen, len(prefix))
        num_tokens = (len(prefix) - start) * self._limits.block_size
        disk, prefill = self.disk_rate.tokens_per_s, self.prefill_rate.tokens_per_s
        if (
            disk
            and prefill
            and self._num_passed_over < _MAX_PASSED_OVER
            and num_tokens / disk > max(_SHORT_READ_S, _COMPUTE_WEIGHT * num_tokens / prefill)
        ):
            self._num_passed_over += 1
            return None
        self._num_passed_over = 0
        return self._prepare(sequence, prefix, DiskSource(prefix, start))

    def _first_missing(self, sequence: Sequence, num_blocks_held: int) -> bytes:
        return self._limits.reusable(sequence)[num_blocks_held : num_blocks_held + 1].tobytes()

    def _on_host(self, hashes: Hashes, start: int, host: HostTier) -> Hashes:
        """The longest prefix that the host and the device have between them."""

        def is_held(names: Hashes) -> Bools:
            return (self._pool.find_written(names) >= 0) | (host.pool.find_written(names) >= 0)

        limits = self._limits
        return hashes[: longest_prefix(limits.groups, limits.block_size, hashes, is_held, start)[0]]

    def _prepare(
        self,
        sequence: Sequence | None,
        prefix: Hashes,
        source: PullSource | DiskSource | HostTier,
        room: float = math.inf,
    ) -> Fetch | None:
        """None if there is nothing to copy, or no room for it."""
        pool, limits = self._pool, self._limits
        start = int(self._slots.num_sealed[sequence.slot]) if sequence else 0
        if len(prefix) <= start:
            return None
        # Lanes come first, so that a peer that lacks them lends nothing.
        lanes = closing_hashes(limits.groups, limits.block_size, prefix)
        hashes = np.concatenate([lanes, prefix[start:]]) if limits.groups.has_full else lanes
        own = self._slots.blocks_of(sequence.slot)[start : len(prefix)] if sequence else NO_BLOCKS
        num_homeless = len(hashes) - len(own)
        places = pool.find_written(hashes)
        found, is_missing = places[places >= 0], places < 0
        num_new = int(is_missing[:num_homeless].sum())
        if not is_missing.any() or num_new + pool.count_idle(found) > min(room, pool.num_available):
            return None
        own, hashes = own[is_missing[num_homeless:]], hashes[is_missing]
        pool.touch(np.append(found, own), reuse=False)
        block_ids = np.append(pool.allocate(num_new), own)
        origin: PullSource | DiskSource | Ints
        if isinstance(source, HostTier):
            source.pool.touch(origin := source.pool.find_written(hashes))
        else:
            origin = source
        num_tokens = (len(prefix) - start) * limits.block_size
        return Fetch(
            sequence, prefix[start].tobytes(), num_tokens, hashes, block_ids, origin, found
        )

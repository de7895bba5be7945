"""The places beyond the device that can have a prefix: host memory, a peer and the disk.

Each is a `Tier`. The `TransferPlanner` keeps them in a list, and asks them in order of cost.
Nothing here copies a byte: the scheduler hands out `Order`s, which the engine gives a `Copier`.
"""

import abc
import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from warmfleet.cache.host_tier import HostTier, Offload
from warmfleet.cache.pool import NO_BLOCKS, BlockPool
from warmfleet.cache.prefixes import longest_prefix
from warmfleet.core.arrays import BlockIds, Bools, Hashes, Ints
from warmfleet.core.ownership import Owner
from warmfleet.core.rate import Rate
from warmfleet.wire.placement import PullSource
from warmfleet.workers.scheduler.requests import Limits, Reuse, Sequence

DISK_PATIENCE_S = 1.0  # the longest that an admission waits for a lookup, or for blocks to be saved
# A read runs beside the steps, whereas a computation delays everyone. So a read may take longer.
_COMPUTE_WEIGHT = 2.0
# Only reads measure the disk. So a short one is always made, as is one after so many were not.
_SHORT_READ_S = 0.05
_MAX_PASSED_OVER = 32


class DiskSource(NamedTuple):
    """The part of a prefix that is to be read from the disk."""

    prefix: Hashes
    start: int  # leading blocks that the device has


class Copier(Protocol):
    """Starts the copies that orders ask for. Each call returns at once."""

    def offload(self, block_ids: BlockIds, host_blocks: Ints) -> Future[None]:
        """Copies blocks from the device to host memory."""

    def restore(self, host_blocks: Ints, block_ids: BlockIds) -> Future[None]:
        """Copies blocks from host memory to the device."""

    def pull(self, peer: PullSource, fetch: "Fetch") -> Future[int]:
        """Copies blocks from a peer while they are wanted. Resolves to how many arrived."""

    def load(self, source: DiskSource, hashes: Hashes, block_ids: BlockIds) -> Future[int]:
        """Copies blocks from the disk. Resolves to how many arrived."""

    def look_up(self, questions: list[tuple[Hashes, int]]) -> Future[list[int]]:
        """Asks the disk how many leading blocks it has of each prompt."""


class CopyOutcome(NamedTuple):
    """How an order's work ended."""

    succeeded: bool
    value: Any  # what its future resolved to, or None
    seconds: float


class Order(abc.ABC):
    """Work that runs beside the steps. Both methods are called on the engine's thread."""

    @abc.abstractmethod
    def begin(self, copier: Copier) -> Future[Any]:
        """Starts the work."""

    @abc.abstractmethod
    def end(self, outcome: CopyOutcome) -> None:
        """Gives the result to the scheduler, and frees the blocks that the order held."""

    def held_blocks(self) -> BlockIds:
        """Returns the device's blocks that the order keeps from being evicted."""
        return NO_BLOCKS

    def held_host_blocks(self) -> Ints:
        """Returns the host blocks that the order keeps from being evicted."""
        return NO_BLOCKS


class Offer(NamedTuple):
    """A longer prefix that a tier can give to a sequence."""

    prefix: Hashes
    start: int  # leading blocks that the sequence has already
    peer: PullSource | None = None  # who has it, if another worker does


@dataclass(eq=False)
class Fetch(Order):
    """A copy of what the device lacks of an offer.

    It references all of the offer's blocks from `start` on, so it can outlive its sequence.
    """

    tier: "Tier"
    offer: Offer
    owner: Owner
    sequence: Sequence | None  # None once nobody wants the blocks
    num_tokens: int  # that it saves
    hashes: Hashes  # of the blocks to copy
    block_ids: BlockIds  # where they go
    found: BlockIds  # the rest of the offer, which the device has
    host_blocks: Ints  # what `Tier.reserve` holds for it
    on_end: Callable[["Fetch", int], None]  # is told how many leading blocks arrived
    followers: dict[Sequence, None] = field(default_factory=dict)  # that wait for the same blocks
    on_adopted: Callable[[int], None] | None = None  # set if it is for the cache, and no sequence

    @property
    def first_hash(self) -> bytes:
        """The hash of the first block of tokens that the sequence lacks."""
        start = self.offer.start
        return self.offer.prefix[start : start + 1].tobytes()

    @property
    def is_wanted(self) -> bool:
        return self.sequence is not None or self.on_adopted is not None

    def tokens_in(self, num_blocks: int) -> int:
        """Returns the share of `num_tokens` that so many copied blocks stand for."""
        return self.num_tokens * num_blocks // len(self.hashes)

    def begin(self, copier: Copier) -> Future[Any]:
        return self.tier.begin(self, copier)

    def end(self, outcome: CopyOutcome) -> None:
        if self.sequence is not None:
            name = self.tier.name
            for request in {each.request for each in (self.sequence, *self.followers)}:
                request.fetch_s[name] = request.fetch_s.get(name, 0.0) + outcome.seconds
        self.on_end(self, self.tier.end(self, outcome))

    def held_blocks(self) -> BlockIds:
        return np.append(self.found, self.block_ids)

    def held_host_blocks(self) -> Ints:
        return self.host_blocks


class Tier(abc.ABC):
    """One place that a prefix can be fetched from."""

    name: ClassVar[str]  # as in `Start.fetch_s`

    @abc.abstractmethod
    def count_held(self, sequence: Sequence, start: int) -> int:
        """Returns how many leading blocks a sequence would have with this tier's, as far as is
        known. The device has the first `start`.
        """

    @abc.abstractmethod
    def may_have(self, sequence: Sequence, start: int) -> bool:
        """Returns whether it is worth asking for the blocks from `start` on. This is cheap."""

    @abc.abstractmethod
    def cost_s(self, sequence: Sequence) -> float:
        """Returns the expected time to copy one token, or 0 if that has yet to be measured."""

    @abc.abstractmethod
    def offer(self, sequence: Sequence, hashes: Hashes, start: int) -> Offer | None:
        """Returns the part of `hashes` that it would copy. Asking may use up its one try."""

    def reserve(self, hashes: Hashes) -> Ints:
        """Keeps these blocks until `end`, and returns the host blocks that this holds."""
        return NO_BLOCKS

    @abc.abstractmethod
    def begin(self, fetch: Fetch, copier: Copier) -> Future[Any]:
        """Starts the copy."""

    @abc.abstractmethod
    def end(self, fetch: Fetch, outcome: CopyOutcome) -> int:
        """Takes in how a copy ended, and returns how many leading blocks arrived."""

    @abc.abstractmethod
    def credit(self, reuse: Reuse, num_tokens: int) -> None:
        """Counts tokens as this tier's hits in a request's cache report."""


@dataclass(eq=False)
class OffloadOrder(Order):
    """A copy to host memory of blocks that the device is about to evict."""

    offload: Offload
    on_end: Callable[[Offload, bool], None]

    def begin(self, copier: Copier) -> Future[None]:
        return copier.offload(self.offload.block_ids, self.offload.host_blocks)

    def end(self, outcome: CopyOutcome) -> None:
        self.on_end(self.offload, outcome.succeeded)

    def held_blocks(self) -> BlockIds:
        return self.offload.block_ids

    def held_host_blocks(self) -> Ints:
        return self.offload.host_blocks


class HostMemoryTier(Tier):
    """Restores blocks from host memory. Its contents are known exactly, and it is asked first."""

    name = "host"

    def __init__(self, limits: Limits, device: BlockPool, host: HostTier) -> None:
        self._limits = limits
        self._device = device
        self._pool = host.pool

    def count_held(self, sequence: Sequence, start: int) -> int:
        return len(self.offer(sequence, self._limits.reusable(sequence), start).prefix)

    def may_have(self, sequence: Sequence, start: int) -> bool:
        return sequence.may_restore

    def cost_s(self, sequence: Sequence) -> float:
        return 0.0

    def offer(self, sequence: Sequence, hashes: Hashes, start: int) -> Offer:
        limits = self._limits
        match = longest_prefix(limits.groups, limits.block_size, hashes, self._is_written, start)
        return Offer(hashes[: match.num_usable], start)

    def reserve(self, hashes: Hashes) -> Ints:
        host_blocks = self._pool.find_written(hashes)
        self._pool.touch(host_blocks)
        return host_blocks

    def begin(self, fetch: Fetch, copier: Copier) -> Future[None]:
        return copier.restore(fetch.host_blocks, fetch.block_ids)

    def end(self, fetch: Fetch, outcome: CopyOutcome) -> int:
        self._pool.free(fetch.host_blocks)
        if outcome.succeeded:
            return len(fetch.block_ids)
        if fetch.sequence is not None:
            fetch.sequence.may_restore = False
        return 0

    def credit(self, reuse: Reuse, num_tokens: int) -> None:
        reuse.host += num_tokens

    def _is_written(self, hashes: Hashes) -> Bools:
        """A prefix may lie partly on the device and partly in host memory."""
        return (self._device.find_written(hashes) >= 0) | (self._pool.find_written(hashes) >= 0)


class PeerTier(Tier):
    """Pulls blocks from the worker that placement has named for a request. It is tried once."""

    name = "peer"

    def __init__(self) -> None:
        self.rate = Rate()
        self.num_pulls = 0
        self.num_failed_pulls = 0
        self.num_pulled_blocks = 0
        self.num_adopted_blocks = 0

    def count_held(self, sequence: Sequence, start: int) -> int:
        return sequence.request.num_blocks_at_peer

    def may_have(self, sequence: Sequence, start: int) -> bool:
        return sequence.request.source is not None

    def cost_s(self, sequence: Sequence) -> float:
        peer = sequence.request.source
        is_still_computing = peer is not None and peer.wait_s > 0
        return math.inf if is_still_computing else _seconds_per_token(self.rate)

    def offer(self, sequence: Sequence, hashes: Hashes, start: int) -> Offer:
        peer = sequence.request.source
        assert peer is not None
        sequence.request.source = None
        return Offer(hashes[: peer.num_blocks], start, peer)

    def begin(self, fetch: Fetch, copier: Copier) -> Future[int]:
        assert fetch.offer.peer is not None
        self.num_pulls += 1
        return copier.pull(fetch.offer.peer, fetch)

    def end(self, fetch: Fetch, outcome: CopyOutcome) -> int:
        assert fetch.offer.peer is not None
        num_blocks: int = outcome.value if outcome.succeeded else 0
        if fetch.is_wanted:
            self.num_pulled_blocks += num_blocks
            if not num_blocks:
                self.num_failed_pulls += 1
            if fetch.sequence is None:
                self.num_adopted_blocks += num_blocks
        # Time spent waiting for the peer to compute says nothing about the link.
        if num_blocks and not fetch.offer.peer.wait_s and fetch.on_adopted is None:
            self.rate.add(fetch.tokens_in(num_blocks), outcome.seconds)
        return num_blocks

    def credit(self, reuse: Reuse, num_tokens: int) -> None:
        reuse.peer += num_tokens


@dataclass(eq=False)
class DiskLookup(Order):
    """A question to the disk: how much it has of some prompts, beyond what the device had."""

    starts: dict[Sequence, int]  # the blocks that the device had of each
    questions: list[tuple[Hashes, int]]
    deadline_s: float
    on_end: Callable[["DiskLookup", list[int]], None]

    def begin(self, copier: Copier) -> Future[list[int]]:
        return copier.look_up(self.questions)

    def end(self, outcome: CopyOutcome) -> None:
        self.on_end(self, outcome.value if outcome.succeeded else [])


class DiskTier(Tier):
    """Reads blocks from the disk, if that is cheaper than computing them. It is tried once.

    Nothing in memory lists the disk's contents, so each prompt is looked up while it waits.
    """

    name = "disk"

    def __init__(
        self, limits: Limits, prefill_rate: Rate, on_looked_up: Callable[[Sequence], None]
    ) -> None:
        self._on_looked_up = on_looked_up
        self.is_usable = False  # there is a disk, and it is not being emptied
        self.rate = Rate()
        self.num_read_blocks = 0
        self.num_failed_reads = 0
        self.deadline_s = math.inf  # until which the last plan's first in line waits for the disk
        self._limits = limits
        self._prefill_rate = prefill_rate
        self._unasked: dict[Sequence, int] = {}  # with the blocks that the device had of each
        self._lookup: DiskLookup | None = None
        self._num_passed_over = 0
        self._num_unsaved = 0  # at most so many blocks have yet to be copied for the disk
        self._saving_since_s = math.inf  # since an admission first waited for the present backlog

    def count_held(self, sequence: Sequence, start: int) -> int:
        return sequence.request.num_blocks_on_disk or 0

    def may_have(self, sequence: Sequence, start: int) -> bool:
        request = sequence.request
        if request.num_blocks_on_disk and request.num_blocks_on_disk <= start:
            request.num_blocks_on_disk = 0
        return bool(request.num_blocks_on_disk)

    def cost_s(self, sequence: Sequence) -> float:
        return _seconds_per_token(self.rate)

    def offer(self, sequence: Sequence, hashes: Hashes, start: int) -> Offer | None:
        prefix = hashes[: sequence.request.num_blocks_on_disk]
        sequence.request.num_blocks_on_disk = 0
        if sequence.reuse is not None:
            sequence.reuse.num_blocks_seen = max(sequence.reuse.num_blocks_seen, len(prefix))
        if self._is_cheaper_to_compute((len(prefix) - start) * self._limits.block_size):
            self._num_passed_over += 1
            return None
        self._num_passed_over = 0
        return Offer(prefix, start)

    def begin(self, fetch: Fetch, copier: Copier) -> Future[int]:
        source = DiskSource(fetch.offer.prefix, fetch.offer.start)
        return copier.load(source, fetch.hashes, fetch.block_ids)

    def end(self, fetch: Fetch, outcome: CopyOutcome) -> int:
        num_blocks: int = outcome.value if outcome.succeeded else 0
        self.num_read_blocks += num_blocks
        if num_blocks < len(fetch.hashes):
            self.num_failed_reads += 1
        if num_blocks:
            self.rate.add(fetch.tokens_in(num_blocks), outcome.seconds)
        return num_blocks

    def credit(self, reuse: Reuse, num_tokens: int) -> None:
        reuse.disk += num_tokens

    def look_up(self, sequence: Sequence, num_blocks_held: int) -> None:
        """Has the disk asked about a waiting sequence, once for its request.

        What the device has of it counts as stored too, in case that is evicted during the wait.
        """
        if not self.is_usable:
            return
        known = sequence.request.num_blocks_on_disk
        sequence.request.num_blocks_on_disk = max(known or 0, num_blocks_held)
        if known is None and num_blocks_held < len(self._limits.reusable(sequence)):
            self._unasked[sequence] = num_blocks_held

    def cancel_lookup(self, sequence: Sequence) -> None:
        """Drops a sequence's question, unless it has been asked already."""
        self._unasked.pop(sequence, None)

    def next_lookup(self, now_s: float) -> DiskLookup | None:
        """Gathers the unasked questions into one order. Call it before each plan.

        One lookup is under way at a time, so a disk that hangs holds up only that one.
        """
        self.deadline_s = math.inf
        if not self._unasked or self._lookup is not None:
            return None
        starts = self._unasked
        self._unasked = {}
        questions = [(self._limits.reusable(each), start) for each, start in starts.items()]
        self._lookup = DiskLookup(starts, questions, now_s + DISK_PATIENCE_S, self._end_lookup)
        return self._lookup

    def note_unsaved(self, num_blocks: int) -> None:
        """Records how many blocks are at most still waiting to be copied for the disk."""
        self._num_unsaved = num_blocks
        if not num_blocks:
            self._saving_since_s = math.inf

    def holds_up(self, sequence: Sequence, num_left: float, now_s: float) -> bool:
        """Returns whether a sequence's admission should wait for the disk, for a bounded time.

        It waits for its lookup. It also waits so as not to evict blocks that are about to be
        saved, if it would leave only `num_left` blocks available.
        """
        if not self.is_usable:
            return False
        lookup = self._lookup
        if sequence in self._unasked or (lookup is not None and sequence in lookup.starts):
            deadline_s = lookup.deadline_s if lookup else now_s + DISK_PATIENCE_S
        elif self._num_unsaved and self._num_unsaved > num_left:
            self._saving_since_s = min(self._saving_since_s, now_s)
            deadline_s = self._saving_since_s + DISK_PATIENCE_S
        else:
            return False
        if now_s >= deadline_s:
            return False
        self.deadline_s = deadline_s
        return True

    def forget_cache(self) -> None:
        """Drops every question, and the answers to those that are under way."""
        self._unasked.clear()
        if self._lookup is not None:
            self._lookup.starts.clear()

    def _end_lookup(self, lookup: DiskLookup, counts: list[int]) -> None:
        self._lookup = None
        for (sequence, start), count in zip(lookup.starts.items(), counts, strict=False):
            sequence.request.num_blocks_on_disk = max(start, count)
            self._on_looked_up(sequence)

    def _is_cheaper_to_compute(self, num_tokens: int) -> bool:
        read_rate = self.rate.tokens_per_s
        compute_rate = self._prefill_rate.tokens_per_s
        if not read_rate or not compute_rate or self._num_passed_over >= _MAX_PASSED_OVER:
            return False
        compute_s = num_tokens / compute_rate
        return num_tokens / read_rate > max(_SHORT_READ_S, _COMPUTE_WEIGHT * compute_s)


def _seconds_per_token(rate: Rate) -> float:
    """Returns 0 before the first measurement, so that the tier is tried and measured."""
    tokens_per_s = rate.tokens_per_s
    return 1 / tokens_per_s if tokens_per_s else 0.0

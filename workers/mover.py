"""How an engine has blocks copied while it goes on with its steps."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from warmfleet.core.arrays import BlockIds, Bytes, Hashes, Ints
from warmfleet.messages.placement import PullSource


@dataclass(frozen=True, slots=True)
class Pull:
    """A fetch under way. Its target blocks may be written until `done` resolves."""

    done: Future[int]  # how many leading blocks arrived whole; 0 on failure, never an exception
    abort: Callable[[], None]  # makes `done` resolve soon; callable from any thread


@dataclass(frozen=True, slots=True)
class Lease:
    """Leading blocks of a prefix, pinned for a peer until it gives them back or they expire."""

    id: int
    tiers: Bytes  # DEVICE or HOST, for each block
    places: Ints  # its block id, or its host slot


class BlockMover(Protocol):
    """Copies on every rank of a worker. Each call returns at once."""

    def offload(self, block_ids: BlockIds, host_slots: Ints) -> Future[None]: ...

    def restore(self, host_slots: Ints, block_ids: BlockIds) -> Future[None]: ...

    def pull(self, source: PullSource, hashes: Hashes, block_ids: BlockIds) -> Pull:
        """Fetches consecutive blocks of a prefix from a peer."""

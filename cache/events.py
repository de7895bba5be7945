"""What a worker tells the index about its blocks."""

from dataclasses import dataclass

import numpy as np

from warmfleet.core.arrays import Bytes, Hashes

# An event's kind is `2 * tier + removed`. Plain integers, because compiled loops read them.
DEVICE = 0
HOST = 1
DISK = 2  # Its events are hints: they may be lost or repeated, and are in no snapshot or digest.
DEVICE_STORED = 0
DEVICE_REMOVED = 1
HOST_STORED = 2
HOST_REMOVED = 3
DISK_STORED = 4
DISK_REMOVED = 5

_MASK = 2**64 - 1


@dataclass(frozen=True, slots=True)
class CacheEvents:
    """Events in the order they happened. For one hash and tier, stored and removed alternate."""

    hashes: Hashes
    kinds: Bytes

    def __len__(self) -> int:
        return len(self.kinds)

    @staticmethod
    def of(hashes: Hashes, kind: int) -> "CacheEvents":
        """Returns an event of one kind for each hash."""
        return CacheEvents(hashes, np.full(len(hashes), kind, np.uint8))

    @staticmethod
    def join(*parts: "CacheEvents") -> "CacheEvents":
        """Returns the events of all parts, in their order."""
        parts = (NO_EVENTS, *parts)
        return CacheEvents(
            np.concatenate([part.hashes for part in parts]),
            np.concatenate([part.kinds for part in parts]),
        )


NO_EVENTS = CacheEvents(np.empty((0, 2), np.uint64), np.empty(0, np.uint8))


def digest_of(snapshot: CacheEvents) -> int:
    """Sums `first word * (2 * tier + 1)` over stored events, modulo 2**64.

    A sum does not depend on order, so the index can keep its own up to date event by event.
    """
    return int((snapshot.hashes[:, 0] * (snapshot.kinds + np.uint64(1))).sum()) & _MASK

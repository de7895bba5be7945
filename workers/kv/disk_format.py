"""The header of a file of the disk tier, and deleting files by the owner that it names."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from warmfleet.core.ownership import ForgetOrder, Owner

FORMAT_VERSION = 2  # It also rises when a release computes other keys and values from one model.
OWNERLESS_VERSION = 1  # The same, but with no owner. It is read, and never written.

_MAGIC = b"warmfKV\n"
_MODEL = struct.Struct("<8sII32sQ")  # magic, version, rank, identity, bytes of a block
_OWNER = struct.Struct("<QQd")  # tenant, salt, when the request arrived
HEADER_BYTES = _MODEL.size + _OWNER.size


class FileOrigin(NamedTuple):
    """Says for whom and when a file's blocks were kept."""

    owner: Owner
    # When their request reached its worker. One that was running at the time of a forget is older
    # than the forget, however late its files were written.
    arrived_unix_s: float


class Deletion(NamedTuple):
    """Picks the files of an order's owners whose requests arrived before some time."""

    order: ForgetOrder
    before_unix_s: float = math.inf


class HeaderFormat:
    """Writes and recognises the headers of one rank of one model."""

    def __init__(self, identity: bytes, rank: int, block_bytes: int) -> None:
        self._current = _MODEL.pack(_MAGIC, FORMAT_VERSION, rank, identity, block_bytes)
        self._ownerless = _MODEL.pack(_MAGIC, OWNERLESS_VERSION, rank, identity, block_bytes)

    def pack(self, provenance: FileOrigin) -> bytes:
        """Returns the header of a new file."""
        owner = provenance.owner
        return self._current + _OWNER.pack(owner.tenant, owner.salt, provenance.arrived_unix_s)

    def measure(self, top: bytes) -> int | None:
        """Returns the size of the header that a file begins with, or None if it is not ours."""
        if top.startswith(self._current):
            return HEADER_BYTES
        return _MODEL.size if top.startswith(self._ownerless) else None


def read_provenance(top: bytes) -> FileOrigin | None:
    """Returns what the first bytes of any model's file say of its owner, or None if nothing."""
    if len(top) < HEADER_BYTES or _MODEL.unpack_from(top)[:2] != (_MAGIC, FORMAT_VERSION):
        return None
    tenant, salt, arrived_unix_s = _OWNER.unpack_from(top, _MODEL.size)
    return FileOrigin(Owner(tenant, salt), arrived_unix_s)


class DeletionTable:
    """Tells in constant time whether any of many deletions picks a file."""

    def __init__(self, deletions: Sequence[Deletion]) -> None:
        self._before_unix_s: dict[ForgetOrder, float] = {}
        for order, before_unix_s in sorted(deletions, key=lambda each: each.before_unix_s):
            self._before_unix_s[order] = before_unix_s

    def picks(self, provenance: FileOrigin) -> bool:
        """Returns whether a file has to go."""
        owner = provenance.owner
        orders = (
            ForgetOrder(tenant, salt)
            for tenant in (owner.tenant, None)
            for salt in (owner.salt, None)
        )
        latest_unix_s = max(self._before_unix_s.get(order, -math.inf) for order in orders)
        return provenance.arrived_unix_s < latest_unix_s

"""The header of a file of the disk tier, and deleting files by the owner that it names."""

import hashlib
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from warmfleet.core.ownership import ForgetOrder, Owner

# It also rises, past HEAD_VERSION, when a release computes other keys and values from one model.
FORMAT_VERSION = 2
OWNERLESS_VERSION = 1  # The same, but with no owner. It is read, and never written.
# The same as FORMAT_VERSION, and in the same folder, but each block ends with a prediction head's
# data. The header names that head, so that a fleet with another or none reads only the model's.
HEAD_VERSION = 3

_MAGIC = b"warmfKV\n"
_MODEL = struct.Struct("<8sII32sQ")  # magic, version, rank, identity, bytes of a block
_OWNER = struct.Struct("<QQd")  # tenant, salt, when the request arrived
_HEAD = struct.Struct("<32sQ")  # the head's identity, and the bytes that it adds to a block
HEADER_BYTES = _MODEL.size + _OWNER.size
MAX_HEADER_BYTES = HEADER_BYTES + _HEAD.size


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


class FileLayout(NamedTuple):
    """Says how a file that we can read is laid out."""

    header_bytes: int
    block_bytes: int
    usable_bytes: int  # at the start of each block: the model's, and then the head's if it is ours


class HeaderFormat:
    """Writes and recognises the headers of one rank of one model."""

    def __init__(
        self,
        identity: bytes,
        rank: int,
        model_bytes: int,
        head_digest: str = "",
        head_bytes: int = 0,
    ) -> None:
        """A block has `model_bytes`, and then `head_bytes` if the fleet has a prediction head."""
        self._model_bytes = model_bytes
        self._plain = _MODEL.pack(_MAGIC, FORMAT_VERSION, rank, identity, model_bytes)
        self._ownerless = _MODEL.pack(_MAGIC, OWNERLESS_VERSION, rank, identity, model_bytes)
        self._with_head = _MODEL.pack(_MAGIC, HEAD_VERSION, rank, identity, model_bytes)
        head_identity = hashlib.sha256(head_digest.encode()).digest()
        self._head = _HEAD.pack(head_identity, head_bytes) if head_bytes else b""

    def pack(self, provenance: FileOrigin) -> bytes:
        """Returns the header of a new file."""
        owner = provenance.owner
        origin = _OWNER.pack(owner.tenant, owner.salt, provenance.arrived_unix_s)
        return (self._with_head if self._head else self._plain) + origin + self._head

    def measure(self, top: bytes) -> FileLayout | None:
        """Reads a file's first MAX_HEADER_BYTES. Returns None if it is not of our model."""
        model_bytes = self._model_bytes
        if top.startswith(self._plain):
            return FileLayout(HEADER_BYTES, model_bytes, model_bytes)
        if top.startswith(self._ownerless):
            return FileLayout(_MODEL.size, model_bytes, model_bytes)
        if not top.startswith(self._with_head) or len(top) < MAX_HEADER_BYTES:
            return None
        head = top[HEADER_BYTES:MAX_HEADER_BYTES]
        block_bytes = model_bytes + _HEAD.unpack(head)[1]
        usable_bytes = block_bytes if head == self._head else model_bytes
        return FileLayout(MAX_HEADER_BYTES, block_bytes, usable_bytes)


def read_provenance(top: bytes) -> FileOrigin | None:
    """Returns what the first bytes of any model's file say of its owner, or None if nothing."""
    if len(top) < HEADER_BYTES:
        return None
    magic, version, *_ = _MODEL.unpack_from(top)
    if magic != _MAGIC or version not in (FORMAT_VERSION, HEAD_VERSION):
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

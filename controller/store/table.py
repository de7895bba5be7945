"""Keeps each tenant's records for a while, within one bound on memory."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from warmfleet.core.ownership import NO_KEY_OWNER, ForgetOrder, Owner, number_of

MAX_STORE_BYTES = 256 * 2**20
LIFETIME_S = 24 * 3600.0

# A record is large when so many of its size would fill the table: by default, past 1 MiB.
_LARGE_RECORDS_A_TABLE = 256

# What Python spends beside the bytes themselves.
_RECORD_BYTES = 384
_PART_BYTES = 192
_POINTER_BYTES = 8


@dataclass(slots=True)
class _Part:
    """Holds bytes that several records may share."""

    data: bytes
    num_uses: int = 0


class _Record(NamedTuple):
    """Holds a stored response as the parts that it is made of."""

    expires_s: float
    parts: tuple[_Part, ...]
    salt: int  # as `Owner` has it


@dataclass(slots=True)
class _TenantRecords:
    """Holds one tenant's records. Turns of a chat repeat each other, so a part is kept once."""

    records: OrderedDict[str, _Record] = field(default_factory=OrderedDict)  # the oldest first
    parts: dict[bytes, _Part] = field(default_factory=dict)
    num_bytes: int = 0
    large_sizes: dict[str, int] = field(default_factory=dict)  # by key, the oldest first

    def add(self, key: str, expires_s: float, pieces: Sequence[bytes], salt: int) -> None:
        parts = []
        for data in pieces:
            part = self.parts.get(data)
            if part is None:
                part = _Part(data)
                self.parts[data] = part
                self.num_bytes += _PART_BYTES + len(data)
            part.num_uses += 1
            parts.append(part)
        self.records[key] = _Record(expires_s, tuple(parts), salt)
        self.num_bytes += _RECORD_BYTES + _POINTER_BYTES * len(parts)

    def remove(self, key: str) -> None:
        parts = self.records.pop(key).parts
        self.large_sizes.pop(key, None)
        self.num_bytes -= _RECORD_BYTES + _POINTER_BYTES * len(parts)
        for part in parts:
            part.num_uses -= 1
            if not part.num_uses:
                del self.parts[part.data]
                self.num_bytes -= _PART_BYTES + len(part.data)


class RecordTable:
    """Stores records in memory. When it is full, the tenant with the most loses its oldest.

    Many callers may share a tenant, and a few huge records of one should not push out thousands of
    the others'. So while a tenant's large records take more than a quarter of the table, the oldest
    of those goes first.
    """

    def __init__(self, max_bytes: int = MAX_STORE_BYTES, lifetime_s: float = LIFETIME_S) -> None:
        self._max_bytes = max_bytes
        self._lifetime_s = lifetime_s
        self._tenants: dict[str, _TenantRecords] = {}
        # Called with the tenant and key of each record that leaves, whatever the cause.
        self.on_removed: Callable[[str, str], None] = lambda tenant, key: None

    @property
    def num_bytes(self) -> int:
        """The memory that all records take, with Python's overhead."""
        return sum(held.num_bytes for held in self._tenants.values())

    def put(
        self,
        tenant: str,
        key: str,
        parts: Sequence[bytes],
        now_s: float,
        salt: int = NO_KEY_OWNER.salt,
    ) -> bool:
        """Stores a record, and says whether it is kept. One may fill a quarter of the table."""
        size = sum(map(len, parts))
        if size > self._max_bytes // 4:
            return False
        self.delete(tenant, key)
        held = self._tenants.setdefault(tenant, _TenantRecords())
        held.add(key, now_s + self._lifetime_s, parts, salt)
        if size > self._max_bytes // _LARGE_RECORDS_A_TABLE:
            held.large_sizes[key] = size
        while self.num_bytes > self._max_bytes:
            self._evict_one()
        return key in held.records

    def get(self, tenant: str, key: str, now_s: float) -> list[bytes] | None:
        """Returns a record's parts, or None if it is not there or has expired."""
        held = self._tenants.get(tenant)
        record = held.records.get(key) if held else None
        if record is None or now_s >= record.expires_s:
            return None
        return [part.data for part in record.parts]

    def delete(self, tenant: str, key: str) -> bool:
        """Deletes a record, and says whether there was one."""
        held = self._tenants.get(tenant)
        if held is None or key not in held.records:
            return False
        held.remove(key)
        if not held.records:
            del self._tenants[tenant]
        self.on_removed(tenant, key)
        return True

    def forget(self, order: ForgetOrder) -> int:
        """Deletes the records of the order's owners, and returns how many there were."""
        covered = []
        for tenant, held in self._tenants.items():
            number = number_of(tenant)
            for key, record in held.records.items():
                if order.covers(Owner(number, record.salt)):
                    covered.append((tenant, key))
        for tenant, key in covered:
            self.delete(tenant, key)
        return len(covered)

    def expire(self, now_s: float) -> None:
        """Deletes the records whose lifetime has ended."""
        for tenant, held in list(self._tenants.items()):
            while held.records:
                key, oldest = next(iter(held.records.items()))
                if now_s < oldest.expires_s:
                    break
                self.delete(tenant, key)

    def _evict_one(self) -> None:
        tenant, held = max(self._tenants.items(), key=lambda item: item[1].num_bytes)
        is_flooded = sum(held.large_sizes.values()) > self._max_bytes // 4
        oldest_first = held.large_sizes if is_flooded else held.records
        self.delete(tenant, next(iter(oldest_first)))

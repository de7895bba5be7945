"""Keeps each tenant's records for a while, within one bound on memory."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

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
    data: bytes
    num_uses: int = 0


@dataclass(slots=True)
class _Shelf:
    """One tenant's. Turns of a conversation repeat each other, so equal parts are kept once."""

    records: OrderedDict[str, tuple[float, tuple[_Part, ...]]] = field(default_factory=OrderedDict)
    parts: dict[bytes, _Part] = field(default_factory=dict)
    num_bytes: int = 0
    large_sizes: dict[str, int] = field(default_factory=dict)  # by key, the oldest first

    def add(self, key: str, expires_s: float, pieces: Sequence[bytes]) -> None:
        parts = []
        for data in pieces:
            if (part := self.parts.get(data)) is None:
                part = self.parts[data] = _Part(data)
                self.num_bytes += _PART_BYTES + len(data)
            part.num_uses += 1
            parts.append(part)
        self.records[key] = expires_s, tuple(parts)
        self.num_bytes += _RECORD_BYTES + _POINTER_BYTES * len(parts)

    def remove(self, key: str) -> None:
        _, parts = self.records.pop(key)
        self.large_sizes.pop(key, None)
        self.num_bytes -= _RECORD_BYTES + _POINTER_BYTES * len(parts)
        for part in parts:
            part.num_uses -= 1
            if not part.num_uses:
                del self.parts[part.data]
                self.num_bytes -= _PART_BYTES + len(part.data)


class RecordTable:
    """When it is full, the tenant that holds the most loses its oldest record.

    Many callers may share a tenant, and a few huge records of one should not push out thousands of
    the others'. So while a tenant's large records take more than a quarter of the table, the oldest
    of those goes first.
    """

    def __init__(self, max_bytes: int = MAX_STORE_BYTES, lifetime_s: float = LIFETIME_S) -> None:
        self._max_bytes = max_bytes
        self._lifetime_s = lifetime_s
        self._shelves: dict[str, _Shelf] = {}
        # Called with the tenant and key of each record that leaves, whatever the cause.
        self.on_removed: Callable[[str, str], None] = lambda tenant, key: None

    @property
    def num_bytes(self) -> int:
        return sum(shelf.num_bytes for shelf in self._shelves.values())

    def put(self, tenant: str, key: str, parts: Sequence[bytes], now_s: float) -> bool:
        """False if it is not kept. No one record may push out more than a quarter of the rest."""
        size = sum(map(len, parts))
        if size > self._max_bytes // 4:
            return False
        self.delete(tenant, key)
        shelf = self._shelves.setdefault(tenant, _Shelf())
        shelf.add(key, now_s + self._lifetime_s, parts)
        if size > self._max_bytes // _LARGE_RECORDS_A_TABLE:
            shelf.large_sizes[key] = size
        while self.num_bytes > self._max_bytes:
            owner, largest = max(self._shelves.items(), key=lambda item: item[1].num_bytes)
            is_flooded = sum(largest.large_sizes.values()) > self._max_bytes // 4
            self.delete(owner, next(iter(largest.large_sizes if is_flooded else largest.records)))
        return key in shelf.records

    def get(self, tenant: str, key: str, now_s: float) -> list[bytes] | None:
        shelf = self._shelves.get(tenant)
        expires_s, parts = shelf.records.get(key, (now_s, ())) if shelf else (now_s, ())
        return [part.data for part in parts] if now_s < expires_s else None

    def delete(self, tenant: str, key: str) -> bool:
        shelf = self._shelves.get(tenant)
        if shelf is None or key not in shelf.records:
            return False
        shelf.remove(key)
        if not shelf.records:
            del self._shelves[tenant]
        self.on_removed(tenant, key)
        return True

    def expire(self, now_s: float) -> None:
        for tenant, shelf in list(self._shelves.items()):
            while shelf.records:
                key, (expires_s, _) = next(iter(shelf.records.items()))
                if now_s < expires_s:
                    break
                self.delete(tenant, key)

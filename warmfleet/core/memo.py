"""Keeps the results of work on earlier prompts, so that a chat's next turn does not repeat it.

A result is bytes under a digest of its input, and belongs to one tenant and salt. Nothing depends
on finding it: whoever misses does the work again.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from warmfleet.core.ownership import ForgetOrder, ForgottenCounts, Owner

# What an entry holds. These are also the places that `forget` counts.
MemoKind: TypeAlias = Literal["tokenizer_pieces", "remembered_hashes", "advice_runs", "image_sizes"]
_EntryKey: TypeAlias = tuple[int, MemoKind, bytes]  # a salt, a kind and a digest

_ENTRY_BYTES = 400  # what Python spends on an entry and its key, beside the value


@dataclass(slots=True)
class _TenantEntries:
    """Holds one tenant's entries, the least recently used first."""

    values: OrderedDict[_EntryKey, bytes] = field(default_factory=OrderedDict)
    num_bytes: int = 0


class MemoTable:
    """Holds every owner's entries, within `max_bytes`. Threads may share it.

    When it is full, the tenant that holds the most loses its least recently used entries. So a
    flood from one tenant does not make the others' turns slower.
    """

    def __init__(self, max_bytes: int) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._tenants: dict[int, _TenantEntries] = {}
        self._num_orders = 0
        self._lock = threading.Lock()

    def memo_of(self, owner: Owner, stores: bool = True) -> "Memo":
        """Returns an owner's view for one request. Without `stores`, the view only reads."""
        return Memo(self, owner, self._num_orders if stores else None)

    def get(self, owner: Owner, kind: MemoKind, digest: bytes) -> bytes | None:
        """Returns an entry's value and marks it as used, or returns None."""
        key = (owner.salt, kind, digest)
        with self._lock:
            entries = self._tenants.get(owner.tenant)
            if entries is None or key not in entries.values:
                return None
            entries.values.move_to_end(key)
            return entries.values[key]

    def put(
        self, owner: Owner, kind: MemoKind, digest: bytes, value: bytes, num_orders: int
    ) -> None:
        """Stores an entry, unless `forget` has run since there had been `num_orders` calls of it.

        A thread may still be working on a request that has just been forgotten.
        """
        key = (owner.salt, kind, digest)
        with self._lock:
            if num_orders != self._num_orders:
                return
            entries = self._tenants.get(owner.tenant)
            if entries is None:
                entries = _TenantEntries()
                self._tenants[owner.tenant] = entries
            if key in entries.values:
                return
            entries.values[key] = value
            entries.num_bytes += _ENTRY_BYTES + len(value)
            self.num_bytes += _ENTRY_BYTES + len(value)
            while self.num_bytes > self._max_bytes:
                largest = max(self._tenants, key=lambda tenant: self._tenants[tenant].num_bytes)
                self._remove(largest, next(iter(self._tenants[largest].values)))

    def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Drops the entries of the owners that `order` covers, and counts them by kind."""
        counts: ForgottenCounts = dict.fromkeys(get_args(MemoKind), 0)
        with self._lock:
            self._num_orders += 1
            for tenant, entries in list(self._tenants.items()):
                if order.tenant not in (None, tenant):
                    continue
                for key in list(entries.values):
                    salt, kind, _ = key
                    if order.salt in (None, salt):
                        self._remove(tenant, key)
                        counts[kind] += 1
        return counts

    def _remove(self, tenant: int, key: _EntryKey) -> None:
        entries = self._tenants[tenant]
        size = _ENTRY_BYTES + len(entries.values.pop(key))
        entries.num_bytes -= size
        self.num_bytes -= size
        if not entries.values:
            del self._tenants[tenant]


class Memo:
    """Reads and writes one owner's entries, on behalf of one request."""

    __slots__ = ("_num_orders", "_table", "owner")

    def __init__(self, table: MemoTable, owner: Owner, num_orders: int | None) -> None:
        self._table = table
        self.owner = owner
        self._num_orders = num_orders  # None for a view that stores nothing

    def get(self, kind: MemoKind, digest: bytes) -> bytes | None:
        """Returns what was stored under `digest`, if it is still there."""
        return self._table.get(self.owner, kind, digest)

    def put(self, kind: MemoKind, digest: bytes, value: bytes) -> None:
        """Stores the result of the work whose whole input `digest` covers."""
        if self._num_orders is not None:
            self._table.put(self.owner, kind, digest, value, self._num_orders)

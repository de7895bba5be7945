"""Copies the store's records to the fleet's archive, and brings them back into a new store.

Like the table, the archive holds a part once for each tenant, so a turn of a conversation writes
only what is new. It holds only what the table does, and so has the table's bound. Its entries are

    responses/parts/TENANT/DIGEST     a part
    responses/records/TENANT/KEY      a line of JSON, and then the digests of the record's parts

where TENANT and KEY are digests too. A record is written after its parts and deleted before them,
so a crash leaves at worst parts of no record, which `restore` deletes.
"""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from warmfleet.controller.store.archive import Archive
from warmfleet.controller.store.table import RecordTable

_PARTS = "responses/parts/"
_RECORDS = "responses/records/"
_DIGEST_BYTES = 16


@dataclass(frozen=True, slots=True)
class _NewRecord:
    """Holds a record that has yet to be written."""

    stored_at_s: float
    parts: Sequence[bytes]
    salt: int


@dataclass(slots=True)
class _TenantCopy:
    """Holds what the archive has of one tenant, and what it has yet to hear."""

    records: dict[str, bytes] = field(default_factory=dict)  # each key's digests, joined
    part_uses: Counter[bytes] = field(default_factory=Counter)  # by digest
    changes: dict[str, _NewRecord | None] = field(default_factory=dict)  # None to remove
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)


class RecordMirror:
    """Notes the table's changes as they happen, and writes them when it is flushed.

    Tenants share no entry, so each is flushed by itself, and waits for no other.
    """

    def __init__(self, table: RecordTable, archive: Archive) -> None:
        self._table = table
        self._archive = archive
        self._tenants: dict[str, _TenantCopy] = {}
        table.on_removed = self._note_removal

    async def restore(self, now_s: float) -> None:
        """Fills the empty table from the archive. Records keep their age."""
        parts = await self._archive.read(_PARTS)
        unused = set(parts)
        records = []
        for entry in (await self._archive.read(_RECORDS)).values():
            header, _, digests = entry.partition(b"\n")
            stored_at_s, tenant, key, salt = json.loads(header)
            records.append((stored_at_s, tenant, key, salt, digests))
        # The table evicts and expires its records in the order in which it got them.
        for stored_at_s, tenant, key, salt, digests in sorted(records):
            copy = self._copy_of(tenant)
            copy.records[key] = digests
            copy.part_uses.update(_split(digests))
            names = [_part_name(tenant, digest) for digest in _split(digests)]
            unused.difference_update(names)
            is_kept = False
            if all(name in parts for name in names):
                own_parts = [parts[name] for name in names]
                is_kept = self._table.put(tenant, key, own_parts, stored_at_s, salt)
            if not is_kept:
                self._note_removal(tenant, key)
            await asyncio.sleep(0)  # The supervisor's heartbeat must get through.
        self._table.expire(now_s)
        await self._archive.delete([_PARTS + name for name in unused])
        await self.flush_all()

    def note_put(
        self, tenant: str, key: str, parts: Sequence[bytes], now_s: float, salt: int
    ) -> None:
        """Notes that the table has kept a record. The table itself tells of removals."""
        self._copy_of(tenant).changes[key] = _NewRecord(now_s, parts, salt)

    async def flush(self, tenant: str) -> None:
        """Returns once the archive has the tenant's changes so far. Do not cancel it.

        If it raises `UnavailableError`, the next flush writes what is left.
        """
        copy = self._copy_of(tenant)
        async with copy.writing:
            for key, change in list(copy.changes.items()):
                await self._delete(tenant, copy, key)
                if change is not None:
                    await self._write(tenant, copy, key, change)
                if copy.changes[key] is change:  # Else it has changed again meanwhile.
                    del copy.changes[key]

    def tenants_with_changes(self) -> list[str]:
        """Lists the tenants that have something to flush."""
        return [tenant for tenant, copy in self._tenants.items() if copy.changes]

    async def flush_all(self) -> None:
        """Flushes every tenant in turn."""
        for tenant in self.tenants_with_changes():
            await self.flush(tenant)

    def _copy_of(self, tenant: str) -> _TenantCopy:
        """Returns a tenant's copy. There is one for each API key at most, so none is dropped."""
        return self._tenants.setdefault(tenant, _TenantCopy())

    def _note_removal(self, tenant: str, key: str) -> None:
        self._copy_of(tenant).changes[key] = None

    async def _write(self, tenant: str, copy: _TenantCopy, key: str, record: _NewRecord) -> None:
        """Writes a record, after those of its parts that the archive lacks."""
        digests = [_digest(part) for part in record.parts]
        new_parts = {
            _PARTS + _part_name(tenant, digest): part
            for digest, part in zip(digests, record.parts, strict=True)
            if digest not in copy.part_uses
        }
        # Counted before they are written, so that `_delete` finds what a failed write has left.
        copy.records[key] = b"".join(digests)
        copy.part_uses.update(digests)
        header = json.dumps([record.stored_at_s, tenant, key, record.salt]).encode()
        await self._archive.write(new_parts)
        await self._archive.write({_record_key(tenant, key): header + b"\n" + copy.records[key]})

    async def _delete(self, tenant: str, copy: _TenantCopy, key: str) -> None:
        """Deletes a record if the archive has it, and then the parts that only it used."""
        if key not in copy.records:
            return
        uses = Counter(_split(copy.records[key]))
        unused = [digest for digest, count in uses.items() if copy.part_uses[digest] == count]
        await self._archive.delete([_record_key(tenant, key)])
        await self._archive.delete([_PARTS + _part_name(tenant, digest) for digest in unused])
        del copy.records[key]
        copy.part_uses.subtract(uses)
        for digest in unused:
            del copy.part_uses[digest]


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_DIGEST_BYTES]


def _split(digests: bytes) -> list[bytes]:
    return [digests[at : at + _DIGEST_BYTES] for at in range(0, len(digests), _DIGEST_BYTES)]


def _part_name(tenant: str, digest: bytes) -> str:
    return f"{_digest(tenant.encode()).hex()}/{digest.hex()}"


def _record_key(tenant: str, key: str) -> str:
    return f"{_RECORDS}{_digest(tenant.encode()).hex()}/{_digest(key.encode()).hex()}"

"""The store's gRPC server, and the Ray actor that it runs in."""

import asyncio
import hashlib
import json
import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from warmfleet.advice.table import PromptTable
from warmfleet.controller.store.advice import AdviceServicer
from warmfleet.controller.store.archive import Archive, RayKeyValues
from warmfleet.controller.store.table import RecordTable
from warmfleet.core.errors import UnavailableError
from warmfleet.core.tasks import Tasks
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto import internal_pb2_grpc as services
from warmfleet.proto.advice_pb2_grpc import add_AdviceServiceServicer_to_server
from warmfleet.wire.actor import FleetActor
from warmfleet.wire.channels import Credentials

# Copies the store's records to the fleet's archive, and brings them back into a new store.
#
# Like the table, the archive holds a part once for each tenant, so a turn of a conversation writes
# only what is new. It holds only what the table does, and so has the table's bound. Its entries are
#
#     responses/parts/TENANT/DIGEST     a part
#     responses/records/TENANT/KEY      a line of JSON, and then the digests of the record's parts
#
# where TENANT and KEY are digests too. A record is written after its parts and deleted before them,
# so a crash leaves at worst parts of no record, which `restore` deletes.

_PARTS, _RECORDS = "responses/parts/", "responses/records/"
_DIGEST_BYTES = 16


@dataclass(frozen=True, slots=True)
class _NewRecord:
    stored_at_s: float
    parts: Sequence[bytes]


@dataclass(slots=True)
class _TenantCopy:
    """What the archive has of one tenant, and what it has yet to hear."""

    records: dict[str, bytes] = field(default_factory=dict)  # each key's digests, joined
    part_uses: Counter[bytes] = field(default_factory=Counter)  # by digest
    changes: dict[str, _NewRecord | None] = field(default_factory=dict)  # None for a removal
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
            stored_at_s, tenant, key = json.loads(header)
            records.append((stored_at_s, tenant, key, digests))
        # The table evicts and expires its records in the order in which it got them.
        for stored_at_s, tenant, key, digests in sorted(records):
            copy = self._copy_of(tenant)
            copy.records[key] = digests
            copy.part_uses.update(_split(digests))
            names = [_part_name(tenant, digest) for digest in _split(digests)]
            unused.difference_update(names)
            is_whole = all(name in parts for name in names)
            if not is_whole or not self._table.put(
                tenant, key, [parts[name] for name in names], stored_at_s
            ):
                self._note_removal(tenant, key)
            await asyncio.sleep(0)  # The supervisor's heartbeat must get through.
        self._table.expire(now_s)
        await self._archive.delete([_PARTS + name for name in unused])
        await self.flush_all()

    def note_put(self, tenant: str, key: str, parts: Sequence[bytes], now_s: float) -> None:
        self._copy_of(tenant).changes[key] = _NewRecord(now_s, parts)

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
        return [tenant for tenant, copy in self._tenants.items() if copy.changes]

    async def flush_all(self) -> None:
        for tenant in self.tenants_with_changes():
            await self.flush(tenant)

    def _copy_of(self, tenant: str) -> _TenantCopy:
        """There is one for each API key at most."""
        return self._tenants.setdefault(tenant, _TenantCopy())

    def _note_removal(self, tenant: str, key: str) -> None:
        self._copy_of(tenant).changes[key] = None

    async def _write(self, tenant: str, copy: _TenantCopy, key: str, record: _NewRecord) -> None:
        digests = [_digest(part) for part in record.parts]
        new_parts = {
            _PARTS + _part_name(tenant, digest): part
            for digest, part in zip(digests, record.parts, strict=True)
            if digest not in copy.part_uses
        }
        # Counted before they are written, so that `_delete` finds what a failed write has left.
        copy.records[key] = b"".join(digests)
        copy.part_uses.update(digests)
        header = json.dumps([record.stored_at_s, tenant, key]).encode()
        await self._archive.write(new_parts)
        await self._archive.write({_record_key(tenant, key): header + b"\n" + copy.records[key]})

    async def _delete(self, tenant: str, copy: _TenantCopy, key: str) -> None:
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


# The store's gRPC server, and the Ray actor that it runs in.

_SWEEP_S = 60.0

_log = logging.getLogger(__name__)


class StoreService(services.StoreServiceServicer):
    """With an `archive`, it starts with the records there, and answers a change once it is there.

    Records are dated by the wall clock, since they may come back on another machine.
    """

    def __init__(
        self,
        table: RecordTable,
        credentials: Credentials,
        host: str,
        archive: Archive | None = None,
    ) -> None:
        self.prompts = PromptTable()
        self._table = table
        self._mirror = RecordMirror(table, archive) if archive else None
        self._server, self.address = credentials.listen(host)
        self._tasks = Tasks()

    async def start(self) -> None:
        if self._mirror is not None:
            await self._mirror.restore(time.time())
        services.add_StoreServiceServicer_to_server(self, self._server)
        add_AdviceServiceServicer_to_server(AdviceServicer(self.prompts), self._server)
        await self._server.start()
        self._tasks.start(self._expire())

    async def stop(self) -> None:
        await self._tasks.close()
        await self._server.stop(None)

    async def PutRecord(self, request: pb.PutRecordRequest, context: Any) -> pb.PutRecordResponse:
        parts, now_s = list(request.parts), time.time()
        kept = self._table.put(request.tenant, request.key, parts, now_s)
        if kept and self._mirror is not None:
            self._mirror.note_put(request.tenant, request.key, parts, now_s)
        await self._await_archive(request.tenant, context)
        return pb.PutRecordResponse(kept=kept)

    async def GetRecord(self, request: pb.GetRecordRequest, context: Any) -> pb.GetRecordResponse:
        parts = self._table.get(request.tenant, request.key, time.time())
        return pb.GetRecordResponse(found=parts is not None, parts=parts)

    async def DeleteRecord(
        self, request: pb.DeleteRecordRequest, context: Any
    ) -> pb.DeleteRecordResponse:
        found = self._table.delete(request.tenant, request.key)
        await self._await_archive(request.tenant, context)
        return pb.DeleteRecordResponse(found=found)

    async def _await_archive(self, tenant: str, context: Any) -> None:
        """Waits until the tenant's changes are archived, or fails the call so that it is repeated.

        Other tenants, whose records a put has evicted, are flushed meanwhile.
        """
        flush = self._start_flushes().get(tenant)
        # Shielded, because the writes have to end in their order even if the caller leaves.
        if flush is not None and not await asyncio.shield(flush):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "The change could not be archived.")

    def _start_flushes(self) -> dict[str, asyncio.Task[bool]]:
        if (mirror := self._mirror) is None:
            return {}
        tenants = mirror.tenants_with_changes()
        return {tenant: self._tasks.start(_try_flush(mirror, tenant)) for tenant in tenants}

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            self._table.expire(time.time())
            await asyncio.gather(*self._start_flushes().values())


async def _try_flush(mirror: RecordMirror, tenant: str) -> bool:
    try:
        await mirror.flush(tenant)
    except UnavailableError as error:
        _log.warning("Stored responses could not be archived.", extra={"cause": str(error)})
        return False
    return True


class StoreActor(FleetActor):
    """A process of its own: its tables outlive the controller, and never delay a placement."""

    async def serve(self, archive_id: str | None) -> str:
        archive = Archive(RayKeyValues(), self.options.name, archive_id) if archive_id else None
        self._service = StoreService(RecordTable(), self.credentials, self.host, archive)
        await self._service.start()
        return self._service.address

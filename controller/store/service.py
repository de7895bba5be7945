"""The store's gRPC server, and the Ray actor that it runs in."""

import asyncio
import logging
import time
from typing import Any

import grpc

from warmfleet.advice.table import PromptTable
from warmfleet.controller.store.advice import AdviceServicer
from warmfleet.controller.store.archive import Archive, RayKeyValues
from warmfleet.controller.store.mirror import RecordMirror
from warmfleet.controller.store.rates import serve_rates
from warmfleet.controller.store.table import RecordTable
from warmfleet.controller.store.timeline_table import TimelineTable
from warmfleet.controller.store.timelines import TimelineServicer
from warmfleet.core.errors import UnavailableError
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts
from warmfleet.core.tasks import Tasks
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto import internal_pb2_grpc as services
from warmfleet.proto.advice_pb2_grpc import add_AdviceServiceServicer_to_server
from warmfleet.proto.timeline_pb2_grpc import add_TimelineServiceServicer_to_server
from warmfleet.wire.actor import FleetActor
from warmfleet.wire.channels import Credentials

_SWEEP_S = 60.0

_log = logging.getLogger(__name__)


class StoreService(services.StoreServiceServicer):
    """Serves stored responses, cache advice and timelines to the gateways.

    With an `archive`, it starts with the records there, and answers a change once it is there too.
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
        self.timelines = TimelineTable(self.prompts.ranking.causes)
        self._table = table
        self._mirror = RecordMirror(table, archive) if archive else None
        self._server, self.address = credentials.listen(host)
        self._tasks = Tasks()

    async def start(self) -> None:
        """Restores the archived records, and then begins to serve at `address`."""
        if self._mirror is not None:
            await self._mirror.restore(time.time())
        services.add_StoreServiceServicer_to_server(self, self._server)
        add_AdviceServiceServicer_to_server(AdviceServicer(self.prompts), self._server)
        add_TimelineServiceServicer_to_server(TimelineServicer(self.timelines), self._server)
        serve_rates(self._server)
        await self._server.start()
        self._tasks.start(self._expire())

    async def stop(self) -> None:
        """Hangs up on every gateway."""
        await self._tasks.close()
        await self._server.stop(None)

    async def PutRecord(self, request: pb.PutRecordRequest, context: Any) -> pb.PutRecordResponse:
        """Stores a record, and says whether it was kept."""
        parts = list(request.parts)
        now_s = time.time()
        kept = self._table.put(request.tenant, request.key, parts, now_s, request.salt)
        if kept and self._mirror is not None:
            self._mirror.note_put(request.tenant, request.key, parts, now_s, request.salt)
        await self._await_archive(request.tenant, context)
        return pb.PutRecordResponse(kept=kept)

    async def GetRecord(self, request: pb.GetRecordRequest, context: Any) -> pb.GetRecordResponse:
        """Returns a record, unless it has expired or was evicted."""
        parts = self._table.get(request.tenant, request.key, time.time())
        return pb.GetRecordResponse(found=parts is not None, parts=parts)

    async def DeleteRecord(
        self, request: pb.DeleteRecordRequest, context: Any
    ) -> pb.DeleteRecordResponse:
        """Deletes a record, and says whether there was one."""
        found = self._table.delete(request.tenant, request.key)
        await self._await_archive(request.tenant, context)
        return pb.DeleteRecordResponse(found=found)

    async def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Deletes all that the store holds of the order's owners, and waits for the archive."""
        counts = {
            "stored_responses": self._table.forget(order),
            "advice_prompts": self.prompts.forget_owners(order),
            **self.timelines.forget(order),
        }
        flushes = asyncio.gather(*self._start_flushes().values())
        if not all(await asyncio.shield(flushes)):
            raise UnavailableError("The stored responses could not be deleted from the archive.")
        return counts

    async def _await_archive(self, tenant: str, context: Any) -> None:
        """Waits until the tenant's changes are archived, or fails the call so that it is repeated.

        Other tenants, whose records a put has evicted, are flushed meanwhile.
        """
        flush = self._start_flushes().get(tenant)
        # Shielded, because the writes have to end in their order even if the caller leaves.
        if flush is not None and not await asyncio.shield(flush):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "The change could not be archived.")

    def _start_flushes(self) -> dict[str, asyncio.Task[bool]]:
        """Starts a flush for each tenant that has changes, and returns them by tenant."""
        mirror = self._mirror
        if mirror is None:
            return {}
        tenants = mirror.tenants_with_changes()
        return {tenant: self._tasks.start(_try_flush(mirror, tenant)) for tenant in tenants}

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            self._table.expire(time.time())
            await asyncio.gather(*self._start_flushes().values())


async def _try_flush(mirror: RecordMirror, tenant: str) -> bool:
    """Flushes one tenant, and says whether that worked."""
    try:
        await mirror.flush(tenant)
    except UnavailableError as error:
        _log.warning("Stored responses could not be archived.", extra={"cause": str(error)})
        return False
    return True


class StoreActor(FleetActor):
    """Runs the store in its own process, which outlives a controller and delays no placement."""

    async def serve(self, archive_id: str | None) -> str:
        """Starts the gRPC server, and returns its address."""
        archive = Archive(RayKeyValues(), self.options.name, archive_id) if archive_id else None
        self._service = StoreService(RecordTable(), self.credentials, self.host, archive)
        await self._service.start()
        return self._service.address

    async def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Deletes all that the store holds of the order's owners."""
        return await self._service.forget(order)

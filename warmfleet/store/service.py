"""The store's gRPC server, and the Ray actor that it runs in."""

import asyncio
import time
from typing import Any

from warmfleet.advice.table import PromptTable
from warmfleet.core.tasks import Tasks
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto import internal_pb2_grpc as services
from warmfleet.proto.advice_pb2_grpc import add_AdviceServiceServicer_to_server
from warmfleet.rpc.actor import FleetActor
from warmfleet.rpc.channels import Credentials
from warmfleet.store.advice import AdviceServicer
from warmfleet.store.table import RecordTable

_SWEEP_S = 60.0


class StoreService(services.StoreServiceServicer):
    def __init__(self, table: RecordTable, credentials: Credentials, host: str) -> None:
        self.prompts = PromptTable()
        self._table = table
        self._server, self.address = credentials.listen(host)
        self._tasks = Tasks()

    async def start(self) -> None:
        services.add_StoreServiceServicer_to_server(self, self._server)
        add_AdviceServiceServicer_to_server(AdviceServicer(self.prompts), self._server)
        await self._server.start()
        self._tasks.start(self._expire())

    async def stop(self) -> None:
        await self._tasks.close()
        await self._server.stop(None)

    async def PutRecord(self, request: pb.PutRecordRequest, context: Any) -> pb.PutRecordResponse:
        kept = self._table.put(request.tenant, request.key, list(request.parts), time.monotonic())
        return pb.PutRecordResponse(kept=kept)

    async def GetRecord(self, request: pb.GetRecordRequest, context: Any) -> pb.GetRecordResponse:
        parts = self._table.get(request.tenant, request.key, time.monotonic())
        return pb.GetRecordResponse(found=parts is not None, parts=parts)

    async def DeleteRecord(
        self, request: pb.DeleteRecordRequest, context: Any
    ) -> pb.DeleteRecordResponse:
        return pb.DeleteRecordResponse(found=self._table.delete(request.tenant, request.key))

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            self._table.expire(time.monotonic())


class StoreActor(FleetActor):
    """A process of its own: its tables outlive the controller, and never delay a placement."""

    async def serve(self) -> str:
        self._service = StoreService(RecordTable(), self.credentials, self.host)
        await self._service.start()
        return self._service.address

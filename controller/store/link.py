"""A gateway's connection to its fleet's store, which starts with the first gateway."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import grpc

from warmfleet.controller.store.advice import AdviceLink
from warmfleet.core.errors import UnavailableError
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import StoreServiceStub
from warmfleet.wire.channels import Credentials

STORE_TIMEOUT_S = 15.0  # enough for the store to be started, or replaced

_RETRY_S = 0.1
_CALLS_A_TENANT = 4  # A small request can ask for a large record, whose size is not known ahead.


class StoreLink:
    """`locate` gives the store's address, or None while it starts. Raises `UnavailableError`."""

    def __init__(
        self, credentials: Credentials, locate: Callable[[], Awaitable[str | None]]
    ) -> None:
        self.adviser = AdviceLink(self, credentials)
        self._credentials = credentials
        self._locate = locate
        self._channel: grpc.aio.Channel | None = None
        self._free: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._connecting = asyncio.Lock()
        self._preparing: asyncio.Task[None] | None = None

    def prepare(self) -> asyncio.Task[None]:
        """Has the store start meanwhile, so that a first request need not wait for it."""

        async def connect() -> None:
            with contextlib.suppress(UnavailableError):
                await self.connect()

        self._preparing = self._preparing or asyncio.create_task(connect())
        return self._preparing

    async def put(self, tenant: str, key: str, parts: Sequence[bytes]) -> bool:
        request = pb.PutRecordRequest(tenant=tenant, key=key, parts=parts)
        return bool((await self._call("PutRecord", request)).kept)

    async def get(self, tenant: str, key: str) -> list[bytes] | None:
        reply = await self._call("GetRecord", pb.GetRecordRequest(tenant=tenant, key=key))
        return list(reply.parts) if reply.found else None

    async def delete(self, tenant: str, key: str) -> bool:
        request = pb.DeleteRecordRequest(tenant=tenant, key=key)
        return bool((await self._call("DeleteRecord", request)).found)

    async def close(self) -> None:
        await self.adviser.close()
        if self._preparing is not None:
            self._preparing.cancel()
        if self._channel is not None:
            await self._channel.close()

    async def _call(self, method: str, request: Any) -> Any:
        free = self._free.setdefault(request.tenant, asyncio.Semaphore(_CALLS_A_TENANT))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STORE_TIMEOUT_S), free:
                while True:
                    channel = await self.connect()
                    try:
                        send = getattr(StoreServiceStub(channel), method)
                        return await send(request, metadata=self._credentials.metadata)
                    except grpc.aio.AioRpcError:
                        self.drop(channel)
                    await asyncio.sleep(_RETRY_S)
        raise UnavailableError("The fleet's store of responses does not answer.")

    async def connect(self) -> grpc.aio.Channel:
        async with self._connecting:
            while self._channel is None:
                if (address := await self._locate()) is None:
                    await asyncio.sleep(_RETRY_S)
                else:
                    self._channel = self._credentials.connect(address)
            return self._channel

    def drop(self, channel: grpc.aio.Channel) -> None:
        # Not closed: that would cancel the calls of others, which fail by themselves. It closes
        # when the last of them lets go.
        if self._channel is channel:
            self._channel = None

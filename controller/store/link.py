"""A gateway's connection to its fleet's store, which starts with the first gateway."""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import grpc

from warmfleet.controller.store.advice import AdviceLink
from warmfleet.controller.store.rates import RatesLink
from warmfleet.controller.store.timelines import TimelineLink
from warmfleet.core.errors import UnavailableError
from warmfleet.core.ownership import ForgetOrder, Forgetter, ForgottenCounts, Owner, add_counts
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import StoreServiceStub
from warmfleet.wire.channels import Credentials

STORE_TIMEOUT_S = 15.0  # enough for the store to be started, or replaced

_RETRY_S = 0.1
# How many calls a tenant may have open. A small request can ask for a large record, whose size is
# not known ahead.
_CALLS_A_TENANT = 4
_RECENT_FORGETS = 1024


class StoreLink:
    """Calls the store, and finds it again when it has been replaced.

    `locate` gives the store's address, or None while it starts. A call raises `UnavailableError` if
    no store answers in time.
    """

    def __init__(
        self, credentials: Credentials, locate: Callable[[], Awaitable[str | None]]
    ) -> None:
        self.adviser = AdviceLink(self, credentials)
        self.timelines = TimelineLink(self, credentials)
        self.rates = RatesLink(self, credentials)
        # Whoever keeps records in this process, as a WebSocket does for its next turn.
        self.copies: WeakSet[Forgetter] = WeakSet()
        self._recent_forgets: deque[tuple[float, ForgetOrder]] = deque(maxlen=_RECENT_FORGETS)
        self._credentials = credentials
        self._locate = locate
        self._channel: grpc.aio.Channel | None = None
        self._tenant_limits: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._connecting = asyncio.Lock()
        self._preparing: asyncio.Task[None] | None = None

    def prepare(self) -> asyncio.Task[None]:
        """Has the store start meanwhile, so that a first request need not wait for it."""

        async def connect() -> None:
            with contextlib.suppress(UnavailableError):
                await self.connect()

        if self._preparing is None:
            self._preparing = asyncio.create_task(connect())
        return self._preparing

    async def put(
        self,
        tenant: str,
        key: str,
        parts: Sequence[bytes],
        salt: str = "",
        begun_s: float = math.inf,
    ) -> bool:
        """Stores the record of a request that began at `begun_s`, and says whether it was kept."""
        owner = Owner.of(tenant, salt)
        request = pb.PutRecordRequest(tenant=tenant, key=key, parts=parts, salt=owner.salt)
        reply = await self._call("PutRecord", request, lambda: self.was_forgotten(owner, begun_s))
        return reply is not None and bool(reply.kept)

    def was_forgotten(self, owner: Owner, since_s: float) -> bool:
        """Says whether an order has covered `owner` since a time of `time.monotonic`.

        An answer may be complete before the order, and its record be stored only after it.
        """
        for heard_s, order in reversed(self._recent_forgets):
            if heard_s < since_s:
                return False
            if order.covers(owner):
                return True
        return len(self._recent_forgets) == _RECENT_FORGETS  # The order may be one that has gone.

    def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Deletes this process's copies of the order's records, and stores no more of them."""
        self._recent_forgets.append((time.monotonic(), order))
        return add_counts([each.forget(order) for each in self.copies])

    async def get(self, tenant: str, key: str) -> list[bytes] | None:
        """Returns a record's parts, or None if the store does not have it."""
        reply = await self._call("GetRecord", pb.GetRecordRequest(tenant=tenant, key=key))
        return list(reply.parts) if reply.found else None

    async def delete(self, tenant: str, key: str) -> bool:
        """Deletes a record, and says whether there was one."""
        request = pb.DeleteRecordRequest(tenant=tenant, key=key)
        return bool((await self._call("DeleteRecord", request)).found)

    async def close(self) -> None:
        """Closes the connection, and the streams on it."""
        await self.timelines.close()
        await self.adviser.close()
        if self._preparing is not None:
            self._preparing.cancel()
        if self._channel is not None:
            await self._channel.close()

    async def _call(
        self, method: str, request: Any, is_called_off: Callable[[], bool] = lambda: False
    ) -> Any:
        """Makes a call, and repeats it until a store answers or the time is up.

        It returns None if the call is called off before a store has answered.
        """
        limit = self._tenant_limits.setdefault(request.tenant, asyncio.Semaphore(_CALLS_A_TENANT))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STORE_TIMEOUT_S), limit:
                while True:
                    channel = await self.connect()
                    if is_called_off():
                        return None
                    try:
                        send = getattr(StoreServiceStub(channel), method)
                        return await send(request, metadata=self._credentials.metadata)
                    except grpc.aio.AioRpcError:
                        self.drop(channel)
                    await asyncio.sleep(_RETRY_S)
        raise UnavailableError("The fleet's store of responses does not answer.")

    async def connect(self) -> grpc.aio.Channel:
        """Returns the channel to the store, and waits for one to start if need be."""
        async with self._connecting:
            while self._channel is None:
                address = await self._locate()
                if address is None:
                    await asyncio.sleep(_RETRY_S)
                else:
                    self._channel = self._credentials.connect(address)
            return self._channel

    def drop(self, channel: grpc.aio.Channel) -> None:
        """Forgets a channel that has failed, so that the next call asks where the store is."""
        # Closing it would cancel the calls of others, which fail by themselves. It closes
        # when the last of them lets go.
        if self._channel is channel:
            self._channel = None

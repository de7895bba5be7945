"""Both ends of the calls between a gateway and its fleet's table of recent requests."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

import grpc

from warmfleet.controller.store.advice import StoreChannels
from warmfleet.controller.store.timeline_table import (
    FORGOTTEN_PLACE,
    TenantRefusals,
    TimelineTable,
)
from warmfleet.core.errors import DeadlineExceededError, UnavailableError
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts, number_of
from warmfleet.core.tasks import Tasks
from warmfleet.core.tenants import tenant_label
from warmfleet.proto import timeline_pb2 as pb
from warmfleet.proto import timeline_pb2_grpc as services
from warmfleet.wire.channels import Credentials
from warmfleet.wire.codec import decode, encode, encode_into
from warmfleet.wire.timeline import (
    MAX_TIMELINES,
    Activity,
    EndedRequest,
    RequestQuery,
    Timeline,
)

GATHER_S = 0.5  # A call costs far more than a request in it.
CALL_TIMEOUT_S = 5.0

_BATCH_REQUESTS = 256  # Packing more would hold the event loop for over a millisecond.
_LAST_FLUSH_S = 1.0
_NO_ANSWER = "The fleet's store, which keeps recent requests, does not answer."


class TimelineServicer(services.TimelineServiceServicer):
    """Serves the fleet's table of recent requests, in the store's process."""

    def __init__(self, table: TimelineTable) -> None:
        self._table = table

    async def Add(self, request: pb.AddRequest, context: Any) -> pb.AddResponse:
        """Adds a gateway's batch."""
        requests = [decode(EndedRequest, each) for each in request.requests]
        self._table.add(requests, [decode(TenantRefusals, each) for each in request.refusals])
        return pb.AddResponse()

    async def Find(self, request: pb.FindRequest, context: Any) -> pb.FindResponse:
        """Returns the requests that a query picks."""
        found = self._table.find(decode(RequestQuery, request))
        return pb.FindResponse(requests=[encode(pb.EndedRequest, each) for each in found])

    async def GetActivity(
        self, request: pb.GetActivityRequest, context: Any
    ) -> pb.GetActivityResponse:
        """Sums up a window of time."""
        activity = self._table.activity(request.window_s, request.block_size)
        return encode(pb.GetActivityResponse, activity)


class TimelineLink:
    """Sends a gateway's ended requests to the store in batches, and reads the whole fleet's.

    No request waits for it. While the store is away, it keeps as many as the table would.
    """

    def __init__(self, store: StoreChannels, credentials: Credentials) -> None:
        self._store = store
        self._metadata = credentials.metadata
        self._queue: deque[EndedRequest] = deque(maxlen=MAX_TIMELINES)
        self._refusals: dict[str, TenantRefusals] = {}  # by tenant
        self._sending = asyncio.Lock()
        self._is_due = False  # A task will send the queue.
        self._tasks = Tasks()

    def add(self, request: EndedRequest) -> None:
        """Queues a request for the table."""
        self._queue.append(request)
        self._send_soon()

    def add_refusal(self, tenant: str, is_rate_limited: bool) -> None:
        """Counts a request that its tenant's rate turned away, or else a full queue."""
        if tenant not in self._refusals:
            self._refusals[tenant] = TenantRefusals(tenant_label(tenant), number_of(tenant))
        if is_rate_limited:
            self._refusals[tenant].rate_limited += 1
        else:
            self._refusals[tenant].overloaded += 1
        self._send_soon()

    def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Drops the order's requests that have not been sent yet."""
        kept = [each for each in self._queue if not order.covers(each.owner)]
        num_forgotten = len(self._queue) - len(kept)
        self._queue = deque(kept, MAX_TIMELINES)
        return {FORGOTTEN_PLACE: num_forgotten}

    async def find(self, query: RequestQuery) -> tuple[Timeline, ...]:
        """Returns the timelines that a query picks. Other gateways' are up to `GATHER_S` late."""
        await self._flush()
        found = await self._call("Find", lambda: encode(pb.FindRequest, query))
        return tuple(decode(EndedRequest, each).timeline() for each in found.requests)

    async def activity(self, window_s: int, block_size: int) -> Activity:
        """Sums up the requests of the last `window_s` seconds, one of `WINDOW_STEPS_S`."""
        await self._flush()
        request = pb.GetActivityRequest(window_s=window_s, block_size=block_size)
        return decode(Activity, await self._call("GetActivity", lambda: request))

    async def close(self) -> None:
        """Sends what is left, if the store takes it quickly, and stops."""
        self._is_due = True  # so that a later request starts no task
        with contextlib.suppress(TimeoutError, UnavailableError):
            await asyncio.wait_for(self._flush(), _LAST_FLUSH_S)
        await self._tasks.close()

    def _send_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._tasks.start(self._send_until_empty())

    async def _send_until_empty(self) -> None:
        try:
            while self._queue or self._refusals:
                await asyncio.sleep(GATHER_S)
                with contextlib.suppress(UnavailableError):
                    await self._flush()
        finally:
            self._is_due = False

    async def _flush(self) -> None:
        """Sends what is queued now. Raises `UnavailableError` if there is no store to take it."""
        async with self._sending:
            # Under load the queue is never empty, and calling until it is would undo the batching.
            for _ in range(len(self._queue) // _BATCH_REQUESTS + 1):
                if self._queue or self._refusals:
                    await self._send_batch()

    async def _send_batch(self) -> None:
        """Sends the oldest requests. They stay queued meanwhile, where `forget` can reach them."""
        requests: list[EndedRequest] = []

        def pack() -> pb.AddRequest:
            requests[:] = itertools.islice(self._queue, _BATCH_REQUESTS)
            batch = pb.AddRequest()
            for request in requests:
                encode_into(batch.requests.add(), request)
            for refusals in self._refusals.values():
                encode_into(batch.refusals.add(), refusals)
            self._refusals.clear()
            return batch

        # A store that is only slow may yet add the batch, and must not get it twice.
        with contextlib.suppress(DeadlineExceededError):
            await self._call("Add", pack)
        sent = set(map(id, requests))
        while self._queue and id(self._queue[0]) in sent:
            self._queue.popleft()

    async def _call(self, method: str, pack: Callable[[], Any]) -> Any:
        """Makes a call, twice if need be: a replaced store's channel fails only when it is used.

        `pack` makes the message once there is a store, so it holds nothing forgotten meanwhile.
        """
        for _ in range(2):
            try:
                channel = await asyncio.wait_for(self._store.connect(), CALL_TIMEOUT_S)
            except TimeoutError:
                break
            send = getattr(services.TimelineServiceStub(channel), method)
            try:
                return await send(pack(), metadata=self._metadata, timeout=CALL_TIMEOUT_S)
            except grpc.aio.AioRpcError as error:
                self._store.drop(channel)
                if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise DeadlineExceededError(_NO_ANSWER) from None
        raise UnavailableError(_NO_ANSWER)

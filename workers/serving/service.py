"""Carries gateways' and peers' calls to the engine's thread."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from warmfleet.core.tasks import first_of
from warmfleet.messages.generation import RequestKey
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import WorkerServiceServicer
from warmfleet.rpc.channels import HEARTBEAT_S, STREAM_ERRORS
from warmfleet.rpc.generation import decode_submission, encode_step
from warmfleet.rpc.packing import optional, unpack_hashes
from warmfleet.workers.loop import EngineLoop
from warmfleet.workers.mover import Lease
from warmfleet.workers.serving.blocks import encode_places
from warmfleet.workers.serving.reporter import Reporter
from warmfleet.workers.serving.streams import Stream, Streams

_log = logging.getLogger(__name__)


class WorkerService(WorkerServiceServicer):
    def __init__(
        self, engine: EngineLoop, streams: Streams, reporter: Reporter, ranks: Sequence[str]
    ) -> None:
        self._engine = engine
        self._streams = streams
        self._reporter = reporter
        self._ranks = ranks

    async def Generate(self, request_iterator: Any, context: Any) -> None:  # type: ignore[override]
        stream = Stream()
        try:
            await first_of(self._receive(request_iterator, stream), self._send(context, stream))
        except STREAM_ERRORS:
            pass  # The gateway is gone, and so are its clients.
        finally:
            for key in self._streams.close(stream):
                self._engine.cancel(key)

    async def ResetWorker(
        self, request: pb.ResetWorkerRequest, context: Any
    ) -> pb.ResetWorkerResponse:
        await asyncio.shield(asyncio.wrap_future(self._engine.reset_cache()))
        return pb.ResetWorkerResponse(sequence=await self._reporter.send_snapshot())

    async def Lend(self, request: pb.LendRequest, context: Any) -> pb.LendResponse:
        promised = self._engine.lend(unpack_hashes(request.hashes), request.wait_s)
        try:
            lease = await asyncio.shield(asyncio.wrap_future(promised))
        except asyncio.CancelledError:
            promised.cancel()
            promised.add_done_callback(self._take_back)
            raise
        blocks = encode_places(lease.tiers, lease.places)
        return pb.LendResponse(lease=lease.id, blocks=blocks, addresses=self._ranks)

    async def GiveBack(self, request: pb.GiveBackRequest, context: Any) -> pb.GiveBackResponse:
        valid = await asyncio.shield(asyncio.wrap_future(self._engine.give_back(request.lease)))
        return pb.GiveBackResponse(valid=valid)

    def _take_back(self, promised: Future[Lease]) -> None:
        if not promised.cancelled() and promised.exception() is None:
            self._engine.give_back(promised.result().id)

    async def _receive(self, messages: Any, stream: Stream) -> None:
        async for message in messages:
            submissions = [decode_submission(item) for item in message.submissions]
            for submission in submissions:
                self._streams.add(submission, stream)
            if submissions:
                self._engine.submit(*submissions)
            for submission in submissions:
                facts = {"request_id": submission.request_id, "attempt": submission.attempt}
                _log.debug("Took a request.", extra=facts)
            for cancellation in message.cancellations:
                key, choice = RequestKey(cancellation.key), optional(cancellation, "choice")
                self._streams.end(key, choice)
                self._engine.cancel(key, choice)

    async def _send(self, context: Any, stream: Stream) -> None:
        steps: list[pb.Step] = []
        while True:
            await context.write(pb.GenerateResponse(steps=steps, draining=self._reporter.draining))
            steps = [encode_step(output) for output in await stream.take(HEARTBEAT_S)]

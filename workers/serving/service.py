"""Carries gateways' and peers' calls to the engine's thread, and each token to its gateway."""

import asyncio
import functools
import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from warmfleet.core.ownership import Owner
from warmfleet.core.tasks import first_of
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import WorkerServiceServicer
from warmfleet.wire.codec import decode, encode, optional, unpack_hashes
from warmfleet.wire.generation import ImageFile, ImageName, RequestKey, Submission
from warmfleet.wire.message_streams import MessageStream
from warmfleet.workers.engine.engine import Engine
from warmfleet.workers.engine.loop import EngineLoop
from warmfleet.workers.kv.leases import Lease
from warmfleet.workers.serving.reporter import Reporter
from warmfleet.workers.serving.streams import Stream, Streams

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class WorkerService(WorkerServiceServicer):
    """Answers a worker's streams and gRPC calls, on rank 0's event loop."""

    def __init__(
        self,
        engine: EngineLoop,
        streams: Streams,
        reporter: Reporter,
        transports: Sequence[str],
        beat_s: float,
    ) -> None:
        self._engine = engine
        self._streams = streams
        self._reporter = reporter
        self._transports = transports  # the address of each rank's
        self._beat_s = beat_s
        self._open: set[Stream] = set()

    def drain(self) -> None:
        """Tells the controller and the gateways to send no more."""
        self._reporter.drain()
        for stream in self._open:
            stream.wake()

    async def generate(self, gateway: MessageStream) -> None:
        """Serves one gateway's requests on one stream, and cancels them when the stream ends."""
        stream = Stream()
        self._open.add(stream)
        try:
            await first_of(self._receive(gateway, stream), self._send(gateway, stream))
        finally:
            self._open.remove(stream)
            for key in self._streams.close(stream):
                self._engine.cancel(key)

    async def ResetWorker(
        self, request: pb.ResetWorkerRequest, context: Any
    ) -> pb.ResetWorkerResponse:
        """Empties the cache. Returns the number of a report that shows it empty."""
        await _shielded(self._engine.reset_cache())
        return pb.ResetWorkerResponse(sequence=await self._reporter.send_snapshot())

    async def Lend(self, request: pb.LendRequest, context: Any) -> pb.LendResponse:
        """Pins the blocks of a prefix for a peer, and tells it where to read them."""
        lending = self._engine.lend(unpack_hashes(request.hashes), request.wait_s)
        try:
            lease = await _shielded(lending)
        except asyncio.CancelledError:
            # The peer has hung up. If the engine lends all the same, nobody would give back.
            lending.cancel()
            lending.add_done_callback(self._take_back)
            raise
        blocks = pb.Places(tiers=lease.tiers.tobytes(), places=lease.places.tobytes())
        return pb.LendResponse(lease=lease.id, blocks=blocks, addresses=self._transports)

    async def GiveBack(self, request: pb.GiveBackRequest, context: Any) -> pb.GiveBackResponse:
        """Ends a lease, and says whether it held until now."""
        valid = await _shielded(self._engine.give_back(request.lease))
        return pb.GiveBackResponse(valid=valid)

    async def GetImageRows(
        self, request: pb.GetImageRowsRequest, context: Any
    ) -> pb.GetImageRowsResponse:
        """Copies the last rows of a tower's output for a peer, which spares it the tower."""
        rows = self._engine.last_image_rows(decode(ImageName, request.name), request.num_rows)
        return pb.GetImageRowsResponse(values=rows.tobytes())

    async def Adopt(self, request: pb.AdoptRequest, context: Any) -> pb.AdoptResponse:
        """Pulls a prefix from a peer that is leaving."""
        owner = decode(Owner, request.owner)
        adopted = self._engine.adopt(request.address, unpack_hashes(request.prefix), owner)
        return pb.AdoptResponse(num_blocks=await _shielded(adopted))

    def _take_back(self, lending: Future[Lease]) -> None:
        """Ends a lease that its borrower never heard of."""
        if not lending.cancelled() and lending.exception() is None:
            self._engine.give_back(lending.result().id)

    async def _receive(self, gateway: MessageStream, stream: Stream) -> None:
        """Passes a gateway's submissions, images and cancellations on to the engine."""
        while True:
            message = await gateway.read(pb.GenerateRequest)
            submissions = [decode(Submission, item) for item in message.submissions]
            for submission in submissions:
                self._streams.add(submission, stream)
            if submissions:
                self._engine.submit(*submissions)
            for submission in submissions:
                facts = {"request_id": submission.request_id, "attempt": submission.attempt}
                _log.debug("Took a request.", extra=facts)
            for item in message.image_files:
                answer = decode(ImageFile, item)
                self._engine.call(functools.partial(Engine.add_image_file, answer=answer))
            for cancellation in message.cancellations:
                key = RequestKey(cancellation.key)
                choice = optional(cancellation, "choice")
                self._streams.end(key, choice)
                self._engine.cancel(key, choice)

    async def _send(self, gateway: MessageStream, stream: Stream) -> None:
        """Sends the stream's output as it comes, and an empty message as a heartbeat."""
        steps: list[pb.Step] = []
        while True:
            await gateway.write(pb.GenerateResponse(steps=steps, draining=self._reporter.draining))
            steps = [encode(pb.Step, output) for output in await stream.take(self._beat_s)]


def _shielded(work: Future[_T]) -> asyncio.Future[_T]:
    """Awaits the engine's work in such a way that a caller who hangs up does not cancel it."""
    return asyncio.shield(asyncio.wrap_future(work))

"""Carries gateways' and peers' calls to the engine's thread, and each token to its gateway."""

import asyncio
import dataclasses
import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from warmfleet.core.tasks import Outbox, first_of
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import WorkerServiceServicer
from warmfleet.wire.channels import STREAM_ERRORS
from warmfleet.wire.codec import optional, unpack_hashes
from warmfleet.wire.generation import End, Failure, RequestKey, Start, StepOutput, Submission
from warmfleet.wire.generation_codec import decode_submission, encode_step
from warmfleet.workers.engine.loop import EngineLoop
from warmfleet.workers.kv.leases import Lease
from warmfleet.workers.serving.blocks import encode_places
from warmfleet.workers.serving.reporter import Reporter

Stream = Outbox[StepOutput]


class Streams:
    """A stream's unsent output is bounded by the `max_tokens` of what it submitted."""

    def __init__(self) -> None:
        self._requests: dict[int, tuple[Stream, set[int]]] = {}  # with its unfinished choices

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, submission: Submission, stream: Stream) -> None:
        self._requests[submission.key] = (stream, {choice.index for choice in submission.choices})

    def end(self, key: int, choice: int | None = None) -> None:
        if key in self._requests:
            choices = self._requests[key][1]
            choices -= {choice}
            if choice is None or not choices:
                del self._requests[key]

    def close(self, stream: Stream) -> list[RequestKey]:
        """Forgets the stream's requests, and returns their keys."""
        keys = [RequestKey(key) for key, (owner, _) in self._requests.items() if owner is stream]
        for key in keys:
            self.end(key)
        return keys

    def deliver(self, output: StepOutput) -> None:
        others: tuple[Start | End | Failure, ...] = (*output.starts, *output.ends, *output.failures)
        keys_by_stream: dict[Stream, set[int]] = {}
        keys = {*output.keys.tolist(), *(item.key for item in others)}
        for key in keys & self._requests.keys():
            keys_by_stream.setdefault(self._requests[key][0], set()).add(key)
        for stream, own in keys_by_stream.items():
            stream.put(output if own == keys else _only(output, own))
        for end in output.ends:
            self.end(end.key, end.choice)
        for failure in output.failures:
            self.end(failure.key)


def _only(output: StepOutput, keys: set[int]) -> StepOutput:
    rows = np.flatnonzero(np.isin(output.keys, np.fromiter(keys, np.int64)))
    logprobs = output.logprobs
    return dataclasses.replace(
        output,
        starts=tuple(start for start in output.starts if start.key in keys),
        keys=output.keys[rows],
        choices=output.choices[rows],
        token_ids=output.token_ids[rows],
        logprobs={new: logprobs[old] for new, old in enumerate(rows.tolist()) if old in logprobs},
        ends=tuple(end for end in output.ends if end.key in keys),
        failures=tuple(failure for failure in output.failures if failure.key in keys),
    )


_log = logging.getLogger(__name__)


class WorkerService(WorkerServiceServicer):
    def __init__(
        self,
        engine: EngineLoop,
        streams: Streams,
        reporter: Reporter,
        ranks: Sequence[str],
        beat_s: float,
    ) -> None:
        self._engine = engine
        self._streams = streams
        self._reporter = reporter
        self._ranks = ranks
        self._beat_s = beat_s
        self._open: set[Stream] = set()

    def drain(self) -> None:
        """Tells the controller and the gateways to send no more."""
        self._reporter.drain()
        for stream in self._open:
            stream.wake()

    async def Generate(self, request_iterator: Any, context: Any) -> None:  # type: ignore[override]
        self._open.add(stream := Stream())
        try:
            await first_of(self._receive(request_iterator, stream), self._send(context, stream))
        except STREAM_ERRORS:
            pass  # The gateway is gone, and so are its clients.
        finally:
            self._open.remove(stream)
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

    async def Adopt(self, request: pb.AdoptRequest, context: Any) -> pb.AdoptResponse:
        adopted = self._engine.adopt(request.address, unpack_hashes(request.prefix))
        return pb.AdoptResponse(num_blocks=await asyncio.shield(asyncio.wrap_future(adopted)))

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
            steps = [encode_step(output) for output in await stream.take(self._beat_s)]

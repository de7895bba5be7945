"""Carries workers' reports and gateways' questions to the controller's state."""

import asyncio
import logging
import time
from typing import Any

import grpc

from warmfleet.controller.leaving import HandoverPlanner, rank_leavers
from warmfleet.controller.state import ControllerState
from warmfleet.core.tasks import Tasks, first_of, wait_for_event, wait_until
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto import internal_pb2_grpc as services
from warmfleet.wire.channels import CONTROLLER_HEARTBEAT_S, Credentials
from warmfleet.wire.codec import decode, encode, unpack_hashes
from warmfleet.wire.message_streams import MessageStream, StreamKind, StreamPort
from warmfleet.wire.placement import Answers, Member, Questions
from warmfleet.wire.reports import (
    MIN_REPORT_INTERVAL_S,
    WorkerReport,
    report_interval_s,
)

RESET_TIMEOUT_S = 60.0

_log = logging.getLogger(__name__)


class ControllerService(services.ControllerServiceServicer):
    """Serves the controller's streams and gRPC calls. It knows nothing of Ray."""

    def __init__(self, state: ControllerState, credentials: Credentials, host: str) -> None:
        self._state = state
        self._credentials = credentials
        self._server, self.address = credentials.listen(host)
        self._stream_port = StreamPort(credentials, host, self._server)
        self._applied: dict[Member, int] = {}  # the number of each connected worker's last report
        self._streams: dict[Member, MessageStream] = {}
        self._gateways: set[asyncio.Event] = set()  # Each wakes a stream when the members change.
        self._packed_members: dict[int, tuple[Member, bytes]] = {}  # by worker id
        self._members: frozenset[Member] = frozenset()
        self._tasks = Tasks()

    async def start(self) -> None:
        """Begins to serve at `address`."""
        services.add_ControllerServiceServicer_to_server(self, self._server)
        handlers = {StreamKind.REPORT: self._hear_reports, StreamKind.PLACE: self._place}
        await self._stream_port.start(handlers)
        await self._server.start()
        self._tasks.start(self._expire())

    async def stop(self) -> None:
        """Hangs up on every worker and gateway."""
        await self._tasks.close()
        await self._stream_port.stop()
        await self._server.stop(None)

    async def _hear_reports(self, stream: MessageStream) -> None:
        """Applies one worker's reports. It answers only to ask for a snapshot or a new interval."""
        member = None
        told_s = MIN_REPORT_INTERVAL_S  # the interval that the worker keeps to
        try:
            while True:
                report = decode(WorkerReport, await stream.read(pb.ReportRequest))
                if member is None:
                    member = report.member
                    self._streams[member] = stream
                wants_snapshot = self._state.apply(report, time.monotonic())
                self._applied[member] = report.sequence
                has_left = report.draining and member in self._members
                if report.news.is_snapshot or has_left or wants_snapshot:
                    self._note_members()
                interval_s = report_interval_s(len(self._streams))
                if wants_snapshot or interval_s != told_s:
                    told_s = interval_s
                    await stream.write(
                        pb.ReportResponse(wants_snapshot=wants_snapshot, interval_s=interval_s)
                    )
        finally:
            # A worker that has connected again may already have replaced this stream.
            if member is not None and self._streams.get(member) is stream:
                del self._streams[member]
                del self._applied[member]
                self._state.disconnect(member)
                self._note_members()

    async def _place(self, gateway: MessageStream) -> None:
        """Answers one gateway's questions, and tells it of each change of membership."""
        has_news = asyncio.Event()
        self._gateways.add(has_news)
        try:
            await first_of(self._tell(gateway, has_news), self._answer(gateway))
        finally:
            self._gateways.discard(has_news)

    async def GetIndex(self, request: pb.GetIndexRequest, context: Any) -> pb.GetIndexResponse:
        """Returns the index's figures and each worker's load."""
        workers = [
            pb.IndexedWorker(
                member=encode(pb.Member, worker.member),
                stats=encode(pb.WorkerStats, worker.stats),
                indexed_blocks=worker.indexed_blocks,
            )
            for worker in self._state.workers()
        ]
        index = encode(pb.IndexStats, self._state.index_stats())
        return pb.GetIndexResponse(index=index, workers=workers)

    async def ResetFleet(
        self, request: pb.ResetFleetRequest, context: Any
    ) -> pb.ResetFleetResponse:
        """Empties every worker's cache, and then the index."""
        try:
            await asyncio.gather(*(self._reset_worker(member) for member in list(self._applied)))
        except grpc.aio.AioRpcError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, f"A worker failed: {error.details()}")
        self._state.reset()
        return pb.ResetFleetResponse()

    async def RankLeavers(
        self, request: pb.RankLeaversRequest, context: Any
    ) -> pb.RankLeaversResponse:
        """Lists the workers, the one that the fleet would miss least first."""
        return pb.RankLeaversResponse(worker_ids=rank_leavers(self._state))

    async def PlanHandover(
        self, request: pb.PlanHandoverRequest, context: Any
    ) -> pb.PlanHandoverResponse:
        """Returns the address of a receiver for each of a leaving worker's prefixes, or none."""
        planner = HandoverPlanner(self._state, request.worker_id)
        addresses = []
        for prefix in request.prefixes:
            receiver = planner.name(unpack_hashes(prefix))
            addresses.append(receiver.address if receiver else "")
            await asyncio.sleep(0)  # Placements go on meanwhile.
        return pb.PlanHandoverResponse(addresses=addresses)

    async def _reset_worker(self, member: Member) -> None:
        """Empties one worker, and waits for the report that follows, so no older one is left."""
        async with self._credentials.connect(member.address) as channel:
            reply = await services.WorkerServiceStub(channel).ResetWorker(
                pb.ResetWorkerRequest(),
                timeout=RESET_TIMEOUT_S,
                metadata=self._credentials.metadata,
            )
        sequence = reply.sequence
        await wait_until(lambda: self._applied.get(member, sequence) >= sequence, RESET_TIMEOUT_S)

    async def _answer(self, gateway: MessageStream) -> None:
        while True:
            message = await gateway.read(pb.PlaceRequest)
            self._state.release(*message.released)
            response = pb.PlaceResponse()
            for packed in message.questions:
                answers = self._state.place_all(decode(Questions, packed), time.monotonic())
                self._pack(answers, response.answers.add())
            if response.answers:
                await gateway.write(response)

    def _pack(self, answers: Answers, message: pb.Answers) -> None:
        """Does what `encode_into` would, but encodes each member only once.

        Serialised messages merge when they are joined, so each member is kept as a message that
        has nothing else.
        """
        parts = []
        for worker_id, member in answers.members.items():
            known = self._packed_members.get(worker_id)
            if known is None or known[0] is not member:
                alone = encode(pb.Answers, Answers(answers.rows[:0], {worker_id: member}))
                known = member, alone.SerializeToString()
                self._packed_members[worker_id] = known
            parts.append(known[1])
        message.MergeFromString(b"".join(parts))
        message.rows = answers.rows.tobytes()

    async def _tell(self, gateway: MessageStream, has_news: asyncio.Event) -> None:
        """Writes changes of membership to a gateway, or else an empty heartbeat."""
        told: frozenset[Member] = frozenset()
        while True:
            has_news.clear()
            response = pb.PlaceResponse()
            if told is not self._members:
                response.joined.extend(encode(pb.Member, each) for each in self._members - told)
                response.left.extend(encode(pb.Member, each) for each in told - self._members)
                told = self._members
            await gateway.write(response)
            await wait_for_event(has_news, CONTROLLER_HEARTBEAT_S)

    def _note_members(self) -> None:
        """Wakes the gateways' streams if the workers that take requests have changed."""
        members = frozenset(self._state.members())
        if members == self._members:
            return
        facts = {
            "joined": [member.worker_id for member in members - self._members],
            "left": [member.worker_id for member in self._members - members],
        }
        _log.info("Membership changed.", extra=facts)
        self._members = members
        for has_news in self._gateways:
            has_news.set()

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(CONTROLLER_HEARTBEAT_S)
            self._state.expire(time.monotonic())
            self._note_members()

"""A gateway's streams: one to the controller, and one to each worker."""

from collections.abc import Callable
from typing import Any

from warmfleet.core.tasks import Outbox, Silence, first_of
from warmfleet.messages.generation import StepOutput, Submission
from warmfleet.messages.placement import Member, Placement, PlaceRequest
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import ControllerServiceStub, WorkerServiceStub
from warmfleet.rpc import control
from warmfleet.rpc.channels import STREAM_ERRORS, Credentials
from warmfleet.rpc.generation import decode_step, encode_submission

MAX_BATCH = 256  # items in one message


class WorkerLink:
    """One connection to one worker. It is up from the worker's first word until `run` returns."""

    def __init__(
        self, member: Member, on_change: Callable[[], None], on_step: Callable[[StepOutput], None]
    ) -> None:
        self.member = member
        self.up = False
        self.draining = False
        self._on_change = on_change
        self._on_step = on_step
        self._outbox: Outbox[Submission | pb.Cancellation] = Outbox()
        self._silence = Silence()

    def submit(self, submission: Submission) -> None:
        self._outbox.put(submission)

    def cancel(self, key: int, choice: int | None) -> None:
        self._outbox.put(pb.Cancellation(key=key, choice=choice))

    async def run(self, credentials: Credentials, hang_timeout_s: float) -> None:
        try:
            async with credentials.connect(self.member.address) as channel:
                call = WorkerServiceStub(channel).Generate(metadata=credentials.metadata)
                silence = self._silence.lasted(hang_timeout_s)
                await first_of(self._send(call), self._receive(call), silence)
        except STREAM_ERRORS:
            pass
        finally:
            self.up = False

    async def _send(self, call: Any) -> None:
        while True:
            message = pb.GenerateRequest()
            for item in await self._outbox.take(limit=MAX_BATCH):
                if isinstance(item, Submission):
                    message.submissions.append(encode_submission(item))
                else:
                    message.cancellations.append(item)
            await call.write(message)

    async def _receive(self, call: Any) -> None:
        async for message in call:
            self._silence.broken()
            if not self.up or message.draining != self.draining:
                self.up, self.draining = True, message.draining
                self._on_change()
            for step in message.steps:
                self._on_step(decode_step(step))


class ControllerLink:
    """One connection to the controller, which answers questions in the order they were asked."""

    def __init__(
        self,
        on_members: Callable[[list[Member]], None],
        on_answer: Callable[[int, Placement | None], None],
    ) -> None:
        self.up = False
        self._on_members = on_members
        self._on_answer = on_answer
        self._outbox: Outbox[PlaceRequest | int] = Outbox()
        self._silence = Silence()

    def ask(self, request: PlaceRequest) -> None:
        self._outbox.put(request)

    def release(self, key: int) -> None:
        self._outbox.put(key)

    async def run(self, credentials: Credentials, address: str, timeout_s: float) -> None:
        try:
            async with credentials.connect(address) as channel:
                call = ControllerServiceStub(channel).Place(metadata=credentials.metadata)
                await first_of(
                    self._send(call), self._receive(call), self._silence.lasted(timeout_s)
                )
        except STREAM_ERRORS:
            pass
        finally:
            self.up = False

    async def _send(self, call: Any) -> None:
        while True:
            message = pb.PlaceRequest()
            for item in await self._outbox.take(limit=MAX_BATCH):
                if isinstance(item, PlaceRequest):
                    message.questions.append(control.encode_question(item))
                else:
                    message.released.append(item)
            await call.write(message)

    async def _receive(self, call: Any) -> None:
        async for message in call:
            self._silence.broken()
            self.up = True
            if message.HasField("membership"):
                self._on_members([control.decode_member(m) for m in message.membership.members])
            for answer in message.answers:
                self._on_answer(answer.key, control.decode_answer(answer))

"""A gateway's streams: one to the controller, and one to each worker."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from warmfleet.core.tasks import Outbox, Silence, first_of
from warmfleet.proto import internal_pb2 as pb
from warmfleet.wire.channels import Credentials
from warmfleet.wire.codec import decode, encode_into
from warmfleet.wire.generation import ImageFile, StepOutput, Submission
from warmfleet.wire.message_streams import PEER_ERRORS, MessageStream, StreamKind, open_stream
from warmfleet.wire.placement import Answers, Member, Placement, PlaceRequest, Questions

MAX_BATCH = 256  # items in one message
# A message costs both ends a system call, which is more than an item in it does. So a link writes
# at most one in this time. A request that finds the link idle does not wait.
GATHER_S = 0.004


class _Gatherer:
    """Takes the items for a link's next message."""

    def __init__(self, outbox: Outbox[Any]) -> None:
        self._outbox = outbox
        self._taken_at_s = 0.0

    async def take(self) -> list[Any]:
        """Waits for an item, and on a busy link a little longer, for more."""
        items = await self._outbox.take(limit=MAX_BATCH)
        left_s = self._taken_at_s + GATHER_S - time.monotonic()
        if left_s > 0 and len(items) < MAX_BATCH:
            await asyncio.sleep(left_s)
            if self._outbox:
                items += await self._outbox.take(limit=MAX_BATCH - len(items))
        self._taken_at_s = time.monotonic()
        return items


class WorkerLink:
    """Carries requests to one worker. It is up from the worker's first message until `run` ends."""

    def __init__(
        self, member: Member, on_change: Callable[[], None], on_step: Callable[[StepOutput], None]
    ) -> None:
        self.member = member
        self.up = False
        self.draining = False
        self._on_change = on_change
        self._on_step = on_step
        self._outbox: Outbox[Submission | ImageFile | pb.Cancellation] = Outbox()
        self._silence = Silence()

    def submit(self, submission: Submission) -> None:
        """Queues a request for the next message."""
        self._outbox.put(submission)

    def send_image(self, answer: ImageFile) -> None:
        """Queues the file of an image that the worker has asked for."""
        self._outbox.put(answer)

    def cancel(self, key: int, choice: int | None) -> None:
        """Queues the cancellation of one choice, or of all."""
        self._outbox.put(pb.Cancellation(key=key, choice=choice))

    async def run(self, credentials: Credentials, hang_timeout_s: float) -> None:
        """Connects, and returns when the connection breaks or the worker stays silent."""
        try:
            await first_of(self._talk(credentials), self._silence.lasted(hang_timeout_s))
        except PEER_ERRORS:
            pass
        finally:
            self.up = False

    async def _talk(self, credentials: Credentials) -> None:
        async with open_stream(credentials, self.member.address, StreamKind.GENERATE) as stream:
            await first_of(self._send(stream), self._receive(stream))

    async def _send(self, stream: MessageStream) -> None:
        gatherer = _Gatherer(self._outbox)
        while True:
            message = pb.GenerateRequest()
            for item in await gatherer.take():
                if isinstance(item, Submission):
                    encode_into(message.submissions.add(), item)
                elif isinstance(item, ImageFile):
                    encode_into(message.image_files.add(), item)
                else:
                    message.cancellations.append(item)
            await stream.write(message)

    async def _receive(self, stream: MessageStream) -> None:
        while True:
            message = await stream.read(pb.GenerateResponse)
            self._silence.broken()
            if not self.up or message.draining != self.draining:
                self.up = True
                self.draining = message.draining
                self._on_change()
            for step in message.steps:
                self._on_step(decode(StepOutput, step))


class ControllerLink:
    """Carries placements and membership over one connection to the controller.

    Questions wait until those before them are answered, and then share a message. A message costs
    the controller several times as much as a question, so the busier it is, the less each costs.
    """

    def __init__(
        self,
        on_members: Callable[[frozenset[Member]], None],
        on_answer: Callable[[int, Placement | None], None],
    ) -> None:
        self.up = False
        self._on_members = on_members
        self._on_answer = on_answer
        self._outbox: Outbox[PlaceRequest | int] = Outbox()  # questions, and keys to release
        self._num_unanswered = 0
        self._answered = asyncio.Event()
        self._silence = Silence()

    def ask(self, request: PlaceRequest) -> None:
        """Queues a question. Its answer goes to `on_answer`."""
        self._outbox.put(request)

    def release(self, key: int) -> None:
        """Tells the controller that a placed request will never reach its worker."""
        self._outbox.put(key)

    async def run(self, credentials: Credentials, address: str, timeout_s: float) -> None:
        """Connects, and returns when the connection breaks or the controller stays silent."""
        try:
            await first_of(self._talk(credentials, address), self._silence.lasted(timeout_s))
        except PEER_ERRORS:
            pass
        finally:
            self.up = False

    async def _talk(self, credentials: Credentials, address: str) -> None:
        async with open_stream(credentials, address, StreamKind.PLACE) as stream:
            await first_of(self._send(stream), self._receive(stream))

    async def _send(self, stream: MessageStream) -> None:
        gatherer = _Gatherer(self._outbox)
        while True:
            message = pb.PlaceRequest()
            # The requests of one `Questions` share their excluded workers and their adapter.
            alike: dict[object, list[PlaceRequest]] = {}
            for item in await gatherer.take():
                if isinstance(item, PlaceRequest):
                    alike.setdefault((item.excluded, item.adapter), []).append(item)
                else:
                    message.released.append(item)
            for requests in alike.values():
                encode_into(message.questions.add(), Questions.of(requests))
            self._num_unanswered = len(alike)
            self._answered.clear()
            await stream.write(message)
            if self._num_unanswered:
                await self._answered.wait()

    async def _receive(self, stream: MessageStream) -> None:
        members: frozenset[Member] = frozenset()
        while True:
            message = await stream.read(pb.PlaceResponse)
            self._silence.broken()
            is_first = not self.up
            self.up = True
            if message.joined or message.left or is_first:
                members -= {decode(Member, each) for each in message.left}
                members |= {decode(Member, each) for each in message.joined}
                self._on_members(members)
            self._num_unanswered -= len(message.answers)
            if not self._num_unanswered:
                self._answered.set()
            for answers in message.answers:
                for key, placement in decode(Answers, answers).placements():
                    self._on_answer(key, placement)

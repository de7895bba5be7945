"""A fleet as a `Backend`: keeps a gateway connected to the controller and to every worker."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import grpc

from warmfleet.core.errors import UnavailableError
from warmfleet.core.options import FleetOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import Outbox, Silence, Tasks, first_of, wait_for_event
from warmfleet.fleet.dispatch import Dispatcher
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import ControllerServiceStub, WorkerServiceStub
from warmfleet.wire.backend import Sink, Ticket
from warmfleet.wire.channels import CONTROLLER_SILENCE_S, STREAM_ERRORS, Credentials
from warmfleet.wire.codec import decode, encode
from warmfleet.wire.generation import StepOutput, Submission
from warmfleet.wire.lora import AdapterShelf, EmptyShelf
from warmfleet.wire.placement import Answers, Member, Placement, PlaceRequest, Questions

# A gateway's streams: one to the controller, and one to each worker.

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
                    message.submissions.append(encode(pb.Submission, item))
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
                self._on_step(decode(StepOutput, step))


class ControllerLink:
    """One connection to the controller, for placements and membership.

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
        self._outbox: Outbox[PlaceRequest | int] = Outbox()
        self._num_unanswered = 0
        self._answered = asyncio.Event()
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
            alike: dict[object, list[PlaceRequest]] = {}
            for item in await self._outbox.take(limit=MAX_BATCH):
                if isinstance(item, PlaceRequest):
                    alike.setdefault((item.excluded, item.adapter), []).append(item)
                else:
                    message.released.append(item)
            for requests in alike.values():
                message.questions.append(encode(pb.Questions, Questions.of(requests)))
            self._num_unanswered = len(alike)
            self._answered.clear()
            await call.write(message)
            if self._num_unanswered:
                await self._answered.wait()

    async def _receive(self, call: Any) -> None:
        members: frozenset[Member] = frozenset()
        async for message in call:
            self._silence.broken()
            was_up, self.up = self.up, True
            if message.joined or message.left or not was_up:
                members = members.difference(map(partial(decode, Member), message.left))
                members = members.union(map(partial(decode, Member), message.joined))
                self._on_members(members)
            self._num_unanswered -= len(message.answers)
            if not self._num_unanswered:
                self._answered.set()
            for answers in map(partial(decode, Answers), message.answers):
                for key, placement in answers.placements():
                    self._on_answer(key, placement)


# A fleet as a `Backend`: keeps a gateway connected to the controller and to every worker.

RECONNECT_S = 0.25
INDEX_TIMEOUT_S = 2.0
RESET_TIMEOUT_S = 130.0


class Router:
    """It knows nothing of Ray: whoever does tells it where the controller is."""

    def __init__(self, spec: FleetSpec, options: FleetOptions, credentials: Credentials) -> None:
        self.spec = spec
        self.enable_prefix_caching = options.enable_prefix_caching
        self.adapters: AdapterShelf = EmptyShelf()
        self.dispatcher = Dispatcher(
            self._new_controller_link(), time.monotonic, options.prefill_workers
        )
        self._options = options
        self._credentials = credentials
        self._address: str | None = None
        self._moved = asyncio.Event()
        self._members: frozenset[Member] = frozenset()
        self._kept: set[Member] = set()
        self._closed: UnavailableError | None = None
        self._tasks = Tasks()
        self._tasks.start(self._keep_controller())
        self._tasks.start(self._expire())

    @property
    def num_usable_workers(self) -> int:
        return len(self.dispatcher.usable_workers())

    def follow(self, controller_address: str | None) -> None:
        if controller_address != self._address:
            self._address = controller_address
            self._moved.set()

    def use_spec(self, spec: FleetSpec) -> None:
        """Fails the requests that were hashed for earlier weights, which no worker would run.

        An update waits for all requests, but for one that rescues a fleet with no worker up.
        """
        is_update = spec.num_updates != self.spec.num_updates
        self.spec = spec
        if is_update:
            problem = "The weights were replaced while the request waited; send it again."
            self.dispatcher.fail_all(UnavailableError(problem))

    def submit(self, submission: Submission, sink: Sink) -> Ticket:
        route = self.dispatcher.submit(submission, sink)
        if self._closed:
            asyncio.get_running_loop().call_soon(self.dispatcher.fail_all, self._closed)
        return route

    async def reset_cache(self) -> None:
        await self._call("ResetFleet", pb.ResetFleetRequest(), RESET_TIMEOUT_S)

    async def read_index(self) -> pb.GetIndexResponse:
        index = await self._call("GetIndex", pb.GetIndexRequest(), INDEX_TIMEOUT_S)
        return cast(pb.GetIndexResponse, index)

    async def close(self, reason: str = "The fleet has stopped.") -> None:
        self._closed = self._closed or UnavailableError(reason)
        await self._tasks.close()
        self.dispatcher.fail_all(self._closed)

    async def _call(self, method: str, request: Any, timeout_s: float) -> Any:
        if self._address is None:
            raise UnavailableError("The controller is restarting.")
        try:
            async with self._credentials.connect(self._address) as channel:
                send = getattr(ControllerServiceStub(channel), method)
                return await send(request, timeout=timeout_s, metadata=self._credentials.metadata)
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(f"The controller did not answer: {error.details()}") from None

    def _new_controller_link(self) -> ControllerLink:
        return ControllerLink(self._on_members, lambda *answer: self.dispatcher.on_answer(*answer))

    async def _keep_controller(self) -> None:
        while True:
            self._moved.clear()
            if self._address is not None:
                self.dispatcher.controller = link = self._new_controller_link()
                running = link.run(self._credentials, self._address, CONTROLLER_SILENCE_S)
                await first_of(running, self._moved.wait())
                self.dispatcher.on_controller_lost()
            await wait_for_event(self._moved, RECONNECT_S)

    def _on_members(self, members: frozenset[Member]) -> None:
        self._members = members
        for member in members - self._kept:
            self._kept.add(member)
            self._tasks.start(self._keep_worker(member))

    async def _keep_worker(self, member: Member) -> None:
        """A link that is up outlives its listing: a new controller starts with no members."""
        dispatcher = self.dispatcher
        while member in self._members:
            link = WorkerLink(member, dispatcher.on_workers_changed, dispatcher.on_step)
            dispatcher.workers[member] = link
            dispatcher.on_workers_changed()
            await link.run(self._credentials, self._options.hang_timeout)
            dispatcher.on_worker_lost(link)
            await asyncio.sleep(RECONNECT_S)
        dispatcher.workers.pop(member, None)
        dispatcher.on_workers_changed()
        self._kept.remove(member)

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.dispatcher.expire(self._options.placement_timeout)

"""A fleet as a `Backend`: keeps a gateway connected to the controller and to every worker."""

import asyncio
import time
from typing import Any, cast

import grpc

from warmfleet.core.errors import UnavailableError
from warmfleet.core.options import FleetOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.core.tasks import Tasks, first_of, wait_for_event
from warmfleet.fleet.dispatch import Dispatcher
from warmfleet.fleet.links import ControllerLink, WorkerLink
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import ControllerServiceStub
from warmfleet.wire.backend import Sink, Ticket
from warmfleet.wire.channels import CONTROLLER_SILENCE_S, Credentials
from warmfleet.wire.generation import Submission
from warmfleet.wire.lora import AdapterRegistry, NoAdapters
from warmfleet.wire.placement import Member

RECONNECT_S = 0.25
INDEX_TIMEOUT_S = 2.0
RESET_TIMEOUT_S = 130.0


class Router:
    """Keeps the links that a `Dispatcher` sends on, and connects again when one breaks.

    It knows nothing of Ray. Its owner tells it where the controller is, and the controller tells it
    where the workers are.
    """

    def __init__(self, spec: FleetSpec, options: FleetOptions, credentials: Credentials) -> None:
        self.spec = spec
        self.enable_prefix_caching = options.enable_prefix_caching
        self.adapters: AdapterRegistry = NoAdapters()
        self.dispatcher = Dispatcher(
            self._new_controller_link(),
            time.monotonic,
            options.prefill_workers,
            num_needed=options.workers if options.spreads_experts else 0,
        )
        self._options = options
        self._credentials = credentials
        self._address: str | None = None
        self._moved = asyncio.Event()
        self._members: frozenset[Member] = frozenset()  # as the controller last listed them
        self._kept: set[Member] = set()  # those that a task keeps a link to
        self._closed: UnavailableError | None = None
        self._tasks = Tasks()
        self._tasks.start(self._keep_controller())
        self._tasks.start(self._expire())

    @property
    def num_usable_workers(self) -> int:
        """How many workers this gateway can send a request to."""
        return len(self.dispatcher.usable_workers())

    def follow(self, controller_address: str | None) -> None:
        """Takes the controller's address, or None while it is down."""
        if controller_address != self._address:
            self._address = controller_address
            self._moved.set()

    def use_spec(self, spec: FleetSpec) -> None:
        """Takes the fleet's spec, and fails the requests that were hashed for earlier weights.

        There are such requests only if the update has rescued a fleet with no worker up. Any other
        update waits for them.
        """
        is_update = spec.num_updates != self.spec.num_updates
        self.spec = spec
        if is_update:
            problem = "The weights were replaced while the request waited; send it again."
            self.dispatcher.fail_all(UnavailableError(problem))

    def submit(self, submission: Submission, sink: Sink) -> Ticket:
        """Starts a request, whose results go to `sink`."""
        route = self.dispatcher.submit(submission, sink)
        if self._closed:  # A sink must not be called before `submit` has returned.
            asyncio.get_running_loop().call_soon(self.dispatcher.fail_all, self._closed)
        return route

    async def reset_cache(self) -> None:
        """Empties every tier of every worker, and the index."""
        await self._call("ResetFleet", pb.ResetFleetRequest(), RESET_TIMEOUT_S)

    async def read_index(self) -> pb.GetIndexResponse:
        """Returns the index's figures and each worker's load, from the controller."""
        index = await self._call("GetIndex", pb.GetIndexRequest(), INDEX_TIMEOUT_S)
        return cast(pb.GetIndexResponse, index)

    async def close(self, reason: str = "The fleet has stopped.") -> None:
        """Closes every link, and fails the present requests and all later ones with `reason`."""
        if self._closed is None:
            self._closed = UnavailableError(reason)
        await self._tasks.close()
        self.dispatcher.fail_all(self._closed)

    async def _call(self, method: str, request: Any, timeout_s: float) -> Any:
        """Makes one call to the controller, on a connection of its own."""
        if self._address is None:
            raise UnavailableError("The controller is restarting.")
        try:
            async with self._credentials.connect(self._address) as channel:
                send = getattr(ControllerServiceStub(channel), method)
                return await send(request, timeout=timeout_s, metadata=self._credentials.metadata)
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(f"The controller did not answer: {error.details()}") from None

    def _new_controller_link(self) -> ControllerLink:
        # The first link is made before the dispatcher, so that is looked up late.
        return ControllerLink(self._on_members, lambda *answer: self.dispatcher.on_answer(*answer))

    async def _keep_controller(self) -> None:
        """Keeps a link to the controller, wherever that moves."""
        while True:
            self._moved.clear()
            if self._address is not None:
                link = self._new_controller_link()
                self.dispatcher.controller = link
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
        """Keeps a link to a worker for as long as the controller lists it.

        A link that is up outlives its listing, because a new controller starts with no members.
        """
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

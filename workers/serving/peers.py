"""A worker's calls to other workers: its channels to them, and the hand-over when it leaves."""

import asyncio
import logging
from collections import OrderedDict, defaultdict

import grpc

from warmfleet.core.errors import UnavailableError
from warmfleet.core.options import FAREWELL_S
from warmfleet.core.tasks import Tasks
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import ControllerServiceStub, WorkerServiceStub
from warmfleet.wire.channels import Credentials
from warmfleet.wire.codec import encode
from warmfleet.wire.placement import Member
from warmfleet.workers.engine.engine import Engine
from warmfleet.workers.engine.loop import EngineLoop
from warmfleet.workers.scheduler.transfers import Prefix

MAX_CHANNELS = 64
CLOSING_S = 5.0  # for the calls on a channel that makes room

_log = logging.getLogger(__name__)


class Channels:
    """Keeps gRPC channels open to the peers that were used last."""

    def __init__(self, credentials: Credentials) -> None:
        self.metadata = credentials.metadata
        self._credentials = credentials
        self._open: OrderedDict[str, grpc.aio.Channel] = OrderedDict()
        self._closing = Tasks()

    def to(self, address: str) -> grpc.aio.Channel:
        """Returns a channel to `address`. To make room it closes the least recently used."""
        if address not in self._open:
            self._open[address] = self._credentials.connect(address)
        self._open.move_to_end(address)
        if len(self._open) > MAX_CHANNELS:
            _, oldest = self._open.popitem(last=False)
            self._closing.start(oldest.close(grace=CLOSING_S))
        return self._open[address]

    async def close(self) -> None:
        """Closes every channel."""
        await self._closing.close()
        await asyncio.gather(*(channel.close() for channel in self._open.values()))


class Handover:
    """Has the workers that stay pull the prefixes of one that leaves.

    The controller chooses a recipient for each prefix. The most valuable go first, and what has not
    gone within `FAREWELL_S` is lost.
    """

    def __init__(self, engine: EngineLoop, leaver: Member, channels: Channels) -> None:
        self._engine = engine
        self._leaver = leaver
        self._channels = channels
        self._num_blocks = 0
        self._stopped_by: set[str] = set()

    async def run(self, controller_address: str | None) -> None:
        """Hands over as much as it can. A failure is only logged, since the worker must leave."""
        if controller_address is None:
            return
        try:
            async with asyncio.timeout(FAREWELL_S):
                shares = await self._assign_prefixes(controller_address)
                offers = (self._offer(address, prefixes) for address, prefixes in shares.items())
                await asyncio.gather(*offers)
        except (grpc.aio.AioRpcError, UnavailableError, TimeoutError) as error:
            self._stopped_by.add(type(error).__name__)
        facts = {"blocks": self._num_blocks, "stopped_by": sorted(self._stopped_by)}
        _log.info("Handed over.", extra=facts)

    async def _assign_prefixes(self, controller_address: str) -> dict[str, list[Prefix]]:
        """Returns the prefixes that each recipient should pull, by its address."""
        valuable = await asyncio.wrap_future(self._engine.call(Engine.list_handover_prefixes))
        prefixes = [prefix.hashes.tobytes() for prefix in valuable]
        controller = ControllerServiceStub(self._channels.to(controller_address))
        request = pb.PlanHandoverRequest(worker_id=self._leaver.worker_id, prefixes=prefixes)
        response = await controller.PlanHandover(request, metadata=self._channels.metadata)
        shares = defaultdict(list)
        for address, prefix in zip(response.addresses, valuable, strict=True):
            if address:  # It is empty for a prefix that goes nowhere.
                shares[address].append(prefix)
        return shares

    async def _offer(self, address: str, prefixes: list[Prefix]) -> None:
        """Has one peer pull these prefixes in turn, so that what they share is copied once."""
        recipient = WorkerServiceStub(self._channels.to(address))
        try:
            for prefix in prefixes:
                request = pb.AdoptRequest(
                    address=self._leaver.address,
                    prefix=prefix.hashes.tobytes(),
                    owner=encode(pb.Owner, prefix.owner),
                )
                response = await recipient.Adopt(request, metadata=self._channels.metadata)
                self._num_blocks += response.num_blocks
        except grpc.aio.AioRpcError as error:
            self._stopped_by.add(error.code().name)

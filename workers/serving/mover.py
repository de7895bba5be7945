"""Moves a worker's blocks on all of its ranks: from peers, and to and from host memory."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import grpc

from warmfleet.core.arrays import BlockIds, Hashes, Ints
from warmfleet.core.tasks import first_of
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import BlockServiceStub, WorkerServiceStub
from warmfleet.wire.placement import PullSource
from warmfleet.workers.kv.transfers import Pull
from warmfleet.workers.serving.blocks import BlockService, Channels

LEND_TIMEOUT_S = 15.0  # The peer lends, and takes back, between two of its steps.

_log = logging.getLogger(__name__)


class FleetMover:
    """Rank 0's `BlockMover`. Make it on the event loop; call it from the engine's thread.

    Calls to the worker's own ranks have no deadline, since a late rank might still write a block
    that has been handed out again. A rank that hangs gets its whole group replaced.
    """

    def __init__(self, own: BlockService, channels: Channels, other_ranks: Sequence[str]) -> None:
        self._own = own
        self._channels = channels
        self._other_ranks = other_ranks
        self._loop = asyncio.get_running_loop()

    def offload(self, block_ids: BlockIds, host_slots: Ints) -> Future[None]:
        return self._start_copy(block_ids, host_slots, to_host=True)

    def restore(self, host_slots: Ints, block_ids: BlockIds) -> Future[None]:
        return self._start_copy(block_ids, host_slots, to_host=False)

    def pull(self, source: PullSource, hashes: Hashes, block_ids: BlockIds) -> Pull:
        stop = asyncio.Event()
        request = pb.LendRequest(hashes=hashes.tobytes(), wait_s=source.wait_s)
        work = self._pull(source.address, request, block_ids.copy(), stop)

        def abort() -> None:
            self._loop.call_soon_threadsafe(stop.set)

        return Pull(asyncio.run_coroutine_threadsafe(work, self._loop), abort)

    async def locate_ranks(self) -> list[str]:
        """The addresses that a peer reads a lease's blocks at."""
        request, metadata = pb.LocateRequest(), self._channels.metadata
        others = [stub.Locate(request, metadata=metadata) for stub in self._ranks()]
        return [each.address for each in await all_of(self._own.Locate(request, None), *others)]

    def _start_copy(self, block_ids: BlockIds, host_slots: Ints, to_host: bool) -> Future[None]:
        request = pb.CopyRequest(
            block_ids=block_ids.tobytes(), host_slots=host_slots.tobytes(), to_host=to_host
        )
        return asyncio.run_coroutine_threadsafe(self._copy(request), self._loop)

    async def _copy(self, request: pb.CopyRequest) -> None:
        others = [stub.Copy(request, metadata=self._channels.metadata) for stub in self._ranks()]
        await all_of(self._own.Copy(request, None), *others)

    async def _pull(
        self, address: str, request: pb.LendRequest, block_ids: BlockIds, stop: asyncio.Event
    ) -> int:
        peer: Any = WorkerServiceStub(self._channels.to(address))
        metadata = self._channels.metadata
        try:
            asked = peer.Lend(request, timeout=request.wait_s + LEND_TIMEOUT_S, metadata=metadata)
            loan = await first_of(asked, stop.wait())
            if not isinstance(loan, pb.LendResponse):
                return 0
            try:
                arrived = await self._fetch(loan, block_ids[: len(loan.blocks.tiers)], stop)
            finally:
                back = pb.GiveBackRequest(lease=loan.lease)
                receipt = await peer.GiveBack(back, timeout=LEND_TIMEOUT_S, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            _log.warning("A pull failed; computing instead.", extra={"cause": error.code().name})
            return 0
        return arrived if receipt.valid else 0

    async def _fetch(self, loan: pb.LendResponse, block_ids: BlockIds, stop: asyncio.Event) -> int:
        others = [
            stub.Fetch(
                pb.FetchRequest(address=address, blocks=loan.blocks, block_ids=block_ids.tobytes()),
                metadata=self._channels.metadata,
            )
            for stub, address in zip(self._ranks(), loan.addresses[1:], strict=True)
        ]
        own = self._own.fetch(loan.addresses[0], loan.blocks, block_ids, stop)
        arrived, *replies = await all_of(own, *others)
        return int(min([arrived, *(reply.num_blocks for reply in replies)]))

    def _ranks(self) -> list[Any]:
        return [BlockServiceStub(self._channels.to(address)) for address in self._other_ranks]


async def all_of(*work: Any) -> list[Any]:
    """Unlike a plain `gather`, it raises only when every part has stopped writing."""
    outcomes = await asyncio.gather(*work, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes

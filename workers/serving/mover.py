"""Moves a worker's blocks on all of its ranks: from peers, and to and from host memory."""

import asyncio
import itertools
import logging
from concurrent.futures import Future
from typing import Any

import grpc
import numpy as np

from warmfleet.core.arrays import BlockIds, Floats, Hashes, Ints
from warmfleet.core.tasks import first_of
from warmfleet.proto import internal_pb2 as pb
from warmfleet.proto.internal_pb2_grpc import WorkerServiceStub
from warmfleet.wire.codec import encode, unpack
from warmfleet.wire.generation import ImageName
from warmfleet.wire.placement import PullSource
from warmfleet.workers.kv.transfers import Pull
from warmfleet.workers.serving.peers import Channels
from warmfleet.workers.serving.rank import LentBlocks, Rank

LEND_TIMEOUT_S = 15.0  # The peer lends, and takes back, between two of its steps.

_log = logging.getLogger(__name__)


class FleetMover:
    """Carries out the engine's copies on every rank, as the `BlockMover` of a fleet's worker.

    Make it on the event loop, and call it from the engine's thread. Each call copies its arrays,
    since the work begins later, on the loop.
    """

    def __init__(self, rank: Rank, channels: Channels) -> None:
        self._rank = rank
        self._commands = rank.commands
        self._channels = channels
        self._pull_ids = itertools.count()
        self._loop = asyncio.get_running_loop()

    def offload(self, block_ids: BlockIds, host_blocks: Ints) -> Future[None]:
        """Starts to copy blocks from the device to host memory."""
        work = self._offload(block_ids.copy(), host_blocks.copy())
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def restore(self, host_blocks: Ints, block_ids: BlockIds) -> Future[None]:
        """Starts to copy blocks from host memory to the device."""
        work = self._restore(host_blocks.copy(), block_ids.copy())
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def pull(self, source: PullSource, hashes: Hashes, block_ids: BlockIds) -> Pull:
        """Starts to fetch the blocks with these hashes from a peer."""
        stop = asyncio.Event()
        request = pb.LendRequest(hashes=hashes.tobytes(), wait_s=source.wait_s)
        work = self._pull(source.address, request, block_ids.copy(), stop)

        def abort() -> None:
            self._loop.call_soon_threadsafe(stop.set)

        return Pull(asyncio.run_coroutine_threadsafe(work, self._loop), abort)

    def pull_image_rows(self, address: str, name: ImageName, num_rows: int) -> Future[Floats]:
        """Starts to fetch the last rows of a tower's output from a peer."""
        request = pb.GetImageRowsRequest(name=encode(pb.ImageName, name), num_rows=num_rows)
        return asyncio.run_coroutine_threadsafe(self._pull_image_rows(address, request), self._loop)

    async def _pull_image_rows(self, address: str, request: pb.GetImageRowsRequest) -> Floats:
        peer: Any = WorkerServiceStub(self._channels.to(address))
        metadata = self._channels.metadata
        response = await peer.GetImageRows(request, timeout=LEND_TIMEOUT_S, metadata=metadata)
        return unpack(response.values, np.float32)

    async def _offload(self, block_ids: BlockIds, host_blocks: Ints) -> None:
        await self._commands.run_on_all(self._rank.offload, block_ids, host_blocks)

    async def _restore(self, host_blocks: Ints, block_ids: BlockIds) -> None:
        await self._commands.run_on_all(self._rank.restore, host_blocks, block_ids)

    async def _pull(
        self, address: str, request: pb.LendRequest, block_ids: BlockIds, stop: asyncio.Event
    ) -> int:
        """Borrows blocks, reads them and gives them back. Returns how many can be trusted."""
        peer: Any = WorkerServiceStub(self._channels.to(address))
        metadata = self._channels.metadata
        try:
            asked = peer.Lend(request, timeout=request.wait_s + LEND_TIMEOUT_S, metadata=metadata)
            loan = await first_of(asked, stop.wait())
            if not isinstance(loan, pb.LendResponse):
                return 0
            try:
                num_arrived = await self._read_loan(loan, block_ids, stop)
            finally:
                back = pb.GiveBackRequest(lease=loan.lease)
                receipt = await peer.GiveBack(back, timeout=LEND_TIMEOUT_S, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            _log.warning("A pull failed; computing instead.", extra={"cause": error.code().name})
            return 0
        # If the lease expired meanwhile, the peer may have overwritten what was being read.
        return num_arrived if receipt.valid else 0

    async def _read_loan(
        self, loan: pb.LendResponse, block_ids: BlockIds, stop: asyncio.Event
    ) -> int:
        """Has each rank read its part of the blocks. Returns how many leading ones all have."""
        lent = LentBlocks(
            addresses=list(loan.addresses),
            tiers=unpack(loan.blocks.tiers, np.uint8),
            places=unpack(loan.blocks.places, np.int32),
        )
        targets = block_ids[: len(lent.places)]  # The peer may have fewer than were asked for.
        pull_id = next(self._pull_ids)

        async def abort_when_stopped() -> None:
            await stop.wait()
            await self._commands.run_on_all(self._rank.abort_pull, pull_id)

        # An aborted pull is still waited for, since a rank writes its blocks until it returns.
        aborting = asyncio.create_task(abort_when_stopped())
        try:
            return min(await self._commands.run_on_all(self._rank.pull, pull_id, lent, targets))
        finally:
            aborting.cancel()
